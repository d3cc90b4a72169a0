"""Requests to the delivery daemon."""

from __future__ import annotations

from typing import Any

from cotal_sync._engine.context import Context
from cotal_sync._nats import jetstream, subjects
from cotal_sync._nats.connection import Connection
from cotal_sync._nats.frames import Metadata, status_of
from cotal_sync._wire import daemon, jsontext
from cotal_sync._wire.daemon import AnycastStatus, Membership
from cotal_sync._wire.jsontext import Json
from cotal_sync.errors import (
    BadMessageError,
    CotalError,
    DaemonError,
    DaemonUnavailableError,
    PermissionDeniedError,
)

_JOIN_TIMEOUT = 30.0


class DaemonClient:
    """A client of the delivery daemon."""

    def __init__(self, ctx: Context) -> None:
        self._ctx = ctx
        #: Every peer that has been seen to hold the delivery lease.
        self._holders: set[str] = set()

    async def lease(self, conn: Connection) -> Json:
        """The delivery lease, which is empty if there is none or we may not read it."""
        space = self._ctx.space
        stream = space.bucket_stream("delivery")
        if self._ctx.exclusions()(subjects.message_get(stream)):
            return {}
        try:
            value = await jetstream.read_key(
                conn, stream, space.key_subject("delivery", daemon.LEASE_KEY)
            )
            lease = jsontext.load_object(value) if value else {}
        except (PermissionDeniedError, BadMessageError):
            return {}
        if type(holder := lease.get("holder")) is str:
            self._holders.add(holder)
        return lease

    async def is_holder(self, sender: str) -> bool:
        if sender not in self._holders:
            await self.lease(self._ctx.connections.connected())
        return sender in self._holders

    async def join(self, conn: Connection, channel: str) -> Membership:
        data = await self._control(conn, "durableJoin", {"channel": channel}, _JOIN_TIMEOUT)
        return Membership(channel, daemon.read_generation(data), self._ctx.identity.lifecycle_uid)

    async def leave(self, conn: Connection, channel: str, held: Membership | None) -> None:
        """End every membership of the channel, those of our earlier lifecycles too."""
        query = {"lifecycleUid": self._ctx.identity.lifecycle_uid, "channel": channel}
        try:
            rows = daemon.read_memberships(await self._control(conn, "listMemberships", query))
        except DaemonUnavailableError:
            rows = [held] if held else []
        for row in rows:
            if row.lifecycle_uid is None:
                raise DaemonError("the delivery daemon is too old to end a membership; upgrade it")
            arguments = {"channel": channel, "generation": row.generation}
            await self._control(
                conn, "durableLeave", arguments | {"lifecycleUid": row.lifecycle_uid}
            )

    async def anycast(self, conn: Connection, op: str, seq: int, message_id: str) -> AnycastStatus:
        return daemon.read_status(await self._control(conn, op, {"seq": seq, "id": message_id}, 10))

    async def take(self, conn: Connection, metadata: Metadata, message_id: str, epoch: str) -> Json:
        identity = self._ctx.identity
        subject = self._ctx.space.take_subject(str(identity.role), identity.id)
        holder = {"id": identity.id, "name": self._ctx.settings.name}
        take = {"seq": metadata.seq, "id": message_id, "count": metadata.deliveries, "epoch": epoch}
        try:
            return await self._request(conn, subject, {"from": holder} | take, 5)
        except DaemonUnavailableError as error:
            raise await self._why_no_takes(conn, error) from None

    async def _why_no_takes(self, conn: Connection, absent: CotalError) -> CotalError:
        try:
            await self._control(conn, "anycastTakes", {})
        except DaemonUnavailableError:
            return absent
        except DaemonError as error:
            return DaemonError(f"the delivery daemon serves no takes, so upgrade it ({error})")
        return DaemonError("the delivery daemon is not serving takes yet")

    async def _control(self, conn: Connection, op: str, args: Json, timeout: float = 5) -> Any:
        subject = self._ctx.space.control_subject(self._ctx.identity.id)
        request = {"op": op, "args": args, "from": self._ctx.sender}
        reply = await self._request(conn, subject, request, timeout)
        if not reply["ok"]:
            raise DaemonError(f"the delivery daemon refused {op}: {daemon.refusal_text(reply)}")
        return reply.get("data")

    async def _request(self, conn: Connection, subject: str, body: Json, timeout: float) -> Json:
        reply = await conn.request(subject, jsontext.dump(body), timeout, reply_beneath=True)
        if status_of(reply.headers) == 503:
            raise DaemonUnavailableError(
                "no delivery daemon is running on this mesh; start it, for example with `cotal up`"
            )
        return daemon.read_reply(reply.body)
