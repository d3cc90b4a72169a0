"""The live posts that a subscription holds back while it reads history."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Hashable, Iterator

from cotal_sync._engine.ports import MAX_QUEUED, MAX_QUEUED_BYTES
from cotal_sync._engine.receiving.attempts import dedupe_key
from cotal_sync._wire.jsontext import Json


def _source(envelope: Json) -> tuple[str, str]:
    """Posts are in order only for one sender on one channel."""
    return envelope["from"]["id"], envelope["channel"]


class HeldPosts:
    """Posts and their sizes, by their dedupe keys, in the order in which they came."""

    def __init__(self) -> None:
        self._posts: dict[Hashable, tuple[Json, int]] = {}
        self._bytes = 0
        #: How many there was no room for, which history has yet to give instead.
        self.left_out = 0

    def __len__(self) -> int:
        return len(self._posts)

    def __contains__(self, key: Hashable) -> bool:
        return key in self._posts

    def add(self, envelope: Json, size: int) -> None:
        # Once one has been left out, holding a later one would let it overtake that.
        if self.left_out or len(self._posts) >= MAX_QUEUED or self._bytes > MAX_QUEUED_BYTES:
            self.left_out += 1
        elif (key := dedupe_key(envelope)) not in self._posts:
            self._posts[key] = envelope, size
            self._bytes += size

    def envelope(self, key: Hashable) -> Json:
        return self._posts[key][0]

    def take(self, key: Hashable) -> tuple[Json, int]:
        envelope, size = self._posts.pop(key)
        self._bytes -= size
        return envelope, size

    def clear(self) -> None:
        self._posts.clear()
        self._bytes = 0

    def all_keys(self) -> list[Hashable]:
        return list(self._posts)

    def keys_with_id(self) -> set[Hashable]:
        """Those of the posts that can be recognised in history."""
        return {key for key, (envelope, _) in self._posts.items() if envelope["id"]}

    def by_source(self) -> dict[tuple[str, str], deque[Hashable]]:
        """The keys as ``before`` needs them. It uses them up, so that a page takes one pass."""
        keys: dict[tuple[str, str], deque[Hashable]] = defaultdict(deque)
        for key, (envelope, _) in self._posts.items():
            keys[_source(envelope)].append(key)
        return keys

    def before(
        self, envelope: Json, by_source: dict[tuple[str, str], deque[Hashable]]
    ) -> Iterator[Hashable]:
        """The keys of the posts that came before this one, from its sender on its channel."""
        key = dedupe_key(envelope)
        earlier = by_source[_source(envelope)]
        while key in self._posts and earlier and (first := earlier.popleft()) != key:
            if first in self._posts:
                yield first
