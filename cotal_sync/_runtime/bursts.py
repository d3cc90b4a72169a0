"""Defers work until a burst of calls or messages is over, so that the burst shares one write."""

from __future__ import annotations

import asyncio
import logging
import weakref
from collections.abc import Callable

_log = logging.getLogger("cotal_sync")


class Burst:
    """One loop's deferred calls. Each batch of posted calls or parsed messages is a ``with`` block.

    ``loop.call_soon`` would defer a call too, but to the loop's next iteration. That costs a system
    call, in which the loop gives up the GIL while a caller is waiting for its write.
    """

    def __init__(self) -> None:
        self._deferred: list[Callable[[], object]] = []
        self._is_due = False

    def defer(self, function: Callable[[], object]) -> None:
        """Call a function when this burst ends. Outside any burst, call it soon."""
        self._deferred.append(function)
        if not self._is_due:
            self._is_due = True
            asyncio.get_running_loop().call_soon(self.__exit__)

    def __enter__(self) -> None:
        self._is_due = True

    def __exit__(self, *_: object) -> None:
        # The newest runs first, so that a pull request joins the write of the ack that led to it.
        while self._deferred:
            try:
                self._deferred.pop()()
            except Exception:
                _log.exception("a call on the loop thread failed")
        self._is_due = False


_bursts: weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, Burst] = weakref.WeakKeyDictionary()


def burst_of(loop: asyncio.AbstractEventLoop | None = None) -> Burst:
    """The ``Burst`` of a loop, by default the running one."""
    return _bursts.setdefault(loop or asyncio.get_running_loop(), Burst())
