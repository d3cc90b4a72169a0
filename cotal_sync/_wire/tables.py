"""The cells of pandas, polars and pyarrow tables as Python values, with no number changed."""

from __future__ import annotations

import sys
from typing import Any

import narwhals

from cotal_sync._wire.classes import is_from
from cotal_sync._wire.jsontext import type_name

_COLUMN_CLASSES = (
    ("pandas", "Series"),
    ("pandas", "Index"),
    ("pandas.api.extensions", "ExtensionArray"),
    ("polars", "Series"),
    ("pyarrow", "Array"),
    ("pyarrow", "ChunkedArray"),
)
_FRAME_CLASSES = (
    ("pandas", "DataFrame"),
    ("polars", "DataFrame"),
    ("pyarrow", "Table"),
    ("pyarrow", "RecordBatch"),
)
#: Methods by which the tables of Dask, DuckDB, Modin and the like declare themselves.
_TABLE_PROTOCOLS = ("__arrow_c_stream__", "__dask_graph__", "__dataframe__")


def is_column(cls: Any) -> bool:
    return any(is_from(cls, *place) for place in _COLUMN_CLASSES)


def is_frame(cls: Any) -> bool:
    return any(is_from(cls, *place) for place in _FRAME_CLASSES)


def is_table(value: object) -> bool:
    """Whether this is a frame or a column of any library, even one that cannot be sent."""
    cls = type(value)
    is_other = any(hasattr(cls, method) for method in _TABLE_PROTOCOLS)
    return is_column(cls) or is_frame(cls) or is_other or is_from(cls, "polars", "LazyFrame")


def columns_of(frame: Any) -> dict[str, list[Any]]:
    """A frame's cells by column, without a pandas index."""
    if not is_frame(type(frame)):
        raise TypeError(
            f"a {type_name(frame)} cannot be sent; make a pandas, polars or pyarrow frame of it "
            "first, as compute() or collect() does"
        )
    if is_from(type(frame), "pyarrow", "RecordBatch"):
        frame = sys.modules["pyarrow"].table(frame)
    columns = {}
    for column in narwhals.from_native(frame, eager_only=True).iter_columns():
        if (name := str(column.name)) in columns:  # pandas may have both 7 and "7".
            raise ValueError(f"the frame has several columns named {name!r}; rename them")
        columns[name] = cells_of(column.to_native())
    return columns


def cells_of(column: Any) -> list[Any]:
    """A column's values, with None for each missing one.

    Each library is asked for Python values directly. By way of numpy, the integers beside a
    missing one would become floats, and the large ones would be rounded.
    """
    cells: list[Any]
    if is_from(type(column), "polars", "Series"):
        cells = column.to_list()
        # polars drops nanoseconds here, since Python's dates and times have none.
        has_nanoseconds = "'ns'" in str(column.dtype) or "Time" in str(column.dtype)
        if has_nanoseconds and not type(column)(cells, dtype=column.dtype).equals(column):
            raise _nanoseconds_error(column.dtype)
    elif hasattr(column, "to_pylist"):
        cells = column.to_pylist()
        # pyarrow keeps the nanoseconds of a timestamp or a duration, but not of a time of day.
        if "time64[ns]" in str(column.type):
            chunked = sys.modules["pyarrow"].chunked_array
            if not chunked([cells], column.type).equals(chunked([column])):
                raise _nanoseconds_error(column.type)
    else:
        pandas = sys.modules["pandas"]
        if isinstance(column, pandas.MultiIndex):
            return list(column)
        missing = pandas.isna(column).tolist()
        cells = [None if gap else cell for cell, gap in zip(column, missing, strict=True)]
    return cells


def _nanoseconds_error(dtype: object) -> ValueError:
    return ValueError(
        f"a column of {dtype} would lose its nanoseconds; cast it to microseconds or to text"
    )


def _is_row_numbers(index: Any) -> bool:
    """Whether a pandas index is the default numbering of the rows, or a slice of that numbering.

    Any other integers may be keys, such as the years in ``groupby(frame.index.year)``.
    """
    pandas = sys.modules["pandas"]
    is_range = isinstance(index, pandas.RangeIndex) or (
        index.dtype.kind in "iu" and index.equals(pandas.RangeIndex(len(index)))
    )
    return index.names == [None] and is_range


def with_index_as_columns(frame: Any) -> Any:
    """A pandas frame with its labels in columns, since ``groupby`` puts its keys in the index."""
    if _is_row_numbers(frame.index):
        return frame
    repeated = [name for name in frame.index.names if name in list(frame.columns)]
    for name in repeated:
        if not frame[name].equals(frame.index.get_level_values(name).to_series(frame.index)):
            raise ValueError(f"its index and a different column are both named {name!r}")
    return frame.drop(columns=repeated).reset_index()


def labelled_cells(series: Any) -> list[Any] | dict[Any, Any]:
    """A pandas Series as a dict by label, or as a list if it has only row numbers."""
    cells = cells_of(series)
    if _is_row_numbers(series.index):
        return cells
    remedy = "send its reset_index() for rows, or its tolist() for the values alone"
    if not series.index.is_unique:
        raise ValueError(f"its labels are not unique; {remedy}")
    if any(isinstance(label, int | float | tuple) for label in series.index):
        raise ValueError(f"its labels are not text, as JSON keys must be; {remedy}")
    return dict(zip(series.index, cells, strict=True))
