"""Joins and leaves channels, and carries the joins from one connection to the next."""

from __future__ import annotations

import asyncio
import contextlib
import random
from collections.abc import Iterable
from functools import partial
from time import monotonic
from weakref import WeakValueDictionary

from cotal_sync._engine.channels.dispatcher import ChannelDispatcher
from cotal_sync._engine.channels.history import HistoryReader
from cotal_sync._engine.channels.memberships import Memberships
from cotal_sync._engine.channels.registry import ChannelRegistry
from cotal_sync._engine.channels.subscription import ChannelSubscription, StreamPosition
from cotal_sync._engine.context import Context
from cotal_sync._engine.daemon import DaemonClient
from cotal_sync._nats.connection import Connection
from cotal_sync._nats.jetstream import is_clustered, is_transient
from cotal_sync._wire.registry import Policy
from cotal_sync.errors import CotalError, PermissionDeniedError
from cotal_sync.types import JoinResult

#: Seconds after which ``start()`` leaves the remaining channels' replays to the background.
_START_REPLAY_TIME = 1.0
_REPLAY_CHECK = 0.05
#: Seconds for which ``start()`` waits for the delivery daemon to answer its durable joins.
_START_DAEMON_TIMEOUT = 2.0
#: The range of seconds to let a cluster's routes settle. Each member picks a time at random.
_SETTLING = 3.0, 6.0


class ChannelManager:
    """The channels that an endpoint has joined, and the joins and leaves in progress."""

    def __init__(
        self,
        ctx: Context,
        dispatcher: ChannelDispatcher,
        registry: ChannelRegistry,
        history: HistoryReader,
        daemon: DaemonClient,
    ) -> None:
        self._ctx = ctx
        self._posts = dispatcher
        self._registry = registry
        self._history = history
        self._memberships = Memberships(ctx, daemon, dispatcher.durable_posts)
        self._subscriptions: dict[str, ChannelSubscription] = {}
        #: A lock for each channel that a join or a leave is working on.
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._verifying: asyncio.Task[None] | None = None
        dispatcher.on_milestone = self._advance_soon

    @property
    def joined(self) -> tuple[str, ...]:
        return tuple(sorted(self._subscriptions))

    def problem(self) -> str | None:
        """Why live posts are held back, if a gap before them cannot be read."""
        for channel, subscription in self._subscriptions.items():
            if error := subscription.failure:
                return f"posts on {channel!r} are held back until its history can be read: {error}"
        return None

    async def join(self, channel: str, deadline: float) -> JoinResult:
        async with self._locks.setdefault(channel, asyncio.Lock()):
            new = channel not in self._subscriptions
            count = await self._join(channel) if new else 0
            # Wait for half the remaining time, so that a silent daemon cannot time the join out.
            reason = await self._memberships.why_live_only(channel, (deadline - monotonic()) / 2)
            return JoinResult(new, count, reason is None, reason)

    async def _join(self, channel: str) -> int:
        connections = self._ctx.connections
        subscription = self._new_subscription(channel)
        subscription.is_joining = True
        policies = await connections.retrying(partial(self._subscribe, joining=[subscription]))
        try:
            await connections.retrying(partial(subscription.catch_up, policy=policies[channel]))
            return subscription.backfilled
        finally:
            if self._subscriptions.get(channel) is subscription:
                subscription.is_joining = False
                subscription.keep_flowing()
                self._memberships.keep_joining(connections.conn, channel, policies[channel])
                self._verify_later(connections.conn)

    async def leave(self, channel: str) -> bool:
        """Leave a channel. This also ends a durable membership from an earlier run."""
        async with self._locks.setdefault(channel, asyncio.Lock()):
            await self._ctx.connections.retrying(partial(self._memberships.leave, channel=channel))
            return self._drop(channel)

    async def join_at_start(self, conn: Connection, channels: Iterable[str]) -> None:
        """Join many channels in a few round trips.

        A credential allows one history read at a time, so the replays cannot overlap. Those that
        have not begun within ``_START_REPLAY_TIME`` are left to ``resume``. Their channels are
        subscribed already, so their live posts are held and none is lost.
        """
        floor = self._ctx.settings.backfill_floor
        # An earlier bind that failed may have made some of the subscriptions.
        joining = [
            self._subscriptions.get(channel) or self._new_subscription(channel, floor)
            for channel in dict.fromkeys(channels)
        ]
        if not joining:
            return
        policies = await self._subscribe(conn, joining)
        info = await self._history.describe(conn)
        for subscription in joining:
            subscription.joined_at = subscription.joined_at or StreamPosition.of(info)
        deadline = monotonic() + _START_REPLAY_TIME
        for subscription in joining:
            if subscription.position is None and monotonic() < deadline:
                await subscription.catch_up(conn, policies[subscription.channel])
        for channel, policy in policies.items():
            self._memberships.keep_joining(conn, channel, policy)
        deadline = monotonic() + _START_DAEMON_TIMEOUT
        for channel in policies:
            await self._memberships.why_live_only(channel, deadline - monotonic())

    async def listen(self, conn: Connection) -> None:
        """Subscribe again on a new connection. Its posts are held until ``resume``."""
        await asyncio.gather(*(self._listen(conn, each) for each in self._subscriptions.values()))

    async def _listen(self, conn: Connection, subscription: ChannelSubscription) -> None:
        try:
            await subscription.listen(conn)
        except PermissionDeniedError as error:
            self._refused(subscription.channel, error)
        if self._subscriptions.get(subscription.channel) is not subscription:
            subscription.close()  # The channel was left meanwhile.

    async def hand_over(self, old: Connection, new: Connection) -> None:
        """Move to a new connection. Both are subscribed for a moment, so no post is missed."""
        await self.listen(new)
        if new.info.get("server_id") != old.info.get("server_id"):
            # The other nodes may not know of the new subscriptions yet, so ``resume`` reads a gap.
            return
        covered = self._flowing_on(old)
        await old.flush()
        for subscription in covered:
            # A gap read that has just ended on the old connection has unsubscribed the new one.
            if subscription.flowing is old and subscription.is_listening(new):
                subscription.flow(new)

    def resume(self, conn: Connection) -> None:
        for subscription in self._subscriptions.values():
            subscription.keep_flowing()
        if self._is_replaying():
            # A durable copy of a new post must not overtake its channel's replay.
            self._posts.durable_posts.consumer.stop()
            conn.scope.spawn(self._take_copies_after_replays(conn))
        conn.on_cluster_change = lambda: self._verify_later(conn)
        self._verify_later(conn)

    def stop(self) -> None:
        if self._verifying:
            self._verifying.cancel()
        for channel in list(self._subscriptions):
            self._drop(channel)

    def _flowing_on(self, conn: Connection) -> list[ChannelSubscription]:
        return [each for each in self._subscriptions.values() if each.flowing is conn]

    def _is_replaying(self) -> bool:
        return any(not (each.position or each.flowing) for each in self._subscriptions.values())

    async def _take_copies_after_replays(self, conn: Connection) -> None:
        while self._is_replaying():
            await asyncio.sleep(_REPLAY_CHECK)
        if conn is self._ctx.connections.conn and not self._ctx.lifecycle.draining:
            self._posts.durable_posts.consumer.start()

    def _new_subscription(self, channel: str, floor: int | None = None) -> ChannelSubscription:
        on_refusal = partial(self._refused, channel)
        return ChannelSubscription(
            self._ctx, channel, self._posts, self._registry, self._history, on_refusal, floor
        )

    async def _subscribe(
        self, conn: Connection, joining: list[ChannelSubscription]
    ) -> dict[str, Policy]:
        """Subscribe to all of these channels or to none, and return their policies."""
        listening = [asyncio.ensure_future(each.listen(conn)) for each in joining]
        try:
            await asyncio.gather(*listening)
            policies = await self._registry.policies(conn, [each.channel for each in joining])
        except BaseException:
            for task, subscription in zip(listening, joining, strict=True):
                task.cancel()
                subscription.close()
            raise
        self._subscriptions |= {each.channel: each for each in joining}
        return policies

    def _verify_later(self, conn: Connection | None) -> None:
        if conn and is_clustered(conn) and self._subscriptions:
            if self._verifying:
                self._verifying.cancel()
            self._verifying = conn.scope.spawn(self._verify(conn))

    async def _verify(self, conn: Connection) -> None:
        """Read from history any posts that did not come live.

        A post is dropped without notice where two nodes have no route between them, or where
        a node has not heard of a new subscription yet.
        """
        await asyncio.sleep(random.uniform(*_SETTLING))
        try:
            latest = StreamPosition.of(await self._history.describe(conn))
        except CotalError as error:
            # Live posts go on flowing for as long as the stream cannot be read.
            if is_transient(error):
                self._verifying = conn.scope.spawn(self._verify(conn))
            return
        for subscription in self._subscriptions.values():
            if subscription.position != latest:
                subscription.check_for_gap()

    def _advance_soon(self) -> None:
        if conn := self._ctx.connections.conn:
            conn.scope.spawn(self._advance_positions(conn))

    async def _advance_positions(self, conn: Connection) -> None:
        """Move each channel's position up to the end of the stream.

        Live posts carry no sequence, so the stream has to be asked. A gap is read from the
        position, and the ids of the posts since then must still be remembered, to drop repeats.
        All channels share that memory, so a busy channel has to advance the quiet ones too.
        """
        subscriptions = self._flowing_on(conn)
        with contextlib.suppress(CotalError):
            position = StreamPosition.of(await self._history.describe(conn))
            for subscription in subscriptions:
                subscription.advance(position)

    def _refused(self, channel: str, error: PermissionDeniedError) -> None:
        if self._drop(channel):
            self._ctx.error(error)
            self._memberships.keep_leaving(channel)

    def _drop(self, channel: str) -> bool:
        if subscription := self._subscriptions.pop(channel, None):
            subscription.release_held()
            subscription.close()
        return subscription is not None
