"""The texts by which a store knows one identity on one mesh."""

from __future__ import annotations

import platform
from collections.abc import Callable

from cotal_sync._engine import BaseEngine, Settings
from cotal_sync._session.identity import Login
from cotal_sync._wire.identity import shared_address
from cotal_sync.errors import CotalWarning

_OLD_INBOX_LEFT = (
    "the creds were minted again since this program last ran, so any DMs that were sent meanwhile "
    "are in the old inbox. Only the old creds can read it, and only until they expire"
)


class StoreScope:
    """The aliases of one session's rows in the store, the most telling first."""

    def __init__(
        self, settings: Settings, login: Login, creds_path: str | None, earlier: Login | None
    ) -> None:
        self._settings = settings
        self._login = login
        self._names = [shared_address(login.identity, settings.name)]
        # Creds that are minted again have a new id, which inherits the rows of the one that it
        # replaces: in a running endpoint, or under the same name in the same file.
        if earlier:
            self._names.append(earlier.identity.id)
        self._file = f"file {platform.node()} {creds_path} {settings.name}"
        self._inbox = f"inbox {login.identity.id} {login.identity.lifecycle_uid}"
        if creds_path:
            self._names += [self._file, self._inbox]
        self._starts_from_file = bool(creds_path) and earlier is None
        #: A weak reference to the session's engine, once there is one.
        self.engine: Callable[[], BaseEngine | None] = lambda: None

    def aliases(self) -> list[str]:
        return self._aliases_of(*dict.fromkeys(self._names))

    def note_added(self, added: set[str]) -> None:
        """A known file with a new inbox was minted again while nothing ran to empty the old one."""
        engine = self.engine()
        is_known_file = added.isdisjoint(self._aliases_of(self._file))
        is_new_inbox = added.issuperset(self._aliases_of(self._inbox))
        if engine and self._starts_from_file and is_known_file and is_new_inbox:
            engine.ctx.host.emit("warning", CotalWarning(_OLD_INBOX_LEFT, code="old-inbox-left"))

    def _aliases_of(self, *names: str) -> list[str]:
        space = self._settings.space.token
        return [f"{mesh} {space} {name}" for mesh in self._meshes() for name in names]

    def _meshes(self) -> list[str]:
        options = self._settings.connect_options
        if credential := options.sentinel or self._login.credential:
            account = credential.section("nats").get("issuer_account")
            return [f"account {account or credential.claims.get('iss')}"]
        # An open mesh has no name. Its DM stream is the same from every address, and its
        # address is the same after the broker has lost its streams.
        by_address = f"servers {','.join(sorted(options.servers))}"
        engine = self.engine()
        created = engine.dm_stream_created if engine else None
        return [f"stream {created}", by_address] if created else [by_address]
