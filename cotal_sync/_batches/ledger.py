"""Where each of a batch's items stands, and what the outcome of a task means for its items.

An item that has been read is in one of three places: queued, in a task, or in a result. An item
that its task leaves unanswered goes back in the queue, or gets an error as its result.

Say that items 0 to 499 go out as one chunk. Item 7 raises, and the worker's time is up after item
299. The reply then makes two results, one with 299 answers and one with the error of item 7, and
items 300 to 499 go back to the front of the queue. Had the chunk timed out, or had its worker died,
all 500 would be queued to go ``alone``, so that only the item at fault fails.
"""

from __future__ import annotations

import itertools
from collections import Counter, deque
from collections.abc import Sequence
from typing import Any, NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from cotal_sync._batches import chunks, frames
from cotal_sync._batches.asking import QuickAsk, TurnAsk
from cotal_sync._batches.items import KEY_SIZE, Items
from cotal_sync._batches.results import Result
from cotal_sync._batches.writing import TaskWriter
from cotal_sync._session.invoking import CRASHED
from cotal_sync._store.batches import StoredTask
from cotal_sync._wire import extensions, jsontext
from cotal_sync._wire.jsontext import Json
from cotal_sync._wire.messages import Message
from cotal_sync.delivery import Delivery
from cotal_sync.errors import (
    BadMessageError,
    DataMismatchError,
    MessageTooLargeError,
    NoReplyError,
    RemoteError,
)

#: How many worker crashes fail an item that was sent alone. One may be another item's fault.
_MAX_CRASHES = 3
#: The most items in one entry of the queue, and the most that are read ahead to find stored tasks.
BLOCK = 10_000


class BatchOptions(NamedTuple):
    """The checked options of one batch."""

    role: str
    id: str | None
    returns: Any
    schema: Json | None
    timeout: float
    retries: int
    concurrency: int | None


class Work(Struct):
    """Items that wait to be sent, and how often each has been asked."""

    positions: Sequence[int]
    attempts: int = 0
    #: Whether each goes in a task of its own, since one of them may have made a chunk fail.
    alone: bool = False
    #: A task of an earlier run that has these items, and the offset of each in it.
    stored: StoredTask | None = None
    offsets: Sequence[int] | None = None


class Task(Struct):
    """Items that are in flight together."""

    positions: Sequence[int]
    #: How often its items have been asked, counting this time.
    attempts: int
    is_chunk: bool
    sent_at: float
    ask: QuickAsk | TurnAsk
    #: For a task of an earlier run, the offset of each of these items in it.
    offsets: Sequence[int] | None = None


class Ledger:
    """One batch's queued items and results."""

    def __init__(self, items: Items, writer: TaskWriter, options: BatchOptions) -> None:
        self.queue: deque[Work] = deque()
        #: Items whose worker died while it had them. Only one of them is in flight at a time, so
        #: that an item which kills its process does not take the same bystanders with it again.
        self.suspects: deque[Work] = deque()
        #: In the order in which they came.
        self.results: list[Result] = []
        self._crashes: Counter[int] = Counter()
        self._items = items
        self._writer = writer
        self._options = options

    def is_suspect(self, task: Task) -> bool:
        return task.positions[0] in self._crashes

    def enqueue(self, positions: list[int], *, alone: bool = False) -> None:
        starts = range(0, len(positions), BLOCK)
        self.queue += [Work(positions[n : n + BLOCK], alone=alone) for n in starts]

    def queue_all_but(self, placed: set[int]) -> None:
        """Make sure that each item that has been read, and is not among these, is queued once."""
        placed.update(work.positions[0] for work in self.suspects)
        queue: deque[Work] = deque()
        for work in self.queue:
            if placed.isdisjoint(work.positions):
                placed.update(work.positions)
                queue.append(work)
        self.queue = queue
        self.enqueue([each for each in range(self._items.count) if each not in placed])

    def retry_failed(self) -> int:
        """Queue the items that have failed, and return how many they are."""
        self._crashes.clear()
        failed: list[int] = []
        for result in self.results:
            if result.error:
                failed += result.positions
                result.positions = ()
        self.enqueue(sorted(failed), alone=True)
        return len(failed)

    def settle(self, task: Task, outcome: Any, seconds: float) -> None:
        """Give each item of an ended task a result, or queue it again."""
        result = Result(task.positions, task.attempts, seconds)
        if isinstance(task.ask, TurnAsk):
            record = task.ask.record
            result.attempts += record.attempts - 1
            result.peer = record.peer_name
            if record.ended_at and record.attempts:
                result.seconds = max(0, record.ended_at - record.asked_at)
        if isinstance(outcome, Exception):
            if isinstance(outcome, RemoteError):
                result.peer = outcome.reply.sender.name
                # A worker with max_attempts also gives up on the items that ran beside the bad one.
                if task.is_chunk and str(outcome) == CRASHED.public_text:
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

    def _settle_chunk(self, task: Task, result: Result, reply: Delivery) -> None:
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
            self.queue.append(Work(task.positions, task.attempts - 1))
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
        else:
            self._settle_by_item(task, replace(result, values=values), answers)

    def _settle_by_item(self, task: Task, result: Result, answers: chunks.Answers) -> None:
        """Settle a chunk in which items failed or were handed back, or an earlier run's chunk."""
        assert result.reply
        errors = {error.offset: error for error in answers.errors}
        succeeded = [offset for offset in range(answers.count) if offset not in errors]
        rows = {offset: row for row, offset in enumerate(succeeded)}
        offsets = dict(zip(task.positions, task.offsets or itertools.count(), strict=False))
        if answered := [position for position, offset in offsets.items() if offset in rows]:
            values = frames.take(result.values, [rows[offsets[position]] for position in answered])
            self._accept(task, replace(result, positions=answered, values=values))
        if rest := [position for position, offset in offsets.items() if offset >= answers.count]:
            self.queue.appendleft(Work(rest, task.attempts - 1))
        for position, offset in offsets.items():
            if (error := errors.get(offset)) and error.text is None:
                self.queue.append(Work([position], task.attempts - 1, alone=True))
            elif error and error.text is not None:
                remote = extensions.peer_error(error.text, error.type, result.reply.message)
                self._note_failure(task, replace(result, positions=[position], error=remote))

    def _note_crash(self, task: Task, result: Result, reply: Message) -> None:
        """Queue the items of a task whose worker died, or fail an item that keeps killing one."""
        work = Work(task.positions, task.attempts - 1, alone=True)
        if len(task.positions) > 1:
            self.queue.append(work)
            return
        self._crashes.update(task.positions)
        if self._crashes[task.positions[0]] < _MAX_CRASHES:
            self.suspects.append(work)
        else:
            text = f"a worker's process died or hung {_MAX_CRASHES} times while it had this item"
            self.fail(replace(result, error=RemoteError(text, reply=reply)))

    def _accept(self, task: Task, result: Result) -> None:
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
        self._items.forget(result.positions)

    def _note_failure(self, task: Task, result: Result) -> None:
        """Queue a failure's items again, or record the error of an item with no attempt left."""
        error = result.error
        refused = isinstance(error, RemoteError) and error.type is None
        if len(result.positions) > 1:
            # The fault is at most one item's, so none of them is charged with an attempt.
            self.queue.append(Work(result.positions, task.attempts - 1, alone=True))
        elif task.offsets is not None and not isinstance(error, NoReplyError):
            self.queue.append(Work(result.positions))  # Each run has attempts of its own.
        elif refused or isinstance(error, MessageTooLargeError):
            self.fail(result)
        elif (attempts := max(task.attempts, result.attempts)) <= self._options.retries:
            self.queue.appendleft(Work(result.positions, attempts))
        else:
            self.fail(result)

    def fail(self, result: Result) -> None:
        assert result.error
        add_note(result.error, f"That was item {result.positions[0]} of the batch.")
        self.results.append(result)


def add_note(error: BaseException, note: str) -> None:
    """What ``add_note`` does, which Python 3.10 lacks. A note is never added twice."""
    if note not in (notes := vars(error).setdefault("__notes__", [])):
        notes.append(note)
