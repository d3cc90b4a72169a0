"""Which of the questions that wait in the store are sent next, and to whom."""

from __future__ import annotations

from collections import defaultdict

from cotal_sync._rules.agents import Peers, failure_in, is_agent, is_idle
from cotal_sync._store import turns
from cotal_sync._store.turn_record import TurnRecord
from cotal_sync._turns import verdicts
from cotal_sync._turns.states import TurnChanges
from cotal_sync._wire.jsontext import Json

#: The most open questions of ours for one agent. It gets another only once it is idle on the rest.
MAX_OPEN = 3
#: How many turns of a lane one transaction reads. For agents, it also reads one for each free
#: agent. The extra turns are read since a retry skips its last agent, whom a later turn can use.
_HEAD_FOR_AGENTS = 8
_HEAD_FOR_OTHERS = 128


def rows_of_lane(peers: Peers, lane: str) -> list[Json]:
    """The rows of the live peers that could take a lane's questions."""
    kind, _, name = lane.partition(" ")
    return peers.holders(name) if kind == "role" else list(filter(None, [peers.live(name)]))


class Planner:
    """One transaction's claims on the queue.

    Each turn waits in the lane of one peer or of one role, and only the head of each lane is read.
    So a long queue costs nothing, and cannot keep a question from an agent that is free.
    """

    def __init__(self, changes: TurnChanges) -> None:
        self._changes = changes
        self._tx = changes.tx
        self._peers = changes.peers
        self._open: defaultdict[str | None, list[TurnRecord]] = defaultdict(list)
        self._resting: set[str] = set()
        #: The agents that are kept for an earlier question with ``marks=False``.
        self._reserved: set[str] = set()

    def plan(self) -> bool:
        """Claim what can go now. Returns whether any turn was waiting."""
        lanes = turns.waiting_lanes(self._tx)
        if not lanes:
            return False
        self._resting = turns.resting(self._tx)
        for turn in turns.with_agents(self._tx):
            if not verdicts.is_abandoned(turn, self._tx.now):
                self._open[turn.peer].append(turn)
        heads = [turn for lane in lanes for turn in self._head_of(lane)]
        for turn in sorted(heads, key=lambda turn: turn.number):
            with self._changes.step(f"sending turn {turn.id}"):
                self._route(turn)
        return True

    def _head_of(self, lane: str) -> list[TurnRecord]:
        rows = rows_of_lane(self._peers, lane)
        if not (rows and all(map(is_agent, rows))):
            return turns.head_of(self._tx, lane, _HEAD_FOR_OTHERS)
        free = sum(map(self._is_free, rows))
        return turns.head_of(self._tx, lane, free + _HEAD_FOR_AGENTS) if free else []

    def _route(self, turn: TurnRecord) -> None:
        if turn.wanted_until is not None and turn.wanted_until < self._tx.now:
            self._changes.pause(turn.id)
        elif turn.peer is None:
            self._route_to_role(turn)
        elif row := self._peers.live(turn.peer):
            self._route_among(turn, [row])
        else:
            self._route_to_absent_peer(turn, turn.peer)

    def _route_to_role(self, turn: TurnRecord) -> None:
        holders = self._peers.holders(turn.role)
        if holders and all(map(is_agent, holders)):
            untried = [row for row in holders if row["card"]["id"] not in turn.asked]
            self._route_among(turn, untried or holders)
        elif holders or self._peers.trusted or not self._peers.with_role(turn.role):
            may_reach_agent = not holders or any(map(is_agent, holders))
            self._changes.claim_question(turn, None, has_note=may_reach_agent)

    def _route_among(self, turn: TurnRecord, rows: list[Json]) -> None:
        if not is_agent(rows[0]):
            self._changes.claim_question(turn, rows[0], has_note=False)
            return
        free = [row for row in rows if self._is_free(row)]
        if not turn.marks:
            # With no marks, all of an agent's DMs count as replies, so it must have no other turn.
            free = [row for row in free if is_idle(row) and not self._open[row["card"]["id"]]]
        if free:
            row = min(free, key=self._busyness)
            self._changes.claim_question(turn, row, has_note=True)
            self._open[turn.peer].append(turn)
        elif not turn.marks:
            self._reserved.update(row["card"]["id"] for row in rows)

    def _route_to_absent_peer(self, turn: TurnRecord, peer: str) -> None:
        if not self._peers.trusted and (turn.to_agent or turn.role):
            return
        namesake = turn.by_name and self._peers.namesake(peer, str(turn.peer_name))
        if turn.role:
            self._changes.return_to_role(turn)
            self._route_to_role(turn)
        elif namesake:
            turn.peer = namesake
            self._changes.save(turn)
            self._route(turn)
        elif turn.to_agent:
            self._changes.fail(turn, {"reason": "offline"})
        else:  # The question waits in the peer's inbox.
            self._changes.claim_question(turn, None, has_note=False)

    def _is_free(self, row: Json) -> bool:
        agent = row["card"]["id"]
        has_recovered = is_idle(row) and not failure_in(row)
        is_resting = agent in self._resting and not has_recovered
        if is_resting or agent in self._reserved or len(self._open[agent]) >= MAX_OPEN:
            return False
        return all(verdicts.is_put_aside(self._changes, turn, row) for turn in self._open[agent])

    def _busyness(self, row: Json) -> tuple[bool, int, bool, float]:
        """The least busy agent is healthy, has the fewest turns, and has been idle longest."""
        count = len(self._open[row["card"]["id"]])
        return bool(failure_in(row)), count, not is_idle(row), -self._peers.status_age(row)
