"""Looks display names up in the roster, and decides when a miss is final.

A *miss* is a name that is not in the roster. A running peer can be missing: rows expire while a
broker is paused or a cluster elects a leader, and a restart loses them all. So a name is called
unknown only once the bucket has been seen to work for long enough to hear every running peer.

For example, the TTL is 6 s, and a cluster has no leader for the bucket from 0 s to 8 s. A sender
that begins to watch at 1 s gets its first answer at 8 s, and finds no rows. Its send waits until
the peer's next heartbeat, and would raise ``UnknownPeerError`` only at 14 s.
"""

from __future__ import annotations

import asyncio
import copy
import math
from collections.abc import Callable, Iterable
from time import monotonic

from cotal_sync._engine.context import Context
from cotal_sync._engine.presence.cache import RosterCache
from cotal_sync._nats import jetstream, subjects
from cotal_sync._nats.connection import Connection
from cotal_sync._rules.roster import is_live
from cotal_sync._wire import names
from cotal_sync._wire.identity import Identity
from cotal_sync._wire.jsontext import Json
from cotal_sync._wire.names import quoted
from cotal_sync._wire.presence import LASTING_INBOX, read_presence
from cotal_sync.errors import AmbiguousPeerError, CotalError, SendTimeoutError, UnknownPeerError

_LOOK_AGAIN = 0.25
#: The most seconds of listening that a miss needs, however long the TTL. A peer that has noticed an
#: outage is back within this time, since it redials at least every 5 s.
_RETURN_TIME = 6.0
#: After a wipe, peers get this many TTLs, since a silently dead link takes time to notice.
_TTLS_AFTER_WIPE = 4
#: Seconds that may pass between the streams and the bucket when a space is set up.
_SET_UP_TIME = 1.0
_IDS_LISTED = 5
#: Seconds before several offline rows make a name ambiguous. A peer whose creds were minted again
#: has an offline row for each old id, and its live row comes a moment later.
_NEW_ID_WAIT = 2.0


class NameResolver:
    """The look-up from a display name to a peer's id. Pass names through ``names.fold`` first."""

    def __init__(self, ctx: Context, cache: RosterCache) -> None:
        self._ctx = ctx
        self._cache = cache
        self._roster = cache.roster
        self._own_id = ctx.identity.id
        self._ttl = ctx.settings.presence_ttl
        self._return_time = min(self._ttl, _RETURN_TIME)

    def _is_following(self) -> bool:
        return self._cache.following and bool(self._ctx.connections.conn)

    def live_id(self, name: str) -> str | None:
        """The id, if a running watch shows exactly one live peer of that name."""
        return self._roster.sole_holder(name, self._own_id) if self._is_following() else None

    def has_all(self, mentions: Iterable[str]) -> bool:
        return self._is_following() and not self._missing("", mentions)

    def _missing(self, name: str, mentions: Iterable[str]) -> str | None:
        """The first of these names that is not in the roster."""
        if name and not self._roster.candidates(name, self._own_id):
            return name
        own_name = names.fold(self._ctx.sender["name"])
        others = (mention for mention in mentions if mention != own_name)
        return next((mention for mention in others if not self._roster.has_name(mention)), None)

    def _ambiguous_peer(self, name: str, rows: list[Json]) -> AmbiguousPeerError:
        ids = ", ".join(row["card"]["id"] for row in rows[:_IDS_LISTED])
        return AmbiguousPeerError(
            f"{len(rows)} peers are called {quoted(name)}; address one by its id: {ids}",
            name=name,
            candidates=tuple(map(read_presence, rows)),
        )

    def _unknown_peer(self, name: str) -> UnknownPeerError:
        text = f"the roster has no other peer called {quoted(name)}; check the name, or wait for it"
        if ids := self._roster.of_other_owners(name, self._own_id):
            text = (
                f"no peer of your own is called {quoted(name)}, and a name never means another "
                f"owner's; address that one by its id: {', '.join(ids[:_IDS_LISTED])}"
            )
        return UnknownPeerError(text, name=name)

    def overdue(self, name: str, mentions: Iterable[str]) -> CotalError:
        """The error for a send whose deadline came while it was waiting in ``look_up``."""
        missing = self._missing(name, mentions)
        rows = self._roster.candidates(name, self._own_id) if name else []
        if missing:
            why = (
                f"{quoted(missing)} is not in the roster, and the roster is too stale or too "
                "newly rebuilt to say that there is no such peer; check the name, or wait longer"
            )
        elif rows and not is_live(rows[0]):
            why = (
                f"{quoted(name)} is offline, and no process will read the inbox that it had; "
                "start it, or give the send a longer timeout to wait for it"
            )
        else:
            why = "it was still waiting for a look-up in the roster"
        return SendTimeoutError(f"the send timed out: {why}")

    async def look_up(self, name: str, mentions: tuple[str, ...]) -> str:
        """Check the mentions, and give the id for the name, if there is one.

        This waits while a miss is not final, and while the name's holders are all offline with
        inboxes that nobody will read. The caller's deadline ends the wait.
        """

        def all_live() -> bool:
            found = not name or self._roster.sole_holder(name, self._own_id) is not None
            return found and not self._missing("", mentions)

        undecided_until = monotonic() + _NEW_ID_WAIT
        while True:
            self._cache.need()
            conn = await self._ctx.connections.connection()
            try:
                # Check this before the refresh, so that the roster then has every row that was
                # written while we listened.
                had_listened = self._has_listened()
                read_error = await self._refresh(conn, all_live)
                if missing := self._missing(name, mentions):
                    if read_error:
                        raise copy.copy(read_error)
                    is_final = had_listened and await self._is_miss_final(conn)
                    if is_final and missing == self._missing(name, mentions):
                        raise self._unknown_peer(missing)
                elif not name:
                    return ""
                elif holders := await self._reachable_holders(conn, name):
                    if len(holders) == 1:
                        return str(holders[0]["card"]["id"])
                    if is_live(holders[0]) or monotonic() >= undecided_until:
                        raise self._ambiguous_peer(name, holders)
            except CotalError as error:
                if not (conn.closed or self._is_worth_retrying(conn, error)):
                    raise
            await self._cache.changed.wait_for(
                lambda: self._is_following() and all_live(), _LOOK_AGAIN
            )

    def _is_worth_retrying(self, conn: Connection, error: CotalError) -> bool:
        if not self._cache.watching:
            return jetstream.is_clustered(conn) and jetstream.is_transient(error)
        is_missing = jetstream.has_code(error, jetstream.STREAM_NOT_FOUND)
        return is_missing or jetstream.is_transient(error)

    async def _refresh(self, conn: Connection, all_live: Callable[[], bool]) -> CotalError | None:
        """Update the roster. An error is returned, since names seen earlier still resolve."""
        try:
            await self._cache.update(conn, all_live)
        except CotalError as error:
            conn.check_open()
            return error
        return None

    async def _reachable_holders(self, conn: Connection, name: str) -> list[Json]:
        """The peers with this name whose inboxes are being read, or will be when they return."""
        rows = self._roster.candidates(name, self._own_id)
        # Under credentials every inbox outlasts its process.
        if self._ctx.authed or is_live(rows[0]):
            return rows
        lasting = [row for row in rows if row.get(LASTING_INBOX) is True]
        return [row for row in lasting if await self._has_inbox(conn, row)]

    async def _has_inbox(self, conn: Connection, row: Json) -> bool:
        owner, _, actor = row["card"]["id"].partition(".")
        try:
            lifecycle_uid = names.check_lifecycle_uid(row.get("lifecycleUid"))
        except (TypeError, ValueError):
            return False
        durable = Identity(owner, actor, lifecycle_uid, None, "").consumer("dm")
        subject = subjects.consumer_info(self._ctx.space.stream("DM"), durable)
        return await jetstream.find(conn, subject) is not None

    def _has_listened(self) -> bool:
        return self._cache.freshness.listened >= self._return_time * 1000

    async def _is_miss_final(self, conn: Connection) -> bool:
        """Whether every running peer has had the time to put its row in the bucket."""
        stream = self._ctx.space.bucket_stream("presence")
        if bucket := await jetstream.find(conn, subjects.stream_info(stream)):
            age = jetstream.read_time(bucket["ts"]) - jetstream.read_time(bucket["created"])
            if age < self._return_time or jetstream.leader_age(bucket) < self._ttl:
                return False
            if age < _TTLS_AFTER_WIPE * self._ttl and await self._was_wiped(conn, bucket):
                return False
        return self._cache.view().fresh and self._has_listened()

    async def _was_wiped(self, conn: Connection, bucket: Json) -> bool:
        """Whether a bucket has replaced an earlier one, and was not made along with its space."""
        if self._cache.first_bucket not in (None, bucket["created"]):
            return True
        chat = await jetstream.find(conn, subjects.stream_info(self._ctx.space.stream("CHAT")))
        set_up_by = jetstream.read_time(chat["created"]) + _SET_UP_TIME if chat else math.inf
        return jetstream.read_time(bucket["created"]) > set_up_by

    async def wait_for_peer(self, name: str | None, role: str | None, *, skip_self: bool) -> Json:
        while True:
            if self._cache.watching:
                await self._ctx.connections.connection()
                await self._cache.wait_for_snapshot(_LOOK_AGAIN)
            else:
                await self._ctx.connections.retrying(self._cache.catch_up)
            if self._cache.view().fresh:
                roster = self._roster
                rows = roster.named(name, self._own_id, live=True) if name else roster.rows.values()
                for row in rows:
                    card = row["card"]
                    own = skip_self and card["id"] == self._own_id
                    if is_live(row) and not own and role in (None, card.get("role")):
                        return row
            await self._cache.changed.wait(_LOOK_AGAIN)
            if not name:  # A scan for every row of a large snapshot would be quadratic.
                await asyncio.sleep(0.01)
