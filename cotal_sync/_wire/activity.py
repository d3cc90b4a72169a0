"""An agent's event channel: the frames that its connector publishes, read as events.

A frame is a post with one ``ag-ui.frame`` part, which holds a list of AG-UI events. The frames of
one epoch are numbered from 1. Tools' arguments and results travel in frames of the same shape on
a second subject, the payload rail. Frames 7 and 8 of a short run might hold::

    7  RUN_STARTED, TEXT_MESSAGE_START, TEXT_MESSAGE_CONTENT "Look", TEXT_MESSAGE_CONTENT "ing"
    8  TEXT_MESSAGE_END, TOOL_CALL_START Read, TOOL_CALL_END, CUSTOM cotal.toolResult, RUN_FINISHED

They are read as run_start, text, text, message "Looking", tool_start, tool_end and run_end.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from attrs import define, field, frozen

from cotal_sync._wire.jsontext import Json
from cotal_sync._wire.messages import Message
from cotal_sync._wire.names import Space, quoted
from cotal_sync._wire.parts import ExtensionPart
from cotal_sync._wire.shapes import NonEmptyText, read_as
from cotal_sync.types import ActivityType, RunOutcome

T = TypeVar("T")

FRAME = "ag-ui.frame"
PROTOCOL = "ag-ui/0.0.57"
#: The key of a card's ``meta`` that says whether the agent publishes events: "on" or "off".
SWITCH = "ai.cotal.events"
#: The frames that the broker keeps for each agent.
KEPT_FRAMES = 1000

# A peer chooses how many ids it uses and how much it writes, so both are bounded.
_MAX_IDS = 1000
_MAX_CHARACTERS = 1_000_000
_CUT_MARKER = '{"cotalPayloadCut":true'
_KNOWN_TYPE = re.compile(
    "RUN_(STARTED|FINISHED|ERROR)|(TEXT|REASONING)_MESSAGE_(START|CONTENT|END)"
    "|TOOL_CALL_(START|END)"
)


@define
class ToolCall:
    """One call of a tool, which its ``tool_start`` and ``tool_end`` events share.

    ``arguments`` is JSON text. It and ``result`` are filled in as they arrive, and stay empty if
    the agent withholds them. ``is_cut`` says that one of the two was too large to publish.
    """

    id: str
    name: str = ""
    arguments: str = ""
    result: str = ""
    is_error: bool = False
    is_cut: bool = False


@frozen
class ActivityEvent:
    """One step of an agent's work. ``type`` says which of the other fields are set.

    ``ts`` is when it happened, in epoch milliseconds by the agent's clock.
    """

    type: ActivityType
    run_id: str | None = None
    ts: float | None = None
    text: str | None = None
    message_id: str | None = None
    call: ToolCall | None = None
    outcome: RunOutcome | None = None

    @property
    def tool(self) -> str | None:
        """The name of the tool, for ``tool_start`` and ``tool_end``."""
        return self.call.name if self.call else None


class _WireEvent(msgspec.Struct, rename="camel"):
    """An AG-UI event of any type."""

    type: str
    timestamp: float | None = None
    run_id: str | None = None
    message_id: str = ""
    role: str | None = None
    delta: str = ""
    content: str = ""
    tool_call_id: str = ""
    tool_call_name: str = ""
    name: str = ""
    value: Any = None
    outcome: Any = None
    cotal: Json | None = None


class Frame(msgspec.Struct, rename="camel"):
    """A frame, whose events are checked one by one as they are read."""

    protocol: Literal["ag-ui/0.0.57"]
    epoch: NonEmptyText
    run_id: NonEmptyText
    seq: Annotated[int, msgspec.Meta(ge=1)]
    events: Annotated[list[Json], msgspec.Meta(min_length=1)]


def channel_of(agent_id: str) -> str:
    return f"events.{agent_id}"


def channel_subject(space: Space, agent_id: str) -> str:
    """The subject on which only the agent itself can post to its event channel."""
    return space.delivery_subject("channel", agent_id, channel_of(agent_id))


def payload_subject(space: Space, agent_id: str) -> str:
    return f"{space.root}.evp.{agent_id}"


def read_frame(post: Message) -> Frame:
    """The frame in a post. Raises ValueError, with the reason, if it has no valid frame."""
    for part in post.parts:
        if isinstance(part, ExtensionPart) and part.kind == FRAME:
            return read_as(part.fields, Frame)
    raise ValueError(f"the post has no {FRAME} part")


@define
class _Run:
    """A run that has begun and not ended."""

    id: str
    #: The ids of the open messages that are the user's words and not the agent's.
    prompts: dict[str, None] = field(factory=dict)
    #: The text so far of each open message of the agent's.
    texts: dict[str, str] = field(factory=dict)
    calls: dict[str, ToolCall] = field(factory=dict)

    def read_text(self, event: _WireEvent) -> tuple[ActivityType, str] | None:
        """The type and text to give for a ``TEXT_MESSAGE`` event, if it gives any."""
        message_id = event.message_id
        if event.type == "TEXT_MESSAGE_START":
            if event.role == "user":
                _remember(self.prompts, message_id, None)
            return None
        if event.type == "TEXT_MESSAGE_END":
            return ("message", self.texts.pop(message_id)) if message_id in self.texts else None
        if message_id in self.prompts:
            return "prompt", event.delta
        text = self.texts.get(message_id, "") + event.delta
        _remember(self.texts, message_id, text[:_MAX_CHARACTERS])
        return "text", event.delta


class FrameReader:
    """The state that turns one agent's frames into events. It reads each frame once."""

    def __init__(self) -> None:
        #: For each epoch, the last frame that was read on the channel, and on the payload rail.
        self._last_seq: dict[str, int] = {}
        self._last_payload_seq: dict[str, int] = {}
        #: The open run of each epoch.
        self._runs: dict[str, _Run] = {}
        #: The recent calls, by the ids of the run and the call. A payload may follow its run's end.
        self._calls: dict[tuple[str, str], ToolCall] = {}

    def skips_frames(self, frame: Frame) -> bool:
        """Whether there are frames before this one that have not been read."""
        return frame.seq > self._last_seq.get(frame.epoch, 0) + 1

    def read(self, frame: Frame) -> Iterator[ActivityEvent]:
        last = self._last_seq.get(frame.epoch)
        if last is not None and frame.seq <= last:
            return
        _remember(self._last_seq, frame.epoch, frame.seq)
        if last is not None and (missed := frame.seq - last - 1):
            yield ActivityEvent("gap", text=f"{missed} frame(s) were missed")
        # A frame that has the next run's id can begin with the end of the previous run.
        ends = [raw.get("runId") for raw in frame.events if raw.get("type") == "RUN_FINISHED"]
        for raw in frame.events:
            run_id = ends[0] if ends and isinstance(ends[0], str) else frame.run_id
            if raw.get("type") == "RUN_FINISHED":
                del ends[0]
            try:
                event = read_as(raw, _WireEvent)
            except ValueError as error:
                yield ActivityEvent("unreadable", run_id, text=f"a malformed event: {error}")
                continue
            if not (_KNOWN_TYPE.fullmatch(event.type) or event.name == "cotal.toolResult"):
                unknown = f"an unknown event, {quoted(event.type)}"
                yield ActivityEvent("unreadable", run_id, event.timestamp, unknown)
                continue
            run_id = event.run_id or run_id
            run = self._runs.get(frame.epoch)
            if run is None or run.id != run_id:
                yield from self._end_run(frame.epoch, "lost")
                run = _remember(self._runs, frame.epoch, _Run(run_id))
            yield from self._read_event(event, frame.epoch, run)

    def read_payloads(self, frame: Frame) -> None:
        """Attach tools' arguments and results to their calls, which may not have been read yet."""
        if frame.seq <= self._last_payload_seq.get(frame.epoch, 0):
            return
        _remember(self._last_payload_seq, frame.epoch, frame.seq)
        for event in read_as(frame.events, list[_WireEvent]):
            call = self._call(frame.run_id, event.tool_call_id)
            call.is_error |= (event.cotal or {}).get("isError") is True
            if (event.delta or event.content).startswith(_CUT_MARKER):
                call.is_cut = True
            elif event.type == "TOOL_CALL_ARGS":
                call.arguments = (call.arguments + event.delta)[:_MAX_CHARACTERS]
            elif event.type == "TOOL_CALL_RESULT":
                call.result = event.content

    def end_open_runs(self) -> Iterator[ActivityEvent]:
        """End the runs of an agent that has left the mesh."""
        for epoch in list(self._runs):
            yield from self._end_run(epoch, "lost")

    def _read_event(self, event: _WireEvent, epoch: str, run: _Run) -> Iterator[ActivityEvent]:
        def make(type: ActivityType, **fields: Any) -> ActivityEvent:
            return ActivityEvent(type, run.id, event.timestamp, **fields)

        match event.type:
            case "RUN_STARTED":
                yield make("run_start")
            case "RUN_FINISHED":
                interrupted = _member(event.outcome, "type") == "interrupt"
                outcome: RunOutcome = "interrupted" if interrupted else "finished"
                yield from self._end_run(epoch, outcome, event.timestamp)
            case "RUN_ERROR":
                yield from self._end_run(epoch, "failed", event.timestamp)
            case "TEXT_MESSAGE_START" | "TEXT_MESSAGE_CONTENT" | "TEXT_MESSAGE_END":
                if read := run.read_text(event):
                    yield make(read[0], text=read[1], message_id=event.message_id)
            case "REASONING_MESSAGE_CONTENT":
                yield make("reasoning", text=event.delta, message_id=event.message_id)
            case "TOOL_CALL_START":
                call = self._call(run.id, event.tool_call_id)
                call.name = event.tool_call_name
                yield make("tool_start", call=_remember(run.calls, call.id, call))
            case "CUSTOM":  # A call ends here, since TOOL_CALL_END can come before the tool runs.
                if ended := run.calls.pop(str(_member(event.value, "toolCallId")), None):
                    ended.is_error |= _member(event.value, "isError") is True
                    yield make("tool_end", call=ended)

    def _end_run(
        self, epoch: str, outcome: RunOutcome, ts: float | None = None
    ) -> Iterator[ActivityEvent]:
        if run := self._runs.pop(epoch, None):
            for call in run.calls.values():
                yield ActivityEvent("tool_end", run.id, ts, call=call)
            yield ActivityEvent("run_end", run.id, ts, outcome=outcome)

    def _call(self, run_id: str, call_id: str) -> ToolCall:
        key = run_id, call_id
        return self._calls.get(key) or _remember(self._calls, key, ToolCall(call_id))


def _remember(recent: dict[Any, T], key: object, value: T) -> T:
    """Set an entry, and forget the oldest entry if there are too many."""
    recent[key] = value
    if len(recent) > _MAX_IDS:
        del recent[next(iter(recent))]
    return value


def _member(value: object, key: str) -> object:
    return value.get(key) if isinstance(value, dict) else None
