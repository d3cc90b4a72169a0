"""The queries on the failed list, and on the record of attempts at redelivered messages."""

from __future__ import annotations

import json
from collections.abc import Iterable
from typing import Any

from msgspec import Struct

from cotal_sync._store.store import Transaction
from cotal_sync._wire.jsontext import dump

_ATTEMPTS_KEPT = 30 * 86400
_NO_LIMIT = 2**62


class FailedRow(Struct, frozen=True):
    """One message in the failed list. Setting it aside twice gives the same ``key``."""

    key: str
    envelope: dict[str, Any]
    details: dict[str, Any]
    failed_at: float = 0.0


def add(tx: Transaction, rows: Iterable[FailedRow]) -> None:
    tx.execute_many(
        "INSERT INTO cotal_failed (scope, key, envelope, details, failed_at) "
        "VALUES (?, ?, ?, ?, ?) ON CONFLICT (scope, key) "
        "DO UPDATE SET details = excluded.details, failed_at = excluded.failed_at",
        [(tx.scope, row.key, dump(row.envelope), dump(row.details), tx.now) for row in rows],
    )


def oldest(tx: Transaction, limit: int | None) -> list[FailedRow]:
    return _select(tx, "ORDER BY number LIMIT ?", limit or _NO_LIMIT)


def update(tx: Transaction, key: str, details: dict[str, Any]) -> float:
    """Record a new failure, and return its time."""
    tx.execute(
        "UPDATE cotal_failed SET details = ?, failed_at = ? WHERE scope = ? AND key = ?",
        [dump(details), tx.now, tx.scope, key],
    )
    return tx.now


def claim(
    tx: Transaction, key: str, token: str, seconds: float, *, is_new: bool
) -> FailedRow | None:
    """Claim a row for one retry, or renew that claim. A claim expires, in case its process dies.

    Returns the row without the claim in its details. None if it is gone, or another call has it.
    """
    rows = _select(tx, "AND key = ?", key)
    if not rows:
        return None
    row = rows[0]
    earlier = row.details.pop("claim", None) or {"token": None, "until": 0}
    if earlier["token"] != token and not (is_new and earlier["until"] <= tx.now):
        return None
    details = row.details | {"claim": {"token": token, "until": tx.now + seconds}}
    tx.execute(
        "UPDATE cotal_failed SET details = ? WHERE scope = ? AND key = ?",
        [dump(details), tx.scope, key],
    )
    return row


def remove(tx: Transaction, *keys: str) -> None:
    query = "DELETE FROM cotal_failed WHERE scope = ? AND key = ?"
    tx.execute_many(query, [(tx.scope, key) for key in keys])


def turn_key(turn_id: str) -> str:
    """The key of a turn that ``on_turn`` has failed on."""
    return f"turn {turn_id}"


def _select(tx: Transaction, clause: str, parameter: object) -> list[FailedRow]:
    rows = tx.execute(
        f"SELECT key, envelope, details, failed_at FROM cotal_failed WHERE scope = ? {clause}",
        [tx.scope, parameter],
    )
    return [FailedRow(row[0], json.loads(row[1]), json.loads(row[2]), row[3]) for row in rows]


# These rows have no scope, since the holders of a role have different identities. Each holds only
# counts, under a digest that nobody can work out without having been delivered the message.


def read_attempts(tx: Transaction, key: str) -> tuple[int, int, bool]:
    """The counts of attempts and of planned naks, and whether the latest attempt is unfinished."""
    rows = tx.execute(
        "SELECT attempts, hand_backs, unfinished FROM cotal_attempts WHERE key = ?", [key]
    )
    attempts, hand_backs, unfinished = rows[0] if rows else (0, 0, 0)
    return attempts, hand_backs, bool(unfinished)


def write_attempts(
    tx: Transaction, key: str, attempts: int, *, unfinished: bool = False, hand_backs: int = 0
) -> None:
    """Set the count of attempts, and add ``hand_backs`` to the count of planned naks."""
    tx.execute("DELETE FROM cotal_attempts WHERE updated_at < ?", [tx.now - _ATTEMPTS_KEPT])
    tx.execute(
        "INSERT INTO cotal_attempts VALUES (?, ?, ?, ?, ?) ON CONFLICT (key) DO UPDATE SET "
        "attempts = excluded.attempts, unfinished = excluded.unfinished, "
        "hand_backs = cotal_attempts.hand_backs + excluded.hand_backs, "
        "updated_at = excluded.updated_at",
        [key, attempts, hand_backs, int(unfinished), tx.now],
    )


def forget_attempts(tx: Transaction, keys: Iterable[str]) -> None:
    tx.execute_many("DELETE FROM cotal_attempts WHERE key = ?", [(key,) for key in keys])
