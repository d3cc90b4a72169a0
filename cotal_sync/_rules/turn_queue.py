"""Which of the turns that wait in the store are sent next, and to whom."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence

from cotal_sync._rules.agents import failure_mark, is_agent, is_idle
from cotal_sync._rules.turns import TurnRecord, close_failed
from cotal_sync._wire.jsontext import Json


def plan_sends(
    waiting: Sequence[TurnRecord],
    sent: Sequence[TurnRecord],
    rows: Mapping[str, Json],
    pinned: Mapping[str, str],
    now: float,
    worker_roles: Collection[str] = (),
) -> Iterator[TurnRecord]:
    """Claim the waiting turns that can go now, and take out those that never will. Yields both.

    ``sent`` are the turns that are sending or open. ``rows`` has every holder of the waiting
    turns' roles, and ``pinned`` the holder that each conversation has stayed with.
    ``worker_roles`` are those known to have a holder that is no agent.
    """
    busy = {turn.peer for turn in sent}
    held_roles = {turn.role for turn in sent if turn.untaken and turn.role not in worker_roles}
    # An agent that seems to have left may be at work on a question, and take a task as well.
    occupied_roles = {turn.role for turn in sent if turn.role and turn.to_agent}
    occupied_roles |= {row["card"].get("role", "") for peer, row in rows.items() if peer in busy}
    # A conversation's later questions wait until it is clear who has the earlier one.
    held_contexts = {turn.context_id for turn in sent if turn.untaken and not turn.finished}
    for turn in waiting:
        if turn.wanted_until is not None and now > turn.wanted_until:
            turn.phase = "paused"
            yield turn
            continue
        if turn.context_id in held_contexts:
            continue
        pinned_peer = pinned.get(turn.context_id)
        candidates = _candidates(turn, rows, pinned_peer)
        if turn.to_agent and not candidates:
            close_failed(turn, "offline")
        elif candidates and all(map(is_agent, candidates)):
            free = [
                row
                for row in candidates
                if row["card"]["id"] not in busy and row["card"].get("role", "") not in held_roles
            ]
            if not free:
                held_contexts.add(turn.context_id)
                continue
            _claim(turn, max(free, key=is_idle), now)
            busy.add(turn.peer)
        elif turn.role in held_roles or (turn.role in occupied_roles and not candidates):
            continue
        else:
            stays = pinned_peer in (row["card"]["id"] for row in candidates)
            _claim(turn, candidates[0] if stays else None, now)
            if turn.untaken and turn.role not in worker_roles:
                held_roles.add(turn.role)
        if turn.role and not (turn.peer and pinned_peer == turn.peer):
            held_contexts.add(turn.context_id)
        yield turn


def _candidates(turn: TurnRecord, rows: Mapping[str, Json], pinned: str | None) -> list[Json]:
    live = [row for row in rows.values() if row["status"] != "offline"]
    chosen = [row for row in live if row["card"]["id"] == (turn.peer or pinned)]
    if chosen or turn.peer:
        return chosen
    return [row for row in live if row["card"].get("role") == turn.role]


def _claim(turn: TurnRecord, row: Json | None, now: float) -> None:
    turn.phase = "sending"
    turn.claimed_at = now
    turn.sent_at = now
    if row is not None:
        turn.peer = row["card"]["id"]
        turn.peer_name = row["card"].get("name")
        turn.to_agent = is_agent(row)
        turn.asked_ts = row["ts"]
        turn.asked_idle = is_idle(row)
        turn.asked_failure = failure_mark(row)
