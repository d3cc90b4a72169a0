from hypothesis import given
from hypothesis import strategies as st

from cotal_sync._rules.own_presence import PresenceWriteFailure, WriteHealth

TTL = 6000


def fail(health, now, error="no"):
    return health.failed(health.start(), error, now, now)


def test_a_failure_is_described_until_a_write_works():
    health = WriteHealth("b", TTL)
    assert health.failure(0) is None
    fail(health, 1000, "first")
    fail(health, 2000, "second")
    assert health.failure(3500) == PresenceWriteFailure("b", 1000, 2.5, 2, "second", False)
    health.succeeded(health.start())
    assert health.failure(3500) is None


def test_time_alone_never_makes_a_writer_stuck():
    health = WriteHealth("b", TTL)
    assert not fail(health, 0)
    assert not health.failure(100 * TTL).stuck


def test_stuck_takes_a_whole_ttl_and_is_reported_once_for_each_run():
    health = WriteHealth("b", TTL)
    for start in (0, 10 * TTL):
        reported = [fail(health, start + after) for after in (0, 1, TTL - 1, TTL, TTL + 1)]
        assert reported == [False, False, False, True, False]
        assert health.failure(start + TTL + 1).stuck
        health.succeeded(health.start())


def test_a_newer_write_that_is_only_in_flight_does_not_hide_a_failure():
    health = WriteHealth("b", TTL)
    older, _ = health.start(), health.start()
    health.failed(older, "no", 0, 0)
    assert health.failure(0).consecutive_failures == 1


@given(st.lists(st.booleans(), min_size=1, max_size=8), st.data())
def test_the_newest_settled_write_decides_whatever_the_order_of_results(works, data):
    health = WriteHealth("b", TTL)
    outcomes = {health.start(): worked for worked in works}
    newest = 0
    for number in data.draw(st.permutations(list(outcomes))):
        if outcomes[number]:
            health.succeeded(number)
        else:
            health.failed(number, f"write {number}", 0, 0)
        newest = max(newest, number)
        failure = health.failure(0)
        assert (failure and failure.error) == (None if outcomes[newest] else f"write {newest}")
