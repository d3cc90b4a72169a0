"""What this library adds to Cotal's messages.

Cotal's connectors show a model each extension part as an error text, and ignore unknown members of
the envelope. So the trace, which goes to any peer, is a member of the envelope. The error and
tasks-only parts go only into replies to this library's questions, known by their ``contextId``.
"""

from __future__ import annotations

from msgspec import Struct

from cotal_sync._wire.jsontext import Json, load, to_text
from cotal_sync._wire.messages import Message, read_message
from cotal_sync.errors import BadMessageError, RemoteError

#: Marks a reply as progress, which does not end its question's turn.
PROGRESS = "cotal-sync.progress"
#: Marks a reply as the report of a failure. The reply's text part says what went wrong.
ERROR = "cotal-sync.error"
#: The envelope's member with the sender's OpenTelemetry trace, as its propagator's fields.
#: Version 0.2.0 sent those fields in the ``context`` of a part of this kind.
TRACE = "cotal-sync.trace"
#: Marks a reply from a role's holder that reads no DMs, and so must be sent no follow-up DM.
TASKS_ONLY = "cotal-sync.tasks-only"
#: The only part of a DM that an endpoint sends to itself, to learn when its inbox has caught up.
BARRIER = "cotal-sync.barrier"
#: The only part of a DM to oneself that asks whether the inbox has a reader. ``store`` names the
#: store in which unread DMs are waiting.
PROBE = "cotal-sync.probe"
#: The only part of a DM to oneself that wraps an unread ``dm``, on its way back from a ``store``.
RETURNED = "cotal-sync.returned"
#: The envelope's member that numbers a reply to a reply 2, a reply to that one 3, and so on.
REPLY_DEPTH = "cotal-sync.replyDepth"
#: Parts that describe one message and its sender, and so are dropped when parts are forwarded.
NOT_FORWARDED = (TRACE, TASKS_ONLY)

_MAX_ERROR_TEXT = 2000


def find_part(envelope: Json, kind: str) -> Json | None:
    """The first part of this kind in a peer's envelope."""
    parts = envelope.get("parts")
    for part in parts if type(parts) is list else ():
        if type(part) is dict and part.get("kind") == kind:
            return part
    return None


def is_barrier(dm: Json) -> bool:
    return bool(dm["from"]["id"] == dm["to"] and dm.get("parts") == [{"kind": BARRIER}])


class ReturnedDm(Struct, frozen=True):
    """The DM that a ``RETURNED`` part wraps, and the store that it has come from."""

    envelope: Json
    body: bytes
    store: object


def returned_part(body: bytes, store: str | None) -> Json:
    # The DM is carried as text, so that wrapping adds nothing to the depth of its nesting.
    return {"kind": RETURNED, "store": store, "dm": body.decode()}


def returned_dm(own_dm: Json) -> ReturnedDm | None:
    """The DM in a ``RETURNED`` part. Pass only our own DMs, since a peer could forge that part."""
    part = find_part(own_dm, RETURNED)
    if part is None:
        return None
    try:
        body = part["dm"].encode()
        envelope = load(body)
        is_dm = type(envelope["id"]) is str and type(envelope["from"]["id"]) is str
    except (AttributeError, BadMessageError, LookupError, TypeError, UnicodeError):
        return None
    return ReturnedDm(envelope | {"to": own_dm["to"]}, body, part.get("store")) if is_dm else None


def reply_depth(envelope: Json) -> int:
    """0 for a message that is no reply, 1 for a reply to such a message, and so on."""
    depth = envelope.get(REPLY_DEPTH)
    return depth if type(depth) is int and depth > 0 else int("replyTo" in envelope)


def with_trace(content: str, fields: dict[str, str]) -> str:
    """Add a trace to the members that ``write_content`` gave."""
    return f'{content},"{TRACE}":{to_text(fields)}'


def read_trace(envelope: Json) -> dict[str, str]:
    fields = envelope.get(TRACE) or (find_part(envelope, TRACE) or {}).get("context")
    if type(fields) is not dict:
        return {}
    return {key: value for key, value in fields.items() if type(value) is str}


def error_part(exception_type: str | None) -> Json:
    return {"kind": ERROR} if exception_type is None else {"kind": ERROR, "type": exception_type}


def remote_error(envelope: Json) -> RemoteError | None:
    """The error that a reply reports, if it reports one."""
    part = find_part(envelope, ERROR)
    if part is None:
        return None
    reply = read_message(envelope)
    return peer_error(reply.text, part.get("type"), reply)


def peer_error(text: str, exception_type: object, reply: Message) -> RemoteError:
    """The error for a failure that a peer has described in a reply."""
    # The words are a peer's, and will reach logs and terminals.
    text = "".join(c if c.isprintable() else repr(c)[1:-1] for c in text[:_MAX_ERROR_TEXT])
    name = exception_type if type(exception_type) is str else None
    return RemoteError(text, type=name, reply=reply)


def with_marker(content: str, kind: str) -> str:
    """Add a part with no fields to the members that ``write_content`` gave for a reply."""
    # Inside a JSON string the quote would be escaped, so this finds the end of the parts.
    parts, end, rest = content.rpartition('],"replyTo":')
    return f'{parts},{{"kind":"{kind}"}}{end}{rest}' if end else content
