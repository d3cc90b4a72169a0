"""Runs one engine on the shared loop thread, until a stop or the interpreter's exit ends it."""

from __future__ import annotations

import asyncio
import logging
import math
import os
import warnings
import weakref
from collections.abc import Callable
from time import monotonic

from cotal_sync._engine import BaseEngine
from cotal_sync._runtime import logs, process
from cotal_sync._runtime.portal import shared_portal
from cotal_sync._runtime.threads import GRACE, Latch
from cotal_sync._session.workers import Workers

#: The timeout of the stop at the interpreter's exit. The engine adds the time that sends take.
_EXIT_TIMEOUT = 2.5
# An engine may overrun its stop by this much, to close its sockets.
_CLOSING = 0.25
_LOG_TIMEOUT = 0.5

_log = logging.getLogger("cotal_sync")


class EngineRunner:
    """An engine, its place on the loop thread, and its workers.

    The loop and the exit hook refer to this and never to the session, so that a session which
    the application has dropped can be collected.
    """

    def __init__(self, engine: BaseEngine, workers: Workers) -> None:
        self.engine = engine
        self.workers = workers
        self._lifecycle = engine.lifecycle
        self.closed = Latch()
        self.stop_error: BaseException | None = None
        #: Whether a caller of ``stop()`` has been told how the stop went.
        self.stop_reported = False
        #: Whether this is a forked child's copy of the parent's runner.
        self.inherited = False
        #: The session, when it has work to do whether or not the application refers to it.
        self.keep_alive: object = None
        self._detach_finalizer: Callable[[], object] = lambda: None
        self._pid = os.getpid()
        self._ends_loop = False
        self._stop_task: asyncio.Task[None] | None = None
        self._stop_deadline = 0.0
        self._exit_began = 0.0
        self._sent_before_exit = 0
        self._portal = shared_portal.enter()
        self.post = self._portal.post
        workers.attach(self._portal, engine.ctx)
        process.call_at_exit(self)

    def begin_stop(self, timeout: float, *, exiting: bool = False) -> None:
        """Start the stop. This takes no lock and never waits, so a signal handler may call it."""
        self._lifecycle.request_stop(exiting=exiting)
        self.post(self._stop_on_loop, timeout, exiting)

    def await_stop(self, deadline: float) -> None:
        """Wait for the stop, and then briefly for the threads, except any that are stuck."""
        if self.closed.wait(deadline + GRACE):
            self._join_threads(max(0.05, min(GRACE, deadline - monotonic())))

    def await_stop_until(self, deadline: float) -> None:
        """Like ``await_stop``, but never past the deadline. The stop may end later."""
        if self.closed.wait(deadline):
            self.workers.join(deadline)
            if self._ends_loop:
                self._portal.join(deadline)

    def stop_when_dropped(self, session: object) -> None:
        finalizer = weakref.finalize(session, self.stop_dropped)
        finalizer.atexit = False
        self._detach_finalizer = finalizer.detach

    def stop_dropped(self) -> None:
        """The finalizer of the session. Accepted sends keep their own deadlines."""
        if self._pid == os.getpid() and not self._lifecycle.stop_requested:
            self.begin_stop(math.inf)
            name = self.engine.settings.name
            message = f"the endpoint {name!r} was dropped while connected; keep one, or stop() it"
            warnings.warn(message, ResourceWarning, stacklevel=1)

    def begin_exit(self) -> None:
        # A log handler may have records left to send through this endpoint.
        logs.flush(monotonic() + _LOG_TIMEOUT)
        self.workers.events.muted = True
        self._exit_began = monotonic()
        self._sent_before_exit = self.engine.counts["sent"]
        self.begin_stop(_EXIT_TIMEOUT - _CLOSING, exiting=True)

    def await_exit(self) -> None:
        counts = self.engine.counts
        # The engine ends by itself. This limit is for a loop thread that is stuck.
        longest_silence = _EXIT_TIMEOUT + self.engine.settings.timeout
        # Endpoints are awaited one after another, so this deadline may have passed already.
        sent = self._sent_before_exit
        deadline = self._exit_began + longest_silence
        while not self.closed.wait(deadline) and counts["sent"] > sent:
            sent = counts["sent"]
            deadline = monotonic() + longest_silence
        if self.closed.is_set:
            self._join_threads(0.1)
        if counts["unflushed"]:
            _log.warning(
                "the endpoint %r exited with %d accepted send(s) not confirmed by the broker; "
                "wait for their futures, or call stop(), before exiting",
                self.engine.settings.name,
                counts["unflushed"],
            )

    def _join_threads(self, timeout: float) -> None:
        self.workers.join(monotonic() + timeout)
        if self._ends_loop:
            self._portal.join(monotonic() + GRACE)

    def _stop_on_loop(self, timeout: float, exiting: bool) -> None:
        deadline = monotonic() + timeout
        if earlier := self._stop_task:
            # The interpreter would exit before a stop with a long timeout had said goodbye, so
            # that stop is replaced by a quick one.
            if not (exiting and deadline < self._stop_deadline and earlier.cancel()):
                return
            earlier.remove_done_callback(self._finish)
        elif not exiting:
            _log.info("%r is stopping", self.engine.settings.name)
        self._stop_deadline = deadline
        self._stop_task = asyncio.create_task(self.engine.stop(timeout, exiting=exiting))
        self._stop_task.add_done_callback(self._finish)

    def _finish(self, stop_task: asyncio.Task[None]) -> None:
        self.stop_error = stop_task.exception()
        self._lifecycle.finish()
        self._log_stopped()
        process.forget(self)
        self._ends_loop = shared_portal.leave()
        self.workers.close()
        # The finalizer refers to this runner, which may refer to the session through a handler or
        # an error. The session could then never be collected.
        self._detach_finalizer()
        self.keep_alive = None
        self.closed.set()

    def _log_stopped(self) -> None:
        # At the exit, a log handler that sends would open the endpoint again.
        if not self._exit_began:
            name = self.engine.settings.name
            figures = (self.engine.counts[key] for key in ("sent", "handled", "given_up"))
            _log.info("%r has stopped: %d sent, %d handled, %d failed", name, *figures)
