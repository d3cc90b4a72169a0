import os
import sys

import pytest

from tests.support import eventually, listen, on_both_meshes

THEIR_APP = """
import cotal_sync

print("importing")
mesh = cotal_sync.CotalEndpoint.from_env(name="desk")

@mesh.on_dm
def handle(dm):
    print("handling")
    if dm.text == "hopeless":
        raise KeyError("still broken")
    dm.reply(f"{dm.text} is done")
"""


@on_both_meshes
def test_failed_messages_are_listed_retried_by_the_applications_handler_and_discarded(
    cli, mesh, spawn, finish, tmp_path
):
    store = tmp_path / "store.db"
    login = {"creds": mesh.mint()} if mesh.auth else {}
    me = [mesh.link, "--name", "desk", "--store", store]
    me += ["--creds", login["creds"]] if login else []
    desk = mesh.endpoint("desk", store=store, **login)
    desk.on_dm(lambda dm: dm.fail("no\x1b[2J stock"))
    failures = listen(desk.start(), "failed")
    assert "no failed messages" in cli("failed", *me).out
    ann = mesh.peer("ann")
    ids = [ann.endpoint.unicast("desk", text).id for text in ("order", "hopeless", "junk")]
    failures.wait(3)
    desk.stop()

    _, first, *_ = cli("failed", *me).out.splitlines()
    assert first.startswith(ids[0])
    assert " ".join(first.split()[3:]) == "ann inbox 1 order no[2J stock"
    assert "has 3 failed message(s)" in cli("doctor", *me).out
    assert "nothing was changed" in cli("failed", *me, "discard", ids[0], "typo").err
    assert cli("failed", *me, "discard", ids[2]) == (0, f"{ids[2]} discarded\n", "")

    (tmp_path / "app.py").write_text(THEIR_APP)
    variables = {"COTAL_LINK": mesh.link, "COTAL_SYNC_STORE": str(store)}
    variables |= {"COTAL_CREDS": str(login["creds"].path)} if login else {}
    words = ("failed", "retry", "--app", "app:mesh", "--all", "--json")
    retried = finish(spawn(*words, cwd=tmp_path, env=os.environ | variables))
    assert (retried.status, retried.err.split()) == (1, ["importing", "handling", "handling"])
    assert [row["outcome"] for row in retried.json["results"]] == ["handled", "failed"]
    eventually(lambda: ann.texts == ["order is done"])
    (left,) = cli("failed", *me, "list", "--json").json["failed"]
    assert (left["id"], left["attempts"], "still broken" in left["error"]) == (ids[1], 2, True)


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        (["retry", "--all"], "--app MODULE:NAME"),
        (["discard"], "either some ids or --all"),
        (["lsit"], "discard"),
        (["--app", "no_such_module:mesh"], "cannot import"),
        (["--app", "os:sep"], "is no endpoint"),
        (["--app", "os:sep", "--name", "x"], "give none of them"),
    ],
)
def test_a_mistake_changes_nothing_and_is_named(cli, monkeypatch, words, complaint):
    monkeypatch.setattr("sys.path", list(sys.path))
    status, out, err = cli("failed", *words)
    assert (status, out) == (2, "") and complaint in err


def test_doctor_checks_the_store_without_creating_it(cli, mesh, tmp_path):
    def check(path):
        rows = cli("doctor", mesh.link, "--store", path, "--json").json["checks"]
        return next(row for row in rows if row["check"] == "store")

    missing = tmp_path / "new" / "store.db"
    found = check(missing)
    assert found["status"] == "warn" and "does not exist" in found["detail"]
    assert "which does not exist" in cli("failed", mesh.link, "--store", missing).out
    assert list(tmp_path.iterdir()) == []
    (tmp_path / "text").write_text("this is not a database, though it is long enough" * 10)
    for path in (tmp_path / "text", tmp_path / "text" / "store.db"):
        found = check(path)
        assert found["status"] == "fail" and "--store" in found["remedy"]
        assert "store=" not in found["detail"]
