"""Questions about the classes and annotations of users' data.

numpy, pandas, polars, pyarrow and pydantic are not dependencies. A value of theirs can exist only
once the application has imported them, so their classes are looked up in ``sys.modules``.
"""

from __future__ import annotations

import dataclasses
import sys
from datetime import timedelta
from types import UnionType
from typing import Annotated, Any, Union, get_args, get_origin

import attrs
from typing_extensions import TypeAliasType


def is_subclass(cls: Any, base: Any) -> bool:
    # Before Python 3.11, list[int] passes for a class and then fails in issubclass().
    return isinstance(cls, type) and not hasattr(cls, "__origin__") and issubclass(cls, base)


def is_from(cls: Any, module: str, name: str) -> bool:
    """Whether ``cls`` is a subclass of ``module.name``, without importing the module."""
    base = getattr(sys.modules.get(module), name, None)
    return base is not None and is_subclass(cls, base)


def origin_of(cls: Any) -> Any:
    """``list`` for ``list[int]``, and a plain class as it is."""
    return get_origin(cls) or cls


def name_of(cls: Any) -> str:
    return cls.__name__ if is_subclass(cls, object) else str(cls).replace("typing.", "")


def is_union(cls: Any) -> bool:
    return get_origin(cls) in (Union, UnionType)


def is_alias(cls: Any) -> bool:
    """Whether a ``type`` statement, or its backport in typing_extensions, made this annotation."""
    alias = origin_of(cls)
    return isinstance(alias, TypeAliasType) or is_from(type(alias), "typing", "TypeAliasType")


def aliased_type(cls: Any) -> Any:
    """What an alias stands for: ``list[int]`` for ``Many[int]``, if ``type Many[T] = list[T]``."""
    alias = origin_of(cls)
    arguments = dict(zip(alias.__type_params__, get_args(cls), strict=False))
    return substitute(alias.__value__, arguments)


def substitute(cls: Any, arguments: dict[Any, Any]) -> Any:
    """An annotation with each of its type variables replaced by its argument."""
    if variables := get_origin(cls) and getattr(cls, "__parameters__", ()):
        return cls[tuple(arguments.get(variable, variable) for variable in variables)]
    return next((argument for variable, argument in arguments.items() if variable is cls), cls)


def python_counterpart(cls: Any) -> type:
    """The class as which a numpy scalar is sent. A ``datetime64`` is text, at any resolution."""
    kinds = {"b": bool, "i": int, "u": int, "f": float, "m": timedelta}
    return kinds.get(sys.modules["numpy"].dtype(cls).kind, str)


def is_pydantic(cls: Any) -> bool:
    """Whether this is a pydantic model or dataclass, or is annotated with a pydantic rule."""
    if get_origin(cls) is Annotated:
        return any(
            hasattr(rule, "__get_pydantic_core_schema__")
            or is_from(type(rule), "pydantic.fields", "FieldInfo")
            for rule in get_args(cls)[1:]
        )
    return hasattr(origin_of(cls), "__pydantic_validator__")


def is_record(cls: Any) -> bool:
    """Whether this is an attrs class, or a dataclass other than pydantic's."""
    cls = origin_of(cls)
    return (attrs.has(cls) or dataclasses.is_dataclass(cls)) and not is_pydantic(cls)


def init_fields(cls: Any) -> list[Any]:
    """The fields of a record that its ``__init__`` takes. Only those are sent and read."""
    fields: Any = attrs.fields(cls) if attrs.has(cls) else dataclasses.fields(cls)
    return [field for field in fields if field.init]
