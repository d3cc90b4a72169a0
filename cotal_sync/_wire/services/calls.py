"""The subjects and bodies of requests to services, their replies, and what a reply proves."""

from __future__ import annotations

import re
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct
from msgspec.structs import replace

from cotal_sync._wire import jsontext, names
from cotal_sync._wire.grants import Rules
from cotal_sync._wire.identity import Identity
from cotal_sync._wire.jsontext import Json
from cotal_sync._wire.names import Space
from cotal_sync._wire.services import values
from cotal_sync._wire.services.values import MANAGER, MAX_TOKEN, Target, Version1, not_executed
from cotal_sync._wire.shapes import fits
from cotal_sync.errors import ServiceError, ServiceTimeoutError
from cotal_sync.types import CallOutcome

#: The kinds of an error's detail which show that the service refused before it ran the command.
BIND_REFUSED = "ai.cotal.ep.bind-refused"
TARGET_UNMAPPED = "ai.cotal.ep.target-unmapped"

_MAX_DEADLINE_MS = 2**31 - 1
_HEX_TOKEN = re.compile(r"[0-9a-f]{32}")
_INCARNATION = re.compile(rf"({names.LIFECYCLE_UID})\.(0|[1-9][0-9]{{0,14}})\.")

Verdict = Literal["answered", "bind-refused", "target-unmapped", "other-incarnation"]


class Incarnation(Struct, frozen=True):
    """One run of one instance of a service. A restart keeps the id and changes the epoch."""

    instance_id: str
    epoch: int

    def to_json(self) -> Json:
        return {"instanceId": self.instance_id, "epoch": self.epoch}


class Invocation(Struct, frozen=True):
    """A command to call, with its arguments as JSON text."""

    endpoint: str
    command: str
    args: str | None = None
    target: Target | None = None
    #: The one instance that may answer.
    instance: str | None = None
    #: The instance that runs the target, if known. If it refuses, no other instance is tried.
    host: str | None = None
    #: The request's id. A spawn chooses it in advance, because it is also the goal's id.
    request_id: str | None = None

    @property
    def token(self) -> str:
        """The service's name as subjects spell it."""
        return self.endpoint.replace(".", "_")


class Caller(Struct, frozen=True):
    """Who makes a call.

    A credential is *issued* if its launcher has recorded it in the broker. Only then does it have a
    ``generation``, and its calls go on the subjects under ``ep.v1``, which Cotal calls a *rail*.
    """

    space: Space
    owner: str
    actor: str
    lifecycle_uid: str
    generation: str | None = None

    @property
    def rail(self) -> str:
        return f"{self.space.root}.{'ep.v1' if self.generation else 'ep'}"

    def command_prefix(self, call: Invocation) -> str:
        route = f"inst.{call.token}.{call.instance}" if call.instance else f"one.{call.token}"
        return f"{self.rail}.{route}.{call.command}."

    def request_subject(self, call: Invocation, nonce: str) -> str:
        target = f"{_target_tokens(call.target)}." if call.target else ""
        return f"{self.command_prefix(call)}{target}{self._suffix(nonce)}"

    def reply_filter(self, nonce: str) -> str:
        return f"{self.rail}.reply.*.*.*.{self._suffix(nonce)}"

    def no_responder_subject(self, nonce: str) -> str:
        """A request's NATS reply subject. Only the broker uses it, to say that nothing listens."""
        return f"{self.rail}.reply._nr._nr._nr.{self._suffix(nonce)}"

    def progress_filter(self, goal_id: str) -> str:
        """The manager's events about one goal. Their subjects never have a generation."""
        address = f"{self.owner}.{self.actor}.{self.lifecycle_uid}"
        return f"{self.space.root}.epe.{MANAGER}.*.*.goal.{address}.{goal_id}.progress"

    def _suffix(self, nonce: str) -> str:
        tokens = self.owner, self.actor, self.lifecycle_uid, self.generation, nonce
        return ".".join(filter(None, tokens))


def _target_tokens(target: Target) -> str:
    if target.id is None:
        return target.mode
    if target.mode in ("handle", "exact"):
        return f"{target.mode}.{target.id}.{target.lifecycle_uid}"
    return f"{target.mode}.{target.id.partition('.')[0]}"


def sender_after(prefix: str, subject: str) -> Incarnation | None:
    """The incarnation named after a subject's prefix. Unlike a body, a subject cannot be forged."""
    found = subject.startswith(prefix) and _INCARNATION.match(subject, len(prefix))
    return Incarnation(found[1], int(found[2])) if found else None


def caller_of(space: Space, identity: Identity) -> Caller:
    if identity.lifecycle_uid is None:
        message = "this credential may not call services; use an agent's"
        raise not_executed("permission-denied", message)
    if len(identity.actor) > MAX_TOKEN:
        message = f"calling a service needs an actor of at most {MAX_TOKEN} characters"
        raise not_executed("bad-request", message)
    return Caller(space, identity.owner, identity.actor, identity.lifecycle_uid)


def accepted_subject(caller: Caller, pub: Rules) -> str | None:
    """Where an issued credential reads its generation, or None for any other credential.

    Other credentials can have the same permission, for listing the registry. An issued credential
    differs in having no permission on the unversioned ``ep`` subjects.
    """
    if not pub.excludes(caller.request_subject(Invocation(MANAGER, "describe"), "*")):
        return None
    key = caller.space.key_subject("accepted", "accepted.v1.")
    prefix = f"$JS.API.DIRECT.GET.{caller.space.bucket_stream('accepted')}.{key}"
    return next((prefix + tail for tail in pub.tails(prefix) if _HEX_TOKEN.fullmatch(tail)), None)


def read_accepted(caller: Caller, body: bytes) -> Caller:
    """The caller with the generation that its issuer recorded."""
    row = jsontext.load_or_empty(body)
    ref = object_at(row, "ref")
    holder = [ref.get(key) for key in ("space", "owner", "actor", "uid")]
    is_ours = holder == [caller.space.name, caller.owner, caller.actor, caller.lifecycle_uid]
    generation = text_at(ref, "generation") or ""
    if row.get("version") == 1 and is_ours and _HEX_TOKEN.fullmatch(generation):
        return replace(caller, generation=generation)
    raise not_executed(
        "failed-precondition",
        "the issuer's record of this credential is missing, damaged or another agent's; "
        "have the credential issued again",
    )


def write_request(
    caller: Caller, call: Invocation, seconds: float, bound: tuple[Incarnation, Json] | None = None
) -> bytes:
    """A request's body. All but ``describe`` are bound to an incarnation and a declared command."""
    request: Json = {
        "v": 1,
        "id": call.request_id,
        "op": {"endpoint": call.endpoint, "command": call.command},
        "class": "ephemeral",
        "replyExpected": True,
        "deadlineMs": int(max(1, min(seconds * 1000, _MAX_DEADLINE_MS))),
        "from": {"id": f"{caller.owner}.{caller.actor}", "name": caller.actor},
    }
    if bound:
        incarnation, declared = bound
        request["op"] |= {key: declared[key] for key in ("inputDigest", "outputDigest")}
        request["bind"] = incarnation.to_json()
    target = call.target
    if target and target.id:
        owner, _, actor = target.id.partition(".")
        request["target"] = {"owner": owner, "actor": actor, "lifecycleUid": target.lifecycle_uid}
    text = jsontext.to_text(request)
    if call.args is not None:
        text = f'{text[:-1]},"args":{call.args}}}'
    return jsontext.to_bytes(text)


class Detail(Struct):
    kind: str


class _Error(Struct):
    code: Annotated[str, Meta(pattern=r"\A[A-Za-z0-9._-]{1,64}\Z")]
    message: str
    outcome: CallOutcome = "unknown"
    details: tuple[Detail, ...] = ()


class ServiceReply(Struct, frozen=True):
    """A service's answer. It has an ``error`` or else ``data``."""

    responder: Incarnation
    data: Any
    error: ServiceError | None


def read_reply(caller: Caller, call: Invocation, subject: str, body: bytes) -> ServiceReply | None:
    """The reply in a message, or None if it is malformed or is not the answer to this call."""
    responder = sender_after(f"{caller.rail}.reply.{call.token}.", subject)
    reply = jsontext.load_or_empty(body)
    if not responder or reply.get("id") != call.request_id or not fits(reply.get("v"), Version1):
        return None
    if reply.get("ok") is True and "error" not in reply:
        return ServiceReply(responder, reply.get("data"), None)
    if reply.get("ok") is not False or "data" in reply or not fits(reply.get("error"), _Error):
        return None
    code, message = reply["error"]["code"], values.printable(reply["error"]["message"])
    kind = ServiceTimeoutError if code == ServiceTimeoutError.code else ServiceError
    error = kind(
        f"{call.endpoint} answered {call.command} with {code}: {message}",
        code=code,
        outcome=reply["error"].get("outcome", "unknown"),
        details=tuple(reply["error"].get("details", ())),
        instance_id=responder.instance_id,
    )
    return ServiceReply(responder, None, error)


def detail_of(error: ServiceError, kind: str) -> Json:
    """An error's first detail of one kind, or an empty dict."""
    return next((detail for detail in error.details if detail["kind"] == kind), {})


def judge(reply: ServiceReply, bind: Incarnation) -> Verdict:
    """Classify the reply to a call that was bound to the incarnation ``bind``."""
    refusal = reply.error if reply.error and reply.error.outcome == "not-executed" else None
    if refusal and (detail := detail_of(refusal, BIND_REFUSED)):
        pairs: list[Any] = [object_at(detail, "boundTo"), object_at(detail, "servedBy")]
        named = [Incarnation(pair.get("instanceId"), pair.get("epoch")) for pair in pairs]
        is_coherent = named == [bind, reply.responder] and reply.responder != bind
        if is_coherent and refusal.code in ("failed-precondition", "expired"):
            return "bind-refused"
        raise values.unreadable(
            "the service's refusal contradicts the call or its own sender, so it proves "
            "nothing; the command may have run"
        )
    if reply.responder != bind:
        return "other-incarnation"
    if refusal and refusal.code == "expired" and detail_of(refusal, TARGET_UNMAPPED):
        return "target-unmapped"
    return "answered"


def other_incarnation(reply: ServiceReply, bind: Incarnation, call: Invocation) -> ServiceError:
    restarted = reply.responder.instance_id == bind.instance_id
    who = "a restarted instance" if restarted else "another instance"
    outcome = reply.error.outcome if reply.error else "executed"
    return ServiceError(
        f"{who} of {call.endpoint} answered {call.command}, not the one that was described, so "
        f"its answer is not passed on; the outcome is {outcome}",
        code="expired" if restarted else "failed-precondition",
        outcome=outcome,
        instance_id=reply.responder.instance_id,
    )


def object_at(record: object, key: str) -> Json:
    """A member that is an object, or else an empty dict."""
    value = record.get(key) if type(record) is dict else None
    return value if type(value) is dict else {}


def text_at(record: object, key: str) -> str | None:
    value = record.get(key) if type(record) is dict else None
    return value if type(value) is str else None
