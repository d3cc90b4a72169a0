"""Calls to services, from a thread that waits or through a future."""

from __future__ import annotations

from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from functools import partial
from operator import attrgetter
from typing import Any, Generic, TypeVar

from attrs import frozen

from cotal_sync._engine import stopped_error
from cotal_sync._rules.service_calls import CallState
from cotal_sync._runtime.futures import MAX_PENDING, Promise
from cotal_sync._session.manager import SessionManager
from cotal_sync._session.session import Session
from cotal_sync._wire.services import values
from cotal_sync._wire.services.values import MANAGER, Invocation, Target, not_executed
from cotal_sync.errors import CotalError, CotalTimeoutError
from cotal_sync.values import ServiceDescription

T = TypeVar("T")


@frozen
class PreparedCall(Generic[T]):
    """A checked call that has not started. ``size`` is that of its arguments."""

    session: Session
    state: CallState
    work: Callable[[], Coroutine[Any, Any, Any]]
    #: Turns what the engine returns into the caller's result.
    finish: Callable[[Any], T]
    size: int = 0

    def wait(self) -> T:
        return self.finish(wait(self.session, self.state, self.work, self.state.deadline))

    def start(self) -> Future[T]:
        session = self.session
        state = self.state
        futures = session.workers.futures
        if not futures.wait_for_room(state.deadline, session.check_usable):
            state.waiting_for = f"room behind up to {MAX_PENDING} unsettled futures"
            raise state.explain(CotalTimeoutError(f"{state.command} timed out"))
        promise = futures.add(self.size)
        state.begin = promise.begin
        outcome = _FutureOutcome(promise, self)
        if not session.post(session.engine.call, state.command, self.work, state.deadline, outcome):
            promise.fail(stopped_error())
        return promise.future


class _FutureOutcome:
    """The outcome of a call's future. It keeps the session alive until the call has ended."""

    def __init__(self, promise: Promise[Any], call: PreparedCall[Any]) -> None:
        self._promise = promise
        self._call = call
        self.begin = promise.begin

    def succeed(self, value: Any) -> bool:
        return self._promise.succeed(self._call.finish(value))

    def fail(self, error: BaseException) -> bool:
        return self._promise.fail(self._call.state.explain(error))


def wait(
    session: Session, state: CallState, work: Callable[[], Coroutine[Any, Any, T]], deadline: float
) -> T:
    try:
        return session.call(state.command, work, deadline)
    except CotalError as cause:
        error = state.explain(cause)
        if error is cause:
            raise
        raise error from cause


def manager_session(sessions: SessionManager, state: CallState) -> Session:
    """The session, unless its login is one that cannot reach the manager."""
    session = sessions.connected(state.deadline)
    if session.settings.connect_options.sentinel:
        message = (
            "calling the manager with a bearer is not supported, since Cotal uses a second login "
            "for it; use a static credential or an open mesh"
        )
        raise state.explain(not_executed("unimplemented", message))
    return session


def describe(
    sessions: SessionManager, service: str, instance: str | None, timeout: float | None
) -> PreparedCall[ServiceDescription]:
    values.check_endpoint(service)
    values.check_instance(instance)
    state = CallState(service, "describe", sessions.deadline(timeout))
    session = sessions.connected(state.deadline)
    work = partial(session.engine.services.describe, service, instance, state.deadline)
    return PreparedCall(session, state, work, partial(_description, service))


def _description(service: str, found: Any) -> ServiceDescription:
    commands = {command.name: command for command in found.commands}
    instance_id, epoch = found.responder
    return ServiceDescription(service, instance_id, epoch, commands, found.referenced, found.fields)


def invoke(
    sessions: SessionManager,
    service: str,
    command: str,
    args: object,
    target: Target | None,
    instance: str | None,
    timeout: float | None,
) -> PreparedCall[Any]:
    if target is not None and not isinstance(target, Target):
        raise TypeError(f"target must be a Target, not {type(target).__name__}")
    call = Invocation(
        values.check_endpoint(service),
        values.check_command(command),
        values.write_args(args, sessions.config.settings.converter),
        target,
        values.check_instance(instance),
    )
    state = CallState(service, command, sessions.deadline(timeout))
    if service == MANAGER:
        session = manager_session(sessions, state)
    else:
        session = sessions.connected(state.deadline)
    work = partial(session.engine.services.invoke, call, state)
    return PreparedCall(session, state, work, attrgetter("data"), len(call.args or ""))
