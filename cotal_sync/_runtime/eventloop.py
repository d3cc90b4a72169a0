"""asyncio's selector loop, set up to live beside forks, gevent, freezegun and nest_asyncio.

Only documented methods are overridden, so callbacks are scheduled as on any other asyncio loop.
"""

from __future__ import annotations

import asyncio
import contextlib

# The codecs of host names. Python would import them at the first lookup, and a child that was
# forked during that import would inherit the module's lock.
import encodings.idna
import encodings.punycode  # noqa: F401
import os
import select
import selectors
import sys
import weakref
from functools import partial
from time import monotonic
from typing import Any

from cotal_sync._runtime.fork_gate import BRIEFLY, delay_forks, unpatched
from cotal_sync._runtime.threads import start_real_thread

_WIND_DOWN = 0.5


def _other_tasks() -> set[asyncio.Task[Any]]:
    return asyncio.all_tasks() - {asyncio.current_task()}


async def finish_other_tasks() -> None:
    """Leave the running loop with no other task, so that closing the loop strands no socket."""
    # The remaining tasks are closing sockets whose dial was cut short, so they get some time.
    deadline = monotonic() + _WIND_DOWN
    while (leftovers := _other_tasks()) and monotonic() < deadline:
        await asyncio.wait(leftovers, timeout=deadline - monotonic())
    # This limit is a count, because on a busy machine any time can pass without the loop running.
    for _ in range(50):
        if not (leftovers := _other_tasks()):
            break
        for task in leftovers:
            task.cancel()
        await asyncio.wait(leftovers, timeout=0.01)


class _PollSelector(selectors.SelectSelector):
    """A selector that waits in the operating system's own ``poll``.

    ``epoll`` will not do, because a forked child shares its set with the parent, and ``select``
    fails on high descriptors. ``selectors.PollSelector`` would use gevent's ``poll`` once gevent
    has patched, and that is made for greenlets.
    """

    def __init__(self) -> None:
        super().__init__()
        self._poll = unpatched("select", "poll")()
        #: The same keys as in ``get_map()``, which takes four calls to look one up.
        self._keys: dict[int, selectors.SelectorKey] = {}

    def register(self, fileobj: Any, events: int, data: Any = None) -> selectors.SelectorKey:
        key = super().register(fileobj, events, data)
        reading = select.POLLIN if events & selectors.EVENT_READ else 0
        writing = select.POLLOUT if events & selectors.EVENT_WRITE else 0
        self._poll.register(key.fd, reading | writing)
        self._keys[key.fd] = key
        return key

    def unregister(self, fileobj: Any) -> selectors.SelectorKey:
        key = super().unregister(fileobj)
        self._poll.unregister(key.fd)
        del self._keys[key.fd]
        return key

    def modify(self, fileobj: Any, events: int, data: Any = None) -> selectors.SelectorKey:
        self.unregister(fileobj)
        return self.register(fileobj, events, data)

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        ready = []
        for fd, flags in self._poll.poll(None if timeout is None else 1000 * timeout):
            key = self._keys[fd]
            # An error or a hang-up wakes both the reader and the writer.
            reading = selectors.EVENT_READ if flags != select.POLLOUT else 0
            writing = selectors.EVENT_WRITE if flags != select.POLLIN else 0
            ready.append((key, key.events & (reading | writing)))
        return ready


class EventLoop(asyncio.SelectorEventLoop):
    """The loop on which every connection runs."""

    def __init__(self) -> None:
        #: The inode of each socket that has been connected, for ``disown_sockets``.
        self._inodes: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        super().__init__(_PollSelector() if hasattr(select, "poll") else selectors.SelectSelector())
        if sys.version_info >= (3, 14):
            # nest_asyncio replaces asyncio.Task with a class that current_task() no longer sees,
            # which makes every timeout fail. This factory still makes tasks of asyncio's own class.
            self.set_task_factory(partial(asyncio.eager_task_factory, eager_start=False))

    def time(self) -> float:
        # freezegun would fake the clock for asyncio. Our pytest plugin has it ignore our modules.
        return monotonic()

    async def sock_connect(self, sock: Any, address: Any) -> None:
        if hasattr(os, "fork"):
            self._inodes[sock] = os.fstat(sock.fileno()).st_ino
        await super().sock_connect(sock, address)

    async def getaddrinfo(self, host: Any, port: Any, **hints: Any) -> Any:
        # asyncio's own executor would hold up exit, and under gevent its threads never run.
        found: asyncio.Future[Any] = self.create_future()
        resolve = unpatched("socket", "getaddrinfo")

        def settle(setter: Any, value: Any) -> None:
            if not found.done():
                setter(value)

        def look_up() -> None:
            try:
                with delay_forks(BRIEFLY):
                    outcome = found.set_result, resolve(host, port, **hints)
            except (OSError, UnicodeError) as error:
                outcome = found.set_exception, error
            with contextlib.suppress(RuntimeError):  # The loop has closed meanwhile.
                self.call_soon_threadsafe(settle, *outcome)

        start_real_thread("cotal-resolver", look_up)
        return await found

    def disown_sockets(self) -> None:
        """In a forked child: let go of the parent's sockets without disturbing them.

        Otherwise the child would keep a dead parent's connection open. Inherited objects still
        refer to the descriptors, so each is pointed at the null device and not closed. A
        descriptor whose inode has changed has been reused by the child, and is left alone.
        """
        null = os.open(os.devnull, os.O_RDWR)
        for sock, inode in list(self._inodes.items()):
            with contextlib.suppress(OSError):
                if os.fstat(sock.fileno()).st_ino == inode:
                    os.dup2(null, sock.fileno(), inheritable=False)
        os.close(null)
