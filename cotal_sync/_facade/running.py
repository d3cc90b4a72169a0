"""Runs users' handlers and taps, on the threads that are kept for them."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from time import monotonic
from typing import TYPE_CHECKING, cast

from cotal_sync._facade.delivery import Delivery, ReaderDelivery
from cotal_sync._mesh.dm_reader import Shift
from cotal_sync._mesh.offers import Offer
from cotal_sync._mesh.taps import Frame
from cotal_sync._wire import jsontext
from cotal_sync._wire.checks import open_envelope
from cotal_sync._wire.messages import Message, read_message
from cotal_sync._wire.space import parse_subject
from cotal_sync.errors import BadMessageError

if TYPE_CHECKING:
    from cotal_sync._facade.session import Session

TapHandler = Callable[[str, Message | None], object]

#: Each is told the space and the exception when a handler raises. The pytest plugin adds one.
failure_observers: list[Callable[[str, BaseException], None]] = []


def run_handler(session: Session, offer: Offer) -> None:
    _run(session, offer, Delivery(offer, session))


def run_reader(session: Session, offer: Offer) -> None:
    if cast(Shift, offer.desk).may_deliver:
        _run(session, offer, ReaderDelivery(offer, session))
    else:
        session.post(offer.desk.take_back, offer)


def _run(session: Session, offer: Offer, delivery: Delivery) -> None:
    assert offer.station
    handler, failure, started = offer.station.handler, None, monotonic()
    try:
        if handler.around is None:
            result = handler.function(delivery)
        else:
            result = None
            with handler.around():
                result = handler.function(delivery)
        if result is not None and inspect.iscoroutine(result):
            result.close()
            raise TypeError(f"the handler {handler.name} returned a coroutine, which never runs")
    except BaseException as error:
        failure = error
        _observe(session, error)
    session.post(offer.desk.finished, offer, failure, monotonic() - started)


def _observe(session: Session, error: BaseException) -> None:
    for observer in list(failure_observers):
        observer(session.node.ctx.space.name, error)


def run_tap(session: Session, handler: TapHandler, frame: Frame) -> None:
    try:
        message = _read_frame(*frame)
    except BadMessageError:
        return
    try:
        handler(frame[0], message)
    except BaseException as error:
        _observe(session, error)
        session.emit("error", error)


def _read_frame(subject: str, headers: bytes, body: bytes) -> Message | None:
    """A message on a delivery plane must pass the checks. Nothing vouches for any other frame."""
    if not (subject.isascii() and subject.isprintable()):
        raise BadMessageError("an unreadable subject", reason="malformed-subject")
    try:
        value = jsontext.load(body)
    except BadMessageError:
        return None
    if subject.split(".")[2] in ("chat", "inst", "svc"):
        address = parse_subject(subject)
        return read_message(
            open_envelope(address.kind if address else "dm", subject, headers, body)
        )
    try:
        return read_message(value)
    except (TypeError, KeyError):
        return None
