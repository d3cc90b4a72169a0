"""The dispatch of the messages that a durable consumer gives to one reader: DMs and tasks."""

from __future__ import annotations

import abc
import math
from time import monotonic

from cotal_sync._engine.context import Context
from cotal_sync._engine.ports import MAX_QUEUED_BYTES, Failure
from cotal_sync._engine.receiving.attempts import (
    DeliveryAttempt,
    HandlerPool,
    InboundMessage,
    PendingReceives,
    dedupe_key,
)
from cotal_sync._engine.receiving.consumer import PullConsumer
from cotal_sync._engine.receiving.dispatcher import RetryingDispatcher, as_retry, lease_of
from cotal_sync._engine.receiving.leases import MAX_UNACKNOWLEDGED, Lease
from cotal_sync._engine.receiving.store_queue import StoredLease
from cotal_sync._rules.backoff import fair_retry_delay
from cotal_sync._rules.receiving import CAPACITY, RecentIds
from cotal_sync._rules.store_queue import QueuedMessage
from cotal_sync._wire import jsontext, marks
from cotal_sync._wire.envelopes import open_envelope
from cotal_sync.errors import BadMessageError
from cotal_sync.types import MessageKind

#: A retry that has been due for this many seconds has gone to another process.
_GONE_AFTER = 60.0

#: A message's sequence and its time, since a stream that is made anew repeats sequences.
_Key = tuple[int, int]


def _key(lease: Lease) -> _Key:
    return lease.metadata.seq, lease.metadata.stored_ns


def _remember(counts: dict[_Key, int], key: _Key, count: int) -> None:
    counts.pop(key, None)
    counts[key] = count
    if len(counts) > CAPACITY:  # Other processes have dealt with the oldest by now.
        del counts[next(iter(counts))]


class DurableDispatcher(RetryingDispatcher):
    """The base of the DM and task dispatchers: checks, dedupe, and one handler or ``receive``.

    A message is in ``_open`` from ``on_message`` until one of these ends this process's hold on it:

    - ``complete`` acknowledges it, and remembers its key so that a repeat is dropped;
    - ``_release`` naks it, after a failed attempt or for ``_hand_back``;
    - ``_on_moved`` acknowledges the broker's copy, because the store's queue has it now.
    """

    kind: MessageKind
    #: Whether other processes, or later runs, read the same consumer.
    _is_shared = True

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
        self.window = consumer.window
        self.pool: HandlerPool | None = None
        self._handled = RecentIds()
        #: How often each message has failed here, and how often it was handed back from here.
        self._failures: dict[_Key, int] = {}
        self._hand_backs: dict[_Key, int] = {}
        #: The failed attempts whose messages wait in the broker, each with when it is due again.
        self._retries: dict[_Key, tuple[DeliveryAttempt, float]] = {}
        self._retry_bytes = 0
        self._new_message_at = -math.inf
        # A stop may acknowledge the retries that wait in the broker. On a recreated consumer such
        # an ack could settle a different message, so those retries are forgotten.
        consumer.on_recreated = self._take_retries

    @property
    def _stopping(self) -> bool:
        """Whether new messages go back to the broker."""
        return self._ctx.lifecycle.closing

    @abc.abstractmethod
    def _route(self, inbound: InboundMessage) -> None:
        """Decide what becomes of a message that is new to this process."""

    @abc.abstractmethod
    def _offer(self, inbound: InboundMessage) -> None:
        """Find a place for a message that is known to be for the application."""

    # Messages that arrive.

    def on_message(self, lease: Lease, subject: str, headers: bytes, body: bytes) -> None:
        try:
            envelope = open_envelope(self.kind, subject, headers, body)
        except BadMessageError as error:
            self._leases.reject(lease, error)
            return
        key = dedupe_key(envelope)
        if key in self._open and self._absorbs(self._open[key], lease):
            return
        if key in self._handled:
            self._leases.ack(lease)
            return
        inbound = self._open[key] = InboundMessage(self.kind, envelope, key, len(body), lease)
        inbound.frame = subject, body
        inbound.may_be_marked = marks.may_be_in(body)
        if self._retries and lease.reply:
            self._forget_retry(_key(lease))
            if lease.metadata.deliveries == 1:
                self._new_message_at = lease.received_at
        if not self._stopping:
            self._route(inbound)
        elif isinstance(lease, StoredLease) and lease.row.failures and not self._is_shared:
            self._give_up_stored(inbound, lease.row)
        else:
            self._hand_back(inbound)

    def _on_claimed(self, lease: StoredLease) -> None:
        sender = jsontext.load_object(lease.row.envelope)["from"]["id"]
        identity = self._ctx.identity
        target = identity.id if self.kind == "dm" else str(identity.role)
        subject = self._ctx.space.delivery_subject(self.kind, sender, target)
        self.on_message(lease, subject, b"", lease.row.envelope)

    def _on_committed(self) -> None:
        self.consumer.refresh()

    def _give(self, inbound: InboundMessage) -> bool:
        """Give a message to the handler or to a waiting ``receive``. False if there is neither."""
        attempt = DeliveryAttempt(inbound, self, self.pool)
        lease = inbound.lease
        if lease and (lease.metadata.deliveries > 1 or self._failures):
            self._count_earlier(attempt, lease)
        if self.pool is None:
            return self._receives.give(attempt)
        inbound.open_attempts = 1
        self.pool.submit(attempt)
        return True

    def _count_earlier(self, attempt: DeliveryAttempt, lease: Lease) -> None:
        """Number an attempt, and count the earlier deliveries that we have not seen end."""
        stored = lease.row.failures if isinstance(lease, StoredLease) else 0
        failures = max(stored, self._failures.get(_key(lease), 0))
        hand_backs = self._hand_backs.get(_key(lease), 0)
        attempt.number = failures + 1
        attempt.unexplained = max(0, lease.metadata.deliveries - attempt.number - hand_backs)
        lapses = self.window.age_of(lease) / lease.ack_wait
        if self.kind == "dm":
            # After a crash a DM is redelivered only once the ack wait has passed. So if the DM is
            # younger than that, its earlier deliveries were handed back by siblings.
            if lapses < 1 and not failures:
                attempt.unexplained = 0
        elif attempt.pool is None:  # For a handler, the store is asked about those deliveries.
            attempt.number += attempt.unexplained
        elif not hand_backs:
            attempt.lapses = lapses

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

    def complete(self, inbound: InboundMessage) -> None:
        assert inbound.lease
        self._remove_open(inbound)
        self._handled.add(inbound.key)
        self._leases.ack(inbound.lease)
        if self._failures:
            self._failures.pop(_key(inbound.lease), None)

    def _on_nak(self, attempt: DeliveryAttempt, delay: float) -> None:
        self._hand_back(attempt.inbound, delay)

    def _hand_back(self, inbound: InboundMessage, delay: float = 0) -> None:
        """Return a message on purpose, which does not count as a failed attempt."""
        lease = lease_of(inbound)
        if lease in self._leases.held:
            _remember(self._hand_backs, _key(lease), self._hand_backs.get(_key(lease), 0) + 1)
        self._release(inbound, delay)

    def _on_moved(self, inbound: InboundMessage) -> None:
        """Ack a message that the store now has. If a stop has nak'd it, dedupe drops the copy."""
        if self._remove_open(inbound):
            self._leases.ack(lease_of(inbound))

    # Retries.

    def _on_failure(self, attempt: DeliveryAttempt, failure: Failure) -> None:
        attempt.inbound.open_attempts = 0
        super()._on_failure(attempt, failure)

    def _is_last_chance(self, inbound: InboundMessage) -> bool:
        return self._stopping and not self._is_shared

    def _retry(self, attempt: DeliveryAttempt, delay: float) -> None:
        def on_done(committed: bool) -> None:
            if committed:
                self._on_moved(attempt.inbound)
            else:
                self._retry_from_broker(attempt, delay)

        lease = lease_of(attempt.inbound)
        if not lease.reply:
            super()._retry(attempt, 0 if self._stopping else delay)
        elif (
            self._stopping
            or self.window.has_room_for_retry(lease, len(self._retries))
            or not self.queue.available
        ):
            self._retry_from_broker(attempt, delay)
        else:
            # The row counts a delivery for each failure, so that none of them looks like a crash.
            row = row_of(attempt.inbound, deliveries=attempt.number)
            self.queue.put(as_retry(row, attempt), delay, on_done)

    def _retry_from_broker(self, attempt: DeliveryAttempt, delay: float) -> None:
        lease = lease_of(attempt.inbound)
        if self._stopping:
            delay = 0
        elif attempt.pool and self.window.backlog:
            # The broker delivers due retries before anything new. So those that were due when the
            # latest new message came, and have not come here, have gone to another process.
            since = self._new_message_at
            work = [each.seconds for each, due in self._retries.values() if due > since]
            delay = max(delay, fair_retry_delay(work, attempt.pool.handler.threads))
        if attempt.pool and self.kind == "anycast":
            # A thread is kept free while its task is pulled, and while the daemon is asked for it.
            # So those times count as the task's too.
            attempt.seconds = self.window.round_trip + monotonic() - lease.received_at
        self._note_retry(_key(lease), attempt, delay)
        self._release(attempt.inbound, delay)

    def _note_retry(self, key: _Key, attempt: DeliveryAttempt, delay: float) -> None:
        _remember(self._failures, key, attempt.number)
        self._forget_retry(key)
        self._retries[key] = attempt, monotonic() + delay
        self._retry_bytes += attempt.inbound.size
        while self._retries:
            oldest, (_, due) = next(iter(self._retries.items()))
            is_gone = monotonic() - due > _GONE_AFTER or len(self._retries) > MAX_UNACKNOWLEDGED
            if not is_gone and self._retry_bytes <= MAX_QUEUED_BYTES:
                break
            self._forget_retry(oldest)

    def _forget_retry(self, key: _Key) -> None:
        if key in self._retries:
            attempt, _ = self._retries.pop(key)
            self._retry_bytes -= attempt.inbound.size

    def _take_retries(self) -> list[DeliveryAttempt]:
        attempts = [attempt for attempt, _ in self._retries.values()]
        self._retries.clear()
        self._retry_bytes = 0
        return attempts

    def stop(self) -> None:
        """Hand back what has not started, or save what nobody else would retry."""
        if self._is_shared:
            if self.pool:
                self.pool.return_queued()
            return
        for attempt in self._take_retries():
            # The broker still accepts an ack for a message that it is waiting to deliver again.
            if self._open.setdefault(attempt.inbound.key, attempt.inbound) is attempt.inbound:
                self._leases.held.add(lease_of(attempt.inbound))
                self._give_up(attempt, "stopped")


def row_of(inbound: InboundMessage, deliveries: int = 0, asker: str | None = None) -> QueuedMessage:
    """A DM or a task as it arrived, whatever the application has done to its envelope since."""
    assert inbound.frame
    return QueuedMessage(*_key(lease_of(inbound)), inbound.frame[1], deliveries, asker=asker)
