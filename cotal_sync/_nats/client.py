"""One nats-py client for one connection. Every use of nats-py's private parts is in this file.

nats-py is handed a transport that is open already, logs in over it, and keeps it read and written.
It never dials, since its releases differ in when they insist on TLS, and drop a socket whose dial
is cancelled. It never reconnects: a write replayed after a drop could overwrite a newer one.
"""

from __future__ import annotations

import asyncio
import contextlib
import fcntl
import importlib.util
import json
import socket
import ssl
import sys
import termios
from collections.abc import Awaitable, Callable
from time import monotonic
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from attrs import field, frozen
from nats.aio.client import Client
from nats.aio.transport import TcpTransport, WebSocketTransport

from cotal_sync._nats.scope import mark_retrieved, poll, with_timeout
from cotal_sync._nats.tcp import TLS_FIRST_HINT, TcpDial, default_context, is_address, read_info
from cotal_sync._runtime.fork_gate import delay_forks
from cotal_sync.errors import (
    AuthenticationError,
    BrokerUnreachableError,
    ConnectError,
    CotalTimeoutError,
    CredentialExpiredError,
    TlsError,
)

# asyncio allocates this much for every read; its default of 256 KiB costs a system call each.
_READ_SIZE = 65536
_NEVER = 10**9


class Server(NamedTuple):
    """A broker's address."""

    url: str
    #: The name to verify, for a node that the cluster announced by its address alone.
    tls_name: str | None = None


@frozen
class Login:
    """What is presented to a broker on connecting."""

    name: str
    tls: bool | ssl.SSLContext = False
    user: str | None = None
    password: str | None = field(default=None, repr=False)
    token: str | None = field(default=None, repr=False)
    jwt: str | None = field(default=None, repr=False)
    sign: Callable[[str], bytes] | None = field(default=None, repr=False)


class _Client(Client):
    """The nats-py client, without its dial, and with its login and its close mended."""

    async def _select_next_server(self) -> None:
        self._current_server = self._server_pool[0]

    def _connect_command(self) -> bytes:
        # Older releases leave a token out beside a JWT, and that is how a bearer travels.
        members = json.loads(super()._connect_command().removeprefix(b"CONNECT"))
        if token := self.options["token"]:
            members["auth_token"] = token
        return b"CONNECT %b\r\n" % json.dumps(members).encode()

    async def _close(self, status: int, do_cbs: bool = True) -> None:
        # nats-py closes a broken socket from its own tasks, and tries one more write as it does.
        # Nobody awaits those tasks, so asyncio would log the failure. Socket.abort() tidies up.
        with contextlib.suppress(Exception):
            await super()._close(status, do_cbs)


async def _ignore(*_: object) -> None:
    """Stands in for a step of nats-py's that is taken care of here."""


class Socket:
    """A logged-in connection, as bytes out and bytes in."""

    def __init__(self, server: Server, *, tls_first: bool = False) -> None:
        self.server = server
        #: Whether the broker expects TLS before it greets: a guess, until it has been dialled.
        self.tls_first = tls_first
        #: The broker's greeting.
        self.info: dict[str, Any] = {}
        #: The bytes of a WebSocket message that has only partly arrived.
        self.incomplete = 0
        self.write: Callable[[bytes], None] = self._write_websocket
        self._client: Any = _Client()
        self._websocket = server.url.startswith("ws")
        self._dial: TcpDial | None = None
        self._session: Any = None
        self._response: Any = None
        self._web_sockets: list[socket.socket] = []
        #: asyncio's transports: the one that takes our bytes, then any that is beneath its TLS.
        self._layers: list[Any] = []
        self._unread = b""
        self._protocol: Any = None
        self._set_aside = b""
        self._connecting: asyncio.Task[None] | None = None
        self._closing: asyncio.Task[None] | None = None

    def announced(self, address: str) -> Server:
        """The node that this broker names as ``host:port``, reached the way that it was itself."""
        own = urlsplit(self.server.url)
        url = f"{own.scheme}://{address}"
        own_name = self.server.tls_name or own.hostname
        return Server(url, own_name if is_address(urlsplit(url).hostname) else None)

    async def open(self, login: Login, timeout: float) -> None:
        if self._websocket and importlib.util.find_spec("aiohttp") is None:
            raise ConnectError(
                f"{self.server.url} needs aiohttp; install cotal-sync with its 'websocket' extra"
            )
        self._connecting = asyncio.create_task(self._connect(login))
        try:
            await with_timeout(timeout, self._connecting, "the handshake")
        except BaseException as error:
            self.abort()
            if isinstance(error, Exception):
                raise self._explain(error, login) from None
            raise

    async def _connect(self, login: Login) -> None:
        context = login.tls if isinstance(login.tls, ssl.SSLContext) else None
        if context is None and (login.tls or self.server.url.startswith(("tls:", "wss:"))):
            context = default_context()
        await (self._dial_websocket if self._websocket else self._dial_tcp)(context)
        if login.jwt and "nonce" not in self.info:
            raise AuthenticationError(
                f"the broker at {self.server.url} does not use credentials; check the address, "
                "or leave them out for an open mesh"
            )
        await self._log_in(login)

    async def _dial_tcp(self, context: ssl.SSLContext | None) -> None:
        url = urlsplit(self.server.url)
        assert url.hostname and url.port
        name = self.server.tls_name or url.hostname
        dial = self._dial = TcpDial(self.server.url, context, name, tls_first=self.tls_first)
        await dial.run(url.hostname, url.port)
        self.info = dial.info
        self.tls_first = dial.tls_first
        self._layers = _layers_of(dial.writer.transport)
        # A transport forgets its protocol when the link is lost, which can precede attach().
        self._protocol = dial.writer.transport.get_protocol()
        transport = self._client._transport = TcpTransport()  # type: ignore[no-untyped-call]
        transport._io_reader = dial.reader
        transport._io_writer = dial.writer

    async def _dial_websocket(self, context: ssl.SSLContext | None) -> None:
        with delay_forks():
            import aiohttp

        def new_socket(address: tuple[Any, ...]) -> socket.socket:
            self._web_sockets.append(socket.socket(*address[:3]))
            return self._web_sockets[-1]

        transport: Any = WebSocketTransport()
        self._client._transport = transport
        # Its own session would hide the sockets of a dial that is cut short.
        transport._client.detach()
        connector = aiohttp.TCPConnector(socket_factory=new_socket)
        self._session = transport._client = aiohttp.ClientSession(connector=connector)
        tls = {"ssl": context, "server_hostname": self.server.tls_name} if context else {}
        transport._ws = await self._session.ws_connect(self.server.url, max_msg_size=0, **tls)
        self._response = transport._ws._response
        self._layers = _layers_of(self._response.connection.transport)
        self.info = read_info(await self._read_line(transport.readline))

    async def _log_in(self, login: Login) -> None:
        client = self._client
        transport = client._transport
        read = transport.readline
        # nats-py must not act on these. Encrypting and finding other nodes is our business.
        hidden = ("tls_required", "connect_urls")
        shown = {name: value for name, value in self.info.items() if name not in hidden}
        greeting = [b"INFO %b\r\n" % json.dumps(shown).encode()]

        async def read_line() -> bytes:
            if greeting:
                return greeting.pop()
            # These can come ahead of the pong that accepts the login, and are no failure.
            while (line := await self._read_line(read)).startswith((b"PING", b"INFO ")):
                self._set_aside += line
            return line

        async def keep(data: bytes) -> None:
            self._unread += _unless_closed(data)

        client._ps.parse = keep
        transport.readline = read_line
        try:
            await client.connect(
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
        finally:
            transport.readline = read
        if not client.is_connected:
            raise ConnectionResetError("the connection closed during the login")

    async def _read_line(self, read: Callable[[], Awaitable[object]]) -> bytes:
        """One line, or nothing at the end. A WebSocket message can hold several."""
        while b"\n" not in self._unread:
            data = await read()
            if not (data and isinstance(data, bytes)):
                return b""
            self._unread += data
        line, _, self._unread = self._unread.partition(b"\n")
        return line + b"\n"

    def _explain(self, error: BaseException, login: Login) -> ConnectError:
        url = self.server.url
        if isinstance(error, ConnectError):
            return error
        if isinstance(error, CotalTimeoutError):
            return silent(url)
        if isinstance(error, ssl.SSLError):
            return TlsError(
                f"TLS with {url} failed ({error}); for a private CA, pass an SSLContext as tls="
            )
        cause = (self._unread_refusal() or str(error) or type(error).__name__)[:200]
        if self.info:
            return _failed_login(url, cause, login)
        return BrokerUnreachableError(
            f"no broker at {url} ({cause!r}); check the address, or start one with `cotal-sync up`"
        )

    def _unread_refusal(self) -> str:
        """A broker hangs up as it refuses, and asyncio may report the reset ahead of the words."""
        reader = getattr(self._client._transport, "_io_reader", None)
        unread = self._unread + (bytes(reader._buffer) if reader else b"")
        return unread.partition(b"-ERR")[2].decode("latin-1").strip()

    def attach(self, on_bytes: Callable[[bytes], None], on_lost: Callable[[str], None]) -> None:
        """Divert what has arrived since the login, and all that follows, to ``on_bytes``."""
        self._client._reading_task.add_done_callback(
            lambda _: on_lost("the broker closed the connection")
        )
        (self._attach_websocket if self._websocket else self._attach_tcp)(on_bytes)
        on_bytes(self._set_aside + self._unread)

    def _attach_tcp(self, on_bytes: Callable[[bytes], None]) -> None:
        reader = self._client._transport._io_reader
        outer = self._layers[0]
        tcp = self._layers[-1]
        tcp.max_size = _READ_SIZE

        def write(data: bytes) -> None:
            # A loss takes a few turns to reach us. asyncio logs such writes, or under TLS raises.
            if not (tcp.is_closing() or (outer is not tcp and outer.is_closing())):
                outer.write(data)

        self.write = write
        self._protocol.data_received = on_bytes
        # A copy: nats-py has been woken for these bytes, and an empty read means a closed link.
        self._unread += reader._buffer

    def _attach_websocket(self, on_bytes: Callable[[bytes], None]) -> None:
        async def parse(data: object) -> None:
            self.incomplete = 0
            on_bytes(_unless_closed(data))

        def count(data: bytes) -> None:
            self.incomplete += len(data)
            data_received(data)

        self._client._ps.parse = parse
        if connection := self._response.connection:
            data_received = connection.protocol.data_received
            connection.protocol.data_received = count

    def _write_websocket(self, data: bytes) -> None:
        client = self._client
        client._pending.append(data)
        client._pending_data_size += len(data)
        if client._flush_queue.empty():
            client._flush_queue.put_nowait(asyncio.get_running_loop().create_future())

    def unsent(self) -> int:
        """About how many of the bytes written have not reached the other end of the TCP link."""
        tcp = self._layers[-1]
        if tcp.is_closing():
            return 0
        size: int = sum(layer.get_write_buffer_size() for layer in self._layers)
        if self._websocket:
            size += self._client._pending_data_size
            size += sum(map(len, self._client._transport._pending._queue))
        with contextlib.suppress(OSError):  # Only Linux tells what its kernel still holds.
            held = fcntl.ioctl(tcp.get_extra_info("socket").fileno(), termios.TIOCOUTQ, bytes(4))
            size += int.from_bytes(held, sys.byteorder)
        return size

    def abort(self) -> None:
        """Close at once. nats-py's own close would hang on bytes that a frozen peer won't take."""
        if self._closing is None:
            self._cut()
            self._closing = mark_retrieved(asyncio.create_task(self._close_client()))

    def _cut(self) -> None:
        self._client._pending_data_size = 0
        for layer in self._layers:
            if not layer.is_closing():
                layer.abort()
        if self._dial:
            self._dial.abort()
        for sock in self._web_sockets:
            # aiohttp would wait for the broker to take leave of TLS.
            with contextlib.suppress(OSError):
                sock.shutdown(socket.SHUT_RDWR)

    async def _close_client(self) -> None:
        # Before Python 3.12, wait_for can swallow a cancellation, and the login would go on.
        while self._connecting and not self._connecting.done():
            await asyncio.wait([self._connecting], timeout=0.01)
            self._connecting.cancel()
            self._cut()
        self._cut()
        if self._client._current_server:
            with contextlib.suppress(CotalTimeoutError):
                await with_timeout(1, self._client.close(), "closing")
        # A close that failed halfway leaves aiohttp's objects open, and they would say so.
        if self._response:
            self._response.close()
        if self._session:
            await self._session.close()
            await poll(lambda: all(s.fileno() < 0 for s in self._web_sockets), monotonic() + 1)
        # A transport closes its socket on the loop's next turn.
        await asyncio.sleep(0)

    async def wait_closed(self, deadline: float) -> bool:
        return await poll(lambda: self._closing is not None and self._closing.done(), deadline)


def _unless_closed(data: object) -> bytes:
    """Older nats-py misses the end of a link that closed in the login, and reads it for ever."""
    if not (data and isinstance(data, bytes)):
        raise ConnectionResetError("the connection has closed")
    return data


def _layers_of(transport: Any) -> list[Any]:
    tls = getattr(transport, "_ssl_protocol", None)
    layers = [transport, tls._transport] if tls else [transport]
    if None in layers:
        raise ConnectionResetError("the connection closed during the handshake")
    return layers


def silent(servers: str) -> BrokerUnreachableError:
    return BrokerUnreachableError(
        f"no broker answered at {servers} in time; check the address, and that the broker is "
        f"running and not behind a firewall; {TLS_FIRST_HINT}"
    )


def _failed_login(url: str, cause: str, login: Login) -> ConnectError:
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
