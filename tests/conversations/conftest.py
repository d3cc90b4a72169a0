import time

import pytest


@pytest.fixture
def caller(mesh, tmp_path):
    """Makes endpoints that stand for the processes of one web app: one identity and one store."""
    shared = {"store": tmp_path / "web" / "store.db"}
    if mesh.auth:
        shared["creds"] = mesh.mint()
    return lambda **options: mesh.endpoint("web", **shared | options)


@pytest.fixture
def skip_ahead(monkeypatch):
    """Moves a SQLite store's clock forward by some seconds."""
    real_time, skipped = time.time, []
    monkeypatch.setattr(time, "time", lambda: real_time() + sum(skipped))
    return skipped.append
