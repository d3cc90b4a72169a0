"""Pulls the tasks of a role.

On an authenticated mesh a task must be *taken* before the application sees it: the delivery daemon
is asked for it, and refuses if the task has been cancelled or has gone to another holder.
"""

from __future__ import annotations

import asyncio
import contextlib
import itertools
from functools import partial
from time import monotonic

from cotal_sync._engine.connection import provision
from cotal_sync._engine.context import Context
from cotal_sync._engine.daemon import DaemonClient
from cotal_sync._engine.ports import STORE_TIMEOUT
from cotal_sync._engine.receiving.attempts import DeliveryAttempt, InboundMessage, PendingReceives
from cotal_sync._engine.receiving.consumer import PullConsumer
from cotal_sync._engine.receiving.dispatcher import SLOW_POLL, lease_of
from cotal_sync._engine.receiving.durable import DurableDispatcher
from cotal_sync._engine.receiving.leases import Lease
from cotal_sync._nats import jetstream, subjects
from cotal_sync._nats.connection import Connection
from cotal_sync._nats.scope import Timer, best_effort, poll
from cotal_sync._rules.backoff import retry_delay
from cotal_sync._rules.store_queue import QueueRequest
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
#: Seconds for which health() reports a failed take. Two timeouts and a retry fit into that.
_BLOCKED_FOR = 15.0
#: Seconds for which nothing is pulled after the credential has been refused a take.
_PAUSE = 5.0


class TaskDispatcher(DurableDispatcher):
    """The dispatcher of a role's tasks."""

    kind = "anycast"

    def __init__(self, ctx: Context, receives: PendingReceives, daemon: DaemonClient) -> None:
        self._role = str(ctx.identity.role)
        stream, name = ctx.space.stream("TASK"), f"svc_{self._role}"
        consumer = PullConsumer(ctx, stream, name, self._demand, self.on_message, self._find)
        super().__init__(ctx, receives, consumer, f"tasks {self._role}", SLOW_POLL)
        self._daemon = daemon
        #: When the TASK stream was created, exactly as the broker spells it.
        self._epoch = ""
        self._taking: dict[InboundMessage, asyncio.Task[None]] = {}
        #: A task that came just after a ``receive`` gave up.
        self._parked: InboundMessage | None = None
        #: The latest take. It stays valid for as long as its lease and its connection do.
        self._taken: tuple[Lease, Connection] | None = None
        #: Why tasks cannot be taken at present.
        self.blocked: str | None = None
        self._unblocking = Timer(ctx.scope, self._unblock)
        self._paused = False
        #: Unstarted tasks that will be nak'd once the store has recorded their hand-back.
        self._returning: set[InboundMessage] = set()
        self._last_pull: asyncio.Task[None] | None = None
        self._closed = False

    @property
    def _stopping(self) -> bool:
        return self._ctx.lifecycle.draining

    async def _find(self, conn: Connection) -> Json:
        stream = self.consumer.stream
        ctx = self._ctx
        subject = subjects.consumer_info(stream, self.consumer.name)
        if not ctx.authed:
            config = streams.role_durable(ctx.space, self._role, ctx.settings.ack_wait)
            found = await jetstream.find(conn, subject)
            return found or await jetstream.ensure_consumer(conn, stream, config)
        for _ in range(3):
            epoch = await self._read_epoch(conn)
            info = await jetstream.find(conn, subject)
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
        return str((await provision.stream_info(conn, self.consumer.stream))["created"])

    def _demand(self) -> int:
        # Pull only for free threads, since a task that waits here is withheld from other holders.
        return 0 if self._paused else self._free() - len(self._taking) - bool(self._parked)

    def _free(self) -> int:
        if self.pool:
            # Do not count retries from the store as using threads, or they could starve new tasks.
            return self.pool.handler.threads - len(self.pool.attempts) + len(self.queue.retries)
        return len(self._receives.waiting)

    def _to_claim(self) -> QueueRequest | None:
        if self._stopping or self._ctx.identity.role is None or not self._ctx.lifecycle.peer:
            return None
        if self.pool:
            room = self._room_for_retries(self.pool)
            if self.window.backlog:  # New tasks come one for each thread, so retries must too.
                room = min(room, self.pool.handler.threads - len(self.queue.retries))
            return QueueRequest(self.queue.name, room_for_retries=room)
        waiting = len(self._receives.waiting)
        return QueueRequest(self.queue.name, room_for_retries=waiting) if waiting else None

    def stop(self) -> None:
        self._last_pull = self.consumer.stop_once_filled()
        super().stop()
        for inbound, taking in list(self._taking.items()):
            taking.cancel()
            self._hand_back(inbound)
        self.unpark()

    async def finish_hand_backs(self, deadline: float) -> None:
        """After ``stop``, wait until the unstarted tasks have been recorded and handed back."""
        conn = self._ctx.connections.conn
        if self._last_pull:
            await best_effort(self._last_pull, deadline)
        if conn and self.window.backlog:
            await best_effort(conn.flush(), deadline)  # The last pull may have brought one more.
        await poll(lambda: not self._returning, deadline)

    def close(self, *, exiting: bool) -> None:
        self._closed = True
        # A task's sender is waiting for any worker, so even a running task is handed back now.
        super().close(exiting=True)

    def unpark(self) -> None:
        """Offer the parked task to a new reader, or hand it back if no reader is expected."""
        inbound, self._parked = self._parked, None
        if inbound and (self._stopping or lease_of(inbound).lost):
            self._hand_back(inbound)
        elif inbound:
            self._route(inbound)
        self.consumer.refresh()
        self.queue.refresh()

    def _route(self, inbound: InboundMessage) -> None:
        lease = inbound.lease
        assert lease
        if not lease.reply:
            self._offer(inbound)  # It was taken before it moved to the store.
        elif self._demand() <= 0:
            self._unclaimed(inbound)
        elif not self._ctx.authed or self._taken == (lease, self._ctx.connections.conn):
            self._offer(inbound)
        elif js_length(inbound.envelope["id"]) > _MAX_TAKE_ID:
            message = f"dropped a task that can never be taken: its id is over {_MAX_TAKE_ID} long"
            error = BadMessageError(message, reason="malformed-json")
            self._leases.reject(lease, error)
            self.complete(inbound)
        else:
            self._taking[inbound] = self._ctx.scope.spawn(self._take(inbound))

    def _offer(self, inbound: InboundMessage) -> None:
        if not self._give(inbound):
            self._unclaimed(inbound)

    def _unclaimed(self, inbound: InboundMessage) -> None:
        """Park or hand back a task that nobody here can start now."""
        self.consumer.cancel()
        # Without parking, receive() calls with a timeout shorter than a round trip would pull the
        # task and hand it back for ever.
        if self._receives.polling and not (self.pool or self._parked or self._paused):
            self._parked = inbound
        else:
            self._hand_back(inbound)

    def _release(self, inbound: InboundMessage, delay: float = 0) -> None:
        if self._stopping:
            self.consumer.cancel()  # Otherwise the task would come back to our own last pull.
        super()._release(inbound, delay)

    def _hand_back(self, inbound: InboundMessage, delay: float = 0) -> None:
        lease = lease_of(inbound)
        # If a task is older than the ack wait, its next holder counts this delivery as a crash. So
        # the hand-back is first recorded in the store.
        is_old = not lease.lost and self.window.age_of(lease) >= lease.ack_wait
        if self._closed or inbound.seen or not is_old:
            super()._hand_back(inbound, delay)
        elif inbound not in self._returning:
            self._returning.add(inbound)
            self._ctx.scope.spawn(self._record_and_hand_back(inbound, delay))

    async def _record_and_hand_back(self, inbound: InboundMessage, delay: float) -> None:
        host = self._ctx.host
        note = partial(host.store.note_hand_backs, [DeliveryAttempt(inbound, self, None)])
        await best_effort(host.offload(note), monotonic() + STORE_TIMEOUT)
        self._returning.remove(inbound)
        super()._hand_back(inbound, delay)

    async def _take(self, inbound: InboundMessage) -> None:
        try:
            for tries in itertools.count(1):
                lease, conn = lease_of(inbound), self._ctx.connections.conn
                if lease.lost:
                    self._hand_back(inbound)
                    return
                if self._free() <= 0:
                    self._unclaimed(inbound)
                    return
                if conn and await self._request_take(conn, inbound, lease):
                    return
                await asyncio.sleep(min(_LONGEST_RETRY, retry_delay(tries) / 4))
        finally:
            del self._taking[inbound]
            self.consumer.refresh()

    async def _request_take(self, conn: Connection, inbound: InboundMessage, lease: Lease) -> bool:
        """Returns whether the task has been dealt with, one way or another."""
        self._leases.renew([lease])
        epoch = self._epoch
        try:
            reply = await self._daemon.take(conn, lease.metadata, inbound.envelope["id"], epoch)
            if not reply["ok"] and reply.get("code") not in _FINAL_REFUSALS:
                raise DaemonError(f"the delivery daemon is busy: {daemon.refusal_text(reply)}")
        except PermissionDeniedError as error:
            # It is our credential that cannot take the task, so leave tasks to other holders.
            self._report_blocked(error)
            self._paused = True
            self._unclaimed(inbound)
            await asyncio.sleep(_PAUSE)
            self._paused = False
            return True
        except CotalError as error:
            if not conn.closed:
                self._report_blocked(error)
            return False
        self._unblock()
        if not reply["ok"] and reply["code"] == "mismatch":
            with contextlib.suppress(CotalError):
                self._epoch = await self._read_epoch(conn)
        if inbound.lease is not lease or (reply["ok"] and (lease.lost or conn.closed)):
            return False
        if reply["ok"]:
            self._taken = lease, conn
            self._offer(inbound)
            return True
        # The task may be another holder's now, so send no verdict, unless our epoch was stale.
        if reply["code"] != "mismatch" or self._epoch == epoch:
            self._leases.forget(lease)
        self._hand_back(inbound)
        return True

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
