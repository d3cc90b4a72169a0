"""Moves a running endpoint to freshly minted creds.

A mint draws a new lifecycle, and mostly a new key, so the endpoint gets another id and another
inbox. An engine has one identity for life. So a second engine, the *successor*, takes the
endpoint's place, and the first stays connected until its work is done.

For example, a desk has two DMs waiting and one ask open when its creds file is replaced. The
successor logs in, and new calls go to it. The handler gets the two DMs from the old inbox, and only
then moves to the new one. The old engine stays until the ask's answer has come, and then stops.
"""

from __future__ import annotations

import asyncio
import contextlib
import math
import time
from collections.abc import Awaitable, Callable, Coroutine
from time import monotonic
from typing import Any, NamedTuple

import attrs

from cotal_sync._engine.engine import Engine
from cotal_sync._engine.ports import Handler, stopped_error
from cotal_sync._engine.receiving.unread import send_to_self
from cotal_sync._nats.jetstream import is_transient
from cotal_sync._nats.scope import poll
from cotal_sync._wire import extensions
from cotal_sync._wire.jsontext import Json
from cotal_sync.errors import CotalError

#: Seconds for senders to see the new roster row, and for calls that have begun to reach the loop.
_SETTLE_TIME = 1.0
_POLL_INTERVAL = 0.1
#: Seconds after which another barrier is sent, since a purge may have taken the first.
_BARRIER_REPEAT = 10.0
#: Seconds without progress after which the old inbox no longer holds up the new one.
_STALL_TIMEOUT = 10.0
#: The same, while a sibling process holds a DM, since its handler may be slow.
_SLOWEST_SIBLING = 600.0
#: This many seconds before the old creds expire, the wait for a slow sibling ends.
_EXPIRY_MARGIN = 60.0
#: The most seconds that the old identity stays for its retries and its open questions.
_LONGEST_STAY = 3600.0
_STAY_INTERVAL = 0.25


class SessionSteps(NamedTuple):
    """The steps that need the session's lock or the store. All but the last run off the loop."""

    #: Links the new id to the old one's rows in the store, and gives the handlers to start with.
    prepare: Callable[[], tuple[Handler, ...]]
    stop_successor: Callable[[], None]
    #: Sends the application's calls to the successor. Says whether it has ever called ``receive``.
    switch: Callable[[], bool]
    #: Lets the handlers and ``receive`` move to the new inbox.
    resume: Callable[[], None]
    #: Whether a conversation's turn, or a still older session, needs the old engine.
    is_needed: Callable[[], Awaitable[bool]]


async def hand_over(old: Engine, new: Engine, steps: SessionSteps) -> None:
    """Give the old engine's work to the new one. Returns when the old one can be stopped."""
    offload = old.ctx.host.offload
    features = old.ctx.features
    inbox = _OldInbox(old, new)
    channels: tuple[str, ...] = ()

    # 1. Start the successor. If it cannot start, the old engine goes on as before.
    try:
        await _within_timeout(new, "logging in", _check_creds(old, new, inbox))
        handlers = await offload(steps.prepare)
        if old.ctx.lifecycle.peer:
            channels = old.channels.joined
            new.set_handlers(handlers, channels)
            new.ctx.lifecycle.start()
            if not inbox.has_same_id:  # Two live rows with one name would make the name ambiguous.
                await _within_timeout(old, "leaving the roster", _stop_presence(old))
            await _within_timeout(new, "starting", new.start())
        has_received = await offload(steps.switch)
    except Exception:
        was_started = new.ctx.lifecycle.peer
        # Both may have one row. The successor marks it offline before the old engine rejoins.
        await offload(steps.stop_successor)
        if was_started:
            old.ctx.features = features
            with contextlib.suppress(CotalError):
                await _within_timeout(old, "rejoining", old.ctx.connections.replace())
        raise

    # 2. Work through the old inbox, so that older DMs are handled before newer ones.
    try:
        await _repeat_channel_changes(old, new, channels)
        inbox.takes_dms = has_received or old.inbox.pool is not None
        inbox.reads_dms = inbox.takes_dms or old.ctx.lifecycle.peer
        old.channels.stop()
        old.taps.stop()
        old.tasks.stop()
        _take_over_posts(old, new)
        old.posts.stop()
        old.ended_turns.stop()
        if inbox.has_same_id:
            # The two engines share a row, as sibling processes do, so it stays live after this.
            await _stop_presence(old)
        await asyncio.sleep(_SETTLE_TIME)
        await inbox.wait_until_empty()
        # A handler never runs for both engines at once. Its retries reach it through the store.
        old.inbox.release_handler()
        await poll(lambda: not old.pools.load, math.inf)
        new.posts.inherit_parked(old.posts)
        # What has moved to the store is older than anything in the new inbox, so it comes first.
        new.inbox.queue.has_new = True
    finally:
        _take_over_posts(old, new)  # A stop may have come before the first call.
    await offload(steps.resume)
    # A receive() that is waiting on the old engine now starts again, on the new one.
    old.receives.fail_all(stopped_error())

    # 3. Stay for the answers to open questions, and for DMs that await a retry.
    leave_at = monotonic() + _LONGEST_STAY
    while monotonic() < leave_at and not inbox.has_expired():
        has_dms = await inbox.move_rest_to_store()
        has_calls = len(old.calls) > 1 or old.inbox.asks.questions.open  # This hand-over is a call.
        is_busy = has_dms or has_calls or old.pending_sends() or old.pools.load
        if not (await steps.is_needed() or is_busy):
            break
        await asyncio.sleep(_STAY_INTERVAL)
    inbox.warn_of_leftovers()


async def _within_timeout(engine: Engine, what: str, work: Coroutine[Any, Any, object]) -> None:
    """Run a step as a call on that engine would: until its timeout, or until it stops."""
    task = engine.ctx.scope.task(work)
    try:
        await asyncio.wait([task], timeout=engine.ctx.settings.timeout)
    finally:
        is_late = task.cancel()
    if is_late:
        raise engine.ctx.connections.timed_out(what)
    if task.cancelled():
        raise stopped_error()
    task.result()


async def _check_creds(old: Engine, new: Engine, inbox: _OldInbox) -> None:
    """Prove that the new creds work. Until this returns, nothing has changed."""
    conn = await new.ctx.connections.connection()
    if old.ctx.features.consume:
        await new.inbox.consumer.check(conn)
        if inbox.has_same_id:
            inbox.last_seq = new.inbox.durable.start - 1
    for channel in old.channels.joined:
        new.ctx.check_subscribe(new.ctx.space.channel_filter(channel))
    new.posts.wait_behind(old.posts)


async def _stop_presence(old: Engine) -> None:
    old.ctx.features = attrs.evolve(old.ctx.features, register_presence=False)
    if conn := old.ctx.connections.conn:
        await old.writer.say_goodbye(conn)


async def _repeat_channel_changes(old: Engine, new: Engine, at_start: tuple[str, ...]) -> None:
    """The application may have joined or left channels while the successor was starting."""
    joined = old.channels.joined
    for channel in set(joined) ^ set(at_start):
        try:
            if channel in joined:
                deadline = monotonic() + new.ctx.settings.timeout
                await _within_timeout(new, "joining", new.channels.join(channel, deadline))
            else:
                await _within_timeout(new, "leaving", new.channels.leave(channel))
        except CotalError as error:
            new.ctx.host.emit("error", error)


def _take_over_posts(old: Engine, new: Engine) -> None:
    old.posts.is_replaced = True
    new.posts.take_over()


class _OldInbox:
    """What is left in the inbox that only the old creds can read."""

    def __init__(self, old: Engine, new: Engine) -> None:
        self._old = old
        self._new = new
        #: With the same id, both inboxes get every DM that is stored after the mint.
        self.has_same_id = old.ctx.identity.id == new.ctx.identity.id
        #: The last sequence that the old inbox has and the new one has not.
        self.last_seq = math.inf
        #: Whether this process reads DMs, or is a peer and may do so later. If not, a sibling does.
        self.reads_dms = False
        #: Whether it takes them now: it has read one before, or no sibling is reading them.
        self.takes_dms = False
        #: The DMs that have not been acknowledged, at the last count.
        self._unsettled = 0
        self._ack_floor = -1
        self._ack_floor_moved_at = monotonic()
        self._sibling_may_hold_dm = False
        #: In a cluster: the sequence that the inbox must reach before it counts as empty.
        self._barrier = math.inf
        self._barrier_sent_at = -math.inf

    def has_expired(self, margin: float = 0) -> bool:
        credential = self._old.ctx.credential
        return credential is not None and credential.expired(time.time() + margin)

    async def wait_until_empty(self) -> None:
        """Wait until the inbox is empty, or has made no progress for ``_STALL_TIMEOUT``."""
        old = self._old
        give_up_at = monotonic() + _STALL_TIMEOUT
        while monotonic() < give_up_at:
            before = self._unsettled
            await self._count_unsettled()
            has_dms = self.takes_dms and self._unsettled
            has_posts = old.posts.parked and old.receives.polling
            is_running = old.pools.load and not self.has_same_id
            if not (has_dms or has_posts or is_running):
                return
            is_reading = old.inbox.pool or old.receives.polling or old.inbox.consumer.leases.held
            if has_dms and not is_reading:
                # The next receive() may be hours away, when the old creds can read nothing.
                old.inbox.move_unread_to_store()
            if self._unsettled != before or old.pools.load:
                give_up_at = monotonic() + _STALL_TIMEOUT
            await asyncio.sleep(_POLL_INTERVAL)

    async def move_rest_to_store(self) -> bool:
        """Move DMs to the store, unless a sibling is reading them. Says whether any were left."""
        await self._count_unsettled()
        has_dms = self.reads_dms and (self._unsettled or self._old.inbox.consumer.leases.held)
        # A sibling's handler may be slow, but this process waits for it only while it has no
        # reader of its own, and while the old creds have time left.
        has_reader = self._new.inbox.pool or self._new.receives.polling
        may_wait = self._sibling_may_hold_dm and not (
            has_reader or self.has_expired(_EXPIRY_MARGIN)
        )
        timeout = _SLOWEST_SIBLING if may_wait else _STALL_TIMEOUT
        self.takes_dms = self.takes_dms or monotonic() - self._ack_floor_moved_at >= timeout
        if has_dms and self.takes_dms:
            self._old.inbox.move_unread_to_store()
        return bool(has_dms)

    def warn_of_leftovers(self) -> None:
        if self.reads_dms and (self._unsettled or self.has_expired()):
            what = "any DMs" if self.has_expired() else f"{self._unsettled} DM(s)"
            self._new.ctx.warn(
                "old-inbox-left",
                f"the creds were replaced, and {what} in the inbox of {self._old.ctx.identity.id} "
                "stay unhandled. Only the old creds can read it, and only until they expire",
            )

    async def _count_unsettled(self) -> None:
        """Count the unacknowledged DMs. If the broker cannot be asked, assume that some remain."""
        if not self._old.ctx.features.consume or self.has_expired():
            self._unsettled = 0
            return
        self._unsettled = max(self._unsettled, 1)
        with contextlib.suppress(CotalError):
            conn = self._old.ctx.connections.connected()
            info = await self._old.inbox.consumer.check(conn)
            self._note_progress(info)
            count = info["num_pending"] + info["num_ack_pending"]
            if info["ack_floor"]["stream_seq"] >= self.last_seq:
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

        In a cluster the inbox's copy of the stream may lag, and a credential may not ask the
        stream. So we send ourselves a DM, a *barrier*: once that has come, so have all before it.
        """
        if not (self.reads_dms and self._old.inbox.durable.may_lag):
            return False
        delivered = info["delivered"]["stream_seq"]
        if delivered < self._barrier and monotonic() - self._barrier_sent_at > _BARRIER_REPEAT:
            # An inbox that stays behind would never reach the newest barrier.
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
