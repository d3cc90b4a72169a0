"""Writes an endpoint's own presence row: at once when it changes, and on every heartbeat."""

from __future__ import annotations

import asyncio
import contextlib
import os
import random
from collections.abc import Callable
from time import monotonic

from cotal_sync._engine.connection import provision
from cotal_sync._engine.context import Context
from cotal_sync._engine.ports import now_ms
from cotal_sync._engine.presence.cache import RosterCache, steady_ms, through_election
from cotal_sync._nats import batches, jetstream, subjects
from cotal_sync._nats.connection import REQUEST_TIMEOUT, Connection
from cotal_sync._nats.scope import Condition
from cotal_sync._nats.watch import Entry
from cotal_sync._rules.own_presence import PresenceWriteFailure, WriteHealth
from cotal_sync._rules.roster import Moment
from cotal_sync._rules.siblings import SharedRow
from cotal_sync._wire import jsontext
from cotal_sync._wire.jsontext import Json
from cotal_sync._wire.presence import LASTING_INBOX
from cotal_sync.errors import (
    BrokerError,
    CotalError,
    MessageTooLargeError,
    NotConnectedError,
    PermissionDeniedError,
    PresenceWriteStuckError,
)

#: Gives the endpoint's row, from the time in epoch ms and whether the row is to say offline.
RowSource = Callable[[int, bool], Json]

#: JetStream's codes for a write that expected another revision.
_WRONG_REVISION = (10071, 10164)
_GUARDED_TRIES = 10
_WATCH_WAIT = 0.1


class PresenceWriter:
    """The writer of an endpoint's own presence row.

    Other processes with the same identity, its *siblings*, write that row too, and each write
    merges in the siblings' state. So a write is *guarded*: the broker refuses it if the row has
    changed since this process last saw it. The guard is left out if a watch shows no sibling.
    """

    def __init__(self, ctx: Context, row: RowSource, cache: RosterCache) -> None:
        self._ctx = ctx
        self._cache = cache
        self._row = row
        self._subject = ctx.space.key_subject("presence", ctx.identity.id)
        self._ttl = ctx.settings.presence_ttl
        self._conn: Connection | None = None
        self._health: WriteHealth | None = None
        self._is_registered = False
        heartbeat = ctx.settings.heartbeat_interval
        self._shared = SharedRow(os.urandom(6).hex(), self._ttl * 1000, heartbeat * 1000)
        self._observed = Condition()
        self._stream = ctx.space.bucket_stream("presence")
        #: Whether the credential has no Direct Get, so only the watch shows a sibling's writes.
        self.learns_from_watch = False
        cache.on_own_row = self._observe
        cache.rewrite_own_row = self._rewrite

    async def bind(self, conn: Connection, *, first: bool) -> None:
        """Start the heartbeats. A failed write fails the first bind, but never a reconnect."""
        self._conn = conn
        self.learns_from_watch = self._ctx.exclusions()(subjects.direct_get(self._stream))
        self._health = WriteHealth(self._ctx.space.bucket("presence"), self._ttl * 1000)
        conn.on_close(self.pause)
        self._is_registered = True
        if first:
            await self.write(conn)
        else:
            self._beat()
        conn.scope.every(self._ctx.settings.heartbeat_interval, self._beat)

    def pause(self) -> None:
        self._conn = None
        self._health = None

    def failure(self) -> PresenceWriteFailure | None:
        return self._health.failure(steady_ms()) if self._health else None

    def _rewrite(self) -> bool:
        """Write now in the background, if this endpoint has a row. Returns whether it has."""
        if self._conn:
            self._conn.scope.spawn(self.write(self._conn))
        return self._conn is not None

    def _observe(self, row: Json, entry: Entry, now: Moment) -> None:
        """Take note of a row under our own key, which the watch has delivered."""
        if entry.revision <= self._shared.revision or not self._may_have_siblings():
            return
        listed = self._shared.observe(row, entry.revision, entry.stored, now.broker - now.steady)
        self._observed.notify_all()
        if not (listed or entry.replayed):
            # The sibling does not know of this process, and would write an offline row at its stop.
            self._beat()

    async def write_when_connected(self) -> None:
        await through_election(await self._ctx.connections.connection(), self.write)

    async def write(self, conn: Connection, timeout: float = REQUEST_TIMEOUT) -> None:
        health = self._health
        if health is None:
            return
        number = health.start()
        try:
            await self._put(conn, timeout, offline=False)
        except CotalError as error:
            if health is self._health and health.failed(number, str(error), steady_ms(), now_ms()):
                self._report_stuck()
            raise
        health.succeeded(number)

    async def say_goodbye(self, conn: Connection) -> None:
        self.pause()
        if self._is_registered:
            with contextlib.suppress(CotalError):
                await self._put(conn, REQUEST_TIMEOUT, offline=True)
                self._is_registered = False

    async def _put(self, conn: Connection, timeout: float, *, offline: bool) -> None:
        deadline = monotonic() + timeout
        for attempt in range(_GUARDED_TRIES):
            if not self._needs_guard():
                break
            revision = self._shared.revision
            guard = f"NATS/1.0\r\nNats-Expected-Last-Subject-Sequence: {revision}\r\n\r\n"
            try:
                return await self._store(conn, guard.encode(), deadline, offline=offline)
            except BrokerError as error:
                if not jetstream.has_code(error, *_WRONG_REVISION):
                    raise
            await asyncio.sleep(random.uniform(0, 0.01 * attempt))
            await self._read_newer_row(conn, revision)
            if not offline and conn is not self._conn:
                # A retry now could overwrite the offline record.
                raise NotConnectedError("the connection is being closed")
        # Write unguarded. That may briefly undo a sibling's change, but keeps the row alive.
        return await self._store(conn, b"", deadline, offline=offline)

    def _may_have_siblings(self) -> bool:
        identity = self._ctx.identity
        return self._ctx.authed or identity.actor != identity.connection_id

    def _needs_guard(self) -> bool:
        if self._cache.following:
            return bool(self._shared.others)
        return self._may_have_siblings() and (self._cache.watching or not self.learns_from_watch)

    async def _read_newer_row(self, conn: Connection, revision: int) -> None:
        """Find out what has been written since ``revision``."""
        shared = self._shared
        if self.learns_from_watch:
            await self._observed.wait_for(lambda: shared.revision != revision, _WATCH_WAIT)
            return
        try:
            found = await batches.read_last(conn, self._stream, self._subject)
        except (BrokerError, PermissionDeniedError):
            self.learns_from_watch = True
            return
        if found is None:
            shared.revision = 0
        elif row := self._cache.decode(self._ctx.identity.id, found.value):
            shared.observe(row, found.revision, found.stored, found.stored - steady_ms())
        else:
            shared.revision = found.revision

    async def _store(
        self, conn: Connection, headers: bytes, deadline: float, *, offline: bool
    ) -> None:
        own = self._row(now_ms(), offline)
        if not (self._ctx.authed or self._ctx.identity.private):
            own = own | {LASTING_INBOX: True}
        body = jsontext.dump(self._shared.compose(own, steady_ms()))
        size = len(headers) + len(body)
        if size > conn.max_payload:
            raise MessageTooLargeError(
                f"the presence row is {size} bytes; the broker's limit is {conn.max_payload}",
                size=size,
                limit=conn.max_payload,
            )
        timeout = max(0.0, deadline - monotonic())
        reply = await conn.request(self._subject, body, timeout, headers=headers)
        ack = jetstream.read_answer(self._subject, reply)
        self._shared.written(own, ack.get("seq", 0), steady_ms())

    def _beat(self) -> None:
        if conn := self._conn:
            conn.scope.spawn(self._write_beat(conn))

    async def _write_beat(self, conn: Connection) -> None:
        try:
            # A heartbeat that takes longer than the TTL would arrive already expired.
            await self.write(conn, min(REQUEST_TIMEOUT, self._ttl))
        except CotalError as error:
            if conn is self._conn:
                self._ctx.warn("heartbeat-failed", f"a presence heartbeat failed: {error}")
            if jetstream.has_code(error, jetstream.NO_RESPONDERS) and not self._ctx.authed:
                with contextlib.suppress(CotalError):  # The bucket may have been deleted.
                    await provision.open_bucket(self._ctx, conn, "presence")
                    await self.write(conn)

    def _report_stuck(self) -> None:
        if failure := self.failure():
            self._ctx.warning(
                PresenceWriteStuckError(
                    f"{failure.consecutive_failures} presence writes to {failure.bucket} have "
                    f"failed over {failure.duration:.1f} s, so peers may see this endpoint as "
                    f"offline. Other writes may be failing too. The last error: {failure.error}",
                    bucket=failure.bucket,
                    since=failure.since,
                    consecutive_failures=failure.consecutive_failures,
                    ttl=self._ttl,
                    last_error=failure.error,
                )
            )
