"""Joins and leaves channels, and carries the joins from one connection to the next."""

from __future__ import annotations

import asyncio
import contextlib
import random
from collections.abc import AsyncIterator, Iterable
from time import monotonic

from cotal_sync._engine.channels.dispatcher import ChannelDispatcher
from cotal_sync._engine.channels.history import HistoryReader
from cotal_sync._engine.channels.memberships import Memberships
from cotal_sync._engine.channels.registry import ChannelRegistry
from cotal_sync._engine.channels.subscription import ChannelSubscription, StreamPosition
from cotal_sync._engine.context import Context
from cotal_sync._engine.daemon import DaemonClient
from cotal_sync._nats.connection import Connection
from cotal_sync._nats.jetstream import TOO_MANY_CONSUMERS, has_code, is_clustered, is_transient
from cotal_sync._nats.scope import Condition
from cotal_sync._wire.registry import Policy
from cotal_sync.errors import CotalError, PermissionDeniedError
from cotal_sync.types import JoinResult

#: Seconds after which ``start()`` leaves the remaining channels' replays to the background.
_START_REPLAY_TIME = 1.0
_REPLAY_CHECK = 0.05
#: Seconds for which ``start()`` waits for the delivery daemon to answer its durable joins.
_START_DAEMON_TIMEOUT = 2.0
#: Seconds for which a gap may stay unreadable before live posts go on without it.
_GAP_TIMEOUT = 60.0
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
        #: Channels that a join or a leave is working on.
        self._busy: set[str] = set()
        self._freed = Condition()
        self._catching_up: dict[str, asyncio.Task[None]] = {}
        #: For each channel whose gap is being read: the last failure, and the position then.
        self._gap_failures: dict[str, tuple[CotalError, StreamPosition | None]] = {}
        self._verifying: asyncio.Task[None] | None = None
        dispatcher.on_milestone = self._advance_soon

    @property
    def joined(self) -> tuple[str, ...]:
        return tuple(sorted(self._subscriptions))

    def problem(self) -> str | None:
        """Why live posts are held back, if a gap before them cannot be read."""
        for channel, (error, position) in self._gap_failures.items():
            subscription = self._subscriptions.get(channel)
            if subscription and subscription.position == position:
                return f"posts on {channel!r} are held back until its history can be read: {error}"
        return None

    async def join(self, channel: str, deadline: float) -> JoinResult:
        async with self._exclusively(channel):
            new = channel not in self._subscriptions
            count = await self._join(channel) if new else 0
            # Wait for half the remaining time, so that a silent daemon cannot time the join out.
            reason = await self._memberships.why_live_only(channel, (deadline - monotonic()) / 2)
            return JoinResult(new, count, reason is None, reason)

    async def _join(self, channel: str) -> int:
        connections = self._ctx.connections
        subscription = self._new_subscription(channel)
        policies = await connections.retrying(
            lambda conn: self._subscribe(conn, {channel: subscription})
        )
        policy = policies[channel]
        try:
            return await connections.retrying(
                lambda conn: self._catch_up(conn, subscription, policy)
            )
        finally:
            if self._subscriptions.get(channel) is subscription:
                self._memberships.keep_joining(connections.conn, channel, policy)
                self._verify_later(connections.conn)

    async def leave(self, channel: str) -> bool:
        """Leave a channel. This also ends a durable membership from an earlier run."""
        async with self._exclusively(channel):
            await self._ctx.connections.retrying(
                lambda conn: self._memberships.leave(conn, channel)
            )
            return self._drop(channel)

    async def join_at_start(self, conn: Connection, channels: Iterable[str]) -> None:
        """Join many channels in a few round trips.

        A credential allows one history read at a time, so the replays cannot overlap. Those that
        have not begun within ``_START_REPLAY_TIME`` are left to ``resume``. Their channels are
        subscribed already, so their live posts are held and none is lost.
        """
        floor = self._ctx.settings.backfill_floor
        # An earlier bind that failed may have made some of the subscriptions.
        joining = {
            channel: self._subscriptions.get(channel) or self._new_subscription(channel, floor)
            for channel in channels
        }
        if not joining:
            return
        policies = await self._subscribe(conn, joining)
        info = await self._history.describe(conn)
        for subscription in joining.values():
            subscription.mark_join(StreamPosition.of(info))
        deadline = monotonic() + _START_REPLAY_TIME
        for channel, subscription in joining.items():
            if subscription.position is None and monotonic() < deadline:
                await subscription.catch_up(conn, policies[channel])
        for channel, policy in policies.items():
            self._memberships.keep_joining(conn, channel, policy)
        deadline = monotonic() + _START_DAEMON_TIMEOUT
        for channel in joining:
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
        covered = [
            subscription
            for subscription in self._subscriptions.values()
            if subscription.flowing is old
        ]
        await old.flush()
        for subscription in covered:
            # A gap read that has just ended on the old connection has unsubscribed the new one.
            if subscription.flowing is old and subscription.is_listening(new):
                subscription.flow(new)

    def resume(self, conn: Connection) -> None:
        for subscription in self._subscriptions.values():
            self._keep_flowing(subscription)
        if self._is_replaying():
            # A durable copy of a new post must not overtake its channel's replay.
            self._posts.durable_posts.consumer.stop()
            conn.scope.spawn(self._take_copies_after_replays(conn))
        conn.on_cluster_change = lambda: self._verify_later(conn)
        self._verify_later(conn)

    def stop(self) -> None:
        if self._verifying:
            self._verifying.cancel()
        for channel, subscription in list(self._subscriptions.items()):
            subscription.release_held()
            self._drop(channel)

    def _is_replaying(self) -> bool:
        return any(not (each.position or each.flowing) for each in self._subscriptions.values())

    async def _take_copies_after_replays(self, conn: Connection) -> None:
        while self._is_replaying():
            await asyncio.sleep(_REPLAY_CHECK)
        if conn is self._ctx.connections.conn and not self._ctx.lifecycle.draining:
            self._posts.durable_posts.consumer.start()

    def _new_subscription(self, channel: str, floor: int | None = None) -> ChannelSubscription:
        def on_refusal(error: PermissionDeniedError) -> None:
            self._refused(channel, error)

        return ChannelSubscription(
            self._ctx, channel, self._posts, self._history, on_refusal, self._keep_flowing, floor
        )

    async def _subscribe(
        self, conn: Connection, joining: dict[str, ChannelSubscription]
    ) -> dict[str, Policy]:
        """Subscribe to all of these channels or to none, and return their policies."""
        listening = [asyncio.ensure_future(each.listen(conn)) for each in joining.values()]
        try:
            await asyncio.gather(*listening)
            policies = await self._registry.policies(conn, joining)
        except BaseException:
            for task, subscription in zip(listening, joining.values(), strict=True):
                task.cancel()
                subscription.close()
            raise
        self._subscriptions |= joining
        return policies

    async def _catch_up(
        self, conn: Connection, subscription: ChannelSubscription, policy: Policy
    ) -> int:
        await subscription.listen(conn)
        return await subscription.catch_up(conn, policy)

    def _keep_flowing(self, subscription: ChannelSubscription) -> None:
        """Read a gap in the background, or finish a join that ended early."""
        conn = self._ctx.connections.conn
        if conn and subscription.flowing is not conn and subscription.channel not in self._busy:
            self._read_gap_soon(conn, subscription)

    def _read_gap_soon(self, conn: Connection, subscription: ChannelSubscription) -> None:
        if earlier := self._catching_up.get(subscription.channel):
            earlier.cancel()
        task = conn.scope.spawn(self._read_gap(conn, subscription))
        task.add_done_callback(lambda _: self._gap_failures.pop(subscription.channel, None))
        self._catching_up[subscription.channel] = task

    async def _read_gap(self, conn: Connection, subscription: ChannelSubscription) -> None:
        failed_at = subscription.position
        deadline = monotonic() + _GAP_TIMEOUT
        while True:
            try:
                policy = await self._registry.policy(conn, subscription.channel)
                await subscription.listen(conn)
                await subscription.catch_up(conn, policy, wait_for_room=True)
                return
            except CotalError as error:
                if isinstance(error, PermissionDeniedError) and not subscription.is_listening(conn):
                    self._refused(subscription.channel, error)
                    return
                if subscription.position != failed_at:
                    failed_at = subscription.position
                    deadline = monotonic() + _GAP_TIMEOUT
                is_temporary = is_transient(error) or has_code(error, TOO_MANY_CONSUMERS)
                if not is_temporary or monotonic() > deadline:
                    subscription.warn_of_gap(error)
                    subscription.flow(conn)
                    return
                self._gap_failures[subscription.channel] = error, failed_at
            await asyncio.sleep(0.5)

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
        subscriptions = [
            subscription
            for subscription in self._subscriptions.values()
            if subscription.flowing is conn
        ]
        with contextlib.suppress(CotalError):
            position = StreamPosition.of(await self._history.describe(conn))
            for subscription in subscriptions:
                subscription.advance(position)

    def _refused(self, channel: str, error: PermissionDeniedError) -> None:
        if self._drop(channel):
            self._ctx.error(error)
            self._memberships.keep_leaving(channel)

    def _drop(self, channel: str) -> bool:
        if task := self._catching_up.pop(channel, None):
            task.cancel()
        if subscription := self._subscriptions.pop(channel, None):
            subscription.close()
        return subscription is not None

    @contextlib.asynccontextmanager
    async def _exclusively(self, channel: str) -> AsyncIterator[None]:
        await self._freed.wait_for(lambda: channel not in self._busy)
        self._busy.add(channel)
        try:
            yield
        finally:
            self._busy.remove(channel)
            self._freed.notify_all()
            if subscription := self._subscriptions.get(channel):
                self._keep_flowing(subscription)
