"""The configs of streams, buckets and consumers, exactly as Cotal writes them.

A TypeScript endpoint sends some of these again when it joins, and the broker refuses it if
they differ from what exists. So no field here may be added, dropped or tuned.
"""

from __future__ import annotations

from cotal_sync._wire.jsontext import Json
from cotal_sync._wire.names import Space

#: Seconds for which a stream remembers a message id, and so stores a repeat only once.
DUPLICATE_WINDOW = 120.0


def nanos(seconds: float) -> int:
    return round(seconds * 1e9)


_LIMITS = ("max_consumers", "max_msgs", "max_bytes", "max_msgs_per_subject", "max_msg_size")
_SWITCHES = (
    *("no_ack", "allow_direct", "mirror_direct", "discard_new_per_subject"),
    *("allow_rollup_hdrs", "deny_delete", "deny_purge", "sealed"),
)
_BASE: Json = {
    "retention": "limits",
    "storage": "file",
    "discard": "old",
    "compression": "none",
    "max_age": 0,
    "num_replicas": 1,
    "duplicate_window": nanos(DUPLICATE_WINDOW),
    "consumer_limits": {},
    **dict.fromkeys(_LIMITS, -1),
    **dict.fromkeys(_SWITCHES, False),
}
_READABLE: Json = {"max_msgs_per_subject": 1000, "allow_direct": True}
_COPIES: Json = {"max_msgs_per_subject": 1000, "duplicate_window": nanos(2 * 3600)}
_STREAMS: dict[str, tuple[str, Json]] = {
    "CHAT": ("chat", _READABLE),
    "DM": ("inst", {}),
    "TASK": ("svc", {"retention": "workqueue"}),
    "INBOX": ("dinbox", _COPIES),
    "DLV": ("dlv", _COPIES),
    "EVP": ("evp", _READABLE),
}


def message_streams(space: Space) -> list[Json]:
    return [
        _BASE | {"name": space.stream(kind), "subjects": [f"{space.root}.{plane}.>"]} | changes
        for kind, (plane, changes) in _STREAMS.items()
    ]


def bucket(space: Space, kind: str, ttl: float = 0) -> Json:
    return _BASE | {
        "name": space.bucket_stream(kind),
        "subjects": [space.key_subject(kind, ">")],
        "storage": "memory" if kind == "presence" else "file",
        "max_msgs_per_subject": 1,
        "discard": "new",
        "allow_direct": True,
        "allow_rollup_hdrs": True,
        "max_age": nanos(ttl),
        "duplicate_window": nanos(min(ttl or DUPLICATE_WINDOW, DUPLICATE_WINDOW)),
    }


def durable(name: str, filter_subject: str, ack_wait: float) -> Json:
    return {
        "durable_name": name,
        "filter_subject": filter_subject,
        "ack_policy": "explicit",
        "ack_wait": nanos(ack_wait),
        "deliver_policy": "all",
    }


def dm_durable(space: Space, name: str, principal: str, ack_wait: float, start: int) -> Json:
    config = durable(name, f"{space.root}.inst.{principal}.>", ack_wait)
    if start > 1:
        config |= {"deliver_policy": "by_start_sequence", "opt_start_seq": start}
    return config


def role_durable(space: Space, role: str, ack_wait: float) -> Json:
    return durable(f"svc_{role}", f"{space.root}.svc.{role}.>", ack_wait)
