"""Reads a channel's history through the one consumer name that a credential allows.

Processes that share a credential share that name, so they take turns: whoever creates the
consumer has it until it is deleted or expires. A read that lost it midway goes on from
the last row that it had.

In a cluster, the consumer is put on any replica of the stream, and that one may be behind.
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
from typing import NamedTuple

from cotal_sync._engine.connection import provision
from cotal_sync._engine.context import Context
from cotal_sync._engine.permissions import check_publish, is_observing_bearer
from cotal_sync._nats import batches, jetstream, subjects
from cotal_sync._nats.connection import REQUEST_TIMEOUT, Connection, Metadata
from cotal_sync._nats.scope import shielded, with_timeout
from cotal_sync._wire import names
from cotal_sync._wire.envelopes import Route, is_well_formed, open_envelope
from cotal_sync._wire.jsontext import Json
from cotal_sync._wire.streams import nanos
from cotal_sync.errors import BadMessageError, BrokerError, PermissionDeniedError

_TURN_EXPIRES = 2.0
_LONGEST_TURN_EXPIRES = 32.0
#: The most seconds that the broker adds to a consumer's lifetime.
_EXPIRY_JITTER = 1.0
_DELETE_TIME = 0.25
_BATCH = 4096
_LEAST_PULL_BYTES = 128 * 1024
_MOST_PULL_BYTES = 8 * 1024 * 1024
#: The most that a page of ``channel_history`` holds.
_PAGE_BYTES = 64 * 1024 * 1024
_READER_SLOTS = 8
_NAME_IN_USE = (jetstream.CONSUMER_EXISTS, 10013)


class Row(NamedTuple):
    """One post of a history page, with the number of bad rows that came before it."""

    envelope: Json
    size: int
    seq: int
    bad_before: int


class Page:
    """The newest good rows of a history read, of those that were stored at ``since`` or later.

    With ``sender_name``, it holds only the posts that were made under that folded name.
    """

    def __init__(
        self,
        limit: float = math.inf,
        *,
        max_bytes: float = math.inf,
        since: float = 0,
        strict: bool = False,
        sender_name: str | None = None,
    ) -> None:
        self.rows: deque[Row] = deque()
        self.limit = limit
        self._sender_name = sender_name
        self._room = max_bytes
        self._since_ns = since * 1e9
        self._strict = strict
        self._bad = 0
        self._bad_before = 0
        #: Rows that were too old, or that newer ones pushed out.
        self.older = 0
        #: The sequence of the last row that was read, good or not, and the bytes of them all.
        self.last_seq = 0
        self.bytes_read = 0
        #: Whether the read stopped before it had reached the present.
        self.more = False

    @property
    def skipped(self) -> int:
        """The bad rows within the span of this page."""
        return self._bad - self._bad_before

    def add(self, metadata: Metadata, subject: str, headers: bytes, body: bytes) -> None:
        self.last_seq = metadata.seq
        self.bytes_read += len(body)
        try:
            envelope = open_envelope("channel", subject, headers, body)
        except BadMessageError:
            envelope = None
        if self._sender_name is not None and self._sender_name != _sender_name(envelope):
            return
        if metadata.stored_ns < self._since_ns:
            self.older += 1
            return
        if envelope is None or (self._strict and not is_well_formed(envelope)):
            self._bad += 1
            return
        self.rows.append(Row(envelope, len(body), metadata.seq, self._bad))
        self._room -= len(body)
        while len(self.rows) > self.limit or (self._room < 0 and len(self.rows) > 1):
            self._room += self.rows.popleft().size
            self._bad_before = self.rows[0].bad_before
            self.older += 1


def _sender_name(envelope: Json | None) -> str | None:
    name = envelope and envelope["from"].get("name")
    return names.fold(name) if type(name) is str else None


def from_seq(seq: int) -> Json:
    return {"deliver_policy": "by_start_sequence", "opt_start_seq": seq}


def from_time(seconds: float) -> Json:
    start = datetime.fromtimestamp(max(0.0, seconds), timezone.utc)
    return {"deliver_policy": "by_start_time", "opt_start_time": start.isoformat()}


class HistoryReader:
    """The reader of channel history. It runs one read at a time."""

    def __init__(self, ctx: Context) -> None:
        self._ctx = ctx
        self._stream = ctx.space.stream("CHAT")
        self._turn = asyncio.Lock()
        self._slots = itertools.cycle(range(_READER_SLOTS))
        self._pull_bytes = _LEAST_PULL_BYTES
        #: Which consumer last had our name and how far it had got, and since when that has stood.
        self._rival_progress: tuple[str, int] | None = None
        self._rival_progressed_at = 0.0

    async def describe(self, conn: Connection) -> Json:
        return await provision.stream_info(conn, self._stream)

    async def query(
        self, conn: Connection, channel: str, limit: int, since: float, sender: Route | None
    ) -> Page:
        """One call's page. ``since`` is epoch seconds by our clock, or 0."""
        try:
            return await self._query(conn, channel, limit, since, sender)
        except PermissionDeniedError as error:
            if error.operation != "publish":
                raise
            raise PermissionDeniedError(
                f"this credential may not read the history of the channel {channel!r}; have one "
                "minted with that channel in --allow-subscribe, by a current issuer",
                operation=error.operation,
                subject=error.subject,
            ) from error

    async def _query(
        self, conn: Connection, channel: str, limit: int, since: float, sender: Route | None
    ) -> Page:
        asked = time.time()
        info = await self.describe(conn)
        broker_now = jetstream.read_time(info["ts"])
        # The broker read its clock between our two readings, so what lies outside them is skew.
        skew = broker_now - min(max(broker_now, asked), time.time())
        subject = self._ctx.space.channel_filter(channel)
        name = None
        if sender and sender.by_name:
            name = sender.target
        elif sender:
            # Every grant for a channel's filter also covers this narrower one.
            subject = self._ctx.space.delivery_subject("channel", sender.target, channel)

        def new_page() -> Page:
            start = since + skew if since else 0
            return Page(limit, max_bytes=_PAGE_BYTES, since=start, strict=True, sender_name=name)

        return await self.read_newest(conn, subject, info, new_page)

    async def read_newest(
        self, conn: Connection, subject: str, info: Json, new_page: Callable[[], Page]
    ) -> Page:
        """Read ever longer tails of the stream that ``info`` describes, until one fills a page."""
        first = max(1, info["state"]["first_seq"])
        page = new_page()
        span = 2 * int(page.limit)
        while True:
            start = max(first, info["state"]["last_seq"] - span)
            await self.read(conn, subject, info, from_seq(start), page)
            if page.older or start == first:
                return page
            span *= 4 if page.last_seq else 16
            page = new_page()

    async def read_next(self, conn: Connection, subject: str, info: Json, seq: int) -> Page:
        """The rows that follow ``seq``: as many as are quick to read and cheap to hold."""
        page = Page()

        def is_full() -> bool:
            return len(page.rows) >= _BATCH or page.bytes_read >= _MOST_PULL_BYTES

        return await self.read(conn, subject, info, from_seq(seq + 1), page, is_full)

    async def read(
        self,
        conn: Connection,
        subject: str,
        info: Json,
        start: Json,
        page: Page,
        is_full: Callable[[], bool] = lambda: False,
    ) -> Page:
        """Read into ``page`` from ``start`` up to the present, or until it ``is_full``.

        The present is no earlier than the end of the stream that ``info`` describes.
        """
        expires = _TURN_EXPIRES
        through = info["state"]["last_seq"] if info["config"]["num_replicas"] > 1 else 0
        async with self._turn:
            while True:
                reached = page.last_seq
                config = (from_seq(reached + 1) if reached else start) | {
                    "name": self._consumer_name(conn),
                    # No two are alike, so the broker refuses a create while the name is in use.
                    "description": os.urandom(12).hex(),
                    "filter_subject": subject,
                    "ack_policy": "none",
                    "mem_storage": True,
                    "inactive_threshold": nanos(expires),
                }
                if consumer := await self._create(conn, config):
                    if await self._take_turn(conn, consumer, page, is_full, through):
                        return page
                    if page.last_seq == reached:
                        # The link may be so slow that the consumer expired before its first pull.
                        expires = min(2 * expires, _LONGEST_TURN_EXPIRES)
                await asyncio.sleep(random.uniform(0.01, 0.05))
                if through:
                    # No replica would ever get there if the stream has been made anew.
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
            observer = is_observing_bearer(credential)
        return (
            f"hist_{reader}_{next(self._slots)}" if observer or not identity.lifecycle_uid else own
        )

    async def _create(self, conn: Connection, config: Json) -> Json | None:
        """The broker's description of the new consumer, or None if the name is in use."""
        subject, request = jetstream.create_request(self._stream, config)
        check_publish(self._ctx, subject)
        for timeout in jetstream.CREATE_TIMEOUTS:
            creating = self._ctx.scope.task(jetstream.api(conn, subject, request))
            if await jetstream.is_answered(conn, creating, timeout):
                break
            creating.cancel()
            await self._free_name(conn, config["name"])
        try:
            return creating.result()
        except BrokerError as error:
            if not jetstream.has_code(error, *_NAME_IN_USE):
                raise
        if jetstream.is_clustered(conn) and not await self._is_alive(conn, config["name"]):
            await self._free_name(conn, config["name"])
        return None

    async def _is_alive(self, conn: Connection, name: str) -> bool:
        """False for a consumer that should have expired, and has not.

        One whose node is down never does. One that expires during an election stays for up to a
        minute, until its node asks the new leader to delete it.
        """
        looking = self._ctx.scope.task(
            jetstream.find(conn, subjects.consumer_info(self._stream, name))
        )
        is_answered = await jetstream.is_answered(conn, looking, _TURN_EXPIRES)
        looking.cancel()
        if not is_answered or looking.exception():
            return False
        info = looking.result()
        return info is None or not self._is_overdue(info)

    def _is_overdue(self, info: Json) -> bool:
        """Whether the consumer that has our name has delivered nothing for its whole lifetime."""
        progress = info["created"], info["delivered"]["consumer_seq"]
        if progress != self._rival_progress:
            self._rival_progress = progress
            self._rival_progressed_at = time.monotonic()
        lifetime = info["config"].get("inactive_threshold", 0) / 1e9
        still_for = time.monotonic() - self._rival_progressed_at
        return bool(still_for > max(lifetime, _TURN_EXPIRES) + _EXPIRY_JITTER)

    async def _free_name(self, conn: Connection, name: str) -> None:
        """The cluster drops the consumer even if its own node is not there to answer."""
        deleting = conn.request(subjects.consumer_delete(self._stream, name))
        await asyncio.wait([deleting], timeout=_DELETE_TIME)

    async def _take_turn(
        self,
        conn: Connection,
        consumer: Json,
        page: Page,
        is_full: Callable[[], bool],
        through: int,
    ) -> bool:
        try:
            done = await self._fill(conn, consumer, page, is_full)
            if done and not page.more and page.last_seq < through:
                done = await self._has_no_more(conn, consumer, through)
        finally:
            ending = self._ctx.scope.task(self._end_turn(conn, consumer))
        await shielded(ending)
        return done

    async def _fill(
        self, conn: Connection, consumer: Json, page: Page, is_full: Callable[[], bool]
    ) -> bool:
        """Returns False if the consumer was lost, or somebody else took any of its rows."""
        pending = consumer["num_pending"]
        # A broker may limit its pulls, and then says so in each consumer's config.
        batch = min(_BATCH, consumer["config"].get("max_batch") or _BATCH)
        count = 0
        while count < pending:
            if is_full():
                page.more = True
                break
            rows = await self._pull(conn, consumer, min(batch, pending - count))
            if rows is None:
                return False
            if not rows:
                info = await self._if_still_ours(conn, consumer)
                return info is not None and info["delivered"]["consumer_seq"] == count
            for row in rows:
                count += 1
                if row[0].delivery != count:
                    return False
                page.add(*row)
            if not rows[-1][0].pending:
                break
        return True

    async def _has_no_more(self, conn: Connection, consumer: Json, through: int) -> bool:
        """Whether the consumer's replica reaches ``through``, with no row left unread."""
        reached = await batches.drained_through(conn, self._stream, consumer["name"])
        return reached >= through and await self._if_still_ours(conn, consumer) is not None

    async def _pull(
        self, conn: Connection, consumer: Json, count: int
    ) -> list[batches.Pulled] | None:
        """The next rows, or None if the consumer is no longer ours."""
        began = time.monotonic()
        # This request leaves right behind the pull, so it tells whose consumer served it, even
        # if that has expired by the time that the rows have crossed a slow link.
        proof = self._ctx.scope.task(self._if_still_ours(conn, consumer, math.inf))
        try:
            rows = await batches.fetch(
                conn, self._stream, consumer["name"], count, self._pull_bytes
            )
            ours = await with_timeout(REQUEST_TIMEOUT, proof, "checking the history consumer")
        except BrokerError as error:
            if jetstream.is_transient(error):
                return None
            raise
        finally:
            proof.cancel()
        self._fit_pulls(time.monotonic() - began, sum(len(row[3]) for row in rows))
        return rows if ours else None

    def _fit_pulls(self, seconds: float, size: int) -> None:
        """A pull should arrive well before its consumer expires, and delay other traffic little."""
        if seconds > _TURN_EXPIRES / 2:
            self._pull_bytes = max(_LEAST_PULL_BYTES, self._pull_bytes // 4)
        elif seconds < _TURN_EXPIRES / 8 and size > self._pull_bytes / 4:
            self._pull_bytes = min(_MOST_PULL_BYTES, self._pull_bytes * 4)

    async def _if_still_ours(
        self, conn: Connection, consumer: Json, timeout: float = REQUEST_TIMEOUT
    ) -> Json | None:
        subject = subjects.consumer_info(self._stream, consumer["name"])
        try:
            info = await jetstream.api(conn, subject, timeout=timeout)
        except BrokerError as error:
            if jetstream.has_code(error, jetstream.CONSUMER_NOT_FOUND, jetstream.STREAM_NOT_FOUND):
                return None
            raise
        ticket = consumer["config"]["description"]
        return info if info["config"].get("description") == ticket else None

    async def _end_turn(self, conn: Connection, consumer: Json) -> None:
        if await self._if_still_ours(conn, consumer):
            await jetstream.find(conn, subjects.consumer_delete(self._stream, consumer["name"]))
