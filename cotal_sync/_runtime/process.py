"""Resets the library's objects in a forked child."""

from __future__ import annotations

import os
import threading
import weakref
from typing import Protocol

from cotal_sync._runtime import fork_gate
from cotal_sync._runtime.threads import new_rlock


class Forkable(Protocol):
    """An object that must be reset in a forked child."""

    def _after_fork(self) -> None:
        """Forget the parent's state. Other threads are gone, perhaps with locks held."""


_pid = os.getpid()
# One lock for each process id, since the parent's may have been held at the fork.
_reset_locks: dict[int, threading.RLock] = {}
_forkables: weakref.WeakSet[Forkable] = weakref.WeakSet()
# Kept alive in a child, since finalising them could close or write to what the parent still uses.
_inherited: list[object] = []


def reset_on_fork(forkable: Forkable) -> None:
    _forkables.add(forkable)


def keep_forever(inherited: object) -> None:
    _inherited.append(inherited)


def notice_fork() -> None:
    """Reset if this is a new process. uWSGI forks without running Python's hooks."""
    global _pid
    if _pid == os.getpid():
        return
    pid = os.getpid()
    # Several threads may get here at once, and none may go on until the reset is whole.
    with _reset_locks.setdefault(pid, new_rlock()):
        if _pid == pid:
            return
        fork_gate.reset()
        for forkable in list(_forkables):
            forkable._after_fork()
        _pid = pid


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=notice_fork)
