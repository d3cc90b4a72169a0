"""During a long election, any replica describes a stream, however far behind it is."""

import json

import pytest

from tests.support import Seen, echo, eventually, on_both_meshes
from tests.support.channels import disconnect, receive_until
from tests.support.leaderless import LeaderlessReplica, as_cluster_node, with_body
from tests.support.messaging import verdicts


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


@pytest.mark.mesh(auth=True)
def test_a_restarted_nodes_blank_description_is_not_taken_for_an_empty_inbox(mesh, proxy, wire):
    blanks = Seen()
    restarted = False

    def stand_in_for_a_cluster(frame):
        if b"consumer_info_response" not in frame.body or b"DM_main" not in frame.body:
            return as_cluster_node(frame)
        info = json.loads(frame.body)
        if not restarted or blanks:
            return with_body(frame, info | {"cluster": {"leader": "a"}})
        blanks(frame)
        zero = {"consumer_seq": 0, "stream_seq": 0}
        state = {"delivered": zero, "ack_floor": zero, "num_ack_pending": 0, "num_pending": 0}
        return with_body(frame, info | state)

    proxy.to_client = stand_in_for_a_cluster
    me = mesh.connect("me", servers=proxy.url)
    mesh.connect("ann").unicast(me.id, "in hand")
    delivery = me.receive()
    proxy.to_broker = lambda frame: not frame.subject.startswith("$JS.ACK.")
    delivery.ack()
    eventually(lambda: verdicts(proxy))
    disconnect(me, proxy)
    proxy.to_broker = lambda frame: True
    restarted = True
    proxy.resume()
    blanks.wait()
    # The lost ack is sent again only to an inbox that is seen to await one.
    eventually(lambda: wire.is_drained(me))
