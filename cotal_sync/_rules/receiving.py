"""What a receiver remembers: the ids it has handled, its speed, and how far it has got."""

from __future__ import annotations

from collections.abc import Hashable

CAPACITY = 8192


class RecentIds:
    """A set that remembers at least its last ``capacity`` keys, and at most twice as many."""

    def __init__(self, capacity: int = CAPACITY) -> None:
        self._capacity = capacity
        self._newer: set[Hashable] = set()
        self._older: set[Hashable] = set()

    def add(self, key: Hashable) -> None:
        self._newer.add(key)
        if len(self._newer) >= self._capacity:
            self._older = self._newer
            self._newer = set()

    def __contains__(self, key: Hashable) -> bool:
        return key in self._newer or key in self._older


MAX_AHEAD = 512
#: Seconds of work to keep queued. Anything more stays in the broker for other processes.
_HORIZON = 0.05


class PrefetchWindow:
    """The number of messages to hold ahead of a handler, given how fast it has been."""

    def __init__(self) -> None:
        self._seconds = 0.0
        self._samples = 0

    def record(self, seconds: float) -> None:
        self._samples += 1
        self._seconds += (seconds - self._seconds) / (8 if self._samples > 8 else self._samples)

    def window(self, threads: int) -> int:
        """How many messages to hold, running ones included. It grows by one for each timed call."""
        fits = int(threads * _HORIZON / (self._seconds + 1e-6))
        return threads + min(fits, self._samples, MAX_AHEAD)


class AckFloor:
    """The stream sequence from which a lost inbox must start again so that it misses nothing.

    It combines the broker's last report with what we have seen since. Our own record is exact only
    while we see every delivery. One that went to a sibling or a dead connection leaves a gap in the
    numbering. The floor then stays where it was (*pinned*) until the broker reports again.

    For example, deliveries 1 and 2 bring sequences 10 and 14, and we acknowledge 10, so ``start``
    is 14. The next to come is delivery 4, with sequence 20. Delivery 3 went elsewhere, and may
    still be unacknowledged, so ``start`` stays at 14 even after we have acknowledged 14 and 20.
    """

    def __init__(self, start: int) -> None:
        self._confirmed = start
        self._next = start
        self._unsettled: set[int] = set()
        self.last_delivery = 0
        self._pinned: int | None = None

    @property
    def start(self) -> int:
        own = min(self._unsettled, default=self._next) if self._pinned is None else self._pinned
        return max(self._confirmed, own)

    @property
    def last_seq(self) -> int:
        """The highest sequence that we know to have been delivered."""
        return max(self._next, self._confirmed) - 1

    @property
    def unsettled(self) -> int:
        """How many of the messages that have reached us are still unacknowledged."""
        return len(self._unsettled)

    def saw_all(self, last_delivery: int) -> bool:
        """Whether every delivery since the inbox was last empty has come to us."""
        return self._pinned is None and self.last_delivery >= last_delivery

    def missed(self, last_seq: int, last_delivery: int) -> range:
        """The sequences that the broker's latest deliveries may have had, if we never saw them."""
        return range(self._next, last_seq + 1) if last_delivery > self.last_delivery else range(0)

    def delivered(self, seq: int, delivery: int) -> None:
        if delivery != self.last_delivery + 1 and self._pinned is None:
            self._pinned = self.start
        self.last_delivery = delivery
        self._unsettled.add(seq)
        if seq >= self._next:
            self._next = seq + 1

    def settled(self, seq: int) -> None:
        self._unsettled.discard(seq)

    def reported(self, ack_floor: int, last_delivery: int, unacknowledged: int) -> None:
        self._confirmed = max(self._confirmed, ack_floor + 1)
        self._unsettled = {seq for seq in self._unsettled if seq > ack_floor}
        if not unacknowledged and last_delivery >= self.last_delivery:
            self._pinned = None
            self.last_delivery = last_delivery
            self._unsettled.clear()
