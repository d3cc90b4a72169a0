"""An ordinary endpoint's engine: its features, and the order in which they bind and stop."""

from __future__ import annotations

import asyncio
import contextlib
import copy
from collections.abc import Awaitable, Callable
from functools import partial
from time import monotonic

from cotal_sync._engine.base import BaseEngine
from cotal_sync._engine.channels.dispatcher import ChannelDispatcher
from cotal_sync._engine.channels.history import HistoryReader
from cotal_sync._engine.channels.manager import ChannelManager
from cotal_sync._engine.channels.registry import ChannelRegistry
from cotal_sync._engine.channels.taps import Taps
from cotal_sync._engine.connection import provision
from cotal_sync._engine.connection.credentials import Source
from cotal_sync._engine.connection.manager import CLOSE_TIMEOUT
from cotal_sync._engine.context import Context
from cotal_sync._engine.daemon import DaemonClient
from cotal_sync._engine.health import add_problems
from cotal_sync._engine.monitor import WorkMonitor
from cotal_sync._engine.ports import Handler, Outcome, stopped_error
from cotal_sync._engine.presence.agents import AgentTracker
from cotal_sync._engine.presence.cache import RosterCache
from cotal_sync._engine.presence.liveness import Responders
from cotal_sync._engine.presence.resolver import NameResolver
from cotal_sync._engine.presence.writer import PresenceWriter, RowSource
from cotal_sync._engine.receiving.attempts import (
    DeliveryAttempt,
    HandlerRegistry,
    InboundMessage,
    PendingReceives,
)
from cotal_sync._engine.receiving.dispatcher import RetryFromStore, TurnDispatcher
from cotal_sync._engine.receiving.inbox import Inbox
from cotal_sync._engine.receiving.leases import Lease
from cotal_sync._engine.receiving.replies import ReplyReader
from cotal_sync._engine.receiving.tasks import TaskDispatcher
from cotal_sync._engine.receiving.unread import inherit_inboxes
from cotal_sync._engine.sending.outbox import Outbox, Outgoing, too_large
from cotal_sync._engine.sending.unresolved import UnresolvedSends
from cotal_sync._engine.services.client import ServiceClient
from cotal_sync._engine.services.manager import ManagerClient
from cotal_sync._nats import jetstream
from cotal_sync._nats.connection import Connection
from cotal_sync._nats.frames import Metadata
from cotal_sync._nats.jetstream import is_clustered, is_transient
from cotal_sync._nats.scope import best_effort, poll
from cotal_sync._rules.agents import is_agent
from cotal_sync._rules.freshness import PresenceView
from cotal_sync._rules.roster import is_live
from cotal_sync._wire.daemon import AnycastStatus
from cotal_sync._wire.envelopes import Route
from cotal_sync._wire.identity import shared_address
from cotal_sync._wire.jsontext import Json
from cotal_sync.errors import CotalError
from cotal_sync.types import Health

# Seconds that handlers get at the interpreter's exit. A program often exits as soon as a handler
# signals the main thread, which is just before that handler returns.
_EXIT_TIMEOUT = 0.25
# How long a reconnect to a cluster waits for the features whose streams are not answering.
_REBIND_TIMEOUT = 1.0
#: The most seconds for the offline row, when the presence watch must stay open to confirm it.
_GOODBYE_TIMEOUT = 0.5
#: The most seconds for which a stop checks its count of unhandled DMs.
_COUNT_TIMEOUT = 0.5
_REBIND_AGAIN_AFTER = 0.5

_Bind = Callable[[Connection], Awaitable[object]]


class Engine(BaseEngine):
    """The loop side of an ordinary endpoint.

    Its methods, and those of the features that it holds, run on the loop thread unless they say
    otherwise. A session posts the plain methods, and runs the coroutines through ``call``.
    """

    def __init__(self, ctx: Context, source: Source | None, row: RowSource) -> None:
        super().__init__(ctx, source, binder=self)
        self.daemon = DaemonClient(ctx)
        self.cache = RosterCache(ctx)
        self.writer = PresenceWriter(ctx, row, self.cache)
        self.resolver = NameResolver(ctx, self.cache)
        self.agents = AgentTracker(ctx, self.cache)
        self.outbox = Outbox(ctx)
        self.unresolved = UnresolvedSends(ctx, self.resolver, self.outbox, self.agents)
        self.receives = PendingReceives(ctx, self._receives_changed)
        self.pools = HandlerRegistry(ctx)
        self.inbox = Inbox(ctx, self.receives, self.daemon, self.agents)
        self._inheriting: asyncio.Task[None] | None = None
        self.replies = ReplyReader(ctx, self.inbox)
        self.tasks = TaskDispatcher(ctx, self.receives, self.daemon)
        self.posts = ChannelDispatcher(ctx, self.receives)
        self.registry = ChannelRegistry(ctx)
        self.history = HistoryReader(ctx)
        self.channels = ChannelManager(ctx, self.posts, self.registry, self.history, self.daemon)
        self.taps = Taps(ctx)
        self.responders = Responders(ctx)
        self.ended_turns = TurnDispatcher(ctx)
        self.services = ServiceClient(ctx)
        self.manager = ManagerClient(ctx, self.services, self.cache, self.resolver, self.agents)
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
        self._peer_bind_began = False
        self._rebinds: list[asyncio.Task[None]] = []

    # Sending and receiving.

    def check_size(self, size: int) -> None:
        """Refuse content that is already known to be too large. Any thread may call this."""
        conn = self.connections.conn
        if conn and size > conn.max_payload:
            raise too_large(size, conn.max_payload)

    async def max_payload(self) -> int:
        return (await self.connections.connection()).max_payload

    def mint_context(self, question_id: str, timeout: float, secret: str) -> str:
        """The ``contextId`` of a new question. Any thread may call this."""
        inbox = self.inbox
        deadline_ms = int((inbox.window.broker_time() + timeout) * 1000)
        return inbox.asks.questions.mint_context(question_id, deadline_ms, secret)

    def send(self, message: Outgoing) -> None:
        if self.ctx.scope.closed:
            message.fail(stopped_error())
        else:
            self.unresolved.send(message)

    async def reaches_javascript(self, route: Route, mentions: tuple[str, ...]) -> bool:
        """Whether an agent may read a message on this route, or the delivery daemon copy it."""
        if route.kind == "channel" and await self._daemon_copies(route.target, mentions):
            return True
        await self.agents.refresh()
        rows = self.cache.roster.rows
        if route.kind == "dm":
            peer = await self.resolve_name(route.target) if route.by_name else route.target
            return is_agent(rows.get(peer))
        if route.kind == "anycast":
            holders = [row for row in rows.values() if row["card"].get("role") == route.target]
            # If the role has no live holder, assume that the next is like its offline holders.
            return any(map(is_agent, [*filter(is_live, holders)] or holders))
        # The roster does not say which channels a peer has joined, so any agent may read a post.
        return any(is_agent(row) and is_live(row) for row in rows.values())

    async def _daemon_copies(self, channel: str, mentions: tuple[str, ...]) -> bool:
        """Whether a post gets durable copies. An open mesh has no daemon to make them."""
        if self.ctx.authed and not mentions:
            conn = await self.connections.connection()
            with contextlib.suppress(CotalError):  # If the read fails, assume the default, durable.
                policy = await self.registry.policy(conn, channel)
                return policy.delivery_class == "durable"
        return self.ctx.authed

    def ask(self, message: Outgoing, context_id: str) -> None:
        """Send a question. Its outcome gets the answer, by the steps in ``sending/asks.py``."""
        if self._can_receive(message.outcome):
            self.cache.need()
            message.needs_roster = True
            self.inbox.expect_answer(message, context_id)
            self.unresolved.send(message)

    def receive(self, deadline: float, outcome: Outcome) -> None:
        if self._can_receive(outcome):
            self.receives.add(outcome, deadline)
            self.connections.need()
            self.inbox.unpark()
            self.posts.unpark()
            self.tasks.unpark()

    def abandon(self, outcome: Outcome, unseen: object) -> None:
        super().abandon(outcome, unseen)
        self.inbox.asks.abandon(outcome)
        self.unresolved.drop(lambda message: message.outcome is outcome or message.is_unwanted())
        self.receives.remove(outcome)
        if isinstance(unseen, DeliveryAttempt) and not unseen.settled:
            unseen.dispatcher.take_back(unseen)

    def set_handlers(self, handlers: tuple[Handler, ...], channels: tuple[str, ...]) -> None:
        """``channels`` are joined at the start, along with those of the handlers."""
        if self.lifecycle.draining:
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
            self._become_service()

    def _become_service(self) -> None:
        """On an open mesh, a peer with a DM handler takes over the DMs of its name's earlier runs.

        It also leaves its own DMs to the next run.
        """
        ctx = self.ctx
        if ctx.authed or self._inheriting or not ctx.features.register_presence:
            return
        if ctx.identity.actor == ctx.identity.connection_id:  # The address is random.
            self.inbox.keep_for_next_run()
        self._inheriting = ctx.scope.spawn(inherit_inboxes(ctx, self.cache, self.inbox.queue))

    def _receives_changed(self) -> None:
        if not self.receives.polling:
            self.inbox.unpark()
            self.tasks.unpark()
        for consumer in self.consumers:
            consumer.refresh()

    def pending_sends(self) -> int:
        return self.outbox.pending + self.unresolved.pending

    async def retry_on_pool(self, retry: RetryFromStore) -> bool:
        """Run a retry on its handler's threads. False if the handler has none."""
        for pool in self.pools.of_kind(retry.handler.kind):
            if pool.handler is retry.handler:
                await retry.run_on(pool)
                for consumer in self.consumers:
                    consumer.refresh()
                return True
        return False

    async def task_status(self, operation: str, seq: int, message_id: str) -> AnycastStatus:
        return await self.connections.retrying(
            lambda conn: self.daemon.anycast(conn, operation, seq, message_id)
        )

    def _can_receive(self, outcome: Outcome) -> bool:
        consumer = self.inbox.consumer
        if self.lifecycle.draining:
            outcome.fail(stopped_error())
        elif failure := consumer.failure:
            consumer.recover()
            outcome.fail(copy.copy(failure))
        else:
            return True
        return False

    # Turns. Any thread may use ``shared_address``, ``turn_sender`` and ``recorded_answer``.

    @property
    def shared_address(self) -> str:
        return shared_address(self.ctx.identity, self.settings.name)

    def turn_sender(self) -> Json:
        """The ``from`` of a new turn.

        An agent may address its answer to the sender's name. A peer's name resolves to the id in
        its roster row. A caller has no row, so the agent goes by the ids that it has seen with the
        name, and there must be only one: all callers of one name send from ``shared_address``.
        """
        ctx = self.ctx
        has_row = ctx.lifecycle.peer and ctx.features.register_presence
        return ctx.sender if has_row else ctx.sender | {"id": self.shared_address}

    def recorded_answer(self, seq: int, envelope: Json) -> DeliveryAttempt:
        """A turn's reply, in the form in which an ask gives its answer."""
        lease = Lease(Metadata(1, seq, 0, 0, 0), "", self.settings.ack_wait)
        return self.inbox.settled_attempt(InboundMessage("dm", envelope, None, 0, lease))

    async def resolve_name(self, name: str) -> str:
        resolver = self.resolver
        return resolver.live_id(name) or await resolver.look_up(name, ())

    # Diagnosis.

    def presence_view(self) -> PresenceView:
        self.cache.need()
        return self.cache.view()

    async def broker_info(self, subject: str, request: Json | None = None) -> Json | None:
        """JetStream's description of a stream or a consumer, or None if there is none."""
        return await jetstream.find(await self.connections.connection(), subject, request)

    def health(self) -> Health:
        health = super().health()
        health["presence_view"] = self.cache.view().state
        health["queue_depth"] = self.pools.load
        health["oldest_age"] = round(self.pools.oldest_age, 3)
        health["unclaimed"] = len(self.inbox.parked) + len(self.posts.parked)
        health["pending_sends"] = self.pending_sends()
        health["open_asks"] = len(self.inbox.asks.questions.open)
        self.monitor.report(health)
        failure = self.writer.failure()
        if failure and failure.stuck:
            add_problems(health, f"presence writes are failing: {failure.error}")
        if self.cache.failure:
            add_problems(health, f"cannot watch presence: {self.cache.failure}")
        add_problems(health, self.channels.problem())
        if self.tasks.blocked:
            add_problems(health, f"cannot take tasks: {self.tasks.blocked}")
        if self.lifecycle.peer:
            add_problems(health, self.inbox.consumer.failure, self.tasks.consumer.failure)
        if self.posts.durable_posts.bound:
            add_problems(health, self.posts.durable_posts.consumer.failure)
        return health

    # Binding. The connection manager calls these methods, which make up a ``Binder``.

    async def bind(self, conn: Connection) -> None:
        ctx = self.ctx
        features = ctx.features
        peer = ctx.lifecycle.peer
        self._peer_bind_began = peer
        first = peer is not self._bound_as_peer
        registering = peer and features.register_presence
        self._rebinds = []
        if not peer:
            # A start that failed halfway may have joined channels and written a roster row.
            self.channels.stop()
            await self.writer.say_goodbye(conn)
        if not (ctx.authed or ctx.settings.read_once):
            await provision.set_up_open_space(ctx, conn)
        # A cluster may be slow to bind the other features. So heartbeats resume first, or peers
        # would take this endpoint to be offline meanwhile.
        beats_early = registering and not first and is_clustered(conn)
        if beats_early:
            await self.writer.bind(conn, first=False)
        if features.watch_presence:
            await self._bind_feature(conn, self.cache.bind, self.cache.catch_up, first=first)
        self.registry.bind(conn)
        if features.consume:
            await self._bind_consumers(conn, peer=peer, first=first)
        elif registering and ctx.authed and first and ctx.settings.proves_lifecycle:
            await self.inbox.durable.find(conn)
        if self._rebinds:
            await asyncio.wait(self._rebinds, timeout=_REBIND_TIMEOUT)
        await self.taps.bind(conn)
        await self._bind_step(self.responders.bind(conn), vital=False)
        # Register last, so that a peer is in the roster only once the rest of its bind has worked.
        if registering and not beats_early:
            await self._register(conn, first=first)
        self._bound_as_peer = peer

    async def _register(self, conn: Connection, *, first: bool) -> None:
        await self.writer.bind(conn, first=first)
        if first and self.cache.watching:
            # The write's ack can beat the watch's echo, and roster() should list us at once.
            own_id = self.ctx.identity.id
            await self.cache.changed.wait_for(lambda: own_id in self.cache.roster.rows, 1)

    async def _bind_consumers(self, conn: Connection, *, peer: bool, first: bool) -> None:
        # A caller without an inbox can still send, so it gets the error only when it asks.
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
            await self._bind_step(bind(conn), vital=first and not optional, silent=optional)
        else:
            self._rebinds.append(conn.scope.spawn(self._rebind(conn, bind, again, silent=optional)))

    async def _rebind(self, conn: Connection, bind: _Bind, again: _Bind, *, silent: bool) -> None:
        while True:
            try:
                await self._bind_step(bind(conn), vital=False, silent=silent)
                break
            except CotalError:
                bind = again
            await asyncio.sleep(_REBIND_AGAIN_AFTER)
        # ``activate`` may have run before a caller's inbox was attached, and so not started it.
        if conn is self.connections.conn and not self.lifecycle.draining:
            self.inbox.consumer.start()

    async def _bind_step(
        self, step: Awaitable[object], *, vital: bool, silent: bool = False
    ) -> None:
        """Run one step of a bind. Only a vital step, or a transient error, fails the whole bind.

        After an outage a broken feature recovers by itself, so it must not hold up the others.
        """
        try:
            await step
        except CotalError as error:
            if vital or is_transient(error):
                raise
            if not silent:
                self.ctx.warning(error)

    def activate(self, conn: Connection) -> None:
        # Fail the open asks before the outbox is attached. With a broken inbox their answers could
        # never arrive, so their questions must not be sent.
        if failure := self.inbox.consumer.failure:
            self.inbox.consumer.on_failure(failure)
        self.outbox.attach(conn)
        if not self.lifecycle.draining:
            for consumer in self.consumers:
                consumer.start()
            for dispatcher in self._dispatchers:
                dispatcher.queue.start()
            self.channels.resume(conn)
            self.monitor.start(conn)

    async def wind_down(self, old: Connection, new: Connection, *, renewing: bool) -> None:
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
        # A heartbeat on the old connection must not overwrite a later one on the new connection.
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

    def abort_start(self) -> None:
        """Go back to being a caller, with the sends, asks and taps that it had."""
        if self._starting:
            self._starting.cancel()
            self._starting = None
        self.set_handlers((), ())
        if self._peer_bind_began:
            self.ctx.scope.task(self.connections.replace())

    async def stop(self, timeout: float, *, exiting: bool) -> None:
        deadline = monotonic() + timeout
        self.lifecycle.draining = True
        accepted = self.counts["sent"] + self.pending_sends()
        self._stop_intake()
        handled_by = deadline - min(CLOSE_TIMEOUT / 2, timeout / 4)
        if not exiting:
            await best_effort(self.inbox.drain(), handled_by)
        self.lifecycle.closing = True
        self.inbox.stop()
        extension = await self._drain(handled_by, exiting=exiting)
        handled_by += extension
        deadline += extension
        # After a change of creds, the store's DMs are for the session that has replaced this one.
        await self.inbox.return_unread(max(handled_by, monotonic()), keep=self.posts.is_replaced)
        await self.monitor.note_cut_off(deadline)
        await best_effort(self.inbox.confirm_backlog(), min(deadline, monotonic() + _COUNT_TIMEOUT))
        self.counts["unflushed"] = max(0, accepted - self.counts["sent"])
        await self.connections.halt()
        self.give_up(stopped_error())
        self.outbox.detach()
        self._give_back(exiting=exiting)
        now = monotonic()
        deadline = min(max(deadline, now + 0.1), now + CLOSE_TIMEOUT)
        if self.connections.open:
            conn = self.connections.open[-1]
            self._end_rebinds()
            last_steps = self._sign_off(conn, deadline), self._close_inbox(conn, deadline)
            await best_effort(asyncio.gather(*last_steps), deadline)
        self.give_up(stopped_error())
        await self._close(deadline)

    def _stop_intake(self) -> None:
        """Fail every waiting ask and ``receive``, and stop taking tasks, posts and turns."""
        self.inbox.asks.fail_all(stopped_error())
        self.unresolved.drop(lambda message: message.is_unwanted())
        self.replies.on_stop()
        self.receives.fail_all(stopped_error())
        self.channels.stop()
        self.taps.stop()
        self.tasks.stop()
        self.posts.stop()
        self.ended_turns.stop()

    async def _drain(self, deadline: float, *, exiting: bool) -> float:
        """Let handlers finish and sends be stored. Returns the seconds added to the deadline."""
        handlers_deadline = deadline
        if exiting:
            self._recall_queued()
            handlers_deadline = min(deadline, monotonic() + _EXIT_TIMEOUT)
        await poll(lambda: not self.pools.load, handlers_deadline)
        await poll(lambda: not any(each.is_saving for each in self._dispatchers), deadline)
        extension = await self._flush_backlog() if exiting else 0
        await poll(lambda: not self.pending_sends(), deadline)
        deadline += extension
        await poll(lambda: not self.replies.is_busy(), min(deadline, monotonic() + CLOSE_TIMEOUT))
        await poll(
            lambda: not any(consumer.leases.unsent for consumer in self.consumers),
            min(deadline, monotonic() + CLOSE_TIMEOUT),
        )
        return extension

    async def _flush_backlog(self) -> float:
        """Wait for the sends that were accepted so far, and return the seconds that this took.

        The application gives no timeout for an exit. So this gives up only when no send has been
        stored for the endpoint's ``timeout``, and a send with that default gets all of its time.
        """
        began = stored_at = monotonic()
        sent = self.counts["sent"]
        goal = sent + self.pending_sends()
        timeout = self.settings.timeout
        while sent < goal and self.pending_sends() and monotonic() < stored_at + timeout:
            await asyncio.sleep(0.01)
            if self.counts["sent"] > sent:
                sent = self.counts["sent"]
                stored_at = monotonic()
        return monotonic() - began

    def _recall_queued(self) -> None:
        for pool in self.pools.all:
            pool.return_queued()

    def _give_back(self, *, exiting: bool) -> None:
        """Hand back the messages that are still held, and warn of any that nobody else will get."""
        counts = self.counts
        for consumer in self.consumers:
            consumer.stop_at_once()
        self._recall_queued()
        if self.ctx.identity.private:
            counts["abandoned"] += self.inbox.unhandled
        if counts["abandoned"] or self.pools.load:
            exception = "; the next run with this name inherits any DMs among them"
            self.ctx.warn(
                "abandoned",
                f"stopped with {self.pools.load} handler call(s) still running, and "
                f"{counts['abandoned']} message(s) unhandled that no other process is reading"
                + (exception if self.inbox.durable.stays_for_next_run else ""),
                count=counts["abandoned"],
            )
        for dispatcher in self._dispatchers:
            dispatcher.close(exiting=exiting)

    async def _sign_off(self, conn: Connection, deadline: float) -> None:
        """Write the offline row. If the writer needs the presence watch, that stays open for it."""
        if self.writer.learns_from_watch:
            await best_effort(
                self.writer.say_goodbye(conn), min(deadline, monotonic() + _GOODBYE_TIMEOUT)
            )
        await asyncio.gather(self.writer.say_goodbye(conn), self._leave(conn, deadline))

    async def _close_inbox(self, conn: Connection, deadline: float) -> None:
        for dispatcher in self._dispatchers:
            await dispatcher.queue.flush(deadline)
        await self.inbox.close_durable(conn, deadline)
        await best_effort(conn.flush(), deadline)

    async def _leave(self, conn: Connection, deadline: float) -> None:
        """End the watches, and see that the broker has read every ack."""
        await best_effort(asyncio.gather(self.cache.retire(), self.registry.retire()), deadline)
        await best_effort(conn.outlast_pulls(), deadline)
        await best_effort(conn.flush(), deadline)
