"""Live posts that a cluster drops between two nodes, as it does until it has a route for them."""

import pytest

from tests.support import Seen, eventually, listen, numbers
from tests.support.cluster import ELECTION, Cluster

pytestmark = pytest.mark.timeout(400)


@pytest.fixture
def cluster():
    """Its node ``deaf`` gets no posts from the others."""
    with Cluster() as cluster:
        leader = cluster.leader("CHAT")
        cluster.deaf, cluster.spare = (node for node in cluster.nodes if node is not leader)
        cluster.deaf.config["cluster"]["permissions"] = {"import": {"deny": ["cotal.main.chat.>"]}}
        cluster.deaf.restart()
        cluster.heal()
        yield cluster


def join(cluster):
    member = cluster.endpoint("member", servers=cluster.deaf.url, timeout=ELECTION)
    posts = member.on_channel("news", Seen())
    member.start()
    return posts


def test_they_are_read_from_history_after_a_join_and_when_a_node_leaves(cluster):
    poster = cluster.connect("poster", servers=cluster.leader("CHAT").url, timeout=ELECTION)
    posts = join(cluster)
    poster.multicast("news", "after the join")
    eventually(lambda: posts, ELECTION)
    poster.multicast("news", "as a node leaves")
    cluster.spare.kill()
    eventually(lambda: len(posts) > 1, ELECTION)
    assert posts.texts == ["after the join", "as a node leaves"]


def test_a_senders_first_live_post_does_not_overtake_them(cluster, monkeypatch):
    monkeypatch.setattr("cotal_sync._engine.channels.manager._SETTLING", (600, 600))
    monkeypatch.setattr("cotal_sync._engine.channels.subscription._PROPAGATION_TIME", 600)
    options = {"actor": "poster", "timeout": ELECTION}
    far = cluster.endpoint("poster", servers=cluster.leader("CHAT").url, **options)
    near = cluster.endpoint("poster", servers=cluster.deaf.url, **options)
    posts = join(cluster)
    far.multicast("news", "dropped")
    near.multicast("news", "live")
    eventually(lambda: len(posts) > 1, ELECTION)
    assert posts.texts == ["dropped", "live"]


def test_a_burst_that_outruns_history_keeps_its_order_and_brings_no_warning(monkeypatch):
    monkeypatch.setattr("cotal_sync._engine.channels.subscription._PROPAGATION_TIME", 600)
    with Cluster() as cluster:
        poster = cluster.connect("poster", timeout=ELECTION)
        member = cluster.endpoint("member", timeout=ELECTION)
        posts = member.on_channel("news", Seen())
        warnings = listen(member, "warning")
        member.start()
        for text in numbers(4000):
            poster.futures.multicast("news", text)
        eventually(lambda: len(posts) >= 4000, ELECTION)
        assert posts.texts == numbers(4000)
        assert "channel-gap" not in [warning.code for warning in warnings]


def test_a_check_of_history_repeats_no_post_that_has_an_empty_id(make_wire):
    with Cluster() as cluster:
        wire = make_wire(cluster)
        member = cluster.endpoint("member", timeout=ELECTION)
        posts = member.on_channel("news", Seen())
        member.start()
        wire.post("news", "first", id="")
        wire.post("news", "last")
        eventually(lambda: "last" in posts.texts, ELECTION)
        assert posts.texts == ["first", "last"]
