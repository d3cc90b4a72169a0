"""The loop side of moving an endpoint to freshly minted creds. See ``_session/succession.py``."""

from __future__ import annotations

import asyncio
import contextlib
import math
import time
from time import monotonic

import attrs

from cotal_sync._engine.calls import Calls
from cotal_sync._engine.components import Components
from cotal_sync._engine.permissions import check_subscribe
from cotal_sync._engine.ports import stopped_error
from cotal_sync._nats.connection import Connection
from cotal_sync._nats.scope import poll
from cotal_sync._wire.jsontext import Json
from cotal_sync.errors import CotalError

#: Seconds for senders to see the new roster row, and for calls that have begun to reach the loop.
_SETTLE_TIME = 1.0
_POLL_INTERVAL = 0.1
#: Seconds without progress after which the old inbox no longer holds up the new one.
_STALL_TIMEOUT = 10.0
#: The same for a sibling that has a DM in hand, since its handler may be slow.
_SLOWEST_SIBLING = 600.0
#: Seconds before the old creds expire at which no sibling is waited for any longer.
_LAST_CALL = 60.0


class Succession:
    """An engine and its successor, for the time in which both are connected.

    The steps run in the order in which they are written here.
    """

    def __init__(self, old: Components, old_calls: Calls, new: Components) -> None:
        self._old = old
        self._old_calls = old_calls
        self._new = new
        self._features = old.ctx.features
        #: With the same id, both inboxes get every DM that is stored after the mint.
        self._same_id = old.ctx.identity.id == new.ctx.identity.id
        #: The last sequence that the old inbox has and the new one has not.
        self._last_old_seq = math.inf
        #: The DMs in the old inbox that have not been acknowledged, at the last count.
        self._unsettled = 0
        #: Whether this process reads DMs, or is a peer that yet may. If not, they are a sibling's.
        self._reads_dms = False
        #: Whether it takes them now: it has read one before, or no sibling is reading them.
        self._takes_dms = False
        #: The old inbox's ack floor, when that last moved, and whether a sibling may hold a DM.
        self._ack_floor = -1
        self._progressed_at = monotonic()
        self._is_held_elsewhere = False
        self._draining: asyncio.Task[None] | None = None
        #: In a cluster: whether a barrier has come through the old inbox.
        self._has_caught_up = False

    async def check_successor(self) -> None:
        """Prove that the new creds work. Until this returns, nothing has changed."""
        conn = await self._new.ctx.connections.connection()
        if self._features.consume:
            await self._new.inbox.consumer.check(conn)
            if self._same_id:
                self._last_old_seq = self._new.inbox.durable.start - 1
        for channel in self._old.channels.joined:
            check_subscribe(self._new.ctx, self._new.ctx.space.channel_filter(channel))
        self._new.posts.wait_behind(self._old.posts)

    async def leave_roster(self) -> None:
        """Two live rows with one name would make that name ambiguous."""
        if not self._same_id:
            await self._stop_presence()

    async def rejoin_roster(self) -> None:
        """For when the successor could not start after all."""
        self._old.ctx.features = self._features
        await self._old.ctx.connections.replace()

    async def drain(self, timeout: float, *, receives: bool) -> bool:
        """Whether the handlers, and ``receive``, may turn to the new inbox. A later call goes on.

        ``receives`` says whether the application has ever called ``receive``.
        """
        if self._draining is None:
            self._draining = self._old.ctx.scope.task(self._drain(receives=receives))
        if not (await asyncio.wait([self._draining], timeout=timeout))[0]:
            return False
        self._draining.result()
        return True

    async def _drain(self, *, receives: bool) -> None:
        old = self._old
        self._takes_dms = receives or old.inbox.pool is not None
        self._reads_dms = self._takes_dms or old.ctx.lifecycle.peer
        old.channels.stop()
        old.taps.stop()
        old.tasks.stop()
        self.take_over_posts()
        old.posts.stop()
        old.ended_turns.stop()
        if self._same_id:
            # The two have shared one row, as processes on one credential do, so it stays live.
            await self._stop_presence()
        await asyncio.sleep(_SETTLE_TIME)
        await self._await_empty_inbox()
        # A handler never runs for both sessions at once. Its retries reach it through the store.
        old.inbox.release_handler()
        await poll(lambda: not old.pools.load, math.inf)
        self._new.posts.inherit_parked(old.posts)
        # What has moved to the store is older than anything in the new inbox, so it comes first.
        self._new.inbox.queue.waiting = True

    async def _await_empty_inbox(self) -> None:
        """Or until it has stalled, on DMs that await a retry or that are not acknowledged."""
        old = self._old
        give_up_at = monotonic() + _STALL_TIMEOUT
        while monotonic() < give_up_at:
            before = self._unsettled
            await self._count_unsettled()
            has_dms = self._takes_dms and self._unsettled
            has_posts = old.posts.parked and old.receives.polling
            is_running = old.pools.load and not self._same_id
            if not (has_dms or has_posts or is_running):
                return
            if has_dms and not (old.inbox.pool or old.receives.polling or self._holds_dms()):
                # The next receive() may be hours away, when the old creds can read nothing.
                old.inbox.move_unread_to_store()
            if self._unsettled != before or old.pools.load:
                give_up_at = monotonic() + _STALL_TIMEOUT
            await asyncio.sleep(_POLL_INTERVAL)

    def take_over_posts(self) -> None:
        self._old.posts.is_replaced = True
        self._new.posts.take_over()

    def end_receives(self) -> None:
        self._old.receives.fail_all(stopped_error())

    async def finish_work(self) -> bool:
        """Pass on the DMs that are left. Returns whether the old engine still has work."""
        old = self._old
        await self._count_unsettled()
        has_dms = self._reads_dms and (self._unsettled or self._holds_dms())
        self._takes_dms = self._takes_dms or monotonic() - self._progressed_at >= self._patience()
        if has_dms and self._takes_dms:
            old.inbox.move_unread_to_store()
        # One of the running calls is this one.
        has_calls = self._old_calls.running > 1 or old.inbox.asks.questions.open
        return bool(has_dms or has_calls or old.pending_sends() or old.pools.load)

    def _patience(self) -> float:
        """For how long a peer that has never read a DM leaves a stalled inbox to its siblings."""
        has_reader = self._new.inbox.pool or self._new.receives.polling
        credential = self._old.ctx.credential
        is_last_call = credential and credential.expired(time.time() + _LAST_CALL)
        if self._is_held_elsewhere and not (has_reader or is_last_call):
            return _SLOWEST_SIBLING
        return _STALL_TIMEOUT

    def report_leftovers(self) -> None:
        old = self._old.ctx
        if self._reads_dms and (self._unsettled or self.has_expired()):
            what = "any DMs" if self.has_expired() else f"{self._unsettled} DM(s)"
            self._new.ctx.warn(
                "old-inbox-left",
                f"the creds were replaced, and {what} in the inbox of {old.identity.id} stay "
                "unhandled. Only the old creds can read it, and only until they expire",
            )

    async def _stop_presence(self) -> None:
        old = self._old
        old.ctx.features = attrs.evolve(self._features, register_presence=False)
        if conn := old.ctx.connections.conn:
            await old.writer.say_goodbye(conn)

    def _holds_dms(self) -> bool:
        return bool(self._old.inbox.consumer.leases.held)

    def has_expired(self) -> bool:
        """Whether the old creds have. Any thread may ask."""
        credential = self._old.ctx.credential
        return credential is not None and credential.expired(time.time())

    async def _count_unsettled(self) -> None:
        """While the broker cannot be asked, the last count stands, and it is at least one."""
        if not self._features.consume or self.has_expired():
            self._unsettled = 0
            return
        self._unsettled = max(self._unsettled, 1)
        with contextlib.suppress(CotalError):
            conn = self._old.ctx.connections.connected()
            info = await self._old.inbox.consumer.check(conn)
            self._note_progress(info)
            count = info["num_pending"] + info["num_ack_pending"]
            if info["ack_floor"]["stream_seq"] >= self._last_old_seq:
                self._unsettled = 0
            elif count or not await self._may_be_behind(conn, info):
                self._unsettled = count

    def _note_progress(self, info: Json) -> None:
        inbox = self._old.inbox
        is_alone = inbox.durable.ack_floor.saw_all(info["delivered"]["consumer_seq"])
        unexplained = info["num_ack_pending"] - len(inbox.unacknowledged())
        self._is_held_elsewhere = unexplained > 0 and not is_alone
        if info["ack_floor"]["stream_seq"] != self._ack_floor:
            self._ack_floor = info["ack_floor"]["stream_seq"]
            self._progressed_at = monotonic()

    async def _may_be_behind(self, conn: Connection, info: Json) -> bool:
        """Whether the old inbox, which looks empty, may have yet to get DMs from its stream."""
        if self._has_caught_up or not (self._reads_dms and self._old.inbox.durable.may_lag):
            return False
        barrier = await self._old.barriers.seq_for(conn, "succession")
        self._has_caught_up = info["delivered"]["stream_seq"] >= barrier
        return not self._has_caught_up
