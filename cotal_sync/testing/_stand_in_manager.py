"""A stand-in for Cotal's manager, which starts stand-in agents."""

from __future__ import annotations

import itertools
import os
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any

from attrs import define, field

from cotal_sync._arguments import check_function
from cotal_sync._engine import now_ms
from cotal_sync._wire import names
from cotal_sync._wire.jsontext import Json
from cotal_sync._wire.names import Space
from cotal_sync.testing._agent import Script, StandInAgent
from cotal_sync.testing._connections import Dialer
from cotal_sync.testing._stand_in_service import (
    Command,
    Request,
    StandInService,
    canonical,
    digest,
    refusal,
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


@define
class _ManagedAgent:
    """One managed agent, from the acceptance of its spawn."""

    name: str
    spawn: Request
    actor: str = field(factory=lambda: os.urandom(16).hex())
    lifecycle_uid: str = field(factory=names.mint_lifecycle_uid)
    started: float = field(factory=time.monotonic)
    agent: StandInAgent | None = None

    def identity(self) -> Json:
        args = self.spawn.args
        return {
            "name": self.name,
            "id": self.actor,
            "lifecycleUid": self.lifecycle_uid,
            "agent": args.get("agent", "stand-in"),
            "mode": "thread",
        } | {key: args[key] for key in ("role", "model") if key in args}


class Goals:
    """The spawns, or *goals*, of a mesh's managers. Any manager can report on any goal."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.acceptances: dict[str, Json] = {}
        self.results: dict[str, Json] = {}
        #: Every agent that a manager of the mesh runs, by name, with that manager's instance id.
        self.hosts: dict[str, str] = {}


def _goal_key(request: Request, goal_id: str) -> str:
    return f"{request.principal}.{request.lifecycle_uid}.{goal_id}"


def _command(
    run: Callable[[Request], Any], properties: Json, *required: str, modes: tuple[str, ...] = ()
) -> Command:
    """A command whose arguments are a closed object, as all of the real manager's are."""
    schema: Json = {"type": "object", "additionalProperties": False, "properties": properties}
    if required:
        schema["required"] = list(required)
    return Command(run, schema, modes, "manager")


class StandInManager(StandInService):
    """A stand-in for one instance of Cotal's manager, made by ``LocalMesh.manager``.

    It serves ``spawn``, ``goal-result``, ``ps``, ``inspect``, ``despawn`` and ``list-personas``.
    """

    def __init__(
        self,
        space: Space,
        dialer: Dialer,
        personas: Mapping[str, Script | None],
        start_agent: Callable[..., StandInAgent],
        goals: Goals,
    ) -> None:
        self._personas = {
            names.check_name(name, "a persona's name"): script and check_function(script, "script")
            for name, script in personas.items()
        }
        self._start_agent = start_agent
        self._goals = goals
        self._managed: dict[str, _ManagedAgent] = {}
        commands = {
            "spawn": _command(self._spawn, _SPAWN_ARGUMENTS, "name"),
            "goal-result": _command(self._goal_result, {"goalId": _TEXT}, "goalId"),
            "ps": Command(self._ps, {"type": "null"}, (), "manager"),
            "inspect": _command(self._inspect, {"name": _TEXT}, "name"),
            "despawn": _command(self._despawn, {"graceful": _FLAG}, modes=("owner", "any")),
            "list-personas": Command(self._list_personas, {"type": "null"}, (), "manager"),
        }
        super().__init__(space, dialer, "manager", commands)

    @property
    def agents(self) -> dict[str, StandInAgent]:
        """The agents that it has started and not despawned, by name."""
        with self._goals.lock:
            return {name: managed.agent for name, managed in self._managed.items() if managed.agent}

    def _spawn(self, request: Request) -> Json:
        key = _goal_key(request, request.id)
        fingerprint = digest(request.args)
        with self._goals.lock:
            if earlier := self._goals.acceptances.get(key):
                if earlier["fingerprint"] != fingerprint:
                    raise refusal("failed-precondition", "that goal has other arguments")
                return earlier
            managed = _ManagedAgent(self._free_name(request.args), request)
            self._managed[managed.name] = managed
            self._goals.hosts[managed.name] = self.instance_id
            acceptance = {
                "name": managed.name,
                "owner": "local",
                "actor": managed.actor,
                "uid": managed.lifecycle_uid,
                "goalId": request.id,
                "fingerprint": fingerprint,
                "readinessDeadlineMs": _READINESS_MS,
                "executor": {"lifecycleUid": self.instance_id, "epoch": self._epoch},
            }
            self._goals.acceptances[key] = acceptance
        threading.Thread(target=self._launch, args=(managed,), name="stand-in", daemon=True).start()
        return acceptance

    def _free_name(self, args: Json) -> str:
        persona: str = args["name"]
        if persona not in self._personas:
            known = ", ".join(self._personas) or "none"
            raise refusal("not-found", f"there is no persona {persona!r}; there is {known}")
        if "identity" in args:
            if args["identity"] in self._goals.hosts:
                raise refusal("already-exists", f"an agent is called {args['identity']!r}")
            return str(args["identity"])
        numbered = (f"{persona}_{number}" for number in itertools.count(2))
        candidates = itertools.chain([persona], numbered)
        return next(name for name in candidates if name not in self._goals.hosts)

    def _launch(self, managed: _ManagedAgent) -> None:
        args = managed.spawn.args
        self._report(managed, {"phase": "handoff"})
        try:
            agent = self._start_agent(
                managed.name,
                self._personas[args["name"]],
                role=args.get("role"),
                actor=managed.actor,
                lifecycle_uid=managed.lifecycle_uid,
                meta={"ai.cotal.manager.instance": self.instance_id},
            )
        except Exception as error:
            self._remove(managed)
            self._finish(managed, "failed", {"error": f"{managed.name} exited on launch: {error}"})
            return
        with self._goals.lock:
            managed.agent = agent
            despawned = self._managed.get(managed.name) is not managed
        if despawned:
            agent.stop()
            return
        self._report(managed, {"phase": "launched"})
        self._report(managed, {"phase": "presence"})
        self._finish(managed, "succeeded", managed.identity())

    def _finish(self, managed: _ManagedAgent, state: str, data: Json) -> None:
        """Record how a spawn ended, unless that is recorded already."""
        key = _goal_key(managed.spawn, managed.spawn.id)
        result = {
            "v": 1,
            "goalId": managed.spawn.id,
            "fingerprint": self._goals.acceptances[key]["fingerprint"],
            "state": state,
            "outcomeDigest": digest(data),
            "data": data,
            "committer": self._incarnation(),
            "ts": now_ms(),
        }
        if self._goals.results.setdefault(key, result) is result:
            self._report(managed, {"phase": "terminal", "state": state, "data": data})

    def _report(self, managed: _ManagedAgent, event: Json) -> None:
        reporter = f"{self._space.root}.epe.manager.{self.instance_id}.{self._epoch}"
        subject = f"{reporter}.goal.{_goal_key(managed.spawn, managed.spawn.id)}.progress"
        self._publish(subject, canonical({"v": 1, "goalId": managed.spawn.id} | event))

    def _remove(self, managed: _ManagedAgent) -> StandInAgent | None:
        with self._goals.lock:
            if self._managed.get(managed.name) is managed:
                del self._managed[managed.name]
                del self._goals.hosts[managed.name]
            return managed.agent

    def _goal_result(self, request: Request) -> Json:
        goal_id = request.args["goalId"]
        result = self._goals.results.get(_goal_key(request, goal_id))
        return {"goalId": goal_id} | ({"result": result} if result else {})

    def _row(self, managed: _ManagedAgent) -> Json:
        endpoint = managed.agent.endpoint if managed.agent else None
        exited = endpoint is not None and endpoint.health()["state"] in ("stopping", "stopped")
        roster = endpoint.roster() if endpoint and not exited else ()
        own = (row.status for row in roster if row.card.id == f"local.{managed.actor}")
        return managed.identity() | {
            "space": self._space.name,
            "status": "exited" if exited else "running",
            "mesh": next(own, "absent"),
            "uptimeMs": int((time.monotonic() - managed.started) * 1000),
            "spawner": managed.spawn.principal,
            "instanceId": self.instance_id,
        }

    def _ps(self, request: Request) -> list[Json]:
        return [self._row(managed) for managed in list(self._managed.values())]

    def _inspect(self, request: Request) -> Json:
        name = request.args["name"]
        if managed := self._managed.get(name):
            return self._row(managed)
        if host := self._goals.hosts.get(name):
            detail = {"kind": "ai.cotal.manager.static-slot-observation", "ownerInstanceId": host}
            raise refusal("failed-precondition", f"another manager runs {name!r}", detail)
        raise refusal("not-found", f"there is no agent {name!r}")

    def _despawn(self, request: Request) -> Json:
        managed = self._find_target(request.target)
        if request.mode == "owner" and request.principal != managed.spawn.principal:
            raise refusal("permission-denied", f"another principal spawned {managed.name!r}")
        agent = self._remove(managed)
        self._finish(managed, "cancelled", {"cancelledBy": "despawn"})
        if agent:
            agent.stop()
        graceful = request.args.get("graceful", True)
        return {"name": managed.name, "stopped": True, "graceful": graceful}

    def _find_target(self, target: Json | None) -> _ManagedAgent:
        for managed in list(self._managed.values()):
            uid = managed.lifecycle_uid
            if target == {"owner": "local", "actor": managed.actor, "lifecycleUid": uid}:
                return managed
        detail = {"kind": "ai.cotal.ep.target-unmapped"}
        raise refusal("expired", "this manager runs no such agent", detail)

    def _list_personas(self, request: Request) -> Json:
        return {"personas": [{"name": name} for name in self._personas]}
