"""An endpoint's own presence row: its card, and the state that setters change."""

from __future__ import annotations

import math
import os
import time
import uuid
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import attrs

from cotal_sync._engine import Context, RowSource, now_ms
from cotal_sync._rules.own_presence import OwnPresence
from cotal_sync._wire import jsontext, names
from cotal_sync._wire.identity import Identity
from cotal_sync._wire.jsontext import Json
from cotal_sync._wire.presence import RUNTIME_SOURCE, Skill

#: Bytes of JSON in a card, and again in what the setters add to it.
MAX_ROW_PART = 64 * 1024
# These are keyed by pid, so that a forked child never shows its parent's values.
_runtimes: dict[tuple[int, str | None], Json] = {}
_start_times: dict[int, int] = {}


def check_size(part: Json, what: str) -> None:
    if (size := len(jsontext.dump(part))) > MAX_ROW_PART:
        raise ValueError(f"{what} would be {size} bytes; the limit is {MAX_ROW_PART}")


def describe(name: str, given: Mapping[str, Any]) -> Json:
    """The members of the card that come from the options."""
    card: Json = {"name": name}
    card["kind"] = names.check_choice(given.get("kind", "agent"), "kind", ("agent", "endpoint"))
    if "description" in given:
        card["description"] = names.check_text(given["description"], "description")
    if "tags" in given:
        card["tags"] = list(names.check_texts(given["tags"], "tags"))
    if "skills" in given:
        if not isinstance(given["skills"], Iterable):
            raise TypeError("skills must be a list of Skill values")
        card["skills"] = [_write_skill(skill) for skill in given["skills"]]
    if "meta" in given:
        if not isinstance(given["meta"], Mapping):
            raise TypeError(f"meta must be a dict, not {type(given['meta']).__name__}")
        card["meta"] = dict(given["meta"])
        jsontext.check(card["meta"], "meta", depth=2)
    check_size(card, "the card")
    return jsontext.load_object(jsontext.dump(card))


def with_meta(card: Json, changes: object) -> Json:
    """A copy of the card with some keys of its ``meta`` set, or removed where the value is None."""
    if not isinstance(changes, Mapping):
        raise TypeError(f"changes must be a dict, not {type(changes).__name__}")
    meta = dict(card.get("meta", {}))
    for key, value in changes.items():
        if not names.check_text(key, "a key of meta"):
            raise ValueError("a key of meta is empty")
        if value is None:
            meta.pop(key, None)
        else:
            meta[key] = value
    rest = {key: value for key, value in card.items() if key != "meta"}
    return describe(card["name"], rest | {"meta": meta} if meta else rest)


def _write_skill(skill: object) -> Json:
    members = attrs.asdict(skill) if isinstance(skill, Skill) else skill
    if not isinstance(members, Mapping):
        raise TypeError(f"each of skills must be a Skill or a dict, not {type(skill).__name__}")
    keys = ["id", "name"]
    if members.get("description") is not None:
        keys.append("description")
    return {key: names.check_text(members.get(key), f"a skill's {key}") for key in keys}


def identified(card: Json, identity: Identity) -> Json:
    role = {"role": identity.role} if identity.role else {}
    return {"id": identity.id, "owner": identity.owner, "actor": identity.actor} | card | role


class OwnRow:
    """What an endpoint says about itself. Threads replace ``state``, and the loop reads it."""

    def __init__(self) -> None:
        self.state = OwnPresence(status_since=now_ms())

    def source(self, card: Callable[[], Json], ctx: Context, environment: str | None) -> RowSource:
        """A function that gives the whole row as it stands, for one session."""
        identity = ctx.identity
        fixed = {
            "lifecycleUid": identity.lifecycle_uid,
            "runtime": runtime_of(identity.lifecycle_uid),
            "environment": environment,
        }

        def row(now: int, offline: bool) -> Json:
            members = {"card": identified(card(), identity)} | fixed
            return self.state.as_shown(ctx.working_since).row(members, now, offline=offline)

        return row


def runtime_of(lifecycle_uid: str | None) -> Json:
    """The row's ``runtime``: an id for this process and lifecycle, and the process's start."""
    pid = os.getpid()
    if pid not in _start_times:
        _start_times.setdefault(pid, math.floor((time.time() - _process_age()) * 1000))
    runtime = {"id": str(uuid.uuid4()), "startedAt": _start_times[pid], "source": RUNTIME_SOURCE}
    return _runtimes.setdefault((pid, lifecycle_uid), runtime)


def _process_age() -> float:
    """Seconds since this process started. Without Linux's ``/proc``, it counts as starting now."""
    try:
        # The start, in clock ticks since boot, is the 20th field after the program's name.
        ticks = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[19])
        return time.clock_gettime(time.CLOCK_BOOTTIME) - ticks / os.sysconf("SC_CLK_TCK")
    except (OSError, AttributeError):
        return 0.0
