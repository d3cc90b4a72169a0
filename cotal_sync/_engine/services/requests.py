"""One request to a service on one connection: the right to send it, and the wait for its reply."""

from __future__ import annotations

import asyncio
from time import monotonic

from cotal_sync._engine.context import Context
from cotal_sync._nats.connection import Connection, parse_headers, status_of
from cotal_sync._nats.scope import mark_retrieved
from cotal_sync._rules.service_calls import CallState
from cotal_sync._wire.jsontext import Json
from cotal_sync._wire.services import contracts, envelopes, manager, subjects
from cotal_sync._wire.services.envelopes import ServiceReply
from cotal_sync._wire.services.subjects import Caller
from cotal_sync._wire.services.values import (
    MANAGER,
    Incarnation,
    Invocation,
    mint_id,
    not_executed,
)
from cotal_sync.errors import CotalError, CotalTimeoutError, PermissionDeniedError, ServiceError

_DESCRIBE_INTERVAL = 0.25
_ACCEPTED_TIMEOUT = 3.0


def is_stored(headers: bytes) -> bool:
    return any(name.lower() in envelopes.STORED_HEADERS for name in parse_headers(headers))


def lacks_grant(call: Invocation, operation: str, subject: str) -> ServiceError:
    """The error for a refusal, which names the grant and who can give it."""
    capability = call.endpoint == MANAGER and manager.capability_for(call.command, call.target)
    if call.instance:
        remedy = "it has no grant for that one instance, so leave `instance` out"
    elif capability:
        remedy = (
            f"it lacks the `{capability}` capability. `cotal auth mint` never grants `spawn`, "
            "`run` or `admin`: have `cotal spawn` or a manager launch this program from a "
            f"persona with `capabilities: [{capability}]`"
        )
    elif call.command == "describe" or call.endpoint == MANAGER:
        remedy = "use an agent's credential, from an issuer that is up to date"
    else:
        remedy = f"check the command's name, or use `cotal auth mint --endpoint {call.endpoint}`"
    return not_executed(
        "permission-denied",
        f"this credential may not call {call.endpoint}'s {call.command} "
        f"({operation} to {subject}); {remedy}",
    )


class Requester:
    """Sends single requests to services, as the caller that the connection's credential names."""

    def __init__(self, ctx: Context) -> None:
        self._ctx = ctx
        self._issued: tuple[Connection, Caller] | None = None

    async def ready(self) -> tuple[Connection, Caller]:
        """An open connection, and the identity under which it calls services."""
        return await self._ctx.connections.retrying(self._identify)

    async def _identify(self, conn: Connection) -> tuple[Connection, Caller]:
        if self._issued and self._issued[0] is conn:
            return self._issued
        ctx = self._ctx
        caller = subjects.caller_of(ctx.space, ctx.identity)
        subject = subjects.accepted_subject(caller, ctx.credential.pub) if ctx.credential else None
        if subject is None:
            return conn, caller
        # A renewed credential has a new generation, so each connection reads it again.
        reply = await conn.request(subject, timeout=_ACCEPTED_TIMEOUT)
        conn.check_open()
        body = b"" if status_of(reply.headers) else reply.body
        self._issued = conn, subjects.read_accepted(caller, body)
        return self._issued

    def refusal(self, caller: Caller, call: Invocation) -> ServiceError | None:
        """The error for a call that the credential is known not to allow. A bearer gives None."""
        if credential := self._ctx.credential:
            if credential.pub.excludes(subject := caller.request_subject(call, "*")):
                return lacks_grant(call, "publish", subject)
            if credential.sub.excludes(subject := caller.reply_filter("*")):
                return lacks_grant(call, "subscribe", subject)
        return None

    async def check_granted(self, call: Invocation) -> None:
        """Refuse a command that is granted for no target, without waiting for its service."""
        _, caller = await self.ready()
        credential = self._ctx.credential
        # If it is granted for some target, wait for the contract, which can give a better error.
        if credential is None or credential.pub.tails(caller.command_prefix(call)):
            return
        if refusal := self.refusal(caller, call):
            raise refusal

    async def describe(
        self, endpoint: str, instance: str | None, deadline: float
    ) -> tuple[Incarnation, contracts.Descriptor]:
        """Ask until a service answers. NATS keeps no request for a service that starts later."""
        call = Invocation(endpoint, "describe", instance=instance)

        async def on(conn: Connection) -> tuple[Incarnation, contracts.Descriptor]:
            _, caller = await self._identify(conn)
            return await self._describe(conn, caller, call, deadline)

        return await self._ctx.connections.retrying(on)

    async def _describe(
        self, conn: Connection, caller: Caller, call: Invocation, deadline: float
    ) -> tuple[Incarnation, contracts.Descriptor]:
        if refusal := self.refusal(caller, call):
            raise refusal
        pending = _PendingDescribe(conn, caller, call, mint_id())
        seconds = deadline - monotonic()
        body = envelopes.write_describe(caller, call.endpoint, pending.request_id, seconds)
        try:
            while not pending.reply.done():
                conn.publish(pending.subject, body)
                await asyncio.wait([pending.reply], timeout=_DESCRIBE_INTERVAL)
        finally:
            pending.close()
        reply = pending.reply.result()
        if reply.error:
            refused = envelopes.error_of(reply, call)
            # Raise a plain ServiceError: a timeout would be taken for an outage, and be retried.
            raise not_executed(refused.code, str(refused))
        return reply.responder, reply.data

    async def call(
        self, call: Invocation, declared: Json, bind: Incarnation, state: CallState
    ) -> ServiceReply:
        """Send a command once."""
        conn, caller = await self.ready()
        if refusal := self.refusal(caller, call):
            raise refusal
        request_id = call.request_id or mint_id()
        seconds = state.deadline - monotonic()
        body = envelopes.write_request(caller, call, declared, bind, request_id, seconds)
        if len(body) > conn.max_payload:
            raise not_executed(
                "bad-request",
                f"the request is {len(body)} bytes, and the broker's limit is {conn.max_payload}",
            )
        # The caller's thread may be giving up right now. It clears ``begin`` and then reads this
        # flag, so in the opposite order either it sees the flag or ``begin`` returns False here.
        state.may_have_run = True
        if seconds <= 0 or not state.begin():
            state.may_have_run = False
            raise CotalTimeoutError(f"{call.command} timed out")
        pending = _PendingReply(conn, caller, call, request_id)
        try:
            conn.publish(pending.subject, body, pending.sentinel)
            return await pending.reply
        finally:
            pending.close()


class _PendingReply:
    """The subscription on which one request's reply is awaited."""

    def __init__(self, conn: Connection, caller: Caller, call: Invocation, request_id: str) -> None:
        nonce = mint_id()
        self._conn = conn
        self._caller = caller
        self._call = call
        self.request_id = request_id
        self.subject = caller.request_subject(call, nonce)
        self.sentinel = caller.sentinel(nonce)
        self.reply: asyncio.Future[ServiceReply] = asyncio.get_running_loop().create_future()
        mark_retrieved(self.reply)
        self._sid = conn.subscribe(
            caller.reply_filter(nonce), self._on_message, self._on_subscription_refused
        )
        conn.expect(self.sentinel, self.subject, self._on_failure)

    def close(self) -> None:
        self._conn.unsubscribe(self._sid)
        self._conn.forget(self.sentinel)

    def _fail(self, error: CotalError) -> None:
        if not self.reply.done():
            self.reply.set_exception(error)

    def _on_failure(self, error: CotalError) -> None:
        refused = isinstance(error, PermissionDeniedError)
        self._fail(lacks_grant(self._call, "publish", self.subject) if refused else error)

    def _on_subscription_refused(self, refusal: PermissionDeniedError) -> None:
        # The request follows the subscription without waiting, so it may have got through.
        self._fail(ServiceError(str(refusal), code="permission-denied", outcome="unknown"))

    def _on_message(self, subject: str, _reply: str, headers: bytes, body: bytes) -> None:
        if self.reply.done() or (headers and is_stored(headers)):
            return
        if subject != self.sentinel:
            responder = self._caller.responder(subject, self._call.endpoint)
            self._on_reply(envelopes.read_reply(responder, body, self.request_id))
        elif status_of(headers) == 503:
            self._on_no_responder()

    def _on_no_responder(self) -> None:
        message = f"no instance of {self._call.endpoint} is listening"
        self._fail(not_executed("unavailable", message))

    def _on_reply(self, reply: ServiceReply | None) -> None:
        if reply:
            self.reply.set_result(reply)
        else:
            message = (
                f"the reply to {self._call.endpoint}'s {self._call.command} is malformed, or is "
                "not for this call; the command may have run"
            )
            self._fail(ServiceError(message, code="internal", outcome="unknown"))


class _PendingDescribe(_PendingReply):
    """A pending describe, which ignores bad replies. Its reply's ``data`` is a ``Descriptor``."""

    def _on_subscription_refused(self, refusal: PermissionDeniedError) -> None:
        self._fail(lacks_grant(self._call, "subscribe", refusal.subject))

    def _on_no_responder(self) -> None:
        """Ignore the status: a describe is repeated until a service starts."""

    def _on_reply(self, reply: ServiceReply | None) -> None:
        if reply is None or self._call.instance not in (None, reply.responder.instance_id):
            return
        try:
            descriptor = contracts.read_descriptor(reply.data, self._call.endpoint)
        except ServiceError as error:
            self._fail(error)
            return
        if descriptor or reply.error:
            self.reply.set_result(reply._replace(data=descriptor))
