import hashlib
import json
from concurrent.futures import ThreadPoolExecutor

import pytest

import cotal_sync
from cotal_sync._rules.asking import Sibling
from tests.support import MAX_WAIT, Seen, echo, eventually, listen, numbers, on_both_meshes
from tests.support.messaging import lasting, send_all
from tests.support.wire import envelope, validate


def answer_to(question, asker, text="late"):
    subject = f"cotal.main.inst.{asker.id}.local.raw"
    return subject, envelope(text, to=asker.id, contextId=question.context_id)


@on_both_meshes
def test_32_threads_each_get_their_own_100_answers(mesh, wire):
    mesh.connect("bob").on_dm(echo)
    alice = mesh.connect("alice")

    def ask_all(thread):
        return [alice.ask("bob", text).text for text in numbers(100, thread * 100)]

    with ThreadPoolExecutor(32) as pool:
        assert [text for texts in pool.map(ask_all, range(32)) for text in texts] == numbers(3200)
    eventually(lambda: wire.is_drained(alice))


@on_both_meshes
def test_a_single_handler_thread_with_a_backlog_can_ask_a_third_peer(mesh):
    mesh.connect("oracle").on_dm(echo)
    middle, answers = mesh.connect("middle"), Seen()
    send_all(mesh.connect("alice"), middle.id, numbers(300))
    middle.on_dm(lambda dm: answers(middle.ask("oracle", dm.text)))
    answers.wait(300)
    assert answers.texts == numbers(300)


@on_both_meshes
def test_the_next_ask_succeeds_after_2000_late_answers(mesh, wire):
    mesh.connect("bob").on_dm(echo)
    alice = mesh.connect("alice")
    questions = []
    for _ in range(20):  # An ask that ran out of time before it was stored does not count.
        asks = [
            alice.futures.ask("local.raw", "?", timeout=1) for _ in range(2000 - len(questions))
        ]
        errors = [ask.exception(MAX_WAIT) for ask in asks]
        questions += [e.receipt.message for e in errors if isinstance(e, cotal_sync.NoReplyError)]
    wire.store_many([answer_to(question, alice) for question in questions])

    assert alice.ask("bob", "next").text == "next"
    eventually(lambda: alice.ask("bob", "again") and alice.health()["late_replies"] == 2000)
    assert [dm.text for dm in alice.on_dm(Seen()).wait(2000)] == ["late"] * 2000


@on_both_meshes
def test_only_the_peer_asked_can_answer_and_only_with_the_context(mesh, wire):
    alice, others = mesh.connect("alice"), Seen()
    alice.on_dm(others)
    questions = wire.subscribe("cotal.main.inst.local.raw.>")
    asks = [alice.futures.ask("local.raw", text) for text in ("first", "second")]
    first, second = (json.loads(message.data) for message in questions.wait(2))
    validate(first)
    assert first["contextId"] != second["contextId"]

    wire.dm(alice.id, "a stranger", sender="local.other", contextId=first["contextId"])
    wire.dm(alice.id, "another thread", contextId="mine", replyTo=first["id"])
    wire.dm(alice.id, "uncorrelated")
    wire.dm(alice.id, "by context", contextId=first["contextId"], replyTo=second["id"])
    wire.dm(alice.id, "by replyTo", replyTo=second["id"])
    wire.dm(alice.id, "once more", contextId=first["contextId"])
    assert [ask.result().text for ask in asks] == ["by context", "by replyTo"]
    others.wait(4)
    assert others.texts == ["a stranger", "another thread", "uncorrelated", "once more"]


@on_both_meshes
def test_an_endpoint_can_ask_itself_and_its_own_role(mesh):
    solo = mesh.connect("solo", role="solver")
    solo.on_dm(lambda dm: dm.reply("answer"))
    solo.on_task(lambda task: task.reply("solution"))
    assert solo.ask(solo.id, "question").text == "answer"
    assert solo.ask_role("solver", "problem").text == "solution"


@on_both_meshes
def test_no_reply_carries_the_receipt_and_the_late_answer_is_an_event(mesh, wire):
    mesh.connect("takes no tasks", role="idle")
    alice = mesh.connect("alice")
    late = listen(alice, "late-reply")
    with pytest.raises(TimeoutError, match="no answer from role 'idle'") as failure:
        alice.ask_role("idle", "?", timeout=2)
    assert failure.value.code == "no-reply"
    assert failure.value.receipt.id == wire.stored("TASK")[0][2]["id"]
    wire.store(*answer_to(failure.value.receipt.message, alice))
    assert late.wait()[0].text == "late"
    eventually(lambda: wire.is_drained(alice))


@on_both_meshes
def test_receive_reads_what_follows_the_first_answer(mesh):
    mesh.connect("bob").on_dm(lambda dm: [dm.reply(text) for text in ("on it", "half", "done")])
    alice = mesh.connect("alice")
    for _ in range(10):
        assert alice.ask("bob", "?").text == "on it"
        for expected in ("half", "done"):
            with alice.receive(MAX_WAIT) as more:
                assert more.text == expected


@pytest.mark.mesh(auth=True)
def test_a_late_answer_that_comes_before_receive_is_called_keeps_its_place(mesh, monkeypatch):
    monkeypatch.setattr("cotal_sync._engine.receiving.inbox._FOLLOW_UP_WAIT", MAX_WAIT)
    monkeypatch.setattr("cotal_sync._engine.receiving.inbox._LINGER", MAX_WAIT)
    mesh.connect("bob").on_dm(lambda dm: [dm.reply(text) for text in ("on it", "half", "done")])
    alice = mesh.connect("alice")
    alice.ask("bob", "?")
    eventually(lambda: alice.health()["unclaimed"] == 2)
    assert [alice.receive(MAX_WAIT).text for _ in range(2)] == ["half", "done"]


@on_both_meshes
def test_an_ask_stays_open_across_a_reconnect(mesh, proxy):
    bob = mesh.connect("bob")
    alice = mesh.connect("alice", servers=proxy.url)
    ask = alice.futures.ask("bob", "?", timeout=MAX_WAIT)
    question = bob.receive(MAX_WAIT)
    proxy.cut(refuse=True)
    eventually(lambda: alice.health()["state"] == "reconnecting")
    proxy.resume()
    eventually(lambda: alice.health()["state"] == "connected")
    question.reply("!")
    assert ask.result().text == "!"


@on_both_meshes
def test_siblings_on_one_inbox_each_get_their_own_answers(mesh, wire):
    bob = mesh.connect("bob")
    bob.on_dm(echo)
    shared = lasting(mesh)
    callers = [mesh.endpoint("web", **shared) for _ in range(4)]
    for caller in callers:
        caller.ask("bob", "connect")
    send_all(bob, callers[0].id, ["ordinary"])

    def ask_all(n):
        return [callers[n % 4].ask("bob", text).text for text in numbers(20, n * 20)]

    with ThreadPoolExecutor(8) as pool:
        assert [text for texts in pool.map(ask_all, range(4)) for text in texts] == numbers(80)
        handled = mesh.connect("web", **shared).on_dm(Seen())
        assert [text for texts in pool.map(ask_all, range(8)) for text in texts] == numbers(160)
    eventually(lambda: wire.is_drained(callers[0]))
    assert handled.texts == ["ordinary"]


def test_a_gone_siblings_answer_is_handed_back_until_its_deadline(mesh, proxy, wire):
    shared = lasting(mesh)
    handled = mesh.connect("web", servers=proxy.url, **shared).on_dm(Seen())
    gone = mesh.endpoint("web", **shared)
    gone.unicast("local.other", "connect")
    questions = wire.subscribe("cotal.main.inst.local.raw.>")
    gone.futures.ask("local.raw", "?", timeout=3)
    question = json.loads(questions.wait()[0].data)
    gone.stop()
    wire.dm(gone.id, "orphan", contextId=question["contextId"])
    assert handled.wait()[0].text == "orphan"
    assert handled[0].delivery_count > 1
    assert any(frame.body.startswith(b"-NAK {") for frame in proxy.published("$JS.ACK.DM"))


def test_a_forged_deadline_cannot_keep_a_dm_circling_for_ever(mesh, wire, monkeypatch):
    monkeypatch.setattr(Sibling, "is_gone", lambda _, now, age, deliveries: deliveries > 5)
    alice, seen = mesh.connect("alice", **lasting(mesh)), Seen()
    alice.on_dm(seen)
    principal = hashlib.sha256(alice.id.encode()).hexdigest()[:12]
    wire.dm(
        alice.id, "forged", contextId=f"ask.{principal}.{'0' * 12}.{'9' * 15}.x1234567.{'0' * 32}"
    )
    assert [(dm.text, dm.delivery_count) for dm in seen.wait()] == [("forged", 6)]


def test_an_answer_to_an_ask_from_before_a_restart_reaches_the_handler(mesh):
    alice, bob, seen = mesh.connect("alice"), mesh.connect("bob"), Seen()
    alice.on_dm(seen)
    alice.futures.ask(bob.id, "q", timeout=600)
    question = bob.receive(MAX_WAIT)
    alice.stop()
    alice.start()
    question.reply("answer")
    assert seen.wait()[0].text == "answer"


@pytest.mark.mesh(auth=True)
def test_a_caller_with_no_inbox_does_not_send_a_question_that_it_fails(mesh, wire):
    alice = mesh.endpoint("alice", creds=mesh.mint(provision=False))
    with pytest.raises(cotal_sync.DmDurableMissingError):
        alice.ask("local.bob", "do it")
    alice.unicast("local.bob", "sentinel")
    assert [message["parts"][0]["text"] for _, _, message in wire.stored("DM")] == ["sentinel"]
