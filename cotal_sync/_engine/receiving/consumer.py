"""A durable consumer: pulls its messages on demand, and holds a lease on each until settled."""

from __future__ import annotations

import asyncio
import math
import random
from collections import deque
from collections.abc import Callable
from time import monotonic
from typing import Protocol

from cotal_sync._engine.context import Context
from cotal_sync._engine.ports import DEFAULT_MAX_HOLD
from cotal_sync._nats.connection import Connection, Metadata
from cotal_sync._nats.jetstream import check_leader, is_clustered, is_transient
from cotal_sync._nats.pull import Puller
from cotal_sync._nats.scope import Timer
from cotal_sync._rules.backoff import redial_delay
from cotal_sync._runtime.bursts import burst_of
from cotal_sync._wire.jsontext import Json
from cotal_sync._wire.streams import nanos
from cotal_sync.errors import CotalError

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

    def term(self, lease: Lease) -> None:
        self._settle(lease, b"+TERM")

    def nak(self, lease: Lease, delay: float = 0) -> None:
        # The broker applies a nak to the message, whoever holds it. So a lost lease sends none.
        if not lease.lost:
            self._settle(lease, nak_body(delay), until=lease.expires_at, delay=delay)
        self.forget(lease)

    def renew(self, leases: list[Lease]) -> None:
        """Restart the ack wait.

        The lease is extended once a flush shows that the broker got this.
        """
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


_HEARTBEAT = 5
#: While more messages than this are asked for, a refresh may wait for the next review.
_FEW_ASKED = 8


class ConsumerOwner(Protocol):
    """What a pull consumer needs from the dispatcher that it feeds."""

    async def find(self, conn: Connection) -> Json:
        """The consumer's info, after creating the consumer if this endpoint owns it."""

    def demand(self) -> int:
        """How many more messages could be handled now."""

    def on_message(self, lease: Lease, subject: str, headers: bytes, body: bytes) -> None:
        """Take charge of a message, whose lease is held already."""


class PullConsumer:
    """One durable consumer, pulled on demand through whatever connection there is.

    Open pulls outlast the demand by ``linger`` seconds, in case it comes straight back. With a
    ``linger``, the demand is also not worked out again while plenty of messages are asked for.

    For example, the owner's demand is 100, so 100 are asked for and ``_low_water`` is 50. While
    more than 50 have yet to come, ``refresh`` only sets the review timer. After that it tops the
    pull up. If a review finds that the demand has fallen to under half of what is asked for, it
    cancels the pull, so that other processes get those messages.
    """

    def __init__(
        self, ctx: Context, stream: str, name: str, owner: ConsumerOwner, linger: float = 0
    ) -> None:
        self._ctx = ctx
        self._owner = owner
        self._linger = linger
        self.stream = stream
        self.name = name
        self.leases = Leases(ctx)
        #: Why the consumer cannot be read, when that is more than a passing fault.
        self.failure: CotalError | None = None
        self.on_failure: Callable[[CotalError], None] = lambda _: None
        #: Given each description of the consumer that is read from the broker.
        self.on_info: Callable[[Json], None] = lambda _: None
        self.on_recreated: Callable[[], object] = lambda: None
        self._conn: Connection | None = None
        self._puller: Puller | None = None
        self._created: str | None = None
        self._is_in_cluster = False
        #: Whether the consumer has been found on this connection, and has not been lost since.
        self._found = False
        self._pulling = False
        self._refresh_due = False
        self._recovery: asyncio.Task[None] | None = None
        self._low_water = _FEW_ASKED
        self._review = Timer(ctx.scope, self._review_pulls)

    async def bind(self, conn: Connection) -> None:
        self.attach(conn)
        await self.check(conn)

    def attach(self, conn: Connection) -> None:
        """Use this connection, and look for the consumer once there is any demand."""
        self._conn = conn
        self._after_burst = burst_of().defer
        self._found = False
        self._puller = Puller(
            conn, self.stream, self.name, self._on_message, self._lost, _HEARTBEAT
        )
        conn.on_close(self._detach)

    async def check(self, conn: Connection) -> Json:
        """Read the consumer's state again."""
        try:
            info = await self._owner.find(conn)
        except CotalError as error:
            if not is_transient(error):
                self.failure = error
                self._found = False
            raise
        conn.check_open()
        check_leader(info, is_in_cluster=self._is_in_cluster and is_clustered(conn))
        self._is_in_cluster = "cluster" in info
        if self._created not in (None, info["created"]):
            self.leases.void()
            self.cancel()
            self.on_recreated()
        self._created = info["created"]
        self._found = True
        self.failure = None
        self.leases.ack_wait = info["config"]["ack_wait"] / 1e9
        self.leases.attach(conn, info["num_ack_pending"])
        self.on_info(info)
        self.refresh()
        return info

    def start(self) -> None:
        self._pulling = self._conn is not None
        self.refresh()

    def stop(self) -> None:
        self._pulling = False
        self.cancel()

    def cancel(self) -> None:
        if self._puller:
            self._puller.cancel()

    def capacity(self) -> int:
        """How many messages like the latest may be held in memory."""
        return self._puller.capacity if self._puller else 1

    def touch(self) -> None:
        """Keep an idle consumer from expiring."""
        if self._puller and self._pulling and not self._puller.asked:
            self._puller.touch()

    def refresh(self) -> None:
        """Check the demand again, once for a whole burst of changes."""
        if self._pulling and not self._refresh_due:
            self._refresh_due = True
            self._after_burst(self._refresh_now)

    def recover(self) -> None:
        """Look for the consumer in the background, until it is found or there is no demand."""
        if self._conn and (self._recovery is None or self._recovery.done()):
            self._recovery = self._conn.scope.spawn(self._find_again(self._conn))

    def _refresh_now(self) -> None:
        self._refresh_due = False
        if self._linger and self._puller and self._puller.has_open(self._low_water):
            self._review.after(self._linger)
        else:
            self._pull()

    def _pull(self) -> None:
        if not (self._pulling and self._puller):
            return
        demand = self._owner.demand()
        if not self._found:
            if demand > 0:
                self.recover()
            return
        self._puller.want(demand)
        self._low_water = max(demand // 2, _FEW_ASKED)
        if self._has_surplus(demand):
            self._review.after(self._linger)

    def _has_surplus(self, demand: int) -> bool:
        return self._puller is not None and self._puller.asked > 2 * max(0, demand)

    def _review_pulls(self) -> None:
        if self._has_surplus(self._owner.demand()):
            self.cancel()
        self._pull()

    def _on_message(
        self, metadata: Metadata, subject: str, reply: str, headers: bytes, body: bytes
    ) -> None:
        lease = Lease(metadata, reply, self.leases.ack_wait)
        self.leases.hold(lease)
        self._owner.on_message(lease, subject, headers, body)
        self.refresh()

    def _lost(self, _: CotalError) -> None:
        self._found = False
        self.leases.acks_in_doubt = True
        self.recover()

    async def _find_again(self, conn: Connection) -> None:
        since = monotonic()
        looked = self._created is not None or self.failure is not None
        while not self._found and self._pulling:
            if looked:
                await asyncio.sleep(redial_delay(monotonic() - since, random.random()))
            looked = True
            known = self.failure
            try:
                await self.check(conn)
            except CotalError as error:
                if self.failure and not known:
                    self._ctx.warning(error)
                if self.failure:
                    self.on_failure(self.failure)
                if self._owner.demand() <= 0:
                    return

    def _detach(self) -> None:
        self._conn = None
        self._puller = None
        self._pulling = False
        self.leases.detach()
