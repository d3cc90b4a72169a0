"""The live posts that a subscription holds back while it reads history."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Hashable, Iterator

from msgspec import Struct
from msgspec.structs import replace

from cotal_sync._engine.ports import MAX_QUEUED, MAX_QUEUED_BYTES
from cotal_sync._engine.receiving.attempts import dedupe_key
from cotal_sync._wire.jsontext import Json


def _source(envelope: Json) -> tuple[str, str]:
    """Posts are in order only for one sender on one channel."""
    return envelope["from"]["id"], envelope["channel"]


class _Held(Struct, frozen=True):
    envelope: Json
    size: int
    #: The number of the oldest connection that has delivered the post.
    connection: int


class HeldPosts:
    """Posts and their sizes, by their dedupe keys, in the order in which they were sent.

    That is the order in which they came on each connection. An old connection that was held up can
    bring earlier posts after a new one has brought later ones, so an older connection's go first.
    """

    def __init__(self) -> None:
        self._posts: dict[Hashable, _Held] = {}
        self._bytes = 0
        #: How many posts did not fit, and must be read from history instead.
        self.left_out = 0

    def __len__(self) -> int:
        return len(self._posts)

    def __contains__(self, key: Hashable) -> bool:
        return key in self._posts

    def add(self, envelope: Json, size: int, connection: int) -> None:
        key = dedupe_key(envelope)
        # Once a post has been left out, a later post that was held would overtake it.
        if self.left_out or len(self._posts) >= MAX_QUEUED or self._bytes > MAX_QUEUED_BYTES:
            self.left_out += 1
        elif key not in self._posts:
            self._posts[key] = _Held(envelope, size, connection)
            self._bytes += size
        elif connection < self._posts[key].connection:
            self._posts[key] = replace(self._posts.pop(key), connection=connection)

    def envelope(self, key: Hashable) -> Json:
        return self._posts[key].envelope

    def take(self, key: Hashable) -> tuple[Json, int]:
        post = self._posts.pop(key)
        self._bytes -= post.size
        return post.envelope, post.size

    def clear(self) -> None:
        self._posts.clear()
        self._bytes = 0

    def all_keys(self) -> list[Hashable]:
        return sorted(self._posts, key=lambda key: self._posts[key].connection)

    def keys_with_id(self) -> set[Hashable]:
        """The keys of the posts that have an id, and so can be recognised in history."""
        return {key for key, held in self._posts.items() if held.envelope["id"]}

    def by_source(self) -> dict[tuple[str, str], deque[Hashable]]:
        """The keys by sender and channel. ``before`` consumes them, so a page takes one pass."""
        keys: dict[tuple[str, str], deque[Hashable]] = defaultdict(deque)
        for key in self.all_keys():
            keys[_source(self.envelope(key))].append(key)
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
