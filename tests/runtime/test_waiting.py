import math
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from time import monotonic, sleep

import pytest

from cotal_sync._runtime.threads import Latch, Waiter
from tests.support import MAX_WAIT


def test_only_the_first_outcome_is_taken():
    waiter = Waiter()
    assert waiter.begin() and waiter.peek() is None
    assert waiter.succeed(1)
    assert not (waiter.succeed(2) or waiter.fail(ValueError()) or waiter.withdraw())
    assert waiter.wait(0) and waiter.result() == 1


def test_a_failure_is_raised_in_the_waiting_thread():
    waiter = Waiter()
    threading.Thread(target=waiter.fail, args=[KeyError("k")]).start()
    assert waiter.wait(math.inf)
    with pytest.raises(KeyError):
        waiter.result()


def test_a_waiter_that_has_timed_out_refuses_a_result():
    waiter = Waiter()
    assert not waiter.wait(monotonic())
    assert not waiter.begin() and not waiter.succeed(1)


def test_a_result_that_races_the_timeout_is_either_received_or_refused():
    def settle(waiter, delay):
        sleep(delay)
        return waiter.succeed("result")

    with ThreadPoolExecutor(1) as pool:
        for step in range(200):
            waiter = Waiter()
            taken = pool.submit(settle, waiter, 0.0008 + step * 0.000002)
            assert waiter.wait(monotonic()) == taken.result()


def test_the_grace_runs_from_when_the_deadline_is_seen_to_have_passed():
    waiter = Waiter()
    threading.Timer(0.05, waiter.succeed, [1]).start()
    assert waiter.wait(monotonic() - 1000, grace=MAX_WAIT)


def test_a_signal_that_lands_on_another_thread_interrupts_and_withdraws():
    def signal_this_thread():
        signal.pthread_kill(threading.get_ident(), signal.SIGUSR1)

    waiter = Waiter()
    before = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(0.2, signal_this_thread).start()
            waiter.wait(math.inf)
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert waiter.peek() is None


def test_a_latch_releases_everybody_then_and_later():
    latch = Latch()
    assert not latch.wait(monotonic())
    with ThreadPoolExecutor(8) as pool:
        waits = [pool.submit(latch.wait, monotonic() + MAX_WAIT) for _ in range(8)]
        latch.set()
        assert all(wait.result() for wait in waits)
    assert latch.wait(0)
