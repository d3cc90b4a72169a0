"""Many threads in several processes finish their turns on a small PostgreSQL that restarts."""

import json
import subprocess
import sys

import pytest

from tests.store.own_postgres import own_postgres

PROCESSES, THREADS = 4, 250
#: Writers take the store's lock one at a time, so on a busy machine the last waits for minutes.
TIME_LIMIT = 500

ASKER = """
import json, sys, cotal_sync
from concurrent.futures import ThreadPoolExecutor
link, store, process, threads, timeout = json.loads(sys.argv[1])
web = cotal_sync.CotalEndpoint(link, name="web", store=store)

def ask(thread):
    ticket = f"{process}-{thread}"
    return ticket, web.conversation("echo", id=ticket).ask(ticket, timeout=timeout).text

with ThreadPoolExecutor(threads) as pool:
    print(json.dumps(dict(pool.map(ask, range(threads)))))
web.stop()
"""


@pytest.mark.timeout(TIME_LIMIT + 60)
def test_1000_threads_finish_their_turns_with_30_connections_and_two_restarts(mesh, cleanup):
    server = cleanup.enter_context(own_postgres(max_connections=30))
    questions, restarts = [], []

    def answer(question):
        """Restarting from here makes sure that turns are open, and others still to be sent."""
        questions.append(question.text)
        if len(questions) in (200, 600):
            server.stop()
            server.start()
            restarts.append(len(questions))
        question.reply(f"answer to {question.text}")

    echo = mesh.endpoint("echo")
    echo.on_dm(answer, threads=1)
    echo.start()
    askers = []
    for process in range(PROCESSES):
        arguments = json.dumps([mesh.link, server.url, process, THREADS, TIME_LIMIT])
        command = [sys.executable, "-c", ASKER, arguments]
        askers.append(cleanup.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE)))
        cleanup.callback(askers[-1].kill)
    answers = {}
    for asker in askers:
        answers |= json.loads(asker.communicate()[0])

    tickets = [f"{process}-{thread}" for process in range(PROCESSES) for thread in range(THREADS)]
    assert answers == {ticket: f"answer to {ticket}" for ticket in tickets}
    assert sorted(questions) == sorted(tickets) and restarts == [200, 600]
    assert "too many clients" not in server.log()
