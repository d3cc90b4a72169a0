"""Dialling, logging in, TLS and WebSocket, and the hooks into nats-py that they rest on."""

import asyncio
import gc
import json
import re
import socket
import ssl
import struct
import sys
import threading
import time

import aiohappyeyeballs
import psutil
import pytest

import cotal_sync
from cotal_sync._nats import transport
from cotal_sync._nats.client import Socket
from cotal_sync._nats.connection import Connection
from cotal_sync._nats.scope import poll
from cotal_sync.errors import (
    AuthenticationError,
    BrokerTooOldError,
    BrokerUnreachableError,
    ConnectError,
    CredentialExpiredError,
    PermissionDeniedError,
    TlsError,
)
from cotal_sync.testing._broker import free_port
from tests.support import MAX_WAIT, Seen, echo, eventually, listen
from tests.support.logins import Creds, logins, reconnects
from tests.support.tls import Certificates


def sockets_to(port):
    return [c for c in psutil.Process().net_connections() if c.raddr and c.raddr.port == port]


def rewrite_info(**members):
    def rewrite(frame):
        if frame.op != "INFO":
            return True
        return b"INFO %b\r\n" % json.dumps(json.loads(frame.line[5:]) | members).encode()

    return rewrite


def exercise(mesh, endpoint):
    """Small and large messages, a planned reconnect and a broker restart."""
    mesh_is_back = Seen()
    endpoint.on_dm(echo)
    assert endpoint.ask(endpoint.id, "hi").text == "hi"
    endpoint.reconnect()
    large = "é" * 300_000
    assert endpoint.ask(endpoint.id, large).text == large
    endpoint.on("connection", lambda event: event.connected and mesh_is_back(event))
    mesh.restart()
    mesh_is_back.wait()
    asks = [endpoint.futures.ask(endpoint.id, str(n)) for n in range(50)]
    assert [ask.result().text for ask in asks] == [str(n) for n in range(50)]


def test_no_broker_is_reported_with_the_remedy():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        port = reserved.getsockname()[1]
        for scheme in ("nats", "ws"):
            url = f"{scheme}://127.0.0.1:{port}"
            with pytest.raises(BrokerUnreachableError, match=f"no broker at {url}.*cotal-sync up"):
                cotal_sync.connect(name="a", servers=url)


@pytest.mark.parametrize("scheme", ["nats", "ws"])
def test_a_silent_listener_is_reported_at_the_timeout_and_let_go(scheme):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        with pytest.raises(BrokerUnreachableError, match=r"no broker answered.*check the address"):
            cotal_sync.connect(name="a", servers=f"{scheme}://127.0.0.1:{port}", timeout=0.2)
        eventually(lambda: not sockets_to(port))


def test_a_listener_that_is_no_broker_gets_no_secret():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        heard = Seen()

        def greet():
            with listener.accept()[0] as client:
                client.sendall(b"220 mail ready\r\n")
                heard(client.recv(1000))

        threading.Thread(target=greet, daemon=True).start()
        with pytest.raises(BrokerUnreachableError, match="expecting INFO"):
            cotal_sync.connect(f"cotal://hunter2@127.0.0.1:{listener.getsockname()[1]}/s", name="a")
        assert heard.wait() == [b""]


def test_an_old_broker_is_refused_before_any_publish(mesh, proxy):
    # The proxy stands in for an old broker by rewriting the version of a new one.
    for version in ("2.11.9", None):
        proxy.to_client = rewrite_info(version=version)
        with pytest.raises(BrokerTooOldError, match=f"{version}.*2.12 or later"):
            mesh.connect("a", servers=proxy.url)
    assert proxy.published() == []


@pytest.mark.parametrize(
    "login",
    [{"token": "t0k/en@:%"}, {"user": "me", "password": "p@ss/w:rd é"}],
    ids=["token", "user"],
)
def test_a_shared_secret_works_in_a_link_and_a_wrong_one_is_named(make_mesh, login):
    mesh = make_mesh(**login)
    with cotal_sync.connect(mesh.link, name="a") as peer:
        peer.on_dm(echo)
        assert mesh.connect("b", **login).ask("a", "hi").text == "hi"
    for wrong, words in [
        (dict.fromkeys(login, "wrong"), "check the token, password or credentials"),
        ({}, "none was given"),
    ]:
        with pytest.raises(AuthenticationError, match=words):
            cotal_sync.connect(name="a", servers=mesh.url, **wrong)


@pytest.mark.parametrize("after_connect", [False, True])
@pytest.mark.parametrize(
    ("words", "error"),
    [
        (b"Authorization Violation", AuthenticationError),
        (b"User Authentication Expired", CredentialExpiredError),
    ],
)
def test_a_refusal_is_recognised_when_a_reset_follows_it(words, error, after_connect, monkeypatch):
    connected, start_connection = threading.Event(), aiohappyeyeballs.start_connection

    async def connect_and_say_so(*args, **options):
        sock = await start_connection(*args, **options)
        connected.set()
        return sock

    monkeypatch.setattr(aiohappyeyeballs, "start_connection", connect_and_say_so)
    greeting = b'INFO {"auth_required":true}\r\n'
    with socket.create_server(("127.0.0.1", 0)) as listener:

        def refuse():
            with listener.accept()[0] as client:
                client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
                client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                connected.wait(MAX_WAIT)  # A reset during connect() would hide everything.
                if after_connect:
                    client.sendall(greeting)
                    eventually(lambda: b"PING" in client.recv(65536, socket.MSG_PEEK))
                client.sendall(greeting * (not after_connect) + b"-ERR '%b'\r\n" % words)

        threading.Thread(target=refuse, daemon=True).start()
        with pytest.raises(error):
            cotal_sync.connect(name="a", servers=f"127.0.0.1:{listener.getsockname()[1]}")


def test_creds_for_an_open_broker_are_a_mistake_that_is_named(mesh):
    with pytest.raises(AuthenticationError, match="does not use credentials"):
        mesh.connect("a", creds=Creds().text)


def test_a_broker_that_turns_the_connection_away_is_not_called_absent(make_mesh):
    mesh = make_mesh(config={"max_connections": 1})
    mesh.connect("a")
    with pytest.raises(ConnectError, match=r"hung up during the login.*max_connections"):
        mesh.connect("b")


@pytest.mark.mesh(auth=True, daemon=False, config={"max_control_line": 4096})
def test_a_control_line_too_short_for_the_jwt_is_named(mesh):
    with pytest.raises(ConnectError, match="max_control_line"):
        mesh.connect("a")


def test_the_brokers_pings_are_answered(mesh, proxy):
    proxy.to_client = lambda frame: frame.line + b"PING\r\n" if frame.op == "PONG" else True
    peer = mesh.connect("a", servers=proxy.url, channels=["a"])
    pongs = sum(frame.op == "PONG" for frame in proxy.received)
    assert pongs > 1, "one PING must come with the login, and another after it"
    eventually(lambda: sum(frame.op == "PONG" for frame in proxy.sent) >= pongs)
    assert (logins(proxy)[0]["name"], reconnects(peer)) == ("cotal:a", 0)


@pytest.mark.mesh(token="hunter2")
def test_required_tls_refuses_a_plain_broker_and_sends_it_nothing(
    mesh, proxy, certificates, monkeypatch
):
    # A broker that is slow to greet would be offered a TLS handshake.
    monkeypatch.setattr(transport, "_TLS_FIRST_AFTER", MAX_WAIT)
    link = f"://hunter2@127.0.0.1:{proxy.port}/main"
    for scheme, options in [
        ("cotals", {}),
        ("cotal", {"tls": True}),
        ("cotal", {"tls": certificates.context}),
        ("cotal", {"servers": f"tls://127.0.0.1:{proxy.port}"}),
    ]:
        with pytest.raises(TlsError, match="does not offer it"):
            cotal_sync.connect(scheme + link, name="a", **options)
    assert (proxy.connections, proxy.sent) == (4, [])


def test_tls_needs_a_trusted_certificate_and_then_carries_everything(make_mesh, certificates):
    mesh = make_mesh(auth=True, daemon=False, config={"tls": certificates.config})
    for options in ({}, {"tls": True}):
        with pytest.raises(TlsError, match=r"certificate verify failed.*SSLContext"):
            mesh.connect("a", **options)
    link = mesh.link.replace("cotal:", "cotals:")
    with cotal_sync.connect(link, name="a", creds=mesh.mint(), tls=certificates.context) as peer:
        exercise(mesh, peer)
    eventually(lambda: not sockets_to(mesh.port))


def test_a_certificate_for_another_address_is_refused(make_mesh, tmp_path):
    certificates = Certificates(tmp_path, host="127.0.0.2")
    mesh = make_mesh(config={"tls": certificates.config})
    with pytest.raises(TlsError, match="mismatch"):
        mesh.connect("a", tls=certificates.context)


@pytest.mark.parametrize("scheme", ["ws", "wss"])
def test_a_websocket_carries_everything(make_mesh, certificates, scheme):
    port, secure = free_port(), scheme == "wss"
    listener = {"host": "127.0.0.1", "port": port, "handshake_timeout": MAX_WAIT}
    listener |= {"tls": certificates.config} if secure else {"no_tls": True}
    mesh = make_mesh(auth=True, daemon=False, config={"websocket": listener})
    options = {"servers": f"{scheme}://127.0.0.1:{port}", "tls": secure and certificates.context}
    with pytest.raises(AuthenticationError):
        mesh.connect("a", creds=Creds().text, **options)
    if secure:
        with pytest.raises(TlsError, match="SSLContext"):
            mesh.connect("a", servers=options["servers"])
    with mesh.connect("a", bearer=mesh.bearer(), **options) as peer:
        errors = listen(peer, "error")
        exercise(mesh, peer)
        with pytest.raises(PermissionDeniedError):
            peer.multicast("secret", "no")
        assert peer.health()["server"] == options["servers"]
    assert not errors
    eventually(lambda: not sockets_to(port))


def test_a_websocket_answers_the_brokers_pings(make_mesh):
    port = free_port()
    listener = {"host": "127.0.0.1", "port": port, "no_tls": True}
    quick = {"ping_interval": "20ms", "ping_max": 10_000, "trace": True}
    mesh = make_mesh(config={"websocket": listener} | quick)
    mesh.connect("a", servers=f"ws://127.0.0.1:{port}")
    eventually(lambda: len(re.findall(r"wid:.*<<- \[PONG\]", mesh.log())) >= 2)


def test_a_websocket_without_aiohttp_names_the_extra(monkeypatch, proxy):
    monkeypatch.setitem(sys.modules, "aiohttp", None)
    with pytest.raises(ConnectError, match=r"needs aiohttp.*'websocket' extra"):
        cotal_sync.connect(name="a", servers=f"ws://127.0.0.1:{proxy.port}")
    assert proxy.connections == 0


def test_a_ping_that_overtakes_the_logins_pong_does_not_fail_the_login(mesh, proxy):
    proxy.to_client = lambda frame: frame.op != "PONG" or b"PING\r\nPING\r\nPONG\r\n"
    assert mesh.connect("a", servers=proxy.url).unicast("local.b", "hi").seq == 1
    assert proxy.connections == 1


async def opened(server, login):
    link = Socket(server, login)
    await link.open(MAX_WAIT)
    return link


async def assert_lost(conn):
    assert await poll(lambda: conn.closed, time.monotonic() + MAX_WAIT)
    assert await conn.socket.wait_closed(time.monotonic() + MAX_WAIT)


@pytest.mark.parametrize("broken_by", ["us", "the broker", "a reset"])
def test_a_connection_that_breaks_under_writes_is_lost_in_silence(listener, caplog, broken_by):
    mesh, server, login = listener

    async def write_until_lost():
        link = await opened(server, login)
        conn = Connection(link, "_INBOX", pytest.fail)
        if broken_by == "a reset":
            # A process that dies with bytes unread resets its connections.
            mesh.freeze()
            conn.flush()
            await asyncio.sleep(0.05)
        (link.transport.abort if broken_by == "us" else mesh.kill)()
        deadline = time.monotonic() + MAX_WAIT
        while not conn.closed and time.monotonic() < deadline:
            for _ in range(10 * (broken_by != "a reset")):
                link.transport.write(b"PING\r\n")
            await asyncio.sleep(0)
        await assert_lost(conn)

    asyncio.run(write_until_lost())
    gc.collect()  # asyncio logs a task's unseen failure when it frees the task.
    assert not caplog.records
    assert not sockets_to(int(server.url.rpartition(":")[2]))


def test_a_broker_that_dies_during_the_login_fails_it(listener):
    mesh, server, login = listener

    async def fail():
        link = Socket(server, login)
        link.transport.write = lambda data: mesh.kill()
        with pytest.raises(BrokerUnreachableError, match="hung up during the login"):
            await link.open(MAX_WAIT)
        assert await link.wait_closed(time.monotonic() + MAX_WAIT)

    asyncio.run(fail())


def test_a_connection_that_breaks_just_after_the_login_is_lost(listener):
    async def lose():
        link = await opened(*listener[1:])
        link.transport.abort()
        await asyncio.sleep(0.01)
        await assert_lost(Connection(link, "_INBOX", pytest.fail))

    asyncio.run(lose())


def test_a_refused_login_is_an_error_and_nothing_in_the_log(listener, certificates, caplog):
    _, server, login = listener
    tls = login.tls.required and certificates.context
    with pytest.raises(AuthenticationError):
        cotal_sync.connect(name="a", servers=server.url, tls=tls, token="wrong")
    assert not caplog.records


@pytest.mark.parametrize("garbage", [b"MSG a 1 x\r\n", b"INFO {\r\n", b"INFO 1\r\n"])
def test_a_connection_that_brings_garbage_is_replaced(mesh, proxy, garbage):
    peer = mesh.connect("a", servers=proxy.url, timeout=MAX_WAIT)
    proxy.to_client = lambda frame: frame.connection > 0 or garbage
    assert peer.multicast("general", "hi").seq == 1
    assert reconnects(peer) == 1


def test_odd_subjects_and_headers_from_a_peer_are_harmless(listener):
    _, server, login = listener
    odd = ["a.\f7", "a.b\vc", "a.\r1", "a.\xff"]

    async def exchange():
        conn = Connection(await opened(server, login), "_INBOX", pytest.fail)
        seen = []
        await conn.subscribe_confirmed("a.*", lambda *message: seen.append(message), pytest.fail)
        sent = [
            (subject, reply, headers, b"body")
            for subject in odd
            for reply in ("", subject)
            for headers in (b"", b"NATS/1.0 \xff", b"NATS/1.0\r\nStatus: 404\r\n\r\n")
        ]
        for subject, reply, headers, body in sent:
            conn.publish(subject, body, reply, headers)
        await conn.flush()
        assert (seen, conn.closed) == (sent, None)
        conn.close()
        await assert_lost(conn)

    asyncio.run(exchange())


def test_reconnects_share_one_load_of_the_systems_authorities(make_mesh, certificates, monkeypatch):
    mesh = make_mesh(config={"tls": certificates.config})
    loads = []
    monkeypatch.setattr(
        ssl, "create_default_context", lambda: loads.append(1) or certificates.context
    )
    peer = mesh.connect("a", tls=True)
    for _ in range(3):
        peer.reconnect()
    assert (reconnects(peer), len(loads)) == (3, 1)
