"""Which of an agent's turns was the one for our question.

A *plain* message is a DM or task of ours that is no turn, and so did not wait for the agent to be
free. What the agent says about it is among the replies. A tie does not tell them apart: after
"on it" has used up one message's tie, the answer goes out tied to whatever else is waiting. But
the order of the ties is the order in which the agent takes the messages, and its idle spells
divide the replies into its turns. All stamps here are the agent's own.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from cotal_sync._rules.agents import AgentView, IdleSpell, is_agent
from cotal_sync._rules.turn_replies import answers_plain_message
from cotal_sync._rules.turns import TurnRecord
from cotal_sync._wire.jsontext import Json, is_number

#: The most turns of other askers that are taken to be ahead of our question at the agent.
LONGEST_QUEUE = 16


class Said(NamedTuple):
    """One reply, and whether it is tied to the question or to a plain message."""

    seq: int
    ts: float
    is_tied: bool = False
    is_tied_to_plain: bool = False


class Ending(NamedTuple):
    """How the agent's turn for the question ended."""

    last: Said
    #: The idle spell after ``last``. Any more end silent turns, one of which may be the question's.
    spells: Sequence[IdleSpell]
    #: Whether the replies, and the first of ``spells``, are known to be the question's.
    is_certain: bool
    #: How many plain messages came behind the question, and how many have yet to have a turn.
    plain_behind: int = 0
    plain_left: int = 0


def has_answered(turn: TurnRecord, replies: Sequence[tuple[int, Json]]) -> bool:
    """Whether the agent has said anything that may be about the question."""
    if turn.mixed:
        return any(envelope.get("replyTo") == turn.id for _, envelope in replies)
    return turn.last_seq > 0


def may_have_ended(turn: TurnRecord, view: AgentView) -> bool:
    """Whether ``find_ending`` could find one, so that it is worth loading the replies."""
    if not (turn.last_seq and (turn.to_agent or is_agent(view.row))):
        return False
    return turn.mixed or bool(_spells_after(turn.last_ts, turn, view))


def find_ending(
    turn: TurnRecord, view: AgentView, replies: Sequence[tuple[int, Json]]
) -> Ending | None:
    """None while the agent has yet to finish with the question, or may have yet to."""
    if not has_answered(turn, replies):
        return None
    said = [_read(turn, *reply) for reply in replies] or [Said(turn.last_seq, turn.last_ts)]
    first = next((each for each in said if each.is_tied), said[0])
    plain = [each for each in said if each.is_tied_to_plain]
    behind = sum(each.seq > first.seq for each in plain)
    was_unread = _came_before_reading(turn, view, said[0].ts)
    ahead = len(plain) - behind + max(turn.plain_ahead, int(bool(was_unread)))
    groups = _by_turn(said, view.idle_spells, view.resumptions)
    own = next(index for index, group in enumerate(groups) if first in group)
    if behind and not ahead:
        ending = _ending_at(groups[own], turn, view)
        left = max(0, behind - _count_ended(groups[own + 1 :], turn, view))
        is_certain = was_unread is not None and view.saw_all(first.ts, groups[own][-1].ts)
        return ending and Ending(*ending[:2], ending.is_certain and is_certain, behind, left)

    # A resumption may be a wait for approval, so it proves no turn.
    count = len(_by_turn(said, view.idle_spells))
    expected = ahead + 1 + behind
    if count < expected:
        # Either the question is still waiting, or the agent dealt with two messages at once.
        spells = _until_free(said[-1], LONGEST_QUEUE, turn, view)
    elif was_unread is None and count == 1 and view.followed_since <= said[-1].ts:
        spells = _until_free(said[-1], 2, turn, view)
    else:
        spells = _spells_after(said[-1].ts, turn, view)[:1]
    ending = _ending_at(groups[max(own, len(groups) - 1 - behind)], turn, view)
    if not (spells and ending):
        return None
    if behind:
        return Ending(*ending[:2], ending.is_certain and count == expected, behind)
    return Ending(ending.last, spells, ending.is_certain and count <= expected and len(spells) == 1)


def plain_left_by(previous: TurnRecord, view: AgentView) -> int:
    """How many plain messages that came behind an earlier question may still be at the agent."""
    since = _spells_after(previous.last_ts, previous, view)
    return 0 if any(spell.has_lasted for spell in since) else previous.plain_left


def _read(turn: TurnRecord, seq: int, envelope: Json) -> Said:
    ts = envelope["ts"] if is_number(envelope.get("ts")) else turn.last_ts
    return Said(seq, ts, envelope.get("replyTo") == turn.id, answers_plain_message(turn, envelope))


def _came_before_reading(turn: TurnRecord, view: AgentView, ts: float) -> bool | None:
    """Whether a reply came in the turn that the agent was in when asked. None if not known."""
    if not turn.busy_ts:
        return False
    if any(spell.until > turn.busy_ts and not spell.follows(ts) for spell in view.idle_spells):
        return False
    return True if view.saw_all(turn.busy_ts, ts) else None


def _by_turn(
    said: Sequence[Said], spells: Sequence[IdleSpell], resumptions: Sequence[float] = ()
) -> list[list[Said]]:
    def ends_to_come(reply: Said) -> int:
        idle = sum(spell.follows(reply.ts) for spell in spells)
        return idle + sum(resumed > reply.ts for resumed in resumptions)

    return [list(group) for _, group in itertools.groupby(said, ends_to_come)]


def _count_ended(groups: Sequence[Sequence[Said]], turn: TurnRecord, view: AgentView) -> int:
    return sum(bool(_spells_after(group[-1].ts, turn, view)) for group in groups)


def _spells_after(ts: float, turn: TurnRecord, view: AgentView) -> list[IdleSpell]:
    """The spells in which the agent was idle after a reply. One may have begun before it."""
    return [
        spell
        for spell in view.idle_spells
        if spell.row["ts"] > ts or (spell.follows(ts) and spell.began > turn.asked_ts)
    ]


def _ending_at(group: Sequence[Said], turn: TurnRecord, view: AgentView) -> Ending | None:
    """The end of the agent's turn in which it said these."""
    last = group[-1]
    spells = _spells_after(last.ts, turn, view)[:1]
    if not spells:
        return None
    # Within one millisecond the stamps do not tell which turn a reply was in.
    is_close = any(each.began == last.ts and not each.follows(last.ts) for each in view.idle_spells)
    return Ending(last, spells, view.saw_all(last.ts, spells[0].began) and not is_close)


def _until_free(last: Said, most: int, turn: TurnRecord, view: AgentView) -> list[IdleSpell]:
    """The spells from a reply until the agent has had nothing to turn to, or none before that."""
    spells = _spells_after(last.ts, turn, view)
    for count, spell in enumerate(spells, 1):
        if spell.has_lasted or count == most:
            return spells[:count]
    return []
