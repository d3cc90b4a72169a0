"""Describing a service, and verifying the contract that it names."""

import pytest

from cotal_sync._wire.services import contracts
from tests.support import MAX_WAIT, eventually
from tests.support.services import (
    FIRST,
    OBJECT,
    SECOND,
    ScriptedService,
    canonical,
    digest,
    fails,
)

# From packages/core/browser-contracts/manager-0.85.0-source.json in Cotal-AI/Cotal (Apache-2.0).
VECTORS = {
    "1db0472aaee8e6b9d8d3d430ee021a1b6efc559ab7c0b99186898c972c53dd2d": b'{"type":"null"}',
    "2fde1dce4a65d3dad7991113b4b98f51f10b94109898f049154759bc456567ef": (
        b'{"additionalProperties":false,"properties":{"graceful":{"type":"boolean"}},'
        b'"type":"object"}'
    ),
    "c74bfe6c0426cf31f56796a48992639eb08a46c36f7dd7205b497cf2c83a8382": (
        b'{"additionalProperties":false,"properties":{"name":{"minLength":1,"type":"string"}},'
        b'"required":["name"],"type":"object"}'
    ),
    "d85c21db12518b997058347762cabad0a41f6f63d32a9b487abbeae49a51ecd1": (
        b'{"additionalProperties":false,"properties":{"goalId":{"minLength":1,"type":"string"}},'
        b'"required":["goalId"],"type":"object"}'
    ),
}


def test_e4_describe_has_no_digests_and_is_repeated_until_a_late_service_answers(caller, wire):
    billing = ScriptedService(wire, "billing", {"refund": {}}, listen=False)
    early = wire.subscribe("cotal.main.ep.one.billing.>")
    future = caller.futures.describe_service("billing")
    requests = early.wait(3)
    assert len({(request.subject, request.data, request.reply) for request in requests}) == 1
    billing.listen()
    assert list(future.result().commands) == ["refund"]
    call = billing.calls("describe")[0]
    assert not call.sentinel
    assert call.body["op"] == {"endpoint": "billing", "command": "describe"}
    assert call.body.keys() == {"v", "id", "op", "class", "replyExpected", "deadlineMs", "from"}


def test_e4_an_absent_service_is_asked_every_250_ms_until_the_deadline(caller, wire):
    caller.roster()
    seen = wire.subscribe("cotal.main.ep.one.billing.>")
    with fails("deadline-exceeded", "not-executed", "check that it is running"):
        caller.invoke_service("billing", "refund", timeout=1)
    assert 1 <= len(eventually(lambda: seen)) <= 5


def test_e5_describe_ignores_malformed_and_foreign_replies(caller, billing):
    wrong = billing.descriptor(clusters=[])

    def answer(call):
        call.send(b"{")
        call.send({"v": 1, "id": "other", "ok": True, "data": wrong})
        call.ok(wrong, endpoint="other")
        call.ok(wrong, headers={"Nats-Stream": "X"})
        call.ok(None)
        call.ok(billing.descriptor(endpoint="other", clusters=[]))
        call.ok(billing.descriptor(clusters=[{"digest": "sha256:*", "commands": []}]))
        if call.pinned:
            call.ok(wrong, by=(SECOND, 0))
        call.ok(billing.descriptor())

    billing.on["describe"] = answer
    for instance in (None, FIRST):
        assert list(caller.describe_service("billing", instance=instance).commands) == ["refund"]


def test_e5_describe_refuses_an_unknown_protocol_and_reports_a_refusal(caller, billing):
    billing.on["describe"] = lambda call: call.ok(billing.descriptor(protocol={"v": 2}))
    with fails("unsupported-version", "not-executed"):
        caller.invoke_service("billing", "refund")
    billing.on["describe"] = lambda call: call.error("deadline-exceeded")
    with fails("deadline-exceeded", "not-executed", "billing answered describe"):
        caller.invoke_service("billing", "refund")
    assert billing.calls("refund") == []


def test_e6_upstreams_digests_reproduce_and_verify(caller, billing):
    void = "sha256:bcde375ebd4cbacf651311181173836b169d5a360c6ac158c6a2cdaf49be3f61"
    assert contracts.digest_of(b'{"type":"null"}') == void
    commands = {}
    for number, (expected, schema) in enumerate(VECTORS.items()):
        root = billing.store(schema)
        manifest = b'{"members":[],"root":"%s","v":1}' % root.encode()
        assert contracts.digest_of(manifest) == billing.store(manifest) == f"sha256:{expected}"
        commands[f"c{number}"] = {"inputDigest": f"sha256:{expected}"}
    billing.declare(commands)
    described = caller.describe_service("billing").commands.values()
    assert [canonical(command.input_schema) for command in described] == list(VECTORS.values())


@pytest.mark.parametrize("which", ["cluster manifest", "cluster", "schema manifest", "schema"])
def test_e6_an_altered_or_absent_artifact_stops_the_call_unsent(caller, wire, billing, which):
    key = {
        "cluster manifest": billing.cluster,
        "cluster": digest(canonical(billing.document)),
        "schema manifest": billing.declared["refund"]["inputDigest"],
        "schema": digest(canonical(OBJECT)),
    }[which]
    billing.store(b'{"altered":true}', under=key)
    with fails("contract-invalid", "not-executed", "altered"):
        caller.invoke_service("billing", "refund")
    wire.api("STREAM.PURGE.EPC_main", {"filter": f"cotal.main.epc.{key[7:]}"})
    with fails("failed-precondition", "not-executed", "does not have"):
        caller.invoke_service("billing", "refund")
    assert billing.calls("refund") == []


def chain(billing, length, padding=0):
    """The digest of a schema whose references go ``length`` deep."""
    schema = {"title": "end"}
    members = []
    for _ in range(length):
        members.append(billing.store(schema))
        schema = {"$ref": f"cotal:{members[-1]}", "description": "x" * padding}
    return billing.closure(schema, members)


def test_e6_an_oversized_or_malformed_contract_stops_the_call_unsent(caller, billing):
    outside = {"$ref": f"cotal:{billing.store(OBJECT)}"}
    cases = {
        "limit of 262144": billing.closure({"description": "x" * 2**18}),
        "over 1048576": chain(billing, 6, padding=200_000),
        "over 32 deep": chain(billing, 33),
        "outside its manifest": billing.closure(outside),
        "not a manifest": billing.store(OBJECT),
        "not UTF-8 JSON": billing.closure(b"{"),
    }
    for problem, input_digest in cases.items():
        billing.declare({"refund": {"inputDigest": input_digest}})
        with fails("contract-invalid", "not-executed", problem):
            caller.describe_service("billing")
        with fails("contract-invalid", "not-executed", problem):
            caller.invoke_service("billing", "refund")
    billing.declare({"refund": {"targeted": "yes"}})
    with fails("contract-invalid", "not-executed", "malformed"):
        caller.describe_service("billing")
    many = [{"digest": billing.cluster, "commands": []}] * 65
    billing.on["describe"] = lambda call: call.ok(billing.descriptor(clusters=many))
    with fails("contract-invalid", "not-executed", "64 clusters"):
        caller.describe_service("billing")
    assert billing.calls("refund") == []


def test_a_description_has_the_offered_commands_and_every_schema_they_refer_to(caller, billing):
    deep = {"inputDigest": chain(billing, 32), "novel": [1]}
    marked = {"input": {"properties": {"<b>": {}}}, "modes": ["any"]}
    billing.declare({"deep": deep, "hidden": {}, "marked": marked})
    offered = [{"digest": billing.cluster, "commands": ["deep", "marked"]}]
    billing.on["describe"] = lambda call: call.ok(billing.descriptor(clusters=offered, extra=1))
    found = caller.describe_service("billing")
    assert (found.name, found.instance_id, found.epoch) == ("billing", FIRST, 0)
    assert list(found.commands) == ["deep", "marked"]
    assert (found.fields["extra"], found.commands["deep"].fields["novel"]) == (1, [1])
    schema = found.commands["deep"].input_schema
    for _ in range(32):
        schema = found.schemas[schema["$ref"]]
    assert schema == {"title": "end"}
    assert found.records()[1]["target_modes"] == "any"
    assert "&lt;b&gt;" in found._repr_html_()

    found.commands["deep"].fields["inputDigest"] = "changed"
    caller.invoke_service("billing", "deep")
    assert billing.calls("deep")[0].body["op"]["inputDigest"] == deep["inputDigest"]


def test_a_contract_is_read_once_and_each_description_is_a_copy(mesh, proxy, billing):
    billing.declare({"refund": {"input": {"type": "null"}}})
    caller = mesh.endpoint("caller", servers=proxy.url, timeout=MAX_WAIT)
    caller.describe_service("billing").commands["refund"].input_schema["type"] = "object"
    reads = proxy.published("$JS.API.DIRECT.GET.EPC_main")
    assert caller.describe_service("billing").commands["refund"].input_schema == {"type": "null"}
    caller.invoke_service("billing", "refund")
    assert "args" not in billing.calls("refund")[0].body
    assert reads and proxy.published("$JS.API.DIRECT.GET.EPC_main") == reads
