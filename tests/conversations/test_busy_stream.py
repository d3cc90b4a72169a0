"""Turns on a mesh whose DM stream, or whose shared inbox, carries other traffic."""

import contextlib
import threading
import time

import pytest

from cotal_sync import NoReplyError
from tests.support import PATIENCE, Seen, eventually
from tests.support.wire import envelope


@pytest.mark.mesh(auth=True)
def test_a_reply_that_went_to_a_dead_process_is_fetched_from_far_back(mesh, wire):
    peer = mesh.connect("peer")
    web = mesh.endpoint("web")
    turn = web.conversation(peer.id).send("hi")
    with peer.receive(timeout=PATIENCE) as question:
        question.progress("first")
        # Pulled and never acknowledged, so it would return only after the ack wait.
        taken = wire.subscribe("dead")
        pull = f"$JS.API.CONSUMER.MSG.NEXT.DM_main.{wire.inbox(web)['name']}"
        wire.publish(pull, b"1", reply="dead")
        taken.wait()
        other = "cotal.main.inst.local.other.local.raw", envelope(to="local.other")
        wire.store_many([other] * 5000)
        question.reply("last")
    assert [reply.text for reply in turn.stream(PATIENCE)] == ["first", "last"]


@pytest.mark.mesh(auth=True)
def test_a_dm_that_a_sibling_has_handled_does_not_make_up_for_a_reply_that_it_holds(
    mesh, wire, monkeypatch, background
):
    monkeypatch.setattr("cotal_sync._engine.receiving.unread.unread_delay", lambda *_: 600)
    monkeypatch.setattr("cotal_sync._engine.receiving.replies._RECORDING_TIME", 2.0)
    peer = mesh.connect("peer")
    web = mesh.endpoint("web")
    turn = web.conversation(peer.id).send("hi")
    inbox = wire.inbox(web)["name"]
    question = peer.receive(timeout=PATIENCE)
    question.progress("first")
    # The test is the sibling. It holds the first reply, and handles a DM that web has put off.
    held = wire.subscribe("sibling")
    wire.publish(f"$JS.API.CONSUMER.MSG.NEXT.DM_main.{inbox}", b"1", reply="sibling")
    (first,) = held.wait()
    naks = wire.subscribe("$JS.ACK.DM_main.>")
    peer.unicast(web.id, "unread")
    waiting = background(lambda: [reply.text for reply in turn.stream(PATIENCE)])
    put_off = eventually(lambda: [nak for nak in naks if nak.data.startswith(b"-NAK {")])
    wire.publish(put_off[0].subject, b"+ACK")
    question.reply("last")
    time.sleep(0.2)
    wire.publish(first.reply, b"-NAK")
    assert waiting.result(PATIENCE) == ["first", "last"]


@pytest.mark.mesh(auth=True)
def test_an_answer_for_an_absent_sibling_holds_up_no_turn_and_is_kept(mesh, wire, proxy, caller):
    mesh.agent("claude")
    bob = mesh.connect("bob")
    cut_off = caller(servers=proxy.url)
    ask = cut_off.futures.ask("bob", "mine")
    question = bob.receive(PATIENCE)
    proxy.cut(refuse=True)
    web = caller()
    eventually(lambda: not wire.inbox(web)["num_waiting"])
    question.reply("yours")
    assert web.ask("claude", "q", timeout=PATIENCE).text == "answer to: q"
    eventually(lambda: wire.is_drained(web))
    proxy.resume()
    assert ask.result(PATIENCE).text == "yours"


@pytest.mark.mesh(auth=True)
@pytest.mark.parametrize("timeout", [0, 0.5, PATIENCE])
def test_a_turn_ends_beside_a_sibling_that_is_never_without_a_dm(mesh, caller, background, timeout):
    mesh.agent("claude")
    running = Seen()
    done = threading.Event()
    service = caller()

    @service.on_dm(threads=8, ordered=False)
    def handle(dm):
        running(dm)
        done.wait(2 * PATIENCE if dm.text == "slow" else 0.7)

    service.start()
    other = mesh.endpoint("other")
    other.unicast(service.id, "slow")
    running.wait()

    def keep_busy():
        for _ in range(10 * PATIENCE):
            if not done.wait(0.2):
                other.unicast(service.id, "quick")

    background(keep_busy)
    turn = caller().conversation("claude").send("q")

    def result():
        with contextlib.suppress(NoReplyError):
            return turn.result(timeout)

    try:
        assert eventually(result).text == "answer to: q"
    finally:
        done.set()
    assert running.texts.count("slow") == 1
