"""Fork and exit, handled in one place for everything that lives in this process."""

from __future__ import annotations

import atexit
import os
import weakref
from time import monotonic
from typing import Protocol

#: Seconds that all goodbyes together may add to the interpreter's exit.
GOODBYE = 2.5


class Forkable(Protocol):
    def _after_fork(self) -> None:
        """Forget the parent's state. Other threads are gone, perhaps with locks held."""


class Leaver(Protocol):
    def begin_goodbye(self, deadline: float) -> None: ...

    def await_goodbye(self, deadline: float) -> None: ...


_pid = os.getpid()
_forkables: weakref.WeakSet[Forkable] = weakref.WeakSet()
_leavers: set[Leaver] = set()
# Finalising the parent's objects could close or write to what the parent still uses.
_heirlooms: list[object] = []


def reset_on_fork(forkable: Forkable) -> None:
    _forkables.add(forkable)


def keep_forever(inherited: object) -> None:
    _heirlooms.append(inherited)


def call_at_exit(leaver: Leaver) -> None:
    _leavers.add(leaver)


def forget(leaver: Leaver) -> None:
    _leavers.discard(leaver)


def notice_fork() -> None:
    """Reset if this is a new process. uWSGI forks without running Python's hooks."""
    global _pid
    if _pid == os.getpid():
        return
    _pid = os.getpid()
    keep_forever(_leavers.copy())
    _leavers.clear()
    for forkable in list(_forkables):
        forkable._after_fork()


def _say_goodbye() -> None:
    notice_fork()
    deadline = monotonic() + GOODBYE
    leavers = _leavers.copy()
    for leaver in leavers:
        leaver.begin_goodbye(deadline)
    for leaver in leavers:
        leaver.await_goodbye(deadline)


atexit.register(_say_goodbye)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=notice_fork)
