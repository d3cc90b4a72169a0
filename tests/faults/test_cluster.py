"""A real cluster of three nodes, which loses the one that the endpoints are connected to."""

import threading
from collections import Counter

import pytest

from cotal_sync.testing._broker import HOST, free_port
from tests.support import Seen, echo, eventually

# The killed node may lead the cluster's metadata, and an election takes up to ten seconds a try.
ELECTION = 90
MOST_DMS = 5000


@pytest.fixture
def nodes(make_mesh):
    """Cotal's streams have one replica, and the tag keeps them all off the first node."""
    routes = [f"nats://{HOST}:{free_port()}" for _ in range(3)]

    def node(index, tags):
        listen = routes[index].removeprefix("nats://")
        cluster = {"name": "faults", "listen": listen, "advertise": listen, "routes": routes}
        return make_mesh(
            config={"server_name": f"node{index}", "server_tags": tags, "cluster": cluster}
        )

    return [node(0, ["!jetstream"]), node(1, []), node(2, [])]


def has_leader(nodes):
    return any("Self is new JetStream cluster metadata leader" in node.log() for node in nodes)


@pytest.mark.timeout(400)
def test_endpoints_move_to_another_node_and_lose_nothing(nodes, make_wire):
    doomed, *survivors = nodes
    eventually(lambda: has_leader(nodes), ELECTION)
    # Each is told of the doomed node only, and learns of the others from it.
    options = {"timeout": ELECTION, "ack_wait": 2}
    worker = doomed.connect("worker", role="crew", **options)
    sender = doomed.connect("sender", **options)
    dms = worker.on_dm(Seen())
    worker.on_task(echo)
    wire = make_wire(survivors[0])
    hosts = {stream["cluster"]["leader"] for stream in wire.api("STREAM.LIST")["streams"]}
    assert hosts <= {"node1", "node2"}
    assert worker.health()["server"] == sender.health()["server"] == doomed.url

    futures, moved = [], threading.Event()

    def send_throughout():
        for number in range(MOST_DMS):
            futures.append(sender.futures.unicast(worker.id, data=number))
            if moved.wait(0.005):
                return

    sending = threading.Thread(target=send_throughout)
    sending.start()
    try:
        dms.wait(20)
        doomed.kill()
        elsewhere = {node.url for node in survivors}
        eventually(lambda: {e.health()["server"] for e in (worker, sender)} <= elsewhere, ELECTION)
    finally:
        moved.set()
        sending.join()

    futures.append(sender.futures.unicast("worker", data=len(futures)))
    receipts = [future.result() for future in futures]
    eventually(lambda: {dm.data for dm in dms} == set(range(len(futures))), ELECTION)
    stored = Counter(envelope["id"] for _, _, envelope in wire.stored("DM"))
    assert stored == Counter(receipt.id for receipt in receipts)
    assert sender.ask_role("crew", "still there?", timeout=ELECTION).text == "still there?"
