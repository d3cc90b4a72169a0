"""Sorts DMs: answers to their askers, replies to their turns, and the rest to the application."""

from __future__ import annotations

import asyncio
import contextlib
from functools import partial
from time import monotonic

from cotal_sync._engine.context import Context
from cotal_sync._engine.daemon import DaemonClient
from cotal_sync._engine.presence.agents import AgentTracker
from cotal_sync._engine.receiving.attempts import DeliveryAttempt, InboundMessage, PendingReceives
from cotal_sync._engine.receiving.consumer import Lease
from cotal_sync._engine.receiving.mailbox import Mailbox
from cotal_sync._engine.receiving.reply_queue import Dm, ReplyQueue, Sorting
from cotal_sync._engine.receiving.unread import DmDispatcher
from cotal_sync._engine.sending.asks import Ask, Asks, NeedsTurn, TakenTask
from cotal_sync._engine.sending.outbox import Outgoing
from cotal_sync._nats.connection import Connection
from cotal_sync._nats.jetstream import is_transient
from cotal_sync._nats.scope import Timer, with_timeout
from cotal_sync._rules import asking
from cotal_sync._rules.asking import Match, Sibling
from cotal_sync._rules.receiving import RecentIds
from cotal_sync._wire import extensions, jsontext, marks
from cotal_sync._wire.daemon import Notice, notice_in
from cotal_sync._wire.identity import shared_address
from cotal_sync._wire.jsontext import Json
from cotal_sync._wire.parts import read_text
from cotal_sync.errors import CotalError

_SPARE_FOR_ASKS = 16
_LATE_REPLY_WAIT = 60.0
_REPLY_WAIT = 1.5
_SLOW_ASK = 1.0
_LONGEST_CHECK = 30.0
_STOP_PATIENCE = 2.0
_DRAIN_STEP = 0.05
# A reply that has waited this long for a sibling with another store is better kept than jammed.
_FOREIGN_PATIENCE = 3600.0
# Seconds for which a DM with an unknown mark is offered to siblings that have other stores.
_UNKNOWN_MARK_WAIT = 120.0


class Inbox(DmDispatcher):
    """The dispatcher of DMs, which first takes out those that answer a question."""

    def __init__(
        self,
        ctx: Context,
        receives: PendingReceives,
        daemon: DaemonClient,
        agents: AgentTracker,
        mailbox: Mailbox,
    ) -> None:
        super().__init__(ctx, receives, mailbox)
        self._daemon = daemon
        self._agents = agents
        self.asks = Asks(ctx, agents, self._asks_changed, self.blocked_reason)
        self._questions = self.asks.questions
        self.asker = self._questions.asker
        self.shared_address = shared_address(ctx.identity, ctx.settings.name)
        self._chat_tag = asking.principal_tag(self.shared_address)
        self.reply_queue = ReplyQueue(agents, self._chat_tag)
        self.consumer.on_failure = self._fail_waiters
        self._check_every = _LONGEST_CHECK
        self._checkup = Timer(ctx.scope, self._check)
        self._asked_at = -_LATE_REPLY_WAIT
        self._replies_wanted_at = -_REPLY_WAIT
        self._conn: Connection | None = None
        self._counted_late = RecentIds()

    # Pulling.

    async def find(self, conn: Connection) -> Json:
        info = await super().find(conn)
        if threshold := info["config"].get("inactive_threshold"):
            self._check_every = min(_LONGEST_CHECK, threshold / 3e9)
        self._checkup.after(self._check_every)
        if self._conn not in (None, conn) and info["num_ack_pending"]:
            self._reclaim_lost(conn, info)
        self._conn = conn
        return info

    async def bind(self, conn: Connection, *, peer: bool) -> None:
        """A caller's private inbox is created only when it first asks or receives."""
        if self._ctx.identity.private and not (peer or self.durable.exists):
            await self.durable.note_start(conn)
            self.consumer.attach(conn)
        else:
            await self.consumer.bind(conn)

    def _reclaim_lost(self, conn: Connection, info: Json) -> None:
        """Ask again for what went down with the last connection, without the ack wait.

        In a shared inbox this can take a DM from a sibling, so it covers only possible answers.
        """
        last = info["delivered"]["stream_seq"]
        if self._ctx.identity.private:
            missed = self.durable.ack_floor.missed(last, info["delivered"]["consumer_seq"])
            self.reclaim(conn, missed, set())
        elif (ask := self.asks.oldest) or self._awaits_replies():
            after = ask.after_seq if ask else self.durable.ack_floor.last_seq
            first = max(after, info["ack_floor"]["stream_seq"]) + 1
            self.reclaim(conn, range(first, last + 1), self.unacknowledged())

    def demand(self) -> int:
        room = super().demand()
        # Answers sit behind whatever else is in the inbox, so an ask pulls past any backlog.
        if self._questions.open or self._awaits_replies():
            wanted = min(len(self._questions.open) + _SPARE_FOR_ASKS, 256)
            room = max(room, 256 if self.window.backlog > 256 else wanted)
        return min(room, self._room_in_window())

    def ask(self, message: Outgoing, context_id: str) -> None:
        self.asks.begin(message, context_id, self.durable.ack_floor.last_seq)

    def want_replies(self) -> None:
        """Keep pulling for a while, on behalf of a turn."""
        self._replies_wanted_at = monotonic()
        self.overflow.keep_polling()
        self.consumer.refresh()
        self._idle_check.at(self._replies_wanted_at + _REPLY_WAIT)

    def move_unread_to_store(self) -> None:
        """For a while, pull every DM, and move those that nothing here reads to the store."""
        self._crowded_at = monotonic()
        self._recall_unread()
        self.want_replies()

    def has_readers(self) -> bool:
        return super().has_readers() or bool(self._questions.open) or self._awaits_replies()

    def has_slow_ask(self) -> bool:
        ask = self.asks.oldest
        return ask is not None and monotonic() - ask.began >= _SLOW_ASK

    def unacknowledged(self) -> set[int]:
        """The sequences of the broker's DMs that this process holds, or has put off."""
        return self.known_not_replies()

    def _asks_changed(self) -> None:
        self._asked_at = monotonic()
        if self._questions.open:
            self._checkup.at(self._asked_at + _SLOW_ASK)
        self.consumer.refresh()

    def _awaits_replies(self) -> bool:
        now = monotonic()
        if now - self._replies_wanted_at < _REPLY_WAIT:
            return True
        return now - self._asked_at < _LATE_REPLY_WAIT and self._ctx.host.listens("late-reply")

    def _fail_waiters(self, error: CotalError) -> None:
        self.asks.fail_all(error)
        self._receives.fail_all(error)

    def _check(self) -> None:
        """Keep an open mesh's inbox from expiring, and learn how crowded the inbox is."""
        self._checkup.after(min(self._check_every, 2 if self._questions.open else _LONGEST_CHECK))
        if self.has_slow_ask():
            self.overflow.keep_polling()
        conn = self._ctx.connections.conn
        if conn and self.durable.exists and not (self._stopping or self.consumer.failure):
            if not self._ctx.authed:
                self.consumer.touch()
            conn.scope.spawn(self._check_consumer(conn))

    async def _check_consumer(self, conn: Connection) -> None:
        with contextlib.suppress(CotalError):
            await self.consumer.check(conn)
        if self.consumer.failure:
            self._ctx.warning(self.consumer.failure)
            self._fail_waiters(self.consumer.failure)

    async def drain(self) -> None:
        """Before a stop, feed the handler the DMs stored so far, if no successor would get them."""
        conn = self._ctx.connections.conn
        if self._has_successor() or not (self.pool and conn):
            return
        answered_by = monotonic() + _STOP_PATIENCE
        info = await with_timeout(_STOP_PATIENCE, self.consumer.check(conn), "reading the inbox")
        # In a cluster the inbox can be behind the stream, so its own count is the second choice.
        last = None
        with contextlib.suppress(CotalError):
            reading = self.durable.last_dm_seq(conn, info)
            last = await with_timeout(answered_by - monotonic(), reading, "reading the DM stream")
        while _has_undelivered(info, last):
            await asyncio.sleep(_DRAIN_STEP)
            try:
                info = await self.consumer.check(conn)
            except CotalError as error:
                if conn.closed or not is_transient(error):
                    raise
        await conn.flush()  # The last copies may still be on their way.
        while self.overflow.waiting:
            await asyncio.sleep(_DRAIN_STEP)

    # Sorting.

    def _route(self, inbound: InboundMessage) -> None:
        if self._ctx.authed and notice_in(inbound.envelope):
            self._ctx.scope.spawn(self._route_notice(inbound))
        elif self._ctx.authed and extensions.is_barrier(inbound.envelope):
            self._done(inbound)
        else:
            self._route_dm(inbound)

    def _route_dm(self, inbound: InboundMessage) -> None:
        envelope = inbound.envelope
        sender = envelope["from"]["id"]
        is_tied = "contextId" in envelope or "replyTo" in envelope
        match = self._questions.match(envelope) if is_tied else Match.ORDINARY
        if not is_tied and (self._questions.open or self._awaits_replies()):
            self._agents.note_untied(sender)
        if inbound.frame and marks.may_be_in(inbound.frame[1]) and marks.find(envelope):
            # A mark outranks a tie. But an ask's own Python peer may only be quoting one.
            if isinstance(match, Ask) and not self._agents.is_agent(sender):
                self._answer(match, inbound)
            else:
                self._sort(inbound, Match.ORDINARY if isinstance(match, Ask) else match)
        elif isinstance(match, Ask):
            self._answer(match, inbound)
        elif match is Match.ORDINARY and self.reply_queue.may_be_reply(envelope):
            self._sort(inbound, match)
        else:
            self._route_unasked(inbound, match)

    def _route_unasked(self, inbound: InboundMessage, match: Match | Sibling) -> None:
        if match is Match.ORDINARY:
            self._dispatch(inbound)
        elif extensions.find_part(inbound.envelope, extensions.PROGRESS):
            self._done(inbound)  # An ask passes over progress, whichever process made it.
        elif isinstance(match, Sibling):
            self._leave_to_sibling(inbound, match)
        else:
            self._late(inbound)

    def _answer(self, ask: Ask, inbound: InboundMessage) -> None:
        if extensions.find_part(inbound.envelope, extensions.PROGRESS):
            self._done(inbound)
            return
        self.asks.end(ask)
        sender = inbound.envelope["from"]["id"]
        if self._agents.is_agent(sender):
            assert inbound.lease
            question = jsontext.load_object(ask.message.body)
            ask.caller.fail(NeedsTurn(TakenTask(question, sender, inbound.lease.metadata.seq)))
            self._done(inbound)  # The turn asks the agent for its whole answer again.
        elif self._settle_ask(ask, inbound):
            self._done(inbound)
        else:
            self._late(inbound)

    def _settle_ask(self, ask: Ask, inbound: InboundMessage) -> bool:
        if error := extensions.remote_error(inbound.envelope):
            return ask.caller.fail(error)
        return ask.caller.succeed(self.settled_attempt(inbound))

    def _late(self, inbound: InboundMessage) -> None:
        if inbound.key not in self._counted_late:
            self._counted_late.add(inbound.key)
            self._ctx.counts["late_replies"] += 1
        if self.pool or self._receives.waiting or not self._ctx.host.listens("late-reply"):
            self._dispatch(inbound)
        else:
            self._done(inbound)
            self._ctx.host.emit("late-reply", self.settled_attempt(inbound))

    def _leave_to_sibling(self, inbound: InboundMessage, sibling: Sibling) -> None:
        lease = inbound.lease
        assert lease
        now = self.window.broker_time()
        age = self.window.age_of(lease)
        deliveries = lease.metadata.deliveries
        shares_store = sibling.asker[:4] == self.asker[:4]
        reserved_for = min(120, sibling.deadline / 1000 - now)
        if self._ctx.identity.private:
            self._done(inbound)  # The asker has the same actor, but an inbox and a copy of its own.
        elif not lease.reply or sibling.is_gone(now, age, deliveries):
            self._late(inbound)  # The store has kept it for the sibling for long enough.
        elif not shares_store:
            self._hand_back(inbound, asking.sibling_delay(age, deliveries))
        elif age > _SLOW_ASK and self._is_crowded():
            self._move(inbound, sibling, reserved_for)
        else:
            self._hand_back_uncounted(inbound, asking.sibling_delay(age, deliveries))

    def _sort(self, inbound: InboundMessage, match: Match | Sibling) -> None:
        assert inbound.lease
        metadata = inbound.lease.metadata
        dm = Dm(metadata.seq, inbound.envelope, metadata.deliveries)
        self.reply_queue.add(dm, partial(self._sorted, inbound, match))

    def _sorted(self, inbound: InboundMessage, match: Match | Sibling, outcome: Sorting) -> None:
        lease = inbound.lease
        assert lease
        age = self.window.age_of(lease)
        may_be_siblings = self._ctx.authed and bool(lease.reply) and age < _UNKNOWN_MARK_WAIT
        if outcome is Sorting.RECORDED:
            self._done(inbound)
        elif self._stopping:
            self._hand_back(inbound)
        elif outcome is Sorting.TRY_LATER:
            self._hand_back_uncounted(inbound, min(1.0, 0.1 * lease.metadata.deliveries))
        elif outcome is Sorting.FOREIGN:
            self._leave_to_other_store(inbound, lease)
        elif outcome is Sorting.UNKNOWN_MARK and may_be_siblings:
            self._hand_back(inbound, asking.sibling_delay(age, lease.metadata.deliveries))
        else:
            in_chat = asking.chat_scope(inbound.envelope, self._chat_tag) is not None
            is_late = in_chat and "replyTo" in inbound.envelope
            self._route_unasked(inbound, Match.LATE if is_late else match)
        self.consumer.refresh()

    def _leave_to_other_store(self, inbound: InboundMessage, lease: Lease) -> None:
        if not self._ctx.authed:
            self._done(inbound)  # Its asker reads it from the stream.
            return
        if not self._ctx.counts["foreign_replies"]:
            self._ctx.warn(
                "other-store",
                "a reply belongs to a process with this credential and another store, so it is "
                "handed back; give all of them one store, with store='postgresql://...'",
            )
        self._ctx.counts["foreign_replies"] += 1
        age = self.window.age_of(lease)
        if not lease.reply or (age > _FOREIGN_PATIENCE and self._is_crowded()):
            self._late(inbound)
        else:
            self._hand_back(inbound, asking.sibling_delay(age, lease.metadata.deliveries))

    async def _route_notice(self, inbound: InboundMessage) -> None:
        try:
            genuine = await self._daemon.is_holder(inbound.envelope["from"]["id"])
        except CotalError:
            self._hand_back(inbound, 1.0)
            return
        if genuine and (notice := notice_in(inbound.envelope)):
            self._done(inbound)
            text = read_text(inbound.envelope["parts"])
            self._ctx.host.emit("notice", Notice(notice[0], text, notice[1]))
        elif self._stopping:
            self._hand_back(inbound)
        else:
            self._route_dm(inbound)

    def settled_attempt(self, inbound: InboundMessage) -> DeliveryAttempt:
        """An attempt that needs no verdict. Any thread may call this."""
        attempt = DeliveryAttempt(inbound, self, None)
        attempt.settled = True
        return attempt


def _has_undelivered(info: Json, last_seq: int | None) -> bool:
    """Whether an inbox has yet to deliver a DM: its stream's last for it, if that is known."""
    if last_seq is None:
        return bool(info["num_pending"])
    return bool(info["delivered"]["stream_seq"] < last_seq)
