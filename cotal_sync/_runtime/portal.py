"""The loop thread, shared by every endpoint in the process, and the one way into it."""

from __future__ import annotations

import contextvars
import socket
from collections import deque
from collections.abc import Callable
from time import monotonic
from typing import Any, Generic, TypeVar

from cotal_sync._runtime import logs, process
from cotal_sync._runtime.bursts import burst_of
from cotal_sync._runtime.eventloop import EventLoop, finish_other_tasks
from cotal_sync._runtime.threads import Latch, new_lock, new_rlock, start_real_thread, this_thread

User = TypeVar("User")


class Portal:
    """An event loop on its own thread. Other threads reach it only through ``post``."""

    def __init__(self) -> None:
        self.closed = False
        self._calls: deque[tuple[Callable[..., object], tuple[Any, ...]]] = deque()
        self._woken = False
        self._ended = Latch()
        self.log_queue = this_thread.log_queue = logs.new_log_queue()
        try:
            self._loop = EventLoop()
        finally:
            this_thread.log_queue = None
        self._burst = burst_of(self._loop)
        # call_soon_threadsafe would wake the loop too, but with one more system call each time.
        self._wake_reader, self._wake_writer = socket.socketpair()
        self._wake_reader.setblocking(False)
        self._wake_writer.setblocking(False)
        self._loop.add_reader(self._wake_reader.fileno(), self._on_wake)
        # If Ctrl-C interrupts the start, the thread may or may not run. Whichever of the two
        # threads takes this lock must close the loop.
        self._claim = new_lock()
        try:
            self._thread = start_real_thread("cotal-loop", self._run)
        except BaseException:
            if self._claim.acquire(blocking=False):
                self._close_loop()
            else:
                self.close()
            raise

    def post(self, function: Callable[..., object], *args: Any) -> bool:
        """Have the loop call ``function``, in order of posting. False if the loop has ended."""
        self._calls.append((function, args))
        if self.closed:
            return False
        # One wake-up serves every call that is posted before the loop gets to them.
        if not self._woken:
            try:
                self._woken = True
                self._wake_writer.send(b"!")
            except OSError:  # The loop has ended meanwhile.
                return not self.closed
            except BaseException:  # Ctrl-C must not leave the loop marked as woken.
                self._woken = False
                raise
        return True

    def post_later(self, delay: float, function: Callable[[], object]) -> None:
        self.post(self._loop.call_later, delay, function)

    def close(self) -> None:
        self.post(self._loop.stop)

    def join(self, deadline: float) -> None:
        if self._ended.wait(deadline) and self._thread:
            self._thread.join(max(0.1, deadline - monotonic()))
        self.log_queue.join(deadline)

    def _on_wake(self) -> None:
        # The calls come first, since their callers are waiting for the writes that they cause.
        self._run_calls()
        self._wake_reader.recv(256)
        self._woken = False
        if self._calls:  # These were posted meanwhile, with no wake-up of their own.
            self._run_calls()

    def _run_calls(self) -> None:
        # Only the calls that are queued now, so that busy callers cannot starve the sockets.
        with self._burst:
            for _ in range(len(self._calls)):
                function, args = self._calls.popleft()
                try:
                    function(*args)
                except Exception:
                    logs.log.exception("a call on the loop thread failed")

    def _run(self) -> None:
        if not self._claim.acquire(blocking=False):
            return
        this_thread.may_wait = False
        this_thread.log_queue = self.log_queue
        try:
            self._loop.run_forever()
            self.closed = True
            self._loop.run_until_complete(self._wind_down())
        finally:
            self.closed = True
            self._close_loop()
            self._ended.set()

    async def _wind_down(self) -> None:
        self._run_calls()
        await finish_other_tasks()

    def _close_loop(self) -> None:
        self._loop.close()
        self._wake_writer.close()
        self._wake_reader.close()


class SharedPortal(Generic[User]):
    """The process's one portal, which stays open for as long as it has users."""

    def __init__(self) -> None:
        self._lock = new_rlock()
        #: The users, oldest first. They all have the same portal.
        self.users: dict[User, Portal] = {}
        process.reset_on_fork(self)

    def enter(self, user: User) -> Portal:
        with self._lock:
            portal = next(iter(self.users.values()), None)
            # The loop's callbacks would otherwise keep this caller's context variables for good.
            self.users[user] = portal or contextvars.Context().run(Portal)
            return self.users[user]

    def leave(self, user: User) -> bool:
        """Returns whether this was the last user, so that the loop thread is ending."""
        with self._lock:
            portal = self.users.pop(user)
            if not self.users:
                portal.close()
            return not self.users

    def _after_fork(self) -> None:
        """Let go of the parent's loop, without closing anything."""
        for portal in set(self.users.values()):
            portal.closed = True
            portal._loop.disown_sockets()
        process.keep_forever(self.users)
        self.users = {}
        self._lock = new_rlock()
