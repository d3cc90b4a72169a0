"""The DM-only reader: one copy at a time, settled by hand, and fenced to its own connection."""

from __future__ import annotations

import asyncio
import contextlib
from time import monotonic

from cotal_sync._mesh.context import Context
from cotal_sync._mesh.dm_durable import DmDurable
from cotal_sync._mesh.leases import Copy, nak_body
from cotal_sync._mesh.offers import Item, Offer, Station
from cotal_sync._mesh.ports import Handler
from cotal_sync._transport.connection import Connection
from cotal_sync._transport.frames import Stamp
from cotal_sync._transport.pull import Puller
from cotal_sync._transport.scope import Pulse, within
from cotal_sync._wire.checks import open_envelope
from cotal_sync._wire.space import parse_subject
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
    def __init__(self, ctx: Context, handler: Handler, settle_timeout: float) -> None:
        self.ctx, self.settle_timeout = ctx, settle_timeout
        self.durable = DmDurable(ctx)
        self.station = Station(handler, ctx.host.handler_queue(1))
        self.changed = Pulse()
        self.stopped = False
        #: Why the durable cannot be read over a connection that is otherwise well.
        self.failure: CotalError | None = None
        self._shift: Shift | None = None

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
        conn.on_close(self.changed.fire)
        self._shift, self.failure = Shift(self, conn, ack_wait), None

    def activate(self, conn: Connection) -> None:
        self.pull()

    async def hand_over(self, old: Connection, new: Connection, *, renewing: bool) -> None:
        shift = self._shift
        if shift is None:
            return
        shift.stop_pulling()
        shift.fenced = not renewing
        if renewing:
            # A renewal can afford to wait, so that the running handler can still acknowledge.
            await _flush(old)
            await self.changed.until(
                lambda: not self.station.offers or old.closed, self.settle_timeout
            )
        await _flush(old)

    def give_up(self, error: CotalError) -> None:
        """Nothing waits for a connection here."""

    def pull(self) -> None:
        if self._shift and not (self.stopped or self.station.offers):
            self._shift.pull()

    def stop(self) -> None:
        self.stopped = True
        if self._shift:
            self._shift.stop_pulling()

    async def wait_for_handler(self, timeout: float) -> bool:
        return await self.changed.until(lambda: not self.station.offers, timeout)


async def _flush(conn: Connection) -> None:
    with contextlib.suppress(CotalError):
        await within(_FLUSH_WAIT, conn.flush(), "the flush")


class Shift:
    """The reader's work over one connection, and the desk for the copies that came by it."""

    def __init__(self, reader: DmReader, conn: Connection, ack_wait: float) -> None:
        self._reader, self.conn, self._ack_wait = reader, conn, ack_wait
        durable = reader.durable
        self._puller = Puller(
            conn, durable.stream, durable.name, self._on_copy, self._lost, _HEARTBEAT
        )
        self._pulling = True
        self.fenced = False

    @property
    def may_deliver(self) -> bool:
        return not (self.fenced or self._reader.stopped or self.conn.closed)

    def pull(self) -> None:
        if self._pulling:
            self._puller.want(1)

    def stop_pulling(self) -> None:
        self._pulling = False
        self._puller.cancel()

    def ack(self, offer: Offer) -> None:
        self._settle(offer, b"+ACK")

    def nak(self, offer: Offer, delay: float) -> None:
        self._settle(offer, nak_body(delay))

    def working(self, offer: Offer) -> None:
        if (copy := offer.item.copy) and not (offer.settled or copy.lost):
            self.conn.publish(copy.reply, b"+WPI")
            copy.expires_at = monotonic() + self._ack_wait

    def finished(self, offer: Offer, error: BaseException | None, seconds: float) -> None:
        if error is not None:
            self._reader.ctx.error(error)
        self.take_back(offer)

    def take_back(self, offer: Offer) -> None:
        self._reader.station.remove(offer)
        self._reader.changed.fire()
        self._reader.pull()

    def _settle(self, offer: Offer, verdict: bytes) -> None:
        if offer.item.copy and not offer.settled:
            offer.settled = True
            self.conn.publish(offer.item.copy.reply, verdict)

    def _on_copy(self, stamp: Stamp, subject: str, reply: str, headers: bytes, body: bytes) -> None:
        if not self.may_deliver:
            return
        reader = self._reader
        try:
            envelope = open_envelope("dm", subject, headers, body)
        except BadMessageError as error:
            self.conn.publish(reply, b"+TERM")
            address = parse_subject(subject)
            if address is None or address.kind == "dm":
                reader.ctx.reject(error)
            reader.pull()
            return
        item = Item("dm", envelope, None, len(body), Copy(stamp, reply, self._ack_wait))
        offer = Offer(item, self, reader.station)
        reader.station.add(offer)
        reader.station.submit(offer)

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
