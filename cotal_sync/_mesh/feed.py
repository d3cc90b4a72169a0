"""One durable consumer, pulled on demand through whatever connection there is."""

from __future__ import annotations

import asyncio
import random
from collections.abc import Callable
from time import monotonic
from typing import Protocol

from cotal_sync._mesh.context import Context
from cotal_sync._mesh.leases import Copy, Leases
from cotal_sync._rules.backoff import redial_delay
from cotal_sync._transport.connection import Connection
from cotal_sync._transport.frames import Stamp
from cotal_sync._transport.jetstream import is_passing
from cotal_sync._transport.pull import Puller
from cotal_sync._transport.scope import Alarm
from cotal_sync._wire.jsontext import Json
from cotal_sync.errors import CotalError

_HEARTBEAT = 5


class Consumer(Protocol):
    async def find(self, conn: Connection) -> Json:
        """The consumer's info, after creating it where that is ours to do."""

    def demand(self) -> int:
        """How many more copies could be handled now."""

    def on_copy(self, copy: Copy, subject: str, headers: bytes, body: bytes) -> None:
        """Take charge of a copy, which is held already."""


class Feed:
    """Open pulls outlast the demand by ``linger`` seconds, in case it comes straight back."""

    def __init__(
        self, ctx: Context, stream: str, name: str, consumer: Consumer, linger: float = 0
    ) -> None:
        self._ctx, self._consumer, self._linger = ctx, consumer, linger
        self.stream, self.name = stream, name
        self.leases = Leases(ctx)
        #: Why the consumer cannot be read, when that is more than a passing fault.
        self.failure: CotalError | None = None
        self.on_failure: Callable[[CotalError], None] = lambda _: None
        self._conn: Connection | None = None
        self._puller: Puller | None = None
        self._created: str | None = None
        self._found = self._pulling = self._refresh_due = False
        self._recovery: asyncio.Task[None] | None = None
        self._surplus = Alarm(ctx.scope, self._withdraw_surplus)

    async def bind(self, conn: Connection) -> None:
        self._conn, self._found = conn, False
        self._puller = Puller(conn, self.stream, self.name, self._on_copy, self._lost, _HEARTBEAT)
        conn.on_close(self._detach)
        await self.check(conn)

    async def check(self, conn: Connection) -> Json:
        """Read the consumer's state again."""
        try:
            info = await self._consumer.find(conn)
        except CotalError as error:
            if not is_passing(error):
                self.failure, self._found = error, False
            raise
        conn.check_open()
        if self._created not in (None, info["created"]):
            self.leases.void()
            self.cancel()
        self._created, self._found, self.failure = info["created"], True, None
        self.leases.ack_wait = info["config"]["ack_wait"] / 1e9
        self.leases.attach(conn, info["num_ack_pending"])
        self.refresh()
        return info

    def start(self) -> None:
        self._pulling = self._conn is not None
        self.refresh()

    def stop(self) -> None:
        self._pulling = False
        self.cancel()

    def cancel(self) -> None:
        if self._puller:
            self._puller.cancel()

    def touch(self) -> None:
        if self._puller and self._pulling and not self._puller.asked:
            self._puller.touch()

    def refresh(self) -> None:
        """The demand may have changed. One look serves a whole burst of changes."""
        if self._pulling and not self._refresh_due:
            self._refresh_due = True
            asyncio.get_running_loop().call_soon(self._pull)

    def recover(self) -> None:
        if self._conn and (self._recovery is None or self._recovery.done()):
            self._recovery = self._conn.scope.spawn(self._find_again(self._conn))

    def _pull(self) -> None:
        self._refresh_due = False
        if not (self._pulling and self._puller):
            return
        demand = self._consumer.demand()
        if not self._found:
            if demand > 0:
                self.recover()
            return
        self._puller.want(demand)
        if self._has_surplus(demand):
            self._surplus.after(self._linger)

    def _has_surplus(self, demand: int) -> bool:
        return self._puller is not None and self._puller.asked > 2 * max(0, demand)

    def _withdraw_surplus(self) -> None:
        if self._has_surplus(self._consumer.demand()):
            self.cancel()
            self.refresh()

    def _on_copy(self, stamp: Stamp, subject: str, reply: str, headers: bytes, body: bytes) -> None:
        copy = Copy(stamp, reply, self.leases.ack_wait)
        self.leases.hold(copy)
        self._consumer.on_copy(copy, subject, headers, body)
        if not self._refresh_due:
            self.refresh()

    def _lost(self, _: CotalError) -> None:
        self._found = False
        self.recover()

    async def _find_again(self, conn: Connection) -> None:
        since = monotonic()
        while not self._found and self._pulling:
            await asyncio.sleep(redial_delay(monotonic() - since, random.random()))
            known = self.failure
            try:
                await self.check(conn)
            except CotalError as error:
                if self.failure and not known:
                    self._ctx.warning(error)
                if self.failure:
                    self.on_failure(self.failure)
                if self._consumer.demand() <= 0:
                    return

    def _detach(self) -> None:
        self._conn = self._puller = None
        self._pulling = False
        self.leases.detach()
