"""Attempts count across workers and crashes, and hand-backs do not count."""

import signal
import subprocess
import sys
import time

import pytest

from cotal_sync._engine.receiving import consumer
from cotal_sync._rules.retrying import AttemptRecord, earlier_attempts
from tests.support import MAX_WAIT, Seen, eventually, listen, numbers, on_both_meshes
from tests.support.messaging import Gate

WORKER = """
import os, signal, sys, time, cotal_sync
link, kind, store = sys.argv[1:]
me = cotal_sync.CotalEndpoint(
    link, name="w", role="r", store=store, ack_wait=1, actor="w", lifecycle_uid="a" * 26
)
me.on("warning", lambda _: None)
me.on("failed", lambda each: (print(each.reason, each.attempts, flush=True), me.stop()))

def die(delivery):
    print("ran", flush=True)
    os.kill(os.getpid(), signal.SIGKILL)

(me.on_dm if kind == "dm" else me.on_task)(die, max_attempts=3)
me.serve_forever()
"""

SLOW_WORKER = """
import sys, time, cotal_sync
me = cotal_sync.CotalEndpoint(sys.argv[1], name="w", role="r")
me.on("warning", lambda _: None)

@me.on_task(threads=2)
def work(task):
    sys.stdout.write(f"{task.text} {task.stopping}\\n")
    sys.stdout.flush()
    while task.text == "deaf" or not task.stopping:
        time.sleep(0.01)
    task.reply("wound up")

me.serve_forever(grace=2)
print("stopped", flush=True)
sys.stdin.read()
"""


@on_both_meshes
def test_three_workers_make_three_attempts_between_them(mesh, tmp_path, wire):
    attempts, failed = Seen(), Seen()
    for name in "abc":
        worker = mesh.connect(name, role="r", store=tmp_path / f"{name}.db")
        listen(worker, "error"), listen(worker, "warning"), worker.on("failed", failed)
        worker.on_task(lambda task: (attempts(task.attempt), 1 / 0), max_attempts=3, backoff=0.05)
    worker.anycast("r", "bad")
    failed.wait()
    eventually(lambda: not wire.state("TASK")["messages"])
    assert (list(attempts), failed[0].attempts) == ([1, 2, 3], 3)


@pytest.mark.mesh(ack_wait=1)
@pytest.mark.parametrize(("kind", "shared"), [("anycast", True), ("anycast", False), ("dm", True)])
def test_a_message_that_kills_its_process_is_set_aside(mesh, tmp_path, kind, shared):
    web = mesh.connect("web")
    mesh.connect("w", actor="w", lifecycle_uid="a" * 26).stop()
    web.unicast("local.w", "fatal") if kind == "dm" else web.anycast("r", "fatal")
    store = tmp_path / "store.db" if shared else ":memory:"
    command = [sys.executable, "-c", WORKER, mesh.link, kind, store]
    runs = [subprocess.run(command, capture_output=True, text=True, timeout=60) for _ in range(4)]
    assert [run.stdout for run in runs] == ["ran\n"] * 3 + ["crashed 3\n"]


@pytest.mark.mesh(ack_wait=1)
def test_hand_backs_and_stops_on_other_workers_are_not_attempts(mesh, cleanup, store_location):
    mesh.connect("web").anycast("r", "patient")
    for number in range(4):
        worker, gate = mesh.connect(f"w{number}", role="r", store=store_location), Gate()
        cleanup.callback(gate.open)
        listen(worker, "warning")
        worker.on_task(gate, max_attempts=1)
        assert gate.wait()[0].attempt == 1
        if number % 2:
            gate[0].nak(0.6)
        worker.stop(0.5)
    last = mesh.connect("last", role="r", store=store_location).on_task(Seen(), max_attempts=1)
    assert (last.wait()[0].attempt, last[0].delivery_count) == (1, 5)


@on_both_meshes
@pytest.mark.mesh(ack_wait=1)
def test_stops_in_an_old_backlog_do_not_pass_for_crashes(mesh, tmp_path):
    web, handled, failed = mesh.connect("web"), Seen(), Seen()
    for sent in [web.futures.anycast("r", text) for text in numbers(400)]:
        sent.result()
    time.sleep(1)
    for number in range(5):
        worker = mesh.connect(f"w{number}", role="r", store=tmp_path / "shared.db")
        worker.on("failed", failed)
        worker.on_task(handled, threads=4, max_attempts=1)
        if number < 4:
            handled.wait(min(400, len(handled) + 1))
            worker.stop()
    eventually(lambda: len(set(handled.texts)) == 400 or failed)
    assert (list(failed), {task.attempt for task in handled}) == ([], {1})


def test_a_stop_cancels_no_pull_whose_task_is_on_its_way(mesh, proxy, background, monkeypatch):
    """The broker would count that task as delivered, and its next holder as a crash."""
    monkeypatch.setattr(consumer, "_STOP_DELAY", MAX_WAIT)
    web, on_its_way = mesh.connect("web"), Gate()
    for text in ("first", "second", "third"):
        web.anycast("r", text)
    worker = mesh.connect("worker", role="r", servers=proxy.url)
    proxy.to_client = lambda frame: b"second" not in frame.body or on_its_way(frame) or True
    worker.on_task(Seen())
    sid = on_its_way.wait()[0].line.split()[2]
    stopping = background(worker.stop)
    eventually(lambda: worker.health()["state"] == "stopping")
    time.sleep(0.2)
    cancelled = [frame.line.split()[1] for frame in proxy.sent if frame.op == "UNSUB"]
    on_its_way.open()
    stopping.result(MAX_WAIT)
    assert sid not in cancelled


def test_a_stopping_worker_does_not_pull_a_task_that_it_has_handed_back(
    mesh, proxy, background, monkeypatch
):
    """The worker has seen a backlog, and never learns that another holder has taken it."""
    monkeypatch.setattr(consumer, "_STOP_DELAY", MAX_WAIT)
    other, gate = mesh.connect("other", role="r"), Gate()
    for text in numbers(5):
        other.anycast("r", text)
    worker = mesh.connect("worker", role="r", servers=proxy.url)
    worker.on_task(gate, threads=4)
    gate.wait(4)
    proxy.to_broker = lambda frame: "CONSUMER.INFO.TASK" not in frame.subject
    other.receive(MAX_WAIT).ack()
    gate.open()
    eventually(lambda: not worker.health()["queue_depth"])
    stopping = background(worker.stop)
    eventually(lambda: worker.health()["state"] in ("stopping", "stopped"))
    other.anycast("r", "during the stop")
    stopping.result(MAX_WAIT)
    assert other.receive(MAX_WAIT).delivery_count <= 2


def test_a_young_task_is_run_however_often_strangers_have_handed_it_back(mesh):
    stranger = mesh.connect("stranger", role="r", store=":memory:")
    stranger.anycast("r", "good")
    for _ in range(5):
        stranger.receive(MAX_WAIT).nak()
    stranger.stop()
    assert mesh.connect("worker", role="r").on_task(Seen(), max_attempts=2).wait()[0].text == "good"


def test_a_dms_deliveries_are_no_evidence_of_failure():
    assert earlier_attempts(0, 5000, AttemptRecord(), task=False) == 0
    assert earlier_attempts(1, 5000, AttemptRecord(attempts=2), task=False) == 2


def test_after_the_grace_a_task_goes_straight_to_another_worker(mesh, cleanup):
    web = mesh.connect("web")
    answer = web.futures.ask_role("r", "polite")
    web.anycast("r", "deaf")
    process = subprocess.Popen(
        [sys.executable, "-c", SLOW_WORKER, mesh.link],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )
    cleanup.enter_context(process), cleanup.callback(process.kill)
    assert {process.stdout.readline() for _ in range(2)} == {"polite False\n", "deaf False\n"}
    successor = mesh.connect("successor", role="r").on_task(Seen())
    process.send_signal(signal.SIGTERM)
    assert answer.result().text == "wound up"
    # The ack wait and the default stop both take longer than this.
    eventually(lambda: successor.texts == ["deaf"], timeout=20)
    assert (process.stdout.readline(), process.poll()) == ("stopped\n", None)
