"""The loop's side of an ordinary endpoint: its duties, and the order in which they bind and end."""

from __future__ import annotations

import asyncio
import copy
from collections.abc import Awaitable
from time import monotonic
from typing import Any

from cotal_sync._mesh import provision
from cotal_sync._mesh.addressing import Addressing
from cotal_sync._mesh.board import Board
from cotal_sync._mesh.calls import stopped_error
from cotal_sync._mesh.channels import Channels
from cotal_sync._mesh.context import Context
from cotal_sync._mesh.daemon import Daemon
from cotal_sync._mesh.directory import Directory
from cotal_sync._mesh.health import Health, add_problems
from cotal_sync._mesh.history import History
from cotal_sync._mesh.inbox import Inbox
from cotal_sync._mesh.keyring import Source
from cotal_sync._mesh.liveness import Responders
from cotal_sync._mesh.node import FAREWELL, Node, best_effort
from cotal_sync._mesh.offers import Offer, Receivers
from cotal_sync._mesh.outbox import Outbox, Outgoing
from cotal_sync._mesh.ports import Handler, Outcome
from cotal_sync._mesh.presence_read import PresenceReader
from cotal_sync._mesh.presence_watch import PresenceWatch
from cotal_sync._mesh.presence_writer import PresenceWriter, RowSource
from cotal_sync._mesh.registry import Registry
from cotal_sync._mesh.roles import RoleQueue
from cotal_sync._mesh.roster_book import RosterBook
from cotal_sync._mesh.stations import Stations
from cotal_sync._mesh.taps import Taps
from cotal_sync._rules.freshness import PresenceView
from cotal_sync._transport.connection import Connection
from cotal_sync._transport.jetstream import is_passing
from cotal_sync._transport.scope import poll
from cotal_sync.errors import CotalError

# A program often exits the moment a handler signals it, just before that handler returns.
_EXIT_PATIENCE = 0.25


class FullNode(Node):
    def __init__(self, ctx: Context, source: Source | None, row: RowSource) -> None:
        super().__init__(ctx, source, self)
        self.daemon = Daemon(ctx)
        self.book = RosterBook(ctx)
        self.writer = PresenceWriter(ctx, row)
        self.reader = PresenceReader(ctx, self.book)
        self._watch = PresenceWatch(ctx, self.book, self.writer.rewrite)
        self.directory = Directory(ctx, self.book, self._watch, self.reader)
        self._outbox = Outbox(ctx)
        self._addressing = Addressing(ctx, self.directory, self._outbox)
        self._receivers = Receivers(ctx, self._receivers_changed)
        self._stations = Stations(ctx)
        self.inbox = Inbox(ctx, self._receivers, self.daemon)
        self._roles = RoleQueue(ctx, self._receivers, self.daemon)
        self._board = Board(ctx, self._receivers)
        self.registry = Registry(ctx)
        self.history = History(ctx)
        self.channels = Channels(ctx, self._board, self.registry, self.history, self.daemon)
        self.taps = Taps(ctx)
        self.responders = Responders(ctx)
        self._desks = self.inbox, self._roles, self._board
        self._feeds = self.inbox.feed, self._roles.feed, self._board.backstop.feed
        self._boot_channels: tuple[str, ...] = ()
        #: Whether the last complete bind was a peer's, or None before there was one.
        self._bound_as_peer: bool | None = None

    # Calls from the facade.

    def send(self, message: Outgoing) -> None:
        if self.ctx.scope.closed:
            message.fail(stopped_error())
        else:
            self._addressing.send(message)

    def ask(self, message: Outgoing, context_id: str) -> None:
        if self._can_receive(message.outcome):
            self.inbox.asks.begin(message, context_id)
            self._addressing.send(message)

    def receive(self, deadline: float, outcome: Outcome) -> None:
        if self._can_receive(outcome):
            self._receivers.add(outcome, deadline)
            self.link.need()
            self.inbox.unpark()
            self._board.unpark()
            self._roles.unpark()

    def abandon(self, outcome: Outcome, unseen: Any) -> None:
        super().abandon(outcome, unseen)
        self.inbox.asks.abandon(outcome)
        self._receivers.remove(outcome)
        if isinstance(unseen, Offer) and not unseen.settled:
            unseen.desk.take_back(unseen)

    def set_handlers(self, handlers: tuple[Handler, ...], channels: tuple[str, ...]) -> None:
        """``channels`` are joined at the start, along with those of the handlers."""
        if self.stopping:
            return
        self._boot_channels = (*channels, *(h.pattern for h in handlers if h.pattern))
        removed = self._stations.update(handlers)
        self.inbox.station = next(iter(self._stations.of_kind("dm")), None)
        self._roles.station = next(iter(self._stations.of_kind("anycast")), None)
        self._board.set_stations(self._stations.of_kind("channel"))
        for station in removed:
            for offer in station.recall():
                offer.desk.take_back(offer)
        self.inbox.unpark()
        self._roles.unpark()

    def presence_view(self) -> PresenceView:
        return self.book.view()

    def health(self) -> Health:
        health = super().health()
        view, failure = self.book.view(), self.writer.failure()
        health["presence_view"] = view.state
        health["queue_depth"] = self._stations.load
        health["oldest_age"] = round(self._stations.oldest_age, 3)
        health["unclaimed"] = len(self.inbox.parked) + len(self._board.parked)
        health["pending_sends"] = self._pending_sends()
        health["open_asks"] = len(self.inbox.asks.questions.open)
        add_problems(
            health,
            failure and failure.stuck and f"presence writes are failing: {failure.error}",
            self._roles.blocked and f"cannot take tasks: {self._roles.blocked}",
            *(feed.failure for feed in (self.inbox.feed, self._roles.feed) if self.peer),
            self._board.backstop.bound and self._board.backstop.feed.failure,
        )
        return health

    def _can_receive(self, outcome: Outcome) -> bool:
        if self.stopping:
            outcome.fail(stopped_error())
        elif failure := self.inbox.feed.failure:
            self.inbox.feed.recover()
            outcome.fail(copy.copy(failure))
        else:
            return True
        return False

    def _receivers_changed(self) -> None:
        if not self._receivers.polling:
            self.inbox.unpark()
            self._roles.unpark()
        for feed in self._feeds:
            feed.refresh()

    def _pending_sends(self) -> int:
        return self._outbox.pending + self._addressing.pending

    # Calls from the supervisor.

    async def bind(self, conn: Connection) -> None:
        ctx, duties, peer = self.ctx, self.ctx.duties, self.peer
        first, registering = peer is not self._bound_as_peer, peer and duties.register_presence
        if not (ctx.authed or ctx.settings.read_once):
            await provision.set_up_open_space(ctx, conn)
        if self.book.watching:
            await self._step(self._watch.bind(conn, registering=registering), vital=first)
        elif duties.watch_presence:
            await self._step(self.reader.bind(conn), vital=first)
        if self.registry.watching:
            await self._step(self.registry.bind(conn), vital=first)
        if duties.consume:
            await self._bind_consumers(conn, peer=peer, first=first)
        elif registering and ctx.authed and first and ctx.settings.proves_lifecycle:
            await self.inbox.durable.find(conn)
        await self.taps.bind(conn)
        await self._step(self.responders.bind(conn), vital=False)
        # Last, so that a peer that appears in the roster is ready, and a bad one never appears.
        if registering:
            await self.writer.bind(conn, first=first)
        if registering and first and self.book.watching:
            # The write's ack can beat the watch's echo, and roster() should list us at once.
            await self.book.changed.until(lambda: ctx.identity.id in self.book.roster.rows, 1)
        self._bound_as_peer = peer

    async def _bind_consumers(self, conn: Connection, *, peer: bool, first: bool) -> None:
        # A caller without an inbox can still send. It hears of the lack when it asks.
        await self._step(self.inbox.feed.bind(conn), vital=peer and first, quiet=not peer)
        if not peer:
            return
        await self._step(self._board.backstop.bind(conn), vital=first)
        if self.ctx.identity.role:
            await self._step(self._roles.feed.bind(conn), vital=first)
        await self.channels.listen(conn)
        if first:
            await self.channels.join_at_start(conn, self._boot_channels)

    async def _step(self, step: Awaitable[None], *, vital: bool, quiet: bool = False) -> None:
        """After an outage, one broken duty heals by itself and must not hold up the others."""
        try:
            await step
        except CotalError as error:
            if vital or is_passing(error):
                raise
            if not quiet:
                self.ctx.warning(error)

    def activate(self, conn: Connection) -> None:
        # First, so that a question whose answer could never arrive is not sent.
        if failure := self.inbox.feed.failure:
            self.inbox.feed.on_failure(failure)
        self._outbox.attach(conn)
        if not self.stopping:
            for feed in self._feeds:
                feed.start()
            self.channels.resume(conn)

    async def hand_over(self, old: Connection, new: Connection, *, renewing: bool) -> None:
        deadline = monotonic() + FAREWELL
        self._outbox.detach()
        self.writer.pause()
        for feed in self._feeds:
            feed.stop()
        await best_effort(self.channels.hand_over(old, new), deadline)
        await poll(lambda: not self._outbox.in_flight, deadline)
        for feed in self._feeds:
            feed.leases.detach()
        await self._leave(old, max(deadline, monotonic() + 0.1))

    def give_up(self, error: CotalError) -> None:
        self._addressing.fail_all(error)
        self._outbox.fail_all(error)
        self._receivers.fail_all(error)

    # Stopping.

    async def stop(self, timeout: float, *, exiting: bool) -> None:
        deadline = monotonic() + timeout
        self.stopping = True
        self.inbox.asks.fail_all(stopped_error())
        self._receivers.fail_all(stopped_error())
        self.channels.stop()
        self.taps.stop()
        self._roles.stop()
        self._board.stop()
        handled_by = deadline - min(FAREWELL / 2, timeout / 4)
        if not exiting:
            await best_effort(self.inbox.work_off(), handled_by)
        self.inbox.stop()
        await self._drain(handled_by, exiting=exiting)
        await self.link.halt()
        self.give_up(stopped_error())
        self._outbox.detach()
        self._give_back(exiting=exiting)
        now = monotonic()
        deadline = min(max(deadline, now + 0.1), now + FAREWELL)
        if conn := self._newest():
            await best_effort(self._say_goodbye(conn, deadline), deadline)
        self.give_up(stopped_error())
        await self._close(deadline)

    async def _drain(self, deadline: float, *, exiting: bool) -> None:
        """Let handlers finish, and what they and others have sent be stored."""
        if exiting:
            self._recall_queued()
        patience = min(deadline, monotonic() + _EXIT_PATIENCE) if exiting else deadline
        await poll(lambda: not self._stations.load, patience)
        await poll(lambda: not self._pending_sends(), deadline)
        await poll(
            lambda: not any(feed.leases.unsent for feed in self._feeds),
            min(deadline, monotonic() + FAREWELL),
        )

    def _recall_queued(self) -> None:
        for station in self._stations.all:
            for offer in station.recall():
                offer.desk.take_back(offer)

    def _give_back(self, *, exiting: bool) -> None:
        counts = self.ctx.counts
        self._recall_queued()
        if self.ctx.identity.private:
            counts["abandoned"] += self.inbox.unhandled
        if counts["abandoned"] or self._stations.load:
            self.ctx.warn(
                "abandoned",
                f"stopped with {self._stations.load} handler call(s) still running, and "
                f"{counts['abandoned']} message(s) unhandled that no other process will get",
                count=counts["abandoned"],
            )
        for desk in self._desks:
            desk.close(exiting=exiting)

    async def _say_goodbye(self, conn: Connection, deadline: float) -> None:
        await asyncio.gather(self.writer.say_goodbye(conn), self._leave(conn, deadline))

    async def _leave(self, conn: Connection, deadline: float) -> None:
        """End the watches, and see that the broker has read every ack."""
        await best_effort(asyncio.gather(self._watch.retire(), self.registry.retire()), deadline)
        await best_effort(conn.flush(), deadline)
