"""The errors that tell the application how a turn has failed."""

from __future__ import annotations

from cotal_sync._store.turn_record import TurnRecord
from cotal_sync._turns.passes import TurnNews
from cotal_sync._wire import extensions
from cotal_sync._wire.names import quoted
from cotal_sync._wire.presence import read_condition
from cotal_sync.errors import (
    CotalError,
    DataMismatchError,
    NotSentError,
    PeerFailedError,
    TurnCancelledError,
)

#: By the ``reason`` that is stored. Only a store of format 1 has "restarted".
_ACCOUNTS = {
    "offline": "is offline",
    "unmarked": (
        "did not mark its answer, even when reminded, so there is no telling whether it has "
        "finished; for a model that ignores the note, use conversation(..., marks=False)"
    ),
    "ignored": "went idle without replying",
    "restarted": "has restarted since its last reply, so its answer may be incomplete",
    "stream lost": "was asked before the broker lost its DMs, so its answer cannot be followed",
    "inbox lost": (
        "was asked before the creds were minted again, and what it said since is in an inbox that "
        "only the old ones could read; see replies(), and ask again"
    ),
}


def asked_of(record: TurnRecord) -> str:
    """A turn's peer or role, as an error names it."""
    if record.peer is None:
        return f"role {record.role!r}"
    return quoted(record.peer_name or record.peer)


def error_of(news: TurnNews, turn: object) -> CotalError | None:
    """Why a turn has no result, if it has ended without one. The error carries ``turn``."""
    error = _error_of(news)
    if error:
        error.turn = turn
    return error


def _error_of(news: TurnNews) -> CotalError | None:
    record = news.record
    if record.state == "cancelled":
        return TurnCancelledError("the turn was cancelled")
    if record.state != "failed":
        return None
    if record.failure is None:
        return extensions.remote_error(news.result or {}) or CotalError("the turn failed")
    who = f"the agent {asked_of(record)}" if record.to_agent else asked_of(record)
    reason = record.failure["reason"]
    if record.failure.get("condition"):
        condition = read_condition(record.failure["condition"])
        detail = f": {quoted(condition.message)}" if condition.message else ""
        text = f"{who} stopped work with the condition {condition.code}{detail}"
        return PeerFailedError(text, condition=condition)
    if reason == "mismatch":
        text = f"the answer of {who} does not fit returns=: {ascii(record.mismatch)[1:-1]}"
        return DataMismatchError(text, path=record.failure["path"])
    if reason in _ACCOUNTS:
        return PeerFailedError(f"{who} {_ACCOUNTS[reason]}")
    return NotSentError(f"the question was {reason}")
