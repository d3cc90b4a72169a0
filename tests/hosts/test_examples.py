"""The web service in docs/examples, deployed in each of the ways that the manual gives."""

import json
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.hosts.programs import EXAMPLES
from tests.support import MAX_WAIT, Seen, eventually, on_both_meshes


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


@on_both_meshes
def test_the_peer_process_gets_the_answers_to_what_web_workers_sent(serve, launch, mesh):
    env = {"COTAL_CREDS": mesh.mint(post=["reviews"]).path} if mesh.auth else {}
    mesh.agent("agent", lambda turn: f"re {turn.text}", role="reviewer")
    staff = mesh.peer("staff", channels=["reviews"])
    # A worker exits after one request, so none is left to take its answer.
    site = serve("gunicorn", "--workers=2", "--preload", "--max-requests=1", "flask_app:app", **env)

    def open_ticket(text):
        status, body = site.fetch("/tickets", f"text={text}".encode())
        assert status == 202
        return body["ticket"]

    tickets = {open_ticket("before"): "re before"}
    launch(sys.executable, EXAMPLES / "flask_peer.py", **env)
    staff.wait(1, MAX_WAIT)
    tickets |= {open_ticket(text): f"re {text}" for text in ("second", "third")}
    assert {post.data["ticket"]: post.text for post in staff.wait(3, MAX_WAIT)} == tickets
    assert site.get("/review?text=asked")["review"] == "re asked"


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
    visitor.wait_for_peer("web", timeout=MAX_WAIT)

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
