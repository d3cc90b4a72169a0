"""Which turn a DM is a reply in, and what a reply tells of its turn."""

from __future__ import annotations

import enum
from collections.abc import Sequence
from typing import NamedTuple

from cotal_sync._rules.turns import TurnRecord, mark_sent
from cotal_sync._wire import extensions
from cotal_sync._wire.jsontext import Json, is_number
from cotal_sync._wire.names import fold, owner_of


class Dm(NamedTuple):
    """A DM that may be a reply."""

    seq: int
    envelope: Json
    from_agent: bool
    #: How often the inbox has offered it. It is infinite for one that cannot be put off.
    deliveries: float = 1
    #: Whether the roster shows its sender as the only live peer of the name that it gives.
    holds_name: bool = False

    @property
    def sender(self) -> str:
        return str(self.envelope["from"]["id"])


class Unattributed(enum.Enum):
    """Why a DM has no turn."""

    NOT_A_REPLY = enum.auto()
    #: It is not yet known where a turn's replies begin, who has taken a task, or who has a name.
    TOO_EARLY = enum.auto()


# How often a DM is put off, at growing intervals. A process that died may have the tied DM that
# would settle the matter. The first, some 80 s, outlasts the ack wait. The second, some 10 s, is
# enough for a process that waits to reclaim it, and a role may always have some task untaken.
_PUT_OFF_WHILE_SENDING = 90
_PUT_OFF_WHILE_UNTAKEN = 20
# Some 3 s, for the roster to show a peer's new id.
_PUT_OFF_FOR_ROSTER = 10


def attribute(dm: Dm, turns: Sequence[TurnRecord]) -> TurnRecord | Unattributed:
    """The turn that a DM is a reply in. ``turns`` are those sending or open, oldest first."""
    asked = [
        turn
        for turn in turns
        if turn.sender["id"] == dm.envelope["to"] and turn.peer in (None, dm.sender)
    ]
    for turn in turns:
        if not _is_answered_by_another(turn, dm):
            continue
        is_namesake = _is_from_namesake(dm, turn)
        is_next_holder = turn.may_change_hands and _holds_role(dm, turn)
        if is_next_holder or (is_namesake and dm.holds_name):
            asked.append(turn)
        elif is_namesake and dm.deliveries < _PUT_OFF_FOR_ROSTER:
            return Unattributed.TOO_EARLY
    tied = _tied_turn(dm, asked)
    # A peer that had no roster row when it was asked may have turned out to be an agent.
    with_agent = [turn for turn in asked if turn.to_agent or (turn.peer and dm.from_agent)]
    if tied is None and len(with_agent) == 1 and not with_agent[0].tied_only:
        (turn,) = with_agent
        if turn.after_seq is not None:
            return turn if dm.seq > turn.after_seq else Unattributed.NOT_A_REPLY
    elif tied is not None:
        ended = tied.final_seq is not None and dm.seq > tied.final_seq
        return Unattributed.NOT_A_REPLY if ended and _ends_at_final(tied) else tied
    if dm.from_agent and any(_may_yet_claim(turn, dm) for turn in asked):
        return Unattributed.TOO_EARLY
    return Unattributed.NOT_A_REPLY


def _is_answered_by_another(turn: TurnRecord, dm: Dm) -> bool:
    """Whether a DM is from a Python peer that has had a turn's question, and is not its peer."""
    envelope = dm.envelope
    if turn.to_agent or dm.from_agent or turn.peer in (None, envelope["from"]["id"]):
        return False
    return envelope.get("replyTo") == turn.id and envelope.get("contextId") == turn.context_id


def _is_from_namesake(dm: Dm, turn: TurnRecord) -> bool:
    """A peer whose creds were minted again answers what it had stored from its new id."""
    sender = dm.envelope["from"]
    if type(sender.get("name")) is not str or not (turn.peer and turn.peer_name):
        return False
    is_same_name = fold(sender["name"]) == fold(turn.peer_name)
    return is_same_name and owner_of(sender["id"]) == owner_of(turn.peer)


def _holds_role(dm: Dm, turn: TurnRecord) -> bool:
    return bool(dm.envelope["from"].get("role") == turn.role)


def _may_yet_claim(turn: TurnRecord, dm: Dm) -> bool:
    if turn.untaken:
        return _holds_role(dm, turn) and dm.deliveries < _PUT_OFF_WHILE_UNTAKEN
    return turn.phase == "sending" and dm.deliveries < _PUT_OFF_WHILE_SENDING


def _tied_turn(dm: Dm, turns: Sequence[TurnRecord]) -> TurnRecord | None:
    reply_to = dm.envelope.get("replyTo")
    for turn in turns:
        if reply_to == turn.id:
            return turn
    if reply_to is not None:
        return None
    # A question carries the context too, and a peer may be asking itself.
    if any(dm.envelope["id"] == turn.id for turn in turns):
        return None
    for turn in turns:
        is_open = turn.final_seq is None or not _ends_at_final(turn)
        if is_open and not turn.to_agent and dm.envelope.get("contextId") == turn.context_id:
            return turn
    return None


def _ends_at_final(turn: TurnRecord) -> bool:
    return not (turn.to_agent or turn.custom_end)


def add_reply(turn: TurnRecord, dm: Dm) -> None:
    """Note a reply. Replies may be noted in any order, and more than once."""
    envelope = dm.envelope
    if turn.peer is None:
        turn.is_task = True
        turn.peer = envelope["from"]["id"]
        # An agent's turn begins at its tied reply. Another peer may have tied earlier ones too.
        if dm.from_agent:
            turn.after_seq = None
    if turn.peer_name is None and type(name := envelope["from"].get("name")) is str:
        turn.peer_name = name
    turn.mixed = turn.mixed or answers_plain_message(turn, envelope)
    turn.to_agent = turn.to_agent or dm.from_agent
    if turn.after_seq is None or turn.after_seq >= dm.seq:
        turn.after_seq = dm.seq - 1
    if turn.phase == "sending":
        mark_sent(turn, None)
    if dm.seq > turn.last_seq:
        turn.last_seq = dm.seq
        turn.last_ts = envelope["ts"] if is_number(envelope.get("ts")) else turn.asked_ts + 1
    is_error = extensions.find_part(envelope, extensions.ERROR) is not None
    if turn.custom_end and not is_error:
        return
    is_progress = extensions.find_part(envelope, extensions.PROGRESS) is not None
    if not is_progress and (turn.final_seq is None or dm.seq < turn.final_seq):
        turn.final_seq = dm.seq
        turn.final_is_error = is_error


def answers_plain_message(turn: TurnRecord, envelope: Json) -> bool:
    """Whether a DM is tied to a DM or task of ours that was no turn, and so waited for nothing."""
    in_conversation = str(envelope.get("contextId")).startswith("chat.")
    return envelope.get("replyTo") not in (None, turn.id) and not in_conversation
