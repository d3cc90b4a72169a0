"""Health and the roster show whether work is moving."""

import time

import pytest

from cotal_sync._engine import context
from tests.support import MAX_WAIT, Seen, eventually, listen, numbers, on_both_meshes
from tests.support.channels import flood
from tests.support.messaging import Gate, send_all


@pytest.fixture
def gate(mesh, cleanup):
    gate = Gate()
    yield gate
    gate.open()


def problems(endpoint):
    return " ".join(endpoint.health()["problems"])


@on_both_meshes
@pytest.mark.mesh(ack_wait=1)
def test_a_stuck_inbox_is_a_problem_and_a_queue_of_tasks_is_not(mesh, gate):
    web, worker = mesh.connect("web"), mesh.connect("worker", role="r")
    worker.on_dm(gate), worker.on_task(gate)
    send_all(web, worker.id, numbers(50))
    for text in numbers(5):
        web.anycast("r", text)
    eventually(lambda: "49 DM(s) are waiting" in problems(worker))
    eventually(lambda: worker.health()["backlog"] == {"dm": 49, "anycast": 4, "channel": 0})
    (problem,) = worker.health()["problems"]
    assert "the inbox is stuck" in problem and "threads=" in problem
    gate.open()
    eventually(lambda: worker.health()["messages"] == {"sent": 0, "handled": 55, "failed": 0})
    assert worker.health()["ok"] and not any(worker.health()["backlog"].values())
    assert web.health()["messages"]["sent"] == 55


@pytest.mark.mesh(ack_wait=1)
def test_max_hold_says_how_long_a_call_may_take(mesh, gate):
    patient, hasty = mesh.connect("patient"), mesh.connect("hasty", role="r")
    listen(hasty, "warning")
    patient.on_dm(gate, max_hold=3600), hasty.on_task(gate, max_hold=2.5)
    send_all(patient, patient.id, numbers(2))
    gate.wait()
    hasty.anycast("r", "x")
    eventually(lambda: "over its max_hold of 2.5 s" in problems(hasty))
    assert patient.health()["ok"]


@pytest.mark.mesh(ack_wait=2)
def test_a_window_full_of_postponed_messages_is_a_problem(mesh):
    worker = mesh.connect("worker")
    listen(worker, "warning")
    worker.on_dm(lambda dm: dm.nak(600))
    send_all(worker, worker.id, numbers(1005))
    eventually(lambda: "is jammed: 1000 messages are unacknowledged" in problems(worker))
    assert worker.health()["backlog"]["dm"] == 5


def test_dropping_posts_is_a_problem_while_it_lasts_and_the_total_is_told(mesh, wire, monkeypatch):
    monkeypatch.setattr(context, "_REPEAT_AFTER", 2)
    monkeypatch.setattr("cotal_sync._engine.channels.dispatcher.MAX_QUEUED", 10)
    me = mesh.connect("me", channels=["news"])
    warnings = listen(me, "warning")
    flood(wire, "news", numbers(60))
    eventually(lambda: "posts are being dropped" in problems(me))
    eventually(lambda: me.health()["ok"])
    assert "and 1 have been" in str(warnings[0])
    eventually(lambda: "and 50 have been" in str(warnings[-1]))


def test_a_busy_peer_shows_as_working_unless_it_sets_its_own_status(mesh, gate):
    def statuses():
        return {row.card.name: row.status for row in web.roster()}

    web = mesh.connect("web")
    for name in ("own", "auto"):
        peer = mesh.connect(name, heartbeat_interval=0.2)
        if name == "own":
            peer.set_status("idle")
        peer.on_dm(gate)
        web.unicast(peer.id, "long")
    eventually(lambda: statuses()["auto"] == "working")
    seen_at = max(row.ts for row in web.roster())
    eventually(lambda: web.wait_for_peer("own").ts > seen_at + 600)
    assert statuses() == {"web": "idle", "own": "idle", "auto": "working"}
    gate.open()
    eventually(lambda: statuses()["auto"] == "idle")


def test_handling_messages_writes_no_presence_row(mesh, proxy):
    options = {"heartbeat_interval": 200, "presence_ttl": 600, "servers": proxy.url}
    worker = mesh.connect("worker", **options)
    handled = worker.on_dm(Seen())
    writes = len(proxy.published("$KV."))
    send_all(worker, worker.id, numbers(100))
    handled.wait(100)
    assert len(proxy.published("$KV.")) == writes == 1


@pytest.mark.parametrize("kind", ["dm", "channel"])
def test_a_loop_that_keeps_being_left_does_not_spin(mesh, wire, kind):
    me = mesh.connect("me", channels=["news"])
    wire.dm(me.id) if kind == "dm" else wire.post("news")
    started = time.monotonic()
    for _ in range(4):
        for _ in me.deliveries(MAX_WAIT):
            break
    assert time.monotonic() - started >= 0.5
