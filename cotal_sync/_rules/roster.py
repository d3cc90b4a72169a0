"""The roster's rows, and how each entry of the bucket changes them. Times are in ms.

A peer is judged by when the broker stored its heartbeats, never by its own clock alone.
"""

from __future__ import annotations

from collections.abc import Container, Hashable, Iterable
from typing import Any

from msgspec import Struct

from cotal_sync._rules.agents import is_agent
from cotal_sync._wire import jsontext, names
from cotal_sync._wire.jsontext import Json
from cotal_sync._wire.presence import STORED_AT, UNCHANGED_SINCE, as_offline

#: The bounds on the offline rows that stay listed.
MAX_OFFLINE = 5000
MAX_OFFLINE_BYTES = 16 * 1024 * 1024

_COMPARED = ("status", "activity", "lifecycleUid", "environment", "attention")
_COMPARED_WITHIN = {
    "runtime": ("id", "startedAt", "source"),
    "condition": ("code", "source", "message", "since"),
    "prompts": ("open", "seq"),
}


class Change(Struct, frozen=True):
    """A transition of one row.

    ``type`` is ``join``, ``update`` or ``offline``, or None if only the list has changed.
    """

    type: str | None
    row: Json


class Moment(Struct, frozen=True):
    """One moment, by the broker's clock, by this machine's, and by the monotonic one."""

    broker: float
    wall: float
    steady: float

    def wall_at(self, broker: float) -> float:
        """What this machine's clock read when the broker's read this."""
        return self.wall - (self.broker - broker)


def is_live(row: Json) -> bool:
    return bool(row["status"] != "offline")


def look_up_step(name: str) -> str:
    """What a call is doing while a name is looked up, for the error if its deadline passes."""
    return f"waiting for {name!r} to be online"


def _within(value: Any, keys: tuple[str, ...]) -> list[Any]:
    return [value.get(key) if type(value) is dict else None for key in keys]


def _differs(old: Json, new: Json) -> bool:
    for key in _COMPARED:
        if old.get(key) != new.get(key):
            return True
    for key, inner in _COMPARED_WITHIN.items():
        before = old.get(key)
        after = new.get(key)
        if before != after and _within(before, inner) != _within(after, inner):
            return True
    if (old.get("channelModes") or None) != (new.get("channelModes") or None):
        return True
    return bool(old["card"]["name"] != new["card"]["name"])


def _labels(row: Json) -> tuple[Hashable, ...]:
    """What a row is indexed by. Liveness counts, since restarts can leave many offline rows."""
    card = row["card"]
    return (
        ("name", names.fold(card["name"]), is_live(row)),
        ("id", card["id"].lower()),  # For a signed-in user a name can also be an actor.
        ("role", card.get("role")),
        ("role", card.get("role"), is_live(row), is_agent(row)),
    )


class RosterState:
    """The rows of the roster. A stored row is never mutated, so other threads may read it."""

    def __init__(self, ttl: float) -> None:
        self._ttl = ttl
        self.rows: dict[str, Json] = {}
        #: The ids under each of the rows' ``_labels``, oldest first. No entry is empty.
        self._index: dict[Hashable, dict[str, None]] = {}
        #: The monotonic time of each live peer's last heartbeat.
        self._heard: dict[str, float] = {}
        #: For each peer whose clock seems to be behind, when we first saw that in a stored row.
        self._behind: dict[str, float] = {}
        #: The size of each offline row, oldest first.
        self._offline: dict[str, int] = {}
        self._offline_bytes = 0

    def put(self, key: str, row: Json, stored: float, now: Moment) -> Change | None:
        """Apply an entry that the broker stored at ``stored``, by its own clock."""
        row[STORED_AT] = now.wall_at(stored)
        known = self.rows.get(key)
        if not is_live(row):
            return Change("offline" if known else None, self._store(key, as_offline(row)))
        if not self._is_heartbeat(key, row, stored, now):
            return None if known else Change(None, self._store(key, as_offline(row)))
        self._store_heartbeat(key, row, stored, now)
        if known is None or not is_live(known):
            return Change("join", row)
        if _differs(known, row):
            row[UNCHANGED_SINCE] = now.steady
            return Change("update", row)
        return None

    def _store_heartbeat(self, key: str, row: Json, stored: float, now: Moment) -> None:
        known = self.rows.get(key, {})
        is_same_status = known.get("status") == row["status"]
        is_unchanged = is_same_status and known.get("statusSince") == row.get("statusSince")
        row[UNCHANGED_SINCE] = known[UNCHANGED_SINCE] if is_unchanged else now.steady
        self._store(key, row)
        self._heard[key] = now.steady - max(0.0, now.broker - stored)

    def _is_heartbeat(self, key: str, row: Json, stored: float, now: Moment) -> bool:
        if now.broker - stored > self._ttl:
            return False
        # Either our clock or the broker's may be wrong, so a stamp is old only if both say so.
        if min(now.broker, now.wall) - row["ts"] <= self._ttl:
            return True
        # A first row with an old stamp may be a delayed write. A second such row shows that the
        # peer is running, with a clock that is behind.
        return self._behind.setdefault(key, stored) < stored

    def remove(self, key: str) -> Change | None:
        row = self.rows.get(key)
        if row is None or not is_live(row):
            return None
        return Change("offline", self._store(key, as_offline(row)))

    def age_out(self, heard_until: float) -> list[Change]:
        """Take offline the peers that had been silent for a TTL at ``heard_until``."""
        cutoff = heard_until - self._ttl
        overdue = [key for key, heard in self._heard.items() if heard < cutoff]
        return [change for key in overdue if (change := self.remove(key))]

    def keep_only(self, found: Container[str]) -> list[Change | None]:
        """Take offline the peers that a complete read did not find."""
        return [self.remove(key) for key in list(self._heard) if key not in found]

    def merge(self, found: dict[str, tuple[Json, float]], now: Moment) -> None:
        """Apply a complete read. A peer whose row is missing or old stays listed, as offline."""
        self.keep_only(found)
        for key, (row, stored) in found.items():
            row[STORED_AT] = now.wall_at(stored)
            if is_live(row) and self._is_heartbeat(key, row, stored, now):
                self._store_heartbeat(key, row, stored, now)
            else:
                self._store(key, as_offline(row))

    def has_name(self, folded_name: str) -> bool:
        return any(("name", folded_name, live) in self._index for live in (True, False))

    def has_role(self, role: str) -> bool:
        return ("role", role) in self._index

    def has_holder(self, role: str, *, live: bool, agent: bool) -> bool:
        return ("role", role, live, agent) in self._index

    def named(self, folded_name: str, own_id: str, *, live: bool) -> list[Json]:
        """The live or the offline peers that a bare name stands for, ourselves included.

        For a signed-in user it stands for that user's own actor, or else for a peer of theirs
        with that display name. It never crosses owners.
        """
        owner = names.owner_of(own_id)
        keys: Iterable[str] = self._index.get(("name", folded_name, live), ())
        if owner != "local":
            actors = self._index.get(("id", f"{owner}.{folded_name}"), keys)
            keys = [key for key in actors if key.startswith(f"{owner}.")]
        rows = [self.rows[key] for key in keys if names.is_principal(key)]
        return [row for row in rows if is_live(row) == live]

    def candidates(self, folded_name: str, own_id: str) -> list[Json]:
        """Whom a name may mean: its live holders, or else its offline ones, never ourselves."""
        for live in (True, False):
            rows = self.named(folded_name, own_id, live=live)
            if others := [row for row in rows if row["card"]["id"] != own_id]:
                return others
        return []

    def sole_holder(self, folded_name: str, own_id: str) -> str | None:
        """The id of the live peer that a name means, if there is exactly one."""
        rows = self.candidates(folded_name, own_id)
        return str(rows[0]["card"]["id"]) if len(rows) == 1 and is_live(rows[0]) else None

    def of_other_owners(self, folded_name: str, own_id: str) -> list[str]:
        """The ids of the peers that a name would stand for, if names crossed owners."""
        return [
            key
            for key, row in self.rows.items()
            if folded_name in (names.fold(row["card"]["name"]), key.lower().partition(".")[2])
            and names.is_principal(key)
            and names.owner_of(key) != names.owner_of(own_id)
        ]

    def _store(self, key: str, row: Json) -> Json:
        before = self.rows.get(key)
        self.rows[key] = row
        if before and is_live(before) and is_live(row) and before["card"] == row["card"]:
            return row
        if before:
            self._unindex(key, before)
        for label in _labels(row):
            self._index.setdefault(label, {})[key] = None
        if not is_live(row):
            self._heard.pop(key, None)
            self._offline[key] = len(jsontext.dump(row))
            self._offline_bytes += self._offline[key]
            self._evict(self._index["name", names.fold(row["card"]["name"]), False])
        return row

    def _unindex(self, key: str, row: Json) -> None:
        for label in _labels(row):
            del self._index[label][key]
            if not self._index[label]:
                del self._index[label]
        self._offline_bytes -= self._offline.pop(key, 0)

    def _evict(self, namesakes: dict[str, None]) -> None:
        """Bound the offline rows.

        The newest row's namesakes go first, so that a job that runs often evicts no other peer.
        """
        while len(self._offline) > MAX_OFFLINE or self._offline_bytes > MAX_OFFLINE_BYTES:
            key = next(iter(namesakes if len(namesakes) > 1 else self._offline))
            self._unindex(key, self.rows.pop(key))
            self._behind.pop(key, None)
