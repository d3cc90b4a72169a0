"""Starts, finds and stops agents through Cotal's manager."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable
from contextlib import closing
from time import monotonic
from typing import TypeVar

from cotal_sync._engine.context import Context
from cotal_sync._engine.presence.agents import AgentTracker
from cotal_sync._engine.presence.cache import RosterCache
from cotal_sync._engine.presence.resolver import NameResolver
from cotal_sync._engine.services.client import ServiceClient
from cotal_sync._engine.services.goals import GoalFollower
from cotal_sync._nats.scope import with_timeout
from cotal_sync._rules.roster import is_live
from cotal_sync._rules.service_calls import CallState
from cotal_sync._wire import jsontext
from cotal_sync._wire.jsontext import Json
from cotal_sync._wire.names import fold, quoted
from cotal_sync._wire.services import manager
from cotal_sync._wire.services.values import MANAGER, AgentInfo, Invocation, Target
from cotal_sync.errors import CotalTimeoutError, NotConnectedError, ServiceError

T = TypeVar("T")

#: An agent, and its *host* if that is known: the manager instance that runs it.
Hosted = tuple[AgentInfo, str | None]

# The manager reports at the end of its readiness window, and the report takes time to arrive.
_REPORT_MARGIN = 10.0
_ROSTER_INTERVAL = 0.25
_OTHER_MANAGER_WAIT = 2.0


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

        async def until(deadline: float, step: Awaitable[T]) -> T:
            if not extend:
                return await step
            return await with_timeout(deadline - monotonic(), step, "the spawn")

        call = Invocation(MANAGER, "spawn", request_id=state.goal_id)
        await until(state.deadline, self._client.requester.check_granted(call))
        found_by = min(monotonic() + self._ctx.settings.timeout, state.deadline)
        await until(found_by, self._client.resolve(call, {"spawn"}, state.deadline))
        with closing(GoalFollower(self._ctx, self._client, state)) as follower:
            await until(state.deadline, self._submit(call, args, state, follower))
            if extend and state.acceptance:
                window = manager.readiness_seconds(state.acceptance) + _REPORT_MARGIN
                state.deadline = max(state.deadline, monotonic() + window)
            return await until(state.deadline, self._follow(state, follower))

    async def _submit(
        self, call: Invocation, args: Json, state: CallState, follower: GoalFollower
    ) -> None:
        assert state.goal_id
        await follower.subscribe()
        _, caller = await self._client.requester.ready()
        if self._ctx.authed and caller.generation is None:
            # Only an issued credential can hand channels on, and events need a channel.
            args = {"events": False} | args
        try:
            reply = await self._client.invoke(call._replace(args=jsontext.to_text(args)), state)
        except NotConnectedError:
            if not state.may_have_run:
                raise
            return  # The goal's record will tell whether the request arrived.
        state.acceptance = manager.read_acceptance(reply.data, state.goal_id)

    async def resume(self, state: CallState) -> Hosted:
        """Follow a goal without sending its spawn again."""
        try:
            await self._client.requester.check_granted(Invocation(MANAGER, "goal-result"))
        except ServiceError as error:
            error.outcome = "unknown"  # The refusal says nothing of the spawn.
            raise
        with closing(GoalFollower(self._ctx, self._client, state)) as follower:
            return await self._follow(state, follower)

    async def _follow(self, state: CallState, follower: GoalFollower) -> Hosted:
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
            hosts = set(filter(None, map(_host_of, filter(is_live, rows))))
            for host in sorted(hosts - {reply.responder.instance_id}):
                agents += await self._agents_of(host, state)
        return agents

    async def _agents_of(self, host: str, state: CallState) -> list[AgentInfo]:
        """One manager's agents, or none if it is silent: an agent can outlive its manager."""
        call = await self._addressed_to(Invocation(MANAGER, "ps"), host)
        timeout = min(_OTHER_MANAGER_WAIT, (state.deadline - monotonic()) / 2)
        try:
            reply = await with_timeout(
                timeout, self._client.invoke(call, state), "asking that manager"
            )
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
        return next(filter(None, map(_host_of, rows)), None)

    async def _addressed_to(self, call: Invocation, host: str | None) -> Invocation:
        """The call on one manager's own subject, if the credential may publish there.

        Otherwise it goes on the shared subject, and is repeated until it reaches that manager.
        """
        requester = self._client.requester
        _, caller = await requester.ready()
        pinned = call._replace(instance=host)
        return call._replace(host=host) if requester.refusal(caller, pinned) else pinned

    async def despawn(
        self, target: Target, host: str | None, graceful: bool, state: CallState
    ) -> None:
        args = jsontext.to_text({"graceful": graceful})
        call = Invocation(MANAGER, "despawn", args, target)
        await self._client.invoke(await self._addressed_to(call, host), state)


def _host_of(row: Json) -> str | None:
    """The manager instance that runs a peer, according to the peer's card."""
    meta = row["card"].get("meta")
    return manager.read_instance(meta.get(manager.INSTANCE_META)) if type(meta) is dict else None
