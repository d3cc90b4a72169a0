"""Finds out when an inbox in a cluster has delivered everything that its stream has stored.

The inbox's own description cannot say. It comes from the consumer's leader, whose copy of the
stream may be behind, and it leaves out the deliveries that are still being replicated. A credential
may not ask the stream either. So the endpoint sends a DM to itself, a *barrier*: once that has been
delivered, so has every DM before it.
"""

from __future__ import annotations

import asyncio
import uuid
from collections.abc import Coroutine, Hashable
from time import monotonic
from typing import Any, NamedTuple

from cotal_sync._engine.context import Context
from cotal_sync._engine.ports import now_ms
from cotal_sync._nats import jetstream
from cotal_sync._nats.connection import Connection
from cotal_sync._nats.scope import shielded
from cotal_sync._wire import extensions
from cotal_sync._wire.envelopes import EnvelopeEncoder, id_header, seal
from cotal_sync.errors import CotalError

_MAX_REMEMBERED = 256
#: Seconds after which another is sent, since a purge of the stream may have taken the first.
_REPEAT_AFTER = 10.0


class _Barrier(NamedTuple):
    seq: asyncio.Task[int]
    sent_at: float


class Barriers:
    """The barriers that this endpoint has sent, each for one occasion."""

    def __init__(self, ctx: Context) -> None:
        self._ctx = ctx
        self._sent: dict[Hashable, _Barrier] = {}

    async def seq_for(self, conn: Connection, occasion: Hashable) -> int:
        """A sequence after every DM that was stored when this occasion was first given.

        It is 0 if the broker refuses barriers.
        """
        barrier = self._sent.get(occasion)
        if barrier is None or _has_failed(barrier.seq):
            barrier = self._begin(occasion, self._send(conn))
        elif barrier.seq.done() and monotonic() - barrier.sent_at > _REPEAT_AFTER:
            barrier = self._begin(occasion, self._repeat(conn, barrier.seq.result()))
        return await shielded(barrier.seq)

    def _begin(self, occasion: Hashable, sending: Coroutine[Any, Any, int]) -> _Barrier:
        if len(self._sent) >= _MAX_REMEMBERED:
            del self._sent[next(iter(self._sent))]
        self._sent[occasion] = _Barrier(self._ctx.scope.task(sending), monotonic())
        return self._sent[occasion]

    async def _repeat(self, conn: Connection, earlier: int) -> int:
        # An inbox that stays behind would never reach the newest. A new stream starts lower.
        return min(earlier, await self._send(conn))

    async def _send(self, conn: Connection) -> int:
        ctx = self._ctx
        own_id = ctx.identity.id
        message_id = str(uuid.uuid4())
        content = f'"parts":[{{"kind":"{extensions.BARRIER}"}}]'
        draft = EnvelopeEncoder(ctx.space.name, ctx.sender).draft(message_id, now_ms(), content)
        subject = ctx.space.delivery_subject("dm", own_id, own_id)
        try:
            ack = await jetstream.store(
                conn, subject, seal(draft, "dm", own_id), id_header(message_id)
            )
        except CotalError as error:
            if jetstream.is_transient(error):
                raise
            # The stream is full, or the credential is narrower than Cotal's. A turn must still end.
            return 0
        return int(ack["seq"])


def _has_failed(task: asyncio.Task[int]) -> bool:
    return task.done() and (task.cancelled() or task.exception() is not None)
