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
_LONGEST_QUEUE = 16
#: The end of the turn that the agent was in, and that of its next.
_THIS_AND_NEXT = 2


class Said(NamedTuple):
    """One reply, and whether it is tied to the question or to a plain message."""

    seq: int
    ts: float
    is_tied: bool = False
    is_tied_to_plain: bool = False


class _Order(NamedTuple):
    """Where the question stands among our plain messages."""

    #: The reply that is tied to it, or else the first.
    first: Said
    #: The plain messages that replies before and after that one are tied to.
    tied_ahead: int
    behind: int
    #: Whether the replies began in the turn that the agent was in when asked. None if not known.
    was_unread: bool | None


class Ending(NamedTuple):
    """How the agent's turn for the question ended."""

    last: Said
    #: The idle spell after ``last``. Any more end silent turns, one of which may be the question's.
    spells: Sequence[IdleSpell]
    #: Whether the replies, and the first of ``spells``, are known to be the question's.
    is_certain: bool
    #: The start of the latest spell on which this rests.
    decided_at: float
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
    order = _Order(
        first,
        tied_ahead=sum(each.is_tied_to_plain and each.seq < first.seq for each in said),
        behind=sum(each.is_tied_to_plain and each.seq > first.seq for each in said),
        was_unread=_came_before_reading(turn, view, said[0].ts),
    )
    is_first = order.was_unread is False and not (order.tied_ahead or turn.plain_ahead)
    if order.behind and is_first:
        return _end_of_first_turn(turn, view, said, order)
    return _end_after_all_turns(turn, view, said, order)


def _end_of_first_turn(
    turn: TurnRecord, view: AgentView, said: Sequence[Said], order: _Order
) -> Ending | None:
    """For a question that the agent took first. The next question waits for the rest."""
    own, *later = _turns_from(order.first, said, view)
    ending = _ending_at(own[-1], turn, view)
    if ending is None:
        return None
    ended = sum(bool(_spells_after(replies[-1].ts, turn, view)) for replies in later)
    return ending._replace(
        is_certain=ending.is_certain and view.saw_all(order.first.ts, own[-1].ts),
        plain_behind=order.behind,
        plain_left=max(0, order.behind - ended),
    )


def _end_after_all_turns(
    turn: TurnRecord, view: AgentView, said: Sequence[Said], order: _Order
) -> Ending | None:
    """Once each of our messages has had a turn, or the agent has nothing more to turn to."""
    # A resumption may be a wait for approval, so it proves no turn.
    count = len(_by_turn(said, view.idle_spells))
    known = order.tied_ahead + turn.plain_ahead + 1 + order.behind
    # The turn that the agent was in when asked may be for a message that is counted already.
    most = known + int(order.was_unread is not False and not turn.plain_ahead)
    if count >= most or (count >= known and view.followed_since > said[-1].ts):
        patience = 1
    elif count < known or order.behind or (order.was_unread and count == 1):
        patience = _LONGEST_QUEUE
    else:
        patience = _THIS_AND_NEXT
    spells = _until_free(said[-1], patience, turn, view)
    # The last turns are those of the messages behind the question.
    candidates = _turns_from(order.first, said, view)
    own = candidates[max(0, len(candidates) - 1 - order.behind)]
    ending = _ending_at(own[-1], turn, view)
    if not (spells and ending):
        return None
    ending = ending._replace(decided_at=spells[-1].began, plain_behind=order.behind)
    if order.behind:
        return ending._replace(is_certain=ending.is_certain and count == most)
    # A silent turn, which may have failed, is the question's only if it may have had no other.
    if count < known:
        ending = ending._replace(spells=spells)
    elif count == 1:
        ending = ending._replace(spells=spells[:_THIS_AND_NEXT])
    return ending._replace(is_certain=ending.is_certain and count <= most and len(spells) == 1)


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


def _turns_from(first: Said, said: Sequence[Said], view: AgentView) -> list[list[Said]]:
    """The replies of the agent's turn in which it said ``first``, and of each later one."""
    turns = _by_turn(said, view.idle_spells, view.resumptions)
    return [replies for replies in turns if replies[-1].seq >= first.seq]


def _spells_after(ts: float, turn: TurnRecord, view: AgentView) -> list[IdleSpell]:
    """The spells in which the agent was idle after a reply. One may have begun before it."""
    return [
        spell
        for spell in view.idle_spells
        if spell.row["ts"] > ts or (spell.follows(ts) and spell.began > turn.asked_ts)
    ]


def _ending_at(last: Said, turn: TurnRecord, view: AgentView) -> Ending | None:
    """The end of the agent's turn whose last reply this is."""
    spells = _spells_after(last.ts, turn, view)[:1]
    if not spells:
        return None
    # Within one millisecond the stamps do not tell which turn a reply was in.
    is_close = any(each.began == last.ts and not each.follows(last.ts) for each in view.idle_spells)
    ended = spells[0].began
    return Ending(last, spells, view.saw_all(last.ts, ended) and not is_close, decided_at=ended)


def _until_free(last: Said, most: int, turn: TurnRecord, view: AgentView) -> list[IdleSpell]:
    """The spells from a reply until the agent has had nothing to turn to, or none before that."""
    spells = _spells_after(last.ts, turn, view)
    turns = 0
    for index, spell in enumerate(spells):
        turns += int(spell.ends_turn or not index)
        if spell.has_lasted or turns == most:
            return spells[: index + 1]
    return []
