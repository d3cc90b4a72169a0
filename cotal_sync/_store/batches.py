"""The queries on batches. A row says which items one turn asked about; the turn has the answers."""

from __future__ import annotations

from msgspec import Struct

from cotal_sync._store.store import Transaction


class StoredTask(Struct, frozen=True):
    """One task of a batch, which was sent as a turn."""

    turn_id: str
    #: The keys of its items, in order, each of the same length.
    keys: bytes
    #: How often its items had been asked, counting this time.
    attempts: int
    is_chunk: bool


def add(tx: Transaction, batch: str, task: StoredTask) -> None:
    tx.execute(
        "INSERT INTO cotal_batch_tasks (scope, batch, turn_id, keys, attempts, is_chunk) "
        "VALUES (?, ?, ?, ?, ?, ?)",
        [tx.scope, batch, task.turn_id, task.keys, task.attempts, int(task.is_chunk)],
    )


def added_after(tx: Transaction, batch: str, number: int) -> list[tuple[int, StoredTask]]:
    """A batch's tasks past some number, oldest first, each with its own number."""
    rows = tx.execute(
        "SELECT number, turn_id, keys, attempts, is_chunk FROM cotal_batch_tasks "
        "WHERE scope = ? AND batch = ? AND number > ? ORDER BY number",
        [tx.scope, batch, number],
    )
    return [(row[0], StoredTask(row[1], bytes(row[2]), row[3], bool(row[4]))) for row in rows]


def context_ids(tx: Transaction, batch: str) -> list[str]:
    """The conversations that hold a batch's turns."""
    rows = tx.execute(
        "SELECT t.context_id FROM cotal_batch_tasks b JOIN cotal_turns t ON t.id = b.turn_id "
        "WHERE b.scope = ? AND b.batch = ?",
        [tx.scope, batch],
    )
    return [row[0] for row in rows]
