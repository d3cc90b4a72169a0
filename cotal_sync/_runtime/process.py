"""Resets the library's objects in a forked child, and stops its endpoints at exit."""

from __future__ import annotations

import atexit
import contextlib
import os
import sys
import threading
import weakref
from typing import Protocol

from cotal_sync._runtime import fork_gate
from cotal_sync._runtime.threads import new_rlock


class Forkable(Protocol):
    """An object that must be reset in a forked child."""

    def _after_fork(self) -> None:
        """Forget the parent's state. Other threads are gone, perhaps with locks held."""


class ExitHook(Protocol):
    """An object that has work to finish when the interpreter exits."""

    def begin_exit(self) -> None:
        """Start that work, without waiting for it."""

    def await_exit(self) -> None: ...


_pid = os.getpid()
# One lock for each process id, since the parent's may have been held at the fork.
_reset_locks: dict[int, threading.RLock] = {}
_hooked_pid: int | None = None
_forkables: weakref.WeakSet[Forkable] = weakref.WeakSet()
_exit_hooks: dict[ExitHook, None] = {}
# Finalising the parent's objects could close or write to what the parent still uses.
_inherited: list[object] = []


def reset_on_fork(forkable: Forkable) -> None:
    _forkables.add(forkable)


def keep_forever(inherited: object) -> None:
    _inherited.append(inherited)


def call_at_exit(hook: ExitHook) -> None:
    global _hooked_pid
    _exit_hooks[hook] = None
    # A child of multiprocessing skips our atexit hook, but runs its own finalisers.
    util = sys.modules.get("multiprocessing.util")
    if util and _hooked_pid != _pid and util.process.parent_process():
        _hooked_pid = _pid
        util.Finalize(None, _run_exit_hooks_last, exitpriority=0)


def forget(hook: ExitHook) -> None:
    _exit_hooks.pop(hook, None)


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
        keep_forever(_exit_hooks.copy())
        _exit_hooks.clear()
        for forkable in list(_forkables):
            forkable._after_fork()
        _pid = pid


def _run_exit_hooks() -> None:
    notice_fork()
    hooks = _exit_hooks.copy()
    with contextlib.suppress(KeyboardInterrupt):
        for hook in hooks:
            hook.begin_exit()
        for hook in hooks:
            hook.await_exit()


def _run_exit_hooks_last() -> None:
    """Run the exit hooks after other threads have ended. multiprocessing finalises before that."""
    ours = threading.current_thread(), threading.main_thread()
    others = [other for other in threading.enumerate() if not (other.daemon or other in ours)]
    if not others:
        _run_exit_hooks()
        return

    def after_the_others() -> None:
        for other in others:
            other.join()
        _run_exit_hooks_last()

    threading.Thread(target=after_the_others, name="cotal-exit", daemon=False).start()


atexit.register(_run_exit_hooks)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=notice_fork)
