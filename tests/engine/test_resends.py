"""Sends that a stream loses, or turns away for now, while the connection stays up."""

import json
from time import monotonic

import pytest

import cotal_sync
from cotal_sync._engine.sending import outbox
from cotal_sync._wire.envelopes import Route
from tests.support import MAX_WAIT, Seen, eventually, numbers, on_both_meshes
from tests.support.logins import reconnects


def stored_texts(wire, stream="DM"):
    return [message["parts"][0]["text"] for _, _, message in wire.stored(stream)]


def losing(plane):
    """Has a proxy stand in for a cluster that loses what is published to one stream."""
    return lambda frame: not frame.subject.startswith(f"cotal.main.{plane}.")


@on_both_meshes
def test_lost_sends_are_written_again_in_order_and_other_streams_go_on(mesh, proxy, wire):
    alice = mesh.connect("alice", servers=proxy.url, timeout=MAX_WAIT)
    proxy.to_broker = losing("inst")
    texts = [*numbers(10), "x" * 100_000]
    sends = [alice.futures.unicast("local.b", text) for text in texts]
    assert alice.multicast("general", "not held up").seq == 1
    eventually(lambda: alice.health()["retries"]["resends"])
    sends.append(alice.futures.unicast("local.b", "later"))
    proxy.to_broker = lambda frame: True
    assert [send.result().seq for send in sends] == list(range(1, 13))
    assert stored_texts(wire) == [*texts, "later"]
    assert reconnects(alice) == 0


def test_a_lost_receipt_is_asked_for_again(mesh, proxy, wire):
    alice = mesh.connect("alice", servers=proxy.url, timeout=MAX_WAIT)
    proxy.to_client = lambda frame: b"DM_main" not in frame.body or b"duplicate" in frame.body
    assert alice.unicast("local.b", "once").duplicate
    assert stored_texts(wire) == ["once"]


def test_no_send_is_repeated_once_the_stream_could_have_forgotten_it(mesh, proxy, monkeypatch):
    monkeypatch.setattr(outbox, "DUPLICATE_WINDOW", 5)
    alice = mesh.connect("alice", servers=proxy.url, timeout=MAX_WAIT)
    proxy.to_broker = losing("inst")
    with pytest.raises(cotal_sync.OutcomeUnknownError, match="no longer recognise"):
        alice.unicast("local.b", "lost")
    assert len(proxy.published("cotal.main.inst")) == 1


@pytest.mark.parametrize(
    "error",
    [
        {"err_code": 10118},
        {"err_code": 10167},
        {"err_code": 10158},
        {"err_code": 10077, "description": "store is closed"},
        {"code": 503, "description": "raft: not leader"},
    ],
    ids=str,
)
def test_a_passing_refusal_is_waited_out(mesh, proxy, wire, error):
    alice = mesh.connect("alice", servers=proxy.url, timeout=MAX_WAIT)
    answer = json.dumps({"error": error}).encode()

    def refuse(frame):
        # The proxy stands in for the stream, by publishing the refusal in the message's place.
        if losing("inst")(frame):
            return True
        return b"PUB %b %d\r\n%b\r\n" % (frame.line.split()[2], len(answer), answer)

    proxy.to_broker = refuse
    sends = [alice.futures.unicast("local.b", text) for text in numbers(5)]
    eventually(lambda: len(proxy.published("cotal.main.inst")) > 6)
    proxy.to_broker = lambda frame: True
    assert [send.result().seq for send in sends] == [1, 2, 3, 4, 5]
    assert stored_texts(wire) == numbers(5)


def test_a_burst_that_overflows_a_streams_queue_is_all_stored(make_mesh, make_wire, tmp_path):
    mesh = make_mesh(config={"jetstream": {"store_dir": str(tmp_path), "max_buffered_msgs": 20}})
    alice = mesh.connect("alice", timeout=2 * MAX_WAIT)
    sends = [alice.futures.unicast("local.b", text) for text in numbers(2000)]
    assert sorted(send.result().seq for send in sends) == list(range(1, 2001))
    assert make_wire(mesh).state("DM")["messages"] == 2000


@on_both_meshes
def test_a_post_that_the_stream_refuses_has_still_reached_live_members(mesh, wire):
    alice = mesh.connect("alice")
    posts = mesh.connect("bob").on_channel("general", Seen())
    config = wire.api("STREAM.INFO.CHAT_main")["config"]
    wire.api("STREAM.UPDATE.CHAT_main", config | {"max_msg_size": 10})
    with pytest.raises(cotal_sync.OutcomeUnknownError, match="live members") as refusal:
        alice.multicast("general", "hi")
    assert [post.id for post in posts.wait()] == [refusal.value.message_id]


class Outcome(Seen):
    def begin(self):
        return True

    succeed = fail = Seen.__call__


@pytest.mark.mesh(config={"max_payload": 100_000})
def test_a_message_id_of_any_length_is_counted_in_the_size_and_stored_once(mesh):
    session = mesh.connect("alice")._sessions.running()

    def send(message_id, size=0):
        outcome = Outcome()
        draft = b'{"padding":"%b"' % (b"x" * size)
        route = Route("dm", "local.b")
        message = outbox.Outgoing(message_id, route, (), draft, monotonic() + MAX_WAIT, outcome)
        session.post(session.engine.send, message)
        return outcome.wait()[0]

    for seq, message_id in enumerate(["a", "b" * 5000, "é" * 70_000], 1):
        receipts = [send(message_id), send(message_id)]
        assert [(r.seq, r.duplicate) for r in receipts] == [(seq, False), (seq, True)]
    assert isinstance(send("c" * 5000, size=96_000), cotal_sync.MessageTooLargeError)
    assert (session.engine.ctx.counts["sent"], session.engine.ctx.counts["reconnects"]) == (6, 0)
