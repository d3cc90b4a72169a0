"""Sends and answers liveness probes for a *plane*: Cotal's manager or its delivery daemon."""

from __future__ import annotations

import asyncio
import uuid
from collections.abc import Callable

from cotal_sync._engine.context import Context
from cotal_sync._nats.connection import Connection
from cotal_sync._nats.frames import status_of
from cotal_sync._wire.names import quoted
from cotal_sync._wire.presence import Liveness, read_liveness, write_liveness
from cotal_sync.errors import CotalError
from cotal_sync.types import Plane

_MAX_QUEUED_PROBES = 256

#: The probes that await an answer: for each, its connection, reply subject and instance token.
_Probes = asyncio.Queue[tuple[Connection, str, str]]


class Responders:
    """An endpoint's liveness probes, and the planes that it answers for."""

    def __init__(self, ctx: Context) -> None:
        self._ctx = ctx
        #: A plane has one task for all connections, so its ``read_state`` calls never overlap.
        self._answering: dict[str, tuple[_Probes, asyncio.Task[None]]] = {}
        self._subscriptions: dict[str, tuple[Connection, str]] = {}

    async def probe(self, plane: Plane, timeout: float) -> Liveness:
        ctx = self._ctx
        conn = ctx.connections.connected()
        subject = ctx.space.liveness_subject(plane, ctx.identity.id)
        if ctx.exclusions()(subject):
            return Liveness(plane, "unknown")
        # The broker may refuse the request after the probe has ended on the refusal of its
        # reply subscription. Claim that second refusal, so that it emits no error event.
        conn.refusal_owners[subject] = lambda _: None
        try:
            reply = await conn.request(subject, timeout=timeout, reply_beneath=True)
        except CotalError:
            return Liveness(plane, "unknown")
        if status_of(reply.headers) == 503:
            return Liveness(plane, "unbound")
        return read_liveness(plane, reply.body)

    async def serve(self, plane: str, read_state: Callable[[], object]) -> None:
        conn = self._ctx.connections.connected()
        probes: _Probes = asyncio.Queue(_MAX_QUEUED_PROBES)
        await self._subscribe(conn, plane, probes)
        if earlier := self._answering.get(plane):
            earlier[1].cancel()
        answering = self._ctx.scope.spawn(self._answer(plane, probes, read_state))
        self._answering[plane] = probes, answering
        # Until the broker has dropped the earlier subscription, it may still send probes there.
        await conn.flush()

    async def bind(self, conn: Connection) -> None:
        for plane, (probes, _) in list(self._answering.items()):
            await self._subscribe(conn, plane, probes)

    async def _subscribe(self, conn: Connection, plane: str, probes: _Probes) -> None:
        instance = str(uuid.uuid4())

        def on_probe(subject: str, reply: str, _headers: bytes, _body: bytes) -> None:
            # Without this check, a peer could make us publish wherever our credential allows.
            if not reply.startswith(f"{subject}.reply."):
                self._ctx.warn(
                    "probe-dropped",
                    f"ignored a probe on {quoted(subject)}: its reply subject {quoted(reply)} "
                    "is not beneath it",
                )
            elif not probes.full():  # If it is full, the prober times out and reports unknown.
                probes.put_nowait((conn, reply, instance))

        subject = self._ctx.space.liveness_subject(plane, "*.*")
        sid = await conn.subscribe_confirmed(subject, on_probe, self._ctx.error, f"live.{plane}")
        if earlier := self._subscriptions.get(plane):
            earlier[0].unsubscribe(earlier[1])
        self._subscriptions[plane] = conn, sid

    async def _answer(self, plane: str, probes: _Probes, read_state: Callable[[], object]) -> None:
        while True:
            conn, reply, instance = await probes.get()
            if not conn.closed:
                state = await self._ctx.host.offload(read_state)
                conn.publish(reply, write_liveness(plane, state, instance))
