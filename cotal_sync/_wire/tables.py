"""The cells of pandas, polars and pyarrow tables as Python values, with no number changed."""

from __future__ import annotations

import sys
from typing import Any

import narwhals

from cotal_sync._wire.classes import is_from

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


def is_missing_type(cls: Any) -> bool:
    """Whether this is the class of pandas' ``NA`` or ``NaT``."""
    pandas = sys.modules.get("pandas")
    return pandas is not None and cls in (type(pandas.NA), type(pandas.NaT))


def rows_of(table: Any) -> list[Any]:
    """A frame's rows as dicts, or a column's values, without a pandas index."""
    if is_column(type(table)):
        return cells_of(table)
    if not (columns := columns_of(table)):
        return [{} for _ in range(len(table))]
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def columns_of(frame: Any) -> dict[str, list[Any]]:
    """A frame's cells by column, without a pandas index."""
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
        cells = list(column.tolist())
        numpy = sys.modules["numpy"]
        for position in numpy.flatnonzero(numpy.asarray(pandas.isna(column))):
            cells[position] = None
    return cells


def _nanoseconds_error(dtype: object) -> ValueError:
    return ValueError(
        f"a column of {dtype} would lose its nanoseconds; cast it to microseconds or to text"
    )


def _has_row_numbers(table: Any) -> bool:
    """Whether the index of a pandas frame or Series is just 0, 1, 2..., which the order implies.

    Any other integers are labels. A filter leaves row numbers with gaps, but nothing tells those
    from the keys of a ``groupby``, which must not be lost.
    """
    index = table.index
    is_unnamed_integers = index.names == [None] and index.dtype.kind in "iu"
    return is_unnamed_integers and list(index) == list(range(len(index)))


def labelled_rows(frame: Any) -> list[Any]:
    """A pandas frame's rows with their labels, since ``groupby`` puts its keys in the index."""
    if _has_row_numbers(frame):
        return rows_of(frame)
    repeated = [name for name in frame.index.names if name in list(frame.columns)]
    for name in repeated:
        if not frame[name].equals(frame.index.get_level_values(name).to_series(frame.index)):
            raise ValueError(f"its index and a different column are both named {name!r}")
    return rows_of(frame.drop(columns=repeated).reset_index())


def labelled_cells(series: Any) -> list[Any] | dict[Any, Any]:
    """A pandas Series as a dict by label, or as a list if it has only row numbers."""
    cells = cells_of(series)
    if _has_row_numbers(series):
        return cells
    remedy = "send its reset_index() for rows, or its tolist() for the values alone"
    if not series.index.is_unique:
        raise ValueError(f"its labels are not unique; {remedy}")
    if any(isinstance(label, int | float | tuple) for label in series.index):
        raise ValueError(f"its labels are not text, as JSON keys must be; {remedy}")
    return dict(zip(series.index, cells, strict=True))
