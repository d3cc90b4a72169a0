"""How many items go in a chunk, how many tasks are in flight, and when each one times out.

An agent's credential cannot see a role's queue, so all three follow from the answers. The queue is
first in, first out: when a task is answered, a worker has taken every earlier one.
"""

from __future__ import annotations

import math
from collections import OrderedDict, deque
from itertools import takewhile

#: The most tasks in flight. By default the broker lets an inbox have this many unacknowledged DMs.
MAX_WINDOW = 1000

_PROBE_WAIT = 0.05
# A quicker task counts as taking this long, so that enough are in flight to hide the round trips.
_SHORTEST_TASK = 0.01
#: A round is a window's worth of answers, and at least this many.
_SHORTEST_ROUND = 8
#: The rounds between measurements of the quickest task, and the answers in each measurement.
_MEASURE_EVERY = 16
_SAMPLES = 4
#: For how many further timeouts a task that has timed out may still be occupying its worker.
_OVERRUN = 2


class ChunkSize:
    """How many items to put in the next chunk, so that it takes about ``seconds`` and fits.

    The first chunk is a probe with one item, since nothing is known yet. If a worker then reports
    1 ms for an item and ``seconds`` is 0.05, the next chunk holds 50.
    """

    def __init__(self, seconds: float, most: int, limit: int, now: float) -> None:
        self.seconds = seconds
        #: If the first probe has no answer by then, items are slow, and each thread gets a probe.
        self.probe_deadline = now + _PROBE_WAIT
        #: The most bytes in a chunk or its reply.
        self.limit = limit
        self._most = most
        self._by_time = 1.0
        self._by_question = self._by_reply = math.inf

    @property
    def count(self) -> int:
        return max(1, int(min(self._most, self._by_time, self._by_question, self._by_reply)))

    @property
    def is_known(self) -> bool:
        """Whether any chunk has been answered."""
        return self._by_reply != math.inf

    def window(self, threads: int, now: float) -> int:
        """How many chunks to keep in flight."""
        if self.is_known:
            return 2 * threads  # Each thread has one to work on, and one on its way.
        return 1 if now < self.probe_deadline else threads

    def note_question(self, count: int, size: int) -> None:
        self._by_question = 0.95 * self.limit * count / size

    def note_reply(self, count: int, size: int, seconds: float) -> None:
        # Aim at half the limit: answers that do not fit in a reply must be worked out again.
        self._by_reply = 0.5 * self.limit * count / size
        estimate = self.seconds * count / max(seconds, 1e-6)
        # A small chunk's time is mostly overhead, so only a chunk that overran lowers the size.
        self._by_time = max(estimate, self._by_time) if seconds < self.seconds else estimate


class BatchWindow:
    """The number of tasks to keep in flight: those that the workers run at once, and half more.

    Each answer shows how many tasks were running at once. Say that the quickest task takes 1 s.
    Task 9 is answered while task 4 is not, and two others were answered in the last second. Then
    four were running, and the window becomes 4 + 2 + 1. While that count keeps growing, the window
    is doubled instead.

    Time in the queue makes tasks look slower than they are. So now and then the window shrinks
    until no task waits, and the quickest time is measured again.
    """

    def __init__(self, workers: int) -> None:
        self._least = min(MAX_WINDOW, max(1, workers))
        self._quickest = math.inf
        self._answered_at: deque[float] = deque()
        #: When the latest measurement began, and how many answers it still needs.
        self._measuring_since = -math.inf
        self._samples_wanted = 1
        self._rounds_since_measuring = 0
        #: The most tasks seen running at once in this round of answers, and in the one before.
        self._running = self._least
        self._ran_before = 0
        self._left_in_round = _SHORTEST_ROUND
        self._quickest_in_round = math.inf
        self._growing = True
        self.size = min(MAX_WINDOW, self._least + 1)

    def is_busy(self, now: float) -> bool:
        """Whether answers are coming so quickly that the window holds many for each worker."""
        recent = self._answered_at
        return len(recent) >= 2 * self._least + 4 and now - recent[-1] < _SHORTEST_TASK / 2

    def note_answer(self, sent_at: float, now: float, overtaken: int) -> None:
        """``overtaken`` is how many earlier tasks are still unanswered."""
        answered_at = self._answered_at
        answered_at.append(now)
        if sent_at < self._measuring_since:
            return
        seconds = max(_SHORTEST_TASK, now - sent_at)
        self._quickest = min(self._quickest, seconds)
        if self._samples_wanted > 1:
            self._samples_wanted -= 1
            return
        while answered_at[0] <= now - self._quickest:
            answered_at.popleft()
        self._running = max(self._running, overtaken + len(answered_at))
        running = max(self._running, self._ran_before)
        spare = running if self._growing else running // 2
        self.size = min(MAX_WINDOW, running + spare + 1)
        self._quickest_in_round = min(self._quickest_in_round, seconds)
        self._left_in_round -= 1
        if self._left_in_round == 0:
            self._end_round(now, running)

    def _end_round(self, now: float, running: int) -> None:
        self._growing = self._running > self._ran_before * 1.25
        self._rounds_since_measuring += 1
        # The queue can stretch a task by size / running. Twice that means the work has slowed.
        slowed = self._quickest_in_round > 2 * self._quickest * self.size / running
        due = self._rounds_since_measuring >= _MEASURE_EVERY and self._quickest > _SHORTEST_TASK
        self._ran_before = self._running
        self._running = self._least
        self._left_in_round = max(_SHORTEST_ROUND, self.size)
        self._quickest_in_round = math.inf
        if slowed or due:
            self._quickest = math.inf
            self._measuring_since = now
            self._samples_wanted = _SAMPLES
            self._rounds_since_measuring = 0
            self.size = max(self._least, self._ran_before * 2 // 3)


class TaskTimeouts:
    """The deadlines of a batch's tasks, which are numbered in the order that they were sent.

    Time in the queue must not count, so a task's clock starts when a worker must have taken it.
    That is certain once a later task has been answered. It is likely once there are more workers
    than unanswered tasks ahead of it. But a worker may have left, so a clock that was started for
    the second reason starts again whenever an earlier task is answered.
    """

    def __init__(self, timeout: float, workers: int) -> None:
        self._timeout = timeout
        self.workers = max(1, workers)
        self._highest_answered = -1
        self._queued: OrderedDict[int, None] = OrderedDict()
        #: The tasks whose clocks have started, each with its deadline, earliest first.
        self._running: OrderedDict[int, float] = OrderedDict()
        #: Those that have timed out, each with the time until which it counts as running.
        self._overrunning: OrderedDict[int, float] = OrderedDict()

    def longest_wait(self) -> float:
        """Seconds by which a task that is sent now is sure to have been answered or timed out."""
        ahead = len(self._queued) + len(self._running) + len(self._overrunning)
        return (ahead + 1) * (1 + _OVERRUN) * self._timeout

    def add(self, number: int) -> None:
        self._queued[number] = None

    def note_answer(self, number: int, now: float) -> int:
        """Returns how many earlier tasks are still running."""
        while self._queued and next(iter(self._queued)) < number:
            self._start_next(now)
        self.remove(number)
        self._highest_answered = max(self._highest_answered, number)
        for later in list(takewhile(self._highest_answered.__lt__, reversed(self._running))):
            self._running[later] = max(self._running[later], now + self._timeout)
        return sum(1 for _ in takewhile(number.__gt__, self._running))

    def remove(self, number: int) -> None:
        self._queued.pop(number, None)
        self._running.pop(number, None)
        self._overrunning.pop(number, None)

    def expire(self, now: float) -> list[int]:
        """Move on to this time, and return the tasks that have timed out."""
        expired = _pop_due(self._running, now)
        for number in expired:
            self._overrunning[number] = now + _OVERRUN * self._timeout
        _pop_due(self._overrunning, now)
        while self._queued and len(self._running) + len(self._overrunning) < self.workers:
            self._start_next(now)
        return expired

    def next_deadline(self) -> float:
        """When to call ``expire`` again."""
        tables = self._running, self._overrunning
        return min(next(iter(table.values()), math.inf) for table in tables)

    def _start_next(self, now: float) -> None:
        number, _ = self._queued.popitem(last=False)
        self._running[number] = now + self._timeout


def _pop_due(deadlines: OrderedDict[int, float], now: float) -> list[int]:
    due = list(takewhile(lambda number: deadlines[number] <= now, deadlines))
    for number in due:
        del deadlines[number]
    return due
