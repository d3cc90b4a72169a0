"""Runs a batch: sends its items as tasks, times those out, and collects their replies.

A run has no thread of its own. Whoever waits on the batch calls ``step``, so items are sent only
while somebody waits. The ``Ledger`` has the items that are not in flight.
"""

from __future__ import annotations

import contextlib
import itertools
import math
from collections import defaultdict, deque
from collections.abc import Sequence
from concurrent.futures import Future
from functools import partial
from time import monotonic
from typing import Any, NoReturn

from msgspec.structs import replace

from cotal_sync._arguments import MAX_SECONDS
from cotal_sync._batches.asking import AlreadyAsked, StoredTasks, Task, TurnAsk
from cotal_sync._batches.items import Job
from cotal_sync._batches.ledger import BLOCK, Ledger
from cotal_sync._batches.pacing import MAX_WINDOW, BatchWindow, TaskTimeouts
from cotal_sync._batches.results import Result
from cotal_sync._batches.writing import TaskWriter
from cotal_sync._runtime.threads import Waiter
from cotal_sync._store.batches import StoredTask
from cotal_sync._turns.client import Question
from cotal_sync._turns.queue import MAX_OPEN
from cotal_sync.delivery import Delivery
from cotal_sync.errors import (
    CotalError,
    DataMismatchError,
    MessageTooLargeError,
    NoReplyError,
    NotSentError,
    OutcomeUnknownError,
    PeerFailedError,
    RemoteError,
    SendTimeoutError,
    TurnCancelledError,
)

_FROM_A_HOLDER = (Delivery, RemoteError, PeerFailedError)
#: The outcomes that concern one task. Any other error would befall every task, and is raised.
_TASK_OUTCOMES = (
    *_FROM_A_HOLDER,
    NoReplyError,
    NotSentError,
    OutcomeUnknownError,
    DataMismatchError,
    TurnCancelledError,
)
#: While answers come quickly, they are collected at this interval and not one by one.
_COLLECT_INTERVAL = 0.002


class Run:
    """The state of one batch. One thread at a time may call its methods."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._writer = TaskWriter(job)
        self.ledger = Ledger(job, self._writer)
        self._stored = StoredTasks(job)
        #: The tasks in flight, by number. A task that has timed out is no longer among them.
        self._tasks: dict[int, Task] = {}
        self._numbers = itertools.count()
        #: The tasks that have ended, each with its number and the time. The loop thread appends.
        self._ended: deque[tuple[int, Task, float]] = deque()
        self._waiter: Waiter[None] | None = None
        #: Since when the role has had neither a live holder nor an answer, as far as is known.
        self._vacant_since = -math.inf
        #: When the present wait on the batch ends.
        self._deadline = math.inf
        self._is_paused = False
        self._window = BatchWindow(0)
        self._timeouts = TaskTimeouts(job.timeout, 0)

    @property
    def finished(self) -> bool:
        return not (self._tasks or self.ledger.suspects or self._has_unsent())

    def resume(self, deadline: float) -> None:
        """Begin a wait: collect what has arrived, and let the queued questions go."""
        self._deadline = deadline
        self.collect_arrived()
        if self._job.id is not None:
            self._stored.load(self._call_deadline())
        for ask in self._turn_asks():
            ask.set_waiting(is_waiting=True)
        self._is_paused = False

    def step(self, deadline: float) -> None:
        """Send one task, collect one answer, or wait for an answer until the deadline."""
        if self._is_paused:  # Another wait on this batch has given up.
            self.resume(deadline)
        self._deadline = deadline
        ledger, now = self.ledger, monotonic()
        has_room = len(self._tasks) < self._window_size(now)
        try:
            if now > self._writer.stale_at:
                self._read_holders()
            elif has_room and ledger.suspects and not self._has_suspect_in_flight():
                self._send_next(ledger.suspects)
            elif has_room and self._has_unsent():
                self._send_next(ledger.queue)
            elif self._ended:
                self._collect_next()
            elif expired := self._timeouts.expire(now):
                for number in expired:
                    self._time_out(number)
            else:
                self._wait(now)
        except BaseException:
            self._repair()  # At once, since another waiting thread may take the next step.
            raise

    def _wait(self, now: float) -> None:
        """Wait for a task to end, or for the next moment at which there is something to do."""
        chunk_size = self._writer.chunk_size
        deadline = min(self._deadline, self._timeouts.next_deadline())
        if self._has_unsent():
            deadline = min(deadline, self._writer.stale_at)
        if chunk_size and not chunk_size.is_known and now < chunk_size.probe_deadline:
            deadline = min(deadline, chunk_size.probe_deadline)
        waiter: Waiter[None] = Waiter()
        if not (chunk_size or self._job.concurrency) and self._window.is_busy(now):
            # The window has work for longer than this, and each wake-up costs a thread switch.
            deadline = min(deadline, now + _COLLECT_INTERVAL)
        else:
            self._waiter = waiter
        if not self._ended:
            waiter.wait(deadline)

    def collect_arrived(self) -> None:
        """Collect the answers that came while nobody waited, and send nothing."""
        while self._ended:
            # An error that would have ended the last wait is stale now. Its items are queued again.
            with contextlib.suppress(CotalError):
                self._collect_next()

    def pause(self) -> None:
        """Hold back the tasks that have not been sent, since nobody is waiting any longer."""
        self._is_paused = True
        for number, task in list(self._tasks.items()):
            if isinstance(task.ask, Future) and task.ask.cancel():
                self._drop(number)
        self._stored.pause(self._turn_asks())
        self._repair()

    def delete(self) -> None:
        """Delete the stored tasks. Their items that have no result yet go back in the queue."""
        for number, task in list(self._tasks.items()):
            if isinstance(task.ask, TurnAsk):
                self._drop(number)
        self._stored.delete()
        self.pause()

    def _repair(self) -> None:
        for number in self.ledger.repair(self._tasks):
            self._drop(number)

    def _call_deadline(self) -> float:
        """A call to the broker or the store has the endpoint's timeout, but ends with the wait."""
        return min(self._deadline, self._job.sessions.deadline(None))

    def _turn_asks(self) -> list[TurnAsk]:
        return [task.ask for task in self._tasks.values() if isinstance(task.ask, TurnAsk)]

    # Sending.

    def _has_unsent(self) -> bool:
        return bool(self.ledger.queue) or self._job.items.count != self._job.items.total

    def _has_suspect_in_flight(self) -> bool:
        return any(task.positions[0] in self.ledger.crashes for task in self._tasks.values())

    def _read_holders(self) -> None:
        was_vacant = not self._writer.holders.live
        self._writer.read_holders(self._deadline)
        holders = self._writer.holders
        if holders.live:
            self._vacant_since = math.inf
            self._timeouts.workers = holders.threads or holders.live
            if was_vacant:
                self._window = BatchWindow(holders.live)

    def _window_size(self, now: float) -> int:
        holders, chunk_size = self._writer.holders, self._writer.chunk_size
        if self._job.concurrency:
            return self._job.concurrency
        if chunk_size:
            return min(MAX_WINDOW, chunk_size.window(holders.threads, now))
        if 0 < holders.agents == holders.live:
            # Tasks for agents are queued in the store, and each goes to the first free agent.
            return min(MAX_WINDOW, MAX_OPEN * holders.agents)
        return self._window.size

    def _send_next(self, queue: deque[Sequence[int]]) -> None:
        """Send a task with the first items of a queue, or with new items if the queue is empty."""
        most = self._writer.chunk_size.count if self._writer.chunk_size else 1
        positions = queue.popleft() if queue else self._job.items.read(most)
        if not positions:
            return
        try:
            self._stored.check_unasked(positions[:most])
            count = self._send(positions[:most])
        except AlreadyAsked:
            self._adopt_next(positions)
            return
        if rest := positions[count:]:
            queue.appendleft(rest)

    def _send(self, positions: Sequence[int]) -> int:
        """Send the first items as a task, or else fail the first item. Returns the item count."""
        count, content = self._writer.write(positions)
        failures = self.ledger.failures.get(positions[0], 0)
        if isinstance(content, str):
            try:
                task = self._ask(positions[:count], failures + 1, content)
            except (MessageTooLargeError, SendTimeoutError) as error:
                if isinstance(error, SendTimeoutError) and monotonic() >= self._deadline:
                    raise  # The wait has run out, which is no failure of the item.
                content = error
            else:
                self._add_task(task)
                return count
        self.ledger.fail(Result(positions[:1], failures), content)
        return 1

    def _ask(self, positions: Sequence[int], attempts: int, content: str) -> Task:
        job, holders, now = self._job, self._writer.holders, monotonic()
        is_chunk = self._writer.chunk_size is not None
        # Only a turn tells an agent the schema, and an agent may yet take a vacant role.
        for_agent = holders.agents or (job.schema and not holders.live)
        if for_agent or job.id is not None:
            question = Question(job.route, content)
            if for_agent:  # The turn's own retries go to another agent, if there is one.
                retries = max(0, job.retries + 1 - attempts)
                question = replace(question, schema=job.schema, retries=retries)
            row = StoredTask("", b"".join(job.keys(positions)), attempts, is_chunk)
            ask = self._stored.start(question, row, self._call_deadline())
            return Task(positions, attempts, is_chunk, now, ask)
        # The batch times the task out itself. This later deadline only frees the ask's memory.
        limit = self._timeouts.longest_wait()
        deadline = now + limit if limit <= MAX_SECONDS else math.inf
        session = job.sessions.connected(min(deadline, self._deadline))
        future = session.ask_later(job.route, content, deadline)
        return Task(positions, attempts, is_chunk, now, future)

    def _adopt_next(self, positions: Sequence[int]) -> None:
        """Take over the first stored task that has any of these items, and queue the other items.

        This reads ahead, so that all the items of a stored chunk are taken from it at once.
        """
        job, queue, offered = self._job, self.ledger.queue, self._stored.offered
        if not queue:
            positions = [*positions, *job.items.read(job.items.total or BLOCK)]
        by_task: dict[StoredTask | None, list[int]] = defaultdict(list)
        for position, key in zip(positions, job.keys(positions), strict=True):
            by_task[offered[key][0] if key in offered else None].append(position)
        self.ledger.enqueue(by_task.pop(None, []))
        first, *others = by_task.values()
        queue.extendleft(reversed(others))  # Later steps adopt these, one task at a time.
        if task := self._stored.adopt(first):
            self._add_task(task)
        else:
            queue.append(first)
        for key in job.keys(first):  # This comes last, so that Ctrl-C loses no stored answer.
            del offered[key]

    def _add_task(self, task: Task) -> None:
        number = next(self._numbers)
        try:
            task.watch(partial(self._note_end, number, task))
            self._timeouts.add(number)
            self._tasks[number] = task
        except BaseException:
            # The task is not in ``_tasks``, so ``pause`` would miss it and its question be sent.
            if isinstance(task.ask, TurnAsk):
                self._stored.pause([task.ask])
            raise
        # This comes last: if Ctrl-C strikes earlier, the next wait finds the turn in the store.
        if isinstance(task.ask, TurnAsk):
            self._stored.taken.add(task.ask.turn.id)

    # Collecting.

    def _note_end(self, number: int, task: Task) -> None:
        self._ended.append((number, task, monotonic()))
        if waiter := self._waiter:
            waiter.succeed(None)

    def _collect_next(self) -> None:
        number, task, ended_at = self._ended[0]
        outcome = task.outcome()
        is_open = number in self._tasks  # False if the task has timed out.
        # An earlier run's task does not show how fast the holders are, or that any is live.
        if task.offsets is None and isinstance(outcome, _FROM_A_HOLDER):
            self._vacant_since = math.inf
            overtaken = self._timeouts.note_answer(number, ended_at)
            if is_open:
                self._window.note_answer(task.sent_at, ended_at, overtaken)
        is_fatal = not isinstance(outcome, _TASK_OUTCOMES)
        if is_open and not is_fatal:
            self.ledger.settle(task, outcome, ended_at - task.sent_at)
        elif isinstance(task.ask, TurnAsk) and isinstance(outcome, Delivery):
            self._stored.offer(task.ask.stored)  # A retry of its items takes this late answer.
            self.ledger.regroup(task.positions)  # Items sent alone would each load the whole reply.
        self._drop(number)
        self._ended.popleft()
        if is_open and is_fatal:
            self._give_up(task, outcome)

    def _give_up(self, task: Task, error: Exception) -> NoReturn:
        """End the wait on the batch. A later wait goes on with the task's turn, if it has one."""
        if isinstance(task.ask, TurnAsk):
            self._stored.pause([task.ask])
            self._stored.offer(task.ask.stored)
        self.ledger.queue.append(task.positions)
        raise error

    def _drop(self, number: int) -> None:
        self._tasks.pop(number, None)
        self._timeouts.remove(number)

    def _time_out(self, number: int) -> None:
        if (task := self._tasks.pop(number, None)) is None:
            return
        job, now = self._job, monotonic()
        what = f"no answer from role {job.route.target!r} in {job.timeout:g} s"
        self._read_holders()
        if not self._writer.holders.live:
            self._vacant_since = min(self._vacant_since, now)
        if isinstance(task.ask, Future):
            task.ask.cancel()
        # The role must stay vacant for a whole timeout, since its worker may only be restarting.
        if self._vacant_since <= now - job.timeout and task.attempts > job.retries:
            # End the wait, or each remaining item would wait for a timeout of its own.
            why = "the roster shows no live holder; check its name, its workers and the connection"
            error = NoReplyError(f"{what}, and {why}", receipt=None, reason="no-holder")
            self._give_up(task, error)
        outcome: Any = NoReplyError(f"{what}; it may still be running", receipt=None)
        if isinstance(task.ask, TurnAsk):
            self._stored.pause([task.ask])
            outcome = task.outcome()  # This error carries the turn, which may yet be answered.
            if not isinstance(outcome, _TASK_OUTCOMES):
                self._give_up(task, outcome)
        self.ledger.settle(task, outcome, job.timeout)
