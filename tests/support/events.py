"""Frames of an agent's event channel, written by hand from Cotal's format."""

import itertools

from tests.support.wire import envelope


def event(type, **members):
    return {"type": type, "timestamp": 1790000000000} | members


def start(run="r1"):
    return event("RUN_STARTED", threadId="t", runId=run)


def finish(run="r1", **members):
    return event("RUN_FINISHED", threadId="t", runId=run, **members)


def delta(text, message="m1"):
    return event("TEXT_MESSAGE_CONTENT", messageId=message, delta=text)


def tool(name, call="c1"):
    return event("TOOL_CALL_START", toolCallId=call, toolCallName=name)


def tool_result(call="c1", **members):
    return event("CUSTOM", name="cotal.toolResult", value={"toolCallId": call} | members)


class Publisher:
    """A peer called ``claude``, and the means to publish frames in its name."""

    def __init__(self, mesh, wire, **options):
        self.endpoint = mesh.connect("claude", **options)
        self.id = self.endpoint.id
        self.subject = f"cotal.main.chat.{self.id}.events.{self.id}"
        self.wire = wire
        self.numbers = itertools.count(1)

    def post(self, *events, sender=None, **members):
        frame = {"kind": "ag-ui.frame", "protocol": "ag-ui/0.0.57", "threadId": "t", "runId": "r1"}
        frame |= {"epoch": "e1", "events": events} | members
        frame["seq"] = members.get("seq") or next(self.numbers)
        return envelope(sender=sender or self.id, channel=f"events.{self.id}", parts=[frame])

    def send(self, *events, **members):
        self.wire.store(self.subject, self.post(*events, **members))

    def send_payload(self, *events, **members):
        self.wire.publish(f"cotal.main.evp.{self.id}", self.post(*events, **members))
