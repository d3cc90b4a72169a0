"""The engine's base class, and the engine of a DM-only reader."""

from __future__ import annotations

import abc
import asyncio
from collections.abc import Callable, Coroutine
from time import monotonic
from typing import Any

from cotal_sync._engine.connection.credentials import CredentialRefresher, Source
from cotal_sync._engine.connection.manager import CLOSE_TIMEOUT, Binder, ConnectionManager
from cotal_sync._engine.context import Context
from cotal_sync._engine.health import add_problems, blank_health
from cotal_sync._engine.ports import Handler, Outcome, stopped_error
from cotal_sync._engine.receiving.dm_only import DmReader
from cotal_sync._nats.scope import Timer, best_effort, shielded
from cotal_sync.errors import CustodyError
from cotal_sync.types import Health


class BaseEngine(abc.ABC):
    """The part of the loop side that every endpoint has: its connection, its calls and its end."""

    def __init__(self, ctx: Context, source: Source | None, binder: Binder) -> None:
        self.ctx = ctx
        #: Any thread may read these three.
        self.lifecycle = ctx.lifecycle
        self.settings = ctx.settings
        self.counts = ctx.counts
        #: The task that is running for each blocked caller.
        self.calls: dict[Outcome, asyncio.Task[Any]] = {}
        self._refresher = CredentialRefresher(ctx, source)
        self.connections = ctx.connections = ConnectionManager(ctx, self._refresher, binder)
        self._starting: asyncio.Task[None] | None = None

    def call(
        self,
        what: str,
        work: Callable[[], Coroutine[Any, Any, Any]],
        deadline: float,
        outcome: Outcome,
    ) -> None:
        """Run a coroutine for a blocked caller, and cancel it at the deadline."""

        def expire() -> None:
            if task.cancel():
                outcome.fail(self.connections.timed_out(what))

        def finish(_: object) -> None:
            timer.cancel()
            del self.calls[outcome]
            if task.cancelled():
                outcome.fail(stopped_error())
            elif error := task.exception():
                outcome.fail(error)
            else:
                outcome.succeed(task.result())

        task = self.calls[outcome] = self.ctx.scope.task(work())
        timer = Timer(self.ctx.scope, expire)
        timer.at(deadline)
        task.add_done_callback(finish)

    async def start(self) -> None:
        """Become a peer. A caller's connection is replaced, to bind the features of a peer."""
        if self._starting is None:
            self._starting = self.ctx.scope.task(self.connections.replace())
        await shielded(self._starting)

    async def ping(self) -> None:
        """Connect if need be, and wait for the broker to answer."""
        await (await self.connections.connection()).flush()

    async def reconnect(self) -> None:
        await self.connections.replace(refetch=True)

    @abc.abstractmethod
    async def stop(self, timeout: float, *, exiting: bool) -> None: ...

    def abandon(self, outcome: Outcome, unseen: object) -> None:
        """Cancel the call of an interrupted caller. ``unseen`` is a result that it never read."""
        if task := self.calls.get(outcome):
            task.cancel()

    def health(self) -> Health:
        state = "stopping" if self.lifecycle.draining else self.connections.state
        health = blank_health(state, self.counts)
        if conn := self.connections.conn:
            health["server"] = conn.socket.server.url
            health["server_version"] = conn.info.get("version")
            add_problems(health, *conn.problems.values())
        add_problems(health, self.connections.last_error)
        if failure := self._refresher.failure:
            add_problems(health, f"cannot renew the credential: {failure}")
        return health

    async def _close(self, deadline: float) -> bool:
        """End everything. Returns whether every connection is known to be closed."""
        conns = list(self.connections.open)
        for conn in conns:
            conn.close("the endpoint stopped")
        self.ctx.scope.close()
        await asyncio.sleep(0)
        deadline = max(deadline, monotonic() + 0.25)
        return all([await conn.socket.wait_closed(deadline) for conn in conns])


class DmOnlyEngine(BaseEngine):
    """The loop side of a DM-only reader."""

    def __init__(
        self, ctx: Context, source: Source | None, handler: Handler, settle_timeout: float
    ) -> None:
        self._reader = DmReader(ctx, handler, settle_timeout)
        super().__init__(ctx, source, self._reader)

    def health(self) -> Health:
        health = super().health()
        for attempt in self._reader.pool.attempts:
            health["queue_depth"] = 1
            health["oldest_age"] = round(monotonic() - attempt.since, 3)
        add_problems(health, self._reader.failure)
        return health

    def stop(self, timeout: float, *, exiting: bool) -> Coroutine[Any, Any, None]:
        # Stop pulling now, before the task runs. Otherwise a handler that calls stop() and then
        # returns would cause one more pull.
        self.lifecycle.finish()
        self._reader.stop()
        return self._release_inbox(timeout, exiting=exiting)

    async def _release_inbox(self, timeout: float, *, exiting: bool) -> None:
        await self.connections.halt()
        timeout = 0 if exiting else min(timeout, self._reader.settle_timeout)
        settled = await self._reader.wait_for_handler(timeout)
        deadline = monotonic() + (CLOSE_TIMEOUT / 2 if settled or exiting else 0.25)
        for conn in list(self.connections.open):
            await best_effort(conn.flush(), deadline)
        # Closing is quick, but a busy machine must not make it look like a failure.
        if not await self._close(monotonic() + CLOSE_TIMEOUT):
            raise CustodyError(
                "the connection could not be proved closed, so this reader keeps custody of "
                "the inbox; do not start a successor"
            )
        if not settled:
            raise CustodyError(
                f"the handler was still running after {timeout:g} s, so this reader keeps custody "
                "of its message; do not start a successor until the handler has returned"
            )
