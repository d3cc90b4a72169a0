"""How an identity's turns stand, for ``health()``, the metrics and the command line.

Making a report changes no turn and starts no follower.
"""

from __future__ import annotations

import contextlib
from functools import partial
from typing import NamedTuple

from cotal_sync._engine import Engine
from cotal_sync._rules.agents import Peers, is_agent, is_idle
from cotal_sync._store import turns
from cotal_sync._store.store import Transaction
from cotal_sync._store.turns import Backlog
from cotal_sync._turns.client import TurnSession
from cotal_sync._turns.verdicts import REMIND_AFTER
from cotal_sync._wire.jsontext import Json
from cotal_sync._wire.names import quoted
from cotal_sync.errors import CotalTimeoutError
from cotal_sync.types import TurnCounts

#: Seconds without a change after which a turn is overdue. An agent is reminded sooner than that.
STALLED_AFTER = 1.5 * REMIND_AFTER
#: A busy peer is idle for a moment between two messages, so only these seconds of it count.
_IDLE_AFTER = 2.0

_ABSENT = "nobody is online to answer, so start the peer, or cancel the turns"
_FAILING = "every agent that could answer keeps failing, so mend the condition in its roster row"
_UNSENT = "no process is sending the questions, so keep one running that has an on_turn handler"
_UNANSWERED = (
    "the peer is idle and no answer has been fetched, so keep a process running that has an "
    "on_turn handler, or if one is running, cancel the turns and ask again"
)


class Stall(NamedTuple):
    """The turns for one peer or role that have stopped moving, and what to do about them."""

    detail: str
    remedy: str


class TurnReport(NamedTuple):
    counts: TurnCounts
    stalls: list[Stall]


class _Stored(NamedTuple):
    """What the store says about the turns."""

    backlog: list[Backlog]
    failed: int
    #: The targets, such as ``role support``, with which a conversation has lately come to an end.
    served: set[str]
    #: The agents that get no question for now, because they have failed.
    resting: set[str]


def make(session: TurnSession, deadline: float) -> TurnReport:
    """Count the turns. The roster is read only if some are overdue, to see who is at work."""
    stored = _Stored([], 0, set(), set())
    if session.store.exists():
        stored = session.store.read(_load, deadline)
    backlog = stored.backlog
    counts = TurnCounts(
        queued=sum(group.turns for group in backlog if group.phase in ("behind", "waiting")),
        sent=sum(group.turns for group in backlog if group.phase in ("sending", "open")),
        stalled=0,
        failed=stored.failed,
    )
    stalls = []
    # A turn that is behind another in its conversation is stalled only if that other turn is.
    overdue = [group for group in backlog if group.overdue and group.phase != "behind"]
    if overdue and (peers := _trusted_roster(session, deadline)):
        for group in overdue:
            if stall := _judge(group, stored, peers):
                counts["stalled"] += group.overdue
                stalls.append(stall)
    return TurnReport(counts, stalls)


def _load(tx: Transaction) -> _Stored:
    since = tx.now - STALLED_AFTER
    resting = {agent for agent, (_, ends_at) in turns.rests(tx).items() if ends_at > tx.now}
    return _Stored(
        turns.backlog(tx, since), turns.count_failed(tx), turns.served_since(tx, since), resting
    )


def _trusted_roster(session: TurnSession, deadline: float) -> Peers | None:
    with contextlib.suppress(CotalTimeoutError):
        peers = session.call("reading the roster", partial(_look, session.engine), deadline)
        return peers if peers.trusted else None
    return None


async def _look(engine: Engine) -> Peers:
    if not engine.agents.snapshot().trusted:
        await engine.agents.refresh()
    return engine.agents.snapshot()


def _judge(group: Backlog, stored: _Stored, peers: Peers) -> Stall | None:
    """Overdue turns are stalled, unless a peer is at work or the queue ahead of them is moving."""
    kind, _, name = group.lane.partition(" ")
    rows = peers.holders(name) if kind == "role" else list(filter(None, [peers.live(name)]))
    if kind == "peer" and name in peers.rows:
        name = peers.rows[name]["card"]["name"]
    if any(not is_idle(row) or peers.status_age(row) < _IDLE_AFTER for row in rows):
        return None
    if group.phase == "waiting":
        if _has_new_turn(rows, stored.backlog):
            return None
    # Questions for Python peers queue in the broker, and such a peer need not show that it works.
    elif not any(map(is_agent, rows)) and stored.served & {group.lane, f"{kind} {name}"}:
        return None
    detail = (
        f"{group.overdue} turn(s) for {kind} {quoted(name)} have not moved for up to "
        f"{group.longest_wait:.0f} s"
    )
    return Stall(detail, _remedy(group, rows, stored.resting))


def _has_new_turn(rows: list[Json], backlog: list[Backlog]) -> bool:
    """Whether any of these peers has been sent a question, or has replied, lately."""
    lanes = {f"peer {row['card']['id']}" for row in rows}
    with_peers = [group for group in backlog if group.phase in ("sending", "open")]
    return any(group.lane in lanes and group.overdue < group.turns for group in with_peers)


def _remedy(group: Backlog, rows: list[Json], resting: set[str]) -> str:
    if not rows:
        return _ABSENT
    if group.phase == "open":
        return _UNANSWERED
    return _FAILING if all(row["card"]["id"] in resting for row in rows) else _UNSENT
