"""One identity's share of a store: its transactions, its scope, and its last failure."""

from __future__ import annotations

import contextlib
import hashlib
import os
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from cotal_sync._fork_safety import delay_forks, lazy_property
from cotal_sync._store import schema
from cotal_sync._store.database import Cursor, Database, DatabaseError
from cotal_sync._store.location import Location
from cotal_sync.errors import StoreError

T = TypeVar("T")


class Transaction:
    """A transaction on the rows of one ``scope``. Writers in a scope run one at a time.

    Nothing inside one may wait for the broker or run users' code.
    """

    def __init__(self, cursor: Cursor, scope: str) -> None:
        self._cursor = cursor
        self.scope = scope
        self.execute = cursor.execute
        self.execute_many = cursor.execute_many

    @lazy_property
    def now(self) -> float:
        """Epoch seconds by the database's clock, which all of its users share."""
        return self._cursor.now()


class Store:
    """The rows that belong to one identity on one mesh. It opens nothing until it is used.

    A mesh can be reached at several addresses, and a credential can be minted again. So the rows
    are keyed by a random *scope*, and each of ``aliases``, a text that identifies the mesh and
    the identity, is recorded as leading to it. The first one that is known decides.
    ``on_added`` is told of those that this process was the first to record.
    """

    def __init__(
        self,
        location: Location,
        aliases: Callable[[], Sequence[str]],
        on_added: Callable[[set[str]], None] = lambda _: None,
    ) -> None:
        self.location = location
        self._aliases = aliases
        self._on_added = on_added
        self._database: Database | None = None
        #: Why the last transaction failed, until one of its kind has worked.
        self.failure: str | None = None
        #: How many transactions have failed.
        self.failures = 0
        self._write_failed = False

    def exists(self) -> bool:
        """Whether there may be anything to read. This creates nothing."""
        if self.location.kind == "file":
            return os.path.exists(self.location.path)
        return self._open().exists()

    def read(self, work: Callable[[Transaction], T], deadline: float | None = None) -> T:
        """Run ``work`` in a transaction that only reads, and return its result."""
        with self.transaction(write=False) as tx:
            return work(tx)

    def write(self, work: Callable[[Transaction], T], deadline: float | None = None) -> T:
        """Run ``work`` in a transaction, commit, and return its result.

        ``work`` must be safe to run again, even after a commit whose outcome was not heard.
        """
        with self.transaction() as tx:
            return work(tx)

    @contextlib.contextmanager
    def transaction(self, *, write: bool = True) -> Iterator[Transaction]:
        """Commit at the end of the block, or raise StoreError with nothing changed."""
        texts = {hashlib.sha256(os.fsencode(text)).hexdigest(): text for text in self._aliases()}
        aliases = list(texts)
        try:
            database = self._open()
            while True:
                with database.transaction(write=write) as cursor:
                    if scope := _find_scope(cursor, aliases):
                        if write:
                            cursor.lock(scope)
                        yield Transaction(cursor, scope)
                        break
                with database.transaction(write=True) as cursor:
                    schema.migrate(cursor)
                    added = _add_aliases(cursor, aliases)
                self._on_added({texts[alias] for alias in added})
        except DatabaseError as error:
            self._write_failed = write
            raise self._failed(str(error)) from None
        if write or not self._write_failed:
            self.failure = None

    def is_writable(self) -> bool:
        """Try a write, for a caller that can do without. So a failure does not count in health."""
        before = self.failure, self._write_failed
        try:
            with self.transaction() as tx:
                tx.execute("UPDATE cotal_scopes SET scope = scope WHERE scope = ?", [tx.scope])
        except StoreError:
            self.failure, self._write_failed = before
            return False
        return True

    def close(self) -> None:
        """Let go of the connections that are not in use. A later transaction opens another."""
        if self._database:
            self._database.close()

    def _open(self) -> Database:
        # The drivers are imported here, since most programs never need their store.
        if self._database is not None:
            return self._database
        if self.location.kind == "postgres":
            try:
                with delay_forks():
                    from cotal_sync._store.postgres import PostgresDatabase
            except ImportError:
                raise self._failed("install cotal-sync with its 'postgres' extra") from None
            self._database = PostgresDatabase(self.location.address)
        else:
            with delay_forks():
                from cotal_sync._store.sqlite import SqliteDatabase, in_memory

            is_file = self.location.kind == "file"
            self._database = SqliteDatabase(self.location.path) if is_file else in_memory
        return self._database

    def _failed(self, why: str) -> StoreError:
        self.failures += 1
        self.failure = f"cannot use {self.location}: {why}. Mend it, or give another as store="
        return StoreError(self.failure)


def _known_scopes(cursor: Cursor, aliases: list[str]) -> list[str | None]:
    marks = ", ".join("?" for _ in aliases)
    rows = cursor.execute(
        f"SELECT alias, scope FROM cotal_scopes WHERE alias IN ({marks})", aliases
    )
    scopes = {row[0]: row[1] for row in rows}
    return [scopes.get(alias) for alias in aliases]


def _find_scope(cursor: Cursor, aliases: list[str]) -> str | None:
    """None if the schema or the aliases need writing first."""
    if schema.version_of(cursor) < len(schema.MIGRATIONS):
        return None
    scopes = _known_scopes(cursor, aliases)
    return scopes[0] if all(scopes) else None


def _add_aliases(cursor: Cursor, aliases: list[str]) -> set[str]:
    scopes = _known_scopes(cursor, aliases)
    scope = next(filter(None, scopes), os.urandom(6).hex())
    missing = {alias for alias, known in zip(aliases, scopes, strict=True) if known is None}
    cursor.execute_many("INSERT INTO cotal_scopes VALUES (?, ?)", [(a, scope) for a in missing])
    return missing
