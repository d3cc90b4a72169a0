"""Events reach their listeners in order, on a thread that does nothing else.

A warning or an error with no listener is logged, and a flood of one fault is summarised.
"""

from __future__ import annotations

import ast  # noqa: F401
import logging
import traceback
import unicodedata  # noqa: F401
from collections.abc import Callable, Hashable
from typing import Any

from msgspec import Struct

from cotal_sync._runtime.executor import Executor, reject_deferred
from cotal_sync._runtime.logs import log
from cotal_sync._runtime.threads import ThreadBackend

MAX_QUEUED = 50_000
#: How many records of one fault are logged in full, until it has been quiet for a period.
_IN_FULL = 5
#: Seconds between summaries.
_PERIOD = 30.0
_MAX_FAULTS = 256
_LEVELS = {"warning": logging.WARNING, "error": logging.ERROR}
_SUMMARISE = "summarise"

Listener = Callable[[Any], object]

# Python imports modules to format its first traceback, and a child that is forked during an import
# inherits the module's lock. So they are loaded now: ast and unicodedata above, and by this line
# the one that suggests spellings.
traceback.format_exception(AttributeError(name="", obj=None))


class Fault(Struct, frozen=True):
    """An ``error`` event's payload, where there is more to say than the exception does."""

    #: The log shows its traceback.
    error: BaseException | None
    #: What failed, for the log.
    text: str
    #: Equal for each repeat of the same fault.
    key: Hashable
    #: What listeners find as the exception's ``delivery``.
    delivery: object = None


class _Repeats(Struct):
    """The occurrences of one fault since it was last quiet for a whole period."""

    level: int
    total: int = 0
    unlogged: int = 0
    latest: str = ""


class EventDispatcher:
    """The queue and the thread on which listeners run.

    ``present`` converts what was emitted into what listeners get, off the emitter's thread.
    """

    def __init__(
        self,
        listeners: Callable[[str], tuple[Listener, ...]],
        present: Callable[[str, Any], Any],
        backend: ThreadBackend,
    ) -> None:
        self._listeners = listeners
        self._present = present
        self.executor = Executor("cotal-events", self._deliver, 1, backend)
        self.muted = False
        self.dropped = 0
        self._drops_logged = 0
        self._repeats: dict[Hashable, _Repeats] = {}
        #: Calls a function after some seconds, on any thread.
        self.call_later: Callable[[float, Callable[[], None]], None] = lambda *_: None

    def emit(self, event: str, payload: Any) -> None:
        if self.muted or not (event in _LEVELS or self._listeners(event)):
            return
        if self.executor.depth >= MAX_QUEUED:
            self.dropped += 1
        else:
            self.executor.submit((event, payload))

    def summarise(self) -> None:
        """Log how often each recent fault has been repeated."""
        if (self._repeats or self.executor.depth) and not self.muted:
            self.executor.submit((_SUMMARISE, None))

    def _deliver(self, emitted: tuple[str, Any]) -> None:
        event, payload = emitted
        if self.muted:
            return
        if self.dropped > self._drops_logged and not self.executor.depth:
            log.warning("a slow listener cost %d events", self.dropped - self._drops_logged)
            self._drops_logged = self.dropped
        if event == _SUMMARISE:
            self._log_repeats()
        elif listeners := self._listeners(event):
            self._call(listeners, event, payload)
        elif event in _LEVELS:
            self._log_fault(_LEVELS[event], _as_fault(payload))

    def _call(self, listeners: tuple[Listener, ...], event: str, payload: Any) -> None:
        if type(payload) is Fault:
            vars(payload.error)["delivery"] = payload.delivery
            payload = payload.error
        value = self._present(event, payload)
        for listener in listeners:
            try:
                reject_deferred(listener(value), f"a listener to {event!r}")
            except BaseException as error:
                if event == "error":
                    log.exception("an error listener failed")
                else:
                    self.emit("error", error)

    def _log_fault(self, level: int, fault: Fault) -> None:
        if not self._repeats:
            self.call_later(_PERIOD, self.summarise)
        has_room = fault.key in self._repeats or len(self._repeats) < _MAX_FAULTS
        repeats = self._repeats.setdefault(fault.key if has_room else level, _Repeats(level))
        repeats.total += 1
        if repeats.total <= _IN_FULL:
            log.log(level, "%s", fault.text, exc_info=fault.error)
        else:
            repeats.unlogged += 1
            repeats.latest = fault.text

    def _log_repeats(self) -> None:
        self._repeats = {key: each for key, each in self._repeats.items() if each.unlogged}
        for each in self._repeats.values():
            template = "%d more like this one, which makes %d: %s"
            log.log(each.level, template, each.unlogged, each.total, each.latest)
            each.unlogged = 0
        if self._repeats:
            self.call_later(_PERIOD, self.summarise)


def _as_fault(payload: Any) -> Fault:
    if type(payload) is Fault:
        return payload
    if type(payload).__module__ == "cotal_sync.errors":
        # Our own errors say everything in their message; any other needs its traceback.
        return Fault(None, str(payload), (payload.code, getattr(payload, "reason", None)))
    name = type(payload).__name__
    try:
        return Fault(payload, repr(payload), name)
    except Exception:
        return Fault(payload, name, name)
