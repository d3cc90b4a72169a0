"""The PostgreSQL server that ``.ci/run`` starts. Without one, its tests are skipped."""

import contextlib
import os
from urllib.parse import urlsplit

import pytest


@contextlib.contextmanager
def new_database(options=""):
    """The URL of an empty database, which is dropped afterwards."""
    server = os.environ.get("COTAL_SYNC_TEST_POSTGRES")
    if not server:
        missing("set COTAL_SYNC_TEST_POSTGRES to a PostgreSQL superuser's URL")
    import psycopg

    name = f"test_{os.urandom(6).hex()}"
    with psycopg.connect(server, autocommit=True) as admin:
        admin.execute(f"CREATE DATABASE {name} {options}")
        try:
            yield urlsplit(server)._replace(path=f"/{name}").geturl()
        finally:
            admin.execute(f"DROP DATABASE {name} WITH (FORCE)")


def missing(remedy):
    """Skip a test whose server is not there, except in CI, where that is a failure."""
    (pytest.fail if os.environ.get("COTAL_SYNC_TEST_REQUIRE") else pytest.skip)(remedy)
