"""What a call to a service puts on the wire, and what it makes of each answer."""

import math
import re
from concurrent.futures import CancelledError
from dataclasses import make_dataclass
from datetime import date

import pytest

from cotal_sync import EndpointStoppedError, ServiceTimeoutError, Target
from tests.support import MAX_WAIT, eventually, listen
from tests.support.services import (
    FIRST,
    SECOND,
    UID,
    ScriptedService,
    fails,
    row,
)

NONCE = r"[\w-]{32}"
AGENT = Target("owner", "local.rev", UID)
TARGETS = {
    "self": "self",
    **{mode: f"{mode}.local" for mode in ("owner", "any", "child", "ledger")},
    **{mode: f"{mode}.local.rev.{UID}" for mode in ("handle", "exact")},
}


def test_e1_subjects_for_every_mode_and_route(mesh, wire):
    service = ScriptedService(wire, "com.acme.ops", {"go": {}, "act": {"modes": list(TARGETS)}})
    caller = mesh.endpoint("caller", actor="me", lifecycle_uid=SECOND)
    for instance, route in ((None, "one.com_acme_ops"), (FIRST, f"inst.com_acme_ops.{FIRST}")):
        expected = {"go": None}
        for mode, tokens in TARGETS.items():
            agent = () if mode == "self" else ("local.rev", UID)
            expected[f"act.{tokens}"] = Target(mode, *agent)
        for middle, target in expected.items():
            command = middle.partition(".")[0]
            caller.invoke_service("com.acme.ops", command, target=target, instance=instance)
            call = service.calls(command)[-1]
            subject, _, nonce = call.subject.rpartition(".")
            assert subject == f"cotal.main.ep.{route}.{middle}.local.me.{SECOND}"
            assert re.fullmatch(NONCE, nonce)
            assert call.sentinel == f"cotal.main.ep.reply._nr._nr._nr.local.me.{SECOND}.{nonce}"
            assert call.body["op"]["endpoint"] == "com.acme.ops"


def test_e1_bad_tokens_and_arguments_are_refused_unsent(mesh, wire, caller):
    seen = wire.subscribe("cotal.main.ep.>")
    loop = {}
    loop["self"] = loop
    for invoke in (caller.invoke_service, caller.futures.invoke_service):
        for name in ("", "Billing", "a_b", "a..b", "-a", "a.*", ">", "a b", "a\n", "a" * 65, "é"):
            with pytest.raises(ValueError, match="service"):
                invoke(name, "go")
        for command in ("", "Go", "a.b", "*", "a\r\nPUB", "go\n", "a" * 33):
            with pytest.raises(ValueError, match="command"):
                invoke("billing", command)
        for args in ([1], "text", {1: 2}, {"a": math.nan}, {"a": object()}, loop):
            with pytest.raises((TypeError, ValueError), match="args"):
                invoke("billing", "go", args)
        with pytest.raises(ValueError, match="instance"):
            invoke("billing", "go", instance="*")
        with pytest.raises(TypeError, match="Target"):
            invoke("billing", "go", target="self")
    for bad in (
        ("boss", "local.a", UID),
        ("self", "local.a", UID),
        ("owner", "local.a.b", UID),
        ("owner", "*.a", UID),
        ("owner", "local." + "a" * 65, UID),
        ("owner", "local.a", "short"),
        ("owner",),
    ):
        with pytest.raises((TypeError, ValueError)):
            Target(*bad)
    with fails("bad-request", "not-executed", "actor of at most 64"):
        mesh.endpoint("long", actor="a" * 65).invoke_service("billing", "go")
    wire.flush()
    assert len(seen) == 0


def test_a_request_over_the_brokers_limit_is_refused_and_the_link_stays_up(caller, billing):
    with fails("bad-request", "not-executed", "broker's limit"):
        caller.invoke_service("billing", "refund", {"text": "x" * 2**20})
    assert caller.invoke_service("billing", "refund", {"n": 1}) == {"n": 1}
    assert len(billing.calls("refund")) == 1
    assert caller.health()["retries"].get("reconnects", 0) == 0


def test_e3_each_call_subscribes_first_and_always_unsubscribes(mesh, proxy, billing):
    caller = mesh.endpoint("caller", servers=proxy.url, timeout=MAX_WAIT)
    caller.invoke_service("billing", "refund")
    billing.on["refund"] = lambda call: call.error("conflict")
    with fails("conflict", "unknown"):
        caller.invoke_service("billing", "refund")
    billing.on["refund"] = lambda call: None
    with pytest.raises(ServiceTimeoutError):
        caller.invoke_service("billing", "refund", timeout=0.3)

    def rails(op):
        return [f for f in proxy.sent if f.op == op and f.subject.startswith("cotal.main.ep.")]

    subscriptions = {frame.subject.rpartition(".")[2]: frame for frame in rails("SUB")}
    assert len(subscriptions) >= 3
    for frame in rails("PUB"):
        subscription = subscriptions[frame.subject.rpartition(".")[2]]
        assert ".reply.*.*.*." in subscription.subject
        assert proxy.sent.index(subscription) < proxy.sent.index(frame)
    sids = {frame.line.split()[-1].decode() for frame in subscriptions.values()}
    eventually(lambda: sids <= {frame.subject for frame in proxy.sent if frame.op == "UNSUB"})


def test_e3_concurrent_calls_never_cross_and_share_one_describe(caller, billing):
    billing.on["refund"] = lambda call: None
    futures = [caller.futures.invoke_service("billing", "refund", {"n": n}) for n in range(200)]
    eventually(lambda: len(billing.calls("refund")) == 200)
    for call in reversed(billing.calls("refund")):
        call.ok(call.args["n"])
    assert [future.result() for future in futures] == list(range(200))
    assert billing.describes() == 1


@pytest.mark.parametrize("epoch", [0, 12])
def test_e7_a_call_carries_the_described_digests_and_bind(caller, billing, epoch):
    billing.incarnation = FIRST, epoch
    assert caller.invoke_service("billing", "refund", {"é": [1]}, timeout=math.inf) == {"é": [1]}
    (call,) = billing.calls("refund")
    declared = billing.declared["refund"]
    assert not call.headers
    assert re.fullmatch(NONCE, call.body.pop("id"))
    assert call.body == {
        "v": 1,
        "class": "ephemeral",
        "op": {"endpoint": "billing", "command": "refund"}
        | {key: declared[key] for key in ("inputDigest", "outputDigest")},
        "replyExpected": True,
        "deadlineMs": 2**31 - 1,
        "from": {"id": caller.id, "name": caller.id.partition(".")[2]},
        "bind": {"instanceId": FIRST, "epoch": epoch},
        "args": {"é": [1]},
    }


def test_arguments_are_converted_as_data_is(caller, billing):
    refund = make_dataclass("Refund", ["order", "due"])(17, date(2030, 1, 2))
    assert caller.invoke_service("billing", "refund", refund) == {"order": 17, "due": "2030-01-02"}


def test_e8_no_arguments_are_absent_for_ps_and_empty_for_despawn(caller, manager):
    caller.invoke_service("manager", "ps")
    caller.invoke_service("manager", "despawn", target=AGENT)
    assert "args" not in manager.calls("ps")[0].body
    assert manager.calls("despawn")[0].body["args"] == {}


def test_e9_self_has_no_body_target_and_a_wrong_target_is_refused_unsent(caller, manager):
    caller.invoke_service("manager", "stop", target=Target("self"))
    caller.invoke_service("manager", "despawn", target=AGENT)
    assert "target" not in manager.calls("stop")[0].body
    triple = {"owner": "local", "actor": "rev", "lifecycleUid": UID}
    assert manager.calls("despawn")[0].body["target"] == triple
    for command, target in (("despawn", None), ("despawn", Target("self")), ("ps", AGENT)):
        with fails("bad-request", "not-executed", "target"):
            caller.invoke_service("manager", command, target=target)
    assert (len(manager.calls("despawn")), manager.calls("ps")) == (1, [])


def test_an_unknown_command_is_looked_for_afresh_and_refused_unsent(caller, billing):
    with fails("not-found", "not-executed", "it offers refund") as caught:
        caller.invoke_service("billing", "charge")
    assert (caught.value.service, caught.value.command) == ("billing", "charge")
    billing.declare({"charge": {}, "log": {"class": "journal"}})
    assert caller.invoke_service("billing", "charge") == {}
    with fails("class-mismatch", "not-executed"):
        caller.invoke_service("billing", "log")


def test_e10_a_503_on_the_sentinel_fails_at_once_as_not_executed(caller, billing):
    caller.describe_service("billing")
    billing.stop()
    with fails("unavailable", "not-executed", "no instance of billing"):
        caller.invoke_service("billing", "refund", timeout=math.inf)


@pytest.mark.mesh(auth=True, daemon=False)
@pytest.mark.violates_permissions
def test_e10_a_brokers_refusal_fails_at_once_as_not_executed(mesh, billing):
    # A bearer does not list its rights, so only the broker can refuse it.
    caller = mesh.endpoint("caller", bearer=mesh.bearer(), timeout=MAX_WAIT)
    with fails("permission-denied", "not-executed", "mint --endpoint billing"):
        caller.invoke_service("billing", "refund", timeout=math.inf)
    assert "billing.refund" in eventually(mesh.permission_violations)[0]
    assert billing.calls("refund") == []


def test_e11_stored_messages_and_other_sentinel_traffic_are_ignored(caller, billing):
    def answer(call):
        forged = {"v": 1, "id": call.id, "ok": True, "data": "forged"}
        billing.publish(call.sentinel, forged)
        billing.publish(call.sentinel, b"", {"Status": "503"})
        for header in ("Nats-Stream", "Nats-Sequence", "nats-time-stamp"):
            call.ok("stored", headers={header: "1"})
        call.ok("live", headers={"Nats-Subject": "x"})

    billing.on["refund"] = answer
    assert caller.invoke_service("billing", "refund") == "live"


def test_a_malformed_or_foreign_reply_is_never_a_result(caller, billing):
    error = {"code": "conflict", "message": "no"}
    changes = [
        {"id": "other"},
        {"v": 2},
        {"v": True},
        {"ok": 1},
        {"error": error},
        {"ok": False, "error": error},
    ]
    errors = [None, {"code": "conflict"}, error | {"outcome": "no"}, error | {"details": [1]}]
    answers = [
        *(lambda c, x=x: c.send({"v": 1, "id": c.id, "ok": True, "data": 1} | x) for x in changes),
        *(lambda c, x=x: c.send({"v": 1, "id": c.id, "ok": False, "error": x}) for x in errors),
        *(lambda c, x=x: c.send(x) for x in (b"", b"\xff", b"[]", b"[" * 5000)),
        lambda call: call.ok(1, endpoint="other"),
        lambda call: call.ok(1, by=(FIRST, "00")),
        lambda call: call.ok(1, by=("short", 0)),
    ]
    for billing.on["refund"] in answers:
        with fails("internal", "unknown"):
            caller.invoke_service("billing", "refund")
    assert len(billing.calls("refund")) == len(answers)


def test_an_error_keeps_the_services_code_and_details_and_its_text_stays_text(caller, billing):
    details = [{"kind": "com.acme.why", "order": 17}]
    members = {"message": "late\x1b[2J\nfake", "outcome": "executed", "details": details}
    billing.on["refund"] = lambda call: call.error("com.acme.late", **members)
    with fails("com.acme.late", "executed", r"late \[2J fake") as caught:
        caller.invoke_service("billing", "refund")
    assert (list(caught.value.details), caught.value.instance_id) == (details, FIRST)


def test_e12_a_timeout_or_a_missing_outcome_is_unknown_and_nothing_is_resent(caller, billing):
    billing.on["refund"] = lambda call: call.error("unavailable")
    with fails("unavailable", "unknown"):
        caller.invoke_service("billing", "refund")
    billing.on["refund"] = lambda call: None
    with fails("deadline-exceeded", "unknown", "may have run") as caught:
        caller.invoke_service("billing", "refund", timeout=1)
    assert isinstance(caught.value, TimeoutError)
    with fails("deadline-exceeded", "unknown"):
        caller.futures.invoke_service("billing", "refund", timeout=1).result()
    eventually(lambda: len(billing.calls("refund")) == 3)


def test_e12_a_lost_link_or_a_stop_is_unknown_and_nothing_is_resent(mesh, proxy, billing):
    caller = mesh.endpoint("caller", servers=proxy.url, timeout=MAX_WAIT)
    billing.on["refund"] = lambda call: None
    for number, interrupt in enumerate((proxy.cut, caller.stop), 1):
        future = caller.futures.invoke_service("billing", "refund", {"n": number})
        eventually(lambda n=number: len(billing.calls("refund")) == n)
        assert not future.cancel()
        interrupt()
        with fails("unavailable", "unknown", "not sent again"):
            future.result()
    assert [call.args["n"] for call in billing.calls("refund")] == [1, 2]


def test_a_future_that_is_cancelled_or_stopped_before_it_is_written_is_never_sent(caller, wire):
    billing = ScriptedService(wire, "billing", {"refund": {}}, listen=False)
    args = {"n": 2}
    cancelled = caller.futures.invoke_service("billing", "refund", {"n": 1})
    kept = caller.futures.invoke_service("billing", "refund", args)
    stopped = caller.futures.invoke_service("absent", "refund")
    args["n"] = "changed"
    assert cancelled.cancel()
    billing.listen()
    assert kept.result() == {"n": 2}
    assert len(billing.calls("refund")) == 1
    with pytest.raises(CancelledError):
        cancelled.result()
    caller.stop()
    assert isinstance(stopped.exception(), EndpointStoppedError)


def test_e13_a_coherent_bind_refusal_is_repaired_and_the_command_runs_once(caller, billing):
    splits = listen(caller, "split-recovered")
    ran = []

    def answer(call):
        if call.body["bind"] == {"instanceId": SECOND, "epoch": 3}:
            ran.append(call)
            call.ok("done")
        else:
            call.refuse_bind(billing.incarnation)

    caller.describe_service("billing")
    billing.incarnation = SECOND, 3
    billing.on["refund"] = answer
    assert caller.invoke_service("billing", "refund") == "done"
    assert len(ran) == 1
    assert splits.wait() == [
        {
            "endpoint": "billing",
            "command": "refund",
            "servedBy": {"instanceId": SECOND, "epoch": 3},
            "boundTo": {"instanceId": FIRST, "epoch": 0},
            "splitsRecovered": 1,
        }
    ]


def test_e13_repairs_stop_after_16_and_a_failed_describe_reports_the_refusal(caller, billing):
    billing.on["refund"] = lambda call: call.refuse_bind((FIRST, 1), "expired")
    with fails("expired", "not-executed"):
        caller.invoke_service("billing", "refund")
    assert len(billing.calls("refund")) == 17

    describe = billing.on["describe"]
    for broken in (lambda call: call.error("unavailable"), lambda call: None):
        billing.on["describe"] = describe
        caller.describe_service("billing")
        billing.on["describe"] = broken
        with fails("expired", "not-executed"):
            caller.invoke_service("billing", "refund", timeout=2)


def test_e13_a_repeat_that_goes_unanswered_is_unknown_again(caller, billing):
    answers = iter([lambda call: call.refuse_bind((SECOND, 0)), lambda call: caller.stop(0)])
    billing.on["refund"] = lambda call: next(answers)(call)
    with fails("unavailable", "unknown"):
        caller.invoke_service("billing", "refund")


def test_e14_an_incoherent_or_unproven_refusal_is_not_repaired(caller, billing):
    other = SECOND, 0
    stranger = {"instanceId": UID, "epoch": 0}
    incoherent = [
        lambda call: call.refuse_bind(other, boundTo=stranger),
        lambda call: call.refuse_bind(other, servedBy=stranger),
        lambda call: call.refuse_bind(other, "conflict"),
        lambda call: call.refuse_bind((FIRST, 0)),
    ]
    for billing.on["refund"] in incoherent:
        with fails("internal", "unknown"):
            caller.invoke_service("billing", "refund")
    billing.on["refund"] = lambda call: call.refuse_bind(other, outcome=None)
    with fails("failed-precondition", "unknown"):
        caller.invoke_service("billing", "refund")
    assert len(billing.calls("refund")) == 5


def test_e15_an_unmapped_target_is_repaired_unless_pinned(caller, manager):
    splits = listen(caller, "split-recovered")
    answers = iter([lambda call: call.refuse_target(), lambda call: call.ok("gone")])
    manager.on["despawn"] = lambda call: next(answers)(call)
    assert caller.invoke_service("manager", "despawn", target=AGENT) == "gone"
    assert "boundTo" not in splits.wait()[0]

    manager.on["despawn"] = lambda call: call.refuse_target()
    with fails("expired", "not-executed"):
        caller.invoke_service("manager", "despawn", target=AGENT, instance=FIRST)
    assert len(manager.calls("despawn")) == 3


def test_e15_when_the_tries_run_out_the_unmapped_refusal_is_the_one_reported(caller, manager):
    def answer(call):
        manager.on["despawn"] = lambda later: later.refuse_bind((SECOND, 0))
        call.refuse_target()

    manager.on["despawn"] = answer
    with fails("expired", "not-executed") as caught:
        caller.invoke_service("manager", "despawn", target=AGENT)
    assert caught.value.details[0]["kind"] == "ai.cotal.ep.target-unmapped"


def test_e16_another_incarnations_answer_drops_the_cache_and_repeats_no_write(caller, billing):
    for by, code in (((SECOND, 0), "failed-precondition"), ((FIRST, 1), "expired")):
        billing.on["refund"] = lambda call, by=by: call.ok("done", by=by)
        with fails(code, "executed"):
            caller.invoke_service("billing", "refund")
    assert (len(billing.calls("refund")), billing.describes()) == (2, 2)


def test_e16_only_the_managers_reads_are_repeated_and_only_once(caller, manager):
    caller.describe_service("manager")
    manager.incarnation = SECOND, 0
    manager.on["ps"] = lambda call: call.ok([row()])
    assert [agent.name for agent in caller.list_agents()] == ["reviewer"]
    manager.on["ps"] = lambda call: call.ok([], by=(UID, 0))
    with fails("failed-precondition", "executed"):
        caller.list_agents()
    assert len(manager.calls("ps")) == 4
