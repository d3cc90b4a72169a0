"""How several processes on one identity keep one roster row between them. Times are in ms.

While there are several, the row lists them all, each with its own state. Each writer carries
the list forward, and derives from it the fields that peers see:

- the card and the runtime are those of the *lead*, the first process, for as long as it runs;
- the status, and what goes with it, are those of the busiest process.

A process that is alone writes its plain row, which the next one reads as a list of one.
"""

from __future__ import annotations

import math
from collections import deque
from typing import Any

from cotal_sync._wire.jsontext import Json, is_count, is_number
from cotal_sync._wire.presence import LASTING_INBOX, SIBLINGS, bad_field

_DESCRIPTION = ("card", "lifecycleUid", "runtime", "environment", LASTING_INBOX)
_STATE = ("status", "activity", "activitySince", "condition", "attention", "channelModes")
_BUSYNESS = {"idle": 0, "waiting": 1, "working": 2}
_PLAIN_ROWS_KEPT = 64


class SharedRow:
    """One process's knowledge of the row that it may be sharing.

    Each entry of the list has an ``id``, a ``state``, a count that orders the ``changed`` states,
    and when the broker last ``stored`` a write of that process. ``now`` is always monotonic.
    """

    def __init__(self, own_id: str, ttl: float, heartbeat: float) -> None:
        self._id = own_id
        self._ttl = ttl
        self._heartbeat = heartbeat
        #: The bucket's sequence for the row as we know it, or 0 if there is no row.
        self.revision = 0
        self.others: list[Json] = []
        self._row: Json = {}
        self._lead: object = own_id
        self._entry: Json = {"id": own_id, "changed": 0, "state": None}
        #: The ids under which a sibling may have listed us, from our latest plain rows.
        self._plain_ids: deque[str] = deque(maxlen=_PLAIN_ROWS_KEPT)
        self._description: Json | None = None
        self._broker_ahead = 0.0
        self._written_at = math.inf
        #: No sibling is dropped from the list before this time.
        self._spare_until = -math.inf

    def observe(self, row: Json, revision: int, stored: float, broker_ahead: float) -> bool:
        """Take in the row that the bucket holds, and return whether it lists this process.

        ``broker_ahead`` is the broker's clock less the monotonic one.
        """
        lead, entries = _read_list(row, stored)
        self.revision = revision
        self.others = [entry for entry in entries if not self._is_own(entry["id"])]
        self._row = row
        self._lead = self._id if self._is_own(lead) else lead
        self._broker_ahead = broker_ahead
        return len(self.others) < len(entries)

    def compose(self, own: Json, now: float) -> Json:
        """The row to write, given the one that this process would write if it were alone."""
        self._drop_silent(now)
        leaving = own["status"] == "offline"
        if not self.others:
            self._plain_ids.append(_plain_id(own))
            return own
        entries = self.others if leaving else [*self.others, self._own_entry(own)]
        # A process that has just changed its card takes the lead, so that the change shows.
        changed = self._description not in (None, _pick(own, _DESCRIPTION))
        following = any(entry["id"] == self._lead for entry in self.others)
        if not leaving and (changed or not following):
            self._lead = self._id
            description = _pick(own, _DESCRIPTION)
        else:
            description = _pick(self._row, _DESCRIPTION)
        state: Json = max(entries, key=_precedence)["state"]
        listed = {SIBLINGS: {"lead": self._lead, "processes": entries}}
        self._row = description | state | self._stamps(own, state) | listed
        return self._row

    def written(self, own: Json, revision: int, now: float) -> None:
        self.revision = revision
        self._description = _pick(own, _DESCRIPTION)
        self._written_at = now

    def _is_own(self, process_id: object) -> bool:
        return process_id == self._id or process_id in self._plain_ids

    def _drop_silent(self, now: float) -> None:
        if now - self._written_at > 1.5 * self._heartbeat:
            # Our own writes were delayed, so the siblings' may have been too. Drop none for a TTL.
            self._spare_until = now + self._ttl
        if now >= self._spare_until:
            cutoff = now + self._broker_ahead - self._ttl
            self.others = [entry for entry in self.others if entry["stored"] >= cutoff]

    def _own_entry(self, own: Json) -> Json:
        state = _pick(own, _STATE)
        if state != self._entry["state"]:
            changed = 1 + max(entry["changed"] for entry in self.others)
            self._entry = {"id": self._id, "changed": changed, "state": state}
        return self._entry

    def _stamps(self, own: Json, state: Json) -> Json:
        before = self._row
        stamps = {"ts": own["ts"], "statusSince": own["ts"]}
        unchanged = all(before.get(key) == state.get(key) for key in ("status", "activity"))
        if unchanged and is_number(before.get("statusSince")):
            stamps["statusSince"] = before["statusSince"]
        if active := [row["activeAt"] for row in (own, before) if is_number(row.get("activeAt"))]:
            stamps["activeAt"] = max(active)
        return stamps


def _pick(row: Json, keys: tuple[str, ...]) -> Json:
    return {key: row[key] for key in keys if key in row}


def _precedence(entry: Json) -> tuple[Any, ...]:
    """Whose state the row shows: the busiest, then one with details, then the latest to change."""
    state = entry["state"]
    says_more = len(state) > 1
    busyness = _BUSYNESS[state["status"]]
    return busyness, "condition" in state, says_more, entry["changed"], entry["id"]


def _plain_id(row: Json) -> str:
    # Two endpoints of one process share a runtime, so the stamp has to tell them apart.
    runtime = row.get("runtime")
    return f"{runtime.get('id') if type(runtime) is dict else ''}@{row['ts']}"


def _read_list(row: Json, stored: float) -> tuple[object, list[Json]]:
    """The id of the lead, and an entry for each process."""
    if row["status"] == "offline":
        return None, []
    listed = row.get(SIBLINGS)
    if type(listed) is not dict or type(listed.get("processes")) is not list:
        only = _plain_id(row)
        return only, [{"id": only, "changed": 0, "state": _pick(row, _STATE), "stored": stored}]
    # The writer could not know when its own write would be stored, so its entry does not say.
    entries = [{"stored": stored} | entry for entry in listed["processes"] if type(entry) is dict]
    return listed.get("lead"), [entry for entry in entries if _is_entry(entry, row["card"])]


def _is_entry(entry: Json, card: Json) -> bool:
    state = entry.get("state")
    return (
        type(entry.get("id")) is str
        and is_count(entry.get("changed"))
        and is_number(entry["stored"])
        and type(state) is dict
        and state == _pick(state, _STATE)
        and not bad_field(card["id"], state | {"card": card, "ts": 0})
        and state["status"] != "offline"
    )
