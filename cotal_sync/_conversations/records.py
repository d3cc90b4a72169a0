"""Reads and changes one turn in the store."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import TypeVar

from cotal_sync._rules.turns import TurnRecord
from cotal_sync._store import turns
from cotal_sync._store.store import Store, Transaction
from cotal_sync.errors import UsageError

T = TypeVar("T")


def get(tx: Transaction, turn_id: str) -> TurnRecord:
    turn = turns.get(tx, turn_id)
    if turn is None:
        raise UsageError("this turn is no longer in the store; its conversation has expired")
    return turn


def change(store: Store, turn_id: str, function: Callable[[TurnRecord, Transaction], T]) -> T:
    """Apply a function to a turn. It writes only if the turn changes."""
    for write in (False, True):
        with store.transaction(write=write) as tx:
            turn = get(tx, turn_id)
            before = copy.copy(turn)
            result = function(turn, tx)
            if turn == before:
                break
            if write:
                turns.save(tx, turn)
    return result
