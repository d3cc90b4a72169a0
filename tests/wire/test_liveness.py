import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cotal_sync import Liveness
from cotal_sync._wire.presence import read_liveness, write_liveness

VERDICTS = ["bound", "unbound", "stale", "unknown"]
GOOD = {"plane": "manager", "responder": "bound", "instance": "i"}


def read(answer):
    return read_liveness("manager", json.dumps(answer).encode())


@pytest.mark.parametrize("verdict", VERDICTS)
def test_a_parsed_verdict_is_returned_as_it_is(verdict):
    assert read(GOOD | {"responder": verdict, "extra": 1}) == Liveness("manager", verdict, "i")
    assert read({"plane": "manager", "responder": verdict}) == Liveness("manager", verdict, None)


@pytest.mark.parametrize(
    "answer",
    [
        [GOOD],
        None,
        {},
        GOOD | {"plane": "delivery"},
        *(GOOD | {"responder": value} for value in ("up", None, ["bound"])),
        *(GOOD | {"instance": value} for value in ("", None, 5)),
    ],
)
def test_a_malformed_answer_is_unknown_and_has_no_instance(answer):
    assert read(answer) == Liveness("manager", "unknown", None)


VALUES = st.recursive(
    st.none() | st.floats() | st.integers() | st.text() | st.sampled_from(VERDICTS),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
    max_leaves=3,
)
ANSWERS = st.dictionaries(st.sampled_from(list(GOOD)), VALUES, max_size=2)


@given(st.binary() | ANSWERS.map(lambda changes: json.dumps(GOOD | changes).encode()))
def test_any_bytes_give_a_verdict(body):
    answer = read_liveness("manager", body)
    assert (answer.plane, answer.responder in VERDICTS) == ("manager", True)
    assert answer.instance is None or (type(answer.instance) is str and answer.instance)


@pytest.mark.parametrize("state", [None, True, "up", ["bound"], object()])
def test_a_state_that_is_no_verdict_is_answered_as_unknown(state):
    assert json.loads(write_liveness("manager", state, "i")) == GOOD | {"responder": "unknown"}
