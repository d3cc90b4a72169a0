"""The stand-in daemon's record of which role requests were taken or cancelled."""

from __future__ import annotations

import asyncio
import base64
import re
from functools import partial
from typing import Annotated, Any

from attrs import define
from msgspec import Meta, Struct, field

from cotal_sync._engine import now_ms
from cotal_sync._nats import jetstream, subjects
from cotal_sync._nats.connection import Connection
from cotal_sync._nats.jetstream import Json
from cotal_sync._wire.names import Space, js_length
from cotal_sync._wire.shapes import read_as
from cotal_sync.errors import BrokerError
from cotal_sync.testing._daemon_wire import Refusal, decode, send_notice

_MAX_RECORDS = 100_000

_Ordinal = Annotated[int, Meta(ge=1, lt=2**53)]


class _Query(Struct):
    """The arguments that name a role request."""

    seq: _Ordinal
    id: str | None = None

    def __post_init__(self) -> None:
        if js_length(self.id or "") > 256:
            raise ValueError("the id is too long")


class _Holder(Struct):
    id: str
    name: Annotated[str, Meta(min_length=1, max_length=128)]


class _Take(_Query, kw_only=True):
    """A holder's claim to the ``count``-th delivery of a request, in the stream of one epoch."""

    count: _Ordinal
    epoch: str
    holder: _Holder = field(name="from")


@define
class _Request:
    """A role request, which is waiting until it has either a ``taker`` or a ``removal``."""

    epoch: str
    seq: int
    id: Any
    role: str
    sender: str
    taker: Json | None = None
    previous: Json | None = None
    count: int = 0
    at: int = 0
    revision: int = 0
    removal: str | None = None

    def holders(self) -> Json:
        return {"taker": self.taker} | ({"previous": self.previous} if self.previous else {})

    def status(self) -> Json:
        known = {"seq": self.seq, "role": self.role}
        if self.removal:
            return known | {"state": "cancelled", "removal": self.removal}
        if self.taker:
            return known | {"state": "taken", "at": self.at} | self.holders()
        return known | {"state": "waiting"}


class TaskRecords:
    """The stand-in daemon's table of role requests.

    Each decision is made with no await in it, so a take and a cancel cannot both win. An *epoch* is
    the time when the task stream was created, which tells it from an earlier stream of that name.
    """

    def __init__(self, space: Space) -> None:
        self._space = space
        self._stream = space.stream("TASK")
        #: The stream's last description. A backlog of takes gets its epoch from one reading.
        self._stream_info: Json | None = None
        self._records: dict[tuple[str, int], _Request] = {}
        #: Notices that the broker has not confirmed, by message id.
        self._owed: dict[str, tuple[str, str, Json]] = {}

    def send_owed_notices(self, conn: Connection) -> None:
        for message_id in self._owed:
            conn.scope.spawn(self._send(conn, message_id))

    async def take(self, conn: Connection, role: str, caller: str, body: Json) -> None:
        take = read_as(body, _Take)
        if take.holder.id != caller or take.id is None:
            raise Refusal("a take needs its sender's id, and the request's", "mismatch")
        epoch, request, queued = await self._look_up(conn, take.seq)
        if take.epoch != epoch:
            raise Refusal("that copy came from an earlier stream", "mismatch")
        if request and queued and (request.role, request.id) != (role, take.id):
            raise Refusal(f"another request is stored at {take.seq}", "mismatch")
        if request and request.removal and request.id == take.id:
            raise Refusal("its sender cancelled it", "cancelled")
        if not (request and queued):
            raise Refusal("it has left the queue", "gone")
        same_holder = request.taker is not None and request.taker["id"] == caller
        if same_holder and take.count == request.count:
            return
        if take.count <= request.count:
            raise Refusal(f"it was taken on delivery {request.count}", "taken")
        if not same_holder:
            request.previous = request.taker
        request.taker = {"id": caller, "name": take.holder.name}
        request.count = take.count
        request.at = now_ms()
        request.revision += 1
        self._keep(request)
        if not same_holder:
            self._notify(conn, request, take.holder.name)

    async def status(self, conn: Connection, caller: str, args: Json) -> Json:
        request = await self._own_request(conn, caller, args)
        return request.status() if request else {"state": "unknown", "seq": args["seq"]}

    async def cancel(self, conn: Connection, caller: str, args: Json) -> Json:
        request = await self._own_request(conn, caller, args)
        if request is None:
            return {"state": "unknown", "seq": args["seq"]}
        if request.taker is None and request.removal in (None, "pending"):
            request.removal = "pending"
            self._keep(request)
            deletion = {"seq": request.seq, "no_erase": True}
            try:
                await jetstream.api(conn, subjects.message_delete(self._stream), deletion)
                request.removal = "deleted"
            except BrokerError:
                request.removal = "already-gone"
        return request.status()

    async def _own_request(self, conn: Connection, caller: str, args: Json) -> _Request | None:
        query = read_as(args, _Query)
        _, request, _ = await self._look_up(conn, query.seq)
        own = request and request.sender == caller and query.id in (None, request.id)
        return request if own else None

    async def _look_up(self, conn: Connection, seq: int) -> tuple[str, _Request | None, bool]:
        """The stream's epoch, what is known of the request, and whether it is still queued."""
        epoch, found = await self._read(conn, seq)
        request = self._records.get((epoch, seq))
        if found and not request:
            role, _, sender = found["message"]["subject"].split(".", 3)[3].partition(".")
            body = decode(base64.b64decode(found["message"].get("data", "")))
            request = _Request(epoch, seq, body.get("id"), role, sender)
        return epoch, request, found is not None

    async def _read(self, conn: Connection, seq: int) -> tuple[str, Json | None]:
        """The stream's epoch, and the message at this sequence."""
        get = partial(jetstream.find, conn, subjects.message_get(self._stream), {"seq": seq})
        if (info := self._stream_info) and seq <= info["state"]["last_seq"]:
            # A stream that has been created since would hold only messages of a later time.
            last_stored = jetstream.read_time(info["state"]["last_ts"])
            found = await get()
            if found and jetstream.read_time(found["message"]["time"]) <= last_stored:
                return info["created"], found
        describe = jetstream.api(conn, subjects.stream_info(self._stream))
        info, found = await asyncio.gather(describe, get())
        self._stream_info = info
        return info["created"], found

    def _keep(self, request: _Request) -> None:
        self._records[request.epoch, request.seq] = request
        if len(self._records) > _MAX_RECORDS:
            del self._records[next(iter(self._records))]

    def _notify(self, conn: Connection, request: _Request, taker: str) -> None:
        epoch = re.sub("[^0-9A-Za-z]", "", request.epoch)
        message_id = f"anycast.{epoch}.{request.seq}.{request.revision}"
        event = "redelivered" if request.previous else "taken"
        notice = {"seq": request.seq, "role": request.role, "event": event} | request.holders()
        text = f"Request {request.seq} for {request.role} is now with {taker}."
        self._owed[message_id] = request.sender, text, {"cotalAnycastNotice": notice}
        conn.scope.spawn(self._send(conn, message_id))

    async def _send(self, conn: Connection, message_id: str) -> None:
        to, text, data = self._owed[message_id]
        await send_notice(conn, self._space, to, message_id, text, data)
        del self._owed[message_id]
