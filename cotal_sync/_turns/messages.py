"""The messages that a turn sends, the check of its answer, and the error with which it fails."""

from __future__ import annotations

from jsonschema.exceptions import best_match
from msgspec import Struct

from cotal_sync._store.turn_record import TurnRecord
from cotal_sync._wire import extensions, jsontext, marks
from cotal_sync._wire.envelopes import EnvelopeEncoder, Route, seal
from cotal_sync._wire.jsontext import Json
from cotal_sync._wire.names import quoted
from cotal_sync._wire.parts import read_data, read_text
from cotal_sync._wire.presence import read_condition
from cotal_sync._wire.schema import Validator, json_in
from cotal_sync.errors import (
    CotalError,
    DataMismatchError,
    NotSentError,
    PeerFailedError,
    TurnCancelledError,
)

_ID_LENGTH = 36
_LONGEST_REASON = 300
#: The error's text for each ``reason`` of a failed turn. Only format 1 stored "restarted".
_ACCOUNTS = {
    "offline": "is offline",
    "unmarked": (
        "did not mark its answer, even when reminded, so there is no telling whether it has "
        "finished; for a model that ignores the note, use conversation(..., marks=False)"
    ),
    "ignored": "went idle without replying",
    "restarted": "has restarted since its last reply, so its answer may be incomplete",
    "stream lost": "was asked before the broker lost its DMs, so its answer cannot be followed",
    "inbox lost": (
        "was asked before the creds were minted again, and what it said since is in an inbox that "
        "only the old ones could read; see replies(), and ask again"
    ),
}


class TurnMessage(Struct, frozen=True):
    """A question, a reminder or a correction that this process has claimed, and must send."""

    id: str
    turn_id: str
    sender: Json
    route: Route
    #: The members of its envelope that differ from message to message, as JSON text.
    content: str


def newest_message_id(turn: TurnRecord) -> str:
    """The broker drops a repeated id, so each later message adds its number to the turn's id."""
    return turn.id if turn.messages <= 1 else f"{turn.id}-{turn.messages}"


def turn_id_in(message_id: str) -> str:
    return message_id[:_ID_LENGTH]


def _route_of(turn: TurnRecord) -> Route:
    """Where a turn's newest question goes."""
    if turn.is_task or turn.peer is None:
        return Route("anycast", str(turn.role))
    return Route("dm", turn.peer)


def write(turn: TurnRecord, content: str) -> TurnMessage:
    """A turn's newest message. ``content`` is the question as the application gave it."""
    route = _route_of(turn) if turn.message_kind == "question" else Route("dm", str(turn.peer))
    if turn.message_kind != "question" or turn.has_note:
        members = jsontext.load_object(jsontext.to_bytes(f"{{{content}}}"))
        content = jsontext.dump(_for_agent(turn, members))[1:-1].decode()
    content += f',"contextId":"{turn.context_id}"'
    return TurnMessage(newest_message_id(turn), turn.id, turn.sender, route, content)


def _for_agent(turn: TurnRecord, question: Json) -> Json:
    """The members of a question with its note, or of a reminder or a correction that quotes it."""
    code = turn.mark or ""
    parts = question["parts"]
    if turn.message_kind == "question":
        return question | {"parts": marks.add_note(parts, marks.note(code, turn.schema))}
    quote = read_text(parts) or jsontext.to_text(read_data(parts))
    if turn.message_kind == "reminder":
        text = marks.reminder(code, quote, turn.schema)
    else:
        text = marks.correction(code, quote, turn.schema, str(turn.mismatch))
    return {"parts": [{"kind": "text", "text": text}]}


def question_body(turn: TurnRecord, space: str, content: str) -> bytes:
    """The envelope of a turn's question, as the application sees it."""
    content += f',"contextId":"{turn.context_id}"'
    draft = EnvelopeEncoder(space, turn.sender).draft(turn.id, int(turn.created_at * 1000), content)
    route = _route_of(turn)
    return seal(draft, route.kind, route.target)


def with_checked_data(envelope: Json, schema: Json) -> Json:
    """An answer whose first data part is the JSON that it holds. Raises DataMismatchError."""
    parts = envelope.get("parts")
    value = read_data(parts)
    if value is None:
        value = json_in(read_text(parts), schema)
        parts = [{"kind": "data", "data": value}, *(parts or ())]
    checked = envelope | {"parts": parts}
    try:
        jsontext.load(jsontext.dump(checked))  # Inside the envelope, the JSON may nest too deeply.
        error = best_match(Validator(schema).iter_errors(value))
    except Exception as failure:  # A peer chose the value, so the validator may raise anything.
        reason = str(failure)[:_LONGEST_REASON]
        raise DataMismatchError(f"it cannot be checked: {reason}", path="data") from None
    if error:
        path = jsontext.spell_path(["data", *error.absolute_path])
        raise DataMismatchError(f"at {path}, {error.message[-_LONGEST_REASON:]}", path=path)
    return checked


def asked_of(record: TurnRecord) -> str:
    """A turn's peer or role, as an error names it."""
    if record.peer is None:
        return f"role {record.role!r}"
    return quoted(record.peer_name or record.peer)


def error_of(record: TurnRecord, result: Json | None) -> CotalError | None:
    """Why a turn has no answer, if it has ended without one. ``result`` is its last reply."""
    if record.state == "cancelled":
        return TurnCancelledError("the turn was cancelled")
    if record.state != "failed":
        return None
    if record.failure is None:
        return extensions.remote_error(result or {}) or CotalError("the turn failed")
    who = f"the agent {asked_of(record)}" if record.to_agent else asked_of(record)
    reason = record.failure["reason"]
    if record.failure.get("condition"):
        condition = read_condition(record.failure["condition"])
        detail = f": {quoted(condition.message)}" if condition.message else ""
        text = f"{who} stopped work with the condition {condition.code}{detail}"
        return PeerFailedError(text, condition=condition)
    if reason == "mismatch":
        text = f"the answer of {who} does not fit returns=: {ascii(record.mismatch)[1:-1]}"
        return DataMismatchError(text, path=record.failure["path"])
    if reason in _ACCOUNTS:
        return PeerFailedError(f"{who} {_ACCOUNTS[reason]}")
    return NotSentError(f"the question was {reason}")
