"""A store that cannot be used gives a clear error, and costs no message."""

import contextlib
import json
import sqlite3
import subprocess
import sys
import tempfile
from pathlib import Path
from urllib.parse import urlsplit

import pytest

import cotal_sync
from tests.faults.relay import Relay
from tests.store.own_postgres import own_postgres
from tests.support import MAX_WAIT, Seen, echo, eventually, listen, numbers, on_both_meshes
from tests.support.messaging import lasting, send_all
from tests.support.postgres import new_database


def damage(path):
    path.parent.mkdir()
    path.write_bytes(b"not a database " * 100)
    return "not a database", path.unlink


def put_inside_a_file(path):
    path.parent.write_text("")
    return "exists|Not a directory", path.parent.unlink


def make_newer(path):
    path.parent.mkdir()
    with sqlite3.connect(path) as connection:
        connection.executescript(
            "CREATE TABLE cotal_schema (version); INSERT INTO cotal_schema VALUES (99)"
        )
    connection.close()
    return "newer cotal-sync", path.unlink


@pytest.mark.parametrize("fault", [damage, put_inside_a_file, make_newer])
def test_a_store_that_cannot_be_used_says_so_and_costs_no_message(mesh, tmp_path, fault):
    path = tmp_path / "state" / "store.db"
    complaint, mend = fault(path)
    check_store_failure(mesh, path, complaint, mend)


def test_a_stopped_postgres_says_so_and_costs_no_message(mesh):
    with own_postgres() as server:
        assert mesh.endpoint("web", store=server.url).failed() == []
        server.stop()
        check_store_failure(mesh, server.url, "PostgreSQL store", server.start)


def test_a_frozen_postgres_is_given_up_on_and_costs_no_reply(mesh, cleanup):
    """The relay stands in for a suspended server: TCP goes on working, and nothing answers."""
    url = cleanup.enter_context(new_database())
    port = urlsplit(url).port
    relay = cleanup.enter_context(contextlib.closing(Relay(port)))
    web = mesh.endpoint("web", store=url.replace(f":{port}/", f":{urlsplit(relay.url).port}/"))
    mesh.connect("bob").on_dm(echo)
    turn = web.conversation("bob").send("?")
    relay.stall()
    with pytest.raises(cotal_sync.StoreError, match=r"(in time|timeout).*store="):
        turn.result(1)
    assert not web.health()["ok"]
    relay.mend()
    assert turn.result(MAX_WAIT).text == "?"


# A user without privileges may not be able to read the code, so the asker loads that first. It
# reads no turn until then, because that starts a follower, which would store the reply.
READ_ONLY_ASKER = """
import json, os, sys, cotal_sync
web = cotal_sync.CotalEndpoint(sys.argv[1], **json.loads(sys.argv[2]))
web.health(connect=True)
if os.getuid() == 0:
    os.setuid(65534)
turn = web.conversation("bob", id="1").turns[-1]  # One read, before the follower's write fails.
for call in (lambda: web.conversation("bob").send("?"), lambda: turn.result(2)):
    try:
        call()
    except cotal_sync.StoreError as error:
        print(error)
assert not web.health()["ok"]
web.stop()
"""


@on_both_meshes
@pytest.mark.parametrize("has_journal", [False, True])
def test_a_read_only_folder_says_so_and_costs_no_reply(mesh, cleanup, has_journal):
    # Unlike pytest's folders, one here can be reached by another user.
    folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory(dir="/tmp")))
    options = {"name": "web", "store": str(folder / "store.db")}
    if mesh.auth:
        options["creds"] = str(mesh.mint().path)
    bob, web = mesh.connect("bob"), mesh.endpoint(**options)
    web.conversation("bob", id="1").send("?")
    web.stop()
    bob.receive(MAX_WAIT).reply("kept")

    if has_journal:  # As when the folder is made read-only during a transaction.
        (folder / "store.db-journal").touch()
    for file in folder.iterdir():
        file.chmod(0o666)
    folder.chmod(0o555)
    command = [sys.executable, "-c", READ_ONLY_ASKER, mesh.link, json.dumps(options)]
    errors = subprocess.check_output(command, text=True, timeout=MAX_WAIT).splitlines()
    folder.chmod(0o700)
    cause = f"this user may not both read and write {str(folder)!r}"
    assert [cause in error and "store=" in error for error in errors] == [True, True], errors
    (turn,) = mesh.endpoint(**options).conversation("bob", id="1").turns
    assert turn.result(MAX_WAIT).text == "kept"


def check_store_failure(mesh, store, complaint, mend):
    bob, web = mesh.connect("bob"), mesh.connect("web", store=store, **lasting(mesh))
    bob.on_dm(echo)
    warnings = listen(web, "warning")
    with pytest.raises(cotal_sync.StoreError, match=f"({complaint}).*store="):
        web.conversation("bob").send("?", timeout=1)
    report = web.health()
    assert "store=" in " ".join(report["problems"]) and not report["ready"]
    assert web.ask("bob", "needs no store").text == "needs no store"

    send_all(bob, web.id, numbers(1200))
    ask = web.futures.ask("bob", "behind them")
    warnings.wait_for_code("store-failed")
    mend()
    assert ask.result(2 * MAX_WAIT).text == "behind them"
    handled = web.on_dm(Seen())
    eventually(lambda: set(handled.texts) == set(numbers(1200)), 2 * MAX_WAIT)
    eventually(lambda: web.health()["ok"])


def test_a_full_disk_says_so_and_costs_no_message(mesh, tmp_path):
    bob, web = mesh.connect("bob"), mesh.connect("web", store=tmp_path / "store.db")
    chat = web.conversation("bob")
    turn = chat.send("?")
    store = web._sessions.running().store

    def limit_pages(count):
        """SQLite gives the same error at this limit as when the disk is full."""
        store.write(lambda tx: tx.execute(f"PRAGMA max_page_count = {count}"))

    limit_pages(1)
    bob.receive(MAX_WAIT).reply("x" * 100_000)
    with pytest.raises(cotal_sync.StoreError, match="disk is full"):
        turn.result(2)
    assert not web.health()["ok"]
    limit_pages(10**6)
    assert len(turn.result(MAX_WAIT).text) == 100_000
