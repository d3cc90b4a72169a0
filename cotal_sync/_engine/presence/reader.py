"""Reads the whole presence bucket at once, for an endpoint that does not watch it."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Sized
from typing import TypeVar

from cotal_sync._engine.connection import provision
from cotal_sync._engine.context import Context
from cotal_sync._engine.ports import now_ms
from cotal_sync._engine.presence.cache import RosterCache, steady_ms
from cotal_sync._nats import batches, jetstream, subjects
from cotal_sync._nats.connection import Connection
from cotal_sync._nats.scope import shielded
from cotal_sync._rules.roster import Moment
from cotal_sync._wire.jsontext import Json
from cotal_sync.errors import BrokerError

T = TypeVar("T")


async def read_bucket(
    ctx: Context, conn: Connection, kind: str, decode: Callable[[str, bytes], T | None]
) -> dict[str, tuple[T, float]]:
    """Each key's value, and when the broker stored it."""
    stream = ctx.space.bucket_stream(kind)
    prefix = ctx.space.key_subject(kind, "")
    try:
        return await batches.read_stamped_bucket(conn, stream, prefix, decode)
    except BrokerError as error:
        unserved = jetstream.has_code(error, jetstream.NO_RESPONDERS)
        if unserved and await provision.is_absent(ctx, conn, kind):
            return {}
        raise


class PresenceReader:
    """The reader of the whole presence bucket, for an endpoint that does not watch it."""

    def __init__(self, ctx: Context, cache: RosterCache) -> None:
        self._ctx = ctx
        self._cache = cache
        self._reading: tuple[Connection, asyncio.Task[None]] | None = None

    def is_reading(self, conn: Connection) -> bool:
        return bool(self._reading and self._reading[0] is conn and not self._reading[1].done())

    async def read(self, conn: Connection) -> None:
        """Refresh the roster. Calls that overlap share one read."""
        if self._reading is None or not self.is_reading(conn):
            self._reading = conn, self._ctx.scope.task(self._read(conn))
        await shielded(self._reading[1])

    async def bind(self, conn: Connection) -> None:
        """The single read that stands in for the watch under ``read_once``."""
        now, rows = await self._fetch(conn)
        changes = [self._cache.roster.put(key, *stamped, now) for key, stamped in rows.items()]
        self._cache.announce([*filter(None, changes), *self._cache.roster.keep_only(rows)])
        self._mark_read(rows)

    async def _read(self, conn: Connection) -> None:
        now, rows = await self._fetch(conn)
        self._cache.roster.merge(rows, now)
        self._mark_read(rows)

    async def _fetch(self, conn: Connection) -> tuple[Moment, dict[str, tuple[Json, float]]]:
        # Rows are judged as of the start, so that a slow read takes nobody offline.
        wall = now_ms()
        steady = steady_ms()
        subject = subjects.stream_info(self._ctx.space.bucket_stream("presence"))
        described = self._ctx.scope.task(jetstream.api(conn, subject))
        rows = await read_bucket(self._ctx, conn, "presence", self._cache.decode)
        broker: float = wall
        if rows:
            info = await shielded(described)
            broker = jetstream.read_time(info["ts"]) * 1000
        conn.check_open()
        return Moment(broker, wall, steady), rows

    def _mark_read(self, rows: Sized) -> None:
        now = steady_ms()
        freshness = self._cache.freshness
        freshness.populated = True
        freshness.heard(now)
        if not rows:
            freshness.hold_empty()
        if self._ctx.features.watch_presence:
            self._cache.announce_view(now)
