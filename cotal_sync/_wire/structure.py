"""From a peer's ``data`` to the type that the application asks for, with no coercion.

Errors name the path and the kind of value, and never quote the value: they end up in logs.
"""

from __future__ import annotations

import contextlib
import re
import sys
from collections import abc, deque
from collections.abc import Callable, Iterable, Iterator
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from functools import cache, partial
from types import NoneType, UnionType
from typing import Any, Literal, TypeVar, Union, get_args, get_origin
from uuid import UUID

import cattrs
from cattrs.errors import StructureHandlerNotFoundError
from typing_extensions import is_typeddict

from cotal_sync._wire import jsontext
from cotal_sync._wire.unstructure import is_from, is_record, is_subclass, to_json
from cotal_sync.errors import DataMismatchError

T = TypeVar("T")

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
_ARRAYS: dict[Any, Any] = {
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
_OBJECTS = (dict, abc.Mapping, abc.MutableMapping)
_FRACTION = re.compile(r"(?<=:\d\d\.)\d+")
_DURATION = re.compile(
    r"(-?)P(?=.)(?:(\d+)D)?(?:T(?=.)(?:(\d+)H)?(?:(\d+)M)?(?:(\d+)(?:\.(\d{1,9}))?S)?)?", re.ASCII
)


class _Mismatch(ValueError):
    """A value that does not fit. Its text goes after the value's path."""


class _ItemError(ValueError):
    """A failure in one item of an array or an object."""

    def __init__(self, key: str | int, cause: Exception) -> None:
        super().__init__(key, cause)
        self.key = key
        self.cause = cause


def _name(cls: Any) -> str:
    return cls.__name__ if is_subclass(cls, object) else str(cls).replace("typing.", "")


def _mismatch(value: Any, cls: Any) -> _Mismatch:
    kind = _KINDS.get(type(value), f"a {type(value).__name__}")
    return _Mismatch(f"is {kind}, which is no valid {_name(cls)}")


def _require(value: Any, cls: Any, *kinds: type) -> None:
    if type(value) not in kinds:
        raise _mismatch(value, cls)


def _scalar(value: Any, cls: Any) -> Any:
    """The hook of every class that one JSON scalar stands for, and of its subclasses."""
    try:
        return _read_scalar(value, cls)
    except (ValueError, ArithmeticError):
        raise _mismatch(value, cls) from None


def _read_scalar(value: Any, cls: Any) -> Any:
    if issubclass(cls, Enum):
        return _read_member(value, cls)
    if issubclass(cls, date | time):
        return _read_time(value, cls)
    if issubclass(cls, timedelta):
        return _read_duration(value, cls)
    if issubclass(cls, Decimal):
        _require(value, cls, str, int, float)
        return cls(str(value))
    if issubclass(cls, bool):
        _require(value, cls, bool)
    elif issubclass(cls, int):
        # JSON has one kind of number, and a DataFrame's integers are floats beside a missing one.
        _require(value, cls, int, float)
        if value != int(value):
            raise _mismatch(value, cls)
    elif issubclass(cls, float):
        _require(value, cls, int, float)
    else:
        _require(value, cls, str)
    return cls(value)


def _read_member(value: Any, cls: Any) -> Any:
    member = None
    with contextlib.suppress(ValueError, TypeError):
        member = cls(value)
    # A member's value, such as a tuple or a date, may have changed its form on the way.
    return _find(value, cls, cls if member is None else [member])


def _find(value: Any, cls: Any, candidates: Iterable[Any]) -> Any:
    """The candidate that is sent as this value. In Python, though not in JSON, True equals 1."""
    for candidate in candidates:
        written = to_json(candidate, "value", 0, None)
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
        text = text.removesuffix("T00:00:00")  # A DataFrame keeps a date as a midnight.
    return cls.fromisoformat(text)


def _read_nanoseconds(value: Any, cls: Any) -> int:
    found = _DURATION.fullmatch(value) if type(value) is str else None
    if found is None:
        raise _mismatch(value, cls)
    sign, days, hours, minutes, seconds, fraction = found.groups("0")
    whole = ((int(days) * 24 + int(hours)) * 60 + int(minutes)) * 60 + int(seconds)
    nanoseconds = whole * 10**9 + int(fraction.ljust(9, "0"))
    return -nanoseconds if sign else nanoseconds


def _read_duration(value: Any, cls: Any) -> Any:
    nanoseconds = _read_nanoseconds(value, cls)
    if is_from(cls, "pandas", "Timedelta"):
        return cls(nanoseconds)
    return cls(microseconds=nanoseconds // 1000)


def _numpy_scalar(value: Any, cls: Any) -> Any:
    numpy = sys.modules["numpy"]
    try:
        if cls is numpy.timedelta64:
            nanoseconds = _read_nanoseconds(value, cls)
            return cls(nanoseconds, "ns") if nanoseconds % 1000 else cls(nanoseconds // 1000, "us")
        if cls is numpy.datetime64:
            if type(value) is not str or not value[:1].isdigit():
                raise _mismatch(value, cls)
            return cls(value)
        plain = {"b": bool, "i": int, "u": int, "f": float}.get(numpy.dtype(cls).kind, str)
        with numpy.errstate(over="raise"):
            return cls(_read_scalar(value, plain))
    except (ValueError, ArithmeticError):
        raise _mismatch(value, cls) from None


def _pydantic_model(value: Any, cls: Any) -> Any:
    # Only when it reads JSON text does pydantic's strict mode take a string for a date.
    return cls.model_validate_json(jsontext.dump(value), strict=True)


def _no_hook(value: Any, cls: Any) -> Any:
    raise StructureHandlerNotFoundError(f"there is no hook for {cls}", cls)


def _null(value: Any, cls: Any) -> None:
    _require(value, cls, NoneType)


def _literal(value: Any, cls: Any) -> Any:
    return _find(value, cls, get_args(cls))


def _origin(cls: Any) -> Any:
    return get_origin(cls) or cls


def _item(converter: cattrs.Converter, key: str | int, value: Any, cls: Any) -> Any:
    try:
        return converter.structure(value, cls)
    except Exception as error:
        raise _ItemError(key, error) from None


def _array(converter: cattrs.Converter, value: Any, cls: Any) -> Any:
    _require(value, cls, list)
    build = _ARRAYS[_origin(cls)]
    types = get_args(cls)
    if build is not tuple or not types or types[-1] is Ellipsis:
        types = (types[:1] or (Any,)) * len(value)
    if len(types) != len(value):
        raise _Mismatch(f"has {len(value)} items, and a {_name(cls)} has {len(types)}")
    return build(_item(converter, n, item, types[n]) for n, item in enumerate(value))


def _mapping(converter: cattrs.Converter, value: Any, cls: Any) -> Any:
    _require(value, cls, dict)
    key_type, item_type = get_args(cls) or (Any, Any)
    return {
        _item(converter, key, key, key_type): _item(converter, key, item, item_type)
        for key, item in value.items()
    }


def _from_object(make_hook: Callable[[Any], Any], cls: Any) -> Callable[[Any, Any], Any]:
    hook = make_hook(cls)

    def checked(value: Any, _: Any) -> Any:
        _require(value, cls, dict)
        return hook(value, cls)

    return checked


def _is_mixed_union(cls: Any) -> bool:
    """Whether this is a union that cattrs cannot read: neither an optional nor all of records."""
    if get_origin(cls) not in (Union, UnionType):
        return False
    members = [member for member in get_args(cls) if member is not NoneType]
    return len(members) > 1 and not all(is_record(_origin(member)) for member in members)


def _mixed_union(converter: cattrs.Converter, value: Any, cls: Any) -> Any:
    if type(value) in get_args(cls):
        return value
    records = tuple(member for member in get_args(cls) if is_record(_origin(member)))
    members = [member for member in get_args(cls) if member not in records]
    if records:
        members.insert(0, Union[records])  # noqa: UP007
    if date in members and datetime in members and type(value) is str:
        members.remove(date if "T" in value else datetime)  # Each can read the other's text.
    for member in members:
        with contextlib.suppress(ValueError, cattrs.BaseValidationError):
            return converter.structure(value, member)
    raise _mismatch(value, cls)


def new_converter() -> cattrs.Converter:
    converter = cattrs.Converter()
    for cls in (str, int, float, Enum, date, time, timedelta, Decimal, UUID):
        converter.register_structure_hook(cls, _scalar)
    converter.register_structure_hook(bytes, _no_hook)  # cattrs would read 3 as three zero bytes.
    add = converter.register_structure_hook_func
    add(lambda cls: cls is NoneType, _null)
    add(lambda cls: _origin(cls) in _ARRAYS, partial(_array, converter))
    add(lambda cls: _origin(cls) in _OBJECTS, partial(_mapping, converter))
    add(lambda cls: _origin(cls) is Literal, _literal)
    add(_is_mixed_union, partial(_mixed_union, converter))
    add(lambda cls: is_from(cls, "numpy", "generic"), _numpy_scalar)
    add(lambda cls: is_from(cls, "pydantic", "BaseModel"), _pydantic_model)
    converter.register_structure_hook_factory(
        lambda cls: is_record(_origin(cls)),
        lambda cls: _from_object(converter.gen_structure_attrs_fromdict, cls),
    )
    converter.register_structure_hook_factory(
        lambda cls: is_typeddict(_origin(cls)),
        lambda cls: _from_object(converter.gen_structure_typeddict, cls),
    )
    return converter


_default_converter = cache(new_converter)


def from_json(data: Any, cls: type[T], converter: cattrs.BaseConverter | None) -> T:
    try:
        return (converter or _default_converter()).structure(data, cls)
    except Exception as error:
        path, cause = next(_causes(error, ["data"]))
    if isinstance(cause, StructureHandlerNotFoundError):
        raise TypeError(
            f"data cannot be read as {_name(cause.type_)}; pass a converter= with a hook for it"
        )
    if isinstance(cause, NameError):  # An annotation that cannot be resolved is no fault of data.
        raise cause
    where = jsontext.spell_path(path)
    if isinstance(cause, _Mismatch):
        raise DataMismatchError(f"{where} {cause}", path=where)
    raise DataMismatchError(f"{where} was refused: {cause!r}", path=where) from cause


def _causes(error: Any, path: list[Any]) -> Iterator[tuple[list[Any], Exception]]:
    """The failures inside an error, each with its path."""
    if isinstance(error, _ItemError):
        yield from _causes(error.cause, [*path, error.key])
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
