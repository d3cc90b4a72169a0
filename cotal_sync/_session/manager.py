"""Opens, starts and stops an endpoint's sessions.

An endpoint has one session at a time, which its first use opens. It gets another when it is
started after a stop, when it is used in a forked child, and when its creds are minted again.
Only in that last case do two overlap: see ``succession.py``.
"""

from __future__ import annotations

import contextlib
import math
import threading
from collections.abc import Callable, Coroutine
from functools import partial
from time import monotonic
from typing import Any, TypeVar

from cotal_sync._arguments import check_timeout, deadline_after
from cotal_sync._config.card import OwnRow
from cotal_sync._config.config import Config
from cotal_sync._config.options import STOP_TIMEOUT
from cotal_sync._engine import (
    Engine,
    Handler,
    InboxPosition,
    add_problems,
    blank_health,
    stopped_error,
)
from cotal_sync._rules.freshness import CURRENT, UNPOPULATED, PresenceView
from cotal_sync._rules.lifecycle import Lifecycle
from cotal_sync._runtime import process
from cotal_sync._runtime.signals import on_first_signal
from cotal_sync._runtime.threads import Latch, may_wait, new_rlock
from cotal_sync._session.identity import IdentityProvider, Login, await_source, connecting_here
from cotal_sync._session.session import ALL_EVENTS, Registrations, Session
from cotal_sync._wire.credentials import Credential
from cotal_sync._wire.envelopes import content_writer
from cotal_sync.errors import (
    CotalError,
    CotalTimeoutError,
    CotalWarning,
    CustodyError,
    EndpointStoppedError,
    UsageError,
)
from cotal_sync.types import Health, HealthState, TurnCounts
from cotal_sync.values import Roster

T = TypeVar("T")

#: The most seconds by which a failed start overruns its deadline, to leave no thread behind.
_TIDYING_OVERRUN = 0.25
# The other events describe the connection and the roster, so only the successor emits them.
_EVENTS_OF_A_PREDECESSOR = frozenset({"warning", "error", "late-reply", "notice", "failed"})


class SessionManager:
    """The owner of an endpoint's current session, and of all that outlasts a session."""

    def __init__(
        self,
        config: Config,
        make_session: Callable[[SessionManager, Login, Session | None], Session],
    ) -> None:
        self._make_session = make_session
        self.config = config
        self.registrations = Registrations()
        self.own_row = OwnRow()
        self._reset()
        process.notice_fork()
        process.reset_on_fork(self)
        self.logins.check_options()

    def _after_fork(self) -> None:
        self._reset()

    def _reset(self) -> None:
        """Return to the state before the first use, keeping the options, handlers and row."""
        self._session: Session | None = None
        #: The sessions that newer creds have replaced and that have not ended yet, oldest first.
        self.replaced: tuple[Session, ...] = ()
        self._lock = new_rlock()
        self.lifecycle = Lifecycle()
        self.logins = IdentityProvider(self.config, self.registrations.has_dm_handler)
        self.write_content = content_writer(self.config.settings.converter)
        self.inbox_position = InboxPosition()
        #: Whether a session has connected, which shows that the broker's URL is right.
        self.knows_mesh = False
        #: Whether the application has called ``receive``.
        self.has_received = False
        #: Set by the thread that is opening the session, once it has succeeded or failed.
        self._opening: Latch | None = None
        #: Why the last try to open or start failed. ``health()`` reports it until one connects.
        self._failure: str | None = None
        self._warned_of_idle_handlers = False

    @property
    def lock(self) -> threading.RLock:
        """Held to change the session, the registrations or the row. The loop never takes it."""
        process.notice_fork()
        return self._lock

    def login(self) -> Login:
        self._check_not_reentered()
        return self.logins.known or self.logins.refresh(self.lifecycle, self.deadline(None))

    def complete_config(self) -> Config:
        """The options, once the mesh and its space are known. This never connects."""
        if not self.config.is_complete:
            self._check_not_reentered()
            self.logins.refresh(self.lifecycle, self.deadline(None))
        return self.config

    def reconfigure(self, config: Config) -> None:
        """Reset the endpoint with other options and the same handlers. Stop any session first."""
        self.config = config
        self._reset()
        self.logins.check_options()

    def swap_setup(self, other: SessionManager) -> None:
        """Exchange options, handlers and status with an unused endpoint. Stop any session first.

        A random address stays, so that peers see the same endpoint.
        """
        login, position = self.logins.known, self.inbox_position
        self.registrations, other.registrations = other.registrations, self.registrations
        self.own_row, other.own_row = other.own_row, self.own_row
        self.config, other.config = other.config, self.config
        self.reconfigure(self.config)
        if login and self.logins.keep_address(login.identity):
            self.inbox_position = position

    # Reaching the session.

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
        self.has_received = True
        session = self.connected(deadline)
        replaced = self.replaced
        return replaced[-1] if replaced and session.waits_for else session

    def call(
        self, what: str, work: Callable[[Engine], Coroutine[Any, Any, T]], timeout: float | None
    ) -> T:
        """Connect if need be, and run one of the engine's coroutines, all within ``timeout``."""
        deadline = self.deadline(timeout)
        session = self.connected(deadline)
        return session.call(what, partial(work, session.engine), deadline)

    def _all_sessions(self) -> list[Session]:
        session = self._session
        return [*self.replaced, session] if session else list(self.replaced)

    def _check_not_reentered(self) -> None:
        """Refuse a call that would wait for its own thread."""
        process.notice_fork()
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
                    opening = self._opening = self._opening or mine
                if opening is mine:
                    self._open_alone(lifecycle, deadline, as_peer=as_peer)
                else:
                    await_source(opening, lifecycle, deadline)
            finally:
                if self._opening is mine:
                    self._opening = None
                mine.set()
                connecting_here.reset(token)
        return session

    def _open_alone(self, lifecycle: Lifecycle, deadline: float, *, as_peer: bool) -> None:
        if self.config.dm_only and not as_peer:
            raise UsageError("a DM-only reader does nothing but read DMs, once it is started")
        try:
            login = self.logins.refresh(lifecycle, deadline)
        except Exception as error:
            self._failure = None if lifecycle.stop_requested else str(error)
            raise
        with self.lock:
            if lifecycle.stop_requested:
                raise stopped_error()
            if self.running() or self.lifecycle is not lifecycle:
                return
            self._warned_of_idle_handlers = False
            self._session = self._make_session(self, login, None)
            self.logins.is_settled = True
            if lifecycle.stop_requested:  # A signal came before the session was stored.
                self._request_stop(self._stop_timeout())
            elif not as_peer:
                lifecycle.caller = True
                self.share_handlers()

    def _forget_session(self, lifecycle: Lifecycle) -> None:
        """Drop the session that has this lifecycle, unless another thread has done so."""
        with self.lock:
            if self.lifecycle is lifecycle:
                if self._session:
                    self.knows_mesh |= self._session.base_engine.connections.ever_connected
                    self._failure = None
                self._session = None
                self.lifecycle = Lifecycle()

    # Freshly minted creds.

    def make_successor(self, old: Session, credential: Credential) -> Session:
        login = self.logins.login_for(credential)
        if old.lifecycle.peer:
            for handler in self.registrations.handlers:
                self.check_can_handle(handler, login)
        new = self._make_session(self, login, old)
        # The application is connected already, so the successor's start must emit no events.
        new.heard_events = frozenset()
        return new

    def switch_to_successor(self, old: Session, new: Session) -> None:
        """Give the application's calls, listeners and turns to the successor."""
        with self.lock:
            if self._session is not old or old.lifecycle.stop_requested:
                raise stopped_error()
            if old.lifecycle.peer != new.lifecycle.peer:
                raise UsageError("the endpoint was started meanwhile; it will try again")
            self.replaced += (old,)
            new.heard_events = ALL_EVENTS
            old.heard_events = _EVENTS_OF_A_PREDECESSOR
            old.successor = new
            if old.follower and new.follower and old.features.consume:
                old.post(old.follower.hand_over, new.follower)
            new.rename(self.config.card["name"])  # It may have changed since the session was made.
            self.logins.known = new.login
            self.inbox_position = new.engine.ctx.inbox_position
            self._session = new
            self.lifecycle = new.lifecycle
            new.runner.keep_alive = (self, new) if new.lifecycle.peer else None
            self.share_handlers()
        if old.lifecycle.stop_requested:  # By a signal, which takes no lock.
            self._request_stop(STOP_TIMEOUT)

    # Handlers.

    def check_can_handle(self, handler: Handler, login: Login | None = None) -> None:
        """Raise if a handler could never run. With no login yet, ``start()`` checks it later."""
        if self.config.dm_only:
            raise UsageError("a DM-only reader has just the one handler, given in DmOnly()")
        if login := login or self.logins.known:
            if not self.config.features(login.credential, login.identity).consume:
                raise UsageError("this endpoint does not consume, so no handler would ever run")
            if handler.kind == "anycast" and login.identity.role is None:
                raise UsageError("on_task needs a role: pass role=, or use a credential with one")

    def share_handlers(self, *, starting: bool = False) -> None:
        """Give the engine the handlers. The lock keeps an older set from being posted last."""
        with self.lock:
            self.logins.note_handlers()
            session = self.running()
            if session is None or self.config.dm_only:
                return
            handlers = session.handlers()
            if starting or session.lifecycle.peer:
                session.post(session.engine.set_handlers, handlers, self.config.channels)
            elif not self._warned_of_idle_handlers and any(each.kind != "dm" for each in handlers):
                # No warning for a DM handler: a caller may add it just to get a service's address.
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
        lifecycle = session.lifecycle
        with self.lock:
            if lifecycle.stop_requested:
                raise stopped_error()
            was_peer = lifecycle.peer
            # The handlers go first, so that the engine never binds as a peer without them.
            self.share_handlers(starting=True)
            lifecycle.peer = True
            session.runner.keep_alive = (self, session)
        try:
            for handler in self.registrations.handlers:
                self.check_can_handle(handler)
            session.call("start()", session.base_engine.start, deadline)
            if self.registrations.has_turn_handler():
                session.follow_all_turns(deadline)
        except BaseException as error:
            if lifecycle.stop_requested:
                if isinstance(error, CotalError):
                    # stop() caused this error, so raise EndpointStoppedError instead.
                    self.check_not_stopped()
            elif not was_peer:
                self._undo_start(session, error, deadline)
            raise
        if session.login.credential and session.features.consume and not self.config.dm_only:
            # The store's first use records this inbox, and warns if the last run had another.
            session.store.is_writable()

    def _undo_start(self, session: Session, error: BaseException, deadline: float) -> None:
        """Make the session a caller again, or end it if it was opened for the start."""
        if session.lifecycle.caller:
            with self.lock:
                session.lifecycle.peer = False
                session.runner.keep_alive = None
                session.post(session.engine.abort_start)
            return
        self._forget_session(session.lifecycle)
        self._failure = str(error) if isinstance(error, Exception) else None
        # The clean-up counts against the start's deadline. On a stalled link it would use up any
        # timeout, so it gets a short one.
        left = 0 if isinstance(error, KeyboardInterrupt) else deadline - monotonic()
        session.runner.begin_stop(min(0.5, max(0.1, left)))
        session.runner.await_stop_until(monotonic() + min(2.0, max(0, left) + _TIDYING_OVERRUN))

    def stop(self, timeout: float | None) -> None:
        timeout = self._stop_timeout() if timeout is None else check_timeout(timeout)
        with self.lock:
            self.lifecycle.request_stop()
            session = self._session
            stopping = self._all_sessions()
        if session is None or session.runner.stop_reported:
            return
        deadline = monotonic() + timeout
        for each in stopping:
            each.runner.begin_stop(timeout)
        if any(each.workers.in_handler() for each in stopping) or not may_wait():
            return
        for each in stopping:
            each.runner.await_stop(deadline)
            each.store.close()
        if session.closed.is_set:
            # Each stop() that has waited raises the stop's error, but later calls do not.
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
        process.notice_fork()
        self.lifecycle.request_stop()
        for session in self._all_sessions():
            session.runner.begin_stop(timeout)

    def _stop_timeout(self) -> float:
        dm_only = self.config.dm_only
        return dm_only.settle_timeout if dm_only else STOP_TIMEOUT

    # Reporting.

    def roster(self, timeout: float | None) -> Roster:
        deadline = self.deadline(timeout)
        session = self.connected(deadline)
        if not session.features.watch_presence:
            return session.read_presence(deadline)
        read = session.engine.cache.known_roster
        return Roster(*session.call("the first presence snapshot", read, deadline))

    def presence_view(self) -> PresenceView:
        if session := self.running():
            is_watching = session.features.watch_presence
            return session.read(session.engine.presence_view) if is_watching else CURRENT
        self.check_not_stopped()
        return UNPOPULATED if self.config.may_watch_presence else CURRENT

    def health(self, *, connect: bool = False, timeout: float | None = None) -> Health:
        probe_failure = None
        if connect:
            deadline = self.deadline(timeout)
            try:
                session = self.connected(deadline)
                session.call("reaching the broker", session.base_engine.ping, deadline)
                session.check_store(deadline)
            except CotalError as error:
                probe_failure = str(error)
        running = self.running()
        if running and (report := running.health(self._failure, probe_failure)):
            return report
        ended = self._session
        state: HealthState = "stopped" if self.lifecycle.stop_requested else "idle"
        report = blank_health(state, ended.base_engine.counts if ended else None)
        add_problems(report, None if ended else self._failure, probe_failure)
        report["ready"] = report["ok"]
        return report

    def count_turns(self) -> TurnCounts | None:
        """For the metrics. None if the counts are not known, as before the first use."""
        session = self.running()
        turns = session.report_turns() if session else None
        return turns.counts if turns else None

    def describe_state(self) -> str:
        if session := self.running():
            mode = "peer" if session.lifecycle.peer else "caller"
            return f"{mode}, {session.base_engine.connections.state}"
        return "stopped" if self.lifecycle.stop_requested else "not started"
