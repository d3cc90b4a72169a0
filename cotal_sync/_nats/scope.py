"""Tasks and timers that end together, and the few ways in which loop code waits."""

from __future__ import annotations

import asyncio
import contextlib
import math
from collections.abc import Awaitable, Callable, Coroutine
from time import monotonic
from typing import Any, TypeVar

from cotal_sync.errors import CotalError, CotalTimeoutError

T = TypeVar("T")


class Timer:
    """One timer for many deadlines: it fires at the earliest time that it has been given."""

    def __init__(self, scope: Scope, callback: Callable[[], object]) -> None:
        self._scope = scope
        self._callback = callback
        self._when = math.inf
        self._timer: asyncio.TimerHandle | None = None

    def at(self, when: float) -> None:
        if when < self._when and not self._scope.closed:
            self.cancel()
            self._when = when
            self._scope.timers.add(self)
            self._timer = asyncio.get_running_loop().call_at(when, self._fire)

    def after(self, delay: float) -> None:
        self.at(monotonic() + delay)

    def cancel(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._when = math.inf
        self._timer = None
        self._scope.timers.discard(self)

    def _fire(self) -> None:
        self.cancel()
        try:
            self._callback()
        except Exception as error:
            self._scope.report(error)


class Scope:
    """An owner of tasks and timers. ``report`` gets the exceptions that no caller awaits."""

    def __init__(self, report: Callable[[BaseException], None]) -> None:
        self.report = report
        self.closed = False
        self.timers: set[Timer] = set()
        self._tasks: set[asyncio.Task[Any]] = set()

    def task(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """Start a task whose result or exception the caller will read."""
        task = mark_retrieved(asyncio.create_task(work))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        if self.closed:
            task.cancel()
        return task

    def spawn(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """Start a background task, whose exception goes to ``report``."""
        task = self.task(work)
        task.add_done_callback(self._report_failure)
        return task

    def every(self, interval: float, tick: Callable[[], object]) -> Timer:
        """Tick on a fixed grid from now, skipping the ticks that are missed."""
        start = monotonic()

        def callback() -> None:
            timer.at(start + interval * (1 + (monotonic() - start + 0.001) // interval))
            tick()

        timer = Timer(self, callback)
        timer.at(start + interval)
        return timer

    def close(self) -> None:
        self.closed = True
        for timer in list(self.timers):
            timer.cancel()
        for task in self._tasks:
            task.cancel()

    def _report_failure(self, task: asyncio.Task[Any]) -> None:
        if not task.cancelled() and (error := task.exception()):
            self.report(error)


class Condition:
    """A condition variable for loop code, which needs no lock."""

    def __init__(self) -> None:
        self._waiters: set[asyncio.Future[None]] = set()

    def notify_all(self) -> None:
        for waiter in self._waiters:
            settle(waiter, None)

    async def wait_for(self, holds: Callable[[], object], timeout: float = math.inf) -> bool:
        deadline = monotonic() + timeout
        while not holds():
            if (remaining := deadline - monotonic()) <= 0:
                return False
            await self.wait(remaining)
        return True

    async def wait(self, timeout: float) -> None:
        waiter: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._waiters.add(waiter)
        try:
            await asyncio.wait([waiter], timeout=None if timeout == math.inf else timeout)
        finally:
            self._waiters.discard(waiter)


F = TypeVar("F", bound="asyncio.Future[Any]")


def mark_retrieved(future: F) -> F:
    """Keep asyncio from logging the future's exception if its caller has stopped waiting."""
    future.add_done_callback(lambda done: done.cancelled() or done.exception())
    return future


def new_future() -> asyncio.Future[Any]:
    return mark_retrieved(asyncio.get_running_loop().create_future())


def settle(future: asyncio.Future[T], outcome: T | CotalError) -> None:
    """Give a future its result or its error, unless it has been settled or cancelled already."""
    if future.done():
        return
    if isinstance(outcome, CotalError):
        future.set_exception(outcome)
    else:
        future.set_result(outcome)


async def with_timeout(timeout: float, work: Awaitable[T], what: str) -> T:
    """Unlike ``asyncio.wait_for``, this returns on time even if the work ignores cancelling."""
    future = mark_retrieved(asyncio.ensure_future(work))
    try:
        await asyncio.wait([future], timeout=max(0.0, timeout))
    finally:
        late = future.cancel()
    if late:
        raise CotalTimeoutError(f"{what} took over {timeout:.3g} s")
    return future.result()


async def best_effort(work: Awaitable[object], deadline: float) -> None:
    """Run a step of shutting down, and ignore its failure or its timeout."""
    with contextlib.suppress(CotalError):
        await with_timeout(deadline - monotonic(), work, "winding down")


async def shielded(task: asyncio.Future[T]) -> T:
    """Await a task that outlives a cancelled caller.

    From Python 3.14, ``asyncio.shield`` logs an error if such a task then fails.
    """
    await asyncio.wait([task])
    return task.result()


async def poll(holds: Callable[[], object], deadline: float) -> bool:
    """Wait for a condition that nothing signals. This is for winding down, not for traffic."""
    while not holds():
        if monotonic() >= deadline:
            return False
        await asyncio.sleep(0.002)
    return True
