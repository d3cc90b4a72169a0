"""Holds an endpoint's credential, and renews it before it expires.

A credential comes from a *source*: a creds file or the user's function. When it is due, or the file
changes, the source is read again, and the endpoint reconnects with what it gives. The new
credential replaces the old only once a broker has accepted it. If the new credential has another
identity, the endpoint *adopts* it instead, as ``_session/succession.py`` describes.
"""

from __future__ import annotations

import asyncio
import math
import random
import time
from collections.abc import Callable
from functools import partial

from cotal_sync._engine.context import Context
from cotal_sync._nats.client import BrokerLogin
from cotal_sync._nats.scope import Condition, with_timeout
from cotal_sync._nats.tls import Tls
from cotal_sync._rules import backoff
from cotal_sync._wire.credentials import Credential
from cotal_sync._wire.identity import check_renewal
from cotal_sync.errors import CotalError, CredentialError, CredentialExpiredError

Source = Callable[[], Credential]

SOURCE_TIMEOUT = 35.0
# The first credential has only just come from the source, so asking again at once is no use.
_FIRST_PAUSE = 0.25
_WATCH_INTERVAL = 2.0
#: Seconds before a creds file that did not work is tried again, unless it changes.
_SAME_FILE_INTERVAL = 15.0
_MINT_AGAIN = "`cotal auth mint` with --provision and --no-expiry makes creds that last"


def _expired_error(credential: Credential, detail: str = "") -> CredentialExpiredError:
    remedy = f". {_MINT_AGAIN}" if credential.key else ""
    return CredentialExpiredError(
        f"the credential expired at {_expiry(credential)}; get a new one{detail}{remedy}"
    )


def _expiry(credential: Credential) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime(max(0, credential.expires_at or 0)))


class CredentialRefresher:
    """An endpoint's credential and its renewal. Times are epoch seconds."""

    def __init__(self, ctx: Context, source: Source | None) -> None:
        self._ctx = ctx
        self._tls = Tls(ctx.settings.connect_options.tls)
        self._source = source
        #: A newer credential that has been fetched, and not yet accepted by a broker.
        self._next: Credential | None = None
        self._fetching: asyncio.Task[None] | None = None
        self._adopting: asyncio.Task[None] | None = None
        self._watching: asyncio.Task[None] | None = None
        #: Why the latest renewal failed.
        self.failure: CotalError | None = None
        #: Whether a broker has refused the credential in use.
        self._was_refused = False
        #: The earliest time for the next fetch, unless a caller asks for a ``refetch``.
        self._not_before = time.time() + _FIRST_PAUSE
        #: The end of a pause that the source has asked for. A ``refetch`` is skipped until then.
        self._rate_limited_until = 0.0
        self._due = self._due_time()
        self._rescheduled = Condition()

    def start_renewing(self) -> None:
        if self._source:
            self._ctx.scope.spawn(self._renew_forever())
        elif self._due < math.inf:
            self._ctx.scope.spawn(self._warn_when_due())

    async def credential_for_dial(self, *, refetch: bool) -> Credential | None:
        current = self._ctx.credential
        if current is None:
            return None
        # Watch the file from the first dial on. Its creds may be refused, and then be replaced.
        if self._ctx.watches_creds_file and self._watching is None:
            self._watching = self._ctx.scope.spawn(self._watch_file())
        now = time.time()
        if self._next and self._next.expired(now):
            self._next = None
        wanted = (
            not self._next and now >= self._not_before and (self._was_refused or now >= self._due)
        )
        if self._source and (refetch or wanted) and now >= self._rate_limited_until:
            fetching = self._fetch_once()
            # A slow source must not hold up a reconnect that the present credential can make.
            timeout = None if refetch or self._was_refused or current.expired(now) else 0.5
            await asyncio.wait([fetching], timeout=timeout)
        return self._next or self.unexpired()

    def unexpired(self) -> Credential | None:
        """The credential in use, which is never presented past its expiry."""
        current = self._ctx.credential
        if current and current.expired(time.time()):
            why = f" (renewal failed: {self.failure})" if self.failure else ""
            raise _expired_error(current, why)
        return current

    def login(self, credential: Credential | None) -> BrokerLogin:
        connect_options = self._ctx.settings.connect_options
        name = f"cotal:{self._ctx.settings.name}"
        if credential is None:
            return BrokerLogin(
                name,
                self._tls,
                connect_options.user,
                connect_options.password,
                connect_options.token,
            )
        token = None
        if connect_options.sentinel:
            name = self._ctx.identity.connection_id
            token = credential.jwt
        signer = connect_options.sentinel or credential
        sign = signer.key.sign if signer.key else None
        return BrokerLogin(name, self._tls, token=token, jwt=signer.jwt, sign=sign)

    def accepted(self, credential: Credential | None) -> None:
        self._was_refused = False
        if credential is not None and credential is not self._ctx.credential:
            self._ctx.credential = credential
            self._next = None
            self.failure = None
            self._schedule(self._due_time())
            self._ctx.host.emit("creds-adopted", dict(credential.claims))

    def refused(self, credential: Credential | None, error: CotalError) -> None:
        if credential is not None and credential is self._next:
            self._next = None
            self._failed(error)
        else:
            self._was_refused = True

    def _schedule(self, due: float) -> None:
        self._due = due
        self._not_before = self._rate_limited_until
        self._rescheduled.notify_all()

    def _due_time(self) -> float:
        credential = self._ctx.credential
        if credential is None or credential.expires_at is None:
            return math.inf
        now = time.time()
        bearer = credential.key is None
        issued = min(credential.issued_at or now, now)
        return backoff.renewal_time(
            issued, credential.expires_at, now, bearer=bearer, chance=random.random()
        )

    async def _renew_forever(self) -> None:
        while True:
            wait = max(self._due, self._not_before) - time.time()
            # Short sleeps, because the monotonic clock stands still while a laptop sleeps.
            await self._rescheduled.wait(min(5.0, max(0.05, wait)))
            if time.time() >= max(self._due, self._not_before) and self._ctx.connections.conn:
                await self._renew()

    async def _warn_when_due(self) -> None:
        while (wait := self._due - time.time()) > 0:
            await self._rescheduled.wait(min(5.0, wait))
        self._ctx.warn(
            "credential-expiring",
            f"a credential that was given as text cannot be renewed{self._expiry_notice()}",
        )

    def _expiry_notice(self) -> str:
        credential = self._ctx.credential
        if credential is None or credential.expires_at is None:
            return ""
        remedy = f"; {_MINT_AGAIN}" if credential.key else ""
        return f". It is to expire at {_expiry(credential)}{remedy}"

    async def _watch_file(self) -> None:
        """Poll the creds file, which may be replaced long before its creds are due for renewal."""
        assert self._source and self._ctx.credential
        tried = None
        retry_at = 0.0
        while True:
            await asyncio.sleep(_WATCH_INTERVAL)
            if self._ctx.connections.state == "connecting":
                continue  # A start that is under way must first succeed or fail.
            try:
                fetched = await self._ctx.host.offload(self._source)
            except CotalError:
                continue  # The file may be half written. A renewal that is due reports errors.
            if fetched.jwt == self._ctx.credential.jwt:
                if time.time() < self._due:
                    self.failure = None
            elif fetched.jwt != tried or time.monotonic() >= retry_at:
                if fetched.jwt != tried:
                    self.failure = None  # A fault in the new file then gets its own warning.
                tried = fetched.jwt
                retry_at = time.monotonic() + _SAME_FILE_INTERVAL
                await self._renew()

    async def _renew(self) -> None:
        if not self._next:
            await asyncio.wait([self._fetch_once()])
        if self._next:
            try:
                await self._ctx.connections.replace(renewing=True)
            except CotalError as error:
                if self._next:  # Otherwise a broker has accepted or refused the credential.
                    self._failed(error)

    def _fetch_once(self) -> asyncio.Task[None]:
        if self._fetching is None or self._fetching.done():
            self._fetching = self._ctx.scope.spawn(self._fetch())
        return self._fetching

    async def _fetch(self) -> None:
        assert self._source and self._ctx.credential
        if self._adopting:
            self._delay_next_fetch()
            return
        try:
            fetching = self._ctx.host.offload(self._source)
            fetched = await with_timeout(SOURCE_TIMEOUT, fetching, "the credential source")
            if fetched.jwt != self._ctx.credential.jwt:
                if fetched.expired(time.time()):
                    raise _expired_error(fetched)
                self._take(fetched)
            elif time.time() >= self._due:
                raise CredentialError("the file or function still gives the old credential")
            else:
                self.failure = None
                self._delay_next_fetch()
        except CotalError as error:
            self._failed(error)

    def _take(self, fetched: Credential) -> None:
        """Keep a credential with our identity for the next dial, and adopt any other."""
        try:
            check_renewal(self._ctx.identity, fetched, self._ctx.space)
        except CredentialError:
            if not (fetched.key and (adopt := self._ctx.adopt)):
                raise
            self._adopting = self._ctx.scope.spawn(self._adopt(partial(adopt, fetched)))
        else:
            self._next = fetched

    async def _adopt(self, adopt: Callable[[], None]) -> None:
        """Have a new session take the endpoint over. If that works, this engine is stopped."""
        try:
            await self._ctx.host.offload(adopt)
        except CotalError as error:
            self._adopting = None
            self._failed(error)

    def _failed(self, error: CotalError) -> None:
        if self.failure is None:
            problem = f"could not renew the credential: {error}{self._expiry_notice()}"
            self._ctx.warn("renewal-failed", problem)
        self.failure = error
        self._rate_limited_until = time.time() + (getattr(error, "retry_after", None) or 0)
        self._delay_next_fetch()

    def _delay_next_fetch(self) -> None:
        assert self._ctx.credential
        now = time.time()
        remaining = 0 if self._was_refused else (self._ctx.credential.expires_at or now) - now
        delay = backoff.renewal_retry_delay(remaining, random.random())
        self._not_before = max(now + delay, self._rate_limited_until)
