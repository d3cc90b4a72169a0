"""The copies that we hold from one consumer: renews their ack wait, and settles them."""

from __future__ import annotations

import asyncio
import math
from collections import deque
from time import monotonic

from cotal_sync._mesh.context import Context
from cotal_sync._mesh.ports import DEFAULT_MAX_HOLD
from cotal_sync._transport.connection import Connection
from cotal_sync._transport.frames import Stamp
from cotal_sync._transport.scope import Alarm
from cotal_sync._wire.streams import nanos

_REMEMBERED_ACKS = 1024


def nak_body(delay: float) -> bytes:
    return b'-NAK {"delay":%d}' % nanos(delay) if delay else b"-NAK"


class Copy:
    """One delivery of a stored message, which is ours until ``expires_at`` unless renewed."""

    __slots__ = ("stamp", "reply", "ack_wait", "received_at", "expires_at", "max_hold")

    def __init__(self, stamp: Stamp, reply: str, ack_wait: float) -> None:
        self.stamp, self.reply, self.ack_wait = stamp, reply, ack_wait
        self.received_at = now = monotonic()
        self.expires_at = now + ack_wait
        self.max_hold = DEFAULT_MAX_HOLD

    @property
    def lost(self) -> bool:
        """Whether the broker may have given the message to somebody else."""
        return monotonic() >= self.expires_at

    @property
    def overheld(self) -> bool:
        return monotonic() - self.received_at >= self.max_hold


class Leases:
    """Settling works across reconnects: it waits for the next connection if it must."""

    def __init__(self, ctx: Context) -> None:
        self._ctx = ctx
        self.ack_wait = ctx.settings.ack_wait
        self.held: set[Copy] = set()
        #: Verdicts that wait for a connection, each with the time until which it may be sent.
        self.unsent: list[tuple[str, bytes, float]] = []
        self._sent_acks: deque[str] = deque(maxlen=_REMEMBERED_ACKS)
        self._conn: Connection | None = None
        self._renewal = Alarm(ctx.scope, self._renew_all)

    def attach(self, conn: Connection, unacknowledged: int) -> None:
        if conn is self._conn:
            return
        self._conn = conn
        if unacknowledged > len(self.held) + len(self.unsent):
            # The last acks may have gone down with the old connection. Repeating one is harmless.
            self.unsent += [(reply, b"+ACK", math.inf) for reply in self._sent_acks]
        for reply, verdict, until in self.unsent:
            if monotonic() < until:
                conn.publish(reply, verdict)
        self.unsent.clear()
        self._renew_all()

    def detach(self) -> None:
        self._conn = None

    def void(self) -> None:
        """The consumer was made anew, so an old ack could settle some other message."""
        for copy in list(self.held):
            self.forget(copy)
        self.unsent.clear()
        self._sent_acks.clear()

    def hold(self, copy: Copy) -> None:
        self.held.add(copy)
        self._renewal.at(copy.received_at + self.ack_wait / 4)

    def forget(self, copy: Copy) -> None:
        """Let go without a word. The broker offers the message again after the ack wait."""
        self.held.discard(copy)
        copy.expires_at = -math.inf

    def ack(self, copy: Copy) -> None:
        if self._settle(copy, b"+ACK"):
            self._sent_acks.append(copy.reply)

    def term(self, copy: Copy) -> None:
        self._settle(copy, b"+TERM")

    def nak(self, copy: Copy, delay: float = 0) -> None:
        # A nak addresses the message, so a late one would take it from its new holder.
        if not copy.lost:
            self._settle(copy, nak_body(delay), until=copy.expires_at)
        self.forget(copy)

    def renew(self, copies: list[Copy]) -> None:
        """The new wait counts only once the broker is known to have heard."""
        live = [copy for copy in copies if copy in self.held and not copy.lost]
        if not (live and self._conn):
            return
        for copy in live:
            self._conn.publish(copy.reply, b"+WPI")
        until = monotonic() + self.ack_wait

        def confirm(flushed: asyncio.Future[None]) -> None:
            if not flushed.exception():
                for copy in live:
                    if not copy.lost:
                        copy.expires_at = until

        self._conn.flush().add_done_callback(confirm)

    def _settle(self, copy: Copy, verdict: bytes, until: float = math.inf) -> bool:
        if copy not in self.held:
            return False
        self.held.remove(copy)
        if self._conn:
            self._conn.publish(copy.reply, verdict)
        else:
            self.unsent.append((copy.reply, verdict, until))
        return True

    def _renew_all(self) -> None:
        now = monotonic()
        due = [copy for copy in self.held if not copy.lost]
        overheld = [copy for copy in due if copy.overheld]
        for copy in overheld:
            copy.expires_at = now
        self.renew(due)
        if overheld:
            self._ctx.warn(
                "max-hold",
                f"stopped renewing {len(overheld)} message(s) held for over "
                f"{overheld[0].max_hold:g} s, so the broker will deliver them again; "
                "is a handler stuck, or a delivery never acknowledged?",
            )
        if due:
            self._renewal.after(self.ack_wait / 4)
