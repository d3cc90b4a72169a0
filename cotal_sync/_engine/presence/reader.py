"""Reads a whole bucket at once, for an endpoint that does not watch it."""

from __future__ import annotations

import asyncio
import math
from collections.abc import Awaitable, Callable, Sized
from typing import TypeVar

from cotal_sync._engine.context import Context
from cotal_sync._engine.ports import now_ms
from cotal_sync._engine.presence.cache import Listing, RosterCache, steady_ms
from cotal_sync._nats import batches, jetstream, subjects
from cotal_sync._nats.connection import Connection
from cotal_sync._nats.scope import shielded
from cotal_sync._rules.roster import Moment
from cotal_sync._wire.jsontext import Json
from cotal_sync.errors import BrokerError, CotalError

T = TypeVar("T")
#: Each key's presence row, and when the broker stored it.
_Rows = dict[str, tuple[Json, float]]

_RETRY_AFTER = 0.1
#: The most seconds that running peers are given to write their rows after an election.
_LONGEST_REFILL = 3.0


async def through_election(conn: Connection, step: Callable[[Connection], Awaitable[None]]) -> None:
    """Repeat a step for as long as a cluster has no leader for it, or until it is cancelled."""
    while True:
        try:
            return await step(conn)
        except CotalError as error:
            if conn.closed or not (jetstream.is_clustered(conn) and jetstream.is_transient(error)):
                raise
        await asyncio.sleep(_RETRY_AFTER)


async def read_bucket(
    ctx: Context, conn: Connection, kind: str, decode: Callable[[str, bytes], T | None]
) -> tuple[dict[str, tuple[T, float]], Json | None]:
    """Each key's value and when it was stored, and the bucket's description.

    On an open mesh, a bucket that nobody has created yet is empty, and has no description.
    """
    stream = ctx.space.bucket_stream(kind)
    prefix = ctx.space.key_subject(kind, "")
    try:
        return await batches.read_current_bucket(conn, stream, prefix, decode)
    except BrokerError as error:
        may_be_absent = jetstream.has_code(error, jetstream.NO_RESPONDERS) and not ctx.authed
        if may_be_absent and await jetstream.find(conn, subjects.stream_info(stream)) is None:
            return {}, None
        raise


class PresenceReader:
    """The reader that updates the roster on demand, in place of a watch."""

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

    async def read_roster(self) -> Listing:
        """Read and return the roster. This waits out a cluster's election, but not an outage."""
        await self._ctx.connections.first_connection()
        await through_election(self._ctx.connections.connected(), self.read)
        return self._cache.listing()

    async def bind(self, conn: Connection) -> None:
        """Under ``read_once``, read a new connection's roster, with the events of a watch."""
        now, rows = await self._fetch(conn)
        changes = [self._cache.roster.put(key, *stamped, now) for key, stamped in rows.items()]
        self._cache.announce([*filter(None, changes), *self._cache.roster.keep_only(rows)])
        self._mark_read(rows)

    async def _read(self, conn: Connection) -> None:
        now, rows = await self._fetch(conn)
        self._cache.roster.merge(rows, now)
        self._mark_read(rows)

    async def _fetch(self, conn: Connection) -> tuple[Moment, _Rows]:
        now, rows, leader_age = await self._fetch_once(conn)
        refill_time = min(self._ctx.settings.presence_ttl / 2, _LONGEST_REFILL)
        if leader_age < refill_time:
            # Rows expire during an election, so give running peers a heartbeat to write again.
            await asyncio.sleep(refill_time - max(0, leader_age))
            now, rows, _ = await self._fetch_once(conn)
        return now, rows

    async def _fetch_once(self, conn: Connection) -> tuple[Moment, _Rows, float]:
        """When the read began, the rows, and the seconds since the bucket's last election."""
        # Rows are judged as of the start, so that a slow read takes nobody offline.
        wall = now_ms()
        steady = steady_ms()
        rows, info = await read_bucket(self._ctx, conn, "presence", self._cache.decode)
        if info is None:
            return Moment(wall, wall, steady), rows, math.inf
        broker = jetstream.read_time(info["ts"]) * 1000
        return Moment(broker, wall, steady), rows, jetstream.leader_age(info)

    def _mark_read(self, rows: Sized) -> None:
        now = steady_ms()
        freshness = self._cache.freshness
        freshness.populated = True
        freshness.heard(now)
        if not rows:
            freshness.found_empty()
        if self._ctx.features.watch_presence:
            self._cache.announce_view(now)
