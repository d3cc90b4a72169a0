"""Standard futures that the loop settles without taking their locks or running their callbacks.

A finalizer can interrupt a thread that holds a future's lock, and then wait for the loop. So the
loop only records the outcome. The first other thread to see that outcome *publishes* it to the base
class, for the callbacks and for ``concurrent.futures.wait``. That is a caller of ``done()`` or
``result()``, or else the publisher's thread.
"""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from concurrent.futures import CancelledError, Future, InvalidStateError, TimeoutError
from typing import Any, Generic, TypeVar

from cotal_sync._runtime import process
from cotal_sync._runtime.executor import Executor, reject_deferred
from cotal_sync._runtime.logs import log
from cotal_sync._runtime.threads import Latch, ThreadBackend, may_wait, take
from cotal_sync.errors import InheritedError

T = TypeVar("T")
_Callback = tuple[Callable[[Future[Any]], object], Future[Any]]

MAX_PENDING = 10_000
MAX_PENDING_BYTES = 64 * 1024 * 1024
_CALLBACK_THREADS = 32


class _Future(Future[T]):
    """A standard future whose done-callbacks run on threads of their own."""

    #: For work that is queued elsewhere: takes it out of that queue, and says whether it could.
    may_cancel: Callable[[], bool] | None = None
    _value: T
    _error: BaseException | None = None
    _is_cancelled = False
    _is_published = False

    def __init__(self, callbacks: Executor[_Callback]) -> None:
        super().__init__()
        self._callbacks = callbacks
        #: A ticket for ``take``. Either the start of the work or cancel() gets it.
        self._unstarted = [True]
        self._ended = Latch()

    def cancel(self) -> bool:
        if self._unstarted and self.may_cancel and not self.may_cancel():
            return False
        if take(self._unstarted):
            self._is_cancelled = True
            self._ended.set()
            self._publish()
            self.set_running_or_notify_cancel()
        return self._is_cancelled

    def cancelled(self) -> bool:
        return self._is_cancelled

    def running(self) -> bool:
        return not (self._unstarted or self._ended.is_set)

    def done(self) -> bool:
        if not self._ended.is_set:
            return False
        if not self._is_published and may_wait():
            self._publish()
        return True

    def result(self, timeout: float | None = None) -> T:
        if (error := self.exception(timeout)) is not None:
            raise error
        return self._value

    def exception(self, timeout: float | None = None) -> BaseException | None:
        if not self.done():
            process.notice_fork()
            if timeout != 0:  # Even the shortest wait takes a millisecond.
                self._ended.wait(math.inf if timeout is None else time.monotonic() + timeout)
            if not self.done():
                raise TimeoutError
        if self._is_cancelled:
            raise CancelledError
        return self._error

    def add_done_callback(self, fn: Callable[[Future[T]], object]) -> None:
        if self._ended.is_set:
            self._publish()
            super().add_done_callback(fn)
        else:
            super().add_done_callback(lambda done: self._callbacks.submit((fn, done), id(done)))

    def _publish(self) -> None:
        try:
            if self._is_cancelled:
                super().cancel()
            elif self._error is None:
                self.set_result(self._value)
            else:
                self.set_exception(self._error)
        except InvalidStateError:
            pass  # Another thread has just published it.
        self._is_published = True

    def _after_fork(self) -> None:
        if self._is_cancelled:
            return
        # Starting afresh drops the parent's callbacks, and a lock that may be held.
        super().__init__()
        if not self._ended.is_set:
            message = "this future was made before a fork; only the parent gets its result"
            self._error = InheritedError(message)
            self._unstarted.clear()
            self._ended.is_set = True
        self._publish()


def _call_back(callback: _Callback) -> None:
    function, future = callback
    try:
        reject_deferred(function(future), "a done-callback")
    except BaseException:
        log.exception("a done-callback failed")


class Promise(Generic[T]):
    """What the loop holds to settle a future."""

    __slots__ = ("future", "_pending", "_begun", "_unsettled")

    def __init__(self, pending: PendingFutures) -> None:
        self.future: _Future[T] = _Future(pending.callbacks)
        self._pending = pending
        self._begun = False
        self._unsettled = [True]

    def begin(self) -> bool:
        """Make the future impossible to cancel. False if it has been cancelled already."""
        if not self._begun:
            self._begun = take(self.future._unstarted)
            if not self._begun:
                self._pending.sizes.pop(self.future, None)
        return self._begun

    def succeed(self, value: T) -> bool:
        return self._settle(value, None)

    def fail(self, error: BaseException) -> bool:
        return self._settle(None, error)

    def _settle(self, value: Any, error: BaseException | None) -> bool:
        if not ((self._begun or self.begin()) and take(self._unsettled)):
            return False
        future = self.future
        future._value = value
        future._error = error
        future._ended.set()
        self._pending.publish_soon(future)
        return True


class PendingFutures:
    """The unsettled futures of one endpoint: it bounds them, and fails them in a forked child."""

    def __init__(self, backend: ThreadBackend) -> None:
        self.publisher = Executor("cotal-futures", self._publish, 1, backend)
        self.callbacks = Executor("cotal-callback", _call_back, _CALLBACK_THREADS, backend)
        #: For the owner to close and to join.
        self.executors: list[Executor[Any]] = [self.publisher, self.callbacks]
        #: Each future whose outcome is not published, with the bytes of its message. Every step on
        #: the dict is a single operation, so that the loop takes no lock.
        self.sizes: dict[_Future[Any], int] = {}
        self._largest = 0
        process.reset_on_fork(self)

    def wait_for_room(self, deadline: float, check: Callable[[], None] = lambda: None) -> bool:
        """``check`` is called while waiting, and raises to end the wait."""
        while self._is_full() and may_wait():  # A finalizer's send must not be held up.
            if time.monotonic() >= deadline:
                return False
            time.sleep(0.005)
            check()
        return True

    def _is_full(self) -> bool:
        count = len(self.sizes)
        if count >= MAX_PENDING:
            return True
        # A callback that sends must not wait for the callbacks queued behind it.
        if self.callbacks.depth >= MAX_PENDING and not self.callbacks.owns_this_thread():
            return True
        # Adding up the sizes is needed only if messages as large as the largest could be too much.
        if count * self._largest < MAX_PENDING_BYTES:
            return False
        sizes = list(self.sizes.values())
        self._largest = max(sizes, default=0)
        return sum(sizes) >= MAX_PENDING_BYTES

    def add(self, size: int) -> Promise[Any]:
        promise: Promise[Any] = Promise(self)
        self.sizes[promise.future] = size
        if size > self._largest:
            self._largest = size
        return promise

    def publish_soon(self, future: _Future[Any]) -> None:
        self.publisher.submit(future)
        if self.publisher.refusal:  # With no thread for it, wait() might never return.
            for unpublished in self.publisher.recall():
                self._publish(unpublished)

    def _publish(self, future: _Future[Any]) -> None:
        if not future._is_published:
            future._publish()
        self.sizes.pop(future, None)

    def _after_fork(self) -> None:
        while self.sizes:
            future, _ = self.sizes.popitem()
            future._after_fork()
