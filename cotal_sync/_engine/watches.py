"""Reads a bucket once, or keeps a watch on it, which is replaced with no gap in what it gives."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from time import monotonic
from typing import TypeVar

from cotal_sync._engine.connection import provision
from cotal_sync._engine.context import Context
from cotal_sync._nats import batches, jetstream, subjects
from cotal_sync._nats.connection import Connection
from cotal_sync._nats.watch import BucketWatch, Entry
from cotal_sync._wire.jsontext import Json
from cotal_sync.errors import BrokerError, NotConnectedError

T = TypeVar("T")


async def read_bucket(
    ctx: Context, conn: Connection, kind: str, decode: Callable[[str, bytes], T | None]
) -> tuple[dict[str, tuple[T, float]], Json | None]:
    """Each key's value and when it was stored, and the bucket's description.

    On an open mesh, a bucket that nobody has created yet is empty, and has no description.
    """
    stream = ctx.space.bucket_stream(kind)
    prefix = ctx.space.key_subject(kind, "")
    try:
        return await batches.read_current_bucket(conn, stream, prefix, decode)
    except BrokerError as error:
        may_be_absent = jetstream.has_code(error, jetstream.NO_RESPONDERS) and not ctx.authed
        if may_be_absent and await jetstream.find(conn, subjects.stream_info(stream)) is None:
            return {}, None
        raise


def _is_empty(watch: BucketWatch, info: Json) -> bool:
    """Whether a bucket is empty, and not just the replica that the watch was put on."""
    return watch.found_nothing and not jetstream.is_behind(info, reached=0)


class BucketWatches:
    """The watches on one bucket: the current one, and any being made or ended."""

    def __init__(self, ctx: Context, kind: str, on_entry: Callable[[Entry], None]) -> None:
        self._ctx = ctx
        self._kind = kind
        self._on_entry = on_entry
        self.current: BucketWatch | None = None
        #: When the bucket under the current watch was created.
        self.created: str | None = None
        #: When the newest watch was begun, in ms, by the broker's clock and by the monotonic clock.
        self.begun = 0.0, 0.0
        #: The revision and the time of the newest entry that any watch has delivered.
        self._reached = 0, 0.0
        self._live: set[BucketWatch] = set()
        self._retiring: set[asyncio.Task[None]] = set()
        #: The connection on which watches may be made. It is None once they have been retired.
        self._conn: Connection | None = None
        self._one_at_a_time = asyncio.Lock()

    def use(self, conn: Connection) -> None:
        """Move to a new connection, and forget the old connection's watches. No watch is made."""
        self._conn = conn
        self.current = None
        self._live = set()

    async def replace(self, conn: Connection) -> bool:
        """Bind a new watch, and only then end the old one. Returns whether the bucket is empty."""
        async with self._one_at_a_time:
            info = await provision.open_bucket(self._ctx, conn, self._kind)
            return _is_empty(await self._install(conn, info), info)

    async def catch_up(self, conn: Connection) -> bool:
        """Have a watch deliver everything that is in the bucket. Returns whether that is empty."""
        while True:
            info = await provision.open_bucket(self._ctx, conn, self._kind)
            async with self._one_at_a_time:
                watch = self.current
                if watch is None or conn is not self._conn or info["created"] != self.created:
                    watch = await self._install(conn, info)
            await watch.catch_up(info["state"])
            if watch is self.current:
                return _is_empty(watch, info)

    def is_news(self, entry: Entry) -> bool:
        """Whether an entry is newer than all earlier ones. A new watch may be on a lagging replica.

        Every watch delivers in order of revision, so an older entry has been seen or superseded.
        """
        revision, stored = self._reached
        # Revisions start again in a bucket that has been wiped, but times do not.
        if entry.revision <= revision and entry.stored <= stored:
            return False
        self._reached = entry.revision, entry.stored
        return True

    async def retire(self) -> None:
        """End every watch, before the connection is closed on purpose."""
        if conn := self._conn:
            for watch in list(self._live):
                self._retire(conn, watch)
        self._conn = self.current = None
        if self._retiring:
            await asyncio.wait(self._retiring)

    async def _install(self, conn: Connection, info: Json) -> BucketWatch:
        self._check_in_use(conn)
        self.begun = jetstream.read_time(info["ts"]) * 1000, monotonic() * 1000
        if info["created"] != self.created:
            self._reached = 0, 0.0
        ctx = self._ctx
        stream = ctx.space.bucket_stream(self._kind)
        prefix = ctx.space.key_subject(self._kind, "")
        watch = BucketWatch(conn, stream, prefix, self._on_entry, ctx.exclusions(), ctx.warning)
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
        return watch

    def _check_in_use(self, conn: Connection) -> None:
        if conn is not self._conn:
            raise NotConnectedError("the connection is being closed")

    def _retire(self, conn: Connection, watch: BucketWatch) -> None:
        if watch in self._live:
            self._live.remove(watch)
            watch.silence()
            task = conn.scope.spawn(watch.retire())
            self._retiring.add(task)
            task.add_done_callback(self._retiring.discard)
