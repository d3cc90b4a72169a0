"""Makes a fork wait until no other thread is inside a library that a fork would corrupt.

Only the thread that forks lives on in the child. OpenSSL, the resolver and SQLite have locks for
the whole process, and Python locks a module while it imports it. If another thread holds such a
lock at the fork, nobody ever releases it in the child. So those calls run in a ``delay_forks``
block, and a user's code never does. State that a child can repair is reset by ``process.py``.

For example, thread A is in an SQLite transaction when thread B forks. B announces the fork, and
waits for A's block to end. If thread C comes to a block meanwhile, it waits until B has forked.

The package imports this module before any other, so it uses the standard library alone.
"""

from __future__ import annotations

import contextlib

# The codecs that we name. Python would import them at their first use, outside any block.
import encodings.utf_8_sig
import encodings.utf_16_le  # noqa: F401
import os
import signal
import sys
from collections.abc import Callable, Iterator
from functools import partial
from time import monotonic
from typing import Any, Generic, TypeVar

# Fork hooks run newest first. This module and logging, which it imports, have hooks that take
# locks. They must be older than ours, or those locks would be held while we wait. The import
# fails once the main thread has ended.
with contextlib.suppress(RuntimeError):
    import concurrent.futures.thread  # noqa: F401

T = TypeVar("T")


def unpatched(module: str, name: str) -> Any:
    """A member of a standard module, as it is without gevent."""
    monkey = sys.modules.get("gevent.monkey")
    return monkey.get_original(module, name) if monkey else getattr(__import__(module), name)


#: The id of the operating system's thread, also in a greenlet.
thread_id: Callable[[], int] = unpatched("_thread", "get_ident")
_sleep: Callable[[float], None] = unpatched("time", "sleep")

#: The most seconds that a fork waits for blocks, or a block for a fork, in case each needs the
#: other to end.
_LONGEST_WAIT = 10.0
#: The limit for a block that takes its locks at once, and may then wait long for the network.
BRIEFLY = 1.0
# Waits poll, because Ctrl-C could leave a lock held between its acquire and its release.
_POLL = 0.001
_MAX_INTERRUPTIONS = 100

#: One entry for each thread that is about to fork.
_forks: list[None] = []
#: For each block: its thread, until when a fork waits for it, and whether its body has begun.
_blocks: dict[object, tuple[int, float, bool]] = {}


@contextlib.contextmanager
def delay_forks(seconds: float = _LONGEST_WAIT) -> Iterator[None]:
    """Make other threads' forks wait until this block ends, or has run for ``seconds``."""
    block = object()
    thread = thread_id()
    try:
        # A block is recorded before it looks for forks, and a fork is announced before it looks
        # for blocks. So if both happen at once, at least one sees the other.
        _blocks[block] = thread, monotonic() + seconds, False
        if _forks:
            _let_forks_go_first(block, seconds)
        _blocks[block] = thread, monotonic() + seconds, True
        yield
    finally:
        _blocks.pop(block, None)


def _let_forks_go_first(block: object, seconds: float) -> None:
    """Hold a new block back. Otherwise overlapping blocks could keep a fork waiting for good."""
    thread = thread_id()
    arrived = monotonic()
    while _forks and (now := monotonic()) < arrived + _LONGEST_WAIT:
        blocks = _blocks.copy().values()
        running = {owner for owner, until, has_begun in blocks if has_begun and now < until}
        # While a block runs, the fork is still waiting and will see this one too. The running
        # block may be this thread's own, or may need a lock that this thread holds.
        if thread in running or (running and now >= arrived + BRIEFLY):
            return
        _blocks.pop(block, None)
        _sleep(_POLL)
        _blocks[block] = thread, monotonic() + seconds, False


def _wait_for_blocks() -> None:
    thread = thread_id()
    deadline = monotonic() + _LONGEST_WAIT
    while (now := monotonic()) < deadline:
        if not any(owner != thread and now < until for owner, until, _ in _blocks.copy().values()):
            return
        _sleep(_POLL)


def _before_fork() -> None:
    """Python forks whatever a hook raises, so a signal's handler must not cut the wait short."""
    interruption: BaseException | None = None
    for _ in range(_MAX_INTERRUPTIONS):
        try:
            _wait_for_blocks()
            break
        except BaseException as error:
            interruption = error
    if isinstance(interruption, KeyboardInterrupt):
        unpatched("_thread", "start_new_thread")(_interrupt_after_fork, ())
    elif interruption:
        raise interruption  # Python reports it.


def _interrupt_after_fork() -> None:
    """Repeat the Ctrl-C that ``_before_fork`` swallowed."""
    while _forks:
        _sleep(_POLL)
    _sleep(0.05)  # Other hooks run after ours, and would swallow it too.
    os.kill(os.getpid(), signal.SIGINT)


def reset() -> None:
    """Forget the parent's threads, in a child."""
    _forks.clear()
    _blocks.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_child=reset)
    # These two hooks are built-ins, which no signal can interrupt, so the count stays right.
    os.register_at_fork(before=partial(_forks.append, None), after_in_parent=_forks.pop)


class lazy_property(Generic[T]):
    """Like ``functools.cached_property``, but with no lock that a fork could leave held.

    Before Python 3.12, all instances share one lock there. If several threads compute the value
    at once, each gets the first result.
    """

    def __init__(self, compute: Callable[[Any], T]) -> None:
        self._compute = compute
        self.__doc__ = compute.__doc__

    def __get__(self, instance: object, owner: type | None = None) -> T:
        if instance is None:
            return self  # type: ignore[return-value]
        value: T = vars(instance).setdefault(self._compute.__name__, self._compute(instance))
        return value
