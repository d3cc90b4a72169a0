"""Samples an endpoint's handlers and consumers, for its health and its status in the roster."""

from __future__ import annotations

from functools import partial
from time import monotonic

from attrs import define, field

from cotal_sync._engine.channels.dispatcher import ChannelDispatcher
from cotal_sync._engine.context import Context
from cotal_sync._engine.health import add_problems
from cotal_sync._engine.ports import STORE_TIMEOUT, now_ms
from cotal_sync._engine.receiving.attempts import HandlerPool, HandlerRegistry
from cotal_sync._engine.receiving.inbox import Inbox
from cotal_sync._engine.receiving.tasks import TaskDispatcher
from cotal_sync._nats.connection import Connection
from cotal_sync._nats.scope import best_effort
from cotal_sync.types import Health

_SAMPLE_EVERY = 0.5
#: How many samples in a row must find a handler running for the peer to show as working.
_BUSY_SAMPLES = 3
#: The most seconds between two reads of the backlogs from the broker.
_LONGEST_UNREAD = 15.0


@define(eq=False, repr=False)
class WorkMonitor:
    """A sampler of the handlers and consumers. It adds nothing to the work on each message."""

    _ctx: Context
    _pools: HandlerRegistry
    _inbox: Inbox
    _tasks: TaskDispatcher
    _posts: ChannelDispatcher
    _busy_samples: int = 0
    _read_at: float = field(factory=monotonic)
    #: The DM handler's pool and its count of ended calls, and when those last changed.
    _progress: tuple[HandlerPool, int] | None = None
    _progress_at: float = 0.0

    def start(self, conn: Connection) -> None:
        if self._ctx.lifecycle.peer:
            conn.scope.every(_SAMPLE_EVERY, self._sample)

    def report(self, health: Health) -> None:
        health["backlog"] = {
            "dm": self._inbox.window.backlog,
            "anycast": self._tasks.window.backlog,
            "channel": self._posts.window.backlog,
        }
        add_problems(health, self._stuck_inbox(), *map(_overheld, self._pools.all))
        add_problems(health, self._inbox.other_stores.problem())
        for what, window in (("inbox", self._inbox.window), ("role", self._tasks.window)):
            if window.jammed:
                add_problems(
                    health,
                    f"the {what} is jammed: {window.limit} messages are unacknowledged, so the "
                    f"broker holds back {window.backlog} more; acknowledge them, or fail() them "
                    "in place of nak()",
                )
        if self._ctx.is_recurring("posts-dropped"):
            add_problems(
                health,
                f"channel posts are being dropped, {self._ctx.counts['posts']} so far; handle "
                "them with more threads, or make the channel durable",
            )

    async def note_cut_off(self, deadline: float) -> None:
        """Record in the store that a stop ended the running attempts, which have not failed."""
        cut_off = [
            attempt
            for pool in self._pools.all
            for attempt in pool.attempts
            if attempt.inbound.lease and attempt.inbound.seen and not attempt.settled
            if attempt.recorded or attempt.inbound.kind == "anycast"
        ]
        deadline = monotonic() + min(max(deadline - monotonic(), 0.1), STORE_TIMEOUT)
        if cut_off:
            host = self._ctx.host
            noted = host.offload(partial(host.store.note_hand_backs, cut_off))
            await best_effort(noted, deadline)
        await self._tasks.finish_hand_backs(deadline)

    def _sample(self) -> None:
        self._sample_status()
        pool = self._inbox.pool
        progress = (pool, pool.ended) if pool and pool.attempts else None
        now = monotonic()
        if progress != self._progress:
            self._progress = progress
            self._progress_at = now
        if now - self._read_at >= min(_LONGEST_UNREAD, self._inbox.consumer.leases.ack_wait / 2):
            self._read_at = now
            self._read_windows()

    def _sample_status(self) -> None:
        pools = self._pools.all
        # A post that waits for its retry is in a pool, but keeps no thread busy.
        busy = sum(len(pool.attempts) for pool in pools) > self._posts.waiting_for_retry
        self._busy_samples = self._busy_samples + 1 if busy else 0
        if not busy:
            self._ctx.working_since = None
        elif self._busy_samples == _BUSY_SAMPLES:
            self._ctx.working_since = now_ms()

    def _read_windows(self) -> None:
        for dispatcher in (self._inbox, self._tasks):
            if dispatcher.pool or dispatcher.window.jammed:
                dispatcher.window.read()
        if self._posts.durable_posts.bound and self._pools.of_kind("channel"):
            self._posts.window.read()

    def _stuck_inbox(self) -> str | None:
        pool = self._inbox.pool
        if pool is None or self._progress != (pool, pool.ended):
            return None
        handler = pool.handler
        waiting = pool.queue.depth + self._inbox.window.backlog
        # A handler with an explicit max_hold may take that long without being reported as stuck.
        limit = handler.max_hold if handler.chose_max_hold else self._inbox.consumer.leases.ack_wait
        still_for = monotonic() - self._progress_at
        if not waiting or still_for < limit:
            return None
        return (
            f"the inbox is stuck: {handler.name} has finished no call in {still_for:.0f} s, and "
            f"{waiting} DM(s) are waiting; give it more threads=, or a max_hold= if its calls "
            "rightly take so long"
        )


def _overheld(pool: HandlerPool) -> str | None:
    oldest = next(iter(pool.attempts), None)
    if oldest is None or monotonic() - oldest.since < pool.handler.max_hold:
        return None
    return (
        f"{pool.handler.name} has had a message for over its max_hold of "
        f"{pool.handler.max_hold:g} s; restart the process if it is stuck, or raise max_hold="
    )
