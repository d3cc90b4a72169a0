"""Frames of pandas, polars and pyarrow: to and from Arrow tables and Python values.

None of those libraries is a dependency, so each is imported by name where it is needed.
"""

from __future__ import annotations

import contextlib
import importlib.util
import json
import re
from collections.abc import Iterable, Sequence
from datetime import datetime
from functools import cache, lru_cache
from types import NoneType
from typing import Any

from cotal_sync._runtime.fork_gate import delay_forks
from cotal_sync._wire.jsontext import type_name
from cotal_sync._wire.tables import cells_of, is_frame, is_missing_type
from cotal_sync.errors import UsageError

LIBRARIES = ("pandas", "polars", "pyarrow")
#: The name of the column that holds answers which have no fields.
ANSWER = "answer"
#: The name of the column in which an ``on_frame`` function gets items that are no rows.
ITEM = "item"
#: In an Arrow table's metadata, this says that the table stands for a single column.
_IS_COLUMN = b"cotal-sync.column"
_PLAIN_NUMBERS = re.compile(r"(u?int|float)\d+|bool")


@cache
def load(module: str) -> Any:
    """Import one of the optional libraries."""
    try:
        with delay_forks():
            return importlib.import_module(module)
    except ImportError as error:
        remedy = "cotal-sync[arrow]" if module.startswith("py") else module
        raise UsageError(f"this needs {module}: install {remedy}") from error


def default_library() -> str:
    """The library for a frame whose items did not come from one: the first that is installed."""
    return next(filter(importlib.util.find_spec, LIBRARIES), "pandas")


def library_of(table: object) -> str | None:
    """The library that a frame or a column belongs to, or None for any other value."""
    roots = (cls.__module__.partition(".")[0] for cls in type(table).__mro__)
    return next((root for root in roots if root in LIBRARIES), None)


def snapshot(table: Any) -> Any:
    """A frame or a column that later changes to the original do not affect."""
    if library_of(table) != "pandas":
        return table[:]
    if not hasattr(table, "iloc"):  # An index, or an array such as unique() gives.
        return table.copy()
    copies_on_write = int(load("pandas").__version__.partition(".")[0]) >= 3
    return table.copy(deep=not copies_on_write)


def _is_kept(given: Any, kept: Any) -> bool:
    """Whether a library's column has kept a value as it was given.

    A library infers one type for a column, and converts each value to it: a datetime beside a date
    loses its time, and a dict gains its neighbours' keys. As in JSON, 1 may become 1.0, a tuple a
    list, and any missing value None.
    """
    if type(given) is type(kept) and type(given) in (int, str, bool):
        return bool(given == kept)
    if isinstance(given, dict):
        has_same_keys = isinstance(kept, dict) and given.keys() == kept.keys()
        return has_same_keys and all(_is_kept(given[key], kept[key]) for key in given)
    is_array = bool(getattr(given, "shape", None))
    if is_array and given.dtype.kind in "biuf":
        return isinstance(kept, list)  # The numbers of an array have one type already.
    if isinstance(given, list | tuple) or is_array:
        has_same_length = isinstance(kept, list | tuple) and len(given) == len(kept)
        return has_same_length and all(map(_is_kept, given, kept))
    if given is None or is_missing_type(type(given)) or given != given:
        return kept is None or kept != kept
    if isinstance(given, datetime) and isinstance(kept, datetime):
        return given == kept and given.utcoffset() == kept.utcoffset()
    return bool(given == kept) and not (type(given) is bool and type(kept) is not bool)


def _check_kept(name: str, given: Iterable[Any], column: Any) -> None:
    """Refuse an Arrow column that has changed one of the Python values that it was made from."""
    is_plain = str(column.type) in ("string", "large_string", "bool", "int64")
    if not (is_plain or all(map(_is_kept, given, column.to_pylist()))):
        raise TypeError(
            f"column {name!r} has values that would change as {column.type}; give them one type"
        )


def _pandas_to_arrow(frame: Any) -> Any:
    arrow = load("pyarrow")
    # pyarrow stores a label as text. It cannot read categories or intervals back, and reads
    # "False" as True.
    if frame.columns.dtype.name == "category":
        frame = frame.set_axis(list(frame.columns), axis=1)
    levels = map(frame.columns.get_level_values, range(frame.columns.nlevels))
    if any(level.inferred_type in ("boolean", "interval") for level in levels):
        raise TypeError("its column labels are booleans or intervals; use rename(columns=str)")
    # preserve_index=False would also forget that the column labels are not text.
    table = arrow.Table.from_pandas(frame.reset_index(drop=True), nthreads=1)
    for number, (field, dtype) in enumerate(zip(table.schema, frame.dtypes, strict=True)):
        if dtype.name == "object":
            _check_kept(field.name, frame.iloc[:, number], table.column(number))
        elif dtype.name == "category" and isinstance(field.type.value_type, arrow.ExtensionType):
            raise TypeError(
                f"column {field.name!r} has categories of {dtype.categories.dtype}; "
                "give cut() labels, or use astype(str)"
            )
    # Every chunk repeats pandas' description of each column, so drop those of plain numbers.
    # pyarrow describes an Arrow-backed decimal as "object", so write its real dtype.
    metadata = table.schema.pandas_metadata
    metadata["columns"] = [
        each | {"numpy_type": str(dtype)} if each["pandas_type"] == "decimal" else each
        for each, dtype in zip(metadata["columns"], frame.dtypes, strict=True)
        if not _PLAIN_NUMBERS.fullmatch(each["numpy_type"]) or each["pandas_type"] == "categorical"
    ]
    return table.replace_schema_metadata({"pandas": json.dumps(metadata)})


def _polars_to_arrow(frame: Any) -> Any:
    for name, dtype in frame.schema.items():
        if dtype == load("polars").Object:  # polars would write each object's address in memory.
            raise TypeError(f"column {name!r} holds Python objects; give it another dtype")
    return frame.to_arrow()


def to_arrow(frame: Any, name: str) -> Any:
    """A frame as an Arrow table, without its index. A single column is given this name."""
    arrow, library = load("pyarrow"), library_of(frame)
    try:
        if is_frame(type(frame)):
            if not frame.shape[1]:  # Arrow would not keep the number of its rows.
                raise TypeError("it has no columns")
        elif library == "pandas":
            if _PLAIN_NUMBERS.fullmatch(str(frame.dtype)):  # This needs no pandas metadata.
                return arrow.table({name: arrow.array(frame.to_numpy(), from_pandas=True)})
            frame = load("pandas").Series(frame).to_frame(name)
        elif library == "polars":
            frame = frame.to_frame(name)
        else:
            table = arrow.table({name: list(frame) if getattr(frame, "ndim", 1) > 1 else frame})
            if library is None and getattr(frame, "dtype", "object") == "object":
                _check_kept(name, frame, table.column(0))
            return table
        if library == "pandas":
            return _pandas_to_arrow(frame)
        return _polars_to_arrow(frame) if library == "polars" else arrow.table(frame)
    except (arrow.ArrowException, NotImplementedError, OverflowError, TypeError) as error:
        raise TypeError(f"the frame cannot travel as Arrow: {error}") from error


def from_arrow(table: Any, library: str) -> Any:
    """An Arrow table as a frame of a library, with the dtypes that ``to_arrow`` was given."""
    if library != "pandas":
        return load("polars").from_arrow(table) if library == "polars" else table
    pandas, arrow = load("pandas"), load("pyarrow")
    metadata = table.schema.pandas_metadata
    described = {each["field_name"]: each for each in (metadata or {}).get("columns", ())}
    if not described and _is_float_matrix(table):
        # Features and embeddings: one block is far quicker to build than each of its columns.
        block = table.to_batches()[0].to_tensor(null_to_nan=True, row_major=False).to_numpy()
        labels = _column_labels(table.schema.serialize().to_pybytes())
        return pandas.DataFrame(block, columns=labels.copy(), copy=False)
    # pyarrow would infer a dtype for Python objects, fail on a nested Arrow dtype, and make floats
    # of the integers beside a missing one. So we convert those columns, and give it placeholders.
    own_columns = {}
    for number, (name, column) in enumerate(zip(table.column_names, table.columns, strict=True)):
        description = described.get(name, {})
        dtype = description.get("numpy_type", "")
        if dtype.endswith("[pyarrow]"):
            own_columns[number] = pandas.arrays.ArrowExtensionArray(column)
        elif dtype == "object":
            own_columns[number] = pandas.Series(column.to_pylist(), dtype=object)
        elif column.null_count and arrow.types.is_integer(column.type):
            nullable = str(column.type).replace("u", "U").replace("int", "Int")
            own_columns[number] = pandas.array(column.to_pylist(), dtype=nullable)
        else:
            continue
        description.update(numpy_type="object", pandas_type="empty", metadata=None)
        table = table.set_column(number, name, arrow.nulls(len(table)))
    if own_columns and metadata:
        table = table.replace_schema_metadata({"pandas": json.dumps(metadata)})
    frame = table.to_pandas(use_threads=False)
    for number, values in own_columns.items():
        frame.isetitem(number, values)
    return frame


def _is_float_matrix(table: Any) -> bool:
    """Whether a table is a single batch of float64 columns, or of float32 ones."""
    arrow, (first, *others) = load("pyarrow"), table.schema.types
    return (
        first in (arrow.float32(), arrow.float64())
        and all(map(first.equals, others))
        and len(table.to_batches()) == 1
        and hasattr(arrow.RecordBatch, "to_tensor")
        and not (table.schema.pandas_metadata or {}).get("attributes")
    )


@lru_cache(maxsize=4)
def _column_labels(schema: bytes) -> Any:
    """The pandas labels of a serialized schema's columns, which need not be text."""
    arrow = load("pyarrow")
    return arrow.ipc.read_schema(arrow.py_buffer(schema)).empty_table().to_pandas().columns


def result_to_arrow(result: Any, rows: Any) -> Any:
    """What an ``on_frame`` function returned for some rows, as an Arrow table.

    ``rows`` is the Arrow table or the list of JSON from which the function's frame was made.
    """
    if isinstance(result, str | bytes | dict) or not hasattr(result, "__len__"):
        raise TypeError(f"the function must return a frame or a column, not {type_name(result)}")
    if len(result) != len(rows):
        raise ValueError(f"the function returned {len(result)} rows for {len(rows)}")
    table = to_arrow(result, ANSWER)
    if len(rows) > 1 and _may_be_reordered(result, table, rows):
        # The worker then tries each half of the rows, down to single rows, which have no order.
        raise ValueError("the function must keep the order of the rows")
    if is_frame(type(result)):
        return table
    return table.replace_schema_metadata((table.schema.metadata or {}) | {_IS_COLUMN: b""})


def _may_be_reordered(result: Any, table: Any, rows: Any) -> bool:
    """Whether a result has the row numbers, or one of the input's columns, in another order.

    Either the function has sorted its rows, or its values only look like that. Nothing tells which.
    """
    levels = _index_levels(result)
    for level in levels:
        if not level.is_monotonic_increasing and set(level) == set(range(len(level))):
            return True
    names = table.column_names if is_frame(type(result)) else [getattr(result, "name", None)]
    returned = [*zip(names, table.columns, strict=True), *((each.name, each) for each in levels)]
    if isinstance(rows, list):
        given = _columns_in(rows, ITEM)
    else:
        given = {name: rows[name] for name in {str(n) for n, _ in returned} & {*rows.column_names}}
    return any(
        _is_shuffled(given[str(name)], column) for name, column in returned if str(name) in given
    )


def _index_levels(result: Any) -> list[Any]:
    index = getattr(result, "index", None) if library_of(result) == "pandas" else None
    return [] if index is None else [index.get_level_values(n) for n in range(index.nlevels)]


def _is_shuffled(*columns: Any) -> bool:
    """Whether two columns have the same values in different orders."""
    arrow, compute = load("pyarrow"), load("pyarrow.compute")
    try:
        given, returned = arrow.table(list(columns), names=["given", "returned"]).columns
        returned = returned.cast(given.type)
    except (arrow.ArrowException, OverflowError):  # No common type, so the values differ.
        return False
    if given.equals(returned):
        return False
    with contextlib.suppress(arrow.ArrowNotImplementedError):  # This settles most cases quickly.
        if not compute.min_max(given).equals(compute.min_max(returned)):
            return False
    both = arrow.concat_arrays(given.chunks + returned.chunks)
    # Each distinct value gets a number, since Arrow sorts no nested values and finds no NaN equal.
    try:
        numbers = both.dictionary_encode().indices
    except arrow.ArrowNotImplementedError:
        numbers = arrow.array(map(repr, both.to_pylist())).dictionary_encode().indices
    before, after = numbers[: len(given)], numbers[len(given) :]
    return not before.equals(after) and bool(before.sort().equals(after.sort()))


def answers_in(table: Any) -> Any:
    """The answers in ``result_to_arrow``'s table: its rows, or the cells of its only column."""
    return table.column(0) if _IS_COLUMN in (table.schema.metadata or {}) else table


def join_tables(tables: Sequence[Any]) -> Any:
    """One Arrow table from several. A column may be null in some, or hold narrower numbers.

    Raises ArrowException or TypeError if a column's values have no type in common.
    """
    joined = load("pyarrow").concat_tables(tables, promote_options="permissive")
    start = 0
    for table in tables:
        for field in () if table.schema == joined.schema else table.schema:
            if field.type != joined[field.name].type:
                widened = joined[field.name].slice(start, len(table))
                _check_kept(field.name, table[field.name].to_pylist(), widened)
        start += len(table)
    return joined


def take(table: Any, positions: Sequence[int]) -> Any:
    """Some rows of an Arrow table, or some values of a list."""
    if isinstance(table, list):
        return [table[position] for position in positions]
    if isinstance(positions, range):
        return table.slice(positions.start, len(positions))
    arrow = load("pyarrow")
    try:
        return table.take(positions)
    except arrow.ArrowNotImplementedError:  # As for string views.
        return arrow.concat_tables([table.slice(position, 1) for position in positions])


def from_columns(columns: dict[str, list[Any]], library: str) -> Any:
    """A frame of a library, from lists of Python values, none of which is changed."""
    make = load(library).table if library == "pyarrow" else load(library).DataFrame
    return make({name: _column(name, values, library) for name, values in columns.items()})


def _column(name: str, values: list[Any], library: str) -> Any:
    """A column of the type that the library infers, or of objects if that would change a value."""
    module = load(library)
    types = set(map(type, values))
    with contextlib.suppress(Exception):  # Each library has its own errors for mixed values.
        if library == "pyarrow":
            column = module.array(values)
        elif library == "polars":
            column = module.Series(values, strict=False)
        else:
            is_nullable = types in ({int, NoneType}, {bool, NoneType})
            column = module.Series(module.array(values) if is_nullable else values)
        if types - {NoneType} in ({str}, {float}, {bool}) or _is_kept(values, cells_of(column)):
            return column
    if library == "pyarrow":
        raise TypeError(
            f"no Arrow type holds all the values of column {name!r}; "
            "read them with results(), or use pandas or polars"
        )
    return module.Series(values, dtype=module.Object if library == "polars" else object)


def from_values(values: list[Any], column: str, library: str) -> Any:
    """A frame with a row for each value. None gives a row of missing values."""
    return from_columns(_columns_in(values, column), library)


def _columns_in(values: list[Any], column: str) -> dict[str, list[Any]]:
    """A column for each key of some dicts, or else one column of the values."""
    present = [value for value in values if value is not None]
    if not (any(present) and all(isinstance(value, dict) for value in present)):
        return {column: values}
    names = dict.fromkeys(name for value in present for name in value)
    rows = [value or {} for value in values]
    return {name: [row.get(name) for row in rows] for name in names}
