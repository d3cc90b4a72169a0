"""An open mesh's inbox expires when nobody pulls it, and no DM may be lost to that."""

import time

from tests.support import MAX_WAIT, Seen, eventually, numbers
from tests.support.messaging import pulls, send_all


def test_an_idle_inbox_is_kept_alive_without_taking_anything(mesh, proxy, wire):
    idle = {"inactive_threshold": 2, "servers": proxy.url}
    empty, waiting, retrying = (mesh.connect(name, **idle) for name in ("a", "b", "c"))
    wire.dm(waiting.id, "waiting")
    wire.dm(retrying.id, "handed back")
    retrying.receive(MAX_WAIT).nak(0.5)
    before = [wire.inbox(endpoint) for endpoint in (empty, waiting, retrying)]
    # The same inbox, with nobody to keep it, shows when the threshold has passed.
    time.sleep(0.5)
    control = mesh.connect("control", identity="control", inactive_threshold=2)
    control.stop()
    eventually(lambda: wire.inbox(control) is None)

    after = [wire.inbox(endpoint) for endpoint in (empty, waiting, retrying)]
    assert [info["created"] for info in after] == [info["created"] for info in before]
    assert [info["delivered"]["consumer_seq"] for info in after] == [0, 0, 1]
    assert len(pulls(proxy, "DM")) > 3
    wire.dm(empty.id, "new")
    got = [endpoint.receive(MAX_WAIT) for endpoint in (empty, waiting, retrying)]
    assert [dm.text for dm in got] == ["new", "waiting", "handed back"]
    assert [dm.delivery_count for dm in got] == [1, 1, 2]


def test_an_inbox_that_expired_in_an_outage_resumes_at_the_first_unacknowledged_dm(
    mesh, proxy, wire
):
    mesh.connect("first").unicast("local.bob", "before it existed")
    bob = mesh.connect("bob", actor="bob", inactive_threshold=2, ack_wait=2, servers=proxy.url)
    send_all(bob, bob.id, ["done", "held", "done out of order", "handed back", "unread"])
    done, held, out_of_order, handed_back = (bob.receive(MAX_WAIT) for _ in range(4))
    done.ack(), out_of_order.ack(), handed_back.nak()
    bob.unicast("local.other", "follows the acks")
    proxy.cut(refuse=True)
    wire.dm(bob.id, "before the expiry")
    eventually(lambda: wire.inbox(bob) is None)
    wire.dm(bob.id, "after the expiry")
    proxy.resume()

    got = bob.on_dm(Seen())
    got.wait(4)
    assert got.texts == ["handed back", "unread", "before the expiry", "after the expiry"]
    assert wire.inbox(bob)["config"]["opt_start_seq"] == 3
    held.ack()
    eventually(lambda: wire.is_drained(bob))


def test_an_inbox_or_a_stream_deleted_under_a_handler_comes_back(mesh, wire):
    bob = mesh.connect("bob")
    got = bob.on_dm(Seen())
    send_all(bob, bob.id, numbers(3))
    eventually(lambda: wire.is_drained(bob))
    wire.api(f"CONSUMER.DELETE.DM_main.{wire.inbox(bob)['name']}")
    bob.unicast(bob.id, "3")
    got.wait(4)
    wire.api("STREAM.DELETE.DM_main")
    assert bob.unicast(bob.id, "4", timeout=MAX_WAIT).seq == 1
    got.wait(5)
    assert got.texts == numbers(5)


def test_dms_that_went_down_with_a_connection_come_back_before_the_ack_wait(mesh, proxy, wire):
    bob = mesh.connect("bob", ack_wait=3600, servers=proxy.url)
    wire.dm(bob.id, "held")
    held = bob.receive(MAX_WAIT)
    got = bob.on_dm(Seen(), threads=4)
    eventually(lambda: wire.inbox(bob)["num_waiting"])
    proxy.to_client = lambda frame: frame.connection > 0
    for text in numbers(3):
        wire.dm(bob.id, text), wire.dm("local.other")
    eventually(lambda: wire.inbox(bob)["num_ack_pending"] == 4)
    proxy.cut()
    assert sorted(dm.text for dm in got.wait(3)) == numbers(3)
    held.ack()
    eventually(lambda: wire.is_drained(bob))
    assert wire.inbox(bob)["delivered"]["consumer_seq"] == 7
