"""Standard futures that the loop settles without running anybody's callbacks."""

from __future__ import annotations

import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, Generic, TypeVar

from cotal_sync._runtime import process
from cotal_sync._runtime.executor import Executor, reject_deferred
from cotal_sync._runtime.logs import log
from cotal_sync._runtime.threads import (
    ThreadBackend,
    check_may_wait,
    may_wait,
    start_real_thread,
    take,
)
from cotal_sync.errors import InheritedError

T = TypeVar("T")

MAX_PENDING = 10_000
MAX_PENDING_BYTES = 64 * 1024 * 1024
_CALLBACK_THREADS = 32
_LOCK_TIMEOUT = 0.1
_NO_VALUE = object()


class _Future(Future[T]):
    """A standard future whose done-callbacks run on threads of their own."""

    #: For work that is queued elsewhere: takes it out of that queue, and says whether it could.
    may_cancel: Callable[[], bool] | None = None

    def __init__(self, callbacks: Executor[Future[None]]) -> None:
        super().__init__()
        self._callback_threads = callbacks
        self._relay: Future[None] | None = None
        #: A ticket for ``take``. Either the start of the work or cancel() gets it.
        self.unstarted = [True]
        #: Its value once it has succeeded, which ``result()`` can then give without the lock.
        self.value: Any = _NO_VALUE

    def settle(self, value: T, error: BaseException | None) -> None:
        if error is None:
            self.set_result(value)
            self.value = value
        else:
            self.set_exception(error)

    def cancel(self) -> bool:
        if self.unstarted and self.may_cancel and not self.may_cancel():
            return False
        if take(self.unstarted):
            super().cancel()
            self.set_running_or_notify_cancel()
        return self.cancelled()

    def running(self) -> bool:
        return not self.unstarted and not self.done()

    def result(self, timeout: float | None = None) -> T:
        value: T = self.value
        if value is not _NO_VALUE:
            return value
        self._prepare_to_wait()
        return super().result(timeout)

    def exception(self, timeout: float | None = None) -> BaseException | None:
        self._prepare_to_wait()
        return super().exception(timeout)

    def _prepare_to_wait(self) -> None:
        process.notice_fork()
        if not (may_wait() or self.done()):
            check_may_wait()

    def add_done_callback(self, fn: Callable[[Future[T]], object]) -> None:
        if self._relay is None and self.done():
            super().add_done_callback(fn)
            return
        # The callbacks hang on a second future, which one of the callback threads settles.
        if (relay := self._relay) is None:
            relay = self._relay = Future()
            super().add_done_callback(lambda _: self._callback_threads.submit(relay))
        relay.add_done_callback(lambda _: reject_deferred(fn(self), "a done-callback"))


class Promise(Generic[T]):
    """What the loop holds to settle a future. The future's callbacks never run on the loop."""

    __slots__ = ("future", "_pending", "_begun", "_unsettled")

    def __init__(self, pending: PendingFutures) -> None:
        self.future: _Future[T] = _Future(pending.callbacks)
        self._pending = pending
        self._begun = False
        self._unsettled = [True]

    def begin(self) -> bool:
        """Make the future impossible to cancel. False if it has been cancelled already."""
        if not self._begun:
            self._begun = take(self.future.unstarted)
            if not self._begun:
                self._pending.remove(self)
        return self._begun

    def is_cancelled(self) -> bool:
        """Unlike the future's own method, this takes no lock, so the loop may call it."""
        return not (self.future.unstarted or self.begin())

    def succeed(self, value: T) -> bool:
        return self._settle(value, None)

    def fail(self, error: BaseException) -> bool:
        return self._settle(None, error)

    def _settle(self, value: Any, error: BaseException | None) -> bool:
        if not ((self._begun or self.begin()) and take(self._unsettled)):
            return False
        self._pending.backend.run(self._finish, value, error)
        return True

    def _finish(self, value: Any, error: BaseException | None) -> None:
        # A signal handler or a finalizer can interrupt a thread that holds the future's lock, and
        # then wait for the loop. So the loop must not wait long for that lock, and Future has no
        # public way to try it. Settling every future on another thread would slow pipelined sends.
        condition = self.future._condition
        if not condition.acquire(True, _LOCK_TIMEOUT):
            try:
                start_real_thread("cotal-helper", lambda: self._finish_slowly(value, error))
            except RuntimeError:  # No thread can be started.
                self._finish_slowly(value, error)
            return
        try:
            self.future.settle(value, error)
        finally:
            condition.release()
        # Remove it only after the release: a forked child replaces only pending futures' locks.
        self._pending.remove(self)

    def _finish_slowly(self, value: Any, error: BaseException | None) -> None:
        self.future.settle(value, error)
        self._pending.remove(self)


def _run_callbacks(relay: Future[None]) -> None:
    try:
        relay.set_result(None)
    except BaseException:  # Future logs an Exception itself, but lets SystemExit through.
        log.exception("a done-callback failed")


class PendingFutures:
    """The unsettled futures of one endpoint: it bounds them, and fails them in a forked child."""

    def __init__(self, backend: ThreadBackend) -> None:
        self.backend = backend
        self.callbacks = Executor("cotal-callback", _run_callbacks, _CALLBACK_THREADS, backend)
        #: Each unsettled promise, with the bytes of its message. Every step on the dict is a single
        #: operation, so that the loop takes no lock.
        self._sizes: dict[Promise[Any], int] = {}
        self._largest = 0
        process.reset_on_fork(self)

    def wait_for_room(self, deadline: float, check: Callable[[], None] = lambda: None) -> bool:
        """``check`` is called while waiting, and raises to end the wait."""
        while self._is_full():
            if time.monotonic() >= deadline:
                return False
            time.sleep(0.005)
            check()
        return True

    def _is_full(self) -> bool:
        count = len(self._sizes)
        is_full = count >= MAX_PENDING
        # Adding up the sizes is needed only if messages as large as the largest could be too much.
        if not is_full and count * self._largest >= MAX_PENDING_BYTES:
            sizes = list(self._sizes.values())
            self._largest = max(sizes, default=0)
            is_full = sum(sizes) >= MAX_PENDING_BYTES
        # A callback that sends must not wait for the callbacks queued behind it.
        if self.callbacks.depth >= MAX_PENDING and not self.callbacks.owns_this_thread():
            is_full = True
        return is_full and may_wait()  # A finalizer's send must not be held up.

    def add(self, size: int) -> Promise[Any]:
        promise: Promise[Any] = Promise(self)
        self._sizes[promise] = size
        if size > self._largest:
            self._largest = size
        return promise

    def remove(self, promise: Promise[Any]) -> None:
        self._sizes.pop(promise, None)

    def _after_fork(self) -> None:
        inherited = self._sizes
        self._sizes = {}
        for promise in inherited:
            future = promise.future
            value = future.value
            # Starting afresh drops the parent's callbacks, and a lock that may be held.
            _Future.__init__(future, self.callbacks)
            future.unstarted.clear()
            message = "this future was made before a fork; only the parent gets its result"
            future.settle(value, InheritedError(message) if value is _NO_VALUE else None)
