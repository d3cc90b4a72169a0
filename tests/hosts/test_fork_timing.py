"""A fork at the moment when another thread holds a lock that the child will need."""

import faulthandler
import io
import json
import os
import socket
import ssl
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

import cotal_sync
from cotal_sync.testing._broker import free_port
from tests.support import MAX_WAIT, echo, postgres
from tests.support.forks import holds_in_a_child
from tests.support.tls import Certificates

pytestmark = pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")


@pytest.mark.parametrize("scheme", ["nats", "tls", "wss"])
def test_a_fork_would_wait_for_each_import_that_a_feature_makes(
    make_mesh, launch, cleanup, tmp_path, scheme
):
    certificates = Certificates(tmp_path, host="localhost")
    port = free_port()
    listener = {"host": "127.0.0.1", "port": port, "handshake_timeout": MAX_WAIT}
    config = {
        "nats": {},
        "tls": {"tls": certificates.config, "allow_non_tls": True},
        "wss": {"websocket": listener | {"tls": certificates.config}},
    }
    mesh = make_mesh(auth=scheme != "nats", config=config[scheme])
    mesh.agent("claude")
    mesh.service("billing", {"refund": lambda args: args["order"]})
    mesh.manager({})
    options = {"name": "web", "role": "scorer", "timeout": MAX_WAIT}
    options["servers"] = f"{scheme}://localhost:{port if scheme == 'wss' else mesh.port}"
    if mesh.auth:
        rights = {"read": ["general"], "post": ["general"]}
        rights |= {"capabilities": ["admin"], "services": {"billing": ["refund"]}}
        options["creds"] = os.fspath(mesh.mint(role="scorer", **rights))
    if scheme == "wss":
        options["store"] = cleanup.enter_context(postgres.new_database())

    program = launch(
        sys.executable,
        *("-m", "first_uses", json.dumps(options)),
        COTAL_LINK=mesh.link,
        SSL_CERT_FILE=certificates.authority,
    )
    report = json.loads(program.line())
    assert report["unguarded"] == []
    assert "cotal_sync._public" in report["guarded"]
    assert program.wait() == 0


def test_a_child_that_is_forked_as_the_store_first_opens_can_use_it(run, mesh, store_location):
    def script(link, store):
        mesh = cotal_sync.CotalEndpoint(link, name="web", store=store)
        loading = threading.Event()

        def slow_down_the_driver(event, args):
            if event == "import" and args[0] in ("sqlite3", "psycopg"):
                loading.set()
                time.sleep(0.5)

        def ask():
            print(mesh.conversation("claude").ask("q").text)

        sys.addaudithook(slow_down_the_driver)
        asker = threading.Thread(target=ask)
        asker.start()
        assert loading.wait(60)
        if (child := os.fork()) == 0:
            faulthandler.dump_traceback_later(20, exit=True)
            ask()
            mesh.stop()
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0
        asker.join()
        mesh.stop()

    mesh.agent("claude")
    assert run(script, store_location).finish(timeout=2 * MAX_WAIT) == ["answer to: q"] * 2


@pytest.mark.parametrize("step", ["create_default_context", "wrap_bio", "do_handshake", "read"])
@pytest.mark.parametrize("scheme", ["tls", "wss"])
def test_a_fork_waits_while_the_loop_is_in_openssl(make_mesh, tmp_path, monkeypatch, scheme, step):
    certificates = Certificates(tmp_path)
    monkeypatch.setenv("SSL_CERT_FILE", str(certificates.authority))
    port = free_port()
    listener = {"host": "127.0.0.1", "port": port, "tls": certificates.config}
    mesh = make_mesh(
        config={"tls": certificates.config, "allow_non_tls": True, "websocket": listener}
    )
    owner = {"create_default_context": ssl, "wrap_bio": ssl.SSLContext}.get(step, ssl.SSLObject)
    url = f"{scheme}://127.0.0.1:{port if scheme == 'wss' else mesh.port}"
    assert_fork_waits(monkeypatch, owner, step, lambda: mesh.connect("web", servers=url))


def test_a_fork_waits_while_a_name_is_looked_up(mesh, monkeypatch):
    connect = partial(mesh.connect, "web", servers=f"nats://localhost:{mesh.port}")
    assert_fork_waits(monkeypatch, socket, "getaddrinfo", connect)


def assert_fork_waits(monkeypatch, owner, name, action):
    """Slow down the first call of a function that an action makes, and fork meanwhile."""
    function = getattr(owner, name)
    began = threading.Event()
    ended = threading.Event()

    def slowly(*args, **options):
        if not began.is_set():
            began.set()
            time.sleep(0.2)
            ended.set()
        return function(*args, **options)

    monkeypatch.setattr(owner, name, slowly)
    # On a busy machine, the block could otherwise outlast the wait for it.
    monkeypatch.setattr("cotal_sync._runtime.eventloop.BRIEFLY", MAX_WAIT)
    with ThreadPoolExecutor(1) as pool:
        acting = pool.submit(action)
        assert began.wait(MAX_WAIT)
        assert holds_in_a_child(ended.is_set)
        acting.result()


def test_a_child_that_is_killed_as_it_draws_a_bar_holds_up_no_other_bar(run, mesh):
    def script(link):
        mesh = cotal_sync.connect(link, name="parent")
        sys.stderr = io.StringIO()
        mesh.map_role("scorer", ["first"], progress=True)
        if (child := os.fork()) == 0:
            sys.stderr.write = lambda text: os._exit(0)
            mesh.map_role("scorer", ["child"], progress=True)
            os._exit(1)
        assert os.waitpid(child, 0)[1] == 0
        print(mesh.map_role("scorer", ["last"], progress=True)[0].text)
        sys.stderr = sys.__stderr__
        mesh.stop()

    worker = mesh.endpoint("worker", role="scorer")
    worker.on_task(echo)
    worker.start()
    assert run(script).finish() == ["last"]
