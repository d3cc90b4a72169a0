"""Leader kills, lame duck and planned reconnects on a real cluster with three replicas."""

import contextlib
import itertools
import os
import threading
from concurrent.futures import ThreadPoolExecutor, wait

import pytest

from cotal_sync.testing._broker import HOST, free_port
from tests.support import Seen, echo, eventually, listen
from tests.support.cluster import ELECTION, Cluster
from tests.support.proxy import Proxy
from tests.support.tls import Certificates

pytestmark = pytest.mark.timeout(400)

#: How many times each test repeats its fault.
ROUNDS = int(os.environ.get("COTAL_SYNC_TEST_CLUSTER_ROUNDS", "1"))
MOST_STEPS = 20_000
UID = "a" * 26
INBOX = f"dm_local-worker-{UID}"


@pytest.fixture(params=["open", "auth"])
def cluster(request):
    # A delivery that is lost with a leader comes again only after the ack wait.
    with Cluster(auth=request.param == "auth", ack_wait=3) as cluster:
        yield cluster
        assert cluster.permission_violations() == []


@contextlib.contextmanager
def repeating(step, pause=0.005):
    """Calls ``step`` with 0, 1, 2 and so on, until the block ends. Gives the results."""
    results = []
    done = threading.Event()

    def run():
        for number in range(MOST_STEPS):
            results.append(step(number))
            if done.wait(pause):
                return

    thread = threading.Thread(target=run)
    thread.start()
    try:
        eventually(lambda: len(results) > 20)
        yield results
    finally:
        done.set()
        thread.join()


def test_sends_outlive_their_streams_leader_and_are_stored_once(cluster, make_wire):
    for round in range(ROUNDS):
        leader = cluster.leader("CHAT")
        other = next(node for node in cluster.nodes if node is not leader)
        options = {"servers": other.url, "timeout": ELECTION}
        sender = cluster.connect(f"sender{round}", **options)
        # With a live member, the broker does not even say that no stream is listening.
        member = cluster.endpoint(f"member{round}", **options)
        posts = member.on_channel(f"news{round}", Seen())
        member.start()

        def send(number, sender=sender, channel=f"news{round}"):
            post = sender.futures.multicast(channel, data=number)
            return post, sender.futures.unicast("local.absent", data=number)

        before = make_wire(cluster).state("CHAT")["last_seq"]
        with repeating(send, pause=0.02) as sent:
            leader.kill()
            cluster.leader("CHAT")
        for futures in zip(*sent, strict=True):
            assert len({future.result().seq for future in futures}) == len(sent)
        assert make_wire(cluster).state("CHAT")["last_seq"] == before + len(sent)
        eventually(lambda posts=posts, sent=sent: len(posts) >= len(sent), ELECTION)
        assert sorted(post.data for post in posts) == list(range(len(sent)))
        assert sender.health()["retries"]["reconnects"] == 0
        for endpoint in (sender, member):
            endpoint.stop()
        cluster.heal()


@pytest.mark.parametrize("cluster", ["auth"], indirect=True)
def test_a_start_waits_for_an_election(cluster):
    leader = cluster.leader("CHAT")
    # Without two of its three nodes, the cluster can elect nobody.
    survivor, other = (node for node in cluster.nodes if node is not leader)
    peer = cluster.endpoint("a", servers=survivor.url, timeout=ELECTION)
    transports = peer.on("transport", Seen())
    leader.kill()
    other.kill()
    with ThreadPoolExecutor(1) as pool:
        starting = pool.submit(peer.start)
        eventually(lambda: not all(event.connected for event in transports), ELECTION)
        cluster.heal()
        assert starting.result().multicast("general", "hi").seq == 1


def test_an_endpoint_leaves_a_lame_duck_while_it_is_still_running(cleanup):
    # The node keeps its clients for longer than this test waits, so only the endpoint can move.
    slow = {"lame_duck_grace_period": f"{2 * ELECTION}s", "lame_duck_duration": f"{3 * ELECTION}s"}
    cluster = cleanup.enter_context(Cluster(auth=True, ack_wait=3, node_config=lambda _: slow))
    duck, home, _ = cluster.nodes
    bot = cluster.connect("bot", servers=home.url, timeout=ELECTION)
    bot.on_dm(echo)
    for round in range(ROUNDS):
        web = cluster.connect(f"web{round}", servers=duck.url, timeout=ELECTION)
        with repeating(
            lambda n, web=web: web.futures.ask(bot.id, str(n), timeout=ELECTION)
        ) as asks:
            duck.lame_duck()
            eventually(lambda web=web: cluster.node_of(web) not in (None, duck), ELECTION)
            assert "Closing existing clients" not in duck.log().rpartition("Server is ready")[2]
        assert [ask.result().text for ask in asks] == [str(n) for n in range(len(asks))]
        web.stop()
        duck.kill()
        cluster.heal()
    assert cluster.permission_violations() == []


def worker_away_from_its_inbox(cluster):
    """A worker that is not started, the node that leads its inbox, and the node that it dials."""
    # An inbox that outlives its process, and an ack wait that outlasts the test.
    options = {"actor": "worker", "lifecycle_uid": UID, "ack_wait": 3600, "timeout": ELECTION}
    cluster.connect("worker", **options).stop()
    leader = cluster.leader("DM", INBOX)
    other = next(node for node in cluster.nodes if node is not leader)
    return cluster.endpoint("worker", servers=other.url, **options), leader, other


@pytest.mark.parametrize("cluster", ["open"], indirect=True)
def test_planned_reconnects_and_stops_strand_no_dm_between_the_nodes(cluster):
    worker, _, _ = worker_away_from_its_inbox(cluster)
    sender = cluster.connect("sender", timeout=ELECTION)
    dms = Seen()
    numbers = itertools.count()

    def send(_):
        return [sender.futures.unicast("local.worker", data=next(numbers)) for _ in range(3)]

    worker.on_dm(dms)
    with repeating(send, pause=0.002):
        for _ in range(4 * ROUNDS):
            worker.start()
            dms.wait(len(dms) + 20)
            worker.reconnect()
            dms.wait(len(dms) + 20)
            worker.stop()
    worker.start()
    expected = set(range(next(numbers)))
    eventually(lambda: not expected - {dm.data for dm in dms})


@pytest.mark.parametrize("cluster", ["open"], indirect=True)
def test_acks_that_die_with_the_inboxs_leader_are_sent_again(cluster, make_wire):
    worker, leader, other = worker_away_from_its_inbox(cluster)
    worker.start()
    dms = Seen()
    killed = threading.Event()
    worker.on_dm(lambda dm: (dms(dm), killed.wait(ELECTION)))
    sender = cluster.connect("sender", servers=other.url, timeout=ELECTION)
    sender.unicast(worker.id, "first")
    dms.wait()
    leader.kill()
    killed.set()
    sender.unicast(worker.id, "second")
    eventually(lambda: "second" in dms.texts, ELECTION)
    cluster.leader("DM")
    wire = make_wire(cluster)
    eventually(lambda: wire.api(f"CONSUMER.INFO.DM_main.{INBOX}").get("num_ack_pending") == 0)


def test_tls_and_wss_move_to_a_node_that_is_announced_by_its_address(tmp_path):
    certificates = Certificates(tmp_path, host="localhost")
    ports = [free_port() for _ in range(3)]

    def listener(index):
        return {"websocket": {"host": HOST, "port": ports[index], "tls": certificates.config}}

    with Cluster(config={"tls": certificates.config}, node_config=listener) as cluster:
        doomed = cluster.nodes[0]
        endpoints = [
            cluster.connect("a", servers=url, tls=certificates.context, timeout=ELECTION)
            for url in (f"tls://localhost:{doomed.port}", f"wss://localhost:{ports[0]}")
        ]
        doomed.kill()
        for endpoint in endpoints:
            eventually(lambda e=endpoint: HOST in (e.health()["server"] or ""), ELECTION)
            assert endpoint.multicast("general", "moved").seq


def test_rows_that_expire_in_an_election_take_no_running_peer_offline():
    with Cluster(presence_ttl=2) as cluster:
        bucket = "KV_cotal_presence"
        other = next(node for node in cluster.nodes if node is not cluster.leader(bucket))
        options = {"servers": other.url, "timeout": ELECTION}
        peer = cluster.connect("peer", heartbeat_interval=1, **options)
        caller = cluster.endpoint("caller", **options)
        changes = listen(caller, "presence")
        caller.wait_for_peer("peer")
        cluster.kill_leader(bucket)
        peer.set_activity("back")  # This waits for the election.
        eventually(lambda: any(change.presence.activity == "back" for change in changes), ELECTION)
        assert "offline" not in [change.type for change in changes]


def test_a_watch_that_begins_in_an_election_calls_no_running_peer_unknown(cleanup):
    cluster = cleanup.enter_context(Cluster(presence_ttl=3))
    leader = cluster.leader("KV_cotal_presence")
    other = next(node for node in cluster.nodes if node is not leader)
    proxy = cleanup.enter_context(contextlib.closing(Proxy(other.port)))
    worker = cluster.connect("worker", servers=proxy.url, timeout=ELECTION)
    sender = cluster.endpoint("sender", servers=other.url, timeout=ELECTION)
    sender.unicast(worker.id, "by id, which needs no watch")
    # The worker's row expires in the election, and the sender sees the bucket before it is back.
    proxy.to_broker = lambda frame: not frame.subject.startswith("$KV.")
    leader.kill()
    sending = sender.futures.unicast("worker", "by name")
    eventually(lambda: sender.presence_view().fresh, ELECTION)
    wait([sending], timeout=0.6)
    proxy.to_broker = lambda frame: True
    assert sending.result().message.to == worker.id


def test_members_start_just_after_a_node_has_died(cluster):
    options = {"servers": cluster.urls, "timeout": ELECTION}
    cluster.connect("poster", **options).multicast("news", "old")
    members = [cluster.endpoint(f"member{number}", **options) for number in range(12)]
    replays = [member.on_channel("news", Seen(), replay=True) for member in members]
    leader = cluster.gather_leaders()
    next(node for node in cluster.nodes if node is not leader).kill()
    with ThreadPoolExecutor(len(members)) as pool:
        list(pool.map(lambda member: member.start(), members))
    assert all(replay.wait()[0].text == "old" for replay in replays)


def test_watches_that_were_put_on_a_dead_node_are_not_left_there():
    with Cluster() as cluster:
        leader = cluster.gather_leaders()
        members = [
            cluster.endpoint(f"member{number}", servers=leader.url, timeout=ELECTION)
            for number in range(8)
        ]
        next(node for node in cluster.nodes if node is not leader).kill()
        with ThreadPoolExecutor(len(members)) as pool:
            list(pool.map(lambda member: member.start().roster(), members))
            list(pool.map(lambda member: member.stop(), members))
        eventually(lambda: not cluster.consumer_names("KV_cotal_presence_main"))


def test_a_history_consumer_that_outlives_its_threshold_gives_up_its_name(make_wire):
    with Cluster() as cluster:
        wire = make_wire(cluster)
        reader = cluster.connect("reader", timeout=ELECTION)
        reader.multicast("general", "hello")
        name = wire.inbox(reader)["name"].replace("dm_", "chathist_", 1)
        config = {"name": name, "filter_subject": "cotal.main.chat.local.nobody.none"}
        config |= {"ack_policy": "none", "inactive_threshold": 2 * 10**9}
        request = {"stream_name": "CHAT_main", "config": config}
        assert "error" not in wire.api(f"CONSUMER.CREATE.CHAT_main.{name}", request)
        # An open pull keeps it, as does an election in which the request to delete it is lost.
        wire.subscribe("_INBOX.stuck")
        pull = {"batch": 1, "expires": 600 * 10**9}
        wire.publish(f"$JS.API.CONSUMER.MSG.NEXT.CHAT_main.{name}", pull, reply="_INBOX.stuck")
        assert [post.text for post in reader.channel_history("general", timeout=30)] == ["hello"]
