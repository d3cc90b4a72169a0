"""Reads a channel's history through the one consumer name that a credential allows.

Processes that share a credential share that name, so only one of them can read at a time: the
process that creates the consumer owns it until it is deleted or expires. Each consumer has a random
``description``, by which its owner recognises it. A read whose consumer expires midway creates
another, and continues from its last row.

In a cluster, the consumer is put on any replica of the stream, and that replica may be behind.
"""

from __future__ import annotations

import asyncio
import itertools
import math
import os
import random
import time
from collections import deque
from collections.abc import Callable
from datetime import datetime, timezone

from attrs import define, evolve, field
from msgspec import Struct

from cotal_sync._engine.connection import provision
from cotal_sync._engine.context import Context
from cotal_sync._nats import batches, jetstream, subjects
from cotal_sync._nats.connection import REQUEST_TIMEOUT, Connection
from cotal_sync._nats.frames import Metadata
from cotal_sync._nats.scope import shielded, with_timeout
from cotal_sync._wire import names
from cotal_sync._wire.envelopes import Route, is_well_formed, open_envelope
from cotal_sync._wire.jsontext import Json
from cotal_sync._wire.streams import nanos
from cotal_sync.errors import BadMessageError, BrokerError, PermissionDeniedError

#: Seconds for which the broker keeps an idle consumer. A read on a very slow link raises this.
_CONSUMER_LIFETIME = 2.0
_LONGEST_CONSUMER_LIFETIME = 32.0
#: The most seconds that the broker adds to a consumer's lifetime.
_EXPIRY_JITTER = 1.0
_DELETE_TIME = 0.25
_BATCH = 4096
_LEAST_PULL_BYTES = 128 * 1024
_MOST_PULL_BYTES = 8 * 1024 * 1024
#: The most that a page of ``channel_history`` holds.
_PAGE_BYTES = 64 * 1024 * 1024
_READER_SLOTS = 8
_NAME_IN_USE = (jetstream.CONSUMER_EXISTS, 10013)  # "Consumer name already in use".
#: A broker that stores fewer posts a second than this has no queue of them.
_QUEUE_RATE = 10_000
#: The seconds over which that rate is measured.
_RATE_INTERVAL = 0.02
#: The most seconds after a subscription for which the queue is waited for.
_QUEUE_TIMEOUT = 1.0


class Row(Struct, frozen=True):
    """One post of a history page, with the number of bad rows that came before it."""

    envelope: Json
    size: int
    seq: int
    bad_before: int


@define
class HistoryPage:
    """The newest good rows of a history read, of those that were stored at ``since`` or later.

    With ``sender_name``, it holds only the posts that were made under that folded name.
    """

    limit: float = math.inf
    #: The bytes that the page can still take.
    room: float = math.inf
    since: float = 0
    strict: bool = False
    sender_name: str | None = None
    #: The sequence of the last row that was read, good or not. A read goes on from there.
    last_seq: int = 0
    start_time: float = 0
    #: Whether the read stops once it has as many rows as are quick to read and cheap to hold.
    stops_early: bool = False
    rows: deque[Row] = field(init=False, factory=deque)
    #: Rows that were too old, or that newer ones pushed out.
    older: int = 0
    #: The bad rows within the span of this page.
    skipped: int = 0
    bytes_read: int = 0
    #: Whether the read stopped before it had reached the present.
    more: bool = False
    _bad: int = 0

    def add(self, metadata: Metadata, subject: str, headers: bytes, body: bytes) -> None:
        self.last_seq = metadata.seq
        self.bytes_read += len(body)
        try:
            envelope = open_envelope("channel", subject, headers, body)
        except BadMessageError:
            envelope = None
        if self.sender_name is not None and self.sender_name != _sender_name(envelope):
            return
        if metadata.stored_ns < self.since * 1e9:
            self.older += 1
        elif envelope is None or (self.strict and not is_well_formed(envelope)):
            self._bad += 1
            self.skipped += 1
        else:
            self.rows.append(Row(envelope, len(body), metadata.seq, self._bad))
            self.room -= len(body)
        while len(self.rows) > self.limit or (self.room < 0 and len(self.rows) > 1):
            self.room += self.rows.popleft().size
            self.skipped = self._bad - self.rows[0].bad_before
            self.older += 1


def _sender_name(envelope: Json | None) -> str | None:
    name = envelope and envelope["from"].get("name")
    return names.fold(name) if type(name) is str else None


def _start_of(page: HistoryPage) -> Json:
    if page.last_seq or not page.start_time:
        return {"deliver_policy": "by_start_sequence", "opt_start_seq": page.last_seq + 1}
    start = datetime.fromtimestamp(page.start_time, timezone.utc)
    return {"deliver_policy": "by_start_time", "opt_start_time": start.isoformat()}


class HistoryReader:
    """The reader of channel history. It runs one read at a time."""

    def __init__(self, ctx: Context) -> None:
        self._ctx = ctx
        self._stream = ctx.space.stream("CHAT")
        self._one_at_a_time = asyncio.Lock()
        self._slots = itertools.cycle(range(_READER_SLOTS))
        self._pull_bytes = _LEAST_PULL_BYTES
        #: Every post that the broker had passed on by this time is thought to be stored.
        self._stored_until = -math.inf

    async def describe(self, conn: Connection) -> Json:
        return await provision.stream_info(conn, self._stream)

    async def wait_until_stored(
        self, conn: Connection, info: Json, subscribed_at: float, is_urgent: Callable[[], bool]
    ) -> Json:
        """Wait for the posts from before a subscription, and return the stream's latest ``info``.

        The broker does not say how many posts it has queued. But while it has any, it stores them
        as fast as it can.
        """
        while self._stored_until < subscribed_at and not is_urgent():
            began = time.monotonic()
            if began > subscribed_at + _QUEUE_TIMEOUT:
                break
            await asyncio.sleep(_RATE_INTERVAL)
            previous, info = info, await self.describe(conn)
            stored = info["state"]["last_seq"] - previous["state"]["last_seq"]
            seconds = jetstream.read_time(info["ts"]) - jetstream.read_time(previous["ts"])
            if stored < _QUEUE_RATE * seconds:
                self._stored_until = max(self._stored_until, began)
        return info

    async def query(
        self, channel: str, limit: int, since: float, sender: Route | None
    ) -> HistoryPage:
        """A page for ``channel_history``. ``since`` is epoch seconds by our clock, or 0."""
        subject = self._ctx.space.channel_filter(channel)
        name = sender.target if sender and sender.by_name else None
        if sender and not sender.by_name:
            # Every grant for a channel's filter also covers this narrower one.
            subject = self._ctx.space.delivery_subject("channel", sender.target, channel)

        async def read_on(conn: Connection) -> HistoryPage:
            asked = time.time()
            info = await self.describe(conn)
            broker_now = jetstream.read_time(info["ts"])
            # The broker read its clock between our two readings. If its time is outside that
            # interval, the difference is the skew between the clocks.
            skew = broker_now - min(max(broker_now, asked), time.time())
            start = since + skew if since else 0
            empty = HistoryPage(limit, _PAGE_BYTES, start, strict=True, sender_name=name)
            return await self.read_newest(conn, subject, info, empty)

        try:
            return await self._ctx.connections.retrying(read_on)
        except PermissionDeniedError as error:
            if error.operation != "publish":
                raise
            raise PermissionDeniedError(
                f"this credential may not read the history of the channel {channel!r}; have one "
                "minted with that channel in --allow-subscribe, by a current issuer",
                operation=error.operation,
                subject=error.subject,
            ) from error

    async def read_newest(
        self, conn: Connection, subject: str, info: Json, empty: HistoryPage
    ) -> HistoryPage:
        """Read ever longer tails of the stream, until a tail fills a copy of the empty page."""
        if empty.start_time:
            return await self.read(conn, subject, info, evolve(empty))
        first = max(1, info["state"]["first_seq"])
        span = 2 * int(empty.limit)
        while True:
            start = max(first, info["state"]["last_seq"] - span)
            page = await self.read(conn, subject, info, evolve(empty, last_seq=start - 1))
            if page.older or start == first:
                return page
            span *= 4 if page.last_seq >= start else 16

    async def read(
        self, conn: Connection, subject: str, info: Json, page: HistoryPage
    ) -> HistoryPage:
        """Read into ``page`` up to the present, from its ``last_seq`` or else its ``start_time``.

        The present is no earlier than the end of the stream that ``info`` describes.
        """
        lifetime = _CONSUMER_LIFETIME
        through = info["state"]["last_seq"] if info["config"]["num_replicas"] > 1 else 0
        async with self._one_at_a_time:
            while True:
                reached = page.last_seq
                config = _start_of(page) | {
                    "name": self._consumer_name(conn),
                    # This makes the config unique, so the create fails while the name is in use.
                    "description": os.urandom(12).hex(),
                    "filter_subject": subject,
                    "ack_policy": "none",
                    "mem_storage": True,
                    "inactive_threshold": nanos(lifetime),
                }
                began = time.monotonic()
                if consumer := await self._create(conn, config):
                    is_done = False
                    try:
                        is_done = await self._fill(conn, consumer, page, through)
                    finally:
                        # A new consumer cannot have expired, so the delete saves a round trip.
                        is_ours = is_done and time.monotonic() - began < _CONSUMER_LIFETIME / 4
                        deleting = self._ctx.scope.task(self._delete(conn, consumer, is_ours))
                    await shielded(deleting)
                    if is_done:
                        return page
                    if page.last_seq == reached:
                        # The link may be so slow that the consumer expired before its first pull.
                        lifetime = min(2 * lifetime, _LONGEST_CONSUMER_LIFETIME)
                await asyncio.sleep(random.uniform(0.01, 0.05))
                if through:
                    # If the stream has been recreated, no replica will reach the old sequence.
                    through = min(through, (await self.describe(conn))["state"]["last_seq"])

    def _consumer_name(self, conn: Connection) -> str:
        identity = self._ctx.identity
        credential = self._ctx.credential
        own = identity.consumer("chathist")
        if credential is None:
            return own
        if credential.key:
            reader = credential.key.public
            observer = credential.pub.excludes(subjects.consumer_delete(self._stream, own))
        else:
            reader = f"{conn.info.get('server_id')}_{conn.info.get('client_id')}"
            observer = credential.is_observing_bearer
        return (
            f"hist_{reader}_{next(self._slots)}" if observer or not identity.lifecycle_uid else own
        )

    async def _create(self, conn: Connection, config: Json) -> Json | None:
        """The broker's description of the new consumer, or None if the name is in use."""
        subject, request = jetstream.create_request(self._stream, config)
        self._ctx.check_publish(subject)
        for timeout in jetstream.CREATE_TIMEOUTS:
            creating = self._ctx.scope.task(jetstream.api(conn, subject, request))
            if await jetstream.is_answered(conn, creating, timeout):
                break
            creating.cancel()
            await self._force_delete(conn, config["name"])
        try:
            return creating.result()
        except BrokerError as error:
            if not jetstream.has_code(error, *_NAME_IN_USE):
                raise
        if jetstream.is_clustered(conn) and not await self._is_alive(conn, config["name"]):
            await self._force_delete(conn, config["name"])
        return None

    async def _is_alive(self, conn: Connection, name: str) -> bool:
        """False for a consumer that should have expired, and has not.

        A consumer whose node is down never expires. A consumer that expires during an election
        stays for up to a minute, until its node asks the new leader to delete it.
        """
        looking = self._ctx.scope.task(
            jetstream.find(conn, subjects.consumer_info(self._stream, name))
        )
        is_answered = await jetstream.is_answered(conn, looking, _CONSUMER_LIFETIME)
        looking.cancel()
        if not is_answered or looking.exception():
            return False
        info = looking.result()
        if info is None:
            return True  # It has expired as it should, so there is nothing to delete.
        active_at = info["delivered"].get("last_active") or info["created"]
        idle_for = jetstream.read_time(info["ts"]) - jetstream.read_time(active_at)
        lifetime = info["config"].get("inactive_threshold", 0) / 1e9
        return bool(idle_for <= max(lifetime, _CONSUMER_LIFETIME) + _EXPIRY_JITTER)

    async def _force_delete(self, conn: Connection, name: str) -> None:
        """Delete a consumer whose node may be down. The cluster does so, but may not answer."""
        deleting = conn.request(subjects.consumer_delete(self._stream, name))
        await asyncio.wait([deleting], timeout=_DELETE_TIME)

    async def _fill(
        self, conn: Connection, consumer: Json, page: HistoryPage, through: int
    ) -> bool:
        """Pull the rows into ``page``.

        Returns False if the consumer or any row was lost, or if its replica lacks ``through``.
        """
        pending = consumer["num_pending"]
        # A broker may limit its pulls, and then says so in each consumer's config.
        batch = min(_BATCH, consumer["config"].get("max_batch") or _BATCH)
        count = 0
        while count < pending:
            is_full = len(page.rows) >= _BATCH or page.bytes_read >= _MOST_PULL_BYTES
            if is_full and page.stops_early:
                page.more = True
                return True
            rows = await self._pull(conn, consumer, min(batch, pending - count))
            if rows is None:
                return False
            for row in rows:
                count += 1
                if row[0].delivery != count:
                    return False
                page.add(*row)
            if not rows:
                info = await self._if_still_ours(conn, consumer)
                if info is None or info["delivered"]["consumer_seq"] != count:
                    return False
            if not (rows and rows[-1][0].pending):
                break
        if page.last_seq >= through:
            return True
        reached = await batches.drained_through(conn, self._stream, consumer["name"])
        return reached >= through and await self._if_still_ours(conn, consumer) is not None

    async def _pull(
        self, conn: Connection, consumer: Json, count: int
    ) -> list[batches.Pulled] | None:
        """The next rows, or None if the consumer is no longer ours."""
        began = time.monotonic()
        # This request is sent right behind the pull, so it tells whose consumer served the pull,
        # even if that has expired by the time the rows have crossed a slow link.
        ownership = self._ctx.scope.task(self._if_still_ours(conn, consumer, math.inf))
        try:
            rows = await batches.fetch(
                conn, self._stream, consumer["name"], count, self._pull_bytes
            )
            ours = await with_timeout(REQUEST_TIMEOUT, ownership, "checking the history consumer")
        except BrokerError as error:
            if jetstream.is_transient(error):
                return None
            raise
        finally:
            ownership.cancel()
        # A pull should arrive well before its consumer expires, and delay other traffic little.
        seconds = time.monotonic() - began
        size = sum(len(row[3]) for row in rows)
        if seconds > _CONSUMER_LIFETIME / 2:
            self._pull_bytes = max(_LEAST_PULL_BYTES, self._pull_bytes // 4)
        elif seconds < _CONSUMER_LIFETIME / 8 and size > self._pull_bytes / 4:
            self._pull_bytes = min(_MOST_PULL_BYTES, self._pull_bytes * 4)
        return rows if ours else None

    async def _if_still_ours(
        self, conn: Connection, consumer: Json, timeout: float = REQUEST_TIMEOUT
    ) -> Json | None:
        """The consumer's description, or None if it is gone or another process has the name."""
        subject = subjects.consumer_info(self._stream, consumer["name"])
        try:
            info = await jetstream.api(conn, subject, timeout=timeout)
        except BrokerError as error:
            if jetstream.has_code(error, jetstream.CONSUMER_NOT_FOUND, jetstream.STREAM_NOT_FOUND):
                return None
            raise
        is_ours = info["config"].get("description") == consumer["config"]["description"]
        return info if is_ours else None

    async def _delete(self, conn: Connection, consumer: Json, is_ours: bool) -> None:
        if is_ours or await self._if_still_ours(conn, consumer):
            await jetstream.find(conn, subjects.consumer_delete(self._stream, consumer["name"]))
