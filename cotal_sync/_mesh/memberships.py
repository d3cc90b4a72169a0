"""Durable membership of channels, through the delivery daemon."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
from collections.abc import Awaitable, Callable

from cotal_sync._mesh.backstop import Backstop
from cotal_sync._mesh.context import Context
from cotal_sync._mesh.daemon import JOIN_TIMEOUT, Daemon
from cotal_sync._rules.backoff import daemon_delay
from cotal_sync._transport.connection import Connection
from cotal_sync._wire.daemon import Membership
from cotal_sync._wire.names import is_concrete, is_family
from cotal_sync._wire.registry import Policy
from cotal_sync.errors import CotalError


class Memberships:
    def __init__(self, ctx: Context, daemon: Daemon, backstop: Backstop) -> None:
        self._ctx, self._daemon, self._backstop = ctx, daemon, backstop
        self._held: dict[str, Membership] = {}
        self._retrying: dict[str, asyncio.Task[None]] = {}

    def holds(self, channel: str) -> bool:
        return channel in self._held

    def why_live_only(self, channel: str, policy: Policy) -> str | None:
        """The reason not even to try, if there is one."""
        if not self._ctx.authed:
            return "an open mesh has no delivery daemon"
        if not (is_concrete(channel) or is_family(channel)):
            return "only a channel, or a family such as team.>, can be durable"
        if is_concrete(channel) and policy.delivery_class == "live":
            return "the channel's delivery class is live"
        if not self._backstop.bound:
            return "no inbox for durable copies is provisioned for this credential"
        return None

    async def join(self, conn: Connection, channel: str, timeout: float) -> str | None:
        """Try once. Returns why it did not work, or None."""
        self._stop_retrying(channel)
        try:
            self._held[channel] = await self._daemon.join(conn, channel, min(timeout, JOIN_TIMEOUT))
        except CotalError as error:
            return str(error)
        return None

    def keep_joining(self, channel: str, reason: str) -> None:
        async def join(conn: Connection) -> None:
            self._held[channel] = await self._daemon.join(conn, channel, JOIN_TIMEOUT)

        message = f"{channel!r} is live only until a durable join works: {reason}"
        self._ctx.warn("live-only", message, channel=channel)
        self._retry(channel, join)

    async def leave(self, conn: Connection, channel: str) -> None:
        if self._ctx.authed and (is_concrete(channel) or is_family(channel)):
            self._stop_retrying(channel)
            await self._daemon.leave(conn, channel, self._held.get(channel))
            self._held.pop(channel, None)

    def keep_leaving(self, channel: str) -> None:
        async def leave(conn: Connection) -> None:
            await self._daemon.leave(conn, channel, held)

        self._stop_retrying(channel)
        if held := self._held.pop(channel, None):
            self._retry(channel, leave)

    def _retry(self, channel: str, step: Callable[[Connection], Awaitable[None]]) -> None:
        async def until_it_works() -> None:
            for failures in itertools.count(1):
                await asyncio.sleep(daemon_delay(failures))
                with contextlib.suppress(CotalError):
                    await step(await self._ctx.link.connection())
                    break

        self._retrying[channel] = self._ctx.scope.spawn(until_it_works())

    def _stop_retrying(self, channel: str) -> None:
        if task := self._retrying.pop(channel, None):
            task.cancel()
