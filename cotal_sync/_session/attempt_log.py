"""Counts the attempts at a message across processes and crashes, in the store.

Only a message with earlier deliveries that this process cannot account for is recorded, so the
usual message costs nothing. A store that fails costs only accuracy, and health reports it.
"""

from __future__ import annotations

import contextlib
import hashlib
from collections.abc import Iterable

from cotal_sync import _engine
from cotal_sync._rules.retrying import (
    OTHER_ATTEMPTS,
    AttemptRecord,
    earlier_attempts,
    kills_its_process,
)
from cotal_sync._store import failed
from cotal_sync._store.store import Store
from cotal_sync.errors import StoreError

#: A poll that just misses a message, or a loop that ends at one, should not touch the disk.
_FREE_DELIVERIES = 2


def begin(store: Store, attempt: _engine.DeliveryAttempt) -> bool:
    """Correct the attempt's number, and record its start. False if it must not be run."""
    limit = attempt.limit
    return limit is None or _begin(store, attempt, attempt.number - 1, limit)


def begin_receive(store: Store, attempt: _engine.DeliveryAttempt) -> bool:
    """The same for a message that ``receive`` is about to give out.

    An attempt that never ends may be a loop's ``break`` as well as its exception or a crash. So
    even a question is given the larger number of those.
    """
    lease = attempt.inbound.lease
    # With no record to go by, the engine takes each unexplained delivery of a task for a failure.
    guessed = attempt.unexplained if attempt.inbound.kind == "anycast" else 0
    if lease is None or (lease.metadata.deliveries <= _FREE_DELIVERIES and not guessed):
        return True
    return _begin(store, attempt, attempt.number - 1 - guessed, OTHER_ATTEMPTS)


def _begin(store: Store, attempt: _engine.DeliveryAttempt, failures: int, limit: int) -> bool:
    allowed = _judge(attempt, failures, limit, AttemptRecord())
    with contextlib.suppress(StoreError), store.transaction() as tx:
        key = key_of(attempt)
        allowed = _judge(attempt, failures, limit, AttemptRecord(*failed.read_attempts(tx, key)))
        if allowed:
            failed.write_attempts(tx, key, attempt.number, unfinished=True)
        attempt.recorded = True
    return allowed


def end(store: Store, attempt: _engine.DeliveryAttempt, *, handled: bool) -> None:
    with contextlib.suppress(StoreError), store.transaction() as tx:
        if handled:
            failed.forget_attempts(tx, [key_of(attempt)])
        else:
            failed.write_attempts(tx, key_of(attempt), attempt.number)


def note_hand_backs(store: Store, attempts: Iterable[_engine.DeliveryAttempt]) -> None:
    """Call this before the broker hears of them, or the next holder may take one for a crash."""
    with contextlib.suppress(StoreError), store.transaction() as tx:
        for attempt in attempts:
            attempt.recorded = False
            failed.write_attempts(tx, key_of(attempt), attempt.number - 1, hand_backs=1)


def key_of(attempt: _engine.DeliveryAttempt) -> str:
    inbound = attempt.inbound
    assert inbound.lease
    metadata = inbound.lease.metadata
    # Each of a post's handlers has attempts of its own.
    handler = attempt.pool.handler.name if attempt.pool and inbound.kind == "channel" else ""
    facts = inbound.kind, metadata.seq, metadata.stored_ns, inbound.envelope["id"], handler
    return hashlib.sha256(ascii(facts).encode()).hexdigest()


def _judge(
    attempt: _engine.DeliveryAttempt, failures: int, limit: int, record: AttemptRecord
) -> bool:
    task = attempt.inbound.kind == "anycast"
    earlier = earlier_attempts(failures, attempt.unexplained, record, task=task)
    refused = kills_its_process(earlier, limit, record, attempt.lapses)
    attempt.number = earlier if refused else earlier + 1
    return not refused
