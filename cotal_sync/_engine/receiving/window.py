"""How full the broker's window of unacknowledged messages is, for one consumer."""

from __future__ import annotations

import asyncio
import contextlib
import math
from collections import deque
from statistics import median_low
from time import monotonic, time

from cotal_sync._engine.context import Context
from cotal_sync._engine.receiving.consumer import Lease, PullConsumer
from cotal_sync._nats import jetstream, subjects
from cotal_sync._wire.jsontext import Json
from cotal_sync.errors import CotalError

_DEFAULT_LIMIT = 1000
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
        self.limit = _DEFAULT_LIMIT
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
        self.limit = limit if limit > 0 else _DEFAULT_LIMIT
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
            self._reading = conn.scope.spawn(self._read())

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

    async def _read(self) -> None:
        subject = subjects.consumer_info(self._consumer.stream, self._consumer.name)
        began = monotonic()
        with contextlib.suppress(CotalError):  # The consumer reports its own failures.
            self.note(await jetstream.api(self._ctx.connections.connected(), subject))
            self._read_times.append(monotonic() - began)
