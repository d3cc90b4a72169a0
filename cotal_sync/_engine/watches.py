"""Keeps one watch on a bucket, and replaces it with no gap in what is delivered."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from time import monotonic

from cotal_sync._engine.connection import provision
from cotal_sync._engine.context import Context
from cotal_sync._nats import jetstream
from cotal_sync._nats.connection import Connection
from cotal_sync._nats.watch import BucketWatch, Entry
from cotal_sync._wire.jsontext import Json
from cotal_sync.errors import CotalError, NotConnectedError

_MAX_KEYS = 16_384


class BucketWatches:
    """The watches on one bucket: the current one, and any being made or ended."""

    def __init__(self, ctx: Context, kind: str, on_entry: Callable[[Entry], None]) -> None:
        self._ctx = ctx
        self._kind = kind
        self._on_entry = on_entry
        self.current: BucketWatch | None = None
        #: When the bucket under the current watch was created.
        self.created: str | None = None
        #: Whether the leader of a replicated bucket had any entries when it was last asked.
        self._has_entries = False
        #: When the newest watch was begun, in ms, by the broker's clock and by the monotonic clock.
        self.begun = 0.0, 0.0
        #: The newest entry that any watch has delivered of each key: its revision and its time.
        self._newest: dict[str, tuple[int, float]] = {}
        self._failure: CotalError | None = None
        self._live: set[BucketWatch] = set()
        self._retiring: set[asyncio.Task[None]] = set()
        #: The connection on which watches may be made. It is None once they have been retired.
        self._conn: Connection | None = None
        self._one_at_a_time = asyncio.Lock()

    @property
    def failure(self) -> CotalError | None:
        """Why the latest attempt to bind a watch failed, until a watch is bound or delivers."""
        return self._failure or (self.current.failure if self.current else None)

    def use(self, conn: Connection) -> None:
        """Move to a new connection, and forget the old connection's watches. No watch is made."""
        self._conn = conn
        self._failure = None
        self.current = None
        self._live = set()

    async def replace(self, conn: Connection) -> BucketWatch:
        """Bind a new watch, and only then end the old one."""
        async with self._one_at_a_time:
            try:
                return await self._install(conn, await self._describe(conn))
            except CotalError as error:
                if conn is self._conn:
                    self._failure = error
                raise

    async def _describe(self, conn: Connection) -> Json:
        info = await provision.open_bucket(self._ctx, conn, self._kind)
        self._has_entries = jetstream.is_behind(info, reached=0)
        return info

    def is_empty(self, watch: BucketWatch) -> bool:
        """Whether the bucket is empty, and not just the replica that the watch was put on."""
        return watch.found_nothing and not self._has_entries

    async def _install(self, conn: Connection, info: Json) -> BucketWatch:
        self._check_in_use(conn)
        self.begun = jetstream.read_time(info["ts"]) * 1000, monotonic() * 1000
        if info["created"] != self.created:
            self._newest.clear()
        ctx = self._ctx
        stream = ctx.space.bucket_stream(self._kind)
        prefix = ctx.space.key_subject(self._kind, "")
        watch = BucketWatch(conn, stream, prefix, self._deliver, ctx.exclusions(), ctx.warning)
        self._live.add(watch)
        try:
            await watch.start()
            self._check_in_use(conn)
        except BaseException:
            self._retire(conn, watch)
            raise
        if self.current:
            self._retire(conn, self.current)
        self.current = watch
        self.created = info["created"]
        self._failure = None
        return watch

    def _deliver(self, entry: Entry) -> None:
        # The old watch is delivering again, so a failure to replace it no longer matters.
        self._failure = None
        if not self.is_superseded(entry):
            self._newest.pop(entry.key, None)
            self._newest[entry.key] = entry.revision, entry.stored
            if len(self._newest) > _MAX_KEYS:
                self._newest = dict(list(self._newest.items())[_MAX_KEYS // 4 :])
        self._on_entry(entry)

    def is_superseded(self, entry: Entry) -> bool:
        """Whether a newer entry of its key came first. A new watch may be on a lagging replica."""
        revision, stored = self._newest.get(entry.key, (0, 0.0))
        # Revisions start again in a bucket that has been wiped, but times do not.
        return entry.revision < revision and entry.stored <= stored

    def _check_in_use(self, conn: Connection) -> None:
        if conn is not self._conn:
            raise NotConnectedError("the connection is being closed")

    async def catch_up(self, conn: Connection) -> BucketWatch:
        """Return the watch, once it has delivered everything that is in the bucket now."""
        while True:
            info = await self._describe(conn)
            async with self._one_at_a_time:
                self._check_in_use(conn)
                watch = self.current
                if watch is None or info["created"] != self.created:
                    watch = await self._install(conn, info)
            await watch.catch_up(info["state"])
            if watch is self.current:
                return watch

    async def retire(self) -> None:
        """End every watch, before the connection is closed on purpose."""
        if conn := self._conn:
            for watch in list(self._live):
                self._retire(conn, watch)
        self._conn = self.current = None
        if self._retiring:
            await asyncio.wait(self._retiring)

    def _retire(self, conn: Connection, watch: BucketWatch) -> None:
        if watch in self._live:
            self._live.remove(watch)
            watch.silence()
            task = conn.scope.spawn(watch.retire())
            self._retiring.add(task)
            task.add_done_callback(self._retiring.discard)
