"""JSON as JavaScript reads and writes it, within a limit on nesting."""

from __future__ import annotations

import json
import marshal
import math
import re
from collections.abc import Callable, Sequence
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
#: The name of a whole value, and then the keys and indexes that lead to one of its items.
Path = Sequence[Any]
T = TypeVar("T")

_CONTAINERS = (dict, list, tuple)
_ALWAYS_VALID = frozenset({int, bool, type(None)})
SCALARS = _ALWAYS_VALID | {str, float}
_PLAIN = SCALARS.union(_CONTAINERS)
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


def load_or_empty(body: bytes) -> Json:
    try:
        return load_object(body)
    except BadMessageError:
        return {}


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


def is_sendable(value: object, depth: int) -> bool:
    """A quick test for plain JSON, which needs no ``Copier``. ``depth`` levels enclose it."""
    return _least_size(value, depth, {}) <= _LARGEST_PAYLOAD


def _least_size(value: Any, depth: int, sizes: dict[tuple[int, int], float]) -> float:
    """A lower bound for the length of a value's JSON. Infinite if the value is not plain JSON.

    ``sizes`` has the containers that were measured, by id and depth, as in ``Copier``.
    """
    if isinstance(value, str):
        return len(value)
    if value is None or isinstance(value, int):
        return 0
    if isinstance(value, float):
        return 0 if math.isfinite(value) else math.inf
    if not isinstance(value, _CONTAINERS) or depth >= MAX_DEPTH:  # The limit also ends a cycle.
        return math.inf
    if size := sizes.get(place := (id(value), depth), 0):
        return size
    size = 2 * len(value)
    if isinstance(value, dict):
        try:
            size += len("".join(value))
        except TypeError:  # A key is no string.
            return math.inf
        value = value.values()
    for item in value:
        kind = type(item)  # Most items are scalars, which are not worth a call each.
        if kind is str:
            size += len(item)
        elif not (kind in _ALWAYS_VALID or (isinstance(item, float) and math.isfinite(item))):
            size += _least_size(item, depth + 1, sizes)
            if size > _LARGEST_PAYLOAD:
                break
    sizes[place] = size
    return size


def is_plain(value: object) -> bool:
    """Whether this is a JSON scalar or container. A container's items are not looked at."""
    return value is None or isinstance(value, (str, int, float, *_CONTAINERS))


def _require_plain(value: object, path: Path) -> object:
    if not is_plain(value):
        raise TypeError(f"{spell_path(path)} is a {type_name(value)}, which is not JSON")
    return value


def check(value: object, path: str, depth: int) -> None:
    """Refuse what JSON cannot carry unchanged, naming its path. ``depth`` levels enclose it."""
    Copier(_require_plain).copy_whole(value, path, depth)


class Copier:
    """Copies one value into dicts, lists and scalars, and refuses what JSON would change.

    ``simplify`` is given each item of another type, with its path. It returns a scalar, or a
    container whose items are still to be copied.
    """

    def __init__(self, simplify: Callable[[Any, Path], Any], *, allow_nan: bool = False) -> None:
        self._simplify = simplify
        self._allow_nan = allow_nan
        #: A lower bound for the length of the JSON so far.
        self._size = 0
        self._parents: set[int] = set()
        #: By id and depth, each finished container with its copy and its size. JSON repeats a
        #: container wherever it is held, so 40 rounds of ``x = [x, x]`` would make terabytes, and
        #: this refuses them in 40 steps. The original is kept so that no other object gets its id.
        self._finished: dict[tuple[int, int], tuple[Any, Any, int]] = {}

    def copy_whole(self, value: object, name: str, depth: int) -> Any:
        """Like ``copy``, but also refuse a value that no message could hold."""
        copied = self.copy(value, (name,), depth)
        if self._size > _LARGEST_PAYLOAD:
            raise MessageTooLargeError(
                f"{name} is at least {self._size} bytes as JSON, and no broker takes more than "
                f"{_LARGEST_PAYLOAD}; store the content elsewhere, and send a reference to it",
                size=self._size,
                limit=_LARGEST_PAYLOAD,
            )
        return copied

    def copy(self, value: Any, path: Path, depth: int) -> Any:
        if finished := self._finished.get((id(value), depth)):
            _, copied, size = finished
            self._size += size
            return copied
        plain = value if type(value) in _PLAIN else self._simplify(value, path)
        if isinstance(plain, str):
            self._size += len(plain)
        elif isinstance(plain, _CONTAINERS):
            return self._copy_container(value, plain, path, depth)
        elif isinstance(plain, float) and not (math.isfinite(plain) or self._allow_nan):
            raise ValueError(
                f"{spell_path(path)} is {plain}, which JSON cannot carry; send None or a string "
                f"for such a {type_name(plain)}"
            )
        return plain

    def _copy_container(self, value: object, items: Any, path: Path, depth: int) -> Any:
        if id(value) in self._parents:
            raise ValueError(f"{spell_path(path)} contains itself")
        if depth >= MAX_DEPTH:
            where = spell_path(path[:4])
            raise ValueError(f"{where}... nests past the limit of {MAX_DEPTH} levels")
        self._parents.add(id(value))
        size_before = self._size
        copied: Any = self._with_text_keys(items, path) if isinstance(items, dict) else list(items)
        self._size += 2 * len(copied)
        for key, item in copied.items() if type(copied) is dict else enumerate(copied):
            kind = type(item)  # Most items are scalars, which are not worth a call each.
            if kind is str:
                self._size += len(item)
            elif not (kind in _ALWAYS_VALID or (kind is float and math.isfinite(item))):
                copied[key] = self.copy(item, (*path, key), depth + 1)
        self._parents.remove(id(value))
        self._finished[id(value), depth] = value, copied, self._size - size_before
        return copied

    def _with_text_keys(self, members: dict[Any, Any], path: Path) -> Json:
        copied = {}
        for key, item in members.items():
            name = key if type(key) in _PLAIN else self._simplify(key, (*path, key))
            if not isinstance(name, str):
                raise TypeError(
                    f"{spell_path(path)} has the key {quoted(key)}; JSON keys are strings, so "
                    f"convert each {type_name(key)} with str(), or send a list"
                )
            if name in copied:
                raise ValueError(f"{spell_path((*path, name))} is given by two keys")
            self._size += len(name)
            copied[name] = item
        return copied


def check_safe_integers(value: Any, *path: Any) -> None:
    """Refuse an integer that JavaScript would round, in plain JSON that JavaScript will read."""
    if isinstance(value, dict | list | tuple):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            check_safe_integers(item, *path, key)
    elif isinstance(value, int) and abs(value) > 2**53:
        raise ValueError(
            f"{spell_path(path)} is an integer past 2^53, which Cotal's agents and its "
            "delivery daemon would round; send it as a string"
        )


def type_name(value: object) -> str:
    """A value's class, with its module, since numpy calls its own boolean ``bool`` too."""
    cls = type(value)
    return f"{cls.__module__}.{cls.__qualname__}".removeprefix("builtins.")


def spell_path(path: Path) -> str:
    return str(path[0]) + "".join(f"[{quoted(key)}]" for key in path[1:])
