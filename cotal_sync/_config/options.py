"""The options of an endpoint, as users write them."""

from __future__ import annotations

import os
import ssl
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from typing import Any, Literal, TypedDict

from attrs import frozen
from cattrs import BaseConverter

from cotal_sync._arguments import check_function, check_timeout
from cotal_sync._wire.presence import Skill
from cotal_sync.delivery import Delivery
from cotal_sync.types import PeerKind

Creds = str | os.PathLike[str]

DEFAULT_TIMEOUT = 10.0
#: Longer than one ack wait, so that an answer whose first delivery was lost is still in time.
ASK_TIMEOUT = 120.0
CONVERSATION_TTL = 30 * 86400.0
STOP_TIMEOUT = 30.0

#: The default of ``environment``, since None means "no label". It is compared with ``is``.
FROM_ENVIRONMENT = "$COTAL_ENVIRONMENT"


@frozen
class DmOnly:
    """The option that makes an endpoint a DM-only reader.

    ``handler`` must acknowledge each DM itself. ``stop()`` waits up to ``settle_timeout`` seconds
    for a handler that is running.
    """

    handler: Callable[[Delivery], object]
    settle_timeout: float = 30

    def __attrs_post_init__(self) -> None:
        check_function(self.handler, "the DM-only handler")
        check_timeout(self.settle_timeout, "settle_timeout", least=0.001)


class Options(TypedDict, total=False):
    """The keyword arguments of ``CotalEndpoint``, ``connect`` and ``from_env``."""

    space: str | None
    servers: str | Iterable[str] | None
    name: str
    role: str | None
    kind: PeerKind | None
    description: str | None
    tags: Iterable[str] | None
    skills: Iterable[Skill | Mapping[str, str]] | None
    meta: Mapping[str, Any] | None
    channels: Iterable[str] | None
    creds: Creds | Callable[[], Creds] | None
    bearer: str | Callable[[], str] | None
    sentinel_creds: Creds | None
    token: str | None
    user: str | None
    password: str | None
    tls: bool | ssl.SSLContext | None
    identity: str | None
    owner: str | None
    actor: str | None
    lifecycle_uid: str | None
    connection_id: str | None
    consume: bool | None
    register_presence: bool | None
    watch_presence: bool | None
    watch_channels: bool | None
    read_once: bool | None
    heartbeat_interval: float | None
    presence_ttl: float | None
    ack_wait: float | None
    inactive_threshold: float | None
    backfill_floor: int | None
    converter: BaseConverter | None
    environment: str | None
    timeout: float | None
    conversation_ttl: float | None
    store: str | os.PathLike[str] | None
    dm_only: DmOnly | None


class HandlerOptions(TypedDict, total=False):
    """The keyword arguments that ``on_dm``, ``on_task``, ``on_channel`` and ``on_turn`` share."""

    threads: int
    ordered: bool
    max_attempts: int | Literal["auto"] | None
    retry_on: type[BaseException] | tuple[type[BaseException], ...]
    backoff: float | Callable[[int], float] | None
    expose_errors: bool
    max_hold: float | Literal["auto"] | None
    around: Callable[[], AbstractContextManager[Any]] | None
