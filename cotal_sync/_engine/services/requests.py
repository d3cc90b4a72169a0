"""One request to a service on one connection: the right to send it, and the wait for its reply."""

from __future__ import annotations

import asyncio
from functools import partial
from time import monotonic

from cotal_sync._engine.context import Context
from cotal_sync._nats.connection import Connection, parse_headers, status_of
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
_STORED_HEADERS = ("nats-stream", "nats-sequence", "nats-time-stamp")


def is_stored(headers: bytes) -> bool:
    """Whether a message is a stored one, which somebody has had the broker send to our subject."""
    return any(name.lower() in _STORED_HEADERS for name in parse_headers(headers))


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
    """The sender of single requests to services, under the identity that the credential has."""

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
        """The error for a call that the credential is known not to allow, or else None."""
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
        return await self._ctx.connections.retrying(partial(self._describe, call, deadline))

    async def _describe(
        self, call: Invocation, deadline: float, conn: Connection
    ) -> tuple[Incarnation, contracts.Descriptor]:
        _, caller = await self._identify(conn)
        if refusal := self.refusal(caller, call):
            raise refusal
        request_id = mint_id()
        body = envelopes.write_describe(caller, call.endpoint, request_id, deadline - monotonic())
        replies = _Replies(conn, caller, call, request_id)
        # With no reply subject, the broker does not report that nothing is listening yet.
        publish = partial(conn.publish, replies.request_subject, body)
        repeats = conn.scope.every(_DESCRIBE_INTERVAL, publish)
        try:
            publish()
            while True:
                reply = await replies.next()
                if reply is None or call.instance not in (None, reply.responder.instance_id):
                    continue
                if reply.error:
                    # Not a ServiceTimeoutError, which would be taken for an outage and retried.
                    refused = envelopes.error_of(reply, call)
                    raise not_executed(refused.code, str(refused))
                if descriptor := contracts.read_descriptor(reply.data, call.endpoint):
                    return reply.responder, descriptor
        except PermissionDeniedError as error:
            raise lacks_grant(call, error.operation, error.subject) from None
        finally:
            repeats.cancel()
            replies.close()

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
        # The caller's thread may be giving up right now: it replaces ``begin``, and then reads this
        # flag. We take the two steps in the opposite order, so either that thread sees the flag or
        # ``begin`` returns False here.
        state.may_have_run = True
        if seconds <= 0 or not state.begin():
            state.may_have_run = False
            raise CotalTimeoutError(f"{call.command} timed out")
        replies = _Replies(conn, caller, call, request_id)
        try:
            conn.publish(replies.request_subject, body, replies.no_responder_subject)
            reply = await replies.next()
        except PermissionDeniedError as error:
            if error.operation == "publish":
                raise lacks_grant(call, "publish", error.subject) from None
            # The request followed the subscription without waiting, so it may have got through.
            raise ServiceError(str(error), code="permission-denied", outcome="unknown") from None
        finally:
            replies.close()
        if reply is None:
            raise ServiceError(
                f"the reply to {call.endpoint}'s {call.command} is malformed, or is not for this "
                "call; the command may have run",
                code="internal",
                outcome="unknown",
            )
        return reply


class _Replies:
    """The subscription on which the replies to one request arrive."""

    def __init__(self, conn: Connection, caller: Caller, call: Invocation, request_id: str) -> None:
        nonce = mint_id()
        self.request_subject = caller.request_subject(call, nonce)
        self.no_responder_subject = caller.no_responder_subject(nonce)
        self._conn = conn
        self._caller = caller
        self._endpoint = call.endpoint
        self._request_id = request_id
        self._arrived: asyncio.Queue[ServiceReply | CotalError | None] = asyncio.Queue()
        on_error = self._arrived.put_nowait
        self._sid = conn.subscribe(caller.reply_filter(nonce), self._on_message, on_error)
        conn.expect(self.no_responder_subject, self.request_subject, on_error)

    async def next(self) -> ServiceReply | None:
        """The next reply, or None if it is malformed. Raises if no reply can come."""
        arrival = await self._arrived.get()
        if isinstance(arrival, CotalError):
            raise arrival
        return arrival

    def close(self) -> None:
        self._conn.unsubscribe(self._sid)
        self._conn.forget(self.no_responder_subject)

    def _on_message(self, subject: str, _reply: str, headers: bytes, body: bytes) -> None:
        if is_stored(headers):
            return
        if subject != self.no_responder_subject:
            responder = self._caller.responder(subject, self._endpoint)
            self._arrived.put_nowait(envelopes.read_reply(responder, body, self._request_id))
        elif status_of(headers) == 503:
            absent = f"no instance of {self._endpoint} is listening"
            self._arrived.put_nowait(not_executed("unavailable", absent))
