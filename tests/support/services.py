"""A service that a test scripts over plain nats-py, sharing no code with the product."""

import asyncio
import contextlib
import hashlib
import json

import pytest

from cotal_sync import ServiceError
from tests.support import Seen

FIRST = "a" * 26
SECOND = "b" * 26
UID = "c" * 26
OBJECT = {"type": "object"}
VOID = {"type": "null"}


def canonical(value):
    return json.dumps(value, sort_keys=True, separators=(",", ":")).encode()


def digest(stored):
    return "sha256:" + hashlib.sha256(stored).hexdigest()


@contextlib.contextmanager
def fails(code, outcome, match=None):
    with pytest.raises(ServiceError, match=match) as caught:
        yield caught
    assert (caught.value.code, caught.value.outcome) == (code, outcome), caught.value


def row(name="reviewer", **members):
    return {"name": name, "id": "rev", "lifecycleUid": UID, "agent": "claude"} | members


class Call:
    """One request, and the ways to answer it."""

    def __init__(self, service, message):
        self.service = service
        self.subject = message.subject
        self.sentinel = message.reply
        self.headers = message.headers
        self.raw = message.data
        self.body = json.loads(message.data)
        self.id = self.body["id"]
        self.command = self.body["op"]["command"]
        self.args = self.body.get("args")
        tokens = self.subject.split(".")
        issued = tokens[3] == "v1"
        rail_length = 4 if issued else 3
        route = tokens[rail_length:]
        self.rail = ".".join(tokens[:rail_length])
        self.pinned = route[2] if route[0] == "inst" else None
        self.suffix = route[-5:] if issued else route[-4:]

    def send(self, body, by=None, endpoint=None, headers=None):
        instance, epoch = by or self.service.incarnation
        token = (endpoint or self.service.name).replace(".", "_")
        subject = ".".join((self.rail, "reply", token, instance, str(epoch), *self.suffix))
        self.service.publish(subject, body, headers)

    def ok(self, data=None, **options):
        self.send({"v": 1, "id": self.id, "ok": True, "data": data}, **options)

    def error(self, code, by=None, **members):
        error = {"code": code, "message": "no"} | members
        self.send({"v": 1, "id": self.id, "ok": False, "error": error}, by)

    def refuse_bind(self, by, code="failed-precondition", outcome="not-executed", **changes):
        detail = {
            "kind": "ai.cotal.ep.bind-refused",
            "boundTo": self.body["bind"],
            "servedBy": {"instanceId": by[0], "epoch": by[1]},
        }
        self.error(code, by, details=[detail | changes], **{"outcome": outcome} if outcome else {})

    def refuse_target(self):
        details = [{"kind": "ai.cotal.ep.target-unmapped"}]
        self.error("expired", outcome="not-executed", details=details)

    def accept(self, **members):
        self.ok({"goalId": self.id, "fingerprint": "f", "name": "reviewer", "uid": UID} | members)

    def end_goal(self, state="succeeded", data=None, goal_id=None, headers=None, **changes):
        goal_id = goal_id or self.id
        triple = ".".join(self.suffix[:3])
        subject = f"cotal.main.epe.manager.{FIRST}.0.goal.{triple}.{goal_id}.progress"
        event = {"v": 1, "goalId": goal_id, "phase": "terminal", "state": state}
        self.service.publish(subject, event | {"data": data or row()} | changes, headers)


class ScriptedService:
    """A service with a stored contract, whose answers the test gives.

    ``on`` maps a command to a function of its ``Call``. By default each echoes its arguments.
    """

    def __init__(self, wire, name, commands, listen=True):
        self.wire = wire
        self.name = name
        self.incarnation = FIRST, 0
        self.on = {"describe": lambda call: call.ok(self.descriptor())}
        self.seen = Seen()
        self._loop = wire.run(self._running_loop())
        store = {"name": "EPC_main", "subjects": ["cotal.main.epc.>"], "allow_direct": True}
        wire.api("STREAM.CREATE.EPC_main", store)
        self.declare(commands)
        if listen:
            self.listen()

    async def _running_loop(self):
        return asyncio.get_running_loop()

    def store(self, value, under=None):
        stored = value if isinstance(value, bytes) else canonical(value)
        key = under or digest(stored)
        self.wire.store(f"cotal.main.epc.{key.removeprefix('sha256:')}", stored)
        return key

    def closure(self, root, members=()):
        return self.store({"v": 1, "root": self.store(root), "members": sorted(members)})

    def declare(self, commands):
        """``commands`` maps each name to its entry's members, and ``input`` to its schema."""
        self.declared = {}
        for name, members in commands.items():
            entry = {"name": name, "class": "ephemeral", "targeted": "modes" in members}
            entry["inputDigest"] = self.closure(members.get("input", OBJECT))
            entry["outputDigest"] = self.closure({})
            self.declared[name] = entry | {k: v for k, v in members.items() if k != "input"}
        self.document = {"urn": "test", "revision": 1, "commands": list(self.declared.values())}
        self.cluster = self.closure(self.document)

    def descriptor(self, **changes):
        clusters = [{"digest": self.cluster, "commands": list(self.declared)}]
        fields = {"endpoint": self.name, "owner": "local", "protocol": {"v": 1}}
        return {"public": True, "descriptor": fields | {"clusters": clusters} | changes}

    def listen(self):
        async def on_message(message):
            self.seen(call := Call(self, message))
            self.on.get(call.command, lambda call: call.ok(call.args))(call)

        token = self.name.replace(".", "_")
        subjects = [
            f"cotal.main.{r}.{n}.{token}.>" for r in ("ep", "ep.v1") for n in ("one", "inst")
        ]
        subscribe = self.wire.nc.subscribe
        self._subscriptions = [self.wire.run(subscribe(s, cb=on_message)) for s in subjects]
        self.wire.flush()

    def stop(self):
        for subscription in self._subscriptions:
            self.wire.run(subscription.unsubscribe())
        self.wire.flush()

    def publish(self, subject, body, headers=None):
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        publishing = self.wire.nc.publish(subject, data, headers=headers)
        asyncio.run_coroutine_threadsafe(publishing, self._loop)

    def calls(self, command):
        return [call for call in self.seen if call.command == command]

    def describes(self):
        """How many describes were made, not counting the repeats of each."""
        return len({call.id for call in self.calls("describe")})


def scripted_manager(wire, without=None):
    commands = {
        "spawn": {},
        "goal-result": {},
        "ps": {"input": VOID},
        "inspect": {},
        "despawn": {"modes": ["owner", "any"]},
        "stop": {"modes": ["self"]},
    }
    commands.pop(without, None)
    manager = ScriptedService(wire, "manager", commands)
    manager.on["spawn"] = Call.accept
    return manager
