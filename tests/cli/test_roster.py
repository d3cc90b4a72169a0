from datetime import datetime, timedelta

import pytest

from tests.support import on_both_meshes
from tests.support.wire import now_ms, presence_row

pytestmark = pytest.mark.mesh(presence_ttl=120)


@on_both_meshes
def test_it_lists_the_peers_and_leaves_no_row_of_its_own(cli, mesh, wire):
    alice = mesh.connect("alice", role="reviewer")
    alice.set_status("working", "reading a diff")
    alice.set_condition("rate_limit")
    logins = [["--creds", mesh.mint(kind)] for kind in ("agent", "observer")] if mesh.auth else [[]]
    for login in logins:
        status, out, err = cli("roster", mesh.link, *login)
        heads, row = out.splitlines()
        assert (status, err) == (0, "")
        assert heads.split() == ["NAME", "ROLE", "STATUS", "FOR", "ACTIVITY", "ID"]
        assert row.split()[:4] == ["alice", "reviewer", "working", "(rate_limit)"]
        assert row.endswith(f"reading a diff  {alice.id}")

    listing = cli("roster", "--json", mesh.link, *logins[0]).json
    (peer,) = listing["peers"]
    assert (listing["space"], listing["view"]) == ("main", "current")
    assert (peer["id"], peer["activity"]) == (alice.id, "reading a diff")
    assert datetime.fromisoformat(peer["ts"]).utcoffset() == timedelta(0)
    assert wire.state("KV_cotal_presence")["num_subjects"] == 1


def test_a_peer_cannot_drive_the_terminal_or_forge_a_row(cli, mesh, wire):
    mesh.connect("alice")
    activity = "a\r\nroot  admin\x9b2J" + "x" * 5000
    row = presence_row(name="\x1b]0;eve\x07", activity=activity, statusSince=now_ms() - 7_300_000)
    wire.put("presence", "local.raw", row)
    lines = cli("roster", mesh.link).out.splitlines()
    assert len(lines) == 3
    assert all(line.isprintable() and len(line) < 250 for line in lines)
    assert lines[1].split()[:6] == ["]0;eve", "-", "idle", "2h", "a", "root"]


def test_a_mistyped_space_is_empty_and_is_not_created(cli, mesh, wire):
    assert cli("roster", mesh.link + "x") == (0, "nobody is in the space 'mainx'\n", "")
    assert wire.api("INFO")["streams"] == 0
