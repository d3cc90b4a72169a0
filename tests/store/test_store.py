"""The store itself, on both databases: transactions, migrations, forks and kills."""

import contextlib
import multiprocessing
import os
import signal
import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

import cotal_sync
from cotal_sync._store import schema
from cotal_sync._store.database import DatabaseError
from tests.store.support import count_in, increment, open_store
from tests.support import MAX_WAIT, eventually

pytestmark = pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
fork = multiprocessing.get_context("fork")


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
    child.join(MAX_WAIT)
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
            child.join(2 * MAX_WAIT)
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
    child.join(MAX_WAIT)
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


def test_an_error_in_the_work_is_raised_and_changes_nothing(store_location):
    def fail(tx):
        increment(tx)
        raise KeyError("ours")

    store = open_store(store_location)
    with pytest.raises(KeyError, match="ours"):
        store.write(fail)
    assert (store.read(count_in), store.failure) == (0, None)


def test_a_file_that_is_deleted_while_in_use_is_made_again(tmp_path):
    store = open_store(tmp_path / "store.db")
    store.write(increment)
    (tmp_path / "store.db").unlink()
    store.write(increment)
    assert open_store(tmp_path / "store.db").read(count_in) == 1


def test_sqlite_syncs_the_folder_after_each_commit(tmp_path):
    extra = 3
    store = open_store(tmp_path / "store.db")
    assert store.write(lambda tx: tx.execute("PRAGMA synchronous")) == [(extra,)]


def test_a_scrubbed_file_has_no_text_of_deleted_rows(tmp_path):
    """The first row is deleted as 0.2.0 did it, which leaves its text in free pages."""
    store = open_store(tmp_path / "store.db")
    add = "INSERT INTO cotal_attempts VALUES (?, 0, 0, 0, 0)"
    texts = ["deleted long ago " * 2000, "deleted now", "kept"]
    store.write(lambda tx: tx.execute_many(add, [[text] for text in texts]))
    delete = "DELETE FROM cotal_attempts WHERE key = ?"
    with contextlib.closing(sqlite3.connect(tmp_path / "store.db")) as old, old:
        old.execute("PRAGMA secure_delete = OFF")
        old.execute(delete, [texts[0]])
    store.write(lambda tx: tx.execute(delete, [texts[1]]))

    def on_disk():
        return b"".join(path.read_bytes() for path in tmp_path.iterdir())

    assert b"deleted long ago" in on_disk()
    store.scrub()
    assert b"deleted" not in on_disk() and b"kept" in on_disk()


def test_an_attempt_that_the_deadline_cuts_short_does_not_hide_the_cause(monkeypatch):
    store, causes = open_store(":memory:"), ["the connection was refused"]

    def fail(_store, _attempt, deadline):
        if not causes:
            time.sleep(max(0, deadline - time.monotonic()))
        raise DatabaseError(causes.pop() if causes else "no answer in time", is_transient=True)

    monkeypatch.setattr(type(store), "_attempt", fail)
    with pytest.raises(cotal_sync.StoreError, match="refused"):
        store.read(count_in, time.monotonic())
