"""A question whose sender was killed as it sent it."""

import signal
import subprocess
import sys

import pytest

from tests.conversations.scripts import texts
from tests.support import MAX_WAIT, eventually

ASKER = """
import os, signal, sys, cotal_sync
from cotal_sync._session.session import Session
link, store, target, when, marks = sys.argv[1:]
send_outgoing = Session.send_outgoing

def die(*arguments):
    if when == "after":
        send_outgoing(*arguments)
    os.kill(os.getpid(), signal.SIGKILL)

Session.send_outgoing = die
web = cotal_sync.CotalEndpoint(link, name="web", store=store)
web.conversation(id="1", marks=marks == "True", **{target: "claude"}).send("question")
"""


@pytest.fixture
def resume(mesh, tmp_path, skip_ahead):
    """Kills an asker, and gives its turn as another process finds it."""
    store = tmp_path / "store.db"
    web = mesh.endpoint("web", identity="web", store=store).start()

    def resume(target, when, marks=True, seconds_later=5):
        command = [sys.executable, "-c", ASKER, mesh.link, store, target, when, str(marks)]
        assert subprocess.run(command, timeout=MAX_WAIT).returncode == -signal.SIGKILL
        skip_ahead(seconds_later)
        return web.conversation(id="1", **{target: "claude"}).turns[0]

    return resume


@pytest.mark.parametrize("when", ["before", "after"])
def test_an_agent_gets_it_once_and_its_replies_are_kept(mesh, wire, resume, when):
    agent = mesh.agent("claude")
    mesh.endpoint("web").conversation("claude").ask("earlier")
    turn = resume("to", when)
    assert texts(turn.stream(MAX_WAIT)) == ["on it", "answer to: question"]
    assert [message["id"] for *_, message in wire.stored("DM")].count(turn.id) == 1
    assert agent.texts == ["earlier", "question"]


@pytest.mark.parametrize("when", ["before", "after"])
def test_a_task_is_queued_once(wire, resume, when):
    turn = resume("role", when)
    eventually(lambda: turn.state == "sent")
    assert wire.state("TASK")["messages"] == 1


def test_an_untied_answer_without_marks_does_not_wait_for_a_receipt_that_was_lost(mesh, resume):
    agent = mesh.agent("claude", old_connector=True)
    turn = resume("to", "after", marks=False, seconds_later=70)
    assert texts(turn.stream(MAX_WAIT)) == ["on it", "answer to: question"]
    assert agent.texts == ["question"]
