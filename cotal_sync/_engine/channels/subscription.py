"""The live subscription to one joined channel, and the history reads that fill its gaps.

Live posts carry no stream sequence, so they are matched with history by sender and id. Say that the
connection drops when the channel's ``position`` is 40, and posts A and B are stored at 41 and 42:

1. ``listen`` subscribes on the new connection. Post C arrives live, and is held.
2. ``catch_up`` reads history from 41, and gets A, B and C. It delivers each in order, and removes C
   from the held posts. Post D arrives meanwhile, and is held.
3. ``flow`` delivers D. From then on, live posts go straight to the dispatcher.

A join works in the same way, with a replay of the newest posts in step 2.
"""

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
from cotal_sync._engine.channels.history import HistoryPage, HistoryReader
from cotal_sync._engine.context import Context
from cotal_sync._engine.ports import MAX_QUEUED, MAX_QUEUED_BYTES
from cotal_sync._engine.receiving.attempts import dedupe_key
from cotal_sync._nats import jetstream
from cotal_sync._nats.connection import Connection
from cotal_sync._wire.envelopes import open_envelope
from cotal_sync._wire.jsontext import Json
from cotal_sync._wire.registry import Policy
from cotal_sync.errors import BadMessageError, PermissionDeniedError

#: Posts to deliver before other work gets to run.
_SLICE = 500
#: How often history is read in search of a post that came live, and the seconds between the reads.
_READS = 4
_STORE_WAIT = 0.05
#: Seconds between checks of whether the handlers have room for more posts.
_ROOM_WAIT = 0.02
#: Seconds in which some of a cluster's nodes may not know of a new subscription yet.
_PROPAGATION_TIME = 10.0


class StreamPosition(NamedTuple):
    """A sequence, and the stream's creation time, which tells a recreated stream apart."""

    seq: int
    created: str

    @classmethod
    def of(cls, info: Json) -> StreamPosition:
        return cls(info["state"]["last_seq"], info["created"])


class _GapRead:
    """The progress of reading one gap, in the stream that ``info`` describes."""

    def __init__(
        self, info: Json, *, wait_for_room: bool, is_known: Callable[[Json], bool]
    ) -> None:
        self.info = info
        self.wait_for_room = wait_for_room
        #: Whether history may hold posts that have not been delivered.
        self.unread = True
        self.rereads = _READS - 1
        self.count = 0
        self._per_sender = info["config"]["max_msgs_per_subject"]
        self._is_known = is_known
        self._posts: dict[tuple[str, str], float] = {}
        self._reported = False

    def detects_first_loss(self, rows: list[history.Row]) -> bool:
        """Count the rows, and return True when they first show that posts may have been lost.

        The broker keeps a limited number of posts for each sender on a channel. If the gap holds
        that many from one sender, older posts may have been discarded.
        """
        for row in rows:
            key = row.envelope["from"]["id"], row.envelope["channel"]
            if key not in self._posts:
                # If a sender's first row is a post that we have seen, none of theirs was lost.
                self._posts[key] = -math.inf if self._is_known(row.envelope) else 0
            self._posts[key] += 1
        if self._reported:
            return False
        self._reported = any(count >= self._per_sender > 0 for count in self._posts.values())
        return self._reported

    def restart_count(self) -> None:
        """Count every sender again: live posts were dropped, so any of them may have a gap."""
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
        floor: int | None,
    ) -> None:
        self._ctx = ctx
        self._posts = dispatcher
        self._history = reader
        self._on_refusal = on_refusal
        self._on_gap = on_gap
        self.channel = channel
        #: The ``backfill_floor``: the join delivers every post after this sequence, and no replay.
        self._floor = floor
        self._own_id = ctx.identity.id
        self._subject = ctx.space.channel_filter(channel)
        self._sids: dict[Connection, str] = {}
        #: The connection whose posts go straight through, because nothing before them is missing.
        self.flowing: Connection | None = None
        #: The connection that was last ``flowing``. It has been subscribed ever since.
        self._last_flowing: Connection | None = None
        #: The connection on which the join was subscribed.
        self._first_conn: Connection | None = None
        self._held = HeldPosts()
        self._connection_numbers = itertools.count()
        #: Whether the channel's policy lets a gap be read.
        self._replays = False
        #: Whether history must be read afresh before a held post is delivered.
        self._must_reread = False
        #: Posts that were stored up to here are older than the join, even if the join is retried.
        self._joined_at: StreamPosition | None = None
        #: Every post up to here has been seen. It is None until the join's replay is done.
        self.position: StreamPosition | None = None
        self._next_position: StreamPosition | None = None

    async def listen(self, conn: Connection) -> None:
        propagated_by = monotonic() + _PROPAGATION_TIME if jetstream.is_clustered(conn) else 0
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
            if self._joined_at is None:
                # These came on a lost connection, before the join had a place in the stream.
                # The posts after them could not be found, so they would be followed by a gap.
                self._held.clear()
                self._first_conn = conn
            self._sids[conn] = await conn.subscribe_confirmed(
                self._subject, on_post, self._on_refusal
            )

    def check_for_gap(self) -> None:
        """Hold live posts back until history has given any that did not come live."""
        self._must_reread = True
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
        self._last_flowing = conn
        self.release_held()

    def release_held(self) -> None:
        for key in self._held.all_keys():
            self._posts.accept(*self._held.take(key))
        if self._held.left_out:
            self._posts.count_overflow(self._held.left_out)
            self._held.left_out = 0

    def mark_join(self, position: StreamPosition) -> None:
        """Fix where the join is in the stream, unless that is known already."""
        self._joined_at = self._joined_at or position

    async def catch_up(
        self, conn: Connection, policy: Policy, *, wait_for_room: bool = False
    ) -> int:
        """Deliver a new join's replay, or the gap since the last connection. Returns its size.

        Without ``wait_for_room``, this returns early when the handlers have no room for more. The
        subscription is then not flowing yet, and a later call continues from there.
        """
        # Read after subscribing, or a post made in between would reach neither path.
        self._must_reread = False
        info = await self._history.describe(conn)
        watermark = StreamPosition.of(info)
        self._replays = policy.replay
        count = 0
        floor = self._floor
        replayed = self.position is None and floor is None
        is_after_outage = self.position is not None or conn is not self._first_conn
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
            is_known = self._has_seen if conn is self._last_flowing else self._posts.knows
            gap = _GapRead(info, wait_for_room=wait_for_room, is_known=is_known)
            gap.unread = watermark.seq > self.position.seq or bool(self._held and not replayed)
            done = await self._read_gap(conn, gap)
            count += gap.count
        else:
            done = True
            if watermark.seq > self.position.seq and is_after_outage:
                self.warn_of_gap("its replay is off")
        if done:
            self._advance_to(watermark.seq)
            self._next_position = None
            self.flow(conn)
        return count

    def advance(self, position: StreamPosition) -> None:
        # In a cluster, the stream's description can arrive before the live posts that it counts.
        # So use the position from the previous call.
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
        # The broker delivers a post before storing it, so read until history has a held post.
        for _ in range(_READS):
            live = self._held.keys_with_id()
            page = await self._read_replay(conn, policy, info)
            if not live or any(dedupe_key(row.envelope) in live for row in reversed(page.rows)):
                break
            await asyncio.sleep(_STORE_WAIT)
        rows = self._of_others(page)
        # If nothing was stored between the join and ``info``, a row that did not also come live
        # was posted before the join, even if it was stored later.
        is_unbroken = self._joined_at == StreamPosition.of(info)
        by_source = self._held.by_source()
        for start in range(0, len(rows), _SLICE):
            for row in rows[start : start + _SLICE]:
                for key in self._held.before(row.envelope, by_source):
                    self._posts.accept(*self._held.take(key))
                self._deliver(row, historical=is_unbroken or self._is_before_join(row))
            await self._posts.make_room()
        return len(rows)

    async def _read_replay(self, conn: Connection, policy: Policy, info: Json) -> HistoryPage:
        new_page = partial(HistoryPage, MAX_QUEUED, max_bytes=MAX_QUEUED_BYTES)
        if policy.replay_window is None:
            return await self._history.read_newest(conn, self._subject, info, new_page)
        start = history.from_time(jetstream.read_time(info["ts"]) - policy.replay_window)
        return await self._history.read(conn, self._subject, info, start, new_page())

    async def _read_gap(self, conn: Connection, gap: _GapRead) -> bool:
        """Deliver history in pages, and then the held posts. Returns False if it stops early."""
        while True:
            must_read = gap.unread or self._held.left_out or self._must_reread
            if must_read and not await self._read_page(conn, gap):
                return False
            if gap.unread or self._must_reread:
                continue
            if not await self._release(self._held.all_keys(), gap):
                return False
            if not (self._held or self._held.left_out):
                return True
            # More posts came while the handlers were busy. Read again, to advance the position.
            gap.unread = True

    async def _read_page(self, conn: Connection, gap: _GapRead) -> bool:
        assert self.position
        if self._held.left_out or self._must_reread:
            if self._held.left_out:
                gap.restart_count()
            self._held.left_out = 0
            self._must_reread = False
            gap.info = await self._history.describe(conn)
        live = self._held.keys_with_id()
        page = await self._history.read_next(conn, self._subject, gap.info, self.position.seq)
        rows = self._of_others(page)
        if conn is self._last_flowing:
            # A post with no id cannot be matched, and on this connection it has come live already.
            rows = [row for row in rows if row.envelope["id"]]
        if gap.detects_first_loss([row for row in rows if not self._is_before_join(row)]):
            self.warn_of_gap("more were made than the broker keeps")
        by_source = self._held.by_source()
        for number, row in enumerate(rows, 1):
            # A burst can push its own first posts out of history, so deliver the held ones first.
            if not await self._release(self._held.before(row.envelope, by_source), gap):
                return False
            if not await self._wait_for_room(row.envelope, gap):
                return False
            self._deliver(row, historical=self._is_before_join(row))
            self._advance_to(row.seq)
            gap.count += 1
            if not number % _SLICE:
                await asyncio.sleep(0)
        self._advance_to(page.last_seq)
        gap.unread = page.more
        # The broker delivers a post before storing it, so read until history has a held post.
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
            if not gap.wait_for_room:
                return False
            await asyncio.sleep(_ROOM_WAIT)
        return True

    def _advance_to(self, seq: int) -> None:
        if self.position and seq > self.position.seq:
            self.position = StreamPosition(seq, self.position.created)

    def _has_seen(self, envelope: Json) -> bool:
        return dedupe_key(envelope) in self._held or self._posts.knows(envelope)

    def _of_others(self, page: HistoryPage) -> list[history.Row]:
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
