"""Calls to services, from a thread that waits or through a future."""

from __future__ import annotations

from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from functools import partial
from typing import Any, Generic, TypeVar

from cotal_sync._engine import Engine, stopped_error
from cotal_sync._rules.service_calls import CallState
from cotal_sync._runtime.futures import MAX_PENDING, Promise
from cotal_sync._session.manager import SessionManager
from cotal_sync._wire.services import values
from cotal_sync._wire.services.calls import Invocation
from cotal_sync._wire.services.values import MANAGER, Target, not_executed
from cotal_sync.errors import CotalError, CotalTimeoutError
from cotal_sync.values import ServiceDescription

T = TypeVar("T")


class ServiceCall(Generic[T]):
    """A call to ``wait`` for, or to ``start`` as a future. ``size`` is that of its arguments."""

    def __init__(
        self,
        sessions: SessionManager,
        state: CallState,
        work: Callable[[Engine], Coroutine[Any, Any, T]],
        size: int = 0,
    ) -> None:
        self.session = sessions.connected(state.deadline)
        has_bearer = self.session.settings.connect_options.sentinel
        if has_bearer and state.endpoint == MANAGER and state.command != "describe":
            message = (
                "calling the manager with a bearer is not supported, since Cotal uses a second "
                "login for it; use a static credential or an open mesh"
            )
            raise state.explain(not_executed("unimplemented", message))
        self.state = state
        self._work = partial(work, self.session.engine)
        self._size = size

    def wait(self, deadline: float | None = None) -> T:
        state = self.state
        try:
            return self.session.call(state.what, self._work, deadline or state.deadline)
        except CotalError as cause:
            error = state.explain(cause)
            if error is cause:
                raise
            raise error from cause

    def start(self) -> Future[T]:
        session = self.session
        state = self.state
        futures = session.workers.futures
        if not futures.wait_for_room(state.deadline, session.check_usable):
            state.waiting_for = f"room behind up to {MAX_PENDING} unsettled futures"
            raise state.explain(CotalTimeoutError(f"{state.what} timed out"))
        self._promise: Promise[T] = futures.add(self._size)
        state.begin = self._promise.begin
        if not session.post(session.engine.call, state.what, self._work, state.deadline, self):
            self._promise.fail(stopped_error())
        return self._promise.future

    # The call is its future's ``Outcome``, so it keeps the session alive until it has ended.

    def begin(self) -> bool:
        return self._promise.begin()

    def succeed(self, value: Any) -> bool:
        return self._promise.succeed(value)

    def fail(self, error: BaseException) -> bool:
        return self._promise.fail(self.state.explain(error))


def describe(
    sessions: SessionManager, service: str, instance: str | None, timeout: float | None
) -> ServiceCall[ServiceDescription]:
    call = Invocation(values.check_endpoint(service), "describe", instance=instance)
    values.check_instance(instance)
    state = CallState(service, "describe", sessions.deadline(timeout))

    async def work(engine: Engine) -> ServiceDescription:
        return ServiceDescription(service, *await engine.services.describe(call, state.deadline))

    return ServiceCall(sessions, state, work)


def invoke(
    sessions: SessionManager,
    service: str,
    command: str,
    args: object,
    target: Target | None,
    instance: str | None,
    timeout: float | None,
) -> ServiceCall[Any]:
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

    async def work(engine: Engine) -> Any:
        return (await engine.services.invoke(call, state)).data

    return ServiceCall(sessions, state, work, len(call.args or ""))
