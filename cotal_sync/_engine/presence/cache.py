"""An endpoint's copy of the roster, and the watch or the reads that keep it up to date.

A watch first delivers a *snapshot* of the bucket, and then each write. A regular *sweep* takes
silent peers offline. If the whole watch is silent for a TTL, the sweep replaces it: a *rebind*.

A watch costs the broker a consumer, so a caller has no watch until it first needs the roster. From
then on, and always for a peer, each connection has a watch. With ``read_once`` or without
``watch_presence`` there is never a watch, and the whole bucket is read on demand.
"""

from __future__ import annotations

import asyncio
import contextlib
import copy
import math
from collections.abc import Awaitable, Callable, Iterable
from time import monotonic

from msgspec.structs import replace

from cotal_sync._engine.context import Context
from cotal_sync._engine.ports import now_ms
from cotal_sync._engine.watches import BucketWatches, read_bucket
from cotal_sync._nats import jetstream
from cotal_sync._nats.connection import Connection
from cotal_sync._nats.scope import Condition, Timer, shielded
from cotal_sync._nats.watch import Entry
from cotal_sync._rules.freshness import CURRENT, UNPOPULATED, Freshness, PresenceView
from cotal_sync._rules.roster import Change, Moment, RosterState
from cotal_sync._wire import jsontext
from cotal_sync._wire.jsontext import Json
from cotal_sync._wire.names import quoted
from cotal_sync._wire.presence import MAINTENANCE_KEY, bad_field
from cotal_sync.errors import BadMessageError, CotalError

Listing = tuple[list[Json], PresenceView]

_EVENTS = ("presence", "roster", "presence-view")
_LISTENER_CHECK = 0.5
_SNAPSHOT_WAIT = 1.0
_RETRY_AFTER = 0.1
#: The most seconds that running peers are given to write their rows after an election.
_LONGEST_REFILL = 3.0
# A roster event lists every peer, so a large roster gathers its changes for longer. Otherwise
# the events would come faster than they can be converted, and hold up every other kind.
_GATHER_PER_ROW = 50e-6


def steady_ms() -> float:
    return monotonic() * 1000


def _in_epoch_time(view: PresenceView) -> PresenceView:
    if view.stale_since is None:
        return view
    return PresenceView(view.state, round(now_ms() - (steady_ms() - view.stale_since)))


async def through_election(conn: Connection, step: Callable[[Connection], Awaitable[None]]) -> None:
    """Repeat a step for as long as a cluster has no leader for it, or until it is cancelled."""
    while True:
        try:
            return await step(conn)
        except CotalError as error:
            if conn.closed or not (jetstream.is_clustered(conn) and jetstream.is_transient(error)):
                raise
        await asyncio.sleep(_RETRY_AFTER)


class RosterCache:
    """An endpoint's copy of the roster, and how fresh it is."""

    def __init__(self, ctx: Context) -> None:
        self._ctx = ctx
        self._ttl = ctx.settings.presence_ttl
        self.roster = RosterState(self._ttl * 1000)
        self.freshness = Freshness(self._ttl * 1000, ctx.settings.heartbeat_interval * 1000)
        self.watching = ctx.features.watch_presence and not ctx.settings.read_once
        #: Fires when a row or the view changes, but not for a plain heartbeat.
        self.changed = Condition()
        #: Called with each row that has changed, in order.
        self.on_change: Callable[[Json], None] = lambda _: None
        #: Called with each row that the watch delivers under our own key.
        self.on_own_row: Callable[[Json, Entry, Moment], None] = lambda *_: None
        #: Writes our own row again in the background. Returns False if there is no such row.
        self.rewrite_own_row: Callable[[], bool] = lambda: False
        #: When the bucket that we first saw was created.
        self.first_bucket: str | None = None
        self.ever_populated = False
        self._view_state = UNPOPULATED.state
        self._roster_event = Timer(ctx.scope, lambda: ctx.host.emit("roster", self.listing()))
        self._reads: dict[Connection, asyncio.Task[None]] = {}
        self._watches = BucketWatches(ctx, "presence", self._on_entry)
        self._is_needed = False
        self._bind_failure: CotalError | None = None
        self._sweeps: Timer | None = None
        #: The one task that works on the watch: a caller's late start, or a repair.
        self._task: asyncio.Task[None] | None = None

    @property
    def following(self) -> bool:
        """Whether a watch has delivered its snapshot on this connection."""
        return self.watching and self.freshness.populated

    @property
    def failure(self) -> CotalError | None:
        """Why the latest attempt to bind a watch failed, until a watch is bound or delivers."""
        watch = self._watches.current
        return self._bind_failure or (watch.failure if watch else None)

    def view(self) -> PresenceView:
        if not self._ctx.features.watch_presence:
            return CURRENT
        return _in_epoch_time(self.freshness.view(steady_ms()))

    def listing(self) -> Listing:
        return list(self.roster.rows.values()), self.view()

    def last_known(self) -> Listing:
        """The roster after a read has failed. Its view is never fresh."""
        view = _in_epoch_time(self.freshness.view_after_failed_read(steady_ms()))
        return list(self.roster.rows.values()), view

    async def known_roster(self) -> Listing:
        """The roster with no new read, once any connection has delivered it."""
        if not self.ever_populated:
            await self.wait_for_snapshot()
        return self.listing()

    async def read_roster(self) -> Listing:
        """The roster as it is now. This waits out a cluster's election, but not an outage."""
        if self.watching:
            return await self.known_roster()
        await self._ctx.connections.first_connection()
        await through_election(self._ctx.connections.connected(), self.catch_up)
        return self.listing()

    def need(self) -> None:
        """Watch the bucket from now on, if the options allow. This does not wait for the watch."""
        if not self._is_needed:
            self._is_needed = True
            self.changed.notify_all()

    async def wait_for_snapshot(self, timeout: float = math.inf) -> None:
        """Wait for the newest connection's snapshot. Raises if the first watch is refused."""
        await self._ctx.connections.first_connection()
        self.need()
        if self.watching:
            await self.changed.wait_for(lambda: self.following or self._refusal(), timeout)
        if refusal := self._refusal():
            raise copy.copy(refusal)

    async def update(self, conn: Connection, is_enough: Callable[[], bool]) -> None:
        """Bring the roster up to date, or only so far that it ``is_enough`` for the caller."""
        if self.watching:
            await self.wait_for_snapshot(_SNAPSHOT_WAIT)
            if self.following and is_enough():
                return
        elif conn in self._reads:
            # A read that is already under way may have passed the row of a peer just started.
            await self.catch_up(conn)
            if is_enough():
                return
        await self.catch_up(conn)

    async def catch_up(self, conn: Connection) -> None:
        """Fill the roster with what the bucket holds now. Reads that overlap share one fetch."""
        if self.watching:
            is_empty = await self._watches.catch_up(conn)
            self.freshness.note_contact(steady_ms())
            self._check_snapshot(is_empty)
            return
        if conn not in self._reads:
            self._reads[conn] = self._ctx.scope.task(self._read(conn, with_events=False))
            self._reads[conn].add_done_callback(lambda _: self._reads.pop(conn))
        await shielded(self._reads[conn])

    async def bind(self, conn: Connection) -> None:
        if not self.watching:
            if self._ctx.features.watch_presence:
                await self._read(conn, with_events=True)
            return
        conn.check_open()
        self._watches.use(conn)
        self._bind_failure = None
        if self._is_needed or self._ctx.lifecycle.peer or self._has_listener():
            await self._start(conn)
        else:
            self._task = conn.scope.task(self._start_when_needed(conn))

    async def retire(self) -> None:
        for running in (self._sweeps, self._task):
            if running:
                running.cancel()
        await self._watches.retire()

    def decode(self, key: str, value: bytes) -> Json | None:
        """The row in an entry of the bucket, or None if the entry holds no valid row."""
        if key == MAINTENANCE_KEY:
            return None
        try:
            row: Json = jsontext.load(value)
        except BadMessageError:
            return None
        if field := bad_field(key, row):
            self._ctx.counts["presence_rows"] += 1
            message = f"ignored the presence row of {quoted(key)}: its {field} is not valid"
            self._ctx.warning(BadMessageError(message, reason="malformed-record"))
            return None
        return row

    def _announce(self, changes: Iterable[Change | None]) -> None:
        for change in filter(None, changes):
            self.on_change(change.row)
            if change.type:
                self._ctx.host.emit("presence", change)
            self.changed.notify_all()
            if self._ctx.host.listens("roster"):
                self._roster_event.after(len(self.roster.rows) * _GATHER_PER_ROW)

    def _announce_view(self) -> None:
        view = self.freshness.view(steady_ms())
        if view.state != self._view_state and self._ctx.features.watch_presence:
            self._view_state = view.state
            self.ever_populated = self.ever_populated or self.freshness.populated
            self._ctx.host.emit("presence-view", _in_epoch_time(view))
            self.changed.notify_all()

    async def _read(self, conn: Connection, *, with_events: bool) -> None:
        now, rows, leader_age = await self._fetch(conn)
        refill_time = min(self._ttl / 2, _LONGEST_REFILL)
        if leader_age < refill_time:
            # Rows expire during an election, so give running peers a heartbeat to write again.
            await asyncio.sleep(refill_time - max(0, leader_age))
            now, rows, _ = await self._fetch(conn)
        if with_events:
            changes = [self.roster.put(key, *stamped, now) for key, stamped in rows.items()]
            self._announce(changes + self.roster.keep_only(rows))
        else:
            self.roster.merge(rows, now)
        self.freshness.populated = True
        self.freshness.heard(steady_ms())
        if not rows:
            self.freshness.found_empty()
        self._announce_view()

    async def _fetch(self, conn: Connection) -> tuple[Moment, dict[str, tuple[Json, float]], float]:
        """When the read began, the rows, and the seconds since the bucket's last election."""
        # Rows are judged as of the start, so that a slow read takes nobody offline.
        now = Moment(now_ms(), now_ms(), steady_ms())
        rows, info = await read_bucket(self._ctx, conn, "presence", self.decode)
        if info is None:
            return now, rows, math.inf
        now = replace(now, broker=jetstream.read_time(info["ts"]) * 1000)
        return now, rows, jetstream.leader_age(info)

    def _refusal(self) -> CotalError | None:
        """The failure to bind a watch, if no watch has ever worked and waiting will not help."""
        if self.ever_populated or self.failure is None:
            return None
        return None if jetstream.is_transient(self.failure) else self.failure

    def _has_listener(self) -> bool:
        return any(map(self._ctx.host.listens, _EVENTS))

    async def _start_when_needed(self, conn: Connection) -> None:
        # The application may add a listener at any time, and a listener needs the watch.
        while not (self._is_needed or self._has_listener()):
            await self.changed.wait(_LISTENER_CHECK)
        await self._start(conn)

    async def _start(self, conn: Connection) -> None:
        self._is_needed = True
        conn.on_close(self._disconnected)
        self.freshness.connected(steady_ms())
        self._announce_view()
        self._sweeps = conn.scope.every(max(0.5, self._ttl / 3), lambda: self._sweep(conn))
        self._check_snapshot(await self._replace_watch(conn))

    def _disconnected(self) -> None:
        self.freshness.disconnected(steady_ms())
        self._announce_view()

    async def _replace_watch(self, conn: Connection) -> bool:
        """Bind a new watch, and return whether the bucket is empty."""
        try:
            return await self._watches.replace(conn)
        except CotalError as error:
            if not conn.closed:
                self._bind_failure = error
                self.changed.notify_all()
            raise

    def _check_snapshot(self, is_empty: bool) -> None:
        """Take note of a watch that has just been bound, or has caught up."""
        watch = self._watches.current
        self._bind_failure = None
        self.first_bucket = self.first_bucket or self._watches.created
        # An endpoint that writes a row is up to date only once the watch has delivered something.
        has_row = self._ctx.lifecycle.peer and self._ctx.features.register_presence
        if is_empty and not (has_row or self.freshness.populated):
            self.freshness.found_empty()
        elif watch and watch.delivered and watch.complete:
            self.freshness.populated = True
        self._announce_view()

    def _on_entry(self, entry: Entry) -> None:
        # If the old watch is delivering again, a failure to replace it no longer matters.
        self._bind_failure = None
        if entry.key != MAINTENANCE_KEY:
            self._apply(entry)
        if not self.freshness.populated and (watch := self._watches.current):
            self.freshness.populated = watch.complete
        self._announce_view()

    def _apply(self, entry: Entry) -> None:
        as_of = entry.stored
        if entry.replayed:
            # A snapshot shows the bucket as it was at the start, however slowly it arrives.
            broker_time, steady_time = self._watches.begun
            self.freshness.calibrate(steady_time, broker_time)
            as_of = max(as_of, broker_time)
        now = Moment(as_of, now_ms(), self.freshness.heard(steady_ms(), as_of))
        if not self._watches.is_news(entry):
            return
        if entry.value is None:
            self._announce([self.roster.remove(entry.key)])
        elif row := self.decode(entry.key, entry.value):
            self._announce([self.roster.put(entry.key, row, entry.stored, now)])
            if entry.key == self._ctx.identity.id:
                self.on_own_row(row, entry, now)

    def _sweep(self, conn: Connection) -> None:
        now = steady_ms()
        self._announce_view()
        if (heard_until := self.freshness.heard_until(now)) is not None:
            self._announce(self.roster.age_out(heard_until))
        if conn is not self._ctx.connections.conn or (self._task and not self._task.done()):
            return
        if self.freshness.is_empty:
            self._task = conn.scope.spawn(self._check_empty_bucket(conn))
        elif (silence := self.freshness.silence(now)) and self.freshness.claim_rebind(now):
            self._task = conn.scope.spawn(self._rebind(conn, silence))

    async def _rebind(self, conn: Connection, silence: float) -> None:
        # If there is no watch, the bucket was missing when we connected. The new bucket is then
        # empty only because peers have not written to it yet, and nobody goes offline.
        was_watching = self._watches.current is not None
        is_empty = await self._replace_watch(conn)
        if is_empty and not self.rewrite_own_row():
            self.freshness.found_empty()
            # A cluster's rows also expire in an election, so there _check_empty_bucket decides.
            if was_watching and not jetstream.is_clustered(conn):
                self._announce(self.roster.age_out(math.inf))
        self._check_snapshot(is_empty)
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
            if self.freshness.is_empty and self.freshness.listened >= self._ttl * 1000:
                self._announce(self.roster.age_out(math.inf))
