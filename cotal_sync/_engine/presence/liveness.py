"""Probes a plane's liveness, and answers probes for a plane that this endpoint serves."""

from __future__ import annotations

import asyncio
import contextlib
import uuid
from collections.abc import Callable

from cotal_sync._engine.context import Context
from cotal_sync._nats.connection import Connection, status_of
from cotal_sync._wire.names import quoted
from cotal_sync._wire.presence import Liveness, read_liveness, write_liveness
from cotal_sync.errors import CotalError
from cotal_sync.types import Plane

_MAX_QUEUED_PROBES = 256


class _StateReader:
    """A user's ``read_state``, whose calls never overlap, even across connections."""

    def __init__(self, ctx: Context, read_state: Callable[[], object]) -> None:
        self._ctx = ctx
        self._read_state = read_state
        self._call: asyncio.Future[object] | None = None

    async def read(self) -> object:
        if self._call and not self._call.done():
            await asyncio.wait([self._call])
        call = self._call = asyncio.ensure_future(self._ctx.host.offload(self._read_state))
        await asyncio.wait([call])
        return call.result()


class Responders:
    """An endpoint's liveness probes, and the planes that it answers for."""

    def __init__(self, ctx: Context) -> None:
        self._ctx = ctx
        self._states: dict[str, _StateReader] = {}
        self._serving: dict[str, tuple[Connection, str, asyncio.Task[None]]] = {}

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
        await self._listen(
            self._ctx.connections.connected(), plane, _StateReader(self._ctx, read_state)
        )

    async def bind(self, conn: Connection) -> None:
        for plane, state in list(self._states.items()):
            await self._listen(conn, plane, state)

    async def _listen(self, conn: Connection, plane: str, state: _StateReader) -> None:
        probes: asyncio.Queue[str] = asyncio.Queue(_MAX_QUEUED_PROBES)

        def on_probe(subject: str, reply: str, _headers: bytes, _body: bytes) -> None:
            # Without this check, a peer could make us publish wherever our credential allows.
            if not reply.startswith(f"{subject}.reply."):
                self._ctx.warn(
                    "probe-dropped",
                    f"ignored a probe on {quoted(subject)}: its reply subject {quoted(reply)} "
                    "is not beneath it",
                )
                return
            with contextlib.suppress(asyncio.QueueFull):  # The prober then reports unknown.
                probes.put_nowait(reply)

        subject = self._ctx.space.liveness_subject(plane, "*.*")
        sid = await conn.subscribe_confirmed(subject, on_probe, self._ctx.error, f"live.{plane}")
        if previous := self._serving.get(plane):
            previous[0].unsubscribe(previous[1])
            previous[2].cancel()
        answering = conn.scope.spawn(_answer(conn, plane, state, probes))
        self._states[plane] = state
        self._serving[plane] = (conn, sid, answering)
        # Until the broker has dropped the earlier subscription, it may still pick that one.
        await conn.flush()


async def _answer(
    conn: Connection, plane: str, state: _StateReader, probes: asyncio.Queue[str]
) -> None:
    instance = str(uuid.uuid4())
    while True:
        reply = await probes.get()
        conn.publish(reply, write_liveness(plane, await state.read(), instance))
