"""Writes the messages that a turn sends, and checks an answer against its turn's schema."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from jsonschema import Draft202012Validator, ValidationError, validators
from jsonschema.exceptions import best_match

from cotal_sync._store.turn_record import TurnRecord
from cotal_sync._wire import jsontext, marks
from cotal_sync._wire.envelopes import EnvelopeEncoder, Route, seal
from cotal_sync._wire.jsontext import Json
from cotal_sync._wire.parts import read_data, read_text
from cotal_sync.errors import BadMessageError, DataMismatchError

_ID_LENGTH = 36
_LONGEST_REASON = 300
_CODE_FENCE = re.compile(r"```[A-Za-z]{0,16}(.*)```", re.DOTALL)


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
    members = jsontext.load_object(jsontext.to_bytes(f"{{{content}}}"))
    code = turn.mark or ""
    route = route_of(turn)
    if turn.message_kind != "question":
        question = read_text(members["parts"]) or jsontext.to_text(read_data(members["parts"]))
        if turn.message_kind == "reminder":
            text = marks.reminder(code, question, turn.schema)
        else:
            text = marks.correction(code, question, turn.schema, str(turn.mismatch))
        members = {"parts": [{"kind": "text", "text": text}]}
        route = Route("dm", str(turn.peer))
    elif turn.has_note:
        members["parts"] = marks.add_note(members["parts"], marks.note(code, turn.schema))
    members["contextId"] = turn.context_id
    content = jsontext.dump(members)[1:-1].decode()
    return TurnMessage(newest_message_id(turn), turn.id, turn.sender, route, content)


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
        value = json_in(read_text(parts))
        parts = [{"kind": "data", "data": value}, *(parts or ())]
    checked = envelope | {"parts": parts}
    try:
        jsontext.load(jsontext.dump(checked))  # Inside the envelope, the JSON may nest too deeply.
        error = best_match(_Validator(schema).iter_errors(value))
    except Exception as failure:  # A peer chose the value, so the validator may raise anything.
        reason = str(failure)[:_LONGEST_REASON]
        raise DataMismatchError(f"it cannot be checked: {reason}", path="data") from None
    if error:
        path = jsontext.spell_path(["data", *error.absolute_path])
        raise DataMismatchError(f"at {path}, {error.message[-_LONGEST_REASON:]}", path=path)
    return checked


def _check_pattern(*arguments: Any) -> Iterator[ValidationError]:
    """Pass over a pattern that ``re`` cannot compile. pydantic has a dialect of its own."""
    with contextlib.suppress(re.error):
        yield from Draft202012Validator.VALIDATORS["pattern"](*arguments)


_Validator = validators.extend(  # type: ignore[no-untyped-call]
    Draft202012Validator, {"pattern": _check_pattern}
)


def json_in(text: str) -> Any:
    """The JSON that a text is, or has in a code fence. Raises DataMismatchError."""
    fenced = _CODE_FENCE.search(text)
    for candidate in (text, fenced[1]) if fenced else (text,):
        try:
            return jsontext.load(jsontext.to_bytes(candidate))
        except BadMessageError:
            continue
    raise DataMismatchError("the answer is not JSON", path="data")
