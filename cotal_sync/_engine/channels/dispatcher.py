"""Brings each channel post to the application once, whichever ways it arrives."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Container, Hashable
from operator import attrgetter
from time import monotonic

from cotal_sync._engine.channels.durable_posts import DurablePostConsumer
from cotal_sync._engine.context import Context
from cotal_sync._engine.ports import MAX_QUEUED, MAX_QUEUED_BYTES, Failure
from cotal_sync._engine.receiving.attempts import (
    DeliveryAttempt,
    HandlerPool,
    InboundMessage,
    PendingReceives,
    dedupe_key,
)
from cotal_sync._engine.receiving.consumer import Lease
from cotal_sync._engine.receiving.set_aside import SetAsideQueue
from cotal_sync._engine.receiving.window import AckWindow
from cotal_sync._nats.scope import Timer, poll
from cotal_sync._rules.receiving import RecentIds
from cotal_sync._wire.jsontext import Json
from cotal_sync._wire.names import covers
from cotal_sync.types import FailureReason

_DURABLE_WINDOW = 256
#: With the window above, this stays within the broker's 1,000 unacknowledged copies.
_MAX_RETRYING = 500
_POSTS_PER_MILESTONE = 1000


class _LiveAfterReplay(InboundMessage):
    """A post that was shown as a replay, and is still owed to the handlers that skip replays."""


class ChannelDispatcher:
    """The dispatcher of channel posts, whether they come live, replayed or as durable copies."""

    def __init__(self, ctx: Context, receives: PendingReceives) -> None:
        self._ctx = ctx
        self._receives = receives
        self.durable_posts = DurablePostConsumer(ctx, self.accept, self._durable_demand)
        self._leases = self.durable_posts.consumer.leases
        self._pools: list[HandlerPool] = []
        self._matches: dict[str, list[HandlerPool]] = {}
        self._open: dict[Hashable, InboundMessage] = {}
        self._handled = RecentIds(MAX_QUEUED)
        #: While creds are replaced: the dispatcher that has first claim to each post, or the one
        #: that is waiting behind this one. Its handlers run later, so it must have the later posts.
        self._predecessor: ChannelDispatcher | None = None
        self._successor: ChannelDispatcher | None = None
        self._open_elsewhere: Container[Hashable] = ()
        #: Whether the creds have been replaced, so that nobody will read our durable copies again.
        self.is_replaced = False
        self._replayed = RecentIds(MAX_QUEUED)
        self._handled_count = 0
        #: Called many times over before a handled post is forgotten.
        self.on_milestone: Callable[[], None] = lambda: None
        #: Posts that no handler has claimed, oldest first.
        self.parked: dict[InboundMessage, None] = {}
        self._parked_bytes = 0
        self._lent: dict[InboundMessage, None] = {}
        self._retries: dict[DeliveryAttempt, Timer] = {}
        #: For each attempt that follows a failure and has not ended, the one that failed.
        self._retrying: dict[DeliveryAttempt, DeliveryAttempt] = {}
        self.set_aside = SetAsideQueue(ctx, self._saved)
        self.window = AckWindow(ctx, self.durable_posts.consumer)
        self.durable_posts.consumer.on_info = self.window.note

    @property
    def waiting_for_retry(self) -> int:
        return len(self._retries)

    def set_pools(self, pools: list[HandlerPool]) -> None:
        self._pools = pools
        self._matches = {}
        for attempt in [attempt for attempt in self._retries if attempt.pool not in (None, *pools)]:
            self._retry(attempt)
        for inbound in [inbound for inbound in self.parked if self._pools_for(inbound)]:
            self._unpark(inbound)
            self._route(inbound)
        self.durable_posts.consumer.refresh()

    def accept(
        self, envelope: Json, size: int, lease: Lease | None = None, *, historical: bool = False
    ) -> None:
        key = dedupe_key(envelope)
        if key not in self._open and key not in self._handled and key not in self._open_elsewhere:
            inbound = InboundMessage("channel", envelope, key, size, lease, historical)
            self._open[key] = inbound
            if self._successor:
                self._successor._drop_copy(key)
            self._route(inbound)
            return
        if not historical and self._was_replayed(key):
            live = _LiveAfterReplay("channel", envelope, (key,), size, lease)
            if live.key in self._open or live.key in self._handled:
                key = live.key
            elif self._pools_for(live):
                self._open[live.key] = live
                self._route(live)
                return
        if key in self._open:
            self._on_repeat(self._open[key], lease, historical=historical)
        elif lease:
            self._leases.ack(lease)

    def wait_behind(self, predecessor: ChannelDispatcher) -> None:
        """Park each post until ``take_over``, and drop those that the predecessor gets too."""
        self._handled = predecessor._handled
        self._open_elsewhere = predecessor._open
        self._predecessor = predecessor
        predecessor._successor = self

    def take_over(self) -> None:
        """From now on, a post that both get is handled by the one that got it first."""
        if predecessor := self._predecessor:
            self._predecessor = None
            predecessor._successor = None
            predecessor._open_elsewhere = self._open
            self.set_pools(self._pools)
            self.unpark()

    def inherit_parked(self, predecessor: ChannelDispatcher) -> None:
        """Take the posts that no ``receive`` has come for, which are older than ours."""
        inherited = list(predecessor.parked)
        for inbound in inherited:
            predecessor._unpark(inbound)
            predecessor._release(inbound)
            inbound.lease = None
            self._open[inbound.key] = inbound
        ours = list(self.parked)
        for inbound in ours:
            self._unpark(inbound)
        for inbound in inherited + ours:
            self._route(inbound)

    def _drop_copy(self, key: Hashable) -> None:
        if parked := self._open.get(key):
            if parked.lease:
                self._leases.ack(parked.lease)
            self._unpark(parked)
            self._release(parked)

    def knows(self, envelope: Json) -> bool:
        key = dedupe_key(envelope)
        return key in self._open or key in self._handled

    def has_room(self, envelope: Json) -> bool:
        """Whether a post from history can be taken now, with no risk that any is dropped."""
        if pools := self._pools_for(InboundMessage("channel", envelope, None, 0, None)):
            return all(
                len(pool.attempts) < MAX_QUEUED // 2 and pool.bytes < MAX_QUEUED_BYTES // 2
                for pool in pools
            )
        # Posts that nobody is coming for must not hold up those that have handlers.
        if self._pools and not (self._receives.polling or self._predecessor):
            return True
        return len(self.parked) < MAX_QUEUED // 2 and self._parked_bytes < MAX_QUEUED_BYTES // 2

    async def make_room(self) -> None:
        """History, unlike live traffic, can wait a little for a handler that is behind."""
        await asyncio.sleep(0)
        await poll(
            lambda: all(len(pool.attempts) < MAX_QUEUED // 2 for pool in self._pools),
            monotonic() + 0.25,
        )

    def unpark(self) -> None:
        while self.parked and self._receives.waiting and self._lend(next(iter(self.parked))):
            self._unpark(next(iter(self.parked)))
        self.durable_posts.consumer.refresh()

    def count_overflow(self, count: int = 1) -> None:
        self._ctx.counts["posts"] += count
        self._ctx.warn_sparingly(
            "posts-dropped",
            f"channel posts come faster than they are handled, and {self._ctx.counts['posts']} "
            "have been dropped so far; use more threads, or a durable channel",
        )

    def ack(self, attempt: DeliveryAttempt) -> None:
        if not attempt.settled:
            attempt.settled = True
            self._ctx.counts["handled"] += 1
            self._end_attempt(attempt.inbound)

    def nak(self, attempt: DeliveryAttempt, delay: float) -> None:
        """A post is offered again from here: a live copy cannot go back to the broker."""
        if attempt.settled:
            return
        attempt.settled = True
        if self._ctx.lifecycle.draining:
            self._miss(attempt.inbound)
        else:
            self._try_again(attempt, delay)

    def fail(self, attempt: DeliveryAttempt, failure: Failure) -> None:
        if attempt.settled:
            return
        attempt.settled = True
        attempt.failure = failure
        if reason := attempt.reason_to_give_up(failure) or self._reason_not_to_wait(attempt):
            self._give_up(attempt, reason)
        elif self._ctx.lifecycle.draining:
            self._miss(attempt.inbound)
        else:
            self._ctx.counts["handler_retries"] += 1
            again = self._try_again(attempt, failure.delay)
            again.failures += 1
            again.number += 1
            if again.pool:
                self._retrying[again] = attempt
            else:
                attempt.inbound.failures += 1

    def working(self, attempt: DeliveryAttempt) -> None:
        if attempt.inbound.lease:
            self._leases.renew([attempt.inbound.lease])

    def finished(self, attempt: DeliveryAttempt, failure: Failure | None, seconds: float) -> None:
        pool = attempt.pool
        assert pool
        pool.remove(attempt)
        if self._retrying:
            self._retrying.pop(attempt, None)
        if failure is None:
            self.ack(attempt)
        else:
            self.fail(attempt, failure)
        if self.durable_posts.bound:
            self.durable_posts.consumer.refresh()

    def take_back(self, attempt: DeliveryAttempt) -> None:
        inbound = attempt.inbound
        failed = self._retrying.pop(attempt, None)
        if self._ctx.lifecycle.draining and failed and not self._can_come_again(inbound):
            self._give_up(failed, "stopped")
        elif self._ctx.lifecycle.draining:
            self._miss(inbound)
        elif inbound.attempts > 1:
            inbound.attempts -= 1
        else:
            inbound.attempts = 0
            self._lent.pop(inbound, None)
            self._route(inbound)

    def stop(self) -> None:
        """Give back what a successor can have. Other queued posts exist only here, so they stay."""
        self.take_over()
        self.durable_posts.consumer.stop()
        for attempt in list(self._retries):
            self._retry(attempt)
        for pool in self._pools:
            for attempt in pool.recall():
                if self._can_come_again(attempt.inbound):
                    self.take_back(attempt)
                else:
                    pool.add(attempt)
                    pool.submit(attempt)

    def close(self, *, exiting: bool) -> None:
        for inbound in self._open.values():
            running = inbound.attempts and inbound not in self._lent and not exiting
            if inbound.lease:
                (self._leases.forget if running else self._leases.nak)(inbound.lease)

    def _can_come_again(self, inbound: InboundMessage) -> bool:
        """Whether a post that is handed back has a durable copy that a later run will read."""
        return inbound.lease is not None and not (self.is_replaced or self._successor)

    def _was_replayed(self, key: Hashable) -> bool:
        if inbound := self._open.get(key):
            return inbound.historical and inbound not in self.parked
        return key in self._replayed

    def _on_repeat(self, inbound: InboundMessage, lease: Lease | None, *, historical: bool) -> None:
        if lease:
            if inbound.lease and inbound.lease.metadata.seq != lease.metadata.seq:
                self._leases.ack(inbound.lease)  # Stored twice. Holding the newer copy is enough.
            elif inbound.lease:
                self._leases.forget(inbound.lease)
            holds = [pool.handler.max_hold for pool in self._pools_for(inbound)]
            inbound.lease = lease
            lease.max_hold = max(holds, default=lease.max_hold)
        if inbound.historical and not historical and inbound in self.parked:
            # Nobody saw the replay, so this copy must still reach the handlers that skip replays.
            inbound.historical = False
            if self._pools_for(inbound):
                self._unpark(inbound)
                self._route(inbound)

    def _pools_for(self, inbound: InboundMessage) -> list[HandlerPool]:
        if self._predecessor:
            return []
        channel = inbound.envelope["channel"]
        pools = self._matches.get(channel)
        if pools is None:
            if len(self._matches) > 4096:
                self._matches.clear()
            # A function that is registered under two matching patterns still runs once.
            matching = [pool for pool in self._pools if covers(pool.handler.pattern, channel)]
            pools = self._matches[channel] = [
                pool
                for n, pool in enumerate(matching)
                if all(
                    pool.handler.function != earlier.handler.function for earlier in matching[:n]
                )
            ]
        if inbound.historical or type(inbound) is _LiveAfterReplay:
            return [pool for pool in pools if pool.handler.replay == inbound.historical]
        return pools

    def _route(self, inbound: InboundMessage) -> None:
        pools = self._pools_for(inbound)
        if not pools:
            if self.parked or not self._lend(inbound):
                self._park(inbound)
            return
        for pool in pools:
            if inbound.lease is None and (
                len(pool.attempts) >= MAX_QUEUED + len(self._retrying)
                or pool.bytes > MAX_QUEUED_BYTES
            ):
                inbound.complete = False
                self.count_overflow()
            else:
                inbound.attempts += 1
                attempt = DeliveryAttempt(inbound, self, pool)
                if inbound.lease:
                    attempt.unexplained = inbound.lease.metadata.deliveries - 1
                pool.add(attempt)
                pool.submit(attempt)
        if not inbound.attempts:
            self._release(inbound)

    def _lend(self, inbound: InboundMessage) -> bool:
        if not self._receives.waiting or self._predecessor:
            return False
        attempt = DeliveryAttempt(inbound, self, None, inbound.failures)
        attempt.number += inbound.failures
        if not self._receives.give(attempt):
            return False
        inbound.attempts = 1
        self._lent[inbound] = None
        # An application that never acknowledges what it receives must not fill the memory.
        if len(self._lent) > min(MAX_QUEUED, 1 + MAX_QUEUED_BYTES // inbound.size):
            self._release(next(iter(self._lent)))
        return True

    def _park(self, inbound: InboundMessage) -> None:
        self.parked[inbound] = None
        self._parked_bytes += inbound.size
        while len(self.parked) > MAX_QUEUED or self._parked_bytes > MAX_QUEUED_BYTES:
            oldest = next(iter(self.parked))
            self._unpark(oldest)
            self._release(oldest)
            if not (oldest.lease or oldest.historical):
                self.count_overflow()

    def _unpark(self, inbound: InboundMessage) -> None:
        del self.parked[inbound]
        self._parked_bytes -= inbound.size

    def _reason_not_to_wait(self, attempt: DeliveryAttempt) -> FailureReason | None:
        """Why the post cannot wait here for a retry. This makes room if it can."""
        if self._ctx.lifecycle.draining:
            return None if self._can_come_again(attempt.inbound) else "stopped"
        waiting = max(len(self._retrying), len(self._retries))
        if waiting < _MAX_RETRYING and not (
            attempt.pool and attempt.pool.bytes > MAX_QUEUED_BYTES // 2
        ):
            return None
        most_tried = max(self._retries, key=attrgetter("number"), default=attempt)
        if most_tried.number <= attempt.number or most_tried not in self._retrying:
            return "crowded"
        assert most_tried.pool
        self._retries.pop(most_tried).cancel()
        most_tried.pool.remove(most_tried)
        self._give_up(self._retrying.pop(most_tried), "crowded")
        return None

    def _give_up(self, attempt: DeliveryAttempt, reason: FailureReason) -> None:
        inbound = attempt.inbound
        self._lent.pop(inbound, None)
        unsaved = self.set_aside
        if inbound.lease or (
            len(unsaved.attempts) < 2 * MAX_QUEUED and unsaved.bytes < MAX_QUEUED_BYTES
        ):
            unsaved.add(attempt, reason)
        else:  # The store is failing or far behind, and live posts keep coming.
            inbound.complete = False
            self.count_overflow()
            self._end_attempt(inbound)

    def _saved(self, attempt: DeliveryAttempt) -> None:
        self._end_attempt(attempt.inbound)
        self.durable_posts.consumer.refresh()

    def _try_again(self, attempt: DeliveryAttempt, delay: float) -> DeliveryAttempt:
        again = DeliveryAttempt(attempt.inbound, self, attempt.pool, attempt.failures)
        again.number = attempt.number
        again.unexplained = attempt.unexplained
        if again.pool:
            again.pool.add(again)
        self._retries[again] = Timer(self._ctx.scope, lambda: self._retry(again))
        self._retries[again].after(delay)
        return again

    def _retry(self, attempt: DeliveryAttempt) -> None:
        self._retries.pop(attempt).cancel()
        pool = attempt.pool
        if pool and not (pool.removed or self._ctx.lifecycle.draining):
            pool.submit(attempt)
            return
        if pool:
            pool.remove(attempt)
        self.take_back(attempt)

    def _miss(self, inbound: InboundMessage) -> None:
        inbound.complete = False
        if not (self._can_come_again(inbound) or inbound.historical):
            self._ctx.counts["abandoned"] += 1
        self._end_attempt(inbound)

    def _end_attempt(self, inbound: InboundMessage) -> None:
        inbound.attempts -= 1
        if inbound.attempts:
            return
        if inbound.lease:
            (self._leases.ack if inbound.complete else self._leases.nak)(inbound.lease)
        if inbound.complete:
            self._handled.add(inbound.key)
            if inbound.historical:
                self._replayed.add(inbound.key)
            self._handled_count += 1
            if not self._handled_count % _POSTS_PER_MILESTONE:
                self.on_milestone()
        self._release(inbound)

    def _release(self, inbound: InboundMessage) -> None:
        """Forget a post. Unless it was handled, a later copy of it counts as new."""
        if self._open.get(inbound.key) is inbound:
            del self._open[inbound.key]
        if self._lent:
            self._lent.pop(inbound, None)
        if inbound.lease and inbound.lease in self._leases.held:
            self._leases.forget(inbound.lease)

    def _durable_demand(self) -> int:
        window = min(_DURABLE_WINDOW, self.durable_posts.consumer.capacity())
        if self._receives.polling:
            return window
        if not self._pools:
            return 0
        # Copies are read even behind a backlog of live posts, before dedupe forgets their ids.
        loads = (len(pool.attempts) for pool in self._pools)
        return window + len(self._retrying) - min(len(self._leases.held), *loads)
