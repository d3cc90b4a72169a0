"""Which turn a DM is a reply in, and what that reply does to the turn.

An agent's DM belongs to the turn whose mark it has. Its ``replyTo`` and ``contextId`` cannot be
trusted, since a connector ties each DM to the oldest question that is still unanswered:

    we send    question 1, code A
    it sends   "[A] I'll ask billing"       tied to 1, and goes idle
    we send    question 2, code B
    it sends   "[A done] Refund approved"   tied to 2, but the result of 1

Any other peer ties each reply to its question. The first reply that is not progress is the result.
"""

from __future__ import annotations

from cotal_sync._engine import Dm
from cotal_sync._rules import asking
from cotal_sync._rules.inbox import ReplyMatch
from cotal_sync._store import turns
from cotal_sync._store.turn_record import TurnRecord
from cotal_sync._turns import messages
from cotal_sync._turns.states import MeshView, TurnChanges
from cotal_sync._wire import extensions, marks
from cotal_sync._wire.jsontext import Json, is_number
from cotal_sync._wire.names import fold, owner_of
from cotal_sync.errors import DataMismatchError

MAX_CORRECTIONS = 2
#: How often a DM is put off for the roster to show its sender's new id.
_TRIES_FOR_ROSTER = 4
#: Seconds for which a DM is put off for the receipt that says whether it follows the question.
_WAIT_FOR_RECEIPT = 30.0


def match(changes: TurnChanges, dm: Dm) -> ReplyMatch:
    """Record a DM in its turn, if it has one. Doing so twice changes nothing."""
    found = marks.find(dm.envelope)
    tied = _tied_turn(changes, dm)
    is_asked_agent = tied and tied.to_agent and tied.peer == dm.sender
    from_agent = is_asked_agent or changes.peers.is_agent(dm.sender)
    if tied and not from_agent and (dm.sender in changes.peers.rows or not found):
        return _match_tied(changes, dm, tied)
    if len({mark.code for mark in found}) == 1:
        code = found[0].code
        known = [tied] if tied and tied.mark == code else turns.with_mark(changes.tx, code)
        for turn in known:
            if _was_asked(changes, dm, turn):
                _record_marked(changes, dm, turn, done=found[0].done)
                return ReplyMatch.RECORDED
        if known:
            return ReplyMatch.NOT_A_REPLY
    unclaimed = match_without_turn(changes.view, dm, changes.tx.scope)
    if unclaimed is ReplyMatch.NOT_A_REPLY:
        return _match_unmarked(changes, dm, tied, has_marks=bool(found))
    return unclaimed


def match_without_turn(view: MeshView, dm: Dm, scope: str | None) -> ReplyMatch:
    """What a DM is, if no turn of the store with this scope has a claim on it."""
    named_scope = asking.chat_scope(dm.envelope, view.chat_tag)
    # Without a replyTo it may be a question that a sibling has put to this very identity.
    if named_scope not in (None, scope) and "replyTo" in dm.envelope:
        return ReplyMatch.FOREIGN
    is_marked = len({mark.code for mark in marks.find(dm.envelope)}) == 1
    return ReplyMatch.UNKNOWN_MARK if is_marked else ReplyMatch.NOT_A_REPLY


def _tied_turn(changes: TurnChanges, dm: Dm) -> TurnRecord | None:
    reply_to = dm.envelope.get("replyTo")
    context_id = dm.envelope.get("contextId")
    tx = changes.tx
    if type(reply_to) is str:
        return turns.get(tx, messages.turn_id_in(reply_to))
    if reply_to is None and type(context_id) is str:
        turn = turns.first_in(tx, context_id, "open") or turns.first_in(tx, context_id, "sending")
        # A question carries the context too, and a peer may be asking itself.
        return turn if turn and turn.id != messages.turn_id_in(dm.envelope["id"]) else None
    return None


def _was_asked(changes: TurnChanges, dm: Dm, turn: TurnRecord) -> bool:
    """Whether the DM's sender was asked. A colleague who was forwarded the note does not count."""
    if dm.sender in turn.asked:
        return True
    row = changes.peers.rows.get(dm.sender)
    role = (row["card"] if row else dm.envelope["from"]).get("role")
    return turn.is_task and not turn.to_agent and role == turn.role


# An agent's DMs.


def _record_marked(changes: TurnChanges, dm: Dm, turn: TurnRecord, *, done: bool) -> None:
    envelope = marks.hide(dm.envelope)
    _note_answerer(changes, dm, turn, is_agent=True)
    seq = _add_reply(changes, turn, dm, envelope) if envelope.get("parts") else None
    if not done or turn.phase == "closed":
        changes.save(turn)
    elif turn.finished:
        changes.release(turn)
    elif seq is not None:
        conclude(changes, turn, seq, envelope)
    elif not envelope.get("parts") and dm.seq > (turn.sent_seq or 0):
        turn.done_seq, turn.done_by = dm.seq, dm.sender
        changes.save(turn)


def _match_unmarked(
    changes: TurnChanges, dm: Dm, tied: TurnRecord | None, *, has_marks: bool
) -> ReplyMatch:
    """A DM with no mark, or with several, which only a turn with ``marks=False`` can take."""
    if tied and tied.is_with_peer and _was_asked(changes, dm, tied):
        _note_answerer(changes, dm, tied, is_agent=True)
        concerned = [tied]
    else:
        concerned = [turn for turn in turns.with_agents(changes.tx) if turn.peer == dm.sender]
    for turn in concerned:
        if turn.mark is None and not has_marks:
            if turn is tied and turn.sent_seq is None:
                turn.sent_seq = dm.seq - 1
            if turn.sent_seq is None and changes.now - turn.sent_at < _WAIT_FOR_RECEIPT:
                return ReplyMatch.TRY_LATER
            if dm.seq > (turn.sent_seq or turn.after_seq or 0):
                _add_reply(changes, turn, dm, dm.envelope)
                changes.save(turn)
                return ReplyMatch.RECORDED
        elif dm.seq > turn.unmarked_seq:
            turn.unmarked_seq = dm.seq
            changes.save(turn)
    if tied and tied.mark is None and dm.sender in tied.asked and not has_marks:
        _add_reply(changes, tied, dm, dm.envelope)
        changes.save(tied)
        return ReplyMatch.RECORDED
    return ReplyMatch.NOT_A_REPLY


# Other peers' DMs.


def _match_tied(changes: TurnChanges, dm: Dm, turn: TurnRecord) -> ReplyMatch:
    if _is_stored(changes, turn, dm):
        return ReplyMatch.RECORDED
    if turn.finished and dm.seq > (turn.result_seq or 0):
        return ReplyMatch.NOT_A_REPLY
    is_first_holder = turn.is_task and turn.peer is None and turn.attempts > 0
    if not (is_first_holder or _was_asked(changes, dm, turn)):
        if changes.view.inbox is None or not _claims_to_be_namesake(turn, dm):
            return ReplyMatch.NOT_A_REPLY
        if changes.peers.namesake(str(turn.peer), str(turn.peer_name)) != dm.sender:
            is_early = dm.deliveries < _TRIES_FOR_ROSTER
            return ReplyMatch.TRY_LATER if is_early else ReplyMatch.NOT_A_REPLY
    envelope = marks.hide(dm.envelope)
    _note_answerer(changes, dm, turn, is_agent=False)
    seq = _add_reply(changes, turn, dm, envelope)
    error = extensions.find_part(envelope, extensions.ERROR)
    is_progress = extensions.find_part(envelope, extensions.PROGRESS)
    if error and not turn.finished and turn.is_with_peer:
        # An error with no type is a handler's refusal, which another attempt would only repeat.
        changes.fail(turn, None, may_retry="type" in error)
    elif seq is None or error or is_progress or turn.custom_end or turn.finished:
        changes.save(turn)
    else:
        conclude(changes, turn, seq, envelope)
    return ReplyMatch.RECORDED


def _claims_to_be_namesake(turn: TurnRecord, dm: Dm) -> bool:
    """Whether the DM may be from the asked peer under a new id, as after its creds are minted."""
    name = dm.envelope["from"].get("name")
    if type(name) is not str or not (turn.peer and turn.peer_name):
        return False
    is_same_peer = fold(name) == fold(turn.peer_name) and owner_of(dm.sender) == owner_of(turn.peer)
    return is_same_peer and dm.envelope.get("contextId") == turn.context_id


# What both kinds share.


def conclude(changes: TurnChanges, turn: TurnRecord, seq: int, envelope: Json) -> None:
    """End a turn at its last reply, unless that does not fit the turn's schema."""
    sender = envelope["from"]["id"]
    turn.done_seq = None
    if turn.schema is not None:
        try:
            envelope = messages.with_checked_data(envelope, turn.schema)
        except DataMismatchError as error:
            _send_back(changes, turn, sender, error)
            return
        turns.put_reply(changes.tx, turn.id, seq, envelope)
    name = envelope["from"].get("name")
    turn.peer = sender
    turn.peer_name = name if type(name) is str else turn.peer_name
    turn.phase = "closed"
    turns.end_rest(changes.tx, sender)
    changes.succeed(turn, seq, envelope)


def _send_back(
    changes: TurnChanges, turn: TurnRecord, sender: str, error: DataMismatchError
) -> None:
    turn.mismatch = str(error)
    if sender != turn.peer or not turn.is_with_peer:
        changes.save(turn)  # The answer is from an attempt that has failed already.
    elif turn.to_agent and turn.mark and turn.corrections < MAX_CORRECTIONS:
        turn.corrections += 1
        changes.claim_message(turn, "correction")
    else:
        changes.fail(turn, {"reason": "mismatch", "path": error.path})


def _note_answerer(changes: TurnChanges, dm: Dm, turn: TurnRecord, *, is_agent: bool) -> None:
    """A reply shows that the question was stored, and who has taken a task."""
    if turn.finished or not turn.is_with_peer:
        return
    if turn.is_task and not turn.to_agent:
        name = dm.envelope["from"].get("name")
        turn.note_peer(dm.sender, name if type(name) is str else None)
        if not (is_agent or dm.sender in changes.peers.rows):
            changes.unlisted_workers.add(str(turn.role))
    if turn.peer != dm.sender:
        return
    if is_agent and not turn.to_agent:
        turn.to_agent = True
        if changes.view.inbox is None:
            changes.open_source(turn, dm.seq)
    if turn.messages == 1:
        changes.note_sent(turn)


def _add_reply(changes: TurnChanges, turn: TurnRecord, dm: Dm, envelope: Json) -> int | None:
    """Store a reply. Returns its sequence in the turn, or None if it is stored already."""
    if _is_stored(changes, turn, dm):
        return None
    seq = dm.seq
    if seq <= turn.last_seq and turns.replies_of(changes.tx, turn.id, seq - 1, 1)[0][0] == seq:
        seq = turn.last_seq + 1  # A restored broker has given this sequence out twice.
    turns.put_reply(changes.tx, turn.id, seq, envelope)
    turn.replied_at = changes.now
    if seq > turn.last_seq:
        turn.last_seq = seq
        turn.last_ts = envelope["ts"] if is_number(envelope.get("ts")) else 0
    return seq


def _is_stored(changes: TurnChanges, turn: TurnRecord, dm: Dm) -> bool:
    if dm.seq > turn.last_seq:
        return False
    for seq, reply in turns.replies_of(changes.tx, turn.id, dm.seq - 1):
        is_same = reply["id"] == dm.envelope["id"] and reply["from"]["id"] == dm.sender
        if is_same and (reply["id"] or seq == dm.seq):
            return True
    return False
