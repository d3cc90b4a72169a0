"""Describes services, and calls them. A call is sent again only on proof that it did not run."""

from __future__ import annotations

import asyncio
from contextlib import closing
from functools import partial
from time import monotonic
from weakref import WeakValueDictionary

from msgspec import Struct
from msgspec.structs import replace

from cotal_sync._engine.context import Context
from cotal_sync._engine.services.artifacts import ContractReader
from cotal_sync._nats.connection import Connection
from cotal_sync._nats.frames import parse_headers, status_of
from cotal_sync._rules.service_calls import CallState
from cotal_sync._wire import jsontext
from cotal_sync._wire.jsontext import Json
from cotal_sync._wire.services import calls, contracts, manager
from cotal_sync._wire.services.calls import Caller, Incarnation, Invocation, ServiceReply
from cotal_sync._wire.services.values import ServiceCommand, mint_id, not_executed, unreadable
from cotal_sync.errors import CotalError, CotalTimeoutError, PermissionDeniedError, ServiceError

#: How many times a call is sent again after a refusal which proves that it did not run.
_MAX_RESENDS = 16
_DESCRIBE_INTERVAL = 0.25
_ACCEPTED_TIMEOUT = 3.0
_STORED_HEADERS = ("nats-stream", "nats-sequence", "nats-time-stamp")


def is_stored(headers: bytes) -> bool:
    """Whether a message is a stored one, which somebody has had the broker send to our subject."""
    return any(name.lower() in _STORED_HEADERS for name in parse_headers(headers))


class _Described(Struct, frozen=True):
    """The run of a service instance that answered a describe, and the commands that it offers."""

    responder: Incarnation
    descriptor: Json
    declared: dict[str, Json]
    reader: ContractReader


class ServiceClient:
    """The caller of services, with a cache of what each has said that it offers."""

    def __init__(self, ctx: Context) -> None:
        self._ctx = ctx
        self._issued: tuple[Connection, Caller] | None = None
        self._described: dict[str, _Described] = {}
        self._describing: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        #: The documents of each service's latest contract, which its instances usually share.
        self._readers: dict[str, ContractReader] = {}
        self._splits = 0

    async def caller(self) -> Caller:
        """The identity under which the open connection calls services."""
        _, caller = await self._ctx.connections.retrying(self._identify)
        return caller

    async def _identify(self, conn: Connection) -> tuple[Connection, Caller]:
        if self._issued and self._issued[0] is conn:
            return self._issued
        ctx = self._ctx
        caller = calls.caller_of(ctx.space, ctx.identity)
        subject = calls.accepted_subject(caller, ctx.credential.pub) if ctx.credential else None
        if subject is None:
            return conn, caller
        # A renewed credential has a new generation, so each connection reads it again.
        reply = await conn.request(subject, timeout=_ACCEPTED_TIMEOUT)
        conn.check_open()
        body = b"" if status_of(reply.headers) else reply.body
        self._issued = conn, calls.read_accepted(caller, body)
        return self._issued

    def refusal(self, caller: Caller, call: Invocation) -> ServiceError | None:
        """The error for a call that the credential is known not to allow, or else None."""
        if credential := self._ctx.credential:
            if credential.pub.excludes(subject := caller.request_subject(call, "*")):
                return manager.lacks_grant(call, "publish", subject)
            if credential.sub.excludes(subject := caller.reply_filter("*")):
                return manager.lacks_grant(call, "subscribe", subject)
        return None

    async def check_granted(self, call: Invocation) -> None:
        """Refuse a command that is granted for no target, without waiting for its service."""
        caller = await self.caller()
        credential = self._ctx.credential
        # If it is granted for some target, wait for the contract, which can give a better error.
        if credential is None or credential.pub.tails(caller.command_prefix(call)):
            return
        if refusal := self.refusal(caller, call):
            raise refusal

    async def describe(
        self, call: Invocation, deadline: float
    ) -> tuple[str, int, dict[str, ServiceCommand], Json, Json]:
        """The fields of a ``ServiceDescription``. A cached description is never used."""
        service = await self._describe(call, deadline)
        schemas = await service.reader.schemas(service.declared.values())
        # The application may change what it is given, so it gets copies.
        commands = contracts.make_commands(service.declared, jsontext.clone(schemas))
        referenced = jsontext.clone(service.reader.referenced)
        descriptor = jsontext.clone(service.descriptor)
        responder = service.responder
        return responder.instance_id, responder.epoch, commands, referenced, descriptor

    async def resolve(self, call: Invocation, needs: set[str], deadline: float) -> _Described:
        """Describe a service, unless a cached description has the commands that it ``needs``."""
        if call.instance:
            return await self._describe(call, deadline)
        # Calls that start together share one describe.
        async with self._describing.setdefault(call.endpoint, asyncio.Lock()):
            service = self._described.get(call.endpoint)
            if service is None or not needs <= service.declared.keys():
                service = await self._describe(call, deadline)
            # Only the instance that runs the target can act on it, so describe until it answers.
            for _ in range(_MAX_RESENDS):
                if call.host in (None, service.responder.instance_id):
                    break
                service = await self._describe(call, deadline)
            return service

    async def _describe(self, call: Invocation, deadline: float) -> _Described:
        """Describe the service, or the one instance, that a call is for."""
        ask = partial(self._ask_descriptor, call.endpoint, call.instance, deadline)
        responder, descriptor = await self._ctx.connections.retrying(ask)
        reader = self._readers.get(call.endpoint)
        if reader is None or reader.clusters != descriptor["clusters"]:
            reader = ContractReader(self._ctx, descriptor["clusters"])
        self._readers[call.endpoint] = reader
        service = _Described(responder, descriptor, await reader.declared_commands(), reader)
        if call.instance is None:
            self._described[call.endpoint] = service
        return service

    async def _ask_descriptor(
        self, endpoint: str, instance: str | None, deadline: float, conn: Connection
    ) -> tuple[Incarnation, Json]:
        """Ask until a service answers. NATS keeps no request for a service that starts later."""
        call = Invocation(endpoint, "describe", instance=instance, request_id=mint_id())
        _, caller = await self._identify(conn)
        if refusal := self.refusal(caller, call):
            raise refusal
        body = calls.write_request(caller, call, deadline - monotonic())
        with closing(_Replies(conn, caller, call)) as replies:
            # With no reply subject, the broker does not report that nothing is listening yet.
            publish = partial(conn.publish, replies.request_subject, body)
            repeats = conn.scope.every(_DESCRIBE_INTERVAL, publish)
            try:
                publish()
                while True:
                    reply = await replies.next()
                    if reply is None or instance not in (None, reply.responder.instance_id):
                        continue
                    if reply.error:
                        # A ServiceTimeoutError would be taken for an outage, and retried.
                        raise not_executed(reply.error.code, str(reply.error))
                    if descriptor := contracts.read_descriptor(reply.data, endpoint):
                        return reply.responder, descriptor
            except PermissionDeniedError as error:
                raise manager.lacks_grant(call, error.operation, error.subject) from None
            finally:
                repeats.cancel()

    async def invoke(self, call: Invocation, state: CallState) -> ServiceReply:
        """Call a command, and return its reply if it succeeded.

        The call is bound to the incarnation that answered the describe, but the broker gives it to
        any instance. Another instance refuses it without running it. The service is then described
        again, and the call is sent again.
        """
        await self.check_granted(call)
        resends = 0
        may_repeat = manager.is_read(call)
        unmapped = None
        while True:
            service, fitted = await self._prepare(call, state)
            bind = service.responder
            reply = await self._send(fitted, service, state)
            verdict = calls.judge(reply, bind)
            if verdict != "answered" or (reply.error and reply.error.code == "contract-mismatch"):
                self._described.pop(call.endpoint, None)
            if verdict == "other-incarnation":
                if not may_repeat:
                    raise calls.other_incarnation(reply, bind, call)
                may_repeat = False
                continue
            if reply.error is None:
                return reply
            is_from_host = reply.responder.instance_id in (call.instance, call.host)
            if verdict == "answered" or (verdict == "target-unmapped" and is_from_host):
                raise reply.error
            if verdict == "target-unmapped":
                unmapped = reply.error
            # Prefer the refusal of an instance that looked for the target: it says more.
            state.refusal = unmapped or reply.error
            if resends == _MAX_RESENDS:
                raise state.refusal
            resends += 1
            state.may_have_run = False
            self._report_split(call, reply.responder, bind)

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
            declared = service.declared[call.command]
            schemas = await service.reader.schemas([declared])
            return service, contracts.fit(call, declared, schemas[declared["inputDigest"]])
        except CotalError as error:
            if state.refusal:
                raise state.refusal from error
            raise

    async def _send(self, call: Invocation, service: _Described, state: CallState) -> ServiceReply:
        """Send a command once."""
        conn, caller = await self._ctx.connections.retrying(self._identify)
        if refusal := self.refusal(caller, call):
            raise refusal
        call = replace(call, request_id=call.request_id or mint_id())
        seconds = state.deadline - monotonic()
        bound = service.responder, service.declared[call.command]
        body = calls.write_request(caller, call, seconds, bound)
        if len(body) > conn.max_payload:
            sizes = f"{len(body)} bytes, and the broker's limit is {conn.max_payload}"
            raise not_executed("bad-request", f"the request is {sizes}")
        # The caller's thread may be giving up right now: it replaces ``begin``, and then reads this
        # flag. We take the two steps in the opposite order, so either that thread sees the flag or
        # ``begin`` returns False here.
        state.may_have_run = True
        if seconds <= 0 or not state.begin():
            state.may_have_run = False
            raise CotalTimeoutError(f"{call.command} timed out")
        try:
            with closing(_Replies(conn, caller, call)) as replies:
                conn.publish(replies.request_subject, body, replies.no_responder_subject)
                reply = await replies.next()
        except PermissionDeniedError as error:
            if error.operation == "publish":
                raise manager.lacks_grant(call, "publish", error.subject) from None
            # The request followed the subscription without waiting, so it may have got through.
            raise ServiceError(str(error), code="permission-denied", outcome="unknown") from None
        if reply is None:
            raise unreadable(
                f"the reply to {call.endpoint}'s {call.command} is malformed, or is not for this "
                "call; the command may have run"
            )
        return reply

    def _report_split(self, call: Invocation, responder: Incarnation, bind: Incarnation) -> None:
        self._splits += 1
        event = {
            "endpoint": call.endpoint,
            "command": call.command,
            "servedBy": responder.to_json(),
            "splitsRecovered": self._splits,
        }
        if bind != responder:
            event["boundTo"] = bind.to_json()
        self._ctx.host.emit("split-recovered", event)


class _Replies:
    """The subscription on which the replies to one request arrive."""

    def __init__(self, conn: Connection, caller: Caller, call: Invocation) -> None:
        nonce = mint_id()
        self.request_subject = caller.request_subject(call, nonce)
        self.no_responder_subject = caller.no_responder_subject(nonce)
        self._conn = conn
        self._arrived: asyncio.Queue[ServiceReply | CotalError | None] = asyncio.Queue()
        arrive = self._arrived.put_nowait

        def on_message(subject: str, _reply: str, headers: bytes, body: bytes) -> None:
            if is_stored(headers):
                return
            if subject != self.no_responder_subject:
                arrive(calls.read_reply(caller, call, subject, body))
            elif status_of(headers) == 503:
                arrive(not_executed("unavailable", f"no instance of {call.endpoint} is listening"))

        self._sid = conn.subscribe(caller.reply_filter(nonce), on_message, arrive)
        conn.expect(self.no_responder_subject, self.request_subject, arrive)

    async def next(self) -> ServiceReply | None:
        """The next reply, or None if it is malformed. Raises if no reply can come."""
        arrival = await self._arrived.get()
        if isinstance(arrival, CotalError):
            raise arrival
        return arrival

    def close(self) -> None:
        self._conn.unsubscribe(self._sid)
        self._conn.forget(self.no_responder_subject)
