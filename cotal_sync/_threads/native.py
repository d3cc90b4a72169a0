"""The one place that knows whether gevent has turned threads into greenlets.

Under gevent the loop still gets a real thread, or the application could run no loop of its
own and Django would take every view for async code. Users' code still runs in greenlets.
gevent may patch after we are imported (gunicorn's ``--preload``), so we ask every time.
"""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable
from importlib import import_module
from typing import Any, Protocol

from cotal_sync.errors import UsageError


def unpatched(module: str, name: str) -> Any:
    monkey = sys.modules.get("gevent.monkey")
    return monkey.get_original(module, name) if monkey else getattr(import_module(module), name)


def is_green() -> bool:
    monkey = sys.modules.get("gevent.monkey")
    return monkey is not None and bool(monkey.is_module_patched("threading"))


#: A lock that works between real threads. Never wait or switch greenlets while holding one.
new_lock: Callable[[], threading.Lock] = unpatched("_thread", "allocate_lock")
new_rlock: Callable[[], threading.RLock] = unpatched("_thread", "RLock")


class Gate(Protocol):
    """Closed when made. Its maker waits at it, and any thread opens it, once."""

    def acquire(self, blocking: bool, timeout: float, /) -> bool: ...

    def release(self) -> None: ...


class _GreenGate:
    def __init__(self) -> None:
        self._hub = import_module("gevent").get_hub()
        self._opened = import_module("gevent.event").Event()

    def acquire(self, blocking: bool, timeout: float, /) -> bool:
        return bool(self._opened.wait(timeout))

    def release(self) -> None:
        self._hub.loop.run_callback_threadsafe(self._opened.set)


def new_gate() -> Gate:
    if is_green():
        return _GreenGate()
    gate = new_lock()
    gate.acquire()
    return gate


class Home:
    """The application's side of the process, as seen from the thread that made this."""

    def __init__(self) -> None:
        self._gevent = import_module("gevent") if is_green() else None
        self._hub = self._gevent.get_hub() if self._gevent else None

    def run(self, function: Callable[..., object], *args: Any) -> None:
        """Run a short step that touches ``threading`` objects, which gevent ties to a hub."""
        if self._gevent and self._hub is not None:
            self._hub.loop.run_callback_threadsafe(self._gevent.spawn, function, *args)
        else:
            function(*args)


def start_real_thread(name: str, target: Callable[[], None]) -> threading.Thread | None:
    """Start an OS thread. It is a daemon, since a program that forgets stop() must still exit."""
    uwsgi = sys.modules.get("uwsgi")
    if uwsgi is not None and hasattr(uwsgi, "opt") and not getattr(uwsgi, "has_threads", False):
        raise UsageError("uWSGI is running without threads; start it with enable-threads = true")
    if is_green():
        unpatched("_thread", "start_new_thread")(target, ())
        return None
    thread = threading.Thread(target=target, name=name, daemon=True)
    thread.start()
    return thread
