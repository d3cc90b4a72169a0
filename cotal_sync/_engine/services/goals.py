"""Follows a spawn, which the manager calls a goal, by its events and by polling its record."""

from __future__ import annotations

import asyncio
from time import monotonic

from cotal_sync._engine.context import Context
from cotal_sync._engine.services.client import ServiceClient
from cotal_sync._engine.services.requests import is_stored, lacks_grant
from cotal_sync._nats.connection import Connection
from cotal_sync._nats.jetstream import is_transient
from cotal_sync._nats.scope import mark_retrieved, with_timeout
from cotal_sync._rules.service_calls import CallState
from cotal_sync._wire import jsontext
from cotal_sync._wire.services import manager, subjects
from cotal_sync._wire.services.manager import GoalEnd
from cotal_sync._wire.services.values import MANAGER, Invocation
from cotal_sync.errors import CotalError, PermissionDeniedError, ServiceError

_READ_TIMEOUT = 10.0
_SHORTEST_PAUSE = 0.25
_LONGEST_PAUSE = 5.0


class GoalFollower:
    """A watch on one goal. Events can be lost, so it also reads the record from time to time."""

    def __init__(self, ctx: Context, client: ServiceClient, state: CallState) -> None:
        assert state.goal_id
        self._ctx = ctx
        self._client = client
        self._state = state
        self._goal_id = state.goal_id
        self._caller = subjects.caller_of(ctx.space, ctx.identity)
        self._end: asyncio.Future[GoalEnd] = asyncio.get_running_loop().create_future()
        mark_retrieved(self._end)
        self._subscription: tuple[Connection, str] | None = None

    async def subscribe(self) -> Connection:
        """Return once the broker has the subscription on the current connection."""
        return await self._ctx.connections.retrying(self._subscribe)

    async def _subscribe(self, conn: Connection) -> Connection:
        if self._subscription and self._subscription[0] is conn:
            return conn
        subject = self._caller.progress_filter(self._goal_id)
        credential = self._ctx.credential
        if credential and credential.sub.excludes(subject):
            raise lacks_grant(Invocation(MANAGER, "spawn"), "subscribe", subject)
        sid = await conn.subscribe_confirmed(subject, self._on_event, self._on_refusal)
        self._subscription = conn, sid
        return conn

    def close(self) -> None:
        if self._subscription:
            conn, sid = self._subscription
            conn.unsubscribe(sid)

    async def wait(self) -> GoalEnd:
        # Poll in a task, so that an event ends the wait even while a poll goes unanswered.
        reading = self._ctx.scope.task(self._keep_reading())
        try:
            await asyncio.wait([self._end, reading], return_when=asyncio.FIRST_COMPLETED)
            return self._end.result() if self._end.done() else reading.result()
        finally:
            reading.cancel()

    def _on_event(self, subject: str, _reply: str, headers: bytes, body: bytes) -> None:
        reporter = self._caller.reporter(subject)
        if self._end.done() or reporter is None or is_stored(headers):
            return
        if end := manager.read_progress(body, self._goal_id, reporter.instance_id):
            self._end.set_result(end)

    def _on_refusal(self, refusal: PermissionDeniedError) -> None:
        if not self._end.done():
            self._end.set_exception(refusal)

    async def _keep_reading(self) -> GoalEnd:
        while True:
            try:
                conn = await self.subscribe()
                data = await self._read()
            except CotalError as error:
                if not _is_temporary(error):
                    raise ServiceError(
                        f"cannot learn how the spawn went: {error}",
                        code="unavailable",
                        outcome="unknown",
                    ) from error
                await asyncio.sleep(_SHORTEST_PAUSE)
                continue
            if end := manager.read_goal_result(data, self._goal_id, self._state.acceptance):
                return end
            await self._pause(conn)

    async def _read(self) -> object:
        call = Invocation(MANAGER, "goal-result", jsontext.to_text({"goalId": self._goal_id}))
        state = CallState(MANAGER, call.command, monotonic() + _READ_TIMEOUT)
        reply = await with_timeout(_READ_TIMEOUT, self._client.invoke(call, state), call.command)
        return reply.data

    async def _pause(self, conn: Connection) -> None:
        """Sleep until the next poll, or until the connection is lost.

        The pause is at most half of the remaining time, so that a poll comes near the deadline.
        """
        now = monotonic()
        until = now + min(_LONGEST_PAUSE, (self._state.deadline - now) / 2)
        await asyncio.sleep(_SHORTEST_PAUSE)
        while not conn.closed and monotonic() + _SHORTEST_PAUSE < until:
            await asyncio.sleep(_SHORTEST_PAUSE)


def _is_temporary(error: CotalError) -> bool:
    """Whether a read failed only because the link or the manager is down for now."""
    is_unanswered = isinstance(error, ServiceError) and error.instance_id is None
    return is_transient(error) or (is_unanswered and error.code == "unavailable")
