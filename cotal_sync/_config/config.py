"""Checks an endpoint's options against each other, and fills in what they leave out."""

from __future__ import annotations

import copy
import difflib
import os
import ssl
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, TypeVar

import attrs

from cotal_sync._arguments import check_count, check_flag, check_seconds, check_timeout
from cotal_sync._config import card, options, sources
from cotal_sync._config.discovery import MeshFinder
from cotal_sync._engine import ConnectOptions, Features, Settings, Source
from cotal_sync._nats import subjects
from cotal_sync._store.location import locate
from cotal_sync._wire import links, names
from cotal_sync._wire.credentials import Credential
from cotal_sync._wire.identity import Identity, IdentityOptions
from cotal_sync._wire.names import Space
from cotal_sync._wire.structure import check_converter

T = TypeVar("T")

_FLAGS = ("consume", "register_presence", "watch_presence", "watch_channels")
#: The broker refuses an expiry of under 100 ms.
_SHORTEST_EXPIRY = 0.1


class Config:
    """An endpoint's options, checked against each other and with the defaults filled in."""

    def __init__(self, link: str | None, arguments: Mapping[str, Any]) -> None:
        given = {key: value for key, value in arguments.items() if value is not None}
        if "name" not in given:
            raise TypeError("an endpoint needs a name, such as name='worker'")
        if link is not None:
            given = _with_link(link, given)
        self.card = card.describe(names.check_name(given["name"]), given)
        channels = names.check_texts(given.get("channels", ()), "channels")
        self.channels = tuple(map(names.check_pattern, channels))
        self.wanted = IdentityOptions(
            owner=_optional(given, "owner", names.check_owner),
            actor=_optional(given, "actor", names.check_actor),
            lifecycle_uid=_optional(given, "lifecycle_uid", names.check_lifecycle_uid),
            role=_optional(given, "role", names.check_role),
            connection_id=_optional(given, "connection_id", names.check_actor),
            label=_optional(given, "identity", partial(names.check_name, what="identity")),
        )
        self.store = locate(given.get("store"))
        self.environment = _environment(arguments.get("environment", options.FROM_ENVIRONMENT))
        self.settings = _settings(given, self.store.fingerprint)
        self._set_source(given)
        #: The search for a mesh, or None once a link, ``servers`` or the search has named one.
        self.finder = None if "servers" in given else MeshFinder()
        self._space_is_named = "space" in given
        self._flags = {flag: check_flag(given[flag], flag) for flag in _FLAGS if flag in given}
        self.dm_only: options.DmOnly | None = given.get("dm_only")
        if self.dm_only is not None:
            self._check_dm_only()
            self._require("dm_only", dict.fromkeys(_FLAGS, False) | {"consume": True})
        elif self.settings.read_once:
            self._require("read_once", {"consume": False, "register_presence": False})
        self.may_watch_presence = self._flags.get("watch_presence", True)

    def _set_source(self, given: Mapping[str, Any]) -> None:
        creds = given.get("creds")
        #: The creds file, which may be minted again while the endpoint runs.
        self.creds_path: str | None = None
        if isinstance(creds, str | os.PathLike) and not sources.is_creds_text(creds):
            # A renewal must still find the file after the program has changed directory.
            creds = self.creds_path = os.path.abspath(os.path.expanduser(creds))
        self.source: Source | None = None
        if creds is not None:
            self.source = sources.make_source(creds, "creds")
        elif "bearer" in given:
            self.source = sources.make_source(given["bearer"], "bearer")
        #: Whether the source is the user's own code, which may be slow.
        self.calls_out = callable(creds) or callable(given.get("bearer"))
        self.renews = self.calls_out or self.creds_path is not None

    @property
    def is_complete(self) -> bool:
        """Whether the servers, the space and the way to log in are all known."""
        return self.finder is None and (self._space_is_named or not self.calls_out)

    def default_space_to(self, credential: Credential) -> None:
        """Take the credential's space, unless the options have named one."""
        if not self._space_is_named:
            if space := sources.space_of(credential):
                self.settings = attrs.evolve(self.settings, space=Space(space))
            self._space_is_named = space is not None or self.finder is None

    def find_mesh(self) -> None:
        """Take the servers, and whatever else the options left out, from this machine's records."""
        if self.finder is None:
            return
        record = self.finder.find(self.settings.space.name if self._space_is_named else None)
        login = self.settings.connect_options
        tls = login.tls or record.tls_required
        found = _connect_options({"servers": record.server, "tls": tls})
        if record.mode != "open" and not (self.source or login.token or login.user):
            self.use_creds(record.creds_for(self.settings.name))
        self._use_mesh(record.space, attrs.evolve(login, servers=found.servers, tls=found.tls))

    def for_mesh(self, link: str, *, keep_credential: bool = False) -> Config:
        """A copy for another mesh, which by default has no login but the link's."""
        given = _with_link(link, {})
        other = copy.copy(self)
        login = _connect_options(given)
        if keep_credential:
            login = attrs.evolve(login, sentinel=self.settings.connect_options.sentinel)
        else:
            other._set_source({})
        other._use_mesh(given["space"], login)
        return other

    def _use_mesh(self, space: str, login: ConnectOptions) -> None:
        self.settings = attrs.evolve(self.settings, space=Space(space), connect_options=login)
        self._space_is_named = True
        self.finder = None

    def use_creds(self, path: os.PathLike[str]) -> None:
        self._set_source({"creds": path})

    def use_store(self, path: os.PathLike[str]) -> None:
        self.store = locate(path)
        self.settings = attrs.evolve(self.settings, store_fingerprint=self.store.fingerprint)

    def _check_dm_only(self) -> None:
        if not isinstance(self.dm_only, options.DmOnly):
            raise TypeError("dm_only must be DmOnly(handler)")
        if self.source is None:
            raise ValueError("dm_only needs creds or a bearer")
        conflicts = {
            "read_once": self.settings.read_once,
            "channels": self.channels,
            "role": self.wanted.role,
        }
        for option, value in conflicts.items():
            if value:
                raise ValueError(f"dm_only reads DMs and nothing else, so it takes no {option}")

    def _require(self, mode: str, needed: dict[str, bool]) -> None:
        for flag, value in needed.items():
            if self._flags.setdefault(flag, value) != value:
                raise ValueError(f"{mode} needs {flag}={value}; leave the option out")

    def features(self, credential: Credential | None, identity: Identity) -> Features:
        """What the options ask for, and otherwise whatever the credential allows."""
        space = self.settings.space
        features = Features(**_allowed_features(credential, identity, space) | self._flags)
        if identity.lifecycle_uid is None and (features.consume or features.register_presence):
            raise ValueError(
                "the credential names no lifecycle UID, which an endpoint needs to read DMs or "
                "register presence; pass lifecycle_uid="
            )
        for subject in map(space.channel_filter, self.channels):
            if credential and credential.sub.excludes(subject):
                raise subjects.denied("subscribe", subject)
        if self.channels and not features.consume:
            raise ValueError("an endpoint that does not consume cannot join channels; use tap()")
        return features


def _allowed_features(
    credential: Credential | None, identity: Identity, space: Space
) -> dict[str, bool]:
    if credential is None:
        return dict.fromkeys(_FLAGS, True)
    if credential.key is None:
        view = credential.section("act").get("view")
        watches = view in (None, "observer", "admin")
        return {
            "consume": view in (None, "dm-reader"),
            "register_presence": view is None,
            "watch_presence": watches,
            "watch_channels": watches,
        }
    needs = {
        "consume": subjects.next_message(space.stream("DM"), identity.consumer("dm")),
        "register_presence": space.key_subject("presence", identity.id),
        "watch_presence": subjects.stream_info(space.bucket_stream("presence")),
        "watch_channels": subjects.stream_info(space.bucket_stream("channels")),
    }
    return {flag: not credential.pub.excludes(subject) for flag, subject in needs.items()}


def check_known(arguments: Mapping[str, Any]) -> None:
    known = options.Options.__annotations__
    for key in arguments.keys() - known.keys():
        guesses = difflib.get_close_matches(key, known, 1)
        hint = f"; did you mean {guesses[0]!r}?" if guesses else ""
        raise TypeError(f"unknown option {key!r}{hint}")


def _with_link(text: str, given: dict[str, Any]) -> dict[str, Any]:
    """The options, filled in from the link. No option can turn its TLS off."""
    link = links.parse_link(text)
    if link.tls and given.get("tls") is False:
        raise ValueError("tls=False conflicts with a cotals:// link")
    linked: dict[str, Any] = {"servers": link.server, "space": link.space, "tls": link.tls}
    linked["channels"] = link.channels
    if not given.keys() & {"token", "user", "password"}:
        linked |= {"token": link.token, "user": link.user, "password": link.password}
    return {key: value for key, value in linked.items() if value is not None} | given


def _optional(given: Mapping[str, Any], key: str, check: Callable[[object], T]) -> T | None:
    return check(given[key]) if key in given else None


def _environment(value: object) -> str | None:
    if value is options.FROM_ENVIRONMENT:
        value = os.environ.get("COTAL_ENVIRONMENT")
    return None if value is None else names.trim(names.check_text(value, "environment")) or None


def _settings(given: Mapping[str, Any], store_fingerprint: str) -> Settings:
    ttl = check_seconds(given.get("presence_ttl", 6), "presence_ttl", least=_SHORTEST_EXPIRY)
    interval = given.get("heartbeat_interval", min(2, ttl / 3))
    if (interval := check_seconds(interval, "heartbeat_interval", least=0.001)) >= ttl:
        raise ValueError(
            "heartbeat_interval must be under presence_ttl, or peers would see this endpoint "
            "go offline between its heartbeats"
        )
    check_floor = partial(check_count, what="backfill_floor", least=0)
    check_threshold = partial(check_seconds, what="inactive_threshold", least=_SHORTEST_EXPIRY)
    kept_for = given.get("conversation_ttl", options.CONVERSATION_TTL)
    return Settings(
        space=Space(names.check_space(given.get("space", "main"))),
        name=given["name"],
        connect_options=_connect_options(given),
        read_once=check_flag(given.get("read_once", False), "read_once"),
        heartbeat_interval=interval,
        presence_ttl=ttl,
        ack_wait=check_seconds(given.get("ack_wait", 60), "ack_wait", least=0.01),
        inactive_threshold=_optional(given, "inactive_threshold", check_threshold),
        store_fingerprint=store_fingerprint,
        conversation_ttl=check_timeout(kept_for, "conversation_ttl"),
        timeout=check_timeout(given.get("timeout", options.DEFAULT_TIMEOUT), least=0.001),
        backfill_floor=_optional(given, "backfill_floor", check_floor),
        converter=check_converter(given.get("converter")),
        proves_lifecycle=given.get("kind", "agent") == "agent",
    )


def _connect_options(given: Mapping[str, Any]) -> ConnectOptions:
    ways = [key for key in ("creds", "bearer", "token", "user") if key in given]
    if len(ways) > 1:
        raise ValueError(f"give only one way to log in, not {' and '.join(ways)}")
    for first, second in (("user", "password"), ("bearer", "sentinel_creds")):
        if (first in given) != (second in given):
            raise ValueError(f"{first} and {second} must be given together")
    for key in ("user", "password", "token"):
        if key in given and not names.check_text(given[key], key):
            raise ValueError(f"{key} is empty")
    tls = given.get("tls", False)
    if not isinstance(tls, bool | ssl.SSLContext):
        raise TypeError(f"tls must be True, False or an SSLContext, not {type(tls).__name__}")
    servers = _servers(given["servers"]) if "servers" in given else ()
    tls = tls or any(url.startswith(("tls:", "wss:")) for url in servers)
    if tls and any(url.startswith("ws:") for url in servers):
        raise ValueError("TLS is required, so every WebSocket server must be wss://")
    sentinel = _optional(given, "sentinel_creds", lambda v: sources.load_creds(v, "sentinel_creds"))
    return ConnectOptions(
        servers, tls, given.get("user"), given.get("password"), given.get("token"), sentinel
    )


def _servers(value: object) -> tuple[str, ...]:
    listed = links.split_list(value) if isinstance(value, str) else value
    if not (urls := names.check_texts(listed, "servers")):
        raise ValueError("servers is empty")
    return tuple(dict.fromkeys(map(links.parse_server, urls)))
