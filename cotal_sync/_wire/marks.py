"""Marks: the codes with which an agent says which turn a DM is for, and whether it is the last.

A question to an agent ends with a *note*, which asks it to begin each DM with ``[code]``, and the
last one with ``[code done]``. A *reminder* asks again for the last one. The words of both were
tried on a real model, so try any new words in the same way before changing them.
"""

from __future__ import annotations

import hashlib
import re
from typing import Any

from msgspec import Struct

from cotal_sync._wire import jsontext
from cotal_sync._wire.jsontext import Json
from cotal_sync._wire.parts import read_text

_NOTE = (
    "\n\nReply to me by DM. Begin each DM about this request with [{code}]. Begin the last one, "
    "which holds your whole answer or a question back to me, with [{code} done] instead."
)
_SCHEMA_REQUEST = " After that, write nothing but JSON that fits this JSON schema: "
_REMINDER = (
    'I have no final answer yet to my request that begins "{start}". When you have it, send me all '
    "of it in one DM that begins with [{code} done], even if you have sent it before. If you are "
    "still working on it, do not reply."
)
_CORRECTION = (
    'Your answer to my request that begins "{start}" does not fit the JSON schema: {reason}. '
    "Send me all of it again, corrected."
)
_QUOTED_CHARACTERS = 80

# A code is five pairs of a letter and a digit, and its first letter is no hex digit. Ordinary
# text in brackets, such as [sha256] or a commit's hash, is therefore never taken for a mark. There
# are 10^11 codes, so a mark from another store is never taken for one of ours.
_LETTERS = "ghjkmnpqrstuvwxyzabcdef"
_FIRST_LETTERS = 17
_DIGITS = "23456789"
_CODE = "[g-z][2-9](?:[a-z][2-9]){4}"
# Models write **[code]**, [**code**] and \[code\] as well.
_MARK = re.compile(
    rf"\\?\[[*_` ]{{0,3}}(?P<code>{_CODE})(?P<done>[*_`:, ]{{1,4}}done)?[*_` ]{{0,3}}\\?\]", re.I
)
_MARK_WITH_EMPHASIS = re.compile(rf"([*_`]{{0,3}}){_MARK.pattern}:?\1:?[ \t]*", re.I)
# A model that is told to write only JSON gives the mark a member of its own, first or last.
_MEMBER = rf'"[^"\n]{{0,40}}"\s*:\s*"\[{_CODE}(?: done)?\]"'
_MARK_AS_MEMBER = re.compile(rf"{_MEMBER}\s*,\s*|,\s*{_MEMBER}")
_ANY_MARK = re.compile(rf"\[[*_` ]{{0,3}}{_CODE}".encode(), re.I)
_NOTE_AT_END = re.compile(
    re.escape(_NOTE).replace(re.escape("{code}"), _CODE) + f"(?:{_SCHEMA_REQUEST}.*)?$"
)
_REMINDER_TEXT = re.compile(
    re.escape(_REMINDER).replace(re.escape("{code}"), _CODE).replace(re.escape("{start}"), ".*")
)


class Mark(Struct, frozen=True):
    """A turn's code, and whether the agent calls this DM the turn's last."""

    code: str
    done: bool


def code_for(turn_id: str) -> str:
    """A turn's code. It is a hash of the turn's id, so a question that is sent again keeps it."""
    digest = hashlib.sha256(turn_id.encode()).digest()
    letters = [digest[0] % _FIRST_LETTERS, *(byte % len(_LETTERS) for byte in digest[1:5])]
    return "".join(_LETTERS[n] + _DIGITS[digest[5 + i] % 8] for i, n in enumerate(letters))


def note(code: str, schema: Json | None) -> str:
    return _NOTE.format(code=code) + _request_for(schema)


def reminder(code: str, question: str, schema: Json | None) -> str:
    return _REMINDER.format(code=code, start=_start_of(question)) + _request_for(schema)


def correction(code: str, question: str, schema: Json | None, reason: str) -> str:
    """The DM that sends back an answer which does not fit the schema."""
    return _CORRECTION.format(start=_start_of(question), reason=reason) + note(code, schema)


def code_in_note(envelope: Json) -> str | None:
    """The code that a question's note, or a correction's, asks for."""
    found = _NOTE_AT_END.search(read_text(envelope.get("parts")))
    return find_in(found[0])[0].code if found else None


def code_in_reminder(envelope: Json) -> str | None:
    text = read_text(envelope.get("parts"))
    return find_in(text)[-1].code if _REMINDER_TEXT.match(text) else None


def add_note(parts: list[Json], text: str) -> list[Json]:
    """A question's parts, ending with a note."""
    last = parts[-1]
    if _is_text(last) and last["text"]:
        return [*parts[:-1], last | {"text": last["text"] + text}]
    return [*parts, {"kind": "text", "text": text}]


def may_be_in(body: bytes) -> bool:
    """A quick test of a message's bytes. False means that it has neither a mark nor a note."""
    # A mark ends within 64 bytes of its bracket, so a long run of base64 after that is not scanned.
    return _ANY_MARK.search(body, 0, body.rfind(b"[") + 64) is not None


def find(envelope: Json) -> list[Mark]:
    """The marks in a DM's text and data, in order. Notes and reminders are skipped."""
    found = []
    for part in _parts_of(envelope):
        if _is_text(part):
            text = "" if _REMINDER_TEXT.match(part["text"]) else _NOTE_AT_END.sub("", part["text"])
        else:
            text = jsontext.dump(part.get("data")).decode() if type(part) is dict else ""
        found += find_in(text)
    return found


def find_in(text: str) -> list[Mark]:
    return [Mark(each["code"].lower(), bool(each["done"])) for each in _MARK.finditer(text)]


def hide(envelope: Json) -> Json:
    """The envelope as the application sees it: with no note and no mark."""
    parts = []
    for part in _parts_of(envelope):
        if _is_text(part):
            text = _hide_in(_MARK_AS_MEMBER.sub("", _NOTE_AT_END.sub("", part["text"])))
            if text or not part["text"]:
                parts.append(part | {"text": text})
        elif type(part) is dict and "data" in part:
            parts.append(part | {"data": _hide_in(part["data"])})
        else:
            parts.append(part)
    return envelope | {"parts": parts} if "parts" in envelope else envelope


def _hide_in(value: Any) -> Any:
    """A JSON value without its marks. A member or an item that is only a mark is left out."""
    if type(value) is str:
        text, count = _MARK_WITH_EMPHASIS.subn("", value)
        return text.strip("\r\n").rstrip() if count else value
    if type(value) is list:
        return [_hide_in(item) for item in value if not _is_only_mark(item)]
    if type(value) is dict:
        return {
            _hide_in(key): _hide_in(item)
            for key, item in value.items()
            if not (_is_only_mark(key) or _is_only_mark(item))
        }
    return value


def _is_only_mark(value: Any) -> bool:
    return type(value) is str and _MARK_WITH_EMPHASIS.fullmatch(value.strip()) is not None


def _request_for(schema: Json | None) -> str:
    return "" if schema is None else _SCHEMA_REQUEST + jsontext.dump(schema).decode()


def _start_of(question: str) -> str:
    words = " ".join(question[: 4 * _QUOTED_CHARACTERS].split())
    return words if len(words) <= _QUOTED_CHARACTERS else words[:_QUOTED_CHARACTERS] + "…"


def _parts_of(envelope: Json) -> list[Any]:
    parts = envelope.get("parts")
    return parts if type(parts) is list else []


def _is_text(part: Any) -> bool:
    return type(part) is dict and part.get("kind") == "text" and type(part.get("text")) is str
