import asyncio
import contextlib
from time import monotonic

import pytest

from cotal_sync._nats.scope import Condition, Scope, Timer, poll, with_timeout
from cotal_sync.errors import CotalTimeoutError
from tests.support import MAX_WAIT
from tests.support.scripted import on_a_loop


@on_a_loop
async def test_a_timer_fires_once_at_its_earliest_time():
    scope, rings = Scope(pytest.fail), []
    alarm = Timer(scope, lambda: rings.append("ring"))
    for delay in (3600, 0, 0.001, 1800):
        alarm.after(delay)
    await asyncio.sleep(0.01)
    assert (rings, scope.timers) == (["ring"], set())


@on_a_loop
async def test_closing_ends_tasks_and_timers_and_admits_no_more():
    scope, rings = Scope(pytest.fail), []
    alarm = Timer(scope, lambda: rings.append("ring"))
    alarm.after(0)
    tasks = [scope.spawn(asyncio.sleep(3600))]
    scope.close()
    alarm.after(0)
    tasks.append(scope.spawn(asyncio.sleep(3600)))
    await asyncio.sleep(0.01)
    assert (rings, [task.cancelled() for task in tasks]) == ([], [True, True])


@on_a_loop
async def test_failures_that_nobody_awaits_are_reported_and_ticking_goes_on():
    async def fail(error):
        raise error

    reported = []
    scope = Scope(lambda error: reported.append(type(error)))
    scope.spawn(fail(KeyError))
    with pytest.raises(OSError):
        await scope.task(fail(OSError))
    scope.every(0.005, lambda: 1 / 0)
    assert await poll(lambda: len(reported) >= 3, monotonic() + MAX_WAIT)
    assert reported[:3] == [KeyError, ZeroDivisionError, ZeroDivisionError]


@on_a_loop
async def test_a_condition_wakes_a_waiter_only_for_its_predicate():
    pulse, values = Condition(), []
    assert not await pulse.wait_for(lambda: values, 0.001)
    waiting = asyncio.create_task(pulse.wait_for(lambda: len(values) == 2))
    for value in (1, 2):
        await asyncio.sleep(0.001)
        assert not waiting.done()
        values.append(value)
        pulse.notify_all()
    assert await waiting


@on_a_loop
async def test_with_timeout_returns_on_time_even_if_the_work_ignores_cancelling():
    async def stubborn():
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.sleep(3600)
        await asyncio.sleep(3600)

    assert await with_timeout(MAX_WAIT, asyncio.sleep(0, "value"), "quick work") == "value"
    with pytest.raises(CotalTimeoutError, match="slow work took over"):
        await with_timeout(0.001, stubborn(), "slow work")
    assert not await poll(lambda: False, monotonic())
