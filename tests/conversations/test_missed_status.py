"""Turns whose agent is idle so briefly that the broker overwrites the row before delivering it."""

import contextlib
import threading
import time

import pytest

import cotal_sync
from tests.conversations.scripts import texts
from tests.support import PATIENCE, Seen, eventually, on_both_meshes

pytestmark = on_both_meshes

PRESENCE = "KV_cotal_presence"


@contextlib.contextmanager
def watches_paused(wire):
    """The broker delivers no row, as happens for a moment whenever it is short of CPU."""
    names = [consumer["name"] for consumer in wire.consumers(PRESENCE)]

    def pause(request):
        return [wire.api(f"CONSUMER.PAUSE.{PRESENCE}_main.{name}", request) for name in names]

    assert all(answer["paused"] for answer in pause({"pause_until": "2200-01-01T00:00:00Z"}))
    yield
    pause({})


@contextlib.contextmanager
def rows_missed(wire, web):
    def agent_row():
        return next(row for row in web.roster() if row.card.name == "claude")

    eventually(lambda: agent_row().status == "working")
    first_spell = agent_row().status_since
    with watches_paused(wire):
        yield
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
def test_the_next_turns_failure_is_not_put_down_to_an_answered_turn(mesh, wire, caller, sender):
    web = caller().start()
    next_sender = web if sender == "web" else mesh.endpoint("other")
    turn = miss_the_idle_row(mesh, wire, web, TwoTurns(failing=["next"]), next_sender)
    if mesh.auth and sender == "other":  # A credential cannot read the agent's DMs to others.
        with pytest.raises(cotal_sync.PeerFailedError, match="its turn for another message"):
            turn.result(PATIENCE)
    else:
        assert turn.result(PATIENCE).text == "answer to: question"
    assert not turn.confirmed


def test_the_next_turns_failure_fails_a_turn_that_has_a_lone_reply(mesh, wire, caller):
    script = TwoTurns(failing=["question", "next"])
    turn = miss_the_idle_row(mesh, wire, caller().start(), script, mesh.endpoint("other"))
    with pytest.raises(cotal_sync.PeerFailedError, match="its turn for another message"):
        turn.result(PATIENCE)


@pytest.mark.parametrize("whole_turn", [False, True])
def test_a_turn_whose_failure_was_missed_is_not_confirmed(mesh, wire, caller, whole_turn):
    script = TwoTurns(failing=["question"])
    other = mesh.endpoint("other")
    turn = miss_the_idle_row(mesh, wire, caller().start(), script, other, whole_turn=whole_turn)
    eventually(turn.done)
    assert (texts(turn.replies()), turn.confirmed) == (["on it"], False)


class NeedsApproval:
    """A script whose turn for one text has a brief wait for approval, and may then fail."""

    def __init__(self, text, *, fails=False):
        self._text = text
        self._fails = fails
        self.asked, self.approve, self.approved, self.go = (threading.Event() for _ in range(4))

    def __call__(self, turn):
        time.sleep(0.01)  # The agent's stamps count in milliseconds.
        turn.say("on it")
        if turn.text == self._text:
            turn.say("about to deploy")
            self.asked.set()
            self.approve.wait(PATIENCE)
            with turn.wait_for_approval():
                time.sleep(0.01)
            self.approved.set()
            self.go.wait(PATIENCE)
            if self._fails:
                turn.fail("rate_limit")
        else:
            time.sleep(0.3)
        return f"answer to: {turn.text}"

    def miss_the_wait(self, wire, web):
        assert self.asked.wait(PATIENCE)
        with rows_missed(wire, web):
            self.approve.set()
            assert self.approved.wait(PATIENCE)


def test_a_missed_wait_for_approval_does_not_end_the_turn(mesh, wire, caller):
    mesh.agent("claude", script := NeedsApproval("question"))
    web = caller().start()
    turn = web.conversation("claude").send("question")
    script.miss_the_wait(wire, web)
    with pytest.raises(cotal_sync.NoReplyError):
        turn.result(0.5)
    script.go.set()
    assert (turn.result(PATIENCE).text, turn.confirmed) == ("answer to: question", True)


def test_a_missed_wait_for_approval_hides_no_failure(mesh, wire, caller):
    mesh.agent("claude", script := NeedsApproval("question", fails=True))
    web = caller().start()
    turn = web.conversation("claude").send("question")
    script.miss_the_wait(wire, web)
    script.go.set()
    with pytest.raises(cotal_sync.PeerFailedError, match="rate_limit"):
        turn.result(PATIENCE)


def test_a_missed_wait_in_an_earlier_plain_messages_turn_is_no_new_turn(mesh, wire, caller):
    sent = threading.Event()
    script = NeedsApproval("plain")
    agent = mesh.agent("claude", lambda turn: sent.wait(PATIENCE) and script(turn))
    web = caller().start()
    web.unicast("claude", "plain")
    turn = web.conversation("claude").send("question")
    agent.wait(2)
    sent.set()
    script.miss_the_wait(wire, web)
    script.go.set()
    assert turn.result(PATIENCE).text == "answer to: question"


def test_an_agent_whose_replies_overtake_its_first_row_is_known_for_one(
    mesh, wire, caller, background
):
    web = caller()
    dms = web.on_dm(Seen())
    turn = web.start().conversation(role="helper").send("question")
    # The watch stays stalled until the endpoint makes it again.
    with watches_paused(wire):
        result = background(turn.result, PATIENCE)
        agent = mesh.agent("claude", role="helper")
        assert result.result().text == "answer to: question"
    agent.say(web.id, "no reply")
    assert dms.wait()[0].text == "no reply"
