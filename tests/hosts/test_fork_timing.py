"""A fork at the moment when another thread holds a lock that the child will need."""

import faulthandler
import json
import os
import sys
import threading
import time

import pytest

import cotal_sync
from cotal_sync.testing._broker import free_port
from tests.support import PATIENCE, postgres
from tests.support.tls import Certificates


@pytest.mark.parametrize("scheme", ["nats", "tls", "wss"])
def test_no_fork_lands_within_an_import_that_a_feature_makes(
    make_mesh, launch, cleanup, tmp_path, scheme
):
    certificates = Certificates(tmp_path, host="localhost")
    port = free_port()
    listener = {"host": "127.0.0.1", "port": port, "handshake_timeout": PATIENCE}
    config = {
        "nats": {},
        "tls": {"tls": certificates.config, "allow_non_tls": True},
        "wss": {"websocket": listener | {"tls": certificates.config}},
    }
    mesh = make_mesh(auth=scheme != "nats", config=config[scheme])
    mesh.agent("claude")
    mesh.service("billing", {"refund": lambda args: args["order"]})
    mesh.manager({})
    options = {"name": "web", "role": "scorer", "timeout": PATIENCE}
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
    assert report["interrupted"] == []
    assert {"cotal_sync._public", "tqdm"} <= set(report["awaited"])
    assert program.wait() == 0 and "Exception ignored" not in program.stderr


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
    assert run(script, store_location).finish(timeout=2 * PATIENCE) == ["answer to: q"] * 2
