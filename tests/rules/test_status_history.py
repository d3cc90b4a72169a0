"""Where a watch may have missed the end of an agent's turn."""

import pytest

from cotal_sync._rules.status_history import StatusHistory


def row(status, since, ts=None, **members):
    return {"status": status, "statusSince": since, "ts": ts or since} | members


def view_after(before, after, skipped):
    history = StatusHistory(before, 100)
    history.add(after, 100 + skipped)
    return history.view(after, trusted=True)


def turn_ends(view):
    return sorted([*(spell.began for spell in view.idle_spells), *view.resumptions])


@pytest.mark.parametrize(
    ("before", "after", "needed"),
    [
        ("waiting", "working", 1),
        ("working", "waiting", 1),
        ("working", "idle", 2),
        ("idle", "working", 2),
        ("idle", "idle", 3),
    ],
)
def test_a_gap_takes_enough_skipped_entries_to_hold_an_idle_spell(before, after, needed):
    rows = row(before, 10), row(after, 20)
    assert view_after(*rows, needed - 1).saw_all(10)
    view = view_after(*rows, needed)
    assert (view.saw_all(10), view.saw_all(10, 19), view.saw_all(21)) == (False, True, True)
    assert view.resumptions == ()


def test_other_peers_skipped_entries_are_no_gap_while_the_status_stands():
    assert view_after(row("working", 10), row("working", 10, ts=2010), 50).saw_all(10)


def test_a_new_spell_of_work_shows_a_status_that_was_never_stored():
    view = view_after(row("working", 10), row("working", 20), 0)
    assert (view.saw_all(10), turn_ends(view)) == (False, [20])


def test_a_long_absence_may_have_hidden_a_wait_for_a_person():
    view = view_after(row("working", 10), row("working", 60_000), 30)
    assert (view.saw_all(10), turn_ends(view)) == (False, [])


@pytest.mark.parametrize("skipped", [0, 1])
def test_a_new_activity_is_not_taken_for_a_new_turn(skipped):
    before = row("working", 10, activity="reading", activitySince=10)
    after = row("working", 20, activity="reading", activitySince=20)
    view = view_after(before, after, skipped)
    assert (view.saw_all(10), turn_ends(view)) == (not skipped, [])


def test_an_idle_spell_is_kept_although_the_work_before_it_was_skipped():
    history = StatusHistory(row("idle", 10), 0)
    assert not history.add(row("idle", 10, ts=15), 0)
    assert history.add(row("idle", 20), 1)
    history.add(working := row("working", 30), 1)
    view = history.view(working, trusted=True)
    assert (view.saw_all(10), turn_ends(view)) == (True, [10, 20])


def test_what_has_been_forgotten_was_not_seen():
    history = StatusHistory(row("working", 0), 0)
    for since in range(10, 1000, 10):
        history.add(last := row("working", since), 0)
    assert not history.view(last, trusted=True).saw_all(5, 15)


@pytest.mark.parametrize(("skipped", "spells"), [(0, [10]), (1, [10, 20])])
def test_without_a_stamp_an_idle_row_begins_a_spell_if_an_entry_was_skipped(skipped, spells):
    view = view_after({"status": "idle", "ts": 10}, {"status": "idle", "ts": 20}, skipped)
    assert turn_ends(view) == spells


def test_a_spell_lasts_until_the_next_status_unless_an_entry_was_skipped():
    rows = row("idle", 10), row("working", 5000)
    assert view_after(*rows, 0).idle_spells[0].has_lasted
    assert not view_after(*rows, 1).idle_spells[0].has_lasted
