"""A conversation as HTML, with what its agent is doing meanwhile."""

from __future__ import annotations

import itertools
import json
from collections.abc import Callable, Iterable, Sequence

from msgspec import Struct

from cotal_sync._notebook import markdown, markup
from cotal_sync._notebook.live import LiveView
from cotal_sync._wire import marks
from cotal_sync._wire.activity import ActivityEvent
from cotal_sync._wire.extensions import PROGRESS
from cotal_sync._wire.messages import Message
from cotal_sync._wire.parts import DataPart, ExtensionPart, Part, TextPart, read_text

MAX_TURNS = 50
_MAX_STEPS = 6
#: How much of the end of a message is shown while an agent writes it.
_MAX_DRAFT = 400

_GREY = "rgba(128,128,128,.45)"
_BLUE = "#2f7de1"
_STATES = {"queued": "queued", "sent": "waiting for the answer", "cancelled": "cancelled"}


class TurnText(Struct, frozen=True):
    """One turn, as it is shown."""

    question: Message
    replies: Sequence[Message]
    state: str
    error: str | None = None
    seconds: float | None = None
    #: The id of the agent that has the question. It is None for any other kind of peer.
    agent_id: str | None = None


class LiveTranscript(Struct, frozen=True):
    """A turn or a conversation, as a live display reads it."""

    #: A new display replaces an earlier display with the same key.
    key: str
    #: Gives the heading and the turns as they are now.
    read: Callable[[], tuple[str, list[TurnText]]]
    #: Whether the display ends once no turn is open.
    ends: bool


ShowLive = Callable[[LiveTranscript], LiveView]


class Steps:
    """The latest steps of an agent's open run: the text that it writes, and its tool calls."""

    def __init__(self) -> None:
        #: The text of each message and the last event of each call, oldest first.
        self._steps: dict[object, str | ActivityEvent] = {}

    def add(self, event: ActivityEvent) -> None:
        if event.type in ("run_start", "run_end"):
            self._steps.clear()
        elif event.type == "text":
            text = f"{self._steps.get(event.message_id, '')}{event.text}"
            self._steps[event.message_id] = (
                text if len(text) <= _MAX_DRAFT else "…" + text[-_MAX_DRAFT:]
            )
        elif event.call:
            self._steps["call", event.call.id] = event
        if len(self._steps) > _MAX_STEPS:
            del self._steps[next(iter(self._steps))]

    def html(self) -> str:
        if not self._steps:
            return ""
        # The events cover the agent's work for every asker, so the label does not say "on this".
        lines = "".join(map(_step, self._steps.values()))
        return _entry("The agent is working", f'<div style="opacity:.75">{lines}</div>', "dotted")


def _step(step: str | ActivityEvent) -> str:
    if isinstance(step, str):
        # A model may write a reply's mark in its own output too.
        text = read_text(marks.hide({"parts": [{"kind": "text", "text": step}]})["parts"])
        return f'<div style="white-space:pre-wrap;margin:.2em 0">{markup.escape(text)}</div>'
    assert step.call
    sign = "…" if step.type == "tool_start" else "✗" if step.call.is_error else "✓"
    call = markup.escape(markup.describe_call(step.call))
    return f'<div style="margin:.2em 0">{sign} <code>{call}</code></div>'


def content_of(message: Message) -> str:
    """All of a message's text, and its data as JSON."""
    return "\n".join(
        part.text if isinstance(part, TextPart) else _json(part, separators=(",", ":"))
        for part in message.parts
        if isinstance(part, TextPart | DataPart)
    )


def message_html(message: Message) -> str:
    return _page(_message(message))


def transcript(
    title: str,
    turns: Iterable[TurnText],
    notes: Iterable[str] = (),
    alert: str = "",
    steps: Steps | None = None,
) -> str:
    """The turns in order. The agent's ``steps`` go under the turn that awaits its answer."""
    return _page(markup.heading(title, notes, alert) + "".join(_turn(t, steps) for t in turns))


def _turn(turn: TurnText, steps: Steps | None) -> str:
    pieces = [_message(turn.question, _GREY)]
    for is_progress, replies in itertools.groupby(turn.replies, _is_progress):
        if is_progress:
            pieces.append(_progress(list(replies), is_open=turn.state != "done"))
        else:
            pieces += map(_message, replies)
    if turn.state == "failed":
        pieces.append(f"<div>{markup.warning('failed')} {markup.escape(turn.error)}</div>")
    elif turn.state in _STATES:
        doing = steps.html() if steps and turn.state == "sent" else ""
        pieces.append(doing or f"<div>{markup.faint(_STATES[turn.state])}</div>")
    elif turn.seconds is not None:
        took = f"{turn.seconds:.1f}s" if turn.seconds < 60 else markup.age(turn.seconds)
        pieces.append(f'<div style="font-size:.9em">{markup.faint(f"answered in {took}")}</div>')
    return "".join(pieces)


def _is_progress(message: Message) -> bool:
    return _progress_part(message) is not None


def _progress_part(message: Message) -> ExtensionPart | None:
    extensions = (part for part in message.parts if isinstance(part, ExtensionPart))
    return next((part for part in extensions if part.kind == PROGRESS), None)


def _progress(reports: list[Message], *, is_open: bool) -> str:
    """The reports of the latest attempt, which are folded away once there is an answer."""
    texts: list[str] = []
    for report in reports:
        if (part := _progress_part(report)) and part.fields.get("first"):
            texts.clear()
        texts.append(content_of(report))
    # A model's tokens carry their own spaces, so join them as they are. Other reports are lines.
    is_stream = any(text != text.strip() for text in texts)
    body = markdown.render(("" if is_stream else "\n").join(texts))
    if not is_open:
        return f'<details style="opacity:.6"><summary>progress</summary>{body}</details>'
    return _entry(reports[-1].sender.name, body, "dotted")


def _message(message: Message, colour: str = _BLUE) -> str:
    return _entry(message.sender.name, "".join(map(_part, message.parts)), colour=colour)


def _part(part: Part) -> str:
    if isinstance(part, TextPart):
        return markdown.render(part.text)
    if isinstance(part, DataPart):
        return markdown.code_block(_json(part))
    return "" if isinstance(part, ExtensionPart) else markup.faint(f"[artifact {part.name}]")


def _json(part: DataPart, separators: tuple[str, str] | None = None) -> str:
    # A peer's 1e999 is read as an infinity, which json.dumps shows and our own writer refuses.
    return json.dumps(part.data, ensure_ascii=False, separators=separators)


def _entry(speaker: str, body: str, line: str = "solid", colour: str = _BLUE) -> str:
    return (
        f'<div style="margin:.7em 0 .4em;padding-left:.8em;border-left:3px {line} {colour}">'
        f'<div style="font-weight:600">{markup.escape(speaker)}</div>{body}</div>'
    )


def _page(body: str) -> str:
    style = "max-width:56em;overflow-wrap:anywhere"
    return f'<div class="{markup.NO_MATH}" style="{style}">{body}</div>'
