"""pydantic's models and dataclasses, which pydantic itself writes, reads and describes."""

from __future__ import annotations

import contextlib
import math
import sys
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any

from cotal_sync._wire import jsontext
from cotal_sync._wire.jsontext import Json

#: What pydantic writes in place of a secret.
_MASK = "**********"
#: The keys under which one of pydantic's core schemas holds the schema that it wraps.
_WRAPPED = ("schema", "json_schema", "strict_schema")


@lru_cache(maxsize=1024)
def adapter(cls: Any) -> Any:
    return sys.modules["pydantic"].TypeAdapter(cls)


def json_schema(cls: Any, ref_template: str) -> Json:
    """pydantic's schema, in which a decimal is marked as one."""
    own = adapter(cls)  # This imports pydantic's module for schemas.
    base: Any = sys.modules["pydantic.json_schema"].GenerateJsonSchema

    class Generator(base):  # type: ignore[misc]
        def decimal_schema(self, schema: Any) -> Any:
            return super().decimal_schema(schema) | {"format": "decimal"}

    return dict(own.json_schema(ref_template=ref_template, schema_generator=Generator))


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
    own = adapter(cls)
    schema = own.core_schema
    definitions = {each["ref"]: each for each in schema.get("definitions", ())}
    # Only when it reads JSON text does pydantic's strict mode take a string for a date.
    return own.validate_json(jsontext.dump(_rekey(data, schema, definitions)), strict=strict)


def _rekey(data: Any, schema: Any, definitions: dict[str, Any]) -> Any:
    """The data, with each field moved from the key that is written to the key that is read.

    pydantic writes a field under its serialization alias and looks for it under its validation
    alias. Where the two differ, the field would silently come back as its default. So for
    ``dry_run: bool = Field(False, serialization_alias="dryRun")``, this turns ``{"dryRun": true}``
    into ``{"dry_run": true}``. ``schema`` is the pydantic core schema that will read the data.
    """
    if not isinstance(data, dict | list):
        return data
    if "schema_ref" in schema:
        return _rekey(data, definitions[schema["schema_ref"]], definitions)
    if "choices" in schema:
        return _rekey_union(data, schema["choices"], definitions)
    if isinstance(data, dict) and "fields" in schema and "schema" not in schema:
        return _rekey_fields(data, schema["fields"], definitions)
    if isinstance(data, dict) and (values := schema.get("values_schema")):
        return {key: _rekey(item, values, definitions) for key, item in data.items()}
    if isinstance(data, list) and (items := schema.get("items_schema")):
        items = items if isinstance(items, list) else [items]  # A tuple has a schema for each item.
        last = len(items) - 1
        return [_rekey(item, items[min(n, last)], definitions) for n, item in enumerate(data)]
    wrapped = [schema[key] for key in _WRAPPED if key in schema] or schema.get("steps")
    return _rekey(data, wrapped[0], definitions) if wrapped else data


def _rekey_fields(data: Json, fields: Any, definitions: dict[str, Any]) -> Json:
    if isinstance(fields, list):  # A dataclass lists its fields, and a model has a dict of them.
        fields = {field["name"]: field for field in fields}
    result = dict(data)
    moved = []
    for name, field in fields.items():
        written, read = field.get("serialization_alias", name), field.get("validation_alias", name)
        # A validation alias is a key, a path of keys, or a list of such paths to choose from.
        path = [read] if isinstance(read, str) else read[0] if isinstance(read[0], list) else read
        # A field called city with the path ["city", "name"] may be at that path already.
        is_in_place = path[1:] and path[0] == written and isinstance(data.get(written), dict | list)
        if written in result and not is_in_place:
            moved.append((path, _rekey(result.pop(written), field["schema"], definitions)))
    for path, value in moved:
        result = _with_value(result, path, value)
    return result


def _with_value(container: Any, path: list[Any], value: Any) -> Any:
    """A container with a value at a path of keys and indexes, which is made if it is not there."""
    if not path:
        return value
    key, *rest = path
    if isinstance(key, str):
        members = container if isinstance(container, dict) else {}
        return members | {key: _with_value(members.get(key), rest, value)}
    items = list(container) if isinstance(container, list) else []
    items += [None] * (max(key + 1, -key) - len(items))
    items[key] = _with_value(items[key], rest, value)
    return items


def _rekey_union(data: Any, choices: Any, definitions: dict[str, Any]) -> Any:
    """The data as rekeyed for the member that would write it, if there is such a member."""
    core = sys.modules["pydantic_core"]
    for choice in choices.values() if isinstance(choices, dict) else choices:
        member = choice[0] if isinstance(choice, tuple) else choice  # (schema, label)
        if (rekeyed := _rekey(data, member, definitions)) == data:
            continue
        whole = core.core_schema.definitions_schema(member, list(definitions.values()))
        with contextlib.suppress(core.ValidationError):
            value = core.SchemaValidator(whole).validate_json(jsontext.dump(rekeyed))
            dump = core.SchemaSerializer(whole).to_python
            if dump(value, mode="json", by_alias=True, round_trip=True, exclude_unset=True) == data:
                return rekeyed
    return data
