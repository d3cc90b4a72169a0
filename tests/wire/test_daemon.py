import contextlib
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cotal_sync._wire import daemon
from cotal_sync._wire.daemon import AnycastStatus, Membership
from cotal_sync._wire.messages import Sender
from cotal_sync.errors import DaemonError

KEYS = [
    *("ok", "data", "error", "code", "state", "seq", "role", "taker", "previous", "at", "removal"),
    *("id", "name", "durable", "generation", "reason", "memberships", "channel", "lifecycleUid"),
    *("parts", "kind", "cotalAnycastNotice", "cotalMentionNotice"),
]
anything = st.recursive(
    st.sampled_from(
        [None, True, False, 0, 1, -1, 1.5, float("inf"), 10**400, "", "data", "\x1b\ud800"]
    ),
    lambda inner: (
        st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(KEYS), inner, max_size=4)
    ),
    max_leaves=6,
)


def shaped(**fields):
    """Objects that are right but for any of their fields, which random ones seldom are."""
    return st.fixed_dictionaries({key: st.just(value) | anything for key, value in fields.items()})


@given(st.binary() | (anything | shaped(ok=False, error="no")).map(json.dumps).map(str.encode))
def test_any_reply_has_a_verdict_and_a_printable_reason_or_is_our_own_error(body):
    with contextlib.suppress(DaemonError):
        reply = daemon.read_reply(body)
        assert type(reply["ok"]) is bool
        assert daemon.refusal_text(reply).isprintable()


@given(anything | shaped(state="taken", seq=1, taker={"id": "local.a"}, at=5, removal="deleted"))
def test_any_status_is_well_typed_or_our_own_error(data):
    with contextlib.suppress(DaemonError):
        status = daemon.read_status(data)
        assert (type(status.state), type(status.seq)) == (str, int)
        assert status.taker is None or type(status.taker.id) is str


@given(anything | shaped(durable=True, generation=3, reason="why"))
def test_any_join_answer_gives_a_generation_that_can_be_sent_back_or_our_own_error(data):
    with contextlib.suppress(DaemonError):
        assert type(daemon.read_generation(data)) is int
        assert data["durable"] is True


rows = st.lists(shaped(channel="a", generation=1, lifecycleUid="u"), max_size=2)


@given(anything | st.fixed_dictionaries({"memberships": rows | anything}))
def test_any_listing_keeps_every_row_or_is_our_own_error(data):
    with contextlib.suppress(DaemonError):
        read = daemon.read_memberships(data)
        assert [row.generation for row in read] == [
            row["generation"] for row in data["memberships"]
        ]
        assert type(data["memberships"]) is list


@given(anything | st.lists(shaped(kind="data", data={"cotalMentionNotice": 1}), max_size=2))
def test_only_a_data_part_with_a_notice_key_looks_like_a_notice(parts):
    if notice := daemon.notice_in({"parts": parts}):
        key = f"cotal{notice[0].title()}Notice"
        candidates = [
            p["data"] for p in parts if type(p) is dict and p.get("kind") == "data" and "data" in p
        ]
        assert any(type(data) is dict and data.get(key, ...) == notice[1] for data in candidates)


def test_the_shapes_that_the_reference_daemon_writes():
    taker = {"id": "local.a", "name": "a"}
    previous = {"id": "local.b", "name": "b"}
    taken = {"state": "taken", "seq": 4, "role": "r", "taker": taker, "at": 9, "previous": previous}
    assert daemon.read_status(taken) == AnycastStatus(
        "taken", 4, "r", Sender("local.a", "a"), Sender("local.b", "b"), 9
    )
    assert daemon.read_status({"state": "unknown", "seq": 4}) == AnycastStatus("unknown", 4)
    row = {"channel": "a.>", "generation": 2, "activated": True, "lifecycleUid": "u"}
    assert daemon.read_memberships({"memberships": [row]}) == [Membership("a.>", 2, "u")]
    assert daemon.read_generation({"durable": True, "generation": 2}) == 2
    with pytest.raises(DaemonError, match="catching up"):
        daemon.read_generation({"durable": False, "generation": 2, "reason": "catching up"})
