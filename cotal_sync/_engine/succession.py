"""The loop's part in moving to freshly minted creds. ``_session/succession.py`` has the order."""

from __future__ import annotations

import asyncio
import contextlib
import math
import time
from time import monotonic

import attrs

from cotal_sync._engine.engine import Engine
from cotal_sync._engine.ports import Handler
from cotal_sync._engine.receiving.unread import send_to_self
from cotal_sync._nats.jetstream import is_transient
from cotal_sync._nats.scope import poll, with_timeout
from cotal_sync._wire import extensions
from cotal_sync._wire.jsontext import Json
from cotal_sync.errors import CotalError

#: Seconds for senders to see the new roster row, and for calls that have begun to reach the loop.
_SETTLE_TIME = 1.0
_POLL_INTERVAL = 0.1
#: Seconds before another barrier DM is sent (see ``_may_be_behind``), in case of a purge.
_BARRIER_REPEAT = 10.0
#: Seconds without progress after which the old inbox no longer holds up the new one.
_STALL_TIMEOUT = 10.0
#: The same, while a sibling process holds a DM, since its handler may be slow.
_SLOWEST_SIBLING = 600.0
#: This many seconds before the old creds expire, the wait for a slow sibling ends.
_EXPIRY_MARGIN = 60.0


class HandOver:
    """The steps that give an old engine's work to its successor. The old engine runs each."""

    def __init__(self, old: Engine, new: Engine) -> None:
        self._old = old
        self._new = new
        self._features = old.ctx.features
        #: The channels with which the successor was started.
        self._channels: tuple[str, ...] = ()
        #: With the same id, both inboxes get every DM that is stored after the mint.
        self._has_same_id = old.ctx.identity.id == new.ctx.identity.id
        #: The last sequence that the old inbox has and the new one has not.
        self._last_seq = math.inf
        #: Whether this process reads DMs, or is a peer and may do so later. If not, a sibling does.
        self._reads_dms = False
        #: Whether it takes them now: it has a DM handler or uses ``receive``, or siblings stalled.
        self._takes_dms = False
        #: How many of the old inbox's DMs were undelivered or unacknowledged at the last count.
        self._unsettled = 0
        self._ack_floor = -1
        self._ack_floor_moved_at = monotonic()
        self._sibling_may_hold_dm = False
        #: In a cluster: the sequence that the inbox must reach before it counts as empty.
        self._barrier = math.inf
        self._barrier_sent_at = -math.inf

    async def check_creds(self) -> None:
        """Prove that the new creds work. Until this returns, nothing has changed."""
        old, new = self._old, self._new
        conn = await new.connections.connection()
        if old.ctx.features.consume:
            await new.inbox.consumer.check(conn)
            if self._has_same_id:
                self._last_seq = new.inbox.durable.start - 1
        for channel in old.channels.joined:
            new.ctx.check_subscribe(new.ctx.space.channel_filter(channel))
        new.posts.wait_behind(old.posts)

    async def start_successor(self, handlers: tuple[Handler, ...]) -> None:
        """Make the successor a peer, if the old engine is one."""
        if self._old.lifecycle.peer:
            self._channels = self._old.channels.joined
            self._new.set_handlers(handlers, self._channels)
            self._new.lifecycle.peer = True
            if not self._has_same_id:  # Two live rows with one name would make the name ambiguous.
                await self._stop_presence()
            await self._new.start()

    async def undo(self) -> None:
        """Put the old engine back in the roster, once a successor that failed has stopped."""
        if self._new.lifecycle.peer:
            self._old.ctx.features = self._features
            await self._old.connections.replace()

    async def drain(self, has_received: bool) -> None:
        """Handle what the old engine has. ``has_received`` says whether ``receive`` is in use."""
        old, new = self._old, self._new
        try:
            await self._repeat_channel_changes()
            old.channels.stop()
            old.taps.stop()
            old.tasks.stop()
        finally:  # Even if a stop has come first, the posts that the successor holds must go on.
            old.posts.is_replaced = True
            new.posts.take_over()
        old.posts.stop()
        old.ended_turns.stop()
        self._takes_dms = has_received or old.inbox.pool is not None
        self._reads_dms = self._takes_dms or old.lifecycle.peer
        if self._has_same_id:
            # The two engines share a row, as sibling processes do, so it stays live after this.
            await self._stop_presence()
        await asyncio.sleep(_SETTLE_TIME)
        await self._wait_until_empty()
        # A handler never runs for both engines at once. Its retries reach it through the store.
        old.inbox.release_handler()
        await poll(lambda: not old.pools.load, math.inf)
        new.posts.inherit_parked(old.posts)
        # What has moved to the store is older than anything in the new inbox, so it comes first.
        new.inbox.queue.has_new = True

    async def is_busy(self) -> bool:
        """Whether the old engine has DMs, calls, open questions, sends or running handlers."""
        old = self._old
        has_dms = await self._move_rest_to_store()
        has_calls = len(old.calls) > 1 or old.inbox.asks.questions.open  # One is this call.
        return bool(has_dms or has_calls or old.pending_sends() or old.pools.load)

    def has_expired(self, margin: float = 0) -> bool:
        credential = self._old.ctx.credential
        return credential is not None and credential.expired(time.time() + margin)

    def warn_of_leftovers(self) -> None:
        if self._reads_dms and (self._unsettled or self.has_expired()):
            what = "any DMs" if self.has_expired() else f"{self._unsettled} DM(s)"
            self._new.ctx.warn(
                "old-inbox-left",
                f"the creds were replaced, and {what} in the inbox of {self._old.ctx.identity.id} "
                "stay unhandled. Only the old creds can read it, and only until they expire",
            )

    async def _stop_presence(self) -> None:
        self._old.ctx.features = attrs.evolve(self._features, register_presence=False)
        if conn := self._old.connections.conn:
            await self._old.writer.say_goodbye(conn)

    async def _repeat_channel_changes(self) -> None:
        """The application may have joined or left channels while the successor was starting."""
        channels = self._new.channels
        timeout = self._new.settings.timeout
        joined = self._old.channels.joined
        for channel in set(joined) ^ set(self._channels):
            try:
                if channel in joined:
                    join = channels.join(channel, monotonic() + timeout)
                    await with_timeout(timeout, join, "joining")
                else:
                    await with_timeout(timeout, channels.leave(channel), "leaving")
            except CotalError as error:
                self._new.ctx.error(error)

    # The old inbox, which only the old creds can read.

    async def _wait_until_empty(self) -> None:
        """Wait until the inbox is empty, or has made no progress for ``_STALL_TIMEOUT``."""
        old = self._old
        give_up_at = monotonic() + _STALL_TIMEOUT
        while monotonic() < give_up_at:
            before = self._unsettled
            await self._count_unsettled()
            has_dms = self._takes_dms and self._unsettled
            has_posts = old.posts.parked and old.receives.polling
            is_running = old.pools.load and not self._has_same_id
            if not (has_dms or has_posts or is_running):
                return
            is_reading = old.inbox.pool or old.receives.polling or old.inbox.consumer.leases.held
            if has_dms and not is_reading:
                # The next receive() may be hours away, when the old creds can read nothing.
                old.inbox.move_unread_to_store()
            if self._unsettled != before or old.pools.load:
                give_up_at = monotonic() + _STALL_TIMEOUT
            await asyncio.sleep(_POLL_INTERVAL)

    async def _move_rest_to_store(self) -> bool:
        """Move DMs to the store, unless a sibling is reading them. Says whether any were left."""
        await self._count_unsettled()
        has_dms = self._reads_dms and (self._unsettled or self._old.inbox.consumer.leases.held)
        # A sibling's handler may be slow, but this process waits for it only while it has no
        # reader of its own, and while the old creds have time left.
        has_reader = self._new.inbox.pool or self._new.receives.polling
        may_wait = self._sibling_may_hold_dm and not (
            has_reader or self.has_expired(_EXPIRY_MARGIN)
        )
        timeout = _SLOWEST_SIBLING if may_wait else _STALL_TIMEOUT
        self._takes_dms = self._takes_dms or monotonic() - self._ack_floor_moved_at >= timeout
        if has_dms and self._takes_dms:
            self._old.inbox.move_unread_to_store()
        return bool(has_dms)

    async def _count_unsettled(self) -> None:
        """Count the unacknowledged DMs. If the broker cannot be asked, assume that some remain."""
        if not self._old.ctx.features.consume or self.has_expired():
            self._unsettled = 0
            return
        self._unsettled = max(self._unsettled, 1)
        with contextlib.suppress(CotalError):
            conn = self._old.connections.connected()
            info = await self._old.inbox.consumer.check(conn)
            self._note_progress(info)
            count = info["num_pending"] + info["num_ack_pending"]
            if info["ack_floor"]["stream_seq"] >= self._last_seq:
                self._unsettled = 0
            elif count or not await self._may_be_behind(info):
                self._unsettled = count

    def _note_progress(self, info: Json) -> None:
        inbox = self._old.inbox
        is_alone = inbox.durable.ack_floor.saw_all(info["delivered"]["consumer_seq"])
        held_by_others = info["num_ack_pending"] - len(inbox.unacknowledged())
        self._sibling_may_hold_dm = held_by_others > 0 and not is_alone
        if info["ack_floor"]["stream_seq"] != self._ack_floor:
            self._ack_floor = info["ack_floor"]["stream_seq"]
            self._ack_floor_moved_at = monotonic()

    async def _may_be_behind(self, info: Json) -> bool:
        """Whether the inbox, which looks empty, may have yet to get DMs from its stream.

        In a cluster the inbox's copy of the stream may lag, and our creds cannot query the
        stream. So we send ourselves a DM, a *barrier*: once that has come, so have all before it.
        """
        if not (self._reads_dms and self._old.inbox.durable.may_lag):
            return False
        delivered = info["delivered"]["stream_seq"]
        if delivered < self._barrier and monotonic() - self._barrier_sent_at > _BARRIER_REPEAT:
            # Keep the earliest barrier, since an inbox that always lags never reaches the newest.
            self._barrier = min(self._barrier, await self._send_barrier())
            self._barrier_sent_at = monotonic()
        return bool(delivered < self._barrier)

    async def _send_barrier(self) -> int:
        """Return the barrier's sequence, or 0 if the broker refuses to store it."""
        try:
            return await send_to_self(self._old.ctx, {"kind": extensions.BARRIER})
        except CotalError as error:
            if is_transient(error):
                raise
            return 0
