"""Resolves names to ids before a message reaches the outbox, keeping each destination in order."""

from __future__ import annotations

import asyncio
import copy
import itertools
from collections.abc import Callable, Iterable
from functools import cache
from time import monotonic

from cotal_sync._engine.context import Context
from cotal_sync._engine.presence.agents import AgentTracker
from cotal_sync._engine.presence.resolver import NameResolver
from cotal_sync._engine.sending.outbox import SWEEP_STEP, Outbox, Outgoing
from cotal_sync._nats.scope import Timer
from cotal_sync._wire.envelopes import Route
from cotal_sync.errors import CotalError


class UnresolvedSends:
    """The sends that wait for the roster: for a name, a mention, or an ask's first look at it."""

    def __init__(
        self, ctx: Context, resolver: NameResolver, outbox: Outbox, agents: AgentTracker
    ) -> None:
        self._agents = agents
        self._ctx = ctx
        self._resolver = resolver
        self._outbox = outbox
        #: For each destination, the messages at or behind one that waits for the roster.
        self._queues: dict[Route, dict[Outgoing, None]] = {}
        self._lookups: dict[Route, asyncio.Task[None]] = {}
        #: For each destination, the messages that the running look-up applies to.
        self._batches: dict[Route, list[Outgoing]] = {}
        self._deadlines = Timer(ctx.scope, self._expire)

    @property
    def pending(self) -> int:
        return sum(map(len, self._queues.values()))

    def send(self, message: Outgoing) -> None:
        route = message.route
        if route not in self._queues:
            if self._send_if_known(message):
                return
            self._queues[route] = {}
            self._lookups[route] = self._ctx.scope.spawn(self._look_up(route))
        self._queues[route][message] = None
        self._deadlines.at(message.deadline)

    def drop(self, is_unwanted: Callable[[Outgoing], bool]) -> None:
        """Forget the unwritten messages that nobody waits for, here and in the outbox."""
        self._take(is_unwanted)
        self._outbox.take_unwritten(is_unwanted)

    def fail_all(self, error: CotalError) -> None:
        for message in self._take(lambda _: True):
            message.fail(copy.copy(error))

    def _send_if_known(self, message: Outgoing) -> bool:
        route = message.route
        if message.needs_roster and not self._agents.has_looked:
            return False
        if message.mentions and not self._resolver.has_all(message.mentions):
            return False
        target = self._resolver.live_id(route.target) if route.by_name else route.target
        if target:
            self._outbox.send(message, target)
        return bool(target)

    async def _look_up(self, route: Route) -> None:
        queue = self._queues[route]
        while queue:
            batch = _leading_alike(queue)
            self._batches[route] = batch
            outcome: str | CotalError
            try:
                if any(message.needs_roster for message in batch):
                    await self._agents.first_look()
                outcome = await self._resolver.look_up(_name_of(route), batch[0].mentions)
            except CotalError as error:
                outcome = error
            for message in batch:
                if message in queue:
                    del queue[message]
                    self._address(message, outcome)
            for message in list(queue):
                if not self._send_if_known(message):
                    break
                del queue[message]
        del self._queues[route], self._lookups[route]
        self._batches.pop(route, None)

    def _address(self, message: Outgoing, outcome: str | CotalError) -> None:
        if isinstance(outcome, CotalError):
            message.fail(copy.copy(outcome))
        else:
            self._outbox.send(message, outcome or message.route.target)

    def _take(self, is_taken: Callable[[Outgoing], bool]) -> list[Outgoing]:
        """Remove messages, and end each look-up that was only for them."""
        taken = []
        for route, queue in list(self._queues.items()):
            leaving = [message for message in queue if is_taken(message)]
            for message in leaving:
                del queue[message]
            taken += leaving
            if leaving and not any(message in queue for message in self._batches.get(route, ())):
                self._lookups[route].cancel()
                self._lookups[route] = self._ctx.scope.spawn(self._look_up(route))
        return taken

    def _expire(self) -> None:
        now = monotonic()
        # Explaining takes a pass over the roster, so messages that are alike share an error.
        overdue = cache(self._overdue)
        for message in self._take(lambda message: message.deadline <= now):
            message.fail(copy.copy(overdue(message.route, message.mentions)))
        if deadlines := [message.deadline for queue in self._queues.values() for message in queue]:
            self._deadlines.at(max(min(deadlines), now + SWEEP_STEP))

    def _overdue(self, route: Route, mentions: tuple[str, ...]) -> CotalError:
        if not self._ctx.connections.conn:
            return self._outbox.overdue()
        return self._resolver.overdue(_name_of(route), mentions)


def _name_of(route: Route) -> str:
    return route.target if route.by_name else ""


def _leading_alike(queue: Iterable[Outgoing]) -> list[Outgoing]:
    """The messages at the head of a queue that have the same mentions, and so share a look-up."""
    _, alike = next(itertools.groupby(queue, lambda message: message.mentions))
    return list(alike)
