import pytest

import cotal_sync
from tests.support import MAX_WAIT, eventually, numbers, on_both_meshes


def stored_texts(wire):
    return [message["parts"][0]["text"] for _, _, message in wire.stored("DM")]


def cut_off(endpoint, proxy):
    proxy.cut(refuse=True)
    eventually(lambda: endpoint.health()["state"] == "reconnecting")


@on_both_meshes
@pytest.mark.parametrize("by", ["id", "name"])
def test_sends_ride_out_a_reconnect_in_order_and_are_stored_once(mesh, proxy, wire, by):
    bob = mesh.connect("bob")
    alice = mesh.connect("alice", servers=proxy.url, timeout=MAX_WAIT)
    alice.wait_for_peer(name="bob")

    def send(start):
        to = bob.id if by == "id" else "bob"
        return [alice.futures.unicast(to, text) for text in numbers(10, start)]

    proxy.stall("down")
    unconfirmed = send(0)
    eventually(lambda: wire.state("DM")["messages"] == 10)
    proxy.to_broker = lambda frame: frame.connection > 0
    lost = send(10)
    eventually(lambda: len(proxy.published("cotal.main.inst")) == 20)
    cut_off(alice, proxy)
    unwritten = send(20)
    proxy.resume()

    receipts = [future.result() for future in unconfirmed + lost + unwritten + send(30)]
    assert [receipt.seq for receipt in receipts] == list(range(1, 41))
    assert [receipt.duplicate for receipt in receipts] == [True] * 10 + [False] * 30
    assert stored_texts(wire) == numbers(40)
    assert alice.health()["retries"]["resends"] == 20


@on_both_meshes
def test_a_send_that_misses_its_deadline_is_never_sent(mesh, proxy, wire):
    bob = mesh.connect("bob")
    alice = mesh.connect("alice", servers=proxy.url)
    cut_off(alice, proxy)
    for call, to in [(alice.unicast, bob.id), (alice.unicast, "bob"), (alice.ask, bob.id)]:
        with pytest.raises(cotal_sync.NotSentError, match="not connected") as late:
            call(to, "late", timeout=0.05)
        assert isinstance(late.value, TimeoutError)
    proxy.resume()
    alice.unicast("bob", "in time", timeout=MAX_WAIT)
    with pytest.raises(cotal_sync.NotSentError):
        alice.unicast(bob.id, "no time at all", timeout=0)
    assert stored_texts(wire) == ["in time"]


def test_a_written_send_without_an_ack_has_an_unknown_outcome(mesh, proxy, wire):
    alice = mesh.connect("alice", servers=proxy.url)
    proxy.stall("down")
    timed_out = alice.futures.unicast("local.b", "times out", timeout=1.5)
    at_stop = alice.futures.unicast("local.b", "stopped", timeout=MAX_WAIT)
    eventually(lambda: wire.state("DM")["messages"] == 2)
    cut_off(alice, proxy)
    unwritten = alice.futures.unicast("local.b", "unwritten", timeout=MAX_WAIT)
    errors = [timed_out.exception(MAX_WAIT)]
    alice.stop(0)
    errors.append(at_stop.exception(MAX_WAIT))

    assert [type(error) for error in errors] == [cotal_sync.OutcomeUnknownError] * 2
    assert [error.message_id for error in errors] == [row[2]["id"] for row in wire.stored("DM")]
    assert isinstance(unwritten.exception(MAX_WAIT), cotal_sync.EndpointStoppedError)


@on_both_meshes
def test_a_send_waits_for_a_restarted_broker(mesh, make_wire):
    alice = mesh.connect("alice", timeout=MAX_WAIT)
    alice.unicast("local.b", "before")
    mesh.kill()
    during = alice.futures.unicast("local.b", "during")
    mesh.restart()
    assert during.result().seq == 2
    assert stored_texts(make_wire(mesh)) == ["before", "during"]


def test_a_message_that_the_stream_refuses_is_not_sent(mesh, wire):
    alice = mesh.connect("alice")
    config = wire.api("STREAM.INFO.DM_main")["config"]
    wire.api("STREAM.UPDATE.DM_main", config | {"max_msgs": 1, "discard": "new"})
    alice.unicast("local.b", "fits")
    with pytest.raises(cotal_sync.NotSentError, match="maximum messages"):
        alice.unicast("local.b", "refused")


def test_a_send_creates_an_open_meshs_missing_stream(mesh, wire):
    alice = mesh.connect("alice")
    wire.api("STREAM.DELETE.TASK_main")
    assert alice.anycast("reviewer", "x").seq == 1
    assert wire.api("STREAM.INFO.TASK_main")["config"]["retention"] == "workqueue"
