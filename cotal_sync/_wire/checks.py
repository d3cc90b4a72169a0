"""The checks that a peer's message passes before anybody sees it."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from cotal_sync._wire import jsontext, names
from cotal_sync._wire.jsontext import Json
from cotal_sync._wire.names import quoted
from cotal_sync._wire.parts import part_fault
from cotal_sync._wire.space import ROUTING_FIELD, Kind, parse_subject
from cotal_sync.errors import BadMessageError

DEFAULT_COPY_LIMIT = 1000

# The broker adds these when it replays a stored message to a reply subject. A peer can aim
# that replay at a subject that it may not publish to, and so pose as another sender.
_REDIRECTED = re.compile(rb"(?i)\n[ \t]*nats-(?:stream|subject|sequence|time-stamp)[ \t]*:")
_OTHER_FIELDS = {
    kind: tuple(other for other in ROUTING_FIELD.values() if other != own)
    for kind, own in ROUTING_FIELD.items()
}


def open_envelope(kind: Kind, subject: str, headers: bytes, body: bytes) -> Json:
    """The envelope of a message of this kind, with its routing field set from the subject."""
    address = parse_subject(subject)
    if address is None or address.kind != kind:
        raise _refusal(subject, "it is not a delivery subject", "malformed-subject")
    if _REDIRECTED.search(headers):
        raise _refusal(subject, "it is a stored message sent here by somebody", "redirected")
    try:
        envelope = jsontext.load_object(body)
    except BadMessageError as error:
        raise _refusal(subject, str(error), error.reason) from None
    if type(envelope.get("id")) is not str:
        raise _refusal(subject, "its id is not a string", "malformed-json")
    sender = envelope.get("from")
    if type(sender) is not dict or sender.get("id") != address.sender:
        raise _refusal(subject, "its from.id is not the subject's sender", "sender-mismatch")
    envelope[ROUTING_FIELD[kind]] = address.target
    for other in _OTHER_FIELDS[kind]:
        if other in envelope:
            del envelope[other]
    return envelope


def _refusal(subject: str, why: str, reason: str) -> BadMessageError:
    return BadMessageError(f"dropped a message on {quoted(subject)}: {why}", reason=reason)


def is_well_formed(envelope: Json) -> bool:
    """The further checks that a row of a history page passes."""
    sender, parts = envelope["from"], envelope.get("parts")
    mentions = envelope.get("mentions", [])
    texts = [sender.get("name"), envelope.get("space"), sender.get("role", "")]
    texts += [envelope.get("replyTo", ""), envelope.get("contextId", "")]
    return (
        jsontext.is_number(envelope.get("ts"))
        and type(mentions) is list
        and all(type(text) is str for text in texts + mentions)
        and type(parts) is list
        and all(type(part) is dict and type(part.get("kind")) is str for part in parts)
    )


def open_frame(headers: Mapping[str, str], body: bytes) -> Json:
    """The post inside a durable copy. Only the daemon can write one; it has checked the sender."""
    frame = jsontext.load_object(body)
    if (
        headers.get("Cotal-Delivery-Frame") != "1"
        or frame.keys() != {"version", "channel", "msg"}
        or not (jsontext.is_number(frame["version"]) and frame["version"] == 1)
        or not (type(frame["channel"]) is str and names.is_concrete(frame["channel"]))
        or not _is_valid_post(frame["msg"], frame["channel"])
    ):
        raise BadMessageError("dropped a malformed durable copy", reason="malformed-frame")
    post: Json = frame["msg"]
    return post


def _is_valid_post(post: Any, channel: str) -> bool:
    return (
        type(post) is dict
        and type(post.get("id")) is str
        and type(post.get("from")) is dict
        and type(post["from"].get("id")) is str
        and post.get("channel") == channel
        and not any(other in post for other in _OTHER_FIELDS["channel"])
        and is_well_formed(post)
        and not any(map(part_fault, post["parts"]))
    )


def copy_limit(headers: Mapping[str, str]) -> int | None:
    """How many durable copies the broker keeps for one member, or None for all of them."""
    text = headers.get("Cotal-Delivery-Limit")
    if not text:
        return DEFAULT_COPY_LIMIT
    if text == "none":
        return None
    if not re.fullmatch(r"[1-9][0-9]{0,15}", text):
        raise BadMessageError(
            f"a durable copy gives its limit as {quoted(text)}", reason="malformed-frame"
        )
    return int(text)
