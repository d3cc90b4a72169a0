"""Gets unread DMs to their reader when they are in a place where it does not look.

There are two such places: the store of a sibling process, and the inbox of an earlier run.
"""

from __future__ import annotations

import asyncio
import contextlib
import math
import uuid
from time import monotonic

from cotal_sync._engine.context import Context
from cotal_sync._engine.ports import now_ms
from cotal_sync._engine.presence.cache import RosterCache
from cotal_sync._engine.receiving import dm_durable
from cotal_sync._engine.receiving.consumer import PullConsumer
from cotal_sync._engine.receiving.leases import Lease
from cotal_sync._engine.receiving.store_queue import StoreQueue, exchange
from cotal_sync._nats import jetstream, subjects
from cotal_sync._nats.connection import Connection
from cotal_sync._nats.scope import Condition
from cotal_sync._rules.inbox import PROBE_LIFETIME
from cotal_sync._rules.roster import is_live
from cotal_sync._rules.store_queue import INBOX, MAX_CLAIMED, QueueRequest, QueueResponse, path_name
from cotal_sync._wire import extensions, jsontext
from cotal_sync._wire.envelopes import EnvelopeEncoder, id_header, open_envelope, seal
from cotal_sync._wire.jsontext import Json
from cotal_sync.errors import BadMessageError, CotalError

_LOOK_EVERY = 1.0
#: Seconds between two batches while a reader is taking them.
_BATCH_EVERY = 0.1
#: Seconds before a DM that the broker has refused is offered to it again.
_REFUSED_DELAY = 60.0
#: Seconds after an ask by which its process has recorded its fingerprint in its store.
RECORDED_WITHIN = 2.5
_REPORTED_FOR = 300.0
_MOST_SUSPECTS = 10
_PROBLEM = (
    "another process has this identity and a different store, so DMs and replies can be stranded "
    "in one of them; give them all the same store="
)


async def send_to_self(ctx: Context, part: Json) -> int:
    """Send a DM with this one part to the endpoint's own inbox, and return its sequence."""
    conn = ctx.connections.connected()
    own_id, message_id = ctx.identity.id, str(uuid.uuid4())
    content = f'"parts":[{jsontext.to_text(part)}]'
    draft = EnvelopeEncoder(ctx.space.name, ctx.sender).draft(message_id, now_ms(), content)
    body, header = seal(draft, "dm", own_id), id_header(message_id)
    if len(body) + len(header) > conn.max_payload:
        raise CotalError("the DM is over the broker's max_payload")
    subject = ctx.space.delivery_subject("dm", own_id, own_id)
    return int((await jetstream.store(conn, subject, body, header))["seq"])


class OtherStores:
    """Notices a sibling process that has a different store, and gives it the DMs in ours.

    For example, a web process asks a question while its worker is down. To reach the answer, it
    moves 1,200 unread DMs to its store. It then leaves a *probe* in the inbox: a DM to itself,
    which only a reader acknowledges, and only after it has read the DMs in its own store. If
    the probe is acknowledged and the 1,200 are still there, the worker has another store. So the
    web process sends them to the inbox again, a few at a time, each wrapped in a DM to itself,
    since a credential cannot send in another peer's name.

    A store may end with its container. So a stop sends them all back, unless the store is known
    to have a reader.
    """

    def __init__(self, ctx: Context, consumer: PullConsumer) -> None:
        self._ctx = ctx
        self._consumer = consumer
        #: The scopes and fingerprints that are being compared with our store.
        self._suspects: set[str] = set()
        self._found_at = -math.inf
        self._task: asyncio.Task[None] | None = None
        self._stopping = False
        self._changed = Condition()

    def problem(self) -> str | None:
        return _PROBLEM if monotonic() - self._found_at < _REPORTED_FOR else None

    def suspect(self, name: object, *, is_fingerprint: bool = False) -> None:
        """A sibling's message has named a store, which may be ours or a different one.

        Turns and probes name a store by its *scope*, which only one store has. Quick asks use no
        store, and carry only a *fingerprint* of the path. Two paths may lead to one file, so an
        unknown fingerprint counts only if its process fails to record it in our store.
        """
        has_room = len(self._suspects) < _MOST_SUSPECTS
        if type(name) is str and name not in self._suspects and has_room:
            self._suspects.add(name)
            self._ctx.scope.spawn(self._compare(name, is_fingerprint))

    async def _compare(self, name: str, is_fingerprint: bool) -> None:
        with contextlib.suppress(CotalError):  # The store reports its own errors.
            if is_fingerprint:
                await asyncio.sleep(RECORDED_WITHIN)
                state = await exchange(self._ctx, QueueRequest(INBOX, look_up=path_name(name)))
                is_ours = state.has_reader or state.scope is None
            else:
                is_ours = (await self._read_store()).scope == name
            if not is_ours:
                self._report()
        await asyncio.sleep(_LOOK_EVERY)  # A flood of messages must not cost a read each.
        self._suspects.remove(name)

    def _report(self) -> None:
        self._found_at = monotonic()
        self._ctx.warn_once("other-store", _PROBLEM)

    def start_returning(self) -> None:
        """The store has DMs that nothing in this process reads."""
        if not self._stopping and (self._task is None or self._task.done()):
            self._task = self._ctx.scope.spawn(self._run())

    async def stop(self, *, keep: bool) -> None:
        """``keep`` leaves the DMs in the store."""
        self._stopping = True
        self._changed.notify_all()
        if self._task is None or keep:
            return
        await asyncio.wait([self._task])
        while (state := await self._read_store()).more and not state.has_reader:
            await self._send_back(MAX_CLAIMED)

    async def _read_store(self) -> QueueResponse:
        return await exchange(self._ctx, QueueRequest(INBOX, look_up=INBOX))

    async def _run(self) -> None:
        probe_seq, probed_at, wait = math.inf, -math.inf, _LOOK_EVERY
        while not await self._changed.wait_for(lambda: self._stopping, wait):
            wait = _LOOK_EVERY
            with contextlib.suppress(CotalError):
                # The store and the consumer report their own errors.
                info = await self._consumer.check(self._ctx.connections.connected())
                state = await self._read_store()
                if not state.more:
                    return
                if info["ack_floor"]["stream_seq"] >= probe_seq:
                    if not state.has_reader:
                        self._report()
                    room = MAX_CLAIMED - info["num_pending"] - info["num_ack_pending"]
                    if room > 0:
                        await self._send_back(room)
                        wait = _BATCH_EVERY
                elif monotonic() - probed_at > PROBE_LIFETIME / 2:
                    probe = {"kind": extensions.PROBE, "store": state.scope}
                    probe_seq = await send_to_self(self._ctx, probe)
                    probed_at = monotonic()

    async def _send_back(self, count: int) -> None:
        state = await exchange(self._ctx, QueueRequest(INBOX, room=count))
        rows = state.claimed
        parts = [extensions.returned_part(row.envelope, state.scope) for row in rows]
        sends = [send_to_self(self._ctx, part) for part in parts]
        outcomes = await asyncio.gather(*sends, return_exceptions=True)
        sent = {row.number for row, seq in zip(rows, outcomes, strict=True) if type(seq) is int}
        refused = [(row, _REFUSED_DELAY) for row in rows if row.number not in sent]
        if refused:
            message = f"{len(refused)} unread DM(s) could not leave this process's store"
            self._ctx.warn_sparingly(
                "inbox-crowded", f"{message}; give their reader the same store="
            )
        await exchange(self._ctx, QueueRequest(INBOX, remove=list(sent), postpone=refused))


async def inherit_inboxes(ctx: Context, roster: RosterCache, queue: StoreQueue) -> None:
    """On an open mesh, take over the DMs that were left by other runs with this endpoint's name.

    A peer that gets its DM handler after it has connected has a random address. Its inbox then has
    its name in the metadata, and outlives a crash. This finds the inboxes that have our name, and
    empties each into ours once its owner has left the roster.
    """
    stream = ctx.space.stream("DM")
    found = None
    while found is None:
        await asyncio.sleep(_LOOK_EVERY)
        with contextlib.suppress(CotalError):
            found = await jetstream.list_consumers(ctx.connections.connected(), stream)
    for info in found:
        owner = dm_durable.previous_owner(info, ctx.settings.name)
        if owner and owner != ctx.identity.id:
            inbox = _AbandonedInbox(ctx, stream, info["name"])
            ctx.scope.spawn(inbox.inherit(owner, roster, queue))


class _AbandonedInbox:
    """Another run's inbox, whose DMs are sent on to ours in their senders' names."""

    def __init__(self, ctx: Context, stream: str, name: str) -> None:
        self._ctx = ctx
        self._consumer = PullConsumer(ctx, stream, name, self._demand, self._on_message)
        self._attached_to: Connection | None = None

    async def inherit(self, owner: str, roster: RosterCache, queue: StoreQueue) -> None:
        ctx = self._ctx
        while not ctx.lifecycle.draining:
            row = roster.roster.rows.get(owner)
            try:
                if roster.view().fresh and not (row and is_live(row)):
                    await self._empty(ctx.connections.connected(), queue)
            except CotalError as error:
                if jetstream.has_code(error, jetstream.CONSUMER_NOT_FOUND):
                    return
            await asyncio.sleep(_LOOK_EVERY)

    async def _empty(self, conn: Connection, queue: StoreQueue) -> None:
        consumer = self._consumer
        info = await consumer.read_info(conn)
        if info["num_waiting"]:
            return  # Its owner is reading after all, or another run of this name is.
        if conn is not self._attached_to:
            self._attached_to = conn
            consumer.attach(conn)
        await consumer.check(conn)
        is_inherited = await queue.inherit(consumer.name)
        unacknowledged = range(info["ack_floor"]["stream_seq"], info["delivered"]["stream_seq"] + 1)
        delivery = info["delivered"]["consumer_seq"]
        dm_durable.redeliver(conn, consumer.stream, consumer.name, unacknowledged, delivery, set())
        consumer.start()
        try:
            while info["num_pending"] or info["num_ack_pending"]:
                await asyncio.sleep(_BATCH_EVERY)
                info = await consumer.read_info(conn)
        finally:
            consumer.stop()
        if is_inherited:
            await jetstream.api(conn, subjects.consumer_delete(consumer.stream, consumer.name))

    def _demand(self) -> int:
        if self._ctx.lifecycle.draining:
            return 0
        return min(MAX_CLAIMED, self._consumer.capacity()) - len(self._consumer.leases.held)

    def _on_message(self, lease: Lease, subject: str, headers: bytes, body: bytes) -> None:
        try:
            sender = open_envelope("dm", subject, headers, body)["from"]["id"]
        except BadMessageError as error:
            self._consumer.leases.reject(lease, error)
        else:
            self._ctx.scope.spawn(self._send_on(lease, sender, body))

    async def _send_on(self, lease: Lease, sender: str, body: bytes) -> None:
        ctx = self._ctx
        subject = ctx.space.delivery_subject("dm", sender, ctx.identity.id)
        # With this id, the stream stores one copy however often the DM is sent on.
        header = id_header(f"sent-on-{lease.metadata.seq}")
        try:
            conn = ctx.connections.connected()
            if len(body) + len(header) > conn.max_payload:
                header = b""  # The inbox still drops a repeat, by the id in its envelope.
            await jetstream.store(conn, subject, body, header)
        except CotalError:
            self._consumer.leases.nak(lease, _LOOK_EVERY)
        else:
            self._consumer.leases.ack(lease)
        self._consumer.refresh()
