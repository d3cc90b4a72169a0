"""An endpoint takes from the broker only what it can handle."""

import json
import time

import pytest

import cotal_sync
from tests.support import MAX_WAIT, Seen, echo, eventually, listen, numbers, on_both_meshes
from tests.support.messaging import Gate, is_pulling, lasting, pulls, send_all


@on_both_meshes
def test_nothing_is_pulled_without_a_handler_a_receive_or_an_ask(mesh, proxy, wire):
    alice, bob = mesh.connect("alice"), mesh.connect("bob", role="r", servers=proxy.url)
    alice.on_dm(echo)
    assert bob.unicast("local.other", "x") and pulls(proxy, "DM") == pulls(proxy, "TASK") == []
    bob.ask("alice", "x")
    assert pulls(proxy, "TASK") == []
    with pytest.raises(TimeoutError):
        bob.receive(0.05)
    bob.unicast("local.other", "the proxy has seen the pulls by this one's receipt")
    eventually(lambda: not is_pulling(proxy))
    bob.unicast("local.other", "and the broker has seen their end by this one's")
    alice.unicast("bob", "waits"), alice.anycast("r", "waits")
    eventually(
        lambda: wire.inbox(bob)["num_pending"] == wire.consumers("TASK")[0]["num_pending"] == 1
    )


@on_both_meshes
def test_tasks_are_pulled_for_free_threads_only(mesh, wire):
    alice, gate = mesh.connect("alice"), Gate()
    for text in numbers(10):
        alice.anycast("r", text)
    mesh.connect("busy", role="r").on_task(gate, threads=3)
    gate.wait(3)
    others = mesh.connect("free", role="r").on_task(Seen())
    others.wait(7)
    assert (sorted(gate.texts), others.texts) == (numbers(3), numbers(7, 3))
    assert wire.consumers("TASK")[0]["delivered"]["consumer_seq"] == 10
    gate.open()


@on_both_meshes
def test_a_slow_handler_leaves_the_backlog_and_a_fast_one_streams_it(mesh, make_proxy, wire):
    shared, proxy = lasting(mesh), make_proxy(mesh)
    slow, fast = mesh.connect("slow", **shared), mesh.connect("fast", servers=proxy.url, **shared)
    send_all(slow, slow.id, numbers(1000))
    gate = Gate()
    slow.on_dm(lambda dm: gate(dm) if dm.text == "3" else time.sleep(0.06))
    gate.wait()
    assert slow.health()["queue_depth"] == wire.inbox(slow)["delivered"]["consumer_seq"] - 3 == 1

    streamed = fast.on_dm(Seen())
    streamed.wait(996)
    assert streamed.texts == numbers(996, 4)
    assert max(json.loads(pull.body)["batch"] for pull in pulls(proxy, "DM")) > 16
    gate.open()


@pytest.mark.mesh(auth=True)
def test_a_deleted_inbox_fails_asks_until_it_is_provisioned_again(mesh, wire):
    mesh.connect("bob").on_dm(echo)
    alice = mesh.connect("alice")
    warnings, config = listen(alice, "warning"), wire.inbox(alice)["config"]
    alice.ask("bob", "x")
    eventually(lambda: wire.inbox(alice)["num_waiting"] == 0)
    wire.api(f"CONSUMER.DELETE.DM_main.{config['name']}")
    for _ in ("the ask that finds out", "a later one"):
        with pytest.raises(cotal_sync.DmDurableMissingError):
            alice.ask("bob", "x")
    warnings.wait_for_code("dm-durable-missing")
    assert not alice.health()["ok"]

    wire.api(
        f"CONSUMER.CREATE.DM_main.{config['name']}", {"stream_name": "DM_main", "config": config}
    )
    assert eventually(lambda: not alice.futures.ask("bob", "x").exception(MAX_WAIT))
    assert alice.health()["ok"]
