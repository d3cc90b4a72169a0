"""A queue of work and the threads that run it."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Hashable
from contextvars import ContextVar
from time import monotonic
from types import AsyncGeneratorType, CoroutineType, GeneratorType
from typing import Generic, TypeVar

from cotal_sync._runtime import process
from cotal_sync._runtime.fork_gate import thread_id
from cotal_sync._runtime.threads import OneShotLock, ThreadBackend, new_rlock, worker_lock

T = TypeVar("T")

_DEFERRED = (CoroutineType, GeneratorType, AsyncGeneratorType)
# Set on each worker to its executor and its thread's id, since neither a context nor an id alone
# identifies a worker. Under gevent all workers share one thread. On the free-threaded build, a
# thread that a handler starts inherits the handler's context.
_worker: ContextVar[tuple[object, int] | None] = ContextVar("cotal_worker", default=None)


def reject_deferred(result: object, what: str) -> None:
    """Raise if a user's function returned work that only its caller could run.

    A decorator can hide a coroutine function or a generator from any check made beforehand.
    """
    if isinstance(result, _DEFERRED):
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
        self._lock = new_rlock()
        self._ready: deque[tuple[T, Hashable]] = deque()
        #: For each key that has an item ready or running, the items behind that one.
        self._behind: dict[Hashable, deque[T]] = {}
        self._idle: list[OneShotLock] = []
        self._workers: set[threading.Thread] = set()
        self._worker_count = 0
        self._closed = False
        self._behind_count = 0
        #: Why the last thread could not be started, while that keeps items waiting.
        self.refusal: RuntimeError | None = None

    @property
    def depth(self) -> int:
        """How many items have not started."""
        return len(self._ready) + self._behind_count

    def submit(self, item: T, key: Hashable = None) -> None:
        if key is None:
            self._ready.append((item, None))
            # No lock is needed, since a worker looks at the queue again once it counts as idle.
            if not self._idle and self._worker_count >= self.threads:
                return
        with self._lock:
            if key is not None:
                if key in self._behind:
                    self._behind[key].append(item)
                    self._behind_count += 1
                    return
                self._behind[key] = deque()
                self._ready.append((item, key))
            if self._idle:
                self._idle.pop().release()
                return
            if self._worker_count >= self.threads:
                return
            self._worker_count += 1
        self._backend.run(self._spawn_worker)

    def recall(self) -> list[T]:
        """Take back the items that have not started."""
        with self._lock:
            jobs = list(iter(self._take, None))
            items = [item for item, _ in jobs]
            for waiting in self._behind.values():
                items += waiting
                waiting.clear()
            for _, key in jobs:
                self._behind.pop(key, None)
            self._behind_count = 0
        return items

    def close(self) -> None:
        """From now on a thread ends when it finds no work."""
        with self._lock:
            self._closed = True
            while self._idle:
                self._idle.pop().release()

    @property
    def finished(self) -> bool:
        with self._lock:
            return self._closed and not self._worker_count

    def owns_this_thread(self) -> bool:
        return _worker.get() == (self, thread_id())

    def join(self, deadline: float) -> None:
        for worker in self._workers.copy() - {threading.current_thread()}:
            worker.join(max(0.0, deadline - monotonic()))

    def _after_fork(self) -> None:
        # A worker that forked must not go on to run the parent's queue in the child.
        self._reset()
        self._closed = True

    def _spawn_worker(self) -> None:
        try:
            worker = self._backend.start_thread(self._name, self._work)
        except RuntimeError as error:  # The interpreter is exiting, or the OS has none to give.
            with self._lock:
                self._worker_count -= 1
            if self.refusal is None:
                self.refusal = error
                self._backend.on_refusal(error, self._spawn_again)
        else:
            if worker:
                self._workers -= {known for known in self._workers.copy() if not known.is_alive()}
                self._workers.add(worker)

    def _spawn_again(self) -> None:
        with self._lock:
            self.refusal = None
            missing = max(0, min(len(self._ready), self.threads - self._worker_count))
            self._worker_count += missing
        for _ in range(missing):
            self._backend.run(self._spawn_worker)

    def _work(self) -> None:
        _worker.set((self, thread_id()))
        worker_lock.set(threading.Condition(self._lock))
        key: Hashable = None
        wake_up = self._backend.new_one_shot_lock()
        while True:
            is_free = key is None and self._ready and self._worker_count <= self.threads
            job = (is_free and self._take()) or self._next(key, wake_up)
            if job is None:
                return
            key = job[1]
            self._run(job[0])
            del job  # An idle thread must not keep its last item alive.

    def _take(self) -> tuple[T, Hashable] | None:
        try:
            return self._ready.popleft()
        except IndexError:
            return None

    def _next(self, finished_key: Hashable, wake_up: OneShotLock) -> tuple[T, Hashable] | None:
        while True:
            with self._lock:
                if finished_key is not None:
                    self._advance(finished_key)
                    finished_key = None
                if self._worker_count > self.threads:
                    self._worker_count -= 1
                    if self._idle:  # Pass on a wake-up that was meant for an item.
                        self._idle.pop().release()
                    return None
                if self._closed or not self._backend.threads_may_idle:
                    # submit() reads the count with no lock, and starts no thread if it is full. So
                    # lower the count first, and only then look for a last item.
                    self._worker_count -= 1
                    if job := self._take():
                        self._worker_count += 1
                    return job
                self._idle.append(wake_up)
                if self._ready and (job := self._take()):
                    self._idle.pop()
                    return job
            wake_up.acquire(True, -1)

    def _advance(self, key: Hashable) -> None:
        if waiting := self._behind.get(key):
            self._ready.append((waiting.popleft(), key))
            self._behind_count -= 1
        else:
            self._behind.pop(key, None)
