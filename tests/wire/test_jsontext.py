import datetime
import json
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cotal_sync import BadMessageError
from cotal_sync._wire import jsontext
from tests.wire.strategies import json_values


def nested(levels, core=0):
    for _ in range(levels):
        core = [core]
    return core


@given(json_values)
def test_json_survives_a_round_trip(value):
    jsontext.check(value, "data", depth=0)
    assert jsontext.is_sendable(value, depth=0)
    assert jsontext.load(jsontext.dump(value)) == json.loads(jsontext.dump(value)) == value


def test_a_lone_surrogate_is_written_as_its_escape():
    assert jsontext.dump("é\ud83d") == '"é\\ud83d"'.encode()


@given(st.binary(max_size=40) | st.text('[]{}",:\\01 ', max_size=300).map(str.encode))
def test_any_bytes_give_the_standard_value_or_our_error(body):
    try:
        value = jsontext.load(body)
    except BadMessageError as error:
        assert error.reason == "malformed-json"
    else:
        assert value == json.loads(body)


@pytest.mark.parametrize(
    "body",
    [b"NaN", b"[-Infinity]", '{"a":1}'.encode("utf-16"), b'"\xff"', b"", b"{} {}", b"9" * 5000],
)
def test_what_javascript_would_not_read_as_utf_8_json_is_refused(body):
    with pytest.raises(BadMessageError, match="not UTF-8 JSON"):
        jsontext.load(body)


@pytest.mark.parametrize(
    "body",
    [
        *(b'"\\ud800"', b'{"\\udc00":"\\ud800\\u0041"}', b'"\\u0000"', b'{"a":1,"a":2}'),
        *(b"18446744073709551616", b"-9223372036854775809", b"1" * 400, b"1e999", b"-0.0"),
    ],
)
def test_the_edges_of_json_read_as_the_standard_library_reads_them(body):
    assert repr(jsontext.load(body)) == repr(json.loads(body))


def test_a_number_past_a_double_is_written_so_that_it_reads_the_same():
    value = jsontext.load(b'{"Infinity":[1e400,-1e400,"\\"Infinity\\\\"]}')
    assert jsontext.load(jsontext.dump(value)) == value


def test_whitespace_around_a_body_is_allowed():
    assert jsontext.load(b' \r\n{"a": 1}\n') == {"a": 1}


@given(st.integers(95, 105), st.text('[]{}"\\', max_size=150), st.sampled_from([0, 5000]))
def test_nesting_is_measured_exactly_whatever_the_strings_hold(levels, text, padding):
    body = json.dumps([text, "x" * padding, nested(levels - 1, text)]).encode()
    if levels <= 100:
        assert jsontext.load(body)[0] == text
    else:
        with pytest.raises(BadMessageError, match="nests over 100 levels"):
            jsontext.load(body)


def test_a_megabyte_of_nesting_is_refused_before_the_parser_can_overflow_the_stack(cleanup):
    cleanup.callback(sys.setrecursionlimit, sys.getrecursionlimit())
    sys.setrecursionlimit(10**8)
    with pytest.raises(BadMessageError, match="nests over 100 levels"):
        jsontext.load(b"[" * 1_000_000)


def _cycle():
    cycle = {"a": []}
    cycle["a"].append(cycle)
    return cycle


@pytest.mark.parametrize(
    ("value", "error", "message"),
    [
        ({"a": [1, float("nan")]}, ValueError, "data['a'][1] is nan"),
        ([float("inf")], ValueError, "data[0] is inf"),
        ({"when": datetime.date(2020, 1, 1)}, TypeError, "data['when'] is a date"),
        ({"a": {1: 2}}, TypeError, "data['a'] has the key 1"),
        ([{1}], TypeError, "data[0] is a set"),
        (b"x", TypeError, "data is a bytes"),
        (_cycle(), ValueError, "data['a'][0] contains itself"),
        (nested(101), ValueError, "past the limit of 100 levels"),
    ],
)
def test_what_is_not_json_is_refused_with_its_path(value, error, message):
    with pytest.raises(error) as caught:
        jsontext.check(value, "data", depth=0)
    assert message in str(caught.value)
    assert not jsontext.is_sendable(value, depth=0)


def test_a_value_that_appears_twice_is_no_cycle():
    shared = [1]
    jsontext.check([shared, shared], "data", depth=0)
    assert jsontext.dump([shared, shared]) == b"[[1],[1]]"


@pytest.mark.parametrize("value", [True, "1", None, float("inf"), float("nan"), 10**400])
def test_only_finite_numbers_are_numbers(value):
    assert not jsontext.is_number(value)
    assert not jsontext.is_count(value)
