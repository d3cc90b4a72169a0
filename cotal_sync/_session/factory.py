"""Puts a session together: its store, its engine and its threads."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable
from typing import Any

import attrs

from cotal_sync._engine import (
    BaseEngine,
    Context,
    DeliveryAttempt,
    DmOnlyEngine,
    Engine,
    Handler,
    InboxPosition,
    stopped_error,
)
from cotal_sync._notebook.live import LiveView
from cotal_sync._notebook.transcript import LiveTranscript
from cotal_sync._rules.lifecycle import Lifecycle
from cotal_sync._runtime.events import Listener
from cotal_sync._session import invoking, live_views, succession
from cotal_sync._session.failures import EngineStore
from cotal_sync._session.identity import Login
from cotal_sync._session.manager import SessionManager
from cotal_sync._session.runner import EngineRunner
from cotal_sync._session.scope import StoreScope
from cotal_sync._session.session import Session
from cotal_sync._session.workers import Workers
from cotal_sync._store.store import Store
from cotal_sync._wire.credentials import Credential
from cotal_sync._wire.jsontext import Json
from cotal_sync._wire.presence import PresenceEvent, read_presence
from cotal_sync.delivery import Delivery
from cotal_sync.values import Roster

_PAST_EVERY_POST = 2**53


def make_session(sessions: SessionManager, login: Login, predecessor: Session | None) -> Session:
    """``predecessor`` is a running session that the new one is to replace."""
    config = sessions.config
    settings = config.settings
    lifecycle = sessions.lifecycle
    position = sessions.inbox_position
    if predecessor:
        # The application has had each channel's replay already.
        settings = attrs.evolve(settings, backfill_floor=_PAST_EVERY_POST)
        lifecycle = Lifecycle(caller=True)
        # If the new creds keep the id, a DM can be in both inboxes, and must be handled only once.
        position = InboxPosition(handled=position.handled)
    links = _WeakLinks(sessions)
    earlier_id = predecessor.sender["id"] if predecessor else None
    scope = StoreScope(links.session, settings, login, config.creds_path, earlier_id)
    store = Store(config.store, scope.owner, scope.warn, settings.timeout)
    engine_store = EngineStore(links.session, store)
    workers = Workers(links.listeners, links.present, links.handle, engine_store)
    features = config.features(login.credential, login.identity)
    knows_mesh = sessions.knows_mesh and not predecessor
    ctx = Context(
        settings,
        features,
        login.identity,
        login.credential,
        workers,
        lifecycle,
        position,
        knows_mesh,
    )
    source = sessions.logins.call_source if config.renews else None
    engine: BaseEngine
    if dm_only := config.dm_only:
        handler = Handler("dm", dm_only.handler, name="dm_only", slot="dm")
        engine = DmOnlyEngine(ctx, source, handler, dm_only.settle_timeout)
    else:
        ctx.adopt = links.adopt
        ctx.watches_creds_file = config.creds_path is not None
        ctx.rename(config.card["name"])
        engine = Engine(ctx, source, sessions.own_row.source(links.card, ctx, config.environment))
    runner = EngineRunner(engine, workers)
    session = Session(runner, login, sessions.registrations, store, links.show_live)
    links.weak_session = weakref.ref(session)
    return session


class _WeakLinks:
    """The calls from a session's loop side and threads to the session and its endpoint.

    Both are referred to weakly, so that an endpoint which the application drops is collected.
    """

    def __init__(self, sessions: SessionManager) -> None:
        self._config = sessions.config
        self._weak_manager = weakref.ref(sessions)
        self.weak_session: Callable[[], Session | None] = lambda: None

    def session(self) -> Session | None:
        return self.weak_session()

    def _manager(self) -> SessionManager:
        sessions = self._weak_manager()
        if sessions is None:
            raise stopped_error()
        return sessions

    def adopt(self, credential: Credential) -> None:
        old = self.session()
        if old is None:
            raise stopped_error()
        succession.adopt(self._manager(), old, credential)

    def show_live(self, subject: LiveTranscript) -> LiveView:
        return live_views.show_transcript(self._manager(), subject)

    def card(self) -> Json:
        """The card as peers see it. A handler from ``on_item`` or ``on_frame`` adds to its meta."""
        card = self._config.card
        session = self.session()
        for handler in session.registrations.handlers if session else ():
            if card_meta := getattr(type(handler.function), "card_meta", None):
                meta = card.get("meta", {}) | card_meta(handler.function, handler.threads)
                return card | {"meta": meta}
        return card

    def listeners(self, event: str) -> tuple[Listener, ...]:
        session = self.weak_session()
        if session is None or event not in session.heard_events:
            return ()
        return session.registrations.listeners.get(event, ())

    def present(self, event: str, payload: Any) -> Any:
        """What listeners get for an event, given what the engine emitted."""
        if event == "presence":
            return PresenceEvent(payload.type, read_presence(payload.row))
        if event == "roster":
            return Roster(*payload)
        if event == "late-reply" and (session := self.session()):
            return Delivery(payload, session)
        return payload

    def handle(self, attempt: DeliveryAttempt) -> None:
        session = self.weak_session()
        if session is None:
            return  # The session's start failed. Its stop will hand the message back.
        if drained := session.waits_for:
            drained.wait(math.inf)
        if attempt.dispatcher.may_deliver:
            invoking.run_handler(session, attempt)
        else:
            session.post(attempt.dispatcher.take_back, attempt)
