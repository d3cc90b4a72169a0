"""Holding a role: sharing tasks, and taking each before it is shown."""

import contextlib
import json
import subprocess
import sys
import threading

import pytest

from cotal_sync.errors import CotalTimeoutError
from tests.support import MAX_WAIT, Seen, eventually, listen, numbers, on_both_meshes
from tests.support.channels import bodies, disconnect

scripted = pytest.mark.mesh(auth=True, daemon=False)

OK = {"ok": True}
WORKER = """
import itertools, sys, cotal_sync
link, creds, pause_at = sys.argv[1:]
me = cotal_sync.CotalEndpoint(link, name="w", role="reviewer", creds=creds or None, ack_wait=2)
counter = itertools.count()

@me.on_task
def work(task):
    if next(counter) == int(pause_at):
        print("paused", task.text, flush=True)
        input()
    print("done", task.text, flush=True)

me.serve_forever()
"""


def refusal(code):
    return {"ok": False, "code": code, "error": f"scripted {code}"}


def script_takes(wire, answer):
    """Be the daemon. ``answer`` is given each take."""
    return wire.subscribe("cotal.main.take.*.*.*", lambda take: answer(json.loads(take.data)))


def verdicts(proxy):
    """The stream sequence and the verdict of each ack, nak or term, renewals aside."""
    acks = proxy.published("$JS.ACK.TASK")
    return [(int(f.subject.split(".")[-4]), f.body) for f in acks if f.body != b"+WPI"]


@pytest.fixture
def worker(mesh, proxy):
    return mesh.connect("worker", role="reviewer", servers=proxy.url)


@pytest.fixture
def sender(mesh):
    return mesh.connect("sender")


@scripted
def test_a_task_is_renewed_then_taken_then_shown_then_acknowledged(wire, proxy, worker, sender):
    takes_when_shown = []
    takes = script_takes(wire, lambda _: OK)
    worker.on_task(lambda _: takes_when_shown.append(len(takes)))
    receipt = sender.anycast("reviewer", "check")
    eventually(lambda: verdicts(proxy))
    assert takes_when_shown == [1]
    assert bodies(takes) == [
        {
            "from": {"id": worker.id, "name": "worker"},
            "seq": receipt.seq,
            "id": receipt.id,
            "count": 1,
            "epoch": wire.api("STREAM.INFO.TASK_main")["created"],
        }
    ]
    assert takes[0].subject == f"cotal.main.take.reviewer.{worker.id}"
    assert takes[0].reply.startswith(f"{takes[0].subject}.reply.")
    steps = [
        f.body[:4] for f in proxy.published() if "ACK.TASK" in f.subject or ".take." in f.subject
    ]
    assert steps == [b"+WPI", takes[0].data[:4], b"+ACK"]


@scripted
def test_a_refused_task_is_forgotten_with_no_verdict(wire, proxy, worker, sender):
    codes, seen = ["cancelled", "taken", "gone", "mismatch"], Seen()
    takes = script_takes(wire, lambda t: refusal(codes[t["seq"] - 1]) if t["seq"] < 5 else OK)
    warnings = listen(worker, "warning")
    for text in [*codes, "good"]:
        sender.anycast("reviewer", text)
    worker.on_task(seen)
    assert eventually(lambda: verdicts(proxy)) == [(5, b"+ACK")]
    assert (seen.texts, len(takes), warnings.codes) == (["good"], 5, [])


@scripted
def test_a_take_with_a_stale_epoch_is_handed_back_and_made_again(mesh, wire, proxy, sender):
    epoch, seen = wire.api("STREAM.INFO.TASK_main")["created"], Seen()
    stale = epoch.replace(epoch[:4], "1999", 1)
    proxy.to_client = lambda frame: (
        frame.line + frame.body.replace(epoch.encode(), stale.encode()) + b"\r\n"
        if epoch.encode() in frame.body
        else True
    )
    worker = mesh.connect("worker", role="reviewer", servers=proxy.url)
    proxy.to_client = lambda frame: True
    takes = script_takes(wire, lambda take: OK if take["epoch"] == epoch else refusal("mismatch"))
    for text in numbers(3):
        sender.anycast("reviewer", text)
    worker.on_task(seen, threads=3)
    seen.wait(3)
    assert sorted(seen.texts) == numbers(3)
    assert (bodies(takes)[0]["epoch"], bodies(takes)[-1]["count"]) == (stale, 2)


@scripted
@pytest.mark.parametrize("answer", [refusal("busy"), refusal("novel"), b"junk", None], ids=str)
def test_an_undecided_take_is_reported_and_asked_again(wire, proxy, worker, sender, answer):
    seen, warnings, reply = Seen(), listen(worker, "warning"), [answer]
    takes = script_takes(wire, lambda _: reply[0])
    worker.on_task(seen)
    sender.anycast("reviewer", "patient")
    warnings.wait_for_code("cannot-take")
    assert "cannot take tasks" in worker.health()["problems"][0]
    assert (seen.texts, verdicts(proxy)) == ([], [])
    reply[0] = OK
    assert seen.wait()[0].delivery_count == 1
    assert len(takes) >= 2
    assert worker.health()["ok"]
    assert warnings.codes == ["cannot-take"]


@scripted
def test_with_no_daemon_a_worker_says_so_and_starts_when_one_does(mesh, worker, sender):
    seen, warnings = Seen(), listen(worker, "warning")
    worker.on_task(seen)
    sender.anycast("reviewer", "waiting")
    assert "no delivery daemon is running" in str(warnings.wait_for_code("cannot-take"))
    health = worker.health()
    assert not health["ok"]
    assert "no delivery daemon" in health["problems"][0]
    assert not seen
    mesh.start_daemon()
    assert seen.wait()[0].text == "waiting"
    assert worker.health()["ok"]


@scripted
def test_a_daemon_that_predates_takes_is_told_from_none(wire, worker, sender):
    old = {"ok": False, "error": 'op "anycastTakes" not supported on the delivery control service'}
    wire.subscribe("cotal.main.ctl.delivery.*.*", lambda _: old)
    warnings = listen(worker, "warning")
    worker.on_task(Seen())
    sender.anycast("reviewer", "waiting")
    assert "upgrade" in str(warnings.wait_for_code("cannot-take"))


@pytest.mark.mesh(auth=True)
@pytest.mark.violates_permissions
def test_a_holder_that_may_not_take_leaves_the_task_to_one_that_may(mesh, sender):
    outdated = mesh.connect("old", creds=mesh.mint(role="reviewer", without=["cotal.main.take"]))
    warnings, unseen = listen(outdated, "warning"), Seen()
    outdated.on_task(unseen)
    sender.anycast("reviewer", "wanted")
    assert "may not" in str(warnings.wait_for_code("cannot-take"))
    assert not outdated.health()["ok"]
    assert mesh.connect("new", role="reviewer").receive(MAX_WAIT).text == "wanted"
    assert not unseen


@scripted
def test_a_take_whose_answer_was_cut_off_is_made_again(wire, proxy, worker, sender):
    seen, _ = Seen(), listen(worker, "warning")
    takes = script_takes(wire, lambda _: OK if proxy.connections > 1 else proxy.cut())
    worker.on_task(seen)
    sender.anycast("reviewer", "once")
    eventually(lambda: wire.state("TASK")["last_seq"] and not wire.state("TASK")["messages"])
    assert seen.texts == ["once"]
    assert [take["count"] for take in bodies(takes)] == [1, 1]


@scripted
def test_a_task_that_can_never_be_taken_is_terminated(wire, proxy, worker):
    takes, errors = script_takes(wire, lambda _: OK), listen(worker, "error")
    worker.on_task(Seen())
    task = {"id": "x" * 257, "from": {"id": "local.raw"}, "toService": "reviewer"}
    wire.store("cotal.main.svc.reviewer.local.raw", task)
    assert eventually(lambda: verdicts(proxy)) == [(1, b"+TERM")]
    assert "never be taken" in str(errors.wait()[0])
    assert not takes


@pytest.mark.mesh(auth=True)
def test_only_a_free_thread_takes_so_the_rest_can_still_be_cancelled(wire, worker, sender, cleanup):
    seen, gate = Seen(), threading.Event()
    cleanup.callback(gate.set)
    with pytest.raises(CotalTimeoutError):
        worker.receive(0.05)
    receipts = [sender.anycast("reviewer", text) for text in numbers(4)]
    assert sender.anycast_status(receipts[0]).state == "waiting"
    worker.on_task(lambda task: (seen(task), gate.wait()), threads=2)
    seen.wait(2)
    waiting = [r for r in receipts if sender.anycast_status(r).state == "waiting"]
    assert len(waiting) == 2
    assert sender.cancel_anycast(waiting[0]).state == "cancelled"
    gate.set()
    eventually(lambda: not wire.state("TASK")["messages"])
    assert {task.id for task in seen} == {receipt.id for receipt in receipts} - {waiting[0].id}


@pytest.mark.mesh(auth=True)
def test_a_task_that_failed_is_taken_again_for_its_next_delivery(wire, worker, sender):
    takes, _ = wire.subscribe("cotal.main.take.*.*.*"), listen(worker, "error")
    worker.on_task(lambda task: task.reply(str(1 // (task.delivery_count - 1))))
    assert sender.ask_role("reviewer", "twice").text == "1"
    assert [take["count"] for take in bodies(takes.wait(2))] == [1, 2]


@pytest.mark.mesh(auth=True)
def test_tasks_are_taken_after_a_broker_restart(mesh, sender):
    worker = mesh.connect("worker", role="reviewer")
    listen(worker, "warning"), listen(sender, "warning")
    receipt = sender.anycast("reviewer", "before")
    mesh.restart()
    assert worker.receive(MAX_WAIT).text == "before"
    assert sender.anycast_status(receipt).taker.id == worker.id


@on_both_meshes
@pytest.mark.mesh(ack_wait=2)
def test_a_long_task_can_tell_that_its_lease_was_lost(mesh, proxy, worker, sender):
    listen(worker, "warning")
    sender.anycast("reviewer", "long")
    mine = worker.receive(MAX_WAIT)
    assert not mine.lease_lost
    disconnect(worker, proxy)
    theirs = mesh.connect("rival", role="reviewer").receive(MAX_WAIT)
    assert (theirs.id, theirs.delivery_count) == (mine.id, 2)
    eventually(lambda: mine.lease_lost)
    proxy.resume()
    mine.nak()
    worker.reconnect()
    assert verdicts(proxy) == []


@on_both_meshes
def test_a_lease_survives_a_brief_outage_but_not_a_stop(mesh, proxy, worker, sender):
    listen(worker, "warning")
    sender.anycast("reviewer", "long")
    task = worker.receive(MAX_WAIT)
    disconnect(worker, proxy)
    proxy.resume()
    worker.reconnect()
    assert not task.lease_lost
    worker.stop()
    assert task.lease_lost


@on_both_meshes
@pytest.mark.mesh(ack_wait=2)
def test_two_workers_share_1000_tasks_and_killing_one_loses_none(mesh, wire, sender, cleanup):
    def start_worker(pause_at):
        creds = mesh.mint(role="reviewer") if mesh.auth else ""
        command = [sys.executable, "-c", WORKER, mesh.link, creds, str(pause_at)]
        process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )
        cleanup.enter_context(process)
        cleanup.callback(process.kill)
        return process

    def read_until_paused(process):
        done = set()
        for line in process.stdout:
            state, text = line.split()
            if state == "paused":
                return done, text
            done.add(text)
        return done, None

    victim, survivor = start_worker(200), start_worker(600)
    for future in [sender.futures.anycast("reviewer", text) for text in numbers(1000)]:
        future.result()
    by_victim, interrupted = read_until_paused(victim)
    victim.kill()
    by_survivor, _ = read_until_paused(survivor)
    print(file=survivor.stdin, flush=True)
    eventually(lambda: not wire.state("TASK")["messages"], 2 * MAX_WAIT)
    survivor.kill()
    by_survivor |= read_until_paused(survivor)[0]
    assert by_victim | by_survivor == set(numbers(1000))
    assert interrupted in by_survivor
    assert len(by_victim) >= 190


@on_both_meshes
def test_polls_that_are_shorter_than_a_round_trip_still_get_a_task(mesh):
    worker = mesh.connect("worker", role="reviewer")
    worker.anycast("reviewer", "task")

    def poll():
        with contextlib.suppress(CotalTimeoutError):
            return worker.receive(0)

    assert eventually(poll).text == "task"
