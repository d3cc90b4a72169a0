from collections import deque

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from cotal_sync._rules.freshness import Freshness, PresenceView
from cotal_sync._rules.roster import Moment, RosterState
from tests.support.wire import presence_row

TTL, BEAT, T0 = 6000, 2000, 1_000_000


def connected(now=T0):
    freshness = Freshness(TTL, BEAT)
    freshness.connected(now)
    return freshness


@pytest.fixture
def following():
    freshness = connected()
    freshness.heard(T0)
    freshness.populated = True
    return freshness


def test_the_view_is_unpopulated_until_the_snapshot_is_in():
    freshness = connected()
    freshness.heard(T0)
    view = freshness.view(T0)
    assert (view.state, view.fresh, view.stale_since) == ("unpopulated", False, None)
    assert freshness.heard_until(T0) is None


@pytest.mark.parametrize("uptime", [1, T0])
def test_a_view_that_has_heard_nothing_is_stale_however_lately_the_machine_booted(uptime):
    freshness = connected(uptime)
    freshness.populated = True
    assert freshness.view(uptime) == PresenceView("stale", uptime)


def test_the_view_turns_stale_after_a_ttl_of_silence_and_recovers(following):
    assert following.view(T0 + TTL - 1).fresh
    view = following.view(T0 + TTL)
    assert (view.state, view.fresh, view.stale_since) == ("stale", False, T0 + TTL)
    assert following.heard_until(T0 + TTL) is None
    following.heard(T0 + 2 * TTL)
    assert following.view(T0 + 2 * TTL) == PresenceView("current")


def test_a_snapshot_with_no_sign_of_life_is_stale_since_the_bind():
    freshness = connected()
    freshness.populated = True
    assert freshness.view(T0 + 1) == PresenceView("stale", T0)


def test_a_lost_connection_is_stale_at_once_and_the_next_is_unpopulated(following):
    following.disconnected(T0 + 5)
    assert following.view(T0 + 6) == PresenceView("stale", T0 + 5)
    following.connected(T0 + 7)
    assert following.view(T0 + 7).state == "unpopulated"


def test_peers_are_judged_as_of_the_last_delivery(following):
    following.heard(T0 + BEAT)
    assert following.heard_until(T0 + BEAT + 1500) == T0 + BEAT


def test_an_empty_bucket_stays_current_until_something_is_heard():
    freshness = connected()
    freshness.found_empty()
    late = T0 + 100 * TTL
    assert freshness.view(late).fresh
    assert (freshness.silence(late), freshness.heard_until(late)) == (0, None)
    freshness.heard(late)
    assert not freshness.view(late + TTL).fresh


def test_peers_get_a_whole_ttl_to_come_back_after_an_outage(following):
    back = T0 + 10 * TTL
    following.disconnected(T0)
    following.connected(back)
    following.populated = True
    following.heard(back)
    following.heard(back + TTL // 2)
    following.heard(back + TTL - 1)
    assert following.heard_until(back + TTL - 1) is None
    following.heard(back + TTL)
    assert following.heard_until(back + TTL) == back + TTL


def test_a_stall_of_our_link_does_not_use_that_ttl_up(following):
    following.disconnected(T0)
    following.connected(T0 + TTL)
    following.populated = True
    following.heard(T0 + TTL + 500)
    assert following.view(T0 + 2 * TTL + 100).fresh
    assert following.heard_until(T0 + 2 * TTL + 100) is None


def test_that_ttl_starts_at_the_first_delivery_when_the_bucket_returns_late():
    freshness, late = connected(), T0 + 3 * TTL
    freshness.populated = True
    for now in range(late, late + TTL, 500):
        freshness.heard(now)
        assert freshness.heard_until(now) is None
    freshness.heard(late + TTL)
    assert freshness.heard_until(late + TTL) == late + TTL


def test_after_a_short_break_peers_get_more_than_a_heartbeat_to_be_heard(following):
    back = T0 + TTL // 2 + 1
    for now in (back, back + BEAT):
        following.heard(now)
        assert following.heard_until(now) is None
    following.heard(back + 2 * BEAT)
    assert following.heard_until(back + 2 * BEAT) == back + 2 * BEAT


def test_a_heartbeat_slower_than_half_a_ttl_is_no_break():
    freshness, beat = Freshness(TTL, 4000), 4000
    freshness.connected(T0)
    freshness.populated = True
    for now in range(T0, T0 + 3 * beat, beat):
        freshness.heard(now)
        assert (freshness.heard_until(now), freshness.listened) == (now, now - T0)


def test_only_time_between_close_contacts_counts_as_listening():
    freshness, late = connected(), T0 + 2 * TTL
    freshness.found_empty()
    freshness.note_contact(late)
    assert freshness.listened == 0
    freshness.heard(late + BEAT)
    assert freshness.listened == BEAT
    freshness.note_contact(late + BEAT + TTL // 2 + 1)
    assert freshness.listened == 0


def test_silence_is_reported_once_it_is_over_a_ttl(following):
    assert following.silence(T0 + TTL) == 0
    assert following.silence(T0 + TTL + 1) == TTL + 1


@given(st.lists(st.integers(1, TTL), max_size=40))
def test_rebinds_are_a_ttl_apart_and_no_more_than_they_need_be(gaps):
    freshness, now, began = connected(), T0, T0
    for gap in gaps:
        now += gap
        claimed = freshness.claim_rebind(now)
        assert claimed == (now - began >= TTL)
        began = now if claimed else began


def test_a_broker_clock_that_is_set_back_is_not_taken_for_lag_for_ever(following):
    following.heard(T0, stored=T0)
    end = T0 + 200 * TTL
    for now in range(T0 + BEAT, end + 1, BEAT):
        following.heard(now, stored=now - TTL)
    assert following.heard_until(end) == end


def watch_through(link, broker_skew, dies_at):
    """Three peers beat, and the third dies. Gives the (time, id) of each that is aged out.

    ``link`` lists stalls: how many half seconds each lasts, and how many rows then get through.
    """
    freshness, roster, held, aged = connected(), RosterState(TTL), deque(), []
    freshness.populated = True
    allowances = [3] * 4 + [n for ticks, rows in link for n in [0] * ticks + [rows]] + [999] * 60
    for tick, allowance in enumerate(allowances):
        now, key = T0 + 500 * tick, f"local.p{tick % 4}"
        if tick % 4 < 2 or (tick % 4 == 2 and tick <= dies_at):
            held.append((key, presence_row(key, ts=now)))
        for _ in range(min(allowance, len(held))):
            key, row = held.popleft()
            stored = row["ts"] + broker_skew
            roster.put(key, row, stored, Moment(stored, now, freshness.heard(now, stored)))
        if (until := freshness.heard_until(now)) is not None:
            aged += [(now, change.row["card"]["id"]) for change in roster.age_out(until)]
    return aged


@given(
    st.lists(st.tuples(st.integers(0, 30), st.integers(1, 12)), max_size=8),
    st.integers(-T0 // 2, T0),
    st.integers(2, 20),
)
@example([(4, 1)] * 8, 0, 2)
def test_however_our_link_stalls_or_trickles_only_the_dead_peer_goes_offline(link, skew, dies_at):
    assert [key for _, key in watch_through(link, skew, dies_at)] == ["local.p2"]


def test_on_a_good_link_a_dead_peer_goes_offline_at_the_first_delivery_past_its_ttl():
    last_beat = T0 + 1000
    assert watch_through([], 0, dies_at=2) == [(last_beat + TTL + 1000, "local.p2")]
