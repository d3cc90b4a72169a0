"""What the delivery daemon says: replies, anycast states and notices."""

from __future__ import annotations

import contextlib
from typing import Any

from attrs import frozen

from cotal_sync._wire import jsontext
from cotal_sync._wire.convert import reader
from cotal_sync._wire.jsontext import Json
from cotal_sync._wire.messages import Sender
from cotal_sync._wire.names import quoted
from cotal_sync.errors import BadMessageError, DaemonError
from cotal_sync.types import NoticeKind, TaskState

LEASE_KEY = "lease.0"

_NOTICE_KINDS: dict[str, NoticeKind] = {
    "cotalAnycastNotice": "anycast",
    "cotalMentionNotice": "mention",
}


@frozen
class AnycastStatus:
    """Where a role request stands: ``waiting``, ``taken``, ``cancelled`` or ``unknown``."""

    state: TaskState
    seq: int
    role: str | None = None
    taker: Sender | None = None
    previous: Sender | None = None
    at: float | None = None
    removal: str | None = None


@frozen
class Membership:
    """One durable membership of a channel, as the delivery daemon records it."""

    channel: str
    generation: int
    lifecycle_uid: str | None = None


@frozen
class Notice:
    """The delivery daemon's report on a sent message. ``kind`` is ``anycast`` or ``mention``."""

    kind: NoticeKind
    text: str
    details: Any


_read_status = reader(AnycastStatus)
_read_membership = reader(Membership)


def read_reply(body: bytes) -> Json:
    try:
        reply = jsontext.load_object(body)
    except BadMessageError as error:
        raise DaemonError(f"the delivery daemon's answer is unreadable: {error}") from None
    if type(reply.get("ok")) is not bool:
        raise DaemonError("the delivery daemon's answer has no 'ok'")
    return reply


def refusal_text(reply: Json) -> str:
    return repr(str(reply.get("error", "no reason given"))[:500])


def read_status(data: Any) -> AnycastStatus:
    try:
        return _read_status(data)
    except (TypeError, KeyError):
        raise DaemonError(f"the delivery daemon gave {quoted(data)} as a status") from None


def read_generation(data: Any) -> int:
    """The generation of a new membership. The daemon can decline a join in an ``ok`` reply."""
    answer = data if type(data) is dict else {}
    if answer.get("durable") is not True:
        raise DaemonError(f"the delivery daemon declined: {quoted(answer.get('reason'))}")
    generation = answer.get("generation")
    return int(answer["generation"]) if jsontext.is_count(generation) else 0


def read_memberships(data: Any) -> list[Membership]:
    with contextlib.suppress(TypeError, KeyError):
        if type(rows := data["memberships"]) is list:
            return [_read_membership(row) for row in rows]
    raise DaemonError(f"the delivery daemon gave {quoted(data)} as memberships")


def notice_in(envelope: Json) -> tuple[NoticeKind, Any] | None:
    """The kind and details, if a DM is shaped like a notice. The caller must check its sender."""
    parts = envelope.get("parts")
    for part in parts if type(parts) is list else ():
        if type(part) is dict and type(data := part.get("data")) is dict:
            for key, kind in _NOTICE_KINDS.items():
                if key in data and part.get("kind") == "data":
                    return kind, data[key]
    return None
