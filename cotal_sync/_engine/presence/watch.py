"""Keeps the roster up to date from a watch on the presence bucket.

A watch first delivers a *snapshot* of the bucket, and then each write. A regular *sweep* takes
silent peers offline. If the whole watch is silent for a TTL, the sweep replaces it: a *rebind*.
"""

from __future__ import annotations

import asyncio
import contextlib
import copy
import math

from cotal_sync._engine.context import Context
from cotal_sync._engine.ports import now_ms
from cotal_sync._engine.presence.cache import Listing, RosterCache, steady_ms
from cotal_sync._engine.presence.writer import PresenceWriter
from cotal_sync._engine.watches import BucketWatches
from cotal_sync._nats import jetstream
from cotal_sync._nats.connection import Connection
from cotal_sync._nats.scope import Timer
from cotal_sync._nats.watch import BucketWatch, Entry
from cotal_sync._rules.roster import Moment
from cotal_sync._wire.presence import MAINTENANCE_KEY
from cotal_sync.errors import CotalError

_EVENTS = ("presence", "roster", "presence-view")
_LISTENER_CHECK = 0.5


class PresenceWatch:
    """The watch that keeps the roster up to date.

    A watch costs the broker a consumer, so a caller has no watch until it first needs the roster.
    From then on, and always for a peer, each connection has a watch.
    """

    def __init__(self, ctx: Context, cache: RosterCache, writer: PresenceWriter) -> None:
        self._ctx = ctx
        self._cache = cache
        self._writer = writer
        self._freshness = cache.freshness
        self._watches = BucketWatches(ctx, "presence", self._on_entry)
        self._needed = False
        #: A caller's connection, until the caller needs a watch on it.
        self._unwatched: Connection | None = None
        self._starting: asyncio.Task[None] | None = None
        self._sweeps: Timer | None = None
        self._repair: asyncio.Task[None] | None = None

    @property
    def failure(self) -> CotalError | None:
        """Why a watch is needed and cannot be bound."""
        return self._watches.failure

    async def bind(self, conn: Connection, *, registering: bool) -> None:
        conn.check_open()
        self._watches.use(conn)
        self._starting = None
        self._unwatched = None
        if self._needed or self._ctx.lifecycle.peer or self._has_listener():
            self._needed = True
            await self._start(conn, registering=registering)
        else:
            self._unwatched = conn
            # The application may add a listener at any time, and a listener needs the watch.
            self._sweeps = conn.scope.every(_LISTENER_CHECK, self._start_for_listener)

    def need(self) -> None:
        """Watch the bucket from now on. This does not wait for the watch."""
        self._needed = True
        if conn := self._unwatched:
            self._unwatched = None
            if self._sweeps:
                self._sweeps.cancel()
            self._starting = conn.scope.task(self._start(conn, registering=False))

    async def started(self) -> None:
        """Like ``need``, but wait for a watch that is being bound, and raise if it is refused."""
        self.need()
        if self._starting:
            await asyncio.wait([self._starting])
        failure = self.failure
        if failure and not (self._cache.ever_populated or jetstream.is_transient(failure)):
            raise copy.copy(failure)

    async def roster(self) -> Listing:
        """The roster, once any connection has delivered its snapshot."""
        await self._ctx.connections.first_connection()
        await self.started()
        await self._cache.changed.wait_for(lambda: self._cache.ever_populated)
        return self._cache.listing()

    async def wait_for_snapshot(self) -> None:
        await self._ctx.connections.first_connection()
        await self.started()
        await self._cache.snapshot()

    async def retire(self) -> None:
        self._unwatched = None
        for running in (self._sweeps, self._starting, self._repair):
            if running:
                running.cancel()
        await self._watches.retire()

    async def catch_up(self, conn: Connection) -> None:
        """Return once the roster holds everything that the bucket held at the call."""
        watch = await self._watches.catch_up(conn)
        freshness = self._freshness
        freshness.note_contact(steady_ms())
        if self._watches.is_empty(watch) and not (freshness.populated or self._writer.registered):
            freshness.found_empty()
        self._check_snapshot(watch)

    def _has_listener(self) -> bool:
        return any(map(self._ctx.host.listens, _EVENTS))

    def _start_for_listener(self) -> None:
        if self._has_listener():
            self.need()

    async def _start(self, conn: Connection, *, registering: bool) -> None:
        conn.on_close(self._disconnected)
        now = steady_ms()
        self._freshness.connected(now)
        self._cache.announce_view(now)
        interval = max(0.5, self._ctx.settings.presence_ttl / 3)
        self._sweeps = conn.scope.every(interval, lambda: self._sweep(conn))
        watch = await self._watches.replace(conn)
        if self._watches.is_empty(watch) and not registering:
            self._freshness.found_empty()
        self._check_snapshot(watch)

    def _disconnected(self) -> None:
        now = steady_ms()
        self._freshness.disconnected(now)
        self._cache.announce_view(now)

    def _on_entry(self, entry: Entry) -> None:
        cache = self._cache
        watch = self._watches.current
        now = steady_ms()
        if entry.key != MAINTENANCE_KEY and not self._watches.is_superseded(entry):
            self._apply(entry, now)
        if not self._freshness.populated and watch:
            self._freshness.populated = watch.complete
        cache.announce_view(now)

    def _apply(self, entry: Entry, now: float) -> None:
        cache = self._cache
        as_of = entry.stored
        if entry.replayed:
            # A snapshot shows the bucket as it was at the start, however slowly it arrives.
            broker_time, steady_time = self._watches.begun
            self._freshness.calibrate(steady_time, broker_time)
            as_of = max(as_of, broker_time)
        moment = Moment(as_of, now_ms(), self._freshness.heard(now, as_of))
        if entry.value is None:
            change = cache.roster.remove(entry.key)
        elif row := cache.decode(entry.key, entry.value):
            change = cache.roster.put(entry.key, row, entry.stored, moment)
            if entry.key == self._ctx.identity.id:
                self._writer.observe(row, entry, moment)
        else:
            return
        if change:
            cache.announce((change,))

    def _check_snapshot(self, watch: BucketWatch) -> None:
        self._cache.first_bucket = self._cache.first_bucket or self._watches.created
        if watch.delivered and watch.complete:
            self._freshness.populated = True
        self._cache.announce_view(steady_ms())

    def _sweep(self, conn: Connection) -> None:
        now = steady_ms()
        freshness = self._freshness
        self._cache.announce_view(now)
        if (heard_until := freshness.heard_until(now)) is not None:
            self._cache.announce(self._cache.roster.age_out(heard_until))
        if conn is not self._ctx.connections.conn or (self._repair and not self._repair.done()):
            return
        if freshness.is_empty:
            self._repair = conn.scope.spawn(self._check_empty_bucket(conn))
        elif (silence := freshness.silence(now)) and freshness.claim_rebind(now):
            self._repair = conn.scope.spawn(self._rebind(conn, silence))

    async def _rebind(self, conn: Connection, silence: float) -> None:
        # If there is no watch, the bucket was missing when we connected. The new bucket is then
        # empty only because peers have not written to it yet, and nobody goes offline.
        was_watching = self._watches.current is not None
        watch = await self._watches.replace(conn)
        if self._watches.is_empty(watch) and not self._writer.rewrite():
            self._freshness.found_empty()
            # A cluster's rows also expire in an election, so there _check_empty_bucket decides.
            if was_watching and not jetstream.is_clustered(conn):
                self._cache.announce(self._cache.roster.age_out(math.inf))
        self._check_snapshot(watch)
        self._ctx.warn(
            "presence-rebound",
            f"the presence watch heard nothing for {silence:.0f} ms and was bound again",
            silence=silence / 1000,
        )

    async def _check_empty_bucket(self, conn: Connection) -> None:
        """Take every peer offline once the bucket has worked for a TTL, and has stayed empty."""
        # A lost consumer is as silent as an empty bucket, so ask the stream which this is.
        with contextlib.suppress(CotalError):
            await self.catch_up(conn)
            ttl = self._ctx.settings.presence_ttl * 1000
            if self._freshness.is_empty and self._freshness.listened >= ttl:
                self._cache.announce(self._cache.roster.age_out(math.inf))
