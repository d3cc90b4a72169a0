"""Connections of a local mesh's own, for setting it up and for the services that it runs."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import math
import threading
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from time import monotonic
from typing import NamedTuple, TypeVar

from cotal_sync._nats.client import BrokerLogin, Server, Socket
from cotal_sync._nats.connection import Connection
from cotal_sync._nats.scope import Condition
from cotal_sync._runtime.eventloop import EventLoop, finish_other_tasks
from cotal_sync.errors import BrokerUnreachableError, CotalError, CotalTimeoutError

T = TypeVar("T")

_TIMEOUT = 30.0
_NODE_TIMEOUT = 5.0
_log = logging.getLogger("cotal_sync.testing")


class Dialer(NamedTuple):
    """The opener of connections to one broker, with one login."""

    url: str
    login: BrokerLogin
    #: The other nodes of its cluster, which are tried in order if it is down.
    others: tuple[str, ...] = ()

    @contextlib.asynccontextmanager
    async def connect(self) -> AsyncIterator[Connection]:
        async with contextlib.AsyncExitStack() as stack:
            socket = await self._open(stack)
            conn = Connection(socket, "_INBOX", _report)
            stack.callback(conn.close)
            yield conn

    async def _open(self, stack: contextlib.AsyncExitStack) -> Socket:
        untried = [self.url, *self.others]
        while True:
            socket = Socket(Server(untried.pop(0)), self.login)
            stack.push_async_callback(_wait_closed, socket)
            try:
                await socket.open(_NODE_TIMEOUT if untried else _TIMEOUT)
            except BrokerUnreachableError:
                if not untried:
                    raise
            else:
                return socket

    def run(self, work: Callable[[Connection], Awaitable[T]]) -> T:
        """Do one job on a fresh connection, and on a thread since a notebook runs a loop."""

        async def job() -> T:
            async with self.connect() as conn:
                return await work(conn)

        loop = EventLoop()
        task = loop.create_task(job())
        with ThreadPoolExecutor(1) as thread:
            thread.submit(_run_loop, loop, task).result()
        return task.result()


async def _wait_closed(socket: Socket) -> None:
    await socket.wait_closed(monotonic() + 1)


def _report(error: BaseException) -> None:
    if not isinstance(error, CotalError):
        _log.error("a service of the local mesh failed", exc_info=error)


class BackgroundClient:
    """A connection on a thread of its own. It calls ``bind``, and again after each reconnect."""

    def __init__(
        self, name: str, dialer: Dialer, bind: Callable[[Connection], Awaitable[None]]
    ) -> None:
        self._name = name
        self._dialer = dialer
        self._bind = bind
        self._running: tuple[threading.Thread, EventLoop, asyncio.Task[None]] | None = None
        self._bound = threading.Event()

    @property
    def running(self) -> bool:
        return self._running is not None

    def start(self) -> None:
        """Return once ``bind`` has taken effect."""
        if self._running is None:
            loop = EventLoop()
            task = loop.create_task(self._serve())
            thread = threading.Thread(
                target=_run_loop, args=(loop, task), name=self._name, daemon=True
            )
            self._running = thread, loop, task
            thread.start()
        if not self._bound.wait(_TIMEOUT):
            raise CotalTimeoutError(f"{self._name} did not start")

    def stop(self) -> None:
        if self._running:
            thread, loop, task = self._running
            self._running = None
            loop.call_soon_threadsafe(task.cancel)
            thread.join(_TIMEOUT)

    async def _serve(self) -> None:
        while True:
            try:
                async with self._dialer.connect() as conn:
                    lost = Condition()
                    conn.on_close(lost.notify_all)
                    await self._bind(conn)
                    await conn.flush()
                    self._bound.set()
                    await lost.wait_for(lambda: conn.closed, math.inf)
            except CotalError:
                await asyncio.sleep(0.05)
            finally:
                self._bound.clear()


def _run_loop(loop: EventLoop, task: asyncio.Task[T]) -> None:
    with contextlib.closing(loop):
        with contextlib.suppress(asyncio.CancelledError):
            loop.run_until_complete(task)
        loop.run_until_complete(finish_other_tasks())
