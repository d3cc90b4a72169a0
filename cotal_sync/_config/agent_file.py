"""Reads the front matter of an agent file: the Markdown that defines one of Cotal's personas."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

import yaml

from cotal_sync._wire import names

_FRONT_MATTER = re.compile(r"\s*---[ \t]*\n(.*?)^---[ \t]*$", re.DOTALL | re.MULTILINE)
_TEXTS = ("name", "role", "kind", "description")
_LISTS = ("tags", "subscribe", "allowSubscribe", "quiet", "muted")
# These keys are for the launcher. A card with ``connector`` would be taken for an LLM agent's.
_UNPUBLISHED = (
    *("allowPublish", "agent", "launchOptions", "eventPayloads", "capabilities", "endpoints"),
    *("owner", "connector"),
)
_RENAMED = {"channels": "subscribe", "publish": "allowPublish"}
_NOTHING = ("", "~", "null")


def read_agent_file(path: str) -> dict[str, Any]:
    """The endpoint's options, and also ``allowSubscribe`` and ``channel_modes``."""
    try:
        return _pick(_front_matter(Path(path).read_text(encoding="utf-8-sig")))
    except (OSError, ValueError, RecursionError, yaml.YAMLError) as error:
        raise ValueError(f"cannot use the agent file {path!r}: {error}") from None


def _front_matter(text: str) -> dict[str, Any]:
    found = _FRONT_MATTER.match(text)
    if found is None:
        raise ValueError("it must start with front matter between two lines of ---")
    # Pad with newlines, so that a YAML error gives the line's number in the file.
    lines_before = "\n" * text.count("\n", 0, found.start(1))
    # Every scalar stays text, since PyYAML's other loaders read a channel called "on" as True.
    front = yaml.load(lines_before + found[1], yaml.BaseLoader) or {}
    if not isinstance(front, dict):
        raise ValueError("its front matter must be key: value pairs")
    return {key: value for key, value in front.items() if value not in _NOTHING}


def _pick(front: dict[str, Any]) -> dict[str, Any]:
    for old, new in _RENAMED.items():
        if old in front:
            raise ValueError(f"the key {old} is now called {new}")
    picked = {key: front[key] for key in _TEXTS + _LISTS if key in front}
    for key, value in picked.items():
        if key in _TEXTS and not isinstance(value, str):
            raise ValueError(f"{key} must be text")
        if key in _LISTS and not (type(value) is list and all(type(v) is str for v in value)):
            raise ValueError(f"{key} must be a list of names, such as [a, b]")
    if "subscribe" in picked:
        picked["channels"] = picked.pop("subscribe")
    if modes := _channel_modes(picked):
        picked["channel_modes"] = modes
    known = _TEXTS + _LISTS + _UNPUBLISHED
    meta = {key: value for key, value in front.items() if key not in known and type(value) is str}
    return picked | {"meta": meta} if meta else picked


def _channel_modes(picked: dict[str, Any]) -> dict[str, str]:
    """Takes ``quiet`` and ``muted`` out of the picked keys."""
    readable = picked.get("allowSubscribe") or picked.get("channels", [])
    modes: dict[str, str] = {}
    for mode in ("quiet", "muted"):
        for channel in picked.pop(mode, []):
            if not names.is_concrete(names.check_pattern(channel)):
                raise ValueError(f"{mode} takes channels, and {channel!r} is a pattern")
            if not any(names.covers(entry, channel) for entry in readable):
                raise ValueError(
                    f"allowSubscribe, or else subscribe, does not cover {channel!r} in {mode}"
                )
            if modes.setdefault(channel, mode) != mode:
                raise ValueError(f"{channel!r} is both quiet and muted")
    return modes
