"""Turns whose agent is idle so briefly that the broker overwrites the row before delivering it."""

import contextlib
import threading
import time

import pytest

import cotal_sync
from tests.conversations.scripts import texts
from tests.support import PATIENCE, eventually, on_both_meshes

pytestmark = on_both_meshes

PRESENCE = "KV_cotal_presence"


@contextlib.contextmanager
def rows_missed(wire, web):
    """The broker delivers no row, as happens for a moment whenever it is short of CPU."""

    def agent_row():
        return next(row for row in web.roster() if row.card.name == "claude")

    eventually(lambda: agent_row().status == "working")
    first_spell = agent_row().status_since
    names = [consumer["name"] for consumer in wire.consumers(PRESENCE)]

    def pause(request):
        return [wire.api(f"CONSUMER.PAUSE.{PRESENCE}_main.{name}", request) for name in names]

    assert all(answer["paused"] for answer in pause({"pause_until": "2200-01-01T00:00:00Z"}))
    yield
    pause({})
    eventually(lambda: agent_row().status_since != first_spell)


class TwoTurns:
    """A script that holds each of its first two turns after "on it", and fails some."""

    def __init__(self, failing=()):
        self._failing = failing
        self.began = {"question": threading.Event(), "next": threading.Event()}
        self.go = {"question": threading.Event(), "next": threading.Event()}

    def __call__(self, turn):
        time.sleep(0.01)  # The agent's stamps count in milliseconds.
        turn.say("on it")
        self.began[turn.text].set()
        self.go[turn.text].wait(PATIENCE)
        if turn.text in self._failing:
            turn.fail("rate_limit")
        turn.say(f"answer to: {turn.text}")
        time.sleep(0.01)


def miss_the_idle_row(mesh, wire, web, script, next_sender, *, whole_turn=False):
    """Our turn, which the agent has followed with another, unseen."""
    agent = mesh.agent("claude", script)
    turn = web.conversation("claude").send("question")
    assert script.began["question"].wait(PATIENCE)
    next_sender.unicast("claude", "next")
    agent.wait(2)
    with rows_missed(wire, web):
        script.go["question"].set()
        assert script.began["next"].wait(PATIENCE)
        if whole_turn:
            script.go["next"].set()
            eventually(lambda: wire.get("presence", agent.id)["status"] == "idle")
    script.go["next"].set()
    return turn


def test_the_answer_to_a_plain_message_is_still_not_the_result(mesh, wire, caller):
    web = caller().start()
    turn = miss_the_idle_row(mesh, wire, web, TwoTurns(), web)
    assert (turn.result(PATIENCE).text, turn.confirmed) == ("answer to: question", False)


@pytest.mark.parametrize("sender", ["web", "other"])
def test_the_next_turns_failure_does_not_fail_an_answered_turn(mesh, wire, caller, sender):
    web = caller().start()
    next_sender = web if sender == "web" else mesh.endpoint("other")
    turn = miss_the_idle_row(mesh, wire, web, TwoTurns(failing=["next"]), next_sender)
    assert (turn.result(PATIENCE).text, turn.confirmed) == ("answer to: question", False)


def test_the_next_turns_failure_fails_a_turn_that_has_a_lone_reply(mesh, wire, caller):
    script = TwoTurns(failing=["question", "next"])
    turn = miss_the_idle_row(mesh, wire, caller().start(), script, mesh.endpoint("other"))
    with pytest.raises(cotal_sync.PeerFailedError, match="may have been a later turn"):
        turn.result(PATIENCE)


@pytest.mark.parametrize("whole_turn", [False, True])
def test_a_turn_whose_failure_was_missed_is_not_confirmed(mesh, wire, caller, whole_turn):
    script = TwoTurns(failing=["question"])
    other = mesh.endpoint("other")
    turn = miss_the_idle_row(mesh, wire, caller().start(), script, other, whole_turn=whole_turn)
    eventually(turn.done)
    assert (texts(turn.replies()), turn.confirmed) == (["on it"], False)


def test_a_missed_wait_for_approval_does_not_end_the_turn(mesh, wire, caller):
    asked, approve, approved, go = (threading.Event() for _ in range(4))

    def script(turn):
        turn.say("on it")
        asked.set()
        approve.wait(PATIENCE)
        with turn.wait_for_approval():
            time.sleep(0.01)
        approved.set()
        go.wait(PATIENCE)
        return "the answer"

    mesh.agent("claude", script)
    web = caller().start()
    turn = web.conversation("claude").send("question")
    assert asked.wait(PATIENCE)
    with rows_missed(wire, web):
        approve.set()
        assert approved.wait(PATIENCE)
    with pytest.raises(cotal_sync.NoReplyError):
        turn.result(0.5)
    go.set()
    assert (turn.result(PATIENCE).text, turn.confirmed) == ("the answer", True)
