"""Holds a lease on each delivered message, renews it, and sends the verdict that ends it."""

from __future__ import annotations

import asyncio
import math
from collections import deque
from collections.abc import Callable
from time import monotonic

from cotal_sync._engine.context import Context
from cotal_sync._engine.ports import DEFAULT_MAX_HOLD
from cotal_sync._nats.connection import Connection
from cotal_sync._nats.frames import Metadata
from cotal_sync._nats.scope import Timer
from cotal_sync._rules.receiving import AckFloor
from cotal_sync._wire.streams import nanos
from cotal_sync.errors import BadMessageError

#: The broker's default limit on a consumer's unacknowledged messages.
MAX_UNACKNOWLEDGED = 1000
_REMEMBERED_ACKS = 1024


def nak_body(delay: float) -> bytes:
    return b'-NAK {"delay":%d}' % nanos(delay) if delay else b"-NAK"


class Lease:
    """One delivery of a stored message, which is ours until ``expires_at`` unless renewed.

    ``reply`` is the subject for its ack. It is empty if the message came from the store's queue,
    so ``if lease.reply`` asks whether it came from the broker.
    """

    __slots__ = ("metadata", "reply", "ack_wait", "received_at", "expires_at", "max_hold")

    def __init__(self, metadata: Metadata, reply: str, ack_wait: float) -> None:
        self.metadata = metadata
        self.reply = reply
        self.ack_wait = ack_wait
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
    """The leases that we hold from one consumer, renewed until each is settled.

    A verdict that finds no connection waits for the next one.
    """

    def __init__(self, ctx: Context) -> None:
        self._ctx = ctx
        self.ack_wait = ctx.settings.ack_wait
        self.held: set[Lease] = set()
        #: Verdicts that wait for a connection, each with the time until which it may be sent.
        self.unsent: list[tuple[str, bytes, float]] = []
        self._sent_acks: deque[str] = deque(maxlen=_REMEMBERED_ACKS)
        #: Set when the consumer may have had no leader, so that acks may have been lost.
        self.acks_in_doubt = False
        #: For each sequence that was nak'd with a delay: when it is due, and whether the nak was
        #: for want of a reader.
        self.delayed: dict[int, tuple[float, bool]] = {}
        #: Told of each delivery and ack, if the consumer may have to be created again.
        self.floor: AckFloor | None = None
        self._conn: Connection | None = None
        self._renewal = Timer(ctx.scope, self._renew_all)
        #: Settles a lease that has no reply subject, because its message came from the store.
        #: The second argument is a nak's delay, or None for any other verdict.
        self.settle_stored: Callable[[Lease, float | None], None] = lambda *_: None

    def attach(self, conn: Connection, unacknowledged: int) -> None:
        if conn is self._conn and not self.acks_in_doubt:
            return
        self._conn = conn
        self.acks_in_doubt = False
        if unacknowledged > len(self.held) + len(self.unsent):
            # The last acks may have gone down with a connection or a leader. A repeat is harmless.
            self.unsent += [(reply, b"+ACK", math.inf) for reply in self._sent_acks]
        for reply, verdict, until in self.unsent:
            if monotonic() < until:
                conn.publish(reply, verdict)
        self.unsent.clear()
        self._renew_all()

    def detach(self) -> None:
        self._conn = None

    def void(self) -> None:
        """Forget the broker's leases. On a new consumer, an old ack may settle a new message."""
        for lease in [lease for lease in self.held if lease.reply]:
            self.forget(lease)
        self.unsent.clear()
        self._sent_acks.clear()

    def hold(self, lease: Lease) -> None:
        self.held.add(lease)
        self._renewal.at(lease.received_at + self.ack_wait / 4)

    def forget(self, lease: Lease) -> None:
        """Send no verdict. The broker offers the message again after the ack wait."""
        self.held.discard(lease)
        lease.expires_at = -math.inf

    def ack(self, lease: Lease) -> None:
        if self._settle(lease, b"+ACK") and lease.reply:
            self._sent_acks.append(lease.reply)
        if self.floor:
            self.floor.settled(lease.metadata.seq)

    def reject(self, lease: Lease, error: BadMessageError) -> None:
        """Report a bad message, and have the broker deliver it no more."""
        self._settle(lease, b"+TERM")
        if self.floor:
            self.floor.settled(lease.metadata.seq)
        self._ctx.reject(error)

    def nak(self, lease: Lease, delay: float = 0) -> None:
        # The broker applies a nak to the message, whoever holds it. So a lost lease sends none.
        if not lease.lost:
            self._settle(lease, nak_body(delay), until=lease.expires_at, delay=delay)
        self.forget(lease)
        if delay and lease.reply:
            self.delayed[lease.metadata.seq] = monotonic() + delay, False
            if len(self.delayed) > 2 * MAX_UNACKNOWLEDGED:
                self.still_delayed()

    def still_delayed(self) -> dict[int, tuple[float, bool]]:
        now = monotonic()
        self.delayed = {seq: entry for seq, entry in self.delayed.items() if entry[0] > now}
        return self.delayed

    def renew(self, leases: list[Lease]) -> None:
        """Restart the ack waits. The leases are extended once a flush confirms the renewal."""
        live = [lease for lease in leases if lease in self.held and lease.reply and not lease.lost]
        if not (live and self._conn):
            return
        for lease in live:
            self._conn.publish(lease.reply, b"+WPI")
        until = monotonic() + self.ack_wait

        def confirm(flushed: asyncio.Future[None]) -> None:
            if not flushed.exception():
                for lease in live:
                    if not lease.lost:
                        lease.expires_at = until

        self._conn.flush().add_done_callback(confirm)

    def _settle(
        self, lease: Lease, verdict: bytes, until: float = math.inf, delay: float | None = None
    ) -> bool:
        if lease not in self.held:
            return False
        self.held.remove(lease)
        if not lease.reply:
            self.settle_stored(lease, delay)
        elif self._conn:
            self._conn.publish(lease.reply, verdict)
        else:
            self.unsent.append((lease.reply, verdict, until))
        return True

    def _renew_all(self) -> None:
        now = monotonic()
        due = [lease for lease in self.held if not lease.lost]
        overheld = [lease for lease in due if lease.overheld]
        for lease in overheld:
            lease.expires_at = now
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
