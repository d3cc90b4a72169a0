"""The live subscription to one joined channel, and the history reads that fill its gaps.

Live posts carry no stream sequence, so they are matched with history by sender and id. Say that the
connection drops when the channel's ``position`` is 40, and posts A and B are stored at 41 and 42:

1. ``listen`` subscribes on the new connection. Post C arrives live, and is held.
2. ``catch_up`` reads history from 41, and gets A, B and C. It delivers each in order, and removes C
   from the held posts. Post D arrives meanwhile, and is held.
3. ``flow`` delivers D. From then on, live posts go straight to the dispatcher.

A join works in the same way, with a replay of the newest posts in step 2.

The broker passes a post on to subscribers first, and then queues it to be stored. So a post that
was made just before step 1 does not come live, and may not be in history yet. For that reason
step 2 begins by waiting for the queue to empty.
"""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import math
from collections.abc import Callable, Hashable, Iterable
from time import monotonic

from msgspec import Struct
from msgspec.structs import replace

from cotal_sync._engine.channels.dispatcher import ChannelDispatcher
from cotal_sync._engine.channels.held_posts import HeldPosts
from cotal_sync._engine.channels.history import HistoryPage, HistoryReader, Row
from cotal_sync._engine.channels.registry import ChannelRegistry
from cotal_sync._engine.context import Context
from cotal_sync._engine.ports import MAX_QUEUED, MAX_QUEUED_BYTES
from cotal_sync._engine.receiving.attempts import dedupe_key
from cotal_sync._nats import jetstream
from cotal_sync._nats.connection import Connection
from cotal_sync._wire.envelopes import open_envelope
from cotal_sync._wire.jsontext import Json
from cotal_sync._wire.registry import Policy
from cotal_sync.errors import BadMessageError, CotalError, PermissionDeniedError

#: Posts to deliver before other work gets to run.
_SLICE = 500
#: How often history is read in search of a post that came live, and the seconds between the reads.
_READS = 4
_STORE_WAIT = 0.05
#: Seconds between checks of whether the handlers have room for more posts.
_ROOM_WAIT = 0.02
#: Seconds in which some of a cluster's nodes may not know of a new subscription yet.
_PROPAGATION_TIME = 10.0
#: Seconds for which a gap may stay unreadable before live posts go on without it.
_GAP_TIMEOUT = 60.0

#: The number of a gap's rows for each sender and channel. It is minus infinity for a sender whose
#: posts history still has in full, so that the count never reaches the broker's limit.
_Counts = dict[tuple[str, str], float]


class StreamPosition(Struct, frozen=True):
    """A sequence, and the stream's creation time, which tells a recreated stream apart."""

    seq: int
    created: str

    @classmethod
    def of(cls, info: Json) -> StreamPosition:
        return cls(info["state"]["last_seq"], info["created"])

    def in_stream_of(self, other: StreamPosition) -> StreamPosition:
        """This position, or the start of the other's stream if that has been made anew."""
        return self if self.created == other.created else replace(other, seq=0)


class _NoRoom(Exception):
    """The handlers have no room for another post, and a join may not wait for them."""


class ChannelSubscription:
    """The subscription to one joined channel.

    It holds live posts back while history is being read, so that everything stays in order.
    """

    def __init__(
        self,
        ctx: Context,
        channel: str,
        dispatcher: ChannelDispatcher,
        registry: ChannelRegistry,
        history: HistoryReader,
        on_refusal: Callable[[PermissionDeniedError], None],
        floor: int | None,
    ) -> None:
        self._ctx = ctx
        self.channel = channel
        self._posts = dispatcher
        self._registry = registry
        self._history = history
        self._on_refusal = on_refusal
        #: The ``backfill_floor``: the join delivers every post after this sequence, and no replay.
        self._floor = floor
        self._subject = ctx.space.channel_filter(channel)
        self._sids: dict[Connection, str] = {}
        #: The connection whose posts go straight through, because nothing before them is missing.
        self.flowing: Connection | None = None
        #: The connection that was last ``flowing``. It has been subscribed ever since.
        self._last_flowing: Connection | None = None
        #: The connection on which the join was subscribed.
        self._first_conn: Connection | None = None
        self._subscribed_at = -math.inf
        self._held = HeldPosts()
        self._connection_numbers = itertools.count()
        #: Whether the channel's policy lets a gap be read.
        self._replays = False
        #: Whether history must be read before a held post is delivered.
        self._must_read = False
        #: The number of posts that history has given.
        self.backfilled = 0
        #: Posts that were stored up to here are older than the join, even if the join is retried.
        self.joined_at: StreamPosition | None = None
        #: Every post up to here has been seen. It is None until the join's replay is done.
        self.position: StreamPosition | None = None
        self._next_position: StreamPosition | None = None
        #: Whether a ``join`` call is still at work, and so will read any gap itself.
        self.is_joining = False
        self._reading: asyncio.Task[None] | None = None
        #: Why the gap cannot be read, until the read makes progress or is given up.
        self.failure: CotalError | None = None

    async def listen(self, conn: Connection) -> None:
        propagated_by = monotonic() + _PROPAGATION_TIME if jetstream.is_clustered(conn) else 0
        own_id = self._ctx.identity.id
        heard: set[str] = set()
        number = next(self._connection_numbers)

        def on_post(subject: str, _reply: str, headers: bytes, body: bytes) -> None:
            try:
                envelope = open_envelope("channel", subject, headers, body)
            except BadMessageError as error:
                self._ctx.reject(error)
                return
            sender = envelope["from"]["id"]
            if sender == own_id:
                return
            if propagated_by and sender not in heard and monotonic() < propagated_by:
                # The sender's node may have dropped earlier posts, before it heard of this
                # subscription. Read history first, so that this post does not overtake them.
                heard.add(sender)
                self.check_for_gap()
            if conn is self.flowing:
                self._posts.accept(envelope, len(body))
            else:
                self._held.add(envelope, len(body), number)

        self._sids = {known: sid for known, sid in self._sids.items() if not known.closed}
        if conn not in self._sids:
            self._ctx.check_subscribe(self._subject)
            if self.joined_at is None:
                # The connection was lost before the join had read the stream's position. Without
                # that, the posts after the held ones cannot be found, so the join starts anew.
                self._held.clear()
                self._first_conn = conn
            self._sids[conn] = await conn.subscribe_confirmed(
                self._subject, on_post, self._on_refusal
            )
            self._subscribed_at = monotonic()

    def check_for_gap(self) -> None:
        """Hold live posts back until history has given any that did not come live."""
        self._must_read = True
        if self.flowing and self._replays:
            self.flowing = None
            self.keep_flowing()

    def keep_flowing(self) -> None:
        """Read a gap in the background, or finish a join that ended early."""
        conn = self._ctx.connections.conn
        if conn and self.flowing is not conn and not self.is_joining:
            if self._reading:
                self._reading.cancel()
            self._reading = conn.scope.spawn(self._catch_up_in_background(conn))

    def is_listening(self, conn: Connection) -> bool:
        return conn in self._sids

    def close(self) -> None:
        if self._reading:
            self._reading.cancel()
        while self._sids:
            conn, sid = self._sids.popitem()
            conn.unsubscribe(sid)
        self.flowing = None

    def flow(self, conn: Connection) -> None:
        for other in self._sids.keys() - {conn}:
            other.unsubscribe(self._sids.pop(other))
        self.flowing = self._last_flowing = conn
        self.failure = None
        self.release_held()

    def release_held(self) -> None:
        for key in self._held.all_keys():
            self._posts.accept(*self._held.take(key))
        if self._held.left_out:
            self._posts.count_overflow(self._held.left_out)
            self._held.left_out = 0

    async def catch_up(self, conn: Connection, policy: Policy) -> None:
        """Deliver a new join's replay, or the gap since the last connection.

        Only the background read waits for the handlers to have room. Any other call then returns
        early, and ``keep_flowing`` continues from there.
        """
        # Read after subscribing, or a post made in between would reach neither path.
        await self.listen(conn)
        self._must_read = False
        info = await self._history.describe(conn)
        joined_at = self.joined_at
        if policy.replay:
            # If the connection is lost during the wait, the join counts from before the wait.
            self.joined_at = joined_at or StreamPosition.of(info)
            # A burst on this channel ends the wait, or its posts would overflow while held.
            info = await self._history.wait_until_stored(
                conn, info, self._subscribed_at, lambda: len(self._held) > _SLICE
            )
        end = StreamPosition.of(info)
        self._replays = policy.replay
        is_after_outage = self.position is not None or conn is not self._first_conn
        self.joined_at = (joined_at or end).in_stream_of(end)
        if policy.replay and self.position is None and self._floor is not None:
            self.position = replace(self.joined_at, seq=min(self._floor, self.joined_at.seq))
        if policy.replay and self.position is None:
            await self._replay(conn, policy, info)
            self.position = end
        else:
            self.position = (self.position or self.joined_at).in_stream_of(end)
            self._must_read |= bool(self._held) or end.seq > self.position.seq
        with contextlib.suppress(_NoRoom):
            if policy.replay:
                await self._read_gap(conn)
            elif end.seq > self.position.seq and is_after_outage:
                self._warn_of_gap("its replay is off")
            self._advance_to(end.seq)
            self._next_position = None
            self.flow(conn)

    def advance(self, position: StreamPosition) -> None:
        # In a cluster, the stream's description can arrive before the live posts that it counts.
        # So use the position from the previous call.
        self.position = self._next_position or self.position
        self._next_position = position

    async def _catch_up_in_background(self, conn: Connection) -> None:
        self.failure = None
        deadline = math.inf
        while True:
            try:
                policy = await self._registry.policy(conn, self.channel)
                await self.catch_up(conn, policy)
                return
            except CotalError as error:
                if isinstance(error, PermissionDeniedError) and not self.is_listening(conn):
                    self._on_refusal(error)
                    return
                if self.failure is None:
                    deadline = monotonic() + _GAP_TIMEOUT
                self.failure = error
                is_full = jetstream.has_code(error, jetstream.TOO_MANY_CONSUMERS)
                if not (is_full or jetstream.is_transient(error)) or monotonic() > deadline:
                    self._warn_of_gap(error)
                    self.flow(conn)
                    return
            await asyncio.sleep(0.5)

    def _warn_of_gap(self, why: object) -> None:
        self._ctx.warn(
            "channel-gap",
            f"posts made on {self.channel!r} while disconnected may have been missed: {why}",
            channel=self.channel,
        )

    async def _replay(self, conn: Connection, policy: Policy, info: Json) -> None:
        if not (info["state"]["last_seq"] or self._held):
            return
        empty = HistoryPage(MAX_QUEUED, MAX_QUEUED_BYTES)
        if policy.replay_window is not None:
            empty.start_time = max(0, jetstream.read_time(info["ts"]) - policy.replay_window)
        # The broker delivers a post before storing it, so read again if no held post is there.
        for _ in range(_READS):
            live = self._held.keys_with_id()
            page = await self._history.read_newest(conn, self._subject, info, empty)
            if not live or any(dedupe_key(row.envelope) in live for row in reversed(page.rows)):
                break
            await asyncio.sleep(_STORE_WAIT)
        rows = self._of_others(page)
        # If nothing was stored between the join and ``info``, a row that did not also come live
        # was posted before the join, even if it was stored later.
        is_unbroken = self.joined_at == StreamPosition.of(info)
        by_source = self._held.by_source()
        for start in range(0, len(rows), _SLICE):
            for row in rows[start : start + _SLICE]:
                for key in self._held.before(row.envelope, by_source):
                    self._posts.accept(*self._held.take(key))
                self._deliver(row, historical=is_unbroken or self._is_before_join(row))
            await self._posts.make_room()

    async def _read_gap(self, conn: Connection) -> None:
        """Deliver history in pages for as long as it must be read, and then the held posts."""
        rereads = _READS - 1
        rows_from: _Counts = {}
        self._must_read |= bool(self._held.left_out)
        while self._must_read or self._held or self._held.left_out:
            if not self._must_read:
                await self._release(self._held.all_keys())
                # Live posts have no sequence. If more came meanwhile, only a read moves `position`.
                self._must_read |= bool(self._held or self._held.left_out)
                continue
            if self._held.left_out:
                # Live posts were dropped, so any sender may now have lost posts.
                rows_from = {key: max(0, count) for key, count in rows_from.items()}
                self._held.left_out = 0
            self._must_read = False
            live = self._held.keys_with_id()
            has_more = await self._read_page(conn, rows_from)
            self._must_read |= has_more
            # The broker delivers a post before storing it, so read again if no held post is there.
            if any(key not in self._held for key in live):
                rereads = 0
            elif live and rereads and not has_more:
                rereads -= 1
                self._must_read = True
                await asyncio.sleep(_STORE_WAIT)

    async def _read_page(self, conn: Connection, rows_from: _Counts) -> bool:
        """Deliver the rows that follow the position, and return whether history has more."""
        assert self.position
        info = await self._history.describe(conn)
        page = HistoryPage(last_seq=self.position.seq, stops_early=True)
        rows = self._of_others(await self._history.read(conn, self._subject, info, page))
        if conn is self._last_flowing:
            # A post with no id cannot be matched, and on this connection it has come live already.
            rows = [row for row in rows if row.envelope["id"]]
        # The broker keeps a limited number of posts for each sender on a channel. If the gap holds
        # that many from one sender, older posts may have been discarded.
        most_before = max(rows_from.values(), default=0)
        self._count_rows(conn, rows, rows_from)
        most = max(rows_from.values(), default=0)
        if max(0, most_before) < info["config"]["max_msgs_per_subject"] <= most:
            self._warn_of_gap("more were made than the broker keeps")
        by_source = self._held.by_source()
        for row in rows:
            # A burst can push its own first posts out of history, so deliver the held ones first.
            await self._release(self._held.before(row.envelope, by_source))
            await self._wait_for_room(row.envelope)
            self._deliver(row, historical=self._is_before_join(row))
            self._advance_to(row.seq)
            if not self.backfilled % _SLICE:
                await asyncio.sleep(0)
        self._advance_to(page.last_seq)
        return page.more

    def _count_rows(self, conn: Connection, rows: list[Row], rows_from: _Counts) -> None:
        for row in itertools.filterfalse(self._is_before_join, rows):
            key = row.envelope["from"]["id"], row.envelope["channel"]
            if key not in rows_from:
                # If a sender's first row is a post that we have seen, none of theirs was lost.
                came_live = conn is self._last_flowing and dedupe_key(row.envelope) in self._held
                rows_from[key] = -math.inf if came_live or self._posts.knows(row.envelope) else 0
            rows_from[key] += 1

    async def _release(self, keys: Iterable[Hashable]) -> None:
        for key in keys:
            await self._wait_for_room(self._held.envelope(key))
            self._posts.accept(*self._held.take(key))

    async def _wait_for_room(self, envelope: Json) -> None:
        while not self._posts.has_room(envelope):
            if asyncio.current_task() is not self._reading:
                raise _NoRoom
            await asyncio.sleep(_ROOM_WAIT)

    def _advance_to(self, seq: int) -> None:
        if self.position and seq > self.position.seq:
            self.position = StreamPosition(seq, self.position.created)
            self.failure = None

    def _of_others(self, page: HistoryPage) -> list[Row]:
        return [row for row in page.rows if row.envelope["from"]["id"] != self._ctx.identity.id]

    def _is_before_join(self, row: Row) -> bool:
        return self.joined_at is None or row.seq <= self.joined_at.seq

    def _deliver(self, row: Row, *, historical: bool) -> None:
        key = dedupe_key(row.envelope)
        if key in self._held:
            # It has also arrived live, so it was posted after we joined and is no replay.
            self._held.take(key)
            historical = False
        self._posts.accept(row.envelope, row.size, historical=historical)
        self.backfilled += 1
