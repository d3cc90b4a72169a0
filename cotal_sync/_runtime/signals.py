"""SIGTERM and SIGINT as a request to stop."""

from __future__ import annotations

import contextlib
import os
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any

_NUMBERS = (signal.SIGTERM, signal.SIGINT)

#: The application's signal handlers, while ours are installed.
_earlier: dict[signal.Signals, Any] = {}
_forking = threading.local()


@contextlib.contextmanager
def on_first_signal(react: Callable[[], None]) -> Iterator[None]:
    """Call ``react`` at the first signal only, so that a second one can end a slow stop.

    ``react`` may interrupt any code, gevent's hub included, so it must neither wait nor raise.
    On any thread but the main one this does nothing: the signals belong to somebody else.
    """
    if threading.current_thread() is not threading.main_thread():
        yield
        return

    def handle(*_: object) -> None:
        _restore()
        react()

    _earlier.update({number: signal.getsignal(number) for number in _NUMBERS})
    try:
        for number in _NUMBERS:
            signal.signal(number, handle)
        yield
    finally:
        _give_back()


def _restore() -> None:
    for number, handler in _earlier.items():
        signal.signal(number, signal.SIG_DFL if handler is None else handler)


def _give_back() -> None:
    _restore()
    _earlier.clear()


def _block_for_fork() -> None:
    """Block signals during a fork, or our handler would swallow a child's early SIGTERM."""
    if _earlier:
        _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, _NUMBERS)


def _unblock() -> None:
    if (mask := vars(_forking).pop("mask", None)) is not None:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


# process.reset_on_fork() will not do here, since it may run long after a fork, and on any thread.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_give_back)
    os.register_at_fork(before=_block_for_fork, after_in_parent=_unblock, after_in_child=_unblock)
