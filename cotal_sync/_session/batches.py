"""``map_role``: one question for each item, sent no faster than a role's holders take them."""

from __future__ import annotations

import contextlib
import itertools
import math
import os
import sys
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from concurrent.futures import Future
from functools import cache, partial
from time import monotonic
from typing import Any, NamedTuple

from cotal_sync._arguments import MAX_SECONDS, check_count, check_flag, check_timeout
from cotal_sync._config.options import ASK_TIMEOUT
from cotal_sync._fork_safety import delay_forks
from cotal_sync._notebook.shell import ipython_shell
from cotal_sync._rules.batching import MAX_WINDOW, BatchWindow, TaskTimeouts
from cotal_sync._runtime.threads import Waiter, new_rlock
from cotal_sync._session import presence
from cotal_sync._session.manager import SessionManager
from cotal_sync._wire import names
from cotal_sync._wire.parts import DataPart
from cotal_sync.delivery import Delivery
from cotal_sync.errors import (
    BrokerError,
    CotalTimeoutError,
    MessageTooLargeError,
    NoReplyError,
    NotConnectedError,
    NotSentError,
    OutcomeUnknownError,
    PeerFailedError,
    PermissionDeniedError,
    RemoteError,
)

#: The failures that concern one item. Any other would befall every item, and ends the batch.
_ITEM_FAILURES = (NoReplyError, RemoteError, PeerFailedError, NotSentError, OutcomeUnknownError)
_NO_MORE = object()


class BatchOptions(NamedTuple):
    """The checked options of one batch."""

    timeout: float
    retries: int
    return_exceptions: bool
    concurrency: int | None


class _Task(NamedTuple):
    """One try at one item."""

    position: int
    item: Any
    retries_left: int
    sent_at: float
    future: Future[Delivery]


class _Completions:
    """A queue of the futures that are done, each with its task's number and the time."""

    def __init__(self) -> None:
        self.done: deque[tuple[int, float, Future[Delivery]]] = deque()
        self._waiter: Waiter[None] | None = None

    def watch(self, number: int, future: Future[Delivery]) -> None:
        # The base class calls it as the future is settled, with no hop to a callback thread.
        Future.add_done_callback(future, partial(self._add, number))

    def wait(self, deadline: float) -> None:
        waiter = self._waiter = Waiter()
        if not self.done:
            waiter.wait(deadline)
        self._waiter = None

    def _add(self, number: int, future: Future[Delivery]) -> None:
        self.done.append((number, monotonic(), future))
        if waiter := self._waiter:
            waiter.succeed(None)


class Batches:
    """An endpoint's batches. ``partial_answers`` is what the latest one had, if it ended early."""

    def __init__(self, sessions: SessionManager, ask_role: Callable[..., Future[Delivery]]) -> None:
        self._sessions = sessions
        self._ask_role = ask_role
        self.partial_answers: list[Any] = []

    def map_role(
        self,
        role: str,
        items: Iterable[Any],
        *,
        timeout: float | None,
        retries: int,
        return_exceptions: bool,
        concurrency: int | None,
        progress: bool | None,
    ) -> list[Any]:
        names.check_role(role)
        if concurrency is not None:
            check_count(concurrency, "concurrency", most=MAX_WINDOW)
        options = BatchOptions(
            timeout=ASK_TIMEOUT if timeout is None else check_timeout(timeout, least=0.001),
            retries=check_count(retries, "retries", least=0),
            return_exceptions=check_flag(return_exceptions, "return_exceptions"),
            concurrency=concurrency,
        )
        shown = _is_watched() if progress is None else check_flag(progress, "progress")
        source = _iterate(items)
        ask = partial(self._ask_role, role)
        batch = _Batch(role, source, options, ask, partial(self._count_holders, role))
        total = len(items) if isinstance(items, Sized) else None
        try:
            with _progress_bar(role, total) if shown else contextlib.nullcontext() as bar:
                batch.run(bar.update if bar is not None else lambda: None)
        except BaseException as error:
            batch.give_up()
            self.partial_answers = batch.answers
            _add_note(error, "The answers so far are in the endpoint's partial_answers.")
            raise
        return batch.answers

    def _count_holders(self, role: str) -> int:
        """The role's live holders, of which none are known while the roster cannot be read."""
        try:
            roster = presence.roster(self._sessions, None)
        except (BrokerError, CotalTimeoutError, NotConnectedError, PermissionDeniedError):
            return 0
        holders = [row for row in roster if row.card.role == role and row.status != "offline"]
        return len(holders) if roster.view.fresh else 0


class _Batch:
    """One call of ``map_role``, which runs on its caller's thread."""

    def __init__(
        self,
        role: str,
        items: Iterator[Any],
        options: BatchOptions,
        ask: Callable[..., Future[Delivery]],
        count_holders: Callable[[], int],
    ) -> None:
        #: For each item so far: its answer, its error, or None while it has neither.
        self.answers: list[Any] = []
        self._role = role
        self._items = items
        self._options = options
        self._ask = ask
        self._count_holders = count_holders
        holders = count_holders()
        self._window = BatchWindow(holders)
        self._timeouts = TaskTimeouts(options.timeout, holders)
        self._numbers = itertools.count()
        self._tasks: dict[int, _Task] = {}
        self._completions = _Completions()
        #: Since when the role has had neither a live holder nor an answer, as far as is known.
        self._vacant_since = math.inf if holders else -math.inf
        self._on_result: Callable[[], object] = lambda: None

    def run(self, on_result: Callable[[], object]) -> None:
        self._on_result = on_result
        more = True
        while more or self._tasks:
            if more and len(self._tasks) < (self._options.concurrency or self._window.size):
                more = self._send_next()
            elif self._completions.done:
                self._collect(*self._completions.done.popleft())
            else:
                self._expire_or_wait()

    def give_up(self) -> None:
        """Keep the answers that have arrived, and call back what has not been written."""
        for task in self._tasks.values():
            future = task.future
            if not future.cancel() and future.done() and future.exception() is None:
                self.answers[task.position] = future.result()

    def _send_next(self) -> bool:
        item = next(self._items, _NO_MORE)
        if item is _NO_MORE:
            return False
        self.answers.append(None)
        self._send(len(self.answers) - 1, item, self._options.retries)
        return True

    def _send(self, position: int, item: Any, retries_left: int) -> None:
        # The ask's own limit includes the queue, so it only frees what the batch has given up.
        limit = self._timeouts.longest_wait()
        limit = limit if limit <= MAX_SECONDS else math.inf
        sent_at = monotonic()
        try:
            if isinstance(item, str):
                future = self._ask(item, timeout=limit)
            elif item is None:
                future = self._ask(parts=[DataPart(None)], timeout=limit)
            else:
                future = self._ask(data=item, timeout=limit)
        except (TypeError, ValueError) as error:
            self._fail(position, error)
            return
        number = next(self._numbers)
        self._tasks[number] = _Task(position, item, retries_left, sent_at, future)
        self._timeouts.add(number)
        self._completions.watch(number, future)

    def _collect(self, number: int, done_at: float, future: Future[Delivery]) -> None:
        task = self._tasks.get(number)
        error = None if future.cancelled() else future.exception()
        if future.cancelled() or not (error is None or isinstance(error, RemoteError)):
            self._timeouts.remove(number)
        else:
            self._vacant_since = math.inf
            overtaken = self._timeouts.note_answer(number, done_at)
            if task:
                self._window.note_answer(task.sent_at, done_at, overtaken)
        if task is None:
            return  # It had timed out.
        if error is None:
            self.answers[task.position] = future.result()
            del self._tasks[number]
            self._on_result()
        elif isinstance(error, _ITEM_FAILURES):
            self._retry_or_fail(number, error)
        else:
            raise error

    def _expire_or_wait(self) -> None:
        now = monotonic()
        expired = self._timeouts.expire(now)
        for number in expired:
            self._time_out(number, now)
        if not expired:
            self._completions.wait(self._timeouts.next_deadline())

    def _time_out(self, number: int, now: float) -> None:
        timeout = self._options.timeout
        task = self._tasks[number]
        task.future.cancel()
        what = f"no answer from role {self._role!r} in {timeout:g} s"
        self._vacant_since = math.inf if self._count_holders() else min(self._vacant_since, now)
        # One look is not enough: the worker may be starting again, even because of this item.
        if self._vacant_since <= now - timeout and not task.retries_left:
            # Each remaining item would wait out a timeout of its own.
            why = "the roster shows no live holder; check its name, its workers and the connection"
            raise NoReplyError(f"{what}, and {why}", receipt=None)
        self._retry_or_fail(number, NoReplyError(f"{what}; it may still be running", receipt=None))

    def _retry_or_fail(self, number: int, error: Exception) -> None:
        task = self._tasks.pop(number)
        refused = isinstance(error, RemoteError) and error.type is None
        if task.retries_left and not (refused or isinstance(error, MessageTooLargeError)):
            self._send(task.position, task.item, task.retries_left - 1)
        else:
            self._fail(task.position, error)

    def _fail(self, position: int, error: Exception) -> None:
        _add_note(error, f"That was item {position} of the batch.")
        self.answers[position] = error
        if not self._options.return_exceptions:
            raise error
        self._on_result()


def _iterate(items: Any) -> Iterator[Any]:
    with delay_forks():
        from cotal_sync._wire.unstructure import frame_rows, is_from, without_missing

    if is_from(type(items), "pandas", "DataFrame"):
        return frame_rows(items)
    if is_from(type(items), "pandas", "Series"):
        return iter(without_missing(items))
    if isinstance(items, str | bytes | Mapping) or not isinstance(items, Iterable):
        raise TypeError(
            f"items must be a list, another iterable or a DataFrame, not {type(items).__name__}; "
            "ask_role() sends one item"
        )
    return iter(items)


def _is_watched() -> bool:
    return ipython_shell() is not None or (sys.stderr is not None and sys.stderr.isatty())


def _progress_bar(role: str, total: int | None) -> Any:
    # A notebook shows stderr as if it were an error.
    stream = sys.stdout if ipython_shell() else sys.stderr
    with delay_forks():  # tqdm imports more to measure the terminal.
        return _bar_class(os.getpid())(desc=role, total=total, unit="item", file=stream, miniters=1)


@cache
def _bar_class(pid: int) -> Any:
    """A process's own kind of bar. tqdm's lock spans forks, and a killed child can keep it."""
    with delay_forks():
        from tqdm import tqdm

    state = {"_lock": new_rlock(), "_instances": weakref.WeakSet(), "monitor_interval": 0}
    return type("Bar", (tqdm,), state)


def _add_note(error: BaseException, note: str) -> None:
    """What ``add_note`` does, which Python 3.10 lacks."""
    vars(error).setdefault("__notes__", []).append(note)
