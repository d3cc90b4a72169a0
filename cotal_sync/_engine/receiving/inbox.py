"""The dispatcher of DMs, which carries out what ``_rules/inbox.py`` decides for each."""

from __future__ import annotations

import asyncio
import contextlib
import math
from functools import partial
from time import monotonic

from msgspec.structs import replace

from cotal_sync._engine.context import Context
from cotal_sync._engine.daemon import DaemonClient
from cotal_sync._engine.ports import MAX_QUEUED_BYTES
from cotal_sync._engine.presence.agents import AgentTracker
from cotal_sync._engine.receiving.attempts import DeliveryAttempt, InboundMessage, PendingReceives
from cotal_sync._engine.receiving.consumer import PullConsumer
from cotal_sync._engine.receiving.dispatcher import lease_of
from cotal_sync._engine.receiving.dm_durable import DmDurable
from cotal_sync._engine.receiving.durable import DurableDispatcher, row_of
from cotal_sync._engine.receiving.leases import MAX_UNACKNOWLEDGED, Lease
from cotal_sync._engine.receiving.reply_queue import Dm, ReplyQueue
from cotal_sync._engine.receiving.unread import RECORDED_WITHIN, OtherStores
from cotal_sync._engine.sending.asks import Ask, Asks, NeedsTurn, TakenTask
from cotal_sync._engine.sending.outbox import Outgoing
from cotal_sync._nats.connection import Connection
from cotal_sync._nats.jetstream import is_transient
from cotal_sync._nats.scope import Timer, best_effort, with_timeout
from cotal_sync._rules import asking
from cotal_sync._rules.asking import ORDINARY, Match, Sibling
from cotal_sync._rules.inbox import SLOW_ASK, Action, Facts, ReplyMatch, classify
from cotal_sync._rules.store_queue import INBOX, MAX_CLAIMED, QueueRequest, path_name
from cotal_sync._wire import extensions, jsontext, marks
from cotal_sync._wire.daemon import Notice, notice_in
from cotal_sync._wire.envelopes import open_envelope
from cotal_sync._wire.identity import shared_address
from cotal_sync._wire.jsontext import Json
from cotal_sync._wire.parts import read_text
from cotal_sync.errors import BadMessageError, CotalError

#: An inbox is crowded once its delayed or parked DMs are this share of the broker's limit on
#: unacknowledged DMs. After unread DMs have moved to the store, it stays so for these seconds.
_CROWDED = 0.4
_CROWDED_FOR = 60.0
#: The share that may be queued for a handler. An open ask pulls DMs even if the handler has no room
#: for them, and those beyond this share move to the store.
_QUEUED_SHARE = 0.7
#: How many DMs are claimed from the store at once for ``receive``, and may always be parked.
_STORED_AHEAD = 32
#: How many DMs to pull beyond one for each open ask, and the most that are pulled for asks.
_SPARE_FOR_ASKS = 16
_MOST_FOR_ASKS = 256
#: Seconds for which pulling goes on after the last ask, if there is a ``late-reply`` listener.
_LATE_REPLY_WAIT = 60.0
#: Seconds for which pulling goes on after ``want_replies``.
_REPLY_WAIT = 1.5
#: Seconds for which open pulls outlast the demand.
_LINGER = 0.05
#: Seconds for which a late answer waits for ``receive``, before it is left to a sibling.
_FOLLOW_UP_WAIT = 1.0
_STORE_POLL = 1.0
_DRAIN_TIMEOUT = 2.0
_DRAIN_STEP = 0.05


class Inbox(DurableDispatcher):
    """An endpoint's DMs: answers go to their asks, replies to their turns, the rest to readers.

    A *reader* is the DM handler, or a call of ``receive``.

    The base class checks each DM and drops repeats. ``_route`` finds out what the DM may answer,
    and ``_offer`` has ``classify`` choose an action, and carries that out.
    """

    kind = "dm"

    def __init__(
        self, ctx: Context, receives: PendingReceives, daemon: DaemonClient, agents: AgentTracker
    ) -> None:
        self.durable = DmDurable(ctx)
        stream, name = self.durable.stream, self.durable.name
        consumer = PullConsumer(ctx, stream, name, self._demand, self._unwrap, self._find, _LINGER)
        consumer.on_failure = self._fail_waiters
        self._is_shared = not ctx.identity.private
        super().__init__(ctx, receives, consumer, INBOX if self._is_shared else name, _STORE_POLL)
        self._daemon = daemon
        self._agents = agents
        self._handled = ctx.inbox_position.handled
        self.asks = Asks(ctx, agents, self._on_asks_changed, self._blocked_reason)
        self._questions = self.asks.questions
        self._own_id = own_id = ctx.identity.id
        self._own_subject = ctx.space.delivery_subject("dm", own_id, own_id)
        address = shared_address(ctx.identity, ctx.settings.name)
        self.reply_queue = ReplyQueue(agents, asking.principal_tag(address))
        #: DMs that wait here for a reader, oldest first.
        self.parked: dict[InboundMessage, None] = {}
        self.other_stores = OtherStores(ctx, consumer)
        self._crowded_at = self._replies_wanted_at = -math.inf
        self._found_on: Connection | None = None
        self._checkup = Timer(ctx.scope, self._check)
        self._idle_check = Timer(ctx.scope, consumer.refresh)
        self._unparking = Timer(ctx.scope, self.unpark)
        self.queue.size = ctx.inbox_position.moved
        self.queue.has_new = self._is_shared or self.queue.has_rows

    @property
    def _limit(self) -> int:
        """How many DMs may be unacknowledged."""
        return min(MAX_UNACKNOWLEDGED, self.window.limit)

    # Binding and pulling.

    async def bind(self, conn: Connection, *, peer: bool) -> None:
        """A caller's private inbox is created only when it first asks or receives."""
        if self._is_shared or peer or self.durable.exists:
            await self.consumer.bind(conn)
        else:
            await self.durable.note_start(conn)
            self.consumer.attach(conn)

    async def _find(self, conn: Connection) -> Json:
        info = await self.durable.find(conn)
        self._leases.floor = self.durable.ack_floor
        self._checkup.after(self.durable.check_every)
        if self._found_on not in (None, conn) and info["num_ack_pending"]:
            self._reclaim_lost(conn, info)
        self._found_on = conn
        return info

    def _reclaim_lost(self, conn: Connection, info: Json) -> None:
        """Nak the DMs that went down with the last connection, so that they skip the ack wait.

        In a shared inbox a nak may take a DM from a sibling, so only possible answers get one.
        """
        last = info["delivered"]["stream_seq"]
        if not self._is_shared:
            missed = self.durable.ack_floor.missed(last, info["delivered"]["consumer_seq"])
            self.durable.redeliver(conn, missed, self.unacknowledged())
        elif (ask := self.asks.oldest) or self._awaits_replies():
            after = ask.after_seq if ask else self.durable.ack_floor.last_seq
            first = max(after, info["ack_floor"]["stream_seq"]) + 1
            self.durable.redeliver(conn, range(first, last + 1), self.unacknowledged())

    def unacknowledged(self) -> set[int]:
        """The sequences of the broker's DMs that this process holds, or has nak'd with a delay."""
        leases = [lease for lease in self._leases.held if lease.reply and not lease.lost]
        return {lease.metadata.seq for lease in leases} | self._leases.still_delayed().keys()

    def _demand(self) -> int:
        room = self._room()
        if room > 0 and self.queue.has_new:  # The store's DMs are older, so they come first.
            self.queue.exchange_soon()
            room = 0
        # Answers sit behind whatever else is in the inbox, so an ask pulls past any backlog.
        if self._questions.open or self._awaits_replies():
            wanted = min(len(self._questions.open) + _SPARE_FOR_ASKS, _MOST_FOR_ASKS)
            room = max(room, _MOST_FOR_ASKS if self.window.backlog > _MOST_FOR_ASKS else wanted)
        return min(room, MAX_UNACKNOWLEDGED - len(self._leases.held))

    def _room(self) -> int:
        """How many more new DMs the readers could have."""
        if pool := self.pool:
            fits = pool.handler.threads + self.consumer.capacity()
            return min(pool.room(), fits - len(pool.attempts)) + len(self.queue.retries)
        return len(self._receives.waiting)

    def expect_answer(self, message: Outgoing, context_id: str) -> None:
        self.asks.add(message, context_id, self.durable.ack_floor.last_seq)

    def want_replies(self) -> None:
        """Keep pulling for a while, on behalf of a turn."""
        self._replies_wanted_at = monotonic()
        self.consumer.refresh()
        self._idle_check.at(self._replies_wanted_at + _REPLY_WAIT)

    def _on_asks_changed(self) -> None:
        if self._questions.open:
            self._checkup.after(SLOW_ASK)
        self.consumer.refresh()

    def _awaits_replies(self) -> bool:
        now = monotonic()
        if now - self._replies_wanted_at < _REPLY_WAIT:
            return True
        has_asked = now - self.asks.changed_at < _LATE_REPLY_WAIT
        return has_asked and self._ctx.host.listens("late-reply")

    def _has_slow_ask(self) -> bool:
        ask = self.asks.oldest
        return ask is not None and monotonic() - ask.began >= SLOW_ASK

    def _fail_waiters(self, error: CotalError) -> None:
        self.asks.fail_all(error)
        self._receives.fail_all(error)

    def _check(self) -> None:
        """Keep an open mesh's inbox from expiring, and learn how crowded the inbox is."""
        self._checkup.after(min(self.durable.check_every, 2 if self._questions.open else math.inf))
        self.queue.refresh()
        conn = self._ctx.connections.conn
        if conn and self.durable.exists and not (self._stopping or self.consumer.failure):
            if not self._ctx.authed:
                self.consumer.touch()
            conn.scope.spawn(self.consumer.check_and_report(conn))

    # Readers that come and go.

    def unpark(self) -> None:
        """Offer the parked DMs to a new reader, or hand them back if no reader is expected."""
        may_park = not self._is_shared or self._receives.polling
        while self.parked and (self.pool or self._receives.waiting or not may_park):
            inbound = next(iter(self.parked))
            del self.parked[inbound]
            self._offer(inbound)
            if inbound in self.parked:  # The receive() gave up just now, so restore the order.
                self.parked = {inbound: None} | self.parked
        if self.pool or self._receives.waiting:
            self.queue.refresh()
            self._recall_unread()
        if not self.pool:
            self._warn_of_unacknowledged()
        self.consumer.refresh()

    def keep_for_next_run(self) -> None:
        """Have a private inbox outlive this process, for the next run with its name."""
        self.durable.stays_for_next_run = True
        self._checkup.after(0)

    def release_handler(self) -> None:
        """Give the handler nothing more. Calls that are running go on."""
        pool, self.pool = self.pool, None
        if pool:
            pool.return_queued()

    # Classifying.

    def _unwrap(self, lease: Lease, subject: str, headers: bytes, body: bytes) -> None:
        """Pass a DM to ``on_message``, unwrapped if a sibling has returned it from its store."""
        if subject == self._own_subject:
            with contextlib.suppress(BadMessageError):
                envelope = open_envelope("dm", subject, headers, body)
                if probe := extensions.find_part(envelope, extensions.PROBE):
                    self.other_stores.suspect(probe.get("store"))
                elif returned := extensions.returned_dm(envelope):
                    self.other_stores.suspect(returned.store)
                    sender = returned.envelope["from"]["id"]
                    subject = self._ctx.space.delivery_subject("dm", sender, self._own_id)
                    body = returned.body
        self.on_message(lease, subject, headers, body)

    def _route(self, inbound: InboundMessage, *, may_be_notice: bool = True) -> None:
        """Find out whether a DM may be a notice, an ask's answer or a turn's reply, and decide."""
        envelope = inbound.envelope
        is_notice = may_be_notice and self._ctx.authed and notice_in(envelope) is not None
        sender = envelope["from"]["id"]
        is_tied = "contextId" in envelope or "replyTo" in envelope
        match = self._questions.match(envelope) if is_tied else ORDINARY
        if not is_tied and (self._questions.open or self._awaits_replies()):
            self._agents.note_untied(sender)
        if inbound.may_be_marked and marks.find(envelope):
            # A turn's mark in the text counts for more than replyTo or contextId. But when a Python
            # peer answers an open ask, a mark in its answer is only a quotation.
            may_be_reply = not isinstance(match, Ask) or self._agents.is_agent(sender)
        else:
            may_be_reply = match is ORDINARY and self.reply_queue.may_be_reply(envelope)
        self._offer(inbound, match, is_notice, may_be_reply)

    def _offer(
        self,
        inbound: InboundMessage,
        match: Ask | Match | Sibling = ORDINARY,
        is_notice: bool = False,
        may_be_reply: bool = False,
        reply_match: ReplyMatch | None = None,
    ) -> None:
        """Gather the facts about a DM, have ``classify`` choose an action, and carry that out."""
        queue, pool = self.queue, self.pool
        has_reader = pool is not None or bool(self._receives.waiting)
        # Before the store has been asked, it is not known to hold anything, or even to exist.
        is_behind = queue.has_new and queue.state is not None
        if pool and len(pool.attempts) > pool.handler.threads + _STORED_AHEAD:
            too_many = len(pool.attempts) > self._limit * _QUEUED_SHARE
            is_behind = is_behind or too_many or pool.bytes > MAX_QUEUED_BYTES
        is_own = inbound.envelope["from"]["id"] == self._own_id
        # In Facts, None stands for an open ask of this process.
        answers = None if isinstance(match, Ask) else match
        facts = Facts(answers, has_reader, is_behind, is_notice, may_be_reply, is_own, reply_match)
        is_simple = has_reader and not is_behind and match is ORDINARY and reply_match is None
        if not (is_simple or answers is None):
            self._add_details(facts, lease_of(inbound))
        action = classify(inbound.envelope, facts)
        if match is not ORDINARY and action in _FOR_APPLICATION:
            self.asks.count_late_reply(inbound.key)
        if action is not Action.DELIVER:
            self._carry_out(action, inbound, match)
        elif not self._give(inbound):  # The receive() gave up just now.
            self._offer(inbound)

    def _add_details(self, facts: Facts, lease: Lease) -> None:
        facts.is_authenticated = self._ctx.authed
        facts.is_from_broker = bool(lease.reply)
        facts.is_stopping = self._stopping
        facts.can_store = self._can_store(lease)
        facts.age = self.window.age_of(lease)
        facts.is_private = not self._is_shared
        facts.is_polling = self._receives.polling
        is_first_copy = facts.is_from_broker and lease.metadata.deliveries == 1
        facts.is_follow_up = facts.match is Match.LATE and is_first_copy
        facts.is_crowded = self._is_crowded()
        facts.listens_for_late = self._ctx.host.listens("late-reply")
        if isinstance(sibling := facts.match, Sibling):
            # A DM with no reply subject came from the store, which gives a sibling's answer to
            # other processes only once that sibling's ask has ended.
            now, deliveries = self.window.broker_time(), lease.metadata.deliveries
            facts.sibling_is_gone = not lease.reply or sibling.is_gone(now, facts.age, deliveries)
            facts.sibling_shares_store = sibling.asker[:4] == self._ctx.settings.store_fingerprint
            if self._is_shared and not facts.sibling_shares_store:
                self.other_stores.suspect(sibling.asker[:4], is_fingerprint=True)

    def _carry_out(
        self, action: Action, inbound: InboundMessage, match: Ask | Match | Sibling
    ) -> None:
        lease = lease_of(inbound)
        seq, deliveries = lease.metadata.seq, lease.metadata.deliveries
        if action is Action.ANSWER:
            assert isinstance(match, Ask)
            self._answer(match, inbound)
        elif action is Action.CHECK_NOTICE:
            self._ctx.scope.spawn(self._check_notice(inbound))
        elif action is Action.RECORD:
            dm = Dm(seq, inbound.envelope, deliveries)
            self.reply_queue.add(dm, partial(self._on_matched, inbound, match))
        elif action is Action.MATCH_LATER:
            self._pass_on(inbound, 0 if self._stopping else min(1.0, 0.1 * deliveries))
        elif action is Action.PASS_TO_OTHER_STORE:
            self._hand_back(inbound, asking.sibling_delay(self.window.age_of(lease), deliveries))
        elif action is Action.PASS_TO_SIBLING:
            self._pass_on(inbound, asking.sibling_delay(self.window.age_of(lease), deliveries))
        elif action is Action.DROP:
            self.complete(inbound)
        elif action is Action.EMIT_LATE:
            self.complete(inbound)
            self._ctx.host.emit("late-reply", self.settled_attempt(inbound))
        elif action is Action.STORE_FOR_SIBLING:
            assert isinstance(match, Sibling)
            ask_ends_in = match.deadline / 1000 - self.window.broker_time()
            self._store(inbound, match.asker, min(120, ask_ends_in))
        elif action is Action.PARK:
            self._park(inbound)
        elif action is Action.HAND_BACK:
            self._hand_back_unread(inbound, lease)
        else:
            self._store(inbound)

    def _on_matched(
        self, inbound: InboundMessage, match: Ask | Match | Sibling, reply_match: ReplyMatch
    ) -> None:
        """Decide again, now that the store has said whether a DM is a turn's reply."""
        scope = asking.chat_scope(inbound.envelope, self.reply_queue.chat_tag)
        if reply_match is ReplyMatch.FOREIGN and self._is_shared:
            self.other_stores.suspect(scope)
        if scope and "replyTo" in inbound.envelope:
            match = Match.LATE
        elif isinstance(match, Ask):
            match = ORDINARY
        self._offer(inbound, match, reply_match=reply_match)
        self.consumer.refresh()

    def _answer(self, ask: Ask, inbound: InboundMessage) -> None:
        self.asks.end(ask)
        sender = inbound.envelope["from"]["id"]
        if self._agents.is_agent(sender):
            # The ask goes on as a turn, which asks the agent for its whole answer again.
            question = jsontext.load_object(ask.message.body)
            ask.caller.fail(NeedsTurn(TakenTask(question, sender, lease_of(inbound).metadata.seq)))
            caller_has_it = True
        elif error := extensions.remote_error(inbound.envelope):
            caller_has_it = ask.caller.fail(error)
        else:
            caller_has_it = ask.caller.succeed(self.settled_attempt(inbound))
        if caller_has_it:
            self.complete(inbound)
        else:
            self._offer(inbound, Match.LATE)

    def settled_attempt(self, inbound: InboundMessage) -> DeliveryAttempt:
        """An attempt that needs no verdict. Any thread may call this."""
        return DeliveryAttempt(inbound, self, None, settled=True)

    async def _check_notice(self, inbound: InboundMessage) -> None:
        try:
            is_genuine = await self._daemon.is_holder(inbound.envelope["from"]["id"])
        except CotalError:
            self._hand_back(inbound, 1.0)
            return
        if is_genuine and (notice := notice_in(inbound.envelope)):
            self.complete(inbound)
            text = read_text(inbound.envelope["parts"])
            self._ctx.host.emit("notice", Notice(notice[0], text, notice[1]))
        elif self._stopping:
            self._hand_back(inbound)
        else:
            self._route(inbound, may_be_notice=False)

    # DMs that have no reader here.

    def _park(self, inbound: InboundMessage) -> None:
        self.parked[inbound] = None
        if self._is_shared and not self._receives.polling:
            self._unparking.after(_FOLLOW_UP_WAIT)
        fits = max(_STORED_AHEAD, self.consumer.capacity())
        if len(self.parked) > min(fits, self._limit * _CROWDED):
            for oldest in [each for each in self.parked if self._can_store(lease_of(each))]:
                del self.parked[oldest]
                self._store(oldest)

    def _pass_on(self, inbound: InboundMessage, delay: float) -> None:
        """Hand back a DM that an ask or a turn may be waiting for.

        It is left out of ``Leases.delayed``. ``ReplyReader._read_inbox`` assumes that the DMs
        listed there are not replies, and so does not wait for them.
        """
        self._hand_back(inbound, delay)
        self._leases.delayed.pop(lease_of(inbound).metadata.seq, None)

    def _hand_back_unread(self, inbound: InboundMessage, lease: Lease) -> None:
        if not lease.reply:
            self._hand_back(inbound)
        elif lease.metadata.deliveries <= 2 and self._demand() <= 0:
            # With no delay the DM keeps its place, for a receive() that may be about to come.
            self.consumer.cancel()
            self._hand_back(inbound)
        else:
            delay = asking.unread_delay(self.window.age_of(lease), len(self._leases.delayed))
            self._hand_back(inbound, delay)
            self._leases.delayed[lease.metadata.seq] = monotonic() + delay, True

    def _recall_unread(self) -> None:
        """Cut short the delay of the DMs that were handed back for want of a reader."""
        conn = self._ctx.connections.conn
        if not (self._leases.delayed and conn):
            return
        for seq, (_, is_unread) in sorted(self._leases.still_delayed().items()):
            if is_unread:
                del self._leases.delayed[seq]
                self.durable.redeliver(conn, range(seq, seq + 1), set())

    # The store's queue.

    def _is_crowded(self) -> bool:
        """Whether unacknowledged DMs may soon reach the broker's limit, and so block answers."""
        if monotonic() - self._crowded_at < _CROWDED_FOR:
            return True
        threshold = self._limit * _CROWDED
        if len(self._leases.delayed) >= threshold:
            return len(self._leases.still_delayed()) >= threshold
        return self.window.unacknowledged >= self._limit * _QUEUED_SHARE

    def _can_store(self, lease: Lease) -> bool:
        return bool(lease.reply) and self.queue.available and not self._stopping

    def _store(self, inbound: InboundMessage, asker: str | None = None, due_in: float = 0) -> None:
        if not (self.pool or self._receives.polling):
            if monotonic() - self._crowded_at >= _CROWDED_FOR:
                self._ctx.warn(
                    "inbox-crowded",
                    "nobody is reading this inbox's DMs, so they are moving to the store; start a "
                    "DM handler, or call receive()",
                )
                self._recall_unread()
            self._crowded_at = monotonic()
        self.queue.put(row_of(inbound, asker=asker), due_in, partial(self._on_stored, inbound))

    def _on_stored(self, inbound: InboundMessage, committed: bool) -> None:
        if committed:
            self._on_moved(inbound)
        elif self._open.get(inbound.key) is inbound:
            self._route(inbound)

    def move_unread_to_store(self) -> None:
        """For a while, pull every DM, and move those that nothing here reads to the store."""
        self._crowded_at = monotonic()
        self._recall_unread()
        self.want_replies()

    def _to_claim(self) -> QueueRequest | None:
        queue = self.queue
        if not (self._is_shared or queue.has_rows):
            return None
        if self._stopping:
            # Nobody else will retry a private inbox's DMs, so they are claimed for the failed list.
            request = QueueRequest(queue.name, room_for_retries=MAX_CLAIMED, early=True)
            return None if self._is_shared else request
        room = retries = 0
        asker = self._questions.asker if self._is_shared and self._has_slow_ask() else None
        readers = [path_name(self._ctx.settings.store_fingerprint)]
        if self.pool:
            room, retries = self._room(), self._room_for_retries(self.pool)
            readers.append(INBOX)
        elif self._receives.polling:
            # One transaction for each receive() would be slow, so some DMs are claimed ahead.
            ahead = max(self._room(), _STORED_AHEAD) if self._receives.waiting else 0
            room, retries = ahead - len(self.parked), ahead - len(queue.retries)
            readers.append(INBOX)
        elif not asker:
            # With no reader, poll only just after an ask, and only until the store is found. That
            # records our fingerprint there, and finds any DMs that others have left.
            has_found_store = queue.state is not None and queue.state.scope is not None
            if has_found_store or monotonic() - self.asks.changed_at >= RECORDED_WITHIN:
                return None
        request = QueueRequest(queue.name, room=room, room_for_retries=retries, asker=asker)
        return replace(request, readers=readers) if self._is_shared else request

    def _on_committed(self) -> None:
        queue = self.queue
        self._ctx.inbox_position.moved = queue.size
        if self._is_shared and queue.has_new and not (self.pool or self._receives.polling):
            self.other_stores.start_returning()
        if self._has_slow_ask() and queue.available and self._is_crowded():
            self._recall_unread()  # The store may be working again.
        self.consumer.refresh()

    # Health.

    def _blocked_reason(self) -> str:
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

    def _warn_of_unacknowledged(self) -> None:
        half = self._limit // 2
        if len(self._open) >= half and sum(each.seen for each in self._open.values()) >= half:
            self._ctx.warn_sparingly(
                "inbox-crowded",
                f"{len(self._leases.held)} DMs have been received and not acknowledged, and at "
                f"{self._limit} the broker stops delivering; ack() each, or use it in a with block",
            )

    # Stopping.

    @property
    def unhandled(self) -> int:
        """How many of a private inbox's DMs are known to be waiting, apart from running ones."""
        stored = max(0, self.queue.size)
        if self.pool is None:
            return stored + len(self.parked)
        running = sum(not attempt.settled for attempt in self.pool.attempts)
        return stored + self.window.backlog + max(0, self.durable.ack_floor.unsettled - running)

    async def confirm_backlog(self) -> None:
        """Check the broker's count of waiting DMs, before a stop reports them as abandoned."""
        conn = self._ctx.connections.conn
        if conn and self.pool and self.window.backlog and not self._is_shared:
            info = await self.consumer.read_info(conn)
            if not await self.durable.has_undelivered(conn, info):
                self.window.backlog = 0

    async def drain(self) -> None:
        """Before a private inbox stops, give its handler the DMs that have been sent so far."""
        conn = self._ctx.connections.conn
        if self._is_shared or not (self.pool and conn):
            return
        answered_by = monotonic() + _DRAIN_TIMEOUT
        info = await with_timeout(_DRAIN_TIMEOUT, self.consumer.check(conn), "reading the inbox")
        # In a cluster the inbox can be behind the stream, so prefer the stream's count to its own.
        last = None
        with contextlib.suppress(CotalError):
            reading = self.durable.last_dm_seq(conn, info)
            last = await with_timeout(answered_by - monotonic(), reading, "reading the DM stream")
        while info["num_pending"] if last is None else info["delivered"]["stream_seq"] < last:
            await asyncio.sleep(_DRAIN_STEP)
            try:
                info = await self.consumer.check(conn)
            except CotalError as error:
                if conn.closed or not is_transient(error):
                    raise
        await conn.flush()  # The last copies may still be on their way.
        while self.queue.has_new:
            await asyncio.sleep(_DRAIN_STEP)

    def stop(self) -> None:
        self.consumer.stop_for_hand_back()
        super().stop()
        self._recall_unread()
        if self._to_claim():
            self.queue.exchange_soon()

    async def return_unread(self, deadline: float, *, keep: bool) -> None:
        await self.queue.flush(deadline)
        await best_effort(self.other_stores.stop(keep=keep), deadline)

    async def close_durable(self, conn: Connection, deadline: float) -> None:
        has_unhandled = bool(self.unhandled or (self.pool and self.pool.attempts))
        deleting = self.durable.delete_if_private(conn, has_unhandled=has_unhandled)
        await best_effort(deleting, deadline)


#: The actions by which a DM is meant for the application, at once or later.
_FOR_APPLICATION = (
    Action.DELIVER,
    Action.EMIT_LATE,
    Action.PARK,
    Action.HAND_BACK,
    Action.STORE,
)
