"""What a watch has shown of one agent's statuses, and where it may have missed some.

The presence bucket keeps one row for each peer. A row that is overwritten before the broker has
delivered it is never seen, and an agent that has a message waiting is idle only for a moment.
All stamps here are the agent's own, in ms.
"""

from __future__ import annotations

from collections import deque

from cotal_sync._rules.agents import AgentView, IdleSpell, failure_in, is_idle, status_since
from cotal_sync._wire.jsontext import Json, is_number

_KEPT = 32
#: A heartbeat and a half. A status that lasted longer would have been written again.
_BRIEF_SPELL_MS = 3000
_SPELL_MEMBERS = ("status", "statusSince", "runtime")
_ACTIVITY_MEMBERS = ("activity", "activitySince")


class StatusHistory:
    """The recent idle spells of one agent."""

    def __init__(self, first: Json, skipped: int) -> None:
        self._followed_since = status_since(first)
        self._last = first
        self._skipped = skipped
        self._spells = deque([IdleSpell.found_in(first)] if is_idle(first) else [], maxlen=_KEPT)
        self._gaps: deque[float] = deque(maxlen=_KEPT)
        self._resumptions: deque[float] = deque(maxlen=_KEPT)

    def add(self, row: Json, skipped: int) -> bool:
        """Note the agent's next live row. Returns whether it begins a status.

        ``skipped`` is a running count of the bucket's entries that the watch has not delivered.
        """
        before = self._last
        missed = skipped - self._skipped
        self._last = row
        self._skipped = skipped
        self._note_gap(before, row, missed)
        # With no stamp on a status, only the count of entries tells a heartbeat from a new spell.
        may_repeat = missed > 0 and "statusSince" not in row
        is_new_spell = may_repeat or not _are_alike(before, row, _SPELL_MEMBERS)
        if is_idle(before) and not is_new_spell:
            self._continue_spell(row)
            return False
        if is_idle(before):
            is_next = not (missed or is_idle(row))
            until = status_since(row) if is_next else before["ts"]
            self._spells[-1] = self._spells[-1]._replace(until=until)
        if is_idle(row):
            self._spells.append(IdleSpell(row, status_since(row), row["ts"]))
        return is_new_spell

    def _note_gap(self, before: Json, row: Json, missed: int) -> None:
        since = status_since(row)
        if _has_resumed(before, row):
            self._gaps.append(since)
            if since - before["ts"] < _BRIEF_SPELL_MS:
                self._resumptions.append(since)
        elif _may_hide_idle_spell(before, row, missed):
            self._gaps.append(since)

    def _continue_spell(self, row: Json) -> None:
        spell = self._spells[-1]
        failure = failure_in(spell.row)
        if failure and failure != failure_in(row):
            # A connector clears a failure, still idle, just before its next turn. It must be kept.
            self._spells[-1] = spell._replace(until=row["ts"])
            self._spells.append(IdleSpell(row, row["ts"], row["ts"], ends_turn=False))
        else:
            shown = row if failure_in(row) and not failure else spell.row
            self._spells[-1] = spell._replace(row=shown, until=max(spell.until, row["ts"]))

    def view(self, row: Json, *, trusted: bool) -> AgentView:
        """The agent, whose row in the roster is ``row``."""
        spells = list(self._spells)
        if row is self._last and is_idle(row):
            spells[-1] = spells[-1]._replace(row=row, ongoing=True)
        since = self._followed_since
        if len(spells) == _KEPT:
            since = max(since, spells[0].began)
        if len(self._gaps) == _KEPT:
            since = max(since, self._gaps[0])
        return AgentView(
            row, tuple(spells), trusted, since, tuple(self._gaps), tuple(self._resumptions)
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
    needed = 1 + int(is_idle(before)) + int(is_idle(row) and not _may_be_cleared(row))
    return skipped >= needed and status_since(row) != status_since(before)


def _may_be_cleared(idle: Json) -> bool:
    """Whether an earlier row of the same spell may have shown a failure."""
    return not failure_in(idle) and idle["ts"] > status_since(idle)


def _are_alike(before: Json, row: Json, members: tuple[str, ...]) -> bool:
    return all(before.get(member) == row.get(member) for member in members)
