"""The store as a SQLite file, or in memory.

It uses a rollback journal and not WAL. With a rollback journal, a connection holds no file lock and
no shared memory between transactions, so it is safe to fork then.
"""

from __future__ import annotations

import contextlib
import os
import sqlite3
import stat
import time
from collections.abc import Iterable, Iterator, Sequence
from time import monotonic
from typing import Any

from cotal_sync._runtime import process
from cotal_sync._runtime.fork_gate import delay_forks, unpatched
from cotal_sync._runtime.threads import new_rlock
from cotal_sync._store.database import LONGEST_WAIT, Cursor, DatabaseError, Row

_SETTINGS = (
    # While SQLite waits for a lock, it holds up forks and this process's other threads. So it waits
    # for only 10 ms, and _run_when_free tries again.
    "PRAGMA busy_timeout = 10",
    # SQLite commits by deleting the journal, and only EXTRA makes that deletion durable.
    "PRAGMA synchronous = EXTRA",
    # On macOS a plain fsync leaves the data in the drive's cache.
    "PRAGMA fullfsync = ON",
    "PRAGMA secure_delete = ON",
)
_POLL_INTERVAL = 0.002
_sleep = unpatched("time", "sleep")


class _Cursor:
    """A transaction on a SQLite connection."""

    column_types = {  # noqa: RUF012
        "id": "INTEGER PRIMARY KEY AUTOINCREMENT",
        "bytes": "BLOB",
        "insertion_order": "rowid",
    }

    def __init__(self, connection: sqlite3.Connection, first_row: Row | None) -> None:
        self._connection = connection
        self.first_row = first_row

    def execute(self, sql: str, parameters: Sequence[Any] = ()) -> list[Row]:
        return self._connection.execute(sql, parameters).fetchall()

    def execute_many(self, sql: str, rows: Iterable[Sequence[Any]]) -> None:
        self._connection.executemany(sql, rows)

    def has_table(self, name: str) -> bool:
        return bool(self.execute("SELECT 1 FROM sqlite_master WHERE name = ?", [name]))

    def begin_migration(self) -> None:
        """SQLite has no time limits and no search path."""

    def is_fault(self, error: Exception) -> bool:
        # The driver raises the base class itself for a damaged file.
        return type(error) in (sqlite3.OperationalError, sqlite3.DatabaseError)

    def now(self) -> float:
        return time.time()


class SqliteDatabase:
    """A SQLite file, or with no path a database in memory. Threads share one connection."""

    is_cooperative = False

    def __init__(self, path: str | None) -> None:
        self._path = path
        self._connection: sqlite3.Connection | None = None
        self._inode: int | None = None
        self._make_locks()
        process.reset_on_fork(self)

    def _make_locks(self) -> None:
        self._connection_lock = new_rlock()
        # While another program has the file locked, only the writer with this lock polls for it.
        # If all writers polled, they would keep this process's readers from the connection.
        self._writer_lock = new_rlock()

    def _after_fork(self) -> None:
        self._make_locks()
        self._disconnect()

    @property
    def is_open(self) -> bool:
        return self._connection is not None

    @contextlib.contextmanager
    def transaction(
        self, deadline: float, lock: str | None = None, first_query: str = ""
    ) -> Iterator[Cursor]:
        # EXCLUSIVE waits for readers now. Otherwise the commit could fail after the work was done.
        begin = "BEGIN EXCLUSIVE" if lock else "BEGIN"
        # A plain BEGIN takes no lock until the first read, so read at once.
        query = first_query or "PRAGMA schema_version"
        with self._run_when_free([begin, query], deadline, write=bool(lock)) as cursor:
            yield cursor

    def scrub(self, deadline: float) -> None:
        with self._run_when_free(["VACUUM"], deadline, write=True):
            pass

    def close(self) -> None:
        # stop() has a deadline, so leave the connection open rather than wait for a transaction.
        if self._path is not None and self._connection_lock.acquire(timeout=0.1):
            try:
                with delay_forks():
                    self._disconnect()
            finally:
                self._connection_lock.release()

    @contextlib.contextmanager
    def _run_when_free(
        self, statements: list[str], deadline: float, *, write: bool
    ) -> Iterator[Cursor]:
        """Run statements once no other process is in the way, then the block, and commit."""
        deadline = min(deadline, monotonic() + LONGEST_WAIT)
        try:
            with _holding(self._writer_lock, deadline) if write else contextlib.nullcontext():
                while True:
                    # SQLite tracks a file's locks in the process's memory. A child that is forked
                    # during a transaction would copy that record, and never get the locks itself.
                    with _holding(self._connection_lock, deadline), delay_forks():
                        if self._connection and self._connection.in_transaction:
                            raise DatabaseError("it was used from inside one of its transactions")
                        if cursor := self._try_to_run(statements):
                            with cursor._connection:  # This commits, or rolls back.
                                yield cursor
                            return
                    if monotonic() >= deadline:
                        raise DatabaseError("another program has it locked", is_transient=True)
                    _sleep(_POLL_INTERVAL)
        except (sqlite3.Error, OSError) as error:
            raise DatabaseError(self._explain(error), is_transient=_is_busy(error)) from error

    def _try_to_run(self, statements: list[str]) -> _Cursor | None:
        """Run the statements that begin a transaction. None if the file is locked."""
        try:
            connection = self._connect()
            rows: list[Row] = []
            for statement in statements:
                rows = _rows_if_table_exists(connection, statement)
            return _Cursor(connection, rows[0] if rows else None)
        except BaseException as error:
            if self._connection:
                self._connection.rollback()
            if _is_busy(error):
                return None
            raise

    def _connect(self) -> sqlite3.Connection:
        if self._path is not None:
            status = _find_or_create(self._path)
            if status.st_ino != self._inode:  # The file has been replaced.
                self._disconnect()
                self._inode = status.st_ino
        if self._connection is None:
            connection = sqlite3.connect(
                self._path or ":memory:", isolation_level=None, check_same_thread=False
            )
            try:
                for setting in _SETTINGS:
                    connection.execute(setting)
            except BaseException:
                connection.close()
                raise
            self._connection = connection
        return self._connection

    def _explain(self, error: Exception) -> str:
        """SQLite's message, and any missing permission behind it, which SQLite does not name.

        The message varies with the step that was refused: a journal that cannot be made gives
        "readonly database", and a journal that cannot be removed gives "disk I/O error".
        """
        if "readonly" in str(error):
            self.close()  # The connection would stay read-only after the file is repaired.
        if self._path and not _is_busy(error):
            for path in self._path, os.path.dirname(self._path), f"{self._path}-journal":
                if os.path.exists(path) and not os.access(path, os.R_OK | os.W_OK):
                    return f"{error}, since this user may not both read and write {path!r}"
        return str(error)

    def _disconnect(self) -> None:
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
            self._disconnect()
        except sqlite3.ProgrammingError:
            pass  # The garbage collector closed the connection first, as both were in a cycle.


@contextlib.contextmanager
def _holding(lock: Any, deadline: float) -> Iterator[None]:
    if not lock.acquire(timeout=max(0, deadline - monotonic())):
        raise DatabaseError("it is locked, or has too many transactions waiting", is_transient=True)
    try:
        yield
    finally:
        lock.release()


def _is_busy(error: BaseException) -> bool:
    return isinstance(error, sqlite3.OperationalError) and "locked" in str(error)


def _rows_if_table_exists(connection: sqlite3.Connection, statement: str) -> list[Row]:
    try:
        return connection.execute(statement).fetchall()
    except sqlite3.OperationalError as error:
        if "no such table" in str(error):
            return []
        raise


def _find_or_create(path: str) -> os.stat_result:
    """The file's status. A file that is new or empty is made private to its owner."""
    try:
        status = os.stat(path)
    except FileNotFoundError:
        os.makedirs(os.path.dirname(path), mode=0o700, exist_ok=True)
        os.close(os.open(path, os.O_CREAT | os.O_RDWR, 0o600))
        status = os.stat(path)
    if not stat.S_ISREG(status.st_mode):
        raise DatabaseError("it is a folder or a device, and not a file")
    if status.st_size == 0 and status.st_mode & 0o077:
        with contextlib.suppress(OSError):  # Another user may own the file.
            os.chmod(path, status.st_mode & 0o700)
    return status


#: ``":memory:"`` is one database for the whole life of the process.
in_memory = SqliteDatabase(None)
