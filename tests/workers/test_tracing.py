"""Spans and metrics, as the real OpenTelemetry SDK records them."""

import json
import sys
import threading

import pytest
from opentelemetry import trace
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import SpanProcessor, TracerProvider
from opentelemetry.trace import SpanKind, StatusCode

import cotal_sync
from tests.support import Seen, echo, eventually, listen, on_both_meshes
from tests.support.wire import validate


class Recorder(SpanProcessor):
    """An SDK for some endpoints, and what it has recorded."""

    def __init__(self):
        self.spans, self.threads = Seen(), set()
        self.reader = InMemoryMetricReader()
        self.tracers = TracerProvider()
        self.tracers.add_span_processor(self)
        self.meters = MeterProvider([self.reader])

    def on_end(self, span):
        self.threads.add(threading.current_thread().name)
        self.spans(span)

    def attach(self, endpoint):
        endpoint.instrument(tracer_provider=self.tracers, meter_provider=self.meters)
        return endpoint

    def span(self, name):
        return eventually(lambda: next((s for s in self.spans if s.name == name), None))

    def points(self, name):
        metrics = self.reader.get_metrics_data().resource_metrics[0].scope_metrics[0].metrics
        return next(metric for metric in metrics if metric.name == name).data.data_points


@pytest.fixture
def otel():
    return Recorder()


@on_both_meshes
def test_one_trace_runs_from_the_asker_through_the_handler_to_the_reply(mesh, wire, otel):
    web, worker = otel.attach(mesh.connect("web")), otel.attach(mesh.connect("worker", role="r"))
    otel.attach(worker)  # A second call adds no second span.
    sent = wire.subscribe("cotal.main.svc.>")
    worker.on_task(echo)
    data = {"parts": [[]], "replyTo": "]"}
    with otel.tracers.get_tracer("app").start_as_current_span("request") as request:
        answer = web.ask_role("r", "secret", data=data)
        assert trace.get_current_span() is request
    assert (answer.text, answer.data) == ("secret", data)

    ask, process, reply = otel.span("ask r"), otel.span("process r"), otel.span("send")
    chain = [request.context, ask.context, process.context]
    assert [span.parent.span_id for span in (ask, process, reply)] == [c.span_id for c in chain]
    assert {span.context.trace_id for span in otel.spans} == {request.context.trace_id}
    assert (ask.kind, process.kind, len(otel.spans)) == (SpanKind.CLIENT, SpanKind.CONSUMER, 4)
    assert "messaging.operation.type" not in ask.attributes
    assert reply.kind == SpanKind.PRODUCER
    assert process.links[0].context.span_id == ask.context.span_id
    question = json.loads(sent.wait()[0].data)
    validate(question)
    assert [part["kind"] for part in question["parts"]] == ["text", "data"]
    for span in (ask, process):
        assert span.attributes["messaging.message.id"] == question["id"]
        assert span.attributes["messaging.destination.name"] == "r"
    everything = "".join(span.to_json() for span in otel.spans)
    assert "secret" not in everything and question["contextId"] not in everything


@pytest.mark.usefixtures("quick_misses")
def test_failures_and_futures_are_recorded_and_never_on_the_loop_thread(mesh, otel):
    me = otel.attach(mesh.connect("me"))
    listen(me, "error")
    me.on_channel("news", lambda post: 1 // (post.attempt - 1), backoff=0)
    me.on_dm(echo)
    other = otel.attach(mesh.connect("other"))
    other.futures.multicast("news", "x").result()
    other.futures.ask("me", "x").result()
    with pytest.raises(cotal_sync.UnknownPeerError):
        other.unicast("nobody", "x")
    otel.spans.wait(7)

    assert otel.span("send nobody").attributes["error.type"] == "UnknownPeerError"
    statuses = [span.status.status_code for span in otel.spans if span.name == "process news"]
    assert statuses == [StatusCode.ERROR, StatusCode.UNSET]
    assert otel.span("process me").parent.span_id == otel.span("ask me").context.span_id
    assert sum(point.value for point in otel.points("messaging.client.sent.messages")) == 3
    assert sum(point.value for point in otel.points("messaging.client.consumed.messages")) == 3
    assert sum(point.count for point in otel.points("messaging.client.operation.duration")) == 3
    assert sum(point.count for point in otel.points("cotal.ask.duration")) == 1
    errors = [p.attributes.get("error.type") for p in otel.points("messaging.process.duration")]
    assert sorted(errors, key=str) == [None, None, "ZeroDivisionError"]
    assert "cotal-loop" not in otel.threads


@pytest.mark.parametrize("fields", [None, [], {"traceparent": 7}, {"traceparent": "junk"}])
def test_a_malformed_trace_part_starts_a_new_trace(mesh, wire, otel, fields):
    me = otel.attach(mesh.connect("me"))
    handled = me.on_dm(Seen())
    wire.dm(me.id, parts=[{"kind": "cotal-sync.trace", "context": fields}])
    assert (otel.span("process me").parent, len(handled)) == (None, 1)


def test_with_tracing_off_a_message_has_no_trace(mesh, wire, otel):
    posts = wire.subscribe("cotal.main.chat.>")
    with otel.tracers.get_tracer("app").start_as_current_span("request"):
        mesh.connect("me").multicast("news", "x")
    assert b"trace" not in posts.wait()[0].data


def test_without_the_extra_the_error_names_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "opentelemetry", None)
    monkeypatch.delitem(sys.modules, "cotal_sync._session.telemetry", raising=False)
    with pytest.raises(cotal_sync.UsageError, match=r"cotal-sync\[otel\]"):
        cotal_sync.CotalEndpoint("cotal://127.0.0.1:1/main", name="inert").instrument()


def test_a_turn_carries_the_trace_of_its_caller(mesh, otel):
    web, worker = otel.attach(mesh.connect("web")), otel.attach(mesh.connect("worker"))
    worker.on_dm(echo)
    with otel.tracers.get_tracer("app").start_as_current_span("request") as request:
        assert web.conversation("worker").ask("x").text == "x"
    assert otel.span("process worker").parent.span_id == request.context.span_id


def test_a_trace_part_of_the_last_release_is_read_and_not_forwarded(mesh, wire, otel):
    relay, last = otel.attach(mesh.connect("relay")), otel.attach(mesh.connect("last"))
    relay.on_dm(lambda dm: relay.unicast(last.id, parts=dm.message.parts) and None)
    arrived = last.on_dm(Seen())
    old = {"kind": "cotal-sync.trace", "context": {"traceparent": f"00-{7:032x}-{9:016x}-01"}}
    wire.dm(relay.id, parts=[{"kind": "text", "text": "x"}, old])
    assert otel.span("process relay").parent.span_id == 9
    assert otel.span("process last").parent.span_id == otel.span("send").context.span_id
    assert arrived[0].message.parts == (cotal_sync.TextPart("x"),)


def test_an_ask_with_no_answer_counts_as_a_message_that_was_sent_well(mesh, otel):
    me, silent = otel.attach(mesh.connect("me")), mesh.connect("silent")
    with pytest.raises(cotal_sync.NoReplyError):
        me.ask(silent.id, "x", timeout=0.5)
    (sent,) = otel.points("messaging.client.sent.messages")
    (asked,) = otel.points("cotal.ask.duration")
    assert (sent.value, sent.attributes.get("error.type")) == (1, None)
    assert asked.attributes["error.type"] == "NoReplyError"


def test_an_agent_is_sent_no_extension_part(mesh, otel):
    parts = []
    mesh.agent("claude", lambda turn: parts.extend(turn.message.parts) or "fine")
    otel.attach(mesh.connect("web")).ask("claude", "Is this diff safe?")
    assert {part.kind for part in parts} == {"text"}


def test_a_failing_worker_sends_no_extension_part_to_a_peer_of_another_library(mesh, wire, otel):
    worker = otel.attach(mesh.connect("worker"))
    replies = wire.subscribe("cotal.main.inst.>")
    worker.on_dm(lambda dm: dm.reply("looking") and dm.fail("no"))
    wire.dm(worker.id, parts=[{"kind": "text", "text": "x"}], contextId="an-agents-own")
    eventually(worker.failed)
    worker.stop()
    sent = [json.loads(each.data) for each in replies.wait(2)]
    assert {part["kind"] for message in sent for part in message["parts"]} == {"text"}
