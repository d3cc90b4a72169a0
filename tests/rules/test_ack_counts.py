"""Accounting for a shared inbox's unacknowledged DMs, of which the broker gives only the number."""

import pytest

from cotal_sync._rules.ack_counts import AckCounts

SEQS = range(10, 20)


@pytest.mark.parametrize(
    ("ours", "held_elsewhere", "explained"),
    [
        ({10, 11}, {}, True),
        ({10}, {}, False),
        ({10}, {11: 5.0}, True),
        ({10}, {11: 4.9}, False),  # It may have been acknowledged before the count.
        ({10}, {10: 5.0}, False),
        ({10, 20}, {9: 5.0, 21: 5.0}, False),
    ],
)
def test_only_dms_that_were_held_at_the_count_explain_it(ours, held_elsewhere, explained):
    counts = AckCounts()
    counts.add(4.9, 5.0, 2, SEQS, ours)
    counts.report(held_elsewhere)
    assert bool(counts.covering(19)) == explained
    assert not counts.covering(20)


def test_a_later_report_explains_an_earlier_count():
    counts = AckCounts()
    counts.add(4.9, 5.0, 1, SEQS, set())
    counts.report({11: 4.5})
    assert not counts.explained
    counts.add(5.9, 6.0, 1, SEQS, set())
    counts.report({11: 5.5})
    assert counts.explained.at == 5.0
