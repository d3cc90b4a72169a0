"""Where each of a batch's items stands, and what the outcome of a task means for its items.

An item that has been read is in one of three places: queued, in a task, or in a result. An item
that its task leaves unanswered goes back in the queue, or gets an error as its result.

Say that items 0 to 499 go out as one chunk. Item 7 raises, and the worker's time is up after item
299. The reply then makes two results, one with 299 answers and one with the error of item 7, and
items 300 to 499 go back to the front of the queue. Had the chunk timed out, or had its worker died,
all 500 would be queued to go alone, so that only the item at fault fails.
"""

from __future__ import annotations

import itertools
from collections import Counter, deque
from collections.abc import Sequence

from msgspec.structs import replace

from cotal_sync._batches import chunks, frames
from cotal_sync._batches.asking import Task, TurnAsk
from cotal_sync._batches.items import KEY_SIZE, Job
from cotal_sync._batches.results import Result
from cotal_sync._batches.writing import TaskWriter
from cotal_sync._session.attempt_log import CRASHED
from cotal_sync._wire import extensions, jsontext
from cotal_sync._wire.messages import Message
from cotal_sync.delivery import Delivery
from cotal_sync.errors import (
    BadMessageError,
    DataMismatchError,
    MessageTooLargeError,
    NoReplyError,
    RemoteError,
)

#: How many worker crashes fail an item that was sent alone. The first may be another item's fault.
_MAX_CRASHES = 3
#: The most items in one entry of the queue, and the most that are read ahead to find stored tasks.
BLOCK = 10_000


class Ledger:
    """One batch's queued items and results. An item is known by its position."""

    def __init__(self, job: Job, writer: TaskWriter) -> None:
        #: The items that wait to be sent. A task takes its items from a single entry.
        self.queue: deque[Sequence[int]] = deque()
        #: Items whose worker died while it had them. Only one of them is in flight at a time, so
        #: that an item which kills its process does not take the same bystanders with it again.
        self.suspects: deque[Sequence[int]] = deque()
        #: In the order in which they came.
        self.results: list[Result] = []
        #: For each item that is being retried, how many of its attempts have failed.
        self.failures: dict[int, int] = {}
        self.crashes: Counter[int] = Counter()
        self._job = job
        self._writer = writer

    def enqueue(self, positions: Sequence[int], size: int = BLOCK) -> None:
        """Queue some items, so that at most ``size`` of them share a task."""
        self.queue += [positions[start : start + size] for start in range(0, len(positions), size)]

    def regroup(self, positions: Sequence[int]) -> None:
        """Put those of these items that are queued to go alone in one entry, at the front."""
        alone = set(positions).intersection(each[0] for each in self.queue if len(each) == 1)
        if len(alone) > 1:
            self.queue = deque([sorted(alone), *filter(alone.isdisjoint, self.queue)])

    def repair(self, tasks: dict[int, Task]) -> list[int]:
        """Put each item in exactly one place again, since Ctrl-C can end a step at any line.

        Returns the numbers of the tasks to drop, whose items are in a result or in another task.
        """
        placed = {position for result in self.results for position in result.positions}

        def place(positions: Sequence[int]) -> bool:
            is_new = placed.isdisjoint(positions)
            if is_new:
                placed.update(positions)
            return is_new

        to_drop = [number for number, task in tasks.items() if not place(task.positions)]
        self.suspects = deque(filter(place, self.suspects))
        self.queue = deque(filter(place, self.queue))
        self.enqueue([each for each in range(self._job.items.count) if each not in placed])
        return to_drop

    def retry_failed(self) -> int:
        """Queue the items that have failed, and return how many they are."""
        self.crashes.clear()
        failed: list[int] = []
        for result in self.results:
            if result.error:
                failed += result.positions
                result.positions = ()
        self.enqueue(sorted(failed), size=1)
        return len(failed)

    def settle(self, task: Task, outcome: Delivery | Exception, seconds: float) -> None:
        """Give each item of an ended task a result, or queue the item again."""
        result = Result(task.positions, task.attempts, seconds)
        if isinstance(task.ask, TurnAsk):
            record = task.ask.turn._record
            result.attempts += record.attempts - 1
            result.peer = record.peer_name
            if record.ended_at and record.attempts:
                result.seconds = max(0, record.ended_at - record.asked_at)
        if isinstance(outcome, Delivery):
            result.reply = outcome
            name = outcome._envelope["from"].get("name")  # Far quicker than making a Sender.
            result.peer = name if isinstance(name, str) else ""
            if task.is_chunk or extensions.find_part(outcome._envelope, chunks.ANSWERS):
                self._settle_chunk(task, result, outcome)
            else:
                self._accept(task, result)
            return
        if isinstance(outcome, RemoteError):
            result.peer = outcome.reply.sender.name
            # A worker with max_attempts fails every chunk that was in a crash, guilty or not.
            if task.is_chunk and str(outcome) == CRASHED.public_text:
                self._note_crash(result, outcome.reply)
                return
        self._note_failure(task, result, outcome)

    def _settle_chunk(self, task: Task, result: Result, reply: Delivery) -> None:
        # A task of an earlier run may have held more items than this run takes from it.
        sent = len(task.ask.stored.keys) // KEY_SIZE if isinstance(task.ask, TurnAsk) else 0
        try:
            answers, result.values = chunks.read_answers(reply, sent or len(task.positions))
        except BadMessageError as unreadable:
            if not task.is_chunk:  # There is no plainer form in which to send the item again.
                self._note_failure(task, result, unreadable)
                return
            if task.offsets is None:
                self._writer.stop_chunking()
            self.queue.append(task.positions)
            return
        if not answers.count:
            self._note_crash(result, reply.message)
            return
        values = result.values
        if self._writer.chunk_size:
            size = len(jsontext.dump(values)) if answers.arrow is None else values.nbytes * 4 // 3
            self._writer.chunk_size.note_reply(answers.count, size + 1, answers.seconds)
        result.seconds = answers.seconds / answers.count
        if task.offsets is None and len(values) == len(task.positions):
            self._accept(task, result)
        else:
            self._settle_by_item(task, result, answers, reply.message)

    def _settle_by_item(
        self, task: Task, result: Result, answers: chunks.Answers, reply: Message
    ) -> None:
        """Settle a chunk in which items failed or were handed back, or an earlier run's chunk."""
        errors = {error.offset: error for error in answers.errors}
        succeeded = [offset for offset in range(answers.count) if offset not in errors]
        rows = {offset: row for row, offset in enumerate(succeeded)}
        offsets = dict(zip(task.positions, task.offsets or itertools.count(), strict=False))
        if answered := [position for position, offset in offsets.items() if offset in rows]:
            values = frames.take(result.values, [rows[offsets[position]] for position in answered])
            self._accept(task, replace(result, positions=answered, values=values))
        if rest := [position for position, offset in offsets.items() if offset >= answers.count]:
            self.queue.appendleft(rest)
        for position, offset in offsets.items():
            if (error := errors.get(offset)) and error.text is None:
                self.queue.append([position])
            elif error and error.text is not None:
                remote = extensions.peer_error(error.text, error.type, reply)
                self._note_failure(task, replace(result, positions=[position]), remote)

    def _note_crash(self, result: Result, reply: Message) -> None:
        """Queue the items of a task whose worker died, or fail an item that keeps killing one."""
        if len(result.positions) > 1:
            self.enqueue(result.positions, size=1)
            return
        self.crashes.update(result.positions)
        if self.crashes[result.positions[0]] < _MAX_CRASHES:
            self.suspects.append(result.positions)
        else:
            text = f"a worker's process died or hung {_MAX_CRASHES} times while it had this item"
            self.fail(result, RemoteError(text, reply=reply))

    def _accept(self, task: Task, result: Result) -> None:
        """Record some answers. An answer that does not fit ``returns`` is its item's failure."""
        if self._job.schema is not None:
            try:
                result.typed = result.read_as(self._job)
            except DataMismatchError as error:
                if len(result.positions) == 1:
                    self._note_failure(task, result, error)
                    return
                for position, value in zip(result.positions, result.plain_values(), strict=True):
                    self._accept(task, replace(result, positions=[position], values=[value]))
                return
        self.results.append(result)
        self._job.items.forget(result.positions)

    def _note_failure(self, task: Task, result: Result, error: Exception) -> None:
        """Queue a failure's items again, or record the error of an item with no attempt left."""
        refused = isinstance(error, RemoteError) and error.type is None
        attempts = max(task.attempts, result.attempts)
        if len(result.positions) > 1:
            # The fault is at most one item's, so none of them is charged with an attempt.
            self.enqueue(result.positions, size=1)
        elif task.offsets is not None and not isinstance(error, NoReplyError):
            self.queue.append(result.positions)  # An earlier run's failure uses up no retry.
        elif refused or isinstance(error, MessageTooLargeError) or attempts > self._job.retries:
            self.fail(result, error)
        else:
            self.failures[result.positions[0]] = attempts
            self.queue.appendleft(result.positions)

    def fail(self, result: Result, error: Exception) -> None:
        add_note(error, f"That was item {result.positions[0]} of the batch.")
        self.results.append(replace(result, error=error))
        self.failures.pop(result.positions[0], None)


def add_note(error: BaseException, note: str) -> None:
    """What ``add_note`` does, which Python 3.10 lacks. A note is never added twice."""
    if note not in (notes := vars(error).setdefault("__notes__", [])):
        notes.append(note)
