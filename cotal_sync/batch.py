"""A batch: many items, each asked of a role, with their answers."""

from __future__ import annotations

import contextlib
import math
import os
import sys
import threading
import weakref
from collections import Counter
from collections.abc import Generator, Iterable, Iterator
from functools import cache
from time import monotonic
from typing import Any, NoReturn

from attrs import frozen
from tqdm import tqdm

from cotal_sync._arguments import check_count, check_flag, check_timeout, deadline_after
from cotal_sync._batches.items import Items, Job, Prompt
from cotal_sync._batches.ledger import add_note
from cotal_sync._batches.pacing import MAX_WINDOW
from cotal_sync._batches.results import Result, make_frame
from cotal_sync._batches.run import Run
from cotal_sync._config.options import ASK_TIMEOUT
from cotal_sync._notebook import markup
from cotal_sync._notebook.live import LiveView, Source
from cotal_sync._notebook.shell import ipython_shell
from cotal_sync._runtime.fork_gate import delay_forks
from cotal_sync._runtime.threads import new_rlock
from cotal_sync._session import live_views
from cotal_sync._session.manager import SessionManager
from cotal_sync._wire import names
from cotal_sync._wire.envelopes import route_to
from cotal_sync._wire.schema import json_schema
from cotal_sync.errors import BrokerUnreachableError, CotalTimeoutError, InheritedError, StoreError

# On Windows, Ctrl-C does not interrupt a wait for a lock, so each wait is kept short.
_LOCK_WAIT = 0.1
#: The errors that connecting and storing raise when the deadline of the batch's wait passes.
_CUT_SHORT = (BrokerUnreachableError, CotalTimeoutError, StoreError)


@frozen
class BatchProgress:
    """How far a batch has got. ``total`` is None until an iterator has ended.

    ``by_peer`` counts the answers by the name of the peer that gave them.
    """

    total: int | None
    answered: int
    failed: int
    by_peer: dict[str, int]


class Batch:
    """Items to ask a role about, and their answers so far. ``CotalEndpoint.batch()`` makes one.

    Items are sent only while somebody waits in ``as_completed()``, ``results()`` or
    ``to_frame()``. After an interrupt, the next of those calls goes on where the last one stopped.
    """

    def __init__(
        self,
        sessions: SessionManager,
        role: str,
        items: Any,
        *,
        id: str | None,
        prompt: Prompt | None,
        returns: Any,
        timeout: float | None,
        retries: int,
        concurrency: int | None,
        progress: bool | None,
    ) -> None:
        if id is not None and not names.check_text(id, "id"):
            raise ValueError("id is empty; leave it out, or name the batch")
        if concurrency is not None:
            check_count(concurrency, "concurrency", most=MAX_WINDOW)
        converter = sessions.config.settings.converter
        self._shows_bar = _is_watched() if progress is None else check_flag(progress, "progress")
        self._job = Job(
            sessions=sessions,
            route=route_to("anycast", role),
            id=id,
            returns=returns,
            schema=None if returns is None else json_schema(returns, converter),
            timeout=ASK_TIMEOUT if timeout is None else check_timeout(timeout, least=0.001),
            retries=check_count(retries, "retries", least=0),
            concurrency=concurrency,
            items=Items(items, prompt, converter),
        )
        self._run = Run(self._job)
        self._lock = threading.RLock()
        self._pid = os.getpid()

    @property
    def role(self) -> str:
        """The role that is asked."""
        return self._job.route.target

    @property
    def id(self) -> str | None:
        """The id under which the answers are stored, if it was given one."""
        return self._job.id

    @property
    def progress(self) -> BatchProgress:
        """The counts of the answers that have been collected. This neither sends nor waits."""
        by_peer: Counter[str] = Counter()
        failed = 0
        for result in self._run.ledger.results[:]:
            if result.error:
                failed += len(result.positions)
            else:
                by_peer[result.peer or ""] += len(result.positions)
        return BatchProgress(self._job.items.total, by_peer.total(), failed, dict(by_peer))

    def as_completed(self, timeout: float | None = None) -> Iterator[tuple[int, Any]]:
        """Give each item's position and answer as it comes, beginning with those that have come.

        Args:
            timeout: Seconds for the whole batch. By default there is no limit.

        Returns:
            An iterator of pairs. The second of a pair is a ``Delivery``, or the item's error.

        Raises:
            CotalTimeoutError: The deadline passed. The batch can be waited on again.
            NoReplyError: The role has had no live holder for the whole of an item's timeout.
            CotalError: Any other trouble that every item would meet, such as a stopped endpoint.
        """
        results = self._follow(deadline_after(timeout, math.inf))
        return (pair for result in results for pair in result.answers())

    def results(self, timeout: float | None = None) -> list[Any]:
        """Wait for every item.

        Args:
            timeout: Seconds for the whole batch. By default there is no limit.

        Returns:
            A ``Delivery`` or an error for each item, in the order of the items.

        Raises:
            CotalError: Any of the errors of ``as_completed()``.
        """
        return self._in_order(list(self._follow(deadline_after(timeout, math.inf))))

    def to_frame(self, timeout: float | None = None) -> Any:
        """Wait for every item, and give the answers as a frame with a row for each.

        Args:
            timeout: Seconds for the whole batch. By default there is no limit.

        Returns:
            A frame of the items' library and index. It has a column for each field of the answers,
            or else ``answer``, and then ``error``, ``peer``, ``attempts`` and ``seconds``.

        Raises:
            UsageError: The items are no frame, and none of pandas, polars and pyarrow is installed.
            TypeError: The frame is pyarrow's, and no Arrow type holds all of a column's answers.
            CotalError: Any of the errors of ``as_completed()``.
        """
        return make_frame(list(self._follow(deadline_after(timeout, math.inf))), self._job)

    def retry_failed(self) -> int:
        """Forget the items' errors, so that the next wait on the batch asks those items again.

        Returns:
            How many items had failed.
        """
        with self._locked(math.inf):
            return self._run.ledger.retry_failed()

    def live(self) -> LiveView:
        """Show the progress, failures and peers in a notebook, redrawn until the batch ends.

        The display sends no item, so call it before ``results()`` or ``to_frame()``.

        Returns:
            The view.

        Raises:
            UsageError: This is not a notebook.
        """
        return live_views.show(self._job.sessions, lambda: _BatchSource(self))

    def _repr_html_(self, notes: Iterable[str] = (), alert: str = "") -> str:
        errors: Counter[str] = Counter()
        for result in self._run.ledger.results[:]:
            if result.error and result.positions:
                errors[f"{type(result.error).__name__}: {result.error}"] += len(result.positions)
        progress = self.progress
        title = f"Batch {self.id} for {self.role}" if self.id else f"Batch for {self.role}"
        return markup.batch(title, progress.total, progress.by_peer, errors, notes, alert)

    def delete(self) -> None:
        """Remove the batch's questions and answers from the store, whichever run put them there.

        This object keeps the answers that it has collected.

        Raises:
            StoreError: The store cannot be used.
        """
        with self._locked(math.inf):
            self._run.delete()

    def _map(self, *, return_exceptions: bool) -> list[Any]:
        """The work of ``map_role``: every answer in order, or else the first failure."""
        try:
            with contextlib.closing(self._follow(math.inf)) as results:
                for result in results:
                    if result.error and not return_exceptions:
                        raise result.error
        except BaseException as error:
            add_note(error, "The answers so far are in the endpoint's partial_answers.")
            raise
        return self._in_order(self._run.ledger.results)

    def _answers_so_far(self) -> list[Any]:
        with contextlib.suppress(InheritedError), self._locked(math.inf):
            self._run.collect_arrived()
        return self._in_order(self._run.ledger.results)

    def _in_order(self, results: list[Result]) -> list[Any]:
        answers: list[Any] = [None] * self._job.items.count
        for result in results:
            for position, answer in result.answers():
                answers[position] = answer
        return answers

    def _follow(self, deadline: float) -> Generator[Result, None, None]:
        """Run the batch to its end, and give every result from the first."""
        run, results = self._run, self._run.ledger.results
        given = failed = 0
        try:
            with self._locked(deadline):
                if not run.finished:
                    run.resume(deadline)
            with _new_bar(self.role, self._job.items.total, shown=self._shows_bar) as bar:
                while True:
                    with self._locked(deadline):
                        while given == len(results) and not run.finished and monotonic() < deadline:
                            run.step(deadline)
                        fresh = results[given:]
                        if not fresh and run.finished:
                            return
                    if not fresh:
                        raise _still_running()
                    given += len(fresh)
                    for result in fresh:
                        if result.error:
                            failed += len(result.positions)
                            bar.set_postfix(failed=failed, refresh=False)
                        bar.update(len(result.positions))
                        yield result
        except BaseException:
            # If another thread holds the lock then it is waiting, and the batch goes on.
            if self._pid == os.getpid() and self._lock.acquire(blocking=False):
                try:
                    run.pause()
                finally:
                    self._lock.release()
            raise

    @contextlib.contextmanager
    def _locked(self, deadline: float) -> Iterator[None]:
        if self._pid != os.getpid():
            raise InheritedError("this batch was made before a fork; only the parent may use it")
        while not self._lock.acquire(timeout=_LOCK_WAIT):
            if monotonic() >= deadline:
                raise _still_running()
        try:
            yield
        except _CUT_SHORT as error:
            if monotonic() >= deadline:
                raise _still_running() from error
            raise
        finally:
            self._lock.release()

    def __repr__(self) -> str:
        now = self.progress
        named = "" if self.id is None else f" {names.quoted(self.id)}"
        total = "" if now.total is None else f" of {now.total}"
        counts = f"{now.answered}{total} answered, {now.failed} failed"
        return f"<Batch{named} for role {self.role!r}: {counts}>"

    def __reduce__(self) -> NoReturn:
        raise TypeError("a batch cannot be pickled; give it an id, and make it again with that")


def _still_running() -> CotalTimeoutError:
    return CotalTimeoutError("the batch did not finish in time; wait on it again to go on")


class _BatchSource(Source):
    """The content of a live batch."""

    def __init__(self, batch: Batch) -> None:
        self.title = f"batch {batch.id or id(batch)}"
        self._batch = batch

    def refresh(self) -> None:
        progress = self._batch.progress
        self.is_finished = progress.answered + progress.failed == progress.total

    def html(self, notes: list[str], alert: str) -> str:
        return self._batch._repr_html_(notes, alert)


def _new_bar(role: str, total: int | None, *, shown: bool) -> Any:
    """A progress bar. Unless it is ``shown``, it does nothing."""
    make = _bar_class(os.getpid())
    if not shown:
        return make(disable=True)
    # A notebook shows stderr as if it were an error.
    stream = sys.stdout if ipython_shell() else sys.stderr
    with delay_forks():  # tqdm imports more to measure the terminal.
        return make(desc=role, total=total, unit="item", file=stream, miniters=1)


def _is_watched() -> bool:
    return ipython_shell() is not None or (sys.stderr is not None and sys.stderr.isatty())


@cache
def _bar_class(pid: int) -> Any:
    """A tqdm class for one process. tqdm's own lock spans forks, and a killed child can keep it."""
    state = {"_lock": new_rlock(), "_instances": weakref.WeakSet(), "monitor_interval": 0}
    return type("Bar", (tqdm,), state)
