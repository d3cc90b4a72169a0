"""Joining and leaving."""

from concurrent.futures import ThreadPoolExecutor

import attrs
import pytest

from cotal_sync.errors import PermissionDeniedError
from tests.support import Seen, eventually, listen, on_both_meshes
from tests.support.channels import memberships, receive_until, settled


@on_both_meshes
def test_posts_arrive_between_a_join_and_a_leave_only(mesh, wire):
    me = mesh.connect("me", channels=["other"])
    joined = me.join_channel("team.a")
    assert (joined.joined, joined.backfilled, joined.durable) == (True, 0, mesh.auth)
    assert me.join_channel("team.a") == attrs.evolve(joined, joined=False)
    assert me.joined_channels() == ["other", "team.a"]
    wire.post("team.a", "inside")
    me.multicast("team.a", "my own")  # Its receipt follows the earlier post on the connection.
    assert me.leave_channel("team.a") is True
    assert me.leave_channel("team.a") is False
    wire.post("team.a", "after")
    wire.post("other", "end")
    assert [(d.channel, d.text) for d in receive_until(me, "end")] == [("team.a", "inside")]
    assert me.joined_channels() == ["other"]


@on_both_meshes
def test_wildcards_match_by_segment_and_overlap_without_repeats(mesh, wire):
    me = mesh.connect("me")
    star, family, exact = Seen(), Seen(), Seen()
    me.on_channel("team.*", star)
    me.on_channel("team.>", family)
    me.on_channel("team.a", exact)
    me.on_channel("*.a", exact)
    for channel in ("team", "team.a", "team.b", "team.a.deep", "teams.b"):
        wire.post(channel, channel)
    assert settled(star, wire, "team.a") == ["team.a", "team.b"]
    assert settled(family, wire, "team.a") == ["team.a", "team.b", "team.a.deep"]
    assert settled(exact, wire, "team.a") == ["team.a"]
    me.leave_channel("team.>")
    wire.post("team.c", "still starred")
    assert settled(star, wire, "team.a")[-1] == "still starred"


def test_of_many_threads_that_join_at_once_one_joins(mesh, wire):
    me = mesh.connect("me")
    wire.post("general", "old")
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(me.join_channel, ["general"] * 8))
    assert sorted((r.joined, r.backfilled) for r in results) == [(False, 0)] * 7 + [(True, 1)]


@pytest.mark.mesh(auth=True)
@pytest.mark.violates_permissions
def test_a_forbidden_join_raises_and_leaves_nothing_behind(mesh, wire):
    creds = mesh.mint(read=["open", "team.*"])
    me = mesh.connect("me", creds=creds)
    for pattern in ("secret", "*", ">", "team.>"):
        with pytest.raises(PermissionDeniedError) as refusal:
            me.join_channel(pattern)
        assert refusal.value.subject == f"cotal.main.chat.*.*.{pattern}"
    with pytest.raises(PermissionDeniedError):
        me.on_channel("secret", Seen())
    assert me.joined_channels() == memberships(wire, creds) == []
    assert me.join_channel("open").durable
    # A bearer lists no rights, so here it is the broker that refuses.
    signed_in = mesh.connect("user", bearer=mesh.bearer(read=["open"]))
    with pytest.raises(PermissionDeniedError, match="secret"):
        signed_in.join_channel("secret")
    assert signed_in.joined_channels() == []
    with pytest.raises(PermissionDeniedError, match="secret"):
        mesh.connect("other", creds=mesh.mint(read=["open"]), channels=["secret"])


@pytest.mark.mesh(auth=True)
def test_a_late_refusal_drops_the_channel_and_its_membership(mesh, wire, proxy):
    creds = mesh.mint(read=["a", "b"])
    me = mesh.connect("me", creds=creds, servers=proxy.url, channels=["a", "b"])
    errors = listen(me, "error")
    refusal = (
        b'-ERR \'Permissions Violation for Subscription to "cotal.main.chat.*.*.a" (sid "9")\''
    )
    proxy.to_client = lambda frame: refusal + b"\r\n" if frame.subject.endswith(".b") else True
    mesh.stop_daemon()
    wire.post("b", "becomes the refusal")
    assert errors.wait()[0].subject == "cotal.main.chat.*.*.a"
    assert me.joined_channels() == ["b"]
    mesh.start_daemon()
    eventually(lambda: memberships(wire, creds) == ["b"])


@pytest.mark.mesh(auth=True)
def test_a_renewal_that_narrows_the_rights_drops_only_the_lost_channel(mesh, wire):
    creds = mesh.mint(read=["a", "b"])
    me, seen = mesh.connect("me", creds=creds, channels=["a"]), Seen()
    me.on_channel("b", seen)
    errors = listen(me, "error")
    creds.holder = attrs.evolve(creds.holder, read=("b",))
    creds.renew()
    me.reconnect()
    assert errors.wait()[0].subject == "cotal.main.chat.*.*.a"
    assert me.joined_channels() == ["b"]
    eventually(lambda: memberships(wire, creds) == ["b"])
    wire.post("b", "kept")
    assert settled(seen, wire, "b") == ["kept"]


@pytest.mark.mesh(auth=True)
def test_a_refused_replay_raises_and_the_channel_stays_joined(mesh, wire):
    creds = mesh.mint(read=["a"], without=["$JS.API.CONSUMER.CREATE.CHAT"])
    wire.post("a", "old")
    me = mesh.connect("me", creds=creds)
    listen(me, "warning")
    with pytest.raises(PermissionDeniedError, match="chathist"):
        me.join_channel("a")
    assert me.joined_channels() == ["a"]
    assert me.join_channel("a").durable
    wire.post("a", "end")
    assert receive_until(me, "end") == []
