"""Callers, peers, and what a stop does with each kind of unfinished work."""

import math
import subprocess
import sys
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor

import pytest

import cotal_sync
from cotal_sync._engine.engine import Engine
from cotal_sync._nats.scope import poll
from cotal_sync._session import runner
from tests.support import MAX_WAIT, Seen, echo, eventually, listen, numbers, on_both_meshes
from tests.support.messaging import Gate, lasting, send_all


@pytest.fixture
def begin_stop(cleanup):
    pool = cleanup.enter_context(ThreadPoolExecutor(1))

    def begin(endpoint):
        stop = pool.submit(endpoint.stop, MAX_WAIT)
        eventually(lambda: endpoint.health()["state"] == "stopping")
        return stop

    return begin


@on_both_meshes
def test_a_caller_sends_and_asks_but_only_a_peer_is_listed_and_handles(mesh, wire):
    mesh.connect("bob").on_dm(echo)
    web, got = mesh.endpoint("web", role="r", channels=["general"]), Seen()
    warnings = listen(web, "warning")
    web.on_dm(got), web.on_task(got)
    assert web.health()["state"] == "idle"

    web.unicast(web.id, "dm"), web.anycast("r", "task")
    assert web.ask("bob", "x").text == "x"
    assert [row.card.name for row in web.roster()] == ["bob"]
    assert wire.get("presence", web.id) is None
    assert (list(web.joined_channels()), got.texts, web.health()["peer"]) == ([], [], False)

    web.start()
    assert sorted(delivery.text for delivery in got.wait(2)) == ["dm", "task"]
    assert wire.get("presence", web.id)["status"] == "idle"
    assert list(web.joined_channels()) == ["general"]
    assert warnings.codes == ["not-started"]


@on_both_meshes
def test_stop_lets_the_running_handler_finish_and_leaves_the_rest_to_a_successor(
    mesh, wire, begin_stop
):
    shared, gate = lasting(mesh), Gate()
    alice, bob = mesh.connect("alice"), mesh.connect("bob", **shared)
    bob.on_dm(lambda dm: (gate(dm), dm.reply("finished")), threads=4)
    send_all(alice, bob.id, numbers(10))
    eventually(lambda: gate and bob.health()["queue_depth"] >= 4)
    ask = bob.futures.ask("local.silent", "?")
    stop = begin_stop(bob)
    assert isinstance(ask.exception(MAX_WAIT), cotal_sync.EndpointStoppedError)

    successor = mesh.connect("bob", **shared).on_dm(Seen())
    successor.wait(9)
    assert not stop.done()
    gate.open()
    stop.result()
    assert alice.receive(MAX_WAIT).text == "finished"
    assert (gate.texts, sorted(successor.texts)) == (["0"], numbers(9, 1))
    eventually(lambda: wire.is_drained(bob))


def test_a_minted_inbox_is_drained_even_under_a_steady_stream(mesh, begin_stop):
    alice, bob, gate = mesh.connect("alice"), mesh.connect("bob"), Gate()
    listen(bob, "warning")

    @bob.on_dm
    def handle_and_get_one_more(dm):
        gate(dm)
        time.sleep(0.002)
        alice.unicast(bob.id, "later")

    alice.unicast(bob.id, "0")
    gate.wait()
    send_all(alice, bob.id, numbers(19, 1))
    stop = begin_stop(bob)
    gate.open()
    stop.result(MAX_WAIT / 2)
    assert gate.texts[:20] == numbers(20)


def test_what_a_minted_inbox_abandons_at_the_deadline_is_reported(mesh):
    alice, bob, gate = mesh.connect("alice"), mesh.connect("bob"), Gate()
    warnings, _ = listen(bob, "warning"), listen(bob, "error")
    bob.on_dm(lambda dm: dm.nak(600) if dm.text == "put off" else gate(dm), threads=2)
    send_all(alice, bob.id, ["put off", "stuck"])
    gate.wait()
    send_all(alice, bob.id, numbers(9))
    bob.stop(2)
    gate.open()
    assert warnings.wait_for_code("abandoned").count == 10
    assert bob.health()["drops"]["abandoned"] == 10


def test_a_dm_that_the_broker_miscounts_as_waiting_is_not_reported(mesh, wire, proxy):
    """A race in nats-server can leave ``num_pending`` at 1. Here the proxy makes it so."""

    def miscount(frame):
        body = frame.body.replace(b'"num_pending":0', b'"num_pending":1')
        return body == frame.body or frame.line + body + b"\r\n"

    alice, bob = mesh.connect("alice"), mesh.connect("bob", servers=proxy.url)
    warnings = listen(bob, "warning")
    bob.on_dm(echo)
    proxy.to_client = miscount
    assert alice.ask("bob", "hello").text == "hello"
    bob.stop()
    assert (warnings.codes, bob.health()["drops"]["abandoned"]) == ([], 0)
    assert len(wire.consumers("DM")) == 1


@on_both_meshes
def test_stop_from_a_handler_does_not_wait_for_it_and_its_dm_is_acknowledged(mesh, wire):
    bob = mesh.connect("bob", **lasting(mesh))

    @bob.on_dm
    def quit_(dm):
        bob.stop()
        dm.reply("bye")

    assert mesh.connect("alice").ask("bob", "quit").text == "bye"
    eventually(lambda: bob.health()["state"] == "stopped")
    eventually(lambda: wire.is_drained(bob))


@pytest.mark.parametrize("inside", ["listener", "done-callback"])
def test_stop_works_from_other_user_code(mesh, inside):
    bob, states = mesh.connect("bob"), Seen()

    def stop(_):
        bob.stop()
        states(bob.health()["state"])

    if inside == "listener":
        bob.on("connection", stop)
        mesh.kill()
    else:
        bob.futures.ask("local.silent", "?", timeout=0.2).add_done_callback(stop)
    assert states.wait()[0] == "stopped"


@on_both_meshes
def test_stop_flushes_sends_and_refuses_calls_until_the_next_start(mesh, wire):
    bob = mesh.connect("bob")
    futures = [bob.futures.unicast(bob.id, text) for text in numbers(200)]
    bob.stop()
    assert [future.result(0).seq for future in futures] == list(range(1, 201))
    bob.stop()
    for call in (bob.unicast, bob.futures.unicast, bob.ask, bob.futures.ask_role):
        with pytest.raises(cotal_sync.EndpointStoppedError):
            call("x", "x")
    for call in (bob.receive, bob.deliveries):
        with pytest.raises(cotal_sync.EndpointStoppedError):
            call()
    got = bob.on_dm(Seen())
    bob.start()
    got.wait(200)
    assert got.texts == numbers(200)


LEAK_CHECK = """
import sys, threading, psutil, cotal_sync

def resources():
    process = psutil.Process()
    return threading.enumerate(), process.num_fds(), process.net_connections("all")

before = resources()
for _ in range(3):
    with cotal_sync.connect(sys.argv[1], name="bob", role="r") as bob:
        bob.on_task(lambda task: task.reply("ok"), threads=4)
        bob.on_channel("general", id)
        bob.on("presence", id)
        with cotal_sync.connect(sys.argv[1], name="alice") as alice:
            asks = [alice.futures.ask_role("r", "?") for _ in range(20)]
            asks[-1].add_done_callback(id)
            assert [ask.result().text for ask in asks] == ["ok"] * 20
            alice.reconnect()
        assert bob.multicast("general", "the loop is still running")
    assert resources() == before, resources()
"""


def test_no_thread_or_socket_is_left_after_the_last_stop(mesh):
    command = [sys.executable, "-W", "error", "-c", LEAK_CHECK, mesh.link]
    result = subprocess.run(command, capture_output=True, text=True, timeout=MAX_WAIT * 2)
    assert (result.returncode, result.stderr) == (0, "")


def test_only_running_handlers_and_callbacks_may_send_once_a_stop_has_begun(mesh, begin_stop):
    alice, bob, gate, sent = mesh.connect("alice"), mesh.connect("bob"), Gate(), Seen()

    @bob.on_dm
    def handle(dm):
        gate(dm)
        future = bob.futures.multicast("news", "from the handler")
        future.result()
        sent(bob.multicast("news", "from the handler, blocking"))

    alice.unicast("bob", "work")
    (running,) = gate.wait()
    stop = begin_stop(bob)
    for send in (bob.multicast, bob.futures.multicast, bob.unicast, bob.futures.anycast):
        with pytest.raises(cotal_sync.EndpointStoppedError):
            send("news", "from another thread")
    assert running.reply("a thread that the handler is waiting for").seq
    gate.open()
    stop.result(MAX_WAIT)
    assert [receipt.seq for receipt in sent] == [2]


@pytest.mark.parametrize("failure", ["dial", "bind", "timeout"])
def test_a_caller_whose_start_fails_keeps_its_asks_and_can_start_later(
    mesh, wire, proxy, monkeypatch, failure
):
    bob = mesh.connect("bob")
    web = mesh.endpoint("web", servers=proxy.url, channels=["news"])
    listen(web, "warning")
    dms = web.on_dm(Seen())
    ask = web.futures.ask("bob", "still there?", timeout=4 * MAX_WAIT)
    question = bob.receive(MAX_WAIT)

    async def refuse(*_, **__):
        raise cotal_sync.BrokerError("refused for the test")

    with monkeypatch.context() as patch, pytest.raises(cotal_sync.CotalError):
        if failure == "dial":
            patch.setattr("cotal_sync._engine.connection.dialer.Dialer.dial", refuse)
        elif failure == "bind":
            patch.setattr("cotal_sync._engine.presence.writer.PresenceWriter.write", refuse)
        else:
            proxy.stall()
        web.start(0.3 if failure == "timeout" else MAX_WAIT)
    proxy.resume()

    question.reply("yes")
    assert ask.result(MAX_WAIT).text == "yes"
    eventually(lambda: web.health()["ok"] and not web.joined_channels())
    assert not web.health()["peer"]
    assert (wire.get("presence", web.id) or {"status": "offline"})["status"] == "offline"
    web.start()
    bob.unicast("web", "now a peer")
    assert (dms.wait()[0].text, web.joined_channels()) == ("now a peer", ["news"])


def test_a_bug_in_a_bind_is_reported_with_its_traceback(mesh, monkeypatch):
    async def buggy(*_, **__):
        raise KeyError("a bug")

    monkeypatch.setattr("cotal_sync._engine.channels.taps.Taps.bind", buggy)
    bob = mesh.endpoint("bob")
    errors = listen(bob, "error")
    with pytest.raises(cotal_sync.CotalError, match="the bind failed: KeyError"):
        bob.start()
    assert "in buggy" in "".join(traceback.format_exception(errors.wait()[0]))


def test_an_exception_in_read_state_is_reported(mesh):
    bob = mesh.connect("bob")
    errors = listen(bob, "error")
    bob.serve_liveness("manager", lambda: {}["missing"])
    assert bob.probe_liveness("manager", MAX_WAIT).responder == "unknown"
    assert repr(errors.wait()[0]) == "KeyError('missing')"


def test_a_start_that_times_out_does_not_wait_for_a_slow_tidying_up(
    mesh, proxy, monkeypatch, background
):
    may_stop = threading.Event()
    stop = Engine.stop

    async def stop_slowly(engine, timeout, *, exiting):
        await poll(may_stop.is_set, math.inf)
        await stop(engine, timeout, exiting=exiting)

    monkeypatch.setattr(Engine, "stop", stop_slowly)
    monkeypatch.setattr(runner, "GRACE", 10 * MAX_WAIT)
    proxy.to_client = lambda frame: False
    starting = background(mesh.endpoint("web", servers=proxy.url).start, 0.3)
    try:
        assert isinstance(starting.exception(MAX_WAIT), cotal_sync.CotalError)
    finally:
        may_stop.set()
