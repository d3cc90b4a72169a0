"""Who a name means, and when the roster is good enough to say that it means nobody."""

from __future__ import annotations

import asyncio
import copy
from collections.abc import Callable, Iterable

from cotal_sync._mesh.context import Context
from cotal_sync._mesh.presence_read import PresenceReader
from cotal_sync._mesh.presence_watch import PresenceWatch
from cotal_sync._mesh.roster_book import RosterBook
from cotal_sync._rules.roster import is_live
from cotal_sync._transport import jetstream
from cotal_sync._transport.connection import Connection
from cotal_sync._wire import names
from cotal_sync._wire.jsontext import Json
from cotal_sync._wire.names import quoted
from cotal_sync._wire.presence import read_presence
from cotal_sync.errors import AmbiguousPeerError, CotalError, UnknownPeerError

_SNAPSHOT_WAIT = 1.0
_LOOK_AGAIN = 0.25


class Directory:
    """Names come in folded."""

    def __init__(
        self, ctx: Context, book: RosterBook, watch: PresenceWatch, reader: PresenceReader
    ) -> None:
        self._ctx, self._book, self._watch, self._reader = ctx, book, watch, reader
        self._roster = book.roster
        self._own_id = ctx.identity.id

    def _is_following(self) -> bool:
        return self._book.watching and self._book.freshness.populated and bool(self._ctx.link.conn)

    def live_id(self, name: str) -> str | None:
        """The id, if a running watch shows exactly one live peer of that name."""
        if self._is_following():
            rows = self._roster.candidates(name, self._own_id)
            if len(rows) == 1 and is_live(rows[0]):
                return str(rows[0]["card"]["id"])
        return None

    def has_all(self, mentions: Iterable[str]) -> bool:
        return self._is_following() and not self._unknown(mentions)

    def _unknown(self, mentions: Iterable[str]) -> list[str]:
        own_name = names.fold(self._ctx.settings.name)
        return [name for name in mentions if name != own_name and not self._roster.has_name(name)]

    def resolve(self, name: str, doubt: CotalError | None) -> str:
        """``doubt`` is why the roster could not be refreshed, and then the reason for any miss."""
        rows = self._roster.candidates(name, self._own_id)
        if not rows:
            raise self._miss(name, doubt)
        if len(rows) > 1:
            ids = ", ".join(row["card"]["id"] for row in rows[:5])
            raise AmbiguousPeerError(
                f"{len(rows)} peers are called {quoted(name)}; address one by its id: {ids}",
                name=name,
                candidates=tuple(map(read_presence, rows)),
            )
        return str(rows[0]["card"]["id"])

    def check_mentions(self, mentions: Iterable[str], doubt: CotalError | None) -> None:
        if unknown := self._unknown(mentions):
            raise self._miss(unknown[0], doubt)

    def _miss(self, name: str, doubt: CotalError | None) -> CotalError:
        if doubt:
            return copy.copy(doubt)
        return UnknownPeerError(
            f"no other peer is called {quoted(name)}; check the roster, or wait for it",
            name=name,
        )

    async def refresh(self, name: str, mentions: set[str]) -> CotalError | None:
        """Wait until these names can be judged, or return why a miss proves nothing."""

        def all_known() -> bool:
            found = not name or self._roster.candidates(name, self._own_id)
            return bool(found) and not self._unknown(mentions)

        def all_live() -> bool:
            rows = self._roster.candidates(name, self._own_id)
            return all_known() and (not name or (len(rows) == 1 and is_live(rows[0])))

        while True:
            conn = await self._ctx.link.connection()
            try:
                if await self._look(conn, all_live):
                    return None
            except CotalError as error:
                if not conn.closed and (all_known() or not self._may_heal(error)):
                    return error
            await self._book.changed.until(lambda: self._is_following() and all_live(), _LOOK_AGAIN)

    def _may_heal(self, error: CotalError) -> bool:
        missing = jetstream.has_code(error, jetstream.STREAM_NOT_FOUND)
        return self._book.watching and (missing or jetstream.is_passing(error))

    async def _look(self, conn: Connection, all_live: Callable[[], bool]) -> bool:
        """Bring the roster up to date, and return whether it can be trusted about a miss."""
        if self._book.watching:
            await self._book.snapshot(_SNAPSHOT_WAIT)
            if self._is_following() and all_live():
                return True
            await self._watch.catch_up(conn)
        else:
            # A read that was already under way may have passed the row of a peer just started.
            joined = self._reader.is_reading(conn)
            await self._reader.read(conn)
            if joined and not all_live():
                await self._reader.read(conn)
        if all_live():
            return True
        return self._book.view().fresh and not await self._was_just_wiped(conn)

    async def _was_just_wiped(self, conn: Connection) -> bool:
        """A restarted broker loses the bucket, and peers take up to a TTL to write again."""
        space = self._ctx.space
        bucket = await jetstream.find(conn, f"STREAM.INFO.{space.bucket_stream('presence')}")
        if bucket is None:
            return False
        created = jetstream.read_time(bucket["created"])
        if jetstream.read_time(bucket["ts"]) - created > self._ctx.settings.presence_ttl:
            return False
        if self._book.first_bucket not in (None, bucket["created"]):
            return True
        chat = await jetstream.find(conn, f"STREAM.INFO.{space.stream('CHAT')}")
        return chat is not None and jetstream.read_time(chat["created"]) < created

    async def wait_for_peer(self, name: str | None, role: str | None, *, skip_self: bool) -> Json:
        while True:
            if not self._book.watching:
                await self._ctx.link.retrying(self._reader.read)
            else:
                await self._ctx.link.connection()
            if self._book.view().fresh:
                roster = self._roster
                rows = roster.named(name, self._own_id, live=True) if name else roster.rows.values()
                for row in rows:
                    card = row["card"]
                    own = skip_self and card["id"] == self._own_id
                    if is_live(row) and not own and role in (None, card.get("role")):
                        return row
            await self._book.changed.wait(_LOOK_AGAIN)
            if not name:  # A scan for every row of a large snapshot would be quadratic.
                await asyncio.sleep(0.01)
