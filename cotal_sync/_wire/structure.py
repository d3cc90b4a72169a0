"""From a peer's ``data`` to the type that the application asks for, with no coercion.

Errors name the path and the kind of value. They never quote the value, since they end up in logs.
"""

from __future__ import annotations

import contextlib
import re
import sys
from collections import Counter, abc, deque
from collections.abc import Callable, Iterable, Iterator
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from functools import partial
from types import NoneType
from typing import Any, Literal, TypeVar, Union, get_args
from uuid import UUID

import cattrs
from cattrs import BaseConverter, Converter
from cattrs.errors import StructureHandlerNotFoundError
from typing_extensions import is_typeddict

from cotal_sync._wire import classes, jsontext, models
from cotal_sync._wire.classes import is_from, is_pydantic, is_record, name_of, origin_of
from cotal_sync._wire.unstructure import keep_default_writing, write_data
from cotal_sync.errors import DataMismatchError

T = TypeVar("T")
_Hook = Callable[[Any, Any], Any]

_KINDS = {
    NoneType: "null",
    bool: "a boolean",
    int: "a number",
    float: "a number",
    str: "a string",
    list: "an array",
    dict: "an object",
}
#: For each kind of collection that an array can be read as, the class to build.
ARRAYS: dict[Any, Any] = {
    list: list,
    tuple: tuple,
    set: set,
    frozenset: frozenset,
    deque: deque,
    abc.Sequence: list,
    abc.MutableSequence: list,
    abc.Set: frozenset,
    abc.MutableSet: set,
}
OBJECTS = (dict, abc.Mapping, abc.MutableMapping)
#: The time in a timestamp at midnight. DataFrames and JavaScript keep a date as such a timestamp.
_MIDNIGHT = re.compile(r"(?<=\d{4}-\d\d-\d\d)T00:00:00(?:\.0+)?(?:Z|[+-]\d\d:\d\d)?\Z")
_FRACTION = re.compile(r"(?<=:\d\d\.)\d+")
DURATION = re.compile(
    r"(-?)P(?=.)(?:(\d+)D)?(?:T(?=.)(?:(\d+)H)?(?:(\d+)M)?(?:(\d+)(?:\.(\d{1,9}))?S)?)?", re.ASCII
)


class _Mismatch(ValueError):
    """A value that does not fit. Its text goes after the value's path."""


class _ItemError(ValueError):
    """A failure inside an array or an object. Its ``args`` are the path to its cause."""


def _mismatch(value: Any, cls: Any) -> _Mismatch:
    kind = _KINDS.get(type(value), f"a {type(value).__name__}")
    return _Mismatch(f"is {kind}, which is no valid {name_of(cls)}")


def _require(value: Any, cls: Any, *kinds: type) -> None:
    if type(value) not in kinds:
        raise _mismatch(value, cls)


def _scalar(read: _Hook, value: Any, cls: Any) -> Any:
    """The structure hook for a class that is sent as one JSON scalar, and for its subclasses."""
    try:
        return read(value, cls)
    except (ValueError, ArithmeticError):
        raise _mismatch(value, cls) from None


def _read_scalar(value: Any, cls: Any) -> Any:
    if issubclass(cls, Enum):
        return _read_member(value, cls)
    if issubclass(cls, date | time):
        return _read_time(value, cls)
    if issubclass(cls, timedelta):
        nanoseconds = _read_nanoseconds(value, cls)
        is_exact = is_from(cls, "pandas", "Timedelta")
        return cls(nanoseconds) if is_exact else cls(microseconds=nanoseconds // 1000)
    if issubclass(cls, Decimal):
        _require(value, cls, str, int, float)
        return cls(str(value))
    if issubclass(cls, bool):
        _require(value, cls, bool)
    elif issubclass(cls, int):
        # 3.0 is accepted: JSON has one kind of number, and pandas makes floats of a column of
        # integers that has a gap. But a large float may have been rounded when it was read.
        _require(value, cls, int, float)
        if value != int(value) or _may_be_rounded(value):
            raise _mismatch(value, cls)
    elif issubclass(cls, float):
        _require(value, cls, int, float)
    else:
        _require(value, cls, str)
    return cls(value)


def _may_be_rounded(value: Any) -> bool:
    """Whether this is a float so large that several integers are read as it."""
    return isinstance(value, float) and abs(value) >= 2**53


def _read_member(value: Any, cls: Any) -> Any:
    member = None
    with contextlib.suppress(ValueError, TypeError):
        member = cls(value)
    # Looking up by value misses a member whose value JSON changes, such as a tuple or a date.
    return _find(value, cls, cls if member is None else [member])


def _find(value: Any, cls: Any, candidates: Iterable[Any]) -> Any:
    """The candidate that is sent as this JSON value. ``true`` is not ``1``, as it is in Python."""
    for candidate in candidates:
        written = write_data(candidate, "value", 0, None)
        if written == value and isinstance(written, bool) == isinstance(value, bool):
            return candidate
    raise _mismatch(value, cls)


def _read_time(value: Any, cls: Any) -> Any:
    _require(value, cls, str)
    # Python 3.10 reads neither a Z nor every length of fraction.
    text = _FRACTION.sub(lambda digits: digits[0][:6].ljust(6, "0"), value)
    text = text[:-1] + "+00:00" if text.endswith("Z") else text
    if is_from(cls, "pandas", "Timestamp"):
        datetime.fromisoformat(text)  # pandas would also read "now", and guess at "1/2/3".
        return cls(value)
    if not issubclass(cls, datetime | time):
        text = _MIDNIGHT.sub("", value)
    return cls.fromisoformat(text)


def _read_nanoseconds(value: Any, cls: Any) -> int:
    found = DURATION.fullmatch(value) if type(value) is str else None
    if found is None:
        raise _mismatch(value, cls)
    sign, days, hours, minutes, seconds, fraction = found.groups("0")
    whole = ((int(days) * 24 + int(hours)) * 60 + int(minutes)) * 60 + int(seconds)
    nanoseconds = whole * 10**9 + int(fraction.ljust(9, "0"))
    return -nanoseconds if sign else nanoseconds


def _read_numpy(value: Any, cls: Any) -> Any:
    numpy = sys.modules["numpy"]
    plain = classes.python_counterpart(cls)
    if plain is timedelta:
        nanoseconds = _read_nanoseconds(value, cls)
        return cls(nanoseconds, "ns") if nanoseconds % 1000 else cls(nanoseconds // 1000, "us")
    value = _read_scalar(value, plain)
    if cls is numpy.datetime64 and not value[:1].isdigit():  # numpy would also read "now".
        raise _mismatch(value, cls)
    with numpy.errstate(over="raise"):
        return cls(value)


def _pydantic(value: Any, cls: Any) -> Any:
    """Read a model strictly, apart from values that the model would write just as they came.

    pydantic's strict mode refuses some of a model's own output, such as a date that passes through
    a "before" validator, or a number that a serializer wrote as text. So after a refusal the data
    is read in lax mode and written back. A refused value that has not changed was not coerced.
    """
    try:
        return models.read(value, cls, strict=True)
    except sys.modules["pydantic"].ValidationError as error:
        refusals = error.errors()
    model = models.read(value, cls, strict=False)
    changed = _contents(value) - _contents(models.write(model, cls, check=False))
    for refusal in refusals:
        if _contents(refusal["input"]) & changed:
            raise _ItemError(*refusal["loc"]) from _Mismatch(f"was refused: {refusal['msg']}")
    return model


def _contents(data: Any) -> Counter[Any]:
    """How often each key and each scalar occurs in some JSON, at any depth."""
    contents: Counter[Any] = Counter()
    pending = [data]
    while pending:
        item = pending.pop()
        if isinstance(item, dict):
            pending += [*item, *item.values()]
        elif isinstance(item, list | tuple):
            pending += item
        elif isinstance(item, str):
            contents[_MIDNIGHT.sub("", item)] += 1
        elif item is None or isinstance(item, int | float):
            # Python takes True for 1, and a rounded float for an integer.
            contents[item, isinstance(item, bool), _may_be_rounded(item)] += 1
    return contents


def _no_hook(value: Any, cls: Any) -> Any:
    raise StructureHandlerNotFoundError(f"there is no hook for {cls}", cls)


def _item(converter: Converter, key: str | int, value: Any, cls: Any) -> Any:
    try:
        return converter.structure(value, cls)
    except Exception as error:
        raise _ItemError(key) from error


def _array(converter: Converter, value: Any, cls: Any) -> Any:
    _require(value, cls, list)
    build = ARRAYS[origin_of(cls)]
    types = get_args(cls)
    if build is not tuple or not types or types[-1] is Ellipsis:
        types = (types[:1] or (Any,)) * len(value)
    if len(types) != len(value):
        raise _Mismatch(f"has {len(value)} items, and a {name_of(cls)} has {len(types)}")
    return build(_item(converter, n, item, types[n]) for n, item in enumerate(value))


def _mapping(converter: Converter, value: Any, cls: Any) -> Any:
    _require(value, cls, dict)
    key_type, item_type = get_args(cls) or (Any, Any)
    return {
        _item(converter, key, key, key_type): _item(converter, key, item, item_type)
        for key, item in value.items()
    }


def _from_object(make_hook: Callable[[Any], Any], cls: Any) -> _Hook:
    hook = make_hook(cls)

    def checked(value: Any, _: Any) -> Any:
        _require(value, cls, dict)
        return hook(value, cls)

    return checked


def _is_mixed_union(cls: Any) -> bool:
    """Whether this is a union that cattrs cannot read: neither an optional nor all of records."""
    members = [member for member in get_args(cls) if member is not NoneType]
    return classes.is_union(cls) and len(members) > 1 and not all(map(is_record, members))


def _mixed_union(converter: Converter, value: Any, cls: Any) -> Any:
    if type(value) in get_args(cls):
        return value
    records = tuple(filter(is_record, get_args(cls)))
    members = [member for member in get_args(cls) if member not in records]
    if records:
        members.insert(0, Union[records])  # noqa: UP007
    if date in members and datetime in members and type(value) is str:
        members.remove(date if "T" in value else datetime)  # Each can read the other's text.
    readings = []
    for member in members:
        with contextlib.suppress(ValueError, cattrs.BaseValidationError):
            readings.append(converter.structure(value, member))
    if not readings:
        raise _mismatch(value, cls)
    if len(readings) == 1 or not isinstance(value, dict | list):
        return readings[0]
    return _best_reading(converter, value, readings)


def _best_reading(converter: Converter, value: Any, readings: list[Any]) -> Any:
    """Of several readings of some data, the one that loses least of it, and then adds least.

    A class ignores the keys that it does not have. So ``{"order": 17, "amount": 5}`` can be read
    as ``Cancel(order)`` and as ``Refund(order, amount)``, but only the refund keeps the amount.
    """
    given = _contents(value)

    def distance(reading: Any) -> tuple[int, int]:
        try:
            written = _contents(write_data(reading, "data", 0, converter))
        except (TypeError, ValueError):  # It holds something that is only read, such as a secret.
            return 0, 0
        return (given - written).total(), (written - given).total()

    distances = list(map(distance, readings))
    best = [each for each, gap in zip(readings, distances, strict=True) if gap == min(distances)]
    fitting = {type(each) for each in best if is_record(type(each)) or is_pydantic(type(each))}
    if len(fitting) > 1:
        names = " and ".join(sorted(map(name_of, fitting)))
        raise _Mismatch(f"fits {names} equally; give each a Literal field that tells them apart")
    return best[0]


def make_converter() -> Converter:
    """Make a cattrs converter with the strict hooks of ``data_as``, to add your own hooks to.

    Returns:
        A new converter, which can be given as ``converter``.
    """
    converter = Converter()
    keep_default_writing(converter)
    for cls in (str, int, float, Enum, date, time, timedelta, Decimal, UUID):
        converter.register_structure_hook(cls, partial(_scalar, _read_scalar))
    converter.register_structure_hook(bytes, _no_hook)  # cattrs would read 3 as three zero bytes.
    add = converter.register_structure_hook_func
    add(lambda cls: cls is NoneType, lambda value, cls: _require(value, cls, NoneType))
    add(lambda cls: origin_of(cls) in ARRAYS, partial(_array, converter))
    add(lambda cls: origin_of(cls) in OBJECTS, partial(_mapping, converter))
    add(lambda cls: origin_of(cls) is Literal, lambda value, cls: _find(value, cls, get_args(cls)))
    add(_is_mixed_union, partial(_mixed_union, converter))
    add(classes.is_alias, lambda value, cls: converter.structure(value, classes.aliased_type(cls)))
    add(lambda cls: is_from(cls, "numpy", "generic"), partial(_scalar, _read_numpy))
    add(is_pydantic, _pydantic)
    converter.register_structure_hook_factory(
        is_record, lambda cls: _from_object(converter.gen_structure_attrs_fromdict, cls)
    )
    converter.register_structure_hook_factory(
        lambda cls: is_typeddict(origin_of(cls)),
        lambda cls: _from_object(converter.gen_structure_typeddict, cls),
    )
    return converter


_default_converter = make_converter()


def check_converter(converter: object) -> BaseConverter | None:
    if converter is not None and not isinstance(converter, BaseConverter):
        raise TypeError(f"converter must be a cattrs converter, not {type(converter).__name__}")
    return converter


def no_hook_error(cls: Any) -> TypeError:
    return TypeError(f"data cannot be read as {name_of(cls)}; pass a converter= with a hook for it")


def data_as(data: Any, cls: type[T], *, converter: BaseConverter | None = None) -> T:
    """Read a message's data as a type, strictly: the string ``"3"`` is no ``int``."""
    converter = check_converter(converter) or _default_converter
    try:
        return converter.structure(data, cls)
    except Exception as error:
        path, cause = next(_causes(error, ["data"]))
    if isinstance(cause, StructureHandlerNotFoundError):
        raise no_hook_error(cause.type_)
    if isinstance(cause, NameError):  # An annotation that cannot be resolved is no fault of data.
        raise cause
    where = jsontext.spell_path(path)
    if isinstance(cause, _Mismatch):
        raise DataMismatchError(f"{where} {cause}", path=where)
    raise DataMismatchError(f"{where} was refused: {cause!r}", path=where) from cause


def _causes(error: Any, path: list[Any]) -> Iterator[tuple[list[Any], Exception]]:
    """The failures inside an error, each with its path."""
    if isinstance(error, _ItemError):
        yield from _causes(error.__cause__, [*path, *error.args])
    elif isinstance(error, cattrs.ClassValidationError | cattrs.IterableValidationError):
        located, others = error.group_exceptions()
        for inner, note in located:
            is_field = isinstance(note, cattrs.AttributeValidationNote)
            key = note.name if is_field else note.index  # type: ignore[union-attr]
            missing = is_field and isinstance(inner, KeyError)
            yield from _causes(_Mismatch("is missing") if missing else inner, [*path, key])
        for inner in others:
            yield from _causes(inner, path)
    elif is_from(type(error), "pydantic_core", "ValidationError"):
        for each in error.errors():
            yield [*path, *each["loc"]], _Mismatch(f"was refused: {each['msg']}")
    else:
        yield path, error
