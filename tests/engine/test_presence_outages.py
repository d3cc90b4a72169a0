"""The watched roster when the watch, the link or the broker fails."""

import json
import time

import pytest

from cotal_sync import BrokerError, SendTimeoutError
from tests.support import Seen, eventually, listen
from tests.support.leaderless import LeaderlessReplica
from tests.support.presence import (
    CREATE,
    ONLOOKER,
    STREAM,
    HeldReplies,
    beat_until,
    delete_consumers,
    is_entry,
    make_bucket,
    put_row,
    statuses,
    transitions,
    written_rows,
)
from tests.support.wire import now_ms, presence_row

SHORT = {"presence_ttl": 0.3}


def rebinds(warnings):
    return [warning for warning in warnings if warning.code == "presence-rebound"]


def offline(events):
    return [name for kind, name in transitions(events) if kind == "offline"]


@pytest.fixture
def watcher(mesh, proxy, wire):
    """Not yet started, and with a short TTL. The bucket holds one row, which never expires."""
    make_bucket(wire)
    put_row(wire, "local.ann")
    return mesh.endpoint("me", servers=proxy.url, **SHORT, **ONLOOKER)


def test_a_lost_watch_is_bound_again_and_replays_what_it_missed(watcher, proxy, wire):
    warnings, views = listen(watcher, "warning"), listen(watcher, "presence-view")
    began = now_ms()
    watcher.start().roster()
    delete_consumers(wire)
    put_row(wire, "local.ben")
    eventually(lambda: list(statuses(watcher.roster())) == ["ann", "ben"])
    warning = warnings.wait_for_code("presence-rebound")
    assert warning.silence > 0.3
    assert f"{warning.silence * 1000:.0f} ms" in str(warning)
    current, stale, again = views.wait(3)[:3]
    assert [current.state, stale.state, again.state] == ["current", "stale", "current"]
    assert not stale.fresh
    assert began + 300 <= stale.stale_since <= now_ms()


def test_total_silence_takes_nobody_offline_and_silent_rebinds_stay_stale(mesh, proxy, wire):
    make_bucket(wire)
    me = mesh.connect("me", servers=proxy.url, presence_ttl=1.1, **ONLOOKER)
    events, warnings = listen(me, "presence"), listen(me, "warning")
    put_row(wire, "local.ann", ts=now_ms() + 1000)
    events.wait()
    proxy.to_client = lambda frame: not is_entry(frame)
    eventually(lambda: len(rebinds(warnings)) >= 2)
    roster = me.roster()
    assert (statuses(roster), roster.view.state) == ({"ann": "idle"}, "stale")
    assert offline(events) == []
    # The silence that each warning reports was read when its rebind began.
    first, second = rebinds(warnings)[:2]
    assert second.silence - first.silence >= 1.099


def test_a_failed_rebind_is_an_error_and_keeps_the_old_watch(watcher, proxy, wire):
    errors, warnings = listen(watcher, "error"), listen(watcher, "warning")
    watcher.start().roster()
    proxy.to_broker = lambda frame: (
        frame.line + frame.body.replace(b'"create"', b'"broken"') + b"\r\n"
        if frame.subject.startswith(CREATE)
        else True
    )
    assert isinstance(errors.wait()[0], BrokerError)
    assert watcher.presence_view().state == "stale"
    successes = len(rebinds(warnings))
    put_row(wire, "local.ben")
    eventually(lambda: "ben" in statuses(watcher.roster()))
    assert len(rebinds(warnings)) == successes


def test_no_rebind_begins_while_one_is_in_flight(mesh, watcher, proxy, wire):
    listen(watcher, "warning")
    watcher.start()
    held = HeldReplies(proxy, wire, f"$JS.API.STREAM.INFO.{STREAM}")
    held.replies.wait()
    asked = len(proxy.published("$JS.API."))
    # A second watcher's rebinds show that the first one's sweeps have come round too.
    clock = listen(mesh.connect("clock", **SHORT, **ONLOOKER), "warning")
    eventually(lambda: len(rebinds(clock)) >= 2)
    assert len(proxy.published("$JS.API.")) == asked


def test_a_failed_rebind_is_no_problem_once_the_old_watch_delivers_again(watcher, proxy, wire):
    errors = listen(watcher, "error")
    watcher.start().roster()
    held = HeldReplies(proxy, wire, f"$JS.API.STREAM.INFO.{STREAM}", count=1000)
    held.release({"error": {"code": 503, "err_code": 10008, "description": "no leader"}})
    errors.wait_for_code("broker-error")
    assert not watcher.health()["ok"]
    beat_until(wire, "local.ann", lambda: watcher.health()["ok"])


def test_an_onlooker_takes_an_empty_bucket_at_its_word(mesh, watcher, proxy, wire):
    order = Seen()
    watcher.on("warning", lambda warning: order(warning.code))
    watcher.on("presence", lambda event: order(event.type))
    watcher.start()
    beat_until(wire, "local.ann", lambda: statuses(watcher.roster()) == {"ann": "idle"})
    wire.api(f"STREAM.PURGE.{STREAM}")
    eventually(lambda: order[-2:] == ["offline", "presence-rebound"])
    views, asked = listen(watcher, "presence-view"), len(proxy.published("$JS.API.STREAM.INFO"))
    eventually(lambda: len(proxy.published("$JS.API.STREAM.INFO")) >= asked + 2)
    roster = watcher.roster()
    assert (statuses(roster), roster.view.state) == ({"ann": "offline"}, "current")
    assert "stale" not in [view.state for view in views]


def test_a_bucket_that_is_empty_for_want_of_a_leader_says_nothing_of_any_peer(
    mesh, watcher, proxy, wire
):
    listen(watcher, "warning")
    watcher.start()
    beat_until(wire, "local.ann", lambda: statuses(watcher.roster()) == {"ann": "idle"})
    proxy.cut(refuse=True)
    wire.api(f"STREAM.PURGE.{STREAM}")
    proxy.to_client = replica = LeaderlessReplica(STREAM)
    proxy.resume()
    replica.described.wait(3)
    assert statuses(watcher.roster()) == {"ann": "idle"}
    with pytest.raises(SendTimeoutError):
        watcher.unicast("ben", "hello", timeout=1)
    proxy.to_client = lambda frame: True
    eventually(lambda: statuses(watcher.roster()) == {"ann": "offline"})


def test_a_consumer_lost_while_the_bucket_is_empty_is_noticed(mesh, wire):
    make_bucket(wire)
    me = mesh.connect("me", **SHORT, **ONLOOKER)
    listen(me, "warning")
    assert me.roster().view.fresh
    delete_consumers(wire)
    beat_until(wire, "local.ann", lambda: statuses(me.roster()) == {"ann": "idle"})


def test_a_registered_endpoint_answers_an_empty_bucket_by_writing_itself(
    mesh, proxy, wire, monkeypatch
):
    # Only the rebind may write, and a heartbeat cannot be set slower than the TTL.
    monkeypatch.setattr("cotal_sync._engine.presence.writer.PresenceWriter._beat", lambda *_: None)
    make_bucket(wire)
    put_row(wire, "local.ann")
    me = mesh.connect("me", servers=proxy.url, **SHORT)
    listen(me, "warning")
    events = listen(me, "presence")
    beat_until(wire, "local.ann", lambda: statuses(me.roster())["ann"] == "idle")
    proxy.to_client = lambda frame: not is_entry(frame)
    wire.api(f"STREAM.PURGE.{STREAM}")
    eventually(lambda: wire.get("presence", me.id))
    assert len(written_rows(proxy)) == 2
    assert me.presence_view().state == "stale"
    views = listen(me, "presence-view")
    proxy.to_client = lambda frame: True
    eventually(lambda: any(view.fresh for view in views))
    assert "ann" not in offline(events)


def test_the_last_known_roster_survives_an_outage_with_a_view_that_is_not_fresh(mesh, proxy):
    ann, me = mesh.connect("ann"), mesh.connect("me", servers=proxy.url)
    listen(me, "warning")
    me.wait_for_peer("ann")
    eventually(lambda: len(me.roster()) == 2)
    proxy.cut(refuse=True)
    eventually(lambda: me.presence_view().state == "stale")
    ann.set_status("working")
    roster = me.roster()
    assert (statuses(roster), roster.view.fresh) == ({"ann": "idle", "me": "idle"}, False)
    proxy.resume()
    eventually(lambda: me.roster().view.fresh)
    assert statuses(me.roster())["ann"] == "working"


def watch_a_live_and_a_dying_peer(mesh, wire, **options):
    """The events of a watcher. The dying peer's end shows that the sweep is judging again."""
    peer = mesh.connect("live", heartbeat_interval=0.2, watch_presence=False)
    me = mesh.connect("me", **options)
    for endpoint in (peer, me):
        listen(endpoint, "warning"), listen(endpoint, "error")
    events = listen(me, "presence")
    put_row(wire, "local.dying", ts=now_ms() + 1000)
    me.wait_for_peer("live"), me.wait_for_peer("dying")
    return me, events


@pytest.mark.mesh(presence_ttl=1.5)
def test_a_stall_of_our_own_link_takes_no_live_peer_offline(mesh, proxy, wire):
    me, events = watch_a_live_and_a_dying_peer(mesh, wire, servers=proxy.url, **ONLOOKER)
    proxy.stall()
    eventually(lambda: me.presence_view().state == "stale")
    assert offline(events) == []
    proxy.resume()
    assert eventually(lambda: offline(events)) == ["dying"]
    assert statuses(me.roster()) == {"dying": "offline", "live": "idle"}


@pytest.mark.mesh(presence_ttl=1.2)
def test_a_link_that_lags_by_more_than_a_ttl_takes_no_live_peer_offline(mesh, proxy):
    me = mesh.connect("me", servers=proxy.url, **ONLOOKER)
    events, lags = listen(me, "presence"), Seen()
    peer = mesh.connect("live", heartbeat_interval=0.02, watch_presence=False)
    me.wait_for_peer("live")

    def trickle(frame):
        if is_entry(frame):
            time.sleep(0.1)
            lags(now_ms() - json.loads(frame.body)["ts"])
        return True

    proxy.to_client = trickle
    eventually(lambda: lags and lags[-1] > 2000)
    proxy.to_client = lambda frame: True
    peer.set_status("working")
    eventually(lambda: events[-1].presence.status == "working")
    assert offline(events) == []


@pytest.mark.mesh(auth=True, daemon=False, presence_ttl=2.5)
def test_a_broker_restart_takes_no_live_peer_offline(mesh, wire):
    me, events = watch_a_live_and_a_dying_peer(mesh, wire, creds=mesh.mint("observer"))
    mesh.restart()
    assert eventually(lambda: offline(events)) == ["dying"]
    assert statuses(me.roster())["live"] == "idle"


@pytest.mark.mesh(presence_ttl=1.5)
def test_after_a_long_outage_peers_get_a_whole_ttl_to_return(mesh, wire):
    # The onlooker has a space of its own, so that it comes back to an empty bucket.
    watchers = mesh.connect("peer"), mesh.connect("onlooker", space="other", **ONLOOKER)
    row, ended = presence_row("local.ann", ts=now_ms() + 500), Seen()
    for me in watchers:
        listen(me, "warning")
        me.on("presence", lambda event: offline([event]) == ["ann"] and ended(now_ms()))
        wire.store(f"$KV.cotal_presence_{me.space}.local.ann", row)
        me.wait_for_peer("ann")
    mesh.kill()
    back = eventually(lambda: now_ms() > row["ts"] + 1500 and now_ms())
    mesh.restart()
    assert min(ended.wait(2)) >= back + 1500


def test_a_snapshot_that_takes_over_a_ttl_to_arrive_shows_its_peers_live(mesh, proxy, wire):
    make_bucket(wire)
    me = mesh.endpoint("me", servers=proxy.url, presence_ttl=1.5, **ONLOOKER)
    me.list_channels()
    names = list("abcde")
    for name in names:
        put_row(wire, f"local.{name}")
    proxy.to_client = lambda frame: (is_entry(frame) and time.sleep(0.4)) or True
    assert statuses(me.roster(timeout=30)) == dict.fromkeys(names, "idle")
