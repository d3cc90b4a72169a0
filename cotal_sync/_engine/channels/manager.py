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
from cotal_sync._engine.connection import provision
from cotal_sync._engine.context import Context
from cotal_sync._engine.daemon import DaemonClient
from cotal_sync._nats.connection import Connection
from cotal_sync._nats.jetstream import TOO_MANY_CONSUMERS, has_code, is_clustered, is_transient
from cotal_sync._nats.scope import Condition
from cotal_sync._wire.registry import Policy
from cotal_sync.errors import CotalError, PermissionDeniedError
from cotal_sync.types import JoinResult

_BOOT_PATIENCE = 2.0
#: Seconds for which a gap may stay unreadable before live posts go on without it.
_GAP_PATIENCE = 60.0
#: The range of seconds that a cluster's routes get to settle. Members spread out over it.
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
        dispatcher.on_milestone = self._on_milestone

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
            # Half of the time that is left, so that a silent daemon gives a result and no timeout.
            reason = await self._memberships.why_live_only(channel, (deadline - monotonic()) / 2)
            return JoinResult(new, count, reason is None, reason)

    async def _join(self, channel: str) -> int:
        connections = self._ctx.connections
        subscription = self._new_subscription(channel)
        policy = await connections.retrying(lambda conn: self._subscribe(conn, subscription))
        try:
            return await connections.retrying(
                lambda conn: self._catch_up(conn, subscription, policy)
            )
        finally:
            if self._subscriptions.get(channel) is subscription:
                self._memberships.keep_joining(connections.conn, channel, policy)
                self._verify_later(connections.conn)

    async def leave(self, channel: str) -> bool:
        """Also ends a membership that an earlier run left behind."""
        async with self._exclusively(channel):
            await self._ctx.connections.retrying(
                lambda conn: self._memberships.leave(conn, channel)
            )
            return self._drop(channel)

    async def join_at_start(self, conn: Connection, channels: Iterable[str]) -> None:
        for channel in channels:
            # A bind that failed may have left the subscription half done.
            subscription = self._subscriptions.get(channel) or self._new_subscription(channel)
            if not subscription.joined:
                policy = await self._subscribe(conn, subscription)
                await subscription.catch_up(conn, policy, self._ctx.settings.backfill_floor)
                self._memberships.keep_joining(conn, channel, policy)
                await self._memberships.why_live_only(channel, _BOOT_PATIENCE)

    async def listen(self, conn: Connection) -> None:
        """Subscribe again on a new connection. Its posts are held until ``resume``."""
        for subscription in list(self._subscriptions.values()):
            try:
                await subscription.listen(conn)
            except PermissionDeniedError as error:
                self._refused(subscription.channel, error)
            if self._subscriptions.get(subscription.channel) is not subscription:
                subscription.close()

    async def hand_over(self, old: Connection, new: Connection) -> None:
        """With both connections subscribed to one broker for a moment, no post falls between."""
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
        conn.on_cluster_change = lambda: self._verify_later(conn)
        self._verify_later(conn)

    def stop(self) -> None:
        if self._verifying:
            self._verifying.cancel()
        for channel, subscription in list(self._subscriptions.items()):
            subscription.release_held()
            self._drop(channel)

    def _new_subscription(self, channel: str) -> ChannelSubscription:
        def on_refusal(error: PermissionDeniedError) -> None:
            self._refused(channel, error)

        return ChannelSubscription(
            self._ctx, channel, self._posts, self._history, on_refusal, self._keep_flowing
        )

    async def _subscribe(self, conn: Connection, subscription: ChannelSubscription) -> Policy:
        try:
            await subscription.listen(conn)
            policy = await self._registry.policy(conn, subscription.channel)
        except BaseException:
            subscription.close()
            raise
        self._subscriptions[subscription.channel] = subscription
        return policy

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
        deadline = monotonic() + _GAP_PATIENCE
        while True:
            try:
                policy = await self._registry.policy(conn, subscription.channel)
                await subscription.listen(conn)
                await subscription.catch_up(conn, policy, patient=True)
                return
            except CotalError as error:
                if isinstance(error, PermissionDeniedError) and not subscription.is_listening(conn):
                    self._refused(subscription.channel, error)
                    return
                if subscription.position != failed_at:
                    failed_at = subscription.position
                    deadline = monotonic() + _GAP_PATIENCE
                may_pass = is_transient(error) or has_code(error, TOO_MANY_CONSUMERS)
                if not may_pass or monotonic() > deadline:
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

        A post is dropped without notice where two nodes have no route between them, or one has
        not heard of a new subscription yet.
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

    def _on_milestone(self) -> None:
        if conn := self._ctx.connections.conn:
            conn.scope.spawn(self._advance_positions(conn))

    async def _advance_positions(self, conn: Connection) -> None:
        """Live posts carry no sequence, so ask the stream how far it has got.

        A gap is read from the mark, and dedupe must reach back that far. All channels share its
        memory, so a busy one has to move the marks of the quiet ones too.
        """
        subscriptions = [
            subscription
            for subscription in self._subscriptions.values()
            if subscription.flowing is conn
        ]
        with contextlib.suppress(CotalError):
            position = StreamPosition.of(
                await provision.stream_info(conn, self._ctx.space.stream("CHAT"))
            )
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
