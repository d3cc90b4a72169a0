"""What a cluster gets wrong just after one of its nodes has been away."""

import time

import pytest

from cotal_sync._nats import jetstream
from tests.support import Seen, eventually
from tests.support.cluster import ELECTION, Cluster

pytestmark = pytest.mark.timeout(400)


@pytest.fixture
def cluster():
    with Cluster() as cluster:
        yield cluster


def test_a_restarted_node_is_not_believed_about_a_stream_that_it_no_longer_leads(cluster):
    former = cluster.kill_leader("CHAT")
    poster = cluster.connect("poster", timeout=ELECTION)
    for _ in range(5):
        posts = [poster.futures.multicast("news", "x" * 20_000) for _ in range(200)]
        last = max(post.result().seq for post in posts)
    former.start()

    async def describe(conn):
        return await jetstream.api(conn, "$JS.API.STREAM.INFO.CHAT_main", timeout=ELECTION)

    # The first node that is running takes the request, and its own answer is the quickest.
    cluster.nodes.sort(key=lambda node: node is not former)
    until = time.monotonic() + 3
    while time.monotonic() < until:
        info = cluster._until(describe)
        assert info["state"]["last_seq"] == last
        assert info["cluster"]["leader"] not in [r["name"] for r in info["cluster"]["replicas"]]


def test_posts_that_are_lost_between_nodes_are_read_from_history(cluster):
    leader = cluster.leader("CHAT")
    deaf, other = (node for node in cluster.nodes if node is not leader)
    deaf.config["cluster"]["permissions"] = {"import": {"deny": ["cotal.main.chat.>"]}}
    deaf.restart()
    cluster.heal()
    poster = cluster.connect("poster", servers=leader.url, timeout=ELECTION)
    member = cluster.endpoint("member", servers=deaf.url, timeout=ELECTION)
    posts = member.on_channel("news", Seen())
    member.start()

    poster.multicast("news", "after the join")
    eventually(lambda: posts, ELECTION)
    poster.multicast("news", "as a node leaves")
    other.kill()
    eventually(lambda: len(posts) > 1, ELECTION)
    assert posts.texts == ["after the join", "as a node leaves"]
