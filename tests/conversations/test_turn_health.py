"""The turns in ``health()`` and in the metrics: their counts, and when they count as stalled."""

import gc
import threading

import pytest
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader

import cotal_sync
from tests.support import MAX_WAIT, eventually, on_both_meshes
from tests.support.turns import let_time_pass

NONE = {"queued": 0, "sent": 0, "stalled": 0, "failed": 0}
# An idle peer's heartbeats show for how long it has been idle.
pytestmark = pytest.mark.mesh(presence_ttl=3)


@pytest.fixture
def store(tmp_path):
    return tmp_path / "web" / "store.db"


def open_ticket(endpoint, name, text="help", role="support"):
    return endpoint.conversation(role=role, id=name).send(text)


def stalled_report(endpoint):
    return eventually(lambda: (report := endpoint.health(connect=True))["problems"] and report)


def test_turns_are_counted_whoever_sent_them_and_long_work_is_no_stall(
    store_location, mesh, caller, cleanup
):
    finish = threading.Event()
    cleanup.callback(finish.set)

    def script(turn):
        if turn.text == "too hard":
            turn.fail("rate_limit")
        finish.wait(4 * MAX_WAIT)
        return "answer"

    mesh.agent("flaky", script, role="billing")
    agent = mesh.agent("claude", script, role="support")
    web, probe = caller(store=store_location), caller(store=store_location)
    assert probe.health(connect=True)["turns"] == NONE
    with pytest.raises(cotal_sync.PeerFailedError):
        open_ticket(web, "hard", "too hard", "billing").result(MAX_WAIT)
    turns = [open_ticket(web, name) for name in ("a", "a", "b")]
    agent.wait()
    eventually(lambda: probe.wait_for_peer("claude").status == "working")

    let_time_pass(store_location)
    report = probe.health()
    assert report["turns"] == {"queued": 2, "sent": 1, "stalled": 0, "failed": 1}
    assert report["problems"] == []
    finish.set()
    assert [turn.result(MAX_WAIT).text for turn in turns] == ["answer"] * 3
    assert probe.health()["turns"] == NONE | {"failed": 1}


@on_both_meshes
def test_a_queue_that_no_process_follows_is_stalled_until_one_does(mesh, caller, store):
    finish = threading.Event()
    agent = mesh.agent("claude", lambda turn: finish.wait(MAX_WAIT) and "answer", role="support")
    web = caller()
    for name in "abc":
        open_ticket(web, name)
    web.stop()
    finish.set()
    assert caller().health(connect=True)["ok"]

    let_time_pass(store)
    probe = caller()
    report = stalled_report(probe)
    assert not report["ok"] and report["turns"]["stalled"] >= 2
    eventually(lambda: probe.health()["ready"])
    assert any("2 turn(s) for role 'support'" in problem for problem in report["problems"])
    assert all("on_turn" in problem for problem in report["problems"])
    assert len(agent.received) == 1

    assert probe.conversation(role="support", id="c").turns[0].result(MAX_WAIT).text == "answer"
    assert (probe.health()["ok"], probe.health()["turns"]) == (True, NONE)


def test_new_tickets_do_not_hide_the_old_ones_of_a_vacant_role(store_location, mesh, caller):
    mesh.connect("bystander")
    web = caller(store=store_location)
    old = [open_ticket(web, name) for name in "ab"]
    let_time_pass(store_location)
    open_ticket(web, "new")

    # A process's very first report has to read the roster to tell.
    report = caller(store=store_location).health(connect=True)
    assert report["turns"] == NONE | {"sent": 3, "stalled": 2}
    (problem,) = report["problems"]
    assert "2 turn(s) for role 'support'" in problem and "nobody is online" in problem
    for turn in old:
        turn.cancel()
    assert web.health()["ok"]


def test_a_queue_for_an_agent_that_keeps_failing_names_that_cause(mesh, caller, store):
    mesh.agent("claude", lambda turn: turn.fail("billing"), role="support")
    web = caller()
    turns = [open_ticket(web, name) for name in "abc"]
    eventually(turns[1].done, 2 * MAX_WAIT)
    let_time_pass(store)
    (problem,) = stalled_report(web)["problems"]
    assert "1 turn(s) for role 'support'" in problem and "keeps failing" in problem


def test_an_ask_that_has_timed_out_is_no_stall(mesh, caller, store):
    mesh.connect("bystander")
    web = caller()
    with pytest.raises(cotal_sync.NoReplyError):
        web.conversation(role="support").ask("help", timeout=0.5)
    eventually(lambda: web.health()["turns"]["sent"] == 1)
    let_time_pass(store)
    assert web.health()["problems"] == []


def test_a_workers_long_queue_is_stalled_only_once_its_answers_stop(mesh, caller, store):
    worker = mesh.connect("worker", role="support", register_presence=False)
    web = caller()
    first, _ = open_ticket(web, "a"), open_ticket(web, "b")
    let_time_pass(store)
    with worker.receive(MAX_WAIT) as task:
        task.reply("answer")
    first.result(MAX_WAIT)
    assert web.health()["problems"] == []

    let_time_pass(store)
    assert stalled_report(web)["turns"] == NONE | {"sent": 1, "stalled": 1}


def test_the_gauges_report_every_connected_endpoint_of_their_provider(mesh, caller, store):
    reader = InMemoryMetricReader()
    provider = MeterProvider([reader])

    def gauges():
        metrics = reader.get_metrics_data().resource_metrics[0].scope_metrics[0].metrics
        return {
            (metric.name, *sorted(point.attributes.values(), reverse=True)): point.value
            for metric in metrics
            if metric.name.startswith("cotal.turns")
            for point in metric.data.data_points
        }

    dropped = cotal_sync.CotalEndpoint(mesh.link, name="dropped")
    web, worker, unused = caller(), mesh.connect("worker"), mesh.endpoint("unused")
    for endpoint in (dropped, worker, web, web, unused):
        endpoint.instrument(meter_provider=provider)
    mesh.connect("other").instrument(meter_provider=MeterProvider())
    del dropped
    gc.collect()
    open_ticket(web, "a")
    open_ticket(web, "a")
    let_time_pass(store)

    assert gauges() == {
        ("cotal.turns", "web", "queued"): 1,
        ("cotal.turns", "web", "sent"): 1,
        ("cotal.turns", "web", "failed"): 0,
        ("cotal.turns.stalled", "web"): 1,
        **{("cotal.turns", "worker", state): 0 for state in ("queued", "sent", "failed")},
        ("cotal.turns.stalled", "worker"): 0,
    }
    assert unused.health()["state"] == "idle"
