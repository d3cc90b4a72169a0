"""Tells from the roster which peers and roles are agents, for the questions that they are asked."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable
from time import monotonic
from typing import Any

from cotal_sync._engine.context import Context
from cotal_sync._engine.presence.cache import RosterCache
from cotal_sync._engine.presence.reader import PresenceReader
from cotal_sync._engine.presence.watch import PresenceWatch
from cotal_sync._nats import subjects
from cotal_sync._nats.scope import with_timeout
from cotal_sync._rules import agents
from cotal_sync._rules.agents import Explanation, Holders, Peers, holders_of, is_agent
from cotal_sync._rules.roster import is_live
from cotal_sync._wire.jsontext import Json
from cotal_sync._wire.names import fold, owner_of
from cotal_sync.errors import CotalError

_SNAPSHOT_WAIT = 5.0
#: Seconds to wait for the roster: long enough for a stalled watch to be noticed and replaced.
_CATCH_UP_WAIT = 3.0
_MAX_REMEMBERED = 4096
_ROLE_CACHE_SECONDS = 1.0


def _make_room(memory: dict[str, Any] | set[str]) -> None:
    """Empty a collection that has outgrown its bound. What it holds is only a hint."""
    if len(memory) > _MAX_REMEMBERED:
        memory.clear()


class AgentTracker:
    """What the roster shows of the peers that this endpoint asks."""

    def __init__(
        self, ctx: Context, cache: RosterCache, watch: PresenceWatch, reader: PresenceReader
    ) -> None:
        self._ctx = ctx
        self._cache = cache
        self._watch = watch
        self._reader = reader
        #: Whether the roster has been read, or found unreadable.
        self.has_looked = False
        #: Called when an agent's row changes, unless it shows the agent at work.
        self.on_change: Callable[[], None] = lambda: None
        #: For each role that was asked: who holds it, and when we looked.
        self._roles: dict[str, tuple[Holders, float]] = {}
        #: The roles whose tasks have been answered by a worker that has no roster row.
        self._unlisted_workers: set[str] = set()
        #: The peers that had no row when they answered, and have been looked for.
        self._unlisted_peers: set[str] = set()
        #: When each peer last sent a DM with no replyTo or contextId, while we were waiting.
        self._untied: dict[str, float] = {}
        #: For each agent whose row has no ``statusSince``: its status, and when we first saw that.
        self._statuses_first_seen: dict[str, tuple[object, float]] = {}
        cache.on_change = self._on_row

    async def first_look(self) -> None:
        if not self.has_looked:
            await self.refresh()

    async def refresh(self) -> None:
        """Bring the roster up to date. If it cannot be read, no peer is an agent."""
        self._watch.need()
        conn = await self._ctx.connections.connection()
        stream = self._ctx.space.bucket_stream("presence")
        with contextlib.suppress(CotalError):
            if self._cache.watching:
                await self._watch.started()
                await self._cache.snapshot(_SNAPSHOT_WAIT)
            elif not self._ctx.exclusions()(subjects.direct_get(stream)):
                await self._reader.read(conn)
        self.has_looked = not conn.closed or self.has_looked
        self._roles.clear()

    async def look_for(self, peers: Iterable[str]) -> None:
        """Catch up with the roster if it lacks any of these peers, which have just answered.

        An agent's first reply can arrive before its first row. If the agent were then taken for a
        Python peer, a mere report of progress would end the turn.
        """
        rows = self._cache.roster.rows
        if unknown := {peer for peer in peers if peer not in rows} - self._unlisted_peers:
            with contextlib.suppress(CotalError):
                await with_timeout(_CATCH_UP_WAIT, self._catch_up(), "reading the roster")
            _make_room(self._unlisted_peers)
            self._unlisted_peers |= unknown

    async def _catch_up(self) -> None:
        await self.refresh()
        if self._cache.watching:
            await self._watch.catch_up(self._ctx.connections.connected())

    def snapshot(self) -> Peers:
        _make_room(self._statuses_first_seen)
        trusted = self._cache.view().fresh and (self.has_looked or self._cache.watching)
        rows = self._cache.roster.rows.copy()
        return Peers(rows, self._statuses_first_seen, monotonic(), trusted=trusted)

    def is_agent(self, peer: str) -> bool:
        return is_agent(self._cache.roster.rows.get(peer))

    def has_name(self, peer: str, name: str) -> bool:
        """Whether a peer may answer a question that was for this name.

        Under credentials it must be the name's only live holder. On an open mesh any holder will
        do: a crashed run's row stays beside the next run's, and ids prove nothing there anyway.
        """
        candidates = self._cache.roster.candidates(fold(name), self._ctx.identity.id)
        is_listed = any(row["card"]["id"] == peer for row in candidates)
        return peer == self._sole_holder(name) if self._ctx.authed else is_listed

    def has_replaced(self, peer: str, former: str) -> bool:
        """Whether a peer now has the name of a peer that has left, as after a new mint."""
        return peer == self._replacement_for(former)

    def _replacement_for(self, former: str) -> str | None:
        row = self._cache.roster.rows.get(former)
        holder = self._sole_holder(row["card"]["name"]) if row and not is_live(row) else None
        return holder if holder and owner_of(holder) == owner_of(former) else None

    def _sole_holder(self, name: str) -> str | None:
        return self._cache.roster.sole_holder(fold(name), self._ctx.identity.id)

    def holds_role(self, role: str) -> bool:
        """Whether an agent holds a role, or was the last to."""
        return self._holders(role) in (Holders.AGENTS, Holders.BOTH)

    def is_vacant(self, role: str) -> bool:
        """Whether the roster has been read, and has never shown a holder of a role."""
        return self._holders(role) is Holders.UNKNOWN and self._cache.ever_populated

    def note_unlisted_worker(self, role: str) -> None:
        _make_room(self._unlisted_workers)
        self._unlisted_workers.add(role)
        self._roles.pop(role, None)

    def note_untied(self, sender: str) -> None:
        _make_room(self._untied)
        self._untied[sender] = monotonic()

    def explain(self, peer: str | None, role: str | None, asked_at: float) -> Explanation:
        """Why a question that was asked at this monotonic time has had no answer."""
        rows = self._cache.roster.rows
        is_fresh = self._cache.view().fresh
        if peer and (replacement := self._replacement_for(peer)):
            return agents.explain_replaced(replacement)
        if peer:
            untied = self._untied.get(peer, -1) >= asked_at and not self.is_agent(peer)
            return agents.explain_peer(rows.get(peer) if is_fresh else None, sent_untied=untied)
        if role and self._cache.watching and is_fresh:
            return agents.explain_role(role, rows.values())
        return agents.UNEXPLAINED

    def _holders(self, role: str) -> Holders:
        now = monotonic()
        known = self._roles.get(role)
        if known is None or now - known[1] > _ROLE_CACHE_SECONDS:
            _make_room(self._roles)
            rows = [r for r in self._cache.roster.rows.values() if r["card"].get("role") == role]
            known = holders_of(rows, has_unlisted_worker=role in self._unlisted_workers), now
            self._roles[role] = known
        return known[0]

    def _on_row(self, row: Json) -> None:
        role = row["card"].get("role", "")
        if is_agent(row):
            self._roles.pop(role, None)
            self._unlisted_workers.discard(role)
            if "statusSince" not in row:  # The row has changed, so its status is timed anew.
                self._statuses_first_seen.pop(row["card"]["id"], None)
            if row["status"] != "working":
                self.on_change()
        elif role in self._roles and self._roles[role][0] is not Holders.WORKERS:
            # A busy worker's row changes often, so a role of workers stays cached.
            del self._roles[role]
