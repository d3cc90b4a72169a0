"""Runs transactions on one identity's rows, retries them, and remembers why they last failed."""

from __future__ import annotations

import _thread
import os
import threading
import time
import weakref
from collections.abc import Callable
from time import monotonic
from typing import NamedTuple, TypeVar

from attrs import define

from cotal_sync._runtime.fork_gate import delay_forks, unpatched
from cotal_sync._runtime.threads import Waiter, is_green
from cotal_sync._store import schema, scopes
from cotal_sync._store.database import Cursor, Database, DatabaseError
from cotal_sync._store.location import Location
from cotal_sync._store.scopes import Owner, Registration
from cotal_sync.errors import StoreError

T = TypeVar("T")

#: Seconds that a call gets even if its deadline has passed, as with ``timeout=0``.
_LEAST_TIME = 0.5
#: Seconds past the deadline in which a helper thread may still report the true cause.
_GRACE = 0.2
_LONGEST_PAUSE = 0.25
#: Seconds for which a failed write is still reported after later writes have worked. A full disk
#: takes small writes, and ``health()`` must not recover between two tries at the large write.
_REPORT_FAULT_FOR = 3.0


class Transaction:
    """A transaction on the rows of one ``scope``. Writers in a scope run one at a time.

    Code in a transaction must not wait for the broker, run users' code or use the store again.
    """

    def __init__(self, cursor: Cursor, scope: str) -> None:
        self.scope = scope
        #: Epoch seconds by the database's clock, which all of its users share.
        self.now = cursor.now()
        self.execute = cursor.execute
        self.execute_many = cursor.execute_many
        self.is_fault = cursor.is_fault


class _Binding(NamedTuple):
    """An owner's scope, and a query that shows if the store has been replaced or migrated since."""

    owner: Owner
    scope: str
    check: str


@define
class _WriteFault:
    """A lasting failure of a write, such as a full disk."""

    text: str
    at: float
    has_written_since: bool = False


class _SharedDatabase:
    """The database at a location, and the stores that are using it. The last to close closes it."""

    def __init__(self, database: Database) -> None:
        self.database = database
        self.users: weakref.WeakSet[Store] = weakref.WeakSet()


_databases: weakref.WeakValueDictionary[Location, _SharedDatabase] = weakref.WeakValueDictionary()


class Store:
    """The rows that belong to one owner. It opens nothing until it is used.

    ``on_registered`` is called when this process has recorded something new about the owner.
    """

    def __init__(
        self,
        location: Location,
        owner: Callable[[], Owner],
        on_registered: Callable[[Registration], None] = lambda _: None,
        timeout: float = 10.0,
    ) -> None:
        self.location = location
        self._owner = owner
        self._on_registered = on_registered
        self._timeout = timeout
        self._shared: _SharedDatabase | None = None
        self._binding: _Binding | None = None
        self._times_closed = 0
        #: Why the last attempt failed, or None if it worked.
        self._failure: str | None = None
        self._write_fault: _WriteFault | None = None

    @property
    def failure(self) -> str | None:
        """Why the store is not working, if it is not."""
        fault = self._write_fault
        if fault and not (fault.has_written_since and monotonic() > fault.at + _REPORT_FAULT_FOR):
            return fault.text
        return self._failure

    @property
    def is_bound(self) -> bool:
        """Whether the owner's scope has been found."""
        return self._binding is not None

    def exists(self) -> bool:
        """Whether there may be anything to read. This creates nothing."""
        if self.location.kind == "postgres":
            return True
        try:
            if self.location.kind == "memory":
                return self._database().is_open
            os.stat(self.location.address)
        except PermissionError:
            # A container's user often cannot enter its home folder, and may never need a store. A
            # store that was asked for counts as existing, so that using it reports the permission.
            return not self.location.is_default
        except (OSError, DatabaseError):
            return False
        return True

    def read(self, work: Callable[[Transaction], T], deadline: float | None = None) -> T:
        """Run ``work`` in a transaction that only reads, and return its result. See ``write``."""
        return self._run(work, deadline, write=False)

    def write(self, work: Callable[[Transaction], T], deadline: float | None = None) -> T:
        """Run ``work`` in a transaction, commit durably, and return its result.

        An outage or a lock is waited out until the monotonic ``deadline``, which by default is the
        endpoint's timeout away. So ``work`` must be safe to run again, even after a commit that
        succeeded but whose confirmation was lost. It may run on another thread.
        """
        return self._run(work, deadline, write=True)

    def scrub(self, deadline: float | None = None) -> None:
        """Rewrite a SQLite file, so that nothing is left in it of the rows that were deleted.

        ``secure_delete`` is not enough: it misses the copies that stay behind when SQLite moves
        rows between pages.
        """
        self._retry(lambda database, until, _: database.scrub(until), deadline, write=True)

    def is_writable(self) -> bool:
        """Try a write briefly. The caller can do without the store, so no failure is recorded."""
        before = self._failure, self._write_fault
        touch = "UPDATE cotal_scopes SET scope = scope WHERE scope = ?"
        try:
            self.write(lambda tx: tx.execute(touch, [tx.scope]), monotonic() + 1)
        except StoreError:
            self._failure, self._write_fault = before
            return False
        return True

    def close(self) -> None:
        """End this store's retries, and close the database unless another store is using it."""
        self._times_closed += 1
        if shared := self._shared:
            shared.users.discard(self)
            if not shared.users:
                shared.database.close()

    def _run(self, work: Callable[[Transaction], T], deadline: float | None, *, write: bool) -> T:
        owner = self._owner()

        def attempt(database: Database, until: float, check_wanted: Callable[[], None]) -> T:
            binding = self._binding
            if binding is None or binding.owner != owner:
                binding = self._binding = self._bind(database, owner, until)
            lock = binding.scope if write else None
            with database.transaction(until, lock, binding.check) as cursor:
                if cursor.first_row != (len(schema.MIGRATIONS), binding.scope):
                    self._binding = None
                    raise DatabaseError("it was replaced or migrated meanwhile", is_transient=True)
                check_wanted()
                result = work(Transaction(cursor, binding.scope))
                check_wanted()
            return result

        return self._retry(attempt, deadline, write=write)

    def _retry(self, attempt: _Attempt[T], deadline: float | None, *, write: bool) -> T:
        now = monotonic()
        deadline = now + self._timeout if deadline is None else max(deadline, now + _LEAST_TIME)
        times_closed = self._times_closed
        pause = 0.01
        while True:
            try:
                database = self._database()
                if _may_be_interrupted() or not (database.is_open and self.is_bound):
                    result = _attempt_on_helper(attempt, database, deadline)
                else:
                    result = attempt(database, deadline, lambda: None)
            except DatabaseError as error:
                failure = self._note_failure(error, write)
                is_over = monotonic() + pause >= deadline or times_closed != self._times_closed
                if is_over or not error.is_transient:
                    raise failure from None
            else:
                self._note_success(write)
                return result
            time.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE)

    def _bind(self, database: Database, owner: Owner, deadline: float) -> _Binding:
        """Find the owner's scope. This writes only to migrate the store or to add the owner."""
        with database.transaction(deadline) as cursor:
            is_current = schema.version_of(cursor) == len(schema.MIGRATIONS)
            scope = scopes.find(cursor, owner) if is_current else None
        if scope is None:
            scope = self._register(database, owner, deadline)
        alias = scopes.digest(owner.aliases[0])
        check = f"SELECT version, scope FROM cotal_schema, cotal_scopes WHERE alias = '{alias}'"
        return _Binding(owner, scope, check)

    def _register(self, database: Database, owner: Owner, deadline: float) -> str:
        with database.transaction(deadline, lock="schema") as cursor:
            schema.migrate(cursor)
            disputed = scopes.disputed_dms(cursor, owner)
            registration = None if disputed else scopes.register(cursor, owner, {})
        if registration is None:
            assert owner.old_aliases
            verdicts = owner.old_aliases.judge_dms(disputed)
            # Asking the broker may have used up the caller's time. Keep the answers all the same.
            with database.transaction(monotonic() + self._timeout, lock="schema") as cursor:
                registration = scopes.register(cursor, owner, verdicts)
        self._on_registered(registration)
        return registration.scope

    def _database(self) -> Database:
        if self._shared is None:
            opened = _databases.get(self.location) or _SharedDatabase(_open(self.location))
            self._shared = _databases.setdefault(self.location, opened)
        self._shared.users.add(self)
        return self._shared.database

    def _note_failure(self, error: DatabaseError, write: bool) -> StoreError:
        mend = "If that lasts, mend it" if error.is_transient else "Mend it"
        failure = f"cannot use {self.location}: {error}. {mend}, or give another as store="
        self._failure = failure
        if write and not error.is_transient:
            self._write_fault = _WriteFault(failure, monotonic())
        return StoreError(failure)

    def _note_success(self, write: bool) -> None:
        self._failure = None
        if write and (fault := self._write_fault):
            fault.has_written_since = True


#: Takes the database, the deadline, and a function that raises once the caller has stopped waiting.
_Attempt = Callable[[Database, float, Callable[[], None]], T]


def _may_be_interrupted() -> bool:
    """Whether an exception can come from outside: a signal's handler, or gevent's ``kill``."""
    return is_green() or threading.get_ident() == threading.main_thread().ident


def _attempt_on_helper(attempt: _Attempt[T], database: Database, deadline: float) -> T:
    """Run an attempt on a thread of its own, and wait for it until the deadline.

    Ctrl-C can come between any two instructions of the main thread, so no ``finally`` there is
    sure to end a transaction or to return a connection. A helper thread is never interrupted.
    Connecting and migrating use a helper too, since neither can be cut short at a deadline.
    """
    outcome: Waiter[T] = Waiter()

    def check_wanted() -> None:
        if not outcome.begin():
            raise DatabaseError("the caller has stopped waiting")

    def run() -> None:
        try:
            outcome.succeed(attempt(database, deadline, check_wanted))
        except BaseException as error:
            outcome.fail(error)

    # gevent patches _thread to start a greenlet. A driver that blocks needs a real thread.
    start = _thread.start_new_thread if database.is_cooperative else _start_real_thread
    try:
        start(run, ())
    except RuntimeError:  # Python is exiting, or the process has reached its limit of threads.
        run()
    if not outcome.wait(deadline, _GRACE):
        raise DatabaseError("it did not answer in time", is_transient=True)
    return outcome.result()


_start_real_thread = unpatched("_thread", "start_new_thread")


def _open(location: Location) -> Database:
    # psycopg is an extra, and Python can be built without sqlite3.
    try:
        with delay_forks():
            if location.kind == "postgres":
                from cotal_sync._store.postgres import PostgresDatabase

                return PostgresDatabase(location.address)
            from cotal_sync._store.sqlite import SqliteDatabase, in_memory
    except ImportError as error:
        is_extra = location.kind == "postgres"
        remedy = "install cotal-sync with its 'postgres' extra" if is_extra else "it needs sqlite3"
        raise DatabaseError(f"{remedy} ({str(error).splitlines()[0]})") from None
    if location.kind == "memory":
        return in_memory
    if not location.address:
        raise DatabaseError("this user has no home folder to keep it in")
    return SqliteDatabase(location.address)
