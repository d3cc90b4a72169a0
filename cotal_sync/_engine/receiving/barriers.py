"""Finds out when an inbox in a cluster has delivered everything that its stream has stored.

The inbox's own description cannot say. It comes from the consumer's leader, whose copy of the
stream may be behind, and it leaves out the deliveries that are still being replicated. A credential
may not ask the stream either. So the endpoint sends a DM to itself, a *barrier*: once that has been
delivered, so has every DM before it.
"""

from __future__ import annotations

import uuid
from time import monotonic
from typing import NamedTuple

from cotal_sync._engine.context import Context
from cotal_sync._engine.ports import now_ms
from cotal_sync._nats import jetstream
from cotal_sync._nats.connection import Connection
from cotal_sync._wire import extensions
from cotal_sync._wire.envelopes import EnvelopeEncoder, id_header, seal
from cotal_sync.errors import CotalError

_MAX_REMEMBERED = 256
#: Seconds for which one barrier is waited for. A purge of the stream may have taken it.
_USED_FOR = 10.0


class _Barrier(NamedTuple):
    seq: int
    sent_at: float


class Barriers:
    """The newest barrier of each turn that this endpoint has tried to end."""

    def __init__(self, ctx: Context) -> None:
        self._ctx = ctx
        self._newest: dict[str, _Barrier] = {}

    async def after(self, conn: Connection, turn_id: str, moment: float) -> int:
        """The sequence of a barrier that was sent after a monotonic time, or 0 if none may be."""
        barrier = self._newest.get(turn_id)
        if barrier is None or barrier.sent_at <= max(moment, monotonic() - _USED_FOR):
            sent_at = monotonic()
            barrier = _Barrier(await self._send(conn), sent_at)
            if len(self._newest) >= _MAX_REMEMBERED:
                del self._newest[next(iter(self._newest))]
            self._newest[turn_id] = barrier
        return barrier.seq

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
