"""A message in the application's hands."""

from __future__ import annotations

import logging
import traceback
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn, Protocol, TypeVar, cast

from cattrs import BaseConverter

from cotal_sync._arguments import check_seconds
from cotal_sync._engine import BaseEngine, DeliveryAttempt, DmOnlyEngine, Failure, Settings
from cotal_sync._notebook import transcript
from cotal_sync._rules.backoff import retry_delay
from cotal_sync._rules.lifecycle import Lifecycle
from cotal_sync._rules.retrying import OTHER_ATTEMPTS
from cotal_sync._runtime.logs import log, log_message
from cotal_sync._runtime.progress import ProgressStream
from cotal_sync._runtime.threads import may_wait
from cotal_sync._wire import envelopes, extensions, jsontext, marks, names
from cotal_sync._wire.envelopes import Parts, Route
from cotal_sync._wire.jsontext import Json
from cotal_sync._wire.messages import Message, Receipt, Sender, read_message, read_sender
from cotal_sync._wire.parts import read_data, read_text
from cotal_sync._wire.progress import end_of_report
from cotal_sync._wire.structure import data_as
from cotal_sync.errors import NotConnectedError, UsageError
from cotal_sync.types import MessageKind

T = TypeVar("T")

NOUNS = {"dm": "DM", "anycast": "task", "channel": "post", "turn": "turn"}
_LONGEST_ERROR = 4000
_MAX_FRAMES = 50
_MAX_CAUSES = 20
NEVER_SETTLED = Failure(
    "it was received again and again, and never settled: its loop raised or was left, or its "
    "process died",
    "the receiver kept failing on it",
    final="crashed",
)


class DeliverySession(Protocol):
    """What a delivery and its handler need from the ``Session`` that it came through."""

    base_engine: BaseEngine
    lifecycle: Lifecycle
    settings: Settings
    sender: Json

    def post(self, function: Callable[..., object], /, *args: Any) -> bool: ...

    def emit(self, event: str, payload: Any, /) -> None: ...

    def deadline(self, timeout: float | None) -> float: ...

    def check_process(self) -> None: ...

    def check_usable(self) -> None: ...

    def reads_dms(self) -> bool: ...

    def note_hand_back(self, attempt: DeliveryAttempt) -> None: ...

    def send(
        self, route: Route, content: str, mentions: tuple[str, ...], deadline: float
    ) -> Receipt: ...


class Delivery:
    """A DM, a channel post or a task. Any thread may use it, and settling twice does nothing.

    In a ``with`` block it is acknowledged at the end, or tried again later if the block raises.
    """

    __slots__ = ("_attempt", "_envelope", "_progress", "_returns", "_session", "_shared")

    def __init__(
        self, attempt: DeliveryAttempt, session: DeliverySession, returns: Any = None
    ) -> None:
        inbound = attempt.inbound
        inbound.seen = True
        self._attempt = attempt
        # A post's envelope also goes to other handlers, and to retries.
        self._shared = is_post = inbound.kind == "channel"
        self._envelope = inbound.envelope
        if inbound.may_be_marked and not is_post:
            self._envelope = marks.hide(inbound.envelope)
        self._returns = returns
        self._session = session
        self._progress: ProgressStream | None = None
        if log.isEnabledFor(logging.DEBUG) and type(self) is Delivery:
            log_step(session, attempt, "received")

    @property
    def id(self) -> str:
        """The message's id, which a redelivery keeps."""
        return cast(str, self._envelope["id"])

    @property
    def text(self) -> str:
        """The text parts, one to a line."""
        return read_text(self._envelope.get("parts"))

    @property
    def data(self) -> Any:
        """The value of the first data part, or None."""
        return read_data(self._own_envelope().get("parts"))

    @property
    def value(self) -> Any:
        """For the answer to an ask with ``returns=``: ``data`` as that type."""
        if self._returns is None:
            raise UsageError("value needs the type that an ask's returns= gives; use data_as()")
        return self.data_as(self._returns)

    @property
    def sender(self) -> Sender:
        """Who sent it."""
        return read_sender(self._envelope["from"])

    @property
    def message(self) -> Message:
        """The whole envelope."""
        return read_message(self._own_envelope())

    @property
    def context_id(self) -> str | None:
        """The id that groups the messages of one exchange, or None."""
        context = self._envelope.get("contextId")
        return context if type(context) is str and context else None

    @property
    def seq(self) -> int | None:
        """The message's sequence in the stream that delivered it, or None for a live post."""
        lease = self._attempt.inbound.lease
        return lease.metadata.seq if lease and lease.metadata.seq > 0 else None

    @property
    def kind(self) -> MessageKind:
        """``dm``, ``channel`` or ``anycast``, as the broker vouches for it."""
        return cast(MessageKind, self._attempt.inbound.kind)

    @property
    def channel(self) -> str | None:
        """The channel of a post, or None."""
        return self._envelope.get("channel")

    @property
    def historical(self) -> bool:
        """Whether this is a post from before the join, replayed."""
        return self._attempt.inbound.historical

    @property
    def mentions_me(self) -> bool:
        """Whether the sender mentioned this endpoint."""
        message = self.message
        me = self._session.sender
        if message.mention_ids is not None:
            return me["id"] in message.mention_ids
        return names.fold(me["name"]) in map(names.fold, message.mentions)

    @property
    def durable(self) -> bool:
        """Whether the broker holds a copy that it will deliver again unless acknowledged."""
        return self._attempt.inbound.lease is not None

    @property
    def delivery_count(self) -> int:
        """How often the message has been delivered, to any process, counting this time."""
        lease = self._attempt.inbound.lease
        return (lease.metadata.deliveries if lease else 1) + self._attempt.failures

    @property
    def attempt(self) -> int:
        """Which attempt at the message this is, from 1. Only failures and crashes move it."""
        return self._attempt.number

    @property
    def stopping(self) -> bool:
        """Whether the endpoint has been told to stop. A long handler should then wind up."""
        return self._session.lifecycle.stop_requested

    @property
    def ack_wait(self) -> float | None:
        """Seconds that the broker waits for a verdict or ``working()``; None for a live post."""
        lease = self._attempt.inbound.lease
        return lease.ack_wait if lease else None

    @property
    def lease_lost(self) -> bool:
        """Whether the broker may have given this message to somebody else by now.

        That happens after an outage longer than the ack wait, after ``max_hold``, and after
        ``stop()``. A long task should check it before doing what must not be done twice.
        """
        lease = self._attempt.inbound.lease
        return lease is not None and not self._attempt.settled and lease.lost

    def data_as(self, cls: type[T], *, converter: BaseConverter | None = None) -> T:
        """Read ``data`` as a type, strictly: the string ``"3"`` is no ``int``.

        Args:
            cls: A dataclass, an attrs class, a pydantic model, or a type such as ``list[Order]``.
            converter: A cattrs converter to use in place of the endpoint's.

        Returns:
            The value.

        Raises:
            DataMismatchError: The data does not fit. The error names the path.
            TypeError: The converter has no hook for the type.
        """
        return data_as(self.data, cls, converter=converter or self._session.settings.converter)

    def reply(
        self,
        text: str | None = None,
        *,
        data: Any = None,
        parts: Parts | None = None,
        timeout: float | None = None,
    ) -> Receipt:
        """Answer a DM or a task with a DM to its sender, and a post with a post in its channel.

        Args:
            text: The text of the message.
            data: JSON, or a value such as a dataclass, sent after the text.
            parts: Further parts, sent last. A message needs text, data or parts.
            timeout: Seconds for the whole call. The default is the endpoint's ``timeout`` option.

        Returns:
            The receipt, once the broker has stored the message.

        Raises:
            NotSentError: The message is not stored, and sending it again is safe. The subclass says
                why.
            OutcomeUnknownError: The message was written but not confirmed, and may be stored.
            PermissionDeniedError: The credential does not allow it.
            UsageError: The endpoint is a DM-only reader, which cannot send.
            InheritedError: The delivery was received before a fork.
        """
        deadline = self._session.deadline(timeout)
        if self._progress:
            self._flush_progress(deadline)
        receipt = self._send_back(text, data, parts, deadline)
        self._attempt.answered = True
        return receipt

    def progress(
        self, text: str | None = None, *, data: Any = None, timeout: float | None = None
    ) -> None:
        """Tell the asker how the work is going, without answering yet. A token at a time is fine.

        Each call becomes one of the replies of the asker's turn. Only a conversation reads
        progress, so none is sent to an agent, for an ``ask``, or for a plain message. The first
        call waits for the broker. Later calls return at once, and share five messages a second.

        Args:
            text: The text of the report.
            data: JSON, or a value such as a dataclass, sent after the text.
            timeout: Seconds for the whole call. The default is the endpoint's ``timeout`` option.

        Raises:
            CotalError: Any of the errors of ``reply()``, from this call or an earlier one.
        """
        if text is None and data is None:
            raise ValueError("the message is empty: give text or data")
        session = self._session
        session.check_process()
        deadline = session.deadline(timeout)
        is_first = self._progress is None
        content = envelopes.write_content(
            text, data, [end_of_report(is_first=is_first)], converter=session.settings.converter
        )
        # Only a turn's question gets progress. A reply has the same context, but has a replyTo.
        if self.channel or "replyTo" in self._envelope or not _is_conversation(self.context_id):
            return
        if self._progress is None:
            self._progress = ProgressStream(partial(self._send_back, None, None))
        parts = jsontext.load(jsontext.to_bytes(f"{{{content}}}"))["parts"]
        self._progress.add(parts, len(content), deadline, at_once=is_first)

    def _flush_progress(self, deadline: float | None = None) -> None:
        """Send any queued progress, which must not be overtaken by an answer or a retry."""
        if self._progress and may_wait():
            self._session.check_process()
            self._progress.flush(deadline)

    def _send_back(
        self, text: str | None, data: Any, parts: Parts | None, deadline: float | None
    ) -> Receipt:
        session = self._session
        session.check_process()
        if self._attempt.settled:  # A stop lets an unsettled delivery still reply.
            session.check_usable()
        envelope = self._envelope
        kind = self._attempt.inbound.kind
        context = self.context_id
        content = envelopes.write_content(
            text, data, parts, envelope["id"] or None, context, converter=session.settings.converter
        )
        if kind == "anycast" and _is_conversation(context) and not session.reads_dms():
            content = extensions.with_marker(content, extensions.TASKS_ONLY)
        if depth := extensions.reply_depth(envelope):
            content += f',"{extensions.REPLY_DEPTH}":{min(depth, 2**31) + 1}'
        if (channel := envelope.get("channel")) is None:
            route = envelopes.route_to("dm", envelope["from"]["id"])
        else:
            route = envelopes.route_to("channel", channel)
        return session.send(route, content, (), deadline or session.deadline(None))

    def ack(self) -> None:
        """Say that the message has been handled. A handler that returns does this by itself.

        Raises:
            InheritedError: The delivery was received before a fork.
            NotConnectedError: A DM-only reader has lost the connection that brought it.
        """
        self._tell(self._attempt.dispatcher.ack)

    def nak(self, delay: float = 0) -> None:
        """Hand the message back, to be delivered again.

        Args:
            delay: Seconds before that happens.

        Raises:
            InheritedError: The delivery was received before a fork.
            NotConnectedError: A DM-only reader has lost the connection that brought it.
        """
        delay = check_seconds(delay, "delay")
        self._session.check_process()
        attempt = self._attempt
        # Record the nak first, or the message's next reader would count it as a crash.
        is_task = self.kind == "anycast" and self.durable
        if (is_task or attempt.recorded) and not attempt.settled and may_wait():
            self._session.note_hand_back(attempt)
        self._tell(attempt.dispatcher.nak, delay)

    def fail(self, text: str) -> None:
        """Give the message up for good: it goes to the failed list, with no further attempt.

        Args:
            text: Why. If the message is a question, its asker's ``RemoteError`` has this text.

        Raises:
            UsageError: The endpoint is a DM-only reader, which has no store and cannot send.
            InheritedError: The delivery was received before a fork.
        """
        text = names.check_text(text, "text")[:_LONGEST_ERROR]
        if not text.strip():
            raise ValueError("fail() needs a text that says why")
        if isinstance(self._session.base_engine, DmOnlyEngine):
            raise UsageError("a DM-only reader has no failed list; use ack() or nak()")
        self._tell(self._attempt.dispatcher.fail, Failure(text, text, final="rejected"))

    def working(self) -> None:
        """Restart the ack wait now. Only a DM-only reader needs to; others renew themselves.

        Raises:
            InheritedError: The delivery was received before a fork.
            NotConnectedError: A DM-only reader has lost the connection that brought it.
        """
        self._tell(self._attempt.dispatcher.working)

    def _tell(self, verdict: Callable[..., None], *args: Any) -> None:
        self._session.check_process()
        if not self._attempt.dispatcher.is_reachable:
            raise NotConnectedError(
                "the connection that delivered this DM has closed; unless it was acknowledged, "
                "it returns after the ack wait"
            )
        self._flush_progress()
        self._session.post(verdict, self._attempt, *args)

    def _own_envelope(self) -> Json:
        """The envelope, with parts that this delivery's user is free to change."""
        if self._shared:
            self._envelope = self._envelope | {"parts": jsontext.clone(self._envelope.get("parts"))}
            self._shared = False
        return self._envelope

    def __enter__(self) -> Delivery:
        return self

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        dispatcher = self._attempt.dispatcher
        if error is None:
            self.ack()
        elif isinstance(error, Exception):
            self._tell(dispatcher.fail, failure_of(self._session, self._attempt, error))
        else:
            # Ctrl-C, or leaving a ``deliveries()`` loop, is not the message's fault, so nak it. An
            # exception in that loop looks like a ``break`` and may recur, so delay a repeated nak.
            inbound = self._attempt.inbound
            repeated = inbound.interruptions or self.delivery_count > 1
            inbound.interruptions += 1
            if inbound.interruptions < OTHER_ATTEMPTS:
                self._tell(dispatcher.nak, retry_delay(1) if repeated else 0.0)
            else:  # Only a post gets here, since no broker counts how often it is offered again.
                self._tell(dispatcher.fail, NEVER_SETTLED)

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "a delivery cannot be pickled or copied, since it belongs to this process's "
            "connection; pass on delivery.message, .text or .data instead"
        )

    def _repr_html_(self) -> str:
        return transcript.message_html(self.message)

    def __repr__(self) -> str:
        where = f" on {self.channel}" if self.channel else ""
        sender = names.quoted(self.sender.name)
        text = names.quoted(self.text)
        return f"<Delivery {self.kind}{where} from {sender}: {text}>"


def _is_conversation(context_id: str | None) -> bool:
    return context_id is not None and context_id.startswith("chat.")


def describe(attempt: DeliveryAttempt) -> str:
    """Which message this is and who sent it, for the log. It says nothing of the content."""
    envelope = attempt.inbound.envelope
    if attempt.inbound.kind == "turn":
        return f"turn {names.quoted(envelope['id'])} of {envelope['contextId']}"
    sender = read_sender(envelope["from"])
    where = f" on {names.quoted(envelope['channel'])}" if "channel" in envelope else ""
    return (
        f"{NOUNS[attempt.inbound.kind]} {names.quoted(envelope['id'])}{where} "
        f"from {names.quoted(sender.name)} ({names.quoted(sender.id)[1:-1]})"
    )


def log_step(session: DeliverySession, attempt: DeliveryAttempt, step: str) -> None:
    inbound = attempt.inbound
    content = inbound.frame[1].decode() if inbound.frame else repr(inbound.envelope)
    log_message(content, "%r %s %s", session.settings.name, step, describe(attempt))


def failure_of(session: DeliverySession, attempt: DeliveryAttempt, error: BaseException) -> Failure:
    """What an exception means for its message, by the options of the handler if it has one."""
    handler = attempt.handler
    name = type(error).__name__
    account = _account_of(error)
    delay = retry_delay(attempt.number)
    if handler:
        try:
            delay = check_seconds(handler.backoff(attempt.number), "what backoff returns")
        except BaseException as backoff_error:
            session.emit("error", backoff_error)
    return Failure(
        error=account,
        public_text=account if handler and handler.expose_errors else f"the handler raised {name}",
        exception_type=name,
        traceback=_traceback_of(error),
        final="not-retried" if handler and not isinstance(error, handler.retry_on) else None,
        delay=delay,
    )


def _traceback_of(error: BaseException) -> str:
    """The exception's frames, and then a paragraph for each of its causes and group members."""
    paragraphs: list[str] = []
    seen = set()
    pending: deque[tuple[str, object]] = deque([("", error)])
    while pending and len(paragraphs) <= _MAX_CAUSES:
        label, each = pending.popleft()
        if id(each) in seen or not isinstance(each, BaseException):
            continue
        seen.add(id(each))
        lines = [label + _account_of(each)] if label else []
        for frame, line in list(traceback.walk_tb(each.__traceback__))[-_MAX_FRAMES:]:
            code = frame.f_code
            lines.append(f'File "{code.co_filename}", line {line}, in {code.co_name}')
        paragraphs.append("\n".join(lines))
        if type(members := getattr(each, "exceptions", None)) is tuple:
            pending += [("In the group: ", member) for member in members]
        if each.__cause__ is not None:
            pending.append(("Caused by: ", each.__cause__))
        elif not each.__suppress_context__:
            pending.append(("While handling: ", each.__context__))
    return "\n\n".join(paragraphs)


def _account_of(error: BaseException) -> str:
    name = type(error).__name__
    try:
        text = str(error)
    except Exception:
        return name
    return f"{name}: {text}"[:_LONGEST_ERROR] if text else name
