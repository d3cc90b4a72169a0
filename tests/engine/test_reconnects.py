import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from cotal_sync._engine.engine import Engine
from cotal_sync.errors import (
    AuthenticationError,
    BrokerUnreachableError,
    DmDurableMissingError,
    EndpointStoppedError,
)
from tests.support import MAX_WAIT, Seen, echo, eventually, listen, on_both_meshes
from tests.support.logins import reconnects

UP = [("transport", True), ("connection", True)]
DOWN = [("transport", False), ("connection", False)]


def story(endpoint):
    seen = Seen()
    for name in ("transport", "connection"):
        endpoint.on(name, lambda event, name=name: seen((name, event.connected)))
    return seen


def announcing(*proxies):
    """Has a single broker's INFO name other addresses of itself, as a stand-in for a cluster."""

    def rewrite(frame):
        if frame.op != "INFO":
            return True
        urls = {"connect_urls": [f"127.0.0.1:{proxy.port}" for proxy in proxies]}
        return b"INFO %b\r\n" % json.dumps(json.loads(frame.line[5:]) | urls).encode()

    return rewrite


@on_both_meshes
def test_each_new_connection_is_announced_and_keeps_the_identity(mesh, proxy):
    peer = mesh.endpoint("a", servers=proxy.url)
    peer.on_dm(echo)
    events, servers, own_id = story(peer), listen(peer, "connection"), peer.id
    peer.start()
    peer.reconnect()
    proxy.cut()
    assert events.wait(10) == UP + DOWN + UP + DOWN + UP
    assert {event.server for event in servers} == {proxy.url}
    assert mesh.connect("b").ask(own_id, "hi").text == "hi"
    assert (proxy.connections, reconnects(peer)) == (3, 2)


@pytest.mark.mesh(auth=True, daemon=False)
def test_a_failed_bind_is_announced_and_never_reaches_the_roster(mesh, wire):
    peer = mesh.endpoint("a", creds=mesh.mint(provision=False))
    events = story(peer)
    with pytest.raises(DmDurableMissingError):
        peer.start()
    assert events.wait(3) == UP[:1] + DOWN
    assert wire.get("presence", peer.id) is None


def test_a_failed_first_connection_is_raised_and_may_be_tried_again(mesh, proxy):
    peer = mesh.endpoint("a", servers=proxy.url)
    proxy.cut(refuse=True)
    for call in (peer.start, lambda: peer.multicast("a", "hi")):
        with pytest.raises(BrokerUnreachableError):
            call()
    proxy.resume()
    assert peer.multicast("a", "hi").seq == 1
    assert peer.start().health()["state"] == "connected"


def test_an_outage_is_warned_of_once_and_ridden_out(mesh, proxy):
    peer = mesh.connect("a", servers=proxy.url)
    warnings = listen(peer, "warning")
    proxy.cut(refuse=True)
    for _ in range(2):
        with pytest.raises(BrokerUnreachableError):
            peer.reconnect()
    assert peer.health()["state"] == "reconnecting"
    sending = peer.futures.multicast("a", "hi", timeout=MAX_WAIT)
    proxy.resume()
    assert sending.result().seq == 1
    peer.stop()
    assert warnings.codes.count("broker-unreachable") == 1


def test_a_reconnect_that_cannot_dial_keeps_the_working_connection(mesh, proxy):
    peer = mesh.connect("a", servers=proxy.url)
    proxy.to_client = lambda frame: frame.connection == 0 or b"nonsense\r\n"
    with pytest.raises(BrokerUnreachableError):
        peer.reconnect()
    assert peer.multicast("a", "hi").seq == 1
    assert reconnects(peer) == 0


@pytest.mark.mesh(token="hunter2")
def test_a_refused_login_fails_calls_at_once_until_it_is_accepted_again(mesh, proxy):
    peer = mesh.connect("a", servers=proxy.url)
    errors = listen(peer, "error")
    proxy.to_broker = lambda frame: frame.line.replace(b"hunter2", b"revoked")
    proxy.cut()
    errors.wait_for_code("authentication-failed")
    with pytest.raises(AuthenticationError):
        peer.multicast("a", "hi", timeout=MAX_WAIT)
    proxy.to_broker = lambda frame: True
    eventually(lambda: peer.health()["state"] == "connected")
    assert peer.multicast("a", "hi").seq == 1


def test_stop_ends_a_reconnect_that_is_under_way(mesh, proxy):
    peer = mesh.connect("a", servers=proxy.url)
    proxy.to_client = lambda frame: frame.connection == 0
    with ThreadPoolExecutor(1) as pool:
        reconnecting = pool.submit(peer.reconnect, MAX_WAIT)
        eventually(lambda: proxy.connections == 2)
        peer.stop()
        assert isinstance(reconnecting.exception(MAX_WAIT), EndpointStoppedError)


@pytest.mark.mesh(token="hunter2")
def test_servers_are_tried_in_turn_and_a_refusal_outranks_an_absence(mesh, make_proxy):
    first, second = make_proxy(mesh), make_proxy(mesh)
    first.cut(refuse=True)
    with pytest.raises(AuthenticationError):
        mesh.connect("a", servers=[first.url, second.url], token="wrong")
    peer = mesh.connect("a", servers=[first.url, second.url])
    assert peer.health()["server"] == second.url
    first.resume()
    for _ in range(2):
        peer.reconnect()
        assert peer.health()["server"] == second.url
    second.cut(refuse=True)
    eventually(lambda: peer.health()["server"] == first.url)


def test_announced_nodes_are_used_and_forgotten_once_they_leave(mesh, make_proxy):
    given, leaving, staying = (make_proxy(mesh) for _ in range(3))
    given.to_client, staying.to_client = announcing(leaving, staying), announcing(staying)
    leaving.cut(refuse=True)
    peer = mesh.connect("a", servers=given.url)
    given.cut(refuse=True)
    eventually(lambda: peer.health()["server"] == staying.url)
    leaving.resume()
    staying.cut()
    eventually(lambda: reconnects(peer) == 2)
    assert (peer.health()["server"], leaving.connections) == (staying.url, 0)


def test_a_start_that_has_timed_out_spends_almost_nothing_on_its_goodbye(mesh, proxy, monkeypatch):
    budgets, stop = [], Engine.stop

    def noting_stop(node, timeout, *, exiting):
        budgets.append(timeout)
        return stop(node, timeout, exiting=exiting)

    monkeypatch.setattr(Engine, "stop", noting_stop)
    proxy.stall()
    with pytest.raises(BrokerUnreachableError):
        mesh.endpoint("alice", servers=proxy.url, timeout=MAX_WAIT).start(0.05)
    assert eventually(lambda: budgets) == [0.1]
