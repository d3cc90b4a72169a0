"""The two ways in which a batch's task is asked: as a quick ask, or as a turn in the store.

A quick ask costs no disk write, and is lost with its process. A turn is what an agent needs, and
what a batch with an ``id`` needs: its reply is stored whether or not the batch is still there.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial
from time import monotonic
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from cotal_sync._batches.items import KEY_SIZE, Job
from cotal_sync._session.live_views import turn_access
from cotal_sync._session.manager import SessionManager
from cotal_sync._store import batches, turns
from cotal_sync._store.batches import StoredTask
from cotal_sync._store.store import Transaction
from cotal_sync._turns.client import Question
from cotal_sync._turns.follower import Watch
from cotal_sync._turns.passes import TurnNews, news_of
from cotal_sync._wire import jsontext
from cotal_sync.conversation import Conversation, Turn
from cotal_sync.delivery import Delivery
from cotal_sync.errors import CotalError

#: How long an interrupted wait may spend in the store to pause its queued questions.
_PAUSE_TIMEOUT = 1.0


class Task(Struct):
    """Items that are in flight together."""

    positions: Sequence[int]
    #: How often its items have been asked, counting this time.
    attempts: int
    is_chunk: bool
    sent_at: float
    ask: Future[Delivery] | TurnAsk
    #: For a task of an earlier run, the offset of each of these items in that task.
    offsets: Sequence[int] | None = None

    def watch(self, on_end: Callable[[], None]) -> None:
        ask = self.ask
        if isinstance(ask, Future):
            # The base class's method calls back on the loop thread, which saves a thread switch.
            Future.add_done_callback(ask, lambda done: None if done.cancelled() else on_end())
        elif ask.end:
            on_end()
        else:
            ask.on_end = on_end
            ask.set_waiting(is_waiting=True)

    def outcome(self) -> Any:
        """The ``Delivery`` or the error. For a turn that has not ended, the error says why not."""
        ask = self.ask
        if isinstance(ask, Future):
            return ask.exception() or ask.result()
        if isinstance(ask.end, CotalError):
            return ask.end
        try:
            seq, envelope = ask.turn._outcome(ask.end)
            session = ask.sessions.connected(ask.sessions.deadline(None))
        except CotalError as error:
            return error
        return Delivery(session.engine.recorded_answer(seq, envelope), session)


class TurnAsk(Struct, eq=False):
    """A task's turn, which has a conversation of its own, and the task's row in the store."""

    sessions: SessionManager
    turn: Turn
    stored: StoredTask
    end: TurnNews | CotalError | None = None
    on_end: Callable[[], None] = lambda: None
    _unwatch: Callable[[], object] = lambda: None

    def set_waiting(self, *, is_waiting: bool) -> None:
        """A queued question is sent only while somebody waits. Its end is noted either way."""
        self._unwatch()
        if not self.end:
            watch = Watch(self.turn.id, self._note_end, is_waiting=is_waiting)
            client = self.turn._access.client()
            # Set ``_unwatch`` first, or Ctrl-C in between would leave a watch that never ends.
            self._unwatch = partial(client.unwatch, watch)
            client.watch(watch)

    def _note_end(self, end: TurnNews | CotalError) -> None:
        if not self.end:
            self.end = end
            self.on_end()


def _keys_in(task: StoredTask) -> list[bytes]:
    return [task.keys[start : start + KEY_SIZE] for start in range(0, len(task.keys), KEY_SIZE)]


class AlreadyAsked(Exception):
    """Another run of the batch has asked about one of a task's items."""


class StoredTasks:
    """One batch's tasks in the store. Without an ``id``, no other batch can find them.

    A turn and the row that lists its items are committed together. That transaction first reads
    the rows that other runs have added. So if two runs reach an item at once, only one asks.
    """

    def __init__(self, job: Job) -> None:
        self._job = job
        self._access = turn_access(job.sessions)
        identity = os.urandom(16) if job.id is None else jsontext.dump([job.route.target, job.id])
        self._name = hashlib.sha256(identity).hexdigest()
        #: By an item's key: the newest task that may have its answer, and the item's offset there.
        self.offered: dict[bytes, tuple[StoredTask, int]] = {}
        #: The ids of the turns that this run has asked or adopted. They are not offered again.
        self.taken: set[str] = set()
        #: The id of this run's newest turn. After Ctrl-C, that may be missing from ``taken``.
        self._newest: set[str] = set()
        #: The number of the last row that has been read.
        self._last_number = 0

    def load(self, deadline: float) -> None:
        self._access.client_by(deadline).read(self._read_new_rows)

    def check_unasked(self, positions: Sequence[int]) -> None:
        """Raise AlreadyAsked if a stored task is known for any of these items."""
        if self.offered and not self.offered.keys().isdisjoint(self._job.keys(positions)):
            raise AlreadyAsked

    def offer(self, task: StoredTask) -> None:
        """Make a task the first place to look for the answers to its items."""
        for offset, key in enumerate(_keys_in(task)):
            self.offered[key] = task, offset

    def _read_new_rows(self, tx: Transaction) -> None:
        for number, task in batches.added_after(tx, self._name, self._last_number):
            if task.turn_id not in self.taken:
                self.offer(task)
            self._last_number = number

    def start(self, question: Question, task: StoredTask, deadline: float) -> TurnAsk:
        """Ask a task that has no turn yet, or raise AlreadyAsked."""

        def on_added(tx: Transaction, turn_id: str) -> None:
            self._read_new_rows(tx)
            if not self.offered.keys().isdisjoint(_keys_in(task)):
                raise AlreadyAsked
            self._newest = {turn_id}
            batches.add(tx, self._name, replace(task, turn_id=turn_id))

        question = replace(question, needs_waiter=True, on_added=on_added)
        turn = Conversation(self._access, self._job.route)._start(question, deadline)
        return TurnAsk(self._job.sessions, turn, replace(task, turn_id=turn.id))

    def adopt(self, positions: Sequence[int]) -> Task | None:
        """The stored task on offer for all of these items. None if it expired or was deleted."""
        offers = [self.offered[key] for key in self._job.keys(positions)]
        stored, offsets = offers[0][0], [offset for _, offset in offers]

        def load(tx: Transaction) -> TurnNews | None:
            record = turns.get(tx, stored.turn_id)
            return news_of(tx, record) if record else None

        if not (news := self._access.client().read(load)):
            return None
        conversation = Conversation(self._access, self._job.route)
        conversation._context_id = news.record.context_id
        end = news if news.record.finished else None
        ask = TurnAsk(self._job.sessions, Turn(conversation, news.record), stored, end)
        return Task(positions, stored.attempts, stored.is_chunk, monotonic(), ask, offsets)

    def pause(self, asks: list[TurnAsk]) -> None:
        """Send no further question for these turns, and no retry, until somebody waits again."""
        turn_ids = [ask.turn.id for ask in asks] + list(self._newest - self.taken)
        with contextlib.suppress(CotalError):
            for ask in asks:
                ask.set_waiting(is_waiting=False)
            if turn_ids:
                self._access.client().pause(turn_ids, monotonic() + _PAUSE_TIMEOUT)

    def delete(self) -> None:
        self._access.client().delete(lambda tx: batches.context_ids(tx, self._name))
        self.offered.clear()
