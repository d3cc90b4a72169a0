"""JSON as JavaScript reads and writes it, within a limit on nesting."""

from __future__ import annotations

import json
import marshal
import math
import re
from itertools import accumulate
from typing import Any, TypeVar, cast

import msgspec

from cotal_sync._wire.names import quoted
from cotal_sync.errors import BadMessageError

#: Levels of arrays and objects in one message or record, the outermost included.
MAX_DEPTH = 100

Json = dict[str, Any]
T = TypeVar("T")

_NOT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))
_STEP = dict(zip(b"[{]}", (1, 1, -1, -1), strict=True))


def _refuse_constant(literal: str) -> None:
    raise ValueError(f"{literal} is not JSON")


_parse_quickly = msgspec.json.Decoder().decode
_parse = json.JSONDecoder(parse_constant=_refuse_constant).decode
to_text = json.JSONEncoder(ensure_ascii=False, allow_nan=False, separators=(",", ":")).encode
#: ``to_text`` for a string, with no Python in between.
string_to_text = json.encoder.encode_basestring
_to_lax_text = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode
_STRING_OR_INFINITY = re.compile(r'("[^"\\]*(?:\\.[^"\\]*)*")|Infinity')


def to_bytes(text: str) -> bytes:
    # A lone surrogate becomes its JSON escape, just as JSON.stringify writes it.
    return text.encode("utf-8", "backslashreplace")


def dump(value: Any) -> bytes:
    """The bytes of a value that ``check`` has passed, or that ``load`` gave."""
    try:
        text = to_text(value)
    except ValueError:
        # A peer's number past a double is read as an infinity, which JSON has no word for.
        text = _STRING_OR_INFINITY.sub(lambda found: found[1] or "1e999", _to_lax_text(value))
    return to_bytes(text)


def clone(value: T) -> T:
    """A deep copy of parsed JSON, several times as quick as ``copy.deepcopy``."""
    return cast(T, marshal.loads(marshal.dumps(cast(Any, value))))


def load(body: bytes) -> Any:
    """Parse a peer's bytes, or raise BadMessageError."""
    if body.count(b"{") + body.count(b"[") > MAX_DEPTH and _too_deep(body):
        raise BadMessageError(f"the body nests over {MAX_DEPTH} levels", reason="malformed-json")
    try:
        return _parse_quickly(body)
    except (msgspec.DecodeError, ValueError):
        pass
    # msgspec also refuses lone surrogates and numbers past a double, which JavaScript reads.
    try:
        return _parse(body.decode())
    except ValueError:
        raise BadMessageError("the body is not UTF-8 JSON", reason="malformed-json") from None


def load_object(body: bytes) -> Json:
    value = load(body)
    if type(value) is not dict:
        raise BadMessageError("the body is not a JSON object", reason="malformed-json")
    return value


def _too_deep(body: bytes) -> bool:
    """Measured before parsing, since the parser recurses on the C stack."""
    unescaped = body.replace(b"\\\\", b"").replace(b'\\"', b"")
    brackets = b"".join(unescaped.split(b'"')[::2]).translate(None, _NOT_BRACKETS)
    return any(depth > MAX_DEPTH for depth in accumulate(map(_STEP.__getitem__, brackets)))


def is_number(value: object) -> bool:
    """A finite number. ``bool`` is none, and neither is an integer too large for a double."""
    return (type(value) is int or type(value) is float) and -1.79e308 < value < 1.79e308


def is_count(value: object) -> bool:
    return is_number(value) and value >= 0 and value == int(value)  # type: ignore


def check(value: object, path: str, depth: int) -> None:
    """Refuse what JSON cannot carry unchanged, naming its path. ``depth`` levels enclose it."""
    _check(value, [path], set(), depth)


def _check(value: object, path: list[Any], parents: set[int], depth: int) -> None:
    if value is None or isinstance(value, (str, int)):
        return
    if isinstance(value, float):
        if not math.isfinite(value):
            raise not_finite(value, path)
        return
    if not isinstance(value, (dict, list, tuple)):
        raise TypeError(f"{spell_path(path)} is a {type_name(value)}, which is not JSON")
    if id(value) in parents or depth >= MAX_DEPTH:
        raise bad_nesting(path, cycle=id(value) in parents)
    parents.add(id(value))
    is_object = isinstance(value, dict)
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        if is_object and not isinstance(key, str):
            raise bad_key(key, path)
        path.append(key)
        _check(item, path, parents, depth + 1)
        path.pop()
    parents.remove(id(value))


def not_finite(value: float, path: list[Any]) -> ValueError:
    return ValueError(
        f"{spell_path(path)} is {value}, which JSON cannot carry; send None or a string for "
        f"such a {type_name(value)}"
    )


def bad_nesting(path: list[Any], *, cycle: bool) -> ValueError:
    if cycle:
        return ValueError(f"{spell_path(path)} contains itself")
    return ValueError(f"{spell_path(path[:4])}... nests past the limit of {MAX_DEPTH} levels")


def bad_key(key: object, path: list[Any]) -> TypeError:
    return TypeError(
        f"{spell_path(path)} has the key {quoted(key)}; JSON keys are strings, so convert each "
        f"{type_name(key)} with str(), or send a list"
    )


def type_name(value: object) -> str:
    """With its module, since numpy calls its own boolean ``bool`` too."""
    cls = type(value)
    return f"{cls.__module__}.{cls.__qualname__}".removeprefix("builtins.")


def spell_path(path: list[Any]) -> str:
    return str(path[0]) + "".join(f"[{quoted(key)}]" for key in path[1:])
