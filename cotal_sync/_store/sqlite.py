"""The store as a SQLite file, or in memory.

It uses a rollback journal and not WAL. Between transactions a connection then holds no lock and
no shared memory, so a forked child inherits nothing that matters.
"""

from __future__ import annotations

import contextlib
import os
import sqlite3
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from cotal_sync._fork_safety import sqlite_lock
from cotal_sync._runtime import process
from cotal_sync._store.database import PATIENCE, Cursor, DatabaseError, Row

_RETRY = 0.002
_CLOSE_PATIENCE = 0.1


class _Cursor:
    """A transaction on a SQLite connection."""

    def __init__(self, connection: sqlite3.Connection) -> None:
        self._connection = connection
        self.column_types = {"id": "INTEGER PRIMARY KEY AUTOINCREMENT", "bytes": "BLOB"}

    def execute(self, sql: str, parameters: Sequence[Any] = ()) -> list[Row]:
        return self._connection.execute(sql, parameters).fetchall()

    def execute_many(self, sql: str, rows: Iterable[Sequence[Any]]) -> None:
        self._connection.executemany(sql, rows)

    def has_table(self, name: str) -> bool:
        return bool(self.execute("SELECT 1 FROM sqlite_master WHERE name = ?", [name]))

    def lock(self, key: str) -> None:
        """A writer has the whole file already."""

    def now(self) -> float:
        return time.time()


class SqliteDatabase:
    """A SQLite file, or with no path a database in this process's memory."""

    def __init__(self, path: str | None) -> None:
        self._path = path
        self._connection: sqlite3.Connection | None = None
        self._inode: int | None = None
        process.reset_on_fork(self)

    def _after_fork(self) -> None:
        self._drop_connection()

    def exists(self) -> bool:
        return self._connection is not None if self._path is None else os.path.exists(self._path)

    @contextlib.contextmanager
    def transaction(self, *, write: bool) -> Iterator[Cursor]:
        deadline = time.monotonic() + PATIENCE
        try:
            while True:
                with sqlite_lock:
                    if connection := self._try_begin(write, deadline):
                        try:
                            yield _Cursor(connection)
                            connection.execute("COMMIT")
                        finally:
                            if connection.in_transaction:
                                connection.execute("ROLLBACK")
                        return
                # Outside the lock and in Python, so that greenlets, forks and Ctrl-C go on.
                time.sleep(_RETRY)
        except (sqlite3.Error, OSError) as error:
            raise DatabaseError(str(error)) from error

    def close(self) -> None:
        # A stop has a deadline, which another store's transaction must not use up.
        if self._path is not None and sqlite_lock.acquire(timeout=_CLOSE_PATIENCE):
            try:
                self._drop_connection()
            finally:
                sqlite_lock.release()

    def _try_begin(self, write: bool, deadline: float) -> sqlite3.Connection | None:
        """None if another process is in the way, and there is time to try again."""
        connection = self._connect()
        if connection.in_transaction:
            raise DatabaseError("it was used from a finalizer or a signal handler while in use")
        try:
            connection.execute("PRAGMA busy_timeout = 0")
            connection.execute("BEGIN IMMEDIATE" if write else "BEGIN")
            # A reader takes its lock at its first read.
            connection.execute("PRAGMA schema_version").fetchall()
            # The commit waits for readers, who are brief.
            connection.execute(f"PRAGMA busy_timeout = {PATIENCE * 1000:.0f}")
        except BaseException as error:
            if connection.in_transaction:
                connection.execute("ROLLBACK")
            busy = isinstance(error, sqlite3.OperationalError) and "locked" in str(error)
            if busy and time.monotonic() < deadline:
                return None
            raise
        return connection

    def _connect(self) -> sqlite3.Connection:
        if self._path is not None:
            self._prepare_file(self._path)
        if self._connection is None:
            self._connection = sqlite3.connect(
                self._path or ":memory:", isolation_level=None, check_same_thread=False
            )
        return self._connection

    def _prepare_file(self, path: str) -> None:
        """Create the file for its owner alone, and notice if it has been replaced."""
        if not os.path.exists(path):
            os.makedirs(os.path.dirname(path), mode=0o700, exist_ok=True)
            os.close(os.open(path, os.O_CREAT | os.O_RDWR, 0o600))
        status = os.stat(path)
        if status.st_ino != self._inode:
            self._drop_connection()
            self._inode = status.st_ino
        if self._connection is None and status.st_size == 0 and status.st_uid == os.getuid():
            os.chmod(path, status.st_mode & 0o700)

    def _drop_connection(self) -> None:
        connection = self._connection
        self._connection = None
        if connection is None:
            return
        if connection.in_transaction:
            process.keep_forever(connection)  # Closing would roll back the parent's work.
        else:
            connection.close()

    def __del__(self) -> None:
        try:  # noqa: SIM105 (at exit, this can run after contextlib has gone)
            self._drop_connection()
        except sqlite3.ProgrammingError:
            pass  # The garbage collector closed the connection first, as both were in a cycle.


#: ``":memory:"`` is one database for the whole process.
in_memory = SqliteDatabase(None)
