import json
import math

import attrs
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cotal_sync import Card, Condition, Presence, PresenceView, Roster, Runtime, presence_ages
from cotal_sync._rules.roster import Moment, RosterState
from cotal_sync._wire import jsontext
from cotal_sync._wire.presence import bad_field, read_presence
from cotal_sync.errors import BadMessageError

KEY = "local.a"
CARD = {"id": KEY, "name": "a", "kind": "agent"}
ROW = {"card": CARD, "status": "idle", "ts": 1000}
SERVING = {"interrupt": True, "turn": False, "images": True, "usage": False}
FULL = ROW | {
    "card": CARD
    | {"role": "r", "description": "d", "tags": ["t"], "meta": {"k": 1}, "protocolVersion": "0.4"}
    | {"skills": [{"id": "s", "name": "S", "description": "d"}]},
    "statusSince": 1000,
    "activity": "x",
    "activitySince": 2000,
    "activeAt": 3000,
    "condition": {"code": "auth", "message": "m", "source": "s", "since": 4000},
    "attention": "dnd",
    "channelModes": {"general": "quiet"},
    "environment": "prod",
    "lifecycleUid": "u",
    "runtime": {"id": "r", "startedAt": 500, "source": "endpoint-process"},
    "prompts": {"open": 0, "seq": 2},
    "agentEndpoint": SERVING | {"setModel": True},
}


def each(member, values, field=None):
    return [(ROW | {member: value}, field or member) for value in values]


def cards(member, values):
    return each("card", [CARD | {member: value} for value in values], f"card.{member}")


@pytest.mark.parametrize(
    ("row", "field"),
    [
        *((row, "row") for row in (None, [], "x", 1)),
        *each("card", [None, [], "x"]),
        *cards("id", ["local.b", "", None]),
        *cards("name", ["", " \t\ufeff", 5, None]),
        *cards("role", [5, None]),
        *each("status", ["busy", None, ["idle"]]),
        ({"card": CARD, "status": "idle"}, "ts"),
        *each("ts", ["1", None, True, json.loads("1e400"), 10**400]),
        *each("activity", [5, None]),
        *each("attention", [{}, None]),
        *each("condition", [None, "auth", []]),
        *each("condition", [{}, {"code": 5}], "condition.code"),
        *each("prompts", [None, {"open": 1}, {"open": -1, "seq": 0}, {"open": 0, "seq": 0.5}]),
        *each("prompts", [{"open": True, "seq": 0}]),
        *each("agentEndpoint", [None, {}, SERVING | {"turn": 1}, SERVING | {"setModel": None}]),
    ],
)
def test_a_malformed_row_is_rejected_by_the_name_of_its_field(row, field):
    assert bad_field(KEY, row) == field


def test_a_full_row_is_accepted_and_read():
    assert bad_field(KEY, FULL) is None
    row = read_presence(FULL)
    assert (row.card.tags, row.card.skills[0].name, row.card.meta) == (("t",), "S", {"k": 1})
    assert row.condition == Condition("auth", message="m", source="s", since=4000)
    assert row.runtime == Runtime("r", 500, "endpoint-process")
    assert (row.attention, row.channel_modes) == ("dnd", {"general": "quiet"})


@pytest.mark.parametrize("junk", [None, "12", True, [], {"a": 1}, json.loads("1e400")])
def test_a_bad_optional_stamp_rejects_nothing_and_reads_as_absent(junk):
    optional = ("statusSince", "activitySince", "activeAt", "runtime", "channelModes", "novel")
    row = ROW | dict.fromkeys(optional, junk) | {"condition": {"code": "new", "since": junk}}
    assert bad_field(KEY, row) is None
    assert read_presence(row) == attrs.evolve(read_presence(ROW), condition=Condition("new"))


def ages(row, now=10_000):
    return attrs.astuple(presence_ages(row, now))


def test_ages_are_the_seconds_since_each_stamp():
    assert attrs.asdict(presence_ages(read_presence(FULL), 10_000)) == {
        "status_since": 9,
        "activity_since": 8,
        "active_at": 7,
        "condition_since": 6,
        "uptime": 9.5,
    }


@pytest.mark.parametrize("stamp", [math.nan, math.inf, -math.inf, "5", True, None])
def test_a_stamp_that_is_no_finite_number_has_no_age(stamp):
    row = Presence(Card(KEY, "a"), "idle", 1, stamp, "x", stamp, stamp, Condition("c", since=stamp))
    assert ages(row) == (None,) * 5


def test_a_future_stamp_has_age_zero():
    assert ages(read_presence(FULL), now=100) == (0,) * 5


def test_an_empty_activity_has_no_age():
    assert presence_ages(read_presence(FULL | {"activity": ""})).activity_since is None


def test_uptime_needs_a_live_row_and_a_runtime_that_we_understand():
    offline = read_presence(FULL | {"status": "offline"})
    foreign = read_presence(FULL | {"runtime": FULL["runtime"] | {"source": "container"}})
    assert offline.runtime.id == foreign.runtime.id == "r"
    for row in (offline, foreign, read_presence(ROW)):
        assert presence_ages(row).uptime is None


def paths(value, path=()):
    members = enumerate(value) if type(value) is list else getattr(value, "items", tuple)()
    return [path] + [found for key, item in members for found in paths(item, (*path, key))]


EXTREMES = [10**308, -(10**308), 10**400, 1.7e308, -1e300, 9.3e12, "\ud800", "offline"]
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.sampled_from(EXTREMES),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=4,
)
PLACES = paths(FULL)[1:]


def altered(changes):
    row = json.loads(json.dumps(FULL))
    for (*parents, last), value in sorted(changes, key=lambda change: -len(change[0])):
        holder = row
        for key in parents:
            holder = holder[key]
        holder[last] = value
    return json.dumps(row).replace("Infinity", "1e400").encode()


def follow(body):
    """Take a peer's bytes as far as they go: the roster's records, or None if rejected."""
    try:
        row = jsontext.load(body)
    except BadMessageError:
        return None
    if bad_field(KEY, row):
        return None
    state = RosterState(6000)
    for entry in (FULL, row, FULL | {"ts": 0}, row):
        state.put(KEY, entry, 1000, Moment(1000, 1000, 1000))
    state.age_out(1000.5)
    state.merge({KEY: (row, 1000)}, Moment(1000, 1000, 1000))
    roster = Roster(list(state.rows.values()), PresenceView("current"))
    assert all(age is None or 0 <= age < math.inf for age in ages(roster[0], 1e4))
    assert roster._repr_html_().encode()
    return roster.records()


@given(st.lists(st.tuples(st.sampled_from(PLACES), JSON), max_size=3).map(altered) | st.binary())
def test_any_bytes_are_rejected_or_give_a_usable_row(body):
    records = follow(body)
    assert records is None or [record["id"] for record in records] == [KEY]


@pytest.mark.parametrize(
    "value", [*EXTREMES, None, True, [[]], {"": {}}], ids=lambda v: repr(v)[:9]
)
def test_an_extreme_value_anywhere_is_rejected_or_gives_a_usable_row(value):
    results = {place: follow(altered([(place, value)])) for place in PLACES}
    assert results["card", "id"] is None
    assert results["runtime", "startedAt"][0]["started_at"] is None
