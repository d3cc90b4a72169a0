"""The future of an ask that goes on as a turn. No thread waits for it."""

from __future__ import annotations

import asyncio
import contextlib
import math
from collections.abc import Callable
from functools import partial
from time import monotonic

from cotal_sync._runtime.futures import Promise
from cotal_sync._runtime.threads import Latch
from cotal_sync._turns.follower import Watch
from cotal_sync._turns.passes import TurnNews
from cotal_sync._wire.jsontext import Json
from cotal_sync.conversation import Turn
from cotal_sync.delivery import Delivery
from cotal_sync.errors import CotalError, SendTimeoutError

#: Seconds that a cancel waits for a start under way, which takes long if the broker is silent.
_CANCEL_TIMEOUT = 0.5


class TurnFuture:
    """Settles a promise from a turn. It is made on the loop, and its steps are brief jobs.

    ``start`` commits the turn, or returns None if it has passed the promise on to a quick ask.
    """

    def __init__(
        self,
        promise: Promise[Delivery],
        start: Callable[[], Turn | None],
        deliver: Callable[[int, Json], Delivery],
        run_job: Callable[[Callable[[], None], object], None],
        deadline: float,
    ) -> None:
        self._promise = promise
        self._start = start
        self._deliver = deliver
        self._run_job = run_job
        self._deadline = deadline
        #: One ticket, for whichever comes first: the start, the deadline or a cancel.
        self._ticket = [True]
        self._started = Latch()
        self._turn: Turn | None = None
        self._unwatch: Callable[[], object] = lambda: None
        self._loop = asyncio.get_running_loop()
        self._timer: asyncio.TimerHandle | None = None

    def begin(self, order_key: object) -> None:
        """Questions with the same key enter the queue in the order of these calls."""
        self._promise.future.may_cancel = self._withdraw
        # A cancelled promise counts against the limit on pending futures until begin() is called.
        self._promise.future.add_done_callback(lambda _: self._promise.begin())
        if self._deadline < math.inf:
            self._timer = self._loop.call_later(self._deadline - monotonic(), self._on_deadline)
        self._run_job(self._start_turn, order_key)

    def _take_ticket(self) -> bool:
        try:
            return self._ticket.pop()  # This is atomic, and unlike a lock it is safe under gevent.
        except IndexError:
            return False

    def _start_turn(self) -> None:
        try:
            if self._promise.future.cancelled() or not self._take_ticket():
                return
            self._turn = self._start()
            if self._turn:
                watch = Watch(self._turn.id, self._on_news, deadline=self._deadline)
                self._unwatch = self._turn._access.client().watch(watch)
        except BaseException as error:
            self._promise.fail(error)
        finally:
            self._started.set()

    def _withdraw(self) -> bool:
        """Whether the question is now sure never to be sent. The thread that cancels calls this."""
        if self._take_ticket():
            return True
        if not self._started.wait(min(self._deadline, monotonic() + _CANCEL_TIMEOUT)):
            return False  # The turn may yet be committed.
        # Stop watching first. Otherwise the turn's cancellation would fail the future.
        self._unwatch()
        if self._turn is None:
            return not self._promise.future.done()
        client = self._turn._access.client()
        with contextlib.suppress(CotalError):
            if client.cancel(self._turn.id, only_if_unsent=True):
                return True
        self._unwatch = client.watch(Watch(self._turn.id, self._on_news, deadline=self._deadline))
        return False

    def _on_news(self, news: TurnNews | CotalError) -> None:
        if isinstance(news, CotalError):
            news.turn = self._turn
            self._promise.fail(news)
        elif news.record.finished:
            self._run_job(partial(self._settle, news), None)
        else:
            return
        if self._timer:
            self._timer.cancel()

    def _on_deadline(self) -> None:
        if self._take_ticket():
            self._promise.fail(SendTimeoutError("the question could not be queued in time"))
        else:
            self._run_job(partial(self._settle, None), None)

    def _settle(self, news: TurnNews | None) -> None:
        self._started.wait(math.inf)
        self._unwatch()
        turn = self._turn
        if turn is None or not self._promise.begin():
            return
        try:
            with turn._attach_to_errors():
                if news is None:
                    turn._stop_wanting()
                self._promise.succeed(self._deliver(*turn._outcome(news)))
        except BaseException as error:
            self._promise.fail(error)
