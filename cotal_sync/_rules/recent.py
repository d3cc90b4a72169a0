"""A bounded memory of keys, for dedupe."""

from __future__ import annotations

from collections.abc import Hashable

CAPACITY = 8192


class Recent:
    """Remembers at least the last ``capacity`` keys, and at most twice as many."""

    def __init__(self, capacity: int = CAPACITY) -> None:
        self._capacity = capacity
        self._newer: set[Hashable] = set()
        self._older: set[Hashable] = set()

    def add(self, key: Hashable) -> None:
        self._newer.add(key)
        if len(self._newer) >= self._capacity:
            self._older, self._newer = self._newer, set()

    def __contains__(self, key: Hashable) -> bool:
        return key in self._newer or key in self._older
