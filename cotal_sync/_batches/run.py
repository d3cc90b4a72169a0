"""Runs a batch: sends its items as tasks, times those out, and collects their replies.

A run has no thread of its own. Whoever waits on the batch calls ``step``, so items are sent only
while somebody waits. The ``Ledger`` has the items that are not in flight.
"""

from __future__ import annotations

import contextlib
import itertools
import math
from collections import deque
from collections.abc import Sequence
from functools import partial
from time import monotonic
from typing import Any, NoReturn

from msgspec.structs import replace

from cotal_sync._arguments import MAX_SECONDS
from cotal_sync._batches.asking import AlreadyAsked, QuickAsk, StoredTasks, TurnAsk
from cotal_sync._batches.items import KEY_SIZE, Items
from cotal_sync._batches.ledger import BLOCK, BatchOptions, Ledger, Task, Work
from cotal_sync._batches.pacing import MAX_WINDOW, BatchWindow, TaskTimeouts
from cotal_sync._batches.results import Result
from cotal_sync._batches.writing import TaskWriter
from cotal_sync._runtime.threads import Waiter
from cotal_sync._session.manager import SessionManager
from cotal_sync._store.batches import StoredTask
from cotal_sync._turns.client import Question
from cotal_sync._turns.queue import MAX_OPEN
from cotal_sync._wire import jsontext
from cotal_sync._wire.envelopes import route_to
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

    def __init__(self, sessions: SessionManager, items: Items, options: BatchOptions) -> None:
        self.items = items
        self._writer = TaskWriter(sessions, items, options.role, options.timeout)
        self.ledger = Ledger(items, self._writer, options)
        self._sessions = sessions
        self._options = options
        self._route = route_to("anycast", options.role)
        self._tasks: dict[int, Task] = {}
        self._numbers = itertools.count()
        #: The tasks that have ended, each by number and with the time. The loop thread appends.
        self._ended: deque[tuple[int, float]] = deque()
        self._stored = StoredTasks(sessions, self._route, options.id)
        #: Tasks whose items have a timeout error, but whose answers may still come.
        self._timed_out: dict[int, Task] = {}
        self._waiter: Waiter[None] | None = None
        #: Since when the role has had neither a live holder nor an answer, as far as is known.
        self._vacant_since = -math.inf
        #: When the present wait on the batch ends.
        self._deadline = math.inf
        self._is_paused = False
        self._window = BatchWindow(0)
        self._timeouts = TaskTimeouts(options.timeout, 0)

    @property
    def finished(self) -> bool:
        is_busy = self._tasks or self.ledger.queue or self.ledger.suspects
        return not is_busy and self.items.count == self.items.total

    def resume(self, deadline: float) -> None:
        """Begin a wait: collect what has arrived, and let the queued questions go."""
        self._deadline = deadline
        self.collect_arrived()
        if self._options.id is not None:
            self._stored.load(self._call_deadline())
        for ask in self._turn_asks():
            ask.set_waiting(is_waiting=True)
        self._is_paused = False

    def step(self, deadline: float) -> None:
        """Send one task, collect one answer, or wait for one until the deadline."""
        if self._is_paused:  # Another wait on this batch has given up.
            self.resume(deadline)
        self._deadline = deadline
        try:
            self._step(deadline)
        except BaseException:
            self._repair()  # At once, since another waiting thread may take the next step.
            raise

    def _step(self, deadline: float) -> None:
        if monotonic() > self._writer.stale_at:
            self._read_holders()
            if monotonic() >= deadline:
                return
        ledger, now = self.ledger, monotonic()
        has_work = ledger.queue or self.items.count != self.items.total
        has_room = len(self._tasks) < self._window_size(now)
        if has_room and ledger.suspects and not any(map(ledger.is_suspect, self._tasks.values())):
            ledger.queue.appendleft(ledger.suspects.popleft())
            self._send_next()
        elif has_room and has_work:
            self._send_next()
        elif self._ended:
            self._collect_next()
        elif expired := self._timeouts.expire(monotonic()):
            for number in expired:
                self._time_out(number)
        else:
            self._wait(now, min(deadline, self._writer.stale_at) if has_work else deadline)

    def _wait(self, now: float, deadline: float) -> None:
        """Wait for a task to end, or for the next moment at which there is something to do."""
        chunk_size = self._writer.chunk_size
        deadline = min(deadline, self._timeouts.next_deadline())
        if chunk_size and not chunk_size.is_known and now < chunk_size.probe_deadline:
            deadline = min(deadline, chunk_size.probe_deadline)
        waiter: Waiter[None] = Waiter()
        if not (chunk_size or self._options.concurrency) and self._window.is_busy(now):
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
            if isinstance(task.ask, QuickAsk) and task.ask.cancel():
                self._drop(number)
        self._stored.pause(self._turn_asks())
        self._repair()

    def _repair(self) -> None:
        """Put each item in exactly one place again, since Ctrl-C can end a step at any line."""
        placed = {position for result in self.ledger.results for position in result.positions}
        for number, task in list(self._tasks.items()):
            if placed.isdisjoint(task.positions):
                placed.update(task.positions)
            else:
                self._drop(number)
        self.ledger.queue_all_but(placed)

    def retry_failed(self) -> int:
        """Queue the items that have failed, and return how many they are."""
        for number, task in list(self._timed_out.items()):
            if isinstance(task.ask, TurnAsk) and task.ask.has_ended:  # It may have been answered.
                self._stored.offer(task.ask.stored)
                del self._timed_out[number]
        return self.ledger.retry_failed()

    def delete(self) -> None:
        """Delete the stored tasks. Their items that have no result yet go back in the queue."""
        for number, task in list(self._tasks.items()):
            if isinstance(task.ask, TurnAsk):
                self._drop(number)
        self._stored.delete()
        self.pause()

    def _call_deadline(self) -> float:
        """A call to the broker or the store has the endpoint's timeout, but ends with the wait."""
        return min(self._deadline, self._sessions.deadline(None))

    def _turn_asks(self) -> list[TurnAsk]:
        return [task.ask for task in self._tasks.values() if isinstance(task.ask, TurnAsk)]

    # Sending.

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
        if self._options.concurrency:
            return self._options.concurrency
        if chunk_size:
            return min(MAX_WINDOW, chunk_size.window(holders.threads, now))
        if 0 < holders.agents == holders.live:
            # These wait in the store, from where each goes to the first agent that is free.
            return min(MAX_WINDOW, MAX_OPEN * holders.agents)
        return self._window.size

    def _send_next(self) -> None:
        queue = self.ledger.queue
        count = self._writer.chunk_size.count if self._writer.chunk_size else 1
        work = queue.popleft() if queue else Work(self.items.read(count))
        positions = work.positions[: 1 if work.alone else count]
        if not positions:
            return
        if work.stored:
            self._adopt(work, work.stored)
            return
        try:
            if self._stored.offered and self._stored.has_any(self._keys(positions)):
                raise AlreadyAsked
            count = self._send(positions, work.attempts)
        except AlreadyAsked:
            self._match_stored_tasks(work)
            return
        if rest := work.positions[count:]:
            queue.appendleft(replace(work, positions=rest))

    def _send(self, positions: Sequence[int], attempts: int) -> int:
        """Send the first items as a task, or fail the very first. Returns how many are done."""
        is_chunk = self._writer.chunk_size is not None
        count, content = self._writer.write(positions)
        positions = positions[:count]
        sent_at = monotonic()
        if isinstance(content, str):
            try:
                ask = self._ask(positions, attempts + 1, content, is_chunk=is_chunk)
            except (MessageTooLargeError, SendTimeoutError) as error:
                content = error
            else:
                self._add_task(Task(positions, attempts + 1, is_chunk, sent_at, ask))
                return count
        self.ledger.fail(Result(positions[:1], attempts, error=content))
        return 1

    def _ask(
        self, positions: Sequence[int], attempts: int, content: str, *, is_chunk: bool
    ) -> QuickAsk | TurnAsk:
        options = self._options
        # Only a turn tells an agent the schema, and an agent may yet take a vacant role.
        holders = self._writer.holders
        for_agent = holders.agents or (options.schema and not holders.live)
        if for_agent or options.id is not None:
            question = Question(self._route, content)
            if for_agent:  # The turn's own retries go to another agent, if there is one.
                retries = max(0, options.retries + 1 - attempts)
                question = question._replace(schema=options.schema, retries=retries)
            task = StoredTask("", b"".join(self._keys(positions)), attempts, is_chunk)
            return self._stored.start(question, task, self._call_deadline())
        # The batch times the task out itself. This later deadline only frees the ask's memory.
        limit = self._timeouts.longest_wait()
        deadline = monotonic() + limit if limit <= MAX_SECONDS else math.inf
        session = self._sessions.connected(min(deadline, self._deadline))
        return QuickAsk(session.ask_later(self._route, content, deadline))

    def _add_task(self, task: Task) -> None:
        number = next(self._numbers)
        try:
            task.ask.watch(partial(self._note_end, number))
            self._timeouts.add(number)
            self._tasks[number] = task
        except BaseException:
            # ``pause`` would not find this task, whose watch would have its question sent.
            if isinstance(task.ask, TurnAsk):
                self._stored.pause([task.ask])
            raise
        # This comes last: if Ctrl-C strikes earlier, the next wait finds the turn in the store.
        if isinstance(task.ask, TurnAsk):
            self._stored.taken.add(task.ask.turn.id)

    def _note_end(self, number: int) -> None:
        self._ended.append((number, monotonic()))
        if waiter := self._waiter:
            waiter.succeed(None)

    # Resuming.

    def _keys(self, positions: Sequence[int]) -> list[bytes]:
        if self._options.id is None:
            return [position.to_bytes(KEY_SIZE, "big") for position in positions]
        return self.items.keys(positions, jsontext.dump(self._options.schema))

    def _match_stored_tasks(self, work: Work) -> None:
        """Queue some items again, each with the stored task that has it, if one does.

        This reads ahead, so that all the items of a stored chunk are taken from it at once.
        """
        ahead = self.items.read(self.items.total or BLOCK)
        found: dict[StoredTask, tuple[list[int], list[int]]] = {}
        unasked: list[int] = []
        positions = [*work.positions, *ahead]
        for position, key in zip(positions, self._keys(positions), strict=True):
            if offer := self._stored.offered.pop(key, None):
                own, offsets = found.setdefault(offer[0], ([], []))
                own.append(position)
                offsets.append(offer[1])
            else:
                unasked.append(position)
        for stored, (own, offsets) in reversed(found.items()):
            self.ledger.queue.appendleft(Work(own, stored=stored, offsets=offsets))
        self.ledger.queue.append(replace(work, positions=[n for n in unasked if n not in ahead]))
        self.ledger.enqueue([position for position in unasked if position in ahead])

    def _adopt(self, work: Work, stored: StoredTask) -> None:
        """Wait for a task of an earlier run, or take its answers if it has ended."""
        if ask := self._stored.find(stored):
            facts = stored.attempts, stored.is_chunk, monotonic(), ask, work.offsets
            self._add_task(Task(work.positions, *facts))
        else:
            self.ledger.queue.append(Work(work.positions))

    # Collecting.

    def _collect_next(self) -> None:
        number, ended_at = self._ended[0]
        if (task := self._tasks.get(number) or self._timed_out.get(number)) is None:
            self._ended.popleft()
            return
        outcome = task.ask.outcome()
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
        self._drop(number)
        self._ended.popleft()
        if is_open and is_fatal:
            self._give_up(task, outcome)

    def _give_up(self, task: Task, error: Any) -> NoReturn:
        """End the wait on the batch. A later wait goes on with the task's turn, if it has one."""
        if isinstance(task.ask, TurnAsk):
            self._stored.pause([task.ask])
            self._stored.offer(task.ask.stored)
        self.ledger.queue.append(Work(task.positions, task.attempts - 1))
        raise error

    def _drop(self, number: int) -> None:
        self._tasks.pop(number, None)
        self._timeouts.remove(number)

    def _time_out(self, number: int) -> None:
        if (task := self._tasks.pop(number, None)) is None:
            return
        self._timed_out[number] = task
        role, timeout = self._options.role, self._options.timeout
        what = f"no answer from role {role!r} in {timeout:g} s"
        now = monotonic()
        self._read_holders()
        if not self._writer.holders.live:
            self._vacant_since = min(self._vacant_since, now)
        if isinstance(task.ask, QuickAsk):
            task.ask.cancel()
        # The role must stay vacant for a whole timeout, since its worker may only be restarting.
        if self._vacant_since <= now - timeout and task.attempts > self._options.retries:
            # End the wait, or each remaining item would wait for a timeout of its own.
            why = "the roster shows no live holder; check its name, its workers and the connection"
            self._give_up(
                task, NoReplyError(f"{what}, and {why}", receipt=None, reason="no-holder")
            )
        outcome: Any = NoReplyError(f"{what}; it may still be running", receipt=None)
        if isinstance(task.ask, TurnAsk):
            self._stored.pause([task.ask])
            outcome = task.ask.outcome()  # This error carries the turn, which may yet be answered.
            if not isinstance(outcome, _TASK_OUTCOMES):
                self._give_up(task, outcome)
        self.ledger.settle(task, outcome, timeout)
