import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from cotal_sync._rules.roster import MAX_OFFLINE, MAX_OFFLINE_BYTES, Moment, RosterState
from cotal_sync._wire.presence import STORED_AT
from tests.support.wire import presence_row

TTL, NOW = 6000, 1_000_000
OLD = NOW - TTL - 1
RUNTIME = {"id": "r1", "startedAt": 5, "source": "endpoint-process"}
ANN, BEN = "u_" + "a" * 26, "u_" + "b" * 26


def at(now):
    return Moment(now, now, now)


def put(roster, key="local.a", name=None, **members):
    return roster.put(key, presence_row(key, name, **{"ts": NOW} | members), NOW, at(NOW))


def ids(roster, name, own_id="local.me"):
    return [row["card"]["id"] for row in roster.candidates(name, own_id)]


@pytest.fixture
def roster():
    return RosterState(TTL)


@pytest.mark.parametrize(
    ("known", "entry", "event", "status"),
    [
        (None, {}, "join", "idle"),
        (None, {"ts": OLD + 1}, "join", "idle"),
        (None, {"ts": OLD}, "list only", "offline"),
        (None, {"status": "offline"}, "list only", "offline"),
        ("idle", {"ts": NOW + 1}, "nothing", "idle"),
        ("idle", {"status": "working"}, "update", "working"),
        ("idle", {"status": "working", "ts": OLD}, "nothing", "idle"),
        ("idle", {"status": "offline"}, "offline", "offline"),
        ("idle", {"status": "offline", "ts": OLD}, "offline", "offline"),
        ("offline", {"status": "offline"}, "offline", "offline"),
        ("offline", {"ts": OLD}, "nothing", "offline"),
        ("offline", {}, "join", "idle"),
    ],
)
def test_each_entry_has_its_transition(roster, known, entry, event, status):
    if known:
        put(roster, status=known)
    change = put(roster, **entry)
    assert ((change.type or "list only") if change else "nothing") == event
    assert roster.rows["local.a"]["status"] == status


BASE = {"runtime": RUNTIME, "condition": {"code": "auth"}, "prompts": {"open": 0, "seq": 0}}


@pytest.mark.parametrize(
    "difference",
    [
        {"name": "renamed"},
        {"lifecycleUid": "x"},
        {"activity": ""},
        {"environment": "prod"},
        {"attention": "dnd"},
        {"channelModes": {"general": "muted"}},
        *({"runtime": RUNTIME | {key: "other"}} for key in RUNTIME),
        *({"condition": {"code": "auth", key: "x"}} for key in ("code", "source", "message")),
        {"condition": {"code": "auth", "since": 1}},
        {"prompts": {"open": 1, "seq": 0}},
        {"prompts": {"open": 0, "seq": 1}},
    ],
    ids=str,
)
def test_one_compared_field_is_enough_for_an_update(roster, difference):
    put(roster, **BASE)
    assert put(roster, **BASE | difference).type == "update"


def test_other_fields_replace_the_row_without_an_event(roster):
    put(roster, **BASE)
    quiet = {"statusSince": 1, "activeAt": 2, "channelModes": {}, "runtime": RUNTIME | {"x": 1}}
    assert put(roster, **BASE | quiet) is None
    assert roster.rows["local.a"]["activeAt"] == 2


def test_a_tombstone_takes_only_a_live_peer_offline(roster):
    assert roster.remove("local.a") is None
    assert roster.rows == {}
    put(roster)
    assert roster.remove("local.a").type == "offline"
    assert roster.remove("local.a") is None


@pytest.mark.parametrize(
    "end",
    [
        lambda roster: roster.remove("local.a"),
        lambda roster: roster.age_out(NOW + TTL + 1),
        lambda roster: roster.merge({}, at(NOW)),
        lambda roster: roster.merge({"local.a": (roster.rows["local.a"], NOW)}, at(NOW + TTL + 1)),
    ],
    ids=["tombstone", "aged", "missing from a read", "old in a read"],
)
def test_a_derived_offline_row_stays_listed_without_its_live_fields(roster, end):
    kept = {"ts": NOW, "runtime": RUNTIME, "activity": "x", "activitySince": 1, "activeAt": 2}
    put(roster, statusSince=1, attention="dnd", channelModes={"a": "quiet"}, **kept)
    end(roster)
    offline = presence_row("local.a", status="offline", **kept)
    assert roster.rows == {"local.a": offline | {STORED_AT: NOW}}


def test_a_peer_ages_out_once_and_only_after_a_whole_ttl(roster):
    put(roster)
    assert roster.age_out(NOW + TTL) == []
    assert [change.type for change in roster.age_out(NOW + TTL + 1)] == ["offline"]
    assert roster.age_out(NOW + TTL + 2) == []


def test_a_name_means_its_live_holders_or_else_its_offline_ones(roster):
    put(roster, "local.me", "Bob")
    put(roster, "no principal", "bob")
    assert ids(roster, "bob") == []
    put(roster, "local.old", " BOB ", status="offline")
    assert ids(roster, "bob") == ["local.old"]
    put(roster, "local.new", "bob")
    assert (ids(roster, "bob"), ids(roster, "bo")) == (["local.new"], [])


def test_a_signed_in_users_name_means_their_own_actor_and_never_crosses_owners(roster):
    me = f"{ANN}.me"
    put(roster, f"{BEN}.bob")
    put(roster, "local.bob")
    assert ids(roster, "bob", me) == []
    put(roster, f"{ANN}.other", "bob")
    assert ids(roster, "bob", me) == [f"{ANN}.other"]
    put(roster, f"{ANN}.Bob", "Robert", status="offline")
    assert ids(roster, "bob", me) == [f"{ANN}.Bob"]


def test_a_peer_whose_clock_is_behind_is_live_from_its_second_heartbeat(roster):
    def beat(stored):
        return roster.put(
            "local.a", presence_row("local.a", ts=stored - 10 * TTL), stored, at(stored)
        )

    assert beat(NOW).row["status"] == "offline"
    assert beat(NOW) is None  # The same entry, replayed.
    assert beat(NOW + 2000).type == "join"
    assert roster.age_out(NOW + 2000 + TTL) == []
    assert len(roster.age_out(NOW + 2001 + TTL)) == 1


def test_a_stamp_in_the_future_keeps_nobody_alive(roster):
    put(roster, ts=NOW + 100 * TTL)
    assert len(roster.age_out(NOW + TTL + 1)) == 1
    replayed = presence_row("local.b", ts=NOW + 100 * TTL)
    assert roster.put("local.b", replayed, OLD, at(NOW)).row["status"] == "offline"


@pytest.mark.parametrize("clock", ["broker", "wall"])
def test_one_clock_that_is_ahead_makes_no_stamp_old(roster, clock):
    now = replace(at(NOW), **{clock: NOW + 100 * TTL})
    assert roster.put("local.a", presence_row("local.a", ts=NOW), now.broker, now).type == "join"


def test_offline_rows_are_bounded_and_a_frequent_job_pushes_out_only_itself(roster):
    put(roster, "local.live")
    put(roster, "local.service", status="offline")
    for number in range(MAX_OFFLINE + 500):
        put(roster, f"local.job{number}", "job")
        roster.remove(f"local.job{number}")
    assert len(roster.rows) == MAX_OFFLINE + 1
    assert (ids(roster, "live"), ids(roster, "service")) == (["local.live"], ["local.service"])
    assert ids(roster, "job")[0] == "local.job501"

    for number in range(MAX_OFFLINE):
        put(roster, f"local.once{number}", status="offline")
    assert len(roster.rows) == MAX_OFFLINE + 1
    assert not (roster.has_name("job") or roster.has_name("service"))
    assert ids(roster, "job0", f"{ANN}.me") == []


def test_offline_rows_are_bounded_in_bytes(roster):
    for number in range(40):
        put(roster, f"local.p{number}", status="offline", activity="x" * (MAX_OFFLINE_BYTES // 10))
    assert list(roster.rows) == [f"local.p{number}" for number in range(31, 40)]


KEYS = st.sampled_from(["local.a", "local.b", "local.c"])
ENTRIES = st.tuples(
    KEYS,
    st.sampled_from(["x", "X", "y"]),
    st.sampled_from(["idle", "working", "offline", "tombstone"]),
    st.sampled_from([NOW, OLD]),
)


@given(st.lists(ENTRIES, max_size=25))
def test_the_events_and_the_name_index_always_agree_with_the_rows(entries):
    roster, live_by_events = RosterState(TTL), set()
    for key, name, status, ts in entries:
        gone = status == "tombstone"
        change = roster.remove(key) if gone else put(roster, key, name, status=status, ts=ts)
        if change and change.type in ("join", "update"):
            assert (key in live_by_events) == (change.type == "update")
            live_by_events.add(key)
        elif change:
            live_by_events.discard(key)
    assert live_by_events == {key for key, row in roster.rows.items() if row["status"] != "offline"}
    for name in "xy":
        holders = {key for key, row in roster.rows.items() if row["card"]["name"].lower() == name}
        assert set(ids(roster, name)) == (holders & live_by_events or holders)
        assert roster.has_name(name) == bool(holders)
