"""Follows the agents in the roster, for the sake of the questions that they are asked."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Sequence
from time import monotonic
from typing import NamedTuple

from cotal_sync._engine.context import Context
from cotal_sync._engine.presence.cache import RosterCache
from cotal_sync._engine.presence.reader import PresenceReader
from cotal_sync._engine.presence.watch import PresenceWatch
from cotal_sync._nats import subjects
from cotal_sync._nats.scope import Condition, with_timeout
from cotal_sync._rules import agents
from cotal_sync._rules.agents import AgentView, Explanation, Holders, holders_of, is_agent
from cotal_sync._rules.roster import is_live
from cotal_sync._rules.status_history import StatusHistory
from cotal_sync._rules.turn_replies import Dm
from cotal_sync._wire.jsontext import Json
from cotal_sync._wire.names import fold, owner_of
from cotal_sync.errors import CotalError

_SNAPSHOT_WAIT = 5.0
#: Long enough for a watch that has stalled to be noticed, and made again.
_CATCH_UP_WAIT = 3.0
_MAX_REMEMBERED = 4096
_MAX_DEPARTED = 16
_ROLE_CACHE_SECONDS = 1.0


class Sighting(NamedTuple):
    """The peers that one question may go to, as they are now."""

    #: By id: the peer that was named, if it has a row, and the holders of ``roles``. For a role
    #: with no live holder, they are the agents that have left it.
    views: dict[str, AgentView]
    roles: frozenset[str]
    #: Those of ``roles`` that have a worker, and so may have any number of tasks queued.
    worker_roles: frozenset[str]
    trusted: bool

    def view_of(self, peer: str | None) -> AgentView:
        return self.views.get(peer or "", AgentView(trusted=self.trusted))


class AgentTracker:
    """What the roster has shown of each agent. A turn ends at an idle spell, however brief."""

    def __init__(
        self, ctx: Context, cache: RosterCache, watch: PresenceWatch, reader: PresenceReader
    ) -> None:
        self._watch = watch
        self._reader = reader
        #: Whether the roster has been read, or found unreadable.
        self.has_looked = False
        self._ctx = ctx
        self._cache = cache
        #: By id, with the agent that has been silent longest first.
        self._histories: dict[str, StatusHistory] = {}
        #: For each role that was asked: who holds it, and when we looked.
        self._roles: dict[str, tuple[Holders, float]] = {}
        #: The roles whose tasks have been answered by a worker that has no roster row.
        self._unlisted_workers: set[str] = set()
        #: The peers that had no row when they answered, and have been looked for.
        self._unlisted_peers: set[str] = set()
        #: When each peer last sent a DM that was tied to nothing, while we were waiting.
        self._untied: dict[str, float] = {}
        #: For each agent: the row that last changed it, and when that came.
        self._changes: dict[str, tuple[Json, float]] = {}
        #: Counts what may move a turn on: a change in an agent, or a reply.
        self.events = 0
        self.changed = Condition()
        cache.on_change = self._on_change
        cache.on_watched = self._on_watched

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

    async def identify(self, dms: Sequence[Dm]) -> list[Dm]:
        """The DMs, with ``from_agent`` set for an agent whose answer has overtaken its first row.

        Taken for a Python peer, it would end its turn with "on it".
        """
        answerers = {dm.sender for dm in dms if "replyTo" in dm.envelope}
        rows = self._cache.roster.rows
        if unknown := {peer for peer in answerers if peer not in rows} - self._unlisted_peers:
            with contextlib.suppress(CotalError):
                await with_timeout(_CATCH_UP_WAIT, self._catch_up(), "reading the roster")
            if len(self._unlisted_peers) > _MAX_REMEMBERED:
                self._unlisted_peers.clear()
            self._unlisted_peers |= unknown
        return [dm._replace(from_agent=dm.from_agent or self.is_agent(dm.sender)) for dm in dms]

    async def _catch_up(self) -> None:
        await self.refresh()
        if self._cache.watching:
            await self._watch.catch_up(self._ctx.connections.connected())

    def is_agent(self, peer: str) -> bool:
        return is_agent(self._cache.roster.rows.get(peer))

    def is_sole_holder(self, peer: str, name: str) -> bool:
        """Whether a question for this name would go to this peer now."""
        return peer == self._sole_holder(name)

    def has_replaced(self, peer: str, former: str) -> bool:
        """Whether a peer now has the name of one that has left, as after a new mint."""
        return peer == self._successor_of(former)

    def _successor_of(self, former: str) -> str | None:
        row = self._cache.roster.rows.get(former)
        holder = self._sole_holder(row["card"]["name"]) if row and not is_live(row) else None
        return holder if holder and owner_of(holder) == owner_of(former) else None

    def _sole_holder(self, name: str) -> str | None:
        return self._cache.roster.sole_holder(fold(name), self._ctx.identity.id)

    def follow(self) -> None:
        """Have the roster followed from now on, without waiting for it."""
        self._watch.need()

    def holds_role(self, role: str) -> bool:
        """Whether an agent holds a role, or was the last to."""
        return self._cached_holders(role) in (Holders.AGENTS, Holders.BOTH)

    def is_vacant(self, role: str) -> bool:
        """Whether the roster has been read, and has never shown a holder of a role."""
        return self._cached_holders(role) is Holders.UNKNOWN and self._cache.ever_populated

    def note_unlisted_worker(self, role: str) -> None:
        if len(self._unlisted_workers) > _MAX_REMEMBERED:
            self._unlisted_workers.clear()
        self._unlisted_workers.add(role)
        self._roles.pop(role, None)

    def _cached_holders(self, role: str) -> Holders:
        now = monotonic()
        known = self._roles.get(role)
        if known is None or now - known[1] > _ROLE_CACHE_SECONDS:
            if len(self._roles) > _MAX_REMEMBERED:
                self._roles.clear()
            known = self._holders(role, self._rows_of(role)), now
            self._roles[role] = known
        return known[0]

    def look(self, peer: str | None, role: str | None) -> Sighting:
        row = self._cache.roster.rows.get(peer or "")
        rows = [row] if row else []
        roles = {role} if role else set()
        if row and is_agent(row) and row["card"].get("role"):
            roles.add(row["card"]["role"])
        worker_roles = set()
        for each_role in roles:
            listed = self._rows_of(each_role)
            rows += [*filter(is_live, listed)] or [*filter(is_agent, listed)][-_MAX_DEPARTED:]
            if self._holders(each_role, listed) in (Holders.WORKERS, Holders.BOTH):
                worker_roles.add(each_role)
        trusted = self._cache.view().fresh
        views = {each["card"]["id"]: self._view(each, trusted) for each in rows}
        return Sighting(views, frozenset(roles), frozenset(worker_roles), trusted)

    def explain(self, peer: str | None, role: str | None, asked_at: float) -> Explanation:
        """Why a question that was asked at this monotonic time has had no answer."""
        if peer and (successor := self._successor_of(peer)):
            return agents.explain_replaced(successor)
        if peer:
            untied = self._untied.get(peer, -1) >= asked_at and not self.is_agent(peer)
            return agents.explain_peer(self.look(peer, None).view_of(peer), sent_untied=untied)
        if role and self._cache.watching and self._cache.view().fresh:
            return agents.explain_role(role, self._cache.roster.rows.values())
        return agents.UNEXPLAINED

    def note_untied(self, sender: str) -> None:
        if len(self._untied) > _MAX_REMEMBERED:
            self._untied.clear()
        self._untied[sender] = monotonic()

    def changed_at(self, peer: str | None) -> float:
        """The latest time at which a peer's row may have changed in a way that ends a turn."""
        if not (peer and self._cache.following):
            return math.inf
        if not self.is_agent(peer):
            return -math.inf
        row, at = self._changes.get(peer, ({}, math.inf))
        # A watch that was away may have missed a whole turn, and found the same status again.
        is_same = row.get("statusSince") == self._cache.roster.rows[peer].get("statusSince")
        return at if is_same else math.inf

    def note_event(self) -> None:
        self.events += 1
        self.changed.notify_all()

    def _rows_of(self, role: str) -> list[Json]:
        return [row for row in self._cache.roster.rows.values() if row["card"].get("role") == role]

    def _holders(self, role: str, rows: list[Json]) -> Holders:
        return holders_of(rows, has_unlisted_worker=role in self._unlisted_workers)

    def _view(self, row: Json, trusted: bool) -> AgentView:
        if history := self._histories.get(row["card"]["id"]):
            return history.view(row, trusted=trusted)
        return AgentView.unwatched(row, trusted=trusted)

    def _on_watched(self, row: Json, skipped: int) -> None:
        if not is_agent(row):
            return
        peer = row["card"]["id"]
        history = self._histories.pop(peer, None)
        if history and history.add(row, skipped):
            self.note_event()
        self._histories[peer] = history or StatusHistory(row, skipped)
        if len(self._histories) > _MAX_REMEMBERED:
            del self._histories[next(iter(self._histories))]

    def _on_change(self, row: Json) -> None:
        role = row["card"].get("role", "")
        if not is_agent(row):
            # A busy worker's row changes often, and tells us nothing that we do not know.
            if role in self._roles and self._roles[role][0] is not Holders.WORKERS:
                del self._roles[role]
            return
        peer = row["card"]["id"]
        if len(self._changes) > _MAX_REMEMBERED:
            self._changes.clear()
        self._changes[peer] = row, monotonic()
        self._roles.pop(role, None)
        self._unlisted_workers.discard(role)
        self.note_event()
