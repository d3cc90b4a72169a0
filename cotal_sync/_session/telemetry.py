"""OpenTelemetry spans and metrics, by its conventions for messaging. It needs the otel extra."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextvars import ContextVar
from functools import partial
from time import monotonic
from typing import Any, TypeVar

from opentelemetry import context, metrics, propagate, trace
from opentelemetry.metrics import CallbackOptions, Observation
from opentelemetry.trace import Span, SpanKind, StatusCode

from cotal_sync._wire import extensions
from cotal_sync._wire.envelopes import Route
from cotal_sync.delivery import Delivery
from cotal_sync.errors import NotSentError, OutcomeUnknownError
from cotal_sync.types import TurnCounts

T = TypeVar("T")

# The SDK's default buckets are for milliseconds. An answer can take minutes.
_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.075, 0.1, 0.25, 0.5, 0.75, 1, 2.5, 5, 7.5, 10, 30, 120)

#: The span of the send or the ask that this thread is making.
_sending: ContextVar[Span | None] = ContextVar("cotal_sending", default=None)

# A meter keeps only the first callback that it is given for a gauge. So each callback reports on
# all the endpoints that have the same provider, and finds them here.
_instrumented: weakref.WeakValueDictionary[int, Telemetry] = weakref.WeakValueDictionary()


class Telemetry:
    """The tracer and the instruments of one endpoint. None of this runs on the loop thread."""

    def __init__(
        self,
        name: str,
        count_turns: Callable[[], TurnCounts | None],
        tracer_provider: Any,
        meter_provider: Any,
    ) -> None:
        self._name = name
        # The endpoint's session holds this object, and must not keep a dropped endpoint alive.
        self._count_turns = weakref.WeakMethod(count_turns)
        self._meter_provider = meter_provider
        self._tracer = trace.get_tracer("cotal_sync", tracer_provider=tracer_provider)
        meter = metrics.get_meter("cotal_sync", meter_provider=meter_provider)
        self._sent = meter.create_counter(
            "messaging.client.sent.messages", "{message}", "Messages that were sent."
        )
        self._consumed = meter.create_counter(
            "messaging.client.consumed.messages", "{message}", "Messages given to a handler."
        )
        histogram = partial(meter.create_histogram, explicit_bucket_boundaries_advisory=_SECONDS)
        #: The histogram of each operation.
        self._durations = {
            "send": histogram("messaging.client.operation.duration", "s", "How long a send took."),
            "ask": histogram(
                "cotal.ask.duration", "s", "How long an ask took, with the wait for its answer."
            ),
            "process": histogram(
                "messaging.process.duration", "s", "How long a handler call took."
            ),
        }
        _instrumented[id(self)] = self
        meter.create_observable_gauge(
            "cotal.turns",
            [partial(_observe_turns, meter_provider)],
            "{turn}",
            "The identity's turns in the store, by state.",
        )
        meter.create_observable_gauge(
            "cotal.turns.stalled",
            [partial(_observe_stalled_turns, meter_provider)],
            "{turn}",
            "The queued and sent turns that have stopped moving.",
        )

    @property
    def wants_span(self) -> bool:
        """Whether a send should go through ``trace``: false in the call that ``trace`` makes."""
        return _sending.get() is None

    def trace(self, operation: str, send: Callable[..., T], route: Route, *arguments: Any) -> T:
        """Call ``send`` in a span. If it returns a future, the span ends when that is done.

        The conventions give the type ``send`` only to the act of publishing. An ask is mostly a
        wait for its answer, so it gets a client span with no such type, and its own histogram.
        """
        # A peer's id may be random, and so cannot label a metric.
        destination = route.target if route.by_name or route.kind != "dm" else None
        send_labels = _labels("send", route.kind, destination)
        is_ask = operation == "ask"
        labels = _labels(operation, route.kind, destination)
        span = self._tracer.start_span(
            _span_name(operation, destination),
            kind=SpanKind.CLIENT if is_ask else SpanKind.PRODUCER,
            attributes=labels | {"messaging.destination.name": route.target},
        )
        started = monotonic()

        def end(error: BaseException | None) -> None:
            failure = _record_failure(span, error)
            if not isinstance(error, NotSentError | ValueError):
                # An ask that timed out, or was answered with an error, still sent its question.
                send_failed = not is_ask or isinstance(error, OutcomeUnknownError)
                self._sent.add(1, send_labels | (failure if send_failed else {}))
            self._durations[operation].record(monotonic() - started, labels | failure)
            span.end()

        token = _sending.set(span)
        try:
            result = send(route, *arguments)
        except BaseException as error:
            end(error)
            raise
        finally:
            _sending.reset(token)
        if isinstance(result, Future):
            result.add_done_callback(lambda done: end(_error_of(done)))
        else:
            end(None)
        return result

    def carry(self, message_id: str | None, content: str) -> str:
        """The content of a message that is being drafted, with the current trace added."""
        current = None
        if span := _sending.get():
            if message_id:
                span.set_attribute("messaging.message.id", message_id)
            current = trace.set_span_in_context(span)
        fields: dict[str, str] = {}
        propagate.inject(fields, current)
        return extensions.with_trace(content, fields) if fields else content

    @contextlib.contextmanager
    def process(self, delivery: Delivery) -> Iterator[None]:
        """The middleware that gives each handler call a span, as a child of the sender's."""
        message = delivery.message
        destination = message.channel or message.to_service or self._name
        labels = _labels("process", delivery.kind, destination)
        fields = extensions.read_trace(delivery._envelope)
        carried = propagate.extract(fields, context.get_current())
        sender = trace.get_current_span(carried).get_span_context()
        span = self._tracer.start_span(
            _span_name("process", destination),
            carried,
            SpanKind.CONSUMER,
            labels | {"messaging.message.id": delivery.id, "cotal.attempt": delivery.attempt},
            [trace.Link(sender)] if sender.is_valid else [],
        )
        self._consumed.add(1, labels)
        token = context.attach(trace.set_span_in_context(span, carried))
        started = monotonic()
        try:
            yield
        except BaseException as error:
            labels |= _record_failure(span, error)
            raise
        finally:
            context.detach(token)
            self._durations["process"].record(monotonic() - started, labels)
            span.end()


def _observe_turns(provider: Any, _: CallbackOptions) -> Iterator[Observation]:
    for labels, counts in _turn_counts(provider):
        for state in ("queued", "sent", "failed"):
            yield Observation(counts[state], labels | {"cotal.turn.state": state})


def _observe_stalled_turns(provider: Any, _: CallbackOptions) -> Iterator[Observation]:
    for labels, counts in _turn_counts(provider):
        yield Observation(counts["stalled"], labels)


def _turn_counts(provider: Any) -> Iterator[tuple[dict[str, str], TurnCounts]]:
    """The labels and the counts of each connected endpoint that reports to a meter provider."""
    default = metrics.get_meter_provider()  # A provider of None stands for this one.
    for reference in _instrumented.valuerefs():
        telemetry = reference()
        if telemetry and (telemetry._meter_provider or default) is (provider or default):
            count = telemetry._count_turns()
            if count and (counts := count()):
                yield {"cotal.endpoint.name": telemetry._name}, counts


def _labels(operation: str, kind: str, destination: str | None) -> dict[str, Any]:
    labels = {
        # The conventions have renamed messaging.system, and back ends differ in the name they read.
        "messaging.system": "cotal",
        "messaging.system.name": "cotal",
        "messaging.operation.name": operation,
        "cotal.message.kind": kind,
    }
    if operation != "ask":
        labels["messaging.operation.type"] = operation
    return labels | ({"messaging.destination.name": destination} if destination else {})


def _span_name(operation: str, destination: str | None) -> str:
    return f"{operation} {destination}" if destination else operation


def _record_failure(span: Span, error: BaseException | None) -> dict[str, Any]:
    """Record and return the error's type. Its text is left out, as it may quote the message."""
    if error is None:
        return {}
    span.set_attribute("error.type", type(error).__qualname__)
    span.set_status(StatusCode.ERROR)
    return {"error.type": type(error).__qualname__}


def _error_of(future: Future[Any]) -> BaseException | None:
    return NotSentError("it was cancelled") if future.cancelled() else future.exception()
