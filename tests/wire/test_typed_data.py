"""Typed values become plain JSON and come back equal, and what cannot do so is refused."""

import dataclasses
import enum
import json
import subprocess
import sys
from collections import deque
from collections.abc import Mapping, Sequence
from datetime import date, datetime, time, timedelta, timezone
from decimal import Decimal
from fractions import Fraction
from pathlib import Path
from typing import Any, Generic, Literal, NamedTuple, TypedDict, TypeVar
from uuid import UUID

import attrs
import cattrs
import numpy
import pandas
import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cotal_sync import DataMismatchError, DataPart, make_converter
from cotal_sync._wire import jsontext
from cotal_sync._wire.envelopes import write_content
from cotal_sync._wire.structure import data_as

T = TypeVar("T")


class Colour(enum.Enum):
    RED = "red"
    ONE = 1
    PAIR = (1, 2)
    EPOCH = date(1970, 1, 1)


class Size(str, enum.Enum):
    SMALL = "s"


class Level(enum.IntEnum):
    LOW = 1


class Access(enum.Flag):
    READ = 1
    WRITE = 2


@attrs.frozen
class Line:
    sku: str
    quantity: int


@dataclasses.dataclass
class Order:
    id: UUID
    lines: list[Line]
    due: date | None = None


@dataclasses.dataclass
class Tree:
    children: "list[Tree]"


@dataclasses.dataclass
class Box(Generic[T]):
    content: T


class Point(NamedTuple):
    x: int
    when: date


class Row(TypedDict):
    name: str
    when: date


class Invoice(pydantic.BaseModel):
    number: int = pydantic.Field(alias="invoiceNumber")
    total: Decimal
    sent: datetime
    tags: set[str] = set()
    rate: float = 0


def sent(value, converter=None):
    content = write_content(None, parts=[DataPart(value)], converter=converter)
    return json.loads(jsontext.to_bytes("{" + content + "}"))["parts"][0]["data"]


finite = st.floats(allow_nan=False, allow_infinity=False)
decimals = st.decimals(allow_nan=False, allow_infinity=False)
zones = st.none() | st.integers(-1439, 1439).map(lambda n: timezone(timedelta(minutes=n)))
nanoseconds = st.integers(-(2**62), 2**62)
lines = st.builds(Line, st.text(), st.integers())
LEAVES = {
    type(None): st.none(),
    bool: st.booleans(),
    int: st.integers(),
    float: finite,
    str: st.text(),
    datetime: st.datetimes(timezones=zones),
    date: st.dates(),
    time: st.times(timezones=zones),
    timedelta: st.timedeltas(),
    Decimal: decimals,
    UUID: st.uuids(),
    Path: st.text().map(Path),
    **{cls: st.from_type(cls) for cls in (Colour, Size, Level, Access, Point, Row)},
    Line: lines,
    Order: st.builds(Order, st.uuids(), st.lists(lines, max_size=3), st.none() | st.dates()),
    Tree: st.recursive(st.just(Tree([])), lambda trees: st.lists(trees).map(Tree), max_leaves=5),
    Box[date]: st.builds(Box, st.dates()),
    Invoice: st.builds(
        Invoice, invoiceNumber=st.integers(), total=decimals, sent=st.datetimes(), rate=finite
    ),
    set[date]: st.sets(st.dates()),
    frozenset[Line]: st.frozensets(lines),
    deque[int]: st.lists(st.integers()).map(deque),
    tuple[int, UUID]: st.tuples(st.integers(), st.uuids()),
    dict[UUID, Colour]: st.dictionaries(st.uuids(), st.from_type(Colour)),
    Literal["a", "b"]: st.sampled_from("ab"),
    int | str | None: st.integers() | st.text() | st.none(),
    Line | Order | list[date]: lines | st.builds(Order) | st.lists(st.dates()),
    numpy.bool_: st.booleans().map(numpy.bool_),
    numpy.int8: st.integers(-128, 127).map(numpy.int8),
    numpy.uint64: st.integers(0, 2**64 - 1).map(numpy.uint64),
    numpy.float32: st.floats(width=32, allow_nan=False, allow_infinity=False).map(numpy.float32),
    numpy.float64: finite.map(numpy.float64),
    numpy.str_: st.text("abc").map(numpy.str_),
    numpy.datetime64: nanoseconds.map(lambda n: numpy.datetime64(n, "ns"))
    | st.dates().map(numpy.datetime64),
    numpy.timedelta64: st.builds(
        numpy.timedelta64, st.integers(-9999, 9999), st.sampled_from(["ns", "ms", "s", "D"])
    ),
    pandas.Timestamp: st.builds(pandas.Timestamp, nanoseconds, tz=st.sampled_from([None, "UTC"])),
    pandas.Timedelta: nanoseconds.map(pandas.Timedelta),
}


@pytest.mark.parametrize("cls", LEAVES, ids=str)
@settings(max_examples=settings.default.max_examples // 4)
@given(st.data())
def test_every_supported_type_round_trips_alone_and_nested(cls, data):
    value = data.draw(LEAVES[cls])
    back = data_as(sent(value), cls)
    assert (back, type(back)) == (value, type(value))
    nested = {"a": [Box(value)], "b": []}
    assert data_as(sent(nested), dict[str, list[Box[cls]]]) == nested


def test_the_json_is_what_another_language_would_expect():
    value = [
        Order(UUID(int=1), [Line("a", numpy.int64(2))]),
        datetime(2026, 1, 2, 3, 4, tzinfo=timezone.utc),
        -timedelta(days=1, seconds=1.5),
        Decimal("1.10"),
        numpy.array([[1, 2]]),
        (pandas.NA, pandas.NaT, numpy.datetime64("NaT", "s")),
    ]
    assert sent(value) == [
        {"id": str(UUID(int=1)), "lines": [{"sku": "a", "quantity": 2}], "due": None},
        "2026-01-02T03:04:00+00:00",
        "-P1DT1.5S",
        "1.10",
        [[1, 2]],
        [None, None, None],
    ]


def test_every_kind_of_missing_value_in_a_frame_or_its_row_becomes_null():
    frame = pandas.DataFrame(
        {
            "float": [1.5, numpy.nan],
            "int": pandas.array([2**60 + 1, None], dtype="Int64"),
            "when": pandas.to_datetime(["2026-01-02", None]),
            "kind": pandas.Categorical(["a", None]),
            7: ["text", None],
        }
    )
    full = {"float": 1.5, "int": 2**60 + 1, "when": "2026-01-02T00:00:00", "kind": "a", "7": "text"}
    assert sent(frame) == [full, dict.fromkeys(full)]
    assert sent(frame.rename(columns=str).iloc[1]) == dict.fromkeys(full)
    assert data_as(full["when"], date) == date(2026, 1, 2)


SALES = pandas.DataFrame({"shop": ["a", "a", "b"], "year": [1, 2, 2], "sold": [3, 4, 5]})


@pytest.mark.parametrize(
    ("table", "expected"),
    [
        (
            SALES.groupby("shop").sum(),
            [{"shop": "a", "year": 3, "sold": 7}, {"shop": "b", "year": 2, "sold": 5}],
        ),
        (SALES.groupby("year")[["sold"]].sum(), [{"year": 1, "sold": 3}, {"year": 2, "sold": 9}]),
        (SALES.groupby(["shop", "year"]).sum()[:1], [{"shop": "a", "year": 1, "sold": 3}]),
        (SALES.set_index("shop", drop=False)[:1], [{"shop": "a", "year": 1, "sold": 3}]),
        (SALES[["sold"]].agg(["max"]), [{"index": "max", "sold": 5}]),
        (SALES[2:], [{"index": 2, "shop": "b", "year": 2, "sold": 5}]),
        (
            SALES[["sold"]].groupby(pandas.to_datetime(["2024", "2025", "2025"]).year).sum(),
            [{"index": 2024, "sold": 3}, {"index": 2025, "sold": 9}],
        ),
        (
            SALES[["sold"]].groupby([2024, 2025, 2025]).sum(),
            [{"index": 2024, "sold": 3}, {"index": 2025, "sold": 9}],
        ),
        (
            SALES[["sold"]].groupby([1, 0, 0], sort=False).sum(),
            [{"index": 1, "sold": 3}, {"index": 0, "sold": 9}],
        ),
        (pandas.DataFrame(), []),
        (SALES["sold"], [3, 4, 5]),
        (SALES["sold"][:2], [3, 4]),
        (SALES.groupby("shop")["sold"].sum(), {"a": 7, "b": 5}),
    ],
)
def test_the_labels_of_an_index_are_sent_and_row_numbers_are_not(table, expected):
    assert sent(table) == expected


def cyclic():
    tree = Tree([])
    tree.children.append(tree)
    return tree


@pytest.mark.parametrize(
    ("value", "error", "words"),
    [
        (Box([Fraction(1)]), TypeError, "data['content'][0] is a fractions.Fraction, which"),
        ({"a": 1j}, TypeError, "converter="),
        ([numpy.complex64(1)], TypeError, "data[0] is a numpy.complex64"),
        (Box(b"x"), TypeError, "base64"),
        (Box(Line), TypeError, "data['content'] is a type"),
        ([numpy.float32("nan")], ValueError, "data[0] is nan"),
        (Box(float("inf")), ValueError, "send None"),
        (
            Invoice(invoiceNumber=1, total=1, sent=datetime.min, rate=float("nan")),
            ValueError,
            "data['rate'] is nan",
        ),
        ([numpy.timedelta64(1, "M")], ValueError, "data[0] is a numpy.timedelta64"),
        (Box({1: 2}), TypeError, "data['content'] has the key 1"),
        ({UUID(int=0): 1, str(UUID(int=0)): 2}, ValueError, "two keys"),
        (cyclic(), ValueError, "data['children'][0] contains itself"),
        (pandas.DataFrame([[1, 2]], columns=["a", "a"]), ValueError, "'a'"),
        (SALES.groupby(SALES["year"] % 2).sum(), ValueError, "both named 'year'"),
        (SALES.groupby("year")["sold"].sum(), ValueError, "labels are not text"),
        (SALES["sold"].groupby([2024, 2025, 2025]).sum(), ValueError, "labels are not text"),
        (pandas.Series({101: 1.5, 205: 2.5}), ValueError, "tolist()"),
        (pandas.Series([200, 404, 200]).value_counts(), ValueError, "labels are not text"),
        (SALES.groupby(["shop", "year"]).size(), ValueError, "reset_index()"),
        (SALES.set_index("shop")["sold"], ValueError, "labels are not unique"),
    ],
)
def test_a_refusal_gives_the_path_the_real_type_and_the_remedy(value, error, words):
    with pytest.raises(error) as raised:
        write_content(None, value)
    assert words in str(raised.value)


ID = str(UUID(int=1))


@pytest.mark.parametrize(
    ("data", "cls", "path"),
    [
        ("3", int, "data"),
        (True, int, "data"),
        (1.5, int, "data"),
        (3, str, "data"),
        (1, bool, "data"),
        (10**400, float, "data"),
        (True, Level, "data"),
        (True, Literal[1], "data"),
        ("secret", Literal["a"], "data"),
        (300, numpy.int8, "data"),
        (1e300, numpy.float32, "data"),
        ("1.5", numpy.float64, "data"),
        ("now", pandas.Timestamp, "data"),
        ("2026-01-02T03:00:00", date, "data"),
        ("P", timedelta, "data"),
        ("secret", Decimal, "data"),
        ("secret", list[str], "data"),
        ({"a": 1}, Sequence[str], "data"),
        ([["a", 1]], Mapping[str, int], "data"),
        ([1], tuple[int, int], "data"),
        ([1, "secret"], Point, "data[1]"),
        (1.5, int | str, "data"),
        (None, Order, "data"),
        ([], Row, "data"),
        ({"id": ID}, Order, "data['lines']"),
        ({"id": ID, "lines": [], "due": "secret"}, Order, "data['due']"),
        (
            {"id": ID, "lines": [{"sku": "a", "quantity": "2"}]},
            Order,
            "data['lines'][0]['quantity']",
        ),
        (
            [{"invoiceNumber": "1", "total": "1", "sent": "2030-01-31T00:00:00"}],
            list[Invoice],
            "data[0]['invoiceNumber']",
        ),
        ({"a\n": None}, dict[str, int], "data['a\\n']"),
    ],
)
def test_nothing_is_coerced_and_the_error_names_the_path_but_not_the_value(data, cls, path):
    with pytest.raises(DataMismatchError) as raised:
        data_as(data, cls)
    assert raised.value.path == path
    assert str(raised.value).startswith(f"{path} ")
    assert "secret" not in str(raised.value)


def test_what_another_language_writes_is_read():
    moment = datetime(2026, 1, 2, 3, 4, 5, 600_000, timezone.utc)
    assert data_as("2026-01-02T03:04:05.6Z", datetime) == moment
    assert data_as("PT1H30M", timedelta) == timedelta(minutes=90)
    assert data_as({"sku": "a", "quantity": 2.0, "newer": 1}, Line) == Line("a", 2)
    assert data_as([1, {"a": None}], list[Any]) == [1, {"a": None}]


@pytest.mark.parametrize("cls", [Fraction, Box[bytes]])
def test_a_type_with_no_hook_is_the_programs_mistake(cls):
    with pytest.raises(TypeError, match="converter="):
        data_as({"content": 3}, cls)


@pytest.mark.parametrize("make", [make_converter, cattrs.Converter])
def test_a_converter_adds_types_and_overrides_built_in_ones(make):
    converter = make()
    converter.register_unstructure_hook(Fraction, str)
    converter.register_structure_hook(Fraction, lambda text, _: Fraction(text))
    converter.register_unstructure_hook(Size, lambda size: size.name)
    assert sent([Size.SMALL, Box(date.min), {1}], converter) == [
        "SMALL",
        {"content": "0001-01-01"},
        [1],
    ]
    value = Box([Fraction(1, 3)])
    assert data_as(sent(value, converter), Box[list[Fraction]], converter=converter) == value


def test_a_value_that_is_held_in_many_places_is_converted_once():
    converted = []
    converter = make_converter()
    converter.register_unstructure_hook(Fraction, lambda each: converted.append(each) or [1, 3])
    assert "[[1,3],[1,3]]" in write_content(None, [Fraction(1, 3)] * 2, converter=converter)
    assert len(converted) == 1


def test_no_heavy_library_is_imported():
    program = """
import datetime, sys
from cotal_sync import connect
from cotal_sync._wire.structure import data_as
from cotal_sync._wire.unstructure import write_data
data_as(write_data([datetime.date.min], "data", 0, None), list[datetime.date])
assert not sys.modules.keys() & {"numpy", "pandas", "pydantic"}
"""
    subprocess.run([sys.executable, "-c", program], check=True)
