"""The progress of one delivery, gathered so that a stream of tokens costs few messages."""

from __future__ import annotations

import threading
from collections.abc import Callable
from time import monotonic
from typing import Any

from cotal_sync.errors import CotalError, SendTimeoutError

#: Seconds for which a report waits for others to share its message.
_GATHERING = 0.2
#: The most characters that are gathered, which is far below any broker's limit on a message.
_MAX_GATHERED = 32_000


class ProgressStream:
    """A queue of progress reports, which are sent in order and several to a message.

    ``send`` takes a message's parts, and a deadline or None for the default.
    """

    def __init__(self, send: Callable[[list[Any], float | None], object]) -> None:
        self._send = send
        self._parts: list[Any] = []
        self._size = 0
        self._timer: threading.Timer | None = None
        #: Held to change the fields above, and never while waiting.
        self._lock = threading.Lock()
        #: Held during a send, so that messages leave in order.
        self._sending = threading.Lock()
        #: Why a send failed, until ``add`` has raised it.
        self._error: CotalError | None = None

    def add(self, parts: list[Any], size: int, deadline: float, *, at_once: bool) -> None:
        """Queue a report of ``size`` characters. A large report is sent at once in any case."""
        at_once = at_once or size > _MAX_GATHERED
        if self._size + size > _MAX_GATHERED:
            self.flush(deadline)
        with self._lock:
            self._parts += parts
            self._size += size
            if not (at_once or self._timer):
                self._timer = threading.Timer(_GATHERING, self.flush)
                self._timer.daemon = True
                self._timer.start()
        if at_once:
            self.flush(deadline)
        error, self._error = self._error, None
        if error:
            raise error

    def flush(self, deadline: float | None = None) -> None:
        """Send what is queued. A failure is kept for the next ``add`` to raise."""
        wait = -1 if deadline is None else max(0, deadline - monotonic())
        if not self._sending.acquire(timeout=min(wait, threading.TIMEOUT_MAX)):
            self._error = SendTimeoutError("the send timed out behind earlier progress")
            return
        try:
            with self._lock:
                parts, self._parts = self._parts, []
                self._size = 0
                if self._timer:
                    self._timer.cancel()
                    self._timer = None
            if parts:
                self._send(parts, deadline)
        except CotalError as error:
            self._error = error
        finally:
            self._sending.release()
