"""What a broker says after its greeting: limits, errors, and which JetStream domain it is in."""

import json
import time

import pytest

import cotal_sync
from cotal_sync.errors import BrokerError, MessageTooLargeError, PermissionDeniedError
from cotal_sync.testing._broker import HOST, free_port
from tests.support import MAX_WAIT, Seen, echo, eventually
from tests.support.logins import reconnects
from tests.support.scripted import ScriptedSocket, on_a_loop


def account(**limits):
    users = [{"user": "u", "password": "p"}]
    accounts = {"A": {"jetstream": "enabled", "limits": limits, "users": users}}
    return {"accounts": accounts, "no_auth_user": "u"}


@pytest.mark.mesh(config=account(max_payload=65536))
def test_an_accounts_own_payload_limit_fails_only_the_large_message(mesh):
    caller = mesh.endpoint("a")
    with pytest.raises(MessageTooLargeError) as refusal:
        caller.multicast("general", "x" * 100_000)
    assert refusal.value.limit == 65536
    assert (caller.multicast("general", "small").seq, reconnects(caller)) == (1, 0)


@on_a_loop
async def test_later_info_lines_add_nodes_and_announce_lame_duck_once():
    socket = ScriptedSocket(connect_urls=["old:1"])
    notices = Seen()
    socket.conn.on_lame_duck = lambda: notices(True)
    urls = ["new:2", "user@evil:3", "ws://evil:4", "evil:5/path", None]
    for _ in range(2):
        socket.feed(b"INFO %b\r\n" % json.dumps({"connect_urls": urls, "ldm": True}).encode())
    assert [node.url for node in socket.conn.nodes] == ["nats://new:2", "nats://old:1"]
    assert (list(notices), socket.conn.closed) == ([True], None)


def test_a_lame_duck_with_no_other_node_is_used_to_the_end(mesh, proxy):
    peer = mesh.connect("a", servers=proxy.url)

    def announce(frame):
        if frame.connection:
            return b"this is no broker\r\n"
        return frame.line + frame.body + b'\r\nINFO {"ldm":true}\r\n' if frame.body else True

    proxy.to_client = announce
    peer.multicast("general", "first")
    eventually(lambda: proxy.connections > 1)
    assert (peer.multicast("general", "second").seq, reconnects(peer)) == (2, 0)
    proxy.to_client = lambda frame: True
    eventually(lambda: reconnects(peer) == 1)


@pytest.mark.mesh(config={"max_subscriptions": 12})
def test_one_subscription_too_many_fails_only_its_join(mesh):
    peer = mesh.connect("a")
    peer.on_dm(echo)
    peer.ask(peer.id, "the inbox has its subscription now")
    with pytest.raises(PermissionDeniedError, match="max_subscriptions"):
        for number in range(20):
            peer.join_channel(f"channel{number}")
    assert (peer.ask(peer.id, "hi").text, reconnects(peer)) == ("hi", 0)


@on_a_loop
async def test_a_refusal_that_names_no_subject_finds_its_subscription():
    socket = ScriptedSocket()
    refused = Seen()
    for subject in "abc":
        socket.conn.subscribe(subject, print, refused.append)
    assert (await socket.lines()).count(["PING"]) == 2
    socket.feed(b"PONG\r\n-ERR 'maximum subscriptions exceeded'\r\nPONG\r\n")
    socket.feed(b"-ERR 'Invalid Publish Subject'\r\n")
    assert [error.subject for error in refused] == ["b"]
    assert (len(socket.reported), socket.conn.closed) == (1, None)


def test_an_error_that_ends_every_connection_is_met_with_longer_and_longer_pauses(mesh, proxy):
    peer = mesh.connect("a", servers=proxy.url, timeout=MAX_WAIT)
    dismissed = {}

    def dismiss(frame):
        if frame.op == "HPUB":
            dismissed[frame.connection] = time.monotonic()
        return frame.op != "HPUB" or b"NONSENSE\r\n"

    proxy.to_broker = dismiss
    sending = peer.futures.multicast("general", "hi")
    eventually(lambda: len(dismissed) >= 4)
    proxy.to_broker = lambda frame: True
    assert dismissed[3] - dismissed[2] >= 0.8
    assert sending.result().seq == 1


def test_the_limit_on_consumers_is_explained(mesh, wire):
    mesh.connect("a").multicast("general", "hi")
    for stream in ("DM_main", "CHAT_main", "KV_cotal_presence_main"):
        wire.api(f"CONSUMER.CREATE.{stream}", {"stream_name": stream, "config": {"name": "x"}})
        config = wire.api(f"STREAM.INFO.{stream}")["config"]
        assert "error" not in wire.api(f"STREAM.UPDATE.{stream}", config | {"max_consumers": 1})
    with pytest.raises(BrokerError, match="as many consumers as the broker allows") as refusal:
        mesh.connect("b")
    assert refusal.value.err_code == 10026


@pytest.fixture
def leaf_of_a_hub(make_mesh, tmp_path):
    """Starts a hub in the domain ``hub`` with a peer ``bot``, and gives a maker of leaf nodes."""
    trunk = f"{HOST}:{free_port()}"
    store = {"store_dir": str(tmp_path / "hub"), "domain": "hub"}
    hub = make_mesh(config={"jetstream": store, "leafnodes": {"listen": trunk}})
    bot = hub.connect("bot")
    bot.on_dm(echo)

    def leaf(make_wire, **config):
        remotes = {"leafnodes": {"remotes": [{"url": f"nats://{trunk}"}]}}
        node = make_mesh(config=remotes | config)
        heard = make_wire(node).subscribe("linked")
        wire = make_wire(hub)
        eventually(lambda: wire.publish("linked") or heard)
        return node

    return leaf


def test_a_leaf_node_in_a_domain_of_its_own_is_refused(leaf_of_a_hub, make_wire, tmp_path):
    store = {"store_dir": str(tmp_path / "edge"), "domain": "edge"}
    leaf = leaf_of_a_hub(make_wire, jetstream=store)
    with pytest.raises(BrokerError, match=r"domain 'edge'.*connect to the hub"):
        leaf.connect("web")
    assert not make_wire(leaf).api("STREAM.NAMES")["streams"]
    with cotal_sync.connect(servers=leaf.url, space="local", name="web") as peer:
        assert peer.multicast("general", "a space of the leaf's own").seq == 1


def test_a_leaf_node_without_jetstream_works_once_it_knows_the_domain(leaf_of_a_hub, make_wire):
    with pytest.raises(BrokerError, match="default_js_domain"):
        leaf_of_a_hub(make_wire, jetstream=False).connect("web")
    leaf = leaf_of_a_hub(make_wire, jetstream=False, default_js_domain={"$G": "hub"})
    assert leaf.connect("web").ask("bot", "hi").text == "hi"
