"""Events reach their listeners in order, on a thread that does nothing else."""

from __future__ import annotations

import logging
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from cotal_sync._runtime import summary
from cotal_sync._runtime.executor import Executor, reject_deferred
from cotal_sync._runtime.threads import ThreadBackend

MAX_QUEUED = 50_000

Listener = Callable[[Any], object]

_LEVELS = {"warning": logging.WARNING, "error": logging.ERROR}
_log = logging.getLogger("cotal_sync")
_SUMMARISE = "summarise"


class Fault(NamedTuple):
    """An ``error`` event's payload, where there is more to say than the exception does."""

    error: BaseException
    #: What failed, for the log.
    text: str
    #: Equal for each repeat of the same fault.
    key: Hashable
    #: What listeners find as the exception's ``delivery``.
    delivery: object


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
        self._faults = summary.FaultLog()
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
        if (self._faults.active or self.executor.depth) and not self.muted:
            self.executor.submit((_SUMMARISE, None))

    def _deliver(self, emitted: tuple[str, Any]) -> None:
        event, payload = emitted
        if self.muted:
            return
        if event == _SUMMARISE:
            self._faults.summarise()
            self._summarise_later()
            return
        if self.dropped > self._drops_logged and not self.executor.depth:
            _log.warning("a slow listener cost %d events", self.dropped - self._drops_logged)
            self._drops_logged = self.dropped
        listeners = self._listeners(event)
        if not listeners and event in _LEVELS:
            self._log_unheard(_LEVELS[event], payload)
        elif type(payload) is Fault:
            vars(payload.error)["delivery"] = payload.delivery
            payload = payload.error
        value = self._present(event, payload) if listeners else None
        for listener in listeners:
            try:
                reject_deferred(listener(value), f"a listener to {event!r}")
            except BaseException as error:
                if event == "error":
                    _log.exception("an error listener failed")
                else:
                    self.emit("error", error)

    def _log_unheard(self, level: int, payload: Any) -> None:
        was_active = self._faults.active
        if type(payload) is Fault:
            self._faults.log(payload.key, level, payload.text, payload.error)
        elif type(payload).__module__ == "cotal_sync.errors":
            # Our own errors say everything in their message; any other needs its traceback.
            key = payload.code, getattr(payload, "reason", None)
            self._faults.log(key, level, str(payload), None)
        else:
            self._faults.log(type(payload).__name__, level, _safe_repr(payload), payload)
        if not was_active:
            self._summarise_later()

    def _summarise_later(self) -> None:
        if self._faults.active:
            self.call_later(summary.PERIOD, self.summarise)


def _safe_repr(error: BaseException) -> str:
    try:
        return repr(error)
    except Exception:
        return type(error).__name__
