"""The calls into users' handlers, taps and liveness functions, each on a worker thread."""

from __future__ import annotations

import contextlib
import dataclasses
import logging
from collections.abc import Callable, Collection
from numbers import Number
from time import monotonic
from typing import Any

from cotal_sync._engine import DeliveryAttempt, Failure, Frame, Handler
from cotal_sync._rules.retrying import has_asker
from cotal_sync._runtime.events import Fault
from cotal_sync._runtime.executor import reject_deferred
from cotal_sync._runtime.logs import log
from cotal_sync._session import attempt_log
from cotal_sync._session.session import Session
from cotal_sync._wire import jsontext
from cotal_sync._wire.envelopes import open_envelope
from cotal_sync._wire.messages import Message, read_message
from cotal_sync._wire.names import parse_subject
from cotal_sync.delivery import Delivery, DeliverySession, describe, failure_of, log_step
from cotal_sync.errors import BadMessageError

TapHandler = Callable[[str, Message | None], object]

#: Functions that get the space and the exception when a handler raises, for the pytest plugin.
failure_observers: list[Callable[[str, BaseException], None]] = []


class _FailedDelivery(Delivery):
    """The ``delivery`` of a handler's exception. When that is pickled, this becomes a Message."""

    __slots__ = ()

    def __reduce__(self) -> Any:
        return _unpickle_message, (self._envelope,)


def _unpickle_message(envelope: jsontext.Json) -> Message:
    return read_message(envelope)


def unwrap(function: Any) -> Any:
    """The function inside a ``functools.partial``."""
    return getattr(function, "func", function)


def name_of(function: object) -> str:
    named = unwrap(function)
    name = getattr(named, "__qualname__", type(named).__qualname__)
    return f"{getattr(named, '__module__', '')}.{name}"


def run_handler(session: Session, attempt: DeliveryAttempt, *, interruptible: bool = False) -> None:
    """Call the attempt's handler, and tell the engine how that went.

    On the application's own thread it is ``interruptible``: Ctrl-C is then no failure.
    """
    handler = attempt.handler
    assert handler
    is_suspect = attempt.unexplained or "replyTo" in attempt.inbound.envelope
    if is_suspect and (refusal := attempt_log.begin(session.store, attempt)):
        session.post(attempt.dispatcher.finished, attempt, refusal, 0.0)
        return
    delivery = Delivery(attempt, session)
    failure = None
    started = monotonic()
    try:
        if handler.kind == "turn":
            _call_with_turn(session, handler, delivery.id)
        elif handler.around is not None or session.registrations.middleware:
            _call_wrapped(session, handler, delivery)
        elif (result := handler.function(delivery)) is not None:
            _check_result(session, handler, attempt, result)
    except BaseException as error:
        if interruptible and isinstance(error, KeyboardInterrupt):
            raise
        failure = report_failure(session, attempt, error)
    if delivery._progress:
        delivery._flush_progress()
    seconds = monotonic() - started
    if attempt.recorded:
        attempt_log.end(session.store, attempt, handled=failure is None)
    if log.isEnabledFor(logging.DEBUG):
        outcome = f"raised {failure.exception_type}" if failure else "returned"
        log_step(session, attempt, f"ran {handler.name}, which {outcome} in {seconds:.3f} s, on")
    session.post(attempt.dispatcher.finished, attempt, failure, seconds)


def _call_wrapped(session: Session, handler: Handler, delivery: Delivery) -> None:
    with contextlib.ExitStack() as wrappers:
        for middleware in session.registrations.middleware:
            wrappers.enter_context(middleware(delivery))
        if handler.around is not None:
            wrappers.enter_context(handler.around())
        _check_result(session, handler, delivery._attempt, handler.function(delivery))


def _call_with_turn(session: Session, handler: Handler, turn_id: str) -> None:
    """Middleware is for messages, so only ``around`` wraps this call."""
    turn = session.find_turn(turn_id)
    if turn is not None:  # Otherwise its conversation has been deleted since it was claimed.
        with (handler.around or contextlib.nullcontext)():
            reject_deferred(handler.function(turn), f"the handler {handler.name}")


def _check_result(
    session: Session, handler: Handler, attempt: DeliveryAttempt, result: object
) -> None:
    """A handler's return value is ignored, so warn if it looks like an answer."""
    reject_deferred(result, f"the handler {handler.name}")
    if attempt.answered or not (has_asker(attempt.inbound.envelope) and _is_content(result)):
        return
    message = (
        f"the handler {handler.name} returned a value for a question that it had not answered; "
        "the value is not sent and the asker goes on waiting, so pass it to reply()"
    )

    def warn() -> None:
        if not attempt.settled:  # Only the loop knows whether the handler has given a verdict.
            session.base_engine.ctx.warn_once("not-answered", message)

    session.post(warn)


def _is_content(result: object) -> bool:
    """Whether this looks like an answer. A future, say, means that one is still to come."""
    return (
        isinstance(result, Collection | Number)
        or dataclasses.is_dataclass(result)
        or hasattr(type(result), "model_dump")
    )


def report_failure(
    session: DeliverySession, attempt: DeliveryAttempt, error: BaseException
) -> Failure:
    """Emit a handler's exception as an ``error`` event, and say what it means for the message."""
    handler = attempt.handler
    assert handler
    _observe(session, error)
    failure = failure_of(session, attempt, error)
    raised = f"{handler.name} raised {failure.exception_type}"
    text = f"{raised} on {describe(attempt)}, in attempt {attempt.number}"
    # The key leaves out the exception's causes, whose texts may differ with each message.
    key = handler.name, failure.exception_type, failure.traceback.partition("\n\n")[0]
    delivery: object = _FailedDelivery(attempt, session)
    with contextlib.suppress(Exception):  # Most exceptions have no such attribute.
        if not isinstance(own := error.delivery, _FailedDelivery):  # type: ignore[attr-defined]
            delivery = own
    session.emit("error", Fault(error, text, key, delivery))
    return failure


def run_tap(session: Session, handler: TapHandler, frame: Frame) -> None:
    try:
        message = _read_frame(*frame)
    except BadMessageError:
        return
    try:
        reject_deferred(handler(frame[0], message), "the tap's handler")
    except BaseException as error:
        _observe(session, error)
        session.emit("error", error)


def run_read_state(session: Session, read_state: Callable[[], object]) -> object:
    try:
        state = read_state()
        reject_deferred(state, "read_state")
    except BaseException as error:
        session.emit("error", error)
        return "unknown"
    return state


def _observe(session: DeliverySession, error: BaseException) -> None:
    for observer in list(failure_observers):
        observer(session.settings.space.name, error)


def _read_frame(subject: str, headers: bytes, body: bytes) -> Message | None:
    """A post, DM or task must pass the envelope checks. Any other frame is read unchecked."""
    if not (subject.isascii() and subject.isprintable()):
        raise BadMessageError("an unreadable subject", reason="malformed-subject")
    try:
        value = jsontext.load(body)
    except BadMessageError:
        return None
    if subject.split(".")[2] in ("chat", "inst", "svc"):
        address = parse_subject(subject)
        kind = address.kind if address else "dm"
        return read_message(open_envelope(kind, subject, headers, body))
    try:
        return read_message(value)
    except (TypeError, KeyError):
        return None
