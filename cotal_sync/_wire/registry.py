"""Entries of the channel registry, and the one function that resolves a channel's policy."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

from attrs import asdict, frozen

from cotal_sync._wire import jsontext, names
from cotal_sync._wire.convert import camel_case, reader
from cotal_sync.errors import BadMessageError
from cotal_sync.types import DeliveryClass

DEFAULTS_KEY = "=defaults"

_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86400}


@frozen
class ChannelConfig:
    """A channel's own entry in the registry. What it leaves out falls back to the defaults."""

    replay: bool | None = None
    replay_window: str | None = None
    delivery_class: DeliveryClass | None = None
    description: str | None = None
    instructions: str | None = None


@frozen
class Policy:
    """The replay and delivery rules in force for one channel."""

    replay: bool
    #: Seconds of history to replay, or None for everything retained.
    replay_window: float | None
    delivery_class: DeliveryClass


@frozen
class ChannelInfo:
    """A channel that is registered or has posts, with the policy in force for it."""

    channel: str
    messages: int
    delivery_class: DeliveryClass
    replay: bool
    replay_window: float | None
    config: ChannelConfig | None


def parse_duration(text: str) -> float | None:
    """The seconds in text such as ``90s``, ``15m``, ``2h`` or ``7d``."""
    found = re.fullmatch(r"([0-9]{1,30})([smhd])", names.trim(text))
    return float(int(found[1]) * _UNITS[found[2]]) if found else None


def _text_up_to(limit: int) -> Callable[[Any], bool]:
    return lambda value: type(value) is str and names.js_length(value) <= limit


_RULES: dict[str, Callable[[Any], bool]] = {
    "replay": lambda value: type(value) is bool,
    "replayWindow": lambda value: type(value) is str and parse_duration(value) is not None,
    "deliveryClass": lambda value: value in ("live", "durable"),
    "description": _text_up_to(200),
    "instructions": _text_up_to(2000),
}
_read_config = reader(ChannelConfig)


def read_entry(body: bytes) -> ChannelConfig | None:
    """An entry, or None if it was removed. Raises if any one field is not valid."""
    entry = jsontext.load_object(body)
    if entry.get("removed") is True:
        return None
    for key, accepts in _RULES.items():
        if key in entry and not accepts(entry[key]):
            raise BadMessageError(f"its {key} is not valid", reason="malformed-record")
    return _read_config(entry)


def write_entry(config: ChannelConfig) -> jsontext.Json:
    members = {camel_case(name): value for name, value in asdict(config).items()}
    return {name: value for name, value in members.items() if value is not None}


def resolve_policy(entry: ChannelConfig | None, defaults: ChannelConfig | None) -> Policy:
    def pick(name: str, fallback: Any) -> Any:
        values = (getattr(config, name) for config in (entry, defaults) if config)
        return next((value for value in values if value is not None), fallback)

    window = parse_duration(pick("replay_window", ""))
    return Policy(pick("replay", True), window, pick("delivery_class", "durable"))
