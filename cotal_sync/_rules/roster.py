"""Who is present: checked wire rows go in, transitions come out. Times are epoch ms."""

from __future__ import annotations

from typing import Any, NamedTuple

from cotal_sync._wire import names
from cotal_sync._wire.jsontext import Json
from cotal_sync._wire.presence import as_offline

_COMPARED = ("status", "activity", "lifecycleUid", "environment", "attention")
_COMPARED_WITHIN = {
    "runtime": ("id", "startedAt", "source"),
    "condition": ("code", "source", "message", "since"),
    "prompts": ("open", "seq"),
}


class Change(NamedTuple):
    """``type`` is ``join``, ``update`` or ``offline``, or None if only the list has changed."""

    type: str | None
    row: Json


def is_live(row: Json) -> bool:
    return bool(row["status"] != "offline")


def _within(value: Any, keys: tuple[str, ...]) -> list[Any]:
    return [value.get(key) if type(value) is dict else None for key in keys]


def _differs(old: Json, new: Json) -> bool:
    for key in _COMPARED:
        if old.get(key) != new.get(key):
            return True
    for key, inner in _COMPARED_WITHIN.items():
        before, after = old.get(key), new.get(key)
        if before != after and _within(before, inner) != _within(after, inner):
            return True
    if (old.get("channelModes") or None) != (new.get("channelModes") or None):
        return True
    return bool(old["card"]["name"] != new["card"]["name"])


class RosterState:
    """Rows are never changed in place, so a list of them can be handed to another thread."""

    def __init__(self, ttl: float) -> None:
        self._ttl = ttl
        self.rows: dict[str, Json] = {}
        self._ids_by_name: dict[str, list[str]] = {}

    def put(self, key: str, row: Json, now: float) -> Change | None:
        known = self.rows.get(key)
        old = now - row["ts"] > self._ttl
        if known is None and (old or not is_live(row)):
            return Change(None, self._store(key, as_offline(row)))
        if not is_live(row):
            return Change("offline", self._store(key, as_offline(row)))
        if old:
            return None
        self._store(key, row)
        if known is None or not is_live(known):
            return Change("join", row)
        return Change("update", row) if _differs(known, row) else None

    def remove(self, key: str) -> Change | None:
        row = self.rows.get(key)
        if row is None or not is_live(row):
            return None
        return Change("offline", self._store(key, as_offline(row)))

    def age_out(self, heard_until: float) -> list[Change]:
        """Take offline the peers that had been silent for a TTL at ``heard_until``."""
        cutoff = heard_until - self._ttl
        overdue = [key for key, row in self.rows.items() if row["ts"] < cutoff]
        return [change for key in overdue if (change := self.remove(key))]

    def merge(self, found: dict[str, Json], now: float) -> None:
        """Apply a complete read. A peer that it lacks stays listed, as offline."""
        for key in self.rows.keys() - found.keys():
            self.remove(key)
        for key, row in found.items():
            alive = is_live(row) and now - row["ts"] <= self._ttl
            self._store(key, row if alive else as_offline(row))

    def named(self, folded_name: str) -> list[Json]:
        return [self.rows[key] for key in self._ids_by_name.get(folded_name, ())]

    def candidates(self, folded_name: str, own_id: str) -> list[Json]:
        """Whom a name may mean: its live holders, or else its offline ones, never ourselves."""
        owner = own_id.partition(".")[0]
        # Between signed-in users, a bare name never crosses owners.
        prefix = "" if owner == "local" else f"{owner}."
        rows = [
            self.rows[key]
            for key in self._ids_by_name.get(folded_name, ())
            if key != own_id and key.startswith(prefix) and names.is_principal(key)
        ]
        return [row for row in rows if is_live(row)] or rows

    def _store(self, key: str, row: Json) -> Json:
        before = self.rows.get(key)
        self.rows[key] = row
        name = row["card"]["name"]
        if before is None or before["card"]["name"] != name:
            if before is not None:
                self._unindex(key, names.fold(before["card"]["name"]))
            self._ids_by_name.setdefault(names.fold(name), []).append(key)
        return row

    def _unindex(self, key: str, folded_name: str) -> None:
        self._ids_by_name[folded_name].remove(key)
        if not self._ids_by_name[folded_name]:
            del self._ids_by_name[folded_name]
