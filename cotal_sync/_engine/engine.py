"""The interface of the loop side: everything that the threaded side can ask of it."""

from __future__ import annotations

import contextlib
import copy
from time import monotonic

from cotal_sync._engine import succession
from cotal_sync._engine.base import BaseEngine
from cotal_sync._engine.components import Components
from cotal_sync._engine.connection.credentials import Source
from cotal_sync._engine.connection.manager import CLOSE_TIMEOUT
from cotal_sync._engine.context import Context
from cotal_sync._engine.health import add_problems
from cotal_sync._engine.ports import Handler, Outcome, stopped_error
from cotal_sync._engine.presence.writer import RowSource
from cotal_sync._engine.receiving.attempts import DeliveryAttempt, InboundMessage
from cotal_sync._engine.receiving.consumer import Lease
from cotal_sync._engine.receiving.stored_retry import RetryFromStore
from cotal_sync._engine.sending.outbox import Outgoing, too_large
from cotal_sync._engine.services.client import ServiceClient
from cotal_sync._engine.services.manager import ManagerClient
from cotal_sync._nats import jetstream
from cotal_sync._nats.connection import Metadata
from cotal_sync._nats.scope import best_effort
from cotal_sync._rules.agents import Explanation, is_agent
from cotal_sync._rules.freshness import PresenceView
from cotal_sync._rules.roster import is_live
from cotal_sync._wire.daemon import AnycastStatus
from cotal_sync._wire.envelopes import Route
from cotal_sync._wire.jsontext import Json
from cotal_sync.errors import CotalError
from cotal_sync.types import Health


class Engine(BaseEngine):
    """The loop side of an ordinary endpoint.

    Its methods run on the loop thread, unless they say otherwise. A session posts the plain
    ones, and runs the coroutines through ``call``.
    """

    def __init__(self, ctx: Context, source: Source | None, row: RowSource) -> None:
        parts = self._parts = Components(ctx, row)
        super().__init__(ctx, source, parts)
        # A session calls the methods of these features in the same way as this class's own.
        self.channels = parts.channels
        self.registry = parts.registry
        self.history = parts.history
        self.taps = parts.taps
        self.cache = parts.cache
        self.watch = parts.watch
        self.reader = parts.reader
        self.writer = parts.writer
        self.resolver = parts.resolver
        self.responders = parts.responders
        self.agents = parts.agents
        self.replies = parts.replies
        #: Describes and calls services.
        self.services = ServiceClient(ctx)
        #: Starts, finds and stops agents.
        self.manager = ManagerClient(ctx, self.services, parts.cache, parts.resolver, parts.agents)

    # Sending and receiving.

    @property
    def dm_stream_created(self) -> str | None:
        return self._parts.inbox.durable.stream_created

    def check_size(self, size: int) -> None:
        """Refuse content that is already known to be too large. Any thread may call this."""
        conn = self.connections.conn
        if conn and size > conn.max_payload:
            raise too_large(size, conn.max_payload)

    async def max_payload(self) -> int:
        return (await self.connections.connection()).max_payload

    def mint_context(self, question_id: str, timeout: float, secret: str) -> str:
        """The ``contextId`` of a new question. Any thread may call this."""
        inbox = self._parts.inbox
        deadline_ms = int((inbox.window.broker_time() + timeout) * 1000)
        return inbox.asks.questions.mint_context(question_id, deadline_ms, secret)

    def send(self, message: Outgoing) -> None:
        if self.ctx.scope.closed:
            message.fail(stopped_error())
        else:
            self._parts.unresolved.send(message)

    async def reaches_javascript(self, route: Route, mentions: tuple[str, ...]) -> bool:
        """Whether an agent may read a message on this route, or the delivery daemon copy it."""
        if route.kind == "channel" and await self._daemon_copies(route.target, mentions):
            return True
        await self._parts.agents.refresh()
        rows = self._parts.cache.roster.rows
        if route.kind == "dm":
            peer = await self.resolve_name(route.target) if route.by_name else route.target
            return is_agent(rows.get(peer))
        if route.kind == "anycast":
            holders = [row for row in rows.values() if row["card"].get("role") == route.target]
            # A vacant role's task waits for a holder, which is likely to be like the last ones.
            return any(map(is_agent, [*filter(is_live, holders)] or holders))
        # The roster does not say which channels a peer has joined, so any agent may read a post.
        return any(is_agent(row) and is_live(row) for row in rows.values())

    async def _daemon_copies(self, channel: str, mentions: tuple[str, ...]) -> bool:
        """Whether a post gets durable copies. An open mesh has no daemon to make them."""
        if self.ctx.authed and not mentions:
            conn = await self.connections.connection()
            with contextlib.suppress(CotalError):  # Durable is the default class.
                policy = await self._parts.registry.policy(conn, channel)
                return policy.delivery_class == "durable"
        return self.ctx.authed

    def ask(self, message: Outgoing, context_id: str) -> None:
        if self._can_receive(message.outcome):
            self._parts.watch.need()
            message.needs_roster = True
            self._parts.inbox.ask(message, context_id)
            self._parts.unresolved.send(message)

    def receive(self, deadline: float, outcome: Outcome) -> None:
        if self._can_receive(outcome):
            parts = self._parts
            parts.receives.add(outcome, deadline)
            self.connections.need()
            parts.inbox.unpark()
            parts.posts.unpark()
            parts.tasks.unpark()

    def abandon(self, outcome: Outcome, unseen: object) -> None:
        super().abandon(outcome, unseen)
        self._parts.inbox.asks.abandon(outcome)
        self._parts.receives.remove(outcome)
        if isinstance(unseen, DeliveryAttempt) and not unseen.settled:
            unseen.dispatcher.take_back(unseen)

    def set_handlers(self, handlers: tuple[Handler, ...], channels: tuple[str, ...]) -> None:
        self._parts.set_handlers(handlers, channels)

    async def retry_on_pool(self, retry: RetryFromStore) -> bool:
        """Run a retry on its handler's threads. False if the handler has none."""
        for pool in self._parts.pools.of_kind(retry.handler.kind):
            if pool.handler is retry.handler:
                await retry.run_on(pool)
                for consumer in self._parts.consumers:
                    consumer.refresh()
                return True
        return False

    async def task_status(self, operation: str, seq: int, message_id: str) -> AnycastStatus:
        return await self.connections.retrying(
            lambda conn: self._parts.daemon.anycast(conn, operation, seq, message_id)
        )

    def _can_receive(self, outcome: Outcome) -> bool:
        consumer = self._parts.inbox.consumer
        if self.ctx.lifecycle.draining:
            outcome.fail(stopped_error())
        elif failure := consumer.failure:
            consumer.recover()
            outcome.fail(copy.copy(failure))
        else:
            return True
        return False

    # Turns. The properties, and the two methods after them, are for any thread.

    @property
    def has_connected(self) -> bool:
        return self.connections.ever_connected

    @property
    def shared_address(self) -> str:
        return self._parts.inbox.shared_address

    def turn_sender(self) -> Json:
        """The ``from`` of a new turn.

        An agent may answer by name. That reaches a peer at the id in its roster row, and callers
        only if all who have used the name have also used one id.
        """
        ctx = self.ctx
        has_row = ctx.lifecycle.peer and ctx.features.register_presence
        return ctx.sender if has_row else ctx.sender | {"id": self.shared_address}

    def recorded_answer(self, seq: int, envelope: Json) -> DeliveryAttempt:
        """A turn's reply, in the form in which an ask gives its answer."""
        lease = Lease(Metadata(1, seq, 0, 0, 0), "", self.ctx.settings.ack_wait)
        return self._parts.inbox.settled_attempt(InboundMessage("dm", envelope, None, 0, lease))

    async def resolve_name(self, name: str) -> str:
        resolver = self._parts.resolver
        return resolver.live_id(name) or await resolver.look_up(name, ())

    def explain(self, peer: str | None, role: str | None, asked_at: float) -> Explanation:
        return self._parts.inbox.asks.explain(peer, role, asked_at)

    def wake_turn_handler(self) -> None:
        """A turn has been queued for the ``on_turn`` handler."""
        self._parts.ended_turns.wake()

    # Presence.

    @property
    def watches_presence(self) -> bool:
        """Whether a watch keeps the roster up to date. Any thread may ask."""
        return self._parts.cache.watching

    def presence_view(self) -> PresenceView:
        self._parts.watch.need()
        return self._parts.cache.view()

    # Diagnosis.

    async def connect(self) -> None:
        await self.connections.connection()

    async def broker_info(self, subject: str, request: Json | None = None) -> Json | None:
        """JetStream's description of a stream or a consumer, or None if there is none."""
        return await jetstream.find(await self.connections.connection(), subject, request)

    def health(self) -> Health:
        parts = self._parts
        health = super().health()
        health["presence_view"] = parts.cache.view().state
        health["queue_depth"] = parts.pools.load
        health["oldest_age"] = round(parts.pools.oldest_age, 3)
        health["unclaimed"] = len(parts.inbox.parked) + len(parts.posts.parked)
        health["pending_sends"] = parts.pending_sends()
        health["open_asks"] = len(parts.inbox.asks.questions.open)
        parts.monitor.report(health)
        failure = parts.writer.failure()
        if failure and failure.stuck:
            add_problems(health, f"presence writes are failing: {failure.error}")
        if parts.watch.failure:
            add_problems(health, f"cannot watch presence: {parts.watch.failure}")
        add_problems(health, parts.channels.problem())
        if parts.tasks.blocked:
            add_problems(health, f"cannot take tasks: {parts.tasks.blocked}")
        if self.ctx.lifecycle.peer:
            add_problems(health, parts.inbox.consumer.failure, parts.tasks.consumer.failure)
        if parts.posts.durable_posts.bound:
            add_problems(health, parts.posts.durable_posts.consumer.failure)
        return health

    # Ending.

    async def hand_over(self, successor: Engine, steps: succession.SessionSteps) -> None:
        """Give this engine's work to one that has freshly minted creds."""
        await succession.hand_over(self._parts, self._calls, successor._parts, steps)

    def abort_start(self) -> None:
        """Go back to being a caller, with the sends, asks and taps that it had."""
        if self._starting:
            self._starting.cancel()
            self._starting = None
        self._parts.set_handlers((), ())
        if self._parts.peer_bind_began:
            self.ctx.scope.task(self.connections.replace())

    async def stop(self, timeout: float, *, exiting: bool) -> None:
        parts = self._parts
        deadline = monotonic() + timeout
        self.ctx.lifecycle.drain()
        accepted = self.ctx.counts["sent"] + parts.pending_sends()
        parts.take_no_more()
        handled_by = deadline - min(CLOSE_TIMEOUT / 2, timeout / 4)
        if not exiting:
            await best_effort(parts.inbox.drain(), handled_by)
        self.ctx.lifecycle.close()
        parts.inbox.stop()
        deadline += await parts.drain(handled_by, exiting=exiting)
        # After a change of creds, the store's DMs are for the session that has replaced this one.
        await parts.inbox.return_unread(max(handled_by, monotonic()), keep=parts.posts.is_replaced)
        await parts.monitor.note_cut_off(deadline)
        self.ctx.counts["unflushed"] = max(0, accepted - self.ctx.counts["sent"])
        await self.connections.halt()
        parts.give_up(stopped_error())
        parts.outbox.detach()
        parts.give_back(exiting=exiting)
        now = monotonic()
        deadline = min(max(deadline, now + 0.1), now + CLOSE_TIMEOUT)
        if conn := self._newest():
            await best_effort(parts.say_goodbye(conn, deadline), deadline)
        parts.give_up(stopped_error())
        await self._close(deadline)
