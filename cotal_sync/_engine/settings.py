"""An endpoint's options, checked and with every default filled in."""

from __future__ import annotations

import ssl

from attrs import define, field, frozen
from cattrs import BaseConverter

from cotal_sync._rules.receiving import AckFloor, RecentIds
from cotal_sync._wire.credentials import Credential
from cotal_sync._wire.names import Space


@frozen
class ConnectOptions:
    """How to reach a broker and log in, apart from the credential that gets renewed."""

    servers: tuple[str, ...]
    tls: bool | ssl.SSLContext
    user: str | None
    password: str | None = field(repr=False)
    token: str | None = field(repr=False)
    sentinel: Credential | None


@frozen
class Features:
    """What an endpoint does on the mesh, as its options and its credential allow."""

    consume: bool
    register_presence: bool
    watch_presence: bool
    watch_channels: bool


@define
class InboxPosition:
    """A private inbox's state, kept for the next session because a stop deletes the consumer."""

    ack_floor: AckFloor = field(factory=lambda: AckFloor(1))
    #: When the DM stream that the floor counts in was created.
    stream_created: str | None = None
    handled: RecentIds = field(factory=RecentIds)
    #: How many of its DMs are in the store.
    moved: int = 0


@frozen
class Settings:
    """The options that the engine reads."""

    space: Space
    name: str
    connect_options: ConnectOptions
    read_once: bool
    heartbeat_interval: float
    presence_ttl: float
    ack_wait: float
    #: Seconds without use after which the broker deletes the inbox, or None for the default.
    inactive_threshold: float | None
    #: Part of each ask's ``contextId``, so that a sibling can tell whether it shares our store.
    store_fingerprint: str
    conversation_ttl: float
    timeout: float
    backfill_floor: int | None
    converter: BaseConverter | None
    #: Whether a peer that does not consume must still find its inbox, as proof that its lifecycle
    #: UID has been provisioned.
    proves_lifecycle: bool
