"""An endpoint in use in one process: how its threads call the engine, and wait for it."""

from __future__ import annotations

import contextlib
import logging
import os
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from contextlib import AbstractContextManager
from functools import partial
from time import monotonic
from typing import TYPE_CHECKING, Any, TypeVar, get_args

from msgspec import Struct, field

from cotal_sync._arguments import MAX_SECONDS, deadline_after
from cotal_sync._engine import (
    DeliveryAttempt,
    Engine,
    Handler,
    NeedsTurn,
    Outcome,
    Outgoing,
    add_problems,
    blank_health,
    now_ms,
    stopped_error,
)
from cotal_sync._notebook.transcript import ShowLive
from cotal_sync._rules.store_queue import ENDED_TURNS
from cotal_sync._runtime.events import Listener
from cotal_sync._runtime.futures import MAX_PENDING, Promise
from cotal_sync._runtime.logs import log, log_message
from cotal_sync._runtime.threads import GRACE, Latch, Waiter, check_may_wait, may_wait
from cotal_sync._session import attempt_log
from cotal_sync._session.identity import Login
from cotal_sync._session.runner import EngineRunner
from cotal_sync._session.workers import run_job
from cotal_sync._store import queue
from cotal_sync._store.store import Store
from cotal_sync._turns import messages
from cotal_sync._turns import report as turn_report
from cotal_sync._turns.client import Question, TurnClient
from cotal_sync._turns.follower import Follower
from cotal_sync._turns.reader import TurnAccess, TurnFuture
from cotal_sync._wire.envelopes import EnvelopeEncoder, Route, check_safe_content, derive_id
from cotal_sync._wire.jsontext import Json
from cotal_sync._wire.messages import Receipt
from cotal_sync._wire.names import Entropy
from cotal_sync._wire.schema import json_schema
from cotal_sync.conversation import Conversation, Turn, find_turn
from cotal_sync.delivery import NOUNS, Delivery
from cotal_sync.errors import (
    CotalError,
    CotalTimeoutError,
    DataMismatchError,
    EndpointStoppedError,
    InheritedError,
    OutcomeUnknownError,
    SendTimeoutError,
    UsageError,
)
from cotal_sync.types import EventName, Health
from cotal_sync.values import Roster

if TYPE_CHECKING:
    from cotal_sync._session.telemetry import Telemetry

T = TypeVar("T")
Middleware = Callable[[Delivery], AbstractContextManager[Any]]

#: The threads for turns that no caller's thread waits for. They settle futures, and run ``until``.
_TURN_THREADS = 16
_HEALTH_TIMEOUT = 1.0
_TOO_BUSY = "the loop thread is too busy to report; the queue figures are unknown"
ALL_EVENTS = frozenset(get_args(EventName))


class Registrations(Struct):
    """An endpoint's handlers and listeners, which outlast its sessions.

    Each member is replaced whole and never changed, so a forked child cannot see half a change.
    """

    handlers: tuple[Handler, ...] = ()
    middleware: tuple[Middleware, ...] = ()
    telemetry: Telemetry | None = None
    listeners: dict[str, tuple[Listener, ...]] = field(default_factory=dict)

    def has_dm_handler(self) -> bool:
        return any(handler.kind == "dm" for handler in self.handlers)

    def has_turn_handler(self) -> bool:
        return any(handler.kind == "turn" for handler in self.handlers)


class Session:
    """An endpoint from its first use in a process until it stops.

    A caller's session stops by itself once no endpoint, delivery, open ask or tap refers to it.
    """

    def __init__(
        self,
        runner: EngineRunner,
        login: Login,
        registrations: Registrations,
        store: Store,
        show_live: ShowLive,
    ) -> None:
        self.runner = runner
        self.login = login
        self.registrations = registrations
        self.store = store
        self._show_live = show_live
        self.post = runner.post
        self.closed = runner.closed
        self.workers = runner.workers
        self.emit = self.workers.emit
        #: The engine of either kind. The property ``engine`` refuses that of a DM-only reader.
        engine = self.base_engine = runner.engine
        ctx = engine.ctx
        self.lifecycle = ctx.lifecycle
        self.settings = ctx.settings
        self.features = ctx.features
        self.rename(ctx.sender["name"])
        #: The events that reach the listeners. Two sessions that overlap must not both emit one.
        self.heard_events = ALL_EVENTS
        #: After a change of creds, this session's handlers wait here for those of the old session.
        self.waits_for: Latch | None = None
        #: After a change of creds, the session that replaced this one.
        self.successor: Session | None = None
        #: For each open tap or liveness responder, a function that opens it on a successor.
        self.standing_calls: dict[object, Callable[[Session, float], None]] = {}
        self._entropy = Entropy()
        #: Whether the store has been told that this identity has an ``on_turn`` handler.
        self._queues_ended_turns = False
        #: Runs a turn's job. Jobs with the same key run one at a time, in order.
        self.run_turn_job = self.workers.new_queue("cotal-turn", run_job, _TURN_THREADS).submit
        #: None for a DM-only reader.
        self.follower = Follower(ctx, engine, store) if isinstance(engine, Engine) else None
        runner.stop_when_dropped(self)

    @property
    def engine(self) -> Engine:
        """The engine of an ordinary endpoint. For a DM-only reader this raises."""
        engine = self.base_engine
        if not isinstance(engine, Engine):
            raise UsageError("a DM-only reader cannot send, and does nothing but read DMs")
        return engine

    @property
    def latest(self) -> Session:
        """This session, or the one that serves the endpoint since its creds were changed."""
        session = self
        while session.successor:
            session = session.successor
        return session

    def deadline(self, timeout: float | None) -> float:
        return deadline_after(timeout, self.settings.timeout)

    def rename(self, name: str) -> None:
        ctx = self.base_engine.ctx
        ctx.rename(name)
        self.sender = ctx.sender
        self._encoder = EnvelopeEncoder(ctx.space.name, ctx.sender)

    def handlers(self) -> tuple[Handler, ...]:
        """The handlers to run. Until the old inbox is empty, a successor has only channel handlers.

        Live posts are lost unless they are queued at once. DMs and tasks can wait in the broker.
        """
        handlers = self.registrations.handlers
        if self.waits_for:
            return tuple(handler for handler in handlers if handler.kind == "channel")
        return handlers

    def reads_dms(self) -> bool:
        return self.registrations.has_dm_handler()

    def note_hand_back(self, attempt: DeliveryAttempt) -> None:
        attempt_log.note_hand_backs(self.store, [attempt])

    def check_process(self) -> None:
        if self.runner.pid != os.getpid():
            raise InheritedError("this was received before a fork; only the parent may use it")

    def check_usable(self) -> None:
        """Once a stop has been requested, only running handlers and callbacks may make calls."""
        if self.lifecycle.stop_requested and (self.closed.is_set or not self.workers.in_callback()):
            raise stopped_error()

    def call(self, what: str, work: Callable[[], Coroutine[Any, Any, T]], deadline: float) -> T:
        """Run one of the engine's coroutines. At the deadline, or on Ctrl-C, it is cancelled."""
        check_may_wait()
        waiter: Waiter[T] = Waiter()
        return self._wait(waiter, deadline, self.base_engine.call, what, work, deadline, waiter)

    def read(self, method: Callable[[], T]) -> T:
        """Run one of the engine's plain methods, and give its result."""
        waiter: Waiter[T] = Waiter()
        return self._wait(waiter, self.deadline(None), _settle_with, method, waiter)

    def send(
        self,
        route: Route,
        content: str,
        mentions: tuple[str, ...],
        deadline: float,
        own_id: str | None = None,
    ) -> Receipt:
        if (telemetry := self.registrations.telemetry) and telemetry.wants_span:
            return telemetry.trace("send", self.send, route, content, mentions, deadline, own_id)
        message_id = self._message_id(own_id, route)
        self._check_integers(route, content, mentions, deadline)
        waiter: Waiter[Receipt] = Waiter()
        message = self._draft(message_id, route, content, mentions, deadline, waiter)
        if may_wait():
            return self._wait(waiter, deadline, self.engine.send, message)
        self.engine.check_size(len(content))
        self.post(self.engine.send, message)
        raise OutcomeUnknownError(
            f"message {message_id} is being sent, but a finalizer on one of cotal_sync's own "
            "threads cannot wait for its receipt; use the endpoint's futures there",
            message_id=message_id,
        )

    def send_later(
        self,
        route: Route,
        content: str,
        mentions: tuple[str, ...],
        deadline: float,
        own_id: str | None = None,
    ) -> Future[Receipt]:
        if (telemetry := self.registrations.telemetry) and telemetry.wants_span:
            arguments = route, content, mentions, deadline, own_id
            return telemetry.trace("send", self.send_later, *arguments)
        message_id = self._message_id(own_id, route)
        self._check_integers(route, content, mentions, deadline)
        promise: Promise[Receipt] = self._promise(content, deadline)
        message = self._draft(message_id, route, content, mentions, deadline, promise)
        message.is_unwanted = promise.is_cancelled
        if not self.post(self.engine.send, message):
            promise.fail(stopped_error())
        return promise.future

    def ask(self, route: Route, content: str, deadline: float, returns: Any = None) -> Delivery:
        if (telemetry := self.registrations.telemetry) and telemetry.wants_span:
            return telemetry.trace("ask", self.ask, route, content, deadline, returns)
        check_may_wait()
        return _AskCall(self, route, content, deadline, returns).wait()

    def ask_later(
        self, route: Route, content: str, deadline: float, returns: Any = None
    ) -> Future[Delivery]:
        if (telemetry := self.registrations.telemetry) and telemetry.wants_span:
            return telemetry.trace("ask", self.ask_later, route, content, deadline, returns)
        return _AskCall(self, route, content, deadline, returns).start()

    def receive(self, deadline: float) -> Delivery:
        receive = self._consuming("receive").receive
        waiter: Waiter[DeliveryAttempt] = Waiter()
        return Delivery(self._wait(waiter, deadline, receive, deadline, waiter), self)

    def read_presence(self, deadline: float) -> Roster:
        engine = self.engine
        try:
            return Roster(*self.call("reading presence", engine.cache.read_roster, deadline))
        except EndpointStoppedError:
            raise
        except CotalError as error:
            error.roster = Roster(*self.read(engine.cache.last_known))
            raise

    # Health.

    def check_store(self, deadline: float) -> None:
        """Run an empty transaction, if there is a store."""
        if self.follower and self.store.exists():
            self.store.read(lambda tx: None, deadline)

    def health(self, start_failure: str | None, probe_failure: str | None) -> Health | None:
        """The engine's report, with what only threads know. None if the session has ended."""
        engine = self.base_engine
        turns = None
        waiter: Waiter[Health] = Waiter()
        is_asked = may_wait() and self.post(_settle_with, engine.health, waiter)
        if is_asked and waiter.wait(monotonic() + _HEALTH_TIMEOUT):
            report = waiter.result()
            if report["state"] == "connected":
                turns = self.report_turns()
            elif report["ok"] and report["state"] in ("idle", "connecting"):
                add_problems(report, start_failure)
        elif self.closed.is_set:
            return None
        else:
            report = blank_health(engine.connections.state, engine.counts)
            add_problems(report, _TOO_BUSY)
        report["peer"] = self.lifecycle.peer
        report["drops"]["events"] = self.workers.events.dropped
        add_problems(report, self.workers.problem(), self.store.failure, probe_failure)
        # A stalled turn is no fault of this process, which stays ready for requests.
        report["ready"] = report["ok"]
        if turns:
            report["turns"] = turns.counts
            for stall in turns.stalls:
                problem = f"{stall.detail}: {stall.remedy}; `cotal-sync conversations` lists them"
                add_problems(report, problem)
        return report

    def report_turns(self) -> turn_report.TurnReport | None:
        """None if there are no turns to count, or if the store fails, which ``health`` reports."""
        if self.follower and self.features.consume and self.engine.connections.ever_connected:
            with contextlib.suppress(CotalError):
                return turn_report.make(self, monotonic() + _HEALTH_TIMEOUT / 2)
        return None

    # Turns.

    def turn_client(self, deadline: float) -> TurnClient:
        if self.successor:
            return self.successor.turn_client(deadline)
        self.check_process()
        self.check_usable()
        engine = self._consuming("have a conversation")
        # The store tells open meshes apart by their DM streams, so connect before using it.
        if not engine.connections.ever_connected:
            self.call("connecting", engine.connections.connection, deadline)
        if not self._queues_ended_turns and self.registrations.has_turn_handler():
            self.store.write(lambda tx: queue.add_reader(tx, ENDED_TURNS), deadline)
            self._queues_ended_turns = True
        assert self.follower
        return TurnClient(self, self.follower)

    def follow_all_turns(self, deadline: float) -> None:
        """For ``on_turn``: have the store queue each turn that ends, and move all turns on."""
        self.turn_client(deadline).follow()

    def find_turn(self, turn_id: str) -> Turn | None:
        return find_turn(self._turn_access(), turn_id)

    def _turn_access(self) -> TurnAccess:
        return TurnAccess(self.turn_client, self.deadline, self.settings.converter, self._show_live)

    def with_trace(self, content: str) -> str:
        """A turn's question with the current trace, which stays with it while it is queued."""
        telemetry = self.registrations.telemetry
        return telemetry.carry(None, content) if telemetry else content

    def send_outgoing(self, make: Callable[[Outcome], Outgoing], deadline: float) -> Receipt:
        """Send a turn's question, whose id and sender are in the store."""
        waiter: Waiter[Receipt] = Waiter()
        message = make(waiter)
        if log.isEnabledFor(logging.DEBUG):
            self._log_send(message.id, message.route, message.body)
        return self._wait(waiter, deadline, self.engine.send, message)

    # The steps of a send.

    def _check_integers(
        self, route: Route, content: str, mentions: tuple[str, ...], deadline: float
    ) -> None:
        """Refuse an integer past 2^53 if JavaScript would round it. Python peers get it exactly."""
        try:
            check_safe_content(content)
        except ValueError as error:
            look = partial(self.engine.reaches_javascript, route, mentions)
            # If the look-up times out, go on: the send then fails with its own, clearer timeout.
            with contextlib.suppress(CotalTimeoutError):
                if not may_wait() or self.call("looking up the recipient", look, deadline):
                    raise error

    def _message_id(self, own_id: str | None, route: Route) -> str:
        """A random id, or one that follows from the application's ``message_id``."""
        if own_id is None:
            return self._entropy.uuid()
        # On an open mesh, the process that repeats a send may have another id but the same name.
        sender = self.sender["id" if self.login.credential else "name"]
        return derive_id(own_id, sender, route)

    def _promise(self, content: str, deadline: float) -> Promise[Any]:
        self.engine.check_size(len(content))
        futures = self.workers.futures
        if not futures.wait_for_room(deadline, self.check_usable):
            raise SendTimeoutError(
                f"the send timed out behind up to {MAX_PENDING} unsettled futures"
            )
        return futures.add(len(content))

    def _consuming(self, what: str) -> Engine:
        engine = self.engine
        if not self.features.consume:
            raise UsageError(
                f"this endpoint does not consume, so it has no inbox and cannot {what}"
            )
        return engine

    def _draft(
        self,
        message_id: str,
        route: Route,
        content: str,
        mentions: tuple[str, ...],
        deadline: float,
        outcome: Outcome,
    ) -> Outgoing:
        if telemetry := self.registrations.telemetry:
            content = telemetry.carry(message_id, content)
        draft = self._encoder.draft(message_id, now_ms(), content)
        if log.isEnabledFor(logging.DEBUG):
            self._log_send(message_id, route, draft)
        return Outgoing(message_id, route, mentions, draft, deadline, outcome)

    def _log_send(self, message_id: str, route: Route, draft: bytes) -> None:
        facts = self.settings.name, NOUNS[route.kind], message_id, route.target, len(draft)
        log_message(draft.decode(), "%r is sending %s %r to %r, %d bytes", *facts)

    def _wait(
        self, waiter: Waiter[T], deadline: float, start: Callable[..., None], *args: Any
    ) -> T:
        try:
            if not self.post(start, *args):
                waiter.fail(stopped_error())
            if not waiter.wait(deadline, GRACE):
                # The message of a send or an ask may have been written already.
                late = OutcomeUnknownError if isinstance(args[0], Outgoing) else CotalTimeoutError
                raise late("the call timed out, and the loop thread is too busy to say how it went")
        except BaseException:
            waiter.withdraw()
            self.post(lambda: self.base_engine.abandon(waiter, waiter.peek()))
            raise
        return waiter.result()


class _AskCall:
    """The caller's side of one ask. It begins as a quick ask, which needs no store.

    The engine knows the roster, and fails a quick ask with ``NeedsTurn`` if an agent may get the
    question. The ask then goes on as a turn. For a future, this object is the quick ask's
    ``Outcome``.
    """

    _promise: Promise[Delivery]

    def __init__(
        self, session: Session, route: Route, content: str, deadline: float, returns: Any
    ) -> None:
        self._session = session
        self._engine = session._consuming("ask")
        self._route = route
        self._content = content
        self._deadline = deadline
        self._returns = returns
        self._schema = None if returns is None else json_schema(returns, session.settings.converter)

    def wait(self) -> Delivery:
        while True:
            waiter: Waiter[DeliveryAttempt] = Waiter()
            question = self._question(waiter)
            try:
                attempt = self._session._wait(waiter, self._deadline, self._engine.ask, *question)
                return self._quick_answer(attempt)
            except NeedsTurn as error:
                needs = error
            if turn := self._start_turn(needs):
                return self._turn_answer(*turn._answer(self._deadline))

    def start(self) -> Future[Delivery]:
        self._promise = self._session._promise(self._content, self._deadline)
        self._post()
        return self._promise.future

    def begin(self) -> bool:
        return self._promise.begin()

    def succeed(self, value: DeliveryAttempt) -> bool:
        try:
            return self._promise.succeed(self._quick_answer(value))
        except DataMismatchError as error:
            return self._promise.fail(error)

    def fail(self, error: BaseException) -> bool:
        if not isinstance(error, NeedsTurn):
            return self._promise.fail(error)

        def start_turn() -> Turn | None:
            turn = self._start_turn(error)
            if turn is None:
                self._post()
            return turn

        submit = self._session.run_turn_job
        future = TurnFuture(self._promise, start_turn, self._turn_answer, submit, self._deadline)
        future.begin(self._route)
        return True

    def _post(self) -> None:
        if not self._session.post(self._engine.ask, *self._question(self)):
            self._promise.fail(stopped_error())

    def _question(self, outcome: Outcome) -> tuple[Outgoing, str]:
        """The quick ask's message, and its ``contextId``."""
        session = self._session
        question_id = session._entropy.uuid()
        timeout = min(self._deadline - monotonic(), MAX_SECONDS)
        context_id = self._engine.mint_context(question_id, timeout, session._entropy.hex())
        content = f'{self._content},"contextId":"{context_id}"'
        message = session._draft(question_id, self._route, content, (), self._deadline, outcome)
        return message, context_id

    def _quick_answer(self, attempt: DeliveryAttempt) -> Delivery:
        if self._schema is not None:
            inbound = attempt.inbound
            inbound.envelope = messages.with_checked_data(inbound.envelope, self._schema)
        return Delivery(attempt, self._session, self._returns)

    def _start_turn(self, needs: NeedsTurn) -> Turn | None:
        """Go on with the ask as a turn. None means that the quick ask must be repeated instead."""
        session = self._session
        if needs.vacant and not session.store.is_writable():
            # With no store an agent could not be asked, so assume that a worker will take the task.
            session.read(partial(self._engine.agents.note_unlisted_worker, self._route.target))
            return None
        conversation = Conversation(session._turn_access(), self._route)
        if needs.taken:
            client = session.turn_client(self._deadline)
            record = client.adopt(needs.taken, self._schema, self._deadline)
            conversation._context_id = record.context_id
            return Turn(conversation, record, self._returns)
        question = Question(self._route, self._content, schema=self._schema, needs_waiter=True)
        return conversation._start(question, self._deadline, self._returns)

    def _turn_answer(self, seq: int, envelope: Json) -> Delivery:
        """A turn's result, in the form in which an ask gives its answer."""
        session = self._session.latest
        return Delivery(session.engine.recorded_answer(seq, envelope), session, self._returns)


def _settle_with(method: Callable[[], T], waiter: Waiter[T]) -> None:
    try:
        waiter.succeed(method())
    except Exception as error:
        waiter.fail(error)
