"""Keeps an endpoint connected, with one connection in use at a time.

One task makes every connection. It dials, and then has the engine *bind*: set up its watches,
consumers and subscriptions on the new connection. It then sleeps until that connection is lost, or
until a caller asks for another, as ``start()``, ``reconnect()`` and a renewal of the creds do.

For example, ``reconnect()`` dials while the old connection is still in use. If the dial fails, the
call raises and nothing has changed. Otherwise the old connection is wound down and closed, and the
new one is bound. If that bind fails, the task goes on dialling as in any other outage.
"""

from __future__ import annotations

import asyncio
import contextlib
import copy
import random
from collections.abc import Awaitable, Callable
from time import monotonic
from typing import Protocol, TypeVar

from msgspec import Struct
from msgspec.structs import replace

from cotal_sync._engine.connection.credentials import CredentialRefresher
from cotal_sync._engine.connection.dialer import Dialer
from cotal_sync._engine.connection.provision import check_domain
from cotal_sync._engine.context import Context
from cotal_sync._nats.client import silent
from cotal_sync._nats.connection import Connection
from cotal_sync._nats.jetstream import STREAM_NOT_FOUND, has_code, is_clustered, is_transient
from cotal_sync._nats.scope import Condition, new_future, settle
from cotal_sync._rules.backoff import redial_delay
from cotal_sync.errors import (
    AuthenticationError,
    BrokerUnreachableError,
    CotalError,
    CotalTimeoutError,
    CredentialExpiredError,
    NotConnectedError,
)
from cotal_sync.types import ConnectionEvent, HealthState

T = TypeVar("T")

#: The most seconds that winding a connection down may take.
CLOSE_TIMEOUT = 2.0
#: Seconds for a redial to try all the servers. The first dial has the user's timeout instead.
_REDIAL_TIMEOUT = 5.0
_LONGEST_DIAL = 120.0
_SHORTEST_PAUSE = 0.1
_LONGEST_PAUSE = 5.0
# If the broker ends a connection with an error sooner than this, it will probably do the same to
# the next connection, so the redials slow down.
_STEADY_AFTER = 10.0
_MOVE_AGAIN_AFTER = 1.0
_BIND_AGAIN_AFTER = 0.5


class Binder(Protocol):
    """What the connection manager calls as connections come and go."""

    async def wind_down(self, old: Connection, new: Connection, *, renewing: bool) -> None:
        """Wind down a working connection that is about to be replaced."""

    async def bind(self, conn: Connection) -> None:
        """Set everything up on a new connection. Raising gives the connection up."""

    def activate(self, conn: Connection) -> None:
        """Start the traffic."""

    def give_up(self, error: CotalError) -> None:
        """Fail whatever is waiting for a connection, since none can be expected."""


class _Request(Struct, frozen=True):
    """A caller's request for a new connection."""

    done: asyncio.Future[None]
    #: Whether to ask the credential's source again first.
    refetch: bool
    #: Whether the library asked, for new creds or to leave a broker, and not the application.
    renewing: bool


class ConnectionManager:
    """The owner of an endpoint's connection. It dials, has the engine bind, and dials again."""

    def __init__(self, ctx: Context, refresher: CredentialRefresher, binder: Binder) -> None:
        self._ctx = ctx
        self._refresher = refresher
        self._binder = binder
        self._dialer = Dialer(ctx, refresher)
        # Even with no time limit, a server that never answers must give way to the next.
        self._first_timeout = min(ctx.settings.timeout, _LONGEST_DIAL)
        #: The connection, once it is fully bound.
        self.conn: Connection | None = None
        #: Every connection that is open, bound or not, oldest first.
        self.open: list[Connection] = []
        self.last_error: CotalError | None = None
        self.ever_connected = False
        self._task: asyncio.Task[None] | None = None
        self._requests: list[_Request] = []
        self._changed = Condition()
        self._times_given_up = 0
        self._redial_now = False
        self._down_since = 0.0
        self._up_since = 0.0
        #: How many connections in a row the broker has ended with an error, soon after the login.
        self._early_errors = 0
        #: Whether the latest dial reached a node of a cluster.
        self._in_cluster = False

    @property
    def state(self) -> HealthState:
        if self.conn:
            return "connected"
        if self.ever_connected:
            return "reconnecting"
        return "connecting" if self._task else "idle"

    def need(self) -> None:
        """Start dialling, since a caller is waiting for a connection."""
        if self._task is None:
            self._task = self._ctx.scope.spawn(self._run())
        elif self.last_error and self._is_final(self.last_error):
            self._redial_now = True
            self._changed.notify_all()

    async def connection(self) -> Connection:
        if self.conn is None:
            given_up = self._times_given_up
            self.need()
            await self._changed.wait_for(lambda: self.conn or self._times_given_up != given_up)
        if self.conn is None:
            raise copy.copy(self.last_error or self.not_connected())
        return self.conn

    async def first_connection(self) -> None:
        """Connect a caller on its first use, without waiting out an outage."""
        if not self.ever_connected:
            await self.connection()

    def connected(self) -> Connection:
        if self.conn is None:
            raise self.not_connected()
        return self.conn

    def not_connected(self) -> NotConnectedError:
        return NotConnectedError(f"not connected ({self.last_error or self.state})")

    def timed_out(self, what: str) -> CotalError:
        """The error for a call whose deadline has passed."""
        if self.ever_connected or self.open or self._in_cluster or self._ctx.knows_mesh:
            why = "" if self.conn else f": {self.not_connected()}"
            return CotalTimeoutError(f"{what} timed out{why}")
        return silent(", ".join(self._ctx.settings.connect_options.servers))

    async def retrying(self, operation: Callable[[Connection], Awaitable[T]]) -> T:
        """Retry an idempotent operation through outages, until the caller's deadline cancels it."""
        while True:
            conn = await self.connection()
            try:
                return await operation(conn)
            except CotalError as error:
                if not is_transient(error):
                    raise
            await asyncio.sleep(0.05)

    async def replace(self, *, refetch: bool = False, renewing: bool = False) -> None:
        """Dial and bind a new connection. If the dial fails, the present connection is kept."""
        done = new_future()
        self._requests.append(_Request(done, refetch, renewing))
        self.need()
        self._changed.notify_all()
        await done

    async def halt(self) -> None:
        """Stop dialling. Open connections stay open, so that a stop can still write to them."""
        if self._task:
            self._task.cancel()
            await asyncio.wait([self._task])

    async def _run(self) -> None:
        self._down_since = monotonic()
        while True:
            requests = self._requests
            self._requests = []
            error = await self._attempt_through_election(requests)
            giving_up = error is not None and not self._is_outage(error)
            if giving_up:
                requests += self._requests
                self._requests = []
                self._task = None
            for request in requests:
                settle(request.done, copy.copy(error))
            if error and not self.conn:
                self._failed(error)
            if giving_up:
                return
            await self._pause(failed=error is not None)

    async def _attempt_through_election(self, requests: list[_Request]) -> CotalError | None:
        """Try to connect, and retry transient cluster errors until the connect timeout.

        Otherwise a leader election would fail the ``start()`` or ``reconnect()`` that is waiting.
        """
        awaited = bool(requests) or not self.ever_connected
        deadline = monotonic() + self._first_timeout
        error = await self._attempt(requests)
        requests = [replace(request, refetch=False) for request in requests]
        while awaited and error and self._in_cluster and is_transient(error):
            if monotonic() + _BIND_AGAIN_AFTER >= deadline:
                break
            self.last_error = error
            await asyncio.sleep(_BIND_AGAIN_AFTER)
            error = await self._attempt(requests)
        return error

    async def _attempt(self, requests: list[_Request]) -> CotalError | None:
        self._in_cluster = False
        try:
            timeout = _REDIAL_TIMEOUT if self.ever_connected else self._first_timeout
            new = await self._dialer.dial(timeout, refetch=any(r.refetch for r in requests))
            self._in_cluster = is_clustered(new)
            self.open.append(new)
            new.on_close(lambda: self._closed(new))
            if old := self.conn:
                self._mark_down(old)
                await self._binder.wind_down(old, new, renewing=all(r.renewing for r in requests))
                old.close("it was replaced")
            await self._bind(new)
        except Exception as error:
            for conn in [conn for conn in self.open if conn is not self.conn]:
                conn.close("the bind failed")
            return error if isinstance(error, CotalError) else self._report_bug(error)
        self._mark_up(new)
        return None

    def _report_bug(self, cause: Exception) -> CotalError:
        """Wrap an unexpected exception for the callers. The ``error`` event gets it only once."""
        error = CotalError(f"the bind failed: {cause!r}")
        if str(error) != str(self.last_error):
            self._ctx.error(cause)
        return error

    async def _bind(self, conn: Connection) -> None:
        self._announce("transport", conn, connected=True)
        try:
            await check_domain(self._ctx, conn)
            await self._binder.bind(conn)
            await conn.learn_limits()
            conn.check_open()
        except BaseException:
            self._announce_down(conn)
            raise

    def _mark_up(self, conn: Connection) -> None:
        if self.ever_connected:
            self._ctx.counts["reconnects"] += 1
        else:
            self._refresher.start_renewing()
        self.conn = conn
        self.last_error = None
        self.ever_connected = True
        self._up_since = monotonic()
        self._announce("connection", conn, connected=True)
        self._binder.activate(conn)
        self._changed.notify_all()
        conn.on_lame_duck = lambda: conn.scope.spawn(self._move_away(conn))
        if conn.lame_duck:
            conn.on_lame_duck()

    async def _move_away(self, conn: Connection) -> None:
        """Leave a broker that is shutting down, while the connection can still be wound down."""
        while conn is self.conn:
            with contextlib.suppress(CotalError):  # No other node accepts the login yet.
                await self.replace(renewing=True)
            await asyncio.sleep(_MOVE_AGAIN_AFTER)

    def _mark_down(self, conn: Connection) -> None:
        self.conn = None
        self._down_since = monotonic()
        self._announce_down(conn)
        self._changed.notify_all()

    def _announce_down(self, conn: Connection) -> None:
        self._announce("transport", conn, connected=False)
        self._announce("connection", conn, connected=False)

    def _closed(self, conn: Connection) -> None:
        self.open.remove(conn)
        self._dialer.learn_from(conn)
        if conn is self.conn:
            early = conn.dismissed and monotonic() - self._up_since < _STEADY_AFTER
            self._early_errors = self._early_errors + 1 if early else 0
            self._mark_down(conn)
            self.last_error = NotConnectedError(f"lost {conn.socket.server.url}: {conn.closed}")

    def _announce(self, event: str, conn: Connection, *, connected: bool) -> None:
        self._ctx.host.emit(event, ConnectionEvent(connected, conn.socket.server.url))

    def _failed(self, error: CotalError) -> None:
        is_new_kind = type(error) is not type(self.last_error)
        self.last_error = error
        if self.ever_connected and is_new_kind:
            (self._ctx.error if self._is_final(error) else self._ctx.warning)(error)
        if not self._is_outage(error) or self._is_final(error):
            self._times_given_up += 1
            self._binder.give_up(error)
            self._changed.notify_all()

    def _is_outage(self, error: CotalError) -> bool:
        """Whether to go on dialling. A first use fails at once, since its options may be wrong."""
        if self.ever_connected:
            return True
        is_away = isinstance(error, BrokerUnreachableError) or has_code(error, STREAM_NOT_FOUND)
        return self._ctx.knows_mesh and (is_away or is_transient(error))

    def _is_final(self, error: CotalError) -> bool:
        """Whether only the user can fix an error.

        A refused bearer does not count, since a valid one is refused while its issuer is down.
        """
        bearer = self._ctx.settings.connect_options.sentinel is not None
        return isinstance(error, CredentialExpiredError if bearer else AuthenticationError)

    async def _pause(self, *, failed: bool) -> None:
        """Wait until it is time for the next dial."""
        if self.conn or not failed:
            await self._changed.wait_for(lambda: self._requests or not self.conn)
            if self._early_errors > 1 and not self._requests:
                delay = min(_LONGEST_PAUSE, _SHORTEST_PAUSE * 2 ** min(self._early_errors, 16))
                await self._changed.wait_for(lambda: self._requests, delay)
            # The first redial is immediate, unless connections are dying as soon as they are made.
            if self._requests or monotonic() - self._up_since > _SHORTEST_PAUSE:
                return
        self._redial_now = False
        delay = redial_delay(monotonic() - self._down_since, random.random())
        await asyncio.sleep(_SHORTEST_PAUSE)
        await self._changed.wait_for(
            lambda: self._requests or self._redial_now, delay - _SHORTEST_PAUSE
        )
