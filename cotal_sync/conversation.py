"""Conversations with a peer or a role, their turns, and the replies in those."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from time import monotonic
from typing import Any, NoReturn, TypeVar

from attrs import field, frozen
from cattrs import BaseConverter

from cotal_sync._arguments import check_count, check_function, deadline_after
from cotal_sync._config.options import ASK_TIMEOUT
from cotal_sync._conversations.driver import NewTurn, TurnDriver
from cotal_sync._notebook import transcript
from cotal_sync._rules import turns as rules
from cotal_sync._rules.turns import TurnRecord
from cotal_sync._store.turns import ConversationKey
from cotal_sync._wire import extensions, jsontext, names
from cotal_sync._wire.envelopes import Parts, Route, seal, write_content
from cotal_sync._wire.jsontext import Json
from cotal_sync._wire.messages import Message, Receipt, Sender, read_message
from cotal_sync._wire.presence import read_condition
from cotal_sync.errors import (
    CotalError,
    CotalTimeoutError,
    NoReplyError,
    NotSentError,
    PeerFailedError,
    StoreError,
    TurnCancelledError,
)
from cotal_sync.types import TurnState

T = TypeVar("T")

_MAX_ID = 512
_SHORTEST_PAUSE = 0.02
_LONGEST_PAUSE = 0.5
# A wait that has no time left still takes one look.
_LAST_LOOK = 0.25


@frozen
class Reply:
    """One message of a turn's answer. ``seq`` is its place in the broker's stream of DMs."""

    seq: int
    message: Message = field(repr=lambda message: names.quoted(transcript.content_of(message)))
    _converter: BaseConverter | None = field(default=None, repr=False, eq=False)

    @property
    def text(self) -> str:
        """The text parts, one to a line."""
        return self.message.text

    @property
    def data(self) -> Any:
        """The value of the first data part, or None."""
        return self.message.data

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


@frozen
class TurnAccess:
    """How a conversation reaches its endpoint, in whichever process it finds itself."""

    #: Gives the driver of the endpoint's present session, connecting by a deadline if need be.
    driver: Callable[[float], TurnDriver]
    #: Turns a call's ``timeout`` into a deadline.
    deadline: Callable[[float | None], float]
    converter: BaseConverter | None = None

    def reply(self, seq: int, envelope: Json) -> Reply:
        return Reply(seq, read_message(envelope), self.converter)


class Turn:
    """One question in a conversation, and its replies.

    It lives in the store, so any process with the same identity and store can follow it.
    Iterating gives each reply as it comes, from the first, and ends with the turn. That raises
    what ``result()`` would, and waits without limit; ``stream()`` takes a timeout.
    """

    def __init__(self, access: TurnAccess, record: TurnRecord, until: Until | None) -> None:
        self._access = access
        self._record = record
        self._until = until if record.custom_end else None
        #: The replies that ``until`` has been shown, up to this sequence.
        self._judged_seq = 0
        self._made_at = monotonic()

    @property
    def id(self) -> str:
        """The id of the question's message."""
        return self._record.id

    @property
    def question(self) -> Message:
        """The question. Its ``ts`` is not that of the message that was sent."""
        return read_message(jsontext.load(self._question_body(self._driver())))

    @property
    def state(self) -> TurnState:
        """Where the turn stands, once whatever has arrived has been fetched."""
        self._poll()
        return self._record.state

    @property
    def confirmed(self) -> bool:
        """Whether the turn has ended, and it is known how.

        The end of an agent's turn is inferred from its status, and this is False if that left a
        doubt. A ``done`` turn may then have been cut short, and a failure may be another asker's.
        """
        return self.done() and not self._record.end_unseen

    def done(self) -> bool:
        """Fetch what has arrived, without waiting for the peer.

        Returns:
            Whether the turn has ended, in any way.
        """
        self._poll()
        return self._record.finished

    def replies(self) -> list[Reply]:
        """Fetch what has arrived, without waiting for the peer.

        Returns:
            The replies so far, in order.

        Raises:
            CotalTimeoutError: The broker did not answer within the endpoint's ``timeout``.
            StoreError: The store cannot be used.
        """
        self._poll()
        return [self._access.reply(*row) for row in self._load(self._driver())]

    def result(self, timeout: float | None = ASK_TIMEOUT) -> Reply:
        """Wait for the turn to end.

        Args:
            timeout: Seconds to wait.

        Returns:
            The turn's last reply.

        Raises:
            NoReplyError: The turn has not ended in time. It goes on, and can be waited for again.
            PeerFailedError: The agent failed or went offline, or its replies cannot be read.
            RemoteError: The peer's handler failed for good.
            TurnCancelledError: The turn was cancelled.
            StoreError: The store cannot be used.
        """
        return self._access.reply(*self._result(deadline_after(timeout, ASK_TIMEOUT)))

    def stream(self, timeout: float | None = None, *, after: int = 0) -> Iterator[Reply]:
        """Give each reply as it comes, from the first, until the turn ends.

        Args:
            timeout: Seconds for the whole turn. By default there is no limit.
            after: The ``seq`` of the last reply that you have had, to go on from there.

        Returns:
            An iterator of the replies. After the last, it raises what ``result()`` would.
        """
        deadline = deadline_after(timeout, float("inf"))
        check_count(after, "after", least=0)
        return (self._access.reply(*row) for row in self._follow(deadline, after))

    def cancel(self) -> bool:
        """Give the turn up. A question that is still queued is never sent.

        One that has been sent cannot be called back. An agent that has it gets no other
        question from this identity until it is idle.

        Returns:
            False if the turn had ended already.
        """
        driver = self._driver()
        cancelled = driver.change(self.id, lambda turn, now: rules.cancel(turn))
        self._load(driver)
        return cancelled

    def __iter__(self) -> Iterator[Reply]:
        return self.stream()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Turn) and other.id == self.id

    def __hash__(self) -> int:
        return hash(self.id)

    def __repr__(self) -> str:
        return f"<Turn {self.id}, {self._record.state} when last seen>"

    def __reduce__(self) -> NoReturn:
        raise TypeError("a turn cannot be pickled; pass on its conversation's id instead")

    def _repr_html_(self) -> str:
        return transcript.transcript(f"Turn with {self._asked}", [self._text()])

    def _text(self) -> transcript.TurnText:
        messages = [reply.message for reply in self.replies()]
        return transcript.TurnText(self.question, messages, self._record.state)

    @property
    def _asked(self) -> str:
        record = self._record
        if record.peer is None:
            return f"role {record.role!r}"
        return names.quoted(record.peer_name or record.peer)

    def _ends_with(self, reply: Reply) -> bool:
        """Whether this is known to be the last reply. It fetches nothing."""
        return self._record.finished and self._record.result_seq == reply.seq

    def _driver(self) -> TurnDriver:
        return self._access.driver(self._access.deadline(None))

    def _load(self, driver: TurnDriver, after: int = 0) -> list[tuple[int, Json]]:
        self._record, replies = driver.load(self.id, after)
        return replies

    def _question_body(self, driver: TurnDriver) -> bytes:
        record = self._record
        if record.peer:
            return seal(driver.question_of(record), "dm", record.peer)
        return seal(driver.question_of(record), "anycast", str(record.role))

    def _poll(self) -> None:
        record = self._record
        has_unjudged = self._until and record.may_be_accepted and self._judged_seq < record.last_seq
        if record.phase == "closed" and not has_unjudged:
            return
        deadline = self._access.deadline(None)
        driver = self._access.driver(deadline)
        # A step that learns who holds a role, or sends the question, leaves more to be done.
        for _ in range(2):
            before = self._record.peer, self._record.phase
            self._step(driver, deadline, thorough=True)
            if before == (self._record.peer, self._record.phase):
                break

    def _step(self, driver: TurnDriver, deadline: float, *, thorough: bool) -> None:
        driver.watch(self.id, with_until=self._until is not None)
        self._load(driver, self._record.read_seq)
        driver.step(self._record, deadline, thorough=thorough)
        if self._until:
            self._judge(driver, self._until)
        self._load(driver, self._record.read_seq)

    def _judge(self, driver: TurnDriver, until: Until) -> None:
        for seq, envelope in self._load(driver, self._judged_seq):
            if not self._record.may_be_accepted or extensions.find_part(envelope, extensions.ERROR):
                return
            if until(self._access.reply(seq, envelope)):
                break
            self._judged_seq = seq
        else:
            return
        driver.change(self.id, lambda turn, now: rules.finish(turn, seq))

    def _follow(self, deadline: float, shown: int = 0) -> Iterator[tuple[int, Json]]:
        pause = _SHORTEST_PAUSE
        while True:
            driver = self._driver()
            events = driver.events()
            # During an outage the look times out, and the next one is as good.
            with contextlib.suppress(CotalTimeoutError):
                limit = min(max(deadline, monotonic() + _LAST_LOOK), self._access.deadline(None))
                self._step(driver, limit, thorough=False)
            for seq, envelope in self._load(driver, shown):
                if seq <= (self._record.result_seq or seq):
                    shown = seq
                    pause = _SHORTEST_PAUSE
                    yield seq, envelope
            if self._record.finished:
                self._raise_failure(driver)
                return
            if monotonic() >= deadline:
                raise self._no_reply(driver)
            with contextlib.suppress(CotalTimeoutError):
                driver.pause(events, max(0, min(pause, deadline - monotonic())))
            pause = min(_LONGEST_PAUSE, pause * 1.5)

    def _result(self, deadline: float) -> tuple[int, Json]:
        replies = list(self._follow(deadline))
        # What an agent said in its next turn may have been given before this one was seen to end.
        return next(reply for reply in reversed(replies) if reply[0] == self._record.result_seq)

    def _raise_failure(self, driver: TurnDriver) -> None:
        record = self._record
        if record.state == "cancelled":
            raise TurnCancelledError("the turn was cancelled")
        if record.state != "failed":
            return
        if record.failure is None:
            _, envelope = self._load(driver, (record.result_seq or 0) - 1)[0]
            raise extensions.remote_error(envelope) or CotalError("the turn failed")
        raise self._peer_failure(record.failure)

    def _peer_failure(self, failure: Json) -> CotalError:
        reason = failure["reason"]
        condition = failure["condition"] and read_condition(failure["condition"])
        if condition:
            detail = f": {names.quoted(condition.message)}" if condition.message else ""
            why = f"ended its turn with the condition {condition.code}{detail}"
            if self._record.end_unseen:
                why += "; that may have been its turn for another message, so see replies()"
        elif reason == "stream lost":
            why = "was asked before the broker lost its DMs, so its answer cannot be followed"
        elif reason == "inbox lost":
            why = (
                "was asked before the creds were minted again, and what it said since is in an "
                "inbox that only the old ones could read; see replies(), and ask again"
            )
        elif reason == "offline":
            why = "is offline"
        elif reason == "restarted":
            why = "has restarted since its last reply, so its answer may be incomplete"
        elif reason == "ignored":
            why = "went idle without replying, and has been given the next question"
        else:
            return NotSentError(f"the question was {reason}")
        who = f"the agent {self._asked}" if self._record.to_agent else self._asked
        return PeerFailedError(f"{who} {why}", condition=condition, turn=self)

    def _no_reply(self, driver: TurnDriver) -> NoReplyError:
        record = self._record
        why = driver.explain(record, self._made_at)
        receipt = None
        if record.question_seq is not None:
            receipt = Receipt(record.id, record.question_seq, False, self._question_body(driver))
        return NoReplyError(
            f"no answer from {self._asked} in time; {why.text}",
            reason=why.reason,
            receipt=receipt,
            turn=self,
        )


class Conversation:
    """A series of questions to one peer or role, which share one ``contextId``.

    ``CotalEndpoint.conversation()`` makes one. With a role, it stays with the holder that first
    answers, for as long as that holder is live.
    """

    def __init__(
        self, access: TurnAccess, route: Route, name: str | None, until: Until | None
    ) -> None:
        if name is not None and not 1 <= len(names.check_text(name, "id")) <= _MAX_ID:
            raise ValueError(f"id must have 1 to {_MAX_ID} characters")
        self._access = access
        self._route = route
        kind = "role" if route.kind == "anycast" else "peer"
        self._key = ConversationKey(name, f"{kind} {route.target}")
        self._until = _check_until(until)
        self._context_id: str | None = None

    @property
    def id(self) -> str | None:
        """The id that resumes it in another process, if it was given one."""
        return self._key.name

    @property
    def turns(self) -> list[Turn]:
        """Its turns, oldest first, whichever process sent them."""
        driver = self._access.driver(self._access.deadline(None))
        records = driver.find(self._key, self._context_id)
        return [Turn(self._access, record, self._until) for record in records]

    def send(
        self,
        text: str | None = None,
        *,
        data: Any = None,
        parts: Parts | None = None,
        until: Callable[[Reply], object] | None = None,
        timeout: float | None = None,
    ) -> Turn:
        """Ask a question, without waiting for its answer.

        Once this returns the question is safe in the store, even if the process is then killed.

        Args:
            text: The text of the question.
            data: Data to send after the text.
            parts: Further parts, sent last. A question needs text, data or parts.
            until: A test of a reply. The turn ends at the first reply that passes it, in place of
                the usual rule. The default is the conversation's.
            timeout: Seconds to find the peer and send. The default is the endpoint's ``timeout``.

        Returns:
            The turn.

        Raises:
            NotSentError: The question is not queued. The subclass says why.
            StoreError: The store cannot be used.
        """
        content = write_content(text, data, parts, converter=self._access.converter)
        return self._send(content, _check_until(until), self._access.deadline(timeout))

    def ask(
        self,
        text: str | None = None,
        *,
        data: Any = None,
        parts: Parts | None = None,
        until: Callable[[Reply], object] | None = None,
        timeout: float | None = ASK_TIMEOUT,
    ) -> Reply:
        """Ask a question and wait for the turn to end, as ``send(...).result()`` does.

        Args:
            text: The text of the question.
            data: Data to send after the text.
            parts: Further parts, sent last.
            until: As for ``send``.
            timeout: Seconds for the whole call.

        Returns:
            The turn's last reply.

        Raises:
            CotalError: Any of the errors of ``send`` and of ``Turn.result``.
        """
        deadline = deadline_after(timeout, ASK_TIMEOUT)
        content = write_content(text, data, parts, converter=self._access.converter)
        turn = self._send(content, _check_until(until), deadline, is_ask=True)
        return self._access.reply(*await_answer(turn, deadline))

    def _send(
        self, content: str, until: Until | None, deadline: float, *, is_ask: bool = False
    ) -> Turn:
        until = until or self._until
        new = NewTurn(self._key, self._context_id, self._route, content, until is not None, is_ask)
        record = self._access.driver(deadline).start(new, deadline)
        self._context_id = record.context_id
        return Turn(self._access, record, until)

    def __repr__(self) -> str:
        named = "" if self.id is None else f" {names.quoted(self.id)}"
        return f"<Conversation{named} with {self._key.target}>"

    def _repr_html_(self) -> str:
        turns = self.turns
        title = repr(self)[1:-1]
        if len(turns) > transcript.MAX_TURNS:
            title += f", the last {transcript.MAX_TURNS} of {len(turns)} turns"
        return transcript.transcript(title, [t._text() for t in turns[-transcript.MAX_TURNS :]])


def ask_agent(
    access: TurnAccess, route: Route, content: str, recorded: str | None, deadline: float
) -> tuple[int, Json]:
    """An ask as a turn of its own: a new one, or the one ``recorded`` under this id."""
    if recorded:
        turn = Turn(access, access.driver(deadline).load(recorded)[0], None)
    else:
        turn = Conversation(access, route, None, None)._send(content, None, deadline, is_ask=True)
    return await_answer(turn, deadline)


def await_answer(turn: Turn, deadline: float) -> tuple[int, Json]:
    """A turn's last reply. If the caller stops waiting, its question holds up no other."""
    try:
        return turn._result(deadline)
    except StoreError:
        raise
    except BaseException:
        with contextlib.suppress(CotalError):
            turn._driver().give_up(turn.id)
        raise


def _check_until(until: Until | None) -> Until | None:
    if until is not None:
        check_function(until, "until")
    return until
