"""The stand-in manager and service: through plain nats-py, and through an endpoint."""

import json
import secrets
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from cotal_sync import ServiceError
from tests.services.test_contracts import VECTORS
from tests.support import MAX_WAIT, eventually, listen, on_both_meshes
from tests.support.services import UID, canonical, digest, fails

TRIPLE = f"local.raw.{UID}"


class RawCaller:
    """A caller that writes its own subjects and envelopes."""

    def __init__(self, wire, endpoint):
        self.wire = wire
        self.endpoint = endpoint
        self.replies = wire.subscribe(f"cotal.main.ep.reply.*.*.*.{TRIPLE}.*")
        self.declared = {}
        descriptor = self.call("describe")["data"]["descriptor"]
        assert (descriptor["endpoint"], descriptor["protocol"]) == (endpoint, {"v": 1})
        cluster = self.fetch(self.fetch(descriptor["clusters"][0]["digest"])["root"])
        self.declared = {entry["name"]: entry for entry in cluster["commands"]}

    def fetch(self, key):
        subject = f"$JS.API.DIRECT.GET.EPC_main.cotal.main.epc.{key[7:]}"
        stored = self.wire.run(self.wire.nc.request(subject, b"", MAX_WAIT)).data
        assert (digest(stored), canonical(json.loads(stored))) == (key, stored)
        return json.loads(stored)

    def call(self, command, tokens="", **members):
        nonce = secrets.token_urlsafe(24)
        declared = self.declared.get(command, {})
        op = {"endpoint": self.endpoint, "command": command}
        op |= {key: value for key, value in declared.items() if key.endswith("Digest")}
        body = {"v": 1, "id": nonce, "op": op, "class": "ephemeral", "from": {"id": "local.raw"}}
        subject = f"cotal.main.ep.one.{self.endpoint}.{command}{tokens}.{TRIPLE}.{nonce}"
        self.wire.publish(subject, body | members)
        (self.reply,) = eventually(lambda: [m for m in self.replies if m.subject.endswith(nonce)])
        return json.loads(self.reply.data)

    def refusal(self, *args, **members):
        error = self.call(*args, **members)["error"]
        assert error["outcome"] == "not-executed"
        return error["code"]


def test_the_manager_follows_the_wire_protocol(mesh, wire):
    manager = mesh.manager({"reviewer": None})
    raw = RawCaller(wire, "manager")
    assert f".reply.manager.{manager.instance_id}.0.{TRIPLE}." in raw.reply.subject
    digests = [raw.declared[n]["inputDigest"] for n in ("ps", "despawn", "inspect", "goal-result")]
    assert digests == [f"sha256:{expected}" for expected in VECTORS]

    events = wire.subscribe(f"cotal.main.epe.manager.*.*.goal.{TRIPLE}.g1.progress")
    accepted = raw.call("spawn", id="g1", args={"name": "reviewer"})["data"]
    assert (accepted["goalId"], accepted["name"]) == ("g1", "reviewer")
    phases = [json.loads(event.data)["phase"] for event in events.wait(4)]
    assert phases == ["handoff", "launched", "presence", "terminal"]
    assert wire.get("presence", f"local.{accepted['actor']}")["lifecycleUid"] == accepted["uid"]
    result = raw.call("goal-result", args={"goalId": "g1"})["data"]["result"]
    assert (result["state"], result["fingerprint"]) == ("succeeded", accepted["fingerprint"])
    assert result["outcomeDigest"] == digest(canonical(result["data"]))
    assert raw.call("spawn", id="g1", args={"name": "reviewer"})["data"] == accepted
    other = {"name": "reviewer", "role": "x"}
    assert raw.refusal("spawn", id="g1", args=other) == "failed-precondition"
    assert [(row["id"], row["mesh"]) for row in raw.call("ps")["data"]] == [
        (accepted["actor"], "idle")
    ]

    target = {"owner": "local", "actor": accepted["actor"], "lifecycleUid": accepted["uid"]}
    assert raw.refusal("despawn", args={}) == "bad-request"
    assert raw.refusal("despawn", ".owner.x", args={}, target=target) == "target-mismatch"
    assert raw.call("despawn", ".owner.local", args={}, target=target)["data"]["stopped"]
    assert raw.refusal("despawn", ".owner.local", args={}, target=target) == "expired"


def test_a_service_refuses_a_bad_envelope_before_its_handler(mesh, wire):
    service = mesh.service("billing", {"refund": lambda args: args})
    raw = RawCaller(wire, "billing")
    op = {"endpoint": "billing", "command": "refund"}
    assert raw.refusal("refund", v=2) == "unsupported-version"
    assert raw.refusal("refund", op=op) == "contract-mismatch"
    assert raw.refusal("refund", op=op | {"command": "x"}) == "op-mismatch"
    assert raw.refusal("refund", **{"from": {"id": "local.x"}}) == "sender-mismatch"
    assert raw.refusal("refund", bind={"instanceId": UID, "epoch": 0}) == "failed-precondition"
    assert raw.refusal("refund", bind={"instanceId": service.instance_id, "epoch": 1}) == "expired"
    assert raw.refusal("charge") == "not-found"
    assert service.calls == []


def test_a_service_runs_handlers_checks_schemas_and_survives_restarts(mesh, caller):
    def decline(args):
        raise ServiceError("closed", code="conflict", outcome="not-executed")

    handlers = {"refund": lambda args: args["order"], "decline": decline, "bug": lambda _: 1 / 0}
    schemas = {"refund": {"type": "object", "required": ["order"]}}
    service = mesh.service("com.acme.billing", handlers, schemas=schemas)
    splits = listen(caller, "split-recovered")

    def invoke(*args):
        return caller.invoke_service("com.acme.billing", *args)

    with fails("bad-request", "not-executed", "'order' is a required"):
        invoke("refund")
    with fails("conflict", "not-executed", "closed"):
        invoke("decline")
    with fails("internal", "unknown", "ZeroDivisionError"):
        invoke("bug")
    service.restart()
    assert invoke("refund", {"order": 17}) == 17
    assert splits.wait()[0]["servedBy"]["epoch"] == 1
    mesh.restart()
    caller.reconnect()
    assert invoke("refund", {"order": 18}) == 18
    assert service.calls[-2:] == [("refund", {"order": 17}), ("refund", {"order": 18})]
    for bad in ({"commands": {"Bad": print}}, {"commands": {}, "schemas": {"x": {}}}):
        with pytest.raises(ValueError):
            mesh.service("other", **bad)


def test_a_spawned_or_listed_agent_can_be_written_to(mesh):
    manager = mesh.manager({"reviewer": None})
    caller = mesh.endpoint("caller")
    agent = caller.spawn("reviewer")
    assert caller.ask(agent, "Safe?").sender.id == agent.id
    caller.unicast(caller.list_agents()[0], "Thanks")
    eventually(lambda: manager.agents["reviewer"].texts == ["Safe?", "Thanks"])
    with pytest.raises(TypeError, match="SpawnedAgent or an AgentInfo, not SimpleNamespace"):
        caller.unicast(SimpleNamespace(id=7, name="reviewer"), "Hello")


def test_spawn_with_default_options_names_agents_and_despawns_only_its_own(mesh):
    manager = mesh.manager({"reviewer": None})
    caller = mesh.endpoint("caller")
    first = caller.spawn("reviewer", role="qa")
    with pytest.raises(ZeroDivisionError), caller.spawn("reviewer") as second:
        assert second.name == "reviewer_2"
        second.conversation(id="ticket").ask("Safe?")
        (turn,) = second.conversation(id="ticket").turns
        assert [reply.text for reply in turn.replies()] == ["on it", "answer to: Safe?"]
        assert manager.agents["reviewer"].texts == []
        rows = [(agent.name, agent.role, agent.presence) for agent in caller.list_agents()]
        assert rows == [("reviewer", "qa", "idle"), ("reviewer_2", None, "idle")]
        raise ZeroDivisionError
    assert "despawned" in repr(second) and list(manager.agents) == ["reviewer"]

    with fails("already-exists", "not-executed"):
        caller.spawn("reviewer", name="reviewer")
    with fails("not-found", "not-executed", "no persona"):
        caller.spawn("writer")
    with fails("bad-request", "not-executed", "colour"):
        caller.spawn("reviewer", options={"colour": "red"})
    with fails("failed", "executed", "exited on launch"):
        caller.spawn("reviewer", role="no role")

    caller.despawn("reviewer")
    successor = caller.spawn("reviewer")
    first.despawn()
    assert caller.inspect_agent("reviewer").id == successor.id


@on_both_meshes
def test_with_two_managers_every_agent_starts_once_and_is_found(mesh):
    managers = [mesh.manager({"reviewer": None}) for _ in range(2)]
    login = {"creds": mesh.mint(capabilities=["spawn"])} if mesh.auth else {}
    caller = mesh.endpoint("caller", timeout=MAX_WAIT, **login)
    with ThreadPoolExecutor(4) as pool:
        spawned = list(pool.map(caller.spawn, ["reviewer"] * 4))
    started = [name for manager in managers for name in manager.agents]
    assert sorted(started) == sorted(agent.name for agent in spawned) and len(set(started)) == 4
    for agent in spawned:
        assert caller.inspect_agent(agent.name).id == agent.id
        agent.despawn()
    assert [manager.agents for manager in managers] == [{}, {}]


def spawn_on_each(caller, managers):
    """The broker picks a manager at random for each spawn."""
    for _ in range(40):
        if all(manager.agents for manager in managers):
            break
        caller.spawn("reviewer")
    assert all(manager.agents for manager in managers)


@on_both_meshes
@pytest.mark.parametrize("watch_presence", [True, False])
def test_a_list_has_the_agents_of_every_manager(mesh, watch_presence):
    managers = [mesh.manager({"reviewer": None}) for _ in range(2)]
    login = {"creds": mesh.mint(capabilities=["admin"])} if mesh.auth else {}
    spawn_on_each(mesh.endpoint("spawner", timeout=MAX_WAIT, **login), managers)
    caller = mesh.endpoint("caller", watch_presence=watch_presence, **login)
    started = sorted(name for manager in managers for name in manager.agents)
    assert [agent.name for agent in caller.list_agents()] == started


@on_both_meshes
def test_a_list_does_not_wait_for_a_manager_that_only_the_roster_has(mesh):
    mesh.manager({"reviewer": None})
    gone = "a" * 26
    mesh.connect("orphan", meta={"ai.cotal.manager.instance": gone})
    login = {"creds": mesh.mint(capabilities=["admin"])} if mesh.auth else {}
    caller = mesh.endpoint("caller", **login)
    warnings = listen(caller, "warning")
    caller.spawn("reviewer")
    assert [agent.name for agent in caller.list_agents()] == ["reviewer"]
    assert gone in str(warnings.wait_for_code("manager-skipped"))


def test_a_spawn_whose_arguments_have_no_fingerprint_starts_no_agent(mesh):
    mesh.manager({"reviewer": None})
    caller = mesh.endpoint("caller")
    with fails("internal", "unknown", "UnicodeEncodeError"):
        caller.spawn("reviewer", prompt="\ud800")
    assert not caller.list_agents()
