"""The JSON schema of the data that ``data_as`` reads as a type.

pydantic describes its own classes. No library describes the others as ``data_as`` reads them:
msgspec, the nearest, refuses a union of dataclasses.
"""

from __future__ import annotations

import dataclasses
import os
import sys
from collections.abc import Callable
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum, Flag
from types import NoneType
from typing import Annotated, Any, Final, Literal, TypeVar, cast, get_args, get_origin
from uuid import UUID

import attrs
from cattrs import BaseConverter
from cattrs.errors import StructureHandlerNotFoundError
from typing_extensions import NotRequired, ReadOnly, Required, get_type_hints, is_typeddict

from cotal_sync._wire import classes, models, structure
from cotal_sync._wire.classes import is_from, is_subclass
from cotal_sync._wire.jsontext import Json
from cotal_sync._wire.unstructure import write_data

_DATE = r"\d{4}-(0[1-9]|1[0-2])-(0[1-9]|[12]\d|3[01])"
_TIME = r"([01]\d|2[0-3]):[0-5]\d(:[0-5]\d(\.\d+)?)?(Z|[+-]\d\d:\d\d)?"
# A validator need not check a ``format``, so each format also gets a pattern.
_PATTERNS = {
    "date-time": f"^{_DATE}[T ]{_TIME}$",
    "date": f"^{_DATE}$",
    "time": f"^{_TIME}$",
    "duration": f"^{structure.DURATION.pattern}$",
    "uuid": "^[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}$",
}
#: A subclass comes before its base.
_SCALARS: dict[type, Json] = {
    NoneType: {"type": "null"},
    bool: {"type": "boolean"},
    int: {"type": "integer"},
    float: {"type": "number"},
    str: {"type": "string"},
    os.PathLike: {"type": "string"},
    Decimal: {"type": ["string", "number"], "pattern": r"^-?\d+(\.\d+)?([eE][+-]?\d+)?$"},
    datetime: {"type": "string", "format": "date-time"},
    date: {"type": "string", "format": "date"},
    time: {"type": "string", "format": "time"},
    timedelta: {"type": "string", "format": "duration"},
    UUID: {"type": "string", "format": "uuid"},
}
_NUMPY_KINDS = {"b": bool, "i": int, "u": int, "f": float, "M": str, "m": timedelta}
#: Annotations that say something about their first argument, and are read as that argument.
_QUALIFIERS = (Annotated, Final, NotRequired, ReadOnly, Required)


def json_schema(cls: Any, converter: BaseConverter | None = None) -> Json:
    """A JSON schema, of draft 2020-12, for the data that ``data_as`` reads as ``cls``.

    It cannot show what only code knows, such as a validator's rule or a day that a month lacks.
    A class that only the converter's own hook reads allows any value.

    Raises:
        TypeError: ``data_as`` cannot read the type.
    """
    writer = _SchemaWriter(converter)
    schema = writer.describe(cls)
    if writer.definitions:
        schema = schema | {"$defs": writer.definitions}
    return cast(Json, _with_patterns(schema))


def _with_patterns(node: Any) -> Any:
    if isinstance(node, list):
        return list(map(_with_patterns, node))
    if not isinstance(node, dict):
        return node
    schema = {key: _with_patterns(item) for key, item in node.items()}
    if schema.get("type") == "string" and schema.get("format") in _PATTERNS:
        schema.setdefault("pattern", _PATTERNS[schema["format"]])
    return schema


class _SchemaWriter:
    """The description of one type, with the definitions that its references point to."""

    def __init__(self, converter: BaseConverter | None) -> None:
        self.definitions: Json = {}
        self._converter = converter
        #: The classes that are being described, each with its name once it has referred to itself.
        self._open: dict[Any, str | None] = {}

    def describe(self, cls: Any) -> Json:
        origin, arguments = classes.origin_of(cls), get_args(cls)
        if cls is Any or isinstance(cls, TypeVar):
            return {}
        if classes.is_pydantic(cls):
            return self._pydantic(cls)
        if get_origin(cls) in _QUALIFIERS:
            return self.describe(arguments[0])
        if hasattr(cls, "__supertype__"):  # A NewType.
            return self.describe(cls.__supertype__)
        if classes.is_alias(cls):
            return self._named(cls, lambda: self.describe(classes.aliased_type(cls)))
        if classes.is_union(cls):
            return {"anyOf": list(map(self.describe, arguments))}
        if origin is Literal or (is_subclass(cls, Enum) and not is_subclass(cls, Flag)):
            return {"enum": write_data(list(arguments or cls), "the type's values", 0, None)}
        if classes.is_record(cls) or is_typeddict(origin):
            return self._named(cls, lambda: self._object(cls))
        return self._collection(cls) or self._scalar(NoneType if cls is None else cls)

    def _collection(self, cls: Any) -> Json | None:
        origin, arguments = classes.origin_of(cls), get_args(cls)
        if is_subclass(origin, tuple) and hasattr(origin, "_fields"):
            return self._named(cls, lambda: self._tuple(list(_field_types(cls).values())))
        if origin is tuple and arguments and arguments[-1] is not Ellipsis:
            return self._tuple(list(arguments))
        if origin in structure.ARRAYS:
            return {"type": "array", "items": self.describe(arguments[0] if arguments else Any)}
        if origin in structure.OBJECTS:
            keys, values = map(self.describe, arguments or (str, Any))
            names = {} if keys == _SCALARS[str] else {"propertyNames": keys}
            return {"type": "object", "additionalProperties": values} | names
        return None

    def _scalar(self, cls: Any) -> Json:
        if is_from(cls, "numpy", "generic"):
            cls = _NUMPY_KINDS.get(sys.modules["numpy"].dtype(cls).kind, str)
        for base, schema in _SCALARS.items():
            if is_subclass(int if is_subclass(cls, Flag) else cls, base):
                return dict(schema)
        try:
            (self._converter or structure.make_converter()).structure(None, cls)
        except StructureHandlerNotFoundError:
            raise structure.no_hook_error(cls) from None
        except Exception:  # There is a hook, which has refused None.
            pass
        return {}

    def _tuple(self, types: list[Any]) -> Json:
        items = list(map(self.describe, types))
        return {"type": "array", "prefixItems": items, "minItems": len(items), "items": False}

    def _object(self, cls: Any) -> Json:
        origin, types = classes.origin_of(cls), _field_types(cls)
        if is_typeddict(origin):
            names = list(types)
            required = [name for name in names if _is_required_key(origin, name, types[name])]
        else:
            fields = classes.init_fields(origin)
            names = [field.name for field in fields]
            required = [field.name for field in fields if not _has_default(field)]
        properties = {name: self.describe(types.get(name, Any)) for name in names}
        schema = {"title": origin.__name__, "type": "object", "properties": properties}
        return schema | {"required": required}

    def _named(self, cls: Any, describe: Callable[[], Json]) -> Json:
        """A class's schema in place, or a reference to it if the class contains itself."""
        if cls in self._open:
            name = self._open[cls] = self._open[cls] or self._reserve(cls)
            return {"$ref": f"#/$defs/{name}"}
        self._open[cls] = None
        schema = describe()
        if own_name := self._open.pop(cls):
            self.definitions[own_name] = schema
            return {"$ref": f"#/$defs/{own_name}"}
        return schema

    def _reserve(self, cls: Any) -> str:
        name = f"{classes.origin_of(cls).__name__}{len(self.definitions) or ''}"
        self.definitions[name] = {}
        return name

    def _pydantic(self, cls: Any) -> Json:
        # Two models may each have a definition of one name, so each model's get a prefix.
        prefix = f"{len(self.definitions)}." if self.definitions else ""
        schema: Json = models.adapter(cls).json_schema(ref_template=f"#/$defs/{prefix}{{model}}")
        self.definitions |= {prefix + name: each for name, each in schema.pop("$defs", {}).items()}
        return schema


def _field_types(cls: Any) -> dict[str, Any]:
    origin = classes.origin_of(cls)
    arguments = dict(zip(getattr(origin, "__parameters__", ()), get_args(cls), strict=False))
    hints = get_type_hints(origin, include_extras=True)
    return {name: classes.substitute(hint, arguments) for name, hint in hints.items()}


def _is_required_key(cls: Any, name: str, hint: Any) -> bool:
    # With postponed annotations, __required_keys__ misses Required and NotRequired.
    if get_origin(hint) in (Required, NotRequired):
        return get_origin(hint) is Required
    return name in cls.__required_keys__


def _has_default(field: Any) -> bool:
    if isinstance(field, dataclasses.Field):
        return not (field.default is field.default_factory is dataclasses.MISSING)
    return field.default is not attrs.NOTHING
