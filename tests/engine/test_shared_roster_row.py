"""Several peers on one identity, which show as one steady roster row."""

import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import MAX_WAIT, eventually, listen, on_both_meshes
from tests.support.presence import ROWS, drain_events, put_row, row_of
from tests.support.wire import validate

pytestmark = pytest.mark.mesh(presence_ttl=600, daemon=False)

in_both_modes = pytest.mark.parametrize("watching", [True, False], ids=["watch", "no watch"])

SIBLING = """
import sys, cotal_sync
link, ttl = sys.argv[1], float(sys.argv[2])
me = cotal_sync.connect(link, name="web", actor="web", presence_ttl=ttl, heartbeat_interval=0.1)
me.set_status(sys.argv[3])
print(flush=True)
me.serve_forever()
"""


@pytest.fixture
def sibling(mesh):
    login = {"creds": mesh.mint(read=["jobs"])} if mesh.auth else {"actor": "web"}
    return lambda name="web", **options: mesh.connect(name, **login, **options)


@pytest.fixture
def start_process(mesh, cleanup):
    def start(status, ttl=600):
        command = [sys.executable, "-c", SIBLING, mesh.link, str(ttl), status]
        process = cleanup.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE))
        cleanup.callback(process.kill)
        process.stdout.readline()
        return process

    return start


def wait_for_writes(wire, count):
    goal = wire.state("KV_cotal_presence")["last_seq"] + count
    eventually(lambda: wire.state("KV_cotal_presence")["last_seq"] >= goal)


def seen_of(wire, events):
    drain_events(wire, events)
    rows = [(event.type, event.presence) for event in events if event.presence.card.name == "web"]
    return [(kind, row.status, row.activity) for kind, row in rows]


@on_both_meshes
@in_both_modes
def test_the_row_shows_the_busiest_and_goes_offline_with_the_last(mesh, wire, sibling, watching):
    events = listen(mesh.connect("eye"), "presence")
    # Beats that outrun a busy broker's round trip overtake each other until one goes unguarded.
    first, second, third = (
        sibling(watch_presence=watching, heartbeat_interval=0.5) for _ in range(3)
    )
    steps = [
        lambda: second.set_status("waiting", "approval"),
        lambda: third.set_status("working", "soup"),
        lambda: first.set_status("idle"),
        third.stop,
        lambda: second.set_status("idle"),
        second.stop,
    ]
    for step in steps:
        wait_for_writes(wire, 3)
        validate(wire.get("presence", first.id), "Presence")
        step()
    wait_for_writes(wire, 3)
    assert not [key for key in wire.get("presence", first.id) if "sibling" in key]
    first.stop()
    assert seen_of(wire, events) == [
        ("join", "idle", None),
        ("update", "waiting", "approval"),
        ("update", "working", "soup"),
        ("update", "waiting", "approval"),
        ("update", "idle", "approval"),
        ("update", "idle", None),
        ("offline", "offline", None),
    ]


@on_both_meshes
@in_both_modes
def test_siblings_that_start_and_stop_together_go_offline_once(mesh, wire, sibling, watching):
    events = listen(mesh.connect("eye"), "presence")
    with ThreadPoolExecutor(6) as pool:
        options = {"watch_presence": watching, "heartbeat_interval": 0.2}
        peers = list(pool.map(lambda _: sibling(**options), range(6)))
        listed = lambda: wire.get("presence", peers[0].id).get("cotal-sync.siblings")  # noqa: E731
        eventually(lambda: (found := listed()) and len(found["processes"]) == 6)
        list(pool.map(lambda peer: peer.stop(), peers))
    kinds = [kind for kind, _, _ in seen_of(wire, events)]
    assert (kinds.count("join"), kinds.count("offline"), kinds[-1]) == (1, 1, "offline")


def test_the_runtime_and_the_status_stamp_stay_until_the_lead_stops(mesh, wire, start_process):
    eye = mesh.connect("eye")
    events = listen(eye, "presence")
    lead, other, last = (start_process("idle") for _ in range(3))
    before = eye.wait_for_peer("web")
    other.terminate()
    other.wait()
    wait_for_writes(wire, 10)
    assert seen_of(wire, events) == [("join", "idle", None)]
    assert row_of(eye, "web").status_since == before.status_since
    lead.terminate()
    eventually(lambda: row_of(eye, "web").runtime != before.runtime)
    wait_for_writes(wire, 5)
    assert [kind for kind, _, _ in seen_of(wire, events)] == ["join", "update"]
    last.terminate()
    eventually(lambda: row_of(eye, "web").status == "offline")


def test_a_killed_sibling_takes_its_status_with_it_after_a_ttl(mesh, wire, start_process):
    events = listen(eye := mesh.connect("eye"), "presence")
    survivor, victim = start_process("idle", ttl=2), start_process("working", ttl=2)
    eventually(lambda: row_of(eye, "web").status == "working")
    victim.kill()
    eventually(lambda: row_of(eye, "web").status == "idle")
    survivor.terminate()
    survivor.wait()
    statuses = [status for _, status, _ in seen_of(wire, events)]
    assert statuses == ["idle", "working", "idle", "offline"]


@pytest.mark.mesh(auth=True)
def test_siblings_that_may_not_read_the_bucket_learn_from_their_watches(mesh, proxy, wire):
    def deliver_rows_late(frame):
        if frame.subject.startswith(ROWS):
            time.sleep(0.05)
        return True

    creds = mesh.mint(without=["$JS.API.DIRECT.GET."])
    first = mesh.connect("web", creds=creds)
    second = mesh.connect("web", creds=creds, servers=proxy.url)
    proxy.to_client = deliver_rows_late
    first.set_status("working")
    second.stop()
    assert wire.get("presence", creds.id)["status"] == "working"
    first.stop()
    assert wire.get("presence", creds.id)["status"] == "offline"


@pytest.mark.parametrize(
    "listed",
    [
        7,
        {"processes": [None, {}, {"id": [], "changed": 0, "state": {"status": "idle"}}]},
        {"lead": [], "processes": [{"id": "x", "changed": 0, "state": {"status": "offline"}}]},
        {"processes": [{"id": "x", "changed": 0, "state": {"status": "idle", "card": {}}}]},
    ],
    ids=range(4),
)
def test_a_damaged_list_does_not_stop_the_writes(mesh, wire, sibling, listed):
    me = sibling(watch_presence=False)
    put_row(wire, me.id, **{"cotal-sync.siblings": listed})
    me.set_status("working")
    assert wire.get("presence", me.id)["status"] == "working"


@on_both_meshes
def test_a_peer_that_is_alone_writes_plain_rows_and_reads_nothing(mesh, proxy, sibling):
    me = sibling(servers=proxy.url)
    me.set_status("working")
    me.stop()
    assert proxy.published("$JS.API.DIRECT.") == []
    assert not any(b"sibling" in frame.body for frame in proxy.published(ROWS))


@on_both_meshes
def test_one_siblings_busy_handler_shows_as_one_spell_of_working(mesh, wire, sibling):
    events = listen(eye := mesh.connect("eye"), "presence")
    _, busy = (sibling(heartbeat_interval=0.05) for _ in range(2))
    done = threading.Event()
    busy.on_channel("jobs", lambda post: done.wait(MAX_WAIT))
    eye.multicast("jobs", "slow")
    eventually(lambda: row_of(eye, "web").status == "working")
    wait_for_writes(wire, 10)
    done.set()
    eventually(lambda: row_of(eye, "web").status == "idle")
    assert [status for _, status, _ in seen_of(wire, events)] == ["idle", "working", "idle"]
