"""Finds a broker that will have us, among those given and those the cluster announced."""

from __future__ import annotations

import random

from cotal_sync._mesh.context import Context
from cotal_sync._mesh.keyring import Keyring
from cotal_sync._transport.client import Login, Server, Socket
from cotal_sync._transport.connection import Connection
from cotal_sync._wire.credentials import Credential
from cotal_sync._wire.links import check_broker
from cotal_sync.errors import AuthenticationError, BrokerUnreachableError, ConnectError

_SHORTEST_TRY = 2.0


class Dialer:
    def __init__(self, ctx: Context, keyring: Keyring) -> None:
        self._ctx, self._keyring = ctx, keyring
        self._given = [Server(url) for url in ctx.settings.access.servers]
        self._servers = list(self._given)

    def learn_from(self, conn: Connection) -> None:
        """Note the cluster's present nodes, and put the one that we were on at the end."""
        announced, last = conn.socket.cluster, conn.socket.server
        random.shuffle(announced)
        others = {server.url: server for server in self._given + announced}
        others.pop(last.url, None)
        self._servers = [*others.values(), last]

    def _candidates(self) -> list[Server]:
        """A planned replacement goes first to the broker that is known to work."""
        working = [conn.socket.server] if (conn := self._ctx.link.conn) else []
        return list(dict.fromkeys(working + self._servers))

    async def dial(self, budget: float, *, refetch: bool) -> Connection:
        return await self._log_in(await self._keyring.credential_for_dial(refetch=refetch), budget)

    async def _log_in(self, credential: Credential | None, budget: float) -> Connection:
        login = self._keyring.login(credential)
        timeout = max(min(budget, _SHORTEST_TRY), budget / len(self._servers))
        errors: list[ConnectError] = []
        for server in self._candidates():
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
            if credential is not self._ctx.credential and not self._ctx.link.conn:
                # A bad successor must not prolong an outage that its predecessor can end.
                return await self._log_in(self._keyring.unexpired(), budget)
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
