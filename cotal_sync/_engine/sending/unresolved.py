"""Resolves names to ids before a message reaches the outbox, keeping each destination in order."""

from __future__ import annotations

import asyncio
import copy
import itertools
from collections.abc import Container, Iterable
from time import monotonic

from cotal_sync._engine.context import Context
from cotal_sync._engine.ports import Outcome
from cotal_sync._engine.presence.agents import AgentTracker
from cotal_sync._engine.presence.resolver import NameResolver
from cotal_sync._engine.sending.outbox import SWEEP_STEP, Outbox, Outgoing
from cotal_sync._nats.scope import Timer
from cotal_sync._wire.envelopes import Route
from cotal_sync.errors import CotalError


class UnresolvedSends:
    """The sends that are waiting for a name or a mention to be looked up in the roster."""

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

    def withdraw(self, ended: Container[Outcome]) -> None:
        for message in itertools.chain(*self._queues.values()):
            if message.outcome in ended:
                message.deadline = 0
        self._expire()

    def fail_all(self, error: CotalError) -> None:
        for route, queue in list(self._queues.items()):
            for message in queue:
                message.fail(copy.copy(error))
            self._close_queue(route).cancel()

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
        self._close_queue(route)

    def _address(self, message: Outgoing, outcome: str | CotalError) -> None:
        if isinstance(outcome, CotalError):
            message.fail(copy.copy(outcome))
        else:
            self._outbox.send(message, outcome or message.route.target)

    def _close_queue(self, route: Route) -> asyncio.Task[None]:
        del self._queues[route]
        self._batches.pop(route, None)
        return self._lookups.pop(route)

    def _expire(self) -> None:
        now = monotonic()
        for route, queue in list(self._queues.items()):
            errors: dict[tuple[str, ...], CotalError] = {}
            for message in [message for message in queue if message.deadline <= now]:
                del queue[message]
                if message.mentions not in errors:
                    errors[message.mentions] = self._overdue(message)
                message.fail(copy.copy(errors[message.mentions]))
            if not queue:
                self._close_queue(route).cancel()
                continue
            self._deadlines.at(max(min(m.deadline for m in queue), now + SWEEP_STEP))
            if errors and not any(message in queue for message in self._batches.get(route, ())):
                # The look-up was only for messages that have expired. Restart it for the rest.
                self._lookups[route].cancel()
                self._lookups[route] = self._ctx.scope.spawn(self._look_up(route))

    def _overdue(self, message: Outgoing) -> CotalError:
        if not self._ctx.connections.conn:
            return self._outbox.overdue()
        return self._resolver.overdue(_name_of(message.route), message.mentions)


def _name_of(route: Route) -> str:
    return route.target if route.by_name else ""


def _leading_alike(queue: Iterable[Outgoing]) -> list[Outgoing]:
    """The messages at the head of a queue that have the same mentions, and so share a look-up."""
    _, alike = next(itertools.groupby(queue, lambda message: message.mentions))
    return list(alike)
