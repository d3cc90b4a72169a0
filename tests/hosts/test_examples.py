"""The web service in docs/examples, deployed in each of the ways that the manual gives."""

import json
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.hosts.programs import EXAMPLES
from tests.support import PATIENCE, Seen, eventually


def test_a_gunicorn_worker_opts_in_as_the_peer(serve, launch, mesh):
    worker = launch(sys.executable, EXAMPLES / "role_worker.py")
    site = serve("gunicorn", "--config", EXAMPLES / "gunicorn_peer.py", "flask_app:app")
    assert site.get("/review?text=looks+fine")["review"] == "2 word(s): looks fine"
    assert site.get("/health")["peer"] is True
    visitor = mesh.connect("visitor")
    assert visitor.ask("web", "hello").text == "flask_app got: hello"

    mesh.kill()
    eventually(lambda: site.fetch("/health")[0] == 503)
    mesh.restart()
    eventually(lambda: site.fetch("/health")[0] == 200)

    for program in (site.server, worker):
        program.signal(signal.SIGTERM)
        assert program.wait() == 0
        assert "Traceback" not in program.stderr


@pytest.mark.mesh(auth=True)
def test_recycled_web_workers_and_a_serving_process_share_one_credential(serve, launch, mesh, wire):
    creds = mesh.mint("agent")
    rows = wire.subscribe(f"$KV.cotal_presence_main.{creds.id}")
    reviewer, visitor = mesh.endpoint("reviewer", role="reviewer"), mesh.endpoint("visitor")
    reviewer.on_task(lambda task: task.reply(f"re {task.text}"), threads=4)
    visitor.on_dm(greetings := Seen())
    reviewer.start()
    visitor.start()
    peer = launch(sys.executable, EXAMPLES / "flask_peer.py", COTAL_CREDS=creds.path)
    options = ["--workers=4", "--preload", "--max-requests=25", "--max-requests-jitter=10"]
    site = serve("gunicorn", *options, "flask_app:app", COTAL_CREDS=creds.path)
    visitor.wait_for_peer("web", timeout=PATIENCE)

    def request(number):
        if number % 40 == 20:
            visitor.unicast("web", f"dm {number}")
        return site.get(f"/review?text={number}")

    with ThreadPoolExecutor(400) as pool:
        replies = list(pool.map(request, range(400)))

    assert [reply["review"] for reply in replies] == [f"re {number}" for number in range(400)]
    assert len({reply["worker"] for reply in replies}) >= 400 / 35
    # A DM that a worker had pulled as it exited would stay unacknowledged for a whole ack wait.
    eventually(lambda: wire.is_drained(creds))
    greetings.wait(10)
    assert sorted(greetings.texts) == sorted(f"flask_app got: dm {n}" for n in range(20, 400, 40))
    assert [row.card.id for row in visitor.roster() if row.card.name == "web"] == [creds.id]
    written = [json.loads(row.data) for row in rows]
    assert {row["status"] for row in written} == {"idle"}
    assert len({row["runtime"]["id"] for row in written}) == 1

    peer.signal(signal.SIGTERM)
    assert peer.finish() == []
    eventually(lambda: json.loads(rows[-1].data)["status"] == "offline")
