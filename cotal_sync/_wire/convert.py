"""From Cotal's own records, such as envelopes and presence rows, to this library's values.

Nothing is coerced. An optional field that a peer has filled in badly reads as absent.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, partial
from typing import Any, Literal, TypeVar, get_args, get_origin

import attrs
import cattrs
from cattrs.gen import make_dict_structure_fn, override

from cotal_sync._wire.jsontext import Json, is_count, is_number

T = TypeVar("T")
_Hook = Callable[[Any, Any], Any]

_converter = cattrs.Converter(detailed_validation=False)


def _strict(accepts: Callable[[Any], bool], convert: _Hook) -> _Hook:
    def hook(value: Any, cls: Any) -> Any:
        if not accepts(value):
            raise TypeError(f"a {type(value).__name__} where {cls} belongs")
        return convert(value, cls)

    return hook


def _is_generic(origin: object) -> Callable[[Any], bool]:
    return lambda cls: get_origin(cls) is origin


def _items(value: list[Any], cls: Any) -> tuple[Any, ...]:
    return tuple(_converter.structure(item, cls.__args__[0]) for item in value)


def _entries(value: Json, cls: Any) -> Json:
    return {key: _converter.structure(item, cls.__args__[1]) for key, item in value.items()}


def _exactly(value: Any, cls: Any) -> Any:
    if type(value) is not cls:
        raise TypeError(f"a {type(value).__name__} where {cls} belongs")
    return value


def _number(value: Any, cls: Any) -> Any:
    if not is_number(value):
        raise TypeError(f"a {type(value).__name__} where a finite number belongs")
    return value


def _one_of(value: Any, cls: Any) -> Any:
    if value not in cls.__args__:
        raise TypeError(f"a value that is not one of {cls.__args__}")
    return value


_converter.register_structure_hook_func(_is_generic(Literal), _one_of)
_converter.register_structure_hook(str, _exactly)
_converter.register_structure_hook(bool, _exactly)
_converter.register_structure_hook(float, _number)
_converter.register_structure_hook(int, _strict(is_count, lambda value, _: int(value)))
_converter.register_structure_hook_func(
    _is_generic(tuple), _strict(lambda value: type(value) is list, _items)
)
_converter.register_structure_hook_func(
    _is_generic(dict), _strict(lambda value: type(value) is dict, _entries)
)


def _optional(field: attrs.Attribute[Any]) -> _Hook:
    default = field.default
    cls = field.type
    # A roster read converts many thousands of texts and timestamps, so those skip cattrs.
    if cls in (str, str | None):
        return lambda value, _: value if type(value) is str else default
    if cls in (float, float | None):
        return lambda value, _: value if is_number(value) else default
    if type(None) in get_args(cls):
        cls = get_args(cls)[0]
    strict = _converter.get_structure_hook(cls)

    def hook(value: Any, _: Any) -> Any:
        try:
            return strict(value, cls)
        except (TypeError, KeyError):
            return default

    return hook


def camel_case(name: str) -> str:
    first, *rest = name.split("_")
    return first + "".join(word.title() for word in rest)


def reader(cls: type[T]) -> Callable[[Any], T]:
    """Make the function that converts a wire object, raising TypeError or KeyError if it can't.

    A field's metadata may give its ``wire`` name (else camelCase) and its own ``read`` function.
    """
    # Generating the code at import would cost a millisecond for each class.
    structure = cache(partial(_generate, cls))

    def read_object(value: Any, _: Any = None) -> T:
        if type(value) is not dict:
            raise TypeError(f"a {type(value).__name__} where an object belongs")
        return structure()(value, cls)

    _converter.register_structure_hook(cls, read_object)
    return read_object


def _generate(cls: type[T]) -> Callable[[Any, Any], T]:
    overrides: dict[str, Any] = {}
    for field in attrs.fields(attrs.resolve_types(cls)):  # type: ignore[type-var, arg-type, unused-ignore]
        hook = None if field.default is attrs.NOTHING else _optional(field)
        if read := field.metadata.get("read"):
            hook = lambda value, _, read=read: read(value)  # noqa: E731
        wire_name = field.metadata.get("wire", camel_case(field.name))
        overrides[field.name] = override(rename=wire_name, struct_hook=hook)
    return make_dict_structure_fn(cls, _converter, **overrides)
