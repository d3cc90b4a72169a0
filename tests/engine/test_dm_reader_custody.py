"""What a DM-only reader does with a running handler and a copy in hand, as its connection ends."""

import asyncio
import threading
import time

import pytest

from cotal_sync import DmOnly
from cotal_sync._engine.base import DmOnlyEngine
from cotal_sync._nats.client import Socket
from cotal_sync._session import factory
from cotal_sync.errors import CustodyError, NotConnectedError
from tests.support import MAX_WAIT, Seen, eventually, listen
from tests.support.logins import logins, make_due

pytestmark = pytest.mark.mesh(auth=True, daemon=False)


class Held:
    """A handler that waits to be let go, and then acknowledges."""

    def __init__(self):
        self.seen, self.outcomes, self.go = Seen(), Seen(), threading.Event()

    def __call__(self, dm):
        self.seen(dm)
        self.go.wait(MAX_WAIT)
        try:
            dm.ack()
            self.outcomes("acked")
        except NotConnectedError:
            self.outcomes("closed")


@pytest.fixture
def held():
    handler = Held()
    yield handler
    handler.go.set()


@pytest.fixture
def start_reader(mesh, proxy):
    def start(handler, creds=None, **terms):
        creds = creds or mesh.mint("dm-reader")
        return mesh.connect("r", creds=creds, servers=proxy.url, dm_only=DmOnly(handler, **terms))

    return start


def pulls(proxy):
    return [frame.connection for frame in proxy.published("$JS.API.CONSUMER.MSG.NEXT.")]


def binds(proxy):
    return sum(b"consumer_info_response" in frame.body for frame in proxy.received)


def test_stop_waits_for_the_handler_with_the_connection_open(
    wire, proxy, start_reader, background, held
):
    reader = start_reader(held)
    for text in ("running", "for the successor"):
        wire.dm(reader.id, text)
    [dm] = held.seen.wait()
    stopping = background(reader.stop)
    eventually(lambda: reader.health()["state"] == "stopping")
    for count in range(1, 4):
        dm.working()
        eventually(lambda count=count: len(proxy.published("$JS.ACK.")) == count)
    assert (stopping.done(), reader.health()["queue_depth"]) == (False, 1)
    held.go.set()
    stopping.result(MAX_WAIT)
    assert held.outcomes == ["acked"]
    eventually(lambda: wire.inbox(reader)["num_ack_pending"] == 0)
    assert wire.inbox(reader)["num_pending"] == 1
    with pytest.raises(NotConnectedError):
        dm.working()


def test_stop_closes_and_raises_when_the_handler_overruns(wire, start_reader, held):
    reader = start_reader(held, settle_timeout=0.1)
    wire.dm(reader.id)
    held.seen.wait()
    with pytest.raises(CustodyError, match=r"keeps custody.*do not start a successor"):
        reader.stop(MAX_WAIT)
    held.go.set()
    assert held.outcomes.wait() == ["closed"]
    assert wire.inbox(reader)["num_ack_pending"] == 1


def test_stop_raises_when_the_connection_is_not_proved_closed(start_reader, monkeypatch):
    reader, wait_closed = start_reader(print), Socket.wait_closed

    async def unproved(socket, deadline):
        return await wait_closed(socket, deadline) and False

    with monkeypatch.context() as patch, pytest.raises(CustodyError, match="proved closed"):
        patch.setattr(Socket, "wait_closed", unproved)
        reader.stop()


def test_stop_raises_when_it_cannot_finish_in_time(start_reader, monkeypatch):
    reader, close, go = start_reader(print), DmOnlyEngine._close, threading.Event()

    async def late_close(node, deadline):
        while not go.is_set():
            await asyncio.sleep(0.01)
        return await close(node, deadline)

    monkeypatch.setattr(DmOnlyEngine, "_close", late_close)
    try:
        with pytest.raises(CustodyError, match="keeps custody"):
            reader.stop(0)
    finally:
        go.set()
    eventually(lambda: reader.health()["state"] == "stopped")


def test_the_handler_may_stop_its_own_reader_and_still_acknowledge(mesh, wire, proxy):
    seen = Seen()

    def handle(dm):
        # With the loop busy, it learns of the stop, the ack and the return in one turn.
        reader._sessions.running().post(time.sleep, 0.05)
        reader.stop()
        dm.ack()
        seen(dm)

    creds = mesh.mint("dm-reader")
    reader = mesh.endpoint("r", creds=creds, servers=proxy.url, dm_only=DmOnly(handle))
    for text in ("first", "second"):
        wire.dm(reader.id, text)
    reader.start()
    eventually(lambda: reader.health()["state"] == "stopped")
    reader.stop()
    assert (seen.texts, pulls(proxy)) == (["first"], [0])
    eventually(lambda: wire.inbox(reader)["num_ack_pending"] == 0)
    assert wire.inbox(reader)["num_pending"] == 1


def test_reconnect_renews_closes_at_once_and_reads_only_after_the_old_handler(
    mesh, wire, proxy, start_reader, background, held
):
    creds = mesh.mint("dm-reader")
    reader = start_reader(held, creds)
    for text in ("old", "new"):
        wire.dm(reader.id, text)
    [old] = held.seen.wait()
    renewed = creds.renew()
    reconnecting = background(reader.reconnect, MAX_WAIT)
    eventually(lambda: binds(proxy) == 2)
    assert logins(proxy)[1]["jwt"] in renewed
    for settle in (old.ack, old.nak, old.working):
        with pytest.raises(NotConnectedError, match="has closed"):
            settle()
    assert reader.health()["state"] == "reconnecting"
    assert (pulls(proxy), reconnecting.done()) == ([0], False)
    held.go.set()
    reconnecting.result(MAX_WAIT)
    assert held.outcomes.wait(2) == ["closed", "acked"]
    assert held.seen.texts == ["old", "new"]


def test_a_bind_that_the_old_handler_outlasts_is_tried_again(wire, proxy, start_reader, held):
    reader = start_reader(held, settle_timeout=0.05)
    warnings = listen(reader, "warning")
    for text in ("old", "new"):
        wire.dm(reader.id, text)
    held.seen.wait()
    proxy.cut()
    warnings.wait_for_code("dm-custody-kept")
    eventually(lambda: binds(proxy) >= 3)
    assert pulls(proxy) == [0]
    held.go.set()
    assert held.outcomes.wait(2) == ["closed", "acked"]
    eventually(lambda: len(pulls(proxy)) == 3)


def test_a_planned_renewal_lets_the_running_handler_acknowledge(
    mesh, wire, proxy, start_reader, held
):
    creds = mesh.mint("dm-reader", ttl=900)
    reader = start_reader(held, creds)
    adopted = listen(reader, "creds-adopted")
    for text in ("during", "after"):
        wire.dm(reader.id, text)
    held.seen.wait()
    creds.renew()
    make_due(reader)
    adopted.wait()
    held.go.set()
    assert held.outcomes.wait(2) == ["acked", "acked"]
    eventually(lambda: wire.is_drained(reader))
    assert [frame.connection for frame in proxy.published("$JS.ACK.")] == [0, 1]


@pytest.mark.mesh(ack_wait=0.5)
@pytest.mark.parametrize("end", ["stop", "reconnect"])
def test_a_copy_in_hand_reaches_no_handler_once_fenced_and_returns_later(
    mesh, wire, proxy, start_reader, background, monkeypatch, end
):
    seen, queued, go, run_reader = Seen(), Seen(), threading.Event(), factory._WeakLinks.handle

    def slow_thread(links, offer):
        queued(offer)
        go.wait(MAX_WAIT)
        run_reader(links, offer)

    monkeypatch.setattr(factory._WeakLinks, "handle", slow_thread)
    reader = start_reader(seen)
    wire.dm(reader.id)
    queued.wait()
    ending = background(getattr(reader, end), MAX_WAIT)
    eventually(lambda: reader.health()["state"] == "stopping" or binds(proxy) == 2)
    go.set()
    ending.result(MAX_WAIT)
    reader.start()
    assert seen.wait()[0].delivery_count == 2
    assert proxy.published("$JS.ACK.") == []


def test_a_copy_that_arrives_during_the_stop_gets_no_reply(wire, proxy, start_reader, background):
    seen = Seen()
    reader = start_reader(seen)
    eventually(lambda: wire.inbox(reader)["num_waiting"])
    proxy.stall("down")
    wire.store(f"cotal.main.inst.{reader.id}.local.raw", b"would be terminated")
    eventually(lambda: any(b"terminated" in frame.body for frame in proxy.received))
    stopping = background(reader.stop)
    eventually(lambda: any(frame.op == "UNSUB" for frame in proxy.sent))
    proxy.resume()
    stopping.result(MAX_WAIT)
    assert (list(seen), proxy.published("$JS.ACK.")) == ([], [])
