"""Completes the engine's health report with what only threads know: the store and the workers."""

from __future__ import annotations

import contextlib
from time import monotonic

from cotal_sync._engine import add_problems
from cotal_sync._session.session import Session
from cotal_sync._turns import report as turn_report
from cotal_sync.errors import CotalError
from cotal_sync.types import Health

_TIMEOUT = 1.0


def probe(session: Session, deadline: float) -> None:
    """Raise unless the broker answers, and the store too if there is one."""
    session.call("reaching the broker", session.base_engine.ping, deadline)
    if session.follower and session.store.exists():
        session.store.read(lambda tx: None, deadline)


def of_session(session: Session, probe_failure: str | None) -> Health | None:
    """None if the session has ended meanwhile."""
    engine = session.base_engine
    report = session.try_read(engine.health, _TIMEOUT)
    if report is None:
        if session.closed.is_set:
            return None
        return complete(engine.health_from_outside(), probe_failure)
    turns = of_turns(session) if report["state"] == "connected" else None
    report["drops"]["events"] = session.workers.events.dropped
    if report["ok"] and report["state"] in ("idle", "connecting"):
        add_problems(report, session.earlier_failure)
    complete(report, session.workers.problem(), session.store.failure, probe_failure)
    if turns:
        report["turns"] = turns.counts
        for detail, remedy in turns.stalls:
            add_problems(report, f"{detail}: {remedy}; `cotal-sync conversations` lists them")
    return report


def of_turns(session: Session) -> turn_report.TurnReport | None:
    """None if the session has no turns to count, or its store fails, which is reported as such."""
    if session.follower and session.features.consume and session.engine.has_connected:
        with contextlib.suppress(CotalError):
            return turn_report.make(session, monotonic() + _TIMEOUT / 2)
    return None


def complete(report: Health, *problems: str | None) -> Health:
    """Add the last of this process's own problems, and decide whether the process is ``ready``."""
    for problem in problems:
        if problem not in report["problems"]:
            add_problems(report, problem)
    report["ready"] = report["ok"]
    return report
