"""The parts of an ordinary engine, and the order in which they bind and end."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from time import monotonic

from cotal_sync._engine.channels.dispatcher import ChannelDispatcher
from cotal_sync._engine.channels.history import HistoryReader
from cotal_sync._engine.channels.manager import ChannelManager
from cotal_sync._engine.channels.registry import ChannelRegistry
from cotal_sync._engine.channels.taps import Taps
from cotal_sync._engine.connection import provision
from cotal_sync._engine.connection.manager import CLOSE_TIMEOUT
from cotal_sync._engine.context import Context
from cotal_sync._engine.daemon import DaemonClient
from cotal_sync._engine.monitor import WorkMonitor
from cotal_sync._engine.ports import Handler, stopped_error
from cotal_sync._engine.presence.agents import AgentTracker
from cotal_sync._engine.presence.cache import RosterCache
from cotal_sync._engine.presence.liveness import Responders
from cotal_sync._engine.presence.reader import PresenceReader
from cotal_sync._engine.presence.resolver import NameResolver
from cotal_sync._engine.presence.watch import PresenceWatch
from cotal_sync._engine.presence.writer import PresenceWriter, RowSource
from cotal_sync._engine.receiving.attempts import HandlerRegistry, PendingReceives
from cotal_sync._engine.receiving.dispatcher import TurnDispatcher
from cotal_sync._engine.receiving.inbox import Inbox
from cotal_sync._engine.receiving.replies import ReplyReader
from cotal_sync._engine.receiving.tasks import TaskDispatcher
from cotal_sync._engine.sending.outbox import Outbox
from cotal_sync._engine.sending.unresolved import UnresolvedSends
from cotal_sync._nats.connection import Connection
from cotal_sync._nats.jetstream import is_clustered, is_transient
from cotal_sync._nats.scope import best_effort, poll
from cotal_sync.errors import CotalError

# A program often exits the moment a handler signals it, just before that handler returns.
_EXIT_TIMEOUT = 0.25
# How long a reconnect to a cluster waits for the features whose streams are not answering.
_REBIND_TIMEOUT = 1.0
#: Seconds for which the watches stay, for a goodbye that needs them.
_GOODBYE = 0.5
_REBIND_AGAIN_AFTER = 0.5

_Bind = Callable[[Connection], Awaitable[object]]


class Components:
    """The features of one engine, wired together. The connection manager binds them as one."""

    def __init__(self, ctx: Context, row: RowSource) -> None:
        self.ctx = ctx
        self.daemon = DaemonClient(ctx)
        self.cache = RosterCache(ctx)
        self.writer = PresenceWriter(ctx, row, self.cache)
        self.reader = PresenceReader(ctx, self.cache)
        self.watch = PresenceWatch(ctx, self.cache, self.writer)
        self.resolver = NameResolver(ctx, self.cache, self.watch, self.reader)
        self.agents = AgentTracker(ctx, self.cache, self.watch, self.reader)
        self.outbox = Outbox(ctx)
        self.unresolved = UnresolvedSends(ctx, self.resolver, self.outbox, self.agents)
        self.receives = PendingReceives(ctx, self._receives_changed)
        self.pools = HandlerRegistry(ctx)
        self.inbox = Inbox(ctx, self.receives, self.daemon, self.agents, self.cache)
        self.replies = ReplyReader(ctx, self.inbox)
        self.tasks = TaskDispatcher(ctx, self.receives, self.daemon)
        self.posts = ChannelDispatcher(ctx, self.receives)
        self.registry = ChannelRegistry(ctx)
        self.history = HistoryReader(ctx)
        self.channels = ChannelManager(ctx, self.posts, self.registry, self.history, self.daemon)
        self.taps = Taps(ctx)
        self.responders = Responders(ctx)
        self.ended_turns = TurnDispatcher(ctx)
        self._dispatchers = self.inbox, self.tasks, self.posts, self.ended_turns
        self.monitor = WorkMonitor(ctx, self.pools, self.inbox, self.tasks, self.posts)
        self.consumers = (
            self.inbox.consumer,
            self.tasks.consumer,
            self.posts.durable_posts.consumer,
        )
        self._boot_channels: tuple[str, ...] = ()
        #: Whether the last complete bind was a peer's, or None before there was one.
        self._bound_as_peer: bool | None = None
        #: Whether the newest bind, complete or not, was a peer's.
        self.peer_bind_began = False
        self._rebinds: list[asyncio.Task[None]] = []

    def set_handlers(self, handlers: tuple[Handler, ...], channels: tuple[str, ...]) -> None:
        """``channels`` are joined at the start, along with those of the handlers."""
        if self.ctx.lifecycle.draining:
            return
        self._boot_channels = (*channels, *(each.pattern for each in handlers if each.pattern))
        removed = self.pools.update(handlers)
        self.inbox.pool = next(iter(self.pools.of_kind("dm")), None)
        self.tasks.pool = next(iter(self.pools.of_kind("anycast")), None)
        self.ended_turns.pool = next(iter(self.pools.of_kind("turn")), None)
        self.ended_turns.queue.refresh()
        self.posts.set_pools(self.pools.of_kind("channel"))
        for pool in removed:
            pool.return_queued()
        self.inbox.unpark()
        self.tasks.unpark()
        if self.inbox.pool:
            self.inbox.become_service()

    def _receives_changed(self) -> None:
        if not self.receives.polling:
            self.inbox.unpark()
            self.tasks.unpark()
        for consumer in self.consumers:
            consumer.refresh()

    def pending_sends(self) -> int:
        return self.outbox.pending + self.unresolved.pending

    # Calls from the connection manager.

    async def bind(self, conn: Connection) -> None:
        ctx = self.ctx
        features = ctx.features
        peer = ctx.lifecycle.peer
        self.peer_bind_began = peer
        first = peer is not self._bound_as_peer
        registering = peer and features.register_presence
        self._rebinds = []
        if not peer:
            await self._undo_peer(conn)
        if not (ctx.authed or ctx.settings.read_once):
            await provision.set_up_open_space(ctx, conn)
        # A cluster may be slow to bind the rest, and we must not seem to have gone meanwhile.
        beats_early = registering and not first and is_clustered(conn)
        if beats_early:
            await self.writer.bind(conn, first=False)
        if self.cache.watching:
            watch = partial(self.watch.bind, registering=registering)
            await self._bind_feature(conn, watch, self.watch.catch_up, first=first)
        elif features.watch_presence:
            await self._bind_feature(conn, self.reader.bind, self.reader.bind, first=first)
        self.registry.bind(conn)
        if features.consume:
            await self._bind_consumers(conn, peer=peer, first=first)
        elif registering and ctx.authed and first and ctx.settings.proves_lifecycle:
            await self.inbox.durable.find(conn)
        if self._rebinds:
            await asyncio.wait(self._rebinds, timeout=_REBIND_TIMEOUT)
        await self.taps.bind(conn)
        await self._step(self.responders.bind(conn), vital=False)
        # Last, so that a peer that appears in the roster is ready, and a bad one never appears.
        if registering and not beats_early:
            await self._register(conn, first=first)
        self._bound_as_peer = peer

    async def _register(self, conn: Connection, *, first: bool) -> None:
        await self.writer.bind(conn, first=first)
        if first and self.cache.watching:
            # The write's ack can beat the watch's echo, and roster() should list us at once.
            own_id = self.ctx.identity.id
            await self.cache.changed.wait_for(lambda: own_id in self.cache.roster.rows, 1)

    async def _undo_peer(self, conn: Connection) -> None:
        """A start that failed halfway may have joined channels and written a roster row."""
        self.channels.stop()
        await self.writer.say_goodbye(conn)

    async def _bind_consumers(self, conn: Connection, *, peer: bool, first: bool) -> None:
        # A caller without an inbox can still send. It hears of the lack when it asks.
        inbox = partial(self.inbox.bind, peer=peer)
        is_unmade = self.ctx.identity.private and not (peer or self.inbox.durable.exists)
        again: _Bind = inbox if is_unmade else self.inbox.consumer.check
        await self._bind_feature(conn, inbox, again, first=first, optional=not peer)
        if not peer:
            return
        posts = self.posts.durable_posts
        optional = not (first or posts.bound)
        await self._bind_feature(
            conn, posts.bind, posts.consumer.check, first=first, optional=optional
        )
        if self.ctx.identity.role:
            tasks = self.tasks.consumer
            await self._bind_feature(conn, tasks.bind, tasks.check, first=first)
        await self.channels.listen(conn)
        if first:
            await self.channels.join_at_start(conn, self._boot_channels)

    async def _bind_feature(
        self, conn: Connection, bind: _Bind, again: _Bind, *, first: bool, optional: bool = False
    ) -> None:
        """Bind a feature that reads a stream. ``again`` completes a bind that failed halfway.

        A cluster's streams fail one at a time, so a reconnect there binds it in the background.
        """
        if first or not is_clustered(conn):
            await self._step(bind(conn), vital=first and not optional, silent=optional)
        else:
            self._rebinds.append(conn.scope.spawn(self._rebind(conn, bind, again, silent=optional)))

    async def _rebind(self, conn: Connection, bind: _Bind, again: _Bind, *, silent: bool) -> None:
        while True:
            try:
                await self._step(bind(conn), vital=False, silent=silent)
                break
            except CotalError:
                bind = again
            await asyncio.sleep(_REBIND_AGAIN_AFTER)
        # A caller's inbox is attached only at the end of its bind, so it may have missed the start.
        if conn is self.ctx.connections.conn and not self.ctx.lifecycle.draining:
            self.inbox.consumer.start()

    async def _step(self, step: Awaitable[object], *, vital: bool, silent: bool = False) -> None:
        """After an outage, one broken feature heals by itself and must not hold up the others."""
        try:
            await step
        except CotalError as error:
            if vital or is_transient(error):
                raise
            if not silent:
                self.ctx.warning(error)

    def activate(self, conn: Connection) -> None:
        # First, so that a question whose answer could never arrive is not sent.
        if failure := self.inbox.consumer.failure:
            self.inbox.consumer.on_failure(failure)
        self.outbox.attach(conn)
        if not self.ctx.lifecycle.draining:
            for consumer in self.consumers:
                consumer.start()
            for dispatcher in self._dispatchers:
                dispatcher.queue.start()
            self.channels.resume(conn)
            self.monitor.start(conn)

    async def hand_over(self, old: Connection, new: Connection, *, renewing: bool) -> None:
        deadline = monotonic() + CLOSE_TIMEOUT
        self._end_rebinds()
        self.outbox.detach()
        for consumer in self.consumers:
            consumer.stop()
        await best_effort(self.channels.hand_over(old, new), deadline)
        await poll(lambda: not self.outbox.in_flight, deadline)
        for consumer in self.consumers:
            consumer.leases.detach()
        await self._leave(old, max(deadline, monotonic() + 0.1))
        # No heartbeat of the old connection's may land behind one of the new.
        self.writer.pause()
        await best_effort(old.flush(), max(deadline, monotonic() + 0.1))

    def _end_rebinds(self) -> None:
        for rebind in self._rebinds:
            rebind.cancel()

    def give_up(self, error: CotalError) -> None:
        self.unresolved.fail_all(error)
        self.outbox.fail_all(error)
        self.receives.fail_all(error)

    # Stopping.

    def take_no_more(self) -> None:
        """End the waits, and stop taking tasks and posts."""
        self.inbox.asks.fail_all(stopped_error())
        self.replies.on_stop()
        self.receives.fail_all(stopped_error())
        self.channels.stop()
        self.taps.stop()
        self.tasks.stop()
        self.posts.stop()
        self.ended_turns.stop()

    async def drain(self, deadline: float, *, exiting: bool) -> float:
        """Let handlers finish and sends be stored. Returns the seconds added to the deadline."""
        handlers_deadline = deadline
        if exiting:
            self._recall_queued()
            handlers_deadline = min(deadline, monotonic() + _EXIT_TIMEOUT)
        timeout = deadline - monotonic()
        await poll(lambda: not self.pools.load, handlers_deadline)
        await poll(lambda: not any(each.is_saving for each in self._dispatchers), deadline)
        flushed_by = await self._flush_backlog(deadline, timeout) if exiting else deadline
        await poll(lambda: not self.pending_sends(), flushed_by)
        await poll(lambda: not self.replies.is_busy(), min(flushed_by, monotonic() + CLOSE_TIMEOUT))
        await poll(
            lambda: not any(consumer.leases.unsent for consumer in self.consumers),
            min(flushed_by, monotonic() + CLOSE_TIMEOUT),
        )
        return flushed_by - deadline if exiting else 0

    async def _flush_backlog(self, deadline: float, timeout: float) -> float:
        """Wait for as long as the sends accepted so far make progress. Returns the new deadline."""
        counts = self.ctx.counts
        sent = counts["sent"]
        goal = sent + self.pending_sends()
        while sent < goal and self.pending_sends() and monotonic() < deadline:
            await asyncio.sleep(0.01)
            if counts["sent"] > sent:
                sent = counts["sent"]
                deadline = monotonic() + timeout
        return deadline

    def _recall_queued(self) -> None:
        for pool in self.pools.all:
            pool.return_queued()

    def give_back(self, *, exiting: bool) -> None:
        counts = self.ctx.counts
        self._recall_queued()
        if self.ctx.identity.private:
            counts["abandoned"] += self.inbox.unhandled
        if counts["abandoned"] or self.pools.load:
            heir = ", unless they are DMs and this name runs again"
            self.ctx.warn(
                "abandoned",
                f"stopped with {self.pools.load} handler call(s) still running, and "
                f"{counts['abandoned']} message(s) unhandled that no other process will get"
                + (heir if self.inbox.durable.is_bequeathed else ""),
                count=counts["abandoned"],
            )
        for dispatcher in self._dispatchers:
            dispatcher.close(exiting=exiting)

    async def say_goodbye(self, conn: Connection, deadline: float) -> None:
        self._end_rebinds()
        await asyncio.gather(self._sign_off(conn, deadline), self._close_inbox(conn, deadline))

    async def _sign_off(self, conn: Connection, deadline: float) -> None:
        if self.writer.learns_from_watch:
            await best_effort(self.writer.say_goodbye(conn), min(deadline, monotonic() + _GOODBYE))
        await asyncio.gather(self.writer.say_goodbye(conn), self._leave(conn, deadline))

    async def _close_inbox(self, conn: Connection, deadline: float) -> None:
        for dispatcher in self._dispatchers:
            await dispatcher.queue.flush(deadline)
        await self.inbox.close_durable(conn, deadline)
        await best_effort(conn.flush(), deadline)

    async def _leave(self, conn: Connection, deadline: float) -> None:
        """End the watches, and see that the broker has read every ack."""
        await best_effort(asyncio.gather(self.watch.retire(), self.registry.retire()), deadline)
        await best_effort(conn.outlast_pulls(), deadline)
        await best_effort(conn.flush(), deadline)
