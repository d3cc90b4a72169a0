"""The retry policy and the failed list, and the dispatchers whose messages only the store has."""

from __future__ import annotations

import abc
import asyncio
from collections import deque
from collections.abc import Callable, Hashable
from functools import partial
from itertools import islice

import attrs
from msgspec.structs import replace

from cotal_sync._engine.context import Context
from cotal_sync._engine.ports import Failure, Handler
from cotal_sync._engine.receiving.attempts import (
    DeliveryAttempt,
    Dispatcher,
    HandlerPool,
    InboundMessage,
)
from cotal_sync._engine.receiving.leases import Lease, Leases
from cotal_sync._engine.receiving.store_queue import StoredLease, StoreQueue
from cotal_sync._nats.scope import Condition, Timer
from cotal_sync._rules.store_queue import ENDED_TURNS, MAX_CLAIMED, QueuedMessage, QueueRequest
from cotal_sync._wire import jsontext
from cotal_sync._wire.names import quoted
from cotal_sync.errors import CotalError
from cotal_sync.types import FailureReason

#: Seconds between polls of a store queue that holds only what another process has left.
SLOW_POLL = 10.0
_TURNS_POLL = 0.5
#: The most messages that one commit adds to the failed list.
_BATCH = 500
#: After a commit, fewer attempts than this wait a moment for others to share the next one.
_SMALL_BATCH = 50
_LINGER = 0.03
_SAVE_AGAIN_AFTER = 1.0
_HANDED_BACK = Failure("the handler handed it back with nak()", "")
_NOT_RUN = Failure("the handler was removed, or the endpoint stopped, before it ran", "")
_WHY: dict[FailureReason, str] = {
    "max-attempts": "",
    "not-retried": ", since retry_on does not cover its error",
    "rejected": ", since its handler called fail()",
    "crashed": ", since its last attempt never ended",
    "reply-loop": ", since two handlers keep replying to each other",
    "stopped": ", since the endpoint stopped and no other process would get it",
}


class RetryingDispatcher(Dispatcher, abc.ABC):
    """The retry policy. A message whose attempt has failed waits in one of three places:

    - in the failed list, if it has no attempts left, or nobody is left to make them;
    - where it came from, if there is room: a DM or a task in the broker, and a post in memory;
    - otherwise in the store's queue, so that a flood of failures blocks no new message.
    """

    def __init__(self, ctx: Context, leases: Leases, queue: str, interval: float) -> None:
        super().__init__(ctx)
        self._leases = leases
        self.queue = StoreQueue(
            ctx, queue, leases, interval, self._to_claim, self._on_claimed, self._on_committed
        )
        #: The messages that this process holds, by their dedupe keys.
        self._open: dict[Hashable, InboundMessage] = {}
        #: The attempts on their way to the failed list. Their messages stay held until the commit.
        self._unsaved: deque[DeliveryAttempt] = deque()
        self._unsaved_bytes = 0
        self._cannot_save = False
        self._saver: asyncio.Task[None] | None = None

    @property
    def is_saving(self) -> bool:
        """Whether a commit is under way that a stop should wait for."""
        return (bool(self._unsaved) and not self._cannot_save) or self.queue.busy

    def working(self, attempt: DeliveryAttempt) -> None:
        if attempt.inbound.lease:
            self._leases.renew([attempt.inbound.lease])

    def close(self, *, exiting: bool) -> None:
        """Hand back every message. Unless ``exiting``, let a running handler's lease expire."""
        for inbound in list(self._open.values()):
            if exiting or not inbound.open_attempts:
                self._release(inbound)
            elif inbound.lease:
                self._leases.forget(inbound.lease)

    def _release(self, inbound: InboundMessage, delay: float = 0) -> None:
        """Nak a message and forget it, so that its next copy counts as new."""
        self._remove_open(inbound)
        if inbound.lease:
            self._leases.nak(inbound.lease, delay)

    def _remove_open(self, inbound: InboundMessage) -> bool:
        """False if the message is not open. Past ``max_hold``, a later copy may have its key."""
        is_open = self._open.get(inbound.key) is inbound
        if is_open:
            del self._open[inbound.key]
        return is_open

    def _absorbs(self, inbound: InboundMessage, lease: Lease) -> bool:
        """Take another copy of an open message. False if that copy must start a new attempt."""
        held = lease_of(inbound)
        if inbound.seen and held.overheld:  # Past max_hold, the old attempt may never end.
            self._leases.forget(held)
            del self._open[inbound.key]
            return False
        if held.metadata.seq != lease.metadata.seq and held in self._leases.held:
            self._leases.ack(lease)  # The message was stored twice, and the first copy is held.
        else:
            self._leases.forget(held)
            lease.max_hold = held.max_hold
            inbound.lease = lease
        return True

    # The store's queue.

    @abc.abstractmethod
    def _to_claim(self) -> QueueRequest | None:
        """What to claim from the store's queue, or None if nothing here reads it."""

    @abc.abstractmethod
    def _on_claimed(self, lease: StoredLease) -> None: ...

    def _on_committed(self) -> None:
        """A transaction has ended, so there may be room for more messages."""

    def _room_for_retries(self, pool: HandlerPool) -> int:
        """How many more retries to claim. They get as much of the queue as new messages do."""
        share = min(MAX_CLAIMED, pool.prefetch.window(pool.handler.threads))
        return max(0, share - len(self.queue.retries))

    # Failures.

    def _on_failure(self, attempt: DeliveryAttempt, failure: Failure) -> None:
        limit = attempt.limit
        if failure.final:
            self._give_up(attempt, failure.final)
        elif limit is not None and attempt.number >= limit:
            self._give_up(attempt, "max-attempts")
        elif self._is_last_chance(attempt.inbound):
            self._give_up(attempt, "stopped")
        else:
            self._ctx.counts["handler_retries"] += 1
            self._retry(attempt, failure.delay)

    def _is_last_chance(self, inbound: InboundMessage) -> bool:
        """Whether the endpoint is stopping, and no other process would get this message."""
        return False

    def _retry(self, attempt: DeliveryAttempt, delay: float) -> None:
        """Have the message tried again after the delay. Here, it goes back to the store's queue."""
        lease = attempt.inbound.lease
        assert isinstance(lease, StoredLease)
        lease.row = as_retry(lease.row, attempt)
        self._release(attempt.inbound, delay)

    def _give_up_stored(self, inbound: InboundMessage, row: QueuedMessage) -> None:
        """Nobody is left to run a stored retry, so move it to the failed list with its error."""
        failure = Failure(**jsontext.load_object(row.details)["failure"])
        last = DeliveryAttempt(inbound, self, None, number=row.failures, failure=failure)
        self._give_up(last, "stopped")

    def _give_up(self, attempt: DeliveryAttempt, reason: FailureReason) -> None:
        attempt.reason = reason
        self._unsaved.append(attempt)
        self._unsaved_bytes += attempt.inbound.size
        if self._saver is None or self._saver.done():
            self._saver = self._ctx.scope.spawn(self._save_all())

    async def _save_all(self) -> None:
        host = self._ctx.host
        while batch := list(islice(self._unsaved, _BATCH)):
            try:
                await host.offload(partial(host.store.set_aside, batch))
            except CotalError as error:
                if not self._cannot_save:
                    self._ctx.error(error)
                self._cannot_save = True
                await asyncio.sleep(_SAVE_AGAIN_AFTER)
                continue
            self._cannot_save = False
            for attempt in batch:
                self._unsaved.popleft()
                self._unsaved_bytes -= attempt.inbound.size
                self.complete(attempt.inbound)
                self._report(attempt)
            self._on_committed()
            if len(self._unsaved) < _SMALL_BATCH:
                await asyncio.sleep(_LINGER)

    def _report(self, attempt: DeliveryAttempt) -> None:
        assert attempt.reason
        counts = self._ctx.counts
        counts["given_up"] += 1
        if attempt.reason == "rejected":
            return  # The application's own decision is no fault.
        message_id = attempt.inbound.envelope["id"]
        what = "turn" if attempt.inbound.kind == "turn" else "message"
        attempts = "1 attempt" if attempt.number == 1 else f"{attempt.number} attempts"
        self._ctx.warn(
            "max-attempts",
            f"{what} {quoted(message_id)} went to the failed list after {attempts}"
            f"{_WHY[attempt.reason]} ({counts['given_up']} failed so far); see failed()",
            message_id=message_id,
        )


class TurnDispatcher(RetryingDispatcher):
    """The dispatcher of ended turns to ``on_turn``. They come from the store alone."""

    def __init__(self, ctx: Context) -> None:
        super().__init__(ctx, Leases(ctx), ENDED_TURNS, _TURNS_POLL)
        self.pool: HandlerPool | None = None

    def wake(self) -> None:
        if self._to_claim():
            self.queue.exchange_soon()

    def _to_claim(self) -> QueueRequest | None:
        if self.pool is None:
            return None
        room = self.pool.room() + len(self.queue.retries)
        return QueueRequest(
            ENDED_TURNS, room=room, room_for_retries=self._room_for_retries(self.pool)
        )

    def _on_claimed(self, lease: StoredLease) -> None:
        row = lease.row
        key = row.seq, row.stored_ns
        # Our own claim may have lapsed while the store was locked. The turn must not run twice.
        if key in self._open and self._absorbs(self._open[key], lease):
            return
        if self.pool is None:
            self._leases.nak(lease)
            return
        envelope = jsontext.load_object(row.envelope)
        inbound = self._open[key] = InboundMessage("turn", envelope, key, 0, lease, open_attempts=1)
        attempt = DeliveryAttempt(inbound, self, self.pool, number=row.failures + 1)
        attempt.unexplained = row.deliveries - attempt.number
        self.pool.submit(attempt)

    def complete(self, inbound: InboundMessage) -> None:
        self._remove_open(inbound)
        self._leases.ack(lease_of(inbound))

    def _on_nak(self, attempt: DeliveryAttempt, delay: float) -> None:
        self._release(attempt.inbound, delay)

    def take_back(self, attempt: DeliveryAttempt) -> None:
        self._release(attempt.inbound)

    def stop(self) -> None:
        pool, self.pool = self.pool, None
        if pool:
            pool.return_queued()


class RetryFromStore(Dispatcher):
    """One more attempt at a message from the failed list. Its ``failure`` tells how it went."""

    def __init__(
        self, ctx: Context, inbound: InboundMessage, handler: Handler, number: int
    ) -> None:
        super().__init__(ctx)
        self.handler = handler
        self.attempt = DeliveryAttempt(
            inbound, self, None, failures=number - 1, number=number, own_handler=handler
        )
        self._ended = False
        self._changed = Condition()
        self._renewal: Timer | None = None

    def keep_claim(self, renew: Callable[[], None]) -> None:
        """Have ``renew`` called off the loop, well within each ack wait, until the attempt ends."""
        ctx = self._ctx
        self._renewal = ctx.scope.every(ctx.settings.ack_wait / 4, partial(ctx.host.offload, renew))

    def finish_unattended(self, record: Callable[[Failure | None], None]) -> None:
        """The caller has stopped waiting, so have the outcome given to ``record``, off the loop."""
        if self.attempt.pool is None:
            self.take_back(self.attempt)
        self._ctx.scope.spawn(self._record_at_end(record))

    async def _record_at_end(self, record: Callable[[Failure | None], None]) -> None:
        await self.wait()
        await self._ctx.host.offload(partial(record, self.attempt.failure))

    async def run_on(self, pool: HandlerPool) -> None:
        self.attempt.pool = pool
        pool.submit(self.attempt)
        await self.wait()

    async def wait(self) -> None:
        await self._changed.wait_for(lambda: self._ended)

    def finished(self, attempt: DeliveryAttempt, failure: Failure | None, seconds: float) -> None:
        super().finished(attempt, failure, seconds)
        self._end()

    def _on_nak(self, attempt: DeliveryAttempt, delay: float) -> None:
        attempt.failure = _HANDED_BACK

    def take_back(self, attempt: DeliveryAttempt) -> None:
        self.fail(attempt, _NOT_RUN)
        self._end()

    def _end(self) -> None:
        self._ended = True
        if self._renewal:
            self._renewal.cancel()
        self._changed.notify_all()


def as_retry(row: QueuedMessage, attempt: DeliveryAttempt, **details: object) -> QueuedMessage:
    """The row, with the failure of this attempt recorded in it."""
    assert attempt.failure
    details["failure"] = attrs.asdict(attempt.failure)
    return replace(row, failures=attempt.number, details=jsontext.dump(details))


def lease_of(inbound: InboundMessage) -> Lease:
    assert inbound.lease
    return inbound.lease
