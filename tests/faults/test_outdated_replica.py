"""Reads of the roster on a real cluster, one of whose nodes is cut off from the others."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest

from cotal_sync import CotalTimeoutError
from cotal_sync.testing._broker import HOST, free_port
from tests.support import eventually
from tests.support.cluster import ELECTION, Cluster
from tests.support.presence import STREAM, statuses
from tests.support.slow_link import SlowLink

# Each read goes to a random replica, so there are many.
READERS = 12


@pytest.mark.timeout(400)
def test_a_read_gives_the_leaders_roster_or_none(cleanup, make_wire):
    ports = [free_port() for _ in range(3)]
    links = [cleanup.enter_context(contextlib.closing(SlowLink(port, 0))) for port in ports]

    def route_the_last_node_through_the_links(index):
        direct = [f"nats://{HOST}:{port}" for port in ports[:2]]
        cluster = {
            "name": "test",
            "listen": f"{HOST}:{ports[index]}",
            "advertise": links[index].url.removeprefix("nats://"),
            "routes": [link.url for link in links[:2]] if index == 2 else direct,
        }
        return {"cluster": cluster}

    cluster = Cluster(presence_ttl=600, node_config=route_the_last_node_through_the_links)
    cleanup.enter_context(cluster)
    healthy, _, cut_off = cluster.nodes
    wire = make_wire(cluster)

    def is_led_by_the_healthy_node():
        leader = cluster.leader("KV_cotal_presence")
        if leader is not healthy:
            wire.api(f"STREAM.LEADER.STEPDOWN.{STREAM}", {"placement": {"preferred": healthy.name}})
        return leader is healthy

    eventually(is_led_by_the_healthy_node, ELECTION)
    worker = cluster.connect("worker", servers=healthy.url, watch_presence=False, timeout=ELECTION)
    options = {"read_once": True, "timeout": ELECTION}
    near, far = (
        [cluster.connect("reader", servers=node.url, **options) for _ in range(READERS)]
        for node in (healthy, cut_off)
    )

    def read(reader, timeout):
        try:
            return statuses(reader.read_presence(timeout=timeout))["worker"]
        except CotalTimeoutError:
            return "no answer"

    for link in links:
        link.is_cut = True
    worker.set_status("working")  # The node that is cut off keeps the earlier row.
    with ThreadPoolExecutor(2 * READERS) as pool:
        from_near = pool.map(read, near, [ELECTION] * READERS)
        assert set(pool.map(read, far, [0.7] * READERS)) == {"no answer"}
        assert set(from_near) == {"working"}
