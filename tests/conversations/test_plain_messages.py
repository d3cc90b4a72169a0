"""Turns with an agent that also has a plain DM or task of ours, which does not wait its turn."""

import threading
import time

import pytest

import cotal_sync
from tests.conversations.scripts import texts
from tests.support import PATIENCE, Seen, eventually, listen, on_both_meshes
from tests.support.wire import now_ms

pytestmark = on_both_meshes


class Slow:
    """A script that holds the answer to "question" until it is let go."""

    def __init__(self):
        self.began = threading.Event()
        self.go = threading.Event()
        self.starts = Seen()

    def __call__(self, turn):
        self.starts(now_ms())
        time.sleep(0.01)  # The agent's stamps count in milliseconds.
        turn.say("on it")
        if turn.text == "question":
            self.began.set()
            self.go.wait(PATIENCE)
        time.sleep(0.1)
        return f"answer to: {turn.text}"


@pytest.mark.parametrize("looks_late", [False, True])
@pytest.mark.parametrize("kind", ["dm", "task"])
def test_the_answer_to_a_later_plain_message_is_not_the_result(mesh, caller, kind, looks_late):
    agent = mesh.agent("claude", script := Slow(), role="helper")
    web = caller().start()
    events = listen(web, "presence")
    turn = web.conversation("claude").send("question")
    assert script.began.wait(PATIENCE)
    web.unicast("claude", "plain") if kind == "dm" else web.anycast("helper", "plain")
    agent.wait(2)
    script.go.set()
    if looks_late:
        time.sleep(0.5)
    assert turn.result(PATIENCE).text == "answer to: question"

    def idle_rows():
        rows = [event.presence for event in events if event.type == "update"]
        return [row for row in rows if row.card.id == agent.id and row.status == "idle"]

    # Now and then the broker overwrites the idle row between the two before it has delivered it.
    _, second_start = script.starts.wait(2)
    assert turn.confirmed == (eventually(idle_rows)[0].status_since <= second_start)


def test_a_failure_on_a_later_plain_message_does_not_fail_the_turn(mesh, caller):
    slow = Slow()

    def script(turn):
        answer = slow(turn)
        return turn.fail("rate_limit") if turn.text == "plain" else answer

    agent = mesh.agent("claude", script)
    web = caller().start()
    turn = web.conversation("claude").send("question")
    assert slow.began.wait(PATIENCE)
    web.unicast("claude", "plain")
    agent.wait(2)
    slow.go.set()
    eventually(lambda: [row for row in web.roster() if row.condition])
    assert turn.result(PATIENCE).text == "answer to: question"


def test_an_answer_that_is_tied_to_an_ignored_plain_message_is_the_result(mesh, caller):
    slow = Slow()
    slow.go.set()
    agent = mesh.agent("claude", lambda turn: turn.text == "question" and slow(turn))
    web = caller().start()
    notice = web.unicast("claude", "for your information")
    agent.wait()
    answer = web.ask("claude", "question", timeout=PATIENCE)
    assert (answer.text, answer.message.reply_to) == ("answer to: question", notice.id)


def test_an_answer_to_a_plain_message_alone_ends_no_turn(mesh, caller):
    asked = threading.Event()

    def script(turn):
        if turn.text == "plain":
            asked.wait(PATIENCE)
            turn.reply("answer to: plain")

    agent = mesh.agent("claude", script)
    web = caller().start()
    web.unicast("claude", "plain")
    turn = web.conversation("claude").send("question")
    agent.wait(2)
    asked.set()
    eventually(turn.replies)
    with pytest.raises(cotal_sync.NoReplyError):
        turn.result(1)
    agent.say(web.id, "answer to: question")
    assert turn.result(PATIENCE).text == "answer to: question"
    assert texts(turn.replies()) == ["answer to: plain", "answer to: question"]
