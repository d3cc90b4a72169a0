"""Reaches a broker over TCP: picks one of its addresses, reads its greeting and starts TLS."""

from __future__ import annotations

import asyncio
import ipaddress
import json
import socket
import ssl
from typing import Any

import aiohappyeyeballs

from cotal_sync._nats.scope import mark_retrieved
from cotal_sync._runtime.fork_gate import delay_forks
from cotal_sync.errors import BrokerUnreachableError, TlsError

# RFC 8305's delay before the next address is tried beside one that has not answered.
_NEXT_ADDRESS_AFTER = 0.25
# How long an address that accepted the connection may stay silent while others are untried.
_GREETING_WAIT = 1.0
# A broker that expects TLS first says nothing, and by default hangs up after 2 s.
_TLS_FIRST_AFTER = 0.5
_LONGEST_GREETING = 1024 * 1024

TLS_FIRST_HINT = "a broker set to handshake_first needs cotals:// or tls=True"


def default_context() -> ssl.SSLContext:
    """A TLS context that trusts the system's authorities."""
    with delay_forks():
        return ssl.create_default_context()


def is_address(host: str | None) -> bool:
    try:
        ipaddress.ip_address(host or "")
    except ValueError:
        return False
    return True


def read_info(line: bytes) -> dict[str, Any]:
    """The members of an INFO line, or ValueError."""
    info = json.loads(line[5:]) if line.startswith(b"INFO ") else None
    if type(info) is not dict:
        raise ValueError("expecting INFO, and got something else")
    return info


class TcpDial:
    """One dial, which owns its socket from the start so that ``abort`` can always close it.

    With a ``context``, TLS is required. ``tls_first`` says that the last broker began with it.
    """

    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter

    def __init__(
        self, url: str, context: ssl.SSLContext | None, tls_name: str, *, tls_first: bool
    ) -> None:
        self._url = url
        self._context = context
        self._tls_name = tls_name
        self._loop = asyncio.get_running_loop()
        self._tcp: asyncio.Transport | None = None
        self._try_tls_first = context is not None
        self.tls_first = tls_first
        self.info: dict[str, Any] = {}

    async def run(self, host: str, port: int) -> None:
        addresses = await self._resolve(host, port)
        untried = len(addresses) - 1
        while True:
            peer = await self._connect(addresses)
            try:
                await asyncio.wait_for(self._greet(), _GREETING_WAIT if untried else None)
                break
            except asyncio.TimeoutError:
                if not untried:
                    raise
                untried -= 1
                addresses = sorted(addresses, key=lambda address: address[4] == peer)
            except ssl.SSLError as error:
                if error.reason != "WRONG_VERSION_NUMBER" or not self._try_tls_first:
                    raise
                # That was a plain greeting, which had only been slow.
                self._try_tls_first = False
            self.abort()
        if not self.tls_first:
            await self._upgrade()
        self.writer = asyncio.StreamWriter(self._outer, self._protocol, self.reader, self._loop)

    def abort(self) -> None:
        if self._tcp:
            # A handshake that is cancelled as it ends leaves a transport that would warn.
            encrypted = getattr(self._tcp.get_protocol(), "_app_transport", None)
            if encrypted and not encrypted.is_closing():
                encrypted.abort()
            self._tcp.abort()
        self._tcp = None

    async def _resolve(self, host: str, port: int) -> list[Any]:
        if is_address(host):
            return list(aiohappyeyeballs.addr_to_addr_infos((host, port)) or ())
        return list(await self._loop.getaddrinfo(host, port, type=socket.SOCK_STREAM))

    async def _connect(self, addresses: list[Any]) -> Any:
        """Returns the address that accepted the connection."""
        sock = await aiohappyeyeballs.start_connection(
            addresses, happy_eyeballs_delay=_NEXT_ADDRESS_AFTER
        )
        self._new_reader()
        self._tcp, _ = await self._loop.create_connection(lambda: self._protocol, sock=sock)
        self._outer = self._tcp
        return self._tcp.get_extra_info("peername")

    def _new_reader(self) -> None:
        self.reader = asyncio.StreamReader(_LONGEST_GREETING)
        self._protocol = asyncio.StreamReaderProtocol(self.reader)

    async def _greet(self) -> None:
        plain = mark_retrieved(asyncio.create_task(self.reader.readline()))
        try:
            if self._try_tls_first:
                await asyncio.wait([plain], timeout=0 if self.tls_first else _TLS_FIRST_AFTER)
            self.tls_first = self._try_tls_first and not plain.done()
            if self.tls_first:
                await self._start_tls()
            # A plain greeting can slip in just ahead of the handshake, which then still works.
            in_clear = plain.done() or not self.tls_first
            line = await (plain if in_clear else self.reader.readline())
        finally:
            plain.cancel()
        if not line:
            hint = "" if self._context else f"; {TLS_FIRST_HINT}"
            raise BrokerUnreachableError(f"{self._url} hung up without a broker's greeting{hint}")
        self.info = read_info(line)
        if in_clear and (self._context or self.info.get("tls_required")):
            # Anybody could have written it. The broker names its nodes again after the login.
            self.info.pop("connect_urls", None)

    async def _upgrade(self) -> None:
        demanded = self.info.get("tls_required")
        if self._context and not (demanded or self.info.get("tls_available")):
            raise TlsError(f"TLS is required, but the broker at {self._url} does not offer it")
        if self._context or demanded:
            await self._start_tls()

    async def _start_tls(self) -> None:
        assert self._tcp
        context = self._context or default_context()
        # A new reader, so that no byte that came in the clear passes for an encrypted one.
        self._new_reader()
        outer = await self._loop.start_tls(
            self._tcp, self._protocol, context, server_hostname=self._tls_name
        )
        if outer is None:
            raise ConnectionResetError("the connection closed during the TLS handshake")
        self._protocol.connection_made(outer)
        self._outer = outer
