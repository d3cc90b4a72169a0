"""Moves messages that have failed for good to the store's failed list, many to a commit."""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import Callable
from functools import partial
from itertools import islice

from cotal_sync._engine.context import Context
from cotal_sync._engine.receiving.attempts import DeliveryAttempt
from cotal_sync._rules.backoff import retry_delay
from cotal_sync._wire.names import quoted
from cotal_sync.errors import CotalError
from cotal_sync.types import FailureReason

_BATCH = 500
# After a commit, fewer attempts than this wait a moment for others to share the next one.
_SMALL_BATCH = 50
_LINGER = 0.03
_LONGEST_RETRY = 2.0
_WHY: dict[FailureReason, str] = {
    "max-attempts": "",
    "not-retried": ", since retry_on does not cover its error",
    "rejected": ", since its handler called fail()",
    "crashed": ", since its last attempt never ended",
    "reply-loop": ", since two handlers keep replying to each other",
    "stopped": ", since the endpoint stopped and no other process would get it",
}


class SetAsideQueue:
    """The failed attempts whose messages are on their way to the store.

    ``on_saved`` is called for each once it is committed. Until then its message stays held.
    """

    def __init__(self, ctx: Context, on_saved: Callable[[DeliveryAttempt], None]) -> None:
        self._ctx = ctx
        self._on_saved = on_saved
        self.attempts: deque[DeliveryAttempt] = deque()
        self.bytes = 0
        #: Why the last commit failed, until one works.
        self.failure: CotalError | None = None
        self._saver: asyncio.Task[None] | None = None

    @property
    def saving(self) -> bool:
        """Whether a commit is under way, and the store is working."""
        return bool(self.attempts) and self.failure is None

    def add(self, attempt: DeliveryAttempt, reason: FailureReason) -> None:
        attempt.reason = reason
        if self._saver is None or self._saver.done():
            self._saver = self._ctx.scope.spawn(self._save_all())
        self.attempts.append(attempt)
        self.bytes += attempt.inbound.size

    async def _save_all(self) -> None:
        host = self._ctx.host
        failures = 0
        while self.attempts:
            batch = list(islice(self.attempts, _BATCH))
            try:
                await host.offload(partial(host.store.set_aside, batch))
            except CotalError as error:
                if self.failure is None:
                    self._ctx.error(error)
                self.failure = error
                failures += 1
                await asyncio.sleep(min(_LONGEST_RETRY, retry_delay(failures)))
                continue
            self.failure = None
            failures = 0
            for attempt in batch:
                self.attempts.popleft()
                self.bytes -= attempt.inbound.size
                self._on_saved(attempt)
                self._report(attempt)
            if len(self.attempts) < _SMALL_BATCH:
                await asyncio.sleep(_LINGER)

    def _report(self, attempt: DeliveryAttempt) -> None:
        assert attempt.reason
        counts = self._ctx.counts
        counts["given_up"] += 1
        if attempt.reason == "rejected":
            return  # The application's own decision is no fault.
        message_id = attempt.inbound.envelope["id"]
        what = "turn" if attempt.inbound.kind == "turn" else "message"
        attempts = "1 attempt" if attempt.number == 1 else f"{attempt.number} attempts"
        self._ctx.warn(
            "max-attempts",
            f"{what} {quoted(message_id)} went to the failed list after {attempts}"
            f"{_WHY[attempt.reason]} ({counts['given_up']} failed so far); see failed()",
            message_id=message_id,
        )
