"""The benchmarks of turns keep working. What they measure is never asserted."""

import pytest

from benchmarks import turns
from benchmarks.processes import OURS

SCALE = 0.01


@pytest.mark.parametrize("store", turns.STORES)
def test_a_turn_is_timed_in_a_small_store_and_in_a_full_one(store):
    figures = turns.sample_sizes(OURS, SCALE, store)
    assert figures.keys() == turns.SIZE_UNITS.keys()
    assert min(figures.values()) > 0


def test_a_turn_is_timed_with_one_waiter_and_with_many():
    figures = turns.sample_waiters(OURS, SCALE, "SQLite", auth=True)
    assert figures.keys() == turns.WAITER_UNITS.keys()
    assert min(figures.values()) > 0
