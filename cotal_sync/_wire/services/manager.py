"""The arguments and results of the manager's commands. Unknown fields pass through both ways."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from msgspec import Struct

from cotal_sync._wire import jsontext, names
from cotal_sync._wire.jsontext import Json
from cotal_sync._wire.names import quoted
from cotal_sync._wire.services import calls, values
from cotal_sync._wire.services.calls import Invocation, object_at, text_at
from cotal_sync._wire.services.values import MANAGER, AgentInfo, Target, Version1
from cotal_sync._wire.shapes import fits
from cotal_sync.errors import ServiceError

_SIBLING_DETAIL = "ai.cotal.manager.static-slot-observation"
_WIRE_NAMES = {"persona": "name", "name": "identity", "harness": "agent"}
_END_STATES = ("succeeded", "failed", "uncertain", "cancelled", "expired")
_SPAWNERS_COMMANDS = {
    *("spawn", "resolve-agent", "inspect", "goal-result", "despawn", "attach"),
    *("list-personas", "show-persona", "define-persona", "remove-persona"),
}
_READS = {
    *("status", "ps", "slots", "inspect", "list-personas", "show-persona"),
    *("run-status", "run-ps", "goal-result"),
}


class GoalEnd(Struct, frozen=True):
    """How a spawn ended, and which instance said so. The manager calls a spawn a *goal*."""

    state: str
    data: Json
    instance_id: str | None


def is_read(call: Invocation) -> bool:
    """Whether a call is known to be harmless to repeat. Contracts do not record that."""
    return call.endpoint == MANAGER and call.command in _READS


def _capability_for(call: Invocation) -> str | None:
    """The capability that a call of the manager needs, or None if every agent may make it."""
    mode = call.target and call.target.mode
    if call.endpoint != MANAGER or call.command == "describe" or mode == "self":
        return None
    if call.command.startswith("run-"):
        return "run"
    return "spawn" if call.command in _SPAWNERS_COMMANDS and mode != "any" else "admin"


def lacks_grant(call: Invocation, operation: str, subject: str) -> ServiceError:
    """The error for a refusal, which names the grant and who can give it."""
    capability = _capability_for(call)
    if call.instance:
        remedy = "it has no grant for that one instance, so leave `instance` out"
    elif capability:
        remedy = (
            f"it lacks the `{capability}` capability. `cotal auth mint` never grants `spawn`, "
            "`run` or `admin`: have `cotal spawn` or a manager launch this program from a "
            f"persona with `capabilities: [{capability}]`"
        )
    elif call.command == "describe" or call.endpoint == MANAGER:
        remedy = "use an agent's credential, from an issuer that is up to date"
    else:
        remedy = f"check the command's name, or use `cotal auth mint --endpoint {call.endpoint}`"
    return values.not_executed(
        "permission-denied",
        f"this credential may not call {call.endpoint}'s {call.command} "
        f"({operation} to {subject}); {remedy}",
    )


def spawn_args(persona: str, keywords: Mapping[str, str | None], options: object) -> Json:
    if options is not None and not isinstance(options, Mapping):
        raise TypeError(f"options must be a dict, not {type(options).__name__}")
    # The manager refuses a null, so None leaves an argument out.
    given = {keyword: value for keyword, value in keywords.items() if value is not None}
    args = {}
    for keyword, value in ({"persona": persona} | given).items():
        if not names.trim(names.check_text(value, keyword)):
            raise ValueError(f"{keyword} must not be blank")
        args[_WIRE_NAMES.get(keyword, keyword)] = value
    if "identity" in args:
        names.check_name(args["identity"])
    extra = {key: value for key, value in (options or {}).items() if value is not None}
    if repeated := sorted(args.keys() & extra.keys()):
        raise ValueError(f"options has {repeated[0]!r}, which another argument already gives")
    jsontext.check(extra, "options", 1)
    return args | jsontext.load_object(jsontext.dump(extra))


def _bad(what: str, problem: str = "is malformed") -> ServiceError:
    return values.unreadable(f"the manager's {what} {problem}")


def read_row(row: Any, own_owner: str) -> AgentInfo:
    """The agent in a manager's row. An ``id`` with no dot is an actor of the caller's owner."""
    if text_at(row, "name") is None:
        raise _bad("row for an agent")
    given = text_at(row, "id") or ""
    principal = given if "." in given else f"{own_owner}.{given}"
    lifecycle_uid = text_at(row, "lifecycleUid") or ""
    try:
        Target("owner", principal, lifecycle_uid)
    except ValueError:
        raise _bad(f"row for {quoted(row['name'])}") from None
    return AgentInfo(
        name=row["name"],
        id=principal,
        lifecycle_uid=lifecycle_uid,
        role=text_at(row, "role"),
        harness=text_at(row, "agent"),
        model=text_at(row, "model"),
        status=text_at(row, "status"),
        presence=text_at(row, "mesh"),
        uptime=row["uptimeMs"] / 1000 if jsontext.is_count(row.get("uptimeMs")) else None,
        fields=row,
    )


def read_rows(rows: Any, own_owner: str) -> list[AgentInfo]:
    if type(rows) is not list:
        raise _bad("list of agents")
    return [read_row(row, own_owner) for row in rows]


def _instance_at(record: object, key: str) -> str | None:
    instance_id = text_at(record, key)
    return instance_id if re.fullmatch(names.LIFECYCLE_UID, instance_id or "") else None


def host_in_row(row: Json) -> str | None:
    """The manager instance that runs a peer, according to the peer's roster row."""
    return _instance_at(row["card"].get("meta"), "ai.cotal.manager.instance")


def host_in_refusal(error: ServiceError) -> str | None:
    """The other manager that, according to a refusal, runs the agent."""
    return _instance_at(calls.detail_of(error, _SIBLING_DETAIL), "ownerInstanceId")


def proves_gone(error: ServiceError, host: str | None) -> bool:
    """Whether a despawn's refusal shows the agent to be gone. ``host`` is its manager, if known."""
    if error.instance_id is None or host not in (None, error.instance_id):
        return False
    is_unmapped = error.code == "expired" and calls.detail_of(error, calls.TARGET_UNMAPPED)
    return bool(is_unmapped) or error.code == "not-found"


def read_acceptance(data: Any, goal_id: str) -> Json:
    if text_at(data, "goalId") != goal_id or not text_at(data, "fingerprint"):
        raise _bad("acceptance of the spawn")
    return dict(data)


def readiness_seconds(acceptance: Json) -> float:
    """How long the manager gives the agent to join."""
    millis: Any = acceptance.get("readinessDeadlineMs")
    return float(millis / 1000 if jsontext.is_count(millis) else 0)


def read_progress(body: bytes, goal_id: str, instance_id: str) -> GoalEnd | None:
    """How a goal ended, or None unless the event is well formed and ends that goal."""
    event = jsontext.load_or_empty(body)
    ends_goal = event.get("goalId") == goal_id and event.get("phase") == "terminal"
    return _read_end(event, instance_id) if ends_goal else None


def read_goal_result(data: Any, goal_id: str, acceptance: Json | None) -> GoalEnd | None:
    """How a goal ended, or None if no outcome is recorded yet."""
    if text_at(data, "goalId") != goal_id:
        raise _bad("answer about the spawn", "is about another goal")
    if "result" not in data:
        return None
    result = data["result"]
    if text_at(result, "goalId") != goal_id:
        raise _bad("record of the spawn", "is about another goal")
    if acceptance and result.get("fingerprint") != acceptance["fingerprint"]:
        raise _bad("record of the spawn", "has another fingerprint")
    if end := _read_end(result, _instance_at(result.get("committer"), "instanceId")):
        return end
    raise _bad("record of the spawn", "has an unknown version or state")


def _read_end(record: Json, instance_id: str | None) -> GoalEnd | None:
    if record.get("state") not in _END_STATES or not fits(record.get("v"), Version1):
        return None
    return GoalEnd(record["state"], object_at(record, "data"), instance_id)


def spawned_agent(end: GoalEnd, acceptance: Json | None, own_owner: str) -> AgentInfo:
    """The agent that a spawn started, or the error for a spawn that ended any other way."""
    if end.state != "succeeded":
        raise _failure(end)
    agent = read_row(end.data, own_owner)
    if acceptance and acceptance.get("uid", agent.lifecycle_uid) != agent.lifecycle_uid:
        raise _bad("report of the spawn", "names another agent than it accepted")
    return agent


def _failure(end: GoalEnd) -> ServiceError:
    reasons = (text_at(end.data, key) for key in ("error", "reason", "cancelledBy"))
    why = next(filter(None, reasons), "no reason was given")
    message = f"the spawn ended as {end.state}: {values.printable(why)}"
    if end.state == "uncertain":
        message += "; the agent may still join, so look for it before you spawn another"
    details = end.data["details"] if type(end.data.get("details")) is list else ()
    return ServiceError(
        message,
        code=end.state,
        outcome="unknown" if end.state == "uncertain" else "executed",
        details=tuple(each for each in details if fits(each, calls.Detail)),
        instance_id=end.instance_id,
    )
