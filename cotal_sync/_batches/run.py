"""The machine behind a batch: it cuts the items into tasks, sends those, and collects the answers.

It has no thread of its own. Whoever waits on the batch calls ``step``, so items are sent only while
somebody waits. Each item that has been read is in one of three places: queued, in a task, or in a
result. An item that its task leaves unanswered goes back in the queue, or gets an error.

Say that items 0 to 499 go out as one chunk. Item 7 raises, and the worker's time is up after item
299. The reply then makes two results, one with 299 answers and one with the error of item 7, and
items 300 to 499 go back to the front of the queue. Had the chunk timed out, or had its worker died,
all 500 would be queued to go ``alone``, so that only the item at fault fails.
"""

from __future__ import annotations

import contextlib
import itertools
import math
from collections import Counter, deque
from collections.abc import Sequence
from functools import partial
from time import monotonic
from typing import Any, NamedTuple, NoReturn

from msgspec import Struct
from msgspec.structs import replace

from cotal_sync._arguments import MAX_SECONDS
from cotal_sync._batches import chunks, frames
from cotal_sync._batches.asking import AlreadyAsked, QuickAsk, StoredTasks, TurnAsk
from cotal_sync._batches.items import KEY_SIZE, Items
from cotal_sync._batches.pacing import MAX_WINDOW, BatchWindow, TaskTimeouts
from cotal_sync._batches.results import Result
from cotal_sync._batches.writing import TaskWriter
from cotal_sync._runtime.threads import Waiter
from cotal_sync._session.invoking import CRASHED
from cotal_sync._session.manager import SessionManager
from cotal_sync._store.batches import StoredTask
from cotal_sync._turns.client import Question
from cotal_sync._turns.queue import MAX_OPEN
from cotal_sync._wire import extensions, jsontext
from cotal_sync._wire.envelopes import route_to
from cotal_sync._wire.jsontext import Json
from cotal_sync._wire.messages import Message
from cotal_sync.delivery import Delivery
from cotal_sync.errors import (
    BadMessageError,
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
#: How often an item's own task may die with its worker. The first time may be another item's fault.
_MAX_CRASHES = 3
#: The most items in one entry of the queue, and the most that are read ahead to find stored tasks.
_BLOCK = 10_000


class BatchOptions(NamedTuple):
    """The checked options of one batch."""

    role: str
    id: str | None
    returns: Any
    schema: Json | None
    timeout: float
    retries: int
    concurrency: int | None


class _Work(Struct):
    """Items that wait to be sent, and how often each has been asked."""

    positions: Sequence[int]
    attempts: int = 0
    #: Whether each goes in a task of its own, since one of them spoilt a chunk.
    alone: bool = False
    #: A task of an earlier run that has these items, and the offset of each in it.
    stored: StoredTask | None = None
    offsets: Sequence[int] | None = None


class _Task(Struct):
    """Items that are in flight together."""

    positions: Sequence[int]
    #: How often its items have been asked, counting this time.
    attempts: int
    is_chunk: bool
    sent_at: float
    ask: QuickAsk | TurnAsk
    #: For a task of an earlier run, the offset of each of these items in it.
    offsets: Sequence[int] | None = None


class Run:
    """The state of one batch. One thread at a time may call its methods."""

    def __init__(self, sessions: SessionManager, items: Items, options: BatchOptions) -> None:
        self.items = items
        #: In the order in which they came.
        self.results: list[Result] = []
        self._sessions = sessions
        self._options = options
        self._route = route_to("anycast", options.role)
        self._queue: deque[_Work] = deque()
        self._tasks: dict[int, _Task] = {}
        self._numbers = itertools.count()
        #: The tasks that have ended, each by number and with the time. The loop thread appends.
        self._ended: deque[tuple[int, float]] = deque()
        self._stored = StoredTasks(sessions, self._route, options.id)
        self._timed_out: dict[int, _Task] = {}
        #: Items whose worker died while it had them. They go one at a time, so that an item which
        #: kills its process does not take the same bystanders with it again.
        self._suspects: deque[_Work] = deque()
        self._crashes: Counter[int] = Counter()
        self._waiter: Waiter[None] | None = None
        self._writer = TaskWriter(sessions, items, options.role, options.timeout)
        #: Since when the role has had neither a live holder nor an answer, as far as is known.
        self._vacant_since = -math.inf
        #: When the present wait on the batch ends.
        self._deadline = math.inf
        self._is_paused = False
        self._window = BatchWindow(0)
        self._timeouts = TaskTimeouts(options.timeout, 0)

    @property
    def finished(self) -> bool:
        is_busy = self._tasks or self._queue or self._suspects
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
            self._rebuild_queue()  # At once, since another waiting thread may take the next step.
            raise

    def _step(self, deadline: float) -> None:
        if monotonic() > self._writer.stale_at:
            self._read_holders()
            if monotonic() >= deadline:
                return
        has_work = self._queue or self.items.count != self.items.total
        has_room = len(self._tasks) < self._window_size()
        if has_room and self._suspects and not self._has_suspect_in_flight():
            self._queue.appendleft(self._suspects.popleft())
            self._send_next()
        elif has_room and has_work:
            self._send_next()
        elif self._ended:
            self._collect_next()
        elif expired := self._timeouts.expire(monotonic()):
            for number in expired:
                self._time_out(number)
        else:
            waiter = self._waiter = Waiter()
            if not self._ended:
                next_read = self._writer.stale_at if has_work else math.inf
                waiter.wait(min(deadline, next_read, self._timeouts.next_deadline()))

    def collect_arrived(self) -> None:
        """Collect the answers that came while nobody waited, and send nothing."""
        while self._ended:
            # Such an error belongs to an earlier wait, and its task's items are queued again.
            with contextlib.suppress(CotalError):
                self._collect_next()

    def pause(self) -> None:
        """Hold back the tasks that have not been sent, since nobody is waiting any longer."""
        self._is_paused = True
        for number, task in list(self._tasks.items()):
            if isinstance(task.ask, QuickAsk) and task.ask.call_back():
                self._drop(number)
        self._stored.pause(self._turn_asks())
        self._rebuild_queue()

    def _rebuild_queue(self) -> None:
        """Queue each item that is in no result and no task. Ctrl-C can end a step at any line."""
        placed = {position for result in self.results for position in result.positions}
        for number, task in list(self._tasks.items()):
            if placed.isdisjoint(task.positions):
                placed.update(task.positions)
            else:
                self._drop(number)
        placed.update(work.positions[0] for work in self._suspects)
        queue: deque[_Work] = deque()
        for work in self._queue:
            if placed.isdisjoint(work.positions):
                placed.update(work.positions)
                queue.append(work)
        self._queue = queue
        self._enqueue([each for each in range(self.items.count) if each not in placed])

    def retry_failed(self) -> int:
        """Queue the items that have failed, and return how many they are."""
        for number, task in list(self._timed_out.items()):
            if isinstance(task.ask, TurnAsk) and task.ask.has_ended:  # It may have been answered.
                self._stored.offer(task.ask.stored)
                del self._timed_out[number]
        self._crashes.clear()
        failed: list[int] = []
        for result in self.results:
            if result.error:
                failed += result.positions
                result.positions = ()
        self._enqueue(sorted(failed), alone=True)
        return len(failed)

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

    def _has_suspect_in_flight(self) -> bool:
        return any(task.positions[0] in self._crashes for task in self._tasks.values())

    def _turn_asks(self) -> list[TurnAsk]:
        return [task.ask for task in self._tasks.values() if isinstance(task.ask, TurnAsk)]

    def _enqueue(self, positions: list[int], *, alone: bool = False) -> None:
        starts = range(0, len(positions), _BLOCK)
        self._queue += [_Work(positions[n : n + _BLOCK], alone=alone) for n in starts]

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

    def _window_size(self) -> int:
        holders, chunk_size = self._writer.holders, self._writer.chunk_size
        if self._options.concurrency:
            return self._options.concurrency
        if chunk_size:
            # Once chunks have their size, each thread has one to work on and one on its way.
            return min(MAX_WINDOW, holders.threads * (2 if chunk_size.is_known else 1))
        if 0 < holders.agents == holders.live:
            # These wait in the store, from where each goes to the first agent that is free.
            return min(MAX_WINDOW, MAX_OPEN * holders.agents)
        return self._window.size

    def _send_next(self) -> None:
        count = self._writer.chunk_size.count if self._writer.chunk_size else 1
        work = self._queue.popleft() if self._queue else _Work(self.items.read(count))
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
            self._sort_by_stored_task(work)
            return
        if rest := work.positions[count:]:
            self._queue.appendleft(replace(work, positions=rest))

    def _send(self, positions: Sequence[int], attempts: int) -> int:
        """Send a task with some of these items, or fail the first. Returns how many it took."""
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
                self._add_task(_Task(positions, attempts + 1, is_chunk, sent_at, ask))
                return count
        self._fail(Result(positions[:1], attempts, error=content))
        return 1

    def _ask(
        self, positions: Sequence[int], attempts: int, content: str, *, is_chunk: bool
    ) -> QuickAsk | TurnAsk:
        options = self._options
        # Only a turn can tell an agent the schema, and whoever takes a vacant role may be one.
        holders = self._writer.holders
        for_agent = holders.agents or (options.schema and not holders.live)
        if for_agent or options.id is not None:
            question = Question(self._route, content)
            if for_agent:  # The turn's own retries go to another agent, if there is one.
                retries = max(0, options.retries + 1 - attempts)
                question = question._replace(schema=options.schema, retries=retries)
            task = StoredTask("", b"".join(self._keys(positions)), attempts, is_chunk)
            return self._stored.start(question, task, self._call_deadline())
        # The ask's own limit includes the queue, so it only frees what the batch has given up.
        limit = self._timeouts.longest_wait()
        deadline = monotonic() + limit if limit <= MAX_SECONDS else math.inf
        session = self._sessions.connected(min(deadline, self._deadline))
        return QuickAsk(session.ask_later(self._route, content, deadline))

    def _add_task(self, task: _Task) -> None:
        number = next(self._numbers)
        task.ask.watch(partial(self._note_end, number))
        self._timeouts.add(number)
        self._tasks[number] = task
        # Last, so that a turn which Ctrl-C kept out of the tasks is found in the store instead.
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

    def _sort_by_stored_task(self, work: _Work) -> None:
        """Queue some items again, each with the stored task that has it, if one does.

        This reads ahead, so that all the items of a stored chunk are taken from it at once.
        """
        ahead = self.items.read(self.items.total or _BLOCK)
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
            self._queue.appendleft(_Work(own, stored=stored, offsets=offsets))
        self._queue.append(replace(work, positions=[n for n in unasked if n not in ahead]))
        self._enqueue([position for position in unasked if position in ahead])

    def _adopt(self, work: _Work, stored: StoredTask) -> None:
        """Wait for a task of an earlier run, or take its answers if it has ended."""
        if ask := self._stored.find(stored):
            facts = stored.attempts, stored.is_chunk, monotonic(), ask, work.offsets
            self._add_task(_Task(work.positions, *facts))
        else:
            self._queue.append(_Work(work.positions))

    # Collecting.

    def _collect_next(self) -> None:
        number, ended_at = self._ended[0]
        if (task := self._tasks.get(number) or self._timed_out.get(number)) is None:
            self._ended.popleft()
            return
        outcome = task.ask.outcome()
        is_open = number in self._tasks  # It is not, if it has timed out.
        # An earlier run's task says nothing of the holders' pace, or of their being there.
        if task.offsets is None and isinstance(outcome, _FROM_A_HOLDER):
            self._vacant_since = math.inf
            overtaken = self._timeouts.note_answer(number, ended_at)
            if is_open:
                self._window.note_answer(task.sent_at, ended_at, overtaken)
        is_fatal = not isinstance(outcome, _TASK_OUTCOMES)
        if is_open and not is_fatal:
            self._settle(task, outcome, ended_at - task.sent_at)
        self._drop(number)
        self._ended.popleft()
        if is_open and is_fatal:
            self._give_up(task, outcome)

    def _give_up(self, task: _Task, error: Any) -> NoReturn:
        """End the wait on the batch. A later wait goes on with the task's turn, if it has one."""
        if isinstance(task.ask, TurnAsk):
            self._stored.pause([task.ask])
            self._stored.offer(task.ask.stored)
        self._queue.append(_Work(task.positions, task.attempts - 1))
        raise error

    def _drop(self, number: int) -> None:
        self._tasks.pop(number, None)
        self._timeouts.remove(number)

    def _settle(self, task: _Task, outcome: Any, seconds: float) -> None:
        result = Result(task.positions, task.attempts, seconds)
        if isinstance(task.ask, TurnAsk):
            record = task.ask.record
            result.attempts += record.attempts - 1
            result.peer = record.peer_name
            if record.ended_at and record.attempts:
                result.seconds = max(0, record.ended_at - record.sent_at)
        if isinstance(outcome, Exception):
            if isinstance(outcome, RemoteError):
                result.peer = outcome.reply.sender.name
                # A worker with max_attempts also gives up on the items that ran beside the bad one.
                is_crash = task.is_chunk and str(outcome) == CRASHED.public_text
                if is_crash and task.positions[0] not in self._crashes:
                    self._note_crash(task, result, outcome.reply)
                    return
            self._note_failure(task, replace(result, error=outcome))
            return
        result.reply = outcome
        name = outcome._envelope["from"].get("name")  # Far quicker than making a Sender.
        result.peer = name if isinstance(name, str) else ""
        if task.is_chunk or extensions.find_part(outcome._envelope, chunks.ANSWERS):
            self._settle_chunk(task, result, outcome)
        else:
            self._accept(task, result)

    def _settle_chunk(self, task: _Task, result: Result, reply: Delivery) -> None:
        # A task of an earlier run may have held more items than this run takes from it.
        sent = len(task.ask.stored.keys) // KEY_SIZE if isinstance(task.ask, TurnAsk) else 0
        try:
            answers, values = chunks.read_answers(reply, sent or len(task.positions))
        except BadMessageError as unreadable:
            if not task.is_chunk:  # There is no plainer form in which to send the item again.
                self._note_failure(task, replace(result, error=unreadable))
                return
            if task.offsets is None:
                self._writer.stop_chunking()
            self._queue.append(_Work(task.positions, task.attempts - 1))
            return
        if not answers.count:
            self._note_crash(task, result, reply.message)
            return
        if self._writer.chunk_size:
            size = len(jsontext.dump(values)) if answers.arrow is None else values.nbytes * 4 // 3
            self._writer.chunk_size.note_reply(answers.count, size + 1, answers.seconds)
        result.seconds = answers.seconds / answers.count
        if task.offsets is None and len(values) == len(task.positions):
            self._accept(task, replace(result, values=values))
            return
        errors = {error.offset: error for error in answers.errors}
        succeeded = [offset for offset in range(answers.count) if offset not in errors]
        rows = {offset: row for row, offset in enumerate(succeeded)}
        offsets = dict(zip(task.positions, task.offsets or itertools.count(), strict=False))
        if answered := [position for position, offset in offsets.items() if offset in rows]:
            values = frames.take(values, [rows[offsets[position]] for position in answered])
            self._accept(task, replace(result, positions=answered, values=values))
        if rest := [position for position, offset in offsets.items() if offset >= answers.count]:
            self._queue.appendleft(_Work(rest, task.attempts - 1))
        for position, offset in offsets.items():
            if (error := errors.get(offset)) and error.text is None:
                self._queue.append(_Work([position], task.attempts - 1, alone=True))
            elif error and error.text is not None:
                remote = extensions.peer_error(error.text, error.type, reply.message)
                self._note_failure(task, replace(result, positions=[position], error=remote))

    def _note_crash(self, task: _Task, result: Result, reply: Message) -> None:
        """A task has come back from a worker that died."""
        work = _Work(task.positions, task.attempts - 1, alone=True)
        if len(task.positions) > 1:
            self._queue.append(work)
            return
        self._crashes.update(task.positions)
        if self._crashes[task.positions[0]] < _MAX_CRASHES:
            self._suspects.append(work)
        else:
            text = f"a worker's process died or hung {_MAX_CRASHES} times while it had this item"
            self._fail(replace(result, error=RemoteError(text, reply=reply)))

    def _accept(self, task: _Task, result: Result) -> None:
        """Record some answers. One that does not fit ``returns`` is its item's failure."""
        if self._options.schema is not None:
            try:
                result.read_as(self._options.returns, self._options.schema)
            except DataMismatchError as error:
                if len(result.positions) == 1:
                    self._note_failure(task, replace(result, error=error))
                else:
                    values = result.plain_values()
                    for position, value in zip(result.positions, values, strict=True):
                        self._accept(task, replace(result, positions=[position], values=[value]))
                return
        self.results.append(result)
        self.items.forget(result.positions)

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
            task.ask.call_back()
        # One look is not enough: the worker may be starting again, even because of this item.
        if self._vacant_since <= now - timeout and task.attempts > self._options.retries:
            # Each remaining item would wait out a timeout of its own.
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
        self._settle(task, outcome, timeout)

    def _note_failure(self, task: _Task, result: Result) -> None:
        """Queue a failure's items again, or record the error of an item with no attempt left."""
        error = result.error
        refused = isinstance(error, RemoteError) and error.type is None
        if len(result.positions) > 1:
            # The fault is at most one item's, so none of them is charged with an attempt.
            self._queue.append(_Work(result.positions, task.attempts - 1, alone=True))
        elif task.offsets is not None and not isinstance(error, NoReplyError):
            self._queue.append(_Work(result.positions))  # Each run has attempts of its own.
        elif refused or isinstance(error, MessageTooLargeError):
            self._fail(result)
        elif (attempts := max(task.attempts, result.attempts)) <= self._options.retries:
            self._queue.appendleft(_Work(result.positions, attempts))
        else:
            self._fail(result)

    def _fail(self, result: Result) -> None:
        assert result.error
        add_note(result.error, f"That was item {result.positions[0]} of the batch.")
        self.results.append(result)


def add_note(error: BaseException, note: str) -> None:
    """What ``add_note`` does, which Python 3.10 lacks. A note is never added twice."""
    if note not in (notes := vars(error).setdefault("__notes__", [])):
        notes.append(note)
