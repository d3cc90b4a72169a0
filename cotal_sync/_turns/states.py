"""The transitions of a turn. ``_store/turn_record.py`` draws the phases that they go between."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import TypeVar

from msgspec import Struct

from cotal_sync._rules.agents import Peers, failure_key, is_agent
from cotal_sync._rules.store_queue import ENDED_TURNS
from cotal_sync._store import queue, turns
from cotal_sync._store.store import Store, Transaction
from cotal_sync._store.turn_record import TurnMessageKind, TurnRecord
from cotal_sync._turns import messages
from cotal_sync._turns.messages import TurnMessage
from cotal_sync._wire import extensions, marks
from cotal_sync._wire.jsontext import Json
from cotal_sync.types import TurnState

T = TypeVar("T")

#: Seconds for which a question counts as wanted, unless its caller's follower renews that.
WANTED_FOR = 10.0


class MeshView(Struct, frozen=True):
    """What one endpoint knows of its mesh, at the start of a transaction."""

    peers: Peers
    #: The ``from`` of the questions that it sends, and under credentials its inbox.
    sender: Json
    inbox: str | None
    #: On an open mesh: when the DM stream was created.
    stream_created: str | None
    #: What the context ids of this identity's conversations have in common.
    chat_tag: str
    presence_ttl: float


class _StepFailed(Exception):
    """A step has raised with no savepoint to go back to, so its transaction must run again."""


def commit(
    store: Store, view: MeshView, work: Callable[[TurnChanges], T], deadline: float | None = None
) -> tuple[T, TurnChanges]:
    """Run ``work`` in a transaction that writes. Returns its result, and the changes it made.

    A savepoint costs two statements, so the steps get them only once one of the steps has failed.
    """

    def run(tx: Transaction, has_savepoints: bool) -> tuple[T, TurnChanges]:
        changes = TurnChanges(tx, view, has_savepoints)
        return work(changes), changes

    try:
        return store.write(partial(run, has_savepoints=False), deadline)
    except _StepFailed:
        return store.write(partial(run, has_savepoints=True), deadline)


class TurnChanges:
    """The changes that one transaction makes to turns, and what must follow its commit."""

    def __init__(self, tx: Transaction, view: MeshView, has_savepoints: bool) -> None:
        self.tx = tx
        self.now = tx.now
        self.view = view
        self.peers = view.peers
        self._has_savepoints = has_savepoints
        #: A sentence about each step that has raised, and was undone.
        self.failed_steps: list[str] = []
        self.to_send: list[TurnMessage] = []
        #: The ids of the turns whose messages the broker has stored or refused.
        self.receipted: set[str] = set()
        #: Whether a turn has been queued for the ``on_turn`` handler.
        self.has_work_for_handler = False
        #: The roles whose tasks have been answered by a worker that has no roster row.
        self.unlisted_workers: set[str] = set()

    @contextlib.contextmanager
    def step(self, subject: str) -> Iterator[None]:
        """The work on one DM or one turn. If it raises, it alone is undone, and the rest go on.

        But a fault of the database itself ends the whole transaction, which is tried again.
        """
        tx = self.tx
        claimed = len(self.to_send)
        if self._has_savepoints:
            tx.execute("SAVEPOINT step")
        try:
            yield
        except Exception as error:
            if tx.is_fault(error):
                raise
            if not self._has_savepoints:
                raise _StepFailed from error
            tx.execute("ROLLBACK TO step")
            del self.to_send[claimed:]
            # Give only the error's type, since its text may quote a message.
            self.failed_steps.append(f"{subject} raised {type(error).__name__}, and was skipped")
        if self._has_savepoints:
            tx.execute("RELEASE step")

    def save(self, turn: TurnRecord) -> None:
        turns.save(self.tx, turn)

    # Waiting.

    def place(self, turn: TurnRecord) -> None:
        """Give a turn its place in the queue, behind any that is under way in its conversation."""
        if turns.is_conversation_busy(self.tx, turn.context_id):
            turn.phase = "behind"
            return
        turn.phase = "waiting"
        if turn.role and not turn.failures:
            turn.peer = turns.pinned_peer(self.tx, turn.context_id)

    def pause(self, turn_id: str) -> None:
        """Keep an ask's question from being sent, or sent again, since nobody waits for it."""
        turn = turns.get(self.tx, turn_id)
        if turn is None or turn.wanted_until is None or turn.finished:
            return
        turn.wanted_until = 0
        if turn.is_unsent:
            turn.phase = "paused"
        self.save(turn)
        self.start_next_in(turn.context_id)

    def resume(self, turn_id: str, *, needs_waiter: bool = True) -> None:
        """Put an ask's question back in the queue, for as long as somebody waits or for good."""
        turn = turns.get(self.tx, turn_id)
        if turn and (turn.phase == "paused" or not needs_waiter):
            turn.wanted_until = self.now + WANTED_FOR if needs_waiter else None
            if turn.phase == "paused":
                self.place(turn)
            self.save(turn)

    def start_next_in(self, context_id: str) -> None:
        if turns.is_conversation_busy(self.tx, context_id):
            return
        if following := turns.first_in(self.tx, context_id, "behind"):
            self.place(following)
            self.save(following)
        else:
            turns.finish_conversation(self.tx, context_id)

    def return_to_role(self, turn: TurnRecord) -> None:
        """Queue a question for any holder, since the one that it was meant for has left."""
        turns.pin(self.tx, turn.context_id, None)
        self._requeue(turn)

    def _requeue(self, turn: TurnRecord) -> None:
        turn.state = "queued"
        turn.phase = "waiting"
        if turn.role:
            turn.peer = None
            turn.to_agent = False
        self.save(turn)

    # Sending.

    def claim_question(self, turn: TurnRecord, row: Json | None, *, has_note: bool) -> None:
        """Claim an attempt. ``row`` is the peer's, or None for a task or an unlisted peer."""
        if row:
            turn.note_peer(row["card"]["id"], row["card"]["name"])
        elif turn.peer:
            turn.note_peer(turn.peer, turn.peer_name)
        turn.is_task = turn.peer is None
        turn.to_agent = is_agent(row)
        turn.asked_failure = failure_key(row) if row else None
        turn.mark = marks.code_for(turn.id) if turn.marks else None
        turn.has_note = has_note and turn.marks
        turn.sender = self.view.sender
        turn.stream_created = self.view.stream_created
        turn.asked_at = self.now
        turn.attempts += 1
        turn.reminders = turn.corrections = turn.unmarked_seq = 0
        turn.question_seq = turn.missing_since = turn.stranded_since = None
        self.claim_message(turn, "question")

    def claim_message(self, turn: TurnRecord, kind: TurnMessageKind) -> None:
        if self.view.inbox is None:
            self.open_source(turn, turn.after_seq or 0)
        turn.messages += 1
        turn.message_kind = kind
        turn.sent_seq = None
        turn.phase = "sending"
        if kind == "question":
            turn.question_id = messages.newest_message_id(turn)
        self.claim_again(turn)

    def claim_again(self, turn: TurnRecord) -> None:
        """Claim the newest message. If it is stored already, the broker drops the repeat."""
        if self.view.inbox:  # A credential can send only from its own id, which a mint changes.
            turn.sender = self.view.sender
            turn.inbox = self.view.inbox
        turn.sent_at = self.now
        self.save(turn)
        self.to_send.append(messages.write(turn, turns.content_of(self.tx, turn.id)))

    def open_source(self, turn: TurnRecord, after_seq: int) -> None:
        """See that the DM stream is read for a turn's replies, from no later than they begin."""
        cursor = turns.cursor_of(self.tx, turn.source)
        if cursor is None:
            turns.forget_old_cursors(self.tx)
        elif turn.to_agent or cursor >= after_seq or turns.is_source_open(self.tx, turn.source):
            return
        # What a Python peer sent while it had no turn is skipped, and may be millions of DMs.
        turns.set_cursor(self.tx, turn.source, after_seq)

    def note_receipt(self, message: TurnMessage, outcome: int | str) -> None:
        """Note the sequence at which the broker has stored a message, or why it never will."""
        self.receipted.add(message.turn_id)
        turn = turns.get(self.tx, message.turn_id)
        if turn is None or message.id != messages.newest_message_id(turn):
            return
        if isinstance(outcome, int):
            self._confirm(turn, message, outcome)
        elif turn.phase == "sending" and turn.finished:
            self.release(turn)
        elif turn.phase == "sending":
            self.fail(turn, {"reason": f"not sent: {outcome}"}, may_retry=False)

    def _confirm(self, turn: TurnRecord, message: TurnMessage, seq: int) -> None:
        if message.id == turn.question_id:
            turn.question_seq = seq
        if message.route.kind == "dm":
            turn.sent_seq = seq
            # A restored broker gives out sequences that have been read already.
            if not self.view.inbox and (turns.cursor_of(self.tx, turn.source) or 0) > seq:
                turns.set_cursor(self.tx, turn.source, seq)
        self.note_sent(turn)
        self.save(turn)

    def note_sent(self, turn: TurnRecord) -> None:
        if turn.phase == "sending":
            turn.phase = "open"
            turn.sent_at = self.now
            turn.state = "sent" if turn.state == "queued" else turn.state

    # Ending.

    def succeed(self, turn: TurnRecord, result_seq: int, result: Json) -> None:
        """End a turn at a reply. A role's conversation stays with its sender, if that reads DMs."""
        if turn.role and not extensions.find_part(result, extensions.TASKS_ONLY):
            turns.pin(self.tx, turn.context_id, result["from"]["id"])
        turn.result_seq = result_seq
        self.end(turn, "done")

    def fail(self, turn: TurnRecord, failure: Json | None, *, may_retry: bool = True) -> None:
        """End an attempt. With no ``failure``, the turn's newest reply reports the error."""
        turn.failures += 1
        turn.done_seq = None
        if may_retry and turn.failures <= turn.retries:
            turn.not_before = self.now + min(60.0, 2.0 ** min(turn.failures - 1, 8))
            self._requeue(turn)
            return
        turn.failure = failure
        turn.result_seq = None if failure else turn.last_seq
        turn.phase = "closed"
        self.end(turn, "failed")

    def end(self, turn: TurnRecord, state: TurnState) -> None:
        """End a turn. If an agent still has it, its phase stays as it is until ``release``."""
        turn.state = state
        turn.ended_at = self.now
        if not (turn.to_agent and turn.is_with_peer):
            turn.phase = "closed"
        self.save(turn)
        has_handler = queue.has_reader(self.tx, ENDED_TURNS)
        if has_handler and (name := turns.key_of(self.tx, turn.context_id).name) is not None:
            queue.queue_ended_turn(self.tx, turn, name)
            self.has_work_for_handler = True
        self.start_next_in(turn.context_id)

    def release(self, turn: TurnRecord) -> None:
        turn.phase = "closed"
        self.save(turn)
