"""What ``store=`` may be, and what is said when a store cannot be opened."""

import os
import stat
import subprocess
import sys
import tempfile
import time
import traceback
from pathlib import Path
from urllib.parse import urlsplit

import pytest

import cotal_sync
from cotal_sync._store.location import locate
from cotal_sync.testing._broker import free_port
from tests.store.support import count_in, increment, open_store
from tests.support import MAX_WAIT
from tests.support.postgres import new_database

URL = "postgresql://me:hunter2@127.0.0.1:1/db"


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


@pytest.mark.parametrize(
    "address",
    [
        f'"{URL}"',
        f"'{URL}'",
        f"DATABASE_URL={URL}",
        URL.upper(),
        URL.replace("://", ":/"),
        URL.replace("://", "//"),
        URL.replace("postgresql", "postgresql+psycopg"),
        Path(URL),
        Path("/srv", URL),
        "jdbc:postgresql://db/desk?user=me&password=hunter2",
        "Server=db;Database=desk;Password=hunter2",
        "me:hunter2@db/desk",
        "db:5432/desk",
        "sqlite:store.db",
        "${DATABASE_URL}",
        ":memory",
    ],
    ids=str,
)
def test_an_address_that_libpq_does_not_take_is_refused_and_not_repeated(address):
    with pytest.raises(ValueError, match="store looks like") as caught:
        cotal_sync.CotalEndpoint(name="a", store=address)
    assert "hunter2" not in str(caught.value).lower()


@pytest.mark.parametrize(
    "path",
    ["store.db", "a b/c.db", "./a=b.db", "/home/me@corp/12:30/run=1/s.db", r"C:\Users\me@x\s.db"],
)
def test_an_unusual_path_is_still_a_path(path):
    assert locate(path).address == os.path.abspath(path)


def test_a_urls_fingerprint_goes_by_its_place_and_not_by_its_login():
    def fingerprints(*urls):
        return {locate(url).fingerprint for url in urls}

    assert len(fingerprints("postgresql:///desk?host=a", "postgresql:///desk?host=b")) == 2
    assert len(fingerprints("postgresql://db/desk", "postgres://me:pw@db/desk?password=pw")) == 1


def test_each_form_that_libpq_takes_opens_the_same_store():
    with new_database() as url:
        from psycopg.conninfo import conninfo_to_dict, make_conninfo

        settings = make_conninfo(**conninfo_to_dict(url))
        forms = [f" {url}\n", url.replace("postgresql:", "postgres:"), settings]
        for form in [*forms, f"sslmode = prefer {settings}"]:
            open_store(form).write(increment)
        assert open_store(url).read(count_in) == 4


@pytest.mark.parametrize(
    "address",
    [
        "postgresql://me:hunter2@127.0.0.1:{port}/db",
        "postgresql://me:hunter2%zz@127.0.0.1:{port}/db",
        "postgresql://me:a@hunter2@127.0.0.1:{port}/db",
        "postgresql://me:hunter2/a@127.0.0.1:{port}/db",
        "postgresql://127.0.0.1:hunter2/db",
        "postgresql://me@127.0.0.1:{port}/db&password=hunter2",
        "host=127.0.0.1 port={port} password=a hunter2",
        "port={port} host=127.0.0.1;password=hunter2",
    ],
)
def test_a_postgres_password_is_in_no_error_or_repr(address):
    store = open_store(address.format(port=free_port()))
    with pytest.raises(cotal_sync.StoreError, match="PostgreSQL store") as caught:
        store.write(increment, deadline=0)
    shown = "".join(traceback.format_exception(caught.value)) + repr(store.location)
    assert "hunter2" not in shown + store.failure


def test_a_database_that_does_not_exist_is_reported_at_once():
    with new_database() as url:
        store = open_store(urlsplit(url)._replace(path="/missing").geturl())
        began = time.monotonic()
        with pytest.raises(cotal_sync.StoreError, match='"missing" does not exist'):
            store.read(count_in, began + 2 * MAX_WAIT)
        assert time.monotonic() - began < MAX_WAIT


def test_a_folder_is_not_a_store(tmp_path):
    with pytest.raises(cotal_sync.StoreError, match="is a folder"):
        open_store(tmp_path).write(increment)


OPENER = """
import os, sys
from cotal_sync import StoreError
from tests.store.support import count_in, increment, open_store
{setup}
store = open_store({store!r})
try:
    store.write(increment)
    print("count", store.read(count_in))
except StoreError as error:
    print(error)
"""
# The code is loaded first, since a user without privileges may not be able to read it.
AS_A_STRANGER = """
open_store(":memory:").write(increment), open_store(None)
if os.getuid() == 0:
    os.setuid(54321)
"""


def open_in_a_process(setup, store, folder):
    command = [sys.executable, "-c", OPENER.format(setup=setup, store=store)]
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    return subprocess.check_output(command, text=True, cwd=folder, env=environment)


@pytest.mark.parametrize(
    ("setup", "store", "outcome"),
    [
        ("sys.modules['psycopg_pool'] = None", URL, "its 'postgres' extra"),
        ("sys.modules['_sqlite3'] = None", "store.db", "it needs sqlite3"),
        (
            "import pwd; pwd.getpwuid = {}.__getitem__; os.environ.clear()",
            None,
            "has no home folder",
        ),
    ],
)
def test_what_a_container_lacks_is_named(tmp_path, setup, store, outcome):
    assert outcome in open_in_a_process(setup, store, tmp_path)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("mode", [0o000, 0o444])
def test_a_file_that_the_user_may_not_write_is_named(mode):
    # Unlike pytest's folders, one here can be reached by another user.
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        os.chmod(folder, 0o777)
        path = f"{folder}/store.db"
        open_store(path).write(increment)
        os.chmod(path, mode)
        output = open_in_a_process(AS_A_STRANGER, path, folder)
    assert f"may not both read and write {path!r}" in output


def test_the_store_needs_no_name_that_only_posix_has(tmp_path):
    setup = "del os.uname, os.getuid, os.geteuid, os.fork, os.fchmod, os.register_at_fork"
    setup += "; open_store('other.db').location.fingerprint"
    assert open_in_a_process(setup, "store.db", tmp_path) == "count 1\n"
