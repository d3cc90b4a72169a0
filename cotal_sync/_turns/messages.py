"""Writes the messages that a turn sends, and checks an answer against its turn's schema."""

from __future__ import annotations

from typing import NamedTuple

from jsonschema.exceptions import best_match

from cotal_sync._store.turn_record import TurnRecord
from cotal_sync._wire import jsontext, marks
from cotal_sync._wire.envelopes import EnvelopeEncoder, Route, seal
from cotal_sync._wire.jsontext import Json
from cotal_sync._wire.parts import read_data, read_text
from cotal_sync._wire.schema import Validator, json_in
from cotal_sync.errors import DataMismatchError

_ID_LENGTH = 36
_LONGEST_REASON = 300


class TurnMessage(NamedTuple):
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


def route_of(turn: TurnRecord) -> Route:
    """Where a turn's newest question goes."""
    if turn.is_task or turn.peer is None:
        return Route("anycast", str(turn.role))
    return Route("dm", turn.peer)


def write(turn: TurnRecord, content: str) -> TurnMessage:
    """A turn's newest message. ``content`` is the question as the application gave it."""
    route = route_of(turn) if turn.message_kind == "question" else Route("dm", str(turn.peer))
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
    route = route_of(turn)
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
