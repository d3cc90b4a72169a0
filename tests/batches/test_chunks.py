"""``on_item``: quick items travel in chunks, and a bad item still costs only itself."""

import contextlib
import dataclasses
import subprocess
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from datetime import date
from decimal import Decimal

import pydantic
import pytest

from cotal_sync import (
    CotalTimeoutError,
    DataMismatchError,
    Delivery,
    MessageTooLargeError,
    RemoteError,
    UsageError,
)
from tests.support import MAX_WAIT, eventually, on_both_meshes


def serve(mesh, function, count=1, **options):
    """Start workers, and give the list of the tasks that they get."""
    tasks = []
    for _ in range(count):
        worker = mesh.connect("worker", role="scorer")
        worker.use(lambda task: contextlib.nullcontext(tasks.append(task.id)))
        worker.on_item(function, **options)
    return tasks


def data(answers):
    return [each if isinstance(each, Exception) else each.data for each in answers]


@on_both_meshes
def test_quick_items_share_tasks_and_each_runs_once(mesh):
    calls = []
    tasks = serve(mesh, lambda n: calls.append(n) or 2 * n, count=2, threads=2)
    answers = mesh.endpoint("notebook").map_role("scorer", range(3000))
    assert data(answers) == list(range(0, 6000, 2))
    assert sorted(calls) == list(range(3000))
    assert len(tasks) < 300


def test_slow_items_go_one_to_a_task(mesh):
    tasks = serve(mesh, lambda n: time.sleep(0.06) or n, threads=4)
    assert data(mesh.endpoint("notebook").map_role("scorer", range(20))) == list(range(20))
    assert len(tasks) == 20


def test_an_answer_reads_the_same_from_a_chunk_and_from_a_plain_task(mesh):
    serve(mesh, lambda item: item)
    caller = mesh.endpoint("notebook")
    items = ["text", 0, None, {"a": [1]}, "", 2**70] * 20
    answers = caller.map_role("scorer", iter(items))
    assert all(isinstance(each, Delivery) and each.sender.name == "worker" for each in answers)
    plain = [caller.ask_role("scorer", "text"), caller.ask_role("scorer", data=0)]
    for answer, same in zip(answers[-6:], plain, strict=False):
        assert (answer.text, answer.data) == (same.text, same.data)
        assert answer.message.parts == same.message.parts
    assert [
        each.text if isinstance(item, str) else each.data
        for each, item in zip(answers, items, strict=True)
    ] == items


def test_an_object_that_is_reused_gives_no_item_anothers_question_or_answer(mesh):
    question, answer = {}, {}
    serve(mesh, lambda item: answer.update(item) or answer)
    items = (question.update(n=n) or question for n in range(200))
    answers = mesh.endpoint("notebook").map_role("scorer", items)
    assert data(answers) == [{"n": n} for n in range(200)]


def test_an_item_that_raises_or_cannot_travel_costs_only_itself(mesh):
    calls = Counter()

    def score(item):
        calls[str(item)[:9]] += 1
        return {"huge": "x" * 2**21, "odd": object()}.get(item) or 100 // item

    serve(mesh, score, expose_errors=True)
    bad = {200: 0, 300: b"bytes", 400: "odd", 500: "y" * 2**21, 600: "huge"}
    items = [bad.get(n, n + 1) for n in range(700)]
    answers = data(mesh.endpoint("notebook").batch("scorer", items).results())
    kinds = [type(answers[n]) for n in bad]
    assert kinds == [RemoteError, TypeError, RemoteError, MessageTooLargeError, RemoteError]
    assert answers[200].type == "ZeroDivisionError" and "by zero" in str(answers[200])
    assert all(answers[n] == 100 // (n + 1) for n in range(700) if n not in bad)
    assert calls["0"] == 1


def test_an_exceptions_text_stays_private_by_default(mesh):
    serve(mesh, lambda n: n if n != 50 else {}["secret"])
    with pytest.raises(RemoteError, match="the handler raised KeyError") as raised:
        mesh.endpoint("notebook").map_role("scorer", range(100))
    assert "secret" not in str(raised.value)


@pytest.mark.parametrize(
    ("worker_options", "retries"), [({"max_attempts": 3, "backoff": 0}, 0), ({}, 2)]
)
def test_a_flaky_item_is_tried_again_by_its_worker_or_by_its_batch(mesh, worker_options, retries):
    calls = Counter()

    def score(n):
        calls[n] += 1
        if n == 70 and calls[n] < 3:
            raise OSError
        return n

    serve(mesh, score, **worker_options)
    answers = mesh.endpoint("notebook").map_role("scorer", range(100), retries=retries)
    assert data(answers) == list(range(100))
    assert calls == Counter(range(100)) + Counter({70: 2})


def test_items_that_turn_slow_are_handed_back_and_shared_out(mesh):
    serve(mesh, lambda n: time.sleep(0.1 * (n >= 100)) or n, threads=8)
    # In one chunk, the slow items would take 4 s.
    answers = mesh.endpoint("notebook").batch("scorer", range(140)).results(MAX_WAIT)
    assert data(answers) == list(range(140))
    assert max(Counter(each.id for each in answers[100:]).values()) <= 4


def test_large_items_and_large_answers_are_cut_to_fit(mesh):
    serve(mesh, lambda item: len(item) if isinstance(item, str) else "é" * item)
    items = [1] * 50 + ["é" * 100_000] * 20 + [100_000] * 20
    answers = mesh.endpoint("notebook").map_role("scorer", items)
    assert [each.data or len(each.text) for each in answers] == [1] * 50 + [100_000] * 40


def test_one_plain_holder_turns_chunks_off(mesh):
    serve(mesh, lambda n: n)
    mesh.connect("plain", role="scorer").on_task(lambda task: task.reply(data=task.data + 0))
    assert data(mesh.endpoint("notebook").map_role("scorer", range(200))) == list(range(200))


def test_a_holder_whose_card_is_wrong_gives_no_wrong_answer(mesh):
    meta = {"cotal-sync.batch": {"takes": "items", "threads": 1}}
    worker = mesh.connect("worker", role="scorer", meta=meta)
    worker.on_task(lambda task: task.reply(data=[task.data]))
    assert data(mesh.endpoint("notebook").map_role("scorer", range(9))) == [[n] for n in range(9)]


def test_off_removes_the_function_and_the_offer_on_the_card(mesh):
    worker = mesh.connect("worker", role="scorer", meta={"team": "a"})
    caller = mesh.endpoint("notebook")

    @worker.on_item(threads=3)
    def double(n):
        return 2 * n

    def meta():
        return caller.wait_for_peer("worker").card.meta

    assert double(2) == 4
    eventually(lambda: meta()["cotal-sync.batch"] == {"takes": "items", "threads": 3})
    with pytest.raises(UsageError, match="double is the task handler already"):
        worker.on_task(print)
    worker.off(double)
    worker.set_status("idle")
    eventually(lambda: meta() == {"team": "a"})


WORKER = """
import os, signal, sys, time, cotal_sync
link, store, fuse = sys.argv[1:]
worker = cotal_sync.CotalEndpoint(link, name="worker", role="scorer", store=store, ack_wait=0.5)

@worker.on_item(threads=4)
def double(n):
    time.sleep(0.02 * (690 < n < 710 and n != 700))  # Its neighbours are running when it kills.
    # Item 700 kills every time, unless there is a fuse, which blows only once.
    if n == 700 and not os.path.exists(fuse):
        if fuse:
            open(fuse, "w").close()
        os.kill(os.getpid(), signal.SIGKILL)
    return 2 * n

worker.serve_forever()
"""


RETRYING_WORKER = """
import os, signal, sys, time, cotal_sync
link, store = sys.argv[1:]
worker = cotal_sync.CotalEndpoint(link, name="worker", role="scorer", store=store, ack_wait=0.5)

@worker.on_item(threads=2, max_attempts=2)
def double(n):
    time.sleep(1 if n else 0.5)  # Item 1 is still running each time that item 0 kills.
    return 2 * n if n else os.kill(os.getpid(), signal.SIGKILL)

worker.serve_forever()
"""


@pytest.fixture
def run_with_restarts(mesh, tmp_path, cleanup):
    """Gives a batch's answers from a worker's script, which is run again whenever it dies."""

    def run(script, items, *arguments):
        command = [sys.executable, "-c", script, mesh.link, tmp_path / "worker.db", *arguments]
        workers = [subprocess.Popen(command)]
        cleanup.callback(lambda: [(each.kill(), each.wait()) for each in workers])
        caller = mesh.endpoint("notebook")
        caller.wait_for_peer(role="scorer", timeout=MAX_WAIT)
        batch = caller.batch("scorer", items)
        for _ in range(int(MAX_WAIT * 10)):
            with contextlib.suppress(CotalTimeoutError):
                batch.results(timeout=0.2)
                break
            if workers[-1].poll() is not None:
                workers.append(subprocess.Popen(command))
        assert len(workers) >= 2
        return data(batch.results(timeout=1))

    return run


@pytest.mark.parametrize("poison", [False, True], ids=["killed once", "poison"])
def test_a_worker_that_dies_in_a_chunk_loses_no_other_item(run_with_restarts, tmp_path, poison):
    answers = run_with_restarts(WORKER, range(800), "" if poison else tmp_path / "fuse")
    expected = list(range(0, 1600, 2))
    if poison:
        assert "died or hung 3 times" in str(answers.pop(700))
        del expected[700]
    assert answers == expected


def test_an_item_does_not_fail_with_the_poison_beside_it_under_max_attempts(run_with_restarts):
    poison, bystander = run_with_restarts(RETRYING_WORKER, range(2))
    assert "died or hung" in str(poison)
    assert bystander == 2


@dataclasses.dataclass
class Due:
    day: date
    late: bool = False


def test_returns_types_each_answer_and_a_misfit_is_its_items_error(mesh):
    serve(mesh, lambda n: {"day": "soon" if n == 40 else date.fromordinal(n + 1)})
    batch = mesh.endpoint("notebook").batch("scorer", range(60), returns=Due)
    answers = batch.results()
    assert isinstance(answers.pop(40), DataMismatchError)
    assert [each.value for each in answers] == [
        Due(date.fromordinal(n + 1)) for n in range(60) if n != 40
    ]
    frame = batch.to_frame()
    assert list(frame) == ["day", "late", "error", "peer", "attempts", "seconds"]
    assert (frame["day"][1], frame["late"][1]) == (date(1, 1, 2), False)


def test_a_batch_sends_only_while_it_is_waited_on_and_goes_on_where_it_stopped(mesh):
    calls = []
    serve(mesh, lambda n: calls.append(n) or time.sleep(0.06 * (n < 8)) or n)
    caller = mesh.endpoint("notebook")
    batch = caller.batch("scorer", range(100))
    assert caller.ask_role("scorer", data=1000).data == 1000 and calls == [1000]
    for position, answer in batch.as_completed():
        assert answer.data == position
        break
    caller.ask_role("scorer", data=1001)  # It follows all that the batch has queued.
    assert len(calls) <= 6
    assert sorted(position for position, _ in batch.as_completed()) == list(range(100))
    assert sorted(calls) == [*range(100), 1000, 1001]


def test_retry_failed_asks_only_the_failures_and_progress_counts_them(mesh):
    calls = []
    broken = {3, 60}
    serve(mesh, lambda n: calls.append(n) or n // (n not in broken))
    batch = mesh.endpoint("notebook").batch("scorer", range(80))
    assert sum(isinstance(each, RemoteError) for each in batch.results()) == 2
    assert repr(batch) == "<Batch for role 'scorer': 78 of 80 answered, 2 failed>"
    broken.clear()
    assert batch.retry_failed() == 2
    assert data(batch.results()) == list(range(80)) == list(batch.to_frame()["answer"])
    assert sorted(calls[80:]) == [3, 60]
    assert (batch.progress.failed, batch.progress.by_peer) == (0, {"worker": 80})


def test_the_bar_counts_failures(mesh, capsys):
    serve(mesh, lambda n: 1 // n)
    mesh.endpoint("notebook").batch("scorer", [0, 1, 0], progress=True).results()
    assert "3/3" in (shown := capsys.readouterr().err) and "failed=2" in shown


def test_threads_can_share_a_batch_and_keep_their_own_partial_answers(mesh, cleanup):
    background = cleanup.enter_context(ThreadPoolExecutor(3)).submit
    serve(mesh, lambda n: n // bool(n))
    caller = mesh.endpoint("notebook")
    batch = caller.batch("scorer", range(1, 2000))
    waits = [background(batch.results) for _ in range(3)]
    assert all(data(wait.result(MAX_WAIT)) == list(range(1, 2000)) for wait in waits)
    both_failed = threading.Barrier(2)

    def fail(first):
        with pytest.raises(RemoteError):
            caller.map_role("scorer", [first, 0], concurrency=1)
        both_failed.wait(MAX_WAIT)
        return caller.partial_answers[0].data

    waits = [background(fail, first) for first in (1, 2)]
    assert [wait.result(MAX_WAIT) for wait in waits] == [1, 2]


def test_an_iterator_that_failed_does_not_pass_for_a_finished_one(mesh):
    serve(mesh, lambda n: n)
    batch = mesh.endpoint("notebook").batch("scorer", (1 // n for n in (1, 0, 1)))
    with pytest.raises(ZeroDivisionError):
        batch.results()
    with pytest.raises(UsageError, match="iterator failed"):
        batch.results()


def test_an_answer_that_cannot_be_sent_is_named_in_its_error(mesh):
    serve(mesh, lambda n: {"score": float("nan")})
    (error,) = mesh.endpoint("notebook").batch("scorer", [1]).results(MAX_WAIT)
    assert "score" in str(error) and "nan" in str(error).lower()


def test_a_plain_task_whose_reply_miscounts_is_not_sent_for_ever(mesh):
    reply = {"kind": "cotal-sync.answers", "count": 1}
    mesh.connect("worker", role="scorer").on_task(lambda task: task.reply(parts=[reply]))
    (error,) = mesh.endpoint("notebook").batch("scorer", [1]).results(MAX_WAIT)
    assert "miscounts" in str(error)


@dataclasses.dataclass
class Price:
    amount: Decimal
    ratio: float


class PriceModel(pydantic.BaseModel):
    amount: Decimal | None
    ratio: float


@pytest.mark.parametrize("returns", [Price, PriceModel])
def test_a_decimal_in_an_answers_text_keeps_every_digit(mesh, returns):
    mesh.connect("worker", role="pricer").on_item(lambda n: f'{{"ratio": {n}, "amount": {n}}}')
    numbers = ["0.1000000000000000000001", "12345678901234567890.12", "19.9"]
    answers = mesh.endpoint("notebook").map_role("pricer", numbers, returns=returns)
    assert [each.value for each in answers] == [
        returns(amount=Decimal(number), ratio=float(number)) for number in numbers
    ]
