"""A slow link is kept, a dead one is replaced, and a bad address does not use up the timeout."""

import contextlib
import socket
import threading

import pytest

import cotal_sync
from cotal_sync._nats import connection, transport
from cotal_sync._nats.keepalive import BACKLOG, Keepalive
from cotal_sync._runtime.eventloop import EventLoop
from cotal_sync.errors import BrokerUnreachableError, TlsError
from tests.support import MAX_WAIT, Seen, echo, eventually
from tests.support.logins import reconnects
from tests.support.scripted import ScriptedSocket, on_a_loop


class Link:
    """A stand-in for a transport, whose queues the test sets before each look."""

    received = 0
    stuck = 0

    def unsent(self):
        return self.stuck

    def looks_survived(self, *, wrote=0, drains=0, writes=0, arrives=0, mid_frame=False):
        keepalive = Keepalive(self)
        keepalive.wrote(wrote)
        for look in range(50):
            self.received = look * arrives
            if not keepalive.is_alive(mid_frame=mid_frame):
                return look
            self.stuck = max(0, self.stuck - drains)
            keepalive.wrote(writes)
        return "all"


@pytest.mark.parametrize(
    ("stuck", "traffic", "survived"),
    [
        (0, {}, 2),
        (10**6, {"wrote": 10**6, "drains": 1000}, "all"),
        (10**6, {"wrote": 10**6}, 2),
        (0, {"wrote": 2 * BACKLOG}, 4),
        (0, {"wrote": 10**8}, 8),
        (0, {"writes": 10**6}, 2),
        (0, {"arrives": 1000}, 2),
        (0, {"arrives": 10**6}, 8),
        (0, {"arrives": 1000, "mid_frame": True}, "all"),
        (0, {"mid_frame": True}, 2),
    ],
    ids=[
        "silence",
        "a slow upload",
        "a stuck upload",
        "an upload that a proxy holds",
        "a huge upload that a proxy holds",
        "writes that vanish",
        "only the broker's bytes",
        "a flood of the broker's bytes",
        "a slow download",
        "a stuck download",
    ],
)
def test_how_long_a_link_without_pongs_is_kept(stuck, traffic, survived):
    link = Link()
    link.stuck = stuck
    assert link.looks_survived(**traffic) == survived


@on_a_loop
async def test_a_pong_alone_proves_a_link(monkeypatch):
    monkeypatch.setattr(connection, "_PING_INTERVAL", 0.002)
    socket, pings = ScriptedSocket(), 0
    while not socket.conn.closed and pings < 20:
        for _ in range((await socket.lines()).count(["PING"])):
            pings += 1
            socket.feed(b"PONG\r\n" if pings <= 10 else b"PING\r\n")
    assert pings > 10 and socket.conn.closed == "it stopped answering pings"


def test_a_link_that_carries_only_the_brokers_bytes_is_replaced(mesh, proxy, monkeypatch):
    mesh.connect("chatty", heartbeat_interval=0.05)
    monkeypatch.setattr(connection, "_PING_INTERVAL", 0.5)
    peer = mesh.connect("a", servers=proxy.url)
    broken = proxy.connections - 1
    proxy.to_broker = lambda frame: frame.connection != broken
    assert peer.multicast("general", "hi", timeout=MAX_WAIT).seq == 1
    assert reconnects(peer) >= 1


def test_the_socket_reports_an_upload_as_it_drains(mesh, proxy):
    peer = mesh.connect("a", servers=proxy.url, timeout=MAX_WAIT)
    link = peer._sessions.running().base_engine.connections.conn.socket.transport
    proxy.stall("up")
    peer.futures.multicast("general", "this one stops the proxy from reading")
    sending = peer.futures.multicast("general", "x" * 1_000_000)
    eventually(lambda: link.unsent() > 100_000)
    proxy.resume()
    sending.result()
    eventually(lambda: link.unsent() == 0)


def test_a_heartbeat_does_not_wait_behind_a_backlog_of_sends(mesh, proxy):
    peer = mesh.connect("a", servers=proxy.url, timeout=4 * MAX_WAIT)
    proxy.throttle(100_000)
    sends = [peer.futures.multicast("general", "x" * 10_000) for _ in range(400)]
    peer.set_status("working")
    assert sum(send.done() for send in sends) < 100
    proxy.throttle(None)
    assert [send.result().seq for send in sends] == list(range(1, 401))


@pytest.mark.parametrize("first", ["drops connections", "never greets"])
def test_a_names_dead_first_address_gives_way_to_the_next(mesh, monkeypatch, cleanup, first):
    dead = cleanup.enter_context(socket.create_server(("127.0.0.1", 0), backlog=0))
    if first == "drops connections":
        # Once its backlog is full, the kernel ignores further attempts.
        for _ in range(3):
            filler = cleanup.enter_context(socket.socket())
            filler.setblocking(False)
            filler.connect_ex(dead.getsockname())

    async def resolve(loop, host, port, **hints):
        addresses = (dead.getsockname(), ("127.0.0.1", port))
        return [(socket.AF_INET, socket.SOCK_STREAM, 6, "", address) for address in addresses]

    monkeypatch.setattr(EventLoop, "getaddrinfo", resolve)
    peer = mesh.connect("a", servers=f"localhost:{mesh.port}", timeout=MAX_WAIT)
    assert peer.multicast("general", "hi").seq == 1


def test_a_tls_first_broker_needs_no_option(make_mesh, certificates):
    tls = certificates.config | {"handshake_first": True}
    mesh = make_mesh(auth=True, daemon=False, config={"tls": tls})
    with pytest.raises(TlsError, match="certificate verify failed"):
        mesh.connect("a", tls=True)
    with pytest.raises(BrokerUnreachableError, match="handshake_first needs cotals://"):
        mesh.connect("a", timeout=0.2)
    link = mesh.link.replace("cotal:", "cotals:")
    with cotal_sync.connect(link, name="a", creds=mesh.mint(), tls=certificates.context) as peer:
        peer.on_dm(echo)
        peer.reconnect()
        assert peer.ask(peer.id, "hi").text == "hi"


def test_a_tls_first_broker_that_hangs_up_on_a_plain_client_is_named(make_mesh, certificates):
    tls = certificates.config | {"handshake_first": True, "timeout": 0.1}
    with pytest.raises(BrokerUnreachableError, match=r"hung up.*handshake_first needs cotals://"):
        make_mesh(config={"tls": tls}).connect("a", timeout=MAX_WAIT)


def test_a_slow_plain_greeting_is_not_taken_for_a_tls_fault(make_mesh, certificates, monkeypatch):
    mesh = make_mesh(config={"tls": certificates.config})
    monkeypatch.setattr(transport, "_TLS_FIRST_AFTER", 0)
    heard = Seen()

    def pump(source, sink):
        with contextlib.suppress(OSError):
            while data := source.recv(65536):
                sink.sendall(data)
            sink.shutdown(socket.SHUT_RDWR)

    def greet_late_then_relay():
        with door.accept()[0] as client:
            heard(client.recv(65536))
            client.sendall(b'INFO {"tls_required":true}\r\n')
            with (
                door.accept()[0] as near,
                socket.create_connection(("127.0.0.1", mesh.port)) as far,
            ):
                threading.Thread(target=pump, args=(near, far), daemon=True).start()
                pump(far, near)

    with socket.create_server(("127.0.0.1", 0)) as door:
        threading.Thread(target=greet_late_then_relay, daemon=True).start()
        url = f"tls://127.0.0.1:{door.getsockname()[1]}"
        with mesh.connect("a", servers=url, tls=certificates.context) as peer:
            assert peer.multicast("general", "hi").seq == 1
    assert heard[0].startswith(b"\x16\x03")
