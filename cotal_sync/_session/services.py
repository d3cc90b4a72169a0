"""Calls to services and to the manager, from a thread that waits or through a future."""

from __future__ import annotations

import math
from collections.abc import Callable, Coroutine, Mapping
from concurrent.futures import Future
from functools import partial
from typing import Any, Generic, TypeVar, get_args

from typing_extensions import Self

from cotal_sync._arguments import check_flag, deadline_after
from cotal_sync._engine import Engine, stopped_error
from cotal_sync._notebook import markup
from cotal_sync._rules.service_calls import CallState
from cotal_sync._runtime.futures import MAX_PENDING, Promise
from cotal_sync._session.live_views import turn_access
from cotal_sync._session.manager import SessionManager
from cotal_sync._wire import names
from cotal_sync._wire.envelopes import route_to
from cotal_sync._wire.services import manager, values
from cotal_sync._wire.services.calls import Invocation
from cotal_sync._wire.services.values import MANAGER, AgentInfo, Target, not_executed
from cotal_sync.conversation import Conversation
from cotal_sync.errors import CotalError, CotalTimeoutError, CotalWarning, ServiceError
from cotal_sync.types import DespawnMode
from cotal_sync.values import AgentList, Reply, ServiceDescription

T = TypeVar("T")
#: An agent, and the manager instance that runs it if that is known.
_Hosted = tuple[AgentInfo, str | None]

#: The manager's usual 30 s for an agent to join, and 10 s for its report to arrive.
SPAWN_TIMEOUT = 40.0


class ServiceCall(Generic[T]):
    """A call to ``wait`` for, or to ``start`` as a future. ``size`` is its arguments' length."""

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
    values.check_endpoint(service)
    call = Invocation(service, "describe", instance=values.check_instance(instance))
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


class SpawnedAgent:
    """An agent that ``spawn()`` started. Leaving a ``with`` block despawns it."""

    def __init__(
        self, sessions: SessionManager, goal_id: str, info: AgentInfo, host: str | None
    ) -> None:
        self._sessions = sessions
        self._goal_id = goal_id
        self._info = info
        self._host = host
        self._despawned = False

    @property
    def name(self) -> str:
        """Its name on the mesh. Unless one was given, it may be numbered, as in ``reviewer_2``."""
        return self._info.name

    @property
    def id(self) -> str:
        """Its address: ``<owner>.<actor>``."""
        return self._info.id

    @property
    def goal_id(self) -> str:
        """The id of the spawn that started it."""
        return self._goal_id

    @property
    def info(self) -> AgentInfo:
        """What the manager said of it when it had started."""
        return self._info

    def conversation(
        self,
        *,
        id: str | None = None,
        until: Callable[[Reply], object] | None = None,
        marks: bool = True,
    ) -> Conversation:
        """Begin or resume a conversation with this agent, whoever else takes its name.

        Args:
            id: As for ``CotalEndpoint.conversation``.
            until: The same.
            marks: The same.

        Returns:
            The conversation.
        """
        return Conversation(turn_access(self._sessions), route_to("dm", self.id), id, until, marks)

    def despawn(self, *, graceful: bool = True, timeout: float | None = None) -> None:
        """Stop this agent, and never a later one of the same name. It may be gone already.

        Args:
            graceful: Whether it gets time to shut down.
            timeout: Seconds for the whole call. The default is the endpoint's ``timeout`` option.

        Raises:
            ServiceError: The manager refused, or did not answer.
        """
        check_flag(graceful, "graceful")
        deadline = self._sessions.deadline(timeout)
        if self._despawned:
            return
        try:
            _despawn(self._sessions, self._info, self._host, "owner", graceful, deadline)
        except ServiceError as error:
            if not manager.proves_gone(error, self._host):
                raise
        self._despawned = True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.despawn()

    def __repr__(self) -> str:
        despawned = ", despawned" if self._despawned else ""
        return f"<SpawnedAgent {names.quoted(self.name)} {self.id}{despawned}>"

    def _repr_html_(self) -> str:
        info = self._info
        facts = {"id": info.id, "role": info.role, "harness": info.harness}
        return markup.facts(info.name, facts | {"despawned": self._despawned})


def spawn(
    sessions: SessionManager,
    persona: str,
    given: Mapping[str, str | None],
    options: Mapping[str, Any] | None,
    timeout: float | None,
) -> SpawnedAgent:
    """Start an agent. ``given`` holds the keyword arguments, under the user's names for them."""
    args = manager.spawn_args(persona, given, options)
    state = CallState(MANAGER, "spawn", deadline_after(timeout, SPAWN_TIMEOUT))
    state.goal_id = values.mint_id()
    # With no timeout the manager says how long to wait, so only the loop can know the deadline.
    extend = timeout is None
    call = ServiceCall(sessions, state, lambda engine: engine.manager.spawn(args, state, extend))
    return SpawnedAgent(sessions, state.goal_id, *_await_spawn(call, math.inf if extend else None))


def resume_spawn(sessions: SessionManager, goal_id: str, timeout: float | None) -> SpawnedAgent:
    state = CallState(MANAGER, "spawn", deadline_after(timeout, SPAWN_TIMEOUT))
    state.goal_id = values.check_goal_id(goal_id)
    state.may_have_run = True
    call = ServiceCall(sessions, state, lambda engine: engine.manager.resume(state))
    return SpawnedAgent(sessions, goal_id, *_await_spawn(call, None))


def _await_spawn(call: ServiceCall[_Hosted], deadline: float | None) -> _Hosted:
    """Wait for a spawn. If Ctrl-C ends the wait, tell the user how to resume it."""
    state = call.state
    try:
        return call.wait(deadline)
    except CotalError:
        raise
    except BaseException as interruption:
        goal_id = None if state.withdraw() else state.goal_id
        interruption.goal_id = goal_id  # type: ignore[attr-defined]
        if goal_id:
            # Nobody catches Ctrl-C in a notebook, so the id must also be shown.
            message = f"the wait for a spawn was interrupted; {state.resume_advice()}"
            warning = CotalWarning(message, code="spawn-interrupted", goal_id=goal_id)
            call.session.post(call.session.emit, "warning", warning)
        raise


def list_agents(sessions: SessionManager, instance: str | None, timeout: float | None) -> AgentList:
    values.check_instance(instance)
    state = CallState(MANAGER, "ps", sessions.deadline(timeout))
    call = ServiceCall(sessions, state, lambda engine: engine.manager.list_agents(instance, state))
    return AgentList(tuple(sorted(call.wait(), key=lambda agent: agent.name.casefold())))


def inspect_agent(sessions: SessionManager, name: str, timeout: float | None) -> AgentInfo:
    agent, _ = _inspect(sessions, names.check_name(name), sessions.deadline(timeout))
    return agent


def _inspect(sessions: SessionManager, name: str, deadline: float) -> _Hosted:
    state = CallState(MANAGER, "inspect", deadline)
    return ServiceCall(sessions, state, lambda engine: engine.manager.inspect(name, state)).wait()


def despawn(
    sessions: SessionManager, name: str, graceful: bool, mode: DespawnMode, timeout: float | None
) -> None:
    names.check_name(name)
    check_flag(graceful, "graceful")
    names.check_choice(mode, "mode", get_args(DespawnMode))
    deadline = sessions.deadline(timeout)
    try:
        agent, host = _inspect(sessions, name, deadline)
    except ServiceError as error:
        error.outcome = "not-executed"  # The lookup failed, so no despawn was sent.
        raise
    _despawn(sessions, agent, host, mode, graceful, deadline)


def _despawn(
    sessions: SessionManager,
    agent: AgentInfo,
    host: str | None,
    mode: DespawnMode,
    graceful: bool,
    deadline: float,
) -> None:
    target = Target(mode, agent.id, agent.lifecycle_uid)
    state = CallState(MANAGER, "despawn", deadline)
    call = ServiceCall(
        sessions, state, lambda engine: engine.manager.despawn(target, host, graceful, state)
    )
    call.wait()
