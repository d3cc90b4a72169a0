"""Dials a broker, from among those that the user gave and those that the cluster announced."""

from __future__ import annotations

from cotal_sync._engine.connection.credentials import CredentialRefresher
from cotal_sync._engine.context import Context
from cotal_sync._nats.client import BrokerLogin, Server, Socket
from cotal_sync._nats.connection import Connection
from cotal_sync._wire.credentials import Credential
from cotal_sync._wire.links import check_broker
from cotal_sync.errors import AuthenticationError, BrokerUnreachableError, ConnectError

_SHORTEST_TRY = 2.0


class Dialer:
    """Tries the known brokers in order, and logs in to the first that accepts us."""

    def __init__(self, ctx: Context, refresher: CredentialRefresher) -> None:
        self._ctx = ctx
        self._refresher = refresher
        self._given = [Server(url) for url in ctx.settings.connect_options.servers]
        self._servers = list(self._given)

    def learn_from(self, conn: Connection) -> None:
        """Note the cluster's present nodes, and put the node of this connection last."""
        last = conn.socket.server
        others = {server.url: server for server in self._given + conn.nodes}
        others.pop(last.url, None)
        self._servers = [*others.values(), last]

    def _candidates(self) -> list[Server]:
        """The brokers in order. While a connection works, its broker comes first."""
        conn = self._ctx.connections.conn
        if conn is None:
            return self._servers
        self.learn_from(conn)
        if conn.lame_duck:
            # A broker that is shutting down comes last. Its address may be a load balancer's.
            return self._servers
        return list(dict.fromkeys([conn.socket.server, *self._servers]))

    async def dial(self, timeout: float, *, refetch: bool) -> Connection:
        """Return a new connection. The brokers share ``timeout``, but each gets at least 2 s."""
        credential = await self._refresher.credential_for_dial(refetch=refetch)
        return await self._log_in(credential, timeout)

    async def _log_in(self, credential: Credential | None, timeout: float) -> Connection:
        login = self._refresher.login(credential)
        candidates = self._candidates()
        timeout_each = max(min(timeout, _SHORTEST_TRY), timeout / len(candidates))
        errors: list[ConnectError] = []
        for server in candidates:
            try:
                conn = await self._open(server, login, timeout_each)
            except ConnectError as error:
                errors.append(error)
            else:
                self._refresher.accepted(credential)
                return conn
        # A refusal is more useful to report than a broker that could not be reached.
        best_error = min(errors, key=lambda error: isinstance(error, BrokerUnreachableError))
        if isinstance(best_error, AuthenticationError):
            self._refresher.refused(credential, best_error)
            if credential is not self._ctx.credential and not self._ctx.connections.conn:
                # The newer credential was refused, but the current one may still end the outage.
                return await self._log_in(self._refresher.unexpired(), timeout)
        raise best_error

    async def _open(self, server: Server, login: BrokerLogin, timeout: float) -> Connection:
        socket = Socket(server, login)
        await socket.open(timeout)
        try:
            check_broker(server.url, socket.transport.info.get("version"))
        except ConnectError:
            socket.abort()
            raise
        return Connection(socket, f"_INBOX_{self._ctx.identity.connection_id}", self._ctx.error)
