"""The JSON schema of the data that ``data_as`` reads as a type, and the JSON in a peer's text.

pydantic describes its own classes. No library describes the others as ``data_as`` reads them:
msgspec, the nearest, refuses a union of dataclasses.
"""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
import re
from collections import deque
from collections.abc import Callable, Iterator
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum, Flag
from types import NoneType
from typing import Annotated, Any, Final, Literal, TypeVar, cast, get_args, get_origin
from uuid import UUID

import attrs
from cattrs import BaseConverter
from cattrs.errors import StructureHandlerNotFoundError
from jsonschema import Draft202012Validator, ValidationError, validators
from typing_extensions import NotRequired, ReadOnly, Required, get_type_hints, is_typeddict

from cotal_sync._wire import classes, jsontext, models, structure
from cotal_sync._wire.classes import is_from, is_subclass
from cotal_sync._wire.jsontext import Json
from cotal_sync._wire.unstructure import write_data
from cotal_sync.errors import BadMessageError, DataMismatchError

_CODE_FENCE = re.compile(r"```[A-Za-z]{0,16}(.*)```", re.DOTALL)
_NUMBER = r"-?\d+(\.\d+)?([eE][+-]?\d+)?"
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
    Decimal: {"type": ["string", "number"], "format": "decimal", "pattern": f"^{_NUMBER}$"},
    datetime: {"type": "string", "format": "date-time"},
    date: {"type": "string", "format": "date"},
    time: {"type": "string", "format": "time"},
    timedelta: {"type": "string", "format": "duration"},
    UUID: {"type": "string", "format": "uuid"},
}
#: Annotations that say something about their first argument, and are read as that argument.
_QUALIFIERS = (Annotated, Final, NotRequired, ReadOnly, Required)


def json_schema(cls: Any, converter: BaseConverter | None = None) -> Json:
    """A JSON schema, of draft 2020-12, for the data that ``data_as`` reads as ``cls``.

    It cannot show what only code knows, such as a validator's rule or a day that a month lacks.
    A class that only the converter's own hook reads allows any value.

    Raises:
        TypeError: ``data_as`` cannot read the type.
    """
    if isinstance(cls, str):
        raise TypeError(f"returns must be a type, such as int or a dataclass, not the text {cls!r}")
    writer = _SchemaWriter(converter)
    schema = writer.describe(cls)
    if writer.definitions:
        schema = schema | {"$defs": writer.definitions}
    return cast(Json, _with_patterns(schema))


def json_in(text: str, schema: Json) -> Any:
    """The value that an answer's text holds, for its schema. Raises DataMismatchError.

    That is the JSON which the text is, or has in a code fence. Failing that it is the text itself,
    if the schema takes such a string, since a model seldom quotes a one-word answer.
    """
    validator = Validator(schema)
    fits_as_text = bool(schema and text.strip()) and validator.is_valid(text.strip())
    fenced = _CODE_FENCE.search(text)
    for candidate in (text, fenced[1]) if fenced else (text,):
        with contextlib.suppress(BadMessageError, ArithmeticError, RecursionError):
            value = jsontext.load(jsontext.to_bytes(candidate))
            if b'"format":"decimal"' in jsontext.dump(schema):
                value = _parse_with_decimals(candidate, validator)
            if not fits_as_text or validator.is_valid(value):
                return value
    if fits_as_text:
        return text.strip()
    raise DataMismatchError("the answer is not JSON", path="data")


class _Number(float):
    """A parsed JSON number, with its text and the value that it is to be read as."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.value: float | str = float(text)


def _keep_digits(validator: Any, format: str, instance: Any, schema: Json) -> None:
    """jsonschema's check of ``format``, which refuses nothing and only notes the long decimals."""
    is_decimal = format == "decimal" and isinstance(instance, _Number)
    if is_decimal and Decimal(instance.text) != Decimal(repr(instance)):
        instance.value = instance.text


def _check_pattern(*arguments: Any) -> Iterator[ValidationError]:
    """Skip a pattern that ``re`` cannot compile, since pydantic has a dialect of its own."""
    with contextlib.suppress(re.error):
        yield from Draft202012Validator.VALIDATORS["pattern"](*arguments)


Validator = validators.extend(  # type: ignore[no-untyped-call]
    Draft202012Validator, {"format": _keep_digits, "pattern": _check_pattern}
)


def _parse_with_decimals(text: str, validator: Any) -> Any:
    """JSON in which each decimal that a float would round is a string, as a ``Decimal`` is sent.

    It is parsed twice: for the validator to find those decimals, and to put their text in place.
    """
    numbers: deque[_Number] = deque()

    def note_number(text: str) -> _Number:
        numbers.append(_Number(text))
        return numbers[-1]

    list(validator.iter_errors(json.loads(text, parse_float=note_number)))
    return json.loads(text, parse_float=lambda _: numbers.popleft().value)


def _with_patterns(node: Any) -> Any:
    if isinstance(node, list):
        return list(map(_with_patterns, node))
    if not isinstance(node, dict):
        return node
    schema = {key: _with_patterns(item) for key, item in node.items()}
    if schema.get("type") == "string" and str(schema.get("format")) in _PATTERNS:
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
            if keys.get("type") in ("integer", "number", "boolean"):
                name = classes.name_of(cls)
                raise TypeError(f"data cannot be read as {name}, since JSON's keys are strings")
            names = {} if keys == _SCALARS[str] else {"propertyNames": keys}
            return {"type": "object", "additionalProperties": values} | names
        return None

    def _scalar(self, cls: Any) -> Json:
        if is_from(cls, "numpy", "generic"):
            cls = classes.python_counterpart(cls)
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
        # Two models may have definitions of the same name, so each model's names get a prefix.
        prefix = f"{len(self.definitions)}." if self.definitions else ""
        schema = models.json_schema(cls, f"#/$defs/{prefix}{{model}}")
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
