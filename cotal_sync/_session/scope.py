"""Tells the store who a session is: which identity, under which login, on which mesh."""

from __future__ import annotations

import base64
import contextlib
import hashlib
import json
import platform
import ssl
from collections.abc import Callable
from functools import partial

from attrs import define

from cotal_sync._engine import Settings, stopped_error
from cotal_sync._nats import subjects
from cotal_sync._runtime.fork_gate import delay_forks
from cotal_sync._session.identity import Login
from cotal_sync._session.session import Session
from cotal_sync._store.database import Row
from cotal_sync._store.scopes import OldAliases, Owner, Registration
from cotal_sync._wire.credentials import Credential
from cotal_sync._wire.identity import shared_address
from cotal_sync._wire.jsontext import Json
from cotal_sync.errors import CotalError, CotalWarning, StoreError

_OLD_INBOX_LEFT = (
    "these creds have another inbox than the last ones that ran under this name. If they were "
    "minted again, any DMs that were sent meanwhile are in the old inbox. Only the old creds can "
    "read it, and only until they expire"
)
_ROWS_UNCLAIMED = (
    "the store has rows that cotal-sync 0.2 wrote for this name and address, but for another "
    "account or before the broker was wiped, so they were left alone. If they are this login's, "
    "change their scope column from {old!r} to {new!r}"
)


@define(eq=False, repr=False, slots=False)
class StoreScope:
    """Works out the owner of one session's rows, and warns of what the store finds about it."""

    #: A weak reference, since the store must not keep its session alive.
    session: Callable[[], Session | None]
    _settings: Settings
    _login: Login
    _creds_path: str | None
    #: The id that this login replaces in a running endpoint.
    _earlier_id: str | None

    def __attrs_post_init__(self) -> None:
        self._options = self._settings.connect_options
        self._address = shared_address(self._login.identity, self._settings.name)
        #: When an open mesh's DM stream was created. Each account has a stream of its own.
        self._stream_created: str | None = None
        self._owner: Owner | None = None
        #: The texts by which the store knows that these creds' name or inbox has run before.
        self._names: set[str] = set()
        self._inbox: str | None = None

    def owner(self) -> Owner:
        if credential := self._options.sentinel or self._login.credential:
            self._owner = self._owner or self._owner_in_account(credential)
            return self._owner
        created = self._find_stream()
        if self._owner is None or created != self._stream_created:
            self._owner = self._owner_on_open_mesh(created)
            self._stream_created = created
        return self._owner

    def warn(self, registration: Registration) -> None:
        session = self.session()
        if session is None:
            return
        # A known name with a new inbox means that the creds were minted again. Unless the endpoint
        # was running at the time, nothing has emptied the old inbox.
        if self._inbox in registration.added and self._names - registration.added:
            if self._earlier_id is None:
                session.emit("warning", CotalWarning(_OLD_INBOX_LEFT, code="old-inbox-left"))
        elif registration.unclaimed_scope:
            text = _ROWS_UNCLAIMED.format(old=registration.unclaimed_scope, new=registration.scope)
            session.emit("warning", CotalWarning(text, code="rows-unclaimed"))

    def _owner_in_account(self, credential: Credential) -> Owner:
        account = credential.section("nats").get("issuer_account") or credential.claims.get("iss")
        mesh = f"account {account} {self._settings.space.token}"
        identity = self._login.identity
        # Creds that are minted again have a new id, which inherits the rows of the id that it
        # replaces: in a running endpoint, or under the same name in the same file.
        aliases = [f"{mesh} {self._address}"]
        if self._earlier_id:
            aliases.append(f"{mesh} {self._earlier_id}")
        name = f"{mesh} name {self._settings.name}"
        self._names = {name}
        if self._creds_path:
            aliases.append(
                f"{mesh} file {platform.node()} {self._creds_path} {self._settings.name}"
            )
            self._names.add(aliases[-1])
        self._inbox = f"{mesh} inbox {identity.id} {identity.lifecycle_uid}"
        return Owner(tuple(aliases), markers=(name, self._inbox))

    def _owner_on_open_mesh(self, stream_created: str | None) -> Owner:
        """An open mesh has no account to know it by, so it gets two aliases.

        One is its DM stream's creation time, which is the same from every address. The other is
        its address, which is the same after the broker has lost its streams.
        """
        options = self._options
        who = f"{self._settings.space.token} {self._address}"
        by_stream = f"stream {stream_created} {who}"
        by_address = f"servers {','.join(sorted(options.servers))} {who}"
        aliases = [json.dumps([by_stream, options.user])] if stream_created else []
        # We cannot tell which user a client certificate logs in as, so an alias by address would
        # give two certificates the same rows.
        by_certificate = self._may_log_in_by_certificate()
        if not by_certificate:
            token = options.token and _slow_digest(options.token, by_address)
            aliases.append(json.dumps([by_address, options.user, token]))
        if not aliases:
            raise StoreError(
                "only the broker can tell which of the store's rows are this certificate's; try "
                "again when the broker can be reached, and the space has been set up"
            )
        has_login = bool(options.user or options.token or by_certificate)
        old = OldAliases(by_address, by_stream, stream_created, has_login, self._judge_dms)
        return Owner(tuple(aliases), old_aliases=old)

    def _may_log_in_by_certificate(self) -> bool:
        options = self._options
        if options.user or options.token or not isinstance(options.tls, ssl.SSLContext):
            return False
        session = self.session()
        conn = session.base_engine.connections.conn if session else None
        return conn is None or bool(conn.info.get("auth_required"))

    def _find_stream(self) -> str | None:
        """When the DM stream was created. An endpoint with no inbox has to ask the broker."""
        session = self.session()
        if session is None:
            return self._stream_created
        if known := session.base_engine.ctx.inbox_position.stream_created or self._stream_created:
            return known
        with contextlib.suppress(CotalError):
            # Once the store has found a scope by the address alone, stop asking the broker.
            if not session.store.is_bound and (info := self._ask_broker(subjects.stream_info)):
                return str(info["created"])
        return None

    def _judge_dms(self, rows: list[Row]) -> dict[int, bool]:
        """For the number of each unread DM, whether it is from this login's DM stream."""
        stream = self._stream_created and self._ask_broker(subjects.stream_info)
        if not stream:
            return {}
        verdicts = {}
        for number, seq, envelope in rows:
            if seq > stream["state"]["last_seq"]:
                verdicts[number] = False
            elif found := self._ask_broker(subjects.message_get, {"seq": seq}):
                message_id = json.loads(envelope)["id"]
                body = base64.b64decode(found["message"].get("data", ""))
                verdicts[number] = _id_of(body) == message_id
        return verdicts

    def _ask_broker(
        self, subject: Callable[[str], str], request: Json | None = None
    ) -> Json | None:
        """Make a JetStream request about the DM stream."""
        session = self.session()
        if session is None:
            raise stopped_error()
        stream = self._settings.space.stream("DM")
        ask = partial(session.engine.broker_info, subject(stream), request)
        return session.call("reading the DM stream", ask, session.deadline(None))


def _id_of(body: bytes) -> object:
    """The id in a message, which any peer may have written."""
    try:
        return json.loads(body)["id"]
    except (ValueError, TypeError, KeyError, RecursionError):
        return None


def _slow_digest(token: str, salt: str) -> str:
    """A digest that is slow to compute, so that a weak token is hard to guess from the store."""
    with delay_forks():
        return hashlib.pbkdf2_hmac("sha256", token.encode(), salt.encode(), 200_000).hex()
