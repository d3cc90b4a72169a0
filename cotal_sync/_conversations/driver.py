"""Moves turns on. Nothing runs in the background: any process that waits or polls does the work."""

from __future__ import annotations

import contextlib
import enum
import math
import os
import uuid
from collections.abc import Callable, Sequence
from functools import partial
from time import monotonic
from typing import NamedTuple, TypeVar

import attrs

from cotal_sync import _engine
from cotal_sync._conversations import records
from cotal_sync._conversations.sending import QuestionSender
from cotal_sync._conversations.session import TurnSession, look
from cotal_sync._engine import stopped_error
from cotal_sync._rules import agent_turns, asking, turn_ending
from cotal_sync._rules import turns as rules
from cotal_sync._rules.agents import AgentView, Explanation, explain_unsent, failure_in, is_agent
from cotal_sync._rules.roster import is_live
from cotal_sync._rules.turn_ending import Evidence
from cotal_sync._rules.turn_queue import plan_sends
from cotal_sync._rules.turns import TurnRecord
from cotal_sync._store import turns
from cotal_sync._store.store import Transaction
from cotal_sync._store.turns import ConversationKey
from cotal_sync._wire.envelopes import Route
from cotal_sync._wire.jsontext import Json, is_number
from cotal_sync.errors import (
    CotalError,
    CotalTimeoutError,
    NotSentError,
    StoreError,
)

T = TypeVar("T")

#: Seconds after which a question that was claimed and never confirmed is sent again.
_RESEND_AFTER = 3.0
#: How long one look waits for DMs that siblings hold: in a wait, and in a single poll.
_BRIEF = 0.25
_THOROUGH = 4.0
_WATCHED_EVERY = 30.0
_STATUS_WAIT = 1.0
_ANYBODY = "*.*"


class NewTurn(NamedTuple):
    """A question that is about to be queued."""

    key: ConversationKey
    #: The conversation's context, if this process knows it.
    context_id: str | None
    route: Route
    content: str
    custom_end: bool
    #: Whether it is wanted only until the deadline of the call that makes it.
    is_ask: bool


class _Need(enum.Enum):
    """What a turn needs from the broker before it can move on."""

    #: Its question must be sent again.
    RESEND = enum.auto()
    #: It would end, if a barrier showed that the inbox has no more replies.
    BARRIER = enum.auto()


class TurnDriver:
    """The work on turns that one session does for its callers, on their threads."""

    def __init__(self, session: TurnSession) -> None:
        self._session = session
        self._store = session.store
        self._engine = session.engine
        self._sender = QuestionSender(session)

    def connect(self, deadline: float) -> None:
        """An open mesh is known by its DM stream, so the store is used only once connected."""
        if not self._engine.has_connected:
            self._session.call("connecting", self._engine.connect, deadline)

    # Reading.

    def find(self, key: ConversationKey, context_id: str | None) -> list[TurnRecord]:
        """A conversation's turns, oldest first."""
        if (key.name is None and context_id is None) or not self._store.exists():
            return []
        with self._store.transaction(write=False) as tx:
            if key.name is not None:
                context_id = turns.find_conversation(tx, key)
            return turns.of_conversation(tx, context_id) if context_id else []

    def load(self, turn_id: str, after: int = 0) -> tuple[TurnRecord, list[tuple[int, Json]]]:
        """A turn, and its replies after a sequence."""
        with self._store.transaction(write=False) as tx:
            turn = records.get(tx, turn_id)
            return turn, turns.replies_of(tx, turn, after)

    def question_of(self, turn: TurnRecord) -> bytes:
        """The question's envelope, without its destination."""
        return self._sender.question_of(turn)

    def explain(self, turn: TurnRecord, asked_at: float) -> Explanation:
        why = self._session.read(partial(self._engine.explain, turn.peer, turn.role, asked_at))
        return explain_unsent(why) if turn.state == "queued" else why

    # Changing.

    def start(self, new: NewTurn, deadline: float) -> TurnRecord:
        """Commit a question to the store, and send it if its peer is free."""
        route = new.route
        role = route.target if route.kind == "anycast" else None
        peer = None if role else route.target
        content = self._session.with_trace(new.content)
        self._engine.check_size(len(content))
        if route.by_name:
            work = partial(self._engine.resolve_name, route.target)
            peer = self._session.call(f"looking for {route.target!r}", work, deadline)
        sighting = look(self._session, peer, role, deadline)
        with self._store.transaction() as tx:
            turn = TurnRecord(str(uuid.uuid4()), self._context(tx, new), self._engine.turn_sender())
            turn.role = role
            turn.peer = peer
            turn.by_name = route.by_name
            row = sighting.view_of(peer).row
            turn.peer_name = (
                route.target if route.by_name else (row and row["card"]["name"]) or None
            )
            turn.to_agent = is_agent(row)
            turn.custom_end = new.custom_end
            turn.watched_at = tx.now
            if new.is_ask and deadline < math.inf:
                turn.wanted_until = tx.now + max(0, deadline - monotonic())
            turns.add(tx, turn, content)
            turns.expire(tx, self._session.settings.conversation_ttl)
            claimed = self._plan(tx, turn, sighting, save=True)
        self._sender.send_all(claimed, deadline, own=turn.id)
        return turn

    def change(self, turn_id: str, change: Callable[[TurnRecord, float], T]) -> T:
        """Apply a function of a turn and the store's time. It writes only if the turn changes."""
        return records.change(self._store, turn_id, lambda turn, tx: change(turn, tx.now))

    def watch(self, turn_id: str, *, with_until: bool) -> None:
        """Note that somebody is waiting for a turn."""

        def resume(turn: TurnRecord, now: float) -> None:
            turn.given_up = False
            if turn.phase == "paused":
                turn.phase = "waiting"
                turn.wanted_until = None
            if with_until and now - turn.watched_at > _WATCHED_EVERY:
                turn.watched_at = now

        self.change(turn_id, resume)

    def give_up(self, turn_id: str) -> None:
        """Note that an ask has timed out. A question that has not gone waits for a new wait."""

        def pause(turn: TurnRecord, now: float) -> None:
            turn.given_up = not turn.finished
            if turn.phase == "waiting":
                turn.phase = "paused"

        self.change(turn_id, pause)

    # Moving on.

    def step(self, turn: TurnRecord, deadline: float, *, thorough: bool) -> None:
        """Fetch replies, end what has ended, and send what can go, for a turn and its queue."""
        self._check_running()
        if turn.phase == "closed":
            return
        sighting = look(
            self._session, turn.peer, turn.role if turn.peer is None else None, deadline
        )
        is_sent = turn.phase in ("sending", "open")
        with self._store.transaction(write=False) as tx:
            moving = [turn] if is_sent else _turns_ahead(tx, [turn], sighting)
            contended = turns.is_any_waiting(tx, sighting.views, sighting.roles)
        for other in moving:
            self._advance(other, sighting, deadline, contended=contended, thorough=thorough)
            if other.untaken and not is_sent and other.role not in sighting.worker_roles:
                self._advance_untaken(other, sighting, deadline)
        if contended or turn.phase == "waiting" or turn.role:
            self._send_next(turn, deadline)

    def events(self) -> int:
        """A count that changes when anything happens here that may move a turn on."""
        return self._engine.turn_events

    def pause(self, events: int, seconds: float) -> None:
        """Wait for the count of events to change, or for some seconds."""
        self._check_running()
        work = partial(self._engine.wait_for_turn_event, events, seconds)
        self._session.call("waiting for a reply", work, monotonic() + seconds + 1)

    def _check_running(self) -> None:
        if self._session.lifecycle.stop_requested:
            raise stopped_error()

    def _advance(
        self,
        turn: TurnRecord,
        sighting: _engine.Sighting,
        deadline: float,
        *,
        contended: bool,
        thorough: bool,
    ) -> None:
        if self._is_from_lost_stream(turn):
            self.change(turn.id, lambda current, now: rules.close_failed(current, "stream lost"))
            return
        if turn.phase == "sending" and not self._engine.credential:
            turn = self._sender.search_for_question(turn, deadline)
        reader = self._session.reader_of(turn.sender["id"])
        if self._is_stranded(turn, reader):
            self.change(turn.id, turn_ending.note_stranded)
            return
        patience = _THOROUGH if thorough else _BRIEF
        evidence = Evidence(
            sighting.view_of(turn.peer),
            read_seq=self._fetch(turn, deadline, patience),
            now=0,  # The transaction that weighs it has the store's clock.
            contended=contended,
            presence_ttl=self._session.settings.presence_ttl,
            moved_on_ts=self._moved_on_ts(turn, sighting, deadline),
            is_all=not reader.engine.needs_barriers,
            inbox_start=reader.engine.inbox_start if self._engine.credential else 1,
        )
        need = records.change(self._store, turn.id, partial(_weigh, evidence, turn.peer))
        if need is _Need.BARRIER:
            barrier = self._send_barrier(reader, turn.id, evidence.view, deadline)
            read_seq = self._fetch(turn, deadline, patience, barrier)
            evidence = evidence._replace(read_seq=read_seq, is_all=True)
            need = records.change(self._store, turn.id, partial(_weigh, evidence, turn.peer))
        if need is _Need.RESEND:
            self._sender.send_all([turn], deadline)
        if turn.role and not sighting.views:
            self._note_unlisted_worker(turn.id)

    def _is_stranded(self, turn: TurnRecord, reader: TurnSession) -> bool:
        """Whether a turn's replies go to an id for which this process has no creds."""
        if not self._engine.credential or turn.finished or turn.phase != "open":
            return False
        return bool(turn.sender["id"] != reader.engine.turn_sender()["id"])

    def _send_barrier(
        self, reader: TurnSession, turn_id: str, view: AgentView, deadline: float
    ) -> int:
        """Every try at ending a turn at one status of its agent's shares one barrier."""
        with self._store.transaction(write=False) as tx:
            turn = records.get(tx, turn_id)
            spell = turn_ending.deciding_spell(turn, view, _replies_to_weigh(tx, turn, view))
        work = partial(reader.engine.send_barrier, (turn_id, spell))
        return reader.call("reading the inbox", work, deadline)

    def _is_from_lost_stream(self, turn: TurnRecord) -> bool:
        """Whether a turn's sequences are those of an earlier broker at this address."""
        created = self._engine.dm_stream_created
        return bool(created and turn.stream_created and turn.stream_created < created)

    def _moved_on_ts(
        self, turn: TurnRecord, sighting: _engine.Sighting, deadline: float
    ) -> float | None:
        """For an agent that shows a failure: when it first answered another asker after us.

        Only an open mesh lets us read its DMs to others.
        """
        view = sighting.view_of(turn.peer)
        if self._engine.credential or not any(failure_in(each.row) for each in view.idle_spells):
            return None
        turn, _ = self.load(turn.id, turn.read_seq)
        if not turn.last_seq or view.saw_all(turn.last_ts):
            return None
        read = partial(self._engine.read_dms, _ANYBODY, turn.peer, turn.last_seq)
        for dm in self._session.call("reading the DM stream", read, deadline).dms:
            envelope = dm.envelope
            is_answer = "replyTo" in envelope and envelope["to"] != turn.sender["id"]
            if is_answer and is_number(envelope.get("ts")):
                return float(envelope["ts"])
        return None

    def _note_unlisted_worker(self, task_id: str) -> None:
        """A worker that registers no presence is known only by its replies."""
        task, _ = self.load(task_id)
        if task.role and task.peer and not task.to_agent:
            self._session.read(partial(self._engine.note_unlisted_worker, task.role))

    def _advance_untaken(
        self, task: TurnRecord, sighting: _engine.Sighting, deadline: float
    ) -> None:
        if not sighting.trusted:
            return
        rows = [view.row for view in sighting.views.values() if view.row]
        holders = [row for row in rows if is_live(row) and row["card"].get("role") == task.role]
        queued = bool(holders) or self._is_queued(task, deadline)
        self.change(
            task.id,
            lambda current, now: turn_ending.advance_untaken(
                current, holders, queued=queued, now=now
            ),
        )

    def _is_queued(self, task: TurnRecord, deadline: float) -> bool:
        """Whether a task is still in its role's queue, as it is taken to be if nobody can say."""
        if task.question_seq is None:
            return True
        work = partial(self._engine.is_task_queued, task.question_seq, task.id)
        try:
            limit = min(deadline, monotonic() + _STATUS_WAIT)
            return self._session.call("looking for the task", work, limit)
        except CotalError:
            return True

    def _fetch(
        self, turn: TurnRecord, deadline: float, patience: float, barrier: int = 0
    ) -> int | None:
        """Get a turn's replies into the store. Returns the sequence up to which all are there."""
        if self._engine.credential:
            reader = self._session.reader_of(turn.sender["id"])
            work = partial(
                reader.engine.read_inbox, turn.peer, patience, deadline - _BRIEF, barrier
            )
            failures = reader.store.failures
            read_seq = reader.call("reading the inbox", work, deadline)
            # The inbox commits replies on another thread, whose errors reach no caller.
            if read_seq is None and reader.store.failures > failures and reader.store.failure:
                raise StoreError(reader.store.failure)
            return read_seq
        after = rules.unread_after(turn)
        if after is None:
            return None
        peer = None if turn.may_change_hands else turn.peer
        while True:
            read = partial(self._engine.read_dms, turn.sender["id"], peer, after)
            page = self._session.call("reading the replies", read, deadline)
            if page.dms:
                with self._store.transaction() as tx:
                    self._session.mailbox.record_in(tx, page.dms)
            after = page.read_seq
            if page.complete:
                return after

    def _send_next(self, turn: TurnRecord, deadline: float) -> None:
        sighting = look(self._session, turn.peer, turn.role, deadline)
        row = sighting.view_of(turn.peer).row
        if turn.peer and not (row and is_live(row)):
            self._pass_to_namesake(turn.peer, deadline)
        with self._store.transaction(write=False) as tx:
            if not self._plan(tx, turn, sighting, save=False):
                return
        with self._store.transaction() as tx:
            claimed = self._plan(tx, turn, sighting, save=True)
        self._sender.send_all(claimed, deadline)

    def _pass_to_namesake(self, departed: str, deadline: float) -> None:
        """Give the questions that wait for a peer by its name to the peer that has it now."""

        def waiting(tx: Transaction) -> list[TurnRecord]:
            return [each for each in turns.waiting_for(tx, [departed], []) if each.by_name]

        with self._store.transaction(write=False) as tx:
            asked_names = {each.peer_name for each in waiting(tx) if each.peer_name}
        for name in asked_names:
            peer = departed
            with contextlib.suppress(NotSentError, CotalTimeoutError):
                work = partial(self._engine.resolve_name, name)
                peer = self._session.call(f"looking for {name!r}", work, monotonic() + _BRIEF)
            if peer == departed:
                continue
            to_agent = is_agent(look(self._session, peer, None, deadline).view_of(peer).row)
            with self._store.transaction() as tx:
                for each in waiting(tx):
                    if each.peer_name == name:
                        turns.save(tx, attrs.evolve(each, peer=peer, to_agent=to_agent))

    def _plan(
        self, tx: Transaction, turn: TurnRecord, sighting: _engine.Sighting, *, save: bool
    ) -> list[TurnRecord]:
        peers = sighting.views.keys() | {turn.peer or ""}
        if turn.peer in (None, *sighting.views) and _are_all_busy(tx, sighting):
            return []  # Everybody who waits comes here often, so a long queue is left unread.
        waiting = turns.waiting_for(tx, peers, sighting.roles)
        if not sighting.trusted:
            # With a roster in doubt, an agent that seems to be gone is only waited for.
            waiting = [each for each in waiting if not each.to_agent or each.peer in sighting.views]
        rows = {peer: view.row for peer, view in sighting.views.items() if view.row}
        pinned = turns.pinned_peers(tx, {each.context_id for each in waiting if each.role})
        sent = _turns_ahead(tx, waiting, sighting)
        held = {row["card"].get("role") for row in rows.values() if is_live(row)}
        for role in sighting.roles - sighting.worker_roles - held:
            sent += turns.sent_to_holders(tx, role)
        planned = list(plan_sends(waiting, sent, rows, pinned, tx.now, sighting.worker_roles))
        for each in planned if save else ():
            if each.to_agent and each.peer and (previous := turns.last_closed(tx, each.peer)):
                each.plain_ahead = agent_turns.plain_left_by(previous, sighting.view_of(each.peer))
            turns.save(tx, each)
            if each.role and each.peer:
                turns.pin(tx, each.context_id, each.peer)
        return planned

    def _context(self, tx: Transaction, new: NewTurn) -> str:
        found = new.context_id if new.key.name is None else turns.find_conversation(tx, new.key)
        address = self._engine.shared_address
        context_id = found or asking.chat_context(address, tx.scope, os.urandom(16).hex())
        turns.touch_conversation(tx, new.key, context_id)
        return context_id


def _weigh(evidence: Evidence, peer: str | None, turn: TurnRecord, tx: Transaction) -> _Need | None:
    """Move a turn on by the evidence, whose view is of ``peer``."""
    if turn.phase == "sending" and tx.now - turn.sent_at > _RESEND_AFTER:
        turn.sent_at = tx.now
        return _Need.RESEND
    evidence = evidence._replace(now=tx.now)
    if turn.peer != peer:
        # A holder that has only just answered was not looked at before the fetch.
        evidence = evidence._replace(view=AgentView())
    evidence = evidence._replace(replies=_replies_to_weigh(tx, turn, evidence.view))
    turn_ending.advance(turn, evidence)
    return _Need.BARRIER if turn_ending.needs_all_replies(turn, evidence) else None


def _replies_to_weigh(tx: Transaction, turn: TurnRecord, view: AgentView) -> list[tuple[int, Json]]:
    if not agent_turns.may_have_ended(turn, view):
        return []
    return turns.replies_between(tx, turn.id, 0, turn.last_seq)


def _are_all_busy(tx: Transaction, sighting: _engine.Sighting) -> bool:
    """Whether the peers are all live agents, each of which has a question."""
    rows = [view.row for view in sighting.views.values()]
    if not (rows and all(row and is_agent(row) and is_live(row) for row in rows)):
        return False
    return {turn.peer for turn in turns.sent_to(tx, sighting.views)} == sighting.views.keys()


def _turns_ahead(
    tx: Transaction, waiting: Sequence[TurnRecord], sighting: _engine.Sighting
) -> list[TurnRecord]:
    """The turns that have been sent, and that can keep these from going."""
    if not waiting:
        return []
    agents = [peer for peer, view in sighting.views.items() if is_agent(view.row)]
    ahead = turns.sent_to(tx, agents)
    tasks = turns.sent_in(tx, {turn.context_id for turn in waiting if turn.role})
    for role in sighting.roles - sighting.worker_roles:
        tasks += turns.unanswered_tasks(tx, role)
    return ahead + list({task.id: task for task in tasks if task.untaken}.values())
