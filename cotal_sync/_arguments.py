"""Checks on the arguments that several calls share."""

from __future__ import annotations

import inspect
import math
from time import monotonic
from typing import Any

# Longer than any real wait, and short enough to count in nanoseconds on the wire.
MAX_SECONDS = 10 * 365 * 86400


def check_seconds(value: object, what: str, *, least: float = 0) -> float:
    if isinstance(value, bool) or not isinstance(value, (int, float)):
        raise TypeError(f"{what} must be a number of seconds, not {type(value).__name__}")
    if not least <= value <= MAX_SECONDS:
        raise ValueError(f"{what} must be from {least:g} to {MAX_SECONDS} seconds, not {value}")
    return float(value)


def check_timeout(value: object, what: str = "timeout", *, least: float = 0) -> float:
    """Seconds to wait, of which ``math.inf`` means no limit."""
    if isinstance(value, float) and value == math.inf:
        return value
    return check_seconds(value, what, least=least)


def deadline_after(timeout: float | None, default: float) -> float:
    """The monotonic time at which a call ends. A ``timeout`` of None means the call's default."""
    return monotonic() + (default if timeout is None else check_timeout(timeout))


def check_count(value: object, what: str, *, least: int = 1, most: int = 2**53 - 1) -> int:
    if isinstance(value, bool) or not isinstance(value, int):
        raise TypeError(f"{what} must be an integer, not {type(value).__name__}")
    if not least <= value <= most:
        raise ValueError(f"{what} must be from {least} to {most}, not {value}")
    return value


def check_flag(value: object, what: str) -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"{what} must be True or False, not {type(value).__name__}")
    return value


def check_function(value: Any, what: str, takes: int = 1) -> Any:
    if not callable(value):
        raise TypeError(f"{what} must be callable, not {type(value).__name__}")
    deferred = inspect.iscoroutinefunction, inspect.isasyncgenfunction, inspect.isgeneratorfunction
    if any(test(value) for test in deferred):
        raise TypeError(f"{what} must be a plain function; an async def or generator would not run")
    # Check the signature now. A handler with the wrong one would fail on every message.
    try:
        inspect.signature(value, follow_wrapped=False).bind(*[None] * takes)
    except ValueError:
        pass  # Some built-in functions have no signature.
    except TypeError as error:
        raise TypeError(
            f"{what} must take {takes} argument(s), and calling it so would fail with: {error}"
        ) from None
    return value
