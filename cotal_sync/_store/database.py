"""What the store needs from SQLite and from PostgreSQL alike."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterable, Iterator, Sequence
from time import monotonic
from typing import Any, Protocol

#: The most seconds that one attempt waits for a lock or a connection. The attempt then fails, so
#: that ``health()`` can report the wait, and the call tries again if its deadline allows.
LONGEST_WAIT = 5.0

Row = tuple[Any, ...]


class DatabaseError(Exception):
    """A failure of either database. Its text holds no password and no message's content."""

    def __init__(self, cause: str, *, is_transient: bool = False) -> None:
        super().__init__(cause)
        #: Whether the same transaction may work a moment later.
        self.is_transient = is_transient


class Transaction(Protocol):
    """An open transaction. Statements use ``?`` for their parameters.

    Code in a transaction must not wait for the broker, run users' code or use the store again.
    """

    #: The key on the rows of the store's owner. Writers in a scope run one at a time.
    scope: str = ""
    #: When it began, in epoch seconds by the database's clock, which all of its users share.
    now: float
    #: The SQL that stands for ``{id}``, ``{bytes}`` and ``{insertion_order}`` in the schema.
    column_types: dict[str, str]
    #: The result of the query that the transaction began with.
    first_row: Row | None

    def execute(self, sql: str, parameters: Sequence[Any] = ()) -> list[Row]: ...

    def execute_many(self, sql: str, rows: Iterable[Sequence[Any]]) -> None: ...

    def has_table(self, name: str) -> bool: ...

    def begin_migration(self) -> None:
        """Lift the time limits, and create any new table in the schema of the existing tables."""

    def is_fault(self, error: Exception) -> bool:
        """Whether the database itself has failed, and not our code or a value that it was given."""


class Database(Protocol):
    """One database, which all of a process's endpoints share."""

    #: The stores that are using it. The last to close closes it.
    users: weakref.WeakSet[Any]

    @property
    def is_open(self) -> bool:
        """False if the next transaction has to connect first."""

    def transaction(
        self, deadline: float, lock: str | None = None, first_query: str = ""
    ) -> contextlib.AbstractContextManager[Transaction]:
        """One attempt at a transaction, which commits at the end of the block.

        Only a transaction with a ``lock`` may write. Those with the same lock run one at a time.
        ``first_query`` is sent along with ``BEGIN``, to save a round trip. Its row becomes the
        transaction's ``first_row``, which is None if the query's table does not exist.
        """

    def scrub(self, deadline: float) -> None:
        """Erase the traces of deleted rows from the disk, as far as a client can."""

    def close(self) -> None:
        """Close the idle connections. A later transaction connects again."""


@contextlib.contextmanager
def holding(lock: Any, deadline: float, complaint: str) -> Iterator[None]:
    """Hold a lock, or raise a transient error with the ``complaint`` at the deadline."""
    if not lock.acquire(timeout=max(0, deadline - monotonic())):
        raise DatabaseError(complaint, is_transient=True)
    try:
        yield
    finally:
        lock.release()
