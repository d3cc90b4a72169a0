import re
import uuid

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cotal_sync._wire import names

segments = st.lists(st.sampled_from(["a", "b", "c"]), min_size=1, max_size=4)
patterns = st.builds(
    lambda head, last: ".".join([*head, last]),
    st.lists(st.sampled_from(["a", "b", "*"]), max_size=3),
    st.sampled_from(["a", "b", "*", ">"]),
)


@pytest.mark.parametrize(
    ("space", "token"),
    [
        ("main", "main"),
        ("my space.1", "my_space_1"),
        ("  Team-A\ufeff", "Team-A"),
        ("a😀b", "a__b"),
        ("é", "_"),
        ("", "_"),
    ],
)
def test_a_space_is_rewritten_unit_by_unit(space, token):
    assert names.space_token(space) == token


@given(st.text())
def test_a_space_token_is_always_one_plain_subject_token(space):
    assert re.fullmatch(r"[A-Za-z0-9_-]+", names.space_token(space))


@pytest.mark.parametrize(
    ("check", "good", "bad"),
    [
        (names.check_actor, ["a", "A_9"], ["", "a-b", "a.b", "a\n", "é", "a" * 161]),
        (names.check_owner, ["local", "u_" + "a" * 26], ["me", "u_" + "1" * 26, "local\n"]),
        (names.check_role, ["code-review_2"], ["", "a b", "a.b", "*", "r\n"]),
        (names.check_lifecycle_uid, ["a" * 26, "0" * 32], ["a" * 25, "a" * 33, "A" * 26]),
        (names.check_channel, ["a", "team.back-end"], ["", "a b", "a..b", ".a", "a.*", "a.>"]),
        (names.check_pattern, ["*", ">", "a.*.b", "a.>"], ["a.>.b", "a*", "a.", "a\r\nPING"]),
        (
            names.check_name,
            ["Ada L.", "x" * 128, "😀" * 64],
            ["", " a", "a\n", "a/b", "a\\b", "x" * 129, "😀" * 65, "\ud800", "a\x1b[0m"],
        ),
    ],
)
def test_each_grammar_takes_its_own_and_refuses_the_rest(check, good, bad):
    assert [check(value) for value in good] == good
    for value in bad:
        with pytest.raises(ValueError, match=r"not valid|characters"):
            check(value)
    with pytest.raises(TypeError, match="must be a string, not int"):
        check(7)


def test_a_channel_too_long_for_a_control_line_is_refused_without_being_echoed():
    with pytest.raises(ValueError, match="has 5000 characters; the limit is 2048") as caught:
        names.check_channel("a" * 5000)
    assert len(str(caught.value)) < 100


def test_one_string_is_not_taken_for_a_list_of_its_letters():
    with pytest.raises(TypeError, match="channels must be a list of strings, not str"):
        names.check_texts("general", "channels")


@given(patterns, segments)
def test_covers_agrees_with_a_regular_expression(pattern, subject):
    shape = pattern.replace(".", r"\.").replace("*", "[^.]+").replace(">", ".+")
    assert names.covers(pattern, ".".join(subject)) == bool(re.fullmatch(shape, ".".join(subject)))


@given(patterns, patterns, segments)
def test_a_pattern_covers_another_only_if_it_matches_all_that_the_other_does(wide, narrow, subject):
    if names.covers(wide, narrow) and names.covers(narrow, ".".join(subject)):
        assert names.covers(wide, ".".join(subject))


def test_a_single_wildcard_does_not_cover_a_subtree():
    assert names.covers("a.>", "a.*")
    assert not names.covers("a.*", "a.>")


def test_only_literal_segments_and_a_final_wildcard_make_a_family():
    assert [names.is_family(c) for c in ("a.b.>", "a.*.>", ">", "a")] == [True, False, False, False]


def test_minted_lifecycle_uids_are_valid_and_distinct():
    minted = {names.check_lifecycle_uid(names.mint_lifecycle_uid()) for _ in range(500)}
    assert len(minted) == 500


def test_message_ids_are_distinct_version_4_uuids_across_refills():
    entropy = names.Entropy()
    ids = [entropy.uuid() for _ in range(2000)]
    assert len(set(ids)) == 2000
    assert all(str(uuid.UUID(text)) == text and uuid.UUID(text).version == 4 for text in ids)


@given(st.text())
def test_quoted_text_is_short_and_cannot_drive_a_terminal(text):
    assert names.quoted(text).isprintable()
    assert len(names.quoted(text * 50)) <= 120
