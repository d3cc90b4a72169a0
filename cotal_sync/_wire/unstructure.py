"""From the values that users send as ``data`` to plain JSON."""

from __future__ import annotations

import contextlib
import os
import sys
from collections import deque
from collections.abc import Callable, Mapping, Set
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from functools import lru_cache, partial
from typing import Any, get_args, get_type_hints
from uuid import UUID

import cattrs
from cattrs.fns import identity

from cotal_sync._wire import jsontext, models, tables
from cotal_sync._wire.classes import init_fields, is_from, is_pydantic, is_record, is_subclass
from cotal_sync._wire.jsontext import SCALARS, Copier, Json, Path, spell_path, type_name

#: The levels around a message's data: a durable copy's frame, the envelope, its parts, the part.
DATA_DEPTH = 4


def write_data(value: object, path: str, depth: int, converter: cattrs.BaseConverter | None) -> Any:
    """Plain JSON for a value that ``depth`` levels enclose, or an error that names the path.

    With no converter, a value that is plain JSON already is not copied.
    """
    if converter is None and jsontext.is_sendable(value, depth):
        return value
    return copy_data(value, path, depth, converter)


def copy_data(value: object, path: str, depth: int, converter: cattrs.BaseConverter | None) -> Any:
    """Like ``write_data``, but always a copy, for a value that may change before it is sent."""
    if type(value) in SCALARS and jsontext.is_sendable(value, depth):
        return value
    return Copier(partial(_simplify, converter)).copy_whole(value, path, depth)


def to_plain(value: object, path: str, depth: int, converter: cattrs.BaseConverter | None) -> Any:
    """Like ``copy_data``, for a value that is not sent, and so may be large or hold a NaN."""
    if type(value) in SCALARS:
        return value
    return Copier(partial(_simplify, converter), allow_nan=True).copy(value, (path,), depth)


def json_rows(
    table: Any, converter: cattrs.BaseConverter | None = None, path: str = "items"
) -> list[Any]:
    """A frame's rows or a column's values as plain JSON, without a pandas index.

    The whole table is converted, so a bad cell in its last row is refused by this call.
    """
    rows = tables.rows_of(table)
    # Each row is a message of its own, so the limit on size is for a row and not for the table.
    return [write_data(row, f"{path}[{n}]", DATA_DEPTH, converter) for n, row in enumerate(rows)]


def _sorted_set(items: Set[Any]) -> list[Any]:
    """A set's items in an order that is the same in every process, as a batch's keys need."""
    try:
        return sorted(items)
    except TypeError:
        return sorted(items, key=repr)


def _record(value: Any) -> Json:
    return {field.name: getattr(value, field.name) for field in init_fields(type(value))}


def _duration(value: timedelta) -> str:
    """ISO 8601, with the nanoseconds of a pandas Timedelta."""
    seconds = value.days * 86400 + value.seconds
    microseconds = seconds * 10**6 + value.microseconds
    return _write_duration(microseconds * 1000 + getattr(value, "nanoseconds", 0))


def _write_duration(nanoseconds: int) -> str:
    seconds, fraction = divmod(abs(nanoseconds), 10**9)
    days, seconds = divmod(seconds, 86400)
    sign = "-" if nanoseconds < 0 else ""
    decimals = f".{fraction:09}".rstrip("0") if fraction else ""
    return f"{sign}P{days}DT{seconds}{decimals}S"


def _numpy_scalar(value: Any) -> Any:
    numpy = sys.modules["numpy"]
    if value.dtype.kind not in "mM":
        return float(value) if value.dtype.kind == "f" else value.item()
    # For a datetime64 or a timedelta64, item() gives a bare number at some resolutions.
    if numpy.isnat(value):
        return None
    if value.dtype.kind == "M":
        return str(value)
    unit, step = numpy.datetime_data(value.dtype)
    unit_length = numpy.timedelta64(step, unit).astype("timedelta64[ns]", casting="safe")
    return _write_duration(int(value.astype("int64")) * int(unit_length.astype("int64")))


def _make_built_in() -> cattrs.BaseConverter:
    """The built-in rules. Each hook converts one level, so that an error can name its path."""
    converter = cattrs.BaseConverter()

    def add(bases: Any, hook: Callable[[Any], Any]) -> None:
        converter.register_unstructure_hook_func(lambda cls: is_subclass(cls, bases), hook)

    def add_foreign(module: str, name: str, hook: Callable[[Any], Any]) -> None:
        converter.register_unstructure_hook_func(lambda cls: is_from(cls, module, name), hook)

    # Where two hooks fit a class, the later one is used.
    add(Mapping, dict)
    add((Set, deque, range), list)
    add((set, frozenset), _sorted_set)
    add((date, time), lambda value: value.isoformat())
    add(timedelta, _duration)
    add((Decimal, UUID), str)
    add(os.PathLike, os.fspath)
    converter.register_unstructure_hook_func(is_record, _record)
    add(Enum, lambda member: member.value)
    add_foreign("numpy", "generic", _numpy_scalar)
    add_foreign("numpy", "ndarray", lambda array: list(array) if array.ndim else array[()])
    converter.register_unstructure_hook_func(tables.is_frame, tables.rows_of)
    converter.register_unstructure_hook_func(tables.is_column, tables.cells_of)
    add_foreign("pandas", "DataFrame", tables.labelled_rows)
    add_foreign("pandas", "Series", tables.labelled_cells)
    add_foreign("pandas", "Period", str)
    add_foreign("pandas", "Interval", str)
    converter.register_unstructure_hook_func(tables.is_missing_type, lambda _: None)
    converter.register_unstructure_hook_func(is_pydantic, models.write)
    return converter


_built_in = _make_built_in()


def keep_default_writing(converter: cattrs.Converter) -> None:
    """Make a new converter leave every value to the built-in rules, until a hook is added to it.

    cattrs's own hooks go by a field's annotation and not by its value. They would drop the fields
    of a subclass, and split a string that is in a field for a list. So they are used only where
    an annotation mentions a type with a user's hook, as in ``list[Cancel | Refund]`` once that
    union has been given a tag.
    """

    def has_user_hook(cls: Any) -> bool:
        with contextlib.suppress(TypeError):  # An annotation may be unhashable.
            return converter.get_unstructure_hook(cls) not in (identity, write_record)
        return False

    def write_record(value: Any) -> Json:
        fields = _record(value)
        for name, cls in _annotations(type(value)).items():  # type: ignore[arg-type]
            if name in fields and has_user_hook(cls):
                fields[name] = converter.unstructure(fields[name], cls)
        return fields

    add = converter.register_unstructure_hook_func
    add(lambda cls: not any(map(has_user_hook, get_args(cls))), identity)
    add(lambda cls: is_record(cls) and not any(map(has_user_hook, get_args(cls))), write_record)


@lru_cache(maxsize=1024)
def _annotations(cls: type) -> dict[str, Any]:
    try:
        return get_type_hints(cls, include_extras=True)
    except NameError:  # Without its annotations, a record is still written by its values.
        return {}


def _simplify(converter: cattrs.BaseConverter | None, value: Any, path: Path) -> Any:
    """A JSON scalar for the value, or a container whose items are still to be converted."""
    try:
        simpler = converter.unstructure(value) if converter else value
        for _ in range(jsontext.MAX_DEPTH):  # An enum's value, say, may need a step of its own.
            if jsontext.is_plain(simpler):
                return simpler
            before, simpler = simpler, _built_in.unstructure(simpler)
            if simpler is before:
                break
    except Exception as error:
        raise ValueError(
            f"{spell_path(path)} is a {type_name(value)} that could not be converted: {error}"
        ) from error
    if isinstance(simpler, bytes | bytearray | memoryview):
        remedy = "send it as text, with base64.b64encode(value).decode()"
    elif tables.is_table(simpler):
        remedy = "make a pandas, polars or pyarrow frame of it, as compute() or collect() does"
    else:
        remedy = "convert it first, or give the endpoint a converter= with a hook for it"
    raise TypeError(f"{spell_path(path)} is a {type_name(value)}, which is not JSON; {remedy}")
