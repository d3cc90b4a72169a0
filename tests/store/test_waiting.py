"""A call waits out a lock until its deadline, holds up nothing else, and obeys Ctrl-C."""

import contextlib
import sqlite3
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from time import monotonic

import pytest

import cotal_sync
from tests.store.support import count_in, increment, open_store
from tests.support import MAX_WAIT


def run(script, *arguments):
    command = [sys.executable, "-c", script, *map(str, arguments)]
    root = Path(__file__).parents[2]
    return subprocess.check_output(command, text=True, cwd=root, timeout=2 * MAX_WAIT).split()


@contextlib.contextmanager
def locked(location):
    """Keep writers out as another program does: a backup of the file, or a lock on a table."""
    if location.startswith("postgresql://"):
        import psycopg

        with psycopg.connect(location) as other:
            other.execute("LOCK TABLE cotal_attempts IN SHARE MODE")
            yield
    else:
        with contextlib.closing(sqlite3.connect(location, isolation_level=None)) as other:
            other.execute("BEGIN")
            other.execute("SELECT * FROM sqlite_master").fetchall()
            yield


def test_a_lock_holds_up_only_writers_and_only_until_their_deadline(store_location, tmp_path):
    store, elsewhere = open_store(store_location), open_store(tmp_path / "other.db")
    store.write(increment)
    with ThreadPoolExecutor(2) as pool, locked(store_location):
        patient = pool.submit(store.write, increment, monotonic() + MAX_WAIT)
        began = monotonic()
        hasty = pool.submit(store.write, increment, began + 0.6)
        with pytest.raises(cotal_sync.StoreError, match="lock"):
            store.write(increment, began + 0.6)
        assert "lock" in str(hasty.exception()) and monotonic() - began < 9
        elsewhere.write(increment)
        assert store.read(count_in) == 1 and not patient.done()
    patient.result()
    assert (store.read(count_in), store.failure) == (2, None)


def test_a_send_and_a_stream_wait_for_a_lock_past_the_endpoints_timeout(
    mesh, tmp_path, monkeypatch
):
    path = str(tmp_path / "web.db")
    bob, web = mesh.connect("bob"), mesh.endpoint("web", store=path, timeout=2)
    first = web.conversation("bob").send("first", timeout=MAX_WAIT)
    bob.receive(MAX_WAIT).reply("answer")
    first.result(MAX_WAIT)
    monkeypatch.setattr("cotal_sync._store.sqlite.LONGEST_WAIT", 0.1)  # So each call tries often.
    with (
        ThreadPoolExecutor(2) as pool,
        contextlib.closing(sqlite3.connect(path, timeout=MAX_WAIT)) as other,
    ):
        other.execute("BEGIN EXCLUSIVE")
        sent = pool.submit(web.conversation("bob").send, "second", timeout=MAX_WAIT)
        replies = pool.submit(list, first.stream(MAX_WAIT))
        assert not wait([sent, replies], 2.5).done
    assert sent.result().question.text == bob.receive(MAX_WAIT).text == "second"
    assert [reply.text for reply in replies.result()] == ["answer"]


BEHIND_A_LOCK = """
from gevent import monkey; monkey.patch_all()
import gevent, signal, sys, time
from tests.store.support import count_in, increment, open_store
store = open_store(sys.argv[1])
store.read(count_in)
writers = [gevent.spawn(store.write, increment, time.monotonic() + 60) for _ in range(2)]
gevent.sleep(0.2)
print(sum(writer.dead for writer in writers))
gevent.killall(writers)
signal.signal(signal.SIGALRM, signal.default_int_handler)
signal.setitimer(signal.ITIMER_REAL, 0.2)
try:
    store.write(increment, time.monotonic() + 60)
except KeyboardInterrupt:
    print("interrupted")
"""


def test_greenlets_and_ctrl_c_go_on_behind_a_lock(store_location):
    store = open_store(store_location)
    store.write(increment)
    with locked(store_location):
        began = monotonic()
        assert run(BEHIND_A_LOCK, store_location) == ["0", "interrupted"]
        assert monotonic() - began < MAX_WAIT
    assert store.read(count_in) == 1


INTERRUPTED = """
import random, signal, sys, time
from tests.store.support import count_in, increment, open_store
store = open_store(sys.argv[1])
store.write(increment)
signal.signal(signal.SIGALRM, signal.default_int_handler)
tracebacks = []  # A notebook keeps them, and with them whatever their frames hold.
while len(tracebacks) < 1500:
    try:
        signal.setitimer(signal.ITIMER_REAL, random.uniform(0.00001, 0.001))
        for number in range(100):
            store.read(count_in) if number or len(tracebacks) % 10 else store.write(increment)
        signal.setitimer(signal.ITIMER_REAL, 0)
    except KeyboardInterrupt as error:
        tracebacks.append(error)
before = store.write(count_in)
store.write(increment)
print(store.read(count_in) - before, store.failure)
"""


def test_no_ctrl_c_leaves_a_transaction_open_or_a_connection_taken(store_location):
    assert run(INTERRUPTED, store_location) == ["1", "None"]


def test_work_whose_caller_has_given_up_is_not_committed(store_location):
    store, released = open_store(store_location), threading.Event()
    store.write(increment)

    def slow(tx):
        increment(tx)
        released.wait(MAX_WAIT)

    with pytest.raises(cotal_sync.StoreError, match="in time"):
        open_store(store_location).write(slow, deadline=0)
    released.set()
    assert store.write(count_in) == 1
