"""How an identity's turns stand, for ``health()``, the metrics and ``doctor``."""

from __future__ import annotations

from cotal_sync._rules.agents import Peers
from cotal_sync._store import turns
from cotal_sync._store.store import Transaction
from cotal_sync._store.turns import Backlog
from cotal_sync._turns.verdicts import REMIND_AFTER
from cotal_sync._wire.names import quoted
from cotal_sync.types import TurnCounts

#: Seconds without a change after which turns are stalled. An agent is reminded sooner than that.
STALLED_AFTER = 1.5 * REMIND_AFTER


def count(tx: Transaction, peers: Peers) -> tuple[TurnCounts, list[str]]:
    """The counts, and a problem for each peer or role whose turns are stalled."""
    backlog = turns.backlog(tx)
    stalled = [group for group in backlog if _is_stalled(group, backlog, peers)]
    counts = TurnCounts(
        queued=sum(group.turns for group in backlog if group.phase in ("behind", "waiting")),
        sent=sum(group.turns for group in backlog if group.phase in ("sending", "open")),
        stalled=sum(group.turns for group in stalled),
        failed=turns.count_failed(tx),
    )
    return counts, [_describe(group, peers) for group in stalled]


def _is_stalled(group: Backlog, backlog: list[Backlog], peers: Peers) -> bool:
    """Turns are stalled if nothing has happened to them for long, and nobody is at work on them.

    A turn that is behind another in its conversation is left to that other's account.
    """
    if group.phase == "behind" or group.least_quiet < STALLED_AFTER:
        return False
    kind, _, name = group.lane.partition(" ")
    rows = peers.holders(name) if kind == "role" else list(filter(None, [peers.live(name)]))
    if any(row["status"] != "idle" for row in rows):
        return False
    if group.phase == "waiting":  # A queue is moving if its peers' open turns are.
        lanes = {f"peer {row['card']['id']}" for row in rows}
        ahead = [each for each in backlog if each.lane in lanes and each.phase == "open"]
        return all(each.least_quiet >= STALLED_AFTER for each in ahead)
    return True


def _describe(group: Backlog, peers: Peers) -> str:
    kind, _, name = group.lane.partition(" ")
    row = peers.rows.get(name) if kind == "peer" else None
    target = f"{kind} {quoted(row['card']['name'] if row else name)}"
    if not (peers.live(name) if kind == "peer" else peers.holders(name)):
        remedy = "nobody is online to answer, so start it, or cancel() them"
    elif group.phase == "open":
        remedy = "it is idle and has not answered, so cancel() them and ask again"
    else:
        remedy = "no process is sending them, so keep one running that has an on_turn handler"
    return (
        f"{group.turns} turn(s) for {target} have not moved for {group.least_quiet:.0f} s: "
        f"{remedy}; `cotal-sync conversations` lists them"
    )
