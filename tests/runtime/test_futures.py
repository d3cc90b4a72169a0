import concurrent.futures
import sys
import threading
from time import monotonic

import pytest

from cotal_sync._runtime import futures
from cotal_sync._runtime.futures import PendingFutures
from cotal_sync._runtime.threads import ThreadBackend
from cotal_sync.errors import InheritedError
from tests.support import MAX_WAIT, Seen, eventually
from tests.support.forks import holds_in_a_child


@pytest.fixture
def pending():
    pending = PendingFutures(ThreadBackend())
    yield pending
    pending.callbacks.close()
    pending.callbacks.join(monotonic() + MAX_WAIT)


def test_a_promise_settles_a_standard_future_once(pending):
    kept, broken = pending.add(0), pending.add(0)
    assert isinstance(kept.future, concurrent.futures.Future)
    assert kept.succeed(1) and not (kept.succeed(2) or kept.fail(KeyError()))
    assert broken.fail(error := KeyError())
    assert (kept.future.result(), broken.future.exception()) == (1, error)


def test_cancel_works_until_the_work_begins(pending):
    early, late = pending.add(0), pending.add(0)
    assert early.future.cancel() and early.future.cancel()
    assert not (early.begin() or early.succeed(1))
    assert concurrent.futures.wait([early.future], MAX_WAIT).done == {early.future}
    assert not late.future.running()
    assert late.begin() and late.future.running() and not late.future.cancel()
    assert late.succeed(1) and not late.future.running()


def test_callbacks_run_in_order_and_not_on_the_settling_thread(pending):
    promise, seen = pending.add(0), Seen()
    for number in range(3):
        promise.future.add_done_callback(
            lambda done, number=number: seen((number, done, threading.current_thread().name))
        )
    promise.succeed(1)
    assert seen.wait(3) == [(number, promise.future, "cotal-callback") for number in range(3)]


def test_a_callback_added_afterwards_runs_at_once_and_a_cancel_calls_back(pending):
    done, cancelled, seen = pending.add(0), pending.add(0), Seen()
    done.succeed(1)
    done.future.add_done_callback(seen)
    assert list(seen) == [done.future]
    cancelled.future.add_done_callback(seen)
    cancelled.future.cancel()
    assert seen.wait(2)[1] is cancelled.future


def test_a_future_whose_lock_is_held_settles_though_no_thread_can_start(pending, monkeypatch):
    def refuse(*_):
        refused.set()
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(futures, "start_real_thread", refuse)
    promise, refused = pending.add(0), threading.Event()
    with concurrent.futures.ThreadPoolExecutor(1) as loop, promise.future._condition:
        settling = loop.submit(promise.succeed, 1)
        assert refused.wait(MAX_WAIT)
    assert settling.result() and promise.future.result(0) == 1


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
def test_a_future_that_settles_just_before_a_fork_keeps_its_value(pending, monkeypatch):
    settled, unsettled = pending.add(0), pending.add(0)
    with monkeypatch.context() as patch:  # The fork comes before the promise is removed.
        patch.setattr(pending, "remove", lambda promise: None)
        settled.succeed(1)
    assert holds_in_a_child(
        lambda: (
            isinstance(unsettled.future.exception(0), InheritedError)
            and settled.future.exception(0) is None
            and settled.future.result(0) == 1
        )
    )


def test_blocked_callbacks_keep_no_future_from_settling(pending):
    release, promises = threading.Event(), [pending.add(0) for _ in range(40)]
    for promise in promises:
        promise.future.add_done_callback(lambda _: release.wait())
        promise.succeed(1)
    assert all(promise.future.done() for promise in promises)
    release.set()


def test_a_callback_that_exits_is_logged(pending, caplog):
    promise = pending.add(0)
    promise.future.add_done_callback(sys.exit)
    promise.succeed(1)
    eventually(lambda: "a done-callback failed" in caplog.text)


@pytest.mark.parametrize("sizes", [[0] * futures.MAX_PENDING, [futures.MAX_PENDING_BYTES]])
def test_pending_futures_are_full_by_count_or_by_bytes_until_one_settles(pending, sizes):
    promises = [pending.add(size) for size in sizes]
    assert not pending.wait_for_room(monotonic())
    promises[0].succeed(1)
    assert pending.wait_for_room(monotonic())


def test_a_cancelled_future_gives_its_room_back_once_the_loop_has_seen_it(pending):
    promise = pending.add(futures.MAX_PENDING_BYTES)
    promise.future.cancel()
    promise.begin()
    assert pending.wait_for_room(monotonic())
