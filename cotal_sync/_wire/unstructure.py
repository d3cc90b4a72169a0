"""From the values that users send as ``data`` to plain JSON.

numpy, pandas and pydantic are never imported: a value of theirs means that they are loaded.
"""

from __future__ import annotations

import dataclasses
import math
import os
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Set
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from functools import partial
from typing import Any
from uuid import UUID

import attrs
import cattrs

from cotal_sync._fork_safety import delay_forks
from cotal_sync._wire import jsontext
from cotal_sync._wire.jsontext import Json, spell_path, type_name

_ROWS_AT_ONCE = 1000
#: What pydantic writes in place of a secret.
_MASK = "**********"
_SCALARS = frozenset({str, int, bool, type(None)})
_PLAIN = _SCALARS | {float, dict, list, tuple}


def is_from(cls: Any, module: str, name: str) -> bool:
    """Whether this is a subclass of a class in a module that may not be loaded."""
    base = getattr(sys.modules.get(module), name, None)
    return base is not None and is_subclass(cls, base)


def is_subclass(cls: Any, base: Any) -> bool:
    # Before Python 3.11, list[int] passes for a class and then fails in issubclass().
    return isinstance(cls, type) and not hasattr(cls, "__origin__") and issubclass(cls, base)


def is_record(cls: Any) -> bool:
    return attrs.has(cls) or dataclasses.is_dataclass(cls)


def frame_rows(frame: Any) -> Iterator[Json]:
    """A DataFrame's rows, without its index and with None for each missing value."""
    columns = [str(column) for column in frame.columns]
    if len(set(columns)) < len(columns):
        raise ValueError("the DataFrame has several columns of one name; rename them")
    for start in range(0, len(frame), _ROWS_AT_ONCE):
        for row in without_missing(frame.iloc[start : start + _ROWS_AT_ONCE]):
            yield dict(zip(columns, row, strict=True))


def without_missing(table: Any) -> list[Any]:
    """The values of a Series or a DataFrame, with None for each missing one."""
    with delay_forks():  # pandas imports parts of numpy here.
        values = table.astype(object).to_numpy(copy=True)
        values[table.isna().to_numpy(dtype=bool)] = None
    return list(values.tolist())


def _is_row_numbers(index: Any) -> bool:
    """Whether an index is pandas's own numbering, or what a filter or a sort has left of it."""
    return index.names == [None] and index.dtype.kind in "iu"


def _frame(frame: Any) -> list[Json]:
    """The rows, with any labels in the index as columns, since ``groupby`` puts its keys there."""
    if _is_row_numbers(frame.index):
        return list(frame_rows(frame))
    repeated = [name for name in frame.index.names if name in list(frame.columns)]
    for name in repeated:
        if not frame[name].equals(frame.index.get_level_values(name).to_series(frame.index)):
            raise ValueError(f"its index and a different column are both named {name!r}")
    return list(frame_rows(frame.drop(columns=repeated).reset_index()))


def _series(series: Any) -> list[Any] | dict[Any, Any]:
    values = without_missing(series)
    if _is_row_numbers(series.index):
        return values
    remedy = "send its reset_index() for rows, or its tolist() for the values alone"
    if not series.index.is_unique:
        raise ValueError(f"its labels are not unique; {remedy}")
    if any(isinstance(label, int | float | tuple) for label in series.index):
        raise ValueError(f"its labels are not text, as JSON keys must be; {remedy}")
    return dict(zip(series.index, values, strict=True))


def _record(value: Any) -> Json:
    fields: Any = attrs.fields(type(value)) if attrs.has(type(value)) else dataclasses.fields(value)
    return {field.name: getattr(value, field.name) for field in fields if field.init}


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
    # For these, item() gives a bare number at some resolutions.
    if numpy.isnat(value):
        return None
    if value.dtype.kind == "M":
        return str(value)
    unit, step = numpy.datetime_data(value.dtype)
    unit_length = numpy.timedelta64(step, unit).astype("timedelta64[ns]", casting="safe")
    return _write_duration(int(value.astype("int64")) * int(unit_length.astype("int64")))


def _pydantic_model(model: Any) -> Any:
    dump = partial(model.model_dump, by_alias=True, round_trip=True)
    written = dump(mode="json")
    if _MASK in str(written) and _has_masked_secret(dump(), written):
        raise ValueError(
            "pydantic writes its secret fields as asterisks; exclude them, or give them a "
            "field_serializer that calls get_secret_value()"
        )
    return written


def _has_masked_secret(value: Any, written: Any) -> bool:
    if isinstance(value, Mapping) and isinstance(written, dict):
        return any(map(_has_masked_secret, value.values(), written.values()))
    if isinstance(value, Iterable) and isinstance(written, list):
        return any(map(_has_masked_secret, value, written))
    return written == _MASK and hasattr(value, "get_secret_value")


def _make_built_in() -> cattrs.BaseConverter:
    """A converter whose hooks each take one step, so that an error can name its path."""
    converter = cattrs.BaseConverter()

    def add(bases: Any, hook: Callable[[Any], Any]) -> None:
        converter.register_unstructure_hook_func(lambda cls: is_subclass(cls, bases), hook)

    def add_foreign(module: str, name: str, hook: Callable[[Any], Any]) -> None:
        converter.register_unstructure_hook_func(lambda cls: is_from(cls, module, name), hook)

    # Where two hooks fit a class, the later one is used.
    add(Mapping, dict)
    add((Set, deque, range), list)
    add((date, time), lambda value: value.isoformat())
    add(timedelta, _duration)
    add((Decimal, UUID), str)
    add(os.PathLike, os.fspath)
    converter.register_unstructure_hook_func(is_record, _record)
    add(Enum, lambda member: member.value)
    add_foreign("numpy", "generic", _numpy_scalar)
    add_foreign("numpy", "ndarray", lambda array: list(array) if array.ndim else array[()])
    add_foreign("pandas", "DataFrame", _frame)
    add_foreign("pandas", "Series", _series)
    add_foreign("pandas", "Period", str)
    add_foreign("pandas", "Interval", str)
    converter.register_unstructure_hook_func(_is_missing_type, lambda _: None)
    add_foreign("pydantic", "BaseModel", _pydantic_model)
    return converter


def _is_missing_type(cls: Any) -> bool:
    pandas = sys.modules.get("pandas")
    return pandas is not None and cls in (type(pandas.NA), type(pandas.NaT))


_built_in = _make_built_in()


def to_json(value: object, path: str, depth: int, converter: cattrs.BaseConverter | None) -> Any:
    """Plain JSON for a value that ``depth`` levels enclose, or an error that names the path."""
    return _Walk(path, converter).convert(value, depth)


class _Walk:
    """The conversion of one value, which knows where in that value it is."""

    def __init__(self, root: str, converter: cattrs.BaseConverter | None) -> None:
        self._path: list[Any] = [root]
        self._parents: set[int] = set()
        self._converter = converter

    def convert(self, value: Any, depth: int) -> Any:
        if type(value) in _SCALARS:
            return value
        plain = value if type(value) in _PLAIN else self._simplify(value)
        if isinstance(plain, float) and not math.isfinite(plain):
            raise jsontext.not_finite(plain, self._path)
        if not isinstance(plain, dict | list | tuple):
            return plain
        if id(value) in self._parents or depth >= jsontext.MAX_DEPTH:
            raise jsontext.bad_nesting(self._path, cycle=id(value) in self._parents)
        self._parents.add(id(value))
        converted: Any
        if isinstance(plain, dict):
            converted = self._convert_object(plain, depth)
        else:
            converted = [self._convert_item(n, item, depth) for n, item in enumerate(plain)]
        self._parents.remove(id(value))
        return converted

    def _convert_object(self, members: dict[Any, Any], depth: int) -> Json:
        converted = {}
        for key, item in members.items():
            name = key if type(key) in _PLAIN else self._simplify(key)
            if not isinstance(name, str):
                raise jsontext.bad_key(key, self._path)
            if name in converted:
                raise ValueError(f"{spell_path([*self._path, name])} is given by two keys")
            converted[name] = self._convert_item(name, item, depth)
        return converted

    def _convert_item(self, key: str | int, item: Any, depth: int) -> Any:
        self._path.append(key)
        converted = self.convert(item, depth + 1)
        self._path.pop()
        return converted

    def _simplify(self, value: Any) -> Any:
        """A JSON scalar for the value, or a container whose items are still to be converted."""
        simpler = self._apply(self._converter, value) if self._converter else value
        # An enum's value, say, may need a step of its own.
        for _ in range(jsontext.MAX_DEPTH):
            if simpler is None or isinstance(simpler, str | int | float | dict | list | tuple):
                return simpler
            before = simpler
            simpler = self._apply(_built_in, before)
            if simpler is before:
                break
        remedy = (
            "send it as text, with base64.b64encode(value).decode()"
            if isinstance(simpler, bytes | bytearray | memoryview)
            else "convert it first, or give the endpoint a converter= with a hook for it"
        )
        raise TypeError(
            f"{spell_path(self._path)} is a {type_name(value)}, which is not JSON; {remedy}"
        )

    def _apply(self, converter: cattrs.BaseConverter, value: Any) -> Any:
        try:
            return converter.unstructure(value)
        except Exception as error:
            raise ValueError(
                f"{spell_path(self._path)} is a {type_name(value)} that could not be converted: "
                f"{error}"
            ) from error
