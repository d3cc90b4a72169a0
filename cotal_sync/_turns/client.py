"""The calls on turns that run on the application's threads, and may block."""

from __future__ import annotations

import contextlib
import hashlib
import os
from collections.abc import Callable, Coroutine
from functools import partial
from time import monotonic
from typing import Any, Protocol, TypeVar

from msgspec import Struct

from cotal_sync._engine import Engine, Outcome, Outgoing, Settings, TakenTask, stopped_error
from cotal_sync._rules import asking
from cotal_sync._rules.agents import Explanation, explain_unsent, is_agent
from cotal_sync._rules.roster import look_up_step
from cotal_sync._runtime.threads import Waiter
from cotal_sync._store import turns
from cotal_sync._store.store import Store, Transaction
from cotal_sync._store.turn_record import TurnRecord
from cotal_sync._store.turns import ConversationKey
from cotal_sync._turns import follower, passes
from cotal_sync._turns.follower import Follower, Watch, turn_gone
from cotal_sync._turns.messages import TurnMessage, question_body
from cotal_sync._turns.passes import TurnNews
from cotal_sync._turns.queue import Planner
from cotal_sync._turns.states import WANTED_FOR, MeshView, TurnChanges, commit
from cotal_sync._wire import jsontext, marks
from cotal_sync._wire.envelopes import Route, check_safe_content
from cotal_sync._wire.jsontext import Json
from cotal_sync._wire.messages import Receipt
from cotal_sync.errors import CotalError, NotSentError, PermissionDeniedError, UsageError

T = TypeVar("T")


class TurnSession(Protocol):
    """What turns need from a ``Session``, which is in a higher layer."""

    store: Store
    settings: Settings

    @property
    def engine(self) -> Engine: ...

    @property
    def post(self) -> Callable[..., bool]: ...

    def call(self, what: str, work: Callable[[], Coroutine[Any, Any, T]], deadline: float) -> T: ...

    def read(self, method: Callable[[], T]) -> T: ...

    def with_trace(self, content: str) -> str: ...

    def send_outgoing(self, make: Callable[[Outcome], Outgoing], deadline: float) -> Receipt: ...

    def run_turn_job(self, job: Callable[[], None], key: object = None) -> None: ...


class Question(Struct, frozen=True):
    """What the application asks, and how."""

    route: Route
    #: The members of the envelope that the application chose, as JSON text.
    content: str
    #: The application's own id. Sending it again in the same conversation gives the same turn.
    message_id: str | None = None
    retries: int = 0
    schema: Json | None = None
    marks: bool = True
    custom_end: bool = False
    #: Whether it is sent only while somebody waits for its answer, as an ask's question is.
    needs_waiter: bool = False
    #: Called with the new turn's id, in the transaction that adds it. Raising rolls that back.
    on_added: Callable[[Transaction, str], None] | None = None


class TurnClient:
    """Starts, reads and changes the identity's turns, through one session."""

    def __init__(self, session: TurnSession, follower: Follower) -> None:
        self._session = session
        self._engine = session.engine
        self._follower = follower
        self.store = session.store
        self.settings = session.settings
        self.run_job = session.run_turn_job

    # Asking.

    def start(
        self,
        key: ConversationKey,
        context_id: str | None,
        question: Question,
        deadline: float,
        context_secret: str | None = None,
    ) -> TurnRecord:
        """Commit a question to the store, and send it if a peer is free for it.

        ``context_id`` is the conversation's, if it has no name and has had a turn already. A new
        conversation's is made from ``context_secret``, which by default is random.
        """
        route = question.route
        content = self._session.with_trace(question.content)
        self._engine.check_size(len(content) + len(marks.note("", question.schema)))
        secret = os.urandom(16).hex()
        # Look for a repeat before looking for the peer, which may have left since it answered.
        if earlier := self._find_repeated(key, question, deadline):
            return earlier
        step = look_up_step(route.target) if route.by_name else "reading presence"
        view, peer, last_seq = self._session.call(step, partial(self._prepare, route), deadline)
        rows = [view.peers.rows.get(peer, {})] if peer else view.peers.holders(route.target)
        if any(map(is_agent, rows)):
            check_safe_content(content)

        def add(changes: TurnChanges) -> TurnRecord:
            tx = changes.tx
            context = turns.find_conversation(tx, key, context_id)
            context = context or self._new_context(tx, context_secret or secret)
            turn_id = _turn_id(tx, key, context, question.message_id or secret, question.content)
            if earlier := _earlier_turn(tx, turn_id, question):
                return earlier
            turn = self._new_turn(changes, key, context, turn_id, question)
            turn.peer = peer
            turn.to_agent = view.peers.is_agent(peer)
            if peer and rows[0]:
                turn.peer_name = rows[0]["card"]["name"]
            elif route.by_name:
                turn.peer_name = route.target
            turn.after_seq = last_seq
            if question.needs_waiter:
                turn.wanted_until = tx.now + min(WANTED_FOR, deadline - monotonic())
            changes.place(turn)
            turns.add(tx, turn, content)
            if question.on_added:
                question.on_added(tx, turn_id)
            turns.expire(tx, self.settings.conversation_ttl)
            Planner(changes).plan()
            return _get(tx, turn_id)

        turn, changes = commit(self.store, view, add, deadline)
        own = [message for message in changes.to_send if message.turn_id == turn.id]
        changes.to_send = [message for message in changes.to_send if message not in own]
        self._session.post(partial(self._follower.take_over, changes, has_planned=True))
        for message in own:
            self._send_own(turn, message, view, deadline)
        return turn

    def _find_repeated(
        self, key: ConversationKey, question: Question, deadline: float
    ) -> TurnRecord | None:
        """The turn of an earlier question with the same ``message_id``."""
        if not (own_id := question.message_id):
            return None

        def find(tx: Transaction) -> TurnRecord | None:
            context_id = turns.find_conversation(tx, key, None)
            turn_id = _turn_id(tx, key, context_id, own_id, question.content)
            return _earlier_turn(tx, turn_id, question)

        turn = self.read(find, deadline)
        if turn and turn.wanted_until is not None and not question.needs_waiter:
            # send() is repeating an ask's question, which must now be sent even if nobody waits.
            self._change(lambda changes: changes.resume(turn.id, needs_waiter=False), deadline)
        return turn

    async def _prepare(self, route: Route) -> tuple[MeshView, str | None, int | None]:
        """The mesh, the id of the peer to ask, and on an open mesh the DM stream's position."""
        engine = self._engine
        peer = None if route.kind == "anycast" else route.target
        if route.by_name:
            peer = await engine.resolve_name(route.target)
        await (engine.agents.first_look() if engine.cache.watching else engine.agents.refresh())
        view = self._follower.view()
        return view, peer, None if view.inbox else await engine.replies.last_seq()

    def _new_context(self, tx: Transaction, secret: str) -> str:
        return asking.chat_context(self._engine.shared_address, tx.scope, secret)

    def _new_turn(
        self, changes: TurnChanges, key: ConversationKey, context: str, id: str, question: Question
    ) -> TurnRecord:
        turns.begin_conversation(changes.tx, key, context, self.settings.conversation_ttl)
        return TurnRecord(
            id=id,
            context_id=context,
            sender=changes.view.sender,
            role=question.route.target if question.route.kind == "anycast" else None,
            by_name=question.route.by_name,
            marks=question.marks,
            custom_end=question.custom_end,
            retries=question.retries,
            schema=question.schema,
            digest=_digest_of(question),
        )

    def _send_own(
        self, turn: TurnRecord, message: TurnMessage, view: MeshView, deadline: float
    ) -> None:
        """Send the caller's question from its own thread, so that a refusal is raised there."""
        send_by = min(deadline, monotonic() + self.settings.timeout)
        make = partial(follower.outgoing, self.settings.space.name, message, send_by)
        try:
            receipt = self._session.send_outgoing(make, send_by)
        except (NotSentError, PermissionDeniedError):
            is_deleted, changes = commit(self.store, view, partial(_delete_refused, turn=turn))
            self._session.post(self._follower.take_over, changes)
            if is_deleted:
                raise
        except CotalError:
            pass  # The turn stays claimed, and a follower sends it again.
        else:
            self._session.post(self._follower.note_receipt, message, receipt.seq)
            # Commit the receipt before send() returns. A script may exit then, and with no receipt
            # the next follower would send the question again.
            if turn.wanted_until is None:
                with contextlib.suppress(CotalError):
                    self._session.call("noting the receipt", self._follower.next_pass, deadline)

    def adopt(self, task: TakenTask, schema: Json | None, deadline: float) -> TurnRecord:
        """Make a turn of an ask that went out with no note, and that an agent has answered.

        The agent's DM had no mark, so the turn begins with a reminder.
        """
        role = task.question.get("toService")
        route = Route("anycast", role) if role else Route("dm", task.agent)
        content = '"parts":' + jsontext.dump(task.question["parts"]).decode()
        question = Question(route, content, schema=schema)
        secret = os.urandom(16).hex()
        key = key_for(route, None)

        def add(changes: TurnChanges) -> TurnRecord:
            turn_id = _turn_id(changes.tx, key, None, secret, "")
            if earlier := turns.get(changes.tx, turn_id):
                return earlier
            context_id = self._new_context(changes.tx, secret)
            turn = self._new_turn(changes, key, context_id, turn_id, question)
            turn.note_peer(task.agent, changes.peers.rows[task.agent]["card"]["name"])
            turn.state, turn.phase, turn.to_agent = "sent", "open", True
            turn.mark = marks.code_for(turn_id)
            turn.attempts = turn.messages = 1
            turn.asked_at = changes.now
            turn.after_seq = turn.unmarked_seq = task.reply_seq
            turns.add(changes.tx, turn, content)
            return turn

        return self._change(add, deadline)

    # Reading.

    def follow(self) -> None:
        self._session.post(self._follower.follow)

    def read(self, work: Callable[[Transaction], T], deadline: float | None = None) -> T | None:
        """Run a query. With no store, which a read must not create, the result is None."""
        if not self.store.exists():
            return None
        result = self.store.read(work, deadline)
        self.follow()
        return result

    def load(self, turn_id: str, deadline: float | None = None) -> TurnNews:
        return self.store.read(lambda tx: passes.news_of(tx, _get(tx, turn_id)), deadline)

    def load_replies(
        self, turn_id: str, after: int, deadline: float
    ) -> tuple[TurnRecord, list[tuple[int, Json]]]:
        return self.store.read(
            lambda tx: (_get(tx, turn_id), turns.replies_of(tx, turn_id, after)), deadline
        )

    def question_of(self, turn: TurnRecord, deadline: float | None = None) -> bytes:
        content = self.store.read(lambda tx: turns.content_of(tx, _get(tx, turn.id).id), deadline)
        return question_body(turn, self.settings.space.name, content)

    def refresh(self, turn: TurnRecord, deadline: float, *, wait_for_siblings: float = 0) -> None:
        """Get into the store what has arrived for a turn. This never waits for its peer."""
        work = partial(self._follower.refresh, turn, wait_for_siblings)
        self._session.call("fetching the replies", work, deadline)

    def explain(self, turn: TurnRecord, asked_at: float) -> Explanation:
        explain = self._engine.inbox.asks.explain
        why = self._session.read(partial(explain, turn.peer, turn.role, asked_at))
        return explain_unsent(why) if turn.is_unsent else why

    # Waiting.

    def watch(self, watch: Watch) -> Callable[[], object]:
        """Start a watch, and return a function that ends it."""
        if not self._session.post(self._follower.watch, watch):
            watch.on_news(stopped_error())
        return partial(self.unwatch, watch)

    def unwatch(self, watch: Watch) -> None:
        self._session.post(self._follower.unwatch, watch)

    def wait(self, turn_id: str, deadline: float, *, past: int | None = None) -> TurnNews | None:
        """Wait for a turn to end, or to change from the revision ``past``. None at the deadline."""
        waiter: Waiter[TurnNews] = Waiter()

        def on_news(news: TurnNews | CotalError) -> None:
            if isinstance(news, CotalError):
                waiter.fail(news)
            else:
                waiter.succeed(news)

        watch = Watch(turn_id, on_news, deadline=deadline)
        if past is not None:
            watch.revision, watch.wants_changes = past, True
        try:
            self.watch(watch)
            return waiter.result() if waiter.wait(deadline) else None
        finally:
            self.unwatch(watch)

    # Changing.

    def _change(self, work: Callable[[TurnChanges], T], deadline: float | None = None) -> T:
        view = self._session.read(self._follower.view)
        result, changes = commit(self.store, view, work, deadline)
        self._session.post(self._follower.take_over, changes)
        return result

    def pause(self, turn_ids: list[str], deadline: float) -> None:
        """Send no question or retry for these turns, until somebody waits for them."""

        def pause(changes: TurnChanges) -> None:
            for turn_id in turn_ids:
                changes.pause(turn_id)

        # If the store is busy until the deadline, the follower pauses them before it sends more.
        self._session.post(self._follower.pause, turn_ids)
        self._change(pause, deadline)

    def accept(self, turn_id: str, seq: int, reply: Json, deadline: float) -> None:
        """End a turn at the reply that the application's ``until`` has passed.

        ``reply`` replaces the stored DM, which may have held further reports of progress.
        """

        def accept(changes: TurnChanges) -> None:
            turn = _get(changes.tx, turn_id)
            if not turn.finished:
                turns.put_reply(changes.tx, turn_id, seq, reply)
                changes.succeed(turn, seq, reply)
            elif turn.state == "done" and seq < (turn.result_seq or 0):
                turn.result_seq = seq  # The agent's last reply came before this one was tested.
                turns.put_reply(changes.tx, turn_id, seq, reply)
                changes.save(turn)

        self._change(accept, deadline)

    def cancel(self, turn_id: str, *, only_if_unsent: bool = False) -> bool:
        """Give a turn up. Returns whether its question is sure never to run."""

        def cancel(changes: TurnChanges) -> tuple[TurnRecord, bool]:
            turn = _get(changes.tx, turn_id)
            if turn.finished or (only_if_unsent and turn.attempts):
                return turn, False
            changes.end(turn, "cancelled")
            return turn, True

        turn, is_cancelled = self._change(cancel)
        return is_cancelled and (not turn.attempts or self._withdraw_task(turn))

    def _withdraw_task(self, turn: TurnRecord) -> bool:
        """Have the delivery daemon take a task out of its role's queue, as no client may."""
        is_untaken = turn.is_task and not turn.asked and turn.attempts == 1
        if not (is_untaken and turn.question_seq and self._engine.ctx.authed):
            return False
        work = partial(self._engine.task_status, "anycastCancel", turn.question_seq, turn.id)
        try:
            deadline = monotonic() + self.settings.timeout
            return self._session.call("withdrawing the task", work, deadline).state == "cancelled"
        except CotalError:
            return False

    def delete(self, find: Callable[[Transaction], list[str]]) -> bool:
        """Delete the conversations whose context ids ``find`` gives, and say if there were any."""

        def delete(tx: Transaction) -> tuple[list[TurnRecord], bool]:
            contexts = find(tx)
            sent = [turn for each in contexts if (turn := turns.first_in(tx, each, "open"))]
            deleted = [each for each in contexts if turns.delete_conversation(tx, each)]
            return sent, bool(deleted)

        if not self.store.exists():
            return False
        sent, has_deleted = self.store.write(delete)
        self._session.post(self._follower.note_deleted)
        for turn in sent:
            self._withdraw_task(turn)
        self.store.scrub()
        return has_deleted


def key_for(route: Route, name: str | None) -> ConversationKey:
    return ConversationKey(name, f"{'role' if route.kind == 'anycast' else 'peer'} {route.target}")


def _get(tx: Transaction, turn_id: str) -> TurnRecord:
    if turn := turns.get(tx, turn_id):
        return turn
    raise turn_gone()


def _turn_id(
    tx: Transaction, key: ConversationKey, context_id: str | None, own_id: str, content: str
) -> str:
    """A turn's id, which is the same for the same identity, conversation and ``own_id``.

    A name that is used again after a delete has a new context, so its turns get new ids and marks.
    With the old ones, the broker would drop a question as a repeat, and the old answer would count.
    A repeated request makes a new unnamed conversation each time, so there the question's content
    takes the place of the context.
    """
    facts = jsontext.dump(
        [tx.scope, key.target, content if key.name is None else context_id, own_id]
    )
    return asking.turn_id_from(hashlib.sha256(facts).hexdigest())


def _earlier_turn(tx: Transaction, turn_id: str, question: Question) -> TurnRecord | None:
    """The turn that this question has already, from a repeated send or a repeated transaction."""
    turn = turns.get(tx, turn_id)
    if turn and turn.digest != _digest_of(question):
        raise UsageError(
            f"message_id {question.message_id!r} is that of another question in this conversation, "
            f"in turn {turn_id}; give each question a message_id of its own"
        )
    return turn


def _digest_of(question: Question) -> str | None:
    return question.message_id and hashlib.sha256(jsontext.to_bytes(question.content)).hexdigest()


def _delete_refused(changes: TurnChanges, turn: TurnRecord) -> bool:
    """Delete a turn whose question was refused. False if a sibling has sent it meanwhile."""
    stored = turns.get(changes.tx, turn.id)
    if stored and stored.revision != turn.revision:
        return False
    if stored:
        turns.delete(changes.tx, [turn.id])
        changes.start_next_in(turn.context_id)
    return True
