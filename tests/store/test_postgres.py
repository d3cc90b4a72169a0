"""The store on PostgreSQL: few connections, outages, and whatever settings the server has."""

import contextlib
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from time import monotonic
from urllib.parse import urlsplit

import pytest

import cotal_sync
from cotal_sync._store import schema
from tests.faults.relay import Relay
from tests.store.own_postgres import own_postgres
from tests.store.support import count_in, increment, open_store
from tests.support import MAX_WAIT, eventually
from tests.support.postgres import new_database

psycopg = pytest.importorskip("psycopg")

#: The seconds that a call with no deadline waits for the store.
DEFAULT_WAIT = 5


@pytest.fixture
def url():
    with new_database() as url:
        yield url


@pytest.fixture(scope="module")
def server():
    """A server that is slow to flush a commit, unless the commit asks for it."""
    with own_postgres(synchronous_commit="off", wal_writer_delay="10s") as server:
        yield server


def sql(url, statement):
    with psycopg.connect(url, autocommit=True, client_encoding="utf8") as connection:
        cursor = connection.execute(statement)
        return cursor.fetchall() if cursor.description else None


def connections(url):
    ours = "datname = current_database() AND application_name = 'cotal-sync'"
    return sql(url, f"SELECT count(*) FROM pg_stat_activity WHERE {ours}")[0][0]


def test_a_processs_stores_share_a_few_connections_until_the_last_is_closed(url):
    stores = [open_store(url, f"endpoint {number}") for number in range(8)]

    def slow(tx):
        increment(tx)
        time.sleep(0.01)

    with ThreadPoolExecutor(64) as pool:
        writes = [pool.submit(store.write, slow) for store in stores * 16]
        counts = [connections(url)]
        while not all(write.done() for write in writes):
            counts.append(connections(url))
    assert [store.read(count_in) for store in stores] == [16] * 8
    assert 2 <= max(counts) <= 5
    for store in stores[1:]:
        store.close()
    assert connections(url) > 0
    stores[0].close()
    eventually(lambda: connections(url) == 0)


def test_a_call_rides_out_a_restart_and_shows_it_meanwhile(server):
    store = open_store(server.url, "restart")
    store.write(increment)
    server.stop()
    with ThreadPoolExecutor(8) as pool:
        writes = [pool.submit(store.write, increment, monotonic() + MAX_WAIT) for _ in range(8)]
        try:
            eventually(lambda: "refused" in (store.failure or ""))
            began = monotonic()
            with pytest.raises(cotal_sync.StoreError, match="refused"):
                store.read(count_in, began + 1.5)
            assert monotonic() - began < DEFAULT_WAIT
        finally:
            server.start()
    assert [write.result() for write in writes] == [None] * 8
    assert (store.read(count_in), store.failure) == (9, None)


def test_a_commit_survives_a_crash_whatever_the_servers_default(server):
    store = open_store(server.url, "crash")
    for _ in range(3):
        store.write(increment)
    server.stop("immediate")
    server.start()
    assert store.read(count_in) == 3


def test_a_transaction_whose_connection_is_cut_runs_again(url):
    store, runs = open_store(url), []

    def cut_once(tx):
        increment(tx)
        runs.append(tx)
        if len(runs) == 1:
            tx.execute("SELECT pg_terminate_backend(pg_backend_pid())")

    store.write(cut_once)
    assert (len(runs), store.read(count_in)) == (2, 1)


def test_no_call_outlasts_its_deadline_on_a_frozen_server(url):
    """The relay stands in for a suspended server: TCP goes on working, and nothing answers."""
    port = urlsplit(url).port
    with ThreadPoolExecutor(1) as pool, contextlib.closing(Relay(port)) as relay:
        store = open_store(url.replace(f":{port}/", f":{urlsplit(relay.url).port}/"))
        store.write(increment)
        relay.stall()
        for _ in "on an open connection", "while connecting":
            began = monotonic()
            error = pool.submit(store.write, increment, began + 0.6).exception(MAX_WAIT)
            assert "in time" in str(error) and monotonic() - began < DEFAULT_WAIT
        relay.mend()
        assert store.read(count_in, monotonic() + MAX_WAIT) == 1


def test_closing_a_store_ends_its_retries(url):
    store = open_store(url)
    store.write(increment)
    sql(url, f"ALTER DATABASE {urlsplit(url).path[1:]} SET default_transaction_read_only = on")
    store.close()
    errors = []

    def write():
        with pytest.raises(cotal_sync.StoreError, match="read-only") as caught:
            store.write(increment, monotonic() + 2 * MAX_WAIT)
        errors.append(caught.value)

    threading.Thread(target=write).start()
    eventually(lambda: store.failure)
    store.close()
    eventually(lambda: errors)


def test_a_new_schema_in_the_search_path_starts_no_second_store(url, monkeypatch):
    open_store(url).write(increment)
    sql(url, "CREATE SCHEMA AUTHORIZATION CURRENT_USER")
    monkeypatch.setattr(schema, "MIGRATIONS", (*schema.MIGRATIONS, ("CREATE TABLE cotal_next ()",)))
    assert open_store(url).read(count_in) == 1
    schemas = sql(url, "SELECT DISTINCT schemaname FROM pg_tables WHERE tablename LIKE 'cotal%'")
    assert schemas == [("public",)]


@pytest.mark.parametrize("encoding", ["SQL_ASCII", "LATIN1"])
def test_a_conversation_is_kept_whatever_the_databases_settings(mesh, encoding):
    settings = {
        "default_transaction_isolation": "serializable",
        "extra_float_digits": -10,
        "bytea_output": "escape",
        "standard_conforming_strings": "off",
        "statement_timeout": 50,
    }
    with new_database(f"TEMPLATE template0 ENCODING '{encoding}' LOCALE 'C'") as url:
        for name, value in settings.items():
            sql(url, f"ALTER DATABASE {urlsplit(url).path[1:]} SET {name} = {value}")
        mesh.peer("echo", lambda question: question.text)
        web = mesh.endpoint("web", store=url)
        assert web.conversation("echo", id="票").ask("日本語 \\ %").text == "日本語 \\ %"
        web.stop()
        assert len(mesh.endpoint("web", store=url).conversation("echo", id="票").turns) == 1
        rows = open_store(url).read(lambda tx: tx.execute("SELECT ?, pg_sleep(0.1)", [1 / 3]))
        assert rows[0][0] == 1 / 3
