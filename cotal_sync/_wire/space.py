"""Where things live in one space: its subjects, streams and buckets."""

from __future__ import annotations

import re
from functools import lru_cache
from typing import Literal, NamedTuple

from cotal_sync._wire import names

Kind = Literal["dm", "channel", "anycast"]

#: The envelope field that names the destination, for each kind of delivery.
ROUTING_FIELD: dict[Kind, str] = {"dm": "to", "channel": "channel", "anycast": "toService"}

_PEER = rf"(?:{names.OWNER})\.{names.ACTOR}"
_SHAPES: dict[Kind, re.Pattern[str]] = {
    "channel": re.compile(rf"chat\.(?P<by>{_PEER})\.(?P<to>{names.SEGMENT}(?:\.{names.SEGMENT})*)"),
    "dm": re.compile(rf"inst\.(?P<to>{names.ACTOR}\.{names.ACTOR})\.(?P<by>{_PEER})"),
    "anycast": re.compile(rf"svc\.(?P<to>{names.SEGMENT})\.(?P<by>{_PEER})"),
}


class Address(NamedTuple):
    """What a subject says about a message. The broker enforces it, unlike the body."""

    kind: Kind
    sender: str
    target: str


@lru_cache(maxsize=4096)
def parse_subject(subject: str) -> Address | None:
    """The address in a delivery subject, or None for any other subject."""
    root, _, rest = subject.partition(".")
    route = rest.partition(".")[2]
    for kind, shape in _SHAPES.items():
        if root == "cotal" and (found := shape.fullmatch(route)):
            # A message that we could not address a reply to would be retried for ever.
            usable = names.is_principal(found["by"]) and len(found["to"]) <= names.MAX_CHANNEL
            return Address(kind, found["by"], found["to"]) if usable else None
    return None


class Space:
    """The resource names of one space."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.token = names.space_token(name)
        self.root = f"cotal.{self.token}"

    def stream(self, kind: str) -> str:
        return f"{kind}_{self.token}"

    def bucket(self, kind: str) -> str:
        return f"cotal_{kind}_{self.token}"

    def bucket_stream(self, kind: str) -> str:
        return f"KV_{self.bucket(kind)}"

    def key_subject(self, kind: str, key: str) -> str:
        return f"$KV.{self.bucket(kind)}.{key}"

    def delivery_subject(self, kind: Kind, sender: str, target: str) -> str:
        if kind == "channel":
            return f"{self.root}.chat.{sender}.{target}"
        return f"{self.root}.{'inst' if kind == 'dm' else 'svc'}.{target}.{sender}"

    def channel_filter(self, pattern: str) -> str:
        return f"{self.root}.chat.*.*.{pattern}"

    def control_subject(self, caller: str) -> str:
        return f"{self.root}.ctl.delivery.{caller}"

    def take_subject(self, role: str, holder: str) -> str:
        return f"{self.root}.take.{role}.{holder}"

    def liveness_subject(self, plane: str, caller: str) -> str:
        return f"{self.root}.live.{plane}.{caller}"
