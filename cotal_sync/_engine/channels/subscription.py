"""The live subscription to one joined channel, and what it takes to leave no gap in it."""

from __future__ import annotations

import asyncio
import itertools
import math
from collections.abc import Callable, Hashable, Iterable
from functools import partial
from time import monotonic
from typing import NamedTuple

from cotal_sync._engine.channels import history
from cotal_sync._engine.channels.dispatcher import ChannelDispatcher
from cotal_sync._engine.channels.held_posts import HeldPosts
from cotal_sync._engine.channels.history import HistoryReader, Page
from cotal_sync._engine.context import Context
from cotal_sync._engine.permissions import check_subscribe
from cotal_sync._engine.ports import MAX_QUEUED, MAX_QUEUED_BYTES
from cotal_sync._engine.receiving.attempts import dedupe_key
from cotal_sync._nats import jetstream
from cotal_sync._nats.connection import Connection
from cotal_sync._wire.envelopes import open_envelope
from cotal_sync._wire.jsontext import Json
from cotal_sync._wire.registry import Policy
from cotal_sync.errors import BadMessageError, PermissionDeniedError

_SLICE = 500
_READS = 4
_STORE_WAIT = 0.05
_ROOM_WAIT = 0.02
#: Seconds in which some of a cluster's nodes may not know of a new subscription yet.
_SPREADING = 10.0


class StreamPosition(NamedTuple):
    """A sequence in the stream that was created at this time."""

    seq: int
    created: str

    @classmethod
    def of(cls, info: Json) -> StreamPosition:
        return cls(info["state"]["last_seq"], info["created"])


class _GapRead:
    """The progress of reading one gap, in the stream that ``info`` describes."""

    def __init__(self, info: Json, *, patient: bool, is_known: Callable[[Json], bool]) -> None:
        self.info = info
        self.patient = patient
        #: Whether history may hold posts that have not been delivered.
        self.unread = True
        self.rereads = _READS - 1
        self.count = 0
        self._per_sender = info["config"]["max_msgs_per_subject"]
        self._is_known = is_known
        self._posts: dict[tuple[str, str], float] = {}
        self._reported = False

    def is_first_loss(self, rows: list[history.Row]) -> bool:
        """Count the rows. A sender who reaches the broker's limit may have lost older ones."""
        for row in rows:
            key = row.envelope["from"]["id"], row.envelope["channel"]
            if key not in self._posts:
                # If the rows reach back to one that we saw, none was lost before them.
                self._posts[key] = -math.inf if self._is_known(row.envelope) else 0
            self._posts[key] += 1
        if self._reported:
            return False
        self._reported = any(count >= self._per_sender > 0 for count in self._posts.values())
        return self._reported

    def begin_another(self) -> None:
        """Live posts were left out, so the rows no longer join on to what we have seen."""
        self._posts = {key: max(0, count) for key, count in self._posts.items()}


class ChannelSubscription:
    """The subscription to one joined channel.

    It holds live posts back while history is being read, so that everything stays in order.
    """

    def __init__(
        self,
        ctx: Context,
        channel: str,
        dispatcher: ChannelDispatcher,
        reader: HistoryReader,
        on_refusal: Callable[[PermissionDeniedError], None],
        on_gap: Callable[[ChannelSubscription], None],
    ) -> None:
        self._ctx = ctx
        self._posts = dispatcher
        self._history = reader
        self._on_refusal = on_refusal
        self._on_gap = on_gap
        self.channel = channel
        self._own_id = ctx.identity.id
        self._subject = ctx.space.channel_filter(channel)
        self._sids: dict[Connection, str] = {}
        #: The connection whose posts go straight through, because nothing before them is missing.
        self.flowing: Connection | None = None
        #: The last connection that did so. No post made since then can have found us away.
        self._flowed: Connection | None = None
        self._held = HeldPosts()
        self._connection_numbers = itertools.count()
        #: Whether the join is through, though a long replay may be going on in the background.
        self.joined = False
        #: Whether the channel's policy lets a gap be read.
        self._replays = False
        #: Whether history must be read afresh before a held post is delivered.
        self._in_doubt = False
        #: Posts that were stored up to here are older than the join, even if it is begun again.
        self._joined_at: StreamPosition | None = None
        #: Every post up to here has been seen. It is None until the join has found its place.
        self.position: StreamPosition | None = None
        self._next_position: StreamPosition | None = None

    async def listen(self, conn: Connection) -> None:
        spread_by = monotonic() + _SPREADING if jetstream.is_clustered(conn) else 0
        heard: set[str] = set()
        number = next(self._connection_numbers)

        def on_post(subject: str, _reply: str, headers: bytes, body: bytes) -> None:
            try:
                envelope = open_envelope("channel", subject, headers, body)
            except BadMessageError as error:
                self._ctx.reject(error)
                return
            sender = envelope["from"]["id"]
            if sender == self._own_id:
                return
            if spread_by and sender not in heard and monotonic() < spread_by:
                # Its node may have dropped its earlier posts, which must not be overtaken.
                heard.add(sender)
                self.check_for_gap()
            if conn is self.flowing:
                self._posts.accept(envelope, len(body))
            else:
                self._held.add(envelope, len(body), number)

        self._sids = {known: sid for known, sid in self._sids.items() if not known.closed}
        if conn not in self._sids:
            check_subscribe(self._ctx, self._subject)
            if self._joined_at is None:
                # The join has no place in the stream yet, so these would be followed by a hole.
                self._held.clear()
            self._sids[conn] = await conn.subscribe_confirmed(
                self._subject, on_post, self._on_refusal
            )

    def check_for_gap(self) -> None:
        """Hold live posts back until history has given any that did not come live."""
        self._in_doubt = True
        if self.flowing and self._replays:
            self.flowing = None
            self._on_gap(self)

    def is_listening(self, conn: Connection) -> bool:
        return conn in self._sids

    def close(self, keeping: Connection | None = None) -> None:
        for conn in self._sids.keys() - {keeping}:
            conn.unsubscribe(self._sids.pop(conn))
        self.flowing = None

    def flow(self, conn: Connection) -> None:
        self.close(keeping=conn)
        self.flowing = conn
        self._flowed = conn
        self.release_held()

    def release_held(self) -> None:
        for key in self._held.all_keys():
            self._posts.accept(*self._held.take(key))
        if self._held.left_out:
            self._posts.count_overflow(self._held.left_out)
            self._held.left_out = 0

    async def catch_up(
        self, conn: Connection, policy: Policy, floor: int | None = None, *, patient: bool = False
    ) -> int:
        """Deliver a new join's replay, or the gap since the last connection. Returns its size.

        Unless it is ``patient``, it returns when the handlers have no room for more. It is then
        not flowing yet, and a later call goes on from there.
        """
        # Read after subscribing, or a post made in between would reach neither path.
        self._in_doubt = False
        info = await self._history.describe(conn)
        watermark = StreamPosition.of(info)
        self._replays = policy.replay
        count = 0
        replayed = self.position is None and floor is None
        self._joined_at = self._joined_at or watermark
        if self._joined_at.created != watermark.created:
            self._joined_at = watermark._replace(seq=0)
        if self.position is None:
            seq = self._joined_at.seq
            if policy.replay and floor is None:
                count = await self._replay(conn, policy, info)
                seq = watermark.seq
            elif policy.replay and floor is not None:
                seq = min(floor, seq)
            self.position = StreamPosition(seq, watermark.created)
        elif self.position.created != watermark.created:
            self.position = watermark._replace(seq=0)
        if policy.replay:
            is_known = self._has_seen if conn is self._flowed else self._posts.knows
            gap = _GapRead(info, patient=patient, is_known=is_known)
            gap.unread = watermark.seq > self.position.seq or bool(self._held and not replayed)
            done = await self._read_gap(conn, gap)
            count += gap.count
        else:
            done = True
            if watermark.seq > self.position.seq:
                self.warn_of_gap("its replay is off")
        self.joined = True
        if done:
            self._reach(watermark.seq)
            self._next_position = None
            self.flow(conn)
        return count

    def advance(self, position: StreamPosition) -> None:
        # One step behind, because in a cluster the stream's answer can overtake what it counts.
        self.position = self._next_position or self.position
        self._next_position = position

    def warn_of_gap(self, why: object) -> None:
        self._ctx.warn(
            "channel-gap",
            f"posts made on {self.channel!r} while disconnected may have been missed: {why}",
            channel=self.channel,
        )

    async def _replay(self, conn: Connection, policy: Policy, info: Json) -> int:
        if not (info["state"]["last_seq"] or self._held):
            return 0
        # The broker passes a post on before storing it, so read until history meets the live.
        for _ in range(_READS):
            live = self._held.keys_with_id()
            page = await self._read_replay(conn, policy, info)
            if not live or any(dedupe_key(row.envelope) in live for row in reversed(page.rows)):
                break
            await asyncio.sleep(_STORE_WAIT)
        rows = self._of_others(page)
        # A post that is stored late may be older than the join, unless a connection came between.
        is_unbroken = self._joined_at == StreamPosition.of(info)
        by_source = self._held.by_source()
        for start in range(0, len(rows), _SLICE):
            for row in rows[start : start + _SLICE]:
                for key in self._held.before(row.envelope, by_source):
                    self._posts.accept(*self._held.take(key))
                self._deliver(row, historical=is_unbroken or self._is_before_join(row))
            await self._posts.make_room()
        return len(rows)

    async def _read_replay(self, conn: Connection, policy: Policy, info: Json) -> Page:
        new_page = partial(Page, MAX_QUEUED, max_bytes=MAX_QUEUED_BYTES)
        if policy.replay_window is None:
            return await self._history.read_newest(conn, self._subject, info, new_page)
        start = history.from_time(jetstream.read_time(info["ts"]) - policy.replay_window)
        return await self._history.read(conn, self._subject, info, start, new_page())

    async def _read_gap(self, conn: Connection, gap: _GapRead) -> bool:
        """Deliver history page by page, and then the held posts. Returns whether all is through."""
        while True:
            must_read = gap.unread or self._held.left_out or self._in_doubt
            if must_read and not await self._read_page(conn, gap):
                return False
            if gap.unread or self._in_doubt:
                continue
            if not await self._release(self._held.all_keys(), gap):
                return False
            if not (self._held or self._held.left_out):
                return True
            # More came while the handlers were busy. Reading it keeps the position up with them.
            gap.unread = True

    async def _read_page(self, conn: Connection, gap: _GapRead) -> bool:
        assert self.position
        if self._held.left_out or self._in_doubt:
            if self._held.left_out:
                gap.begin_another()
            self._held.left_out = 0
            self._in_doubt = False
            gap.info = await self._history.describe(conn)
        live = self._held.keys_with_id()
        page = await self._history.read_next(conn, self._subject, gap.info, self.position.seq)
        rows = self._of_others(page)
        if conn is self._flowed:
            # With no id, a post that has come live cannot be told from one that has not.
            rows = [row for row in rows if row.envelope["id"]]
        if gap.is_first_loss([row for row in rows if not self._is_before_join(row)]):
            self.warn_of_gap("more were made than the broker keeps")
        by_source = self._held.by_source()
        for number, row in enumerate(rows, 1):
            # A burst can push its own start out of history, which must not overtake that.
            if not await self._release(self._held.before(row.envelope, by_source), gap):
                return False
            if not await self._wait_for_room(row.envelope, gap):
                return False
            self._deliver(row, historical=self._is_before_join(row))
            self._reach(row.seq)
            gap.count += 1
            if not number % _SLICE:
                await asyncio.sleep(0)
        self._reach(page.last_seq)
        gap.unread = page.more
        # The broker passes a post on before storing it, so read until history meets the live.
        if any(key not in self._held for key in live):
            gap.rereads = 0
        elif live and gap.rereads and not page.more:
            gap.rereads -= 1
            gap.unread = True
            await asyncio.sleep(_STORE_WAIT)
        return True

    async def _release(self, keys: Iterable[Hashable], gap: _GapRead) -> bool:
        for key in keys:
            if not await self._wait_for_room(self._held.envelope(key), gap):
                return False
            self._posts.accept(*self._held.take(key))
        return True

    async def _wait_for_room(self, envelope: Json, gap: _GapRead) -> bool:
        while not self._posts.has_room(envelope):
            if not gap.patient:
                return False
            await asyncio.sleep(_ROOM_WAIT)
        return True

    def _reach(self, seq: int) -> None:
        if self.position and seq > self.position.seq:
            self.position = StreamPosition(seq, self.position.created)

    def _has_seen(self, envelope: Json) -> bool:
        return dedupe_key(envelope) in self._held or self._posts.knows(envelope)

    def _of_others(self, page: Page) -> list[history.Row]:
        return [row for row in page.rows if row.envelope["from"]["id"] != self._own_id]

    def _is_before_join(self, row: history.Row) -> bool:
        return self._joined_at is None or row.seq <= self._joined_at.seq

    def _deliver(self, row: history.Row, *, historical: bool) -> None:
        key = dedupe_key(row.envelope)
        if key in self._held:
            # It has also arrived live, so it was posted after we joined and is no replay.
            self._held.take(key)
            historical = False
        self._posts.accept(row.envelope, row.size, historical=historical)
