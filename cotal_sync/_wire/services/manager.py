"""The arguments and results of the manager's commands. Unknown fields pass through both ways."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from cotal_sync._wire import jsontext, names
from cotal_sync._wire.jsontext import Json
from cotal_sync._wire.names import quoted
from cotal_sync._wire.services.envelopes import Detail
from cotal_sync._wire.services.values import (
    TARGET_UNMAPPED,
    AgentInfo,
    Target,
    Version1,
    check_instance,
    printable,
)
from cotal_sync._wire.shapes import fits
from cotal_sync.errors import BadMessageError, ServiceError

#: The key in an agent's ``card.meta`` that names the manager instance that runs it.
INSTANCE_META = "ai.cotal.manager.instance"

_SIBLING_DETAIL = "ai.cotal.manager.static-slot-observation"
_WIRE_NAMES = {"name": "identity", "harness": "agent"}
_END_STATES = ("succeeded", "failed", "uncertain", "cancelled", "expired")
_CAPABILITIES = dict.fromkeys(
    (
        *("spawn", "resolve-agent", "inspect", "goal-result", "despawn", "attach"),
        *("list-personas", "show-persona", "define-persona", "remove-persona"),
    ),
    "spawn",
)


class GoalEnd(NamedTuple):
    """How a spawn ended, and the manager instance that said so."""

    state: str
    data: Json
    instance_id: str | None


def capability_for(command: str, target: Target | None) -> str | None:
    """The capability that a command needs, or None if every agent may call it."""
    if command == "describe" or (target and target.mode == "self"):
        return None
    if command.startswith("run-"):
        return "run"
    return "admin" if target and target.mode == "any" else _CAPABILITIES.get(command, "admin")


def spawn_args(persona: str, keywords: Mapping[str, str | None], options: object) -> Json:
    if options is not None and not isinstance(options, Mapping):
        raise TypeError(f"options must be a dict, not {type(options).__name__}")
    # The manager refuses a null, so None leaves an argument out.
    args = {"name": _check_nonblank(persona, "persona")}
    for keyword, value in keywords.items():
        if value is not None:
            args[_WIRE_NAMES.get(keyword, keyword)] = _check_nonblank(value, keyword)
    if "identity" in args:
        names.check_name(args["identity"])
    extra = {key: value for key, value in (options or {}).items() if value is not None}
    if repeated := sorted(args.keys() & extra.keys()):
        raise ValueError(f"options has {repeated[0]!r}, which another argument already gives")
    jsontext.check(extra, "options", 1)
    return args | jsontext.load_object(jsontext.dump(extra))


def _bad(what: str, problem: str = "is malformed") -> ServiceError:
    return ServiceError(f"the manager's {what} {problem}", code="internal", outcome="unknown")


def _text(row: Json, key: str) -> str | None:
    value = row.get(key)
    return value if type(value) is str else None


def read_row(row: Any, own_owner: str) -> AgentInfo:
    """The agent in a manager's row. An ``id`` with no dot is an actor of the caller's owner."""
    if type(row) is not dict or type(row.get("name")) is not str:
        raise _bad("row for an agent")
    given = _text(row, "id") or ""
    principal = given if "." in given else f"{own_owner}.{given}"
    lifecycle_uid = _text(row, "lifecycleUid") or ""
    try:
        Target("owner", principal, lifecycle_uid)
    except ValueError:
        raise _bad(f"row for {quoted(row['name'])}") from None
    uptime = row.get("uptimeMs")
    return AgentInfo(
        name=row["name"],
        id=principal,
        lifecycle_uid=lifecycle_uid,
        role=_text(row, "role"),
        harness=_text(row, "agent"),
        model=_text(row, "model"),
        status=_text(row, "status"),
        presence=_text(row, "mesh"),
        uptime=row["uptimeMs"] / 1000 if jsontext.is_count(uptime) else None,
        fields=row,
    )


def read_rows(rows: Any, own_owner: str) -> list[AgentInfo]:
    if type(rows) is not list:
        raise _bad("list of agents")
    return [read_row(row, own_owner) for row in rows]


def read_instance(value: object) -> str | None:
    try:
        return check_instance(value)
    except (TypeError, ValueError):
        return None


def host_in_refusal(error: ServiceError) -> str | None:
    """The other manager that, according to a refusal, runs the agent."""
    found = (detail for detail in error.details if detail["kind"] == _SIBLING_DETAIL)
    return read_instance(next(found, {}).get("ownerInstanceId"))


def proves_gone(error: ServiceError, host: str | None) -> bool:
    """Whether the manager that ran a despawn's target says that it no longer does."""
    if error.instance_id is None or host not in (None, error.instance_id):
        return False
    kinds = [detail["kind"] for detail in error.details]
    return error.code == "not-found" or (error.code == "expired" and TARGET_UNMAPPED in kinds)


def read_acceptance(data: Any, goal_id: str) -> Json:
    if type(data) is not dict or data.get("goalId") != goal_id or not _text(data, "fingerprint"):
        raise _bad("acceptance of the spawn")
    return data


def readiness_seconds(acceptance: Json) -> float:
    """How long the manager gives the agent to join."""
    millis = acceptance.get("readinessDeadlineMs")
    return float(acceptance["readinessDeadlineMs"] / 1000 if jsontext.is_count(millis) else 0)


def read_progress(body: bytes, goal_id: str, instance_id: str) -> GoalEnd | None:
    """How a goal ended, or None unless the event is well formed and ends that goal."""
    try:
        event = jsontext.load_object(body)
    except BadMessageError:
        return None
    ends_goal = event.get("goalId") == goal_id and event.get("phase") == "terminal"
    return _read_end(event, instance_id) if ends_goal else None


def read_goal_result(data: Any, goal_id: str, acceptance: Json | None) -> GoalEnd | None:
    """How a goal ended, or None if no outcome is recorded yet."""
    if type(data) is not dict or data.get("goalId") != goal_id:
        raise _bad("answer about the spawn", "is about another goal")
    if "result" not in data:
        return None
    result = data["result"]
    if type(result) is not dict or result.get("goalId") != goal_id:
        raise _bad("record of the spawn", "is about another goal")
    if acceptance and result.get("fingerprint") != acceptance["fingerprint"]:
        raise _bad("record of the spawn", "has another fingerprint")
    committer = result.get("committer")
    instance_id = committer.get("instanceId") if type(committer) is dict else None
    if end := _read_end(result, read_instance(instance_id)):
        return end
    raise _bad("record of the spawn", "has an unknown version or state")


def _read_end(record: Json, instance_id: str | None) -> GoalEnd | None:
    if record.get("state") not in _END_STATES or not fits(record.get("v"), Version1):
        return None
    data = record.get("data")
    return GoalEnd(record["state"], data if type(data) is dict else {}, instance_id)


def spawned_agent(end: GoalEnd, acceptance: Json | None, own_owner: str) -> AgentInfo:
    """The agent that a spawn started, or the error for a spawn that ended any other way."""
    if end.state != "succeeded":
        raise _failure(end)
    agent = read_row(end.data, own_owner)
    if acceptance and acceptance.get("uid", agent.lifecycle_uid) != agent.lifecycle_uid:
        raise _bad("report of the spawn", "names another agent than it accepted")
    return agent


def _failure(end: GoalEnd) -> ServiceError:
    reasons = (_text(end.data, key) for key in ("error", "reason", "cancelledBy"))
    why = next(filter(None, reasons), "no reason was given")
    message = f"the spawn ended as {end.state}: {printable(why)}"
    if end.state == "uncertain":
        message += "; the agent may still join, so look for it before you spawn another"
    details = end.data["details"] if type(end.data.get("details")) is list else ()
    return ServiceError(
        message,
        code=end.state,
        outcome="unknown" if end.state == "uncertain" else "executed",
        details=tuple(each for each in details if fits(each, Detail)),
        instance_id=end.instance_id,
    )


def _check_nonblank(value: object, what: str) -> str:
    text = names.check_text(value, what)
    if not names.trim(text):
        raise ValueError(f"{what} must not be blank")
    return text
