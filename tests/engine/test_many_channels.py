"""An endpoint with many channels, far from its broker."""

import contextlib

import pytest

from tests.support import Seen, listen, on_both_meshes
from tests.support.slow_link import SlowLink

CHANNELS = [f"project.p{number}" for number in range(100)]


@pytest.fixture
def link(mesh, cleanup):
    return cleanup.enter_context(contextlib.closing(SlowLink(mesh.port, round_trip=0.03)))


@on_both_meshes
def test_a_start_does_not_wait_for_every_replay_and_loses_no_post(mesh, link):
    poster = mesh.connect("poster")
    for channel in CHANNELS:
        poster.multicast(channel, "old")
    worker = mesh.endpoint("worker", servers=link.url)
    posts = Seen()
    for channel in CHANNELS:
        worker.on_channel(channel, posts, replay=True)
    worker.start()
    assert worker.joined_channels() == sorted(CHANNELS)
    for channel in CHANNELS:
        poster.multicast(channel, "new")
    link.round_trip = 0
    posts.wait(2 * len(CHANNELS))
    for channel in CHANNELS:
        seen = [(post.text, post.historical) for post in posts if post.channel == channel]
        assert seen == [("old", True), ("new", False)]


def test_a_late_replay_keeps_the_floor_and_reports_no_gap(mesh, link):
    mesh.set_channel(CHANNELS[-1], replay=False)
    poster = mesh.connect("poster")
    floor = poster.multicast(CHANNELS[-2], "too old").seq
    poster.multicast(CHANNELS[-2], "missed")
    worker = mesh.endpoint("worker", servers=link.url, channels=CHANNELS, backfill_floor=floor)
    warnings = listen(worker, "warning")
    worker.start()
    poster.multicast(CHANNELS[-1], "live")
    link.round_trip = 0
    assert {worker.receive().text for _ in range(2)} == {"missed", "live"}
    worker.stop()
    assert "channel-gap" not in warnings.codes
