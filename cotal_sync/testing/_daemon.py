"""A stand-in for Cotal's delivery daemon: its lease, and the requests that it answers.

Unlike the real one it keeps its records in memory, where they last as long as this object.
"""

from __future__ import annotations

import uuid
from collections.abc import Awaitable, Callable

from cotal_sync._engine import now_ms
from cotal_sync._nats.connection import Connection
from cotal_sync._nats.jetstream import Json
from cotal_sync._wire.names import Space
from cotal_sync.errors import CotalError
from cotal_sync.testing._daemon_channels import Channels
from cotal_sync.testing._daemon_tasks import TaskRecords
from cotal_sync.testing._daemon_wire import PRINCIPAL, Refusal, as_object, decode, encode, store

_LEASE_RENEWAL = 10.0

#: A function from the connection, the tokens of a request's subject, and its body to its reply.
_Responder = Callable[[Connection, list[str], Json], Awaitable[Json]]


class StandInDaemon:
    """A stand-in for Cotal's delivery daemon."""

    def __init__(self, space: Space) -> None:
        self._space = space
        self._tasks = TaskRecords(space)
        self._channels = Channels(space)
        self._operations = {
            "durableJoin": self._channels.join,
            "durableLeave": self._channels.leave,
            "listMemberships": self._channels.listing,
            "anycastStatus": self._tasks.status,
            "anycastCancel": self._tasks.cancel,
        }
        self._instance = ""

    async def bind(self, conn: Connection) -> None:
        """Start serving on a new connection."""
        self._instance = str(uuid.uuid4())
        lease = {"holder": PRINCIPAL, "since": now_ms(), "ready": True}
        key = self._space.key_subject("delivery", "lease.0")
        # Endpoints trust a notice only from the holder of the lease, so write the lease first.
        await store(conn, key, lease)
        conn.scope.every(_LEASE_RENEWAL, lambda: conn.scope.spawn(store(conn, key, lease)))
        await self._channels.bind(conn)
        self._tasks.send_owed_notices(conn)
        self._serve(conn, "ctl.delivery.*.*", "delivery", self._on_control)
        self._serve(conn, "take.*.*.*", "take", self._on_take)
        self._serve(conn, "live.delivery.*.*", "live.delivery", self._on_probe)

    def _serve(self, conn: Connection, route: str, queue: str, respond: _Responder) -> None:
        async def answer(subject: str, reply_to: str, body: bytes) -> None:
            try:
                reply = await respond(conn, subject.split("."), decode(body))
            except Refusal as refusal:
                reply = refusal.reply
            except ValueError as error:
                reply = Refusal(str(error), "mismatch" if queue == "take" else None).reply
            except CotalError as error:
                reply = Refusal(str(error), "busy" if queue == "take" else None).reply
            conn.publish(reply_to, encode(reply))

        def on_request(subject: str, reply_to: str, _headers: bytes, body: bytes) -> None:
            # The broker does not check a reply subject, so one outside this prefix
            # could be another peer's.
            if reply_to.startswith(f"{subject}.reply."):
                conn.scope.spawn(answer(subject, reply_to, body))

        conn.subscribe(f"{self._space.root}.{route}", on_request, queue=queue)

    async def _on_control(self, conn: Connection, tokens: list[str], request: Json) -> Json:
        caller = ".".join(tokens[-2:])
        op = str(request.get("op"))
        if as_object(request.get("from")).get("id") != caller:
            raise Refusal("from.id is not the subject's sender")
        if op == "anycastTakes":
            return {"ok": True, "data": {"takes": True}}
        if op not in self._operations:
            raise Refusal(f'op "{op[:100]}" not supported on the delivery control service')
        data = await self._operations[op](conn, caller, as_object(request.get("args")))
        return {"ok": True, "data": data}

    async def _on_take(self, conn: Connection, tokens: list[str], take: Json) -> Json:
        await self._tasks.take(conn, tokens[-3], ".".join(tokens[-2:]), take)
        return {"ok": True}

    async def _on_probe(self, *_: object) -> Json:
        return {"plane": "delivery", "responder": "bound", "instance": self._instance}
