"""A worker that takes a turn of the loop itself, while the loop's own thread is only waiting."""

import asyncio
import contextvars
import socket
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from time import monotonic

import pytest

from cotal_sync._runtime.executor import Executor
from cotal_sync._runtime.portal import Portal
from cotal_sync._runtime.threads import ThreadBackend, may_wait
from tests.support import PATIENCE, Seen, eventually


@pytest.fixture
def portal():
    portal = Portal()
    yield portal
    portal.close()
    portal.join(monotonic() + PATIENCE)


@pytest.fixture
def on_worker():
    """Starts a function on one of four workers, and gives a future of its result."""

    def run(job):
        function, done = job
        try:
            done.set_result(function())
        except BaseException as error:
            done.set_exception(error)

    workers = Executor("worker", run, 4, ThreadBackend())

    def start(function):
        done = Future()
        workers.submit((function, done))
        return done

    yield start
    workers.close()
    workers.join(monotonic() + PATIENCE)


def wait_until_idle(portal):
    eventually(lambda: not (portal._woken or portal._loop._turn.locked()))


def borrow(portal, on_worker, function):
    """Run a function in a borrowed turn, and give its result."""
    results = []

    def post():
        wait_until_idle(portal)
        portal.post_now(lambda: results.append((threading.current_thread().name, function())))

    on_worker(post).result(PATIENCE)
    ((thread, result),) = results
    assert thread == "worker"
    return result


def test_the_applications_own_threads_never_borrow(portal):
    ran_on = Seen()

    def post():
        wait_until_idle(portal)
        portal.post_now(lambda: ran_on(threading.current_thread().name))

    post()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(post).result()
    assert ran_on.wait(2) == ["cotal-loop", "cotal-loop"]


def test_a_borrower_counts_as_the_loop_only_during_its_turn(portal, on_worker):
    assert borrow(portal, on_worker, may_wait) is False
    assert on_worker(may_wait).result(PATIENCE) is True


def test_the_loop_goes_on_with_what_a_borrowed_turn_has_begun(portal, on_worker):
    seen = Seen()
    loop = portal._loop
    ours, theirs = socket.socketpair()
    with ours, theirs:
        steps = (
            lambda: loop.call_soon(seen, "soon"),
            lambda: loop.call_later(0.01, seen, "later"),
            lambda: loop.add_writer(ours, lambda: (loop.remove_writer(ours), seen("writable"))),
        )
        for count, step in enumerate(steps, 1):
            borrow(portal, on_worker, step)
            seen.wait(count)
    assert seen == ["soon", "later", "writable"]


def test_a_borrower_keeps_its_own_loop_and_context_to_itself(portal, on_worker):
    request = contextvars.ContextVar("request", default=None)
    seen = []

    async def handler():
        request.set("private")
        own_loop = asyncio.get_running_loop()
        wait_until_idle(portal)
        portal.post_now(lambda: seen.append((asyncio.get_running_loop(), request.get())))
        return asyncio.get_running_loop() is own_loop

    assert on_worker(lambda: asyncio.run(handler())).result(PATIENCE)
    assert seen == [(portal._loop, None)]


def test_calls_run_one_at_a_time_and_in_each_threads_order(portal, on_worker):
    seen = Seen()
    running = threading.Lock()

    def note(who, number):
        alone = running.acquire(blocking=False)
        threading.Event().wait(0.00001)  # This lets other threads run.
        seen((who, number, alone))
        if alone:
            running.release()

    def post_many(who):
        for number in range(300):
            (portal.post if number % 7 == 0 else portal.post_now)(note, who, number)
            threading.Event().wait(0.0005)

    for who in range(4):
        on_worker(lambda who=who: post_many(who))
    seen.wait(1200)
    for who in range(4):
        assert [call[1:] for call in seen if call[0] == who] == [(n, True) for n in range(300)]
