"""Settles who an endpoint is in this process, which may take a call to its credential source."""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar
from time import monotonic

import attrs
from msgspec import Struct
from msgspec.structs import replace

from cotal_sync._config.config import Config
from cotal_sync._engine import SOURCE_TIMEOUT, stopped_error
from cotal_sync._rules.lifecycle import Lifecycle
from cotal_sync._runtime.threads import BackgroundCall, Latch, new_rlock
from cotal_sync._wire.credentials import Credential
from cotal_sync._wire.identity import Identity, IdentityOptions, identify
from cotal_sync.errors import CotalTimeoutError

_STOP_CHECK = 0.25

#: The options of the endpoint that this thread is opening, or fetching a credential for. A call
#: on that endpoint, made here by a log handler for example, would be waiting for itself.
connecting_here: ContextVar[Config | None] = ContextVar("cotal_connecting", default=None)


class Login(Struct, frozen=True):
    """An identity, and the credential that it was read from."""

    identity: Identity
    credential: Credential | None


class IdentityProvider:
    """The source of an endpoint's identity and first credential. A forked child needs its own."""

    def __init__(self, config: Config, has_dm_handler: Callable[[], bool]) -> None:
        self._config = config
        self._has_dm_handler = has_dm_handler
        #: Whether there is a DM handler, so that an open mesh's address follows from the name.
        self._is_service = has_dm_handler()
        #: Whether the address is fixed, as it is from the first connection.
        self.is_settled = False
        self._lock = new_rlock()
        self._fetch: BackgroundCall[Credential] | None = None
        #: The newest login, once there has been one.
        self.known: Login | None = None

    def check_options(self) -> None:
        """Raise for bad options, as far as that needs neither the mesh nor a credential source."""
        config = self._config
        if config.finder and not config.source:
            # The identity is not kept, since the mesh may turn out to have creds for this name.
            config.features(None, identify(config.wanted, None, config.settings.space))
        elif not config.calls_out:
            self._identify(config.source() if config.source else None)

    def refresh(self, lifecycle: Lifecycle, deadline: float) -> Login:
        """Find the mesh, and ask the credential source. An identity that we minted stays."""
        config = self._config
        credential = None
        if config.calls_out:
            credential = self._fetch_in_background(lifecycle, deadline)
        with self._lock:
            if credential:
                config.default_space_to(credential)
            config.find_mesh()
        if config.source and not config.calls_out:
            credential = config.source()
        return self._identify(credential)

    def login_for(self, credential: Credential | None) -> Login:
        """Raises if the credential contradicts the options."""
        config = self._config
        identity = identify(self._wanted(), credential, config.settings.space)
        config.features(credential, identity)
        return Login(identity, credential)

    def _identify(self, credential: Credential | None) -> Login:
        if credential:
            self._config.default_space_to(credential)
        login = self.login_for(credential)
        with self._lock:
            # Of two threads that mint an identity at once, only one may win.
            if credential or self.known is None:
                self.known = login
            return self.known

    def note_handlers(self) -> None:
        """Until the first connection, a DM handler makes the address follow from the name."""
        with self._lock:
            if self.is_settled or self._is_service == self._has_dm_handler():
                return
            self._is_service = not self._is_service
            if self.known and not self.known.credential:
                self.known = None
                self._identify(None)

    def keep_address(self, earlier: Identity) -> bool:
        """Take an earlier random address in place of a new one. True if the inbox is the same."""
        login = self.known
        if login is None:
            return False
        identity = login.identity
        if identity.private and earlier.private and not self._config.wanted.actor:
            uid = self._config.wanted.lifecycle_uid or earlier.lifecycle_uid
            identity = attrs.evolve(identity, actor=earlier.actor, lifecycle_uid=uid)
            self.known = replace(login, identity=identity)
            self.is_settled = True
        return identity.consumer("dm") == earlier.consumer("dm")

    def _wanted(self) -> IdentityOptions:
        wanted = self._config.wanted
        if self._is_service and not (wanted.label or wanted.actor or wanted.connection_id):
            return attrs.evolve(wanted, label=self._config.settings.name)
        return wanted

    def call_source(self) -> Credential:
        """Call the credential source on this thread."""
        assert self._config.source
        token = connecting_here.set(self._config)
        try:
            return self._config.source()
        finally:
            connecting_here.reset(token)

    def _fetch_in_background(self, lifecycle: Lifecycle, deadline: float) -> Credential:
        """Fetch on another thread, so that a slow source's result can still serve a later call."""
        fetch = self._fetch
        if fetch is None or monotonic() - fetch.began > SOURCE_TIMEOUT:
            fetch = BackgroundCall(self.call_source)
            self._fetch = fetch
        await_source(fetch.done, lifecycle, deadline)
        self._fetch = None
        return fetch.result()


def await_source(answered: Latch, lifecycle: Lifecycle, deadline: float) -> None:
    """Wait for the credential source. No engine exists yet, so this polls for a stop itself."""
    while not answered.wait(min(deadline, monotonic() + _STOP_CHECK)):
        if lifecycle.stop_requested:
            raise stopped_error()
        if monotonic() >= deadline:
            raise CotalTimeoutError("the credential source did not answer in time")
