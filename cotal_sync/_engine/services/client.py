"""Describes services, and calls them. A call is sent again only on proof that it did not run."""

from __future__ import annotations

import asyncio
from typing import NamedTuple
from weakref import WeakValueDictionary

from cotal_sync._engine.context import Context
from cotal_sync._engine.services.artifacts import ArtifactStore, ContractReader
from cotal_sync._engine.services.requests import Requester
from cotal_sync._rules.service_calls import CallState
from cotal_sync._wire import jsontext
from cotal_sync._wire.jsontext import Json
from cotal_sync._wire.services import contracts, envelopes
from cotal_sync._wire.services.envelopes import ServiceReply
from cotal_sync._wire.services.values import (
    Incarnation,
    Invocation,
    ServiceCommand,
    not_executed,
)
from cotal_sync.errors import CotalError


class _Described(NamedTuple):
    """The incarnation that answered a describe, and the commands that it offers."""

    responder: Incarnation
    descriptor: contracts.Descriptor
    declared: dict[str, Json]
    #: The commands whose schemas have been verified so far.
    verified: dict[str, ServiceCommand]


class ServiceClient:
    """The caller of services, with a cache of what each has said that it offers."""

    def __init__(self, ctx: Context) -> None:
        self._ctx = ctx
        self.requester = Requester(ctx)
        self._store = ArtifactStore(ctx)
        self._described: dict[str, _Described] = {}
        self._describing: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._splits = 0

    async def describe(
        self, endpoint: str, instance: str | None, deadline: float
    ) -> tuple[str, int, dict[str, ServiceCommand], Json, Json]:
        """The fields of a ``ServiceDescription``. This always asks, to show that it is up."""
        service = await self._describe(endpoint, instance, deadline)
        reader = ContractReader(self._ctx, self._store)
        commands = await reader.commands(service.declared.values())
        fields = jsontext.clone(service.descriptor.fields)
        return *service.responder, commands, reader.referenced, fields

    async def _describe(self, endpoint: str, instance: str | None, deadline: float) -> _Described:
        responder, descriptor = await self.requester.describe(endpoint, instance, deadline)
        declared = await ContractReader(self._ctx, self._store).declared_commands(descriptor)
        service = _Described(responder, descriptor, declared, {})
        if instance is None:
            self._described[endpoint] = service
        return service

    async def resolve(self, call: Invocation, needs: set[str], deadline: float) -> _Described:
        """Describe a service, unless a cached description has the commands that it ``needs``."""
        if call.instance:
            return await self._describe(call.endpoint, call.instance, deadline)
        # Calls that start together share one describe.
        async with self._describing.setdefault(call.endpoint, asyncio.Lock()):
            service = self._described.get(call.endpoint)
            if service is None or not needs <= service.declared.keys():
                service = await self._describe(call.endpoint, None, deadline)
            # Only the instance that runs the target can act on it, so describe until it answers.
            for _ in range(envelopes.MAX_RESENDS):
                if call.host in (None, service.responder.instance_id):
                    break
                service = await self._describe(call.endpoint, None, deadline)
            return service

    async def invoke(self, call: Invocation, state: CallState) -> ServiceReply:
        """Call a command, and return its reply if it succeeded.

        The call is bound to the incarnation that answered the describe, but the broker gives it to
        any instance. Another instance refuses it without running it. The service is then described
        again, and the call is sent again.
        """
        await self.requester.check_granted(call)
        resends = 0
        repeated = False
        unmapped = None
        while True:
            service, fitted = await self._prepare(call, state)
            bind = service.responder
            reply = await self.requester.call(fitted, service.declared[call.command], bind, state)
            verdict = envelopes.judge(reply, bind)
            if verdict == "answered" and reply.error is None:
                return reply
            if verdict != "answered" or reply.code == "contract-mismatch":
                self._described.pop(call.endpoint, None)
            if verdict == "other-incarnation":
                if repeated or not envelopes.is_read(call):
                    raise envelopes.other_incarnation_error(reply, bind, call)
                repeated = True
                continue
            refusal = envelopes.error_of(reply, call)
            is_from_host = reply.responder.instance_id in (call.instance, call.host)
            if verdict == "answered" or (verdict == "target-unmapped" and is_from_host):
                raise refusal
            if verdict == "target-unmapped":
                unmapped = refusal
            if resends == envelopes.MAX_RESENDS:
                # Prefer the refusal of an instance that looked for the target: it says more.
                raise unmapped or refusal
            resends += 1
            state.refusal = unmapped or refusal
            state.may_have_run = False
            self._report_split(call, reply, bind if verdict == "bind-refused" else None)

    async def _prepare(self, call: Invocation, state: CallState) -> tuple[_Described, Invocation]:
        """Describe the service if need be, and check the call against its verified contract."""
        try:
            # A spawn's events can be lost, so it also needs goal-result to learn how it ended.
            needs = {call.command, "goal-result"} if state.goal_id else {call.command}
            service = await self.resolve(call, needs, state.deadline)
            if call.command not in service.declared:
                offered = ", ".join(sorted(service.declared)[:50]) or "none"
                message = f"{call.endpoint} has no command {call.command}; it offers {offered}"
                raise not_executed("not-found", message)
            if not needs <= service.declared.keys():
                message = f"{call.endpoint} cannot report how a spawn ends; upgrade it"
                raise not_executed("failed-precondition", message)
            if call.command not in service.verified:
                reader = ContractReader(self._ctx, self._store)
                service.verified.update(await reader.commands([service.declared[call.command]]))
            return service, contracts.fit(call, service.verified[call.command])
        except CotalError as error:
            if state.refusal:
                raise state.refusal from error
            raise

    def _report_split(
        self, call: Invocation, reply: ServiceReply, bind: Incarnation | None
    ) -> None:
        self._splits += 1
        event = {
            "endpoint": call.endpoint,
            "command": call.command,
            "servedBy": reply.responder.to_json(),
            "splitsRecovered": self._splits,
        }
        if bind:
            event["boundTo"] = bind.to_json()
        self._ctx.host.emit("split-recovered", event)
