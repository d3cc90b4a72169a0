"""Writing envelopes. The caller's thread does this work, so that mistakes raise at the call."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any, NamedTuple

from cotal_sync._wire import jsontext, names
from cotal_sync._wire.jsontext import Json, to_text
from cotal_sync._wire.parts import Part, write_part
from cotal_sync._wire.space import ROUTING_FIELD, Kind

Parts = Iterable[Part | Mapping[str, Any]]

#: The bytes that the ``Nats-Msg-Id`` header block adds to every message we send.
HEADER_SIZE = len("NATS/1.0\r\nNats-Msg-Id: \r\n\r\n") + 36


class Route(NamedTuple):
    """A checked destination. With ``by_name``, the target is still a display name."""

    kind: Kind
    target: str
    by_name: bool = False


def route_to(kind: Kind, target: object) -> Route:
    what = "to" if kind == "dm" else "channel" if kind == "channel" else "role"
    return _route_to(kind, names.check_text(target, what))


@lru_cache(maxsize=4096)
def _route_to(kind: Kind, target: str) -> Route:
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
) -> str:
    """The JSON members that the user chooses. Absent ones are left out, never null."""
    written = []
    if text is not None:
        written.append(f'{{"kind":"text","text":{to_text(names.check_text(text, "text"))}}}')
    if data is not None:
        # The envelope, its parts and the part enclose it, and so does a durable copy's frame.
        jsontext.check(data, "data", depth=4)
        written.append(f'{{"kind":"data","data":{to_text(data)}}}')
    if parts is not None:
        if isinstance(parts, str | Mapping) or not isinstance(parts, Iterable):
            raise TypeError(f"parts must be a list of parts, not {type(parts).__name__}")
        written += [to_text(write_part(part, f"parts[{n}]")) for n, part in enumerate(parts)]
    if not written:
        raise ValueError("the message is empty: give text, data or parts")
    content = f'"parts":[{",".join(written)}]'
    if reply_to is not None:
        content += f',"replyTo":{to_text(names.check_text(reply_to, "reply_to"))}'
    if context_id is not None:
        content += f',"contextId":{to_text(names.check_text(context_id, "context_id"))}'
    if mentions:
        content += f',"mentions":{to_text(mentions)}'
    return content


def write_sender(sender_id: str, name: str, role: str | None) -> Json:
    return {"id": sender_id, "name": name} | ({"role": role} if role else {})


class Letterhead:
    """The members that all of one endpoint's envelopes share, encoded once."""

    def __init__(self, space: str, sender: Json) -> None:
        self._shared = f'"space":{to_text(space)},"from":{to_text(sender)}'

    def draft(self, message_id: str, now_ms: int, content: str) -> bytes:
        """An envelope that lacks only its destination, which may not be known yet."""
        return jsontext.to_bytes(f'{{"id":"{message_id}","ts":{now_ms},{self._shared},{content}')


def seal(draft: bytes, kind: Kind, target: str) -> bytes:
    """Finish a draft. Checked targets hold nothing that JSON escapes."""
    return draft + f',"{ROUTING_FIELD[kind]}":"{target}"}}'.encode()


def id_header(message_id: str) -> bytes:
    return f"NATS/1.0\r\nNats-Msg-Id: {message_id}\r\n\r\n".encode()
