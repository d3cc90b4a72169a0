"""What the ``cotal_mesh`` fixture does around one test."""

from __future__ import annotations

import contextlib
import json
import os
import tempfile
import traceback
from collections.abc import Generator, Iterator
from pathlib import Path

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


class _EndpointTracker:
    """A pytest plugin for one test, which follows every endpoint in the test's space."""

    def __init__(self, space: str) -> None:
        self._space = space
        self._endpoints: list[CotalEndpoint] = []
        self._failure: BaseException | None = None
        self._reported = False

    def note_endpoint(self, endpoint: CotalEndpoint) -> None:
        # Reading endpoint.space could call the endpoint's credential source.
        if endpoint._sessions.config.settings.space.name == self._space:
            self._endpoints.append(endpoint)

    def note_failure(self, space: str, error: BaseException) -> None:
        # Only the first failure counts, since the handler is retried and will raise again.
        if space == self._space and self._failure is None:
            self._failure = error

    def stop_endpoints(self) -> None:
        """Stop the endpoints, or they would keep dialling a port that a later broker may get."""
        with contextlib.ExitStack() as stops:
            for endpoint in self._endpoints:
                stops.callback(endpoint.stop, _STOP_TIMEOUT)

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


@contextlib.contextmanager
def _redirecting(mesh: LocalMesh) -> Iterator[None]:
    """Move each endpoint whose code names no mesh to the test's mesh, and back afterwards."""

    def move(sessions: SessionManager, *, made_in_test: bool = True) -> None:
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

    with contextlib.ExitStack() as undo:
        for sessions in ambient.registered():
            move(sessions, made_in_test=False)
        ambient.observers.append(move)
        undo.callback(ambient.observers.remove, move)
        yield


def _config_for(mesh: LocalMesh, sessions: SessionManager, *, made_in_test: bool) -> Config:
    original = sessions.config
    login = sessions.known_login
    if login and login.credential:
        has_own_login = space_of(login.credential) == Space(mesh.space).token
    else:
        has_own_login = original.calls_out
    keep_credential = mesh.auth and made_in_test and has_own_login
    moved = original.for_mesh(mesh.link, keep_credential=keep_credential)
    if not made_in_test:
        moved.use_store(_store_of(mesh))
    if keep_credential:
        return moved
    role = login.identity.role if login else original.wanted.role
    moved.wanted = attrs.evolve(original.wanted, role=role)
    if mesh.auth:
        moved.wanted = IdentityOptions(role=role)
        moved.use_creds(mesh.mint(role=role, read=[">"], post=[">"]))
    return moved


def _store_of(mesh: LocalMesh) -> Path:
    return mesh._folder / "store.db"


def run_mesh(request: pytest.FixtureRequest) -> Iterator[LocalMesh]:
    options = {"space": f"test-{os.urandom(6).hex()}", "allow_handler_errors": False}
    for marker in reversed(list(request.node.iter_markers("cotal_mesh"))):
        if marker.args:
            raise TypeError("the cotal_mesh marker takes keywords only, such as auth=True")
        options |= marker.kwargs
    errors_allowed = options.pop("allow_handler_errors")
    tracker = _EndpointTracker(str(options["space"]))
    with contextlib.ExitStack() as stack:
        if not errors_allowed:
            failure_observers.append(tracker.note_failure)
            stack.callback(failure_observers.remove, tracker.note_failure)
        mesh = stack.enter_context(LocalMesh(**options))  # type: ignore[arg-type]
        stack.enter_context(_redirecting(mesh))
        stack.callback(tracker.stop_endpoints)
        endpoint_observers.append(tracker.note_endpoint)
        stack.callback(endpoint_observers.remove, tracker.note_endpoint)
        request.config.pluginmanager.register(tracker)
        stack.callback(request.config.pluginmanager.unregister, tracker)
        home = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="cotal-home-")))
        _point_environment_at(mesh, home, stack.enter_context(pytest.MonkeyPatch.context()))
        yield mesh
    # A handler that was still running when the test returned has finished by now.
    tracker.report()


def _point_environment_at(mesh: LocalMesh, home: Path, patch: pytest.MonkeyPatch) -> None:
    """Make this process and its children find the test's mesh, and never a real one."""
    for variable in [key for key in os.environ if key.startswith("COTAL_")]:
        patch.delenv(variable)
    patch.setenv("COTAL_LINK", mesh.link)
    patch.setenv("COTAL_SYNC_STORE", str(_store_of(mesh)))
    patch.setenv("COTAL_HOME", str(home))
    mode = "auth" if mesh.auth else "open"
    # Inside a project, discovery takes only a mesh whose root is that project. With auth we name
    # another root all the same, since discovery would use the real creds in the project's folder.
    root = (not mesh.auth and MeshFinder().project()) or str(home)
    record = {"space": mesh.space, "server": mesh.url, "root": root, "mode": mode}
    (home / "meshes").mkdir()
    (home / "meshes" / "space.json").write_text(json.dumps(record), encoding="utf-8")
    (home / "current-mesh").write_text(mesh.space, encoding="utf-8")
