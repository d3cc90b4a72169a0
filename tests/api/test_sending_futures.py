import asyncio
import threading
import time
from concurrent.futures import Future, as_completed, wait

import pytest

import cotal_sync
from tests.support import MAX_WAIT, Seen, echo, eventually, numbers, on_both_meshes
from tests.support.messaging import Gate


@on_both_meshes
@pytest.mark.usefixtures("quick_misses")
def test_futures_work_with_the_standard_library(mesh):
    bob = mesh.connect("bob", role="reviewer")
    bob.on_dm(echo), bob.on_task(echo)
    futures = mesh.connect("alice").futures
    sends = [
        futures.multicast("general", "post"),
        futures.unicast("local.other", "dm"),
        futures.anycast("other", "task"),
    ]
    assert all(isinstance(future, Future) for future in sends)
    assert not wait(sends, MAX_WAIT).not_done
    assert [future.result().message.text for future in sends] == ["post", "dm", "task"]

    asks = {futures.ask("bob", text): text for text in numbers(20)}
    asks[futures.ask_role("reviewer", "task")] = "task"
    assert {future: future.result().text for future in as_completed(asks, MAX_WAIT)} == asks

    async def from_asyncio():
        return await asyncio.wrap_future(futures.ask("bob", "async"))

    assert asyncio.run(from_asyncio()).text == "async"
    assert isinstance(futures.ask("nobody", "x").exception(MAX_WAIT), cotal_sync.UnknownPeerError)


def test_a_cancelled_future_is_never_sent_and_a_written_one_cannot_be_cancelled(mesh, proxy, wire):
    bob = mesh.connect("bob")
    alice = mesh.connect("alice", servers=proxy.url, timeout=MAX_WAIT)
    proxy.stall("down")
    written = alice.futures.unicast(bob.id, "written")
    eventually(lambda: proxy.published("cotal.main.inst"))
    assert not written.cancel()

    proxy.cut(refuse=True)
    eventually(lambda: alice.health()["state"] == "reconnecting")
    futures = alice.futures
    unwanted = [futures.unicast(bob.id, "no"), futures.unicast("bob", "no"), futures.ask("bob", "")]
    assert [future.cancel() for future in unwanted] == [True] * 3
    assert wait(unwanted, 0).done == set(unwanted)
    wanted = futures.unicast("bob", "yes")
    proxy.resume()
    assert (written.result().seq, wanted.result().seq) == (1, 2)
    assert wire.state("DM")["messages"] == 2
    assert alice.health()["open_asks"] == alice.health()["pending_sends"] == 0


def test_a_stop_does_not_wait_for_cancelled_sends(mesh, proxy):
    bob = mesh.connect("bob")
    alice = mesh.connect("alice", servers=proxy.url, timeout=4 * MAX_WAIT)
    proxy.cut(refuse=True)
    eventually(lambda: alice.health()["state"] == "reconnecting")
    unwanted = [alice.futures.unicast(to, "no") for to in (bob.id, "nobody")]
    assert [future.cancel() for future in unwanted] == [True] * 2
    began = time.monotonic()
    alice.stop(3 * MAX_WAIT)
    assert time.monotonic() - began < MAX_WAIT


def test_a_blocked_done_callback_holds_up_nothing_else(mesh, proxy):
    mesh.connect("bob").on_dm(echo)
    alice = mesh.connect("alice", servers=proxy.url)
    blocked, answers = Gate(), Seen()
    proxy.stall("down")
    for _ in range(3):
        alice.futures.unicast("local.other", "x").add_done_callback(blocked)
    alice.futures.unicast("local.other", "x").add_done_callback(
        lambda _: answers((threading.current_thread().name, alice.ask("bob", "inner").text))
    )
    proxy.resume()
    blocked.wait(3)
    assert alice.futures.ask("bob", "outer").result(MAX_WAIT).text == "outer"
    assert answers.wait() == [("cotal-callback", "inner")]
    blocked.open()


def test_senders_block_at_ten_thousand_unsettled_futures(mesh, proxy, wire):
    alice = mesh.connect("alice", servers=proxy.url, timeout=MAX_WAIT * 2)
    proxy.stall("up")
    futures = [alice.futures.unicast("local.b", text) for text in numbers(10_000)]
    with pytest.raises(cotal_sync.SendTimeoutError, match="10000 unsettled"):
        alice.futures.unicast("local.b", "no room", timeout=0.05)
    threading.Timer(0.05, proxy.resume).start()
    futures.append(alice.futures.unicast("local.b", "waited for room"))
    assert futures[0].done()
    assert [future.result().seq for future in futures] == list(range(1, 10_002))
    assert wire.state("DM")["messages"] == 10_001
