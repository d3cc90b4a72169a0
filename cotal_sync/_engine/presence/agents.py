"""Tells from the roster which peers and roles are agents, for the questions that they are asked."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable
from time import monotonic
from typing import Any

from cotal_sync._engine.context import Context
from cotal_sync._engine.presence.cache import RosterCache, steady_ms
from cotal_sync._nats import subjects
from cotal_sync._nats.scope import best_effort
from cotal_sync._rules import agents
from cotal_sync._rules.agents import Explanation, Peers, is_agent
from cotal_sync._rules.roster import is_live
from cotal_sync._wire.jsontext import Json
from cotal_sync._wire.names import fold, owner_of
from cotal_sync.errors import CotalError

_SNAPSHOT_WAIT = 5.0
#: Seconds to wait for the roster: long enough for a stalled watch to be noticed and replaced.
_CATCH_UP_WAIT = 3.0
_MAX_REMEMBERED = 4096


def _make_room(memory: dict[str, Any] | set[str]) -> None:
    """Empty a collection that has outgrown its bound. What it holds is only a hint."""
    if len(memory) > _MAX_REMEMBERED:
        memory.clear()


class AgentTracker:
    """What the roster shows of the peers that this endpoint asks."""

    def __init__(self, ctx: Context, cache: RosterCache) -> None:
        self._ctx = ctx
        self._cache = cache
        self._roster = cache.roster
        #: Whether the roster has been read, or found unreadable.
        self.has_looked = False
        #: Called when an agent's row changes, unless it shows the agent at work.
        self.on_change: Callable[[], None] = lambda: None
        #: The roles whose tasks have been answered by a worker that has no roster row.
        self._unlisted_workers: set[str] = set()
        #: The peers that had no row when they answered, and have been looked for.
        self._unlisted_peers: set[str] = set()
        #: When each peer last sent a DM with no replyTo or contextId, while we were waiting.
        self._untied: dict[str, float] = {}
        cache.on_change = self._on_row

    async def first_look(self) -> None:
        if not self.has_looked:
            await self.refresh()

    async def refresh(self, *, catch_up: bool = False) -> None:
        """Bring the roster up to date. If it cannot be read, no peer is an agent.

        A watch that has its snapshot is taken to be up to date, unless it is told to ``catch_up``.
        """
        self._cache.need()
        conn = await self._ctx.connections.connection()
        direct_get = subjects.direct_get(self._ctx.space.bucket_stream("presence"))
        must_read = catch_up if self._cache.watching else not self._ctx.exclusions()(direct_get)
        with contextlib.suppress(CotalError):
            await self._cache.wait_for_snapshot(_SNAPSHOT_WAIT)
            if must_read:
                await self._cache.catch_up(conn)
        self.has_looked = not conn.closed or self.has_looked

    async def look_for(self, peers: Iterable[str]) -> None:
        """Catch up with the roster if it lacks any of these peers, which have just answered.

        An agent's first reply can arrive before its first row. If the agent were then taken for a
        Python peer, a mere report of progress would end the turn.
        """
        rows = self._roster.rows
        if unknown := {peer for peer in peers if peer not in rows} - self._unlisted_peers:
            await best_effort(self.refresh(catch_up=True), monotonic() + _CATCH_UP_WAIT)
            _make_room(self._unlisted_peers)
            self._unlisted_peers |= unknown

    def snapshot(self) -> Peers:
        trusted = self._cache.view().fresh and (self.has_looked or self._cache.watching)
        return Peers(self._roster.rows.copy(), steady_ms(), trusted)

    def is_agent(self, peer: str) -> bool:
        return is_agent(self._roster.rows.get(peer))

    def has_name(self, peer: str, name: str) -> bool:
        """Whether a peer may answer a question that was for this name.

        Under credentials it must be the name's only live holder. On an open mesh any holder will
        do: a crashed run's row stays beside the next run's, and ids prove nothing there anyway.
        """
        own_id = self._ctx.identity.id
        if self._ctx.authed:
            return peer == self._roster.sole_holder(fold(name), own_id)
        return any(row["card"]["id"] == peer for row in self._roster.candidates(fold(name), own_id))

    def has_replaced(self, peer: str, former: str) -> bool:
        """Whether a peer now has the name of a peer that has left, as after a new mint."""
        return peer == self._replacement_for(former)

    def _replacement_for(self, former: str) -> str | None:
        row = self._roster.rows.get(former)
        if row is None or is_live(row):
            return None
        holder = self._roster.sole_holder(fold(row["card"]["name"]), self._ctx.identity.id)
        return holder if holder and owner_of(holder) == owner_of(former) else None

    def holds_role(self, role: str) -> bool:
        """Whether an agent holds a role, or was the last to."""
        if self._roster.has_holder(role, live=True, agent=True):
            return True
        if self._roster.has_holder(role, live=True, agent=False) or role in self._unlisted_workers:
            return False
        return self._roster.has_holder(role, live=False, agent=True)

    def is_vacant(self, role: str) -> bool:
        """Whether the roster has been read, and has never shown a holder of a role."""
        is_known = self._roster.has_role(role) or role in self._unlisted_workers
        return self._cache.ever_populated and not is_known

    def note_unlisted_worker(self, role: str) -> None:
        _make_room(self._unlisted_workers)
        self._unlisted_workers.add(role)

    def note_untied(self, sender: str) -> None:
        _make_room(self._untied)
        self._untied[sender] = monotonic()

    def explain(self, peer: str | None, role: str | None, asked_at: float) -> Explanation:
        """Why a question that was asked at this monotonic time has had no answer."""
        rows = self._roster.rows
        is_fresh = self._cache.view().fresh
        if peer and (new_id := self._replacement_for(peer)):
            text = f"it is offline, and its name now belongs to {new_id}"
            return Explanation("offline", f"{text}; ask by name to reach that peer")
        if peer and self._untied.get(peer, -1) >= asked_at and not self.is_agent(peer):
            return agents.UNTIED
        if peer in rows and is_fresh:
            return agents.explain_peer(rows[peer])
        if role and not peer and self._cache.watching and is_fresh:
            return agents.explain_role(role, rows.values())
        return agents.UNEXPLAINED

    def _on_row(self, row: Json) -> None:
        if is_agent(row):
            self._unlisted_workers.discard(row["card"].get("role"))
            if row["status"] != "working":
                self.on_change()
