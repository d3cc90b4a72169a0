"""Conversations and asks with the stand-in for a connector's agent, with default options."""

import pickle
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import cotal_sync
from tests.conversations.scripts import Paused, texts
from tests.support import MAX_WAIT, Seen, eventually, listen, numbers, on_both_meshes
from tests.support.wire import validate

pytestmark = on_both_meshes


def test_a_turn_streams_every_reply_and_another_process_reads_it_again(
    mesh, wire, caller, store_location
):
    mesh.agent("claude", script := Paused())
    web = caller(store=store_location)
    turn = web.conversation("claude", id="ticket-17").send("why?")
    replies = iter(turn)
    assert (next(replies).text, turn.state, turn.done()) == ("on it", "sent", False)
    script.go.set()
    assert texts(replies) == ["answer to: why?"]
    assert web.conversation("claude", id="ticket-17").ask("and?").text == "answer to: and?"
    web.stop()

    first, second = caller(store=store_location).conversation("Claude", id="ticket-17").turns
    assert (first.id, first.state, first.question.text) == (turn.id, "done", "why?")
    assert texts(first.replies()) == ["on it", "answer to: why?"]
    assert first.replies()[0].seq < first.result().seq < second.result().seq
    assert texts(first.stream(after=first.replies()[0].seq)) == ["answer to: why?"]
    assert texts(first.stream(after=first.result().seq)) == []
    assert first.result().sender.name == "claude"
    assert first.question.context_id == second.question.context_id
    for *_, message in wire.stored("DM"):
        validate(message)


def test_a_turn_is_read_whole_by_a_process_that_starts_after_it_has_ended(mesh, caller):
    agent, web = mesh.agent("claude"), caller()
    web.conversation("claude", id="1").send("q")
    web.stop()
    agent.wait()
    eventually(lambda: not agent.unanswered)
    (turn,) = caller().conversation("claude", id="1").turns
    assert turn.result(MAX_WAIT).text == "answer to: q"
    assert texts(turn) == ["on it", "answer to: q"]


def test_ask_gives_the_last_reply_to_each_of_many_askers(mesh, caller):
    agent = mesh.agent("claude", role="helper")
    callers = [caller() for _ in range(4)]

    def ask(text):
        web = callers[int(text) % 4]
        ways = [
            lambda: web.ask("claude", text),
            lambda: web.ask(agent.id, text),
            lambda: web.ask_role("helper", text),
            lambda: web.futures.ask("claude", text).result(),
            lambda: web.futures.ask_role("helper", text).result(),
        ]
        return ways[int(text) % 5]().text

    with ThreadPoolExecutor(20) as pool:
        assert list(pool.map(ask, numbers(20))) == [f"answer to: {n}" for n in range(20)]


def test_an_agent_has_one_question_at_a_time_and_the_rest_go_in_order(mesh, caller):
    agent, web = mesh.agent("claude", script := Paused()), caller()
    turns = [web.conversation("claude", id=text).send(text) for text in numbers(4)]
    script.began.wait()
    assert [turn.state for turn in turns] == ["sent", "queued", "queued", "queued"]
    assert turns[1].cancel() and not turns[1].cancel()
    with pytest.raises(cotal_sync.NoReplyError, match="still queued") as waited:
        turns[2].result(0.1)
    assert (waited.value.reason, waited.value.receipt) == ("queued", None)
    script.go.set()
    assert turns[3].result(MAX_WAIT).text == "answer to: 3"
    assert agent.texts == ["0", "2", "3"]
    assert [turn.state for turn in turns] == ["done", "cancelled", "done", "done"]
    with pytest.raises(cotal_sync.TurnCancelledError):
        turns[1].result()


def test_a_cancelled_turn_frees_the_agent_only_once_it_is_idle(mesh, caller):
    agent, web = mesh.agent("claude", script := Paused()), caller()
    chat = web.conversation("claude")
    first = chat.send("first")
    script.began.wait()
    first.cancel()
    second = chat.send("second")
    assert (second.state, agent.texts) == ("queued", ["first"])
    script.go.set()
    assert texts(second.stream(MAX_WAIT)) == ["on it", "answer to: second"]


def test_a_timed_out_ask_says_why_and_can_be_waited_for_again(mesh, caller):
    go = threading.Event()

    def script(turn):
        with turn.wait_for_approval():
            go.wait(2 * MAX_WAIT)
        return "approved"

    agent, web = mesh.agent("claude", script), caller()
    web.roster()
    with pytest.raises(cotal_sync.NoReplyError) as first:
        web.ask("claude", "may I?", timeout=3)
    with pytest.raises(cotal_sync.NoReplyError) as second:
        web.ask("claude", "and I?", timeout=3)

    def reason():
        with pytest.raises(cotal_sync.NoReplyError) as waited:
            first.value.turn.result(0)
        return waited.value.reason

    eventually(lambda: reason() == "approval")
    assert first.value.receipt.message.text == "may I?"
    assert pickle.loads(pickle.dumps(first.value)).turn is None
    go.set()
    assert first.value.turn.result(MAX_WAIT).text == "approved"
    assert web.ask("claude", "third").text == "approved"
    assert agent.texts == ["may I?", "third"]  # Nobody was waiting for the second.
    assert second.value.turn.result(MAX_WAIT).text == "approved"


def test_the_queued_ask_of_a_process_that_has_gone_is_not_sent_after_its_timeout(mesh, caller):
    agent, web, gone = mesh.agent("claude", script := Paused()), caller(), caller()
    web.conversation("claude").send("first")
    chat = gone.conversation("claude", id="1")
    with ThreadPoolExecutor() as pool:
        pool.submit(chat.ask, "abandoned", timeout=1.5)
        eventually(lambda: chat.turns)
        gone.stop()
    time.sleep(1.5)
    script.go.set()
    assert web.ask("claude", "last").text == "answer to: last"
    assert agent.texts == ["first", "last"]


def test_a_failure_fails_its_own_turn_and_not_the_next(mesh, caller):
    def script(turn):
        if turn.text == "late":
            turn.say("on it")
        if turn.text != "good":
            turn.fail("rate_limit", "slow down")
        turn.reply("fine")

    mesh.agent("claude", script)
    web = caller()
    for text in ("late", "at once"):
        with pytest.raises(cotal_sync.PeerFailedError, match="rate_limit: 'slow down'") as failure:
            web.ask("claude", text, timeout=MAX_WAIT)
        assert (failure.value.condition.code, failure.value.turn.state) == ("rate_limit", "failed")
        assert web.ask("claude", "good", timeout=MAX_WAIT).text == "fine"


def test_another_senders_turn_ending_or_failing_does_not_end_ours(mesh, caller):
    go = threading.Event()

    def script(turn):
        if turn.sender.name == "other":
            go.wait(2 * MAX_WAIT)
            turn.fail("overloaded")
        return "ours"

    agent, web = mesh.agent("claude", script), caller()
    mesh.endpoint("other").unicast(agent.id, "theirs")
    eventually(lambda: [row for row in web.roster() if row.status == "working"])
    turn = web.conversation("claude").send("?")
    go.set()
    assert turn.result(MAX_WAIT).text == "ours"


def test_an_agent_that_goes_offline_fails_its_turn_and_those_behind_it(mesh, caller):
    agent, web = mesh.agent("claude", script := Paused()), caller()
    chat = web.conversation("claude")
    turns = [chat.send("first"), chat.send("second")]
    script.began.wait()
    agent.stop()
    for turn in turns:
        with pytest.raises(cotal_sync.PeerFailedError, match="is offline"):
            turn.result(MAX_WAIT)
    script.go.set()
    assert texts(turns[0].replies()) == ["on it"]


def test_a_role_of_agents_gets_a_question_for_each_free_one_and_a_conversation_stays(mesh, caller):
    script = Paused()
    agents = [mesh.agent(name, script, role="helper") for name in ("ann", "ben")]
    web = caller()
    chats = [web.conversation(role="helper") for _ in range(3)]
    turns = [chat.send(text) for chat, text in zip(chats, numbers(3), strict=True)]
    script.began.wait(2)
    assert [turn.state for turn in turns] == ["sent", "sent", "queued"]
    script.go.set()
    for chat, turn in zip(chats, turns, strict=True):
        holder = turn.result(MAX_WAIT).sender.id
        assert [chat.ask("more").sender.id for _ in range(2)] == [holder] * 2
    assert {delivery.kind for agent in agents for delivery in agent.received} == {"dm"}


def test_an_agent_that_takes_a_waiting_task_still_gives_its_last_reply(mesh, caller):
    web = caller()
    ask = web.futures.ask_role("helper", "early")
    turn = web.conversation(role="other").send("early too")
    eventually(lambda: not web.health()["pending_sends"])
    mesh.agent("ann", role="helper"), mesh.agent("ben", role="other")
    assert ask.result(MAX_WAIT).text == "answer to: early"
    assert texts(turn.stream(MAX_WAIT)) == ["on it", "answer to: early too"]


def test_until_ends_a_turn_sooner_although_nobody_waits(mesh, caller):
    mesh.agent("claude", script := Paused())
    chat = caller().conversation("claude", id="1", until=lambda reply: reply.text == "on it")
    turn = chat.send("a")
    eventually(lambda: caller().turn(turn.id).state == "done")
    script.go.set()
    assert texts(turn) == ["on it"]
    eventually(lambda: texts(turn.replies()) == ["on it", "answer to: a"])
    assert chat.ask("b").text == "on it"
    assert chat.ask("c", until=lambda reply: False).text == "answer to: c"


def test_a_services_handler_gets_an_agents_dm_only_outside_a_turn(mesh, caller):
    agent, service, web = mesh.agent("claude"), caller(), caller()
    dms = service.on_dm(Seen())
    service.start()
    for text in numbers(5):
        assert web.ask("claude", text).text == f"answer to: {text}"
    agent.say("web", "after the turns")
    assert texts(dms.wait()) == ["after the turns"]


def test_an_agent_can_answer_each_of_several_callers_by_their_one_name(mesh, caller):
    agent = mesh.agent("claude", lambda turn: agent.say(turn.sender.name, f"for {turn.text}"))
    assert [caller().ask("claude", text).text for text in "abc"] == ["for a", "for b", "for c"]


def test_a_slow_dm_handler_in_a_sibling_holds_up_no_turn_and_runs_once(mesh, caller):
    mesh.agent("claude")
    running, done = Seen(), threading.Event()
    for service in (caller(), caller()):
        service.on_dm(lambda dm: (running(dm), done.wait(2 * MAX_WAIT)))
        service.start()
    web = caller()
    web.ask("claude", "make the store")
    mesh.endpoint("other").unicast(service.id, "slow")
    running.wait()
    assert web.ask("claude", "q", timeout=MAX_WAIT).text == "answer to: q"
    done.set()
    assert len(running) == 1


def test_a_reply_for_a_sibling_with_another_store_is_left_for_it(mesh, caller, tmp_path):
    mesh.connect("bob").on_dm(lambda dm: dm.reply("yours"))
    other = caller(store=tmp_path / "other.db")
    warnings, dms = listen(other, "warning"), other.on_dm(Seen())
    other.start()
    turns = [caller().conversation("bob").send("?") for _ in range(2)]
    warnings.wait_for_code("other-store")
    assert [turn.result(MAX_WAIT).text for turn in turns] == ["yours"] * 2
    assert (dms, warnings.codes) == ([], ["other-store"])
