"""Whether a shared inbox's unacknowledged DMs are all accounted for.

The broker gives their number, and not which they are. So they are accounted for when as many DMs
are known to have been unacknowledged at the moment of that count. One that was held only before
it does not qualify: it could make up for another, which nobody knows of.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Mapping
from typing import NamedTuple

#: More than are made while a report is on its way.
_KEPT = 256


class Count(NamedTuple):
    """One count of the broker's, and the DMs in it that this process held."""

    #: The broker counted between these two times.
    asked_at: float
    at: float
    unacknowledged: int
    #: From the oldest unacknowledged DM to the newest that had been delivered.
    seqs: range
    ours: frozenset[int]

    @property
    def last_seq(self) -> int:
        return self.seqs.stop - 1

    def is_explained(self, held_elsewhere: Mapping[int, float]) -> bool:
        theirs = {seq for seq, at in held_elsewhere.items() if at >= self.at and seq in self.seqs}
        return len(self.ours | theirs) >= self.unacknowledged


class AckCounts:
    """An inbox's latest counts. They are kept, as the siblings' reports come a second later."""

    def __init__(self) -> None:
        #: The newest count that has been accounted for.
        self.explained: Count | None = None
        self._open: deque[Count] = deque(maxlen=_KEPT)
        self._last_report: Mapping[int, float] = {}

    def add(
        self, asked_at: float, at: float, unacknowledged: int, seqs: range, ours: set[int]
    ) -> None:
        held = frozenset(seq for seq in ours if seq in seqs)
        count = Count(asked_at, at, unacknowledged, seqs, held)
        if count.is_explained({}):
            self.explained = count
            self._open.clear()
        else:
            self._open.append(count)

    def report(self, held_elsewhere: Mapping[int, float]) -> None:
        """Take in the last time at which a sibling had each DM unacknowledged."""
        if held_elsewhere is self._last_report:
            return
        self._last_report = held_elsewhere
        later: deque[Count] = deque(maxlen=_KEPT)
        for count in reversed(self._open):
            if count.is_explained(held_elsewhere):
                self.explained = count
                break
            later.appendleft(count)
        self._open = later

    def covering(self, seq: int) -> Count | None:
        """A count that has been accounted for, and that takes in every DM up to this one."""
        count = self.explained
        return count if count and count.last_seq >= seq else None
