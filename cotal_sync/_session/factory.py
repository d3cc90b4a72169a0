"""Puts a session together: its store, its engine and its threads."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import attrs

from cotal_sync._config.card import OwnRow
from cotal_sync._config.config import Config
from cotal_sync._engine import (
    BaseEngine,
    Context,
    DeliveryAttempt,
    DmOnlyEngine,
    Engine,
    Handler,
    Host,
    InboxPosition,
    Source,
)
from cotal_sync._notebook.transcript import ShowLive
from cotal_sync._rules.lifecycle import Lifecycle
from cotal_sync._runtime.events import Listener
from cotal_sync._session import invoking
from cotal_sync._session.failures import EngineStore
from cotal_sync._session.identity import Login
from cotal_sync._session.runner import EngineRunner
from cotal_sync._session.scope import StoreScope
from cotal_sync._session.session import Registrations, Session
from cotal_sync._session.workers import Workers
from cotal_sync._store.store import Store
from cotal_sync._wire.credentials import Credential
from cotal_sync._wire.jsontext import Json
from cotal_sync._wire.presence import PresenceEvent, read_presence
from cotal_sync.delivery import Delivery
from cotal_sync.values import make_roster

_PAST_EVERY_POST = 2**53


@attrs.frozen
class SessionFactory:
    """What all of an endpoint's sessions are made from."""

    config: Config
    registrations: Registrations
    own_row: OwnRow
    source: Source
    #: Replaces the session that has a lifecycle. It must not keep the endpoint alive.
    adopt: Callable[[Lifecycle, Credential], None]
    #: Shows a turn in a notebook. It must not keep the endpoint alive either.
    show_live: ShowLive

    def make(
        self,
        login: Login,
        lifecycle: Lifecycle,
        position: InboxPosition,
        *,
        predecessor: Login | None = None,
        knows_mesh: bool = False,
    ) -> Session:
        """``predecessor`` is the login of a session that the new one is to replace."""
        config = self.config
        settings = config.settings
        if predecessor:
            # The application has had each channel's replay already.
            settings = attrs.evolve(settings, backfill_floor=_PAST_EVERY_POST)
        identity, credential = login
        scope = StoreScope(settings, login, config.creds_path, predecessor)
        store = Store(config.store, scope.owner, scope.warn, settings.timeout)

        def make_engine(host: Host) -> BaseEngine:
            features = config.features(credential, identity)
            ctx = Context(settings, features, identity, credential, host, lifecycle)
            ctx.knows_mesh = knows_mesh
            source = self.source if config.renews else None
            if dm_only := config.dm_only:
                handler = Handler("dm", dm_only.handler, name="dm_only", slot="dm")
                return DmOnlyEngine(ctx, source, handler, dm_only.settle_timeout)
            ctx.adopt = partial(self.adopt, lifecycle)
            ctx.watches_creds_file = config.creds_path is not None
            ctx.rename(config.card["name"])
            ctx.inbox_position = position
            # The loop must not keep the listeners alive, since they may refer to the endpoint.
            card = partial(_card, config, weakref.ref(self.registrations))
            row = self.own_row.source(card, ctx, config.environment)
            return Engine(ctx, source, row)

        def make_runner(weak: weakref.ref[Session]) -> EngineRunner:
            workers = Workers(
                partial(_listeners_of, weak),
                partial(_present, weak),
                partial(_handle, weak),
                EngineStore(weak, store),
            )
            return EngineRunner(make_engine(workers), workers)

        session = Session(make_runner, self.registrations, store, self.show_live)
        scope.session = weakref.ref(session)
        return session


def _card(config: Config, weak: weakref.ref[Registrations]) -> Json:
    """The card as peers see it. A handler from ``on_item`` or ``on_frame`` adds to its meta."""
    card = config.card
    registrations = weak()
    for handler in registrations.handlers if registrations else ():
        if card_meta := getattr(type(handler.function), "card_meta", None):
            meta = card.get("meta", {}) | card_meta(handler.function, handler.threads)
            return card | {"meta": meta}
    return card


def _listeners_of(weak: weakref.ref[Session], event: str) -> tuple[Listener, ...]:
    session = weak()
    return session.registrations.listeners.get(event, ()) if session else ()


def _present(weak: weakref.ref[Session], event: str, payload: Any) -> Any:
    """What listeners get for an event, given what the engine emitted."""
    if event == "presence":
        return PresenceEvent(payload.type, read_presence(payload.row))
    if event == "roster":
        return make_roster(payload)
    if event == "late-reply" and (session := weak()):
        return Delivery(payload, session)
    return payload


def _handle(weak: weakref.ref[Session], attempt: DeliveryAttempt) -> None:
    session = weak()
    if session is None:
        return  # The session's start failed. Its stop will hand the message back.
    if drained := session.waits_for:
        drained.wait(math.inf)
    engine = session.base_engine
    if type(engine) is DmOnlyEngine and not engine.may_deliver(attempt):
        session.post(attempt.dispatcher.take_back, attempt)
    else:
        invoking.run_handler(session, attempt)
