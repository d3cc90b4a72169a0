"""The subjects on which services are called, and on which they answer."""

from __future__ import annotations

import re
from typing import NamedTuple

from cotal_sync._wire import jsontext, names
from cotal_sync._wire.grants import Rules
from cotal_sync._wire.identity import Identity
from cotal_sync._wire.names import Space
from cotal_sync._wire.services.values import (
    MANAGER,
    MAX_TOKEN,
    Incarnation,
    Invocation,
    Target,
    not_executed,
)
from cotal_sync.errors import BadMessageError

_HEX_TOKEN = re.compile(r"[0-9a-f]{32}")
_INCARNATION = re.compile(rf"({names.LIFECYCLE_UID})\.(0|[1-9][0-9]{{0,14}})\.")


class Caller(NamedTuple):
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

    @property
    def _address(self) -> str:
        return f"{self.owner}.{self.actor}.{self.lifecycle_uid}"

    def command_prefix(self, call: Invocation) -> str:
        service = _token(call.endpoint)
        route = f"inst.{service}.{call.instance}" if call.instance else f"one.{service}"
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
        return f"{self.space.root}.epe.{MANAGER}.*.*.goal.{self._address}.{goal_id}.progress"

    def responder(self, subject: str, endpoint: str) -> Incarnation | None:
        """Who sent a reply, if it is from that service. The broker enforces the subject."""
        return _incarnation_after(f"{self.rail}.reply.{_token(endpoint)}.", subject)

    def reporter(self, subject: str) -> Incarnation | None:
        """Which manager sent a goal's event."""
        return _incarnation_after(f"{self.space.root}.epe.{MANAGER}.", subject)

    def _suffix(self, nonce: str) -> str:
        return ".".join(filter(None, (self._address, self.generation, nonce)))


def _token(endpoint: str) -> str:
    return endpoint.replace(".", "_")


def _target_tokens(target: Target) -> str:
    if target.id is None:
        return target.mode
    if target.mode in ("handle", "exact"):
        return f"{target.mode}.{target.id}.{target.lifecycle_uid}"
    return f"{target.mode}.{target.id.partition('.')[0]}"


def _incarnation_after(prefix: str, subject: str) -> Incarnation | None:
    found = subject.startswith(prefix) and _INCARNATION.match(subject, len(prefix))
    return Incarnation(found[1], int(found[2])) if found else None


def caller_of(space: Space, identity: Identity) -> Caller:
    if identity.lifecycle_uid is None:
        raise not_executed(
            "permission-denied", "this credential may not call services; use an agent's"
        )
    if len(identity.actor) > MAX_TOKEN:
        raise not_executed(
            "bad-request", f"calling a service needs an actor of at most {MAX_TOKEN} characters"
        )
    return Caller(space, identity.owner, identity.actor, identity.lifecycle_uid)


def artifact_subject(space: Space, digest: str) -> str:
    key = f"{space.root}.epc.{digest.removeprefix('sha256:')}"
    return f"$JS.API.DIRECT.GET.{space.stream('EPC')}.{key}"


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
    try:
        row = jsontext.load_object(body)
    except BadMessageError:
        row = {}
    ref = row.get("ref")
    if row.get("version") == 1 and type(ref) is dict:
        holder = [ref.get(key) for key in ("space", "owner", "actor", "uid")]
        ours = [caller.space.name, caller.owner, caller.actor, caller.lifecycle_uid]
        generation = ref.get("generation")
        if holder == ours and type(generation) is str and _HEX_TOKEN.fullmatch(generation):
            return caller._replace(generation=generation)
    raise not_executed(
        "failed-precondition",
        "the issuer's record of this credential is missing, damaged or another agent's; "
        "have the credential issued again",
    )
