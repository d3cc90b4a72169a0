"""Conversations with a peer or a role, and their turns."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Iterator, Sequence
from datetime import datetime, timezone
from functools import partial
from typing import Any, NoReturn, get_args, overload

from msgspec.structs import replace

from cotal_sync._arguments import check_count, check_flag, check_function, deadline_after
from cotal_sync._config.options import ASK_TIMEOUT
from cotal_sync._notebook import transcript
from cotal_sync._notebook.live import LiveView
from cotal_sync._notebook.transcript import LiveTranscript, TurnText
from cotal_sync._store import turns
from cotal_sync._store.store import Transaction
from cotal_sync._store.turn_record import TurnRecord
from cotal_sync._store.turns import ConversationKey
from cotal_sync._turns.client import Question, key_for
from cotal_sync._turns.messages import asked_of
from cotal_sync._turns.reader import TurnAccess, TurnReader, Until
from cotal_sync._wire import jsontext, names
from cotal_sync._wire.envelopes import Parts, Route, check_message_id, route_to, write_content
from cotal_sync._wire.messages import Message, Sender, read_message
from cotal_sync.errors import CotalError
from cotal_sync.types import TurnState
from cotal_sync.values import Reply

_MAX_ID = 512


class Turn(TurnReader):
    """One question in a conversation, and its replies.

    It lives in the store, so any process with the same identity and store can follow it.
    Iterating gives each reply as it comes, from the first, and ends with the turn. That raises
    what ``result()`` would, and waits without limit; ``stream()`` takes a timeout.
    """

    def __init__(self, conversation: Conversation, record: TurnRecord, returns: Any = None) -> None:
        super().__init__(conversation._access, record, returns, conversation._until)
        self._conversation = conversation

    @property
    def id(self) -> str:
        """The id of the question's message, by which ``CotalEndpoint.turn()`` finds the turn."""
        return self._record.id

    @property
    def conversation(self) -> Conversation:
        """The conversation that it belongs to."""
        return self._conversation

    @property
    def question(self) -> Message:
        """The question. Its ``ts`` is when it was queued."""
        return read_message(jsontext.load(self._access.client().question_of(self._record)))

    @property
    def state(self) -> TurnState:
        """Where the turn stands, once whatever has arrived has been fetched."""
        return self._poll().state

    @property
    def confirmed(self) -> bool:
        """Whether the turn has ended, and not by a guess. Only ``marks=False`` needs a guess."""
        return self.done() and not self._record.guessed

    @property
    def error(self) -> CotalError | None:
        """What ``result()`` raises for a turn that has failed or been cancelled, or else None."""
        if self._poll().state not in ("failed", "cancelled"):
            return None
        return self._error_in(self._access.client().load(self.id))

    @property
    def peer(self) -> Sender | None:
        """Who has the question, or had it last. None until that is known."""
        record = self._poll()
        return Sender(record.holder, record.peer_name or "", record.role) if record.holder else None

    @property
    def attempts(self) -> int:
        """How often the question has been asked. Only ``retries=`` or a new holder adds to 1."""
        return self._poll().attempts

    @property
    def created_at(self) -> datetime:
        """When it was queued, by the store's clock."""
        return datetime.fromtimestamp(self._record.created_at, timezone.utc)

    @property
    def ended_at(self) -> datetime | None:
        """When it ended, by the store's clock, or None."""
        ended_at = self._poll().ended_at
        return None if ended_at is None else datetime.fromtimestamp(ended_at, timezone.utc)

    def done(self) -> bool:
        """Fetch what has arrived, without waiting for the peer.

        Returns:
            Whether the turn has ended, in any way.
        """
        return self._poll().finished

    def replies(self) -> list[Reply]:
        """Fetch what has arrived, without waiting for the peer.

        Returns:
            The replies so far, in order. An agent's late ones come after the result.

        Raises:
            CotalTimeoutError: The broker did not answer within the endpoint's ``timeout``.
            StoreError: The store cannot be used.
        """
        return self._fetch_replies(0, self._access.deadline(None))

    def result(self, timeout: float | None = ASK_TIMEOUT) -> Reply:
        """Wait for the turn to end.

        Args:
            timeout: Seconds to wait.

        Returns:
            The reply that ended it.

        Raises:
            NoReplyError: The turn has not ended in time. It goes on, and can be waited for again.
            PeerFailedError: The agent failed, went offline, or would not mark its answer.
            RemoteError: The peer's handler failed for good.
            DataMismatchError: The answer does not fit ``returns``.
            TurnCancelledError: The turn was cancelled.
            StoreError: The store could not be used in time. The turn goes on.
        """
        return self._reply(*self._result(deadline_after(timeout, ASK_TIMEOUT)))

    def stream(self, timeout: float | None = None, *, after: int = 0) -> Iterator[Reply]:
        """Give each reply as it comes, from the first, until the turn ends.

        Args:
            timeout: Seconds for the whole turn. By default there is no limit.
            after: The ``seq`` of the last reply that you have had, to go on from there.

        Returns:
            An iterator of the replies. After the last, it raises what ``result()`` would.
        """
        deadline = deadline_after(timeout, math.inf)
        return self._stream(deadline, check_count(after, "after", least=0))

    def cancel(self) -> bool:
        """Give the turn up, unless it has ended.

        A question that is queued is never sent, and under credentials a task that no holder has
        taken is withdrawn. Any other question cannot be called back.

        Returns:
            True if the question will never run. False if it may, or if the turn had ended.
        """
        client = self._access.client()
        is_withdrawn = client.cancel(self.id)
        self._record = client.load(self.id).record
        return is_withdrawn

    def live(self) -> LiveView:
        """Show the turn in a notebook, redrawn as its replies come and until it ends.

        Meanwhile it shows what the agent is doing, if the credential may read its events.

        Returns:
            The view.

        Raises:
            UsageError: This is not a notebook.
        """
        subject = LiveTranscript(f"turn {self.id}", self._read_transcript, ends=True)
        return self._access.show_live(subject)

    def __iter__(self) -> Iterator[Reply]:
        return self.stream()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Turn) and other.id == self.id

    def __hash__(self) -> int:
        return hash(self.id)

    def __repr__(self) -> str:
        return f"<Turn {self.id}, {self._record.state} when last seen>"

    def __reduce__(self) -> NoReturn:
        raise TypeError("a turn cannot be pickled; pass on its id instead")

    def _repr_html_(self) -> str:
        return transcript.transcript(*self._read_transcript())

    def _read_transcript(self) -> tuple[str, list[TurnText]]:
        text = self._text()
        return f"Turn with {asked_of(self._record)}", [text]

    def _text(self) -> TurnText:
        said = [reply.message for reply in self.replies()]
        record = self._record
        error = str(self.error) if record.state == "failed" else None
        agent_id = record.peer if record.to_agent else None
        return TurnText(self.question, said, record.state, error, self._seconds(), agent_id)

    def _seconds(self) -> float | None:
        ended_at = self._record.ended_at
        return None if ended_at is None else ended_at - self._record.created_at

    def _flatten(self) -> dict[str, Any]:
        replies = self.replies()
        record = self._record
        result = next((each for each in replies if each.is_final and record.state == "done"), None)
        error = self.error if record.finished else None
        return {
            "id": self.id,
            "state": record.state,
            "question": transcript.content_of(self.question),
            "answer": result and result.text,
            "data": result and result.data,
            "error": error and str(error),
            "peer": record.peer_name,
            "attempts": record.attempts,
            "replies": len(replies),
            "created_at": self.created_at,
            "ended_at": self.ended_at if record.finished else None,
            "seconds": self._seconds(),
        }


class Turns(Sequence[Turn]):
    """A conversation's turns at one moment, oldest first. It reads only the ones that are used."""

    def __init__(self, conversation: Conversation) -> None:
        self._conversation = conversation
        #: The last few turns, or all of them once ``_is_whole``.
        self._tail = conversation._load_turns(last=1)
        self._is_whole = not self._tail

    def _last(self, count: int | None) -> list[Turn]:
        if not self._is_whole and (count is None or count > len(self._tail)):
            up_to = self._tail[-1]._record.number
            self._tail = self._conversation._load_turns(last=count, up_to=up_to)
            self._is_whole = count is None or len(self._tail) < count
        return self._tail

    @overload
    def __getitem__(self, index: int) -> Turn: ...

    @overload
    def __getitem__(self, index: slice) -> list[Turn]: ...

    def __getitem__(self, index: int | slice) -> Turn | list[Turn]:
        start: object = index
        if isinstance(index, slice):
            start = index.start if index.stop is None and index.step is None else None
        return self._last(-start if isinstance(start, int) and start < 0 else None)[index]

    def __len__(self) -> int:
        return len(self._last(None))

    def __bool__(self) -> bool:
        return bool(self._tail)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, list | Turns) and list(self) == list(other)

    def __add__(self, other: Sequence[Turn]) -> list[Turn]:
        return [*self, *other]

    def __radd__(self, other: Sequence[Turn]) -> list[Turn]:
        return [*other, *self]

    def __repr__(self) -> str:
        return repr(list(self))


class Conversation:
    """A series of questions to one peer or role, which share one ``contextId``.

    ``CotalEndpoint.conversation()`` makes one. It has one open turn at a time. With a role, it
    stays with the holder that first answers, for as long as that holder is live.
    """

    def __init__(
        self,
        access: TurnAccess,
        route: Route,
        name: str | None = None,
        until: Until | None = None,
        marks: bool = True,
    ) -> None:
        if name is not None and not 1 <= len(names.check_text(name, "id")) <= _MAX_ID:
            raise ValueError(f"id must have 1 to {_MAX_ID} characters")
        self._access = access
        self._route = route
        self._key = key_for(route, name)
        self._until = _check_until(until)
        self._marks = check_flag(marks, "marks")
        self._context_id: str | None = None
        #: An unnamed conversation's context id is derived from this. Two threads that both send
        #: its first question therefore get the same id.
        self._secret = os.urandom(16).hex() if name is None else None

    @property
    def id(self) -> str | None:
        """The id that resumes it in another process, if it was given one."""
        return self._key.name

    @property
    def turns(self) -> Sequence[Turn]:
        """Its turns, oldest first, whichever process sent them."""
        return Turns(self)

    def send(
        self,
        text: str | None = None,
        *,
        data: Any = None,
        parts: Parts | None = None,
        message_id: str | None = None,
        retries: int = 0,
        returns: Any = None,
        until: Callable[[Reply], object] | None = None,
        timeout: float | None = None,
    ) -> Turn:
        """Ask a question, without waiting for its answer.

        Once this returns the question is safe in the store, even if the process is then killed.

        Args:
            text: The text of the question.
            data: Data to send after the text.
            parts: Further parts, sent last. A question needs text, data or parts.
            message_id: Your own id for it. A repeat with that id sends nothing, and returns the
                first one's turn.
            retries: How often to ask again after a failure, of another holder if there is one.
                The peer may have acted before it failed.
            returns: A type that ``data_as`` takes. An agent is asked for JSON that fits it.
            until: A test of a reply. The turn ends at the first reply that passes it. The default
                is the conversation's.
            timeout: Seconds to find the peer and send. The default is the endpoint's ``timeout``.

        Returns:
            The turn.

        Raises:
            NotSentError: The question is not queued. The subclass says why.
            CotalTimeoutError: The broker or the peer could not be reached in time.
            UsageError: The conversation has another question with this ``message_id``.
            StoreError: The store cannot be used.
        """
        content = write_content(text, data, parts, converter=self._access.converter)
        question = self._question(content, message_id, retries, returns, until)
        return self._start(question, self._access.deadline(timeout), returns, until)

    def ask(
        self,
        text: str | None = None,
        *,
        data: Any = None,
        parts: Parts | None = None,
        message_id: str | None = None,
        retries: int = 0,
        returns: Any = None,
        until: Callable[[Reply], object] | None = None,
        timeout: float | None = ASK_TIMEOUT,
    ) -> Reply:
        """Ask a question and wait for the turn to end, as ``send(...).result()`` does.

        A question that is still queued when the wait ends is not sent.

        Args:
            text: The text of the question.
            data: Data to send after the text.
            parts: Further parts, sent last.
            message_id: As for ``send``.
            retries: As for ``send``.
            returns: As for ``send``.
            until: As for ``send``.
            timeout: Seconds for the whole call.

        Returns:
            The reply that ended the turn.

        Raises:
            CotalError: Any of the errors of ``send`` and of ``Turn.result``.
        """
        deadline = deadline_after(timeout, ASK_TIMEOUT)
        content = write_content(text, data, parts, converter=self._access.converter)
        question = self._question(content, message_id, retries, returns, until)
        turn = self._start(replace(question, needs_waiter=True), deadline, returns, until)
        return turn._reply(*turn._answer(deadline))

    def records(self) -> list[dict[str, Any]]:
        """Flatten the turns, for ``pandas.DataFrame``.

        Returns:
            One flat dict for each turn, with its question, its answer or error, and its timings.
        """
        return [turn._flatten() for turn in self.turns]

    def live(self) -> LiveView:
        """Show the conversation in a notebook, redrawn as turns and replies come.

        While a turn is open it shows what the agent is doing, if its events may be read.

        Returns:
            The view.

        Raises:
            UsageError: This is not a notebook.
        """
        read = partial(self._read_transcript, {})
        key = f"{self._key.target} {self.id or id(self)}"
        return self._access.show_live(LiveTranscript(key, read, ends=False))

    def delete(self) -> bool:
        """Remove the conversation from the store, with all of its text.

        Its queued questions are never sent. The broker keeps its DMs until they expire, and an
        agent keeps what it has read.

        Returns:
            Whether the store had the conversation. The same ``id`` with another peer or role is
            another conversation, which stays.

        Raises:
            StoreError: The store cannot be used.
        """
        return self._access.client().delete(lambda tx: list(filter(None, [self._find_context(tx)])))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Conversation) or self._key != other._key:
            return False
        is_same_context = self._context_id is not None and self._context_id == other._context_id
        return self is other or self.id is not None or is_same_context

    def __hash__(self) -> int:
        return hash(self._key)

    def __repr__(self) -> str:
        named = "" if self.id is None else f" {names.quoted(self.id)}"
        return f"<Conversation{named} with {self._key.target}>"

    def _repr_html_(self) -> str:
        return transcript.transcript(*self._read_transcript({}))

    def _read_transcript(self, known: dict[object, TurnText]) -> tuple[str, list[TurnText]]:
        """The title and the turns. ``known`` caches the ended turns from one call to the next."""
        last = self._load_turns(last=transcript.MAX_TURNS + 1)
        title = repr(self)[1:-1]
        if len(last) > transcript.MAX_TURNS:
            title += f", the last {transcript.MAX_TURNS} turns"
        texts = {}
        for turn in last[-transcript.MAX_TURNS :]:
            record = turn._record
            key = record.id, record.state, record.last_seq
            texts[key] = known[key] if record.finished and key in known else turn._text()
        known.clear()
        known.update(texts.items())
        return title, list(texts.values())

    def _question(
        self, content: str, message_id: str | None, retries: int, returns: Any, until: Until | None
    ) -> Question:
        if returns is not None and (until or self._until):
            raise TypeError("give returns or until, not both: each says which reply is the answer")
        return Question(
            self._route,
            content,
            check_message_id(message_id),
            check_count(retries, "retries", least=0),
            self._access.schema_of(returns),
            self._marks,
            custom_end=bool(_check_until(until) or self._until),
        )

    def _start(
        self, question: Question, deadline: float, returns: Any = None, until: Until | None = None
    ) -> Turn:
        client = self._access.client_by(deadline)
        record = client.start(self._key, self._context_id, question, deadline, self._secret)
        self._context_id = record.context_id
        turn = Turn(self, record, returns)
        turn._until = until or turn._until
        if turn._until:
            turn._keep_testing(client)
        return turn

    def _find_context(self, tx: Transaction) -> str | None:
        return turns.find_conversation(tx, self._key, self._context_id)

    def _load_turns(self, last: int | None, up_to: int | None = None) -> list[Turn]:
        def load(tx: Transaction) -> list[TurnRecord]:
            context_id = self._find_context(tx)
            return turns.of_conversation(tx, context_id, last, up_to) if context_id else []

        return [Turn(self, record) for record in self._access.client().read(load) or ()]


def find_conversations(
    access: TurnAccess, state: str | None, limit: int | None, name: str | None = None
) -> list[Conversation]:
    if state is not None:
        names.check_choice(state, "state", get_args(TurnState))
    if limit is not None:
        check_count(limit, "limit")
    query = partial(turns.conversations, state=state, limit=limit, name=name)
    return [_stored_conversation(access, *row) for row in access.client().read(query) or ()]


def find_turn(access: TurnAccess, turn_id: str, returns: Any = None) -> Turn | None:
    def load(tx: Transaction) -> Turn | None:
        record = turns.get(tx, turn_id)
        if record is None:
            return None
        key = turns.key_of(tx, record.context_id)
        conversation = _stored_conversation(access, key, record.context_id)
        conversation._marks = record.marks
        return Turn(conversation, record, returns)

    names.check_text(turn_id, "turn_id")
    return access.client().read(load)


def _stored_conversation(access: TurnAccess, key: ConversationKey, context_id: str) -> Conversation:
    kind, _, target = key.target.partition(" ")
    conversation = Conversation(
        access, route_to("anycast" if kind == "role" else "dm", target), key.name
    )
    conversation._context_id = context_id
    return conversation


def _check_until(until: Until | None) -> Until | None:
    if until is not None:
        check_function(until, "until")
    return until
