"""The retry policy, and the dispatch of the messages that go to one handler: DMs and tasks."""

from __future__ import annotations

import abc
from collections.abc import Hashable
from functools import partial
from time import monotonic

import attrs
from msgspec.structs import replace

from cotal_sync._engine.context import Context
from cotal_sync._engine.ports import Failure
from cotal_sync._engine.receiving.attempts import (
    DeliveryAttempt,
    Dispatcher,
    HandlerPool,
    InboundMessage,
    PendingReceives,
    dedupe_key,
)
from cotal_sync._engine.receiving.consumer import Lease, Leases, PullConsumer
from cotal_sync._engine.receiving.retries import Retries
from cotal_sync._engine.receiving.set_aside import SetAsideQueue
from cotal_sync._engine.receiving.store_queue import MAX_CLAIMED, StoredLease, StoreQueue
from cotal_sync._engine.receiving.window import AckWindow
from cotal_sync._nats.connection import Connection
from cotal_sync._rules.backoff import fair_retry_delay
from cotal_sync._rules.receiving import RecentIds
from cotal_sync._rules.store_queue import ENDED_TURNS, QueuedMessage, QueueRequest
from cotal_sync._wire import jsontext, marks
from cotal_sync._wire.envelopes import open_envelope
from cotal_sync._wire.jsontext import Json
from cotal_sync.errors import BadMessageError
from cotal_sync.types import FailureReason, MessageKind

#: Seconds between polls of a store queue that holds only what another process has left.
SLOW_POLL = 10.0
_TURNS_POLL = 0.5


class RetryingDispatcher(Dispatcher):
    """The retry policy. A message whose attempt has failed waits in one of three places:

    - in the failed list, if it has no attempts left, or nobody is left to make them;
    - where it came from, if there is room: a DM or a task in the broker, and a post in memory;
    - otherwise in the store's queue, so that a flood of failures blocks no new message.
    """

    def __init__(self, ctx: Context, leases: Leases, queue: str, interval: float) -> None:
        super().__init__(ctx)
        self._leases = leases
        self.set_aside = SetAsideQueue(ctx, self._on_saved)
        self.queue = StoreQueue(ctx, queue, leases, interval, self._to_claim, self._on_claimed)

    @property
    def is_saving(self) -> bool:
        """Whether a commit is under way that a stop should wait for."""
        return self.set_aside.saving or self.queue.busy

    @abc.abstractmethod
    def _to_claim(self) -> QueueRequest | None:
        """What to claim from the store's queue, or None if nothing here reads it."""

    @abc.abstractmethod
    def _on_claimed(self, lease: StoredLease) -> None: ...

    @abc.abstractmethod
    def _on_saved(self, attempt: DeliveryAttempt) -> None:
        """The attempt's message is in the failed list."""

    @abc.abstractmethod
    def _retry(self, attempt: DeliveryAttempt, delay: float) -> None:
        """Have the message tried again after the delay."""

    def _is_last_chance(self, attempt: DeliveryAttempt) -> bool:
        """Whether the endpoint is stopping, and no other process would get this message."""
        return False

    def _on_failure(self, attempt: DeliveryAttempt, failure: Failure) -> None:
        limit = attempt.limit
        if failure.final:
            self._give_up(attempt, failure.final)
        elif limit is not None and attempt.number >= limit:
            self._give_up(attempt, "max-attempts")
        elif self._is_last_chance(attempt):
            self._give_up(attempt, "stopped")
        else:
            self._ctx.counts["handler_retries"] += 1
            self._retry(attempt, failure.delay)

    def _give_up(self, attempt: DeliveryAttempt, reason: FailureReason) -> None:
        self.set_aside.add(attempt, reason)

    def working(self, attempt: DeliveryAttempt) -> None:
        if attempt.inbound.lease:
            self._leases.renew([attempt.inbound.lease])

    def _room_for_retries(self, pool: HandlerPool) -> int:
        """Stored retries get a share of the handler's queue that equals that of new messages."""
        share = min(MAX_CLAIMED, pool.prefetch.window(pool.handler.threads))
        return max(0, share - len(self.queue.retries))


def as_retry(row: QueuedMessage, attempt: DeliveryAttempt, **details: object) -> QueuedMessage:
    """The row, with the failure of this attempt recorded in it."""
    assert attempt.failure
    details["failure"] = attrs.asdict(attempt.failure)
    return replace(row, failures=attempt.number, details=jsontext.dump(details))


def last_attempt(inbound: InboundMessage, owner: Dispatcher, row: QueuedMessage) -> DeliveryAttempt:
    """The failed attempt that ``as_retry`` has recorded, for a retry that cannot be run."""
    failure = Failure(**jsontext.load_object(row.details)["failure"])
    return DeliveryAttempt(inbound, owner, None, settled=True, number=row.failures, failure=failure)


class TurnDispatcher(RetryingDispatcher):
    """The dispatcher of ended turns to ``on_turn``. They come from the store alone."""

    def __init__(self, ctx: Context) -> None:
        super().__init__(ctx, Leases(ctx), ENDED_TURNS, _TURNS_POLL)
        self.pool: HandlerPool | None = None

    def wake(self) -> None:
        if self._to_claim():
            self.queue.exchange_soon()

    def _to_claim(self) -> QueueRequest | None:
        if self.pool is None or self._ctx.lifecycle.draining:
            return None
        room = min(MAX_CLAIMED, max(0, self.pool.room() + len(self.queue.retries)))
        return QueueRequest(
            ENDED_TURNS, room=room, room_for_retries=self._room_for_retries(self.pool)
        )

    def _on_claimed(self, lease: StoredLease) -> None:
        row = lease.row
        if row.deliveries > 1 and (running := self._find_in_pool(row)):
            # Our own claim lapsed while the store was locked. The turn must not run twice.
            self._leases.forget(lease_of(running))
            lease.max_hold = lease_of(running).max_hold
            running.lease = lease
            return
        inbound = InboundMessage("turn", jsontext.load_object(row.envelope), None, 0, lease)
        attempt = DeliveryAttempt(inbound, self, self.pool, number=row.failures + 1)
        attempt.unexplained = row.deliveries - attempt.number
        if self.pool and not self._ctx.lifecycle.draining:
            self.pool.submit(attempt)
        else:
            self.take_back(attempt)

    def _find_in_pool(self, row: QueuedMessage) -> InboundMessage | None:
        for attempt in self.pool.attempts if self.pool else ():
            lease = attempt.inbound.lease
            if lease and lease.metadata.seq == row.seq and not lease.overheld:
                return attempt.inbound
        return None

    def _on_ack(self, attempt: DeliveryAttempt) -> None:
        self._leases.ack(lease_of(attempt.inbound))

    _on_saved = _on_ack

    def _on_nak(self, attempt: DeliveryAttempt, delay: float) -> None:
        self._leases.nak(lease_of(attempt.inbound), delay)

    def _retry(self, attempt: DeliveryAttempt, delay: float) -> None:
        lease = attempt.inbound.lease
        assert isinstance(lease, StoredLease)
        lease.row = as_retry(lease.row, attempt)
        self._leases.nak(lease, delay)

    def take_back(self, attempt: DeliveryAttempt) -> None:
        self._on_nak(attempt, 0)

    def stop(self) -> None:
        pool, self.pool = self.pool, None
        if pool:
            pool.return_queued()

    def close(self, *, exiting: bool) -> None:
        """A call that is still running keeps its claim until that lapses, unless we are exiting."""
        for lease in list(self._leases.held):
            (self._leases.nak if exiting else self._leases.forget)(lease)


class DurableDispatcher(RetryingDispatcher):
    """The base of the DM and task dispatchers: checks, dedupe, and one handler or ``receive``.

    A message is in ``_open`` from ``on_message`` until one of these ends this process's hold on it:

    - ``_done`` acknowledges it, and remembers its key so that a repeat is dropped;
    - ``_release`` naks it, after a failed attempt or for ``_hand_back``;
    - ``_on_moved`` acknowledges the broker's copy, because the store's queue has it now.
    """

    kind: MessageKind

    def __init__(
        self,
        ctx: Context,
        receives: PendingReceives,
        consumer: PullConsumer,
        queue: str,
        interval: float,
    ) -> None:
        super().__init__(ctx, consumer.leases, queue, interval)
        self._receives = receives
        self.consumer = consumer
        self.pool: HandlerPool | None = None
        #: The messages that this process holds, by their dedupe keys.
        self._open: dict[Hashable, InboundMessage] = {}
        self._handled = RecentIds()
        self._retries = Retries()
        self.window = AckWindow(ctx, consumer)
        consumer.on_info = self._on_info
        # A stop may acknowledge the retries that wait in the broker. On a recreated consumer such
        # an ack could settle a different message, so those retries are forgotten.
        consumer.on_recreated = self._retries.take_all
        self.queue.on_exchanged = consumer.refresh

    @property
    def _stopping(self) -> bool:
        """Whether new messages go back to the broker."""
        return self._ctx.lifecycle.closing

    @property
    def _is_shared(self) -> bool:
        """Whether other processes, or later runs, read the same consumer."""
        return True

    @abc.abstractmethod
    async def find(self, conn: Connection) -> Json: ...

    @abc.abstractmethod
    def demand(self) -> int: ...

    @abc.abstractmethod
    def _route(self, inbound: InboundMessage) -> None:
        """Decide what becomes of a message that is new to this process."""

    @abc.abstractmethod
    def _offer(self, inbound: InboundMessage) -> None:
        """Find a place for a message that is known to be for the application."""

    def _on_settled(self, lease: Lease) -> None:
        """The broker will not deliver this lease's message again."""

    # Messages that arrive.

    def on_message(self, lease: Lease, subject: str, headers: bytes, body: bytes) -> None:
        if lease.reply:
            self.window.backlog = lease.metadata.pending
        try:
            envelope = open_envelope(self.kind, subject, headers, body)
        except BadMessageError as error:
            self._leases.term(lease)
            self._on_settled(lease)
            self._ctx.reject(error)
            return
        key = dedupe_key(envelope)
        if key in self._open and not self._forget_if_overheld(self._open[key]):
            self._on_repeat(self._open[key], lease)
        elif key in self._handled:
            self._ack_lease(lease)
        else:
            inbound = self._open[key] = InboundMessage(self.kind, envelope, key, len(body), lease)
            inbound.frame = subject, body
            inbound.may_be_marked = marks.may_be_in(body)
            if self._retries.waiting and lease.reply:
                self._retries.note_delivery(lease)
            if not self._stopping:
                self._route(inbound)
            elif isinstance(lease, StoredLease) and lease.row.failures and not self._is_shared:
                self._give_up(last_attempt(inbound, self, lease.row), "stopped")
            else:
                self._hand_back(inbound)

    def _on_claimed(self, lease: StoredLease) -> None:
        sender = jsontext.load_object(lease.row.envelope)["from"]["id"]
        identity = self._ctx.identity
        target = identity.id if self.kind == "dm" else str(identity.role)
        subject = self._ctx.space.delivery_subject(self.kind, sender, target)
        self.on_message(lease, subject, b"", lease.row.envelope)

    def _on_info(self, info: Json) -> None:
        self.window.note(info)

    def _forget_if_overheld(self, inbound: InboundMessage) -> bool:
        """Past ``max_hold`` the old attempt may never end, so a new copy starts a new attempt."""
        if inbound.seen and lease_of(inbound).overheld:
            self._leases.forget(lease_of(inbound))
            del self._open[inbound.key]
            return True
        return False

    def _on_repeat(self, inbound: InboundMessage, lease: Lease) -> None:
        held = lease_of(inbound)
        if held.metadata.seq != lease.metadata.seq and held in self._leases.held:
            self._ack_lease(lease)  # The message was stored twice, and the first copy is held.
        else:
            self._leases.forget(held)
            lease.max_hold = held.max_hold
            inbound.lease = lease

    def _give(self, inbound: InboundMessage) -> bool:
        """Give a message to the handler or to a waiting ``receive``. False if there is neither."""
        attempt = DeliveryAttempt(inbound, self, self.pool)
        lease = lease_of(inbound)
        if lease.metadata.deliveries > 1 or self._retries.failures:
            self._count_earlier(attempt, lease)
        if self.pool is None:
            return self._receives.give(attempt)
        inbound.open_attempts = 1
        self.pool.submit(attempt)
        return True

    def _count_earlier(self, attempt: DeliveryAttempt, lease: Lease) -> None:
        failures, unexplained = self._retries.earlier(lease)
        attempt.number = failures + 1
        # After a crash a DM is redelivered only once the ack wait has passed. So if the DM is
        # younger than that, its earlier deliveries were handed back by siblings.
        if unexplained and (failures or self.window.age_of(lease) >= lease.ack_wait):
            attempt.unexplained = unexplained

    # Verdicts.

    def finished(self, attempt: DeliveryAttempt, failure: Failure | None, seconds: float) -> None:
        super().finished(attempt, failure, seconds)
        self.consumer.refresh()

    def take_back(self, attempt: DeliveryAttempt) -> None:
        attempt.inbound.open_attempts = 0
        if self._stopping:
            self._hand_back(attempt.inbound)
        else:
            self._offer(attempt.inbound)

    def _on_ack(self, attempt: DeliveryAttempt) -> None:
        self._done(attempt.inbound)

    def _on_nak(self, attempt: DeliveryAttempt, delay: float) -> None:
        self._hand_back(attempt.inbound, delay)

    def _is_last_chance(self, attempt: DeliveryAttempt) -> bool:
        return self._stopping and not self._is_shared

    def _give_up(self, attempt: DeliveryAttempt, reason: FailureReason) -> None:
        attempt.inbound.open_attempts = 0
        super()._give_up(attempt, reason)

    def _on_saved(self, attempt: DeliveryAttempt) -> None:
        self._done(attempt.inbound)
        self.consumer.refresh()

    def _retry(self, attempt: DeliveryAttempt, delay: float) -> None:
        inbound = attempt.inbound
        inbound.open_attempts = 0
        lease = lease_of(inbound)
        if isinstance(lease, StoredLease):
            lease.row = as_retry(lease.row, attempt)
            self._release(inbound, 0 if self._stopping else delay)
        elif (
            self._stopping
            or self.window.has_room_for_retry(lease, len(self._retries.waiting))
            or not self.queue.available
        ):
            self._retry_from_broker(attempt, delay)
        else:
            # The row counts a delivery for each failure, so that none of them looks like a crash.
            row = as_retry(row_of(inbound, deliveries=attempt.number), attempt)
            self.queue.put(row, delay, partial(self._on_retry_stored, attempt, delay))

    def _retry_from_broker(self, attempt: DeliveryAttempt, delay: float) -> None:
        inbound = attempt.inbound
        if self._stopping:
            delay = 0
        elif attempt.pool and self.window.backlog:
            fair = fair_retry_delay(self._retries.work_ahead(), attempt.pool.handler.threads)
            delay = max(delay, fair)
        if attempt.pool and self.kind == "anycast":
            # A thread is kept free while its task is pulled, and while the daemon is asked for it.
            # So those times count as the task's too.
            attempt.seconds = self.window.round_trip + monotonic() - lease_of(inbound).received_at
        self._retries.add(attempt, delay)
        self._release(inbound, delay)

    def _on_retry_stored(self, attempt: DeliveryAttempt, delay: float, committed: bool) -> None:
        if committed:
            self._on_moved(attempt.inbound)
        else:
            self._retry_from_broker(attempt, delay)

    def _on_moved(self, inbound: InboundMessage) -> None:
        """The store has the message now. If a stop has handed it back too, dedupe drops one."""
        if self._open.get(inbound.key) is inbound:
            del self._open[inbound.key]
            self._ack_lease(lease_of(inbound))

    def _done(self, inbound: InboundMessage) -> None:
        self._open.pop(inbound.key, None)
        self._handled.add(inbound.key)
        self._ack_lease(lease_of(inbound))

    def _ack_lease(self, lease: Lease) -> None:
        self._leases.ack(lease)
        self._on_settled(lease)
        if self._retries.failures:
            self._retries.forget(lease)

    def _hand_back(self, inbound: InboundMessage, delay: float = 0) -> None:
        """Return a message on purpose, which does not count as a failed attempt."""
        if lease_of(inbound) in self._leases.held:
            self._retries.handed_back(lease_of(inbound))
        self._release(inbound, delay)

    def _release(self, inbound: InboundMessage, delay: float) -> None:
        if self._open.get(inbound.key) is inbound:
            del self._open[inbound.key]
        self._leases.nak(lease_of(inbound), delay)

    # Stopping.

    def stop(self) -> None:
        """Pull no more. Hand back what has not started, or save what nobody else would retry."""
        self.consumer.stop()
        if self._is_shared:
            if self.pool:
                self.pool.return_queued()
            return
        for attempt in self._retries.take_all():
            # The broker still accepts an ack for a message that it is waiting to deliver again.
            if self._open.setdefault(attempt.inbound.key, attempt.inbound) is attempt.inbound:
                self._leases.held.add(lease_of(attempt.inbound))
                self._give_up(attempt, "stopped")

    def close(self, *, exiting: bool) -> None:
        """Hand back the rest. A DM handler that outlives the endpoint keeps its lease."""
        for inbound in list(self._open.values()):
            # A task's sender is waiting for any worker, and should not wait for a whole ack wait.
            if exiting or not inbound.open_attempts or self.kind == "anycast":
                self._hand_back(inbound)
            else:
                self._leases.forget(lease_of(inbound))


def lease_of(inbound: InboundMessage) -> Lease:
    assert inbound.lease
    return inbound.lease


def row_of(inbound: InboundMessage, deliveries: int = 0, asker: str | None = None) -> QueuedMessage:
    """A DM or a task as it arrived, whatever the application has done to its envelope since."""
    assert inbound.frame
    metadata = lease_of(inbound).metadata
    return QueuedMessage(
        metadata.seq, metadata.stored_ns, inbound.frame[1], deliveries, asker=asker
    )
