"""Gives DMs to the application, and keeps those that nobody reads from jamming the inbox.

The broker delivers nothing, answers included, once 1,000 DMs are unacknowledged. So a DM that
nobody here wants is parked or handed back only while there are few, and then moves to the store.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Mapping
from time import monotonic

from cotal_sync._engine.context import Context
from cotal_sync._engine.ports import MAX_QUEUED_BYTES
from cotal_sync._engine.receiving.attempts import InboundMessage, PendingReceives
from cotal_sync._engine.receiving.consumer import Lease
from cotal_sync._engine.receiving.dispatcher import DurableDispatcher
from cotal_sync._engine.receiving.dm_durable import DmDurable
from cotal_sync._engine.receiving.mailbox import Mailbox
from cotal_sync._engine.receiving.overflow import Overflow
from cotal_sync._nats.connection import Connection
from cotal_sync._nats.scope import Timer
from cotal_sync._rules.asking import Sibling, unread_delay
from cotal_sync._wire import jsontext
from cotal_sync._wire.jsontext import Json

#: The broker's default limit on unacknowledged DMs.
_WINDOW = 1000
#: The share of that limit at which an inbox is crowded, and for how long it then counts as such.
_CROWDED = 0.4
_CROWDED_FOR = 60.0
#: The share that may be queued for a handler. An ask pulls more than the handler asks for.
_QUEUED_SHARE = 0.7
_LINGER = 0.05
# A sibling that waits for a turn asks about the last few seconds only.
_HELD_MEMORY = 3.0
_STORED_AHEAD = 32


class DmDispatcher(DurableDispatcher):
    """The dispatcher of the DMs that answer no question."""

    kind = "dm"
    asker: str

    def __init__(self, ctx: Context, receives: PendingReceives, mailbox: Mailbox) -> None:
        self.durable = DmDurable(ctx)
        super().__init__(ctx, receives, self.durable.stream, self.durable.name, _LINGER)
        self._handled = ctx.inbox_position.handled
        # A credential's stored DMs stay its own when it is minted again, with another inbox.
        stored_as = "" if ctx.authed else self.durable.name
        self.overflow = Overflow(ctx, mailbox, self._leases, self, stored_as)
        #: DMs that wait here for a handler or for ``receive``, oldest first.
        self.parked: dict[InboundMessage, None] = {}
        #: For each sequence that was handed back with a delay: when it is due, and whether
        #: that was for want of a reader.
        self._delayed: dict[int, tuple[float, bool]] = {}
        self._crowded_at = -math.inf
        self._peers_asked: frozenset[str] = frozenset()
        self.held_elsewhere: Mapping[int, float] = {}
        #: While a turn is open: the latest sequences that we acknowledged, each with the time.
        self._acknowledged: deque[tuple[int, float]] = deque(maxlen=_WINDOW)
        self._idle_check = Timer(ctx.scope, self.consumer.refresh)

    @property
    def _limit(self) -> int:
        return min(_WINDOW, self.window.limit)

    @property
    def unhandled(self) -> int:
        """The DMs known to be waiting, anywhere. Those in a handler are not."""
        stored = max(0, self._ctx.inbox_position.moved)
        if self.pool is None:
            return stored + len(self.parked)
        running = sum(not attempt.settled for attempt in self.pool.attempts)
        return stored + self.window.backlog + max(0, self.durable.ack_floor.unsettled - running)

    def blocked_reason(self) -> str:
        """What is known to keep answers from arriving, if anything."""
        if not self._ctx.connections.conn:
            return str(self._ctx.connections.not_connected())
        count = max(self.window.unacknowledged, len(self._leases.held))
        if count < self._limit:
            return ""
        return (
            f"the inbox is blocked by {count} unacknowledged DMs, and delivers nothing more "
            "until they are handled, or a working store= takes them"
        )

    # Pulling.

    async def find(self, conn: Connection) -> Json:
        return await self.durable.find(conn)

    def demand(self) -> int:
        room = self._room()
        if room > 0 and self.overflow.waiting:
            # Those in the store are older, so they come first.
            self.overflow.exchange_soon()
            return 0
        return room

    def _room(self) -> int:
        if pool := self.pool:
            fits = pool.handler.threads + self.consumer.capacity()
            return min(pool.room(), fits - len(pool.attempts))
        return len(self._receives.waiting)

    def _room_in_window(self) -> int:
        return _WINDOW - len(self._leases.held)

    def on_message(self, lease: Lease, subject: str, headers: bytes, body: bytes) -> None:
        metadata = lease.metadata
        self.durable.ack_floor.delivered(metadata.seq, metadata.delivery)
        if self._delayed:
            self._delayed.pop(metadata.seq, None)
        super().on_message(lease, subject, headers, body)

    def reclaim(self, conn: Connection, seqs: range, known: set[int]) -> None:
        """Have the broker deliver these again now, apart from the ``known`` and our own."""
        held = {lease.metadata.seq for lease in self._leases.held}
        self.durable.redeliver(conn, seqs, known | held)

    def known_not_replies(self) -> set[int]:
        """The sequences of the broker's DMs that this process holds or has put off."""
        leases = [lease for lease in self._leases.held if lease.reply and not lease.lost]
        return {lease.metadata.seq for lease in leases} | self._still_delayed().keys()

    # Dispatching.

    def unpark(self) -> None:
        """Offer the parked DMs to whoever has turned up, or hand them back if nobody will."""
        while self.parked and (self.pool or self._receives.waiting or not self._may_park()):
            inbound = next(iter(self.parked))
            del self.parked[inbound]
            self._dispatch(inbound)
            if inbound in self.parked:  # The receiver gave up just now, so restore the order.
                self.parked = {inbound: None} | self.parked
        if not self.pool and self._in_hand() >= self._limit // 2:
            self._warn_of_unacknowledged()
        if self.pool or self._receives.waiting:
            self.overflow.keep_polling()
            self._recall_unread()
        self.consumer.refresh()

    def release_handler(self) -> None:
        """Give the handler nothing more. Calls that are running go on."""
        pool = self.pool
        self.pool = None
        for attempt in pool.recall() if pool else ():
            self.take_back(attempt)

    def _dispatch(self, inbound: InboundMessage) -> None:
        pool = self.pool
        overloaded = False
        if pool and len(pool.attempts) > pool.handler.threads + _STORED_AHEAD:
            too_many = len(pool.attempts) > self._limit * _QUEUED_SHARE
            overloaded = too_many or pool.bytes > MAX_QUEUED_BYTES
        # Before the store has been asked, there is no reason to create it.
        behind_stored = self.overflow.waiting and self.overflow.news is not None
        if (overloaded or behind_stored) and self._may_move(inbound):
            self._move(inbound)
        else:
            super()._dispatch(inbound)

    def _may_park(self) -> bool:
        """Holding a DM here keeps it in order, but keeps it from any sibling that could take it."""
        return self._ctx.identity.private or self._receives.polling

    def _unclaimed(self, inbound: InboundMessage) -> None:
        lease = inbound.lease
        assert lease
        if self._may_park():
            self._park(inbound)
        elif not lease.reply:
            self._hand_back(inbound)
        elif self._is_crowded():
            self._move(inbound)
        elif lease.metadata.deliveries <= 2 and self.demand() <= 0:
            # A receive() may be about to want it, and would then still get it first.
            self.consumer.cancel()
            self._hand_back(inbound)
        else:
            delay = unread_delay(self.window.age_of(lease), len(self._delayed))
            self._hand_back(inbound, delay)
            self._delayed[lease.metadata.seq] = monotonic() + delay, True

    def _park(self, inbound: InboundMessage) -> None:
        self.parked[inbound] = None
        fits = max(_STORED_AHEAD, self.consumer.capacity())
        if len(self.parked) > min(fits, self._limit * _CROWDED):
            for oldest in [each for each in self.parked if self._may_move(each)]:
                del self.parked[oldest]
                self._move(oldest)

    def _release(self, inbound: InboundMessage, delay: float) -> None:
        super()._release(inbound, delay)
        if delay and inbound.lease and inbound.lease.reply:
            self._delayed[inbound.lease.metadata.seq] = monotonic() + delay, False
            if len(self._delayed) > 2 * _WINDOW:
                self._still_delayed()

    def _hand_back_uncounted(self, inbound: InboundMessage, delay: float) -> None:
        """Hand back a DM that may be a reply, or that a sibling may fetch before it is due."""
        assert inbound.lease
        self._hand_back(inbound, delay)
        self._delayed.pop(inbound.lease.metadata.seq, None)

    def _still_delayed(self) -> dict[int, tuple[float, bool]]:
        now = monotonic()
        self._delayed = {seq: entry for seq, entry in self._delayed.items() if entry[0] > now}
        return self._delayed

    def _recall_unread(self) -> None:
        """Cut short the delay of the DMs that we handed back for want of a reader."""
        conn = self._ctx.connections.conn
        if not (self._delayed and conn):
            return
        for seq, (_, unread) in sorted(self._still_delayed().items()):
            if unread:
                del self._delayed[seq]
                self.durable.redeliver(conn, range(seq, seq + 1), set())

    def stop(self) -> None:
        super().stop()
        self._recall_unread()

    def _settled(self, lease: Lease) -> None:
        self.durable.ack_floor.settled(lease.metadata.seq)
        if self._peers_asked and lease.reply:
            self._acknowledged.append((lease.metadata.seq, monotonic()))

    def _has_successor(self) -> bool:
        return not self._ctx.identity.private

    # The store.

    def _is_crowded(self) -> bool:
        if not self.overflow.available:
            return False
        if monotonic() - self._crowded_at < _CROWDED_FOR:
            return True
        threshold = self._limit * _CROWDED
        if len(self._delayed) >= threshold:
            return len(self._still_delayed()) >= threshold
        return self.window.unacknowledged >= self._limit * _QUEUED_SHARE

    def _may_move(self, inbound: InboundMessage) -> bool:
        in_broker = inbound.lease is not None and bool(inbound.lease.reply)
        return in_broker and self.overflow.available and not self._stopping

    def _move(
        self, inbound: InboundMessage, sibling: Sibling | None = None, reserved_for: float = 0
    ) -> None:
        if not (self.pool or self._receives.polling):
            if monotonic() - self._crowded_at >= _CROWDED_FOR:
                self._warn_of_crowding()
                self._recall_unread()
            self._crowded_at = monotonic()
        self.overflow.put(inbound, sibling, reserved_for)

    def _warn_of_crowding(self) -> None:
        self._ctx.warn(
            "inbox-crowded",
            "nobody is reading this inbox's DMs, so they are moving to the store; a DM handler or "
            "receive() with the same store= gets them from there",
        )

    def _in_hand(self) -> int:
        """The DMs that ``receive`` has given out, and that have had no verdict."""
        if len(self._open) < self._limit // 2:
            return 0
        return sum(inbound.seen for inbound in self._open.values())

    def _warn_of_unacknowledged(self) -> None:
        self._ctx.warn_sparingly(
            "inbox-crowded",
            f"{len(self._leases.held)} DMs have been received and not acknowledged, and at "
            f"{self._limit} the broker stops delivering; ack() each, or use it in a with block",
        )

    def room_for_stored(self) -> int:
        if self.pool or not self._receives.waiting:
            return self._room()
        # One transaction for each receive() would be slow.
        return max(self._room(), _STORED_AHEAD) - len(self.parked)

    def has_readers(self) -> bool:
        return bool(self.pool or self._receives.polling or self._leases.held)

    def has_slow_ask(self) -> bool:
        return False

    def recently_held(self) -> dict[int, float]:
        now = monotonic()
        acknowledged = {seq: at for seq, at in self._acknowledged if at > now - _HELD_MEMORY}
        return acknowledged | dict.fromkeys(self.known_not_replies(), now)

    def on_stored(self, lease: Lease, envelope: bytes) -> None:
        sender = jsontext.load_object(envelope)["from"]["id"]
        subject = self._ctx.space.delivery_subject("dm", sender, self._ctx.identity.id)
        super().on_message(lease, subject, b"", envelope)

    def on_moved(self, inbound: InboundMessage, *, committed: bool) -> None:
        if self._open.get(inbound.key) is not inbound:
            return  # A stop has handed it back. Dedupe deals with the copy in the store.
        assert inbound.lease
        if committed:
            del self._open[inbound.key]
            self._ack_lease(inbound.lease)
        else:
            self._route(inbound)

    def on_exchanged(self) -> None:
        if news := self.overflow.news:
            self._peers_asked = news.peers_asked
            self.held_elsewhere = news.held_elsewhere
        if self.has_slow_ask() and self._is_crowded():
            self._recall_unread()  # The store may be working again.
        self.consumer.refresh()
