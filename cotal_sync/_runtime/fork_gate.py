"""The work that a fork waits for, since a child would inherit a lock that nobody will release.

Only the thread that forks lives on in the child. Python holds a module's lock while it imports it,
and OpenSSL, the resolver and SQLite have locks for the whole process. A child cannot mend those.
What it can mend is reset by ``_runtime/process.py``.

The package imports this before anything else, so that its hook is there for the first deferred
import. It therefore uses the standard library alone.
"""

from __future__ import annotations

import contextlib

# The codecs that we name, which would otherwise be imported where a fork could interrupt.
import encodings.utf_8_sig
import encodings.utf_16_le  # noqa: F401
import os
import signal
import sys
from collections.abc import Callable, Iterator
from time import monotonic
from typing import Any, Generic, TypeVar

# Fork hooks run newest first. Ours must run before those of this module and of logging, which it
# imports, or they would hold their locks while we wait. It refuses to load once the main thread has
# ended.
with contextlib.suppress(RuntimeError):
    import concurrent.futures.thread  # noqa: F401

T = TypeVar("T")


def unpatched(module: str, name: str) -> Any:
    """A member of a standard module, as it is without gevent."""
    monkey = sys.modules.get("gevent.monkey")
    return monkey.get_original(module, name) if monkey else getattr(__import__(module), name)


_thread_id: Callable[[], int] = unpatched("_thread", "get_ident")
_sleep: Callable[[float], None] = unpatched("time", "sleep")

#: The most seconds that a fork waits for blocks, in case one is itself waiting for the fork.
_PATIENCE = 10.0
#: The seconds of a block that takes its locks at once, and may then wait long for something else.
BRIEFLY = 1.0
# Waits poll, because Ctrl-C could leave a lock held between its acquire and its release.
_POLL = 0.001
_MAX_INTERRUPTIONS = 100

#: Held for each SQLite transaction, and by a fork. SQLite keeps one record of a file's locks for
#: the whole process, so a child that was forked during one would believe for good that it had them.
sqlite_lock: Any = unpatched("_thread", "RLock")()
#: The thread that is about to fork. There is at most one, since it holds ``sqlite_lock``.
_forking: set[int] = set()
#: The running blocks of ``delay_forks``: each one's thread, and until when a fork waits for it.
_blocks: dict[object, tuple[int, float]] = {}


@contextlib.contextmanager
def delay_forks(seconds: float = _PATIENCE) -> Iterator[None]:
    """Make other threads' forks wait until a block ends, or has run for ``seconds``."""
    block = object()
    try:
        # The block is recorded first and the fork announced first, so one always sees the other.
        _blocks[block] = _thread_id(), monotonic() + seconds
        if _forking:
            _give_way(block, seconds)
        yield
    finally:
        _blocks.pop(block, None)


def _give_way(block: object, seconds: float) -> None:
    """Let a waiting fork go first, or blocks that overlap could keep it waiting for good."""
    thread = _thread_id()
    is_nested = sum(owner == thread for owner, _ in _blocks.copy().values()) > 1
    if is_nested or thread in _forking:
        return
    # Not for long, since this thread may hold a lock that the fork or another block needs.
    deadline = monotonic() + BRIEFLY
    while _forking and monotonic() < deadline:
        _blocks.pop(block, None)
        _sleep(_POLL)
        _blocks[block] = thread, monotonic() + seconds


def _is_delayed() -> bool:
    thread = _thread_id()
    now = monotonic()
    return any(owner != thread and now < until for owner, until in _blocks.copy().values())


def _wait_to_fork() -> None:
    # First, because a transaction may enter a block, and may be slow to end.
    if not sqlite_lock._is_owned():
        sqlite_lock.acquire()
    _forking.add(_thread_id())
    deadline = monotonic() + _PATIENCE
    while _is_delayed() and monotonic() < deadline:
        _sleep(_POLL)


def _before_fork() -> None:
    """Python forks whatever a hook raises, so a signal's handler must not cut the wait short."""
    # A thread that is in a transaction takes the lock once more, for the release after the fork.
    sqlite_lock.acquire(blocking=False)
    interruption: BaseException | None = None
    for _ in range(_MAX_INTERRUPTIONS):
        try:
            _wait_to_fork()
            break
        except BaseException as error:
            interruption = error
    if isinstance(interruption, KeyboardInterrupt):
        unpatched("_thread", "start_new_thread")(_interrupt_after_fork, ())
    elif interruption:
        raise interruption  # Python reports it.


def _interrupt_after_fork() -> None:
    while _forking:
        _sleep(_POLL)
    _sleep(0.05)  # Other hooks run after ours, and would swallow it too.
    os.kill(os.getpid(), signal.SIGINT)


def reset() -> None:
    """Forget the parent's threads, in a child."""
    sqlite_lock._at_fork_reinit()
    _forking.clear()
    _blocks.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_child=reset)
    # These are built-ins, which a signal that came during the fork cannot interrupt.
    os.register_at_fork(after_in_parent=_forking.clear)
    os.register_at_fork(after_in_parent=sqlite_lock.release)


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
