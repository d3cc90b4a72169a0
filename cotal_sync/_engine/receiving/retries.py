"""What one process remembers of the DMs or tasks that it has returned to the broker."""

from __future__ import annotations

import math
from time import monotonic
from typing import NamedTuple

from cotal_sync._engine.receiving.attempts import DeliveryAttempt
from cotal_sync._engine.receiving.consumer import Lease
from cotal_sync._engine.receiving.store_queue import StoredLease
from cotal_sync._rules.receiving import CAPACITY

_MAX_WAITING = 1000
_MAX_WAITING_BYTES = 64 * 1024 * 1024
# A retry that has been due for this many seconds has gone to another process.
_GONE_AFTER = 60.0

#: A message's sequence and its time, since a stream that is made anew repeats sequences.
_Key = tuple[int, int]


class _Waiting(NamedTuple):
    """A failed attempt whose message waits in the broker."""

    attempt: DeliveryAttempt
    #: When the broker delivers the message again.
    due: float


class Retries:
    """Counts of failures and hand-backs by message, and the failed attempts that await a retry."""

    def __init__(self) -> None:
        self.failures: dict[_Key, int] = {}
        self._hand_backs: dict[_Key, int] = {}
        self.waiting: dict[_Key, _Waiting] = {}
        self._waiting_bytes = 0
        #: The broker delivers due retries before anything new. So those that were due when the
        #: latest new message came, and have not come here, have gone to another process.
        self._new_message_at = -math.inf

    def earlier(self, lease: Lease) -> tuple[int, int]:
        """The message's known failures, and its earlier deliveries that we have not seen end."""
        key = _key(lease)
        stored = lease.row.failures if isinstance(lease, StoredLease) else 0
        failures = max(stored, self.failures.get(key, 0))
        known = failures + self._hand_backs.get(key, 0)
        return failures, max(0, lease.metadata.deliveries - 1 - known)

    def was_handed_back(self, lease: Lease) -> bool:
        return _key(lease) in self._hand_backs

    def handed_back(self, lease: Lease) -> None:
        key = _key(lease)
        _remember(self._hand_backs, key, self._hand_backs.get(key, 0) + 1)

    def add(self, attempt: DeliveryAttempt, delay: float) -> None:
        assert attempt.inbound.lease
        key = _key(attempt.inbound.lease)
        _remember(self.failures, key, attempt.number)
        self._take(key)
        self.waiting[key] = _Waiting(attempt, monotonic() + delay)
        self._waiting_bytes += attempt.inbound.size
        while self.waiting and self._should_forget_oldest():
            self._take(next(iter(self.waiting)))

    def note_delivery(self, lease: Lease) -> None:
        self._take(_key(lease))
        if lease.metadata.deliveries == 1:
            self._new_message_at = lease.received_at

    def work_ahead(self) -> list[float]:
        """The seconds that each waiting retry will take, going by its last attempt."""
        since = self._new_message_at
        return [each.attempt.seconds for each in self.waiting.values() if each.due > since]

    def forget(self, lease: Lease) -> None:
        self.failures.pop(_key(lease), None)

    def take_all(self) -> list[DeliveryAttempt]:
        attempts = [each.attempt for each in self.waiting.values()]
        self.waiting.clear()
        self._waiting_bytes = 0
        return attempts

    def _should_forget_oldest(self) -> bool:
        due = next(iter(self.waiting.values())).due
        too_many = len(self.waiting) > _MAX_WAITING or self._waiting_bytes > _MAX_WAITING_BYTES
        return too_many or monotonic() - due > _GONE_AFTER

    def _take(self, key: _Key) -> None:
        if taken := self.waiting.pop(key, None):
            self._waiting_bytes -= taken.attempt.inbound.size


def _key(lease: Lease) -> _Key:
    return lease.metadata.seq, lease.metadata.stored_ns


def _remember(counts: dict[_Key, int], key: _Key, count: int) -> None:
    counts.pop(key, None)
    counts[key] = count
    if len(counts) > CAPACITY:  # Other processes have dealt with the oldest by now.
        del counts[next(iter(counts))]
