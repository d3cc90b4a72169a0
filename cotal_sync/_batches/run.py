"""The machine behind a batch: it cuts the items into tasks, sends those, and collects the answers.

It has no thread of its own. Whoever waits on the batch calls ``step``, so items are sent only while
somebody waits. Each item that has been read is in one of three places: queued, in a task, or in a
result. An item that its task leaves unanswered goes back in the queue, or gets an error.
"""

from __future__ import annotations

import itertools
import math
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future
from functools import partial
from time import monotonic
from typing import Any, NamedTuple

import msgspec

from cotal_sync._arguments import MAX_SECONDS
from cotal_sync._batches import chunks, frames
from cotal_sync._batches.items import Items, as_text
from cotal_sync._batches.pacing import MAX_WINDOW, BatchWindow, ChunkSize, TaskTimeouts
from cotal_sync._batches.results import Result
from cotal_sync._runtime.threads import Waiter
from cotal_sync._session import presence
from cotal_sync._session.manager import SessionManager
from cotal_sync._wire import extensions, jsontext
from cotal_sync._wire.envelopes import route_to
from cotal_sync._wire.jsontext import Json
from cotal_sync._wire.structure import data_as
from cotal_sync._wire.unstructure import json_rows
from cotal_sync.delivery import Delivery
from cotal_sync.errors import (
    BadMessageError,
    BrokerError,
    CotalTimeoutError,
    DataMismatchError,
    MessageTooLargeError,
    NoReplyError,
    NotConnectedError,
    NotSentError,
    OutcomeUnknownError,
    PeerFailedError,
    PermissionDeniedError,
    RemoteError,
)

#: The failures that concern one task. Any other would befall every task, and is raised.
_TASK_FAILURES = (NoReplyError, RemoteError, PeerFailedError, NotSentError, OutcomeUnknownError)
_ROSTER_INTERVAL = 1.0
_LARGEST_CHUNK = 1024 * 1024
#: The seconds that a chunk of items should take, and the most items in it.
_ITEM_CHUNK_SECONDS = 0.05
_MOST_ITEMS = 500
#: A frame's chunks take longer, since a model often has a fixed cost for each call.
_FRAME_CHUNK_SECONDS = 10.0
#: By what factor a chunk may overrun its time before the worker hands the rest back.
_BUDGET = 5


class BatchOptions(NamedTuple):
    """The checked options of one batch."""

    role: str
    id: str | None
    returns: Any
    timeout: float
    retries: int
    concurrency: int | None


class _Holders(NamedTuple):
    """A role's live holders, as their cards describe them."""

    live: int = 0
    agents: int = 0
    #: The threads of all of them, if all take chunks. Otherwise 0.
    threads: int = 0
    #: Whether all of them take frames.
    take_frames: bool = False


class _Work(NamedTuple):
    """Items that wait to be sent, and how often each has been asked."""

    positions: Sequence[int]
    attempts: int = 0
    #: Whether each goes in a task of its own, since one of them spoilt a chunk.
    alone: bool = False


class _Task(NamedTuple):
    """Items that are in flight together."""

    positions: Sequence[int]
    #: How often its items have been asked, counting this time.
    attempts: int
    is_chunk: bool
    sent_at: float
    answer: Future[Delivery]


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
        self._ended: deque[tuple[int, float, Future[Delivery]]] = deque()
        self._waiter: Waiter[None] | None = None
        self._holders = _Holders()
        self._holders_read_at = -math.inf
        #: Since when the role has had neither a live holder nor an answer, as far as is known.
        self._vacant_since = -math.inf
        self._chunks_refused = False
        self._window = BatchWindow(0)
        self._timeouts = TaskTimeouts(options.timeout, 0)
        self._chunk_size: ChunkSize | None = None

    @property
    def finished(self) -> bool:
        return not (self._tasks or self._queue) and self.items.count == self.items.total

    def step(self, deadline: float) -> None:
        """Send one task, collect one answer, or wait for one until the deadline."""
        if monotonic() > self._holders_read_at + _ROSTER_INTERVAL:
            self._read_holders()
        has_work = self._queue or self.items.count != self.items.total
        if has_work and len(self._tasks) < self._window_size():
            self._send_next()
        elif self._ended:
            self._collect_next()
        elif expired := self._timeouts.expire(monotonic()):
            for number in expired:
                self._time_out(number)
        else:
            waiter = self._waiter = Waiter()
            if not self._ended:
                next_read = self._holders_read_at + _ROSTER_INTERVAL if has_work else math.inf
                waiter.wait(min(deadline, next_read, self._timeouts.next_deadline()))

    def collect_arrived(self) -> None:
        """Collect the answers that have come, and send nothing."""
        while self._ended:
            self._collect_next()

    def pause(self) -> None:
        """Call back the tasks that have not been written, since nobody is waiting any longer.

        Ctrl-C can end a step between any two lines. So the queue is also made anew, from the items
        that are neither in a result nor in a task.
        """
        if self.finished and sum(len(each.positions) for each in self.results) == self.items.count:
            return
        placed = {position for result in self.results for position in result.positions}
        for number, task in list(self._tasks.items()):
            if task.answer.cancel() or not placed.isdisjoint(task.positions):
                self._drop(number)
            else:
                placed.update(task.positions)
        queue: deque[_Work] = deque()
        for work in [*self._queue, _Work(range(self.items.count))]:
            if positions := [each for each in work.positions if each not in placed]:
                placed.update(positions)
                queue.append(work._replace(positions=positions))
        self._queue = queue

    def retry_failed(self) -> int:
        """Queue the items that have failed, and return how many they are."""
        failed: list[int] = []
        for result in self.results:
            if result.error:
                failed += result.positions
                result.positions = ()
        if failed:
            self._queue.append(_Work(sorted(failed), alone=True))
        return len(failed)

    # Sending.

    def _read_holders(self) -> None:
        holders = _read_holders(self._sessions, self._options.role)
        if self._chunks_refused:
            holders = holders._replace(threads=0, take_frames=False)
        if holders.live and not self._holders.live:
            self._window = BatchWindow(holders.live)
        if holders.live:
            self._vacant_since = math.inf
            self._timeouts.workers = holders.threads or holders.live
        if (holders.threads, holders.take_frames) != self._holders[2:]:
            self._chunk_size = self._new_chunk_size(holders) if holders.threads else None
        self._holders = holders
        self._holders_read_at = monotonic()

    def _new_chunk_size(self, holders: _Holders) -> ChunkSize:
        deadline = self._sessions.deadline(None)
        session = self._sessions.connected(deadline)
        max_payload = session.call("max_payload", session.engine.max_payload, deadline)
        limit = min(max_payload, _LARGEST_CHUNK) * 15 // 16  # The rest is for the envelope.
        longest = self._options.timeout / _BUDGET / 2
        if holders.take_frames and self.items.is_frame:
            # A few chunks to each thread, so that the workers finish at about the same time.
            most = math.ceil((self.items.total or 0) / holders.threads / 2)
            return ChunkSize(min(longest, _FRAME_CHUNK_SECONDS), most, limit)
        seconds = _FRAME_CHUNK_SECONDS if holders.take_frames else _ITEM_CHUNK_SECONDS
        return ChunkSize(min(longest, seconds), _MOST_ITEMS, limit)

    def _window_size(self) -> int:
        if self._options.concurrency:
            return self._options.concurrency
        if self._chunk_size:
            # Once chunks have their size, each thread has one to work on and one on its way.
            return min(MAX_WINDOW, self._holders.threads * (2 if self._chunk_size.is_known else 1))
        return self._window.size

    def _send_next(self) -> None:
        count = self._chunk_size.count if self._chunk_size else 1
        work = self._queue.popleft() if self._queue else _Work(self.items.read(count))
        if not work.positions:
            return
        positions = work.positions[: 1 if work.alone else count]
        is_chunk = self._chunk_size is not None
        count, content = self._write_chunk(positions) if is_chunk else self._write_task(positions)
        if work.positions[count:]:
            self._queue.appendleft(work._replace(positions=work.positions[count:]))
        if isinstance(content, Exception):
            self._fail(Result(positions[:1], work.attempts, error=content))
            return
        try:
            self._send(positions[:count], work.attempts + 1, content, is_chunk=is_chunk)
        except MessageTooLargeError as error:
            self._fail(Result(positions[:1], work.attempts, error=error))

    def _write_task(self, positions: Sequence[int]) -> tuple[int, str | Exception]:
        """One item as a plain task. An agent gets it as text, and any other holder as data."""
        (question,) = self.items.questions(positions)
        if isinstance(question, Exception):
            return 1, question
        holders = self._holders
        parts: list[Json] = []
        if holders.agents or isinstance(question, str):
            parts.append({"kind": "text", "text": as_text(question)})
            if holders.agents and not parts[0]["text"].strip():
                return 1, ValueError("the item is empty, so there is nothing to ask an agent")
        if not (isinstance(question, str) or 0 < holders.agents == holders.live):
            parts.append({"kind": "data", "data": question})
        return 1, f'"parts":{jsontext.to_text(parts)}'

    def _write_chunk(self, positions: Sequence[int]) -> tuple[int, str | Exception]:
        """As many of the items as fit in a chunk. It ends before an item that cannot be sent."""
        size = self._chunk_size
        assert size
        values: Any
        if self._holders.take_frames and self.items.is_frame:
            values = frames.take(self.items.arrow, positions)
        else:
            questions = self.items.questions(positions)
            values = list(itertools.takewhile(lambda q: not isinstance(q, Exception), questions))
            if not values:
                return 1, questions[0]
        fields = {"budget": size.seconds * _BUDGET, "limit": size.limit}
        count, _, content, length = chunks.fit(
            len(values),
            lambda count: chunks.make_part(
                chunks.CHUNK, fields | {"library": self.items.library}, values[:count]
            ),
            size.limit,
        )
        if count > 1:  # The size of a single item's chunk is mostly overhead.
            size.note_question(count, length)
        return count, content

    def _send(
        self, positions: Sequence[int], attempts: int, content: str, *, is_chunk: bool
    ) -> None:
        # The ask's own limit includes the queue, so it only frees what the batch has given up.
        limit = self._timeouts.longest_wait()
        sent_at = monotonic()
        deadline = sent_at + limit if limit <= MAX_SECONDS else math.inf
        answer = self._sessions.connected(deadline).ask_later(self._route, content, deadline)
        number = next(self._numbers)
        # The base class calls back as the future is settled, with no hop to a callback thread.
        Future.add_done_callback(answer, partial(self._note_end, number))
        self._timeouts.add(number)
        self._tasks[number] = _Task(positions, attempts, is_chunk, sent_at, answer)

    def _note_end(self, number: int, answer: Future[Delivery]) -> None:
        self._ended.append((number, monotonic(), answer))
        if waiter := self._waiter:
            waiter.succeed(None)

    # Collecting.

    def _collect_next(self) -> None:
        number, ended_at, answer = self._ended[0]
        task = self._tasks.get(number)  # None if it has timed out, or was called back.
        error = None if answer.cancelled() else answer.exception()
        if not answer.cancelled() and (error is None or isinstance(error, RemoteError)):
            self._vacant_since = math.inf
            overtaken = self._timeouts.note_answer(number, ended_at)
            if task:
                self._window.note_answer(task.sent_at, ended_at, overtaken)
        if task and error is None:
            self._take_reply(task, answer.result(), ended_at - task.sent_at)
        elif task and isinstance(error, _TASK_FAILURES):
            self._task_failed(task, error, ended_at - task.sent_at)
        self._drop(number)
        self._ended.popleft()
        if task and error and not isinstance(error, _TASK_FAILURES):
            raise error

    def _drop(self, number: int) -> None:
        self._tasks.pop(number, None)
        self._timeouts.remove(number)

    def _take_reply(self, task: _Task, reply: Delivery, seconds: float) -> None:
        result = Result(task.positions, task.attempts, seconds, reply.sender.name, reply)
        if not task.is_chunk:
            self._accept(result)
            return
        try:
            answers, values = chunks.read_answers(reply, len(task.positions))
        except BadMessageError:
            # The holder does not take chunks after all, whatever its card said.
            self._chunks_refused = True
            self._holders_read_at = -math.inf
            self._queue.append(_Work(task.positions, task.attempts - 1))
            return
        if rest := task.positions[answers.count :]:
            self._queue.appendleft(_Work(rest, task.attempts - 1, alone=not answers.count))
        if not answers.count:
            return
        if self._chunk_size:
            size = reply._attempt.inbound.size if answers.arrow is None else values.nbytes * 4 // 3
            self._chunk_size.note_reply(answers.count, size + 1, answers.seconds)
        result.seconds = answers.seconds / answers.count
        result.positions = task.positions[: answers.count]
        result.values = values
        if failed := {error.offset for error in answers.errors}:
            result.positions = [each for n, each in enumerate(result.positions) if n not in failed]
        if result.positions:
            self._accept(result)
        for error in answers.errors:
            one = task._replace(positions=[task.positions[error.offset]])
            if error.text is None:
                self._queue.append(_Work(one.positions, task.attempts - 1, alone=True))
            else:
                remote = extensions.peer_error(error.text, error.type, reply.message)
                self._task_failed(one, remote, result.seconds)

    def _accept(self, result: Result) -> None:
        """Record some answers. One that does not fit ``returns`` is its item's failure."""
        if self._options.returns is not None:
            converter = self._sessions.config.settings.converter
            is_arrow = not isinstance(result.values, list | None)
            plain = json_rows(frames.answers_in(result.values)) if is_arrow else None
            plain = plain or result.plain_values()
            try:
                returns = self._options.returns
                result.typed = [data_as(each, returns, converter=converter) for each in plain]
            except DataMismatchError as error:
                if len(plain) == 1:
                    self._retry_or_fail(msgspec.structs.replace(result, error=error))
                else:
                    for position, value in zip(result.positions, plain, strict=True):
                        one = msgspec.structs.replace(result, positions=[position], values=[value])
                        self._accept(one)
                return
        self.results.append(result)
        self.items.forget(result.positions)

    def _time_out(self, number: int) -> None:
        if (task := self._tasks.pop(number, None)) is None:
            return
        task.answer.cancel()
        role, timeout = self._options.role, self._options.timeout
        what = f"no answer from role {role!r} in {timeout:g} s"
        now = monotonic()
        self._read_holders()
        if not self._holders.live:
            self._vacant_since = min(self._vacant_since, now)
        # One look is not enough: the worker may be starting again, even because of this item.
        if self._vacant_since <= now - timeout and task.attempts > self._options.retries:
            # Each remaining item would wait out a timeout of its own.
            why = "the roster shows no live holder; check its name, its workers and the connection"
            raise NoReplyError(f"{what}, and {why}", receipt=None, reason="no-holder")
        error = NoReplyError(f"{what}; it may still be running", receipt=None, reason="queued")
        self._task_failed(task, error, timeout)

    def _task_failed(self, task: _Task, error: Exception, seconds: float) -> None:
        if len(task.positions) > 1:
            # The fault is at most one item's, so none of them is charged with an attempt.
            self._queue.append(_Work(task.positions, task.attempts - 1, alone=True))
            return
        peer = error.reply.sender.name if isinstance(error, RemoteError) else None
        self._retry_or_fail(Result(task.positions, task.attempts, seconds, peer, error=error))

    def _retry_or_fail(self, result: Result) -> None:
        error = result.error
        refused = isinstance(error, RemoteError) and error.type is None
        if refused or isinstance(error, MessageTooLargeError):
            self._fail(result)
        elif result.attempts <= self._options.retries:
            self._queue.appendleft(_Work(result.positions, result.attempts, alone=True))
        else:
            self._fail(result)

    def _fail(self, result: Result) -> None:
        assert result.error
        add_note(result.error, f"That was item {result.positions[0]} of the batch.")
        self.results.append(result)


def _read_holders(sessions: SessionManager, role: str) -> _Holders:
    """The role's live holders, of which none are known while the roster cannot be read."""
    try:
        roster = presence.roster(sessions, None)
    except (BrokerError, CotalTimeoutError, NotConnectedError, PermissionDeniedError):
        return _Holders()
    metas = [
        row.card.meta or {} for row in roster if row.card.role == role and row.status != "offline"
    ]
    if not (roster.view.fresh and metas):
        return _Holders()
    holders = _Holders(len(metas), sum(bool(meta.get("connector")) for meta in metas))
    try:
        offers = [msgspec.convert(meta.get(chunks.CARD_KEY), chunks.Offer) for meta in metas]
    except msgspec.ValidationError:
        return holders
    return holders._replace(
        threads=sum(offer.threads for offer in offers),
        take_frames=all(offer.takes == "frames" for offer in offers),
    )


def add_note(error: BaseException, note: str) -> None:
    """What ``add_note`` does, which Python 3.10 lacks. A note is never added twice."""
    if note not in (notes := vars(error).setdefault("__notes__", [])):
        notes.append(note)
