"""Calls under credentials that have only the rows that Cotal's issuer gives."""

import math

import pytest

from tests.support import MAX_WAIT
from tests.support.services import UID, fails

pytestmark = pytest.mark.mesh(auth=True, daemon=False)


def holding(mesh, creds=None, **rights):
    return mesh.endpoint("caller", creds=creds or mesh.mint(**rights), timeout=MAX_WAIT)


def test_e1_e2_an_issued_credential_calls_on_the_versioned_rail(mesh, wire, billing):
    creds = mesh.mint(issued=True, services={"billing": ["refund"]})
    reads = wire.subscribe("$JS.API.DIRECT.GET.KV_cotal_accepted_main.>")
    caller = holding(mesh, creds)
    for _ in range(2):
        assert caller.invoke_service("billing", "refund", {"n": 1}) == {"n": 1}
    block = f"{creds.id}.{creds.lifecycle_uid}.{creds.holder.generation}"
    call = billing.calls("refund")[0]
    assert call.subject.startswith(f"cotal.main.ep.v1.one.billing.refund.{block}.")
    assert call.sentinel.startswith(f"cotal.main.ep.v1.reply._nr._nr._nr.{block}.")
    assert len(reads.wait()) == 1
    caller.reconnect()
    caller.invoke_service("billing", "refund")
    assert len(reads.wait(2)) == 2


def test_e2_a_foreign_or_missing_accepted_row_is_refused(mesh, wire, billing):
    creds = mesh.mint(issued=True, services={"billing": ["refund"]})
    key = f"accepted.v1.{creds.holder.accepted_token}"
    ref = wire.get("accepted", key)["ref"]
    caller = holding(mesh, creds)
    changes = [{"space": "other"}, {"owner": "x"}, {"actor": "x"}, {"uid": UID}]
    rows = [{"version": 1, "ref": ref | change} for change in (*changes, {"generation": "*"})]
    for value in (*rows, {"version": 2, "ref": ref}, b"", None):
        if value is None:
            wire.api("STREAM.PURGE.KV_cotal_accepted_main")
        else:
            wire.put("accepted", key, value)
        with fails("failed-precondition", "not-executed", "issued again"):
            caller.invoke_service("billing", "refund")
    assert len(billing.seen) == 0


@pytest.mark.parametrize("issued", [False, True])
def test_e17_e24_the_spawn_capability_alone_spawns_inspects_and_despawns(mesh, issued):
    manager = mesh.manager({"reviewer": None})
    caller = holding(mesh, capabilities=["spawn"], issued=issued)
    with caller.spawn("reviewer") as agent:
        assert caller.inspect_agent("reviewer").id == agent.id
        assert caller.wait_for_peer("reviewer").card.id == agent.id
        assert agent.conversation().ask("Safe?").text == "answer to: Safe?"
        assert caller.resume_spawn(agent.goal_id).id == agent.id
    with caller.spawn("reviewer"):
        caller.despawn("reviewer")
    assert manager.agents == {}
    # Only an issued spawner can hand on the channel for events.
    assert manager.calls[0] == (
        "spawn",
        {"name": "reviewer"} | ({} if issued else {"events": False}),
    )
    with fails("permission-denied", "not-executed", "`admin` capability"):
        caller.list_agents()
    with fails("permission-denied", "not-executed", "leave `instance` out"):
        caller.describe_service("manager", instance=manager.instance_id)


def test_e24_the_admin_capability_lists_and_stops_anybodys_agents(mesh):
    mesh.manager({"reviewer": None})
    spawner = holding(mesh, capabilities=["spawn"])
    admin = holding(mesh, capabilities=["admin"], issued=True)
    spawner.spawn("reviewer")
    assert [agent.name for agent in admin.list_agents()] == ["reviewer"]
    with fails("permission-denied", "not-executed", "another principal"):
        admin.despawn("reviewer")
    with fails("permission-denied", "not-executed", "`admin` capability"):
        spawner.despawn("reviewer", mode="any")
    admin.despawn("reviewer", mode="any")
    assert not admin.list_agents()


def test_a_missing_grant_is_named_at_once_even_with_no_service_running(mesh):
    caller = holding(mesh)
    advice = "`spawn` capability. `cotal auth mint` never grants `spawn`"
    for call in (caller.spawn, caller.inspect_agent, caller.despawn):
        with fails("permission-denied", "not-executed", advice):
            call("reviewer", timeout=math.inf)
    with fails("permission-denied", "unknown", advice):
        caller.resume_spawn("goal", timeout=math.inf)
    with fails(
        "permission-denied", "not-executed", r"ep\.one\.billing\.refund.*--endpoint billing"
    ):
        caller.invoke_service("billing", "refund", timeout=math.inf)
    with fails("permission-denied", "not-executed", "use an agent's"):
        holding(mesh, profile="observer").describe_service("billing", timeout=math.inf)


def test_a_spawner_that_could_not_hear_the_outcome_sends_nothing(mesh, manager):
    caller = holding(mesh, capabilities=["spawn"], without=["cotal.main.epe."])
    with fails("permission-denied", "not-executed", r"subscribe to cotal\.main\.epe\.manager"):
        caller.spawn("reviewer")
    assert manager.calls("spawn") == []


@pytest.mark.violates_permissions  # At its stop, a bearer tries to delete its watches.
def test_a_bearer_calls_services_but_not_the_manager(mesh, billing):
    bearer = mesh.bearer(services={"billing": ["refund"]})
    caller = mesh.endpoint("caller", bearer=bearer, timeout=MAX_WAIT)
    for call in (
        lambda: caller.spawn("reviewer"),
        lambda: caller.resume_spawn("goal"),
        lambda: caller.inspect_agent("reviewer"),
        lambda: caller.despawn("reviewer"),
        lambda: caller.invoke_service("manager", "ps"),
        caller.list_agents,
    ):
        with fails("unimplemented", "not-executed", "bearer is not supported"):
            call()
    assert caller.invoke_service("billing", "refund", {"n": 1}) == {"n": 1}
    assert mesh.permission_violations() == []
