"""Runs transactions on one identity's rows, retries them, and remembers why they last failed."""

from __future__ import annotations

import _thread
import math
import os
import threading
import time
import weakref
from collections.abc import Callable
from time import monotonic
from typing import TypeVar

from attrs import define, field

from cotal_sync._runtime.fork_gate import delay_forks, unpatched
from cotal_sync._runtime.threads import Waiter, is_green
from cotal_sync._store import schema, scopes
from cotal_sync._store.database import Database, DatabaseError
from cotal_sync._store.database import Transaction as Transaction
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
#: may accept small writes, and ``health()`` must not recover between two tries at a large write.
_REPORT_FAULT_FOR = 3.0

#: Takes the database, the deadline, and a function that raises once the caller has stopped waiting.
_Attempt = Callable[[Database, float, Callable[[], None]], T]

_databases: weakref.WeakValueDictionary[Location, Database] = weakref.WeakValueDictionary()
_start_real_thread = unpatched("_thread", "start_new_thread")


@define(eq=False)
class Store:
    """The rows that belong to one owner. It opens nothing until it is used."""

    location: Location
    _owner: Callable[[], Owner]
    #: Called when this process has recorded something new about the owner.
    _on_registered: Callable[[Registration], None] = lambda _: None
    _timeout: float = 10.0
    _database: Database | None = None
    #: The scope that the owner's aliases lead to, once it has been found.
    _scopes: dict[tuple[str, ...], str] = field(factory=dict)
    _times_closed: int = 0
    #: Why the last attempt failed, or None if it worked.
    _failure: str | None = None
    #: The text and the time of the last lasting failure of a write, such as a full disk.
    _write_fault: tuple[str | None, float] = (None, -math.inf)
    _written_at: float = -math.inf

    @property
    def failure(self) -> str | None:
        """Why the store is not working, if it is not."""
        fault, since = self._write_fault
        if self._written_at > since and monotonic() > since + _REPORT_FAULT_FOR:
            return self._failure
        return fault or self._failure

    @property
    def is_bound(self) -> bool:
        """Whether the owner's scope has been found."""
        return bool(self._scopes)

    def exists(self) -> bool:
        """Whether there may be anything to read. This creates nothing."""
        if self.location.kind != "file":
            return self.location.kind == "postgres" or self.location in _databases
        try:
            os.stat(self.location.address)
        except OSError as error:
            # A container's user often cannot enter its home folder, and may never need a store. A
            # store that was asked for counts as existing, so that using it reports the permission.
            return isinstance(error, PermissionError) and not self.location.is_default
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
        if database := self._database:
            database.users.discard(self)
            if not database.users:
                database.close()

    def _run(self, work: Callable[[Transaction], T], deadline: float | None, *, write: bool) -> T:
        owner = self._owner()
        alias = scopes.digest(owner.aliases[0])
        check = f"SELECT version, scope FROM cotal_schema, cotal_scopes WHERE alias = '{alias}'"

        def attempt(database: Database, until: float, check_wanted: Callable[[], None]) -> T:
            scope = self._scopes.get(owner.aliases) or self._find_scope(database, owner, until)
            self._scopes = {owner.aliases: scope}
            with database.transaction(until, scope if write else None, check) as tx:
                if tx.first_row != (len(schema.MIGRATIONS), scope):
                    self._scopes = {}
                    raise DatabaseError("it was replaced or migrated meanwhile", is_transient=True)
                tx.scope = scope
                check_wanted()
                result = work(tx)
                check_wanted()
            return result

        return self._retry(attempt, deadline, write=write)

    def _find_scope(self, database: Database, owner: Owner, deadline: float) -> str:
        """This writes only to migrate the store or to add the owner."""
        with database.transaction(deadline) as tx:
            is_current = schema.version_of(tx) == len(schema.MIGRATIONS)
            if is_current and (scope := scopes.find(tx, owner)):
                return scope
        with database.transaction(deadline, lock="schema") as tx:
            schema.migrate(tx)
            disputed = scopes.disputed_dms(tx, owner)
            registration = None if disputed else scopes.register(tx, owner, {})
        if registration is None:
            assert owner.old_aliases
            verdicts = owner.old_aliases.judge_dms(disputed)
            # Asking the broker may have used up the caller's time. Keep the answers all the same.
            with database.transaction(monotonic() + self._timeout, lock="schema") as tx:
                registration = scopes.register(tx, owner, verdicts)
        self._on_registered(registration)
        return registration.scope

    def _retry(self, attempt: _Attempt[T], deadline: float | None, *, write: bool) -> T:
        now = monotonic()
        deadline = now + self._timeout if deadline is None else max(deadline, now + _LEAST_TIME)
        times_closed = self._times_closed
        pause = 0.01
        failure = None
        while True:
            has_little_time = deadline - monotonic() < _LEAST_TIME
            try:
                result = self._attempt(attempt, deadline)
                break
            except DatabaseError as error:
                if failure and has_little_time and error.is_transient and monotonic() >= deadline:
                    # The deadline has cut this attempt short, so the earlier one shows the cause.
                    raise StoreError(failure) from None
                mend = "If that lasts, mend it" if error.is_transient else "Mend it"
                failure = f"cannot use {self.location}: {error}. {mend}, or give another as store="
                self._failure = failure
                if write and not error.is_transient:
                    self._write_fault = failure, monotonic()
                is_over = monotonic() + pause >= deadline or times_closed != self._times_closed
                if is_over or not error.is_transient:
                    raise StoreError(failure) from None
            time.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE)
        self._failure = None
        if write:
            self._written_at = monotonic()
        return result

    def _attempt(self, attempt: _Attempt[T], deadline: float) -> T:
        """Make one attempt, if need be on a helper thread that is waited for until the deadline.

        Ctrl-C can come between any two instructions of the main thread, as gevent's ``kill`` can
        in a greenlet. So no ``finally`` there is sure to end a transaction or to return a
        connection. A helper thread is never interrupted. Connecting and migrating use a helper
        too, since neither can be cut short at a deadline.
        """
        if (database := self._database) is None:
            database = self._database = _databases.setdefault(self.location, _open(self.location))
        database.users.add(self)
        may_be_interrupted = is_green() or threading.get_ident() == threading.main_thread().ident
        if database.is_open and self.is_bound and not may_be_interrupted:
            return attempt(database, deadline, lambda: None)
        outcome: Waiter[T] = Waiter()

        def check_wanted() -> None:
            if not outcome.begin():
                raise DatabaseError("the caller has stopped waiting")

        def run() -> None:
            try:
                outcome.succeed(attempt(database, deadline, check_wanted))
            except BaseException as error:
                outcome.fail(error)

        # gevent patches _thread to start a greenlet. psycopg yields to it, but sqlite3 blocks.
        start = _thread.start_new_thread if self.location.kind == "postgres" else _start_real_thread
        try:
            start(run, ())
        except RuntimeError:  # Python is exiting, or the process has reached its limit of threads.
            run()
        if not outcome.wait(deadline, _GRACE):
            raise DatabaseError("it did not answer in time", is_transient=True)
        return outcome.result()


def _open(location: Location) -> Database:
    """The database at a location. It connects at its first transaction."""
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
