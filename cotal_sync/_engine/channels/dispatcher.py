"""Brings each channel post to the application once, whichever ways it arrives."""

from __future__ import annotations

import asyncio
import random
from collections.abc import Callable, Container, Hashable
from functools import lru_cache, partial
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
from cotal_sync._engine.receiving.dispatcher import SLOW_POLL, RetryingDispatcher, as_retry
from cotal_sync._engine.receiving.leases import Lease
from cotal_sync._engine.receiving.store_queue import StoredLease
from cotal_sync._nats.scope import Timer, poll
from cotal_sync._rules.backoff import retry_delay
from cotal_sync._rules.receiving import RecentIds
from cotal_sync._rules.retrying import OTHER_ATTEMPTS
from cotal_sync._rules.store_queue import POSTS, QueuedMessage, QueueRequest
from cotal_sync._wire import jsontext
from cotal_sync._wire.jsontext import Json
from cotal_sync._wire.names import covers
from cotal_sync.types import FailureReason

_DURABLE_WINDOW = 256
#: With the window above, this stays within the broker's 1,000 unacknowledged copies.
_MAX_RETRYING = 500
#: With this many posts queued for a handler, durable copies move to the store.
_FAR_BEHIND = 500
_POSTS_PER_MILESTONE = 1000
_CACHED_CHANNELS = 4096


class _LiveAfterReplay(InboundMessage):
    """A post that was shown as a replay, and is still owed to the handlers that skip replays."""


class ChannelDispatcher(RetryingDispatcher):
    """The dispatcher of channel posts, whether they come live, replayed or as durable copies.

    For example, a post comes live, with no lease, and ``accept`` makes an attempt for each of its
    two handlers. While they run, its durable copy comes. That is a repeat, so it only gives the
    post a lease. The first handler returns. The second raises, and is retried alone, from memory.
    When it too has returned, ``complete`` acknowledges the copy, and remembers the post's key.
    """

    def __init__(self, ctx: Context, receives: PendingReceives) -> None:
        self.durable_posts = DurablePostConsumer(ctx, self._accept_copy, self._durable_demand)
        super().__init__(ctx, self.durable_posts.consumer.leases, POSTS, SLOW_POLL)
        self._consumer = self.durable_posts.consumer
        self.window = self._consumer.window
        self._receives = receives
        self._pools: list[HandlerPool] = []
        self._pools_on = lru_cache(_CACHED_CHANNELS)(self._match_pools)
        self._handled = RecentIds(MAX_QUEUED)
        #: While creds are replaced, two dispatchers get the same posts. The old one (the
        #: predecessor) handles them, and its successor parks them until it takes over.
        self._predecessor: ChannelDispatcher | None = None
        self._successor: ChannelDispatcher | None = None
        self._open_elsewhere: Container[Hashable] = ()
        #: Whether the creds have been replaced, so that nobody will read our durable copies again.
        self.is_replaced = False
        self._replayed = RecentIds(MAX_QUEUED)
        self._handled_count = 0
        #: Called after every 1,000 handled posts, which is well before dedupe forgets their ids.
        self.on_milestone: Callable[[], None] = lambda: None
        #: Posts that no handler has claimed, oldest first.
        self.parked: dict[InboundMessage, None] = {}
        self._parked_bytes = 0
        #: Posts that ``receive`` has given out, and that have no verdict yet.
        self._lent: dict[InboundMessage, None] = {}
        self._retries: dict[DeliveryAttempt, Timer] = {}
        #: For each attempt that follows a failure and has not ended, the one that failed.
        self._retrying: dict[DeliveryAttempt, DeliveryAttempt] = {}

    # Posts that arrive, and their repeats.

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
            # Its key differs from the replay's, so that each of the two is handled once.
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

    def knows(self, envelope: Json) -> bool:
        key = dedupe_key(envelope)
        return key in self._open or key in self._handled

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

    def has_room(self, envelope: Json) -> bool:
        """Whether a post from history can be taken now, with no risk that any is dropped."""
        if pools := self._pools_on(envelope["channel"]):
            return all(
                len(pool.attempts) < MAX_QUEUED // 2 and pool.bytes < MAX_QUEUED_BYTES // 2
                for pool in pools
            )
        # Parked posts that no receive() is taking must not hold up those that have handlers.
        if self._pools and not (self._receives.polling or self._predecessor):
            return True
        return len(self.parked) < MAX_QUEUED // 2 and self._parked_bytes < MAX_QUEUED_BYTES // 2

    async def make_room(self) -> None:
        """Wait briefly for a handler that is behind.

        History can be paused, but live posts cannot.
        """
        await asyncio.sleep(0)
        await poll(
            lambda: all(len(pool.attempts) < MAX_QUEUED // 2 for pool in self._pools),
            monotonic() + 0.25,
        )

    def count_overflow(self, count: int = 1) -> None:
        self._ctx.counts["posts"] += count
        self._ctx.warn_sparingly(
            "posts-dropped",
            f"channel posts come faster than they are handled, and {self._ctx.counts['posts']} "
            "have been dropped so far; use more threads, or a durable channel",
        )

    # Handlers.

    def set_pools(self, pools: list[HandlerPool]) -> None:
        self._pools = pools
        self._pools_on.cache_clear()
        for attempt in [attempt for attempt in self._retries if attempt.pool not in (None, *pools)]:
            self._resubmit(attempt)
        for inbound in [inbound for inbound in self.parked if self._pools_for(inbound)]:
            self._unpark(inbound)
            self._route(inbound)
        self._consumer.refresh()
        self.queue.refresh()

    def _match_pools(self, channel: str) -> list[HandlerPool]:
        pools: list[HandlerPool] = []
        for pool in [] if self._predecessor else self._pools:
            # A function that is registered under two matching patterns still runs once.
            is_new = all(pool.handler.function != each.handler.function for each in pools)
            if is_new and covers(pool.handler.pattern, channel):
                pools.append(pool)
        return pools

    def _pools_for(self, inbound: InboundMessage) -> list[HandlerPool]:
        pools = self._pools_on(inbound.envelope["channel"])
        if inbound.historical or type(inbound) is _LiveAfterReplay:
            return [pool for pool in pools if pool.handler.replay == inbound.historical]
        return pools

    def _route(self, inbound: InboundMessage) -> None:
        pools = self._pools_for(inbound)
        if not pools:
            if self.parked or not self._lend(inbound):
                self._park(inbound)
            return
        has_overflowed = False
        for pool in pools:
            if inbound.lease is None and (
                len(pool.attempts) >= MAX_QUEUED + len(self._retrying)
                or pool.bytes > MAX_QUEUED_BYTES
            ):
                has_overflowed = True
            else:
                inbound.open_attempts += 1
                attempt = DeliveryAttempt(inbound, self, pool)
                if inbound.lease:
                    attempt.unexplained = inbound.lease.metadata.deliveries - 1
                pool.submit(attempt)
                if self.durable_posts.bound and len(pool.attempts) >= _FAR_BEHIND:
                    self._consumer.refresh()
        if has_overflowed:
            inbound.is_missed = True
            self._store_or_drop(inbound)
        if not inbound.open_attempts:
            self._forget(inbound)

    # Posts that no handler claims, which are for ``receive``.

    def unpark(self) -> None:
        while self.parked and self._receives.waiting and self._lend(next(iter(self.parked))):
            self._unpark(next(iter(self.parked)))
        self._consumer.refresh()
        self.queue.refresh()

    def _lend(self, inbound: InboundMessage) -> bool:
        """Give a post to a waiting ``receive``. False if there is none."""
        if not self._receives.waiting or self._predecessor:
            return False
        attempt = DeliveryAttempt(inbound, self, None, inbound.failures)
        attempt.number += inbound.failures
        if not self._receives.give(attempt):
            return False
        inbound.open_attempts = 1
        self._lent[inbound] = None
        # An application that never acknowledges what it receives must not fill the memory.
        if len(self._lent) > min(MAX_QUEUED, 1 + MAX_QUEUED_BYTES // inbound.size):
            self._forget(next(iter(self._lent)))
        return True

    def _park(self, inbound: InboundMessage) -> None:
        self.parked[inbound] = None
        self._parked_bytes += inbound.size
        while len(self.parked) > MAX_QUEUED or self._parked_bytes > MAX_QUEUED_BYTES:
            oldest = next(iter(self.parked))
            self._forget(oldest)
            if not (oldest.lease or oldest.historical):
                self.count_overflow()

    def _unpark(self, inbound: InboundMessage) -> None:
        del self.parked[inbound]
        self._parked_bytes -= inbound.size

    # The end of an attempt.

    def finished(self, attempt: DeliveryAttempt, failure: Failure | None, seconds: float) -> None:
        if self._retrying:
            self._retrying.pop(attempt, None)
        super().finished(attempt, failure, seconds)
        if self.durable_posts.bound:
            self._on_committed()

    def complete(self, inbound: InboundMessage) -> None:
        inbound.open_attempts -= 1
        if inbound.open_attempts:
            inbound.is_partly_done = True
            return
        if inbound.is_missed:
            self._release(inbound)
        else:
            if inbound.lease:
                self._leases.ack(inbound.lease)
            self._handled.add(inbound.key)
            if inbound.historical:
                self._replayed.add(inbound.key)
            self._handled_count += 1
            if not self._handled_count % _POSTS_PER_MILESTONE:
                self.on_milestone()
        self._forget(inbound)

    def take_back(self, attempt: DeliveryAttempt) -> None:
        inbound = attempt.inbound
        failed = self._retrying.pop(attempt, None)
        if failed and self._is_last_chance(inbound):
            self._give_up(failed, "stopped")
        elif self._ctx.lifecycle.draining:
            self._miss(inbound)
        elif inbound.open_attempts > 1:
            inbound.open_attempts -= 1
        elif inbound.is_partly_done:  # If routed again, it would reach a handler that has had it.
            self.complete(inbound)
        else:
            inbound.open_attempts = 0
            self._lent.pop(inbound, None)
            self._route(inbound)

    def _miss(self, inbound: InboundMessage) -> None:
        """End an attempt that a stop keeps from running. The post's durable copy is handed back."""
        inbound.is_missed = True
        if not (self._can_come_again(inbound) or inbound.historical):
            self._ctx.counts["abandoned"] += 1
        self.complete(inbound)

    def _drop(self, inbound: InboundMessage) -> None:
        inbound.is_missed = True
        self.count_overflow()
        self.complete(inbound)

    def _forget(self, inbound: InboundMessage) -> None:
        """Forget a post. Unless it was handled, a later copy of it counts as new."""
        self._remove_open(inbound)
        if self._lent:
            self._lent.pop(inbound, None)
        if self.parked and inbound in self.parked:
            self._unpark(inbound)
        if inbound.lease and inbound.lease in self._leases.held:
            self._leases.forget(inbound.lease)

    # Retries.

    @property
    def waiting_for_retry(self) -> int:
        return len(self._retries)

    def _on_nak(self, attempt: DeliveryAttempt, delay: float) -> None:
        """A post is offered again from memory, since a live copy cannot go back to the broker."""
        if self._ctx.lifecycle.draining:
            self._miss(attempt.inbound)
        else:
            self._retry_from_memory(attempt, delay)

    def _retry(self, attempt: DeliveryAttempt, delay: float) -> None:
        def on_done(committed: bool) -> None:
            if committed:
                self.complete(inbound)
            else:
                self._retry_from_memory(attempt, delay)

        inbound = attempt.inbound
        if self._ctx.lifecycle.draining:
            self._miss(inbound)
        elif self._has_room_for_retry(attempt) or not self.queue.available:
            self._retry_from_memory(attempt, delay)
        elif self._can_wait_for_store(inbound):
            # Several handlers may fail on one post, and a live post has no stamp of the broker's.
            # A random stamp keeps their rows apart.
            seq = inbound.lease.metadata.seq if inbound.lease else 0
            row = QueuedMessage(seq, random.getrandbits(62), jsontext.dump(inbound.envelope))
            handler = attempt.pool and self._name_of(attempt.pool)
            row = as_retry(row, attempt, handler=handler, historical=inbound.historical)
            self._lent.pop(inbound, None)
            self.queue.put(row, delay, on_done)
        else:
            self._drop(inbound)

    def _has_room_for_retry(self, attempt: DeliveryAttempt) -> bool:
        """A retry that came from the store goes back there, to make way for the next."""
        return (
            max(len(self._retrying), len(self._retries)) < _MAX_RETRYING
            and not (attempt.pool and attempt.pool.bytes > MAX_QUEUED_BYTES // 2)
            and attempt.inbound.lease not in self.queue.retries
        )

    def _retry_from_memory(self, attempt: DeliveryAttempt, delay: float) -> None:
        """Repeat an attempt that has failed, or was handed back."""
        again = DeliveryAttempt(attempt.inbound, self, attempt.pool, attempt.failures)
        again.number = attempt.number
        again.unexplained = attempt.unexplained
        if attempt.failure:
            again.failures += 1
            again.number += 1
            if again.pool:
                self._retrying[again] = attempt
            else:
                attempt.inbound.failures += 1
        if again.pool:
            again.pool.reserve(again)
        self._retries[again] = Timer(self._ctx.scope, partial(self._resubmit, again))
        self._retries[again].after(delay)

    def _resubmit(self, attempt: DeliveryAttempt) -> None:
        self._retries.pop(attempt).cancel()
        pool = attempt.pool
        if pool and not (pool.removed or self._ctx.lifecycle.draining):
            pool.submit(attempt)
            return
        if pool:
            pool.remove(attempt)
        self.take_back(attempt)

    def _name_of(self, pool: HandlerPool) -> str:
        """A name for a handler that is the same in the next run. Namesakes are numbered."""
        wanted = pool.handler.name, pool.handler.pattern
        alike = [
            each for each in self._pools if (each.handler.name, each.handler.pattern) == wanted
        ]
        return f"{' '.join(wanted)} {alike.index(pool) if pool in alike else 0}"

    def _is_last_chance(self, inbound: InboundMessage) -> bool:
        return self._ctx.lifecycle.draining and not self._can_come_again(inbound)

    def _give_up(self, attempt: DeliveryAttempt, reason: FailureReason) -> None:
        self._lent.pop(attempt.inbound, None)
        if self._can_wait_for_store(attempt.inbound):
            super()._give_up(attempt, reason)
        else:
            self._drop(attempt.inbound)

    # Durable copies, and the store's queue.

    def _durable_demand(self) -> int:
        if not self.durable_posts.bound:
            return 0
        if self._copies_go_to_store():
            # Pulling does not wait for the commits, or a burst would outrun it.
            return self._durable_window() if self._has_room_for_store() else 0
        return self._room_for_copies()

    def _durable_window(self) -> int:
        return min(_DURABLE_WINDOW, self._consumer.capacity())

    def _room_for_copies(self) -> int:
        if self._receives.polling:
            return self._durable_window()
        if not self._pools:
            return 0
        # Copies are read even behind a backlog of live posts, before dedupe forgets their ids.
        in_hand = min(len(self._leases.held), *(len(pool.attempts) for pool in self._pools))
        retrying = len(self._retrying) + len(self.queue.retries)
        return self._durable_window() + retrying - in_hand

    def _copies_go_to_store(self) -> bool:
        """Whether a handler is so far behind that the broker may soon discard its copies.

        The broker keeps only a member's newest 1,000. Once some are in the store, later ones
        follow them there, to stay in order.
        """
        if not (self._pools and self.queue.available) or self._ctx.lifecycle.draining:
            return False
        if self.queue.has_new:
            return True
        queued = max(len(pool.attempts) for pool in self._pools) - len(self._retrying)
        return queued >= _FAR_BEHIND and len(self._leases.held) >= self._durable_window()

    def _accept_copy(self, envelope: Json, size: int, lease: Lease) -> None:
        if dedupe_key(envelope) in self._handled or not self._copies_go_to_store():
            self.accept(envelope, size, lease)
            return
        if not self.queue.has_new:
            # The broker discards the copies that we hold first, and a crash would then lose them.
            for held in self._open.values():
                if held.lease and held.lease.reply:
                    self.queue.put(_row_of(held.envelope, held.lease), 0, lambda _: None)

        def on_done(committed: bool) -> None:
            if committed:
                self._leases.ack(lease)
            else:
                self.accept(envelope, size, lease)

        self.queue.put(_row_of(envelope, lease), 0, on_done)

    def _store_or_drop(self, inbound: InboundMessage) -> None:
        """A live post has found a handler's queue full. On a durable channel it must not be lost.

        Its durable copy is not enough, since the broker discards some of those in a burst.
        """

        def on_done(committed: bool) -> None:
            if not committed:
                self.count_overflow()

        is_member = self.durable_posts.is_member(inbound.envelope["channel"])
        if is_member and self.queue.available and self._can_wait_for_store(inbound):
            # The stamp orders the row among the copies. A live post has no sequence, so it gets a
            # random one, which is negative so that no copy has it.
            stamp = int(self.window.broker_time() * 1e9)
            row = QueuedMessage(-random.getrandbits(62), stamp, jsontext.dump(inbound.envelope))
            self.queue.put(row, 0, on_done)
        else:
            self.count_overflow()

    def _can_wait_for_store(self, inbound: InboundMessage) -> bool:
        return inbound.lease is not None or self._has_room_for_store()

    def _has_room_for_store(self) -> bool:
        """Posts keep coming while the store is failing or slow, so their number is bounded."""
        count = len(self._unsaved) + self.queue.uncommitted
        size = self._unsaved_bytes + self.queue.uncommitted_bytes
        return count < 2 * MAX_QUEUED and size < MAX_QUEUED_BYTES

    def _to_claim(self) -> QueueRequest | None:
        lifecycle = self._ctx.lifecycle
        if lifecycle.draining or not lifecycle.peer or self._predecessor or self.is_replaced:
            return None
        if not (self._pools or self._receives.waiting):
            return None
        shares = map(self._room_for_retries, self._pools)
        retries = min(shares, default=len(self._receives.waiting))
        # Copies that are on their way to the store occupy no handler.
        room = self._room_for_copies() + self.queue.uncommitted
        if len(self._leases.held) > _FAR_BEHIND + _MAX_RETRYING:
            room = 0
        return QueueRequest(POSTS, room=room, room_for_retries=retries)

    def _on_committed(self) -> None:
        """Ask the broker and the store for as many durable copies as there is room for."""
        self._consumer.refresh()
        wanted = self._to_claim() if self.queue.has_new and self.queue.available else None
        if wanted and wanted.room > 0:
            self.queue.exchange_soon()

    def _on_claimed(self, lease: StoredLease) -> None:
        row = lease.row
        envelope = jsontext.load_object(row.envelope)
        if self._ctx.lifecycle.draining:
            self._leases.nak(lease)
            return
        if not row.failures:
            self.accept(envelope, len(row.envelope), lease)
            return
        # A retry is for the one handler that failed, so it is not checked for being a repeat.
        details = jsontext.load_object(row.details)
        pool = next((p for p in self._pools if self._name_of(p) == details["handler"]), None)
        if details["handler"] and pool is None and row.deliveries < OTHER_ATTEMPTS:
            # Its handler may be registered in a moment, or may be in a sibling process.
            self._leases.nak(lease, retry_delay(row.deliveries))
            return
        inbound = InboundMessage("channel", envelope, object(), len(row.envelope), lease)
        inbound.historical = details["historical"]
        inbound.failures = row.failures
        self._open[inbound.key] = inbound
        if pool:
            inbound.open_attempts = 1
            attempt = DeliveryAttempt(inbound, self, pool, row.failures, number=row.failures + 1)
            attempt.unexplained = row.deliveries - 1
            pool.submit(attempt)
        elif details["handler"] is None:
            self._route(inbound)
        else:
            inbound.open_attempts = 1
            self._give_up_stored(inbound, row)

    # Stopping, and handing over to the session of new creds.

    def stop(self) -> None:
        """Hand back the posts that a later run can get. Others exist only here, so they stay."""
        self.take_over()
        self._consumer.stop_for_hand_back()
        for attempt in list(self._retries):
            self._resubmit(attempt)
        for pool in self._pools:
            for attempt in pool.recall():
                if self._can_come_again(attempt.inbound):
                    self.take_back(attempt)
                else:
                    pool.submit(attempt)

    def close(self, *, exiting: bool) -> None:
        for inbound in self._lent:
            self._release(inbound)
        super().close(exiting=exiting)

    def _can_come_again(self, inbound: InboundMessage) -> bool:
        """Whether a post that is handed back has a durable copy that a later run will read."""
        return inbound.lease is not None and not (self.is_replaced or self._successor)

    def wait_behind(self, predecessor: ChannelDispatcher) -> None:
        """Park each post until ``take_over``, and drop those that the predecessor gets too."""
        self._handled = predecessor._handled
        self._open_elsewhere = predecessor._open
        self._predecessor = predecessor
        self._pools_on.cache_clear()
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
        """Take over the predecessor's parked posts, which are older than ours."""
        inherited = list(predecessor.parked)
        for inbound in inherited:
            predecessor._forget(inbound)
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
            self._forget(parked)


def _row_of(envelope: Json, lease: Lease) -> QueuedMessage:
    return QueuedMessage(lease.metadata.seq, lease.metadata.stored_ns, jsontext.dump(envelope))
