"""Writing envelopes, and the checks that a peer's envelope passes before anybody sees it."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache, partial
from typing import Any, Protocol, runtime_checkable

from cattrs import BaseConverter
from msgspec import Struct

from cotal_sync._wire import extensions, jsontext, names
from cotal_sync._wire.jsontext import Json, string_to_text, to_text
from cotal_sync._wire.messages import Sender
from cotal_sync._wire.names import ROUTING_FIELD, parse_subject, quoted
from cotal_sync._wire.parts import Part, part_fault, read_data, write_part
from cotal_sync._wire.presence import Card, Presence
from cotal_sync._wire.unstructure import DATA_DEPTH, write_data
from cotal_sync.errors import BadMessageError
from cotal_sync.types import MessageKind

#: The start of a JSON number with as many digits as 2^53. Content without one is safe.
_SIXTEEN_DIGITS = re.compile(r"[-:,\[][0-9]{16}")


@runtime_checkable
class NamedPeer(Protocol):
    """A value with a peer's id and name, such as a ``SpawnedAgent`` or an ``AgentInfo``."""

    @property
    def id(self) -> str: ...

    @property
    def name(self) -> str: ...


Parts = Iterable[Part | Mapping[str, Any]]
#: A peer: its name, its id, or a value that holds its id.
Recipient = str | Presence | Card | Sender | NamedPeer


class Route(Struct, frozen=True):
    """A checked destination. With ``by_name``, the target is still a display name."""

    kind: MessageKind
    target: str
    by_name: bool = False


def route_to(kind: MessageKind, target: object) -> Route:
    if isinstance(target, str):
        return _route_to(kind, target)
    if kind == "dm":
        return Route(kind, _id_of(target))
    return _route_to(kind, names.check_text(target, "channel" if kind == "channel" else "role"))


def _id_of(peer: object) -> str:
    if isinstance(peer, Presence):
        peer = peer.card
    if not (isinstance(peer, Card | Sender | NamedPeer) and isinstance(peer.id, str)):
        raise TypeError(
            "to must be a string, a Presence, a Card, a Sender, a SpawnedAgent or an AgentInfo, "
            f"not {type(peer).__name__}"
        )
    # The id is the peer's own text, and must not be looked up as somebody else's name.
    if not names.is_principal(peer.id):
        raise ValueError(f"that peer's id, {quoted(peer.id)}, is not an address")
    return peer.id


@lru_cache(maxsize=4096)
def _route_to(kind: MessageKind, target: str) -> Route:
    if kind == "channel":
        return Route(kind, names.check_channel(target))
    if kind == "anycast":
        return Route(kind, names.check_role(target))
    target = names.trim(target)
    if names.is_principal(target):
        return Route(kind, target)
    return Route(kind, names.fold(names.check_name(target, "to")), by_name=True)


def clean_mentions(mentions: Iterable[str] | None) -> tuple[str, ...]:
    if mentions is None:
        return ()
    given = names.check_texts(mentions, "mentions")
    folded = (names.fold(names.trim(name).removeprefix("@")) for name in given)
    return tuple(dict.fromkeys(name for name in folded if name))


def write_content(
    text: str | None,
    data: Any = None,
    parts: Parts | None = None,
    reply_to: str | None = None,
    context_id: str | None = None,
    mentions: tuple[str, ...] = (),
    *,
    converter: BaseConverter | None = None,
) -> str:
    """The JSON members that the user chooses. Absent ones are left out, never null."""
    written = []
    if text is not None:
        written.append(f'{{"kind":"text","text":{string_to_text(names.check_text(text, "text"))}}}')
    if data is not None:
        data = write_data(data, "data", DATA_DEPTH, converter)
        written.append(f'{{"kind":"data","data":{to_text(data)}}}')
    if parts is not None:
        if isinstance(parts, str | Mapping) or not isinstance(parts, Iterable):
            raise TypeError(f"parts must be a list of parts, not {type(parts).__name__}")
        for n, part in enumerate(parts):
            wire = write_part(part, f"parts[{n}]", converter)
            if wire["kind"] not in extensions.NOT_FORWARDED:
                written.append(to_text(wire))
    if not written:
        raise ValueError("the message is empty: give text, data or parts")
    content = f'"parts":[{",".join(written)}]'
    if reply_to is not None:
        content += f',"replyTo":{string_to_text(names.check_text(reply_to, "reply_to"))}'
    if context_id is not None:
        content += f',"contextId":{string_to_text(names.check_text(context_id, "context_id"))}'
    if mentions:
        content += f',"mentions":{to_text(mentions)}'
    return content


def check_safe_content(content: str) -> None:
    """Refuse what ``write_content`` gave, if a JavaScript reader would round an integer in it."""
    if not _SIXTEEN_DIGITS.search(content):
        return
    parts = jsontext.load(jsontext.to_bytes(f"{{{content}}}"))["parts"]
    jsontext.check_safe_integers(read_data(parts), "data")
    jsontext.check_safe_integers(parts, "the message's parts")


def content_writer(converter: BaseConverter | None) -> Callable[..., str]:
    """``write_content`` with an endpoint's converter."""
    return write_content if converter is None else partial(write_content, converter=converter)


def check_message_id(value: object) -> str | None:
    if value is None:
        return None
    if not (text := names.check_text(value, "message_id")):
        raise ValueError("message_id is empty; leave it out, or give each message its own")
    return text


def derive_id(message_id: str, sender: str, route: Route) -> str:
    """The wire id for a caller's ``message_id``: a version 8 UUID.

    The broker and the receivers drop a repeated id whatever its sender and destination. So both are
    hashed in, or one caller's ``order-17`` would suppress another's.
    """
    scope = jsontext.dump([sender, route.kind, route.target, message_id])
    digits = hashlib.sha256(scope).hexdigest()
    return f"{digits[:8]}-{digits[8:12]}-8{digits[13:16]}-8{digits[17:20]}-{digits[20:32]}"


def write_sender(sender_id: str, name: str, role: str | None) -> Json:
    return {"id": sender_id, "name": name} | ({"role": role} if role else {})


class EnvelopeEncoder:
    """The members that all of one endpoint's envelopes share, encoded once."""

    def __init__(self, space: str, sender: Json) -> None:
        self._shared = f'"space":{to_text(space)},"from":{to_text(sender)}'

    def draft(self, message_id: str, now_ms: int, content: str) -> bytes:
        """An envelope that lacks only its destination, which may not be known yet."""
        return jsontext.to_bytes(f'{{"id":"{message_id}","ts":{now_ms},{self._shared},{content}')


def seal(draft: bytes, kind: MessageKind, target: str) -> bytes:
    """Finish a draft. Checked targets hold nothing that JSON escapes."""
    return draft + f',"{ROUTING_FIELD[kind]}":"{target}"}}'.encode()


def id_header(message_id: str) -> bytes:
    return f"NATS/1.0\r\nNats-Msg-Id: {message_id}\r\n\r\n".encode()


DEFAULT_COPY_LIMIT = 1000

# The broker adds these when it replays a stored message to a reply subject. A peer can aim
# that replay at a subject that it may not publish to, and so pose as another sender.
_REDIRECTED = re.compile(rb"(?i)\n[ \t]*nats-(?:stream|subject|sequence|time-stamp)[ \t]*:")
_OTHER_FIELDS = {
    kind: tuple(other for other in ROUTING_FIELD.values() if other != own)
    for kind, own in ROUTING_FIELD.items()
}


def open_envelope(kind: MessageKind, subject: str, headers: bytes, body: bytes) -> Json:
    """The envelope of a message of this kind, with its routing field set from the subject."""
    address = parse_subject(subject)
    if address is None or address.kind != kind:
        raise _refusal(subject, "it is not a delivery subject", "malformed-subject")
    if headers and _REDIRECTED.search(headers):
        raise _refusal(subject, "it is a stored message sent here by somebody", "redirected")
    try:
        envelope: Json = jsontext.load(body)
    except BadMessageError as error:
        raise _refusal(subject, str(error), error.reason) from None
    if type(envelope) is not dict:
        raise _refusal(subject, "the body is not a JSON object", "malformed-json")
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
    sender = envelope["from"]
    parts = envelope.get("parts")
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
    """The post in a durable copy. Only the daemon writes copies, and it has checked the sender."""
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
