"""Presence rows and liveness answers: their values, and the checks that they must pass."""

from __future__ import annotations

from typing import Any, get_args

from attrs import field, frozen

from cotal_sync._wire import jsontext, names
from cotal_sync._wire.convert import reader
from cotal_sync._wire.jsontext import Json, clone, is_count, is_number
from cotal_sync.types import Plane, PresenceChange, ResponderState, Status

STATUSES = get_args(Status)
RUNTIME_SOURCE = "endpoint-process"
#: A key that operators' tools write to make the broker expire rows. It stands for no peer.
MAINTENANCE_KEY = "_cotal_ttl_reconcile"
#: The member that lists the processes behind a row, while there are several.
SIBLINGS = "cotal-sync.siblings"
#: On an open mesh, the member that is true if the peer's next run will take over its inbox.
LASTING_INBOX = "cotal-sync.lastingInbox"
#: When the broker stored a row. The roster adds this on reading, and it is never written back.
STORED_AT = "cotal-sync.storedAt"
#: Also added by the roster: the monotonic ms since which it has seen no change in a live row.
UNCHANGED_SINCE = "cotal-sync.unchangedSince"

#: The members that an offline row lacks.
_LIVE_ONLY = {"statusSince", "attention", "channelModes", "prompts", "agentEndpoint"}
_LIVE_ONLY |= {SIBLINGS, UNCHANGED_SINCE}
PLANES = get_args(Plane)
VERDICTS = get_args(ResponderState)


@frozen
class Skill:
    """Something that a peer says it can do."""

    id: str
    name: str
    description: str | None = None


reader(Skill)


def _read_meta(meta: Any) -> Json | None:
    return clone(meta) if type(meta) is dict else None


# A frozen class is a third quicker to build without slots, and a roster builds thousands.
@frozen(slots=False)
class Card:
    """Who a peer is. Names are not unique and can change; ``id`` identifies it."""

    id: str
    name: str
    kind: str | None = None
    role: str | None = None
    description: str | None = None
    tags: tuple[str, ...] = ()
    skills: tuple[Skill, ...] = ()
    meta: dict[str, Any] | None = field(default=None, metadata={"read": _read_meta})
    protocol_version: str | None = None


read_card = reader(Card)


@frozen
class Condition:
    """What is holding a peer up, in its own words."""

    code: str
    message: str | None = None
    source: str | None = None
    since: float | None = None


@frozen(slots=False)
class Runtime:
    """The process behind a peer. ``id`` changes when the process does."""

    id: str
    started_at: float
    source: str


read_condition = reader(Condition)
reader(Runtime)


@frozen(slots=False)
class Presence:
    """One row of the roster. Stamps are epoch milliseconds, by the peer's clock.

    ``stored_at`` alone is by this machine's clock: it is when the broker stored the row.
    """

    card: Card
    status: Status
    ts: float
    status_since: float | None = None
    activity: str | None = None
    activity_since: float | None = None
    active_at: float | None = None
    condition: Condition | None = None
    attention: str | None = None
    channel_modes: dict[str, str] | None = None
    environment: str | None = None
    lifecycle_uid: str | None = None
    runtime: Runtime | None = None
    stored_at: float | None = field(default=None, eq=False, metadata={"wire": STORED_AT})


read_presence = reader(Presence)


@frozen
class PresenceEvent:
    """The payload of the ``presence`` event: a peer's transition, and its row."""

    type: PresenceChange
    presence: Presence


@frozen
class PresenceAges:
    """The ages of a row's stamps in seconds, or None where the row does not tell."""

    status_since: float | None
    activity_since: float | None
    active_at: float | None
    condition_since: float | None
    uptime: float | None


def ages_at(row: Presence, now_ms: float) -> PresenceAges:
    # The peer's clock read ``ts`` when ours read ``stored_at``.
    peer_now = now_ms if row.stored_at is None else row.ts + (now_ms - row.stored_at)

    def age(stamp: Any) -> float | None:
        return max(0.0, (peer_now - stamp) / 1000) if is_number(stamp) else None

    runtime = row.runtime if row.status != "offline" else None
    return PresenceAges(
        status_since=age(row.status_since),
        activity_since=age(row.activity_since) if row.activity else None,
        active_at=age(row.active_at),
        condition_since=age(row.condition.since) if row.condition else None,
        uptime=age(runtime.started_at) if runtime and runtime.source == RUNTIME_SOURCE else None,
    )


def as_offline(row: Json) -> Json:
    return {key: row[key] for key in row if key not in _LIVE_ONLY} | {"status": "offline"}


def _is_prompts(value: Any) -> bool:
    return type(value) is dict and is_count(value.get("open")) and is_count(value.get("seq"))


def _is_agent_endpoint(value: Any) -> bool:
    return (
        type(value) is dict
        and all(type(value.get(key)) is bool for key in ("interrupt", "turn", "images", "usage"))
        and type(value.get("setModel", False)) is bool
    )


def bad_field(key: str, row: Any) -> str | None:
    """The first field that disqualifies the row stored under ``key``, or None."""
    if type(row) is not dict:
        return "row"
    card = row.get("card")
    if type(card) is not dict:
        return "card"
    if not key or card.get("id") != key:
        return "card.id"
    if type(card.get("name")) is not str or not names.trim(card["name"]):
        return "card.name"
    if type(card.get("role", "")) is not str:
        return "card.role"
    if row.get("status") not in STATUSES:
        return "status"
    if not is_number(row.get("ts")):
        return "ts"
    return _bad_optional_field(row)


def _bad_optional_field(row: Json) -> str | None:
    if "activity" in row and type(row["activity"]) is not str:
        return "activity"
    if "attention" in row and type(row["attention"]) is not str:
        return "attention"
    if "condition" in row and type(row["condition"]) is not dict:
        return "condition"
    if "condition" in row and type(row["condition"].get("code")) is not str:
        return "condition.code"
    if "prompts" in row and not _is_prompts(row["prompts"]):
        return "prompts"
    if "agentEndpoint" in row and not _is_agent_endpoint(row["agentEndpoint"]):
        return "agentEndpoint"
    return None


@frozen
class Liveness:
    """The answer to a liveness probe: the state of a plane's ``responder``.

    ``unknown`` means neither up nor down. ``instance`` changes whenever the responder rebinds.
    """

    plane: Plane
    responder: ResponderState
    instance: str | None = None


def read_liveness(plane: Plane, body: bytes) -> Liveness:
    answer = jsontext.load_or_empty(body)
    instance = answer.get("instance", "absent")
    if (
        answer.get("plane") != plane
        or answer.get("responder") not in VERDICTS
        or not (type(instance) is str and instance)
    ):
        return Liveness(plane, "unknown")
    return Liveness(plane, answer["responder"], answer.get("instance"))


def write_liveness(plane: str, state: object, instance: str) -> bytes:
    responder = state if isinstance(state, str) and state in VERDICTS else "unknown"
    return jsontext.dump({"plane": plane, "responder": responder, "instance": instance})
