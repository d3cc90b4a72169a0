"""A flood of messages that can never be handled holds up no good one.

``POISON=10000 pytest -s`` runs it at full scale, and prints the times.
"""

import contextlib
import os
import time

import pytest

from tests.support import MAX_WAIT, Seen, eventually, listen, numbers
from tests.support.messaging import lasting, send_all
from tests.support.slow_link import SlowLink

#: More than the broker's window of 1,000 unacknowledged messages.
POISON = int(os.environ.get("POISON", 1100))
LONG = MAX_WAIT + POISON / 30


def sender_of(web, kind, worker):
    send = {"dm": web.futures.unicast, "anycast": web.futures.anycast}.get(kind)
    target = worker.id if kind == "dm" else "r"

    def send_many(text, count):
        futures = [
            (send or web.futures.multicast)(target, text, timeout=LONG) for _ in range(count)
        ]
        return {future.result().id for future in futures}

    return send_many


def handle_with(worker, kind, handler, **options):
    listen(worker, "error"), listen(worker, "warning")
    if kind == "channel":
        worker.on_channel("r", handler, **options)
    else:
        (worker.on_dm if kind == "dm" else worker.on_task)(handler, **options)


@pytest.mark.timeout(20 * LONG)
@pytest.mark.parametrize(
    ("mesh", "kind"),
    [("open", "dm"), ("auth", "anycast"), ("open", "channel"), ("auth", "channel")],
    indirect=["mesh"],
)
def test_good_messages_pass_and_every_bad_one_can_be_retried(mesh, kind):
    web, worker = mesh.connect("web"), mesh.connect("worker", role="r", store=":memory:")
    send_many, handled, mended = sender_of(web, kind, worker), Seen(), []

    def handle(delivery):
        if delivery.text == "bad" and not mended:
            raise KeyError("order_id")
        handled(delivery.id)

    handle_with(worker, kind, handle, max_attempts=2, backoff=3)
    bad = send_many("bad", POISON)
    good = send_many("good", 20)
    sent_at = time.monotonic()
    eventually(lambda: set(handled) == good, LONG)
    print(f"\n{kind}: good ones handled {time.monotonic() - sent_at:.1f} s after they were sent")
    eventually(lambda: worker.health()["messages"]["failed"] >= POISON, LONG)
    failed = worker.failed()
    assert {each.message.id for each in failed} == bad
    assert worker.health()["drops"]["posts"] == 0
    mended.append(True)
    assert all(each.retry() for each in failed)
    assert (sorted(handled), worker.failed()) == (sorted(bad | good), [])


def test_a_new_task_does_not_queue_behind_a_crowd_of_stored_retries(mesh):
    web, worker, calls = mesh.connect("web"), mesh.connect("worker", role="r"), Seen()
    send_many = sender_of(web, "anycast", worker)
    send_many("bad", POISON), send_many("good", 1)

    def handle(task):
        calls(task.text)
        assert task.text == "good"

    handle_with(worker, "anycast", handle, max_attempts=None, backoff=0)
    eventually(lambda: "good" in calls, LONG)
    # A few retries run while each new task is fetched. A whole batch of them would be hundreds.
    assert calls.index("good") < 20 * POISON


def test_several_workers_together_never_fill_the_window(mesh, wire):
    web, good = mesh.connect("web"), Seen()
    for number in range(4):
        worker = mesh.connect(f"worker{number}", role="r")
        handle_with(
            worker, "anycast", lambda t: good(t) if t.text == "good" else 1 / 0, backoff=600
        )
    send_many = sender_of(web, "anycast", None)
    send_many("bad", POISON), send_many("good", 1)
    good.wait()
    assert wire.api("CONSUMER.INFO.TASK_main.svc_r")["num_ack_pending"] > 500


@pytest.mark.parametrize("kind", ["dm", "anycast"])
def test_retries_that_are_always_due_leave_time_for_new_messages(mesh, kind):
    web, worker, good = mesh.connect("web"), mesh.connect("worker", role="r"), Seen()
    send_many = sender_of(web, kind, worker)
    send_many("bad", 12), send_many("good", 1)

    def handle(delivery):
        if delivery.text == "bad":
            time.sleep(0.06)
            raise TimeoutError
        good(delivery)

    handle_with(worker, kind, handle, max_attempts=None, backoff=0.01)
    assert good.wait()[0].text == "good"


@pytest.mark.parametrize("count", [1, 20])
def test_retries_leave_time_for_new_tasks_over_a_slow_link(mesh, cleanup, count):
    link = cleanup.enter_context(contextlib.closing(SlowLink(mesh.port, round_trip=0.03)))
    web, worker = mesh.connect("web"), mesh.connect("worker", role="r", servers=link.url)
    send_many, good = sender_of(web, "anycast", worker), Seen()
    send_many("bad", count), send_many("good", 10)

    def handle(task):
        assert task.text == "good"
        good(task)

    handle_with(worker, "anycast", handle, max_attempts=None, backoff=0)
    assert len(good.wait(10)) == 10


def test_one_slow_failure_among_many_quick_ones_is_not_put_off_for_long(mesh):
    web, worker, again = mesh.connect("web"), mesh.connect("worker", role="r"), Seen()
    send_many = sender_of(web, "anycast", worker)
    send_many("quick", 100), send_many("slow", 1), send_many("quick", 5)

    def handle(task):
        if task.text == "slow" and task.attempt > 1:
            return again(task)
        if task.text == "slow":
            time.sleep(0.5)
        raise KeyError

    handle_with(worker, "anycast", handle, backoff=2, max_attempts=2)
    assert again.wait()[0].attempt == 2


def test_an_occasional_failure_in_a_fast_shared_inbox_keeps_its_retries(mesh):
    web, handled = mesh.connect("web"), Seen()
    workers = [mesh.connect("worker", **lasting(mesh)) for _ in range(3)]
    send_all(web, workers[0].id, numbers(6000))

    def handle(dm):
        assert int(dm.text) % 100 != 99 or dm.delivery_count > 1
        handled(dm.text)

    for worker in workers:
        handle_with(worker, "dm", handle)
    eventually(lambda: len(handled) == 6000 or workers[0].failed())
    assert workers[0].failed() == []


def test_bad_dms_that_overflowed_into_the_store_end_in_the_failed_list(mesh):
    web, worker, good = mesh.connect("web"), mesh.connect("worker", store=":memory:"), Seen()
    warnings = listen(worker, "warning")
    send_many = sender_of(web, "dm", worker)
    bad = send_many("bad", POISON)
    web.on_dm(lambda dm: dm.reply("past them all"))
    assert worker.ask(web.id, "?").text == "past them all"
    warnings.wait_for_code("inbox-crowded")
    send_many("good", 1)
    handle_with(worker, "dm", lambda dm: good(dm) if dm.text == "good" else 1 / 0, max_attempts=2)
    good.wait()
    eventually(lambda: worker.health()["messages"]["failed"] >= POISON, LONG)
    assert {each.message.id for each in worker.failed()} == bad
