"""Whether a shared inbox's unacknowledged DMs are all accounted for.

The broker gives their number, and not which they are. So they are accounted for when as many DMs
are known to have been unacknowledged at the moment of that count. One that was held only before
it does not qualify: it could make up for another, which nobody knows of.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Mapping
from typing import NamedTuple

#: More than are made while a report is on its way.
_KEPT = 256


class _Count(NamedTuple):
    """One count of the broker's, and the part of it that this process explains."""

    at: float
    unacknowledged: int
    seqs: range
    ours: frozenset[int]

    def is_explained(self, held_elsewhere: Mapping[int, float]) -> bool:
        theirs = {seq for seq, at in held_elsewhere.items() if at >= self.at and seq in self.seqs}
        return len(self.ours | theirs) >= self.unacknowledged


class AckCounts:
    """A series of counts. They are kept, as the siblings' reports come a second or two later."""

    def __init__(self) -> None:
        self._counts: deque[_Count] = deque(maxlen=_KEPT)
        self._last_report: Mapping[int, float] = {}
        self.first_at = math.inf

    def add(self, at: float, unacknowledged: int, seqs: range, ours: set[int]) -> None:
        """``seqs`` spans the DMs that were counted, and ``ours`` are those held here."""
        self.first_at = min(self.first_at, at)
        within = frozenset(seq for seq in ours if seq in seqs)
        self._counts.append(_Count(at, unacknowledged, seqs, within))

    def is_any_explained(self, held_elsewhere: Mapping[int, float]) -> bool:
        """``held_elsewhere`` gives the last time at which a sibling had each DM unacknowledged."""
        is_news = held_elsewhere is not self._last_report
        self._last_report = held_elsewhere
        counts = self._counts if is_news else [self._counts[-1]]
        return any(count.is_explained(held_elsewhere) for count in counts)
