"""Messages on their way to the application, and the two ways there: handlers and ``receive``."""

from __future__ import annotations

import copy
import hashlib
from collections.abc import Callable, Hashable, Iterable
from time import monotonic
from typing import Any

from msgspec import Struct, field

from cotal_sync._engine.context import Context
from cotal_sync._engine.ports import MAX_QUEUED_BYTES, Failure, Handler, Outcome, WorkQueue
from cotal_sync._engine.receiving.leases import Lease
from cotal_sync._nats.scope import Timer
from cotal_sync._rules.receiving import PrefetchWindow
from cotal_sync._rules.retrying import OTHER_ATTEMPTS, QUESTION_ATTEMPTS, has_asker
from cotal_sync._wire import jsontext
from cotal_sync._wire.jsontext import Json
from cotal_sync.errors import CotalError, CotalTimeoutError
from cotal_sync.types import FailureReason, HandlerKind

# For this long after a receive() call, the application counts as one that polls.
_POLLING = 1.0
_LONGEST_KEY = 256
# How far a handler's queue may grow in search of work for an idle thread. The rest of the
# broker's window of 1,000 is left for answers and for other processes.
_MAX_LOOK_AHEAD = 700


def dedupe_key(envelope: Json) -> Hashable:
    """The key by which a repeat of a message is recognised.

    It includes the sender, so that no peer can suppress another's message by using its id. Messages
    with an empty id are all different.
    """
    if not envelope["id"]:
        return object()
    key = f"{envelope['from']['id']} {envelope['id']}"
    # Thousands of keys are remembered, and a peer chooses how long its ids are.
    return key if len(key) <= _LONGEST_KEY else hashlib.sha256(jsontext.dump(key)).digest()


class InboundMessage(Struct, eq=False, gc=False):
    """One message, however many copies of it have arrived."""

    kind: HandlerKind
    envelope: Json
    #: Its ``dedupe_key``, or None if it is not checked for repeats.
    key: Hashable
    size: int
    #: None if no verdict is sent for it, as for a live post.
    lease: Lease | None
    historical: bool = False
    #: A DM's or task's subject and body as they arrived. The application may change ``envelope``.
    frame: tuple[str, bytes] | None = None
    #: False if the message is known to have no turn's mark or note.
    may_be_marked: bool = True
    #: How many attempts at the message have not ended. A post has one for each of its handlers.
    open_attempts: int = 0
    #: For a post: whether any handler is done with it, and whether a stop or overflow skipped any.
    is_partly_done: bool = False
    is_missed: bool = False
    #: Whether the application has been given the message.
    seen: bool = False
    #: For a post, how many attempts by ``receive`` calls have failed.
    failures: int = 0
    #: How many of its ``with`` blocks were cut short by Ctrl-C or the end of ``deliveries()``.
    interruptions: int = 0


class Dispatcher:
    """The source of attempts, which also settles them.

    A *verdict* is an ack, a nak or a failure, and only an attempt's first verdict counts.
    """

    #: Whether a handler may still be given this dispatcher's attempts, and whether a verdict can
    #: still get to the broker. Any thread may ask.
    may_deliver = is_reachable = True

    def __init__(self, ctx: Context) -> None:
        self._ctx = ctx

    def ack(self, attempt: DeliveryAttempt) -> None:
        if not attempt.settled:
            attempt.settled = True
            self._ctx.counts["handled"] += 1
            self.complete(attempt.inbound)

    def nak(self, attempt: DeliveryAttempt, delay: float) -> None:
        if not attempt.settled:
            attempt.settled = True
            self._on_nak(attempt, delay)

    def fail(self, attempt: DeliveryAttempt, failure: Failure) -> None:
        if not attempt.settled:
            attempt.settled = True
            attempt.failure = failure
            self._on_failure(attempt, failure)

    def finished(self, attempt: DeliveryAttempt, failure: Failure | None, seconds: float) -> None:
        """The handler has returned, which acknowledges, or it has raised."""
        if pool := attempt.pool:
            pool.remove(attempt)
            pool.prefetch.record(seconds)
        if failure is None:
            self.ack(attempt)
        else:
            attempt.seconds = seconds
            self.fail(attempt, failure)

    def working(self, attempt: DeliveryAttempt) -> None:
        """Renew the attempt's lease now, if it has one."""

    def take_back(self, attempt: DeliveryAttempt) -> None:
        """The attempt never reached the application."""

    def complete(self, inbound: InboundMessage) -> None:
        """An attempt at this message has been acknowledged, or is in the failed list."""

    def _on_nak(self, attempt: DeliveryAttempt, delay: float) -> None:
        """The application has handed the message back, to get it again after the delay."""

    def _on_failure(self, attempt: DeliveryAttempt, failure: Failure) -> None:
        """The attempt has raised, or has called ``fail()``."""


class DeliveryAttempt(Struct, eq=False):
    """One delivery of a message to one handler, or to one ``receive`` call."""

    inbound: InboundMessage
    dispatcher: Dispatcher
    pool: HandlerPool | None
    #: A post's earlier failures, which the broker's count of deliveries does not include.
    failures: int = 0
    since: float = field(default_factory=monotonic)
    settled: bool = False
    #: Which attempt this is, from 1. A hand-back is no failure, so it keeps the number.
    number: int = 1
    #: Earlier deliveries that this process has not seen end. Each may have crashed a process.
    unexplained: int = 0
    #: For a task with such deliveries, how many ack waits fit into its age.
    lapses: float | None = None
    #: Whether the store lists this attempt as unfinished.
    recorded: bool = False
    #: Whether the asker has had an answer, or a report of the failure.
    answered: bool = False
    failure: Failure | None = None
    #: How long a failed attempt kept a handler's thread from other work.
    seconds: float = 0
    #: Why its message is going to the failed list.
    reason: FailureReason | None = None
    #: Attempts with the same key run one at a time, in order.
    order_key: Hashable = None
    #: The handler of an attempt that runs outside any pool.
    own_handler: Handler | None = None

    @property
    def handler(self) -> Handler | None:
        """None for a ``receive`` call."""
        return self.pool.handler if self.pool else self.own_handler

    @property
    def limit(self) -> int | None:
        """How many attempts the message gets."""
        max_attempts = self.pool.handler.max_attempts if self.pool else "auto"
        if max_attempts == "auto":
            return QUESTION_ATTEMPTS if has_asker(self.inbound.envelope) else OTHER_ATTEMPTS
        return max_attempts


class HandlerPool:
    """A handler, its threads, and the attempts that are queued for it or running."""

    def __init__(self, handler: Handler, queue: WorkQueue[DeliveryAttempt]) -> None:
        self.handler = handler
        self.queue = queue
        self.attempts: dict[DeliveryAttempt, None] = {}
        self.bytes = 0
        self.prefetch = PrefetchWindow()
        self.removed = False
        #: How many attempts have ended or been recalled. If this stands still, so does the queue.
        self.ended = 0
        self._per_order_key: dict[Hashable, int] = {}

    def room(self) -> int:
        """How many more messages to fetch for this handler."""
        threads = self.handler.threads
        queued = len(self.attempts)
        room = self.prefetch.window(threads) - queued
        if self._per_order_key and self.bytes < MAX_QUEUED_BYTES:
            # Messages that wait for an earlier one occupy no thread, so look past them for others.
            idle = threads - len(self._per_order_key)
            return max(room, min(idle, _MAX_LOOK_AHEAD - queued))
        return room

    def reserve(self, attempt: DeliveryAttempt) -> None:
        """Count an attempt that will be submitted after a delay."""
        self.attempts[attempt] = None
        self.bytes += attempt.inbound.size

    def submit(self, attempt: DeliveryAttempt) -> None:
        inbound = attempt.inbound
        if attempt not in self.attempts:
            self.attempts[attempt] = None
            self.bytes += inbound.size
        if inbound.lease:
            inbound.lease.max_hold = self.handler.max_hold
        if self.queue.threads > 1 and self.handler.ordered and attempt.order_key is None:
            key = attempt.order_key = _order_key(inbound.envelope)
            self._per_order_key[key] = self._per_order_key.get(key, 0) + 1
        self.queue.submit(attempt, attempt.order_key)

    def remove(self, attempt: DeliveryAttempt) -> None:
        del self.attempts[attempt]
        self.ended += 1
        self.bytes -= attempt.inbound.size
        if (key := attempt.order_key) is not None:
            attempt.order_key = None
            if left := self._per_order_key.pop(key) - 1:
                self._per_order_key[key] = left

    def recall(self) -> list[DeliveryAttempt]:
        """Take back the attempts that have not started, oldest first."""
        queued = set(self.queue.recall())
        attempts = [attempt for attempt in self.attempts if attempt in queued]
        for attempt in attempts:
            self.remove(attempt)
        return attempts

    def return_queued(self) -> None:
        """Return each attempt that has not started to its dispatcher.

        The dispatchers can differ, since a retry from the failed list has one of its own.
        """
        for attempt in self.recall():
            attempt.dispatcher.take_back(attempt)


def _order_key(envelope: Json) -> Hashable:
    context = envelope.get("contextId")
    return envelope["from"]["id"], context if type(context) is str and context else None


class PendingReceives:
    """The ``receive`` calls that are waiting, oldest first."""

    def __init__(self, ctx: Context, on_change: Callable[[], None]) -> None:
        self._on_change = on_change
        self.waiting: dict[Outcome, float] = {}
        self._last_call = -_POLLING
        #: Fires at the next deadline, or when the application stops counting as one that polls.
        self._timer = Timer(ctx.scope, self._expire)

    @property
    def polling(self) -> bool:
        return bool(self.waiting) or monotonic() - self._last_call < _POLLING

    def add(self, outcome: Outcome, deadline: float) -> None:
        self.waiting[outcome] = deadline
        self._timer.at(deadline)

    def give(self, attempt: DeliveryAttempt) -> bool:
        while self.waiting:
            outcome = next(iter(self.waiting))
            self.remove(outcome)
            if outcome.succeed(attempt):
                return True
        return False

    def remove(self, outcome: Any) -> None:
        if self.waiting.pop(outcome, None) is not None:
            self._last_call = monotonic()
            self._timer.after(_POLLING)
            self._on_change()

    def fail_all(self, error: CotalError) -> None:
        for outcome in list(self.waiting):
            self.remove(outcome)
            outcome.fail(copy.copy(error))

    def _expire(self) -> None:
        now = monotonic()
        for outcome, deadline in list(self.waiting.items()):
            if deadline <= now:
                self.remove(outcome)
                outcome.fail(CotalTimeoutError("no message arrived in time"))
            else:
                self._timer.at(deadline)
        if not self.polling:
            self._on_change()
        elif not self.waiting:
            self._timer.at(self._last_call + _POLLING)


class HandlerRegistry:
    """The handler pools of one endpoint, one for each registered handler."""

    def __init__(self, ctx: Context) -> None:
        self._ctx = ctx
        self._by_slot: dict[Hashable, HandlerPool] = {}
        #: Every pool, including those whose handler was removed while it was still running.
        self.all: list[HandlerPool] = []

    def of_kind(self, kind: HandlerKind) -> list[HandlerPool]:
        return [pool for pool in self._by_slot.values() if pool.handler.kind == kind]

    def update(self, handlers: Iterable[Handler]) -> list[HandlerPool]:
        """Set the handlers, and return the pools that have lost theirs.

        A handler that replaces another takes over its pool.
        """
        previous = self._by_slot
        self._by_slot = {}
        self.all = [pool for pool in self.all if pool.attempts or not pool.removed]
        for handler in handlers:
            pool = previous.pop(handler.slot, None)
            if pool is None:
                pool = HandlerPool(handler, self._ctx.host.handler_queue(handler.threads))
                self.all.append(pool)
            pool.handler = handler
            pool.queue.threads = handler.threads
            self._by_slot[handler.slot] = pool
        for pool in previous.values():
            pool.removed = True
            pool.queue.close()
        return list(previous.values())

    @property
    def load(self) -> int:
        return sum(len(pool.attempts) for pool in self.all)

    @property
    def oldest_age(self) -> float:
        now = monotonic()
        oldest = (next(iter(pool.attempts)) for pool in self.all if pool.attempts)
        return max((now - attempt.since for attempt in oldest), default=0.0)
