"""The loop's side of an endpoint: what every kind has, and the DM-only kind."""

from __future__ import annotations

import abc
import asyncio
import contextlib
from collections.abc import Awaitable, Coroutine
from time import monotonic
from typing import Any

from cotal_sync._mesh.calls import Calls
from cotal_sync._mesh.context import Context
from cotal_sync._mesh.dm_reader import DmReader
from cotal_sync._mesh.health import Health, add_problems, describe
from cotal_sync._mesh.keyring import Keyring, Source
from cotal_sync._mesh.ports import Handler, Outcome
from cotal_sync._mesh.supervisor import Binder, Supervisor
from cotal_sync._rules.freshness import CURRENT, PresenceView
from cotal_sync._transport.connection import Connection
from cotal_sync._transport.scope import within
from cotal_sync.errors import CotalError, CustodyError

#: The most that the last words on a connection may take.
FAREWELL = 2.0


async def best_effort(work: Awaitable[object], deadline: float) -> None:
    with contextlib.suppress(CotalError):
        await within(deadline - monotonic(), work, "winding down")


class Node(abc.ABC):
    def __init__(self, ctx: Context, source: Source | None, binder: Binder) -> None:
        self.ctx = ctx
        self.calls = Calls(ctx)
        self._keyring = Keyring(ctx, source)
        self.link = ctx.link = Supervisor(ctx, self._keyring, binder)
        self._starting: asyncio.Task[None] | None = None
        self.peer = False
        self.stopping = False

    async def start(self) -> None:
        """Become a peer. A caller's connection is replaced, since a peer binds more."""
        if self._starting is None:
            self.peer = True
            self._starting = self.ctx.scope.task(self.link.replace())
        await asyncio.shield(self._starting)

    @abc.abstractmethod
    async def stop(self, timeout: float, *, exiting: bool) -> None: ...

    def abandon(self, outcome: Outcome, unseen: object) -> None:
        """The caller was interrupted. ``unseen`` is a result that it had just been given."""
        self.calls.abandon(outcome)

    def presence_view(self) -> PresenceView:
        return CURRENT

    def health(self) -> Health:
        health = describe(self.ctx, "stopping" if self.stopping else self.link.state, self.peer)
        failure = self._keyring.failure
        add_problems(health, failure and f"cannot renew the credential: {failure}")
        return health

    async def _close(self, deadline: float) -> bool:
        """End everything. Returns whether every connection is known to be closed."""
        conns = list(self.link.open)
        for conn in conns:
            conn.close("the endpoint stopped")
        self.ctx.scope.close()
        await asyncio.sleep(0)
        deadline = max(deadline, monotonic() + 0.25)
        return all([await conn.socket.wait_closed(deadline) for conn in conns])

    def _newest(self) -> Connection | None:
        return self.link.open[-1] if self.link.open else None


class ReaderNode(Node):
    def __init__(
        self, ctx: Context, source: Source | None, handler: Handler, settle_timeout: float
    ) -> None:
        self._reader = DmReader(ctx, handler, settle_timeout)
        super().__init__(ctx, source, self._reader)

    def health(self) -> Health:
        health = super().health()
        for offer in self._reader.station.offers:
            health["queue_depth"], health["oldest_age"] = 1, round(monotonic() - offer.since, 3)
        add_problems(health, self._reader.failure)
        return health

    def stop(self, timeout: float, *, exiting: bool) -> Coroutine[Any, Any, None]:
        # Now and not in the task, or a handler that stops and returns would cause one more pull.
        self.stopping = True
        self._reader.stop()
        return self._let_go(timeout, exiting=exiting)

    async def _let_go(self, timeout: float, *, exiting: bool) -> None:
        await self.link.halt()
        timeout = 0 if exiting else min(timeout, self._reader.settle_timeout)
        settled = await self._reader.wait_for_handler(timeout)
        deadline = monotonic() + (FAREWELL / 2 if settled or exiting else 0.25)
        for conn in list(self.link.open):
            await best_effort(conn.flush(), deadline)
        # Closing is quick, but a busy machine must not make it look like a failure.
        if not await self._close(monotonic() + FAREWELL):
            raise CustodyError(
                "the connection could not be proved closed, so this reader keeps custody of "
                "the inbox; do not start a successor"
            )
        if not settled:
            raise CustodyError(
                f"the handler was still running after {timeout:g} s, so this reader keeps custody "
                "of its message; do not start a successor until the handler has returned"
            )
