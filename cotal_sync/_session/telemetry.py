"""OpenTelemetry spans and metrics, by its conventions for messaging. It needs the otel extra."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextvars import ContextVar
from time import monotonic
from typing import Any, TypeVar

from opentelemetry import context, metrics, propagate, trace
from opentelemetry.trace import Span, SpanKind, StatusCode

from cotal_sync._wire import extensions, jsontext
from cotal_sync._wire.envelopes import Route
from cotal_sync._wire.parts import ExtensionPart
from cotal_sync.delivery import Delivery
from cotal_sync.errors import NotSentError

T = TypeVar("T")

_PARTS = '"parts":'
# The SDK's default buckets are for milliseconds. An answer can take minutes.
_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.075, 0.1, 0.25, 0.5, 0.75, 1, 2.5, 5, 7.5, 10, 30, 120)

#: The span of the send that this thread is in.
_sending: ContextVar[Span | None] = ContextVar("cotal_sending", default=None)


class Telemetry:
    """The tracer and the instruments of one endpoint. None of this runs on the loop thread."""

    def __init__(self, name: str, tracer_provider: Any, meter_provider: Any) -> None:
        self._name = name
        self._tracer = trace.get_tracer("cotal_sync", tracer_provider=tracer_provider)
        meter = metrics.get_meter("cotal_sync", meter_provider=meter_provider)
        self._sent = meter.create_counter(
            "messaging.client.sent.messages", "{message}", "Messages that were sent."
        )
        self._consumed = meter.create_counter(
            "messaging.client.consumed.messages", "{message}", "Messages given to a handler."
        )
        self._send_duration = meter.create_histogram(
            "messaging.client.operation.duration",
            "s",
            "How long a send took, or an ask with its answer.",
            explicit_bucket_boundaries_advisory=_SECONDS,
        )
        self._process_duration = meter.create_histogram(
            "messaging.process.duration",
            "s",
            "How long a handler call took.",
            explicit_bucket_boundaries_advisory=_SECONDS,
        )

    @property
    def wants_span(self) -> bool:
        """Whether a send should call ``trace``. It is False once ``trace`` has called that send."""
        return _sending.get() is None

    def trace(self, operation: str, send: Callable[..., T], route: Route, *arguments: Any) -> T:
        """Call ``send`` in a span. If it returns a future, the span ends with that."""
        # A peer's id may be random, and so cannot label a metric.
        destination = route.target if route.by_name or route.kind != "dm" else None
        labels = _labels(operation, "send", route.kind, destination)
        span = self._tracer.start_span(
            _span_name(operation, destination),
            kind=SpanKind.PRODUCER,
            attributes=labels | {"messaging.destination.name": route.target},
        )
        started = monotonic()

        def end(error: BaseException | None) -> None:
            ended = labels | _outcome(span, error)
            if not isinstance(error, NotSentError):
                self._sent.add(1, ended)
            self._send_duration.record(monotonic() - started, ended)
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
        """The content of a message that is being drafted, with the trace as its last part."""
        current = None
        if span := _sending.get():
            if message_id:
                span.set_attribute("messaging.message.id", message_id)
            current = trace.set_span_in_context(span)
        fields: dict[str, str] = {}
        propagate.inject(fields, current)
        if not fields:
            return content
        closing = json.JSONDecoder().raw_decode(content, len(_PARTS))[1] - 1
        part = jsontext.to_text({"kind": extensions.TRACE, "context": fields})
        return f"{content[:closing]},{part}{content[closing:]}"

    @contextlib.contextmanager
    def process(self, delivery: Delivery) -> Iterator[None]:
        """The middleware that gives each handler call a span, as a child of the sender's."""
        message = delivery.message
        destination = message.channel or message.to_service or self._name
        labels = _labels("process", "process", delivery.kind, destination)
        details: dict[str, Any] = {
            "messaging.message.id": delivery.id,
            "cotal.attempt": delivery.attempt,
        }
        carried = propagate.extract(_carried_fields(message.parts), context.get_current())
        sender = trace.get_current_span(carried).get_span_context()
        span = self._tracer.start_span(
            _span_name("process", destination),
            carried,
            SpanKind.CONSUMER,
            labels | details,
            [trace.Link(sender)] if sender.is_valid else [],
        )
        self._consumed.add(1, labels)
        token = context.attach(trace.set_span_in_context(span, carried))
        started = monotonic()
        try:
            yield
        except BaseException as error:
            labels |= _outcome(span, error)
            raise
        finally:
            context.detach(token)
            self._process_duration.record(monotonic() - started, labels)
            span.end()


def _labels(name: str, operation_type: str, kind: str, destination: str | None) -> dict[str, Any]:
    labels = {
        # The conventions have renamed this one, and back ends differ in which they read.
        "messaging.system": "cotal",
        "messaging.system.name": "cotal",
        "messaging.operation.name": name,
        "messaging.operation.type": operation_type,
        "cotal.message.kind": kind,
    }
    return labels | ({"messaging.destination.name": destination} if destination else {})


def _span_name(operation: str, destination: str | None) -> str:
    return f"{operation} {destination}" if destination else operation


def _outcome(span: Span, error: BaseException | None) -> dict[str, Any]:
    """Mark the span with the error's type. Its text could quote the message, and stays here."""
    if error is None:
        return {}
    span.set_attribute("error.type", type(error).__qualname__)
    span.set_status(StatusCode.ERROR)
    return {"error.type": type(error).__qualname__}


def _error_of(future: Future[Any]) -> BaseException | None:
    return NotSentError("it was cancelled") if future.cancelled() else future.exception()


def _carried_fields(parts: tuple[object, ...]) -> dict[str, str]:
    for part in parts:
        if isinstance(part, ExtensionPart) and part.kind == extensions.TRACE:
            fields = part.fields.get("context")
            if type(fields) is dict:
                return {key: value for key, value in fields.items() if type(value) is str}
    return {}
