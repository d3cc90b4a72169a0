"""Runs one engine on the shared loop thread, until a stop or the interpreter's exit ends it."""

from __future__ import annotations

import asyncio
import atexit
import contextlib
import math
import os
import sys
import threading
import warnings
import weakref
from collections.abc import Callable
from functools import partial
from time import monotonic

from cotal_sync._engine import BaseEngine
from cotal_sync._runtime import process
from cotal_sync._runtime.logs import log
from cotal_sync._runtime.portal import SharedPortal
from cotal_sync._runtime.threads import GRACE, Latch
from cotal_sync._session.workers import Workers

#: The timeout of the stop at the interpreter's exit. The engine adds the time that sends take.
_EXIT_TIMEOUT = 2.5
# An engine may overrun its stop by this much, to close its sockets.
_CLOSING = 0.25
_LOG_TIMEOUT = 0.5

#: Its users are the runners of this process that have not stopped.
_shared_portal: SharedPortal[EngineRunner] = SharedPortal()
#: The id of the multiprocessing child in which our exit finaliser has been registered.
_hooked_pid: int | None = None


class EngineRunner:
    """An engine, its place on the loop thread, and its workers.

    The loop and the exit hook refer to this and never to the session, so that a session which
    the application has dropped can be collected.
    """

    def __init__(self, engine: BaseEngine, workers: Workers) -> None:
        self.engine = engine
        self.workers = workers
        self.closed = Latch()
        self.stop_error: BaseException | None = None
        #: Whether a caller of ``stop()`` has been told how the stop went.
        self.stop_reported = False
        #: The session, when it has work to do whether or not the application refers to it.
        self.keep_alive: object = None
        self._detach_finalizer: Callable[[], object] = lambda: None
        #: In a forked child this is the id of the parent, which still owns the engine.
        self.pid = os.getpid()
        self._ends_loop = False
        self._stop_task: asyncio.Task[None] | None = None
        self._stop_deadline = 0.0
        self._portal = _shared_portal.enter(self)
        self.post = self._portal.post
        workers.attach(self._portal, engine.ctx)
        _hook_multiprocessing()

    def begin_stop(self, timeout: float, *, exiting: bool = False) -> None:
        """Start the stop. This takes no lock and never waits, so a signal handler may call it."""
        self.engine.lifecycle.request_stop(exiting=exiting)
        self.post(self._stop_on_loop, timeout, exiting)

    def await_stop(self, deadline: float) -> None:
        """Wait for the stop, and then briefly for the threads, except any that are stuck."""
        if self.closed.wait(deadline + GRACE):
            now = monotonic()
            workers_by = max(now + 0.05, min(now + GRACE, deadline))
            self._join_threads(workers_by, workers_by + GRACE)

    def await_stop_until(self, deadline: float) -> None:
        """Like ``await_stop``, but never past the deadline. The stop may end later."""
        if self.closed.wait(deadline):
            self._join_threads(deadline, deadline)

    def stop_when_dropped(self, session: object) -> None:
        finalizer = weakref.finalize(session, self._stop_dropped)
        finalizer.atexit = False
        self._detach_finalizer = finalizer.detach

    def _stop_dropped(self) -> None:
        """The finalizer of the session. Accepted sends keep their own deadlines."""
        if self.pid == os.getpid() and not self.engine.lifecycle.stop_requested:
            self.begin_stop(math.inf)
            name = self.engine.settings.name
            message = f"the endpoint {name!r} was dropped while connected; keep one, or stop() it"
            warnings.warn(message, ResourceWarning, stacklevel=1)

    def _begin_exit(self) -> Callable[[], None]:
        """Start the stop at the interpreter's exit, and return a function that waits for it."""
        # A log handler may have records left to send through this endpoint.
        self._portal.log_queue.join(monotonic() + _LOG_TIMEOUT)
        self.workers.events.muted = True
        wait = partial(self._await_exit, monotonic(), self.engine.counts["sent"])
        self.begin_stop(_EXIT_TIMEOUT - _CLOSING, exiting=True)
        return wait

    def _await_exit(self, since: float, sent: int) -> None:
        """Wait for as long as the count of messages sent keeps growing from ``sent``."""
        counts = self.engine.counts
        # The engine ends by itself. This limit is for a loop thread that is stuck.
        longest_silence = _EXIT_TIMEOUT + self.engine.settings.timeout
        # Endpoints are awaited one after another, so the first deadline may have passed already.
        while not self.closed.wait(since + longest_silence) and counts["sent"] > sent:
            since, sent = monotonic(), counts["sent"]
        if self.closed.is_set:
            self._join_threads(monotonic() + 0.1, monotonic() + GRACE)
        if counts["unflushed"]:
            log.warning(
                "the endpoint %r exited with %d accepted send(s) not confirmed by the broker; "
                "wait for their futures, or call stop(), before exiting",
                self.engine.settings.name,
                counts["unflushed"],
            )

    def _join_threads(self, workers_by: float, loop_by: float) -> None:
        self.workers.join(workers_by)
        if self._ends_loop:
            self._portal.join(loop_by)

    def _stop_on_loop(self, timeout: float, exiting: bool) -> None:
        deadline = monotonic() + timeout
        if earlier := self._stop_task:
            # The interpreter would exit before a stop with a long timeout had left the mesh, so
            # at the exit that stop is replaced by a quick stop.
            if not (exiting and deadline < self._stop_deadline and earlier.cancel()):
                return
            earlier.remove_done_callback(self._finish)
        elif not exiting:
            log.info("%r is stopping", self.engine.settings.name)
        self._stop_deadline = deadline
        self._stop_task = asyncio.create_task(self.engine.stop(timeout, exiting=exiting))
        self._stop_task.add_done_callback(self._finish)

    def _finish(self, stop_task: asyncio.Task[None]) -> None:
        self.stop_error = stop_task.exception()
        self.engine.lifecycle.finish()
        # At the exit, a log handler that sends would open the endpoint again.
        if not self.workers.events.muted:
            name = self.engine.settings.name
            figures = (self.engine.counts[key] for key in ("sent", "handled", "given_up"))
            log.info("%r has stopped: %d sent, %d handled, %d failed", name, *figures)
        self._ends_loop = _shared_portal.leave(self)
        self.workers.close()
        # The finalizer refers to this runner, which may refer to the session through a handler or
        # an error. The session could then never be collected.
        self._detach_finalizer()
        self.keep_alive = None
        self.closed.set()


def _stop_all() -> None:
    """Stop the endpoints that are running at the exit, all at once."""
    process.notice_fork()
    with contextlib.suppress(KeyboardInterrupt):
        waits = [runner._begin_exit() for runner in _shared_portal.users.copy()]
        for wait in waits:
            wait()


def _hook_multiprocessing() -> None:
    """A child of multiprocessing skips our atexit hook, but runs its own finalisers."""
    global _hooked_pid
    util = sys.modules.get("multiprocessing.util")
    if util and _hooked_pid != os.getpid() and util.process.parent_process():
        _hooked_pid = os.getpid()
        util.Finalize(None, _stop_all_last, exitpriority=0)


def _stop_all_last() -> None:
    """Stop the endpoints after other threads have ended. multiprocessing finalises before that."""
    ours = threading.current_thread(), threading.main_thread()
    others = [other for other in threading.enumerate() if not (other.daemon or other in ours)]
    if not others:
        _stop_all()
        return

    def after_the_others() -> None:
        for other in others:
            other.join()
        _stop_all_last()

    threading.Thread(target=after_the_others, name="cotal-exit", daemon=False).start()


atexit.register(_stop_all)
