"""Sorts DMs: answers to their askers, notices to listeners, and the rest to the application."""

from __future__ import annotations

import asyncio
import contextlib
import time

from cotal_sync._mesh import provision
from cotal_sync._mesh.asks import Ask, Asks
from cotal_sync._mesh.context import Context, now_ms
from cotal_sync._mesh.daemon import Daemon
from cotal_sync._mesh.desk import DurableDesk
from cotal_sync._mesh.dm_durable import DmDurable
from cotal_sync._mesh.leases import Copy
from cotal_sync._mesh.offers import Item, Offer, Receivers
from cotal_sync._rules.asking import Match
from cotal_sync._rules.backoff import hand_back_delay, sibling_delay, sibling_is_gone
from cotal_sync._transport.connection import Connection
from cotal_sync._transport.scope import Alarm, within
from cotal_sync._wire.daemon import Notice, notice_in
from cotal_sync._wire.jsontext import Json
from cotal_sync._wire.parts import read_text
from cotal_sync.errors import CotalError

#: The broker's default limit on unacknowledged DMs, past which it delivers none.
_MAX_HELD = 1000
_SPARE_FOR_ASKS = 16
_LINGER = 0.05
_FOLLOW_UP_WAIT = 0.25
_LATE_REPLY_WAIT = 60.0
_LONGEST_CHECK = 30.0
_CHECK_SOON = 0.2
_STOP_PATIENCE = 2.0
_WORK_OFF_STEP = 0.05


class Inbox(DurableDesk):
    kind = "dm"

    def __init__(self, ctx: Context, receivers: Receivers, daemon: Daemon) -> None:
        self.durable = DmDurable(ctx)
        super().__init__(ctx, receivers, self.durable.stream, self.durable.name, _LINGER)
        self._daemon = daemon
        self.asks = Asks(ctx, self._asks_changed, self._hindrance)
        self._questions = self.asks.questions
        self.feed.on_failure = self._fail_waiters
        #: DMs that wait here for a handler or for ``receive``, oldest first.
        self.parked: dict[Item, None] = {}
        #: Late answers among them, which wait only briefly.
        self._follow_ups: list[Item] = []
        self._follow_up_wait = Alarm(ctx.scope, self._return_follow_ups)
        self._unacknowledged, self._limit, self._warned = 0, _MAX_HELD, False
        self._check_every = _LONGEST_CHECK
        self._checkup = Alarm(ctx.scope, self._check)
        self._asked_at = -_LATE_REPLY_WAIT
        self._behind = 0

    @property
    def unhandled(self) -> int:
        """The DMs known to be waiting, here or in the broker. Those in a handler are not."""
        if self.station is None:
            return len(self.parked)
        running = sum(not offer.settled for offer in self.station.offers)
        return self._behind + max(0, self.durable.frontier.unsettled - running)

    async def find(self, conn: Connection) -> Json:
        info = await self.durable.find(conn)
        config, self._behind = info["config"], info["num_pending"]
        self._limit = max(0, config.get("max_ack_pending", 0)) or _MAX_HELD
        self._note_unacknowledged(info["num_ack_pending"])
        if threshold := config.get("inactive_threshold"):
            self._check_every = min(_LONGEST_CHECK, threshold / 3e9)
        self._checkup.after(self._check_every)
        return info

    def demand(self) -> int:
        if self.station:
            handler = self.station.handler
            room = self.station.pace.window(handler.threads) - len(self.station.offers)
        else:
            room = len(self._receivers.waiting)
        # Answers sit behind whatever else is in the inbox, so an ask pulls past any backlog.
        if self._questions.open or self._awaits_late_reply():
            room = max(room, min(len(self._questions.open) + _SPARE_FOR_ASKS, 256))
        return min(room, _MAX_HELD - len(self._leases.held))

    def on_copy(self, copy: Copy, subject: str, headers: bytes, body: bytes) -> None:
        self._behind = copy.stamp.pending
        self.durable.frontier.delivered(copy.stamp.seq, copy.stamp.delivery)
        super().on_copy(copy, subject, headers, body)

    def unpark(self) -> None:
        """Offer the parked DMs to whoever has turned up, or hand them back if nobody will."""
        while self.parked and (self.station or self._receivers.waiting or not self._may_park()):
            item = next(iter(self.parked))
            del self.parked[item]
            self._surface(item)
            if item in self.parked:  # The receiver gave up just now, so restore the order.
                self.parked = {item: None} | self.parked
        if len(self._leases.held) >= self._limit // 2 and not self._warned:
            self._checkup.after(_CHECK_SOON)
        self.feed.refresh()

    async def work_off(self) -> None:
        """Before a stop, feed the handler the DMs stored so far, if no successor would get them."""
        conn = self._ctx.link.conn
        if self._has_successor() or not (self.station and conn):
            return
        info = await within(_STOP_PATIENCE, self.feed.check(conn), "reading the inbox")
        if info["num_pending"]:
            last = (await provision.stream_info(conn, self.feed.stream))["state"]["last_seq"]
            while info["num_pending"] and info["delivered"]["stream_seq"] < last:
                await asyncio.sleep(_WORK_OFF_STEP)
                info = await self.feed.check(conn)
        await conn.flush()  # The last copies may still be on their way.

    def stop(self) -> None:
        super().stop()
        self._return_follow_ups()

    def _settled(self, copy: Copy) -> None:
        self.durable.frontier.settled(copy.stamp.seq)

    def _has_successor(self) -> bool:
        return not self._ctx.identity.private

    def _route(self, item: Item) -> None:
        if self._ctx.authed and notice_in(item.envelope):
            self._ctx.scope.spawn(self._route_notice(item))
        else:
            self._route_dm(item)

    def _route_dm(self, item: Item) -> None:
        envelope = item.envelope
        if "contextId" not in envelope and "replyTo" not in envelope:
            self._surface(item)
            return
        match = self._questions.match(envelope, now_ms())
        if isinstance(match, Ask):
            self._answer(match, item)
        elif match is Match.LATE:
            self._late(item)
        elif match is Match.ORDINARY:
            self._surface(item)
        elif self._ctx.identity.private:
            self._done(item)  # The asker has the same actor, but an inbox and a copy of its own.
        elif sibling_is_gone(*_age_and_count(item)):
            self._late(item)
        else:
            self._hand_back(item, sibling_delay(*_age_and_count(item)))

    def _answer(self, ask: Ask, item: Item) -> None:
        self.asks.end(ask)
        if ask.caller.succeed(_settled_offer(item, self)):
            self._done(item)
        else:
            self._late(item)

    def _late(self, item: Item) -> None:
        if self.station or self._receivers.waiting:
            self._surface(item)
        elif self._questions.open or self._ctx.host.listens("late-reply"):
            self._done(item)
            self._ctx.counts["late_replies"] += 1
            self._ctx.host.emit("late-reply", _settled_offer(item, self))
        else:
            # It came on a pull that outlived its ask. A receive() may be about to want it, and
            # once it is handed back, whatever follows it can overtake it.
            self.parked[item] = None
            self._follow_ups.append(item)
            self._follow_up_wait.after(_FOLLOW_UP_WAIT)

    def _return_follow_ups(self) -> None:
        items, self._follow_ups = self._follow_ups, []
        for item in items:
            if item in self.parked:
                del self.parked[item]
                self._hand_back(item)

    async def _route_notice(self, item: Item) -> None:
        try:
            genuine = await self._daemon.is_holder(item.envelope["from"]["id"])
        except CotalError:
            self._hand_back(item, 1.0)
            return
        if genuine and (notice := notice_in(item.envelope)):
            self._done(item)
            text = read_text(item.envelope["parts"])
            self._ctx.host.emit("notice", Notice(notice[0], text, notice[1]))
        elif self._stopping:
            self._hand_back(item)
        else:
            self._route_dm(item)

    def _may_park(self) -> bool:
        """Holding a DM here keeps it in order, but keeps it from any sibling that could take it."""
        return self._ctx.identity.private or self._receivers.polling

    def _unclaimed(self, item: Item) -> None:
        self._checkup.after(_CHECK_SOON)
        if self._may_park():
            self.parked[item] = None
        elif self.demand() > 0:
            self._hand_back(item, hand_back_delay(_age_and_count(item)[0]))
        else:
            self.feed.cancel()
            self._hand_back(item)

    def _asks_changed(self) -> None:
        self._asked_at = now = time.monotonic()
        if self._questions.open:
            self._checkup.at(now + 1)
        self.feed.refresh()

    def _awaits_late_reply(self) -> bool:
        recent = time.monotonic() - self._asked_at < _LATE_REPLY_WAIT
        return recent and self._ctx.host.listens("late-reply")

    def _fail_waiters(self, error: CotalError) -> None:
        self.asks.fail_all(error)
        self._receivers.fail_all(error)

    def _check(self) -> None:
        """Keep an open mesh's inbox from expiring, and learn how crowded the inbox is."""
        self._checkup.after(min(self._check_every, 2 if self._questions.open else _LONGEST_CHECK))
        if (conn := self._ctx.link.conn) and not (self._stopping or self.feed.failure):
            if not self._ctx.authed:
                self.feed.touch()
            conn.scope.spawn(self._check_consumer(conn))

    async def _check_consumer(self, conn: Connection) -> None:
        with contextlib.suppress(CotalError):
            await self.feed.check(conn)
        if self.feed.failure:
            self._ctx.warning(self.feed.failure)
            self._fail_waiters(self.feed.failure)

    def _note_unacknowledged(self, count: int) -> None:
        self._unacknowledged = count
        streaming = self.station is not None and count <= self.station.pace.window(1) + 256
        if count >= self._limit // 2 and not (self._warned or streaming):
            self._warned = True
            self._ctx.warn(
                "inbox-crowded",
                f"{count} DMs are unacknowledged; at {self._limit} the broker stops delivering, "
                "answers included. Handle them with on_dm or receive()",
            )
        self._warned = self._warned and count >= self._limit // 4

    def _hindrance(self) -> str:
        if not self._ctx.link.conn:
            return str(self._ctx.link.not_connected())
        count = max(self._unacknowledged, len(self._leases.held))
        if count < min(self._limit, _MAX_HELD):
            return ""
        return (
            f"the inbox is blocked by {count} unacknowledged DMs, and delivers nothing more "
            "until they are handled, with on_dm or receive()"
        )


def _settled_offer(item: Item, desk: Inbox) -> Offer:
    offer = Offer(item, desk, None)
    offer.settled = True
    return offer


def _age_and_count(item: Item) -> tuple[float, int]:
    assert item.copy
    stamp = item.copy.stamp
    return time.time() - stamp.stored_ns / 1e9, stamp.deliveries
