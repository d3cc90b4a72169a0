"""Which messages a handler with several threads runs side by side."""

import threading
import time

import pytest

from tests.support import MAX_WAIT, Seen, eventually, numbers, on_both_meshes
from tests.support.messaging import Gate, send_all


def meeting(count):
    """A handler that returns only once ``count`` calls are running."""
    barrier, met = threading.Barrier(count, timeout=MAX_WAIT), Seen()
    return lambda delivery: (barrier.wait(), met(delivery), delivery.reply("met")), met


@on_both_meshes
def test_one_askers_separate_questions_run_side_by_side(mesh):
    web, worker = mesh.connect("web"), mesh.connect("worker")
    worker.on_dm(meeting(8)[0], threads=8)
    answers = [web.futures.ask(worker.id, text) for text in numbers(8)]
    assert [answer.result().text for answer in answers] == ["met"] * 8


@pytest.mark.parametrize("kind", ["dm", "channel"])
def test_ordered_false_drops_the_order(mesh, kind):
    web, worker = mesh.connect("web"), mesh.connect("worker")
    handler, met = meeting(4)
    if kind == "dm":
        worker.on_dm(handler, threads=4, ordered=False)
    else:
        worker.on_channel("news", handler, threads=4, ordered=False)
    for text in numbers(4):
        web.unicast(worker.id, text) if kind == "dm" else web.multicast("news", text)
    assert sorted(delivery.text for delivery in met.wait(4)) == numbers(4)


@pytest.mark.parametrize("kind", ["dm", "anycast", "channel"])
def test_each_context_keeps_its_order(mesh, kind):
    web, worker, handled = mesh.connect("web"), mesh.connect("worker", role="r"), Seen()

    def handle(delivery):
        time.sleep(0.004 * (int(delivery.text) % 2))
        handled(delivery)

    worker.on_dm(handle, threads=4), worker.on_channel("r", handle, threads=4)
    worker.on_task(handle, threads=4, ordered=True)
    send = getattr(web.futures, {"dm": "unicast", "channel": "multicast"}.get(kind, kind))
    for text in numbers(20):
        for context in "ab":
            send(worker.id if kind == "dm" else "r", text, context_id=context)
    handled.wait(40)
    for context in "ab":
        assert [each.text for each in handled if each.context_id == context] == numbers(20)


def test_one_senders_backlog_does_not_idle_the_other_threads(mesh, cleanup):
    worker, gate, others = mesh.connect("worker"), Gate(), Seen()
    cleanup.callback(gate.open)
    send_all(mesh.connect("bulk"), worker.id, numbers(400))
    mesh.connect("web").unicast(worker.id, "urgent")
    worker.on_dm(lambda dm: (gate if dm.sender.name == "bulk" else others)(dm), threads=4)
    assert (others.wait()[0].text, gate.texts) == ("urgent", ["0"])
    gate.open()
    eventually(lambda: gate.texts == numbers(400))
