"""Starts, finds and stops agents through Cotal's manager."""

from __future__ import annotations

import asyncio
from contextlib import closing
from time import monotonic

from msgspec.structs import replace

from cotal_sync._engine.context import Context
from cotal_sync._engine.presence.agents import AgentTracker
from cotal_sync._engine.presence.cache import RosterCache
from cotal_sync._engine.presence.resolver import NameResolver
from cotal_sync._engine.services.client import ServiceClient, is_stored
from cotal_sync._nats.connection import Connection
from cotal_sync._nats.jetstream import is_transient
from cotal_sync._nats.scope import mark_retrieved, with_timeout
from cotal_sync._rules.roster import is_live
from cotal_sync._rules.service_calls import CallState
from cotal_sync._wire import jsontext
from cotal_sync._wire.jsontext import Json
from cotal_sync._wire.names import fold, quoted
from cotal_sync._wire.services import calls, manager
from cotal_sync._wire.services.calls import Invocation
from cotal_sync._wire.services.values import MANAGER, AgentInfo, Target
from cotal_sync.errors import CotalError, CotalTimeoutError, NotConnectedError, ServiceError

#: An agent, and its *host* if that is known: the manager instance that runs it.
Hosted = tuple[AgentInfo, str | None]

# The manager reports at the end of its readiness window, and the report takes time to arrive.
_REPORT_MARGIN = 10.0
_ROSTER_INTERVAL = 0.25
_OTHER_MANAGER_WAIT = 2.0
_READ_TIMEOUT = 10.0
_SHORTEST_PAUSE = 0.25
_LONGEST_PAUSE = 5.0


class ManagerClient:
    """The caller of the manager's commands."""

    def __init__(
        self,
        ctx: Context,
        client: ServiceClient,
        roster: RosterCache,
        resolver: NameResolver,
        tracker: AgentTracker,
    ) -> None:
        self._ctx = ctx
        self._client = client
        self._roster = roster
        self._resolver = resolver
        self._tracker = tracker

    async def spawn(self, args: Json, state: CallState, extend: bool) -> Hosted:
        """Start an agent.

        With ``extend`` the caller has set no timeout, so each step gets its own: the usual timeout
        to find the manager, and then as long as the manager gives the agent to join.
        """
        with closing(_GoalFollower(self._ctx, self._client, state)) as follower:
            submitting = self._submit(args, state, follower, extend)
            await with_timeout(state.deadline - monotonic(), submitting, "the spawn")
            if extend and state.acceptance:
                window = manager.readiness_seconds(state.acceptance) + _REPORT_MARGIN
                state.deadline = max(state.deadline, monotonic() + window)
            following = self._follow(state, follower)
            return await with_timeout(state.deadline - monotonic(), following, "the spawn")

    async def _submit(
        self, args: Json, state: CallState, follower: _GoalFollower, extend: bool
    ) -> None:
        call = Invocation(MANAGER, "spawn", request_id=follower.goal_id)
        await self._client.check_granted(call)
        if extend:
            finding = self._client.resolve(call, {"spawn"}, state.deadline)
            await with_timeout(self._ctx.settings.timeout, finding, "the spawn")
        await self._ctx.connections.retrying(follower.subscribe)
        if self._ctx.authed and (await self._client.caller()).generation is None:
            # An agent's events need a channel, and only an issued credential (see ``Caller``) can
            # grant the agent one.
            args = {"events": False} | args
        try:
            reply = await self._client.invoke(replace(call, args=jsontext.to_text(args)), state)
        except NotConnectedError:
            if not state.may_have_run:
                raise
            return  # The goal's record will tell whether the request arrived.
        state.acceptance = manager.read_acceptance(reply.data, follower.goal_id)

    async def resume(self, state: CallState) -> Hosted:
        """Follow a goal without sending its spawn again."""
        try:
            await self._client.check_granted(Invocation(MANAGER, "goal-result"))
        except ServiceError as error:
            error.outcome = "unknown"  # The refusal says nothing of the spawn.
            raise
        with closing(_GoalFollower(self._ctx, self._client, state)) as follower:
            return await self._follow(state, follower)

    async def _follow(self, state: CallState, follower: _GoalFollower) -> Hosted:
        state.waiting_for = "the manager to report that the agent has joined"
        end = await follower.wait()
        state.goal_ended = end.state != "succeeded"
        agent = manager.spawned_agent(end, state.acceptance, self._ctx.identity.owner)
        if waiting_for := end.data.get("waitingFor"):
            # Its process is up, but it joins only once a person has answered its prompt.
            state.waiting_for = f"{quoted(agent.name)}, which stands at {quoted(waiting_for)}"
            await self._await_live(agent.id)
        return agent, end.instance_id

    async def _await_live(self, agent_id: str) -> None:
        """Wait for the agent's row by id, since another peer may have the same name."""
        while True:
            # This returns once the roster is fresh, and has any live row.
            await self._resolver.wait_for_peer(None, None, skip_self=True)
            if (row := self._roster.roster.rows.get(agent_id)) and is_live(row):
                return
            await asyncio.sleep(_ROSTER_INTERVAL)

    async def list_agents(self, instance: str | None, state: CallState) -> list[AgentInfo]:
        """List the agents. A manager lists only its own, so also ask the others in the roster."""
        reply = await self._client.invoke(Invocation(MANAGER, "ps", instance=instance), state)
        agents = manager.read_rows(reply.data, self._ctx.identity.owner)
        if instance is None:
            await self._tracker.refresh()
            listed = {agent.id for agent in agents}
            rows = [row for key, row in self._roster.roster.rows.items() if key not in listed]
            hosts = set(filter(None, map(manager.host_in_row, filter(is_live, rows))))
            for host in sorted(hosts - {reply.responder.instance_id}):
                agents += await self._agents_of(host, state)
        return agents

    async def _agents_of(self, host: str, state: CallState) -> list[AgentInfo]:
        """One manager's agents, or none if it is silent: an agent can outlive its manager."""
        call = await self._addressed_to(Invocation(MANAGER, "ps"), host)
        timeout = min(_OTHER_MANAGER_WAIT, (state.deadline - monotonic()) / 2)
        try:
            asking = self._client.invoke(call, state)
            reply = await with_timeout(timeout, asking, "asking that manager")
            if reply.responder.instance_id == host:
                return manager.read_rows(reply.data, self._ctx.identity.owner)
            why = "only other managers answered"
        except (ServiceError, CotalTimeoutError) as error:
            why = str(error)
        self._ctx.warn(
            "manager-skipped",
            f"the list lacks the agents of the manager {host}, which the roster names: {why}",
            instance=host,
        )
        return []

    async def inspect(self, name: str, state: CallState) -> Hosted:
        """Find an agent. If the manager that answers does not run it, ask the manager that does."""
        call = Invocation(MANAGER, "inspect", jsontext.to_text({"name": name}))
        try:
            reply = await self._client.invoke(call, state)
        except ServiceError as error:
            if error.code not in ("not-found", "failed-precondition"):
                raise
            host = manager.host_in_refusal(error) or self._host_in_roster(name)
            if host is None or error.instance_id in (None, host):
                raise
            reply = await self._client.invoke(await self._addressed_to(call, host), state)
        agent = manager.read_row(reply.data, self._ctx.identity.owner)
        return agent, reply.responder.instance_id

    def _host_in_roster(self, name: str) -> str | None:
        rows = self._roster.roster.named(fold(name), self._ctx.identity.id, live=True)
        return next(filter(None, map(manager.host_in_row, rows)), None)

    async def _addressed_to(self, call: Invocation, host: str | None) -> Invocation:
        """The call on one manager's own subject, if the credential may publish there.

        Otherwise it goes on the shared subject, and is repeated until it reaches that manager.
        """
        pinned = replace(call, instance=host)
        is_refused = self._client.refusal(await self._client.caller(), pinned)
        return replace(call, host=host) if is_refused else pinned

    async def despawn(
        self, target: Target, host: str | None, graceful: bool, state: CallState
    ) -> None:
        args = jsontext.to_text({"graceful": graceful})
        call = Invocation(MANAGER, "despawn", args, target)
        await self._client.invoke(await self._addressed_to(call, host), state)


class _GoalFollower:
    """A watch on one spawn, which the manager calls a *goal*.

    The manager's events can be lost, so it also reads the goal's record from time to time.
    """

    def __init__(self, ctx: Context, client: ServiceClient, state: CallState) -> None:
        assert state.goal_id
        self._ctx = ctx
        self._client = client
        self._state = state
        self.goal_id = state.goal_id
        self._end: asyncio.Future[manager.GoalEnd] = mark_retrieved(asyncio.Future())
        self._subscription: tuple[Connection, str] | None = None

    async def subscribe(self, conn: Connection) -> Connection:
        """Return once the broker has the subscription on this connection."""
        if self._subscription and self._subscription[0] is conn:
            return conn
        ctx = self._ctx
        subject = calls.caller_of(ctx.space, ctx.identity).progress_filter(self.goal_id)
        if ctx.credential and ctx.credential.sub.excludes(subject):
            raise manager.lacks_grant(Invocation(MANAGER, "spawn"), "subscribe", subject)
        sid = await conn.subscribe_confirmed(subject, self._on_event, self._on_refusal)
        self._subscription = conn, sid
        return conn

    def close(self) -> None:
        if self._subscription:
            conn, sid = self._subscription
            conn.unsubscribe(sid)

    async def wait(self) -> manager.GoalEnd:
        # Poll in a task, so that an event ends the wait even while a poll goes unanswered.
        polling = self._ctx.scope.task(self._poll())
        try:
            await asyncio.wait([self._end, polling], return_when=asyncio.FIRST_COMPLETED)
            return self._end.result() if self._end.done() else polling.result()
        finally:
            polling.cancel()

    def _on_event(self, subject: str, _reply: str, headers: bytes, body: bytes) -> None:
        reporter = calls.sender_after(f"{self._ctx.space.root}.epe.{MANAGER}.", subject)
        if self._end.done() or reporter is None or is_stored(headers):
            return
        if end := manager.read_progress(body, self.goal_id, reporter.instance_id):
            self._end.set_result(end)

    def _on_refusal(self, refusal: CotalError) -> None:
        if not self._end.done():
            self._end.set_exception(refusal)

    async def _poll(self) -> manager.GoalEnd:
        call = Invocation(MANAGER, "goal-result", jsontext.to_text({"goalId": self.goal_id}))
        while True:
            try:
                conn = await self._ctx.connections.retrying(self.subscribe)
                state = CallState(MANAGER, call.command, monotonic() + _READ_TIMEOUT)
                reading = self._client.invoke(call, state)
                reply = await with_timeout(_READ_TIMEOUT, reading, call.command)
            except CotalError as error:
                if not _is_temporary(error):
                    message = f"cannot learn how the spawn went: {error}"
                    raise ServiceError(message, code="unavailable", outcome="unknown") from error
                await asyncio.sleep(_SHORTEST_PAUSE)
                continue
            if end := manager.read_goal_result(reply.data, self.goal_id, self._state.acceptance):
                return end
            # Pause for at most half of the remaining time, so that a poll comes near the deadline.
            # An event may be missed once the connection is lost, so that ends the pause too.
            until = min(monotonic() + _LONGEST_PAUSE, (monotonic() + self._state.deadline) / 2)
            await asyncio.sleep(_SHORTEST_PAUSE)
            while not conn.closed and monotonic() + _SHORTEST_PAUSE < until:
                await asyncio.sleep(_SHORTEST_PAUSE)


def _is_temporary(error: CotalError) -> bool:
    """Whether a read failed only because the link or the manager is down for now."""
    is_unanswered = isinstance(error, ServiceError) and error.instance_id is None
    return is_transient(error) or (is_unanswered and error.code == "unavailable")
