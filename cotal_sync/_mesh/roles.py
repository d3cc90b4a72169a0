"""Pulls tasks for a role. On an authenticated mesh it takes each one before anybody sees it."""

from __future__ import annotations

import asyncio
import contextlib

from cotal_sync._mesh import provision
from cotal_sync._mesh.context import Context
from cotal_sync._mesh.daemon import Daemon
from cotal_sync._mesh.desk import DurableDesk
from cotal_sync._mesh.leases import Copy
from cotal_sync._mesh.offers import Item, Receivers
from cotal_sync._rules.backoff import retry_delay
from cotal_sync._transport import jetstream
from cotal_sync._transport.connection import Connection
from cotal_sync._transport.scope import Alarm
from cotal_sync._wire import daemon, streams
from cotal_sync._wire.jsontext import Json
from cotal_sync._wire.names import js_length
from cotal_sync.errors import (
    BadMessageError,
    BrokerError,
    CotalError,
    DaemonError,
    PermissionDeniedError,
)

_MAX_TAKE_ID = 256
_LONGEST_RETRY = 2.0
_FINAL_REFUSALS = ("cancelled", "taken", "gone", "mismatch")
#: How long a failed take counts as the present state. Two timeouts and a retry fit into it.
_BLOCKED_FOR = 15.0
_REST = 5.0


class RoleQueue(DurableDesk):
    kind = "anycast"

    def __init__(self, ctx: Context, receivers: Receivers, daemon: Daemon) -> None:
        self._role = str(ctx.identity.role)
        super().__init__(ctx, receivers, ctx.space.stream("TASK"), f"svc_{self._role}")
        self._daemon = daemon
        #: When the TASK stream was created, exactly as the broker spells it.
        self._epoch = ""
        self._taking: dict[Item, asyncio.Task[None]] = {}
        #: A task that came just after a ``receive`` gave up.
        self._parked: Item | None = None
        #: The latest take, which holds good for as long as its copy and its connection do.
        self._taken: tuple[Copy, Connection] | None = None
        #: Why tasks cannot be taken at present.
        self.blocked: str | None = None
        self._unblocking = Alarm(ctx.scope, self._unblock)
        self._resting = False
        self._waking = Alarm(ctx.scope, self._wake)

    async def find(self, conn: Connection) -> Json:
        stream, ctx = self.feed.stream, self._ctx
        operation = f"CONSUMER.INFO.{stream}.{self.feed.name}"
        if not ctx.authed:
            config = streams.role_durable(ctx.space, self._role, ctx.settings.ack_wait)
            found = await jetstream.find(conn, operation)
            return found or await jetstream.ensure_consumer(conn, stream, config)
        for _ in range(3):
            epoch = await self._read_epoch(conn)
            info = await jetstream.find(conn, operation)
            if info is None:
                raise BrokerError(
                    f"the queue for role {self._role!r} does not exist; have it provisioned",
                    err_code=jetstream.CONSUMER_NOT_FOUND,
                )
            if epoch == await self._read_epoch(conn):
                self._epoch = epoch
                return info
        raise BrokerError(f"{stream} keeps being created anew", err_code=jetstream.UNAVAILABLE)

    async def _read_epoch(self, conn: Connection) -> str:
        return str((await provision.stream_info(conn, self.feed.stream))["created"])

    def demand(self) -> int:
        # Only for free threads, since a task that waits here is withheld from other holders.
        return 0 if self._resting else self._free() - len(self._taking) - bool(self._parked)

    def _free(self) -> int:
        if self.station:
            return self.station.handler.threads - len(self.station.offers)
        return len(self._receivers.waiting)

    def stop(self) -> None:
        super().stop()
        for item, taking in list(self._taking.items()):
            taking.cancel()
            self._hand_back(item)
        self.unpark()

    def unpark(self) -> None:
        """Offer the parked task to whoever has turned up, or hand it back if nobody will."""
        item, self._parked = self._parked, None
        if item and (self._stopping or not item.copy or item.copy.lost):
            self._hand_back(item)
        elif item:
            self._route(item)
        self.feed.refresh()

    def _route(self, item: Item) -> None:
        if self.demand() <= 0:
            self._unclaimed(item)
        elif not self._ctx.authed or self._taken == (item.copy, self._ctx.link.conn):
            self._surface(item)
        elif js_length(item.envelope["id"]) > _MAX_TAKE_ID:
            assert item.copy
            self._leases.term(item.copy)
            self._done(item)
            message = f"dropped a task that can never be taken: its id is over {_MAX_TAKE_ID} long"
            self._ctx.reject(BadMessageError(message, reason="malformed-json"))
        else:
            self._taking[item] = self._ctx.scope.spawn(self._take(item))

    def _unclaimed(self, item: Item) -> None:
        self.feed.cancel()
        # Polls shorter than a round trip would otherwise pull and return the task for ever.
        if self._receivers.polling and not (self.station or self._parked or self._resting):
            self._parked = item
        else:
            self._hand_back(item)

    async def _take(self, item: Item) -> None:
        try:
            failures = 0
            while not await self._try_take(item):
                failures += 1
                await asyncio.sleep(min(_LONGEST_RETRY, retry_delay(failures) / 4))
        finally:
            del self._taking[item]
            self.feed.refresh()

    async def _try_take(self, item: Item) -> bool:
        """Returns whether the task has been dealt with, one way or another."""
        copy, conn = item.copy, self._ctx.link.conn
        assert copy
        if copy.lost:
            self._hand_back(item)
        elif self._free() <= 0:
            self._unclaimed(item)
        else:
            return conn is not None and await self._ask(conn, item, copy)
        return True

    async def _ask(self, conn: Connection, item: Item, copy: Copy) -> bool:
        self._leases.renew([copy])
        epoch = self._epoch
        try:
            reply = await self._daemon.take(conn, copy.stamp, item.envelope["id"], epoch)
            if not reply["ok"] and reply.get("code") not in _FINAL_REFUSALS:
                raise DaemonError(f"the delivery daemon is busy: {daemon.refusal_text(reply)}")
        except PermissionDeniedError as error:
            self._report_blocked(error)
            self._stand_aside(item)
            return True
        except CotalError as error:
            if not conn.closed:
                self._report_blocked(error)
            return False
        self._unblock()
        if not reply["ok"] and reply["code"] == "mismatch":
            with contextlib.suppress(CotalError):
                self._epoch = await self._read_epoch(conn)
        if item.copy is not copy or (reply["ok"] and (copy.lost or conn.closed)):
            return False
        if reply["ok"]:
            self._taken = copy, conn
            self._surface(item)
            return True
        # It may be somebody else's now, so it gets no verdict, unless only our epoch was stale.
        if reply["code"] != "mismatch" or self._epoch == epoch:
            self._leases.forget(copy)
        self._hand_back(item)
        return True

    def _stand_aside(self, item: Item) -> None:
        """Our credential is at fault, so another holder may well be able to take the task."""
        self._resting = True
        self._waking.after(_REST)
        self._unclaimed(item)

    def _wake(self) -> None:
        self._resting = False
        self.feed.refresh()

    def _report_blocked(self, error: CotalError) -> None:
        if self.blocked is None:
            self._ctx.warn(
                "cannot-take", f"tasks for role {self._role!r} are waiting, untaken: {error}"
            )
        self.blocked = str(error)
        self._unblocking.cancel()
        self._unblocking.after(_BLOCKED_FOR)

    def _unblock(self) -> None:
        self.blocked = None
