import time

import pytest

from tests.support import MAX_WAIT, Seen, eventually, listen, numbers, on_both_meshes
from tests.support.channels import disconnect
from tests.support.messaging import Gate, send_all, verdicts

ACK_WAIT = 1.6


@on_both_meshes
@pytest.mark.mesh(ack_wait=ACK_WAIT)
def test_a_handler_that_runs_for_three_ack_waits_runs_once(mesh, wire):
    gate, rival = Gate(), Seen()
    bob = mesh.connect("bob", role="r")
    bob.on_dm(gate, threads=3), bob.on_task(gate)
    send_all(bob, bob.id, ["running", "queued"])
    alice = mesh.connect("alice", role="r")
    alice.anycast("r", "task")
    gate.wait(2)
    alice.on_task(rival)
    time.sleep(3 * ACK_WAIT)
    assert [delivery.lease_lost for delivery in gate] == [False, False]
    gate.open()
    eventually(lambda: wire.is_drained(bob) and wire.state("TASK")["messages"] == 0)
    assert (sorted(gate.texts), rival.texts) == (["queued", "running", "task"], [])
    assert wire.inbox(bob)["delivered"]["consumer_seq"] == 2


@pytest.mark.mesh(ack_wait=0.3)
def test_past_max_hold_a_stuck_task_is_tried_again_on_a_free_thread(mesh, wire):
    bob, stuck, retried = mesh.connect("bob", role="r"), Gate(), Seen()
    warnings = listen(bob, "warning")
    bob.on_task(lambda task: (retried if stuck else stuck)(task), threads=2, max_hold=0.1)
    bob.anycast("r", "x")
    assert "held for over 0.1 s" in str(warnings.wait_for_code("max-hold"))
    assert retried.wait()[0].id == stuck[0].id
    assert stuck[0].lease_lost
    eventually(lambda: wire.state("TASK")["messages"] == 0)
    stuck.open()


@on_both_meshes
def test_an_ack_waits_for_the_next_connection(mesh, proxy, wire):
    bob, gate = mesh.connect("bob", servers=proxy.url), Gate()
    bob.on_dm(gate)
    wire.dm(bob.id)
    gate.wait()
    proxy.cut(refuse=True)
    eventually(lambda: bob.health()["state"] == "reconnecting")
    gate.open()
    eventually(lambda: bob.health()["queue_depth"] == 0)
    proxy.resume()
    eventually(lambda: wire.is_drained(bob))
    assert (len(gate), wire.inbox(bob)["delivered"]["consumer_seq"]) == (1, 1)


def test_acks_that_went_down_with_a_connection_are_sent_again(mesh, proxy, wire):
    bob = mesh.connect("bob", servers=proxy.url)
    send_all(bob, bob.id, numbers(3))
    proxy.to_broker = lambda frame: frame.connection > 0 or frame.body != b"+ACK"
    for _ in range(3):
        bob.receive(MAX_WAIT).ack()
    eventually(lambda: len(verdicts(proxy)) == 3)
    proxy.cut()
    eventually(lambda: wire.is_drained(bob))
    assert wire.inbox(bob)["delivered"]["consumer_seq"] == 3


@pytest.mark.mesh(ack_wait=ACK_WAIT)
def test_a_nak_that_waited_out_its_lease_does_not_take_the_task_from_its_new_holder(mesh, proxy):
    first = mesh.connect("first", role="r", servers=proxy.url)
    first.anycast("r", "task")
    task = first.receive(MAX_WAIT)
    disconnect(first, proxy)
    task.nak()
    taken_over = mesh.connect("second", role="r").receive(MAX_WAIT)
    proxy.resume()
    first.unicast(first.id, "sentinel", timeout=MAX_WAIT)
    assert (taken_over.delivery_count, verdicts(proxy, "TASK")) == (2, [])
