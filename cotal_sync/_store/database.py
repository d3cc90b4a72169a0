"""What the store needs from SQLite and from PostgreSQL alike."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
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


class Cursor(Protocol):
    """An open transaction. Statements use ``?`` for their parameters."""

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

    def now(self) -> float:
        """When the transaction began, in epoch seconds by the database's clock."""


class Database(Protocol):
    """One database, which all of a process's endpoints share."""

    #: Whether gevent can run other greenlets while the driver waits.
    is_cooperative: bool

    @property
    def is_open(self) -> bool:
        """False if the next transaction has to connect first."""

    def transaction(
        self, deadline: float, lock: str | None = None, first_query: str = ""
    ) -> AbstractContextManager[Cursor]:
        """One attempt at a transaction, which commits at the end of the block.

        Only a transaction with a ``lock`` may write. Those with the same lock run one at a time.
        ``first_query`` is sent along with ``BEGIN``, to save a round trip. Its row becomes the
        cursor's ``first_row``, which is None if the query's table does not exist.
        """

    def scrub(self, deadline: float) -> None:
        """Erase the traces of deleted rows from the disk, as far as a client can."""

    def close(self) -> None:
        """Close the idle connections. A later transaction connects again."""
