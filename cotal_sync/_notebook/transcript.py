"""A conversation as HTML. Every word of it is a user's or a peer's, and is escaped."""

from __future__ import annotations

import html
import json
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from cotal_sync._notebook.markup import CONTROLS, NO_MATH
from cotal_sync._wire.messages import Message
from cotal_sync._wire.parts import DataPart, TextPart

MAX_TURNS = 50

_SPEAKER = "font-weight:600;text-align:right;vertical-align:top;white-space:nowrap"
_WORDS = "text-align:left;white-space:pre-wrap;overflow-wrap:anywhere"


class TurnText(NamedTuple):
    """One turn, as it is shown."""

    question: Message
    replies: Sequence[Message]
    state: str


def content_of(message: Message) -> str:
    """All of a message's text, and its data as JSON."""
    pieces = []
    for part in message.parts:
        if isinstance(part, TextPart):
            pieces.append(part.text)
        elif isinstance(part, DataPart):
            # A peer's 1e999 is read as an infinity, which this shows and does not refuse.
            pieces.append(json.dumps(part.data, ensure_ascii=False, separators=(",", ":")))
    return "\n".join(pieces)


def message_html(message: Message) -> str:
    return f"<table>{_row(message.sender.name, content_of(message))}</table>"


def transcript(title: str, turns: Iterable[TurnText]) -> str:
    rows = []
    for turn in turns:
        for message in (turn.question, *turn.replies):
            rows.append(_row(message.sender.name, content_of(message)))
        if turn.state != "done":
            rows.append(_row("", f"({turn.state})"))
    return f"<table><caption>{_escape(title)}</caption>{''.join(rows)}</table>"


def _row(speaker: str, words: str) -> str:
    return (
        f'<tr class="{NO_MATH}">'
        f'<th style="{_SPEAKER}">{_escape(speaker)}</th>'
        f'<td style="{_WORDS}">{_escape(words)}</td></tr>'
    )


def _escape(text: str) -> str:
    text = text.expandtabs(4).replace("\r\n", "\n")
    return html.escape(CONTROLS.sub("\ufffd", text))
