"""Frames of pandas, polars and pyarrow: as Arrow bytes, and built from columns.

None of those libraries is a dependency, so each is imported by name where it is needed.
"""

from __future__ import annotations

import importlib.util
import json
import re
from collections.abc import Iterable, Sequence
from typing import Any

from cotal_sync._runtime.fork_gate import delay_forks
from cotal_sync._wire.jsontext import type_name
from cotal_sync._wire.tables import is_frame
from cotal_sync.errors import UsageError

LIBRARIES = ("pandas", "polars", "pyarrow")
#: The name of the column that holds answers which have no fields.
ANSWER = "answer"
#: The name of the column in which an ``on_frame`` function gets items that are no rows.
ITEM = "item"
#: In an Arrow table's metadata, this says that the table stands for a single column.
_IS_COLUMN = b"cotal-sync.column"
_PLAIN_NUMBERS = re.compile(r"(u?int|float)\d+|bool")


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


def to_arrow(frame: Any, name: str) -> Any:
    """A frame as an Arrow table, without its index. A single column is given this name."""
    arrow = load("pyarrow")
    try:
        if library_of(frame) == "pandas" and not is_frame(type(frame)):
            frame = load("pandas").Series(frame).to_frame(name)
        elif library_of(frame) == "polars" and not is_frame(type(frame)):
            frame = frame.to_frame(name)
        elif not is_frame(type(frame)):
            return arrow.table({name: list(frame) if getattr(frame, "ndim", 1) > 1 else frame})
        if library_of(frame) != "pandas":
            return frame.to_arrow() if library_of(frame) == "polars" else arrow.table(frame)
        # preserve_index=False would also forget that the column labels are not text.
        table = arrow.Table.from_pandas(frame.reset_index(drop=True), nthreads=1)
    except (arrow.ArrowException, OverflowError, TypeError) as error:
        raise TypeError(f"the frame cannot travel as Arrow: {error}") from error
    # Every chunk repeats the descriptions of the columns, so leave out those that Arrow's own types
    # make needless. The dtype is written anew, since pyarrow calls Arrow's decimals "object".
    metadata = table.schema.pandas_metadata
    metadata["columns"] = [
        each | {"numpy_type": str(dtype)} if each["pandas_type"] == "decimal" else each
        for each, dtype in zip(metadata["columns"], frame.dtypes, strict=True)
        if not _PLAIN_NUMBERS.fullmatch(each["numpy_type"]) or each["pandas_type"] == "categorical"
    ]
    return table.replace_schema_metadata({"pandas": json.dumps(metadata)})


def from_arrow(table: Any, library: str) -> Any:
    """An Arrow table as a frame of a library, with the dtypes that ``to_arrow`` was given."""
    if library != "pandas":
        return load("polars").from_arrow(table) if library == "polars" else table
    pandas, arrow = load("pandas"), load("pyarrow")
    metadata = table.schema.pandas_metadata
    described = {each["field_name"]: each for each in (metadata or {}).get("columns", ())}
    # pyarrow would infer a dtype for Python objects, fail on a nested Arrow dtype, and make floats
    # of the integers beside a missing one. It converts nulls in the place of such columns.
    own_columns = {}
    for number, field in enumerate(table.schema):
        column = table.column(number)
        description = described.get(field.name, {})
        dtype = description.get("numpy_type", "")
        if dtype.endswith("[pyarrow]"):
            own_columns[number] = pandas.arrays.ArrowExtensionArray(column)
        elif dtype == "object":
            own_columns[number] = pandas.Series(column.to_pylist(), dtype=object)
        elif column.null_count and arrow.types.is_integer(field.type):
            nullable = str(field.type).replace("u", "U").replace("int", "Int")
            own_columns[number] = pandas.array(column.to_pylist(), dtype=nullable)
        else:
            continue
        description.update(numpy_type="object", pandas_type="empty", metadata=None)
        table = table.set_column(number, field.name, arrow.nulls(len(table)))
    if own_columns and metadata:
        table = table.replace_schema_metadata({"pandas": json.dumps(metadata)})
    frame = table.to_pandas(use_threads=False)
    for number, values in own_columns.items():
        frame.isetitem(number, values)
    return frame


def result_to_arrow(result: Any, length: int) -> Any:
    """What an ``on_frame`` function returned for ``length`` rows, as an Arrow table."""
    if isinstance(result, str | bytes | dict) or not hasattr(result, "__len__"):
        raise TypeError(f"the function must return a frame or a column, not {type_name(result)}")
    if len(result) != length:
        raise ValueError(f"the function returned {len(result)} rows for {length}")
    # The function's frame had its row numbers as an unnamed index, so a sort can be undone. A named
    # index holds keys, which may happen to be the same numbers in another order.
    index = getattr(result, "index", None) if library_of(result) == "pandas" else None
    is_moved = index is not None and index.names == [None] and not index.is_monotonic_increasing
    if is_moved and set(result.index) == set(range(length)):
        result = result.sort_index()
    table = to_arrow(result, ANSWER)
    if is_frame(type(result)):
        return table
    return table.replace_schema_metadata((table.schema.metadata or {}) | {_IS_COLUMN: b""})


def answers_in(table: Any) -> Any:
    """The part of ``result_to_arrow``'s table that has one answer to a row: all, or one column."""
    return table.column(0) if _IS_COLUMN in (table.schema.metadata or {}) else table


def join_tables(tables: Iterable[Any]) -> Any:
    """One Arrow table from several. A column may be null in some, or hold narrower numbers."""
    return load("pyarrow").concat_tables(tables, promote_options="permissive")


def take(table: Any, positions: Sequence[int]) -> Any:
    """Some rows of an Arrow table, or some values of a list."""
    if isinstance(table, list):
        return [table[position] for position in positions]
    if isinstance(positions, range):
        return table.slice(positions.start, len(positions))
    return table.take(positions)


def write_arrow(table: Any) -> str:
    """An Arrow table as text: its IPC stream, in base64."""
    arrow = load("pyarrow")
    sink = arrow.BufferOutputStream()
    with arrow.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    return str(load("pybase64").b64encode_as_string(sink.getvalue()))


def read_arrow(text: str) -> Any:
    """The table that ``write_arrow`` wrote. The bytes are a peer's, so they are validated."""
    data = load("pybase64").b64decode(text, validate=True)
    table = load("pyarrow").ipc.open_stream(data).read_all()
    table.validate(full=True)
    return table


def from_columns(columns: dict[str, list[Any]], library: str) -> Any:
    """A frame of a library, from lists of Python values. Integers stay exact beside None."""
    module = load(library)
    if library == "polars":
        return module.DataFrame(columns, strict=False, infer_schema_length=None)
    if library == "pyarrow":
        return module.table(columns)
    nullable = {int, type(None)}, {bool, type(None)}
    return module.DataFrame(
        {
            name: module.array(values) if set(map(type, values)) in nullable else values
            for name, values in columns.items()
        }
    )


def from_values(values: list[Any], column: str, library: str) -> Any:
    """A frame with a column for each key of some dicts, or else with one column of the values.

    None gives a row of missing values.
    """
    present = [value for value in values if value is not None]
    if not (any(present) and all(isinstance(value, dict) for value in present)):
        return from_columns({column: values}, library)
    names = dict.fromkeys(name for value in present for name in value)
    rows = [value or {} for value in values]
    return from_columns({name: [row.get(name) for row in rows] for name in names}, library)
