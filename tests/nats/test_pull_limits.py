"""Durable pulls against a real broker: bytes, a consumer's own limits, and the newer ack form."""

import json
import subprocess
import threading

import pytest

from cotal_sync._nats import pull
from cotal_sync.testing._broker import find_server
from tests.support import MAX_WAIT, Seen, eventually, numbers
from tests.support.logins import reconnects

MEGABYTE = "x" * 1_000_000


def limit_inbox(wire, endpoint, **limits):
    info = wire.inbox(endpoint)
    request = {"stream_name": "DM_main", "action": "update", "config": info["config"] | limits}
    assert "error" not in wire.api(f"CONSUMER.CREATE.DM_main.{info['name']}", request)


@pytest.mark.mesh(auth=True, daemon=False)
@pytest.mark.parametrize(
    "limits", [{"max_batch": 2}, {"max_expires": 10**9}, {"max_bytes": 2000}], ids=str
)
def test_a_consumers_own_limits_on_a_pull_are_followed(mesh, wire, proxy, limits):
    bob = mesh.connect("bob", servers=proxy.url)
    limit_inbox(wire, bob, **limits)
    alice = mesh.connect("alice")
    texts = [*numbers(100), "x" * 5000, "last"]
    for text in texts:
        alice.unicast(bob.id, text)
    dms = bob.on_dm(Seen())
    dms.wait(len(texts))
    assert dms.texts == texts
    assert 1 <= sum(b"Exceeded MaxRequest" in frame.body for frame in proxy.received) < 20


@pytest.mark.mesh(auth=True, daemon=False)
def test_a_pull_that_is_refused_for_good_fails_the_health_until_it_works(mesh, proxy):
    bob = mesh.connect("bob", servers=proxy.url)

    def spoil(frame):
        if ".MSG.NEXT.DM_" not in frame.subject:
            return True
        return frame.line + b"{".ljust(len(frame.body)) + b"\r\n"

    proxy.to_broker = spoil
    dms = bob.on_dm(Seen())
    [problem] = eventually(lambda: bob.health()["problems"])
    assert "400 Bad Request" in problem
    proxy.to_broker = lambda frame: True
    mesh.connect("alice").unicast(bob.id, "hi")
    dms.wait()
    assert bob.health()["ok"]


# The broker cuts off a client for which it holds more than this.
@pytest.mark.mesh(auth=True, config={"max_pending": 24 * 1024 * 1024})
@pytest.mark.parametrize("kind", ["DM", "DLV"])
def test_a_backlog_of_large_messages_is_pulled_and_held_in_bounded_bytes(
    mesh, wire, proxy, monkeypatch, kind
):
    monkeypatch.setattr(pull, "_HELD_BYTES", 4_000_000)
    mesh.set_channel("big", replay=False)
    alice = mesh.connect("alice", timeout=MAX_WAIT)
    creds = mesh.mint(read=["big"])
    with mesh.connect("bob", creds=creds) as bob:
        assert bob.join_channel("big").durable
    if kind == "DM":
        # Small ones first, which open the window wide.
        for future in [alice.futures.unicast(creds.id, "small") for _ in range(600)]:
            future.result()
    for count in range(1, 41):
        if kind == "DM":
            alice.unicast(creds.id, MEGABYTE)
        else:
            alice.multicast("big", MEGABYTE)
            eventually(lambda count=count: wire.state("DLV")["messages"] == count)

    large = Seen()
    go_on = threading.Event()

    def handle(delivery):
        if delivery.text == MEGABYTE:
            go_on.wait(MAX_WAIT)
            large(delivery.id)

    def is_resting():
        info = wire.inbox(bob, kind)
        held = info["num_ack_pending"]
        return info["num_pending"] < 40 and not info["num_waiting"] and held

    bob = mesh.endpoint("bob", creds=creds, servers=proxy.url)
    bob.on_dm(handle)
    bob.on_channel("big", handle)
    bob.start()
    try:
        eventually(is_resting)
        assert wire.inbox(bob, kind)["num_pending"] >= 20
    finally:
        go_on.set()
    assert len(set(large.wait(40))) == 40
    assert ("Slow Consumer" in mesh.log(), reconnects(bob)) == (False, 0)
    pulls = [json.loads(frame.body) for frame in proxy.published("$JS.API.CONSUMER.MSG.NEXT.D")]
    assert all(asked["batch"] == 1 or 0 < asked["max_bytes"] <= 8 * 2**20 for asked in pulls)


def test_acks_pass_the_grants_when_reply_subjects_name_the_account(make_mesh, make_wire):
    version = subprocess.run([find_server(), "--version"], capture_output=True, text=True).stdout
    if "v2.12." in version:
        pytest.skip("nats-server 2.12 has only the short form")
    mesh = make_mesh(auth=True, config={"feature_flags": {"js_ack_fc_v2": True}})
    wire = make_wire(mesh)
    alice = mesh.connect("alice")
    bob = mesh.connect("bob", role="crew")
    seen = Seen()
    bob.on_dm(seen)
    bob.on_task(seen)
    bob.on_channel("general", seen)
    alice.unicast(bob.id, "dm")
    alice.anycast("crew", "task")
    alice.multicast("general", "post")
    seen.wait(3)
    eventually(lambda: wire.inbox(bob, "DLV")["ack_floor"]["consumer_seq"] and wire.is_drained(bob))
    eventually(lambda: not wire.state("TASK")["messages"])
    assert mesh.permission_violations() == []
