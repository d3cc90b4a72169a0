"""Starting, finding and stopping agents through the manager."""

from __future__ import annotations

import math
from collections.abc import Callable, Coroutine, Mapping
from functools import partial
from typing import Any, TypeVar, get_args

from typing_extensions import Self

from cotal_sync._arguments import check_flag, deadline_after
from cotal_sync._notebook import markup
from cotal_sync._rules.service_calls import CallState
from cotal_sync._session.live_views import turn_access
from cotal_sync._session.manager import SessionManager
from cotal_sync._session.services import manager_session, wait
from cotal_sync._session.session import Session
from cotal_sync._wire import names
from cotal_sync._wire.envelopes import route_to
from cotal_sync._wire.services import manager, values
from cotal_sync._wire.services.values import MANAGER, AgentInfo, Target
from cotal_sync.conversation import Conversation
from cotal_sync.errors import CotalError, CotalWarning, ServiceError
from cotal_sync.types import DespawnMode
from cotal_sync.values import AgentList, Reply

T = TypeVar("T")

#: The manager's usual 30 s for an agent to join, and 10 s for its report to arrive.
SPAWN_TIMEOUT = 40.0


class SpawnedAgent:
    """An agent that ``spawn()`` started. Leaving a ``with`` block despawns it."""

    def __init__(
        self,
        sessions: SessionManager,
        goal_id: str,
        info: AgentInfo,
        host: str | None,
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
        state = CallState(MANAGER, "despawn", self._sessions.deadline(timeout))
        if self._despawned:
            return
        session = manager_session(self._sessions, state)
        try:
            _despawn(session, self._info, self._host, "owner", graceful, state)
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
    session = manager_session(sessions, state)
    # By default the manager's own window sets the end, so only the loop can know it.
    extend = timeout is None
    work = partial(session.engine.manager.spawn, args, state, extend=extend)
    hosted = _await_spawn(session, state, work, math.inf if extend else state.deadline)
    return SpawnedAgent(sessions, state.goal_id, *hosted)


def resume_spawn(sessions: SessionManager, goal_id: str, timeout: float | None) -> SpawnedAgent:
    state = CallState(MANAGER, "spawn", deadline_after(timeout, SPAWN_TIMEOUT))
    state.goal_id = values.check_goal_id(goal_id)
    state.may_have_run = True
    session = manager_session(sessions, state)
    hosted = _await_spawn(
        session, state, partial(session.engine.manager.resume, state), state.deadline
    )
    return SpawnedAgent(sessions, goal_id, *hosted)


def _await_spawn(
    session: Session, state: CallState, work: Callable[[], Coroutine[Any, Any, T]], deadline: float
) -> T:
    try:
        return wait(session, state, work, deadline)
    except CotalError:
        raise
    except BaseException as interruption:
        goal_id = None if state.withdraw() else state.goal_id
        interruption.goal_id = goal_id  # type: ignore[attr-defined]
        if goal_id:
            # Nobody catches Ctrl-C in a notebook, so the id must also be shown.
            message = f"the wait for a spawn was interrupted; {state.resume_advice()}"
            warning = CotalWarning(message, code="spawn-interrupted", goal_id=goal_id)
            session.post(session.emit, "warning", warning)
        raise


def list_agents(sessions: SessionManager, instance: str | None, timeout: float | None) -> AgentList:
    values.check_instance(instance)
    state = CallState(MANAGER, "ps", sessions.deadline(timeout))
    session = manager_session(sessions, state)
    work = partial(session.engine.manager.list_agents, instance, state)
    agents = wait(session, state, work, state.deadline)
    return AgentList(tuple(sorted(agents, key=lambda agent: agent.name.casefold())))


def inspect_agent(sessions: SessionManager, name: str, timeout: float | None) -> AgentInfo:
    agent, _ = _inspect(sessions, names.check_name(name), sessions.deadline(timeout))
    return agent


def _inspect(sessions: SessionManager, name: str, deadline: float) -> tuple[AgentInfo, str | None]:
    state = CallState(MANAGER, "inspect", deadline)
    session = manager_session(sessions, state)
    return wait(session, state, partial(session.engine.manager.inspect, name, state), deadline)


def despawn(
    sessions: SessionManager, name: str, graceful: bool, mode: DespawnMode, timeout: float | None
) -> None:
    names.check_name(name)
    check_flag(graceful, "graceful")
    names.check_choice(mode, "mode", get_args(DespawnMode))
    state = CallState(MANAGER, "despawn", sessions.deadline(timeout))
    try:
        agent, host = _inspect(sessions, name, state.deadline)
    except ServiceError as error:
        error.outcome = "not-executed"  # The lookup failed, so no despawn was sent.
        raise
    _despawn(manager_session(sessions, state), agent, host, mode, graceful, state)


def _despawn(
    session: Session,
    agent: AgentInfo,
    host: str | None,
    mode: DespawnMode,
    graceful: bool,
    state: CallState,
) -> None:
    target = Target(mode, agent.id, agent.lifecycle_uid)
    work = partial(session.engine.manager.despawn, target, host, graceful, state)
    wait(session, state, work, state.deadline)
