"""One nats-py client for one connection.

Every message that arrives passes through nats-py's transport, read loop and parser, and every
message that leaves passes through its transport. ``NatsClient`` takes over where the parser has a
whole frame, because nats-py's own subscriptions queue each message for a task, stop reading for
good at a subject that is not UTF-8, and mix a status line up with the headers.

nats-py never reconnects here, since a write that it replayed could overwrite a newer one.
"""

from __future__ import annotations

import asyncio
import contextlib
import importlib.util
import re
import ssl
from collections.abc import Callable
from types import FunctionType
from typing import Any

from attrs import field, frozen
from msgspec import Struct
from nats.aio.client import Client
from nats.errors import ProtocolError
from nats.protocol import parser

from cotal_sync._nats.frames import OnMessage
from cotal_sync._nats.scope import mark_retrieved, poll, with_timeout
from cotal_sync._nats.tls import Tls
from cotal_sync._nats.transport import TLS_FIRST_HINT, DialledTransport, Server, Tcp
from cotal_sync._runtime.bursts import burst_of
from cotal_sync._runtime.fork_gate import delay_forks
from cotal_sync.errors import (
    AuthenticationError,
    BrokerUnreachableError,
    ConnectError,
    CotalTimeoutError,
    CredentialExpiredError,
    TlsError,
)

__all__ = ["BrokerLogin", "Callbacks", "NatsClient", "Server", "Socket", "silent"]

_NEVER = 10**9


@frozen
class BrokerLogin:
    """What is presented to a broker on connecting."""

    name: str
    tls: Tls = field(factory=Tls)
    user: str | None = None
    password: str | None = field(default=None, repr=False)
    token: str | None = field(default=None, repr=False)
    jwt: str | None = field(default=None, repr=False)
    sign: Callable[[str], bytes] | None = field(default=None, repr=False)


class Callbacks(Struct, frozen=True):
    """Where a client passes what the broker sends."""

    #: The callback of each subscription, by its id.
    routes: dict[int, OnMessage]
    #: Hears of an exception in one of those callbacks.
    report: Callable[[BaseException], None]
    on_ping: Callable[[], None]
    on_pong: Callable[[], None]
    on_info: Callable[[dict[str, Any]], None]
    on_error: Callable[[str], None]
    #: Called with the reason when the connection has ended, perhaps more than once.
    on_lost: Callable[[str], None]


class _Parser(parser.Parser):
    """nats-py's parser, with two patterns that split a message's line at spaces only.

    Its own patterns split at any white space, but a broker lets a peer put a form feed, a vertical
    tab or a carriage return in a subject. The subject ``a\\fb`` would end the connection, and
    ``a\\f7`` would be given to subscription 7. The patterns are globals of nats-py's module, so
    its ``parse`` gets a copy of those globals, and other users of nats-py are not affected.

    Each pattern first tries to do without a reply subject, so it never reads into the payload.
    """

    _parse = FunctionType(
        parser.Parser.parse.__code__,
        vars(parser)
        | {
            "MSG_RE": re.compile(rb"MSG ([^ ]+) (\d+) +(([^ ]+) )??(\d+)\r\n"),
            "HMSG_RE": re.compile(rb"HMSG ([^ ]+) (\d+) +(([^ ]+) )??(\d+) (\d+)\r\n"),
        },
    )

    def __init__(self, client: Client) -> None:
        super().__init__(client)
        self._burst = burst_of()

    async def parse(self, data: bytes = b"") -> None:
        try:
            with self._burst:
                await self._parse(data)
        except (ValueError, RecursionError, AttributeError) as error:
            # An INFO line that is no JSON object, or an -ERR line with no text.
            raise ProtocolError from error


class NatsClient(Client):
    """nats-py's client, over a transport that is open already, with its frames sent to us."""

    _callbacks: Callbacks

    def __init__(self, transport: DialledTransport) -> None:
        super().__init__()
        self._dialled = self._transport = transport
        self.parser = self._ps = _Parser(self)
        self._attached = asyncio.Event()

    @property
    def mid_frame(self) -> bool:
        """Whether a message has begun to arrive and is not yet whole."""
        return self.parser.state == parser.AWAITING_MSG_PAYLOAD or self._dialled.mid_message

    def attach(self, callbacks: Callbacks) -> None:
        self._callbacks = callbacks
        self._attached.set()

    async def _connect_to_server(self, s: object) -> None:
        """The transport has dialled already."""

    async def _read_loop(self) -> None:
        await self._attached.wait()
        try:
            await self.parser.parse(self._dialled.left_over())
            await super()._read_loop()
        except ProtocolError as error:
            await self._process_op_err(error)
        finally:
            # After an unexpected exception nats-py stops reading, and still says it is connected.
            self._callbacks.on_lost("the broker closed the connection")

    async def _process_msg(
        self, sid: int, subject: bytes, reply: bytes, data: bytes, headers: bytes | None
    ) -> None:
        if route := self._callbacks.routes.get(sid):
            try:
                # Latin-1 accepts any byte, and encodes back to the same byte.
                route(subject.decode("latin-1"), reply.decode("latin-1"), headers or b"", data)
            except Exception as error:
                self._callbacks.report(error)

    async def _process_ping(self) -> None:
        self._callbacks.on_ping()

    async def _process_pong(self) -> None:
        self._callbacks.on_pong()

    async def _process_info(self, info: dict[str, Any], initial_connection: bool = False) -> None:
        if not initial_connection:
            self._callbacks.on_info(info)

    async def _process_err(self, err_msg: str) -> None:
        # nats-py has lower-cased the text, but a refusal names a subject, in which case matters.
        # The original line is still at the start of the parser's buffer.
        line = self.parser.buf.partition(b"\r\n")[0].decode("latin-1")
        self._callbacks.on_error(line[5:].strip("'"))

    async def _process_op_err(self, e: Exception) -> None:
        if isinstance(e, ProtocolError):
            self._callbacks.on_lost("it sent something that is not the NATS protocol")


async def _ignore(error: Exception) -> None:
    """nats-py's ``error_cb``. Each error also ends the login or the read loop, which report it."""


class Socket:
    """A nats-py client and its transport, from the dial until both are closed."""

    def __init__(self, server: Server, login: BrokerLogin) -> None:
        self.server = server
        self._login = login
        self.transport = _transport_class(server.url)(server, login.tls)
        self.client = NatsClient(self.transport)
        self._opening: asyncio.Task[None] | None = None
        self._closing: asyncio.Task[None] | None = None

    async def open(self, timeout: float) -> None:
        """Dial and log in. Nothing more is read until ``client.attach`` is called."""
        self._opening = asyncio.create_task(self._dial_and_log_in())
        try:
            await with_timeout(timeout, self._opening, "the handshake")
        except BaseException as error:
            self.abort()
            if isinstance(error, Exception):
                raise self._explain(error) from None
            raise

    def abort(self) -> None:
        """Close at once, without waiting for the broker."""
        if self._closing is None:
            self.transport.abort()
            self._closing = mark_retrieved(asyncio.create_task(self._close()))

    async def wait_closed(self, deadline: float) -> bool:
        return await poll(lambda: self._closing is not None and self._closing.done(), deadline)

    async def _dial_and_log_in(self) -> None:
        login = self._login
        await self.transport.dial()
        if login.jwt and "nonce" not in self.transport.info:
            raise AuthenticationError(
                f"the broker at {self.server.url} does not use credentials; check the address, "
                "or leave them out for an open mesh"
            )
        try:
            await self.client.connect(
                ["nats://dialled-already"],
                name=login.name,
                user=login.user,
                password=login.password,
                token=login.token,
                signature_cb=login.sign,
                user_jwt_cb=login.jwt.encode if login.jwt else None,
                error_cb=_ignore,
                allow_reconnect=False,
                connect_timeout=_NEVER,
                ping_interval=_NEVER,
            )
        except ConnectionError:
            # A write can find the connection closed before the broker's reason has been read.
            reason = await self.transport.readline()
            raise ConnectionResetError(reason.decode("latin-1").strip()) from None
        if not self.client.is_connected:
            raise ConnectionResetError("it answered the login with neither PONG nor -ERR")

    async def _close(self) -> None:
        # Before Python 3.12, wait_for can swallow a cancellation, and the login would go on.
        while self._opening and not self._opening.done():
            await asyncio.wait([self._opening], timeout=0.01)
            self._opening.cancel()
            self.transport.abort()
        self.transport.abort()
        if self.transport.info:
            with contextlib.suppress(Exception):  # The socket is gone, however this step ends.
                await with_timeout(1, self.client.close(), "closing")
        await self.transport.release()

    def _explain(self, error: BaseException) -> ConnectError:
        url = self.server.url
        if isinstance(error, ConnectError):
            return error
        if isinstance(error, CotalTimeoutError):
            return silent(url)
        # aiohttp wraps the errors of a connector in its own.
        if isinstance(error, ssl.SSLError) or isinstance(error.__cause__, ssl.SSLError):
            return TlsError(
                f"TLS with {url} failed ({error}); for a private CA, pass an SSLContext as tls="
            )
        cause = (str(error) or type(error).__name__)[:200]
        if self.transport.info:
            return _failed_login(url, cause, self._login)
        return BrokerUnreachableError(
            f"no broker at {url} ({cause!r}); check the address, or start one with `cotal-sync up`"
        )


def _transport_class(url: str) -> type[DialledTransport]:
    if not url.startswith("ws"):
        return Tcp
    if importlib.util.find_spec("aiohttp") is None:
        raise ConnectError(f"{url} needs aiohttp; install cotal-sync with its 'websocket' extra")
    with delay_forks():
        from cotal_sync._nats.websocket import WebSocket
    return WebSocket


def silent(servers: str) -> BrokerUnreachableError:
    return BrokerUnreachableError(
        f"no broker answered at {servers} in time; check the address, and that the broker is "
        f"running and not behind a firewall; {TLS_FIRST_HINT}"
    )


def _failed_login(url: str, cause: str, login: BrokerLogin) -> ConnectError:
    if "authentication expired" in cause.lower():
        return CredentialExpiredError(f"the broker at {url} says the credential has expired")
    if "authorization violation" in cause.lower():
        if not (login.jwt or login.token or login.user):
            return AuthenticationError(
                f"the broker at {url} needs a login, and none was given; pass creds=, or a link "
                "with the mesh's token or password"
            )
        return AuthenticationError(
            f"the broker at {url} refused the login; check the token, password or credentials"
        )
    return BrokerUnreachableError(
        f"the broker at {url} hung up during the login ({cause!r}); see its log, and check its "
        "max_connections and that its max_control_line is 65536"
    )
