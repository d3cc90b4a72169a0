"""An asyncio loop that is safe to fork under and to run beside gevent."""

from __future__ import annotations

import asyncio
import contextlib

# The codecs of host names, which would otherwise be imported where a fork could interrupt.
import encodings.idna
import encodings.punycode  # noqa: F401
import os
import selectors
import ssl
import weakref
from collections import deque
from collections.abc import Callable
from select import POLLIN
from time import monotonic
from typing import Any

from cotal_sync._runtime.fork_gate import BRIEFLY, delay_forks, unpatched
from cotal_sync._runtime.threads import start_real_thread

_WIND_DOWN = 0.5
_LONGEST_POLL = 3600.0
_run_asyncio_turn = asyncio.BaseEventLoop._run_once  # type: ignore[attr-defined]


def _other_tasks() -> set[asyncio.Task[Any]]:
    return asyncio.all_tasks() - {asyncio.current_task()}


async def finish_other_tasks() -> None:
    """Leave the running loop with no task, so that closing it strands no socket."""
    # What is left is closing a socket whose dial was cut short, and gets time to finish.
    deadline = monotonic() + _WIND_DOWN
    while (leftovers := _other_tasks()) and monotonic() < deadline:
        await asyncio.wait(leftovers, timeout=deadline - monotonic())
    # Turns are counted here, since a busy machine can use up any time without giving us one.
    for _ in range(50):
        if not (leftovers := _other_tasks()):
            break
        for task in leftovers:
            task.cancel()
        await asyncio.wait(leftovers, timeout=0.01)


class _ForkSafeTls:
    """An ``SSLObject`` whose calls into OpenSSL delay forks."""

    def __init__(self, inner: ssl.SSLObject) -> None:
        self._inner = inner
        for name in ("do_handshake", "read", "write", "unwrap"):
            setattr(self, name, delay_forks()(getattr(inner, name)))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)


def _fork_safe(context: ssl.SSLContext) -> ssl.SSLContext:
    """A context that makes this one's connections, each as a ``_ForkSafeTls``.

    It is a new one also because asyncio refuses a context from before gevent replaced the class.
    """

    def wrap_bio(*args: Any, **options: Any) -> Any:
        with delay_forks():
            return _ForkSafeTls(context.wrap_bio(*args, **options))

    with delay_forks():
        outer = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    outer.wrap_bio = wrap_bio  # type: ignore[method-assign]
    return outer


class _Selector(selectors.PollSelector):
    """A ``poll`` selector, because a child shares an ``epoll`` set with its parent."""

    def __init__(self) -> None:
        self._selector_cls = unpatched("select", "poll")
        self.inodes: dict[int, int] = {}
        super().__init__()

    def register(self, fileobj: Any, events: int, data: Any = None) -> selectors.SelectorKey:
        key = super().register(fileobj, events, data)
        self.inodes[key.fd] = os.fstat(key.fd).st_ino
        return key

    def unregister(self, fileobj: Any) -> selectors.SelectorKey:
        key = super().unregister(fileobj)
        self.inodes.pop(key.fd, None)
        return key


class EventLoop(asyncio.SelectorEventLoop):
    """An asyncio loop that is safe to fork under and to run beside gevent."""

    # asyncio's private attributes. CI runs the oldest and the newest supported Python.
    _ready: deque[asyncio.Handle]
    _scheduled: list[asyncio.TimerHandle]
    _stopping: bool

    def __init__(self) -> None:
        selector: Any = _Selector()
        self._poll = selector._selector.poll
        self._keys: dict[int, selectors.SelectorKey] = selector._fd_to_key
        self._inodes = selector.inodes
        self._dialled: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self._last_calls: list[Callable[[], object]] = []
        #: Runs a function once this turn's callbacks are through, before the next poll.
        #: The newest runs first, so that an ack and the pull that follows it share a write.
        #: ``call_soon`` would cost another turn, with a system call that gives up the GIL.
        self.call_last = self._last_calls.append
        super().__init__(selector)

    def _run_once(self) -> None:
        if self._ready or self._stopping or not self._run_readers():
            _run_asyncio_turn(self)
        while self._last_calls:
            try:
                self._last_calls.pop()()
            except Exception as error:
                self.call_exception_handler({"message": "a callback failed", "exception": error})

    def _run_readers(self) -> bool:
        """Wait for sockets to be readable, and read them. False if anything else is due.

        Nearly every turn is of this kind, and it needs none of asyncio's bookkeeping.
        """
        wait = self._scheduled[0].when() - monotonic() if self._scheduled else _LONGEST_POLL
        if wait <= 0:
            return False
        ready = self._poll(1000 * min(wait, _LONGEST_POLL))
        for _, events in ready:
            if events != POLLIN:
                return False  # The next poll reports the same again.
        for fd, _ in ready:
            # An earlier reader may have removed this one.
            if (key := self._keys.get(fd)) and (reader := key.data[0]):
                reader._run()
        return True

    def time(self) -> float:
        # freezegun spares a clock by the module that reads it, and it is told to spare ours.
        return monotonic()

    async def sock_connect(self, sock: Any, address: Any) -> None:
        # Between connecting and reading, the selector does not know of a socket.
        self._dialled[sock] = os.fstat(sock.fileno()).st_ino
        await super().sock_connect(sock, address)

    async def start_tls(
        self, transport: Any, protocol: Any, sslcontext: Any, **options: Any
    ) -> Any:
        return await super().start_tls(transport, protocol, _fork_safe(sslcontext), **options)

    def _make_ssl_transport(
        self, sock: Any, protocol: Any, sslcontext: Any, *args: Any, **options: Any
    ) -> Any:
        """asyncio's other way to TLS, which a websocket takes."""
        make = super()._make_ssl_transport  # type: ignore[misc]
        return make(sock, protocol, _fork_safe(sslcontext), *args, **options)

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

        Otherwise a child would keep a dead parent's connection open. The numbers stay taken,
        since inherited objects refer to them, and one that has been reused is left alone.
        """
        null = os.open(os.devnull, os.O_RDWR)
        dialled = {sock.fileno(): inode for sock, inode in self._dialled.items()}
        for fd, inode in (dialled | self._inodes).items():
            with contextlib.suppress(OSError):
                if os.fstat(fd).st_ino == inode:
                    os.dup2(null, fd, inheritable=False)
        os.close(null)
