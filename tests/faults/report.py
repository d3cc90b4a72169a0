"""A run's figures."""

import bisect
import statistics
from collections import Counter
from typing import NamedTuple

from tests.faults.checker import Checker
from tests.faults.history import (
    Answered,
    Handled,
    Injected,
    LargeReceived,
    LifecycleCall,
    Settled,
    TurnEnded,
)

#: The longest that a single broker can be down for the outage to count as brief.
BRIEF = 3.0
_SHOWN = 5
_LOSSES = ("nothing_lost", "durable_posts_reach_every_member")
_MISROUTES = ("answers_reach_their_askers", "turns_get_their_own_replies")


class Report(NamedTuple):
    """The figures of one run, and its violations by property."""

    #: The messages that are known to be stored, by the call that sent them.
    messages: Counter
    large_messages: int
    answers: int
    turns: Counter
    errors: Counter
    faults: Counter
    lifecycle_calls: Counter
    duplicates: int
    tasks_stored_again: int
    #: Seconds from a single broker's return to the first delivery, for each brief outage.
    recoveries: list[float]
    #: Seconds from each kill of the DM stream's leader until DMs were confirmed again.
    failovers: list[float]
    streams_with_gaps: int
    violations: dict[str, list[str]]

    def __str__(self):
        figures = {
            "messages": _tally(self.messages),
            "large messages": f"{self.large_messages:,}",
            "answers": f"{self.answers:,}",
            "turns": _tally(self.turns),
            "gaps in streams": f"{self.streams_with_gaps:,}",
            "failed calls": _tally(self.errors),
            "faults": _tally(self.faults),
            "lifecycle calls": _tally(self.lifecycle_calls),
            "lost": self._count(_LOSSES),
            "misrouted": self._count(_MISROUTES),
            "duplicates": f"{self.duplicates:,} ({self.tasks_stored_again} tasks stored again)",
            "first delivery": _spread(self.recoveries),
            "failover": _spread(self.failovers),
            "violations": self._count(self.violations),
        }
        lines = [f"{name:16}{figure}" for name, figure in figures.items() if figure]
        for name, found in self.violations.items():
            lines += [f"  {name}: {len(found):,}", *(f"    {one}" for one in found[:_SHOWN])]
        return "\n".join(lines)

    def _count(self, properties):
        return f"{sum(len(self.violations.get(name, ())) for name in properties):,}"


def summarise(history, streams, *, auth):
    checker = Checker(history, streams, auth=auth)
    violations = checker.violations()
    calls = history[Settled]
    handled = history[Handled]
    return Report(
        messages=Counter(call.call for call in calls if call.stored == "yes"),
        large_messages=len({event.number for event in history[LargeReceived]}),
        answers=len(history[Answered]),
        turns=Counter(turn.state for turn in history[TurnEnded]),
        errors=Counter(call.outcome for call in calls if call.outcome != "ok"),
        faults=Counter(fault.kind for fault in history[Injected]),
        lifecycle_calls=Counter(call.call for call in history[LifecycleCall]),
        duplicates=len(handled) - len({event.number for event in handled}),
        tasks_stored_again=checker.surplus_tasks,
        recoveries=_recoveries(history),
        failovers=_failovers(history),
        streams_with_gaps=len(checker.streams_with_gaps),
        violations=violations,
    )


def _recoveries(history):
    returns = [
        fault.at
        for fault in history[Injected]
        if fault.kind == "kill_broker" and fault.at - fault.began <= BRIEF
    ]
    deliveries = sorted(event.at for event in history[Handled])
    return [_first_after(deliveries, moment) - moment for moment in returns]


def _failovers(history):
    kills = [fault for fault in history[Injected] if fault[:2] == ("kill_leader", "DM")]
    dms = (call for call in history[Settled] if call.call == "unicast" and call.outcome == "ok")
    receipts = sorted(call.at for call in dms)
    # Receipts from the dead leader are still being noted just after the kill.
    return [_first_after(receipts, kill.began + 1) - kill.began for kill in kills]


def _first_after(moments, moment):
    index = bisect.bisect(moments, moment)
    return moments[index] if index < len(moments) else float("inf")


def _spread(times):
    if not times:
        return None
    return f"median {statistics.median(times):.2f} s, worst {max(times):.2f} s of {len(times)}"


def _tally(counts):
    parts = ", ".join(f"{name} {count:,}" for name, count in counts.most_common())
    return f"{counts.total():,} ({parts})" if counts else "0"
