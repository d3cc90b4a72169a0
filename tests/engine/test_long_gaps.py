"""Gaps that are longer than any queue: each post that the broker holds arrives once, in order."""

import threading
import time

import pytest

from cotal_sync._engine.channels import dispatcher, held_posts, history, manager, subscription
from cotal_sync.errors import BrokerError
from tests.support import MAX_WAIT, Seen, eventually, listen, numbers, on_both_meshes
from tests.support.channels import disconnect, flood, settled


@pytest.fixture
def small_queues(monkeypatch):
    for module in (dispatcher, subscription):
        monkeypatch.setattr(module, "MAX_QUEUED", 100)
        monkeypatch.setattr(module, "MAX_QUEUED_BYTES", 1_000_000)
    monkeypatch.setattr(history, "_BATCH", 40)


class Gated(Seen):
    """A handler that waits until it is let through."""

    def __init__(self):
        self.gate = threading.Event()

    def __call__(self, delivery):
        assert self.gate.wait(MAX_WAIT)
        self.append(delivery)


def flood_from_many(wire, first, count):
    """More posts than the broker keeps for one sender."""
    for start in range(first, first + count, 500):
        flood(wire, "general", numbers(500, start), sender=f"local.s{start}")


def test_a_gap_of_more_posts_than_a_queue_holds_loses_none(mesh, wire, proxy):
    me, seen = mesh.connect("me", servers=proxy.url), Gated()
    warnings = listen(me, "warning")
    me.on_channel("general", seen)
    disconnect(me, proxy)
    flood_from_many(wire, 0, 12_000)
    proxy.resume()
    eventually(lambda: me.health()["queue_depth"] >= 5000)
    seen.gate.set()
    assert settled(seen, wire, "general") == numbers(12_000)
    assert {"channel-gap", "posts-dropped"}.isdisjoint(warnings.codes)


@on_both_meshes
@pytest.mark.usefixtures("small_queues")
@pytest.mark.parametrize("size", [1, 20_000], ids=["many", "large"])
def test_live_posts_and_another_cut_during_a_long_gap_lose_none(mesh, wire, proxy, size):
    mesh.set_channel("general", delivery_class="live")
    me, seen = mesh.connect("me", servers=proxy.url), Gated()
    me.on_channel("general", seen)
    texts = [text.ljust(size) for text in numbers(600)]
    disconnect(me, proxy)
    flood(wire, "general", texts[:200])
    proxy.resume()
    eventually(lambda: me.health()["queue_depth"] >= 20)
    flood(wire, "general", texts[200:400])
    disconnect(me, proxy)
    proxy.resume()
    eventually(lambda: me.health()["state"] == "connected")
    flood(wire, "general", texts[400:])
    # The turn is not held while the handler is waited for.
    assert len(me.channel_history("general", 1)) == 1
    seen.gate.set()
    assert settled(seen, wire, "general") == texts
    assert me.health()["drops"]["posts"] == 0


@pytest.mark.usefixtures("small_queues")
def test_a_gap_waits_for_receive(mesh, wire, proxy):
    me = mesh.connect("me", servers=proxy.url, channels=["general"])
    disconnect(me, proxy)
    flood(wire, "general", numbers(300))
    proxy.resume()
    eventually(lambda: me.health()["unclaimed"] >= 50)
    for text in numbers(300):
        with me.receive(MAX_WAIT) as post:
            assert post.text == text


@pytest.mark.usefixtures("small_queues")
def test_a_long_resume_from_a_floor_goes_on_after_the_start(mesh, wire):
    mesh.connect("first")
    flood(wire, "general", numbers(300))
    me, seen = mesh.endpoint("me", backfill_floor=10), Gated()
    me.on_channel("general", seen, replay=True)
    me.start()
    seen.gate.set()
    assert settled(seen, wire, "general") == numbers(290, 10)
    assert [post.historical for post in seen] == [True] * 290 + [False]


@pytest.mark.usefixtures("small_queues")
def test_live_posts_that_cannot_be_held_during_a_gap_come_from_history(
    mesh, wire, proxy, monkeypatch
):
    monkeypatch.setattr(held_posts, "MAX_QUEUED", 20)
    me, seen = mesh.connect("me", servers=proxy.url), Gated()
    me.on_channel("general", seen)
    disconnect(me, proxy)
    flood(wire, "general", numbers(200))
    proxy.resume()
    eventually(lambda: me.health()["queue_depth"] >= 50)
    flood(wire, "general", numbers(200, 200))
    me.unicast(me.id, "a round trip, behind the live posts")
    seen.gate.set()
    assert settled(seen, wire, "general") == numbers(400)
    assert me.health()["drops"]["posts"] == 0


def test_a_gap_is_read_once_the_broker_has_a_consumer_to_spare(mesh, wire, proxy):
    me, seen = mesh.connect("me", servers=proxy.url), Seen()
    me.on_channel("general", seen)
    disconnect(me, proxy)
    config = wire.api("STREAM.INFO.CHAT_main")["config"]
    wire.api("STREAM.DELETE.CHAT_main")
    wire.api("STREAM.CREATE.CHAT_main", config | {"max_consumers": 1})
    hog = {"stream_name": "CHAT_main", "config": {"durable_name": "hog"}}
    wire.api("CONSUMER.CREATE.CHAT_main.hog", hog)
    wire.post("general", "missed")
    before = len(proxy.published("$JS.API.CONSUMER.CREATE.CHAT"))
    proxy.resume()
    eventually(lambda: len(proxy.published("$JS.API.CONSUMER.CREATE.CHAT")) > before + 1)
    wire.api("CONSUMER.DELETE.CHAT_main.hog")
    assert settled(seen, wire, "general") == ["missed"]


def test_a_check_of_history_is_slow_to_ask_again_while_the_stream_is_offline(mesh, monkeypatch):
    asked_at = Seen()

    async def describe(*_):
        asked_at(time.monotonic())
        raise BrokerError("stream is offline", err_code=10118)

    monkeypatch.setattr(manager, "is_clustered", lambda _: True)
    monkeypatch.setattr(manager, "_SETTLING", (0.5, 0.5))
    mesh.connect("me").join_channel("news")
    monkeypatch.setattr(history.HistoryReader, "describe", describe)
    first, second, *_ = asked_at.wait(2)
    assert second - first > 0.4
