"""During a long election, any replica describes a stream, however far behind it is."""

import pytest

from tests.support import echo, eventually, on_both_meshes
from tests.support.channels import disconnect, receive_until
from tests.support.leaderless import LeaderlessReplica


@on_both_meshes
def test_a_join_replays_what_the_replica_had_not_stored_yet(mesh, proxy, wire):
    me = mesh.connect("me", servers=proxy.url)
    wire.post("general", "earlier")
    proxy.to_client = replica = LeaderlessReplica("CHAT_main", answers=3)
    assert me.join_channel("general").backfilled == 1
    wire.post("general", "end")
    assert [(post.text, post.historical) for post in receive_until(me, "end")] == [
        ("earlier", True)
    ]
    assert len(replica.described) == 3


def test_a_gap_is_read_although_the_replica_shows_none(mesh, proxy, wire):
    me = mesh.connect("me", servers=proxy.url)
    me.join_channel("general")
    disconnect(me, proxy)
    wire.post("general", "missed")
    proxy.to_client = replica = LeaderlessReplica("CHAT_main", answers=3)
    proxy.resume()
    replica.described.wait(3)
    wire.post("general", "end")
    assert [post.text for post in receive_until(me, "end")] == ["missed"]


def test_health_fails_for_as_long_as_posts_wait_behind_a_gap(mesh, proxy, wire):
    me = mesh.connect("me", servers=proxy.url)
    me.join_channel("general")
    disconnect(me, proxy)
    proxy.to_client = LeaderlessReplica("CHAT_main")
    proxy.resume()
    eventually(lambda: "'general' are held back" in str(me.health()["problems"]))
    health = me.health()
    assert not health["ok"] and "CHAT_main has no leader" in str(health["problems"])
    proxy.to_client = lambda frame: True
    eventually(lambda: me.health()["ok"])


@pytest.mark.parametrize("stream", ["CHAT_main", "DM_main", "TASK_main"])
def test_a_start_waits_for_the_leader(mesh, proxy, stream):
    caller = mesh.connect("caller")
    proxy.to_client = replica = LeaderlessReplica(stream, answers=3)
    worker = mesh.endpoint("worker", servers=proxy.url, role="scorer", channels=["general"])
    worker.on_dm(echo)
    worker.on_task(echo)
    worker.start()
    assert caller.ask("worker", "a DM").text == "a DM"
    assert caller.ask_role("scorer", "a task").text == "a task"
    assert replica.described
