"""Finds a broker that will have us, among those given and those the cluster announced."""

from __future__ import annotations

import random

from cotal_sync._mesh.context import Context
from cotal_sync._mesh.keyring import Keyring
from cotal_sync._transport.client import Login, Server, Socket
from cotal_sync._transport.connection import Connection
from cotal_sync._wire.links import check_broker
from cotal_sync.errors import AuthenticationError, BrokerUnreachableError, ConnectError

_SHORTEST_TRY = 2.0


class Dialer:
    def __init__(self, ctx: Context, keyring: Keyring) -> None:
        self._ctx, self._keyring = ctx, keyring
        self._servers = [Server(url) for url in ctx.settings.access.servers]

    def learn_from(self, conn: Connection) -> None:
        """Note the cluster's other nodes, and try the one we were on last from now on."""
        known = {server.url for server in self._servers}
        announced = [server for server in conn.socket.cluster if server.url not in known]
        random.shuffle(announced)
        self._servers.remove(conn.socket.server)
        self._servers += [*announced, conn.socket.server]

    async def dial(self, budget: float, *, refetch: bool) -> Connection:
        credential = await self._keyring.credential_for_dial(refetch=refetch)
        login = self._keyring.login(credential)
        timeout = max(min(budget, _SHORTEST_TRY), budget / len(self._servers))
        errors: list[ConnectError] = []
        for server in list(self._servers):
            try:
                conn = await self._open(server, login, timeout)
            except ConnectError as error:
                errors.append(error)
            else:
                self._keyring.accepted(credential)
                return conn
        # A broker that answered and said no tells more than one that was not there.
        telling = min(errors, key=lambda error: isinstance(error, BrokerUnreachableError))
        if isinstance(telling, AuthenticationError):
            self._keyring.refused(credential, telling)
        raise telling

    async def _open(self, server: Server, login: Login, timeout: float) -> Connection:
        socket = Socket(server)
        await socket.open(login, timeout)
        try:
            check_broker(server.url, socket.info.get("version"))
        except ConnectError:
            socket.abort()
            raise
        return Connection(socket, f"_INBOX_{self._ctx.identity.connection_id}", self._ctx.error)
