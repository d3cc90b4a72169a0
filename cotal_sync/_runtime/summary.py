"""Keeps a flood of one fault from flooding the log."""

from __future__ import annotations

import ast  # noqa: F401
import logging
import traceback
import unicodedata  # noqa: F401
from collections.abc import Hashable

from attrs import define

#: How many records of one fault are logged in full, until it has been quiet for a period.
_IN_FULL = 5
#: Seconds between summaries.
PERIOD = 30.0
_MAX_FAULTS = 256

_log = logging.getLogger("cotal_sync")

# Python imports modules to format its first traceback, and a child that is forked during an import
# inherits the module's lock. So they are loaded now: ast and unicodedata above, and by this line
# the one that suggests spellings.
traceback.format_exception(AttributeError(name="", obj=None))


@define
class _Fault:
    """The occurrences of one fault since it was last quiet for a whole period."""

    level: int
    total: int = 0
    unlogged: int = 0
    latest: str = ""


class FaultLog:
    """A log of faults, in which the repeats of each are counted. One thread uses it."""

    def __init__(self) -> None:
        self._faults: dict[Hashable, _Fault] = {}

    @property
    def active(self) -> bool:
        """Whether ``summarise`` has anything to do."""
        return bool(self._faults)

    def log(self, key: Hashable, level: int, text: str, error: BaseException | None) -> None:
        """``key`` is the same for each repeat, and ``error`` gives the traceback."""
        if len(self._faults) >= _MAX_FAULTS and key not in self._faults:
            key = level
        fault = self._faults.setdefault(key, _Fault(level))
        fault.total += 1
        if fault.total <= _IN_FULL:
            _log.log(level, "%s", text, exc_info=error)
        else:
            fault.unlogged += 1
            fault.latest = text

    def summarise(self) -> None:
        for key, fault in list(self._faults.items()):
            if not fault.unlogged:
                del self._faults[key]
                continue
            _log.log(
                fault.level,
                "%d more like this one, which makes %d: %s",
                fault.unlogged,
                fault.total,
                fault.latest,
            )
            fault.unlogged = 0
