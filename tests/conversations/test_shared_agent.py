"""Turns with an agent that has other work, that restarts, or that nobody was watching."""

import contextlib
import threading
import time

import pytest

import cotal_sync
from tests.conversations.scripts import Paused, texts
from tests.support import PATIENCE, Seen, eventually, listen, numbers, on_both_meshes

pytestmark = on_both_meshes


def limited(turn):
    turn.say("on it")
    if turn.text == "too much":
        turn.fail("rate_limit")
    return f"answer to: {turn.text}"


def look_later(mesh, caller, ours, theirs, until=None):
    """Our turn, in a process that starts once the agent has had another asker's as well."""
    script = Paused()
    agent = mesh.agent("claude", lambda turn: script.go.wait(PATIENCE) and limited(turn))
    web = caller()
    web.conversation("claude", id="1").send(ours, until=until)
    web.stop()
    script.go.set()
    agent.wait()
    eventually(lambda: not agent.unanswered)
    time.sleep(0.01)  # The agent's stamps count in milliseconds.
    other = mesh.endpoint("other").conversation("claude").send(theirs)
    eventually(other.done)
    return caller().conversation("claude", id="1", until=until).turns[0]


def test_a_turn_whose_end_nobody_saw_is_not_confirmed(mesh, caller):
    turn = look_later(mesh, caller, "too much", "fine")
    eventually(turn.done)
    assert (texts(turn.replies()), turn.confirmed) == (["on it"], False)


def test_a_turn_whose_end_was_watched_is_confirmed(mesh, caller):
    mesh.agent("claude", script := Paused())
    turn = caller().conversation("claude").send("q")
    script.began.wait()
    assert not turn.confirmed
    script.go.set()
    assert (turn.result(PATIENCE).text, turn.confirmed) == ("answer to: q", True)


def test_another_askers_later_failure_is_not_put_down_to_an_answered_turn(mesh, caller):
    turn = look_later(mesh, caller, "fine", "too much")
    if mesh.auth:  # A credential cannot read the agent's DMs to others.
        with pytest.raises(cotal_sync.PeerFailedError, match="its turn for another message"):
            turn.result(PATIENCE)
    else:
        assert turn.result(PATIENCE).text == "answer to: fine"
    assert (texts(turn.replies()), turn.confirmed) == (["on it", "answer to: fine"], False)


@pytest.mark.parametrize("is_failed_first", [False, True])
def test_a_marked_answer_outranks_another_askers_failure(mesh, caller, is_failed_first):
    turn = look_later(mesh, caller, "fine", "too much", lambda reply: "answer" in reply.text)
    if is_failed_first and mesh.auth:  # An open mesh shows that the agent had moved on.
        without_until = caller().conversation("claude", id="1").turns[0]
        eventually(lambda: without_until.state == "failed")
    eventually(turn.done)
    assert (turn.state, turn.result().text, turn.confirmed) == ("done", "answer to: fine", True)


def test_a_lone_reply_before_a_failure_is_no_answer(mesh, caller):
    turn = look_later(mesh, caller, "too much", "too much")
    with pytest.raises(cotal_sync.PeerFailedError, match="the agent 'claude' ended its turn"):
        turn.result(PATIENCE)


@pytest.mark.parametrize("says_on_it", [True, False])
def test_the_answer_to_an_earlier_task_is_not_the_answer_to_a_question(mesh, caller, says_on_it):
    began, asked = Seen(), threading.Event()

    def script(turn):
        if turn.text == "task":
            if says_on_it:
                turn.say("on it")
            began(turn)
            asked.wait(PATIENCE)
        else:
            time.sleep(0.3)
        return f"answer to: {turn.text}"

    agent, web = mesh.agent("claude", script, role="helper"), caller()
    web.start()
    web.anycast("helper", "task")
    began.wait()
    eventually(lambda: [row for row in web.roster() if row.status == "working"])
    answer = web.futures.ask("claude", "question")
    agent.wait(2)
    asked.set()
    assert answer.result(PATIENCE).text == "answer to: question"


def test_questions_queued_for_a_name_go_to_the_agent_that_has_it_now(mesh, caller):
    old, web = mesh.agent("claude", script := Paused()), caller()
    sent, *queued = [web.conversation("claude", id=text).send(text) for text in "abc"]
    by_id = web.conversation(old.id).send("for the old one")
    script.began.wait()
    old.stop()
    script.go.set()
    new = mesh.agent("claude")
    eventually(lambda: [row.card.id for row in web.roster() if row.status == "idle"] == [new.id])
    for turn in (sent, by_id):
        with pytest.raises(cotal_sync.PeerFailedError, match="the agent 'claude' is offline"):
            turn.result(PATIENCE)
    assert texts(turn.result(PATIENCE) for turn in queued) == ["answer to: b", "answer to: c"]
    assert new.texts == ["b", "c"]


def test_asks_work_after_a_turn_that_failed_before_it_said_anything(mesh, caller):
    def script(turn):
        if turn.text == "first":
            turn.fail("rate_limit")
        return limited(turn)

    mesh.agent("claude", script)
    web = caller()
    with pytest.raises(cotal_sync.PeerFailedError, match="rate_limit"):
        web.ask("claude", "first", timeout=PATIENCE)
    for text in ("again", "and again"):
        assert web.ask("claude", text, timeout=PATIENCE).text == f"answer to: {text}"


def keep_busy(mesh, cleanup, *texts):
    """Have other askers put one question after another to the agent, until the test ends."""
    stop = threading.Event()

    def ask_again_and_again(asker, text):
        for _ in range(1000):
            with contextlib.suppress(cotal_sync.PeerFailedError):
                asker.ask("claude", text, timeout=PATIENCE)
            if stop.is_set():
                return

    for number, text in enumerate(texts):
        asker = mesh.endpoint(f"other-{number}")
        thread = threading.Thread(target=ask_again_and_again, args=(asker, text))
        thread.start()
        cleanup.callback(thread.join)
    cleanup.callback(stop.set)


def takes_a_moment(turn):
    turn.say("on it")
    time.sleep(0.03)
    if turn.text == "too much":
        turn.fail("rate_limit")
    return f"answer to: {turn.text}"


def confirmed_results(turns):
    """A row that the broker skips leaves a turn unconfirmed, but hardly ever."""
    results = {turn.question.text: turn.result().text for turn in turns if turn.confirmed}
    assert len(results) >= len(turns) - 3
    return results


def test_a_plain_message_to_a_busy_agent_shifts_no_later_answer(mesh, caller, cleanup):
    agent = mesh.agent("claude", takes_a_moment)
    web = caller()
    keep_busy(mesh, cleanup, "one", "two")
    agent.wait(3)
    turns = []
    for text in numbers(12):
        turns.append(web.conversation("claude").send(text))
        if text in ("1", "6"):
            web.unicast("claude", "plain")
        turns[-1].result(PATIENCE)
    assert all(result == f"answer to: {text}" for text, result in confirmed_results(turns).items())


def test_other_askers_failures_fail_no_turn_that_was_watched(mesh, caller, cleanup):
    agent = mesh.agent("claude", takes_a_moment)
    web = caller()
    keep_busy(mesh, cleanup, "too much", "too much")
    agent.wait(3)
    turns = []
    for text in numbers(20):
        turns.append(web.conversation("claude").send(text))
        eventually(turns[-1].done)
    assert all(result == f"answer to: {text}" for text, result in confirmed_results(turns).items())


def test_a_silent_failure_between_other_askers_turns_fails_the_turn(mesh, caller):
    go = threading.Event()

    def script(turn):
        go.wait(PATIENCE)
        if turn.text == "too much":
            turn.fail("rate_limit")
        return f"answer to: {turn.text}"

    agent = mesh.agent("claude", script)
    web, other = caller().start(), mesh.endpoint("other")
    events = listen(web, "presence")
    other.unicast("claude", "before")
    eventually(lambda: [row for row in web.roster() if row.status == "working"])
    turn = web.conversation("claude").send("too much")
    agent.wait(2)
    go.set()
    eventually(lambda: [e for e in events if e.presence.status == "idle" and e.presence.condition])
    other.unicast("claude", "after")
    with pytest.raises(cotal_sync.PeerFailedError, match="rate_limit"):
        turn.result(PATIENCE)
    assert not turn.confirmed
    assert web.ask("claude", "again", timeout=PATIENCE).text == "answer to: again"


def test_a_failure_counts_although_the_agent_clears_it_before_its_next_turn(mesh, caller):
    agent = mesh.agent("claude", takes_a_moment)
    web = caller().start()
    turn = web.conversation("claude").send("too much")
    eventually(lambda: [row for row in web.roster() if row.status == "idle" and row.condition])
    agent.endpoint.set_condition(None)
    eventually(lambda: not any(row.condition for row in web.roster()))
    mesh.endpoint("other").ask("claude", "next", timeout=PATIENCE)
    with pytest.raises(cotal_sync.PeerFailedError, match="rate_limit"):
        turn.result(PATIENCE)
    assert web.ask("claude", "again", timeout=PATIENCE).text == "answer to: again"
