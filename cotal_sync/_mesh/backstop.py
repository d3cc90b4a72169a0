"""The inbox in which the delivery daemon leaves a member's durable copies of posts."""

from __future__ import annotations

from collections.abc import Callable

from cotal_sync._mesh.context import Context
from cotal_sync._mesh.feed import Feed
from cotal_sync._mesh.leases import Copy
from cotal_sync._mesh.read_rights import check_publish
from cotal_sync._transport import jetstream
from cotal_sync._transport.connection import Connection
from cotal_sync._transport.frames import parse_headers
from cotal_sync._wire.checks import copy_limit, open_frame
from cotal_sync._wire.identity import describe_grants
from cotal_sync._wire.jsontext import Json
from cotal_sync.errors import BadMessageError, BrokerError


class Backstop:
    def __init__(
        self, ctx: Context, accept: Callable[[Json, int, Copy], None], demand: Callable[[], int]
    ) -> None:
        self._ctx, self._accept, self._demand = ctx, accept, demand
        self.feed = Feed(ctx, ctx.space.stream("DLV"), ctx.identity.consumer("dlv"), self)
        self._consumer = f"{self.feed.stream}.{self.feed.name}"
        self.bound = False
        self._full = False

    async def bind(self, conn: Connection) -> None:
        """An endpoint may rightly have no backstop. Its channels are then live only."""
        self.bound = await self._bind(conn)

    async def _bind(self, conn: Connection) -> bool:
        ctx, excluded = self._ctx, self._ctx.exclusions()
        if not ctx.authed or describe_grants(ctx.credential, ctx.identity, ctx.space).read == ():
            return False
        if excluded(f"$JS.API.CONSUMER.INFO.{self._consumer}"):
            return False
        check_publish(ctx, f"$JS.API.CONSUMER.MSG.NEXT.{self._consumer}")
        try:
            await self.feed.bind(conn)
        except BrokerError as error:
            if not jetstream.has_code(error, jetstream.CONSUMER_NOT_FOUND):
                raise
            return False
        return True

    async def find(self, conn: Connection) -> Json:
        return await jetstream.api(conn, f"CONSUMER.INFO.{self._consumer}")

    def demand(self) -> int:
        return self._demand() if self.bound else 0

    def on_copy(self, copy: Copy, subject: str, headers: bytes, body: bytes) -> None:
        fields = parse_headers(headers)
        self._check_full(fields, copy.stamp.pending)
        try:
            post = open_frame(fields, body)
        except BadMessageError as error:
            self.feed.leases.term(copy)
            self._ctx.reject(error)
            return
        if post["from"]["id"] == self._ctx.identity.id:
            self.feed.leases.ack(copy)
        else:
            self._accept(post, len(body), copy)

    def _check_full(self, fields: dict[str, str], pending: int) -> None:
        try:
            limit = copy_limit(fields)
        except BadMessageError as error:
            self._ctx.error(error)
            return
        was_full, self._full = self._full, limit is not None and pending >= limit - 1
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
