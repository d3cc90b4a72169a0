"""Durable copies of posts."""

import threading

import pytest

from cotal_sync._engine.receiving import consumer
from tests.support import MAX_WAIT, Seen, eventually, listen, numbers
from tests.support.channels import disconnect, flood, receive_until, settled, wait_for_copies
from tests.support.messaging import Gate
from tests.support.wire import envelope

pytestmark = pytest.mark.mesh(auth=True)

FRAME = {"Cotal-Delivery-Frame": "1"}


@pytest.fixture
def creds(mesh):
    return mesh.mint(read=[">"], post=[">"])


def frame(text, **changes):
    return {"version": 1, "channel": "general", "msg": envelope(text, channel="general")} | changes


def copies_subject(creds):
    return f"cotal.main.dlv.{creds.id}.{creds.lifecycle_uid}"


def drain(wire, endpoint, copies):
    wait_for_copies(wire, copies)
    eventually(lambda: wire.is_drained(endpoint, "DLV"))


def test_a_post_that_arrives_twice_is_handled_once_and_acknowledged_after(mesh, wire, cleanup):
    me, seen, gate = mesh.connect("me"), Seen(), threading.Event()
    cleanup.callback(gate.set)
    me.on_channel("general", lambda post: (seen(post), gate.wait()))
    wire.post("general", "both ways")
    eventually(lambda: seen and seen[0].durable)
    assert wire.inbox(me, "DLV")["num_ack_pending"] == 1
    gate.set()
    flood(wire, "general", numbers(600))
    drain(wire, me, 601)
    assert settled(seen, wire, "general") == ["both ways", *numbers(600)]


@pytest.mark.parametrize("replay", [True, False])
def test_an_offline_member_gets_each_post_once_and_none_from_after_it_left(
    mesh, wire, creds, replay
):
    def come_back(*channels):
        me, seen = mesh.endpoint("me", creds=creds), Seen()
        for channel in channels:
            me.on_channel(channel, seen)
        return me.start(), seen

    mesh.set_channel(None, replay=replay)
    wire.post("general", "before it joined")
    come_back("general")[0].stop()
    flood(wire, "general", numbers(300))
    me, seen = come_back("general")
    drain(wire, me, 300)
    assert seen.texts == numbers(300)
    assert not any(post.historical for post in seen)
    assert me.leave_channel("general")
    me.stop()
    wire.post("general", "after it left")
    me, seen = come_back("general", "other")
    wire.post("other", "last copy")
    drain(wire, me, 301)
    assert seen.texts == ["last copy"]
    assert wire.state("DLV")["last_seq"] == 301


def test_a_replay_that_others_saw_does_not_hide_the_copy_from_a_handler(mesh, wire, creds):
    mesh.connect("me", creds=creds, channels=["a", "b"]).stop()
    mesh.stop_daemon()
    wire.post("a", "a")
    wire.post("b", "b")
    me, asking, plain = mesh.endpoint("me", creds=creds), Seen(), Seen()
    listen(me, "warning")
    me.on_channel("a", asking, replay=True)
    me.on_channel("a", plain)
    me.on_channel("b", plain)
    me.start()
    with me.receive(MAX_WAIT) as replayed:
        assert (replayed.text, replayed.historical) == ("b", True)
    asking.wait()
    mesh.start_daemon()
    drain(wire, me, 2)
    assert sorted(plain.texts) == ["a", "b"]
    assert asking.texts == ["a"]


def test_a_durable_copy_fills_a_gap_that_replay_may_not(mesh, wire, proxy):
    mesh.set_channel(None, replay=False)
    me, seen = mesh.connect("me", servers=proxy.url), Seen()
    listen(me, "warning")
    me.on_channel("team.>", seen)
    disconnect(me, proxy)
    wire.post("team.a", "0")
    wire.post("team.b.c", "1")
    proxy.resume()
    drain(wire, me, 2)
    assert [(post.channel, post.text) for post in seen] == [("team.a", "0"), ("team.b.c", "1")]


def test_a_post_that_was_not_handled_goes_to_the_next_run(mesh, wire, creds):
    mesh.set_channel(None, replay=False)
    first = mesh.connect("me", creds=creds)
    errors, _ = listen(first, "error"), listen(first, "warning")
    first.on_channel("general", lambda _: 1 / 0)
    wire.post("general", "hard")
    errors.wait()
    eventually(lambda: wire.inbox(first, "DLV")["num_ack_pending"])
    first.reconnect()
    first.stop()
    with mesh.connect("me", creds=creds).receive(MAX_WAIT) as post:
        assert (post.text, post.durable, post.delivery_count >= 2) == ("hard", True, True)


def test_the_posts_that_a_stop_hands_back_keep_their_order(
    mesh, wire, creds, background, monkeypatch
):
    monkeypatch.setattr(consumer, "_STOP_DELAY", MAX_WAIT)
    mesh.set_channel(None, replay=False)
    first, gate, later = mesh.connect("me", creds=creds), Gate(), Seen()
    first.on_channel("general", gate)
    for text in numbers(6):
        wire.post("general", text)
    eventually(lambda: wire.inbox(first, "DLV")["num_ack_pending"] == 6)
    first.multicast("elsewhere", "flush")  # Its receipt follows the copies on the connection.
    stopping = background(first.stop)
    eventually(lambda: first.health()["queue_depth"] == 1)
    gate.open()
    stopping.result(MAX_WAIT)
    mesh.connect("me", creds=creds).on_channel("general", later)
    later.wait(6 - len(gate))
    assert gate.texts + later.texts == numbers(6)


def test_a_stop_with_no_time_to_keep_that_order_still_hands_back(mesh, wire, creds, proxy, cleanup):
    mesh.set_channel(None, replay=False)
    me, gate = mesh.connect("me", creds=creds, servers=proxy.url), Gate()
    cleanup.callback(gate.open)
    listen(me, "warning")
    me.on_channel("general", gate)
    for text in numbers(3):
        wire.post("general", text)
    gate.wait()
    eventually(lambda: sum(b"$JS.ACK.DLV" in frame.line for frame in proxy.received) == 3)
    me.multicast("elsewhere", "flush")
    proxy.to_broker = lambda frame: "CONSUMER.INFO" not in frame.subject
    me.stop(0)
    eventually(lambda: sum(frame.body == b"-NAK" for frame in proxy.sent) == 2)


@pytest.mark.mesh(daemon=False)
def test_a_bad_frame_is_terminated_and_never_shown(mesh, wire, creds):
    good = frame("bad")["msg"]
    bad = [
        (frame("no header"), None),
        (frame("wrong header"), {"Cotal-Delivery-Frame": "2"}),
        (b"{not json", FRAME),
        (good, FRAME),
        (frame("bad", version=2), FRAME),
        (frame("bad", extra=1), FRAME),
        (frame("bad", channel="other"), FRAME),
        (frame("bad", channel="a.*", msg=good | {"channel": "a.*"}), FRAME),
        (frame("bad", msg=good | {"to": creds.id}), FRAME),
        (frame("bad", msg=good | {"replyTo": None}), FRAME),
        (frame("bad", msg=good | {"parts": [{"kind": "bare"}]}), FRAME),
    ]
    terminated = wire.subscribe("$JS.EVENT.ADVISORY.CONSUMER.MSG_TERMINATED.DLV_main.*")
    for body, headers in bad:
        wire.store(copies_subject(creds), body, headers)
    own = envelope("own", creds.id, channel="general")
    wire.store(copies_subject(creds), frame("", msg=own), FRAME)
    wire.store(copies_subject(creds), frame("odd limit"), FRAME | {"Cotal-Delivery-Limit": "x"})
    wire.store(copies_subject(creds), frame("end"), FRAME)
    me = mesh.connect("me", creds=creds)
    errors = listen(me, "error")
    assert [(d.kind, d.text) for d in receive_until(me, "end")] == [("channel", "odd limit")]
    drain(wire, me, len(bad) + 3)
    assert len(terminated.wait(len(bad))) == len(bad)
    assert len(errors.wait(len(bad) + 1)) == len(bad) + 1


def test_a_full_store_is_reported_once(mesh, wire, creds):
    mesh.set_channel(None, replay=False)
    mesh.connect("me", creds=creds, channels=["general"]).stop()
    flood(wire, "general", numbers(600))
    flood(wire, "general", numbers(410, 600), sender="local.other")
    wait_for_copies(wire, 1010)
    me, seen = mesh.endpoint("me", creds=creds), Seen()
    full = listen(me, "stored-copies-full")
    me.on_channel("general", seen)
    drain(wire, me.start(), 1010)
    assert seen.texts == numbers(1000, 10)
    assert full.wait() == [1000]


@pytest.mark.mesh(daemon=False)
def test_a_full_store_is_a_warning_when_nobody_listens_for_it(mesh, wire, creds):
    for text in ("0", "end"):
        wire.store(copies_subject(creds), frame(text), FRAME | {"Cotal-Delivery-Limit": "2"})
    me = mesh.connect("me", creds=creds)
    warnings = listen(me, "warning")
    receive_until(me, "end")
    assert "keeps 2 " in str(warnings.wait_for_code("stored-copies-full"))


def test_a_mention_on_a_live_channel_reaches_a_peer_that_has_not_joined(mesh):
    mesh.set_channel("general", delivery_class="live")
    bob, alice = mesh.connect("Bob"), mesh.connect("alice")
    alice.multicast("general", "no mention")
    alice.multicast("general", "look", mentions=["bob"])
    with bob.receive(MAX_WAIT) as post:
        assert (post.text, post.mentions_me, post.durable) == ("look", True, True)


@pytest.mark.mesh(ack_wait=1)
def test_max_hold_covers_a_durable_copy_that_follows_the_live_one(mesh, wire, cleanup):
    member, release = mesh.connect("member"), threading.Event()
    cleanup.callback(release.set)
    warnings = listen(member, "warning")
    member.on_channel("general", lambda post: release.wait(MAX_WAIT * 2), max_hold=0.1)
    wire.post("general")
    assert "0.1 s" in str(warnings.wait_for_code("max-hold"))
    release.set()
