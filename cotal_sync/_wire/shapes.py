"""Checks parsed JSON against a type, such as a ``msgspec.Struct``. Nothing is coerced."""

from __future__ import annotations

from typing import Annotated, Any, TypeVar

import msgspec

T = TypeVar("T")

NonEmptyText = Annotated[str, msgspec.Meta(min_length=1)]


def read_as(value: object, shape: type[T]) -> T:
    """The value as that type. Raises ValueError, which says what does not fit and where."""
    try:
        return msgspec.convert(value, shape)
    # msgspec cannot look up a key or a choice that holds a lone surrogate, which JSON allows.
    except (msgspec.ValidationError, UnicodeEncodeError) as error:
        raise ValueError(str(error)) from None


def fits(value: object, shape: Any) -> bool:
    try:
        read_as(value, shape)
    except ValueError:
        return False
    return True
