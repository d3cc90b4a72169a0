"""A question whose sender was killed as it sent it, and that nobody took up for a long time."""

import signal
import subprocess
import sys
import time

import pytest

from cotal_sync._conversations import driver, sending
from tests.conversations.scripts import texts
from tests.support import PATIENCE, eventually

WINDOW = 0.2

ASKER = """
import os, signal, sys, cotal_sync
from cotal_sync._session.session import Session
link, store, target, when = sys.argv[1:]
send_as = Session.send_as

def die(*arguments):
    if when == "after":
        send_as(*arguments)
    os.kill(os.getpid(), signal.SIGKILL)

Session.send_as = die
web = cotal_sync.CotalEndpoint(link, name="web", store=store)
web.conversation(id="1", **{target: "claude"}).send("question")
"""


@pytest.fixture
def resume(mesh, wire, tmp_path, monkeypatch):
    """Kills an asker, and gives its turn once the broker has forgotten the question's id."""
    monkeypatch.setattr(sending, "_SEARCH_AFTER", WINDOW / 2)
    monkeypatch.setattr(driver, "_RESEND_AFTER", WINDOW / 2)
    store = tmp_path / "store.db"
    web = mesh.endpoint("web", identity="web", store=store).start()
    for stream in ("DM_main", "TASK_main"):
        config = wire.api(f"STREAM.INFO.{stream}")["config"]
        shorter = config | {"duplicate_window": int(WINDOW * 1e9)}
        assert "error" not in wire.api(f"STREAM.UPDATE.{stream}", shorter)

    def resume(target, when):
        command = [sys.executable, "-c", ASKER, mesh.link, store, target, when]
        assert subprocess.run(command, timeout=PATIENCE).returncode == -signal.SIGKILL
        time.sleep(5 * WINDOW)
        return web.conversation(id="1", **{target: "claude"}).turns[0]

    return resume


@pytest.mark.parametrize("when", ["before", "after"])
def test_an_agent_gets_it_once_and_its_replies_are_kept(mesh, wire, resume, when):
    agent = mesh.agent("claude")
    mesh.endpoint("web").conversation("claude").ask("earlier")
    turn = resume("to", when)
    assert texts(turn.stream(PATIENCE)) == ["on it", "answer to: question"]
    assert [message["id"] for *_, message in wire.stored("DM")].count(turn.id) == 1
    assert agent.texts == ["earlier", "question"]


@pytest.mark.parametrize("when", ["before", "after"])
def test_a_task_is_queued_once(wire, resume, when):
    turn = resume("role", when)
    eventually(lambda: turn.state == "sent")
    assert wire.state("TASK")["messages"] == 1
