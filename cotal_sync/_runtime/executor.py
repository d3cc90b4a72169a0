"""A queue of work and the threads that run it."""

from __future__ import annotations

import contextlib
import threading
from collections import deque
from collections.abc import Callable, Hashable
from contextvars import ContextVar
from functools import partial
from time import monotonic
from types import AsyncGeneratorType, CoroutineType, GeneratorType
from typing import Generic, TypeVar

from cotal_sync._runtime import process
from cotal_sync._runtime.fork_gate import thread_id
from cotal_sync._runtime.threads import ThreadBackend, new_one_shot_lock, new_rlock, this_thread

T = TypeVar("T")

# Set on each worker to its executor and its thread's id, since neither a context nor an id alone
# identifies a worker. Under gevent all workers share one thread. On the free-threaded build, a
# thread that a handler starts inherits the handler's context.
_worker: ContextVar[tuple[object, int] | None] = ContextVar("cotal_worker", default=None)


def reject_deferred(result: object, what: str) -> None:
    """Raise if a user's function returned work that only its caller could run.

    A decorator can hide a coroutine function or a generator from any check made beforehand.
    """
    if isinstance(result, (CoroutineType, GeneratorType, AsyncGeneratorType)):
        if not isinstance(result, AsyncGeneratorType):
            result.close()
        noun = "a coroutine" if isinstance(result, CoroutineType) else "a generator"
        raise TypeError(f"{what} returned {noun}, which never runs; make it a plain function")


class Executor(Generic[T]):
    """A queue whose items are given to ``run``, on up to ``threads`` threads that start on demand.

    Items with the same key run one at a time, in order. ``run`` must not raise. The queue has no
    bound, since only the code that submits knows what to do with an excess.

    For example, A1, A2 and B1 are submitted with keys A, A and B. A1 and B1 go to ``_ready``, and
    run at once on two threads. A2 waits in ``_behind``, and becomes ready when A1 has ended.

    Only keys need a lock. An item is queued before a worker is looked for, and a worker says that
    it is idle or gone before it looks at the queue again. So at least one of them sees the other.
    """

    def __init__(
        self, name: str, run: Callable[[T], None], threads: int, backend: ThreadBackend
    ) -> None:
        self.threads = threads
        self._name = name
        self._run = run
        self._backend = backend
        self._reset()
        process.reset_on_fork(self)

    def _reset(self) -> None:
        self._ready: deque[tuple[T, Hashable]] = deque()
        #: For each key that has an item ready or running, the items behind that one.
        self._behind: dict[Hashable, deque[T]] = {}
        self._behind_count = 0
        self._keys_lock = new_rlock()
        #: One object for each worker. A worker that finds more seats than ``threads`` leaves.
        self._seats: set[object] = set()
        #: For each idle worker, the function that wakes it.
        self._idle: list[Callable[[], None]] = []
        self._workers: set[threading.Thread] = set()
        self._closed = False
        #: Why the last thread could not be started, while that keeps items waiting.
        self.refusal: RuntimeError | None = None

    def _after_fork(self) -> None:
        # A worker that forked must not go on to run the parent's queue in the child.
        self._reset()
        self._closed = True

    @property
    def depth(self) -> int:
        """How many items have not started."""
        return len(self._ready) + self._behind_count

    @property
    def finished(self) -> bool:
        return self._closed and not (self._ready or self._seats)

    def submit(self, item: T, key: Hashable = None) -> None:
        if key is None:
            self._ready.append((item, None))
        else:
            with self._keys_lock:
                if key in self._behind:
                    self._behind[key].append(item)
                    self._behind_count += 1
                    return
                self._behind[key] = deque()
                self._ready.append((item, key))
        if self._idle or len(self._seats) < self.threads:
            self._find_worker()

    def recall(self) -> list[T]:
        """Take back the items that have not started."""
        items = []
        with self._keys_lock:
            with contextlib.suppress(IndexError):
                while True:
                    item, key = self._ready.popleft()
                    items += [item, *self._behind.pop(key, ())]
            for waiting in self._behind.values():
                items += waiting
                waiting.clear()
            self._behind_count = 0
        return items

    def close(self) -> None:
        """From now on a thread ends when it finds no work."""
        self._closed = True
        while self._idle:
            self._wake_worker()

    def owns_this_thread(self) -> bool:
        return _worker.get() == (self, thread_id())

    def join(self, deadline: float) -> None:
        joined = {threading.current_thread()}
        while workers := self._workers.copy() - joined:  # A worker may start another as it leaves.
            for worker in workers:
                worker.join(max(0.0, deadline - monotonic()))
            joined |= workers

    def _wake_worker(self) -> bool:
        try:
            self._idle.pop()()
        except IndexError:
            return False
        return True

    def _find_worker(self) -> None:
        if not self._wake_worker() and len(self._seats) < self.threads:
            seat = object()
            self._seats.add(seat)
            self._backend.run(self._start_worker, seat)

    def _start_worker(self, seat: object) -> None:
        try:
            worker = self._backend.start_thread(self._name, partial(self._work, seat))
        except RuntimeError as error:  # The interpreter is exiting, or the OS has none to give.
            self._seats.discard(seat)
            if self.refusal is None:
                self.refusal = error
                self._backend.on_refusal(error, self._start_again)
        else:
            if worker:
                self._workers -= {known for known in self._workers.copy() if not known.is_alive()}
                self._workers.add(worker)

    def _start_again(self) -> None:
        self.refusal = None
        for _ in range(min(len(self._ready), self.threads)):
            self._find_worker()

    def _work(self, seat: object) -> None:
        _worker.set((self, thread_id()))
        wake_up = new_one_shot_lock(self._backend.is_green)
        while len(self._seats) <= self.threads:
            if self._ready:
                try:
                    item, key = self._ready.popleft()
                except IndexError:  # Another worker was quicker.
                    continue
                self._run(item)
                del item  # An idle thread must not keep its last item alive.
                if key is not None:
                    self._advance(key)
            elif self._closed or not self._backend.threads_may_idle:
                break
            else:
                self._idle.append(wake_up.release)
                if self._ready or self._closed:
                    self._wake_worker()
                wake_up.acquire(True, -1)
        self._seats.discard(seat)
        if self._ready:
            self._find_worker()

    def _advance(self, key: Hashable) -> None:
        """Make the next item with this key ready."""
        this_thread.may_wait = False  # The loop needs this lock, so a finalizer must not wait here.
        try:
            with self._keys_lock:
                if waiting := self._behind.get(key):
                    self._ready.append((waiting.popleft(), key))
                    self._behind_count -= 1
                else:
                    self._behind.pop(key, None)
        finally:
            this_thread.may_wait = True
