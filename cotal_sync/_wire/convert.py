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

from cotal_sync._wire.classes import origin_of
from cotal_sync._wire.jsontext import is_count, is_number

T = TypeVar("T")
_Hook = Callable[[Any, Any], Any]

_converter = cattrs.Converter(detailed_validation=False)


def _strict(accepts: Callable[[Any], bool], convert: _Hook | None = None) -> _Hook:
    def hook(value: Any, cls: Any) -> Any:
        if not accepts(value):
            raise TypeError(f"a {type(value).__name__} where {cls} belongs")
        return convert(value, cls) if convert else value

    return hook


def _generic_hook(cls: Any) -> _Hook:
    """The hook for a ``Literal``, a ``tuple[X, ...]`` or a ``dict[str, X]``."""
    origin, arguments = get_origin(cls), get_args(cls)
    if origin is Literal:
        return _strict(lambda value: value in arguments)

    def read_items(items: Any, _: Any) -> Any:
        if origin is tuple:
            return tuple(_converter.structure(item, arguments[0]) for item in items)
        return {key: _converter.structure(item, arguments[1]) for key, item in items.items()}

    return _strict(lambda value: type(value) is (list if origin is tuple else dict), read_items)


_converter.register_structure_hook(str, _strict(lambda value: type(value) is str))
_converter.register_structure_hook(bool, _strict(lambda value: type(value) is bool))
_converter.register_structure_hook(float, _strict(is_number))
_converter.register_structure_hook(int, _strict(is_count, lambda value, _: int(value)))
_converter.register_structure_hook_factory(
    lambda cls: origin_of(cls) in (Literal, tuple, dict), _generic_hook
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
