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
from cotal_sync.errors import BadMessageError, MessageTooLargeError

#: Levels of arrays and objects in one message or record, the outermost included.
MAX_DEPTH = 100
#: The highest ``max_payload`` that NATS documents for a server.
_LARGEST_PAYLOAD = 64 * 2**20

Json = dict[str, Any]
T = TypeVar("T")

_NOT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))
_STEP = dict(zip(b"[{]}", (1, 1, -1, -1), strict=True))


def _refuse_constant(literal: str) -> None:
    raise ValueError(f"{literal} is not JSON")


_parse_quickly = msgspec.json.Decoder().decode
_parse = json.JSONDecoder(parse_constant=_refuse_constant).decode
to_text = json.JSONEncoder(ensure_ascii=False, allow_nan=False, separators=(",", ":")).encode
#: A quicker ``to_text`` for a string: the C function that the encoder would call.
string_to_text = json.encoder.encode_basestring
_to_lax_text = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode
_STRING_OR_INFINITY = re.compile(r'("[^"\\]*(?:\\.[^"\\]*)*")|Infinity')


def to_bytes(text: str) -> bytes:
    # A lone surrogate becomes its JSON escape, just as JSON.stringify writes it.
    return text.encode("utf-8", "backslashreplace")


def dump(value: Any) -> bytes:
    """The bytes of a value that ``check`` has passed, or that ``load`` gave."""
    try:
        return to_bytes(to_text(value))
    except ValueError:
        return to_bytes(respell_infinities(_to_lax_text(value)))


def respell_infinities(text: str) -> str:
    """Make valid JSON of what ``json.dumps`` wrote for a peer's value.

    A number too large for a double, such as ``1e999``, is parsed as an infinity. Python writes
    that as ``Infinity``, which is not JSON.
    """
    return _STRING_OR_INFINITY.sub(lambda found: found[1] or "1e999", text)


def clone(value: T) -> T:
    """A deep copy of parsed JSON, several times as quick as ``copy.deepcopy``."""
    return cast(T, marshal.loads(marshal.dumps(cast(Any, value))))


def load(body: bytes) -> Any:
    """Parse a peer's bytes, or raise BadMessageError."""
    # replace() finds a byte with memchr(), and so is several times as quick as count().
    brackets = len(body) - len(body.replace(b"{", b"").replace(b"[", b""))
    if brackets > MAX_DEPTH and _too_deep(body):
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
    """Whether a body nests too deeply to parse. The parser recurses on the C stack."""
    unescaped = body.replace(b"\\\\", b"").replace(b'\\"', b"")
    brackets = b"".join(unescaped.split(b'"')[::2]).translate(None, _NOT_BRACKETS)
    return any(depth > MAX_DEPTH for depth in accumulate(map(_STEP.__getitem__, brackets)))


def is_number(value: object) -> bool:
    """Whether this is a finite number that fits in a double. A ``bool`` is not a number."""
    return (type(value) is int or type(value) is float) and -1.79e308 < value < 1.79e308


def is_count(value: object) -> bool:
    return is_number(value) and value >= 0 and value == int(value)  # type: ignore


def check(value: object, path: str, depth: int) -> None:
    """Refuse what JSON cannot carry unchanged, naming its path. ``depth`` levels enclose it."""
    if (size := _measure(value, [path], set(), {}, depth)) > _LARGEST_PAYLOAD:
        raise MessageTooLargeError(
            f"{path} is at least {size} bytes as JSON, and no broker takes more than "
            f"{_LARGEST_PAYLOAD}; store the content elsewhere, and send a reference to it",
            size=size,
            limit=_LARGEST_PAYLOAD,
        )


def _measure(
    value: object, path: list[Any], parents: set[int], sizes: dict[tuple[int, int], int], depth: int
) -> int:
    """Check a value, and give a lower bound for the length of its JSON.

    JSON repeats a container wherever it is held, so after 40 rounds of ``x = [x, x]`` it would be
    terabytes long. ``sizes`` has the containers that were measured, by id and depth, so that such
    a value is refused after 40 steps.
    """
    if isinstance(value, str):
        return len(value) + 2
    if value is None or isinstance(value, int):
        return 1
    if isinstance(value, float):
        if not math.isfinite(value):
            raise _not_finite(value, path)
        return 3
    if not isinstance(value, (dict, list, tuple)):
        raise TypeError(f"{spell_path(path)} is a {type_name(value)}, which is not JSON")
    if size := sizes.get((id(value), depth), 0):
        return size
    if id(value) in parents or depth >= MAX_DEPTH:
        raise bad_nesting(path, cycle=id(value) in parents)
    parents.add(id(value))
    is_object = isinstance(value, dict)
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        if is_object:
            if not isinstance(key, str):
                raise bad_key(key, path)
            size += len(key) + 3
        path.append(key)
        size += _measure(item, path, parents, sizes, depth + 1) + 1
        path.pop()
    parents.remove(id(value))
    sizes[id(value), depth] = size + 1
    return size + 1


def check_safe_integers(value: Any, *path: Any) -> None:
    """Refuse an integer that JavaScript would round, in plain JSON that JavaScript will read."""
    if isinstance(value, dict | list | tuple):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            check_safe_integers(item, *path, key)
    elif isinstance(value, int) and abs(value) > 2**53:
        raise ValueError(
            f"{spell_path([*path])} is an integer past 2^53, which Cotal's agents and its "
            "delivery daemon would round; send it as a string"
        )


def _not_finite(value: float, path: list[Any]) -> ValueError:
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
    """A value's class, with its module, since numpy calls its own boolean ``bool`` too."""
    cls = type(value)
    return f"{cls.__module__}.{cls.__qualname__}".removeprefix("builtins.")


def spell_path(path: list[Any]) -> str:
    return str(path[0]) + "".join(f"[{quoted(key)}]" for key in path[1:])
