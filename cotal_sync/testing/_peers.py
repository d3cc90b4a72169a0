"""A peer for tests, which records its messages and answers them from a script."""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

from cotal_sync._arguments import (
    MAX_SECONDS,
    check_count,
    check_function,
    check_seconds,
    check_timeout,
)
from cotal_sync._wire import names
from cotal_sync.delivery import Delivery
from cotal_sync.endpoint import CotalEndpoint
from cotal_sync.errors import CotalTimeoutError

Answer = str | dict[str, Any] | list[Any] | Exception | Callable[[Delivery], Any] | None

_STOP_CHECK_INTERVAL = 0.02


class Recorder:
    """A peer in a test, which keeps every message that reaches it."""

    def __init__(self, endpoint: CotalEndpoint) -> None:
        self.endpoint = endpoint
        self.name = endpoint.card.name
        self._received: list[Delivery] = []
        self._arrival = threading.Condition()

    @property
    def id(self) -> str:
        """The peer's address."""
        return self.endpoint.id

    @property
    def received(self) -> list[Delivery]:
        """Everything that has reached this peer, oldest first."""
        return list(self._received)

    @property
    def texts(self) -> list[str]:
        """The text of each of ``received``."""
        return [delivery.text for delivery in self.received]

    def wait(self, count: int = 1, timeout: float | None = 10) -> list[Delivery]:
        """Wait until enough messages have reached this peer.

        Args:
            count: How many messages to wait for, in all.
            timeout: Seconds to wait.

        Returns:
            ``received``.

        Raises:
            CotalTimeoutError: Fewer arrived in time.
        """
        count = check_count(count, "count")
        timeout = 10 if timeout is None else min(check_timeout(timeout), MAX_SECONDS)
        with self._arrival:
            if not self._arrival.wait_for(lambda: len(self._received) >= count, timeout):
                raise CotalTimeoutError(
                    f"{self.name} received {len(self._received)} of {count} message(s) in "
                    f"{timeout:g} s; the last were {self.texts[-5:]}"
                )
        return self.received

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name!r}, {len(self._received)} received>"

    def _record(self, delivery: Delivery) -> None:
        with self._arrival:
            self._received.append(delivery)
            self._arrival.notify_all()


class ScriptedPeer(Recorder):
    """A peer made by ``LocalMesh.peer``. Its ``endpoint`` can send, ask and set a status."""

    def __init__(
        self,
        endpoint: CotalEndpoint,
        answer: Answer,
        channels: Iterable[str],
        progress: Iterable[str],
        delay: float,
    ) -> None:
        super().__init__(endpoint)
        self._progress = names.check_texts(progress, "progress")
        self._delay = check_seconds(delay, "delay")
        if callable(answer):
            check_function(answer, "answer")
        self._script = deque(answer) if isinstance(answer, list) else answer
        # One attempt, since a retry would be recorded again and would use up another answer.
        endpoint.on_dm(self._answer, max_attempts=1)
        if endpoint.card.role:
            endpoint.on_task(self._answer, max_attempts=1)
        for channel in names.check_texts(channels, "channels"):
            endpoint.on_channel(channel, self._record)
        endpoint.start()

    def _answer(self, delivery: Delivery) -> None:
        self._record(delivery)
        for text in self._progress:
            delivery.progress(text)
        deadline = time.monotonic() + self._delay
        while (left := deadline - time.monotonic()) > 0:
            if delivery.stopping:
                delivery.nak()
                return
            time.sleep(min(left, _STOP_CHECK_INTERVAL))
        answer = self._next_answer(delivery)
        if isinstance(answer, str):
            delivery.reply(answer)
        elif isinstance(answer, Exception):
            delivery.fail(str(answer) or type(answer).__name__)
        elif answer is not None:
            delivery.reply(data=answer)

    def _next_answer(self, delivery: Delivery) -> Any:
        if callable(self._script):
            return self._script(delivery)
        if not isinstance(self._script, deque):
            return self._script
        if not self._script:
            raise AssertionError(f"{self.name} has no answer left for {delivery!r}")
        return self._script.popleft()
