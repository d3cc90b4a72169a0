"""The events of a stand-in agent, published as a connector publishes them."""

from __future__ import annotations

import contextlib
import itertools
import uuid
from collections.abc import Iterator
from typing import Any

from cotal_sync._engine import Engine, now_ms
from cotal_sync._wire import activity, jsontext
from cotal_sync._wire.jsontext import Json
from cotal_sync.endpoint import CotalEndpoint
from cotal_sync.errors import CotalError


class EventWriter:
    """The writer of one agent's frames. It numbers them, and knows which run is open."""

    def __init__(self, endpoint: CotalEndpoint, *, is_on: bool) -> None:
        self._is_on = is_on
        self._endpoint = endpoint
        self._epoch = str(uuid.uuid4())
        self._seq = 0
        self._ids = map(str, itertools.count(1))
        self._run_id = ""
        self._message_id: str | None = None

    def begin_run(self) -> None:
        self._run_id = next(self._ids)
        self._publish([_event("RUN_STARTED", threadId=self._epoch, runId=self._run_id)])

    def end_run(self, *, failed: bool) -> None:
        end = _event("RUN_FINISHED", threadId=self._epoch, runId=self._run_id)
        if failed:
            end = _event("RUN_ERROR", message="run failed")
        self._publish([*self._end_message(), end])

    def write(self, text: str) -> None:
        start = []
        if self._message_id is None:
            self._message_id = next(self._ids)
            start = [_event("TEXT_MESSAGE_START", messageId=self._message_id, role="assistant")]
        content = _event("TEXT_MESSAGE_CONTENT", messageId=self._message_id, delta=text)
        self._publish([*start, content])

    @contextlib.contextmanager
    def tool_call(self, name: str, arguments: Any) -> Iterator[None]:
        call_id = next(self._ids)
        start = _event("TOOL_CALL_START", toolCallId=call_id, toolCallName=name)
        events = [*self._end_message(), start, _event("TOOL_CALL_END", toolCallId=call_id)]
        payload = _event("TOOL_CALL_ARGS", toolCallId=call_id, delta=jsontext.to_text(arguments))
        self._publish(events, None if arguments is None else payload)
        result = {"toolCallId": call_id, "isError": True}
        try:
            yield
            del result["isError"]
        finally:
            self._publish([_event("CUSTOM", name="cotal.toolResult", value=result)])

    def _end_message(self) -> list[Json]:
        message_id, self._message_id = self._message_id, None
        return [_event("TEXT_MESSAGE_END", messageId=message_id)] if message_id else []

    def _publish(self, events: list[Json], payload: Json | None = None) -> None:
        if not self._is_on:
            return
        self._seq += 1
        head = {"kind": activity.FRAME, "protocol": activity.PROTOCOL, "threadId": self._epoch}
        frame = {**head, "runId": self._run_id, "epoch": self._epoch, "seq": self._seq}
        channel = activity.channel_of(self._endpoint.id)

        async def publish_payload(engine: Engine) -> None:
            # The payload rail is no channel, so no call of the endpoint's can publish on it.
            space, sender = engine.ctx.space, engine.ctx.sender
            post: Json = {"id": str(uuid.uuid4()), "ts": now_ms(), "space": space.name}
            post |= {"channel": channel, "from": sender, "parts": [frame | {"events": [payload]}]}
            connection = await engine.connections.connection()
            connection.publish(activity.payload_subject(space, sender["id"]), jsontext.dump(post))

        with contextlib.suppress(CotalError):  # An agent works on when its events cannot be sent.
            if payload:
                self._endpoint._sessions.call("publishing a payload", publish_payload, None)
            self._endpoint.multicast(channel, parts=[frame | {"events": events}])


def _event(type: str, **members: Any) -> Json:
    return {"type": type, "timestamp": now_ms(), **members}
