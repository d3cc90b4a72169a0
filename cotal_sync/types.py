"""The closed sets of strings that the API takes and gives, and its plain result values."""

from __future__ import annotations

from typing import Literal, TypedDict

from attrs import frozen

#: How a message was addressed: to a peer, to a channel, or to a role.
MessageKind = Literal["dm", "channel", "anycast"]
#: What a handler is given: a kind of message, or a turn that has ended.
HandlerKind = Literal["dm", "channel", "anycast", "turn"]
#: What a peer says that it is.
PeerKind = Literal["agent", "endpoint"]
#: A peer's status in the roster.
Status = Literal["idle", "waiting", "working", "offline"]
#: A status that an endpoint can give itself.
LiveStatus = Literal["idle", "waiting", "working"]
#: How open to interruption a peer says that it is.
Attention = Literal["open", "dnd", "focus"]
#: How a peer says that it treats one channel.
ChannelMode = Literal["quiet", "muted"]
#: What can hold a peer up.
ConditionCode = Literal[
    "rate_limit",
    "overloaded",
    "auth",
    "billing",
    "budget",
    "context",
    "model",
    "request",
    "server",
    "retrying",
    "approval",
    "input",
    "failed",
]
#: A transition of a peer in the roster.
PresenceChange = Literal["join", "update", "offline"]
#: How far the roster can be believed.
ViewState = Literal["current", "unpopulated", "stale"]
#: One of the services of Cotal whose liveness can be probed.
Plane = Literal["manager", "delivery"]
#: What a liveness probe finds.
ResponderState = Literal["bound", "unbound", "stale", "unknown"]
#: Whether a channel's posts are kept for members who are offline.
DeliveryClass = Literal["live", "durable"]
#: Where a task stands.
TaskState = Literal["waiting", "taken", "cancelled", "unknown"]
#: Where a turn of a conversation stands.
TurnState = Literal["queued", "sent", "done", "failed", "cancelled"]
#: Why a question has had no answer, as far as that can be told.
WaitReason = Literal[
    "no-holder", "offline", "queued", "working", "approval", "untied", "blocked", "unknown"
]
#: What a notice from the delivery daemon is about.
NoticeKind = Literal["anycast", "mention"]
#: What an event of an agent's activity is.
ActivityType = Literal[
    "run_start",
    "text",
    "message",
    "reasoning",
    "prompt",
    "tool_start",
    "tool_end",
    "run_end",
    "gap",
    "unreadable",
]
#: How an agent's run ended. It is ``lost`` if its end was never published, or was missed.
RunOutcome = Literal["finished", "interrupted", "failed", "lost"]
#: Why a message went to the failed list. Only version 0.2.0 set messages aside as ``crowded``.
FailureReason = Literal[
    "max-attempts", "not-retried", "rejected", "crashed", "reply-loop", "stopped", "crowded"
]
#: The ``state`` in ``health()``.
HealthState = Literal["idle", "connecting", "connected", "reconnecting", "stopping", "stopped"]
#: Whether a service's command ran, as far as anybody can tell.
CallOutcome = Literal["executed", "not-executed", "unknown"]
#: The authority that a caller claims over the target of a service's command.
TargetMode = Literal["self", "owner", "any", "child", "ledger", "handle", "exact"]
#: Whether a despawn reaches only the agents that its caller spawned, or any agent.
DespawnMode = Literal["owner", "any"]
#: An event that ``on()`` can listen to.
EventName = Literal[
    "presence",
    "roster",
    "presence-view",
    "connection",
    "transport",
    "warning",
    "error",
    "failed",
    "late-reply",
    "notice",
    "stored-copies-full",
    "creds-adopted",
    "split-recovered",
]


@frozen
class ConnectionEvent:
    """The payload of the ``connection`` and ``transport`` events."""

    connected: bool
    server: str


@frozen
class JoinResult:
    """The outcome of joining a channel.

    ``joined`` is False if it was joined already. ``backfilled`` counts the replayed posts.
    ``reason`` says why it is not ``durable``.
    """

    joined: bool
    backfilled: int
    durable: bool
    reason: str | None = None


class TurnCounts(TypedDict):
    """How many of an identity's turns in the store are in each state, whoever sent them."""

    queued: int
    sent: int
    #: Those of ``queued`` and ``sent`` that have stopped moving.
    stalled: int
    failed: int


class Health(TypedDict):
    """What ``health()`` returns. ``ok`` is True when ``problems`` is empty."""

    ok: bool
    #: Whether this process can serve. Stalled turns do not count, since every process has the same.
    ready: bool
    problems: list[str]
    state: HealthState
    peer: bool
    server: str | None
    server_version: str | None
    presence_view: ViewState | None
    #: Messages queued for a handler or running in one, and the age of the oldest in seconds.
    queue_depth: int
    oldest_age: float
    unclaimed: int
    pending_sends: int
    open_asks: int
    turns: TurnCounts
    late_replies: int
    #: How many were ``sent``, ``handled``, and ``failed`` for good.
    messages: dict[str, int]
    #: For each kind of message, how many the broker had yet to deliver, as last seen.
    backlog: dict[MessageKind, int]
    drops: dict[str, int]
    retries: dict[str, int]
