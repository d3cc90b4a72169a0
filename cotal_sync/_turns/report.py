"""How an identity's turns stand, for ``health()``, the metrics and the command line.

Making a report changes no turn and starts no follower.
"""

from __future__ import annotations

import contextlib
from functools import partial

from msgspec import Struct

from cotal_sync._rules.agents import Peers, is_agent, is_idle
from cotal_sync._store import turns
from cotal_sync._store.store import Transaction
from cotal_sync._store.turns import Backlog
from cotal_sync._turns.client import TurnSession
from cotal_sync._turns.queue import rows_of_lane
from cotal_sync._turns.verdicts import REMIND_AFTER
from cotal_sync._wire.jsontext import Json
from cotal_sync._wire.names import quoted
from cotal_sync.errors import CotalTimeoutError
from cotal_sync.types import TurnCounts

#: Seconds without a change after which a turn is overdue. An agent is reminded sooner than that.
STALLED_AFTER = 1.5 * REMIND_AFTER
#: Seconds for which a peer must have been idle. A busy peer is idle briefly between two messages.
_IDLE_AFTER = 2.0

_ABSENT = "nobody is online to answer, so start the peer, or cancel the turns"
_FAILING = "every agent that could answer keeps failing, so mend the condition in its roster row"
_UNSENT = "no process is sending the questions, so keep one running that has an on_turn handler"
_UNANSWERED = (
    "the peer is idle and no answer has been fetched, so keep a process running that has an "
    "on_turn handler, or if one is running, cancel the turns and ask again"
)


class Stall(Struct, frozen=True):
    """The turns for one peer or role that have stopped moving, and what to do about them."""

    detail: str
    remedy: str


class TurnReport(Struct, frozen=True):
    counts: TurnCounts
    stalls: list[Stall]


def make(session: TurnSession, deadline: float) -> TurnReport:
    """Count the turns. The roster is read only if some are overdue, to see who is at work."""

    def count(tx: Transaction) -> tuple[list[Backlog], int]:
        return turns.backlog(tx, tx.now - STALLED_AFTER), turns.count_failed(tx)

    backlog, failed = session.store.read(count, deadline) if session.store.exists() else ([], 0)
    # A turn that is behind another in its conversation is stalled only if that other turn is.
    overdue = [group for group in backlog if group.overdue and group.phase != "behind"]
    stalled = {}
    if overdue and (peers := _trusted_roster(session, deadline)):
        stalled = session.store.read(partial(_find_stalls, overdue, backlog, peers), deadline)
    counts = TurnCounts(
        queued=sum(group.turns for group in backlog if group.phase in ("behind", "waiting")),
        sent=sum(group.turns for group in backlog if group.phase in ("sending", "open")),
        stalled=sum(group.overdue for group in stalled),
        failed=failed,
    )
    return TurnReport(counts, list(stalled.values()))


def _trusted_roster(session: TurnSession, deadline: float) -> Peers | None:
    agents = session.engine.agents

    async def look() -> Peers:
        if not agents.snapshot().trusted:
            await agents.refresh()
        return agents.snapshot()

    with contextlib.suppress(CotalTimeoutError):
        peers = session.call("reading the roster", look, deadline)
        return peers if peers.trusted else None
    return None


def _find_stalls(
    overdue: list[Backlog], backlog: list[Backlog], peers: Peers, tx: Transaction
) -> dict[Backlog, Stall]:
    """Overdue turns are stalled, unless a peer is at work or the queue ahead of them is moving."""
    served = turns.served_since(tx, tx.now - STALLED_AFTER)
    resting = turns.resting(tx)
    # The lanes of the peers that have been sent a question, or have replied, lately.
    with_peers = [group for group in backlog if group.phase in ("sending", "open")]
    moving = {group.lane for group in with_peers if group.overdue < group.turns}
    stalls = {}
    for group in overdue:
        rows = rows_of_lane(peers, group.lane)
        kind, _, name = group.lane.partition(" ")
        if kind == "peer" and name in peers.rows:
            name = peers.rows[name]["card"]["name"]
        if group.phase == "waiting":
            is_moving = any(f"peer {row['card']['id']}" in moving for row in rows)
        else:
            # Questions for Python peers queue in the broker, and such a peer need not show work.
            is_served = group.lane in served or f"{kind} {name}" in served
            is_moving = is_served and not any(map(is_agent, rows))
        is_at_work = any(not is_idle(row) or peers.status_age(row) < _IDLE_AFTER for row in rows)
        if not (is_moving or is_at_work):
            detail = (
                f"{group.overdue} turn(s) for {kind} {quoted(name)} have not moved for up to "
                f"{group.longest_wait:.0f} s"
            )
            stalls[group] = Stall(detail, _remedy(group, rows, resting))
    return stalls


def _remedy(group: Backlog, rows: list[Json], resting: set[str]) -> str:
    if not rows:
        return _ABSENT
    if group.phase == "open":
        return _UNANSWERED
    return _FAILING if all(row["card"]["id"] in resting for row in rows) else _UNSENT
