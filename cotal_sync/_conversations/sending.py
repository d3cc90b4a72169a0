"""Sends the questions of turns, and finds out what became of one that has no receipt."""

from __future__ import annotations

import base64
from functools import partial
from time import monotonic

from cotal_sync._conversations import records
from cotal_sync._conversations.session import TurnSession, look
from cotal_sync._engine import now_ms
from cotal_sync._rules import turns as rules
from cotal_sync._rules.agents import is_idle
from cotal_sync._rules.turns import TurnRecord
from cotal_sync._store import turns
from cotal_sync._store.store import Transaction
from cotal_sync._wire.envelopes import EnvelopeEncoder, Route
from cotal_sync._wire.jsontext import load_object
from cotal_sync.errors import (
    BadMessageError,
    CotalError,
    CotalTimeoutError,
    NotSentError,
    OutcomeUnknownError,
    SendTimeoutError,
)

#: Seconds after which a question with no receipt is looked for. Its id is known for twice as long.
_SEARCH_AFTER = 60.0


class QuestionSender:
    """The sender of the questions that one session has claimed."""

    def __init__(self, session: TurnSession) -> None:
        self._session = session
        self._store = session.store
        self._engine = session.engine

    def send_all(self, planned: list[TurnRecord], deadline: float, own: str = "") -> None:
        """Send the turns that were claimed. One whose fate is unknown is sent again later."""
        refusal = None
        for turn in planned:
            if turn.phase != "sending":
                continue
            try:
                self._send(turn, deadline)
            except CotalError as error:
                if self._note_refusal(turn, error, is_own=turn.id == own):
                    refusal = error
        if refusal:
            raise refusal

    def _note_refusal(self, turn: TurnRecord, error: CotalError, *, is_own: bool) -> bool:
        """Returns whether the turn has been taken out, so that its sender must be told."""
        if is_own and isinstance(error, NotSentError):
            with self._store.transaction() as tx:
                # While this process waited for its link, a sibling may have sent the question.
                is_untouched = records.get(tx, turn.id).sent_at == turn.sent_at
                if is_untouched:
                    turns.delete(tx, turn.id)
            return is_untouched
        if isinstance(error, NotSentError) and not isinstance(error, SendTimeoutError):
            reason = f"not sent: {error}"
            records.change(
                self._store, turn.id, lambda current, tx: rules.close_failed(current, reason)
            )
        elif not isinstance(error, OutcomeUnknownError | CotalTimeoutError):
            raise error
        return False

    def _send(self, turn: TurnRecord, deadline: float) -> None:
        deadline = min(deadline, monotonic() + self._session.settings.timeout)
        route = _route_of(turn)
        if turn.peer is None and turn.after_seq is None and not self._engine.credential:
            # A task is in another stream, so its sequence says nothing of where replies begin.
            start = self._session.call("reading the DM stream", self._engine.last_dm_seq, deadline)
            records.change(
                self._store, turn.id, lambda current, tx: setattr(current, "after_seq", start)
            )
        sender = self._engine.turn_sender()
        if self._engine.credential and turn.sender["id"] != sender["id"]:
            # It was queued before the creds were minted again.
            turn.sender = sender
            records.change(
                self._store, turn.id, lambda current, tx: setattr(current, "sender", sender)
            )
        draft = self.question_of(turn)
        # The agent may have begun on another message since the turn was claimed.
        row = (
            look(self._session, turn.peer, None, deadline).view_of(turn.peer).row
            if turn.to_agent
            else None
        )
        busy_ts = row["ts"] if row and not is_idle(row) else 0
        receipt = self._session.send_as(turn.sender["id"], turn.id, route, draft, deadline)

        def confirm(current: TurnRecord, tx: Transaction) -> None:
            self._confirm(current, route, receipt.seq)
            current.busy_ts = max(current.busy_ts, busy_ts)

        records.change(self._store, turn.id, confirm)

    def _confirm(self, turn: TurnRecord, route: Route, seq: int) -> None:
        """Note that a question is stored, at this sequence of its stream."""
        rules.mark_sent(turn, seq if route.kind == "dm" else None)
        turn.question_seq = seq
        turn.stream_created = self._engine.dm_stream_created

    def question_of(self, turn: TurnRecord) -> bytes:
        """The question's envelope, without its destination."""
        with self._store.transaction(write=False) as tx:
            content = turns.content_of(tx, turn.id)
        encoder = EnvelopeEncoder(self._session.settings.space.name, turn.sender)
        return encoder.draft(turn.id, now_ms(), f'{content},"contextId":"{turn.context_id}"')

    def search_for_question(self, turn: TurnRecord, deadline: float) -> TurnRecord:
        """Find out whether a question with no receipt was stored, and give the turn as it is then.

        Sending it again would tell us too, but only while the broker remembers its id.
        """
        age = records.change(self._store, turn.id, lambda current, tx: tx.now - current.claimed_at)
        if age < _SEARCH_AFTER:
            return turn
        space = self._session.settings.space
        stream = space.stream("DM" if turn.peer else "TASK")
        route = _route_of(turn)
        subject = space.delivery_subject(route.kind, turn.sender["id"], route.target)
        seq = turn.searched_seq
        message_id = None
        try:
            while message_id != turn.id:
                found = self._next_stored(stream, subject, seq, deadline)
                if found is None:
                    break
                seq, message_id = found
        finally:
            if message_id == turn.id:
                records.change(
                    self._store, turn.id, lambda current, tx: self._confirm(current, route, seq)
                )
            else:  # A long history may take several calls.
                records.change(
                    self._store, turn.id, lambda current, tx: setattr(current, "searched_seq", seq)
                )
        with self._store.transaction(write=False) as tx:
            return records.get(tx, turn.id)

    def _next_stored(
        self, stream: str, subject: str, after: int, deadline: float
    ) -> tuple[int, object] | None:
        """The sequence and the id of a stream's next message on a subject."""
        work = partial(self._engine.next_stored, stream, subject, after)
        stored = self._session.call("looking for the question", work, deadline)
        if stored is None:
            return None
        try:
            return stored["seq"], load_object(base64.b64decode(stored.get("data", ""))).get("id")
        except BadMessageError:
            return stored["seq"], None


def _route_of(turn: TurnRecord) -> Route:
    return Route("dm", turn.peer) if turn.peer else Route("anycast", str(turn.role))
