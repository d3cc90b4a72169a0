"""The work that a fork waits for, since a child would inherit a lock that nobody will release.

Only the thread that forks lives on in the child. Python holds a lock for a module while it is
imported, and so do some libraries for their own state. ``_runtime/process.py`` resets what is ours.

The package imports this before anything else, so that its hook is there for the first deferred
import. It therefore needs the standard library alone, and only locks that gevent leaves real.
"""

from __future__ import annotations

import contextlib

# The codecs that we name, which would otherwise be imported where a fork could interrupt.
import encodings.utf_8_sig
import encodings.utf_16_le  # noqa: F401

# Fork hooks run newest first. Ours must precede logging's, whose lock an import may need.
import logging  # noqa: F401
import os
from _thread import RLock
from collections.abc import Callable, Iterator
from typing import Any, Generic, TypeVar

T = TypeVar("T")

#: Seconds that a fork and a block wait for each other, in case the application's locks tie them.
_PATIENCE = 10

#: Held for each SQLite transaction. SQLite keeps one record of a file's locks for the whole
#: process, so a child that was forked during one would believe for good that it held them.
sqlite_lock = RLock()
#: Held from when a fork has found no block running, until it has happened.
_fork_lock = RLock()
#: A lock for each running block of ``delay_forks``, which its thread holds.
_blocks: set[RLock] = set()


@contextlib.contextmanager
def delay_forks() -> Iterator[None]:
    """Make other threads' forks wait for a short block, such as an import within a function.

    Blocks may nest, and never wait for each other.
    """
    block = RLock()
    with block:
        try:
            _blocks.add(block)
            _await_release(_fork_lock)
            yield
        finally:
            _blocks.discard(block)


def reset() -> None:
    """Forget the parent's threads, in a child."""
    global sqlite_lock, _fork_lock
    sqlite_lock = RLock()
    _fork_lock = RLock()
    _blocks.clear()


def _await_release(lock: RLock) -> None:
    """Wait until no other thread holds a lock."""
    if lock.acquire(timeout=_PATIENCE):
        lock.release()


def _before_fork() -> None:
    # First, because a transaction may enter a block, and no block begins a transaction.
    sqlite_lock.acquire()
    awaited: set[RLock] = set()
    while True:
        _fork_lock.acquire()
        running = _blocks.copy() - awaited
        if not running:
            return
        # A block may have to enter another before it can end.
        _fork_lock.release()
        for block in running:
            _await_release(block)
        awaited |= running


def _after_fork_in_parent() -> None:
    for lock in (_fork_lock, sqlite_lock):
        # Python forks even if Ctrl-C has cut the wait short.
        with contextlib.suppress(RuntimeError):
            lock.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=_after_fork_in_parent, after_in_child=reset
    )


class lazy_property(Generic[T]):
    """``functools.cached_property``, less the lock that all instances share before Python 3.12.

    If threads compute the value at once, each gets the first result.
    """

    def __init__(self, compute: Callable[[Any], T]) -> None:
        self._compute = compute
        self.__doc__ = compute.__doc__

    def __get__(self, instance: object, owner: type | None = None) -> T:
        if instance is None:
            return self  # type: ignore[return-value]
        value: T = vars(instance).setdefault(self._compute.__name__, self._compute(instance))
        return value
