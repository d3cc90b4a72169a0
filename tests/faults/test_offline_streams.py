"""A real cluster in which one stream gives no answer, while the others work."""

import contextlib

import pytest

from tests.support import Seen, echo, eventually
from tests.support.cluster import ELECTION, Cluster
from tests.support.proxy import Proxy

pytestmark = pytest.mark.timeout(400)


@pytest.fixture(scope="module")
def shared_cluster():
    # With a domain, each connection also checks that the space is in it.
    with Cluster(advertise=False, config={"jetstream": {"domain": "hub"}}) as cluster:
        yield cluster


@pytest.fixture
def linked(shared_cluster):
    """Makes endpoints that reach the cluster through one proxy. Gives the proxy too."""
    with contextlib.closing(Proxy(shared_cluster.port)) as proxy, contextlib.ExitStack() as stack:

        def endpoint(name, **options):
            made = shared_cluster.endpoint(
                name, **{"servers": proxy.url, "timeout": ELECTION} | options
            )
            stack.callback(made.stop)
            return made

        yield proxy, endpoint


def silence(proxy, stream):
    """A stand-in for an offline stream: API requests about it are lost. None ends that."""
    proxy.to_broker = lambda frame: (
        not (stream and frame.subject.startswith("$JS.API.") and f".{stream}" in frame.subject)
    )


def test_the_other_streams_go_on_while_the_only_node_of_one_is_down(make_wire):
    with Cluster() as cluster:
        wire = make_wire(cluster)
        config = wire.api("STREAM.INFO.TASK_main")["config"] | {"num_replicas": 1}
        assert "error" not in wire.api("STREAM.UPDATE.TASK_main", config)
        eventually(lambda: not wire.api("STREAM.INFO.TASK_main")["cluster"].get("replicas"), 30)
        doomed = cluster.leader("TASK")
        worker = cluster.endpoint("worker", role="crew", servers=doomed.url, timeout=ELECTION)
        worker.on_task(echo)
        worker.start()
        doomed.kill()
        caller = cluster.endpoint("caller", servers=cluster.url, timeout=ELECTION)
        assert {each.multicast("general", "hi").seq for each in (worker, caller)} == {1, 2}
        doomed.restart()
        assert caller.ask_role("crew", "back?", timeout=ELECTION).text == "back?"


@pytest.mark.parametrize("stream", ["CHAT_main", "DM_main", "TASK_main", "KV_cotal_presence_main"])
def test_a_reconnect_leaves_a_silent_stream_for_later(linked, shared_cluster, stream):
    proxy, endpoint = linked
    worker = endpoint("worker", role="crew")
    worker.on_dm(echo)
    worker.on_task(echo)
    worker.start()
    caller = endpoint("caller")
    caller.multicast("general", "before")
    silence(proxy, stream)
    for each in (worker, caller):
        each.reconnect()
        assert each.multicast("general", "during").seq
    silence(proxy, None)
    assert caller.ask(worker.id, "dm").text == "dm"
    assert caller.ask_role("crew", "task").text == "task"
    late = endpoint("late", servers=shared_cluster.url)
    late.start()
    eventually(lambda: late.id in {peer.card.id for peer in worker.roster()})


def test_a_lost_lookup_is_repeated_on_the_same_connection(linked):
    proxy, endpoint = linked
    lost = set()

    def lose_the_first_of_each(frame):
        if ".INFO." not in frame.subject or frame.subject in lost:
            return True
        lost.add(frame.subject)
        return False

    proxy.to_broker = lose_the_first_of_each
    endpoint("worker", role="crew").start()
    assert any(".CONSUMER.INFO." in subject for subject in lost)
    assert proxy.connections == 1


def test_a_lookup_on_a_slow_link_is_not_repeated(linked):
    proxy, endpoint = linked
    lookup = "$JS.API.CONSUMER.INFO.TASK_main."
    pings = Seen()
    inboxes = []

    def stall_at_the_lookup(frame):
        if frame.subject.startswith(lookup):
            proxy.stall("down")
            inboxes.append(frame.line.decode().split()[2])
        elif inboxes and frame.op == "PING":
            # On a slow link the answer is on its way before the ping arrives.
            proxy.resume()
            eventually(lambda: inboxes[0] in [each.subject for each in proxy.received])
            pings(frame)
        return True

    proxy.to_broker = stall_at_the_lookup
    endpoint("worker", role="slow").start()
    pings.wait()
    assert len(inboxes) == 1


def test_a_reconnecting_peer_beats_before_it_looks_for_its_consumers(linked):
    proxy, endpoint = linked
    # With so long an interval, the only heartbeat is that of the reconnect.
    worker = endpoint("worker", heartbeat_interval=600, presence_ttl=1800).start()
    subjects = []
    proxy.to_broker = lambda frame: subjects.append(frame.subject) or True
    worker.reconnect()
    steps = [each for each in subjects if each.startswith(("$KV.", "$JS.API.CONSUMER.INFO.DM"))]
    assert steps[0].startswith("$KV.cotal_presence_main.") and "CONSUMER.INFO" in steps[-1]
