"""Connections of a local mesh's own, for setting it up and for the services that it runs."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TypeVar

from msgspec import Struct

from cotal_sync._nats.client import BrokerLogin, Server, Socket
from cotal_sync._nats.connection import Connection
from cotal_sync._runtime.eventloop import EventLoop, finish_other_tasks
from cotal_sync.errors import BrokerUnreachableError, CotalError, CotalTimeoutError

T = TypeVar("T")

_TIMEOUT = 30.0
_NODE_TIMEOUT = 5.0
_log = logging.getLogger("cotal_sync.testing")


class Dialer(Struct, frozen=True):
    """The opener of connections to one broker, with one login."""

    url: str
    login: BrokerLogin
    #: The other nodes of its cluster, which are tried in order if it is down.
    others: tuple[str, ...] = ()

    async def connect(self) -> Connection:
        socket = Socket(Server(self.url), self.login)
        try:
            await socket.open(_NODE_TIMEOUT if self.others else _TIMEOUT)
        except BrokerUnreachableError:
            if not self.others:
                raise
            return await Dialer(self.others[0], self.login, self.others[1:]).connect()
        return Connection(socket, "_INBOX", _report)

    def run(self, work: Callable[[Connection], Awaitable[T]]) -> T:
        """Do one job on a new connection and thread, since this thread may have a running loop."""

        async def job() -> T:
            with contextlib.closing(await self.connect()) as conn:
                return await work(conn)

        loop = EventLoop()
        task = loop.create_task(job())
        with ThreadPoolExecutor(1) as thread:
            thread.submit(_run_loop, loop, task).result()
        return task.result()


def _report(error: BaseException) -> None:
    if not isinstance(error, CotalError):
        _log.error("a service of the local mesh failed", exc_info=error)


class BackgroundClient:
    """A connection on a thread of its own. It calls ``bind``, and again after each reconnect."""

    def __init__(
        self, name: str, dialer: Dialer, bind: Callable[[Connection], Awaitable[None]]
    ) -> None:
        self._name = f"local-mesh-{name}"
        self._dialer = dialer
        self._bind = bind
        self._bound = threading.Event()
        #: The thread, unless the client is stopped.
        self.thread: threading.Thread | None = None

    def start(self) -> None:
        """Return once ``bind`` has taken effect."""
        if self.thread is None:
            self._loop = EventLoop()
            self._task = self._loop.create_task(self._serve())
            run = partial(_run_loop, self._loop, self._task)
            self.thread = threading.Thread(target=run, name=self._name, daemon=True)
            self.thread.start()
        if not self._bound.wait(_TIMEOUT):
            raise CotalTimeoutError(f"{self._name} did not start")

    def stop(self) -> None:
        thread, self.thread = self.thread, None
        if thread:
            self._loop.call_soon_threadsafe(self._task.cancel)
            thread.join(_TIMEOUT)

    def publish(self, subject: str, body: bytes) -> None:
        """Publish from any thread. As on a real link, what is sent while it is down is lost."""
        with contextlib.suppress(RuntimeError):  # The client has stopped, and its loop is closed.
            self._loop.call_soon_threadsafe(self._conn.publish, subject, body)

    async def _serve(self) -> None:
        while True:
            try:
                with contextlib.closing(await self._dialer.connect()) as self._conn:
                    lost = asyncio.Event()
                    self._conn.on_close(lost.set)
                    await self._bind(self._conn)
                    await self._conn.flush()
                    self._bound.set()
                    await lost.wait()
            except CotalError:
                await asyncio.sleep(0.05)
            finally:
                self._bound.clear()


def _run_loop(loop: EventLoop, task: asyncio.Task[T]) -> None:
    with contextlib.closing(loop):
        try:
            with contextlib.suppress(asyncio.CancelledError):
                loop.run_until_complete(task)
        finally:
            loop.run_until_complete(finish_other_tasks())  # Let them finish closing sockets.
