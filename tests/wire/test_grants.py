import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cotal_sync._wire.grants import Rules

SUBJECTS = [s for size in range(1, 6) for s in itertools.product("abz", repeat=size)]
patterns = st.builds(
    lambda start, end: ".".join([*start, end]),
    st.lists(st.sampled_from("ab*"), max_size=2),
    st.sampled_from("ab*>"),
)


def matches(pattern, subject):
    *start, end = pattern.split(".")
    if len(subject) <= len(start) or (end != ">" and len(subject) != len(start) + 1):
        return False
    return all(
        want in ("*", ">", token) for want, token in zip([*start, end], subject, strict=False)
    )


@given(st.lists(patterns, max_size=3), st.lists(patterns, max_size=2))
def test_a_subject_is_excluded_just_when_a_broker_would_refuse_it(allow, deny):
    rules = Rules.read({"allow": allow, "deny": deny})
    for subject in SUBJECTS[:120]:
        allowed = not allow or any(matches(row, subject) for row in allow)
        denied = any(matches(row, subject) for row in deny)
        assert rules.excludes(".".join(subject)) == (denied or not allowed)


def test_a_wildcard_must_fit_inside_one_row():
    rules = Rules(allow=("a.*", "b.>"))
    assert [rules.excludes(p) for p in ("a.*", "a.>", "b.*.c", "*.x")] == [False, True, False, True]


@pytest.mark.parametrize(
    "claim",
    [None, [], {"allow": "a"}, {"allow": [1]}, {"allow": ["a b"]}, {"allow": ["a"], "new": []}],
)
def test_rows_that_are_not_understood_leave_the_verdict_to_the_broker(claim):
    assert not Rules.read(claim).excludes("z")
