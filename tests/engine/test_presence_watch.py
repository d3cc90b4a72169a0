"""The watched roster on a healthy link: its snapshot, its events and its ageing."""

import json
import time

import pytest

from tests.support import eventually, listen
from tests.support.presence import (
    CREATE,
    DIRECT_GET,
    ONLOOKER,
    ROWS,
    drain_events,
    is_entry,
    make_bucket,
    put_delivered_row,
    put_row,
    row_of,
    statuses,
    transitions,
)
from tests.support.wire import now_ms, presence_row

pytestmark = pytest.mark.mesh(presence_ttl=600, daemon=False)


def test_the_view_is_unpopulated_until_the_whole_snapshot_is_in(mesh, proxy, wire):
    make_bucket(wire)
    put_row(wire, "local.ann")
    put_row(wire, "local.ben")
    proxy.to_client = lambda frame: frame.subject != ROWS + "local.ben"
    me = mesh.endpoint("me", servers=proxy.url, **ONLOOKER)
    views, events = listen(me, "presence-view"), listen(me, "presence")
    me.start()
    events.wait()
    assert me.wait_for_presence_snapshot(0.05) == "timeout"
    assert (me.presence_view().state, me.presence_view().fresh) == ("unpopulated", False)
    with pytest.raises(TimeoutError, match="snapshot"):
        me.roster(timeout=0.05)

    proxy.to_client = lambda frame: True
    put_row(wire, "local.cy")
    assert me.wait_for_presence_snapshot(30) == "snapshot"
    assert list(statuses(me.roster())) == ["ann", "ben", "cy"]
    assert (me.presence_view().state, me.presence_view().fresh) == ("current", True)
    assert [view.state for view in views.wait()] == ["current"]


def test_the_snapshot_wait_is_one_second_unless_told(mesh, proxy):
    proxy.to_client = lambda frame: not is_entry(frame)
    me = mesh.connect("me", servers=proxy.url, timeout=3600)
    began = now_ms()
    assert me.wait_for_presence_snapshot() == "timeout"
    assert now_ms() - began >= 990


def test_with_no_watch_the_view_is_current_and_the_snapshot_is_in(mesh):
    me = mesh.endpoint("me", watch_presence=False)
    assert me.presence_view().fresh
    assert me.start().wait_for_presence_snapshot(30) == "snapshot"
    assert me.presence_view().fresh


def test_the_snapshot_counts_entries_that_are_no_peers(mesh, wire):
    make_bucket(wire)
    wire.put("presence", "local.gone", b"", {"KV-Operation": "DEL"})
    wire.put("presence", "local.garbage", b"{")
    wire.put("presence", "_cotal_ttl_reconcile", {})
    roster = mesh.connect("me", **ONLOOKER).roster()
    assert (list(roster), roster.view.state) == ([], "current")


def test_the_maintenance_key_is_no_row_no_warning_and_no_sign_of_life(mesh, wire):
    make_bucket(wire)
    wire.put("presence", "_cotal_ttl_reconcile", {})
    me = mesh.connect("me", **ONLOOKER)
    roster = me.roster()
    assert (list(roster), roster.view.state) == ([], "stale")
    assert me.health()["drops"]["presence_rows"] == 0


def test_transitions_are_announced_and_plain_beats_are_not(mesh, wire):
    me = mesh.connect("me", **ONLOOKER)
    events, rosters = listen(me, "presence"), listen(me, "roster")
    runtime = {"id": "one", "startedAt": 1, "source": "endpoint-process"}
    for members in (
        {"runtime": runtime},
        {"runtime": runtime, "activeAt": 5},
        {"runtime": runtime | {"id": "two"}},
        {"status": "working", "ts": now_ms() - 601_000},
    ):
        put_delivered_row(wire, "local.ann", **members)
    put_row(wire, "local.Ben", ts=now_ms() - 601_000)
    assert drain_events(wire, events) == [("join", "ann"), ("update", "ann")]
    assert events[1].presence.runtime.id == "two"
    eventually(lambda: rosters and len(rosters[-1]) == 3)
    assert list(statuses(rosters[-1]).items())[:2] == [("ann", "idle"), ("Ben", "offline")]


def test_an_offline_record_a_delete_and_a_purge_each_take_a_peer_offline(mesh, wire):
    me = mesh.connect("me", **ONLOOKER)
    events = listen(me, "presence")
    names = ["left", "deleted", "purged"]
    for name in names:
        put_delivered_row(wire, f"local.{name}", statusSince=1)
    put_row(wire, "local.left", status="offline", statusSince=1)
    wire.put("presence", "local.deleted", b"", {"KV-Operation": "DEL"})
    wire.put("presence", "local.purged", b"", {"KV-Operation": "PURGE", "Nats-Rollup": "sub"})
    assert drain_events(wire, events)[3:] == [("offline", name) for name in names]
    rows = [row_of(me, name) for name in names]
    assert [(row.status, row.status_since) for row in rows] == [("offline", None)] * 3


def test_a_rejected_row_warns_is_counted_and_leaves_the_earlier_one(mesh, wire):
    me = mesh.connect("me", **ONLOOKER)
    events, warnings = listen(me, "presence"), listen(me, "warning")
    put_row(wire, "local.ann", activity="good", statusSince="not a stamp")
    events.wait()  # The bucket keeps one value for a key, and may replace it undelivered.
    wire.put("presence", "local.ann", presence_row("local.ben"))
    warnings.wait(1)
    put_row(wire, "local.ann", condition=None)
    warnings.wait(2)
    for not_json in (b"\xff", b'{"ts": NaN}', b"[" * 100_000):
        wire.put("presence", "local.ann", not_json)
    assert drain_events(wire, events) == [("join", "ann")]
    assert [str(warning).partition("row of ")[2] for warning in warnings] == [
        "'local.ann': its card.id is not valid",
        "'local.ann': its condition is not valid",
    ]
    assert (row_of(me, "ann").activity, row_of(me, "ann").status_since) == ("good", None)
    assert me.health()["drops"]["presence_rows"] == 2


def test_a_silent_peer_ages_out_while_others_are_heard_and_the_view_stays_current(mesh, wire):
    make_bucket(wire)
    me = mesh.connect("me", presence_ttl=2, heartbeat_interval=0.1)
    me.roster()
    events, views = listen(me, "presence"), listen(me, "presence-view")
    written = now_ms()
    put_row(wire, "local.ann", ts=written, statusSince=1)
    eventually(lambda: ("offline", "ann") in transitions(events))
    assert now_ms() - written > 2000
    assert (row_of(me, "ann").ts, row_of(me, "ann").status_since) == (written, None)
    assert (statuses(me.roster())["me"], list(views)) == ("idle", [])


@pytest.mark.mesh(auth=True)
@pytest.mark.parametrize("profile", ["agent", "observer"])
def test_a_narrow_credential_is_enough_to_follow_the_roster(mesh, proxy, profile):
    me = mesh.connect("me", servers=proxy.url, creds=mesh.mint(profile))
    ann = mesh.connect("ann")
    assert me.wait_for_peer("ann").card.id == ann.id
    me.reconnect()
    ann.set_status("working")
    eventually(lambda: statuses(me.roster())["ann"] == "working")
    assert ("me" in statuses(me.roster())) == (profile == "agent")
    me.stop()
    config = json.loads(proxy.published(CREATE)[0].body)["config"]
    assert proxy.published(CREATE)[0].subject == f"{CREATE}{config['name']}.{ROWS}>"
    assert (config["deliver_policy"], config["ack_policy"]) == ("last_per_subject", "none")
    assert (config["idle_heartbeat"], config["inactive_threshold"]) == (30 * 10**9, 10**9)


@pytest.mark.mesh(auth=True)
def test_ten_thousand_peers_are_read_and_watched(mesh, proxy, wire):
    keys = [f"local.p{number:05}" for number in range(10_000)]
    # Large enough together for the broker to wait on flow control.
    row = {"activity": "x" * 300}
    wire.store_many([(ROWS + key, presence_row(key, **row)) for key in keys])
    reader = mesh.endpoint("reader", servers=proxy.url, watch_presence=False, timeout=60)
    watcher = mesh.endpoint("watcher", creds=mesh.mint("observer"), timeout=60)
    events, rosters = listen(watcher, "presence"), listen(watcher, "roster")
    for roster in (reader.read_presence(), watcher.roster()):
        assert [(row.card.id, row.status) for row in roster] == [(key, "idle") for key in keys]
    assert len(proxy.published(DIRECT_GET)) == 10

    wire.store_many([(ROWS + key, presence_row(key, status="offline")) for key in keys[::10]])
    assert drain_events(wire, events) == [
        *(("join", key[6:]) for key in keys),
        *(("offline", key[6:]) for key in keys[::10]),
    ]
    watched = eventually(lambda: rosters and len(rosters[-1]) == 10_001 and rosters[-1])
    assert statuses(watched) == statuses(reader.read_presence())
    assert reader.unicast("p09999", "hello").message.to == "local.p09999"


@pytest.mark.parametrize("skew", [-3_600_000, 3_600_000])
def test_a_peer_is_live_for_as_long_as_it_beats_whatever_its_clock_says(mesh, wire, skew):
    me = mesh.connect("me", presence_ttl=1.2, heartbeat_interval=0.1)
    events = listen(me, "presence")
    until = now_ms() + 2000
    eventually(lambda: put_row(wire, "local.ann", ts=now_ms() + skew) and now_ms() > until)
    assert [kind for kind, name in transitions(events) if name == "ann"] == ["join"]
    eventually(lambda: ("offline", "ann") in transitions(events))


def test_setting_our_own_clock_takes_nobody_offline(mesh, wire, monkeypatch):
    me = mesh.connect("me")
    events, views = listen(me, "presence"), listen(me, "presence-view")
    put_row(wire, "local.ann")
    me.wait_for_peer("ann")
    true_time_ns = time.time_ns
    monkeypatch.setattr(time, "time_ns", lambda: true_time_ns() + 3600 * 10**9)
    assert me.presence_view().fresh
    put_row(wire, "local.ben")
    assert drain_events(wire, events)[-2:] == [("join", "ann"), ("join", "ben")]
    assert all(view.fresh for view in views)


@pytest.mark.parametrize(("old", "new"), [("offline", "idle"), ("idle", "offline")])
def test_an_old_row_from_a_lagging_replica_changes_nothing(mesh, proxy, wire, old, new):
    make_bucket(wire)
    put_row(wire, "local.ann", status=old)
    put_row(wire, "local.ann", status=new)
    me = mesh.endpoint("me", servers=proxy.url, **ONLOOKER)
    assert statuses(me.start().roster()) == {"ann": new}

    def stand_in_for_a_replica_that_is_behind(frame):
        if frame.subject != ROWS + "local.ann":
            return True
        verb, subject, sid, reply, *_ = frame.line.split()
        tokens = reply.split(b".")
        tokens[-4] = b"1"
        body = frame.body.replace(new.encode(), old.encode())
        line = b" ".join((verb, subject, sid, b".".join(tokens), b"%d" % len(body)))
        return line + b"\r\n" + body + b"\r\n"

    proxy.to_client = stand_in_for_a_replica_that_is_behind
    me.reconnect()
    put_row(wire, "local.ben")
    me.wait_for_peer("ben")
    assert statuses(me.roster()) == {"ann": new, "ben": "idle"}
