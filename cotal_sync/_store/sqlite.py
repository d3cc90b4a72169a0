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
import weakref
from collections.abc import Iterable, Iterator, Sequence
from time import monotonic
from typing import Any

from cotal_sync._runtime import process
from cotal_sync._runtime.fork_gate import delay_forks, unpatched
from cotal_sync._runtime.threads import new_rlock
from cotal_sync._store.database import LONGEST_WAIT, DatabaseError, Row, Transaction, holding

#: While SQLite waits for a lock, it holds up forks and this process's other threads. So it waits
#: for only these seconds, and ``_run_when_free`` tries again.
_BUSY_TIMEOUT = 0.01
_POLL_INTERVAL = 0.002
# SQLite commits by deleting the journal, and only EXTRA makes that deletion durable. On macOS a
# plain fsync leaves the data in the drive's cache.
_SETTINGS = "PRAGMA synchronous = EXTRA; PRAGMA fullfsync = ON; PRAGMA secure_delete = ON"
_BUSY = "it is locked, or has too many transactions waiting"
_sleep = unpatched("time", "sleep")


class _Transaction(Transaction):
    """A transaction on a SQLite connection."""

    column_types = {  # noqa: RUF012
        "id": "INTEGER PRIMARY KEY AUTOINCREMENT",
        "bytes": "BLOB",
        "insertion_order": "rowid",
    }

    def __init__(self, connection: sqlite3.Connection, begin: str, first_query: str) -> None:
        self._connection = connection
        connection.execute(begin)
        try:
            self.first_row = next(iter(self.execute(first_query)), None)
        except sqlite3.OperationalError as error:
            if "no such table" not in str(error):
                raise
            self.first_row = None
        self.now = time.time()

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


class SqliteDatabase:
    """A SQLite file, or with no path a database in memory. Threads share one connection."""

    def __init__(self, path: str | None) -> None:
        self._path = path
        self.users: weakref.WeakSet[Any] = weakref.WeakSet()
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

    def transaction(
        self, deadline: float, lock: str | None = None, first_query: str = ""
    ) -> contextlib.AbstractContextManager[Transaction]:
        # EXCLUSIVE waits for readers now. Otherwise the commit could fail after the work was done.
        begin = "BEGIN EXCLUSIVE" if lock else "BEGIN"
        # A plain BEGIN takes no lock until the first read, so read at once.
        query = first_query or "PRAGMA schema_version"
        return self._run_when_free(begin, query, deadline, write=bool(lock))

    def scrub(self, deadline: float) -> None:
        with self._run_when_free("VACUUM", "", deadline, write=True):
            pass

    def close(self) -> None:
        # stop() has a deadline, so leave the connection open rather than wait for a transaction.
        briefly = holding(self._connection_lock, monotonic() + 0.1, _BUSY)
        if self._path is not None:
            with contextlib.suppress(DatabaseError), briefly, delay_forks():
                self._disconnect()

    @contextlib.contextmanager
    def _run_when_free(
        self, begin: str, first_query: str, deadline: float, *, write: bool
    ) -> Iterator[Transaction]:
        """Run two statements once no other process is in the way, then the block, and commit."""
        deadline = min(deadline, monotonic() + LONGEST_WAIT)
        try:
            with holding(self._writer_lock, deadline, _BUSY) if write else contextlib.nullcontext():
                while True:
                    # SQLite tracks a file's locks in the process's memory. A child that is forked
                    # during a transaction would copy that record, and never get the locks itself.
                    with holding(self._connection_lock, deadline, _BUSY), delay_forks():
                        if self._connection and self._connection.in_transaction:
                            raise DatabaseError("it was used from inside one of its transactions")
                        if tx := self._try_to_begin(begin, first_query):
                            with tx._connection:  # This commits, or rolls back.
                                yield tx
                            return
                    if monotonic() >= deadline:
                        raise DatabaseError("another program has it locked", is_transient=True)
                    _sleep(_POLL_INTERVAL)
        except (sqlite3.Error, OSError) as error:
            raise DatabaseError(self._explain(error), is_transient=_is_busy(error)) from error

    def _try_to_begin(self, begin: str, first_query: str) -> _Transaction | None:
        """None if the file is locked."""
        try:
            return _Transaction(self._connect(), begin, first_query)
        except BaseException as error:
            if self._connection:
                self._connection.rollback()
            if _is_busy(error):
                return None
            raise

    def _connect(self) -> sqlite3.Connection:
        if self._path is not None and (inode := _find_or_create(self._path)) != self._inode:
            self._disconnect()  # The file has been replaced.
            self._inode = inode
        if self._connection is None:
            path = self._path or ":memory:"
            connection = sqlite3.connect(
                path, timeout=_BUSY_TIMEOUT, isolation_level=None, check_same_thread=False
            )
            try:
                connection.executescript(_SETTINGS)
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


def _is_busy(error: BaseException) -> bool:
    return isinstance(error, sqlite3.OperationalError) and "locked" in str(error)


def _find_or_create(path: str) -> int:
    """The file's inode. A file that is new or empty is made private to its owner."""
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
    return status.st_ino


#: ``":memory:"`` is one database for the whole life of the process.
in_memory = SqliteDatabase(None)
