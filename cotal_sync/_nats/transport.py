"""nats-py's TCP transport with our own way to dial, and what it shares with the WebSocket one.

nats-py's dial tries a host's addresses one after another, has to be told whether a broker expects
TLS first, and leaves a socket open if it is cancelled. So a transport is opened here, as far as
the broker's greeting and TLS, and nats-py is given it to log in over.
"""

from __future__ import annotations

import asyncio
import contextlib
import ipaddress
import json
import socket
import ssl
import sys
from typing import Any
from urllib.parse import urlsplit

import aiohappyeyeballs
from msgspec import Struct
from nats.aio.transport import TcpTransport, Transport

from cotal_sync._nats.scope import mark_retrieved, shielded
from cotal_sync._nats.tls import Tls
from cotal_sync.errors import BrokerUnreachableError, TlsError

# RFC 8305's delay before the next address is tried beside one that has not answered.
_NEXT_ADDRESS_AFTER = 0.25
# How long an address that accepted the connection may stay silent while others are untried.
_GREETING_TIMEOUT = 1.0
# A broker that expects TLS first says nothing, and by default hangs up after 2 s.
_TLS_FIRST_AFTER = 0.5
_LONGEST_LINE = 1024 * 1024
_READ_SIZE = 64 * 1024
# The loop keeps the GIL while it parses one read. With a shorter read of small messages, handlers
# run sooner, and free those messages before they add up to a garbage collection.
_SHORT_READ_SIZE = 24 * 1024

TLS_FIRST_HINT = "a broker set to handshake_first needs cotals:// or tls=True"

try:
    from fcntl import ioctl
    from termios import TIOCOUTQ
except ImportError:  # Windows has neither module.

    def _unsent_in_kernel(fileno: int) -> int:
        return 0
else:

    def _unsent_in_kernel(fileno: int) -> int:
        with contextlib.suppress(OSError):  # Only Linux answers this for a socket.
            return int.from_bytes(ioctl(fileno, TIOCOUTQ, bytes(4)), sys.byteorder)
        return 0


class Server(Struct, frozen=True):
    """A broker's address."""

    url: str
    #: The name to verify, for a node that the cluster announced by its IP address alone.
    tls_name: str | None = None

    def neighbour(self, address: str) -> Server:
        """The node that this broker announces as ``host:port``, reached by the same scheme."""
        own = urlsplit(self.url)
        url = f"{own.scheme}://{address}"
        own_name = self.tls_name or own.hostname
        return Server(url, own_name if is_address(urlsplit(url).hostname) else None)


def is_address(host: str | None) -> bool:
    try:
        ipaddress.ip_address(host or "")
    except ValueError:
        return False
    return True


def read_info(line: bytes) -> dict[str, Any]:
    """The members of an INFO line. Raises ValueError for any other line."""
    info = json.loads(line[5:]) if line.startswith(b"INFO ") else None
    if type(info) is not dict:
        raise ValueError("expecting INFO, and got something else")
    return info


class DialledTransport(Transport):
    """A nats-py transport that dials for itself, and that can be aborted at any moment."""

    def __init__(self, server: Server, tls: Tls) -> None:
        super().__init__()
        self._server = server
        self._tls = tls
        self._needs_tls = tls.required or server.url.startswith(("tls:", "wss:"))
        #: The broker's greeting.
        self.info: dict[str, Any] = {}
        #: How many bytes have arrived.
        self.received = 0
        #: Whether part of a WebSocket message has arrived, and the rest has not.
        self.mid_message = False
        #: asyncio's transports: the one for TCP, and then the one for TLS if there is any.
        self._layers: list[asyncio.Transport] = []
        self._greeting_replayed = False
        self._early_lines = b""
        self._unread = b""

    async def dial(self) -> None:
        """Connect, start TLS if either side wants it, and read the greeting into ``info``."""
        raise NotImplementedError

    async def readline(self) -> bytes:
        """The next line of the login. nats-py calls this only until it has logged in."""
        if not self._greeting_replayed:
            self._greeting_replayed = True
            # TLS has been started already, and nats-py must not start it a second time.
            return b"INFO %b\r\n" % json.dumps(self.info | {"tls_required": False}).encode()
        # nats-py takes the next line for the answer to its login, but these can come first.
        while (line := await self._next_line()).startswith((b"PING", b"INFO ")):
            self._early_lines += line
        return line

    def left_over(self) -> bytes:
        """The bytes that were read during the login and were no part of it."""
        return self._early_lines + self._unread

    def unsent(self) -> int:
        """About how many of the bytes written have not reached the other end."""
        if self._is_lost():
            return 0
        buffered = sum(layer.get_write_buffer_size() for layer in self._layers)
        return buffered + _unsent_in_kernel(self._layers[0].get_extra_info("socket").fileno())

    def abort(self) -> None:
        """Close at once. An orderly close would hang on bytes that a frozen broker won't take."""
        for layer in reversed(self._layers):
            if not layer.is_closing():
                layer.abort()

    async def release(self) -> None:
        """Free whatever ``abort`` has left open."""
        await asyncio.sleep(0)  # asyncio closes an aborted socket on the loop's next iteration.

    def _is_lost(self) -> bool:
        return self._layers[0].is_closing() or self._layers[-1].is_closing()

    async def _next_line(self) -> bytes:
        # A WebSocket message can hold several lines, or part of one.
        while b"\n" not in self._unread:
            data = await self.read(_READ_SIZE)
            if not data or len(self._unread) > _LONGEST_LINE:
                raise ConnectionResetError("the connection has closed")
            self._unread += data
        line, _, self._unread = self._unread.partition(b"\n")
        return line + b"\n"

    async def _start_tls(self, protocol: asyncio.BaseProtocol) -> None:
        """Add the TLS layer, and connect ``protocol`` to it."""
        layers = self._layers
        name = self._server.tls_name or urlsplit(self._server.url).hostname

        async def handshake() -> None:
            tcp = layers[0]
            if not tcp.is_closing():
                loop = asyncio.get_running_loop()
                context = self._tls.context()
                if layer := await loop.start_tls(tcp, protocol, context, server_hostname=name):
                    layers.append(layer)
                    if not tcp.is_closing():
                        return protocol.connection_made(layer)
                    layer.abort()
            raise ConnectionResetError("the connection closed during the TLS handshake")

        # A handshake that is cancelled just as it succeeds leaves a transport that nobody can
        # close. So it is never cancelled: ``abort`` ends it, by closing the socket beneath it.
        await shielded(mark_retrieved(asyncio.create_task(handshake())))


class _StreamProtocol(asyncio.StreamReaderProtocol, asyncio.BufferedProtocol):
    """Feeds a ``StreamReader`` from one buffer. asyncio would allocate 256 KiB for each read."""

    def __init__(self, owner: DialledTransport) -> None:
        self.reader = asyncio.StreamReader(_LONGEST_LINE)
        super().__init__(self.reader)
        self._owner = owner
        self._read_buffer = bytearray(_READ_SIZE)
        self._in_large_message = False

    def get_buffer(self, sizehint: int) -> memoryview:
        size = _READ_SIZE if self._in_large_message else _SHORT_READ_SIZE
        return memoryview(self._read_buffer)[:size]

    def buffer_updated(self, nbytes: int) -> None:
        self._owner.received += nbytes
        # Each frame ends in a newline, so a read without one is from the middle of a frame.
        self._in_large_message = self._read_buffer.find(b"\n", 0, nbytes) < 0
        self.reader.feed_data(memoryview(self._read_buffer)[:nbytes])

    def connection_lost(self, exc: Exception | None) -> None:
        # A broker hangs up right after it has said why. Given an error, the reader would raise it
        # and never return those last words, so a reset counts as the end of the stream.
        super().connection_lost(None)
        # Free the buffer now, since reference cycles keep this object until a full collection.
        self._read_buffer = bytearray()


class Tcp(DialledTransport, TcpTransport):
    """A connection over TCP, with or without TLS."""

    _protocol: _StreamProtocol

    async def dial(self) -> None:
        addresses = await self._resolve()
        untried = len(addresses) - 1
        may_be_tls_first = self._needs_tls
        while True:
            address = await self._connect(addresses)
            try:
                greeting = self._read_greeting(may_be_tls_first)
                await asyncio.wait_for(greeting, _GREETING_TIMEOUT if untried else None)
                break
            except asyncio.TimeoutError:
                if not untried:
                    raise
                untried -= 1
                addresses = sorted(addresses, key=lambda each: each[4] == address)
            except ssl.SSLError as error:
                # This error means that the broker's plain greeting was only slow in coming.
                if error.reason != "WRONG_VERSION_NUMBER" or not may_be_tls_first:
                    raise
                may_be_tls_first = False
            self.abort()
        self._tls.handshake_first = len(self._layers) > 1
        if not self._tls.handshake_first:
            await self._upgrade_to_tls()
        reader = self._io_reader = self._protocol.reader
        loop = asyncio.get_running_loop()
        self._io_writer = asyncio.StreamWriter(self._layers[-1], self._protocol, reader, loop)

    def write(self, payload: bytes) -> None:
        # News of a lost connection takes a few iterations of the loop to reach the writers.
        # Meanwhile asyncio would log each write, or raise under TLS.
        if not self._is_lost():
            super().write(payload)  # type: ignore[no-untyped-call]

    async def _resolve(self) -> list[Any]:
        url = urlsplit(self._server.url)
        assert url.hostname and url.port
        if is_address(url.hostname):
            return list(aiohappyeyeballs.addr_to_addr_infos((url.hostname, url.port)) or ())
        loop = asyncio.get_running_loop()
        return list(await loop.getaddrinfo(url.hostname, url.port, type=socket.SOCK_STREAM))

    async def _connect(self, addresses: list[Any]) -> Any:
        """Returns the address that accepted the connection."""
        sock = await aiohappyeyeballs.start_connection(
            addresses, happy_eyeballs_delay=_NEXT_ADDRESS_AFTER
        )
        loop = asyncio.get_running_loop()
        tcp, self._protocol = await loop.create_connection(lambda: _StreamProtocol(self), sock=sock)
        self._layers = [tcp]
        return tcp.get_extra_info("peername")

    async def _read_greeting(self, may_be_tls_first: bool) -> None:
        """Wait for a plain greeting. If none comes and TLS is wanted, begin with the handshake."""
        plain = mark_retrieved(asyncio.create_task(self._protocol.reader.readline()))
        try:
            if may_be_tls_first:
                timeout = 0 if self._tls.handshake_first else _TLS_FIRST_AFTER
                await asyncio.wait([plain], timeout=timeout)
            if tls_first := may_be_tls_first and not plain.done():
                await self._encrypt()
            # A plain greeting can slip in just ahead of the handshake, which then still works.
            is_plain = plain.done() or not tls_first
            line = await (plain if is_plain else self._protocol.reader.readline())
        finally:
            plain.cancel()
        if not line:
            hint = "" if self._needs_tls else f"; {TLS_FIRST_HINT}"
            url = self._server.url
            raise BrokerUnreachableError(f"{url} hung up without a broker's greeting{hint}")
        self.info = read_info(line)
        if is_plain and (self._needs_tls or self.info.get("tls_required")):
            # Anybody on the path could have written these addresses. The broker announces its
            # nodes again after the login, under TLS.
            self.info.pop("connect_urls", None)

    async def _upgrade_to_tls(self) -> None:
        demanded = self.info.get("tls_required")
        if self._needs_tls and not (demanded or self.info.get("tls_available")):
            url = self._server.url
            raise TlsError(f"TLS is required, but the broker at {url} does not offer it")
        if self._needs_tls or demanded:
            await self._encrypt()

    async def _encrypt(self) -> None:
        # A new reader, so that no byte that came in the clear passes for an encrypted one.
        self._protocol = _StreamProtocol(self)
        await self._start_tls(self._protocol)
