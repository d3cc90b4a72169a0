"""The threads that run users' code for one session."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from typing import Any, TypeVar

from cotal_sync._engine import Context, DeliveryAttempt, EngineStore
from cotal_sync._nats.scope import new_future
from cotal_sync._runtime.events import EventDispatcher, Listener
from cotal_sync._runtime.executor import Executor
from cotal_sync._runtime.futures import PendingFutures
from cotal_sync._runtime.logs import log
from cotal_sync._runtime.portal import Portal
from cotal_sync._runtime.threads import ThreadBackend
from cotal_sync.errors import CotalError, CotalWarning

T = TypeVar("T")

# A credential source that hangs keeps its thread, so each retry needs another thread.
_HELPER_THREADS = 32
_THREAD_RETRY = 0.25


class Workers:
    """The queues and threads of one session. To the engine, this is its ``Host``."""

    _portal: Portal
    _ctx: Context

    def __init__(
        self,
        listeners: Callable[[str], tuple[Listener, ...]],
        present: Callable[[str, Any], Any],
        handle: Callable[[DeliveryAttempt], None],
        store: EngineStore,
    ) -> None:
        self.store = store
        self._listeners = listeners
        self._handle = handle
        self._backend = ThreadBackend()
        self._backend.on_refusal = self._retry_thread
        self._warned_of_refusal = False
        self.events = EventDispatcher(listeners, present, self._backend)
        self.futures = PendingFutures(self._backend)
        self._helpers = Executor("cotal-helper", run_job, _HELPER_THREADS, self._backend)
        self._queues: set[Executor[Any]] = set()

    def attach(self, portal: Portal, ctx: Context) -> None:
        self._portal = portal
        self._ctx = ctx
        self.events.call_later = portal.post_later
        self._backend.hold()

    def emit(self, event: str, payload: Any) -> None:
        if event in ("connection", "creds-adopted") and not self._ctx.lifecycle.draining:
            self._log_event(event, payload)
        self.events.emit(event, payload)

    def listens(self, event: str) -> bool:
        return bool(self._listeners(event))

    def handler_queue(self, threads: int) -> Executor[DeliveryAttempt]:
        return self.new_queue("cotal-handler", self._handle, threads)

    def new_queue(self, name: str, run: Callable[[T], None], threads: int) -> Executor[T]:
        queue = Executor(name, run, threads, self._backend)
        # Any thread may call this, with no lock, so each use of the set is one atomic operation.
        self._queues.difference_update([known for known in self._queues.copy() if known.finished])
        self._queues.add(queue)
        return queue

    def offload(self, function: Callable[[], T]) -> asyncio.Future[T]:
        done: asyncio.Future[T] = new_future()
        post = self._portal.post

        def settle(setter: Callable[[Any], None], value: Any) -> None:
            if not done.done():
                setter(value)

        def run() -> None:
            if done.cancelled():
                return
            try:
                post(settle, done.set_result, function())
            except CotalError as error:
                post(settle, done.set_exception, error)
            except BaseException as error:
                # Raised on the loop, SystemExit would end it for every endpoint.
                self.emit("error", error)
                post(settle, done.set_exception, CotalError(type(error).__name__))

        self._helpers.submit(run)
        return done

    def in_handler(self) -> bool:
        """Whether the calling thread is one of those that a stop would wait for."""
        return any(queue.owns_this_thread() for queue in self._queues.copy())

    def in_callback(self) -> bool:
        """Whether the calling thread is running any of the user's code for this session."""
        return any(executor.owns_this_thread() for executor in self._executors())

    def problem(self) -> str | None:
        """What keeps queued work from running, for ``health()``."""
        for executor in self._executors():
            if executor.refusal and executor.depth:
                return _no_thread(executor.refusal)
        return None

    def close(self) -> None:
        self.events.summarise()
        for executor in self._executors():
            executor.close()
        self._backend.release()

    def join(self, deadline: float) -> None:
        for executor in self._executors():
            executor.join(deadline)

    def _log_event(self, event: str, payload: Any) -> None:
        ctx = self._ctx
        name = ctx.settings.name
        if event == "creds-adopted":
            log.info("%r has renewed its credential", name)
        elif payload.connected:
            mode = "peer" if ctx.lifecycle.peer else "caller"
            place = f"space {ctx.space.name!r} at {payload.server}"
            log.info("%r is connected to %s, as the %s %s", name, place, mode, ctx.identity.id)
        else:
            log.info("%r is disconnected from %s", name, payload.server)

    def _executors(self) -> list[Executor[Any]]:
        return [*self._queues.copy(), self._helpers, self.futures.callbacks, self.events.executor]

    def _retry_thread(self, error: RuntimeError, retry: Callable[[], None]) -> None:
        self._portal.post_later(_THREAD_RETRY, retry)
        if not self._warned_of_refusal:
            self._warned_of_refusal = True
            self.emit("warning", CotalWarning(_no_thread(error), code="no-thread"))


def run_job(job: Callable[[], None]) -> None:
    job()


def _no_thread(error: RuntimeError) -> str:
    return (
        f"work is waiting for a thread that could not be started ({error}); "
        "raise the process's limit on threads, or lower threads="
    )
