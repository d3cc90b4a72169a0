"""The two ways in which a batch's task is asked: as a quick ask, or as a turn in the store.

A quick ask costs no disk write, and is lost with its process. A turn is what an agent needs, and
what a batch with an ``id`` needs: its reply is stored whether or not the batch is still there.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from functools import partial
from time import monotonic

from cotal_sync._batches.items import KEY_SIZE
from cotal_sync._session.live_views import turn_access
from cotal_sync._session.manager import SessionManager
from cotal_sync._store import batches, turns
from cotal_sync._store.batches import StoredTask
from cotal_sync._store.store import Transaction
from cotal_sync._store.turn_record import TurnRecord
from cotal_sync._turns.client import Question
from cotal_sync._turns.follower import Watch
from cotal_sync._turns.passes import TurnNews
from cotal_sync._wire import jsontext
from cotal_sync._wire.envelopes import Route
from cotal_sync.conversation import Conversation, Turn
from cotal_sync.delivery import Delivery
from cotal_sync.errors import CotalError

#: How long an interrupted wait may spend in the store to pause its queued questions.
_PAUSE_TIMEOUT = 1.0


class QuickAsk:
    """A task that is asked as ``futures.ask_role`` would ask it."""

    def __init__(self, future: Future[Delivery]) -> None:
        self._future = future

    def watch(self, on_end: Callable[[], None]) -> None:
        # The base class's method calls back on the loop thread, which saves a thread switch.
        Future.add_done_callback(self._future, lambda done: None if done.cancelled() else on_end())

    def outcome(self) -> Delivery | BaseException:
        return self._future.exception() or self._future.result()

    def cancel(self) -> bool:
        """Keep the task from being sent. False if it is too late."""
        return self._future.cancel()


class TurnAsk:
    """A task that is asked as a turn, in a conversation of its own."""

    def __init__(self, sessions: SessionManager, turn: Turn, stored: StoredTask) -> None:
        self.turn = turn
        self.stored = stored
        self._sessions = sessions
        self._end: TurnNews | CotalError | None = None
        self._on_end: Callable[[], None] = lambda: None
        self._unwatch: Callable[[], object] = lambda: None

    @property
    def record(self) -> TurnRecord:
        return self.turn._record

    @property
    def has_ended(self) -> bool:
        return self._end is not None

    def watch(self, on_end: Callable[[], None]) -> None:
        self._on_end = on_end
        if self._end:
            on_end()
        else:
            self.set_waiting(is_waiting=True)

    def set_waiting(self, *, is_waiting: bool) -> None:
        """A queued question is sent only while somebody waits. Its end is noted either way."""
        self._unwatch()
        if not self._end:
            watch = Watch(self.turn.id, self.note_news, is_waiting=is_waiting)
            client = self.turn._access.client()
            # This comes first, so that Ctrl-C leaves no watch that cannot be ended.
            self._unwatch = partial(client.unwatch, watch)
            client.watch(watch)

    def note_news(self, news: TurnNews | CotalError) -> None:
        if not self._end and (isinstance(news, CotalError) or news.record.finished):
            self._end = news
            self._on_end()

    def outcome(self) -> Delivery | BaseException:
        """The answer or the error. For a turn that has not ended, the error says why not."""
        if isinstance(self._end, CotalError):
            return self._end
        try:
            seq, envelope = self.turn._outcome(self._end)
            session = self._sessions.connected(self._sessions.deadline(None))
        except CotalError as error:
            return error
        return Delivery(session.engine.recorded_answer(seq, envelope), session)


def _keys_in(task: StoredTask) -> list[bytes]:
    return [task.keys[start : start + KEY_SIZE] for start in range(0, len(task.keys), KEY_SIZE)]


class AlreadyAsked(Exception):
    """Another run of the batch has asked about one of a task's items."""


class StoredTasks:
    """One batch's tasks in the store. Without an ``id``, no other batch can find them.

    A turn and the row that lists its items are committed together. That transaction first reads
    the rows that other runs have added. So of two runs that reach an item at once, one asks.
    """

    def __init__(self, sessions: SessionManager, route: Route, batch_id: str | None) -> None:
        self._sessions = sessions
        self._access = turn_access(sessions)
        self._route = route
        identity = os.urandom(16) if batch_id is None else jsontext.dump([route.target, batch_id])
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

    def has_any(self, keys: Iterable[bytes]) -> bool:
        """Whether a stored task is known for any of these items."""
        return not self.offered.keys().isdisjoint(keys)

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
            if self.has_any(_keys_in(task)):
                raise AlreadyAsked
            self._newest = {turn_id}
            batches.add(tx, self._name, task._replace(turn_id=turn_id))

        question = question._replace(needs_waiter=True, on_added=on_added)
        turn = Conversation(self._access, self._route)._start(question, deadline)
        return TurnAsk(self._sessions, turn, task._replace(turn_id=turn.id))

    def find(self, task: StoredTask) -> TurnAsk | None:
        """A stored task's turn, unless that has expired or was deleted."""

        def load(tx: Transaction) -> TurnNews | None:
            record = turns.get(tx, task.turn_id)
            return TurnNews(record, turns.result_of(tx, record)) if record else None

        if not (news := self._access.client().read(load)):
            return None
        conversation = Conversation(self._access, self._route)
        conversation._context_id = news.record.context_id
        ask = TurnAsk(self._sessions, Turn(conversation, news.record), task)
        ask.note_news(news)
        return ask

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
