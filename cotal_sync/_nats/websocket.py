"""nats-py's WebSocket transport with our own way to dial. It needs the ``websocket`` extra."""

from __future__ import annotations

import asyncio
import contextlib
from collections import deque
from typing import Any
from urllib.parse import urlparse

import aiohttp
from aiohttp.connector import Connection
from nats.aio.transport import WebSocketTransport

from cotal_sync._nats.tls import Tls
from cotal_sync._nats.transport import DialledTransport, Server, read_info


class _Connector(aiohttp.TCPConnector):
    """A connector that shows each new connection to its transport before aiohttp uses it."""

    def __init__(self, owner: WebSocket) -> None:
        super().__init__()
        self._owner = owner

    async def connect(self, *args: Any, **options: Any) -> Connection:
        connection = await super().connect(*args, **options)
        await self._owner.adopt(connection)
        return connection


class WebSocket(DialledTransport, WebSocketTransport):
    """A connection over a WebSocket, with or without TLS."""

    def __init__(self, server: Server, tls: Tls) -> None:
        super().__init__(server, tls)
        self._queued: deque[bytes] = deque()
        self._sending: asyncio.Task[None] | None = None
        self._connections: list[Connection] = []
        self._client.detach()
        host = urlparse(server.url).netloc.removesuffix(":443" if self._needs_tls else ":80")
        session = aiohttp.ClientSession(connector=_Connector(self), headers={"Host": host})
        self._session = self._client = session

    async def dial(self) -> None:
        # aiohttp is asked for a plain connection, and ``adopt`` adds TLS. If aiohttp added it, the
        # TCP layer would be out of reach, and with it the count of bytes that wait to be sent.
        url = urlparse(self._server.url)
        port = "" if url.port or not self._needs_tls else ":443"
        plain = urlparse(f"ws://{url.netloc}{port}{url.path}?{url.query}")
        no_timeout: Any = aiohttp.ClientWSTimeout()
        await self.connect(plain, 0, no_timeout)
        self.info = read_info(await self._next_line())

    async def adopt(self, connection: Connection) -> None:
        """Start TLS on a new TCP connection if it is wanted, and count the bytes that arrive."""
        self._connections.append(connection)
        protocol, tcp = connection.protocol, connection.transport
        if protocol is None or tcp is None:
            raise ConnectionResetError("the connection closed before the handshake")
        self._layers = [tcp]
        data_received = protocol.data_received

        def count(data: bytes) -> None:
            self.received += len(data)
            self.mid_message = True
            data_received(data)

        protocol.data_received = count  # type: ignore[method-assign]
        # After a redirect to wss://, aiohttp has started TLS itself.
        if self._needs_tls and not tcp.get_extra_info("ssl_object"):
            await self._start_tls(protocol)

    async def read(self, buffer_size: int) -> bytes:
        message: bytes = await WebSocketTransport.readline(self)  # type: ignore[no-untyped-call]
        self.mid_message = False
        return message

    def write(self, payload: bytes) -> None:
        """nats-py's ``write`` sends nothing until ``drain`` is awaited, so a task does both."""
        self._queued.append(payload)
        if self._sending is None or self._sending.done():
            self._sending = asyncio.create_task(self._send_queued())

    async def _send_queued(self) -> None:
        with contextlib.suppress(OSError):  # The read loop reports a lost connection.
            while self._queued and not self._is_lost():
                super().write(self._queued.popleft())  # type: ignore[no-untyped-call]
                await self.drain()  # type: ignore[no-untyped-call]

    def unsent(self) -> int:
        return super().unsent() + sum(map(len, self._queued))

    async def release(self) -> None:
        # Closing the session leaves a connection that is in use, and aiohttp warns of that.
        for connection in self._connections:
            connection.close()
        await self._session.close()
        await super().release()
