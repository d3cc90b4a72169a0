"""Writes requests to services, reads their replies, and decides what a reply proves."""

from __future__ import annotations

from typing import Annotated, Any, Literal, NamedTuple

from msgspec import Meta, Struct

from cotal_sync._wire import jsontext
from cotal_sync._wire.jsontext import Json
from cotal_sync._wire.services.subjects import Caller
from cotal_sync._wire.services.values import (
    BIND_REFUSED,
    MANAGER,
    TARGET_UNMAPPED,
    Incarnation,
    Invocation,
    Version1,
    printable,
)
from cotal_sync._wire.shapes import fits
from cotal_sync.errors import BadMessageError, ServiceError, ServiceTimeoutError
from cotal_sync.types import CallOutcome

_MAX_DEADLINE_MS = 2**31 - 1
#: How many times a call is sent again after a refusal which proves that it did not run.
MAX_RESENDS = 16

Verdict = Literal["answered", "bind-refused", "target-unmapped", "other-incarnation"]

_MANAGER_READS = frozenset(
    (
        *("status", "ps", "slots", "inspect", "list-personas", "show-persona"),
        *("run-status", "run-ps", "goal-result"),
    )
)


class Detail(Struct):
    kind: str


class _Error(Struct):
    code: Annotated[str, Meta(pattern=r"\A[A-Za-z0-9._-]{1,64}\Z")]
    message: str
    outcome: CallOutcome = "unknown"
    details: tuple[Detail, ...] = ()


class ServiceReply(NamedTuple):
    """A service's answer. It has an ``error`` or else ``data``."""

    responder: Incarnation
    data: Any
    error: Json | None

    @property
    def code(self) -> str:
        return str(self.error["code"]) if self.error else ""

    @property
    def outcome(self) -> CallOutcome:
        outcome: CallOutcome = self.error.get("outcome", "unknown") if self.error else "executed"
        return outcome

    def detail(self, kind: str) -> Json | None:
        details = self.error.get("details", ()) if self.error else ()
        return next((detail for detail in details if detail["kind"] == kind), None)


def write_describe(caller: Caller, endpoint: str, request_id: str, seconds: float) -> bytes:
    operation = {"endpoint": endpoint, "command": "describe"}
    return jsontext.dump(_request(caller, operation, request_id, seconds))


def write_request(
    caller: Caller,
    call: Invocation,
    declared: Json,
    bind: Incarnation,
    request_id: str,
    seconds: float,
) -> bytes:
    """The body of a call. ``declared`` is the command's entry in the contract."""
    operation = {
        "endpoint": call.endpoint,
        "command": call.command,
        "inputDigest": declared["inputDigest"],
        "outputDigest": declared["outputDigest"],
    }
    request = _request(caller, operation, request_id, seconds)
    request["bind"] = bind.to_json()
    target = call.target
    if target and target.id:
        owner, _, actor = target.id.partition(".")
        request["target"] = {"owner": owner, "actor": actor, "lifecycleUid": target.lifecycle_uid}
    text = jsontext.to_text(request)
    if call.args is not None:
        text = f'{text[:-1]},"args":{call.args}}}'
    return jsontext.to_bytes(text)


def _request(caller: Caller, operation: Json, request_id: str, seconds: float) -> Json:
    return {
        "v": 1,
        "id": request_id,
        "op": operation,
        "class": "ephemeral",
        "replyExpected": True,
        "deadlineMs": int(max(1, min(seconds * 1000, _MAX_DEADLINE_MS))),
        "from": {"id": f"{caller.owner}.{caller.actor}", "name": caller.actor},
    }


def read_reply(responder: Incarnation | None, body: bytes, request_id: str) -> ServiceReply | None:
    """The reply in a body, or None if it is malformed or answers another request."""
    try:
        reply = jsontext.load_object(body)
    except BadMessageError:
        return None
    if responder is None or reply.get("id") != request_id or not fits(reply.get("v"), Version1):
        return None
    if reply.get("ok") is True and "error" not in reply:
        return ServiceReply(responder, reply.get("data"), None)
    if reply.get("ok") is False and "data" not in reply and fits(reply.get("error"), _Error):
        return ServiceReply(responder, None, reply["error"])
    return None


def error_of(reply: ServiceReply, call: Invocation) -> ServiceError:
    """The exception for a reply that has an error."""
    assert reply.error
    code = reply.code
    kind = ServiceTimeoutError if code == ServiceTimeoutError.code else ServiceError
    return kind(
        f"{call.endpoint} answered {call.command} with {code}: {printable(reply.error['message'])}",
        code=code,
        outcome=reply.outcome,
        details=tuple(reply.error.get("details", ())),
        instance_id=reply.responder.instance_id,
    )


def judge(reply: ServiceReply, bind: Incarnation) -> Verdict:
    """Classify the reply to a call that was bound to the incarnation ``bind``."""
    did_not_run = reply.outcome == "not-executed"
    if did_not_run and (refusal := reply.detail(BIND_REFUSED)):
        coherent = (
            reply.code in ("failed-precondition", "expired")
            and reply.responder != bind
            and _names_incarnation(refusal.get("boundTo"), bind)
            and _names_incarnation(refusal.get("servedBy"), reply.responder)
        )
        if not coherent:
            raise ServiceError(
                "the service's refusal contradicts the call or its own sender, so it proves "
                "nothing; the command may have run",
                code="internal",
                outcome="unknown",
            )
        return "bind-refused"
    if reply.responder != bind:
        return "other-incarnation"
    if did_not_run and reply.code == "expired" and reply.detail(TARGET_UNMAPPED):
        return "target-unmapped"
    return "answered"


def _names_incarnation(value: object, incarnation: Incarnation) -> bool:
    return type(value) is dict and (value.get("instanceId"), value.get("epoch")) == incarnation


def is_read(call: Invocation) -> bool:
    """Whether a call is known to be harmless to repeat. Contracts do not record that."""
    return call.endpoint == MANAGER and call.command in _MANAGER_READS


def other_incarnation_error(
    reply: ServiceReply, bind: Incarnation, call: Invocation
) -> ServiceError:
    restarted = reply.responder.instance_id == bind.instance_id
    who = "a restarted instance" if restarted else "another instance"
    return ServiceError(
        f"{who} of {call.endpoint} answered {call.command}, not the one that was described, so "
        f"its answer is not passed on; the outcome is {reply.outcome}",
        code="expired" if restarted else "failed-precondition",
        outcome=reply.outcome,
        instance_id=reply.responder.instance_id,
    )
