"""Stores messages in order and once each, across reconnects, within their deadlines."""

from __future__ import annotations

import asyncio
import bisect
import contextlib
import copy
import hashlib
import itertools
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from operator import attrgetter
from time import monotonic

from msgspec import Struct

from cotal_sync._engine.connection import provision
from cotal_sync._engine.context import Context
from cotal_sync._engine.ports import Outcome
from cotal_sync._nats import jetstream
from cotal_sync._nats.connection import Connection, Response
from cotal_sync._nats.scope import Timer
from cotal_sync._wire.envelopes import Route, id_header, seal
from cotal_sync._wire.messages import Receipt
from cotal_sync._wire.streams import DUPLICATE_WINDOW
from cotal_sync.errors import (
    BrokerError,
    CotalError,
    CotalTimeoutError,
    MessageTooLargeError,
    NotConnectedError,
    NotSentError,
    OutcomeUnknownError,
    SendTimeoutError,
)
from cotal_sync.types import MessageKind

# A message that has been written cannot be withdrawn at its deadline, so the window of written
# but unconfirmed messages is limited.
_MAX_IN_FLIGHT = 1024
_MAX_IN_FLIGHT_BYTES = 8 * 1024 * 1024
# Pings, acks and heartbeats queue behind the window, so its size is adjusted to hold about this
# many seconds of data.
_QUEUE_TIME = 1.0
_FIRST_WINDOW = 64 * 1024
_RETRY_AFTER = 0.2
# A receipt is overdue after this long, and lost this long after the broker has read its message.
_RECEIPT_WAIT = 1.0
# JetStream refuses headers of 64 KiB, and a character can take four bytes.
_LONGEST_HEADER_ID = 16_000
_in_order = attrgetter("order")
#: Deadlines are checked no more often than this, however many there are.
SWEEP_STEP = 0.02


def too_large(size: int, limit: int) -> MessageTooLargeError:
    return MessageTooLargeError(
        f"the message is {size} bytes with its headers, and the broker's limit is {limit}; "
        "split it up, or store the content elsewhere and send its path or URL",
        size=size,
        limit=limit,
    )


def _headers(message_id: str) -> bytes:
    if len(message_id) > _LONGEST_HEADER_ID:
        return id_header(hashlib.sha256(message_id.encode()).hexdigest())
    return id_header(message_id)


class Outgoing(Struct, eq=False):
    """A message on its way out. Its ``body`` is a draft until the outbox has addressed it."""

    id: str
    route: Route
    mentions: tuple[str, ...]
    body: bytes
    deadline: float
    outcome: Outcome
    #: The id that it is sent from, if that is not the endpoint's own.
    sender: str = ""
    #: Whether it must wait until the roster says what kind of peer it is for.
    needs_roster: bool = False
    #: Whether its future has been cancelled or its ask has ended, so that it need not be written.
    is_unwanted: Callable[[], bool] = lambda: False
    #: The channel, role or peer id, once it is known.
    target: str = ""
    subject: str = ""
    order: int = 0
    written_at: float = 0.0
    #: The time of the first write that the broker may have stored, or shown to members.
    unsure_since: float | None = None

    def fail(self, error: CotalError) -> None:
        if self.unsure_since is not None:
            error = OutcomeUnknownError(
                f"message {self.id} was written but not confirmed, so it may have been stored "
                f"({error})",
                message_id=self.id,
            )
        self.outcome.fail(error)


class _Stall(Struct):
    """A stream that is not storing messages. They wait here, and do not hold up other streams."""

    why: CotalError
    waiting: list[Outgoing]


class Outbox:
    """The messages that are waiting to be written, or for the broker's receipt.

    For example, A and B are written and the connection drops. Both return to the queue, in order,
    and are written again with the same ids, so the broker stores each only once. If B's deadline
    passes first, B fails with ``OutcomeUnknownError``, since the broker may have stored it.
    """

    def __init__(self, ctx: Context) -> None:
        self._ctx = ctx
        self._sender = ctx.identity.id
        self._conn: Connection | None = None
        self._order = itertools.count()
        self._waiting: deque[Outgoing] = deque()
        self._in_flight: dict[Outgoing, tuple[Connection, str]] = {}
        self._in_flight_bytes = 0
        self._window = _FIRST_WINDOW
        self._stalls: dict[MessageKind, _Stall] = {}
        self._deadlines = Timer(ctx.scope, self._expire)
        self._retry = Timer(ctx.scope, self._probe_stalls)
        self._receipts = Timer(ctx.scope, self._check_receipts)
        self._searching: asyncio.Task[None] | None = None
        self._creating: asyncio.Task[None] | None = None

    @property
    def pending(self) -> int:
        stalled = sum(len(stall.waiting) for stall in self._stalls.values())
        return len(self._waiting) + len(self._in_flight) + stalled

    @property
    def in_flight(self) -> int:
        return len(self._in_flight)

    def attach(self, conn: Connection) -> None:
        self._conn = conn
        self._window = _FIRST_WINDOW
        conn.on_close(self.detach)
        for kind in list(self._stalls):
            self._end_stall(kind)
        self._write_waiting()

    def detach(self) -> None:
        self._conn = None

    def send(self, message: Outgoing, target: str) -> None:
        kind = message.route.kind
        message.target = target
        message.order = next(self._order)
        message.subject = self._ctx.space.delivery_subject(
            kind, message.sender or self._sender, target
        )
        message.body = seal(message.body, kind, target)
        self._deadlines.at(message.deadline)
        self._waiting.append(message)
        if self._conn is None:
            self._ctx.connections.need()
        self._write_waiting()

    def fail_all(self, error: CotalError) -> None:
        written = [self._stop_awaiting(message) for message in list(self._in_flight)]
        for message in written + self.take_unwritten(lambda _: True):
            message.fail(copy.copy(error))

    def overdue(self, kind: MessageKind | None = None) -> SendTimeoutError:
        connections = self._ctx.connections
        why: object = "the broker did not answer"
        if not connections.conn:
            why = connections.not_connected()
        elif kind in self._stalls:
            why = f"its stream is not storing messages ({self._stalls[kind].why})"
        return SendTimeoutError(f"the send timed out: {why}")

    # Writing.

    def _write_waiting(self) -> None:
        while (
            self._waiting
            and (conn := self._conn)
            and len(self._in_flight) < _MAX_IN_FLIGHT
            and (self._in_flight_bytes < self._window or self._only_stalled_in_flight())
        ):
            message = self._waiting.popleft()
            if self._stalls and (stall := self._stalls.get(message.route.kind)):
                bisect.insort(stall.waiting, message, key=_in_order)
            else:
                self._write(conn, message)

    def _only_stalled_in_flight(self) -> bool:
        """Whether only stalled streams fill the window. They must not block the other streams."""
        return all(message.route.kind in self._stalls for message in self._in_flight)

    def _write(self, conn: Connection, message: Outgoing) -> None:
        now = monotonic()
        headers = _headers(message.id)
        size = len(message.body)
        if size + len(headers) > conn.max_payload:
            message.fail(too_large(size + len(headers), conn.max_payload))
        elif now >= message.deadline:
            message.fail(self.overdue(message.route.kind))
        elif message.unsure_since and now - message.unsure_since > DUPLICATE_WINDOW - 5:
            message.fail(_past_duplicate_window())
        elif message.outcome.begin():
            message.written_at = now
            on_reply = partial(self._on_reply, message)
            reply = conn.send(message.subject, message.body, headers, on_reply)
            self._in_flight[message] = conn, reply
            self._in_flight_bytes += size
            self._receipts.at(now + _RECEIPT_WAIT)

    def _resize_window(self, answered: Outgoing) -> None:
        """Shrink the window after a slow receipt. Grow it after a quick one, if it was full."""
        size = len(answered.body)
        if monotonic() - answered.written_at > _QUEUE_TIME:
            self._window = max(self._window - size, min(self._window, _FIRST_WINDOW // 4))
        elif self._in_flight_bytes + size >= self._window:
            self._window = min(self._window + size, _MAX_IN_FLIGHT_BYTES)

    # Receipts.

    def _on_reply(self, message: Outgoing, reply: Response | CotalError) -> None:
        if isinstance(reply, NotConnectedError):
            self._requeue(self._stop_awaiting(message))
            return
        del self._in_flight[message]
        self._in_flight_bytes -= len(message.body)
        if isinstance(reply, CotalError):
            message.fail(reply)
        else:
            self._read_receipt(message, reply)
        if self._waiting:
            self._write_waiting()

    def _read_receipt(self, message: Outgoing, reply: Response) -> None:
        try:
            ack = jetstream.read_answer(message.subject, reply)
            receipt = Receipt(message.id, ack["seq"], "duplicate" in ack, message.body)
        except (BrokerError, KeyError) as error:
            self._on_refusal(message, error)
            return
        if self._waiting:
            self._resize_window(message)
        kind = message.route.kind
        if kind in self._stalls and not any(self._in_flight_to(kind)):
            self._end_stall(kind)
        self._ctx.counts["sent"] += 1
        message.outcome.succeed(receipt)

    def _on_refusal(self, message: Outgoing, error: BrokerError | KeyError) -> None:
        if isinstance(error, KeyError) or error.err_code is None:
            message.unsure_since = message.unsure_since or message.written_at
            message.fail(BrokerError("something other than JetStream answered"))
            return
        # Live members get a post straight from the broker, even if the stream refuses to store it.
        shown = message.route.kind == "channel" and error.err_code != jetstream.NO_RESPONDERS
        if jetstream.is_transient(error):
            if shown or error.err_code == jetstream.DUPLICATE_IN_PROGRESS:
                message.unsure_since = message.unsure_since or message.written_at
            self._stall(message.route.kind, error)
            self._requeue(message)
        elif shown:
            message.outcome.fail(_shown_but_not_stored(message, error))
        else:
            message.fail(NotSentError(str(error)))

    def _stop_awaiting(self, message: Outgoing) -> Outgoing:
        """Stop waiting for a receipt. The broker may have stored the message all the same."""
        conn, reply = self._in_flight.pop(message)
        conn.forget(reply)
        self._in_flight_bytes -= len(message.body)
        message.unsure_since = message.unsure_since or message.written_at
        return message

    def _requeue(self, message: Outgoing) -> None:
        self._ctx.counts["resends"] += 1
        stall = self._stalls.get(message.route.kind)
        bisect.insort(stall.waiting if stall else self._waiting, message, key=_in_order)

    # Messages that are lost inside a cluster, where no answer comes and the connection lives on.

    def _check_receipts(self) -> None:
        conn = self._conn
        if not (conn and self._in_flight):
            return
        self._receipts.after(_RECEIPT_WAIT)
        oldest: dict[MessageKind, Outgoing] = {}
        for message in self._in_flight:
            oldest.setdefault(message.route.kind, message)
        written_by = monotonic() - _RECEIPT_WAIT
        overdue = {m: self._in_flight[m] for m in oldest.values() if m.written_at <= written_by}
        if overdue and (self._searching is None or self._searching.done()):
            self._searching = conn.scope.task(self._repeat_if_lost(conn, overdue))

    async def _repeat_if_lost(
        self, conn: Connection, overdue: dict[Outgoing, tuple[Connection, str]]
    ) -> None:
        # On a slow link a receipt is only late. The first pong shows that the broker has read the
        # message, and the second that no receipt for it is still on its way.
        await conn.flush()
        await asyncio.sleep(_RECEIPT_WAIT)
        await conn.flush()
        for message, attempt in overdue.items():
            if conn is self._conn and self._in_flight.get(message) == attempt:
                self._repeat(conn, message, attempt[1])
        self._write_waiting()

    def _repeat(self, conn: Connection, oldest: Outgoing, reply: str) -> None:
        """Write a message again with the same reply subject, so that a late receipt counts."""
        kind = oldest.route.kind
        self._stall(kind, CotalTimeoutError("the stream did not answer; it may have no leader"))
        for message in set(self._in_flight_to(kind)) - {oldest}:
            self._requeue(self._stop_awaiting(message))
        oldest.unsure_since = oldest.unsure_since or oldest.written_at
        if monotonic() - oldest.unsure_since > DUPLICATE_WINDOW - 5:
            self._stop_awaiting(oldest).fail(_past_duplicate_window())
        else:
            self._ctx.counts["resends"] += 1
            conn.publish(oldest.subject, oldest.body, reply, _headers(oldest.id))

    # Stalled streams.

    def _stall(self, kind: MessageKind, why: CotalError) -> None:
        """Hold back a stream's messages until the stream stores one again.

        For example, the DM stream loses its leader, and refuses DMs A and B. Both wait in the
        stall, and so does a later DM C, while posts go on. Every ``_RETRY_AFTER`` seconds A is
        written alone. When A is stored the stall ends, and B and C are written in order.
        """
        if kind not in self._stalls:
            self._stalls[kind] = _Stall(why, [])
            if jetstream.has_code(why, jetstream.TOO_MANY_REQUESTS):
                self._window = max(1, self._in_flight_bytes // 2)
        self._stalls[kind].why = why
        self._retry.after(_RETRY_AFTER)
        may_be_missing = not isinstance(why, BrokerError) or why.err_code == jetstream.NO_RESPONDERS
        idle = self._creating is None or self._creating.done()
        if may_be_missing and idle and self._conn and not self._ctx.authed:
            self._creating = self._conn.scope.spawn(self._create_streams(self._conn))

    async def _create_streams(self, conn: Connection) -> None:
        with contextlib.suppress(CotalError):  # The message's own deadline reports the trouble.
            await provision.create_streams(self._ctx, conn)

    def _in_flight_to(self, kind: MessageKind) -> Iterator[Outgoing]:
        return (message for message in self._in_flight if message.route.kind == kind)

    def _probe_stalls(self) -> None:
        """Write each stalled stream's oldest message, once its written ones are all settled."""
        for kind, stall in list(self._stalls.items()):
            self._retry.after(_RETRY_AFTER)
            while self._conn and kind in self._stalls and not any(self._in_flight_to(kind)):
                if stall.waiting:
                    self._write(self._conn, stall.waiting.pop(0))
                else:
                    del self._stalls[kind]

    def _end_stall(self, kind: MessageKind) -> None:
        stalled = self._stalls.pop(kind).waiting
        self._waiting = deque(sorted((*stalled, *self._waiting), key=_in_order))

    # Deadlines.

    def _expire(self) -> None:
        now = monotonic()
        written = [self._stop_awaiting(m) for m in list(self._in_flight) if m.deadline <= now]
        for message in written + self.take_unwritten(lambda message: message.deadline <= now):
            message.fail(self.overdue(message.route.kind))
        self._write_waiting()
        if self.pending:
            stalled = [stall.waiting for stall in self._stalls.values()]
            messages = itertools.chain(self._in_flight, self._waiting, *stalled)
            self._deadlines.at(max(min(m.deadline for m in messages), now + SWEEP_STEP))

    def take_unwritten(self, is_taken: Callable[[Outgoing], bool]) -> list[Outgoing]:
        taken: list[Outgoing] = []
        for queue in (self._waiting, *(stall.waiting for stall in self._stalls.values())):
            messages = list(queue)
            queue.clear()
            for message in messages:
                (taken if is_taken(message) else queue).append(message)
        return taken


def _past_duplicate_window() -> NotSentError:
    return NotSentError("the broker would no longer recognise a repeat")


def _shown_but_not_stored(post: Outgoing, error: BrokerError) -> OutcomeUnknownError:
    return OutcomeUnknownError(
        f"the stream refused post {post.id}, but the channel's live members may have received it, "
        f"and would get it twice if it were sent again ({error})",
        message_id=post.id,
    )
