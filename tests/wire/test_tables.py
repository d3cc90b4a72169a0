"""Frames and columns of pandas, polars and pyarrow as JSON."""

from datetime import date

import dask.dataframe
import numpy
import pandas
import polars
import pyarrow
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cotal_sync._wire.tables import is_table
from cotal_sync._wire.unstructure import json_rows
from tests.wire.test_typed_data import sent

BIG = 2**60 + 1
integers = st.none() | st.integers(-(2**63), 2**63 - 1)
rows = st.fixed_dictionaries(
    {
        "id": integers,
        "ids": st.none() | st.lists(integers, max_size=3),
        "nested": st.fixed_dictionaries({"id": integers}),
        "text": st.none() | st.text(),
        "ratio": st.none() | st.floats(allow_nan=False, allow_infinity=False),
    }
)
SCHEMA = pyarrow.schema(
    {
        "id": pyarrow.int64(),
        "ids": pyarrow.list_(pyarrow.int64()),
        "nested": pyarrow.struct({"id": pyarrow.int64()}),
        "text": pyarrow.string(),
        "ratio": pyarrow.float64(),
    }
)


@settings(max_examples=settings.default.max_examples // 4, deadline=None)
@given(st.lists(rows, min_size=1, max_size=5))
def test_a_frame_goes_by_row_with_every_integer_exact(records):
    table = pyarrow.Table.from_pylist(records, SCHEMA)
    arrow_backed = table.to_pandas(types_mapper=pandas.ArrowDtype)
    for frame in (table, table.to_batches()[0], polars.from_arrow(table), arrow_backed):
        assert sent(frame) == json_rows(frame) == records
        assert sent(frame["ids"]) == json_rows(frame["ids"]) == [row["ids"] for row in records]


@pytest.mark.parametrize(
    "column",
    [
        pandas.array([BIG, None], dtype="Int64"),
        pandas.array([BIG, None], dtype="UInt64"),
        pandas.Categorical([BIG, None]),
        pandas.Categorical(pandas.array([BIG, None], dtype="Int64")),
        pandas.arrays.SparseArray(numpy.array([BIG, numpy.nan], dtype=object)),
        pandas.array([BIG, None], dtype=object),
        polars.Series([BIG, None]),
        pyarrow.array([BIG, None]).dictionary_encode(),
    ],
    ids=lambda column: type(column).__name__,
)
def test_an_integer_beside_a_missing_one_stays_exact(column):
    assert str(sent(column)) == str([BIG, None])
    if "pandas" in type(column).__module__:
        assert sent(pandas.DataFrame({"id": column, "ratio": 0.5}))[0] == {"id": BIG, "ratio": 0.5}


def test_what_pandas_gives_for_a_text_column_is_sent():
    frame = pandas.DataFrame({"city": ["Oslo", None, "Oslo"]})
    assert sent(frame["city"].unique()[:1]) == ["Oslo"]
    assert sent(frame["city"].array) == ["Oslo", None, "Oslo"]
    assert sent(frame.columns) == ["city"]


def test_dates_and_times_are_text():
    frame = polars.DataFrame({"day": [date(2030, 1, 31), None]})
    frame = frame.with_columns(at=polars.col("day").cast(polars.Datetime("ns")))
    expected = [{"day": "2030-01-31", "at": "2030-01-31T00:00:00"}, {"day": None, "at": None}]
    assert sent(frame) == sent(frame.to_arrow()) == expected


@pytest.mark.parametrize(
    ("fits", "does_not"),
    [
        [polars.Series([n]).cast(polars.Datetime("ns")) for n in (1000, 1)],
        [polars.Series([n]).cast(polars.Time) for n in (1000, 1)],
        [polars.Series([[n]]).cast(polars.List(polars.Duration("ns"))) for n in (1000, 1)],
        [pyarrow.array([n], "time64[ns]") for n in (1000, 1)],
        [pyarrow.chunked_array([[n]], "time64[ns]") for n in (1000, 1)],
    ],
)
def test_nanoseconds_are_never_dropped(fits, does_not):
    assert "000001" in str(sent(fits))
    with pytest.raises(ValueError, match="nanoseconds"):
        sent(does_not)


@pytest.mark.parametrize("make", [pandas.DataFrame, polars.DataFrame, pyarrow.table])
def test_a_bad_cell_in_the_last_row_is_refused_at_once_with_its_path(make):
    with pytest.raises(ValueError, match=r"items\[200\]\['ratio'\] is inf"):
        json_rows(make({"ratio": [1.0] * 200 + [numpy.inf]}))


def test_any_other_table_is_refused_and_not_walked_by_column():
    lazy = dask.dataframe.from_pandas(pandas.DataFrame({"a": [1]}), npartitions=1)
    for table in (lazy, lazy["a"], polars.LazyFrame({"a": [1]})):
        assert is_table(table)
        with pytest.raises(TypeError, match=r"compute\(\) or collect\(\)"):
            sent(table)
    assert not any(map(is_table, ([1], {"a": [1]}, numpy.zeros(2))))
