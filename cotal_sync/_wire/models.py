"""pydantic's models and dataclasses, which pydantic itself writes, reads and describes."""

from __future__ import annotations

import math
import sys
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any

from cotal_sync._wire import jsontext

#: What pydantic writes in place of a secret.
_MASK = "**********"
_FIELD_SCHEMAS = ("model-field", "dataclass-field", "typed-dict-field")


@lru_cache(maxsize=1024)
def adapter(cls: Any) -> Any:
    return sys.modules["pydantic"].TypeAdapter(cls)


def write(model: Any, cls: Any = None, *, check: bool = True) -> Any:
    """A model's JSON, by alias. With ``check``, it is refused if pydantic blanked out a value."""
    cls = cls or type(model)
    dump = adapter(cls).dump_python
    written = dump(model, mode="json", by_alias=True, round_trip=True)
    if check:
        _check_nothing_blanked(dump(model, by_alias=True, round_trip=True), written, ["its field "])
    return written


def _check_nothing_blanked(value: Any, written: Any, path: list[Any]) -> None:
    if isinstance(value, Mapping) and isinstance(written, dict):
        for item, (key, written_item) in zip(value.values(), written.items(), strict=False):
            _check_nothing_blanked(item, written_item, [*path, key])
    elif isinstance(value, Iterable) and isinstance(written, list):
        for n, (item, written_item) in enumerate(zip(value, written, strict=False)):
            _check_nothing_blanked(item, written_item, [*path, n])
    elif written == _MASK and hasattr(value, "get_secret_value"):
        raise ValueError(
            f"{jsontext.spell_path(path)} is a secret, which pydantic writes as asterisks; "
            "exclude it, or give it a field_serializer that calls get_secret_value()"
        )
    elif written is None and isinstance(value, float) and not math.isfinite(value):
        raise ValueError(f"{jsontext.spell_path(path)} is {value}, which JSON cannot carry")


def read(data: Any, cls: Any, *, strict: bool) -> Any:
    # Only when it reads JSON text does pydantic's strict mode take a string for a date.
    return _validator(cls).validate_json(jsontext.dump(data), strict=strict)


@lru_cache(maxsize=1024)
def _validator(cls: Any) -> Any:
    """pydantic's validator for a class, which also takes each field by the key that is written.

    pydantic writes a field under its serialization alias and looks for it under its validation
    alias. Where the two differ, the field would silently come back as its default.
    """
    own = adapter(cls)
    original = dict(own.core_schema)  # With defer_build, this is a mapping that builds when read.
    schema = _with_written_keys(original)
    if schema == original:
        return own
    # From 2.11, pydantic-core reuses each class's own validator and ignores the schema, and only
    # from 2.13 can that be turned off.
    build = sys.modules["pydantic_core"].SchemaValidator
    version = tuple(map(int, sys.modules["pydantic"].VERSION.split(".")[:2]))
    if version < (2, 11):
        return build(schema)
    if version < (2, 13):
        raise TypeError("to read a field whose two aliases differ, upgrade pydantic to 2.13")
    return build(schema, _use_prebuilt=False)


def _with_written_keys(node: Any, name: Any = None) -> Any:
    """A copy of a core schema, in which each field is first looked for under its written key."""
    if type(node) in (list, tuple):
        return type(node)(map(_with_written_keys, node))
    if type(node) is not dict:
        return node
    is_default = node.get("type") == "default"  # Its "default" is a user's value, and no schema.
    copy = {
        key: item if is_default and key == "default" else _with_written_keys(item, key)
        for key, item in node.items()
    }
    if node.get("type") in _FIELD_SCHEMAS:
        name = node.get("name", name)
        written, read = node.get("serialization_alias", name), node.get("validation_alias", name)
        if written != read:
            # An alias is a key, a path of keys, or a list of such paths to choose from.
            paths = [[read]] if type(read) is str else read if type(read[0]) is list else [read]
            copy["validation_alias"] = [[written], *paths]
    return copy
