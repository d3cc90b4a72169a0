"""Puts a session together: its store, its engine and its threads."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from functools import partial

import attrs

from cotal_sync import _engine
from cotal_sync._config.card import OwnRow
from cotal_sync._config.config import Config
from cotal_sync._conversations.mailbox import StoreMailbox
from cotal_sync._engine import Handler, Host, InboxPosition
from cotal_sync._rules.lifecycle import Lifecycle
from cotal_sync._session.identity import Login
from cotal_sync._session.scope import StoreScope
from cotal_sync._session.session import Registrations, Session
from cotal_sync._store.store import Store
from cotal_sync._wire.credentials import Credential
from cotal_sync._wire.identity import shared_address

_PAST_EVERY_POST = 2**53


@attrs.frozen
class SessionFactory:
    """What all of an endpoint's sessions are made from."""

    config: Config
    registrations: Registrations
    own_row: OwnRow
    source: _engine.Source
    #: Replaces the session that has a lifecycle. It must not keep the endpoint alive.
    adopt: Callable[[Lifecycle, Credential], None]

    def make(
        self,
        login: Login,
        lifecycle: Lifecycle,
        position: InboxPosition,
        predecessor: Login | None = None,
    ) -> Session:
        """``predecessor`` is the login of a session that the new one is to replace."""
        config = self.config
        settings = config.settings
        if predecessor:
            # The application has had each channel's replay already.
            settings = attrs.evolve(settings, backfill_floor=_PAST_EVERY_POST)
        identity, credential = login
        scope = StoreScope(settings, login, config.creds_path, predecessor)
        store = Store(config.store, scope.aliases, scope.note_added)
        mailbox = StoreMailbox(store, shared_address(identity, settings.name))

        def make_engine(host: Host) -> _engine.BaseEngine:
            features = config.features(credential, identity)
            ctx = _engine.Context(settings, features, identity, credential, host, lifecycle)
            source = self.source if config.renews else None
            if dm_only := config.dm_only:
                handler = Handler("dm", dm_only.handler, name="dm_only", slot="dm")
                return _engine.DmOnlyEngine(ctx, source, handler, dm_only.settle_timeout)
            ctx.adopt = partial(self.adopt, lifecycle)
            ctx.watches_creds_file = config.creds_path is not None
            ctx.rename(config.card["name"])
            ctx.inbox_position = position
            row = self.own_row.source(lambda: config.card, ctx, config.environment)
            return _engine.Engine(ctx, source, row, mailbox)

        session = Session(make_engine, self.registrations, mailbox)
        scope.engine = weakref.ref(session.base_engine)
        return session
