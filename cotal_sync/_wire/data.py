"""Typed values in a message's ``data``. The code that converts them loads at its first use.

So do parts of pandas and the like, which is why a fork waits for the whole conversion.
"""

from __future__ import annotations

from typing import Any, TypeVar

from cattrs import BaseConverter, Converter

from cotal_sync._fork_safety import delay_forks
from cotal_sync._wire import jsontext

T = TypeVar("T")


def write_data(value: object, path: str, depth: int, converter: BaseConverter | None) -> Any:
    """The checked JSON for a value that ``depth`` levels enclose. Plain JSON is not copied."""
    if converter is None:
        try:
            jsontext.check(value, path, depth)
        except TypeError:
            pass
        else:
            return value
    with delay_forks():
        from cotal_sync._wire.unstructure import to_json

        return to_json(value, path, depth, converter)


def data_as(data: Any, cls: type[T], *, converter: BaseConverter | None = None) -> T:
    """Read a message's data as a type, strictly: the string ``"3"`` is no ``int``."""
    with delay_forks():
        from cotal_sync._wire.structure import from_json

        return from_json(data, cls, check_converter(converter))


def make_converter() -> Converter:
    """Make a cattrs converter with the strict hooks of ``data_as``, to add your own hooks to.

    Returns:
        A new converter, which can be given as ``converter``.
    """
    with delay_forks():
        from cotal_sync._wire.structure import new_converter

    return new_converter()


def check_converter(converter: object) -> BaseConverter | None:
    if converter is not None and not isinstance(converter, BaseConverter):
        raise TypeError(f"converter must be a cattrs converter, not {type(converter).__name__}")
    return converter
