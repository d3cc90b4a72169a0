"""Probes a plane's liveness, and answers probes for a plane that this endpoint serves."""

from __future__ import annotations

import asyncio
import contextlib
import uuid
from collections.abc import Callable

from cotal_sync._mesh.context import Context
from cotal_sync._transport.connection import Connection
from cotal_sync._transport.frames import status_of
from cotal_sync._wire.liveness import Liveness, read_answer, write_answer
from cotal_sync._wire.names import quoted
from cotal_sync.errors import CotalError

_MAX_QUEUED_PROBES = 256


async def probe(ctx: Context, plane: str, timeout: float) -> Liveness:
    conn = ctx.link.connected()
    subject = ctx.space.liveness_subject(plane, ctx.identity.id)
    try:
        reply = await conn.request(subject, timeout=timeout, reply_beneath=True)
    except CotalError:
        return Liveness(plane, "unknown")
    if status_of(reply.headers) == 503:
        return Liveness(plane, "unbound")
    return read_answer(plane, reply.body)


class Responders:
    def __init__(self, ctx: Context) -> None:
        self._ctx = ctx
        self._states: dict[str, Callable[[], object]] = {}
        self._serving: dict[str, tuple[Connection, str, asyncio.Task[None]]] = {}

    async def serve(self, plane: str, read_state: Callable[[], object]) -> None:
        await self._listen(self._ctx.link.connected(), plane, read_state)
        self._states[plane] = read_state

    async def bind(self, conn: Connection) -> None:
        for plane, read_state in list(self._states.items()):
            await self._listen(conn, plane, read_state)

    async def _listen(self, conn: Connection, plane: str, read_state: Callable[[], object]) -> None:
        probes: asyncio.Queue[str] = asyncio.Queue(_MAX_QUEUED_PROBES)

        def on_probe(subject: str, reply: str, _headers: bytes, _body: bytes) -> None:
            # Otherwise a peer could have us publish, with our rights, wherever it likes.
            if not reply.startswith(f"{subject}.reply."):
                self._ctx.warn(
                    "probe-dropped",
                    f"ignored a probe on {quoted(subject)}: its reply subject {quoted(reply)} "
                    "is not beneath it",
                )
                return
            with contextlib.suppress(asyncio.QueueFull):  # The prober grades silence unknown.
                probes.put_nowait(reply)

        subject = self._ctx.space.liveness_subject(plane, "*.*")
        sid = await conn.subscribe_confirmed(subject, on_probe, self._ctx.error, f"live.{plane}")
        if previous := self._serving.get(plane):
            previous[0].unsubscribe(previous[1])
            previous[2].cancel()
        answering = conn.scope.spawn(self._answer(conn, plane, read_state, probes))
        self._serving[plane] = conn, sid, answering
        await conn.flush()

    async def _answer(
        self,
        conn: Connection,
        plane: str,
        read_state: Callable[[], object],
        probes: asyncio.Queue[str],
    ) -> None:
        instance = str(uuid.uuid4())
        while True:
            reply = await probes.get()
            try:
                state = await self._ctx.host.offload(read_state)
            except Exception:
                state = "unknown"
            conn.publish(reply, write_answer(plane, state, instance))
