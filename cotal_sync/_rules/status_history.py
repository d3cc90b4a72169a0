"""What a watch has shown of one agent's statuses, and where it may have missed some.

The presence bucket keeps one row for each peer. A row that is overwritten before the broker has
delivered it is never seen, and an agent that has a message waiting is idle only for a moment.
All stamps here are the agent's own, in ms.
"""

from __future__ import annotations

from collections import deque

from cotal_sync._rules.agents import AgentView, is_idle, status_since
from cotal_sync._wire.jsontext import Json, is_number

_KEPT = 32
#: A heartbeat and a half. A status that lasted longer would have been written again.
_BRIEF_SPELL_MS = 3000
_SPELL_MEMBERS = ("status", "statusSince", "condition", "runtime")
_ACTIVITY_MEMBERS = ("activity", "activitySince")


class StatusHistory:
    """The recent idle spells of one agent."""

    def __init__(self, first: Json, skipped: int) -> None:
        self._followed_since = status_since(first)
        self._last = first
        self._skipped = skipped
        self._idle_rows = deque([first] if is_idle(first) else [], maxlen=_KEPT)
        self._gaps: deque[float] = deque(maxlen=_KEPT)
        self._resumptions: deque[float] = deque(maxlen=_KEPT)

    def add(self, row: Json, skipped: int) -> bool:
        """Note the agent's next live row. Returns whether it is more than a heartbeat.

        ``skipped`` is a running count of the bucket's entries that the watch has not delivered.
        """
        before = self._last
        since = status_since(row)
        if _has_resumed(before, row):
            self._gaps.append(since)
            if since - before["ts"] < _BRIEF_SPELL_MS:
                self._resumptions.append(since)
        elif _may_hide_idle_spell(before, row, skipped - self._skipped):
            self._gaps.append(since)
        self._last = row
        self._skipped = skipped
        is_news = not _are_alike(before, row, _SPELL_MEMBERS)
        if is_news and is_idle(row):
            self._idle_rows.append(row)
        return is_news

    def view(self, row: Json, *, trusted: bool) -> AgentView:
        """The agent, whose row in the roster is ``row``."""
        since = self._followed_since
        if len(self._idle_rows) == _KEPT:
            since = max(since, self._idle_rows[0]["ts"])
        if len(self._gaps) == _KEPT:
            since = max(since, self._gaps[0])
        idle_rows = (*self._idle_rows, row) if is_idle(row) else tuple(self._idle_rows)
        return AgentView(
            row, idle_rows, trusted, since, tuple(self._gaps), tuple(self._resumptions)
        )


def _has_resumed(before: Json, row: Json) -> bool:
    """Whether an agent that is at work in both rows had another status between them."""
    if not (before["status"] == row["status"] == "working" and is_number(row.get("statusSince"))):
        return False
    # A new activity moves the stamp too.
    return status_since(row) > status_since(before) and _are_alike(before, row, _ACTIVITY_MEMBERS)


def _may_hide_idle_spell(before: Json, row: Json, skipped: int) -> bool:
    """Whether so many unseen entries, which may be any peer's, could hold a turn's end."""
    # Beside an idle row, it takes a further entry at work to set another idle spell apart.
    needed = 1 + sum(map(is_idle, (before, row)))
    return skipped >= needed and status_since(row) != status_since(before)


def _are_alike(before: Json, row: Json, members: tuple[str, ...]) -> bool:
    return all(before.get(member) == row.get(member) for member in members)
