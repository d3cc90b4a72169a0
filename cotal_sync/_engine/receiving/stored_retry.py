"""One more attempt at a message from the failed list, which the broker no longer has."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from cotal_sync._engine.context import Context
from cotal_sync._engine.ports import Failure, Handler
from cotal_sync._engine.receiving.attempts import (
    DeliveryAttempt,
    Dispatcher,
    HandlerPool,
    InboundMessage,
)
from cotal_sync._nats.scope import Condition, Timer

_HANDED_BACK = Failure("the handler handed it back with nak()", "")
_NOT_RUN = Failure("the handler was removed, or the endpoint stopped, before it ran", "")


class RetryFromStore(Dispatcher):
    """The dispatcher of a single attempt, whose ``failure`` then tells how it went."""

    def __init__(
        self, ctx: Context, inbound: InboundMessage, handler: Handler, number: int
    ) -> None:
        super().__init__(ctx)
        self.handler = handler
        self.attempt = DeliveryAttempt(
            inbound, self, None, failures=number - 1, number=number, own_handler=handler
        )
        self._ended = False
        self._changed = Condition()
        self._renewal: Timer | None = None

    def keep_claim(self, renew: Callable[[], None]) -> None:
        """Have ``renew`` called off the loop, well within each ack wait, until the attempt ends."""
        ctx = self._ctx
        self._renewal = ctx.scope.every(ctx.settings.ack_wait / 4, partial(ctx.host.offload, renew))

    def finish_unattended(self, record: Callable[[Failure | None], None]) -> None:
        """The caller has stopped waiting, so have the outcome given to ``record``, off the loop."""
        if self.attempt.pool is None:
            self.take_back(self.attempt)
        self._ctx.scope.spawn(self._record_at_end(record))

    async def _record_at_end(self, record: Callable[[Failure | None], None]) -> None:
        await self.wait()
        await self._ctx.host.offload(partial(record, self.attempt.failure))

    async def run_on(self, pool: HandlerPool) -> None:
        self.attempt.pool = pool
        pool.submit(self.attempt)
        await self.wait()

    async def wait(self) -> None:
        await self._changed.wait_for(lambda: self._ended)

    def finished(self, attempt: DeliveryAttempt, failure: Failure | None, seconds: float) -> None:
        super().finished(attempt, failure, seconds)
        self._end()

    def _on_nak(self, attempt: DeliveryAttempt, delay: float) -> None:
        attempt.failure = _HANDED_BACK

    def take_back(self, attempt: DeliveryAttempt) -> None:
        self.fail(attempt, _NOT_RUN)
        self._end()

    def _end(self) -> None:
        self._ended = True
        if self._renewal:
            self._renewal.cancel()
        self._changed.notify_all()
