"""Stand-ins for a service, whose commands are Python functions, and for Cotal's manager.

They share no wire code with the calling side, so that a mistake there cannot cancel itself out.
"""

from __future__ import annotations

import hashlib
import itertools
import json
import logging
import os
import re
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any

from jsonschema import Draft202012Validator
from msgspec import Struct, field

from cotal_sync._arguments import check_function
from cotal_sync._engine import now_ms
from cotal_sync._nats import jetstream
from cotal_sync._nats.connection import Connection
from cotal_sync._session.invoking import failure_observers
from cotal_sync._wire.jsontext import Json
from cotal_sync._wire.names import Space, check_name, mint_lifecycle_uid, quoted
from cotal_sync._wire.services.values import check_command, check_endpoint
from cotal_sync.errors import ServiceError
from cotal_sync.testing._agent import Script, StandInAgent
from cotal_sync.testing._connections import BackgroundClient, Dialer

CommandHandler = Callable[[Any], Any]

#: A request's subject. An issued credential calls under ``ep.v1``, and adds its generation.
_ROUTE = re.compile(
    r"(?P<rail>cotal\.[^.]+\.ep(?P<issued>\.v1)?)\.(?:one|inst\.[^.]+)\.[^.]+"
    r"\.(?P<command>[^.]+)(?:\.(?P<mode>[^.]+)(?:\.(?P<target>.+))?)?"
    r"\.(?P<suffix>(?P<principal>[^.]+\.[^.]+)\.(?P<uid>[^.]+)"
    r"(?(issued)\.[0-9a-f]{32})\.[\w-]{22,64})"
)
_READINESS_MS = 30_000
_TEXT = {"type": "string", "minLength": 1}
_FLAG = {"type": "boolean"}
_SPAWN_ARGUMENTS = {
    **dict.fromkeys(("name", "identity", "agent", "role", "model", "variant"), _TEXT),
    **dict.fromkeys(("prompt", "cwd"), _TEXT),
    **{key: {"type": "array"} for key in ("subscribe", "allowSubscribe", "allowPublish")},
    **{key: {"type": "object"} for key in ("launchOptions", "supervise")},
    "events": _FLAG,
}

_log = logging.getLogger("cotal_sync")
#: Held to accept a spawn or to record its end, since each call has a thread of its own.
_goals_lock = threading.Lock()


class _Request(Struct, frozen=True):
    """A call that has passed the envelope's checks. ``route`` has the parts of its subject."""

    id: str
    args: Any
    target: Json | None
    route: re.Match[str]


class _Command(Struct, frozen=True):
    """What a service offers under one name. ``run`` is called on a thread of its own."""

    run: Callable[[_Request], Any]
    input_schema: Any
    modes: tuple[str, ...] = ()


def _refusal(code: str, message: str, *details: Json) -> ServiceError:
    return ServiceError(message, code=code, outcome="not-executed", details=details)


def _start_thread(work: Callable[..., None], *args: object) -> None:
    threading.Thread(target=work, args=args, name="stand-in", daemon=True).start()


def _canonical(value: Any) -> bytes:
    """RFC 8785 JSON, for keys in the basic plane and numbers that need no exponent."""
    text = json.dumps(
        value, sort_keys=True, separators=(",", ":"), ensure_ascii=False, allow_nan=False
    )
    return text.encode()


def _digest(value: Any) -> str:
    return "sha256:" + hashlib.sha256(_canonical(value)).hexdigest()


def commands_for(
    handlers: Mapping[str, CommandHandler], schemas: Mapping[str, Any]
) -> dict[str, _Command]:
    if unknown := sorted(schemas.keys() - handlers.keys()):
        raise ValueError(f"schemas has {quoted(unknown[0])}, which is not one of the commands")
    if "describe" in handlers:
        raise ValueError("every service has describe already, so no command can take that name")

    def command(handler: CommandHandler, schema: Any) -> _Command:
        schema = {"type": "object"} if schema is None else schema
        Draft202012Validator.check_schema(schema)
        return _Command(lambda request: handler(request.args), schema)

    return {
        check_command(name): command(check_function(handler, name), schemas.get(name))
        for name, handler in handlers.items()
    }


class StandInService:
    """A stand-in for one instance of a service, made by ``LocalMesh.service``."""

    _capability = "call"

    def __init__(
        self, space: Space, dialer: Dialer, name: str, commands: Mapping[str, _Command]
    ) -> None:
        self.name = check_endpoint(name)
        self._space = space
        self._instance_id = mint_lifecycle_uid()
        self._epoch = 0
        self._commands = commands
        self._calls: list[tuple[str, Any]] = []
        self._token = name.replace(".", "_")
        #: The documents of its contract, by their digests.
        self._documents: dict[str, bytes] = {}
        self._declared = {key: self._declare(key, each) for key, each in commands.items()}
        cluster = {"urn": f"test.{name}", "revision": 1, "attributes": [], "events": []}
        self._cluster = self._add_document(cluster | {"commands": list(self._declared.values())})
        #: Its connection, which the mesh restarts and stops along with the broker.
        self._client = BackgroundClient(name, dialer, self._bind)

    @property
    def instance_id(self) -> str:
        """The id by which ``instance=`` addresses it."""
        return self._instance_id

    @property
    def calls(self) -> list[tuple[str, Any]]:
        """The command and the arguments of each call that reached a command, oldest first."""
        return list(self._calls)

    def stop(self) -> None:
        """Stop answering. Calls that are running go unanswered."""
        self._client.stop()

    def restart(self) -> None:
        """Answer again as a restarted instance does: with the same id, and the next epoch."""
        self._client.stop()
        self._epoch += 1
        self._client.start()

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name!r}, {len(self._calls)} calls>"

    def _incarnation(self) -> Json:
        return {"instanceId": self.instance_id, "epoch": self._epoch}

    def _declare(self, name: str, command: _Command) -> Json:
        return {
            "name": name,
            "class": "ephemeral",
            "targeted": bool(command.modes),
            "capability": self._capability,
            "inputDigest": self._add_document(command.input_schema),
            "outputDigest": self._add_document({}),
        } | ({"modes": list(command.modes)} if command.modes else {})

    def _add_document(self, root: Any) -> str:
        """Add a document and its manifest to the contract, and return the manifest's digest."""
        manifest = {"v": 1, "root": _digest(root), "members": []}
        self._documents |= {_digest(each): _canonical(each) for each in (root, manifest)}
        return _digest(manifest)

    async def _bind(self, conn: Connection) -> None:
        root = self._space.root
        store = {"name": self._space.stream("EPC"), "subjects": [f"{root}.epc.>"]}
        await jetstream.ensure_stream(conn, store | {"allow_direct": True})
        for key, stored in self._documents.items():
            subject = f"{root}.epc.{key.removeprefix('sha256:')}"
            jetstream.read_answer(subject, await conn.request(subject, stored))
        for rail in ("ep", "ep.v1"):
            conn.subscribe(f"{root}.{rail}.one.{self._token}.>", self._on_call, queue=self._token)
            conn.subscribe(f"{root}.{rail}.inst.{self._token}.{self.instance_id}.>", self._on_call)

    def _on_call(self, subject: str, _reply: str, _headers: bytes, body: bytes) -> None:
        route = _ROUTE.fullmatch(subject)
        try:
            envelope = json.loads(body)
        except ValueError:
            return
        if route and isinstance(envelope, dict) and isinstance(envelope.get("id"), str):
            _start_thread(self._answer, route, envelope)

    def _answer(self, route: re.Match[str], envelope: Json) -> None:
        answering = f"{self._token}.{self.instance_id}.{self._epoch}"
        head = {"v": 1, "id": envelope["id"]}
        try:
            data = self._dispatch(route, envelope)
            body = _canonical(head | {"ok": True} | ({} if data is None else {"data": data}))
        except Exception as error:
            body = _canonical(head | {"ok": False, "error": self._describe_failure(error)})
        self._client.publish(f"{route['rail']}.reply.{answering}.{route['suffix']}", body)

    def _describe_failure(self, error: Exception) -> Json:
        if not isinstance(error, ServiceError):
            _log.exception("a command of the stand-in service %r raised", self.name)
            for observer in list(failure_observers):
                observer(self._space.name, error)
            return {"code": "internal", "message": f"the handler raised {type(error).__name__}"}
        described = {"code": error.code, "message": str(error), "outcome": error.outcome}
        return described | ({"details": list(error.details)} if error.details else {})

    def _check_envelope(self, route: re.Match[str], envelope: Json) -> None:
        name = route["command"]
        operation = envelope.get("op", {})
        bind, own = envelope.get("bind"), self._incarnation()
        if envelope.get("v") != 1:
            raise _refusal("unsupported-version", "only version 1 is served")
        if (operation.get("endpoint"), operation.get("command")) != (self.name, name):
            raise _refusal("op-mismatch", "the body names another command than the subject")
        if envelope.get("from", {}).get("id") != route["principal"]:
            raise _refusal("sender-mismatch", "the body names another caller than the subject")
        if bind not in (None, own):
            restarted = bind.get("instanceId") == self.instance_id
            code = "expired" if restarted else "failed-precondition"
            detail = {"kind": "ai.cotal.ep.bind-refused", "boundTo": bind, "servedBy": own}
            raise _refusal(code, "the call is bound to another incarnation", detail)
        declared = {} if name == "describe" else self._declared.get(name)
        if declared is None:
            raise _refusal("not-found", f"there is no command {name}")
        if any(operation.get(key) != declared.get(key) for key in ("inputDigest", "outputDigest")):
            raise _refusal("contract-mismatch", "the digests are not this command's")

    def _dispatch(self, route: re.Match[str], envelope: Json) -> Any:
        self._check_envelope(route, envelope)
        if route["command"] == "describe":
            clusters = [{"digest": self._cluster, "commands": list(self._commands)}]
            descriptor = {"endpoint": self.name, "owner": "local", "protocol": {"v": 1}}
            return {"public": True, "descriptor": descriptor | {"clusters": clusters}}
        command = self._commands[route["command"]]
        args, target = envelope.get("args"), envelope.get("target")
        if route["mode"] not in (command.modes or [None]):
            raise _refusal("bad-request", f"the command's modes are {list(command.modes)}")
        if route["target"] != (target or {}).get("owner"):
            raise _refusal("target-mismatch", "the body names another target than the subject")
        self._calls.append((route["command"], args))
        if problem := next(Draft202012Validator(command.input_schema).iter_errors(args), None):
            raise _refusal("bad-request", f"{problem.json_path}: {problem.message}")
        return command.run(_Request(envelope["id"], args, target, route))


class Goal(Struct):
    """One spawn and its agent, from the moment when the manager ``host`` accepted the spawn."""

    spawn: _Request
    name: str
    host: str
    epoch: int
    actor: str = field(default_factory=lambda: os.urandom(16).hex())
    lifecycle_uid: str = field(default_factory=mint_lifecycle_uid)
    started: float = field(default_factory=time.monotonic)
    agent: StandInAgent | None = None
    result: Json | None = None
    is_removed: bool = False

    def identity(self) -> Json:
        args = self.spawn.args
        return {
            "name": self.name,
            "id": self.actor,
            "lifecycleUid": self.lifecycle_uid,
            "agent": args.get("agent", "stand-in"),
            "mode": "thread",
        } | {key: args[key] for key in ("role", "model") if key in args}


def _goal_key(request: _Request, goal_id: str) -> str:
    return f"{request.route['principal']}.{request.route['uid']}.{goal_id}"


def _arguments(properties: Json, *required: str) -> Json:
    """The schema of a closed object, which is what the real manager's commands take."""
    schema: Json = {"type": "object", "additionalProperties": False, "properties": properties}
    return schema | ({"required": list(required)} if required else {})


class StandInManager(StandInService):
    """A stand-in for one instance of Cotal's manager, made by ``LocalMesh.manager``.

    It serves ``spawn``, ``goal-result``, ``ps``, ``inspect``, ``despawn`` and ``list-personas``.
    """

    _capability = "manager"

    def __init__(
        self,
        space: Space,
        dialer: Dialer,
        personas: Mapping[str, Script | None],
        start_agent: Callable[..., StandInAgent],
        goals: dict[str, Goal],
    ) -> None:
        self._personas = {
            check_name(name, "a persona's name"): script and check_function(script, "script")
            for name, script in personas.items()
        }
        self._start_agent = start_agent
        #: The mesh's managers share this table, so any of them can report on any goal.
        self._goals = goals
        commands = {
            "spawn": _Command(self._spawn, _arguments(_SPAWN_ARGUMENTS, "name")),
            "goal-result": _Command(self._goal_result, _arguments({"goalId": _TEXT}, "goalId")),
            "ps": _Command(self._ps, {"type": "null"}),
            "inspect": _Command(self._inspect, _arguments({"name": _TEXT}, "name")),
            "despawn": _Command(self._despawn, _arguments({"graceful": _FLAG}), ("owner", "any")),
            "list-personas": _Command(self._list_personas, {"type": "null"}),
        }
        super().__init__(space, dialer, "manager", commands)

    @property
    def agents(self) -> dict[str, StandInAgent]:
        """The agents that it has started and not despawned, by name."""
        return {goal.name: goal.agent for goal in self._own() if goal.agent}

    def _by_name(self) -> dict[str, Goal]:
        """The goal of each agent that any manager of the mesh runs."""
        return {goal.name: goal for goal in list(self._goals.values()) if not goal.is_removed}

    def _own(self) -> list[Goal]:
        return [goal for goal in self._by_name().values() if goal.host == self.instance_id]

    def _spawn(self, request: _Request) -> Json:
        key = _goal_key(request, request.id)
        fingerprint = _digest(request.args)
        with _goals_lock:
            if key not in self._goals:
                goal = Goal(request, self._free_name(request.args), self.instance_id, self._epoch)
                self._goals[key] = goal
                _start_thread(self._launch, goal)
        goal = self._goals[key]
        if _digest(goal.spawn.args) != fingerprint:
            raise _refusal("failed-precondition", "that goal has other arguments")
        return {
            "name": goal.name,
            "owner": "local",
            "actor": goal.actor,
            "uid": goal.lifecycle_uid,
            "goalId": request.id,
            "fingerprint": fingerprint,
            "readinessDeadlineMs": _READINESS_MS,
            "executor": {"lifecycleUid": goal.host, "epoch": goal.epoch},
        }

    def _free_name(self, args: Json) -> str:
        persona: str = args["name"]
        taken = self._by_name()
        if persona not in self._personas:
            known = ", ".join(self._personas) or "none"
            raise _refusal("not-found", f"there is no persona {persona!r}; there is {known}")
        if args.get("identity") in taken:
            raise _refusal("already-exists", f"an agent is called {args['identity']!r}")
        numbered = (f"{persona}_{number}" for number in itertools.count(2))
        candidates = itertools.chain([args.get("identity", persona)], numbered)
        return next(name for name in candidates if name not in taken)

    def _launch(self, goal: Goal) -> None:
        self._report(goal, {"phase": "handoff"})
        try:
            goal.agent = self._start_agent(
                goal.name,
                self._personas[goal.spawn.args["name"]],
                role=goal.spawn.args.get("role"),
                actor=goal.actor,
                lifecycle_uid=goal.lifecycle_uid,
                meta={"ai.cotal.manager.instance": self.instance_id},
            )
        except Exception as error:
            goal.is_removed = True
            self._finish(goal, "failed", {"error": f"{goal.name} exited on launch: {error}"})
            return
        if goal.is_removed:  # A despawn came during the launch, and may have found no agent.
            goal.agent.stop()
            return
        self._report(goal, {"phase": "launched"})
        self._report(goal, {"phase": "presence"})
        self._finish(goal, "succeeded", goal.identity())

    def _finish(self, goal: Goal, state: str, data: Json) -> None:
        """Record how a spawn ended, unless that is recorded already."""
        with _goals_lock:
            if goal.result is None:
                goal.result = {
                    "v": 1,
                    "goalId": goal.spawn.id,
                    "fingerprint": _digest(goal.spawn.args),
                    "state": state,
                    "outcomeDigest": _digest(data),
                    "data": data,
                    "committer": self._incarnation(),
                    "ts": now_ms(),
                }
                self._report(goal, {"phase": "terminal", "state": state, "data": data})

    def _report(self, goal: Goal, event: Json) -> None:
        reporter = f"{self._space.root}.epe.manager.{self.instance_id}.{self._epoch}"
        subject = f"{reporter}.goal.{_goal_key(goal.spawn, goal.spawn.id)}.progress"
        self._client.publish(subject, _canonical({"v": 1, "goalId": goal.spawn.id} | event))

    def _goal_result(self, request: _Request) -> Json:
        goal_id = request.args["goalId"]
        goal = self._goals.get(_goal_key(request, goal_id))
        return {"goalId": goal_id} | ({"result": goal.result} if goal and goal.result else {})

    def _row(self, goal: Goal) -> Json:
        endpoint = goal.agent.endpoint if goal.agent else None
        exited = endpoint is not None and endpoint.health()["state"] in ("stopping", "stopped")
        roster = endpoint.roster() if endpoint and not exited else ()
        own = (row.status for row in roster if row.card.id == f"local.{goal.actor}")
        return goal.identity() | {
            "space": self._space.name,
            "status": "exited" if exited else "running",
            "mesh": next(own, "absent"),
            "uptimeMs": int((time.monotonic() - goal.started) * 1000),
            "spawner": goal.spawn.route["principal"],
            "instanceId": self.instance_id,
        }

    def _ps(self, request: _Request) -> list[Json]:
        return [self._row(goal) for goal in self._own()]

    def _inspect(self, request: _Request) -> Json:
        name = request.args["name"]
        goal = self._by_name().get(name)
        if goal is None:
            raise _refusal("not-found", f"there is no agent {name!r}")
        if goal.host != self.instance_id:
            kind = "ai.cotal.manager.static-slot-observation"
            detail = {"kind": kind, "ownerInstanceId": goal.host}
            raise _refusal("failed-precondition", f"another manager runs {name!r}", detail)
        return self._row(goal)

    def _despawn(self, request: _Request) -> Json:
        goal = self._find_target(request.target)
        spawner = goal.spawn.route["principal"]
        if request.route["mode"] == "owner" and request.route["principal"] != spawner:
            raise _refusal("permission-denied", f"another principal spawned {goal.name!r}")
        # A launch sets the agent and then reads this flag. We take the two steps in the opposite
        # order, so at least one of the two threads stops the agent.
        goal.is_removed = True
        self._finish(goal, "cancelled", {"cancelledBy": "despawn"})
        if goal.agent:
            goal.agent.stop()
        return {"name": goal.name, "stopped": True, "graceful": request.args.get("graceful", True)}

    def _find_target(self, target: Json | None) -> Goal:
        for goal in self._own():
            uid = goal.lifecycle_uid
            if target == {"owner": "local", "actor": goal.actor, "lifecycleUid": uid}:
                return goal
        detail = {"kind": "ai.cotal.ep.target-unmapped"}
        raise _refusal("expired", "this manager runs no such agent", detail)

    def _list_personas(self, request: _Request) -> Json:
        return {"personas": [{"name": name} for name in self._personas]}
