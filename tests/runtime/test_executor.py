import gc
import sys
import threading
import types
import weakref
from time import monotonic, sleep

import pytest

from cotal_sync._runtime.executor import Executor
from cotal_sync._runtime.threads import ThreadBackend
from tests.support import MAX_WAIT, Seen, eventually


@pytest.fixture
def make(cleanup):
    def make(run=lambda job: job(), threads=1):
        executor = Executor("under-test", run, threads, ThreadBackend())
        cleanup.callback(executor.join, monotonic() + MAX_WAIT)
        cleanup.callback(executor.close)
        return executor

    return make


def workers():
    return [thread for thread in threading.enumerate() if thread.name == "under-test"]


def occupy(executor, key=None):
    """Block one thread, until the event that this returns is set."""
    running, release = threading.Event(), threading.Event()
    executor.submit(lambda: (running.set(), release.wait(MAX_WAIT)), key)
    assert running.wait(MAX_WAIT)
    return release


def test_one_thread_runs_items_in_order_and_ends_with_the_close(make):
    executor = make(seen := Seen())
    assert workers() == []
    for number in range(1000):
        executor.submit(number)
    assert len(workers()) == 1 and not executor.finished
    executor.close()
    executor.join(monotonic() + MAX_WAIT)
    assert list(seen) == list(range(1000))
    assert workers() == [] and executor.finished and executor.depth == 0


def test_items_of_one_key_keep_their_order_and_never_overlap(make):
    steps = Seen()

    def run(item):
        steps((*item, "begins"))
        sleep(0)
        steps((*item, "ends"))

    executor = make(run, threads=4)
    for number in range(100):
        for key in "abc":
            executor.submit((key, number), key)
    steps.wait(600)
    for key in "abc":
        expected = [(key, number, step) for number in range(100) for step in ("begins", "ends")]
        assert [step for step in steps if step[0] == key] == expected


def test_a_busy_key_holds_up_no_other_and_threads_are_limited(make):
    executor, seen = make(threads=2), Seen()
    first = occupy(executor, "a")
    executor.submit(lambda: seen("behind a"), "a")
    second = occupy(executor, "b")
    executor.submit(lambda: seen("c"), "c")
    assert (len(workers()), executor.depth, list(seen)) == (2, 2, [])
    second.set()
    assert seen.wait() == ["c"]
    first.set()
    assert seen.wait(2) == ["c", "behind a"]


def test_recall_takes_back_what_has_not_started_and_keys_work_afterwards(make):
    executor, seen = make(), Seen()
    release = occupy(executor, "a")
    queued = [("a1", "a"), ("b1", "b"), ("b2", "b"), ("plain", None)]
    for item, key in queued:
        executor.submit(item, key)
    assert sorted(executor.recall()) == [item for item, _ in queued]
    assert executor.depth == 0
    for key in "ab":
        executor.submit(lambda key=key: seen(key), key)
    release.set()
    assert sorted(seen.wait(2)) == ["a", "b"]


def test_a_lowered_limit_sends_the_surplus_away_without_stranding_an_item(make):
    executor, seen = make(threads=3), Seen()
    for release in [occupy(executor) for _ in range(3)]:
        release.set()
    eventually(lambda: len(executor._idle) == 3)
    executor.threads = 1
    executor.submit(lambda: seen("ran"))
    seen.wait()
    eventually(lambda: len(workers()) == 1)


def test_an_item_submitted_after_the_close_still_runs(make):
    executor = make(seen := Seen())
    executor.close()
    executor.submit("late")
    assert seen.wait() == ["late"]
    eventually(lambda: executor.finished)


@pytest.mark.parametrize("closed", [False, True])
@pytest.mark.parametrize("threads", [1, 3])
def test_no_item_is_stranded_by_a_worker_that_is_going_idle_or_leaving(make, threads, closed):
    executor, done = make(threads=threads), threading.Semaphore(0)
    if closed:
        executor.close()
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        for number in range(2000):
            executor.submit(done.release, "key" if number % 3 else None)
            assert done.acquire(timeout=MAX_WAIT)
    finally:
        sys.setswitchinterval(interval)


def test_a_worker_knows_itself_and_may_join_its_own_executor(make):
    executor, other, seen = make(), make(), Seen()

    def job():
        executor.join(monotonic() + 10 * MAX_WAIT)
        seen((executor.owns_this_thread(), other.owns_this_thread()))

    executor.submit(job)
    assert seen.wait() == [(True, False)]
    assert not executor.owns_this_thread()


def test_an_idle_thread_lets_go_of_its_last_item(make):
    item = threading.Event()
    gone = weakref.ref(item)
    make(lambda item: item.set()).submit(item)
    item.wait()
    del item
    gc.collect()
    eventually(lambda: gone() is None)


def test_an_item_that_found_no_thread_runs_with_the_next(make, monkeypatch):
    def refuse(_):
        raise RuntimeError("can't start new thread")

    executor = make(seen := Seen())
    with monkeypatch.context() as patch:
        patch.setattr(threading.Thread, "start", refuse)
        executor.submit(1)
    executor.submit(2)
    assert seen.wait(2) == [1, 2]


def uwsgi_stand_in():
    """uWSGI's module, as its master process sees it."""
    return types.SimpleNamespace(worker_id=lambda: 0, mule_id=lambda: 0)


@pytest.mark.parametrize("place", ["worker_id", "mule_id", "i_am_the_spooler"])
def test_threads_idle_in_a_uwsgi_process_that_forks_no_more(monkeypatch, place):
    monkeypatch.setitem(sys.modules, "uwsgi", uwsgi := uwsgi_stand_in())
    home = ThreadBackend()
    assert not home.threads_may_idle
    setattr(uwsgi, place, lambda: 1)
    assert home.threads_may_idle


def test_no_thread_idles_in_a_uwsgi_master(monkeypatch):
    monkeypatch.setitem(sys.modules, "uwsgi", uwsgi_stand_in())
    ran_on = Seen()
    executor = Executor("work", lambda _: ran_on(threading.current_thread()), 1, ThreadBackend())
    for count in (1, 2):
        executor.submit(count)
        ran_on.wait(count)
        eventually(lambda: not ran_on[-1].is_alive())
