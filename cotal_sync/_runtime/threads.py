"""Starting threads and waiting for them, with or without gevent.

Under gevent the loop still gets a real thread, or the application could run no loop of its
own and Django would take every view for async code. Users' code still runs in greenlets.
gevent may patch after we are imported (gunicorn's ``--preload``), so we ask every time.
"""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Callable
from contextvars import Context
from functools import partial
from time import monotonic
from typing import Any, Generic, TypeVar

from cotal_sync._runtime.fork_gate import unpatched
from cotal_sync.errors import UsageError

T = TypeVar("T")

#: The loop enforces each deadline. A caller waits this much longer, in case the loop is starved.
GRACE = 1.0
# Python runs signal handlers on the main thread, but a signal that lands on another thread does
# not interrupt the main thread's lock. So the main thread waits in slices.
_SLICE = 0.25
_LONGEST_WAIT = 3600.0


def is_green() -> bool:
    monkey = sys.modules.get("gevent.monkey")
    return monkey is not None and bool(monkey.is_module_patched("threading"))


#: A lock that works between real threads. Never wait or switch greenlets while holding one.
new_lock: Callable[[], threading.Lock] = unpatched("_thread", "allocate_lock")
new_rlock: Callable[[], threading.RLock] = unpatched("_thread", "RLock")


class _ThreadFacts(unpatched("threading", "local")):  # type: ignore[misc]
    """What is known of the current OS thread. gevent's ``local`` would be for each greenlet."""

    may_wait = True
    #: The executor that handles this thread's log records, if the thread must not do so itself.
    log_queue: Any = None


this_thread = _ThreadFacts()


def may_wait() -> bool:
    """Whether this thread can wait for the loop without causing a deadlock.

    It cannot if it is the loop thread, or holds a lock that the loop needs. Only a finalizer calls
    us from there, since the garbage collector runs finalizers on any thread, at any line.
    """
    return this_thread.may_wait


def check_may_wait() -> None:
    if not this_thread.may_wait:
        raise UsageError(
            "a call that waits cannot be made here, in a finalizer on one of cotal_sync's own "
            "threads; use the endpoint's futures, and do not wait for the result"
        )


class _GreenLock:
    """A one-shot lock for a greenlet, which a real thread may release."""

    def __init__(self) -> None:
        self._hub = sys.modules["gevent"].get_hub()
        self._opened = sys.modules["gevent.event"].Event()

    def acquire(self, blocking: bool, timeout: float, /) -> bool:
        if not self._opened.wait(None if timeout < 0 else timeout):
            return False
        self._opened.clear()
        return True

    def release(self) -> None:
        self._hub.loop.run_callback_threadsafe(self._opened.set)


def new_one_shot_lock(for_greenlet: bool) -> threading.Lock | _GreenLock:
    """A lock that is made held. Its maker waits to acquire it, and any thread releases it."""
    if for_greenlet:
        return _GreenLock()
    lock = new_lock()
    lock.acquire()
    return lock


class ThreadBackend:
    """Starts the threads that run users' code. Under gevent they are greenlets.

    Those greenlets run on the hub of the thread that made the backend.
    """

    def __init__(self) -> None:
        self._pid = os.getpid()
        self.is_green = is_green()
        self._hub: Any = sys.modules["gevent"].get_hub() if self.is_green else None
        self._anchor: Any = None
        self._uwsgi = sys.modules.get("uwsgi")
        #: Called with the error when a thread cannot be started, and a function that tries again.
        self.on_refusal: Callable[[RuntimeError, Callable[[], None]], None] = lambda *_: None

    @property
    def threads_may_idle(self) -> bool:
        # uWSGI's master forks without Python's hooks. From Python 3.13, a thread that was then
        # waiting at a lock leaves an entry behind that corrupts the worker's memory.
        uwsgi = self._uwsgi
        if uwsgi is None or not hasattr(uwsgi, "worker_id"):
            return True
        return bool(
            uwsgi.worker_id() or uwsgi.mule_id() or getattr(uwsgi, "i_am_the_spooler", bool)()
        )

    def hold(self) -> None:
        """Tell gevent that a real thread may wake it, or a wait would look like a deadlock."""
        if self.is_green:
            self._anchor = self._hub.loop.async_()
            self._anchor.start(lambda: None)

    def release(self) -> None:
        if self._anchor:
            self.run(self._anchor.close)

    def run(self, function: Callable[..., object], *args: Any) -> None:
        """Run a short step that touches ``threading`` objects, which gevent ties to a hub."""
        if self.is_green:
            spawn = sys.modules["gevent"].spawn
            self._hub.loop.run_callback_threadsafe(spawn, self._step, function, args)
        else:
            function(*args)

    def _step(self, function: Callable[..., object], args: tuple[Any, ...]) -> None:
        if self._pid == os.getpid():  # Unlike threads, a hub and its queue survive a fork.
            function(*args)

    def start_thread(self, name: str, target: Callable[[], None]) -> threading.Thread | None:
        """Start a worker. Call this through ``run``.

        If gevent has patched only since the backend was made, the backend has no hub, and so the
        worker is an OS thread.
        """
        return _start_daemon(name, target) if self.is_green else start_real_thread(name, target)


def start_real_thread(name: str, target: Callable[[], None]) -> threading.Thread | None:
    """Start an OS thread. Under gevent there is no ``Thread`` to show for it."""
    uwsgi = sys.modules.get("uwsgi")
    # Before 2.0.27, uWSGI by default lets threads start and then never runs them.
    if not getattr(uwsgi, "has_threads", True):
        raise UsageError("uWSGI is running without threads; start it with enable-threads = true")
    if is_green():
        unpatched("_thread", "start_new_thread")(_run_beside_gevent, (target,))
        return None
    return _start_daemon(name, target)


def _run_beside_gevent(target: Callable[[], None]) -> None:
    # A patched socket makes a hub for its thread, whose descriptors would outlive the thread.
    hub = sys.modules["gevent"].get_hub()
    try:
        target()
    finally:
        hub.destroy()


def _start_daemon(name: str, target: Callable[[], None]) -> threading.Thread:
    # A daemon, so that neither a stuck handler nor a forgotten stop() keeps a program from exiting.
    # On the free-threaded build, a thread would inherit the context variables of its starter.
    thread = threading.Thread(target=Context().run, args=(target,), name=name, daemon=True)
    thread.start()
    return thread


def take(ticket: list[bool]) -> bool:
    """Empty a list of one item, and return True to the only thread that gets the item.

    A pop is atomic, and cheaper than a lock.
    """
    try:
        return ticket.pop()
    except IndexError:
        return False


class Waiter(Generic[T]):
    """One result, which the thread that made the waiter waits for.

    ``succeed`` and ``fail`` return False if that thread has given up, so a result that races a
    timeout is never lost.
    """

    __slots__ = ("_settled", "_ticket", "_value", "_error")

    _value: T

    def __init__(self) -> None:
        self._settled = new_one_shot_lock(is_green())
        self._ticket = [True]  # Whoever takes it decides the outcome.
        self._error: BaseException | None = None

    def begin(self) -> bool:
        """Whether the result is still wanted."""
        return bool(self._ticket)

    def succeed(self, value: T) -> bool:
        if not take(self._ticket):
            return False
        self._value = value
        self._settled.release()
        return True

    def fail(self, error: BaseException) -> bool:
        if not take(self._ticket):
            return False
        self._error = error
        self._settled.release()
        return True

    def withdraw(self) -> bool:
        """Refuse any later result. False if there is one already."""
        return take(self._ticket)

    def wait(self, deadline: float, grace: float = 0) -> bool:
        """Wait until settled. On False, or on Ctrl-C, the waiter has been withdrawn.

        ``grace`` runs from when the deadline is seen to have passed, however late that is.
        """
        try:
            check_may_wait()
            longest = _SLICE
            while not self._settled.acquire(True, max(0.001, min(longest, deadline - monotonic()))):
                if threading.get_ident() != threading.main_thread().ident:
                    longest = _LONGEST_WAIT
                if monotonic() < deadline:
                    continue
                if grace:
                    deadline = monotonic() + grace
                    grace = 0
                elif self.withdraw():
                    return False
        except BaseException:
            self.withdraw()
            raise
        return True

    def peek(self) -> T | None:
        return getattr(self, "_value", None)

    def result(self) -> T:
        if self._error is not None:
            raise self._error
        return self._value


class Latch:
    """A flag that any thread sets, once, and that any number of threads wait for."""

    __slots__ = ("is_set", "_waiters")

    def __init__(self) -> None:
        self.is_set = False
        self._waiters: list[Waiter[None]] = []

    def set(self) -> None:
        self.is_set = True
        for waiter in self._waiters.copy():
            waiter.succeed(None)

    def wait(self, deadline: float) -> bool:
        waiter: Waiter[None] = Waiter()
        self._waiters.append(waiter)
        try:
            return self.is_set or waiter.wait(deadline)
        finally:
            self._waiters.remove(waiter)


class BackgroundCall(Waiter[T]):
    """A call on a thread of its own, so that a caller can stop waiting for ``done`` at any time."""

    def __init__(self, function: Callable[[], T]) -> None:
        super().__init__()
        self.began = monotonic()
        self.done = Latch()
        _start_daemon("cotal-helper", partial(self._run, function))

    def _run(self, function: Callable[[], T]) -> None:
        try:
            self.succeed(function())
        except BaseException as error:
            self.fail(error)
        self.done.set()
