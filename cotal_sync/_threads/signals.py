"""SIGTERM and SIGINT as a request to stop."""

from __future__ import annotations

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator

from cotal_sync._threads import process

_NUMBERS = (signal.SIGTERM, signal.SIGINT)


class _EarlierHandlers:
    def __init__(self) -> None:
        self._handlers = {number: signal.getsignal(number) for number in _NUMBERS}
        process.reset_on_fork(self)

    def restore(self) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
        self._handlers = {}

    def _after_fork(self) -> None:
        # A child has nothing of ours to stop, and would swallow its parent's terminate().
        self.restore()


@contextlib.contextmanager
def on_first_signal(react: Callable[[], None]) -> Iterator[None]:
    """Only the first signal is ours, so that a second one can end a stop that drags on.

    ``react`` may interrupt any code, gevent's hub included, so it must not wait.
    On any thread but the main one this does nothing: the signals belong to somebody else.
    """
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    earlier = _EarlierHandlers()

    def handle(*_: object) -> None:
        earlier.restore()
        react()

    try:
        for number in _NUMBERS:
            signal.signal(number, handle)
        yield
    finally:
        earlier.restore()
