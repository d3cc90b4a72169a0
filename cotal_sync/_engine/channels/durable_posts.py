"""The inbox in which the delivery daemon leaves a member's durable copies of posts."""

from __future__ import annotations

from collections.abc import Callable

from cotal_sync._engine.context import Context
from cotal_sync._engine.receiving.consumer import PullConsumer
from cotal_sync._engine.receiving.leases import Lease
from cotal_sync._nats import jetstream, subjects
from cotal_sync._nats.connection import Connection
from cotal_sync._nats.frames import parse_headers
from cotal_sync._wire.envelopes import copy_limit, open_frame
from cotal_sync._wire.identity import describe_grants
from cotal_sync._wire.jsontext import Json
from cotal_sync.errors import BadMessageError, BrokerError


class DurablePostConsumer:
    """The consumer of a member's durable copies of posts."""

    def __init__(
        self, ctx: Context, accept: Callable[[Json, int, Lease], None], demand: Callable[[], int]
    ) -> None:
        self._ctx = ctx
        self._accept = accept
        stream, name = ctx.space.stream("DLV"), ctx.identity.consumer("dlv")
        self.consumer = PullConsumer(ctx, stream, name, demand, self._on_message)
        self.bound = False
        #: Tells whether the daemon is making copies of a channel's posts for this endpoint.
        self.is_member: Callable[[str], bool] = lambda _: False
        self._full = False

    async def bind(self, conn: Connection) -> None:
        """An endpoint may rightly have no such consumer. Its channels are then live only."""
        self.bound = await self._bind(conn)

    async def _bind(self, conn: Connection) -> bool:
        ctx, stream, name = self._ctx, self.consumer.stream, self.consumer.name
        if not ctx.authed or describe_grants(ctx.credential, ctx.identity, ctx.space).read == ():
            return False
        if ctx.exclusions()(subjects.consumer_info(stream, name)):
            return False
        ctx.check_publish(subjects.next_message(stream, name))
        try:
            await self.consumer.bind(conn)
        except BrokerError as error:
            if not jetstream.has_code(error, jetstream.CONSUMER_NOT_FOUND):
                raise
            return False
        return True

    def _on_message(self, lease: Lease, subject: str, headers: bytes, body: bytes) -> None:
        fields = parse_headers(headers)
        self._check_full(fields, lease.metadata.pending)
        try:
            post = open_frame(fields, body)
        except BadMessageError as error:
            self.consumer.leases.reject(lease, error)
            return
        if post["from"]["id"] == self._ctx.identity.id:
            self.consumer.leases.ack(lease)
        else:
            self._accept(post, len(body), lease)

    def _check_full(self, fields: dict[str, str], pending: int) -> None:
        try:
            limit = copy_limit(fields)
        except BadMessageError as error:
            self._ctx.error(error)
            return
        was_full = self._full
        self._full = limit is not None and pending >= limit - 1
        if not self._full or was_full:
            return
        if self._ctx.host.listens("stored-copies-full"):
            self._ctx.host.emit("stored-copies-full", limit)
        else:
            self._ctx.warn(
                "stored-copies-full",
                f"the broker keeps {limit} durable posts for a member, and that many were "
                "waiting, so older ones may be lost",
            )
