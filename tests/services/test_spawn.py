"""Spawning, finding and despawning agents, against a manager whose every frame is scripted."""

import math
import os
import signal
import threading
from concurrent.futures import wait

import pytest

from cotal_sync._engine.services import manager as manager_client
from cotal_sync._session import services
from tests.support import MAX_WAIT, eventually, listen
from tests.support.services import FIRST, SECOND, UID, Call, fails, row, scripted_manager
from tests.support.wire import presence_row


def succeed(call):
    call.accept()
    call.end_goal()


def record(manager, state="succeeded", data=None, **changes):
    """From now on, goal-result has an outcome."""

    def answer(call):
        result = call.args | {"v": 1, "fingerprint": "f", "state": state, "data": data or row()}
        call.ok(call.args | {"result": result | changes})

    manager.on["goal-result"] = answer


def test_e17_spawn_subscribes_first_and_its_request_id_is_the_goal(mesh, proxy, manager):
    caller = mesh.endpoint("caller", servers=proxy.url, actor="me", lifecycle_uid=SECOND)
    manager.on["spawn"] = succeed
    options = {"supervise": {"restarts": 1}, "variant": None}
    agent = caller.spawn("reviewer", name="rev", harness="claude", prompt="hi", options=options)
    assert (agent.name, agent.id) == ("reviewer", "local.rev")
    (call,) = manager.calls("spawn")
    assert call.id == agent.goal_id and "goalId" not in call.body
    assert call.args == {
        "name": "reviewer",
        "identity": "rev",
        "agent": "claude",
        "prompt": "hi",
        "supervise": {"restarts": 1},
    }
    progress = f"cotal.main.epe.manager.*.*.goal.local.me.{SECOND}.{agent.goal_id}.progress"
    (subscription,) = (frame for frame in proxy.sent if frame.subject == progress)
    (submission,) = proxy.published("cotal.main.ep.one.manager.spawn")
    between = proxy.sent[proxy.sent.index(subscription) : proxy.sent.index(submission)]
    assert "PING" in [frame.op for frame in between]
    sid = subscription.line.split()[-1].decode()
    eventually(lambda: ("UNSUB", sid) in [(frame.op, frame.subject) for frame in proxy.sent])


def test_e17_spawn_is_refused_unsent_without_goal_result(caller, wire):
    manager = scripted_manager(wire, without="goal-result")
    with fails("failed-precondition", "not-executed", "upgrade") as caught:
        caller.spawn("reviewer")
    assert (caught.value.goal_id, manager.calls("spawn")) == (None, [])


def test_bad_arguments_are_refused_before_connecting(caller):
    for bad in (
        lambda: caller.spawn(" "),
        lambda: caller.spawn(None),
        lambda: caller.spawn("a", name="a/b"),
        lambda: caller.spawn("a", prompt=""),
        lambda: caller.spawn("a", model=5),
        lambda: caller.spawn("a", options=["events"]),
        lambda: caller.spawn("a", options={"name": "b"}),
        lambda: caller.spawn("a", options={"x": math.nan}),
        lambda: caller.spawn("a", timeout=-1),
        lambda: caller.resume_spawn("a.>"),
        lambda: caller.resume_spawn(None),
        lambda: caller.inspect_agent(""),
        lambda: caller.despawn("a", mode="self"),
        lambda: caller.despawn("a", graceful="no"),
        lambda: caller.list_agents(instance="*"),
    ):
        with pytest.raises((TypeError, ValueError)):
            bad()
    assert caller.health()["state"] == "idle"


def test_a_spawn_with_no_manager_fails_within_the_endpoints_timeout(mesh, monkeypatch):
    monkeypatch.setattr(services, "SPAWN_TIMEOUT", 3600)
    caller = mesh.endpoint("caller", timeout=1)
    caller.roster(timeout=MAX_WAIT)
    with fails("deadline-exceeded", "not-executed", "check that it is running"):
        caller.spawn("reviewer")


def test_a_repaired_spawn_keeps_its_goal_id(caller, manager):
    answers = iter([lambda call: call.refuse_bind((SECOND, 0)), succeed])
    manager.on["spawn"] = lambda call: next(answers)(call)
    agent = caller.spawn("reviewer")
    assert [call.id for call in manager.calls("spawn")] == [agent.goal_id] * 2


def test_e18_an_outcome_that_precedes_the_acceptance_is_returned(caller, manager):
    def answer(call):
        call.end_goal()
        call.accept()

    manager.on["spawn"] = answer
    manager.on["goal-result"] = lambda call: None
    assert caller.spawn("reviewer").id == "local.rev"


@pytest.mark.parametrize("accepted", [True, False])
def test_e18_an_outcome_missed_in_an_outage_is_returned(mesh, proxy, manager, background, accepted):
    caller = mesh.endpoint("caller", servers=proxy.url, timeout=MAX_WAIT)
    manager.on["spawn"] = Call.accept if accepted else lambda call: None
    spawning = background(caller.spawn, "reviewer")
    eventually(lambda: manager.calls("goal-result" if accepted else "spawn"))
    proxy.cut(refuse=True)
    manager.calls("spawn")[0].end_goal()
    manager.wire.flush()
    record(manager)
    proxy.resume()
    assert spawning.result().id == "local.rev"
    assert len(manager.calls("spawn")) == 1


def test_e18_the_record_is_read_again_after_a_503_and_a_refusal_ends_the_wait(
    mesh, proxy, manager, background
):
    caller = mesh.endpoint("caller", servers=proxy.url, timeout=MAX_WAIT)
    manager.on["spawn"] = lambda call: None
    spawning = background(caller.spawn, "reviewer")
    (call,) = eventually(lambda: manager.calls("spawn"))
    manager.stop()
    call.accept()
    eventually(lambda: len(proxy.published("cotal.main.ep.one.manager.goal-result")) >= 2)
    manager.on["goal-result"] = lambda call: call.error("unavailable", outcome="not-executed")
    manager.listen()
    with fails("unavailable", "unknown", "resume_spawn") as caught:
        spawning.result()
    assert caught.value.goal_id == call.id


def test_e19_other_goals_and_stored_or_malformed_events_are_ignored(caller, manager):
    def answer(call):
        call.accept()
        call.end_goal("failed", goal_id="other")
        call.end_goal("failed", goalId="other")
        call.end_goal("failed", phase="launched")
        call.end_goal("failed", headers={"Nats-Stream": "EPE_main"})
        call.end_goal("failed", v=2)
        call.end_goal("running")
        call.end_goal()

    manager.on["spawn"] = answer
    assert caller.spawn("reviewer").name == "reviewer"


def test_e19_a_wrong_goal_fingerprint_or_agent_is_an_error(caller, manager):
    wrong = [{"goalId": "other"}, {"fingerprint": "g"}, {"state": "odd"}, {"v": 2}]
    wrong += [{"data": row(lifecycleUid=SECOND)}, {"data": row(id="a.>")}]
    for changes in wrong:
        record(manager, **changes)
        with fails("internal", "unknown") as caught:
            caller.spawn("reviewer")
        assert caught.value.goal_id == manager.calls("spawn")[-1].id
    manager.on["goal-result"] = lambda call: call.ok({"goalId": "other"})
    with fails("internal", "unknown", "another goal"):
        caller.spawn("reviewer")
    manager.on["spawn"] = lambda call: call.accept(goalId="other")
    with fails("internal", "unknown", "acceptance"):
        caller.spawn("reviewer")


def test_e20_the_default_wait_covers_the_readiness_window(caller, manager, monkeypatch, background):
    monkeypatch.setattr(services, "SPAWN_TIMEOUT", 2)
    caller.describe_service("manager")
    manager.on["spawn"] = lambda call: call.accept(readinessDeadlineMs=600_000)
    spawning = background(caller.spawn, "reviewer")
    assert wait([spawning], 2.5).not_done
    manager.calls("spawn")[0].end_goal()
    assert spawning.result().name == "reviewer"

    monkeypatch.setattr(manager_client, "_REPORT_MARGIN", 0)
    manager.on["spawn"] = lambda call: call.accept(readinessDeadlineMs=1)
    with fails("deadline-exceeded", "unknown", "resume_spawn"):
        caller.spawn("reviewer")


@pytest.mark.parametrize("accepted", [True, False])
def test_e20_a_timeout_keeps_the_goal_and_resuming_sends_no_spawn(caller, manager, accepted):
    caller.describe_service("manager")
    manager.on["spawn"] = Call.accept if accepted else lambda call: None
    with fails("deadline-exceeded", "unknown", "resume_spawn") as caught:
        caller.spawn("reviewer", timeout=2)
    goal_id = caught.value.goal_id
    assert goal_id == manager.calls("spawn")[0].id
    assert (caught.value.acceptance or {}).get("name") == ("reviewer" if accepted else None)
    with fails("deadline-exceeded", "unknown", goal_id):
        caller.resume_spawn(goal_id, timeout=0.1)
    record(manager)
    assert caller.resume_spawn(goal_id).id == "local.rev"
    assert len(manager.calls("spawn")) == 1


def test_e20_ctrl_c_or_a_stop_keeps_the_goal(caller, manager, cleanup):
    cleanup.callback(signal.signal, signal.SIGINT, signal.getsignal(signal.SIGINT))
    signal.signal(signal.SIGINT, signal.default_int_handler)
    warnings = listen(caller, "warning")
    manager.on["spawn"] = lambda call: os.kill(os.getpid(), signal.SIGINT)
    with pytest.raises(KeyboardInterrupt) as caught:
        caller.spawn("reviewer")
    goal_id = caught.value.goal_id
    assert goal_id == manager.calls("spawn")[0].id
    assert goal_id in str(warnings.wait_for_code("spawn-interrupted"))

    manager.on["goal-result"] = lambda call: threading.Thread(target=caller.stop).start()
    with fails("unavailable", "unknown") as stopped:
        caller.resume_spawn(goal_id)
    assert stopped.value.goal_id == goal_id


def test_e21_uncertain_is_neither_failed_nor_a_timeout(caller, manager):
    running = {"kind": "ai.cotal.goal.entity-running"}
    endings = [
        ("uncertain", {"reason": "slow", "details": [running]}, "unknown", "slow.*may still join"),
        ("failed", {"error": "crashed"}, "executed", "crashed"),
        ("cancelled", {"cancelledBy": "despawn"}, "executed", "despawn"),
    ]
    for state, data, outcome, words in endings:
        record(manager, state, data)
        with fails(state, outcome, words) as caught:
            caller.spawn("reviewer")
        error = caught.value
        assert not isinstance(error, TimeoutError) and "resume_spawn" not in str(error)
        assert (error.acceptance["name"], list(error.details)) == (
            "reviewer",
            data.get("details", []),
        )


def test_an_agent_that_stands_at_a_prompt_has_not_joined(caller, manager, wire):
    caller.describe_service("manager")
    record(manager, data=row(name="Reviewer", waitingFor="trust screen"))
    wire.put("presence", "local.other", presence_row("local.other", "Reviewer"))
    with fails("deadline-exceeded", "unknown", "stands at 'trust screen'") as caught:
        caller.spawn("reviewer", timeout=2)
    wire.put("presence", "local.rev", presence_row("local.rev", "Reviewer"))
    assert caller.resume_spawn(caught.value.goal_id).id == "local.rev"


@pytest.mark.parametrize(("given", "owner"), [("rev", "local"), (f"u_{UID}.rev", f"u_{UID}")])
def test_e22_despawn_by_name_handles_both_forms_of_id(caller, manager, given, owner):
    manager.on["inspect"] = lambda call: call.ok(row(id=given))
    caller.despawn("reviewer", graceful=False)
    (call,) = manager.calls("despawn")
    assert f".despawn.owner.{owner}." in call.subject
    assert call.body["target"] == {"owner": owner, "actor": "rev", "lifecycleUid": UID}
    assert call.args == {"graceful": False}


def test_a_despawn_whose_lookup_fails_is_not_executed(caller, manager):
    manager.on["inspect"] = lambda call: call.error("not-found")
    with fails("not-found", "not-executed"):
        caller.despawn("reviewer")
    manager.on["inspect"] = lambda call: call.ok(row(id="*"))
    with fails("internal", "not-executed"):
        caller.despawn("reviewer")
    assert manager.calls("despawn") == []


def test_a_miss_is_taken_to_the_manager_that_the_agents_card_names(caller, manager, wire):
    caller.roster()
    present = presence_row("local.rev", "Reviewer")
    present["card"]["meta"] = {"ai.cotal.manager.instance": SECOND}
    wire.put("presence", "local.rev", present)
    caller.wait_for_peer("Reviewer")
    manager.on["describe"] = lambda c: c.ok(manager.descriptor(), by=(c.pinned or FIRST, 0))
    manager.on["inspect"] = lambda c: (
        c.ok(row(), by=(SECOND, 0)) if c.pinned else c.error("not-found")
    )
    assert caller.inspect_agent("Reviewer").id == "local.rev"
    assert [call.pinned for call in manager.calls("inspect")] == [None, SECOND]


def test_e23_unknown_fields_in_rows_and_results_are_kept(caller, manager):
    novel = row("<b>x", novel={"a": [1]}, uptimeMs=61_000, mesh="idle", role=7)
    manager.on["ps"] = lambda call: call.ok([novel])
    manager.on["inspect"] = lambda call: call.ok(novel)
    manager.on["spawn"] = lambda call: call.accept(novel=1)
    record(manager, data=novel)
    listed = caller.list_agents()
    for info in (listed[0], caller.inspect_agent("x"), caller.spawn("x").info):
        assert (info.fields, info.uptime, info.presence, info.role) == (novel, 61, "idle", None)
    assert "&lt;b&gt;x" in listed._repr_html_() and ">1m<" in listed._repr_html_()
    assert caller.invoke_service("manager", "ps") == [novel]
