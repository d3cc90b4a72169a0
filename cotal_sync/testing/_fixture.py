"""What the ``cotal_mesh`` fixture does around one test."""

from __future__ import annotations

import json
import os
import traceback
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

import attrs
import pytest

from cotal_sync._config.config import Config
from cotal_sync._config.discovery import MeshFinder
from cotal_sync._config.sources import space_of
from cotal_sync._session import ambient
from cotal_sync._session.invoking import failure_observers
from cotal_sync._session.manager import SessionManager
from cotal_sync._wire.identity import IdentityOptions
from cotal_sync._wire.names import Space
from cotal_sync.endpoint import CotalEndpoint, endpoint_observers
from cotal_sync.testing._mesh import LocalMesh

_STOP_TIMEOUT = 2.0


class _FailureWatch:
    """A pytest plugin for one test, which fails the test if a handler in its space raises."""

    def __init__(self, space: str) -> None:
        self._space = space
        self._failure: BaseException | None = None
        self._reported = False

    def note_failure(self, space: str, error: BaseException) -> None:
        # Only the first failure counts, since the handler is retried and will raise again.
        if space == self._space and self._failure is None:
            self._failure = error

    def report(self) -> None:
        __tracebackhide__ = True
        if self._failure is not None and not self._reported:
            self._reported = True
            summary = traceback.format_exception_only(self._failure)[-1].strip()
            trace = "".join(traceback.format_exception(self._failure))
            pytest.fail(f"a handler raised {summary}\n\n{trace}", pytrace=False)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self) -> Generator[None, None, None]:
        try:
            yield
        except Exception:
            # What the test saw, such as an ask that got no answer, is likely just the symptom.
            self.report()
            raise
        self.report()


def _observe(observers: list[Any], observer: Callable[..., None], undo: ExitStack) -> None:
    observers.append(observer)
    undo.callback(observers.remove, observer)


def _move(mesh: LocalMesh, undo: ExitStack, sessions: SessionManager, made_in_test: bool) -> None:
    """Move an endpoint whose code names no mesh to the test's mesh, and back afterwards."""
    moved = _config_for(mesh, sessions, made_in_test=made_in_test)
    stopped = sessions.lifecycle.stop_requested
    was_peer = sessions.running_peer() is not None and not stopped
    row = sessions.own_row.state

    def switch(config: Config) -> None:
        sessions.stop(_STOP_TIMEOUT)
        sessions.reconfigure(config)
        sessions.own_row.state = row
        if stopped:
            sessions.stop(None)
        elif was_peer:
            sessions.start(None)

    # Restore even an endpoint that was made during the test. It may belong to a module that was
    # first imported there, and that later tests will use.
    undo.callback(switch, sessions.config)
    switch(moved)


def _config_for(mesh: LocalMesh, sessions: SessionManager, *, made_in_test: bool) -> Config:
    original = sessions.config
    login = sessions.logins.known
    if login and login.credential:
        has_own_login = space_of(login.credential) == Space(mesh.space).token
    else:
        has_own_login = original.calls_out
    keep_credential = mesh.auth and made_in_test and has_own_login
    moved = original.for_mesh(mesh.link, keep_credential=keep_credential)
    if not made_in_test:
        moved.use_store(mesh._store)
    if keep_credential:
        return moved
    role = login.identity.role if login else original.wanted.role
    moved.wanted = attrs.evolve(original.wanted, role=role)
    if mesh.auth:
        moved.wanted = IdentityOptions(role=role)
        moved.use_creds(mesh.mint(role=role, read=[">"], post=[">"]))
    return moved


def run_mesh(request: pytest.FixtureRequest) -> Iterator[LocalMesh]:
    options: dict[str, Any] = {"space": f"test-{os.urandom(6).hex()}"}
    for marker in reversed(list(request.node.iter_markers("cotal_mesh"))):
        if marker.args:
            raise TypeError("the cotal_mesh marker takes keywords only, such as auth=True")
        options |= marker.kwargs
    watch = _FailureWatch(options["space"])

    def stop_afterwards(endpoint: CotalEndpoint) -> None:
        # An endpoint left running would keep dialling a port that a later broker may get. Avoid
        # endpoint.space here, which could call the endpoint's credential source.
        if endpoint._sessions.config.settings.space.name == mesh.space:
            stops.callback(endpoint.stop, _STOP_TIMEOUT)

    with ExitStack() as stack:
        if not options.pop("allow_handler_errors", False):
            _observe(failure_observers, watch.note_failure, stack)
        mesh = stack.enter_context(LocalMesh(**options))
        moves = stack.enter_context(ExitStack())
        for sessions in ambient.registered():
            _move(mesh, moves, sessions, made_in_test=False)
        _observe(ambient.observers, partial(_move, mesh, moves, made_in_test=True), moves)
        stops = stack.enter_context(ExitStack())
        _observe(endpoint_observers, stop_afterwards, stack)
        request.config.pluginmanager.register(watch)
        stack.callback(request.config.pluginmanager.unregister, watch)
        _point_environment_at(mesh, stack.enter_context(pytest.MonkeyPatch.context()))
        yield mesh
    # A handler that was still running when the test returned has finished by now.
    watch.report()


def _point_environment_at(mesh: LocalMesh, patch: pytest.MonkeyPatch) -> None:
    """Make this process and its children find the test's mesh, and never a real one."""
    home = mesh._folder / "home"
    for variable in [key for key in os.environ if key.startswith("COTAL_")]:
        patch.delenv(variable)
    patch.setenv("COTAL_LINK", mesh.link)
    patch.setenv("COTAL_SYNC_STORE", str(mesh._store))
    patch.setenv("COTAL_HOME", str(home))
    mode = "auth" if mesh.auth else "open"
    # Inside a project, discovery takes only a mesh whose root is that project. With auth we name
    # another root all the same, since discovery would use the real creds in the project's folder.
    root = (not mesh.auth and MeshFinder().project()) or str(home)
    record = {"space": mesh.space, "server": mesh.url, "root": root, "mode": mode}
    (home / "meshes").mkdir(parents=True)
    (home / "meshes" / "space.json").write_text(json.dumps(record), encoding="utf-8")
    (home / "current-mesh").write_text(mesh.space, encoding="utf-8")
