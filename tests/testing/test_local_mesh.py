"""LocalMesh as a process: where it listens, what it keeps, and that nothing outlives it."""

import os
import signal
import subprocess
import sys
import threading

import psutil
import pytest

import cotal_sync
from cotal_sync import BrokerUnreachableError, CotalTimeoutError, UsageError
from cotal_sync.testing import LocalMesh, _broker, _mesh
from tests.support import eventually, on_both_meshes


def has_ended(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_each_listens_on_its_own_port_on_loopback_only(make_mesh):
    meshes = make_mesh(), make_mesh()
    assert meshes[0].port != meshes[1].port
    for mesh in meshes:
        sockets = psutil.Process(mesh.pid).net_connections()
        assert [s.laddr for s in sockets if s.status == "LISTEN"] == [("127.0.0.1", mesh.port)]


def test_a_port_that_is_taken_meanwhile_is_replaced(mesh, make_mesh, monkeypatch):
    ports = [mesh.port]
    monkeypatch.setattr(_mesh, "free_port", lambda: ports.pop() if ports else _broker.free_port())
    assert make_mesh().port != mesh.port and not ports


def test_no_port_is_handed_out_twice_by_one_xdist_worker_or_by_two():
    program = (
        "from cotal_sync.testing._broker import free_port\n"
        "print(*(free_port() for _ in range(300)))"
    )
    # The two split this worker's own ports, so their probes disturb no other test.
    ours = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0")[2:])
    workers = int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 1))
    env, ports = os.environ | {"PYTEST_XDIST_WORKER_COUNT": str(2 * workers)}, []
    for number in (ours, ours + workers):
        env["PYTEST_XDIST_WORKER"] = f"gw{number}"
        ports += subprocess.check_output([sys.executable, "-c", program], env=env).split()
    assert len(set(ports)) == 600


@on_both_meshes
def test_a_restart_keeps_the_port_and_the_store(mesh):
    alice, port, broker = mesh.connect("alice"), mesh.port, psutil.Process(mesh.pid)
    alice.multicast("general", "before")
    mesh.kill()
    assert mesh.pid is None and has_ended(broker)
    mesh.restart()
    mesh.restart()
    assert mesh.port == port
    assert [post.text for post in alice.channel_history("general", timeout=30)] == ["before"]


def test_a_frozen_broker_answers_once_it_thaws(mesh):
    alice = mesh.connect("alice")
    mesh.freeze()
    eventually(lambda: psutil.Process(mesh.pid).status() == psutil.STATUS_STOPPED)
    with pytest.raises(CotalTimeoutError):
        alice.list_channels(timeout=0.1)
    mesh.thaw()
    assert alice.multicast("general", "hi").seq == 1


def test_stop_leaves_no_process_thread_or_file(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    threads = set(threading.enumerate())
    with LocalMesh(auth=True) as mesh:
        alice = mesh.connect("alice", bearer=mesh.bearer())
        broker = psutil.Process(mesh.pid)
        supervisor = broker.parent()
        mesh.freeze()
    mesh.stop()
    assert has_ended(broker) and has_ended(supervisor)
    assert alice.health()["state"] == "stopped"
    assert list(tmp_path.iterdir()) == []
    eventually(lambda: set(threading.enumerate()) <= threads)
    with pytest.raises(UsageError, match="was stopped"):
        mesh.restart()


@pytest.mark.parametrize("ending", ["sigkill", "exit"])
def test_nothing_outlives_a_parent_that_never_calls_stop(ending, tmp_path, cleanup):
    script = (
        "from cotal_sync.testing import LocalMesh\n"
        "mesh = LocalMesh(); mesh.freeze(); print(mesh.pid, flush=True); input()"
    )
    pipes = dict.fromkeys(("stdin", "stdout"), subprocess.PIPE)
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    parent = cleanup.enter_context(
        subprocess.Popen([sys.executable, "-c", script], env=environment, text=True, **pipes)
    )
    cleanup.callback(parent.kill)
    broker = psutil.Process(int(parent.stdout.readline()))
    supervisor = broker.parent()
    assert list(tmp_path.iterdir())
    if ending == "sigkill":
        parent.kill()
    else:
        parent.communicate("\n")
    eventually(lambda: has_ended(broker) and has_ended(supervisor))
    assert list(tmp_path.iterdir()) == []


def test_terminating_the_supervisor_ends_the_broker_too(mesh):
    broker = psutil.Process(mesh.pid)
    broker.parent().send_signal(signal.SIGTERM)
    eventually(lambda: mesh.pid is None)
    assert has_ended(broker)


@pytest.mark.parametrize(
    "login", [{"token": 'a@b/c:$d"é #'}, {"user": "me:1", "password": "p@/\\$HOME'"}]
)
def test_the_link_carries_any_login_and_the_repr_does_not(make_mesh, login):
    mesh = make_mesh(space="my space", **login)
    mesh.set_channel("general", description="Talk")
    with cotal_sync.connect(mesh.link, name="alice") as alice:
        assert alice.space == "my space"
        assert alice.list_channels()[0].config.description == "Talk"
    assert repr(mesh) == f"<LocalMesh 'my space' at nats://127.0.0.1:{mesh.port}>"


def test_what_needs_auth_or_makes_no_sense_is_refused(mesh):
    for call in (mesh.mint, mesh.bearer, mesh.start_daemon, lambda: mesh.admin_creds):
        with pytest.raises(UsageError, match=r"auth=True"):
            call()
    with pytest.raises(ValueError, match="replayWindow"):
        mesh.set_channel("general", replay_window="soon")
    for options in ({"auth": True, "token": "t"}, {"user": "me"}, {"password": "p"}):
        with pytest.raises(ValueError, match="at most one"):
            LocalMesh(**options)


@pytest.mark.parametrize(
    ("options", "cause"),
    [({"server": "absent-server"}, "cannot run absent-server"), ({"config": {"x": 1}}, "unknown")],
)
def test_a_broker_that_cannot_start_says_why_and_leaves_nothing(
    options, cause, tmp_path, monkeypatch
):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    with pytest.raises(BrokerUnreachableError, match=cause):
        LocalMesh(**options)
    assert list(tmp_path.iterdir()) == []


def test_the_server_is_the_first_that_is_new_enough(tmp_path, monkeypatch):
    def install(folder, content):
        program = tmp_path / folder / "nats-server"
        program.parent.mkdir()
        program.write_text(content)
        program.chmod(0o755)
        return program

    def found(on_path, beside_python):
        monkeypatch.setenv("PATH", str(on_path.parent))
        monkeypatch.setattr("sysconfig.get_path", lambda _: str(beside_python.parent))
        monkeypatch.setattr("sys.executable", str(beside_python.with_name("python")))
        return _broker.find_server()

    old, new, extra = (
        install(version, f"#!/bin/sh\necho nats-server: v{version}\n")
        for version in ("2.9.10", "2.12.0", "2.15.1")
    )
    broken = install("broken", "\0")
    assert found(new, extra) == str(new)
    assert found(old, extra) == found(broken, extra) == str(extra)
    with pytest.raises(BrokerUnreachableError, match="install the 'server' extra"):
        found(old, broken)
