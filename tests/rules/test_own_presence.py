import math

import attrs
from hypothesis import given
from hypothesis import strategies as st

from cotal_sync._rules.own_presence import OwnPresence
from cotal_sync._wire.presence import bad_field
from tests.support.wire import validate

FIXED = {"card": {"id": "local.a", "name": "a", "kind": "agent"}, "environment": None}
NEW = OwnPresence(status_since=1)


def test_a_new_row_has_no_unset_field():
    assert NEW.row(FIXED, 9) == {"card": FIXED["card"], "status": "idle", "statusSince": 1, "ts": 9}


def test_only_a_move_to_working_clears_the_condition():
    held = attrs.evolve(NEW, condition={"code": "auth"})
    assert held.with_status("waiting", 2).condition == {"code": "auth"}
    assert held.with_status("working", 2).condition is None
    working = attrs.evolve(held, status="working")
    assert working.with_status("working", 2).condition == {"code": "auth"}


def test_active_at_only_rises_and_only_to_finite_numbers():
    own = NEW.with_active_at(5)
    assert [own.with_active_at(at).active_at for at in (4, 6, math.inf, math.nan)] == [5, 6, 5, 5]


CALLS = st.one_of(
    st.tuples(st.just("status"), st.sampled_from(["idle", "waiting", "working"])),
    st.tuples(st.just("activity"), st.sampled_from([None, "", "a", "b"])),
)


@given(st.lists(CALLS, max_size=12))
def test_stamps_move_with_a_change_and_never_with_a_repeat_or_a_beat(calls):
    own = NEW
    for now, (field, value) in enumerate(calls, start=2):
        before = own.row(FIXED, now)
        own = own.with_status(value, now) if field == "status" else own.with_activity(value, now)
        row, changed = own.row(FIXED, now), before.get(field) != value
        assert row["statusSince"] == (now if changed else before["statusSince"])
        if changed and field == "activity":
            assert row.get("activitySince") == (None if value is None else now)
        else:
            assert row.get("activitySince") == before.get("activitySince")
        assert own.row(FIXED, now + 500) == row | {"ts": now + 500}
    for row in (own.row(FIXED, 99), own.row(FIXED, 99, offline=True)):
        validate(row, "Presence")
        assert bad_field("local.a", row) is None
