"""The DM-only reader, which holds one DM at a time and leaves each verdict to the application.

A DM is *fenced* to the connection that delivered it: once that connection has closed, the DM is
not given to the handler, and a verdict on it raises ``NotConnectedError``.
"""

from __future__ import annotations

import asyncio
from time import monotonic

from cotal_sync._engine.context import Context
from cotal_sync._engine.ports import Failure, Handler
from cotal_sync._engine.receiving.attempts import (
    DeliveryAttempt,
    Dispatcher,
    HandlerPool,
    InboundMessage,
)
from cotal_sync._engine.receiving.dispatcher import lease_of
from cotal_sync._engine.receiving.dm_durable import DmDurable
from cotal_sync._engine.receiving.leases import Lease, nak_body
from cotal_sync._nats.connection import Connection
from cotal_sync._nats.frames import Metadata
from cotal_sync._nats.pull import Puller
from cotal_sync._nats.scope import Condition, best_effort
from cotal_sync._wire import extensions
from cotal_sync._wire.envelopes import open_envelope
from cotal_sync._wire.names import parse_subject
from cotal_sync.errors import (
    BadMessageError,
    CotalError,
    CustodyError,
    DmBindRefusedError,
    DmDurableMissingError,
)

_HEARTBEAT = 15
_FLUSH_WAIT = 1.0


class DmReader:
    """The DM-only reader's work, across its connections."""

    def __init__(self, ctx: Context, handler: Handler, settle_timeout: float) -> None:
        self.ctx = ctx
        self.settle_timeout = settle_timeout
        self.durable = DmDurable(ctx)
        self.pool = HandlerPool(handler, ctx.host.handler_queue(1))
        self.changed = Condition()
        #: Why the durable cannot be read over a connection that is otherwise well.
        self.failure: CotalError | None = None
        self._binding: ReaderBinding | None = None

    async def find_ack_wait(self, conn: Connection) -> float:
        try:
            return float((await self.durable.find(conn))["config"]["ack_wait"] / 1e9)
        except (DmDurableMissingError, DmBindRefusedError):
            raise
        except CotalError as error:
            raise self.durable.refusal(error) from None

    async def bind(self, conn: Connection) -> None:
        ack_wait = await self.find_ack_wait(conn)
        if not await self.wait_for_handler(self.settle_timeout):
            raise CustodyError(
                f"the handler from the last connection has run for over {self.settle_timeout:g} s, "
                "so reading cannot resume yet"
            )
        conn.on_close(self.changed.notify_all)
        self._binding = ReaderBinding(self, conn, ack_wait)
        self.failure = None

    def activate(self, conn: Connection) -> None:
        self.pull()

    async def wind_down(self, old: Connection, new: Connection, *, renewing: bool) -> None:
        binding = self._binding
        if binding is None:
            return
        binding.stop_pulling()
        binding.fenced = not renewing
        if renewing:
            # A renewal can afford to wait, so that the running handler can still acknowledge.
            await _flush(old)
            await self.changed.wait_for(
                lambda: not self.pool.attempts or old.closed, self.settle_timeout
            )
        await _flush(old)

    def give_up(self, error: CotalError) -> None:
        """Nothing waits for a connection here."""

    def pull(self) -> None:
        if self._binding and not (self.ctx.lifecycle.stop_requested or self.pool.attempts):
            self._binding.pull()

    def stop(self) -> None:
        if self._binding:
            self._binding.stop_pulling()

    async def wait_for_handler(self, timeout: float) -> bool:
        return await self.changed.wait_for(lambda: not self.pool.attempts, timeout)


async def _flush(conn: Connection) -> None:
    await best_effort(conn.flush(), monotonic() + _FLUSH_WAIT)


class ReaderBinding(Dispatcher):
    """The reader's work over one connection, and the dispatcher for the copies that came by it."""

    def __init__(self, reader: DmReader, conn: Connection, ack_wait: float) -> None:
        super().__init__(reader.ctx)
        self._reader = reader
        self.conn = conn
        self._ack_wait = ack_wait
        stream, name = reader.durable.stream, reader.durable.name
        self._puller = Puller(
            conn, stream, name, self._on_message, self._lost, _HEARTBEAT, brief=False
        )
        self._pulling = True
        self.fenced = False

    @property
    def is_reachable(self) -> bool:  # type: ignore[override]
        return not self.conn.closed

    @property
    def may_deliver(self) -> bool:  # type: ignore[override]
        return not (self.fenced or self._ctx.lifecycle.stop_requested or self.conn.closed)

    def pull(self) -> None:
        if self._pulling:
            self._puller.want(1)

    def stop_pulling(self) -> None:
        self._pulling = False
        self._puller.cancel()

    def complete(self, inbound: InboundMessage) -> None:
        self.conn.publish(lease_of(inbound).reply, b"+ACK")

    def _on_nak(self, attempt: DeliveryAttempt, delay: float) -> None:
        self.conn.publish(lease_of(attempt.inbound).reply, nak_body(delay))

    def working(self, attempt: DeliveryAttempt) -> None:
        if (lease := attempt.inbound.lease) and not (attempt.settled or lease.lost):
            self.conn.publish(lease.reply, b"+WPI")
            lease.expires_at = monotonic() + self._ack_wait

    def _on_failure(self, attempt: DeliveryAttempt, failure: Failure) -> None:
        """A ``with`` block has raised. The reader has no store and no backoff, so it just naks."""
        self._on_nak(attempt, 0)

    def finished(self, attempt: DeliveryAttempt, failure: Failure | None, seconds: float) -> None:
        """Here a handler that returns or raises gives no verdict."""
        self.take_back(attempt)

    def take_back(self, attempt: DeliveryAttempt) -> None:
        self._reader.pool.remove(attempt)
        self._reader.changed.notify_all()
        self._reader.pull()

    def _on_message(
        self, metadata: Metadata, subject: str, reply: str, headers: bytes, body: bytes
    ) -> None:
        if not self.may_deliver:
            return
        reader = self._reader
        try:
            envelope = open_envelope("dm", subject, headers, body)
            is_own = envelope["from"]["id"] == reader.ctx.identity.id
            if is_own and (returned := extensions.returned_dm(envelope)):
                envelope = returned.envelope
        except BadMessageError as error:
            self.conn.publish(reply, b"+TERM")
            address = parse_subject(subject)
            if address is None or address.kind == "dm":
                reader.ctx.reject(error)
            reader.pull()
            return
        is_probe = is_own and extensions.find_part(envelope, extensions.PROBE)
        if is_probe or (is_own and extensions.is_barrier(envelope)):
            self.conn.publish(reply, b"+ACK")  # A probe's ack has its sender return its unread DMs.
            reader.pull()
            return
        lease = Lease(metadata, reply, self._ack_wait)
        inbound = InboundMessage("dm", envelope, None, len(body), lease)
        reader.pool.submit(DeliveryAttempt(inbound, self, reader.pool))

    def _lost(self, _: CotalError) -> None:
        self.conn.scope.spawn(self._bind_again())

    async def _bind_again(self) -> None:
        reader = self._reader
        while self._pulling:
            await asyncio.sleep(1 if reader.failure else 0.1)
            try:
                self._ack_wait = await reader.find_ack_wait(self.conn)
            except CotalError as error:
                if not reader.failure:
                    reader.ctx.warning(error)
                reader.failure = error
            else:
                reader.failure = None
                reader.pull()
                return
