"""A durable consumer: pulls its messages on demand, and keeps the broker's figures for it."""

from __future__ import annotations

import asyncio
import contextlib
import math
import random
from collections import deque
from collections.abc import Awaitable, Callable
from statistics import median_low
from time import monotonic, time

from cotal_sync._engine.context import Context
from cotal_sync._engine.receiving.leases import MAX_UNACKNOWLEDGED, Lease, Leases
from cotal_sync._nats import jetstream, subjects
from cotal_sync._nats.connection import Connection
from cotal_sync._nats.frames import Metadata
from cotal_sync._nats.pull import Puller
from cotal_sync._nats.scope import Timer, best_effort, poll
from cotal_sync._rules.backoff import redial_delay
from cotal_sync._runtime.bursts import burst_of
from cotal_sync._wire.jsontext import Json
from cotal_sync.errors import CotalError

_HEARTBEAT = 5
#: The most seconds for which a stop holds verdicts back, or leaves a request open.
_STOP_DELAY = 0.5
#: While more messages than this are asked for, a refresh may wait for the next review.
_FEW_ASKED = 8
#: The share of the window that messages waiting for a retry may have.
_RETRY_SHARE = 0.75
#: While retries are being added, the broker is asked again after this time, or this many retries.
_READ_EVERY = 0.1
_READ_AFTER_RETRIES = 50
#: Seconds for which the broker's last report counts towards the window.
_TRUSTED_FOR = 35.0
_MANY_RETRIES = 100


class AckWindow:
    """The broker's figures for a consumer, as last seen.

    The broker delivers nothing new while ``limit`` messages are unacknowledged. Every process that
    reads the consumer shares that window, so only the broker can say how full it is.
    """

    def __init__(self, ctx: Context, consumer: PullConsumer) -> None:
        self._ctx = ctx
        self._consumer = consumer
        self.limit = MAX_UNACKNOWLEDGED
        #: Messages that the broker has not delivered to anybody yet.
        self.backlog = 0
        self.unacknowledged = 0
        #: Whether two reports in a row found the window full, with nothing new delivered between.
        self.jammed = False
        self._full_at: int | None = None
        self._held_elsewhere = 0
        self._retried_since: set[int] = set()
        self._handled_at_reports = deque([0], maxlen=2)
        self._read_at = -math.inf
        self._broker_time: float | None = None
        self._reading: asyncio.Task[None] | None = None
        self._read_times = deque([0.0], maxlen=5)

    def note(self, info: Json) -> None:
        """Record the broker's description of the consumer."""
        limit = info["config"].get("max_ack_pending", 0)
        self.limit = limit if limit > 0 else MAX_UNACKNOWLEDGED
        self.backlog = info["num_pending"]
        self.unacknowledged = info["num_ack_pending"]
        full = 0 < limit <= info["num_ack_pending"] and self.backlog > 0
        position = info["delivered"]["stream_seq"]
        self.jammed = full and position == self._full_at
        self._full_at = position if full else None
        # Deliveries that the broker made after this report may have overtaken it.
        held = sum(lease.metadata.seq <= position for lease in self._consumer.leases.held)
        self._held_elsewhere = info["num_ack_pending"] - held
        self._retried_since = {seq for seq in self._retried_since if seq > position}
        self._handled_at_reports.append(self._ctx.counts["handled"])
        self._read_at = monotonic()
        self._broker_time = jetstream.read_time(info["ts"]) if "ts" in info else None

    def read(self) -> None:
        """Read the consumer's state in the background, unless a read is under way."""
        conn = self._ctx.connections.conn
        if conn and (self._reading is None or self._reading.done()):
            self._reading = conn.scope.spawn(self._read(conn))

    def has_room_for_retry(self, lease: Lease, waiting_here: int) -> bool:
        """Count one more message that is to wait in the broker for a retry, if it fits.

        For example, the last report had 700 DMs unacknowledged, of which we held 20. So 680 were
        waiting, or were in siblings' hands. If we have put off 70 since, this one is the 751st, and
        is over three quarters of the window of 1,000.
        """
        self._retried_since.add(lease.metadata.seq)
        age = monotonic() - self._read_at
        if age > _READ_EVERY or len(self._retried_since) >= _READ_AFTER_RETRIES:
            self.read()
        waiting = len(self._retried_since)
        # Fast handlers fill the window too, with what they have fetched ahead and with acks that
        # are on their way. That must not send an occasional failure to the store.
        flowing = self._ctx.counts["handled"] > self._handled_at_reports[0]
        if age < _TRUSTED_FOR and (waiting_here >= _MANY_RETRIES or not flowing):
            waiting += self._held_elsewhere
        if waiting <= max(1, self.limit * _RETRY_SHARE):
            return True
        self._retried_since.discard(lease.metadata.seq)
        return False

    @property
    def round_trip(self) -> float:
        """The seconds that a request to the consumer takes: the median of the latest reads."""
        return median_low(self._read_times)

    def broker_time(self) -> float:
        """Epoch seconds by the broker's clock, or by ours until that has been read."""
        if self._broker_time is None:
            return time()
        return self._broker_time + monotonic() - self._read_at

    def age_of(self, lease: Lease) -> float:
        """Seconds since the message was stored."""
        return self.broker_time() - lease.metadata.stored_ns / 1e9

    async def _read(self, conn: Connection) -> None:
        began = monotonic()
        with contextlib.suppress(CotalError):  # The consumer reports its own failures.
            self.note(await self._consumer.read_info(conn))
            self._read_times.append(monotonic() - began)


class PullConsumer:
    """One durable consumer, pulled on demand through whatever connection there is.

    ``demand`` says how many more messages could be handled now. ``on_message`` takes charge of a
    message, whose lease is held already. ``find`` is for an owner that does more than
    ``read_info`` to get the consumer's info, such as creating the consumer.

    Open pulls outlast the demand by ``linger`` seconds, in case it comes straight back. With a
    ``linger``, the demand is also not worked out again while plenty of messages are asked for.

    For example, the owner's demand is 100, so 100 are asked for and ``_low_water`` is 50. While
    more than 50 have yet to come, ``refresh`` only sets the review timer. After that it tops the
    pull up. If a review finds that the demand has fallen to under half of what is asked for, it
    cancels the pull, so that other processes get those messages.
    """

    def __init__(
        self,
        ctx: Context,
        stream: str,
        name: str,
        demand: Callable[[], int],
        on_message: Callable[[Lease, str, bytes, bytes], None],
        find: Callable[[Connection], Awaitable[Json]] | None = None,
        linger: float = 0,
    ) -> None:
        self._ctx = ctx
        self.stream = stream
        self.name = name
        self._demand = demand
        self._deliver = on_message
        self._find = find or self.read_info
        self._linger = linger
        self.leases = Leases(ctx)
        self.window = AckWindow(ctx, self)
        #: Why the consumer cannot be read, when that is more than a passing fault.
        self.failure: CotalError | None = None
        self.on_failure: Callable[[CotalError], None] = lambda _: None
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

    async def read_info(self, conn: Connection) -> Json:
        return await jetstream.api(conn, subjects.consumer_info(self.stream, self.name))

    async def check(self, conn: Connection) -> Json:
        """Read the consumer's state again."""
        try:
            info = await self._find(conn)
        except CotalError as error:
            if not jetstream.is_transient(error):
                self.failure = error
                self._found = False
            raise
        conn.check_open()
        was_in_cluster = self._is_in_cluster and jetstream.is_clustered(conn)
        jetstream.check_leader(info, is_in_cluster=was_in_cluster)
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
        self.window.note(info)
        self.refresh()
        return info

    async def check_and_report(self, conn: Connection) -> None:
        """Like ``check``, but a lasting failure goes to ``on_failure``, and is warned of once."""
        was_failing = self.failure is not None
        with contextlib.suppress(CotalError):
            await self.check(conn)
        if self.failure:
            if not was_failing:
                self._ctx.warning(self.failure)
            self.on_failure(self.failure)

    def start(self) -> None:
        self._pulling = self._conn is not None
        self.refresh()

    def stop(self) -> None:
        self._pulling = False
        self.cancel()

    def stop_for_hand_back(self) -> None:
        """Stop pulling, and hold verdicts back until the broker has dropped the open requests.

        Otherwise it takes the first nak'd message for a dead request, and then queues that message
        behind the others. A read of the consumer's state makes it drop such requests.
        """

        async def send_verdicts(conn: Connection) -> None:
            await best_effort(self.read_info(conn), monotonic() + _STOP_DELAY)
            self.leases.attach(conn, 0)

        if self._conn and self._puller and self._puller.asked and len(self.leases.held) > 1:
            self.leases.detach()
            self._conn.scope.spawn(send_verdicts(self._conn))
        self.stop()

    def stop_once_filled(self) -> asyncio.Task[None] | None:
        """Stop pulling, but let a backlog fill the open requests before they are cancelled.

        The broker counts a message that is on its way to a cancelled request as delivered.
        """
        puller = self._puller
        if not (puller and puller.asked and self.window.backlog):
            self.stop()
            return None

        async def cancel() -> None:
            filled_by = puller.asked_at + _STOP_DELAY
            await poll(lambda: not (puller.asked and self.window.backlog), filled_by)
            self.cancel()

        self._pulling = False
        puller.want(0)
        self.window.read()  # Other processes may have taken the backlog.
        return self._ctx.scope.spawn(cancel())

    def stop_at_once(self) -> None:
        """Cut short the delay of either kind of stop, since the connection is about to close."""
        self.stop()
        if self._conn and self._found:
            self.leases.attach(self._conn, 0)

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
        demand = self._demand()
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
        if self._has_surplus(self._demand()):
            self.cancel()
        self._pull()

    def _on_message(
        self, metadata: Metadata, subject: str, reply: str, headers: bytes, body: bytes
    ) -> None:
        leases = self.leases
        lease = Lease(metadata, reply, leases.ack_wait)
        leases.hold(lease)
        if leases.floor:
            leases.floor.delivered(metadata.seq, metadata.delivery)
        if leases.delayed:
            leases.delayed.pop(metadata.seq, None)
        self.window.backlog = metadata.pending
        self._deliver(lease, subject, headers, body)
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
            await self.check_and_report(conn)
            if self._demand() <= 0:
                return

    def _detach(self) -> None:
        self._conn = None
        self._puller = None
        self._pulling = False
        self.leases.detach()
