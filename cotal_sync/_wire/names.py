"""Cotal's names: their grammar, random ones, and the subjects and streams of a space."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from functools import lru_cache

from msgspec import Struct

from cotal_sync.types import MessageKind

# A broker closes the connection over a control line longer than 4,096 bytes, and refuses a
# stream or consumer name longer than 255. These limits keep every subject and name inside both.
MAX_CHANNEL = 2048
MAX_TOKEN = 160
MAX_NAME = 128

OWNER = r"local|u_[a-z2-7]{26}"
ACTOR = r"[A-Za-z0-9_]+"
SEGMENT = r"[A-Za-z0-9_-]+"
LIFECYCLE_UID = r"[a-z0-9]{26,32}"

_PEER = rf"(?:{OWNER})\.{ACTOR}"
_PRINCIPAL = re.compile(_PEER)
_CHANNEL = re.compile(rf"{SEGMENT}(?:\.{SEGMENT})*")
_PATTERN = rf"(?:(?:{SEGMENT}|\*)\.)*(?:{SEGMENT}|\*|>)"
_BAD_IN_NAME = re.compile("[/\\\\\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]")
# What JavaScript's trim() removes, which is not quite what str.strip() does.
_BLANKS = "\t\n\v\f\r \xa0\u1680\u2028\u2029\u202f\u205f\u3000\ufeff" + "".join(
    map(chr, range(0x2000, 0x200B))
)


def quoted(text: object) -> str:
    """Text from a user or peer, made safe and short enough for a message or a log line."""
    shown = repr(text)
    return shown if len(shown) <= 120 else shown[:117] + "..."


def trim(text: str) -> str:
    return text.strip(_BLANKS)


def js_length(text: str) -> int:
    """The length as JavaScript counts it, and so as Cotal's limits do: in UTF-16 units."""
    return len(text.encode("utf-16-le", "surrogatepass")) // 2


def fold(name: str) -> str:
    """The form in which display names and mentions are compared."""
    return trim(name).lower()


def check_text(value: object, what: str) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{what} must be a string, not {type(value).__name__}")
    return value


def check_texts(values: object, what: str) -> tuple[str, ...]:
    if isinstance(values, str | bytes) or not isinstance(values, Iterable):
        raise TypeError(f"{what} must be a list of strings, not {type(values).__name__}")
    return tuple(check_text(value, f"each of {what}") for value in values)


def check_choice(value: object, what: str, choices: Iterable[str]) -> str:
    if (text := check_text(value, what)) not in choices:
        raise ValueError(f"{what} must be one of {', '.join(choices)}, not {quoted(text)}")
    return text


def check_match(value: object, what: str, pattern: str, rule: str, limit: int = MAX_TOKEN) -> str:
    text = check_text(value, what)
    if len(text) > limit:
        raise ValueError(f"{what} has {len(text)} characters; the limit is {limit}")
    if not re.fullmatch(pattern, text):
        raise ValueError(f"{what} {quoted(text)} is not valid: use {rule}")
    return text


def check_owner(value: object) -> str:
    return check_match(value, "owner", OWNER, "'local', or 'u_' and 26 of a-z and 2-7")


def check_actor(value: object) -> str:
    return check_match(value, "actor", ACTOR, "ASCII letters, digits and '_'")


def check_role(value: object) -> str:
    return check_match(value, "role", SEGMENT, "ASCII letters, digits, '_' and '-'")


def check_lifecycle_uid(value: object) -> str:
    return check_match(value, "lifecycle_uid", LIFECYCLE_UID, "26 to 32 of a-z and 0-9")


def check_channel(value: object) -> str:
    rule = "dotted segments of ASCII letters, digits, '_' and '-', with no wildcard"
    return check_match(value, "channel", _CHANNEL.pattern, rule, MAX_CHANNEL)


def check_pattern(value: object) -> str:
    rule = "dotted segments of ASCII letters, digits, '_' and '-', or '*', or a final '>'"
    return check_match(value, "channel", _PATTERN, rule, MAX_CHANNEL)


def check_name(value: object, what: str = "name") -> str:
    name = check_text(value, what)
    if _BAD_IN_NAME.search(name) or name != trim(name):
        raise ValueError(
            f"{what} {quoted(name)} is not valid: use one line with no outer whitespace, "
            "slash, backslash or control character"
        )
    if not 1 <= js_length(name) <= MAX_NAME:
        raise ValueError(f"{what} must have 1 to {MAX_NAME} characters")
    return name


def check_space(value: object) -> str:
    space = check_text(value, "space")
    if not trim(space) or len(space_token(space)) > MAX_TOKEN:
        raise ValueError(f"space must have 1 to {MAX_TOKEN} characters")
    return space


def space_token(space: str) -> str:
    """A space's name as subjects spell it.

    Cotal replaces each unsafe UTF-16 unit with an underscore, so an emoji becomes two underscores.
    """
    return re.sub(r"[^A-Za-z0-9_-]", lambda m: "_" * (1 + (m[0] > "\uffff")), trim(space)) or "_"


def owner_of(principal: str) -> str:
    return principal.partition(".")[0]


def is_principal(text: str) -> bool:
    """Whether a text is a peer's id, which Cotal calls a principal: ``<owner>.<actor>``."""
    return len(text) <= 2 * MAX_TOKEN and _PRINCIPAL.fullmatch(text) is not None


def is_concrete(channel: str) -> bool:
    return _CHANNEL.fullmatch(channel) is not None


def is_family(channel: str) -> bool:
    """Whether a pattern is like ``team.>``, the only wildcard form that can be durable."""
    return channel.endswith(".>") and is_concrete(channel[:-2])


def covers(pattern: str, subject: str) -> bool:
    """Whether everything that ``subject`` matches is matched by ``pattern``, by NATS rules."""
    wanted = pattern.split(".")
    given = subject.split(".")
    for want, token in zip(wanted, given, strict=False):
        if want == ">":
            return True
        if token == ">" or want not in ("*", token):
            return False
    return len(wanted) == len(given)


def mint_base36(size: int, width: int) -> str:
    """``size`` random bytes in base 36, padded to at least ``width`` digits."""
    number = int.from_bytes(os.urandom(size), "big")
    digits = ""
    while number:
        number, digit = divmod(number, 36)
        digits = "0123456789abcdefghijklmnopqrstuvwxyz"[digit] + digits
    return digits.rjust(width, "0")


def mint_lifecycle_uid() -> str:
    return mint_base36(20, 26)


class Entropy:
    """A supply of random values, fetched from the OS in bulk since a fetch gives up the GIL.

    An instance must not cross a fork, or both processes would draw the same values.
    """

    def __init__(self) -> None:
        self._spare: list[str] = []
        self._spare_uuids: list[str] = []

    def hex(self) -> str:
        """128 random bits."""
        try:
            return self._spare.pop()
        except IndexError:
            mine, *self._spare = os.urandom(4096).hex(" ", 16).split()
            return mine

    def uuid(self) -> str:
        """A version 4 UUID."""
        try:
            return self._spare_uuids.pop()
        except IndexError:
            mine, *self._spare_uuids = _random_uuids(256)
            return mine


_UUID_SHAPE = b"xxxxxxxx-xxxx-4xxx-yxxx-xxxxxxxxxxxx "
_TO_VARIANT = bytes.maketrans(b"0123456789abcdef", b"89ab" * 4)


def _random_uuids(count: int) -> list[str]:
    """Fills in one column of all the UUIDs at a time, which beats formatting each."""
    width = len(_UUID_SHAPE)
    text = bytearray(os.urandom(count * width // 2).hex(), "ascii")
    for column, character in enumerate(_UUID_SHAPE):
        if character == ord("y"):
            text[column::width] = text[column::width].translate(_TO_VARIANT)
        elif character != ord("x"):
            text[column::width] = bytes([character]) * count
    return text.decode().split()


#: The envelope field that names the destination, for each kind of delivery.
ROUTING_FIELD: dict[MessageKind, str] = {"dm": "to", "channel": "channel", "anycast": "toService"}

_SHAPES: dict[MessageKind, re.Pattern[str]] = {
    "channel": re.compile(rf"chat\.(?P<by>{_PEER})\.(?P<to>{SEGMENT}(?:\.{SEGMENT})*)"),
    "dm": re.compile(rf"inst\.(?P<to>{ACTOR}\.{ACTOR})\.(?P<by>{_PEER})"),
    "anycast": re.compile(rf"svc\.(?P<to>{SEGMENT})\.(?P<by>{_PEER})"),
}


class Address(Struct, frozen=True):
    """What a subject says about a message. The broker checks a subject, but never a body."""

    kind: MessageKind
    sender: str
    target: str


@lru_cache(maxsize=4096)
def parse_subject(subject: str) -> Address | None:
    """The address in a delivery subject, or None for any other subject."""
    root, _, rest = subject.partition(".")
    route = rest.partition(".")[2]
    for kind, shape in _SHAPES.items():
        if root == "cotal" and (found := shape.fullmatch(route)):
            # Refuse an overlong address: a reply to it would fail on every attempt of the handler.
            usable = is_principal(found["by"]) and len(found["to"]) <= MAX_CHANNEL
            return Address(kind, found["by"], found["to"]) if usable else None
    return None


class Space:
    """The resource names of one space."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.token = space_token(name)
        self.root = f"cotal.{self.token}"

    def stream(self, kind: str) -> str:
        return f"{kind}_{self.token}"

    def bucket(self, kind: str) -> str:
        return f"cotal_{kind}_{self.token}"

    def bucket_stream(self, kind: str) -> str:
        return f"KV_{self.bucket(kind)}"

    def key_subject(self, kind: str, key: str) -> str:
        return f"$KV.{self.bucket(kind)}.{key}"

    def delivery_subject(self, kind: MessageKind, sender: str, target: str) -> str:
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
