"""SIGTERM and SIGINT as a request to stop."""

from __future__ import annotations

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator

_NUMBERS = (signal.SIGTERM, signal.SIGINT)


@contextlib.contextmanager
def on_first_signal(react: Callable[[], None]) -> Iterator[None]:
    """Only the first signal is ours, so that a second one can end a stop that drags on.

    ``react`` may interrupt any code, gevent's hub included, so it must not wait.
    On any thread but the main one this does nothing: the signals belong to somebody else.
    """
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before = {number: signal.getsignal(number) for number in _NUMBERS}

    def restore() -> None:
        for number, handler in before.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def handle(*_: object) -> None:
        restore()
        react()

    try:
        for number in _NUMBERS:
            signal.signal(number, handle)
        yield
    finally:
        restore()
