"""Turns names into ids before a message reaches the outbox, keeping each destination in order."""

from __future__ import annotations

import asyncio
import copy
from time import monotonic

from cotal_sync._mesh.context import Context
from cotal_sync._mesh.directory import Directory
from cotal_sync._mesh.outbox import SWEEP_STEP, Outbox, Outgoing
from cotal_sync._transport.scope import Alarm
from cotal_sync._wire.compose import Route
from cotal_sync._wire.names import quoted
from cotal_sync.errors import CotalError, SendTimeoutError


class Addressing:
    def __init__(self, ctx: Context, directory: Directory, outbox: Outbox) -> None:
        self._ctx, self._directory, self._outbox = ctx, directory, outbox
        #: For each destination, the messages at or behind one that waits for the roster.
        self._lines: dict[Route, dict[Outgoing, None]] = {}
        self._lookups: dict[Route, asyncio.Task[None]] = {}
        self._deadlines = Alarm(ctx.scope, self._expire)

    @property
    def pending(self) -> int:
        return sum(map(len, self._lines.values()))

    def send(self, message: Outgoing) -> None:
        route = message.route
        if route not in self._lines:
            if self._send_if_known(message):
                return
            self._lines[route] = {}
            self._lookups[route] = self._ctx.scope.spawn(self._look_up(route))
        self._lines[route][message] = None
        self._deadlines.at(message.deadline)

    def fail_all(self, error: CotalError) -> None:
        for route, line in list(self._lines.items()):
            for message in line:
                message.fail(copy.copy(error))
            self._close_line(route).cancel()

    def _send_if_known(self, message: Outgoing) -> bool:
        route = message.route
        if message.mentions and not self._directory.has_all(message.mentions):
            return False
        target = self._directory.live_id(route.target) if route.by_name else route.target
        if target:
            self._outbox.send(message, target)
        return bool(target)

    async def _look_up(self, route: Route) -> None:
        line = self._lines[route]
        while line:
            # A look-up speaks only for the messages that were waiting when it began.
            batch = list(line)
            mentions = {name for message in batch for name in message.mentions}
            try:
                doubt = await self._directory.refresh(
                    route.target if route.by_name else "", mentions
                )
            except CotalError as error:
                doubt = error
            for message in batch:
                if message in line:
                    del line[message]
                    self._address(message, doubt)
            for message in list(line):
                if not self._send_if_known(message):
                    break
                del line[message]
        self._close_line(route)

    def _address(self, message: Outgoing, doubt: CotalError | None) -> None:
        route = message.route
        try:
            self._directory.check_mentions(message.mentions, doubt)
            target = self._directory.resolve(route.target, doubt) if route.by_name else route.target
        except CotalError as error:
            message.fail(error)
        else:
            self._outbox.send(message, target)

    def _close_line(self, route: Route) -> asyncio.Task[None]:
        del self._lines[route]
        return self._lookups.pop(route)

    def _expire(self) -> None:
        now = monotonic()
        for route, line in list(self._lines.items()):
            for message in [message for message in line if message.deadline <= now]:
                del line[message]
                message.fail(self._overdue(message))
            if line:
                self._deadlines.at(max(min(m.deadline for m in line), now + SWEEP_STEP))
            else:
                self._close_line(route).cancel()

    def _overdue(self, message: Outgoing) -> SendTimeoutError:
        if not self._ctx.link.conn:
            return self._outbox.overdue()
        name = ", ".join(message.mentions) or message.route.target
        return SendTimeoutError(
            f"the send timed out: {quoted(name)} is not in the roster, and the roster is too "
            "stale or too newly rebuilt to say that there is no such peer"
        )
