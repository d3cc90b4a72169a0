"""The plugin as users meet it: through its entry point, in a pytest of their own."""

import os
import shutil
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

EXAMPLE = Path(__file__).parents[2] / "docs" / "examples" / "test_triage.py"

THEIR_TESTS = """
import os, pathlib, threading, time
import pytest
import cotal_sync
from cotal_sync.testing import LocalMesh

def broken(dm):
    raise KeyError("the handler's own")

def provoke(link):
    bob, raised = cotal_sync.connect(link, name="bob"), threading.Event()
    bob.on("error", lambda _: raised.set())
    bob.on_dm(broken)
    cotal_sync.CotalEndpoint(link, name="alice").unicast("bob", "hi")
    assert raised.wait(30)
    return bob

@pytest.mark.parametrize("turn", range(3))
def test_fresh(cotal_mesh, turn):
    alice = cotal_sync.CotalEndpoint.from_env(name="alice").start()
    assert "COTAL_CREDS" not in os.environ
    assert [peer.card.name for peer in cotal_mesh.endpoint("b").roster()] == ["alice"]
    assert alice.multicast("general", "hi").seq == 1
    pathlib.Path(f"{cotal_mesh.space}.space").touch()

def test_own_endpoint(cotal_mesh):
    provoke(cotal_mesh.link)

def test_with_symptom(cotal_mesh):
    provoke(cotal_mesh.link)
    raise TimeoutError("the symptom")

def test_scripted_assertion(cotal_mesh):
    bob, raised = cotal_mesh.peer("bob", lambda dm: pytest.fail("unexpected")), threading.Event()
    bob.endpoint.on("error", lambda _: raised.set())
    cotal_mesh.connect("alice").unicast("bob", "hi")
    assert raised.wait(30)

def test_still_running(cotal_mesh):
    def late(dm):
        while bob.endpoint.health()["state"] == "connected":
            time.sleep(0.01)
        broken(dm)
    bob = cotal_mesh.peer("bob", late)
    cotal_mesh.connect("alice").unicast("bob", "hi")
    bob.wait()

@pytest.mark.cotal_mesh(allow_handler_errors=True)
def test_allowed(cotal_mesh):
    provoke(cotal_mesh.link)

def test_another_mesh(cotal_mesh):
    with LocalMesh() as other:
        with cotal_sync.connect(other.link, name="bob") as bob:
            raised = threading.Event()
            bob.on("error", lambda _: raised.set())
            bob.on_dm(broken, max_attempts=1)
            other.connect("alice").unicast("bob", "hi")
            assert raised.wait(30)

@pytest.fixture
def afterwards():
    endpoints = []
    yield endpoints
    assert [endpoint.health()["state"] for endpoint in endpoints] == ["stopped"]
    assert os.environ["COTAL_CREDS"] == "real.creds" and "COTAL_LINK" not in os.environ

def test_forgotten_endpoint(afterwards, cotal_mesh):
    afterwards.append(cotal_sync.connect(cotal_mesh.link, name="forgotten"))

@pytest.mark.cotal_mesh(auth=True)
def test_auth(cotal_mesh):
    with pytest.raises(cotal_sync.AuthenticationError):
        cotal_sync.connect(cotal_mesh.link, name="stranger")
"""


def run_pytest(folder, *arguments, **variables):
    """Each test's name, with the text of its failures and errors by kind."""
    clean = {k: v for k, v in os.environ.items() if not k.startswith(("PYTEST_", "COTAL_"))}
    command = [sys.executable, "-m", "pytest", "--strict-markers", "--junitxml=out.xml"]
    command += ["-p", "no:hypothesispytest", *arguments]
    done = subprocess.run(
        command, cwd=folder, env=clean | variables, capture_output=True, text=True, timeout=170
    )
    assert done.returncode in (0, 1), done.stdout + done.stderr
    results = {}
    for case in ElementTree.parse(folder / "out.xml").iter("testcase"):
        results.setdefault(case.get("name"), {}).update({bad.tag: bad.text for bad in case})
    return results


def test_under_xdist_each_test_has_its_own_mesh_and_a_handlers_exception_fails_it(tmp_path):
    (tmp_path / "test_theirs.py").write_text(THEIR_TESTS)
    shutil.copy(EXAMPLE, tmp_path)
    results = run_pytest(tmp_path, "-n", "2", COTAL_CREDS="real.creds")

    assert len(results) == 13
    assert len(list(tmp_path.glob("*.space"))) == 3
    assert {name: list(bad) for name, bad in results.items() if bad} == {
        "test_own_endpoint": ["failure"],
        "test_with_symptom": ["failure"],
        "test_scripted_assertion": ["failure"],
        "test_still_running": ["error"],
    }, results
    report = results["test_own_endpoint"]["failure"]
    assert "a handler raised KeyError" in report and "in broken" in report
    both = results["test_with_symptom"]["failure"]
    assert "the handler's own" in both and "the symptom" in both
    assert "unexpected" in results["test_scripted_assertion"]["failure"]
    assert "the handler's own" in results["test_still_running"]["error"]


def test_where_it_is_unused_it_imports_nothing_and_hooks_no_test(tmp_path):
    (tmp_path / "test_theirs.py").write_text("""
import sys

def test_cost(pytestconfig):
    assert sorted(name for name in sys.modules if name.startswith("cotal_sync")) == [
        "cotal_sync", "cotal_sync._runtime", "cotal_sync._runtime.fork_gate",
        "cotal_sync.testing", "cotal_sync.testing.plugin"
    ]
    assert not {"nats", "nacl", "cattrs", "yaml"} & sys.modules.keys()
    plugins = pytestconfig.pluginmanager
    hooks = plugins.get_hookcallers(plugins.get_plugin("cotal_sync"))
    assert [hook.name for hook in hooks] == ["pytest_configure"]
""")
    assert run_pytest(tmp_path) == {"test_cost": {}}


def test_pytests_rewriting_of_a_plugins_package_adds_no_public_name(tmp_path):
    # pytest does this by itself for a package that was installed from a wheel.
    (tmp_path / "conftest.py").write_text(
        "import pytest\npytest.register_assert_rewrite('cotal_sync._public')"
    )
    (tmp_path / "test_names.py").write_text(
        "import cotal_sync\ndef test_names(): assert all(map(str.isidentifier, cotal_sync.__all__))"
    )
    assert run_pytest(tmp_path) == {"test_names": {}}
