import json
from concurrent.futures import ThreadPoolExecutor

import attrs
import pytest

from cotal_sync import (
    BrokerError,
    CotalTimeoutError,
    NotConnectedError,
    PermissionDeniedError,
    UsageError,
)
from tests.support import eventually, listen, on_both_meshes
from tests.support.presence import (
    DIRECT_GET,
    ROWS,
    STREAM,
    make_bucket,
    put_row,
    statuses,
    transitions,
)
from tests.support.wire import now_ms, presence_row

pytestmark = pytest.mark.mesh(presence_ttl=600, daemon=False)


def reader(mesh, **options):
    return mesh.endpoint("reader", watch_presence=False, **options)


def regrant(endpoint, creds, without):
    creds.holder = attrs.evolve(creds.holder, without=without)
    creds.renew()
    endpoint.reconnect()


@on_both_meshes
def test_a_read_is_one_batched_direct_get_with_no_consumer_and_no_event(mesh, proxy, wire):
    mesh.connect("ann", watch_presence=False)
    me = reader(mesh, servers=proxy.url)
    events = listen(me, "presence"), listen(me, "roster")
    roster = me.start().read_presence()
    assert (statuses(roster), roster.view.fresh) == ({"ann": "idle", "reader": "idle"}, True)
    (request,) = proxy.published("$JS.API.DIRECT.")
    assert request.subject == DIRECT_GET
    assert json.loads(request.body) == {
        "seq": 1,
        "batch": 1024,
        "max_bytes": 2**20,
        "next_by_subj": ROWS + ">",
    }
    assert wire.consumers("KV_cotal_presence") == []
    assert statuses(me.roster()) == statuses(roster)
    assert len(proxy.published(DIRECT_GET)) == 2
    me.stop()
    assert list(map(len, events)) == [0, 0]


def test_a_read_applies_the_checks_and_the_ttl(mesh, wire):
    make_bucket(wire)
    put_row(wire, "local.live")
    put_row(wire, "local.old", ts=now_ms() - 601_000, statusSince=1)
    put_row(wire, "local.left", status="offline")
    put_row(wire, "local.bad", status="busy")
    wire.put("presence", "local.garbage", b"\xff{")
    wire.put("presence", "_cotal_ttl_reconcile", {})
    for key, operation in [("local.deleted", "DEL"), ("local.purged", "PURGE")]:
        wire.put("presence", key, presence_row(key), {"KV-Operation": operation})
    me = reader(mesh)
    warnings = listen(me, "warning")
    roster = me.read_presence()
    assert list(statuses(roster).items()) == [
        ("left", "offline"),
        ("live", "idle"),
        ("old", "offline"),
    ]
    assert roster[2].status_since is None
    assert me.health()["drops"]["presence_rows"] == 1
    assert "'local.bad'" in str(warnings.wait()[0])


def test_headers_on_a_peers_row_cannot_steer_a_read(mesh, wire):
    make_bucket(wire)
    forged = {"Nats-Subject": ROWS + "local.z", "Nats-Sequence": "x", "Nats-Num-Pending": "0"}
    wire.store_many([(f"{ROWS}local.p{n}", presence_row(f"local.p{n}")) for n in range(1023)])
    wire.put("presence", "local.odd", presence_row("local.odd"), forged | {"Status": "404"})
    put_row(wire, "local.z")
    roster = reader(mesh).read_presence()
    assert (len(roster), statuses(roster)["odd"], statuses(roster)["z"]) == (1025, "idle", "idle")


def test_a_peer_gone_since_an_earlier_read_is_kept_as_offline(mesh, wire):
    me = mesh.endpoint("reader", watch_presence=False, register_presence=False)
    assert list(me.read_presence()) == []
    make_bucket(wire)
    put_row(wire, "local.ann")
    assert statuses(me.read_presence()) == {"ann": "idle"}
    wire.api(f"STREAM.PURGE.{STREAM}")
    assert statuses(me.read_presence()) == {"ann": "offline"}


def test_reads_that_overlap_share_one_fetch(mesh, proxy):
    me = reader(mesh, servers=proxy.url).start()
    proxy.stall("down")
    with ThreadPoolExecutor(1) as pool:
        patient = pool.submit(me.read_presence, 30)
        eventually(lambda: proxy.published(DIRECT_GET))
        with pytest.raises(CotalTimeoutError):
            me.read_presence(timeout=0.05)
        proxy.resume()
        assert statuses(patient.result()) == {"reader": "idle"}
    me.set_status("idle")
    assert len(proxy.published(DIRECT_GET)) == 1


def test_a_watching_endpoint_is_sent_to_its_roster_and_keeps_its_events(mesh, wire):
    me = mesh.connect("me")
    events = listen(me, "presence")
    with pytest.raises(UsageError, match=r"use roster\(\)"):
        me.read_presence()
    put_row(wire, "local.ann")
    eventually(lambda: ("join", "ann") in transitions(events))
    assert len(wire.consumers("KV_cotal_presence")) == 1


@pytest.mark.mesh(auth=True)
@pytest.mark.violates_permissions
def test_a_refusal_names_the_remedy_and_lasts_until_a_new_credential(mesh):
    creds = mesh.mint("agent", without=["$JS.API.DIRECT.GET."])
    me = reader(mesh, creds=creds).start()
    for _ in range(2):
        with pytest.raises(PermissionDeniedError, match=r"minted.*upgrad.*reconnecting") as refused:
            me.read_presence()
        assert refused.value.subject == DIRECT_GET
        assert DIRECT_GET in str(refused.value)
        assert refused.value.roster.view.state == "unpopulated"
        me.reconnect()
    regrant(me, creds, without=())
    assert statuses(me.read_presence()) == {"reader": "idle"}


@pytest.mark.mesh(auth=True)
@pytest.mark.violates_permissions
def test_after_a_failed_read_only_names_seen_earlier_pass(mesh, wire):
    creds = mesh.mint("agent", post=["general"])
    ann, me = mesh.connect("ann"), reader(mesh, creds=creds).start()
    me.read_presence()
    regrant(me, creds, without=("$JS.API.DIRECT.GET.",))
    mesh.connect("ben")
    with pytest.raises(PermissionDeniedError) as refused:
        me.read_presence()
    assert statuses(refused.value.roster) == {"ann": "idle", "reader": "idle"}
    assert not refused.value.roster.view.fresh

    with pytest.raises(PermissionDeniedError, match=r"DIRECT\.GET"):
        me.unicast("ben", "unsent")
    with pytest.raises(PermissionDeniedError, match=r"DIRECT\.GET"):
        me.multicast("general", "unsent", mentions=["ann", "ben"])
    assert me.unicast("ann", "sent").message.to == ann.id
    me.multicast("general", "sent", mentions=["ann"])
    assert (wire.state("DM")["messages"], wire.state("CHAT")["messages"]) == (1, 1)


def test_a_read_that_loses_its_connection_fails_at_once_and_changes_nothing(mesh, proxy, wire):
    me = reader(mesh, servers=proxy.url).start()
    listen(me, "warning")
    me.read_presence()
    put_row(wire, "local.ann")

    def cut_before_the_end(frame):
        if ending := b"204 EOB" in frame.body:
            proxy.cut(refuse=True)
        return not ending

    proxy.to_client = cut_before_the_end
    for _ in ("during the cut", "after it"):
        with pytest.raises(NotConnectedError) as lost:
            me.read_presence()
        assert statuses(lost.value.roster) == {"reader": "idle"}
        assert lost.value.roster.view.state == "stale"


def test_a_page_with_no_entry_is_an_error_and_not_an_empty_roster(mesh, proxy):
    me = reader(mesh, servers=proxy.url).start()
    proxy.to_client = lambda frame: b"Nats-Subject" not in frame.body
    with pytest.raises(BrokerError, match="before it was complete"):
        me.read_presence()


def test_a_bucket_without_direct_reads_is_an_error_and_not_an_empty_roster(mesh, wire):
    make_bucket(wire, allow_direct=False)
    with pytest.raises(BrokerError, match=r"DIRECT\.GET"):
        reader(mesh).read_presence()


@on_both_meshes
def test_read_once_reads_at_the_bind_and_later_only_when_asked(mesh, proxy, wire):
    ann = mesh.connect("ann", watch_presence=False)
    me = mesh.endpoint("me", servers=proxy.url, read_once=True)
    events = listen(me, "presence")
    me.start()
    put_row(wire, "local.ben")
    assert statuses(me.roster()) == {"ann": "idle"}
    assert transitions(events.wait()) == [("join", "ann")]
    assert len(proxy.published(DIRECT_GET)) == 1
    assert statuses(me.read_presence()) == {"ann": "idle", "ben": "idle"}
    me.unicast("ann", "hello")
    assert ann.receive(30).text == "hello"

    wire.put("presence", "local.ben", b"", {"KV-Operation": "DEL"})
    me.reconnect()
    assert statuses(me.roster()) == {"ann": "idle", "ben": "offline"}
    assert proxy.published("$JS.API.CONSUMER.") == proxy.published("$KV.") == []


def test_read_once_announces_no_peer_whose_row_was_always_old(mesh, wire):
    make_bucket(wire)
    put_row(wire, "local.old", ts=1)
    me = mesh.connect("me", read_once=True)
    events = listen(me, "presence")
    put_row(wire, "local.new")
    me.reconnect()
    assert transitions(events.wait()) == [("join", "new")]


def test_read_once_creates_nothing_and_turns_stale_unless_it_found_nothing(mesh, wire):
    early = mesh.connect("early", read_once=True, presence_ttl=0.1)
    assert list(early.roster()) == []
    assert wire.api("STREAM.NAMES")["total"] == 0
    make_bucket(wire)
    put_row(wire, "local.ann")
    late = mesh.connect("late", read_once=True, presence_ttl=0.1)
    eventually(lambda: late.roster().view.state == "stale")
    assert early.presence_view().fresh


def test_large_rows_are_read_in_pages_that_are_bounded_in_bytes(mesh, proxy, wire):
    make_bucket(wire)
    for number in range(6):
        put_row(wire, f"local.p{number}", activity="x" * 600_000)
    assert len(reader(mesh, servers=proxy.url).read_presence()) == 6
    assert len(proxy.published(DIRECT_GET)) == 3


def test_a_read_times_heartbeats_by_the_brokers_stamps(mesh, wire):
    make_bucket(wire)
    put_row(wire, "local.dead", ts=now_ms() + 3_600_000)
    hasty = reader(mesh, presence_ttl=0.2)
    eventually(lambda: statuses(hasty.read_presence()) == {"dead": "offline"})
    me = reader(mesh)
    for status in ("offline", "idle"):
        put_row(wire, "local.behind", ts=now_ms() - 3_600_000)
        for _ in range(2):
            assert statuses(me.read_presence())["behind"] == status
