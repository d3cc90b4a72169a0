"""An endpoint's state as plain data, ready for ``json.dumps``."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping

from cotal_sync.types import Health, HealthState, TurnCounts

_DROPS = ("posts", "tap_frames", "events", "bad_messages", "presence_rows", "given_up", "abandoned")
_MESSAGES = {"sent": "sent", "handled": "handled", "failed": "given_up"}
_RETRIES = ("handler_retries", "resends", "reconnects")


def blank_health(state: HealthState, counts: Mapping[str, int] | None = None) -> Health:
    counts = Counter(dict(counts or {}))
    # A first use and a renewal both connect, and a health route must not fail for that.
    # When a connection was lost or refused, the engine adds that error as a problem.
    problems = [f"the endpoint is {state}"] if state in ("stopping", "stopped") else []
    return Health(
        ok=not problems,
        ready=False,
        problems=problems,
        state=state,
        peer=False,
        server=None,
        server_version=None,
        presence_view=None,
        queue_depth=0,
        oldest_age=0.0,
        unclaimed=0,
        pending_sends=0,
        open_asks=0,
        turns=TurnCounts(queued=0, sent=0, stalled=0, failed=0),
        late_replies=counts["late_replies"],
        messages={name: counts[key] for name, key in _MESSAGES.items()},
        backlog={"dm": 0, "anycast": 0, "channel": 0},
        drops={name: counts[name] for name in _DROPS},
        retries={name: counts[name] for name in _RETRIES},
    )


def add_problems(health: Health, *problems: object) -> None:
    """Add each problem that is neither None nor listed already."""
    for problem in problems:
        if problem and str(problem) not in health["problems"]:
            health["problems"].append(str(problem))
    health["ok"] = not health["problems"]
