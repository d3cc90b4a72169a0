"""Counts the attempts at a message across processes and crashes, and refuses one too many.

Only a message with earlier deliveries that this process cannot account for is recorded, so the
usual message costs nothing. If the store fails, the count may be too low, and health() says so.
"""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Sequence
from time import monotonic
from typing import TypeVar

from cotal_sync._engine import STORE_TIMEOUT, DeliveryAttempt, Failure
from cotal_sync._rules import retrying
from cotal_sync._rules.retrying import AttemptRecord
from cotal_sync._store import failed
from cotal_sync._store.store import Store, Transaction
from cotal_sync.delivery import NEVER_SETTLED
from cotal_sync.errors import StoreError

T = TypeVar("T")

#: How many deliveries of a message to ``receive`` go unrecorded. A second delivery is routine, as
#: after a ``break`` out of ``deliveries()``, and should cost no disk write.
_FREE_DELIVERIES = 2

CRASHED = Failure(
    "the last attempt never ended: its process died, or lost its connection or lease",
    "the handler's process died or hung",
    final="crashed",
)
_REPLY_LOOP = Failure(
    "it was not handled, since it is one of a long chain of replies to replies; have one of the "
    "two handlers return without a reply() when message.reply_to is set",
    "the handlers keep replying to each other",
    final="reply-loop",
)


def begin(store: Store, attempt: DeliveryAttempt) -> Failure | None:
    """Correct the attempt's number, and record its start. Returns why it must not run, if so."""
    inbound = attempt.inbound
    # A retry from the failed list has no key, and runs however long its chain of replies is.
    if inbound.key and "replyTo" in inbound.envelope and retrying.is_reply_loop(inbound.envelope):
        return _REPLY_LOOP
    if not attempt.unexplained or attempt.limit is None:
        return None
    return None if _begin(store, attempt, attempt.number - 1, attempt.limit) else CRASHED


def begin_receive(store: Store, attempt: DeliveryAttempt) -> Failure | None:
    """Like ``begin``, for a message that ``receive`` is about to return.

    Here an attempt that never ends may be a harmless ``break`` out of the application's loop, and
    not an exception or a crash. So a question gets the higher limit of other messages.
    """
    inbound = attempt.inbound
    if retrying.is_reply_loop(inbound.envelope):
        return _REPLY_LOOP
    # With no record to go by, the engine takes each unexplained delivery of a task for a failure.
    guessed = attempt.unexplained if inbound.kind == "anycast" else 0
    if not inbound.lease or (inbound.lease.metadata.deliveries <= _FREE_DELIVERIES and not guessed):
        return None
    failures = attempt.number - 1 - guessed
    return None if _begin(store, attempt, failures, retrying.OTHER_ATTEMPTS) else NEVER_SETTLED


def _begin(store: Store, attempt: DeliveryAttempt, failures: int, limit: int) -> bool:
    key = key_of(attempt)
    is_task = attempt.inbound.kind == "anycast"
    # Only the first read is used, so that a transaction which runs again does not count itself.
    records: list[AttemptRecord] = []

    def judge(record: AttemptRecord) -> tuple[int, bool]:
        earlier = retrying.earlier_attempts(failures, attempt.unexplained, record, task=is_task)
        allowed = not retrying.kills_its_process(earlier, limit, record, attempt.lapses)
        return earlier + allowed, allowed

    def record_start(tx: Transaction) -> tuple[int, bool]:
        records.append(AttemptRecord(*failed.read_attempts(tx, key)))
        number, allowed = judge(records[0])
        if allowed:
            failed.write_attempts(tx, key, number, unfinished=True)
        return number, allowed

    judgement = _try_write(store, record_start)
    attempt.recorded = judgement is not None
    attempt.number, allowed = judgement or judge(AttemptRecord())
    return allowed


def end(store: Store, attempt: DeliveryAttempt, *, handled: bool) -> None:
    key = key_of(attempt)
    if handled:
        _try_write(store, lambda tx: failed.forget_attempts(tx, [key]))
    else:
        _try_write(store, lambda tx: failed.write_attempts(tx, key, attempt.number))


def note_hand_backs(store: Store, attempts: Sequence[DeliveryAttempt]) -> None:
    """Record planned naks. Call it before sending them, or the next holder may count a crash."""

    def record(tx: Transaction) -> None:
        for attempt in attempts:
            attempt.recorded = False
            failed.write_attempts(tx, key_of(attempt), attempt.number - 1, hand_backs=1)

    _try_write(store, record)


def _try_write(store: Store, work: Callable[[Transaction], T]) -> T | None:
    try:
        return store.write(work, monotonic() + STORE_TIMEOUT)
    except StoreError:
        return None


def key_of(attempt: DeliveryAttempt) -> str:
    inbound = attempt.inbound
    assert inbound.lease
    metadata = inbound.lease.metadata
    # Each of a post's handlers has attempts of its own.
    handler = attempt.pool.handler.name if attempt.pool and inbound.kind == "channel" else ""
    facts = inbound.kind, metadata.seq, metadata.stored_ns, inbound.envelope["id"], handler
    return hashlib.sha256(ascii(facts).encode()).hexdigest()
