import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cotal_sync._wire.registry import (
    ChannelConfig,
    Policy,
    parse_duration,
    read_entry,
    resolve_policy,
    write_entry,
)
from cotal_sync.errors import BadMessageError

windows = st.from_regex(r"[0-9]{1,30}[smhd]", fullmatch=True)
configs = st.builds(
    ChannelConfig,
    replay=st.none() | st.booleans(),
    replay_window=st.none() | windows,
    delivery_class=st.sampled_from([None, "live", "durable"]),
    description=st.none() | st.text(max_size=20),
    instructions=st.none() | st.text(max_size=20),
)
anything = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5) | windows,
    lambda inner: (
        st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=2), inner, max_size=2)
    ),
    max_leaves=3,
)
KEYS = ["replay", "replayWindow", "deliveryClass", "description", "instructions", "removed", "x"]


def read(entry):
    return read_entry(json.dumps(entry).encode())


@given(configs)
def test_an_entry_reads_back_as_written_whatever_else_it_holds(config):
    assert read(write_entry(config) | {"future": [None]}) == config


@given(
    st.binary() | st.dictionaries(st.sampled_from(KEYS), anything).map(json.dumps).map(str.encode)
)
def test_any_entry_gives_a_usable_policy_or_our_own_error(body):
    try:
        entry = read_entry(body)
    except BadMessageError as error:
        assert error.reason in ("malformed-json", "malformed-record")
    else:
        policy = resolve_policy(entry, entry)
        assert type(policy.replay) is bool
        assert policy.delivery_class in ("live", "durable")
        assert policy.replay_window is None or policy.replay_window >= 0


@pytest.mark.parametrize(
    "entry",
    [
        [],
        {"replay": 0},
        {"replay": None},
        {"replayWindow": 60},
        {"replayWindow": "1w"},
        {"deliveryClass": "Live"},
        {"description": "x" * 201},
        {"description": "\U0001f600" * 101},
        {"instructions": "x" * 2001},
    ],
    ids=lambda entry: repr(entry)[:30],
)
def test_one_bad_field_spoils_the_entry(entry):
    with pytest.raises(BadMessageError):
        read(entry)


def test_the_longest_texts_pass_and_a_removed_entry_is_none():
    assert read({"description": "x" * 200, "instructions": "y" * 2000}).description == "x" * 200
    assert read({"removed": True, "replay": "junk"}) is None


def test_durations():
    assert [parse_duration(text) for text in ("0s", "90s", "15m", " 2h\n", "7d")] == [
        0,
        90,
        900,
        7200,
        604800,
    ]
    assert {
        parse_duration(text) for text in ("", "5", "h", "1.5h", "-1s", "1H", "\u0663s", "1h30m")
    } == {None}


def test_each_field_falls_back_by_itself():
    defaults = ChannelConfig(replay=False, replay_window="1m", delivery_class="live")
    assert resolve_policy(None, None) == Policy(True, None, "durable")
    assert resolve_policy(ChannelConfig(), defaults) == Policy(False, 60, "live")
    assert resolve_policy(ChannelConfig(True, "0s"), defaults) == Policy(True, 0, "live")
    assert resolve_policy(ChannelConfig(False), ChannelConfig(True)) == Policy(
        False, None, "durable"
    )
