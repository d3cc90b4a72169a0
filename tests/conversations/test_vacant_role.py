"""Questions for a role that has no live holder, and whoever then comes to hold it."""

import os
import threading
import time
from pathlib import Path

import pytest

import cotal_sync
from tests.conversations.scripts import texts
from tests.support import MAX_WAIT, Seen, echo, eventually, numbers, on_both_meshes

pytestmark = on_both_meshes


def slow_script(turn):
    """The pause lets a second question arrive, to which the answer would then be tied."""
    turn.say("on it")
    time.sleep(0.2)
    return f"answer to: {turn.text}"


def queued_tasks(wire):
    """None until the first connection to an open mesh has made the stream."""
    return wire.api("STREAM.INFO.TASK_main").get("state", {}).get("messages")


def test_an_agent_that_comes_later_gives_each_turn_its_own_answer(mesh, caller, store_location):
    turns = [
        caller(store=store_location).conversation(role="helper").send(text) for text in numbers(3)
    ]
    assert [turn.state for turn in turns] == ["sent"] * 3
    with pytest.raises(cotal_sync.NoReplyError) as waited:
        turns[2].result(0)
    assert waited.value.reason == "no-holder"
    agent = mesh.agent("claude", slow_script, role="helper")
    assert turns[2].result(MAX_WAIT).text == "answer to: 2"
    assert [texts(turn) for turn in turns] == [["on it", f"answer to: {n}"] for n in range(3)]
    assert agent.texts == numbers(3)


@pytest.mark.parametrize("was_seen", [False, True])
def test_an_agent_that_comes_later_gives_each_ask_its_own_answer(mesh, wire, caller, was_seen):
    callers = [caller(), caller()]
    if was_seen:
        earlier = mesh.agent("earlier", role="helper")
        assert [web.ask_role("helper", "?").text for web in callers] == ["answer to: ?"] * 2
        earlier.stop()
        eventually(lambda: all(web.roster()[0].status == "offline" for web in callers))
    asks = [callers[n % 2].futures.ask_role("helper", str(n)) for n in range(4)]
    eventually(lambda: queued_tasks(wire) == 4)
    agent = mesh.agent("claude", slow_script, role="helper")
    assert [ask.result(MAX_WAIT).text for ask in asks] == [f"answer to: {n}" for n in range(4)]
    assert sorted(agent.texts) == numbers(4)


def test_an_ask_always_queues_its_task(wire, caller):
    web = caller()
    for count in (1, 2):
        with pytest.raises(cotal_sync.NoReplyError, match="the task waits for one"):
            web.ask_role("helper", "?", timeout=1)
        assert queued_tasks(wire) == count


def test_a_workers_failure_reaches_an_ask_that_replies_to_something(mesh, wire, caller):
    ask = caller().futures.ask_role("r", "?", reply_to="an-earlier-message")
    eventually(lambda: queued_tasks(wire))
    mesh.peer("worker", Exception("card declined"), role="r")
    assert str(ask.exception(MAX_WAIT)) == "card declined"


def test_an_agent_that_takes_a_task_and_fails_in_silence_fails_its_turn(mesh, caller):
    turn = caller().conversation(role="helper").send("?")
    mesh.agent("claude", lambda turn: turn.fail("rate_limit"), role="helper")
    with pytest.raises(cotal_sync.PeerFailedError, match=r"'claude'.*rate_limit"):
        turn.result(MAX_WAIT)


def test_a_cancelled_task_in_the_queue_spoils_no_later_answer(mesh, caller):
    web = caller()
    web.conversation(role="helper").send("cancelled").cancel()
    turn = web.conversation(role="helper").send("wanted")
    mesh.agent("claude", slow_script, role="helper")
    assert texts(turn.stream(MAX_WAIT)) == ["on it", "answer to: wanted"]


def test_a_task_that_idle_agents_pass_over_holds_up_nothing(mesh, caller):
    web = caller()
    web.conversation(role="helper").send("ignored")
    mesh.agent("claude", lambda turn: None, role="helper").wait()
    mesh.agent("other", role="helper")
    assert web.conversation("other").ask("next", timeout=MAX_WAIT).text == "answer to: next"


def test_workers_that_come_later_work_side_by_side(mesh, wire, caller):
    web, together = caller(), threading.Barrier(6, timeout=MAX_WAIT)
    turns = [web.conversation(role="r").send(text) for text in "abc"]
    asks = [web.futures.ask_role("r", text) for text in "def"]
    eventually(lambda: queued_tasks(wire) == 6)
    worker = mesh.connect("worker", role="r")
    worker.on_task(lambda task: (together.wait(), echo(task)), threads=6)
    assert [each.result(MAX_WAIT).text for each in asks + turns] == list("defabc")


def test_workers_that_are_restarting_get_every_task_queued_with_no_store(mesh, wire):
    worker, web = mesh.connect("worker", role="r"), mesh.endpoint("web", store=None)
    web.wait_for_peer("worker")
    worker.stop()
    eventually(lambda: web.roster()[0].status == "offline")
    asks = [web.futures.ask_role("r", text) for text in "abc"]
    eventually(lambda: queued_tasks(wire) == 3)
    mesh.connect("successor", role="r").on_task(echo)
    assert [ask.result(MAX_WAIT).text for ask in asks] == list("abc")
    assert not Path(os.environ["XDG_STATE_HOME"]).exists()


def test_a_worker_with_no_roster_row_is_held_up_by_no_task_that_it_has_taken(mesh, caller):
    web, together, taken = caller(), threading.Barrier(3, timeout=MAX_WAIT), Seen()

    def work(task):
        taken(task)
        if task.text in "abc":
            together.wait()
        if task.text != "unanswered":
            echo(task)

    mesh.connect("worker", role="r", register_presence=False).on_task(work, threads=3)
    web.conversation(role="r").send("unanswered")
    taken.wait()
    assert web.ask_role("r", "first", timeout=MAX_WAIT).text == "first"
    asks = [web.futures.ask_role("r", text) for text in "abc"]
    assert [ask.result(MAX_WAIT).text for ask in asks] == list("abc")


def test_a_worker_that_comes_later_needs_no_writable_store(mesh, wire, tmp_path):
    (tmp_path / "a file").touch()
    web = mesh.endpoint("web", store=tmp_path / "a file" / "store.db")
    ask = web.futures.ask_role("r", "?")
    eventually(lambda: queued_tasks(wire))
    mesh.connect("worker", role="r").on_task(echo)
    assert ask.result(MAX_WAIT).text == "?" and web.health()["ok"]
