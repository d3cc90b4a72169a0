"""Real processes that ask agents and are killed at random, with default options.

``COTAL_SYNC_TEST_QUESTIONS=500`` gives the full size, which has eight askers.
"""

import itertools
import json
import os
import random
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import pytest

from cotal_sync.testing import LocalMesh
from tests.conversations.asker import AGENTS, conversation
from tests.support import MAX_WAIT, eventually, on_both_meshes, postgres

QUESTIONS = int(os.environ.get("COTAL_SYNC_TEST_QUESTIONS", 24))
ASKERS = min(8, QUESTIONS // 8)
#: One process is killed after every so many answers.
KILL_EVERY = max(6, QUESTIONS // 25)
#: Seconds after which the broker delivers again what a killed process was holding.
ACK_WAIT = 60
TIME_LIMIT = 5 * ACK_WAIT + QUESTIONS
STORES = ["SQLite", "a store for each process"]
if os.environ.get("COTAL_SYNC_TEST_POSTGRES"):
    STORES.append("PostgreSQL")


def replies_to(number):
    """Up to three reports of progress, and the answer."""
    return [*(f"{number}: step {step}" for step in range(number % 4)), f"{number}: the answer"]


def script(turn):
    """Every third question is answered only after the agent has gone idle and taken others."""
    number = int(turn.text)
    *progress, answer = replies_to(number)
    for text in progress:
        turn.say(text)
    if number % 3:
        turn.finish(answer)
    else:
        turn.defer()
        threading.Timer(random.uniform(0.1, 1.5), turn.finish, [answer]).start()


class Process:
    """An asker or an ``on_turn`` worker. After a kill it goes on with the questions it had left."""

    def __init__(self, link, options, output, numbers, *, handles):
        self._spec = {"link": link, "options": options, "handles": handles}
        self._output = output
        self.options = options
        self.numbers = numbers
        output.touch()
        self._start()

    def seen(self, kind):
        """The number of each question that it has reported as ``kind``, and what it saw."""
        events = map(json.loads, self._output.read_text().split("\n")[:-1])
        return [(number, value) for each, number, value in events if each == kind]

    def unanswered(self):
        return sorted(set(self.numbers) - dict(self.seen("answered")).keys())

    def kill(self):
        self._process.kill()
        self._process.stdin.close()
        assert self._process.wait() == -signal.SIGKILL

    def restart(self):
        self.kill()
        self._start()

    def _start(self):
        spec = json.dumps(self._spec | {"numbers": self.unanswered()})
        with self._output.open("a") as output:
            self._process = subprocess.Popen(
                [sys.executable, "-m", "tests.conversations.asker", spec],
                cwd=Path(__file__).parents[2],
                stdin=subprocess.PIPE,
                stdout=output,
            )


def start_processes(mesh, store, folder, cleanup):
    """The askers, and the worker. Only a process with a turn's store can handle that turn."""
    is_shared = store != "a store for each process"
    login = {"name": "web"} | ({"creds": str(mesh.mint().path)} if mesh.auth else {})
    url = cleanup.enter_context(postgres.new_database()) if store == "PostgreSQL" else None

    def start(name, numbers, handles):
        options = login | {"store": url or str(folder / f"{'web' if is_shared else name}.db")}
        process = Process(mesh.link, options, folder / f"{name}.jsonl", numbers, handles=handles)
        cleanup.callback(process.kill)
        return process

    worker = start("worker", (), handles=True) if is_shared else None
    # Turns are kept for the handler only from the first time that one is registered.
    eventually(lambda: not worker or worker.seen("ready"), TIME_LIMIT)
    shares = [range(first, QUESTIONS, ASKERS) for first in range(ASKERS)]
    return [start(f"asker{share[0]}", share, handles=not is_shared) for share in shares], worker


def ask_as_another_identity(mesh, folder, ending):
    other = mesh.endpoint("other", store=folder / "other.db")
    for number in range(QUESTIONS, 2 * QUESTIONS):
        turn = conversation(other, number).send(str(number))
        assert [reply.text for reply in turn.stream(TIME_LIMIT)] == replies_to(number)
        if ending.wait(0.1):
            return


def kill_until_done(askers, worker):
    """Returns how many processes were killed, and what each ``on_turn`` call saw."""
    kills = 0
    deadline = time.monotonic() + TIME_LIMIT
    while True:
        unanswered = [number for asker in askers for number in asker.unanswered()]
        errors = [
            seen for asker in askers for _, seen in asker.seen("answered") if type(seen) is str
        ]
        assert not errors
        handlers = [worker] if worker else askers
        handled = [event for process in handlers for event in process.seen("handled")]
        unhandled = set(range(QUESTIONS)) - dict(handled).keys()
        if not (unanswered or unhandled):
            return kills, handled
        assert time.monotonic() < deadline, f"unanswered: {unanswered}; unhandled: {unhandled}"
        if unanswered and QUESTIONS - len(unanswered) >= KILL_EVERY * (kills + 1):
            busy = [asker for asker in askers if asker.unanswered()]
            (worker if worker and kills % 3 == 1 else random.choice(busy)).restart()
            kills += 1
        time.sleep(0.05 if len(unanswered) > KILL_EVERY else 0.5)


def check_replies(mesh, asker):
    for number, seen in asker.seen("answered"):
        expected = replies_to(number)
        if mesh.auth:  # A stream does not wait for progress that a killed process was holding.
            expected = [text for text in expected[:-1] if text in seen[0]] + expected[-1:]
        assert seen == [expected, expected[-1]]

    reader = mesh.endpoint(**asker.options)
    turns = {number: conversation(reader, number).turns for number in asker.numbers}
    deadline = time.monotonic() + 2 * ACK_WAIT
    for number, (turn,) in turns.items():
        while (stored := [reply.text for reply in turn.replies()]) != replies_to(number):
            assert time.monotonic() < deadline, stored
            time.sleep(1)
    reader.stop()


def run_trial(auth, store, folder):
    began = time.monotonic()
    with ExitStack() as cleanup:
        background = cleanup.enter_context(ThreadPoolExecutor(1))
        mesh = cleanup.enter_context(LocalMesh(auth=auth))
        agents = [mesh.agent(name, script, role="helper") for name in AGENTS]
        askers, worker = start_processes(mesh, store, folder, cleanup)
        ending = threading.Event()
        cleanup.callback(ending.set)
        other = background.submit(ask_as_another_identity, mesh, folder, ending)
        kills, handled = kill_until_done(askers, worker)
        ending.set()
        other.result()

        assert kills > 0
        assert set(handled) == {(number, replies_to(number)[-1]) for number in range(QUESTIONS)}
        assert len(handled) <= QUESTIONS + kills
        asked = [int(dm.text) for agent in agents for dm in agent.received]
        assert sorted(number for number in asked if number < QUESTIONS) == list(range(QUESTIONS))
        for asker in askers:
            check_replies(mesh, asker)
        assert mesh.permission_violations() == []
    return f"{kills} kills, {len(handled)} handler calls, {time.monotonic() - began:.0f} s"


@pytest.mark.timeout(2 * TIME_LIMIT)
def test_every_turn_gets_its_own_replies_and_is_handled_though_processes_are_killed(
    tmp_path_factory,
):
    """The trials run side by side, since each spends most of its time on the ack wait."""
    with ThreadPoolExecutor(2 * len(STORES)) as pool:
        trials = {
            (auth, store): pool.submit(run_trial, auth, store, tmp_path_factory.mktemp("askers"))
            for auth, store in itertools.product((False, True), STORES)
        }
    for (auth, store), trial in trials.items():
        print(f"{'credentials' if auth else 'open'}, {store}:", trial.exception() or trial.result())
    for trial in trials.values():
        trial.result()


@on_both_meshes
@pytest.mark.mesh(ack_wait=2)
def test_a_process_that_is_killed_as_send_returns_loses_nothing(mesh, store_location):
    """Its follower may already hold a reply, which comes back only after the ack wait."""
    mesh.agent("claude")
    login = {"creds": str(mesh.mint().path)} if mesh.auth else {}
    options = {"name": "web", "store": store_location} | login
    program = (
        "import os, cotal_sync\n"
        f"asker = cotal_sync.CotalEndpoint({mesh.link!r}, **{options!r})\n"
        "chat = asker.conversation('claude', id='1')\n"
        "chat.send('first'), chat.send('second')\n"
        "os.kill(os.getpid(), 9)"
    )
    assert subprocess.run([sys.executable, "-c", program]).returncode == -signal.SIGKILL
    turns = mesh.endpoint(**options).conversation("claude", id="1").turns
    assert [[reply.text for reply in turn.stream(MAX_WAIT)] for turn in turns] == [
        ["on it", "answer to: first"],
        ["on it", "answer to: second"],
    ]
