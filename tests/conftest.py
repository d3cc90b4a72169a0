import contextlib
import gc
import logging
import os
import zlib
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import HealthCheck, settings

from cotal_sync.testing import LocalMesh
from tests.support import postgres
from tests.support.cluster import Cluster
from tests.support.proxy import Proxy
from tests.support.wire import Wire

settings.register_profile(
    "quick",
    derandomize=True,
    max_examples=100,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.register_profile(
    "long", settings.get_profile("quick"), derandomize=False, max_examples=20_000
)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "quick"))


def pytest_collection_modifyitems(config, items):
    """Order a parallel run so that no core is left idle. A file's tests keep their own order.

    The files are mixed, so that tests which wait run beside tests which compute. A test with a
    timeout of its own is a long one, and goes in the first half, so that it does not end last.
    """

    def position(item):
        anywhere = zlib.crc32(item.nodeid.partition("::")[0].encode())
        return anywhere // 2 if item.get_closest_marker("timeout") else anywhere

    if hasattr(config, "workerinput"):
        items.sort(key=position)


def pytest_collection_finish():
    """Spare the garbage collector all that is imported: a full pass would stall every thread."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def no_internal_errors(caplog):
    """A failure on the loop thread reaches no caller, so look for it in the log."""
    yield
    records = caplog.get_records("call") + caplog.get_records("teardown")
    assert not [
        record.getMessage()
        for record in records
        if record.levelno >= logging.ERROR
        and (record.threadName == "cotal-loop" or record.name == "asyncio")
    ]


@pytest.fixture(autouse=True)
def no_real_store(tmp_path_factory, monkeypatch):
    """No test, and no process that it starts, may find the developer's own store."""
    folder = tmp_path_factory.getbasetemp() / f"state-{os.urandom(6).hex()}"
    monkeypatch.setenv("XDG_STATE_HOME", str(folder))
    monkeypatch.delenv("COTAL_SYNC_STORE", raising=False)


@pytest.fixture(params=["sqlite", "postgres"])
def store_location(request, tmp_path):
    """A value for ``store=``, once for each database."""
    if request.param == "sqlite":
        yield str(tmp_path / "state" / "store.db")
    else:
        with postgres.new_database() as url:
            yield url


@pytest.fixture(autouse=True)
def no_real_home(monkeypatch, tmp_path_factory):
    """No test may find a mesh that the developer is running."""
    monkeypatch.setenv("COTAL_HOME", str(tmp_path_factory.getbasetemp() / "no-cotal-home"))


@pytest.fixture
def cleanup():
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture
def make_mesh(cleanup):
    return lambda **options: cleanup.enter_context(LocalMesh(**options))


@pytest.fixture
def make_wire(cleanup):
    def make(mesh, **options):
        wire = Wire(mesh, **options)
        closer = cleanup.enter_context(contextlib.ExitStack())
        closer.callback(wire.close)
        if isinstance(mesh, Cluster):
            mesh.before_stop.push(closer)
        return wire

    return make


@pytest.fixture
def make_proxy(cleanup):
    return lambda mesh: cleanup.enter_context(contextlib.closing(Proxy(mesh.port)))


@pytest.fixture
def mesh(request, make_mesh):
    """An open mesh, unless the test has ``@pytest.mark.mesh(...)`` or ``on_both_meshes``."""
    options = {}
    for marker in reversed(list(request.node.iter_markers("mesh"))):
        options |= marker.kwargs
    if hasattr(request, "param"):
        options["auth"] = request.param == "auth"
    mesh = make_mesh(**options)
    yield mesh
    if not request.node.get_closest_marker("violates_permissions"):
        assert mesh.permission_violations() == []


@pytest.fixture
def wire(mesh, make_wire):
    return make_wire(mesh)


@pytest.fixture
def proxy(mesh, make_proxy):
    return make_proxy(mesh)


@pytest.fixture
def quick_misses(monkeypatch):
    """A new endpoint listens for seconds before it calls a name unknown. This shortens that."""
    monkeypatch.setattr("cotal_sync._engine.presence.resolver._RETURN_TIME", 0.1)


@pytest.fixture
def background():
    """Starts a call on another thread, and gives its future."""
    with ThreadPoolExecutor(1) as pool:
        yield pool.submit
