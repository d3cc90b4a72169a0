"""Replay, and seeing each post once across a join, a reconnect and a renewal."""

import contextlib
import itertools
import json
import threading
import time
from collections import defaultdict

import pytest

from cotal_sync._engine.channels import history
from cotal_sync._engine.channels.manager import ChannelManager
from tests.support import MAX_WAIT, Seen, eventually, listen, numbers, on_both_meshes
from tests.support.channels import disconnect, flood, receive_until, settled
from tests.support.wire import envelope


class Publisher:
    """Posts 0, 1, 2... on whichever channel is current, several at a time and without pause."""

    # Below what the broker keeps for a sender, so that every post can still be replayed.
    MOST = 900

    def __init__(self, endpoint, channel):
        self.channel, self.sent = channel, defaultdict(int)
        self._endpoint, self._stopping = endpoint, threading.Event()
        self._thread = threading.Thread(target=self._run)
        self._thread.start()

    def _run(self):
        while not self._stopping.wait(0.001):
            channel = self.channel
            first = self.sent[channel]
            texts = numbers(min(3, self.MOST - first), first)
            for future in [self._endpoint.futures.multicast(channel, text) for text in texts]:
                future.result()
            self.sent[channel] += len(texts)

    def wait_for_more(self):
        channel = self.channel
        goal, deadline = min(self.sent[channel] + 1, self.MOST), time.monotonic() + MAX_WAIT
        while self.sent[channel] < goal:
            assert time.monotonic() < deadline
            time.sleep(0.001)

    def close(self):
        self._stopping.set()
        self._thread.join()


@on_both_meshes
def test_replay_is_historical_in_order_and_without_own_or_bad_posts(mesh, wire):
    me = mesh.connect("me")
    wire.post("general", "first")
    me.multicast("general", "my own")
    wire.store("cotal.main.chat.local.raw.general", b"not json")
    wire.store("cotal.main.chat.local.raw.general", envelope("forged", "local.boss"))
    wire.post("general", "second", sender="local.other")
    wire.post("elsewhere", "not asked for")
    assert me.join_channel("general").backfilled == 2
    wire.post("general", "live")
    wire.post("general", "end")
    got = [(d.text, d.historical) for d in receive_until(me, "end")]
    assert got == [("first", True), ("second", True), ("live", False)]


@on_both_meshes
def test_replay_follows_the_entry_then_the_defaults(mesh, wire):
    me = mesh.connect("me")
    mesh.set_channel(None, replay=False)
    mesh.set_channel("on", replay=True)
    mesh.set_channel("long", replay=True, replay_window="1h")
    mesh.set_channel("none", replay=True, replay_window="0s")
    mesh.set_channel("w.on", replay=True)
    for channel in ("plain", "on", "long", "none", "w.on"):
        wire.post(channel)
    counts = {c: me.join_channel(c).backfilled for c in ("plain", "on", "long", "none", "w.>")}
    assert counts == {"plain": 0, "on": 1, "long": 1, "none": 0, "w.>": 0}


@pytest.mark.parametrize("skew", [-7200, 0, 7200])
def test_the_window_goes_by_when_a_post_was_stored_whatever_our_clock_says(
    mesh, wire, monkeypatch, skew
):
    me = mesh.connect("me", register_presence=False, watch_presence=False)
    mesh.set_channel("short", replay_window="1s")
    mesh.set_channel("long", replay_window="1h")
    wire.post("short", "outside", ts=4e12)
    wire.post("long", "inside", ts=0)
    time.sleep(1.01)
    true_time = time.time
    monkeypatch.setattr(time, "time", lambda: true_time() + skew)
    assert [me.join_channel(channel).backfilled for channel in ("short", "long")] == [0, 1]
    assert me.receive(MAX_WAIT).text == "inside"


@on_both_meshes
def test_a_floor_overrides_the_window_for_the_channels_joined_at_start(mesh, wire):
    poster = mesh.connect("poster")
    mesh.set_channel("general", replay_window="0s")
    poster.multicast("later", "joined later")
    receipts = [poster.multicast("general", text) for text in numbers(5)]
    me = mesh.connect("me", channels=["general"], backfill_floor=receipts[2].seq)
    me.join_channel("later")
    wire.post("general", "end")
    assert [d.text for d in receive_until(me, "end")] == ["3", "4", "joined later"]


@on_both_meshes
def test_a_late_joiner_sees_no_gap_and_no_repeat_in_200_joins(mesh, wire):
    me, seen = mesh.connect("me", watch_presence=False), Seen()
    me.on_channel("round.>", seen, replay=True)
    me.leave_channel("round.>")
    with contextlib.closing(Publisher(mesh.connect("poster"), "round.0")) as publisher:
        for n in range(200):
            publisher.channel = f"round.{n}"
            publisher.wait_for_more()
            me.join_channel(publisher.channel)
            publisher.wait_for_more()
    settled(seen, wire, "round.199")
    by_channel = defaultdict(list)
    for post in seen[:-1]:
        by_channel[post.channel].append(post)
    assert len(by_channel) == 200
    for channel, posts in by_channel.items():
        assert [post.text for post in posts] == numbers(publisher.sent[channel])
        assert posts[0].historical
    assert not all(post.historical for post in seen[:-1])


def test_a_post_that_is_stored_after_the_watermark_was_read_is_not_lost(mesh, wire, proxy):
    """The broker passes a post on before it stores it. Here that takes until the first read."""
    me, seen = mesh.connect("me", servers=proxy.url), Seen()
    subject = "cotal.main.chat.local.raw.general"
    unheard, heard, sids = envelope("unheard"), envelope("heard"), []

    def to_client(frame):
        if frame.op == "PONG" and sids:
            body = json.dumps(heard).encode()
            return b"PONG\r\nMSG %s %s %d\r\n%s\r\n" % (
                subject.encode(),
                sids.pop(),
                len(body),
                body,
            )
        return frame.subject != subject or b"$JS.ACK" in frame.line

    def to_broker(frame):
        if frame.op == "SUB" and frame.subject.endswith(".general"):
            sids.append(frame.line.split()[-1])
        if "CONSUMER.DELETE.CHAT" in frame.subject and not wire.state("CHAT")["messages"]:
            wire.store_many([(subject, unheard), (subject, heard)])
        return True

    proxy.to_client, proxy.to_broker = to_client, to_broker
    me.on_channel("general", seen, replay=True)
    assert [(d.text, d.historical) for d in seen.wait(2)] == [("unheard", True), ("heard", False)]


@pytest.mark.parametrize("after", ["join", "outage"])
def test_posts_that_wait_in_the_brokers_queue_are_not_missed(mesh, wire, proxy, monkeypatch, after):
    """The proxy stands in for a queue, which is stored a part at each look at the stream."""
    monkeypatch.setattr(history, "_QUEUE_TIMEOUT", MAX_WAIT)
    monkeypatch.setattr(history, "_QUEUE_RATE", 1)
    me, seen = mesh.connect("me", servers=proxy.url), Seen()
    queue = [("elsewhere", numbers(200))] * 3 + [("general", ["queued"])]

    def store_a_part(frame):
        if queue and "STREAM.INFO.CHAT" in frame.subject:
            flood(wire, *queue.pop(0))
        return True

    proxy.to_client = lambda frame: b"queued" not in frame.body or b"$JS.ACK" in frame.line
    if after == "join":
        proxy.to_broker = store_a_part
    me.on_channel("general", seen, replay=True)
    if after == "outage":
        disconnect(me, proxy)
        proxy.to_broker = store_a_part
        proxy.resume()
    seen.wait()
    assert settled(seen, wire, "general") == ["queued"]
    assert seen[0].historical == (after == "join")


def test_a_cut_while_a_join_waits_for_the_queue_loses_no_post(mesh, wire, proxy, monkeypatch):
    monkeypatch.setattr(history, "_QUEUE_TIMEOUT", MAX_WAIT)
    me, seen, looks = mesh.connect("me", servers=proxy.url), Seen(), itertools.count(1)

    def cut_at_the_second_look(frame):
        if "STREAM.INFO.CHAT" not in frame.subject or next(looks) != 2:
            return True
        wire.post("general", "after the subscription")
        proxy.cut()
        return False

    proxy.to_broker = cut_at_the_second_look
    me.on_channel("general", seen)
    assert settled(seen, wire, "general") == ["after the subscription"]


def test_a_leave_delivers_the_live_posts_that_wait_behind_a_gap(mesh, wire, proxy):
    me, seen = mesh.connect("me", servers=proxy.url), Seen()
    me.on_channel("general", seen)
    disconnect(me, proxy)
    wire.post("elsewhere")
    proxy.to_broker = lambda frame: "CONSUMER.CREATE.CHAT" not in frame.subject
    proxy.resume()
    me.multicast("general", "reconnected")
    wire.post("general", "live")
    me.multicast("general", "my own")  # Its receipt follows the live post on the connection.
    me.leave_channel("general")
    assert seen.wait()[0].text == "live"


@on_both_meshes
def test_each_post_is_seen_once_and_in_order_across_cuts_and_reconnects(mesh, wire, proxy):
    mesh.set_channel("general", delivery_class="live")
    me, seen = mesh.connect("me", servers=proxy.url), Seen()
    me.on_channel("general", seen)
    with contextlib.closing(Publisher(mesh.connect("poster"), "general")) as publisher:
        for _ in range(3):
            me.reconnect()
            publisher.wait_for_more()
            disconnect(me, proxy)
            publisher.wait_for_more()
            proxy.resume()
    assert settled(seen, wire, "general") == numbers(publisher.sent["general"])
    assert not any(post.historical for post in seen)


@pytest.mark.mesh(auth=True)
@pytest.mark.parametrize("kind", ["creds", "bearer"])
def test_a_renewal_misses_nothing_even_with_no_replay_and_no_durable_copy(mesh, wire, kind):
    mesh.set_channel("general", delivery_class="live", replay=False)
    source = (mesh.mint if kind == "creds" else mesh.bearer)(read=["general"])
    me, seen = mesh.connect("me", watch_presence=False, **{kind: source}), Seen()
    adopted, warnings = listen(me, "creds-adopted"), listen(me, "warning")
    me.on_channel("general", seen)
    with contextlib.closing(Publisher(mesh.connect("poster"), "general")) as publisher:
        for n in range(5):
            if kind == "creds":
                source.renew(600 + 10 * n)
            else:
                source.ttl = 600 + 10 * n
            me.reconnect()
            publisher.wait_for_more()
    assert settled(seen, wire, "general") == numbers(publisher.sent["general"])
    assert len(adopted.wait(5)) == 5
    assert "channel-gap" not in warnings.codes


def test_a_join_rides_out_a_cut_at_any_of_its_steps(mesh, wire, proxy):
    me = mesh.connect("me", servers=proxy.url, timeout=MAX_WAIT)
    steps = ["chat.*.*", "MSG.GET.KV", "INFO.CHAT", "NEXT.CHAT"]
    seen = [Seen() for _ in steps]
    for n, step in enumerate(steps):
        first = itertools.count()

        def cut_once(frame, step=step, first=first):
            if step in frame.subject and not next(first):
                proxy.cut()
                return False
            return True

        wire.post(f"c{n}", step)
        proxy.to_broker = cut_once
        me.on_channel(f"c{n}", seen[n], replay=True)
    for n, step in enumerate(steps):
        assert settled(seen[n], wire, f"c{n}") == [step]
    assert proxy.connections > len(steps)


def test_a_gap_that_cannot_be_read_is_reported(mesh, wire, proxy):
    mesh.set_channel("silent", replay=False)
    me, seen = mesh.connect("me", servers=proxy.url), Seen()
    warnings = listen(me, "warning")
    for channel in ("silent", "flooded", "mine", "whole"):
        me.on_channel(channel, seen)
    for future in [me.futures.multicast("mine", text) for text in numbers(1000)]:
        future.result()
    disconnect(me, proxy)
    wire.post("silent", "missed")
    flood(wire, "flooded", numbers(1005))
    proxy.resume()
    seen.wait(1000)
    for channel in ("silent", "flooded", "mine", "whole"):
        assert settled(seen, wire, channel) == numbers(1000, 5)
    eventually(lambda: warnings.codes.count("channel-gap") >= 2)
    assert {w.channel for w in warnings if w.code == "channel-gap"} == {"silent", "flooded"}


def test_a_busy_channel_does_not_make_a_quiet_one_repeat_after_a_reconnect(mesh, wire, proxy):
    me, quiet, busy = mesh.connect("me", servers=proxy.url), Seen(), Seen()
    me.on_channel("quiet", quiet)
    me.on_channel("busy", busy)
    wire.post("quiet", "once")
    quiet.wait()
    # Enough to push every earlier id out of dedupe.
    for round_ in range(1, 6):
        flood(wire, "busy", numbers(4200))
        busy.wait(4200 * round_)
    disconnect(me, proxy)
    proxy.resume()
    assert settled(quiet, wire, "quiet") == ["once"]
    assert len(settled(busy, wire, "busy")) == 21_000


def test_a_stream_that_was_made_anew_is_read_from_its_start(mesh, wire, proxy):
    me, seen = mesh.connect("me", servers=proxy.url), Seen()
    flood(wire, "other", numbers(10))
    me.on_channel("general", seen)
    disconnect(me, proxy)
    wire.api("STREAM.DELETE.CHAT_main")
    mesh.connect("poster").multicast("general", "at sequence 1")
    proxy.resume()
    assert settled(seen, wire, "general") == ["at sequence 1"]


def test_a_move_to_another_node_reads_the_posts_that_reached_neither(mesh, wire, proxy):
    def stand_in_for_a_node_that_is_not_routed_to_yet(frame):
        if frame.op == "INFO":
            return b"INFO %b\r\n" % json.dumps(json.loads(frame.line[5:]) | another).encode()
        return b"unrouted" not in frame.body or b"$JS.ACK" in frame.line

    another = {"server_id": "ANOTHER"}
    me = mesh.connect("me", servers=proxy.url, channels=["general"])
    proxy.to_client = stand_in_for_a_node_that_is_not_routed_to_yet
    wire.post("general", "unrouted")
    me.reconnect()
    wire.post("general", "end")
    assert [post.text for post in receive_until(me, "end")] == ["unrouted"]


def test_a_gap_read_that_ends_during_a_reconnect_is_followed_by_another(
    mesh, wire, proxy, monkeypatch
):
    listen_again = ChannelManager.listen

    async def listen_as_a_gap_read_ends(manager, conn):
        await listen_again(manager, conn)
        if old := manager._subscriptions["general"].flowing:
            manager._subscriptions["general"].flow(old)
        monkeypatch.setattr(ChannelManager, "listen", listen_again)

    me = mesh.connect("me", servers=proxy.url, channels=["general"])
    monkeypatch.setattr(ChannelManager, "listen", listen_as_a_gap_read_ends)
    proxy.to_client = lambda frame: b"unheard" not in frame.body or b"$JS.ACK" in frame.line
    wire.post("general", "unheard")
    me.reconnect()
    wire.post("general", "end")
    assert [post.text for post in receive_until(me, "end")] == ["unheard"]


@pytest.mark.parametrize(
    ("unanswered", "expected"),
    [("CONSUMER.CREATE", ["before the cut", "in the cut"]), ("STREAM.INFO", [])],
)
def test_a_join_that_spans_two_connections_leaves_no_hole_in_the_live_posts(
    mesh, wire, proxy, background, unanswered, expected
):
    member = mesh.connect("member", servers=proxy.url, timeout=MAX_WAIT)
    wire.post("general", "old")
    reached = Seen()

    def drop_on_the_first_connection(frame):
        if frame.connection == 0 and frame.subject.startswith(f"$JS.API.{unanswered}.CHAT"):
            reached(frame)
            return False
        return True

    proxy.to_broker = drop_on_the_first_connection
    seen = Seen()
    frames = Seen()
    member.tap(lambda subject, _: frames(subject), channel="general")
    joining = background(member.on_channel, "general", seen)
    reached.wait()
    wire.post("general", "before the cut")
    frames.wait()
    disconnect(member, proxy)
    wire.post("general", "in the cut")
    proxy.resume()
    joining.result(MAX_WAIT)
    assert settled(seen, wire, "general") == expected


def test_a_burst_that_outruns_the_replay_of_a_join_keeps_its_order(mesh, wire, proxy, background):
    member = mesh.connect("member", servers=proxy.url, timeout=MAX_WAIT)
    wire.post("general", "old")
    reached = Seen()
    flooded = Seen()

    def delay_the_replay(frame):
        if frame.subject.startswith("$JS.API.CONSUMER.CREATE.CHAT"):
            reached(frame)
            flooded.wait()
        return True

    proxy.to_broker = delay_the_replay
    seen = Seen()
    joining = background(member.on_channel, "general", seen)
    reached.wait()
    flood(wire, "general", numbers(1200))
    flooded(True)
    joining.result(MAX_WAIT)
    assert settled(seen, wire, "general") == numbers(1200)
