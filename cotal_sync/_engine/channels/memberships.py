"""Durable membership of channels, through the delivery daemon."""

from __future__ import annotations

import asyncio
import itertools

from cotal_sync._engine.channels.durable_posts import DurablePostConsumer
from cotal_sync._engine.context import Context
from cotal_sync._engine.daemon import DaemonClient
from cotal_sync._nats.connection import Connection
from cotal_sync._nats.scope import Condition
from cotal_sync._rules.backoff import daemon_delay
from cotal_sync._wire.daemon import Membership
from cotal_sync._wire.names import covers, is_concrete, is_family
from cotal_sync._wire.registry import Policy
from cotal_sync.errors import CotalError


class Memberships:
    """An endpoint's durable memberships, and the requests that are being retried for them."""

    def __init__(
        self, ctx: Context, daemon: DaemonClient, durable_posts: DurablePostConsumer
    ) -> None:
        self._ctx = ctx
        self._daemon = daemon
        self._durable_posts = durable_posts
        self._granted: dict[str, Membership] = {}
        #: Why each channel is live only, or None once it is durable.
        self._reasons: dict[str, str | None] = {}
        durable_posts.is_member = lambda channel: any(
            reason is None and covers(joined, channel) for joined, reason in self._reasons.items()
        )
        self._answered = Condition()
        self._requests: dict[str, asyncio.Task[None]] = {}

    def keep_joining(self, conn: Connection | None, channel: str, policy: Policy) -> None:
        """Ask for a membership until it is granted, if the channel can have one."""
        self._cancel_request(channel)
        self._reasons.pop(channel, None)
        if reason := self._why_not_durable(channel, policy):
            self._reasons[channel] = reason
        else:
            self._requests[channel] = self._ctx.scope.spawn(self._join(conn, channel))

    async def why_live_only(self, channel: str, timeout: float) -> str | None:
        """Wait for the daemon's first answer. Returns None if the membership is durable."""
        await self._answered.wait_for(lambda: channel in self._reasons, timeout)
        return self._reasons.get(channel, "the delivery daemon has not answered yet")

    async def leave(self, conn: Connection, channel: str) -> None:
        if self._can_be_durable(channel):
            was_requesting = self._cancel_request(channel)
            try:
                await self._daemon.leave(conn, channel, self._granted.get(channel))
            except BaseException:
                if was_requesting and channel in self._reasons:  # The channel stays joined.
                    self._requests[channel] = self._ctx.scope.spawn(self._join(None, channel))
                raise
        self._granted.pop(channel, None)
        self._reasons.pop(channel, None)

    def keep_leaving(self, channel: str) -> None:
        """End the membership of a channel that the credential may no longer read."""
        self._cancel_request(channel)
        self._reasons.pop(channel, None)
        if self._can_be_durable(channel):
            self._requests[channel] = self._ctx.scope.spawn(self._leave(channel))

    def _can_be_durable(self, channel: str) -> bool:
        return self._ctx.authed and (is_concrete(channel) or is_family(channel))

    def _why_not_durable(self, channel: str, policy: Policy) -> str | None:
        if not self._ctx.authed:
            return "an open mesh has no delivery daemon"
        if not (is_concrete(channel) or is_family(channel)):
            return "only a channel, or a family such as team.>, can be durable"
        if is_concrete(channel) and policy.delivery_class == "live":
            return "the channel's delivery class is live"
        if not self._durable_posts.bound:
            return "no inbox for durable copies is provisioned for this credential"
        return None

    async def _join(self, conn: Connection | None, channel: str) -> None:
        for failures in itertools.count(1):
            try:
                conn = conn or await self._ctx.connections.connection()
                self._granted[channel] = await self._daemon.join(conn, channel)
            except CotalError as error:
                if channel not in self._reasons:
                    message = f"{channel!r} is live only until a durable join works: {error}"
                    self._ctx.warn("live-only", message, channel=channel)
                self._answer(channel, str(error))
            else:
                self._answer(channel, None)
                return
            conn = None
            await asyncio.sleep(daemon_delay(failures))

    def _answer(self, channel: str, reason: str | None) -> None:
        self._reasons[channel] = reason
        self._answered.notify_all()

    async def _leave(self, channel: str) -> None:
        granted = self._granted.pop(channel, None)
        for failures in itertools.count(1):
            try:
                await self._daemon.leave(await self._ctx.connections.connection(), channel, granted)
                return
            except CotalError:
                await asyncio.sleep(daemon_delay(failures))

    def _cancel_request(self, channel: str) -> bool:
        task = self._requests.pop(channel, None)
        return task is not None and task.cancel()
