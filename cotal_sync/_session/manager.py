"""Opens, starts and stops an endpoint's sessions.

An endpoint has one session at a time, which its first use opens. It gets another when it is
started after a stop, when it is used in a forked child, and when its creds are minted again.
Only in that last case do two overlap: see ``_engine/succession.py``.
"""

from __future__ import annotations

import contextlib
import math
import weakref
from collections.abc import Callable
from functools import partial
from time import monotonic
from typing import Any, NamedTuple

from cotal_sync._arguments import check_timeout, deadline_after
from cotal_sync._config.card import OwnRow
from cotal_sync._config.config import Config
from cotal_sync._config.options import STOP_TIMEOUT
from cotal_sync._engine import Handler, InboxPosition, blank_health, stopped_error
from cotal_sync._notebook.live import LiveView
from cotal_sync._notebook.transcript import LiveTranscript
from cotal_sync._rules.lifecycle import Lifecycle, State
from cotal_sync._runtime import process
from cotal_sync._runtime.signals import on_first_signal
from cotal_sync._runtime.threads import Latch, may_wait, new_rlock
from cotal_sync._session import health, succession
from cotal_sync._session.factory import SessionFactory
from cotal_sync._session.identity import IdentityProvider, Login, await_source, connecting_here
from cotal_sync._session.session import Registrations, Session
from cotal_sync._wire.credentials import Credential
from cotal_sync.errors import (
    CotalError,
    CotalTimeoutError,
    CotalWarning,
    CustodyError,
    EndpointStoppedError,
    UsageError,
)
from cotal_sync.types import Health, TurnCounts

#: The most seconds by which a failed start overruns its deadline, to leave no thread behind.
_TIDYING_OVERRUN = 0.25


class Setup(NamedTuple):
    """What the application has given an endpoint: its options, its handlers and its status."""

    config: Config
    registrations: Registrations
    own_row: OwnRow


class SessionManager:
    """The owner of an endpoint's current session, and of all that outlasts a session."""

    def __init__(
        self, config: Config, show_live: Callable[[SessionManager, LiveTranscript], LiveView]
    ) -> None:
        self.config = config
        self._show_live = partial(_call_if_alive, weakref.ref(self), show_live)
        self.registrations = Registrations()
        self.own_row = OwnRow()
        self._reset()
        process.notice_fork()
        process.reset_on_fork(self)
        self._logins.check_options()

    def _after_fork(self) -> None:
        for session in filter(None, [*self._replaced, self._session]):
            session.runner.inherited = True
        self._reset()

    def _reset(self) -> None:
        """Return to the state before the first use, keeping the options, handlers and row."""
        self._session: Session | None = None
        #: The sessions that newer creds have replaced and that have not ended yet, oldest first.
        #: Each has a latch that is set once its inbox is empty and its handlers have returned.
        self._replaced: dict[Session, Latch] = {}
        #: Held to change the session, the registrations or the row. The loop never takes it.
        self.lock = new_rlock()
        self.lifecycle = Lifecycle()
        self._logins = IdentityProvider(self.config, self.registrations.has_dm_handler)
        adopt = partial(_call_if_alive, weakref.ref(self), SessionManager.adopt)
        self._factory = SessionFactory(
            self.config,
            self.registrations,
            self.own_row,
            self._logins.call_source,
            adopt,
            self._show_live,
        )
        self._inbox_position = InboxPosition()
        #: Set by the thread that is opening the session, once it has succeeded or failed.
        self._opening: Latch | None = None
        #: Why the last try to open or start failed, until a session is opened.
        self._failure: str | None = None
        self._warned_of_idle_handlers = False
        self._has_received = False
        self._knows_mesh = False

    @property
    def known_login(self) -> Login | None:
        return self._logins.known

    def login(self) -> Login:
        process.notice_fork()
        self._check_not_reentered()
        return self._logins.known or self._logins.refresh(self.lifecycle, self.deadline(None))

    def complete_config(self) -> Config:
        """The options, once the mesh and its space are known. This never connects."""
        if not self.config.is_complete:
            process.notice_fork()
            self._check_not_reentered()
            self._logins.refresh(self.lifecycle, self.deadline(None))
        return self.config

    def reconfigure(self, config: Config) -> None:
        """Reset the endpoint with other options and the same handlers. Stop any session first."""
        self.config = config
        self._reset()
        self._logins.check_options()

    def replace_setup(self, setup: Setup) -> Setup:
        """Reset the endpoint with other options and handlers, and return the earlier ones.

        Stop any session first. A random address stays, so that peers see the same endpoint.
        """
        earlier = Setup(self.config, self.registrations, self.own_row)
        login, position = self._logins.known, self._inbox_position
        self.registrations, self.own_row = setup.registrations, setup.own_row
        self.reconfigure(setup.config)
        if login and self._logins.keep_address(login.identity):
            self._inbox_position = position
        return earlier

    def deadline(self, timeout: float | None) -> float:
        return deadline_after(timeout, self.config.settings.timeout)

    def check_not_stopped(self) -> None:
        process.notice_fork()
        if self.lifecycle.stop_requested and not self.lifecycle.stopped_by_exit:
            raise stopped_error()

    def running(self) -> Session | None:
        """The session, if there is one that has not finished stopping. This never opens one."""
        process.notice_fork()
        session = self._session
        return None if session is None or session.closed.is_set else session

    def running_peer(self) -> Session | None:
        session = self.running()
        return session if session and session.lifecycle.peer else None

    def connected(self, deadline: float) -> Session:
        """The session, which a first use opens as a caller."""
        if connecting_here.get() is not None:
            self._check_not_reentered()
        session = self.running() or self._open(deadline, as_peer=False)
        session.check_usable()
        return session

    def receiving(self, deadline: float) -> Session:
        """The session that ``receive`` reads from: after a change of creds, first the old one."""
        self._has_received = True
        session = self.connected(deadline)
        for replaced, drained in self._replaced.items():
            if not drained.is_set:
                return replaced
        return session

    def _check_not_reentered(self) -> None:
        """Refuse a call that would wait for its own thread."""
        if connecting_here.get() is self.config:
            raise UsageError(
                "the endpoint cannot be used from its own credential source, or from a signal "
                "handler that has interrupted its first use"
            )

    # Opening.

    def _open(self, deadline: float, *, as_peer: bool) -> Session:
        """One thread opens the session and the rest wait, so the credential is fetched once."""
        self._check_not_reentered()
        while not (session := self.running()):
            mine = Latch()
            token = connecting_here.set(self.config)
            try:
                with self.lock:
                    self.check_not_stopped()
                    if self.lifecycle.stopped_by_exit:
                        self._forget_session(self.lifecycle)
                    lifecycle = self.lifecycle
                    opening = self._opening or mine
                    self._opening = opening
                if opening is mine:
                    self._make_session(lifecycle, deadline, as_peer=as_peer)
                else:
                    await_source(opening, lifecycle, deadline)
            finally:
                if self._opening is mine:
                    self._opening = None
                mine.set()
                connecting_here.reset(token)
        return session

    def _make_session(self, lifecycle: Lifecycle, deadline: float, *, as_peer: bool) -> None:
        if self.config.dm_only and not as_peer:
            raise UsageError("a DM-only reader does nothing but read DMs, once it is started")
        try:
            login = self._logins.refresh(lifecycle, deadline)
        except Exception as error:
            self._failure = None if lifecycle.stop_requested else str(error)
            raise
        with self.lock:
            if lifecycle.stop_requested:
                raise stopped_error()
            if self.running():
                return
            self._warned_of_idle_handlers = False
            session = self._factory.make(
                login, lifecycle, self._inbox_position, knows_mesh=self._knows_mesh
            )
            self._logins.settle()
            session.earlier_failure = self._failure
            self._failure = None
            self._session = session
            if lifecycle.stop_requested:  # A signal came before the session was stored.
                session.runner.begin_stop(self._stop_timeout())
            elif not as_peer:
                lifecycle.open()
                self.share_handlers()

    def _forget_session(self, lifecycle: Lifecycle) -> None:
        """Drop the session that has this lifecycle, unless another thread has done so."""
        with self.lock:
            if self.lifecycle is lifecycle:
                if self._session and self._session.base_engine.connections.ever_connected:
                    self._knows_mesh = True
                self._session = None
                self.lifecycle = Lifecycle()

    # Freshly minted creds.

    def adopt(self, lifecycle: Lifecycle, credential: Credential) -> None:
        """Replace the session that has this lifecycle. Returns once that session has ended."""
        for earlier in self._replaced.values():
            earlier.wait(math.inf)
        login = self._logins.login_for(credential)
        old = self.running()
        if old is None or old.lifecycle is not lifecycle:
            raise stopped_error()
        # With the same id a DM can be in both inboxes, and must be handled once.
        position = InboxPosition(handled=self._inbox_position.handled)
        new = self._make_successor(old, login, position)
        drained = new.waits_for = Latch()

        def switch() -> bool:
            self._switch_to_successor(old, new, login, position, drained)
            if lifecycle.stop_requested:  # By a signal, which takes no lock.
                self._request_stop(STOP_TIMEOUT)
            new.emit("creds-adopted", dict(credential.claims))
            return self._has_received

        def resume() -> None:
            new.waits_for = None
            drained.set()
            with self.lock:
                if old in self._replaced:
                    self.share_handlers()

        try:
            succession.run(old, new, switch, resume)
        finally:
            if not drained.is_set:  # A failure or a stop came first.
                resume()
            if old not in self._replaced:
                succession.stop(new)
            else:
                succession.retire(old, new)
                with self.lock:
                    self._replaced = {k: v for k, v in self._replaced.items() if k is not old}

    def _make_successor(self, old: Session, login: Login, position: InboxPosition) -> Session:
        if old.lifecycle.peer:
            for handler in self.registrations.handlers:
                self.check_can_handle(handler, login)
        return self._factory.make(login, Lifecycle(), position, predecessor=self._logins.known)

    def _switch_to_successor(
        self, old: Session, new: Session, login: Login, position: InboxPosition, drained: Latch
    ) -> None:
        with self.lock:
            if self._session is not old or old.lifecycle.stop_requested:
                raise stopped_error()
            if old.lifecycle.peer != new.lifecycle.peer:
                raise UsageError("the endpoint was started meanwhile; it will try again")
            # The dict is replaced and never changed, since other threads read it with no lock.
            self._replaced = self._replaced | {old: drained}
            succession.link(old, new)
            new.rename(self.config.card["name"])  # It may have changed since the session was made.
            self._logins.known = login
            self._inbox_position = position
            self._session = new
            self.lifecycle = new.lifecycle
            new.runner.keep_alive = (self, new) if new.lifecycle.peer else None
            self.share_handlers()

    # Handlers.

    def check_can_handle(self, handler: Handler, login: Login | None = None) -> None:
        """Raise if a handler could never run. With no login yet, ``start()`` checks it later."""
        if self.config.dm_only:
            raise UsageError("a DM-only reader has just the one handler, given in DmOnly()")
        if login := login or self._logins.known:
            if not self.config.features(login.credential, login.identity).consume:
                raise UsageError("this endpoint does not consume, so no handler would ever run")
            if handler.kind == "anycast" and login.identity.role is None:
                raise UsageError("on_task needs a role: pass role=, or use a credential with one")

    def share_handlers(self, *, starting: bool = False) -> None:
        """Tell the engine of the handlers. Hold the lock, so that the newest set wins."""
        self._logins.note_handlers()
        session = self.running()
        if session is None or self.config.dm_only:
            return
        handlers = self.registrations.handlers
        if not all(drained.is_set for drained in self._replaced.values()):
            handlers = succession.channel_handlers(handlers)
        if starting or session.lifecycle.peer:
            session.post(session.engine.set_handlers, handlers, self.config.channels)
        elif not self._warned_of_idle_handlers and any(each.kind != "dm" for each in handlers):
            # A DM handler gives no warning: a caller registers one to get its service's address.
            self._warned_of_idle_handlers = True
            message = "this endpoint has handlers, but runs none in this process until start()"
            session.post(session.emit, "warning", CotalWarning(message, code="not-started"))

    # Starting and stopping.

    def start(self, timeout: float | None) -> None:
        deadline = self.deadline(timeout)
        self._await_earlier_stop(deadline)
        self._become_peer(deadline)

    def serve_forever(self, grace: float | None) -> None:
        timeout = self._stop_timeout()
        if grace is not None:
            timeout = check_timeout(grace, "grace")
            if not self.config.dm_only:
                timeout += min(1.0, timeout / 3)  # A stop reserves this time for closing.
        request_stop = partial(self._request_stop, timeout)
        deadline = self.deadline(None)
        self._await_earlier_stop(deadline)
        with contextlib.suppress(EndpointStoppedError), on_first_signal(request_stop):
            self._become_peer(deadline)
            while session := self.running():
                session.closed.wait(math.inf)
        self.stop(None)

    def _await_earlier_stop(self, deadline: float) -> None:
        """Let a stop that has begun finish, so that the endpoint can be opened again."""
        session = self.running()
        lifecycle = self.lifecycle
        if lifecycle.stop_requested:
            if session and not (session.workers.in_handler() or session.closed.wait(deadline)):
                raise CotalTimeoutError("the endpoint is still stopping")
            self._forget_session(lifecycle)

    def _become_peer(self, deadline: float) -> None:
        """Start the session. A failure leaves the endpoint as it was: a caller, or unused."""
        session = self._open(deadline, as_peer=True)
        with self.lock:
            before = session.lifecycle.state
            if before >= State.STOP_REQUESTED:
                raise stopped_error()
            # The handlers go first, so that the engine never binds as a peer without them.
            self.share_handlers(starting=True)
            session.lifecycle.start()
            session.runner.keep_alive = (self, session)
        try:
            for handler in self.registrations.handlers:
                self.check_can_handle(handler)
            session.call("start()", session.base_engine.start, deadline)
            if self.registrations.has_turn_handler():
                session.follow_all_turns(deadline)
        except BaseException as error:
            if session.lifecycle.stop_requested:
                if isinstance(error, CotalError):
                    # stop() caused this error, so raise EndpointStoppedError instead.
                    self.check_not_stopped()
            elif before is State.CALLER:
                self._revert_to_caller(session)
            elif before is State.IDLE:
                self._discard(session, error, deadline)
            raise
        if session.base_engine.credential and session.features.consume and not self.config.dm_only:
            # The store's first use records this inbox, and warns if the last run had another.
            session.store.is_writable()

    def _revert_to_caller(self, session: Session) -> None:
        with self.lock:
            session.lifecycle.abort_start()
            session.runner.keep_alive = None
            session.post(session.engine.abort_start)

    def _discard(self, session: Session, error: BaseException, deadline: float) -> None:
        """End a session that was opened for a start that has failed."""
        self._failure = str(error) if isinstance(error, Exception) else None
        self._forget_session(session.lifecycle)
        # The clean-up counts against the start's deadline. On a stalled link it would use up any
        # timeout, so it gets a short one.
        left = 0 if isinstance(error, KeyboardInterrupt) else deadline - monotonic()
        session.runner.begin_stop(min(0.5, max(0.1, left)))
        session.runner.await_stop_until(monotonic() + min(2.0, max(0, left) + _TIDYING_OVERRUN))

    def stop(self, timeout: float | None) -> None:
        timeout = self._stop_timeout() if timeout is None else check_timeout(timeout)
        process.notice_fork()
        with self.lock:
            self.lifecycle.request_stop()
            session = self._session
        if session is None or session.runner.stop_reported:
            return
        stopping = [*self._replaced, session]
        deadline = monotonic() + timeout
        for each in stopping:
            each.runner.begin_stop(timeout)
        if any(each.workers.in_handler() for each in stopping) or not may_wait():
            return
        for each in stopping:
            each.runner.await_stop(deadline)
            each.store.close()
        self._report_stop(session)

    def _report_stop(self, session: Session) -> None:
        """Raise the stop's error in each ``stop()`` that waited for it, but not in later calls."""
        if session.closed.is_set:
            session.runner.stop_reported = True
            if session.runner.stop_error:
                raise session.runner.stop_error
        elif self.config.dm_only:
            raise CustodyError(
                "the stop did not finish in time, so this reader keeps custody of the inbox; "
                "do not start a successor"
            )

    def _request_stop(self, timeout: float) -> None:
        """Begin a stop with no lock and no wait, as a signal handler must."""
        self.lifecycle.request_stop()
        for predecessor in self._replaced:
            predecessor.runner.begin_stop(timeout)
        if session := self.running():
            session.runner.begin_stop(timeout)

    def _stop_timeout(self) -> float:
        dm_only = self.config.dm_only
        return dm_only.settle_timeout if dm_only else STOP_TIMEOUT

    # Reporting.

    def health(self, *, connect: bool = False, timeout: float | None = None) -> Health:
        failure = None
        if connect:
            deadline = self.deadline(timeout)
            try:
                health.probe(self.connected(deadline), deadline)
            except CotalError as error:
                failure = str(error)
        if (session := self.running()) and (report := health.of_session(session, failure)):
            return report
        counts = self._session.base_engine.counts if self._session else None
        report = blank_health("stopped" if self.lifecycle.stop_requested else "idle", counts)
        return health.complete(report, self._failure, failure)

    def count_turns(self) -> TurnCounts | None:
        """For the metrics. None if the counts are not known, as before the first use."""
        session = self.running()
        turns = health.of_turns(session) if session else None
        return turns.counts if turns else None

    def describe_state(self) -> str:
        if session := self.running():
            mode = "peer" if session.lifecycle.peer else "caller"
            return f"{mode}, {session.base_engine.connection_state}"
        return "stopped" if self.lifecycle.stop_requested else "not started"


def _call_if_alive(
    weak: weakref.ref[SessionManager], method: Callable[..., Any], *args: Any
) -> Any:
    """Call a method through a weak reference, so that no session keeps a dropped endpoint alive."""
    sessions = weak()
    if sessions is None:
        raise stopped_error()
    return method(sessions, *args)
