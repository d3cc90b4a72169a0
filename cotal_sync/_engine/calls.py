"""Runs a coroutine on behalf of a blocked caller, until it ends or the caller's deadline does."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any

from cotal_sync._engine.context import Context
from cotal_sync._engine.ports import Outcome, stopped_error
from cotal_sync._nats.scope import Timer

Work = Callable[[], Coroutine[Any, Any, Any]]


class Calls:
    """The coroutines that are running on behalf of blocked callers."""

    def __init__(self, ctx: Context) -> None:
        self._ctx = ctx
        self._running: dict[Outcome, asyncio.Task[Any]] = {}

    @property
    def running(self) -> int:
        return len(self._running)

    def run(self, what: str, work: Work, deadline: float, outcome: Outcome) -> None:
        def expire() -> None:
            if task.cancel():
                outcome.fail(self._ctx.connections.timed_out(what))

        def finish(_: object) -> None:
            timer.cancel()
            del self._running[outcome]
            if task.cancelled():
                outcome.fail(stopped_error())
            elif error := task.exception():
                outcome.fail(error)
            else:
                outcome.succeed(task.result())

        task = self._running[outcome] = self._ctx.scope.task(work())
        timer = Timer(self._ctx.scope, expire)
        timer.at(deadline)
        task.add_done_callback(finish)

    def abandon(self, outcome: Outcome) -> None:
        if task := self._running.get(outcome):
            task.cancel()
