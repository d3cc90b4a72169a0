"""A dial can be given up at any moment, and leaves no socket open and nothing printed."""

import asyncio
import gc
import signal
import socket
import subprocess
import sys
import time
import warnings

import psutil
import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from cotal_sync._nats.client import BrokerLogin, Server, Socket
from cotal_sync._runtime.eventloop import EventLoop, finish_other_tasks
from tests.support import MAX_WAIT

STOP_AT_RANDOM = """
import contextlib, gc, random, sys, threading, time
import cotal_sync, psutil

def start():
    with contextlib.suppress(cotal_sync.EndpointStoppedError):
        endpoint.start()

sys.setswitchinterval(1e-4)
before = psutil.Process().num_fds()
for _ in range(60):
    endpoint = cotal_sync.CotalEndpoint(servers=sys.argv[1], name="a", timeout=60)
    starting = threading.Thread(target=start)
    starting.start()
    while endpoint.health()["state"] == "idle":
        pass
    time.sleep(random.random() * 0.003)
    endpoint.stop()
    starting.join()
left = psutil.Process().num_fds() - before
gc.collect()
print(left)
"""

SERVE = (
    "import sys, cotal_sync as c; c.CotalEndpoint(servers=sys.argv[1], name='a').serve_forever()"
)


def python(program, url):
    command = [sys.executable, "-W", "always::ResourceWarning", "-c", program, url]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


@pytest.fixture
def mute():
    """A listener that lets connections in and never greets them."""
    with socket.create_server(("127.0.0.1", 0), backlog=128) as listener:
        listener.settimeout(MAX_WAIT)
        yield listener


def url_of(listener):
    return f"nats://127.0.0.1:{listener.getsockname()[1]}"


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
def test_a_dial_is_cancelled_at_each_step_of_a_loop_that_then_ends(listener, caplog, host):
    _, server, login = listener
    server = Server(server.url.replace("127.0.0.1", host), "127.0.0.1")

    async def dial():
        link = Socket(server, login)
        await link.open(MAX_WAIT)
        return link

    async def cancel_after(steps):
        login.tls.handshake_first = steps % 2 == 1
        opening = asyncio.create_task(dial())
        for _ in range(steps):
            await asyncio.sleep(0.0005)
        if not opening.cancel():
            opening.result().abort()
        await finish_other_tasks()
        return not opening.cancelled()

    gc.collect()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", ResourceWarning)
        # It goes on until a dial gets through, so that every step has been interrupted.
        for steps in (*range(30), *range(30, 30_000, 7)):
            loop = EventLoop()
            connected = loop.run_until_complete(cancel_after(steps))
            loop.close()
            port = int(server.url.rpartition(":")[2])
            links = psutil.Process().net_connections()
            assert not [link for link in links if link.raddr and link.raddr.port == port]
            if connected:
                break
        gc.collect()
    assert connected
    assert ([str(warning.message) for warning in caught], caplog.messages) == ([], [])


def test_a_dial_is_cancelled_between_the_websocket_handshake_and_the_greeting():
    async def cancel_before_greeting():
        is_listening = asyncio.Event()

        async def never_greet(request):
            websocket = web.WebSocketResponse(autoping=False)
            await websocket.prepare(request)
            await websocket.ping()
            await websocket.receive()  # The client answers the ping once it waits for a greeting.
            is_listening.set()
            await websocket.receive()
            return websocket

        async with RawTestServer(never_greet) as server:
            link = Socket(Server(f"ws://127.0.0.1:{server.port}"), BrokerLogin("a"))
            opening = asyncio.create_task(link.open(MAX_WAIT))
            await is_listening.wait()
            opening.cancel()
            assert await link.wait_closed(time.monotonic() + MAX_WAIT)

    gc.collect()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", ResourceWarning)
        asyncio.run(cancel_before_greeting())
        gc.collect()
    assert [str(warning.message) for warning in caught] == []


@pytest.mark.parametrize("broker", ["live", "mute"])
def test_a_stop_at_a_random_moment_of_the_start(mesh, mute, broker):
    with python(STOP_AT_RANDOM, mesh.url if broker == "live" else url_of(mute)) as program:
        assert program.communicate(timeout=4 * MAX_WAIT) == ("0\n", "")


def test_sigterm_as_the_connection_is_accepted(mute):
    for _ in range(3):
        with python(SERVE, url_of(mute)) as program, mute.accept()[0]:
            program.send_signal(signal.SIGTERM)
            assert program.communicate(timeout=MAX_WAIT) == ("", "")
