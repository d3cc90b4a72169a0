"""The store itself, on both databases: its format, its failures, forks and kills."""

import multiprocessing
import os
import signal
import stat
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

import cotal_sync
from cotal_sync._store import schema
from cotal_sync._store.location import locate
from tests.store.support import count_in, increment, open_store
from tests.support import PATIENCE, eventually

pytestmark = pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
fork = multiprocessing.get_context("fork")


def test_nothing_is_created_until_a_transaction_and_then_for_the_owner_alone():
    store = open_store(None)
    path = Path(os.environ["XDG_STATE_HOME"], "cotal-sync", "store.db")
    assert not store.exists() and not path.parent.exists()
    store.write(increment)
    assert [stat.S_IMODE(p.stat().st_mode) for p in (path, path.parent)] == [0o600, 0o700]


def test_the_variable_names_the_store_and_the_option_wins(monkeypatch, tmp_path):
    monkeypatch.setenv("COTAL_SYNC_STORE", f"{tmp_path}/a.db\r\n")
    assert locate(None).address == f"{tmp_path}/a.db"
    assert locate(tmp_path / "b.db").address == f"{tmp_path}/b.db"


@pytest.mark.parametrize(
    ("store", "complaint"), [(5, "path or a URL"), (" ", "usable path"), ("mysql://h", "'mysql'")]
)
def test_a_bad_store_option_is_refused(store, complaint):
    with pytest.raises((TypeError, ValueError), match=complaint):
        cotal_sync.CotalEndpoint(name="a", store=store)


def test_scopes_are_apart_unless_they_share_an_alias(store_location):
    open_store(store_location, "old").write(increment)
    assert open_store(store_location, "other").read(count_in) == 0
    assert open_store(store_location, "new", "old").read(count_in) == 1
    assert open_store(store_location, "new").read(count_in) == 1


def test_memory_is_shared_within_a_process_and_not_with_its_children():
    alias = os.urandom(8).hex()
    open_store(":memory:", alias).write(increment)
    assert open_store(":memory:", alias).read(count_in) == 1
    child = fork.Process(target=lambda: os._exit(open_store(":memory:", alias).read(count_in)))
    child.start()
    child.join(PATIENCE)
    assert child.exitcode == 0


def test_many_processes_create_and_write_at_once_and_forks_come_at_any_moment(store_location):
    store = open_store(store_location)

    def add_ten():
        for _ in range(10):
            store.write(increment)

    with ThreadPoolExecutor(2) as pool:
        threads = [pool.submit(add_ten) for _ in range(2)]
        children = [fork.Process(target=add_ten) for _ in range(6)]
        for child in children:
            child.start()
            time.sleep(0.01)
        for child in children:
            child.join(2 * PATIENCE)
    assert [child.exitcode for child in children] + [t.result() for t in threads] == [0] * 6 + [
        None
    ] * 2
    assert store.read(count_in) == 80


def test_a_process_killed_in_a_transaction_leaves_no_change_and_no_lock(store_location):
    store = open_store(store_location)
    store.write(increment)

    def die(tx):
        increment(tx)
        os.kill(os.getpid(), signal.SIGKILL)

    child = fork.Process(target=store.write, args=[die])
    child.start()
    child.join(PATIENCE)
    store.write(increment)
    assert (child.exitcode, store.read(count_in)) == (-signal.SIGKILL, 2)


def test_a_newer_format_is_refused_and_left_as_it_is(store_location, monkeypatch):
    store = open_store(store_location)
    store.write(increment)
    with monkeypatch.context() as patch:
        patch.setattr(schema, "MIGRATIONS", (*schema.MIGRATIONS, ("CREATE TABLE next (n TEXT)",)))
        assert store.read(count_in) == 1
        patch.undo()
        with pytest.raises(cotal_sync.StoreError, match=r"newer cotal-sync.*upgrade.*store="):
            store.write(increment)
        patch.setattr(schema, "MIGRATIONS", (*schema.MIGRATIONS, ()))
        assert store.read(count_in) == 1


def test_a_migration_that_fails_changes_nothing(store_location, monkeypatch):
    store = open_store(store_location)
    store.write(increment)
    with monkeypatch.context() as patch, pytest.raises(cotal_sync.StoreError):
        patch.setattr(
            schema, "MIGRATIONS", (*schema.MIGRATIONS, ("DROP TABLE cotal_attempts", "no"))
        )
        store.write(increment)
    assert store.read(count_in) == 1


@pytest.mark.parametrize(
    "url",
    [
        "postgresql://me:hunter2@127.0.0.1:{port}/db",
        "postgresql://me:hunter2%zz@127.0.0.1:{port}/db",
        "postgresql://me:a@hunter2@127.0.0.1:{port}/db",
        "postgresql://me:hunter2/a@127.0.0.1:{port}/db",
    ],
)
def test_a_postgres_password_is_in_no_error_or_repr(url):
    from cotal_sync.testing._broker import free_port

    store = open_store(url.format(port=free_port()))
    with pytest.raises(cotal_sync.StoreError, match="PostgreSQL store") as caught:
        store.write(increment, deadline=0)
    shown = traceback.format_exception(caught.value)[-1] + repr(store.location) + store.failure
    assert "hunter2" not in shown and caught.value.__cause__ is None


def test_a_stopped_endpoint_leaves_its_store_closed(mesh, store_location):
    def open_handles():
        if not store_location.startswith("postgresql://"):
            return [each for each in psutil.Process().open_files() if each.path == store_location]
        import psycopg

        others = "datname = current_database() AND application_name = 'cotal-sync'"
        with psycopg.connect(store_location) as connection:
            return connection.execute(f"SELECT pid FROM pg_stat_activity WHERE {others}").fetchall()

    mesh.agent("claude")
    web = mesh.endpoint("web", store=store_location)
    answer = web.ask("claude", "q")  # It keeps its session from being collected.
    assert open_handles()
    web.stop()
    eventually(lambda: not open_handles())
    assert answer.text == "answer to: q"
