"""One slow call on a thread of its own."""

from __future__ import annotations

import threading
from collections.abc import Callable
from time import monotonic
from typing import Generic, TypeVar

from cotal_sync._threads.waiting import Latch, Waiter

T = TypeVar("T")


class Errand(Generic[T]):
    """Runs code that knows nothing of deadlines on a thread, so that callers can keep theirs."""

    def __init__(self, function: Callable[[], T]) -> None:
        self.began = monotonic()
        self.done = Latch()
        self._outcome: Waiter[T] = Waiter()
        threading.Thread(
            target=self._run, args=(function,), name="cotal-helper", daemon=True
        ).start()

    def result(self) -> T:
        return self._outcome.result()

    def _run(self, function: Callable[[], T]) -> None:
        try:
            self._outcome.succeed(function())
        except BaseException as error:
            self._outcome.fail(error)
        self.done.set()
