"""Conversations with a peer or a role, their turns, and the replies in those."""

from __future__ import annotations

import contextlib
import math
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from datetime import datetime, timezone
from functools import partial
from time import monotonic
from typing import Any, NamedTuple, NoReturn, TypeVar, get_args, overload

from attrs import field, frozen
from cattrs import BaseConverter

from cotal_sync._arguments import check_count, check_flag, check_function, deadline_after
from cotal_sync._config.options import ASK_TIMEOUT
from cotal_sync._notebook import transcript
from cotal_sync._notebook.live import LiveView
from cotal_sync._notebook.transcript import LiveTranscript, ShowLive, TurnText
from cotal_sync._store import turns
from cotal_sync._store.store import Transaction
from cotal_sync._store.turn_record import TurnRecord
from cotal_sync._store.turns import ConversationKey
from cotal_sync._turns import messages, outcomes
from cotal_sync._turns.client import Question, TurnClient, key_for
from cotal_sync._turns.follower import Watch
from cotal_sync._turns.passes import TurnNews
from cotal_sync._wire import extensions, jsontext, names, progress
from cotal_sync._wire.envelopes import Parts, Route, check_message_id, route_to, write_content
from cotal_sync._wire.jsontext import Json
from cotal_sync._wire.messages import Message, Receipt, Sender, read_message
from cotal_sync._wire.schema import json_schema
from cotal_sync.errors import CotalError, CotalTimeoutError, NoReplyError, StoreError, UsageError
from cotal_sync.types import TurnState

T = TypeVar("T")

_MAX_ID = 512
#: Seconds for the last things that a wait does once its time has run out.
_LAST_LOOK = 0.25
#: Seconds for which a list of replies waits for one that a sibling process is still storing.
_WAIT_FOR_SIBLINGS = 1.0


@frozen
class Reply:
    """One message of a turn's answer. ``seq`` is what ``stream(after=...)`` takes.

    That is its place in the broker's stream of DMs, except for progress that shares a DM.
    ``is_final`` says whether it is the turn's result. ``is_restart`` says that the peer has begun
    the work again, after a failure, so that the progress before this reply no longer counts.
    """

    seq: int
    message: Message = field(repr=lambda message: names.quoted(transcript.content_of(message)))
    is_final: bool = field(default=False, eq=False)
    _converter: BaseConverter | None = field(default=None, repr=False, eq=False)
    _returns: Any = field(default=None, repr=False, eq=False)
    is_restart: bool = field(default=False, eq=False, kw_only=True)

    @property
    def text(self) -> str:
        """The text parts, one to a line."""
        return self.message.text

    @property
    def data(self) -> Any:
        """The value of the first data part, or None. With ``returns=``, the answer's JSON."""
        return self.message.data

    @property
    def value(self) -> Any:
        """``data`` as the type that ``returns=`` gave. In another process, use ``data_as``."""
        if self._returns is None:
            raise UsageError("value needs the type that returns= gives; use data_as() here")
        return self.data_as(self._returns)

    @property
    def sender(self) -> Sender:
        """Who sent it."""
        return self.message.sender

    def data_as(self, cls: type[T], *, converter: BaseConverter | None = None) -> T:
        """Read ``data`` as a type, strictly.

        Args:
            cls: A dataclass, an attrs class, a pydantic model, or a type such as ``list[Order]``.
            converter: A cattrs converter to use in place of the endpoint's.

        Returns:
            The value.

        Raises:
            DataMismatchError: The data does not fit. The error names the path.
        """
        return self.message.data_as(cls, converter=converter or self._converter)

    def _repr_html_(self) -> str:
        return transcript.message_html(self.message)


Until = Callable[[Reply], object]


class TurnAccess(NamedTuple):
    """How a conversation reaches its endpoint, in whichever process it finds itself."""

    #: Gives the client of the endpoint's present session, connecting by a deadline if need be.
    client_by: Callable[[float], TurnClient]
    #: Turns a call's ``timeout`` into a deadline.
    deadline: Callable[[float | None], float]
    converter: BaseConverter | None
    show_live: ShowLive

    def client(self) -> TurnClient:
        return self.client_by(self.deadline(None))

    def schema_of(self, returns: Any) -> Json | None:
        return None if returns is None else json_schema(returns, self.converter)


class Turn:
    """One question in a conversation, and its replies.

    It lives in the store, so any process with the same identity and store can follow it.
    Iterating gives each reply as it comes, from the first, and ends with the turn. That raises
    what ``result()`` would, and waits without limit; ``stream()`` takes a timeout.
    """

    def __init__(self, conversation: Conversation, record: TurnRecord, returns: Any = None) -> None:
        self._conversation = conversation
        self._access = conversation._access
        self._record = record
        self._returns = returns
        self._until = conversation._until if record.custom_end else None
        #: The replies that ``until`` has been shown, up to this sequence.
        self._tested_seq = 0
        self._testing = threading.RLock()
        self._made_at = monotonic()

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
        return read_message(jsontext.load(self._question_body()))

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
        return outcomes.error_of(self._access.client().load(self.id), self)

    @property
    def peer(self) -> Sender | None:
        """Who has the question, or had it last. None until that is known."""
        record = self._poll()
        if record.peer is None or (record.role and record.is_unsent):
            return None
        return Sender(record.peer, record.peer_name or "", record.role)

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
        return f"Turn with {outcomes.asked_of(self._record)}", [text]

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

    def _reply(self, seq: int, envelope: Json, *, is_restart: bool = False) -> Reply:
        is_final = seq == self._record.result_seq
        # If ``until`` ended the turn within a DM of progress, the result is its last report.
        message = read_message(progress.split_reports(envelope)[-1] if is_final else envelope)
        converter = self._access.converter
        return Reply(seq, message, is_final, converter, self._returns, is_restart=is_restart)

    def _replies_in(self, rows: list[tuple[int, Json]], after: int) -> list[Reply]:
        """The replies in the DMs that follow ``after``. A DM of progress may hold several."""
        reports = [each for row in rows for each in progress.number_reports(*row)]
        return [
            self._reply(
                seq, each, is_restart=bool(after or index) and progress.is_first_report(each)
            )
            for index, (seq, each) in enumerate(reports)
        ]

    def _question_body(self, deadline: float | None = None) -> bytes:
        client = self._access.client()
        content = client.question_of(self.id, deadline)
        return messages.question_body(self._record, client.settings.space.name, content)

    # Fetching.

    def _poll(self, deadline: float | None = None) -> TurnRecord:
        if not self._record.finished:
            deadline = self._access.deadline(None) if deadline is None else deadline
            client = self._access.client_by(deadline)
            client.refresh(self._record, deadline)
            self._test_replies()
            self._record = client.load(self.id, deadline).record
        return self._record

    def _fetch_replies(self, after: int, deadline: float) -> list[Reply]:
        client = self._access.client_by(deadline)
        client.refresh(self._record, deadline, wait_for_siblings=_WAIT_FOR_SIBLINGS)
        self._test_replies()
        self._record, rows = client.load_replies(self.id, after, deadline)
        return self._replies_in(rows, after)

    def _test_replies(self) -> None:
        """Show ``until`` each new reply once, and end the turn at the first that passes."""
        if self._until is None:
            return
        client = self._access.client()
        with self._testing:
            record, rows = client.load_replies(self.id, self._tested_seq)
            for seq, envelope in rows:
                if record.finished and seq >= (record.result_seq or 0):
                    return
                is_error = extensions.find_part(envelope, extensions.ERROR)
                shown = [] if is_error else self._replies_in([(seq, envelope)], self._tested_seq)
                for count, reply in enumerate(shown, 1):
                    if self._until(reply):
                        client.accept(self.id, seq, progress.keep_reports(envelope, count))
                        return
                self._tested_seq = seq

    def _keep_testing(self, client: TurnClient) -> None:
        """Run ``until`` as replies come, so that the turn ends although nobody waits for it."""

        def test() -> None:
            with contextlib.suppress(Exception):  # Whoever waits runs it again, and gets the error.
                self._test_replies()

        def on_news(news: TurnNews | CotalError) -> None:
            if isinstance(news, TurnNews) and news.record.last_seq > self._tested_seq:
                client.run_job(test, self.id)

        client.watch(Watch(self.id, on_news, is_waiting=False))

    # Waiting.

    def _result(self, deadline: float) -> tuple[int, Json]:
        with self._carried_by_errors():
            news = self._wait(deadline)
            while self._until and news and not news.record.finished:
                self._test_replies()
                news = self._wait(deadline, past=news.record.revision)
            if news and self._until:
                self._test_replies()
                news = self._access.client().load(self.id)
            return self._outcome(news)

    def _wait(self, deadline: float, past: int | None = None) -> TurnNews | None:
        """The turn once it has ended, or has changed if ``until`` or ``past`` asks for that."""
        last_look = max(deadline, monotonic() + _LAST_LOOK)
        client = self._access.client_by(last_look)
        if self._record.finished:
            return client.load(self.id, last_look)
        if last_look > deadline and past is None:
            with contextlib.suppress(CotalTimeoutError):
                if self._poll(last_look).finished:
                    return client.load(self.id)
        return client.wait(self.id, deadline, past=-1 if self._until and past is None else past)

    def _outcome(self, news: TurnNews | None) -> tuple[int, Json]:
        """The result of a wait. ``news`` is None if its time has run out."""
        client = self._access.client()
        news = news or client.load(self.id, monotonic() + _LAST_LOOK)
        record = self._record = news.record
        if not record.finished:
            raise self._no_reply(client)
        if error := outcomes.error_of(news, self):
            raise error
        assert record.result_seq and news.result
        return record.result_seq, news.result

    def _stream(self, deadline: float, after: int) -> Iterator[Reply]:
        first_dm, had = progress.read_seq(after)
        shown = first_dm - 1 if had else first_dm  # The last DM that has been given in full.
        with self._carried_by_errors():
            news = self._wait(deadline, past=-1)
            while True:
                record = news.record if news else self._record
                if record.last_seq > shown or not news:
                    for reply in self._replies_up_to(record if news else None, shown, deadline):
                        shown, place = progress.read_seq(reply.seq)
                        if shown != first_dm or not 0 < place <= had:
                            yield reply
                if news is None or record.finished:
                    self._outcome(None if self._until else news)
                    return
                news = self._wait(deadline, past=record.revision)

    def _replies_up_to(self, seen: TurnRecord | None, after: int, deadline: float) -> list[Reply]:
        """The replies that a stream can give next, with none missing before them.

        Siblings store replies in any order. A fetch waits for those before the newest that was
        ``seen``, so a reply that is newer still must wait for the next fetch.
        """
        last_look = min(max(deadline, monotonic() + _LAST_LOOK), self._access.deadline(None))
        try:
            fetched = self._fetch_replies(after, last_look)
        except CotalTimeoutError:  # During an outage, what the store has is all that there is.
            self._record, rows = self._access.client().load_replies(self.id, after)
            fetched = self._replies_in(rows, after)
        last = min(seen.last_seq if seen else math.inf, self._record.result_seq or math.inf)
        return [reply for reply in fetched if progress.read_seq(reply.seq)[0] <= last]

    def _answer(self, deadline: float) -> tuple[int, Json]:
        """An ask's wait. If that ends before the question has gone, the question does not go."""
        try:
            return self._result(deadline)
        except BaseException:
            self._stop_wanting()
            raise

    def _stop_wanting(self) -> None:
        if not self._record.finished:
            with contextlib.suppress(CotalError):
                self._access.client().pause(self.id, monotonic() + _LAST_LOOK)

    @contextlib.contextmanager
    def _carried_by_errors(self) -> Iterator[None]:
        """The question is stored, so whoever gets an error must be able to wait for it again."""
        try:
            yield
        except CotalError as error:
            error.turn = self
            raise

    def _no_reply(self, client: TurnClient) -> CotalError:
        if client.store.failure:
            return StoreError(client.store.failure)
        record = self._record
        why = client.explain(record, self._made_at)
        receipt = None
        if record.question_id and record.question_seq is not None:
            body = self._question_body(monotonic() + _LAST_LOOK)
            receipt = Receipt(record.question_id, record.question_seq, False, body)
        text = f"no answer from {outcomes.asked_of(record)} in time; {why.text}"
        return NoReplyError(text, reason=why.reason, receipt=receipt, turn=self)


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
        #: With no name, this makes the context id, so threads that send first agree on that id.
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
        turn = self._start(question._replace(needs_waiter=True), deadline, returns, until)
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

    def delete(self) -> None:
        """Remove the conversation from the store, with all of its text.

        Its queued questions are never sent. The broker keeps its DMs until they expire, and an
        agent keeps what it has read.

        Raises:
            StoreError: The store cannot be used.
        """
        self._access.client().delete(lambda tx: list(filter(None, [self._find_context(tx)])))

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
        """``known`` keeps the turns that have ended between calls, which then read them once."""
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
        return self._context_id if self.id is None else turns.find_conversation(tx, self._key)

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

    # A database may refuse any other text, which is no turn's id anyway.
    is_plain = names.check_text(turn_id, "turn_id").isascii() and turn_id.isprintable()
    return access.client().read(load) if is_plain else None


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
