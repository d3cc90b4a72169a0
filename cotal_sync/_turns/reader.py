"""Reads a turn for the application: polls it, fetches its replies, and waits for it."""

from __future__ import annotations

import asyncio
import contextlib
import math
import threading
from collections.abc import Callable, Iterator
from functools import partial
from time import monotonic
from typing import Any

from cattrs import BaseConverter
from msgspec import Struct, field

from cotal_sync._notebook.transcript import ShowLive
from cotal_sync._runtime.futures import Promise
from cotal_sync._runtime.threads import Latch, take
from cotal_sync._store.turn_record import TurnRecord
from cotal_sync._turns import messages
from cotal_sync._turns.client import TurnClient
from cotal_sync._turns.follower import UNSEEN, Watch
from cotal_sync._turns.passes import TurnNews
from cotal_sync._wire import extensions, progress
from cotal_sync._wire.jsontext import Json
from cotal_sync._wire.messages import Receipt, read_message
from cotal_sync._wire.schema import json_schema
from cotal_sync.delivery import Delivery
from cotal_sync.errors import (
    CotalError,
    CotalTimeoutError,
    NoReplyError,
    SendTimeoutError,
    StoreError,
)
from cotal_sync.values import Reply

#: Seconds that a wait gets past its deadline, to look at its turn once more and to pause it.
_LAST_LOOK = 0.25
#: Seconds for which a list of replies waits for one that a sibling process is still storing.
_WAIT_FOR_SIBLINGS = 1.0
#: Seconds that a cancel waits for a start under way, which takes long if the broker is silent.
_CANCEL_TIMEOUT = 0.5

Until = Callable[[Reply], object]


class TurnAccess(Struct, frozen=True):
    """How a conversation reaches its endpoint, in whichever process it finds itself."""

    #: Gives the client of the endpoint's present session, connecting by a deadline if need be.
    client_by: Callable[[float], TurnClient]
    #: Turns a call's ``timeout`` into a deadline.
    deadline: Callable[[float | None], float]
    converter: BaseConverter | None
    show_live: ShowLive

    def client(self) -> TurnClient:
        return self.client_by(self.deadline(None))

    def schema_of(self, returns: Any) -> Json | None:
        return None if returns is None else json_schema(returns, self.converter)


class TurnReader:
    """The base class of ``Turn``, which adds the public members."""

    def __init__(
        self, access: TurnAccess, record: TurnRecord, returns: Any, until: Until | None
    ) -> None:
        self._access = access
        self._record = record
        self._returns = returns
        self._until = until if record.custom_end else None
        #: The replies that ``until`` has been shown, up to this sequence.
        self._tested_seq = 0
        self._testing = threading.RLock()
        self._made_at = monotonic()

    def _reply(self, seq: int, envelope: Json, *, is_restart: bool = False) -> Reply:
        is_final = seq == self._record.result_seq
        # If ``until`` ended the turn within a DM of progress, the result is its last report.
        message = read_message(progress.split_reports(envelope)[-1] if is_final else envelope)
        converter = self._access.converter
        return Reply(seq, message, is_final, converter, self._returns, is_restart=is_restart)

    def _replies_in(self, rows: list[tuple[int, Json]], after: int) -> list[Reply]:
        """The replies in the DMs that follow ``after``. A DM of progress may hold several."""
        reports = [each for row in rows for each in progress.number_reports(*row)]
        return [
            self._reply(
                seq, each, is_restart=bool(after or index) and progress.is_first_report(each)
            )
            for index, (seq, each) in enumerate(reports)
        ]

    # Fetching.

    def _poll(self, deadline: float | None = None) -> TurnRecord:
        if not self._record.finished:
            deadline = self._access.deadline(None) if deadline is None else deadline
            client = self._access.client_by(deadline)
            client.refresh(self._record, deadline)
            self._test_replies(deadline)
            self._record = client.load(self._record.id, deadline).record
        return self._record

    def _fetch_replies(self, after: int, deadline: float) -> list[Reply]:
        client = self._access.client_by(deadline)
        client.refresh(self._record, deadline, wait_for_siblings=_WAIT_FOR_SIBLINGS)
        self._test_replies(deadline)
        self._record, rows = client.load_replies(self._record.id, after, deadline)
        return self._replies_in(rows, after)

    def _test_replies(self, deadline: float) -> None:
        """Show ``until`` each new reply once, and end the turn at the first that passes."""
        if self._until is None:
            return
        client = self._access.client()
        wait = min(max(_LAST_LOOK, deadline - monotonic()), threading.TIMEOUT_MAX)
        if not self._testing.acquire(timeout=wait):
            raise self._no_reply(client)
        try:
            record, rows = client.load_replies(self._record.id, self._tested_seq, deadline)
            for seq, envelope in rows:
                if record.finished and seq >= (record.result_seq or 0):
                    return
                is_error = extensions.find_part(envelope, extensions.ERROR)
                shown = [] if is_error else self._replies_in([(seq, envelope)], self._tested_seq)
                for count, reply in enumerate(shown, 1):
                    if self._until(reply):
                        result = progress.keep_reports(envelope, count)
                        client.accept(self._record.id, seq, result, deadline)
                        return
                self._tested_seq = seq
        finally:
            self._testing.release()

    def _keep_testing(self, client: TurnClient) -> None:
        """Run ``until`` as replies come, so that the turn ends although nobody waits for it."""

        def test() -> None:
            with contextlib.suppress(Exception):  # Whoever waits runs it again, and gets the error.
                self._test_replies(self._access.deadline(None))

        def on_news(news: TurnNews | CotalError) -> None:
            if isinstance(news, TurnNews) and news.record.last_seq > self._tested_seq:
                client.run_job(test, self._record.id)

        client.watch(Watch(self._record.id, on_news, wants_changes=True, is_waiting=False))

    # Waiting.

    def _result(self, deadline: float) -> tuple[int, Json]:
        with self._attach_to_errors():
            news = self._wait(deadline)
            while news and self._until:
                self._test_replies(deadline)
                if news.record.finished:
                    break
                news = self._wait(deadline, past=news.record.revision)
            return self._outcome(news, deadline)

    def _wait(self, deadline: float, past: int | None = None) -> TurnNews | None:
        """The turn once it has ended, or has changed if ``until`` or ``past`` asks for that."""
        last_look = max(deadline, monotonic() + _LAST_LOOK)
        client = self._access.client_by(last_look)
        if last_look > deadline and past is None:
            with contextlib.suppress(CotalTimeoutError):
                self._poll(last_look)
        if self._record.finished:
            return client.load(self._record.id, last_look)
        if self._until and past is None:
            past = UNSEEN
        return client.wait(self._record.id, deadline, past=past)

    def _outcome(self, news: TurnNews | None, deadline: float = 0) -> tuple[int, Json]:
        """The result of a wait. ``news`` is None if its time has run out."""
        client = self._access.client()
        if news is None or self._until:  # The test may have chosen an earlier result.
            news = client.load(self._record.id, max(deadline, monotonic() + _LAST_LOOK))
        record = self._record = news.record
        if not record.finished:
            raise self._no_reply(client)
        if error := self._error_in(news):
            raise error
        assert record.result_seq and news.result
        return record.result_seq, news.result

    def _error_in(self, news: TurnNews) -> CotalError | None:
        if error := messages.error_of(news.record, news.result):
            error.turn = self
        return error

    def _stream(self, deadline: float, after: int) -> Iterator[Reply]:
        first_dm, had = progress.read_seq(after)
        shown = first_dm - 1 if had else first_dm  # The last DM that has been given in full.
        with self._attach_to_errors():
            news = self._wait(deadline, past=UNSEEN)
            while True:
                record = news.record if news else self._record
                if record.last_seq > shown or not news:
                    for reply in self._replies_up_to(record if news else None, shown, deadline):
                        shown, place = progress.read_seq(reply.seq)
                        if shown != first_dm or not 0 < place <= had:
                            yield reply
                if news is None or record.finished:
                    self._outcome(news, deadline)
                    return
                news = self._wait(deadline, past=record.revision)

    def _replies_up_to(self, seen: TurnRecord | None, after: int, deadline: float) -> list[Reply]:
        """The replies that a stream can give next, with none missing before them.

        Siblings store replies in any order. A fetch waits for those before the newest that was
        ``seen``, so a reply that is newer still must wait for the next fetch.
        """
        last_look = min(max(deadline, monotonic() + _LAST_LOOK), self._access.deadline(None))
        try:
            fetched = self._fetch_replies(after, last_look)
        except (CotalTimeoutError, StoreError):
            # The fetch has only the endpoint's timeout. The stream goes on with what is stored.
            client = self._access.client()
            self._record, rows = client.load_replies(self._record.id, after, deadline)
            fetched = self._replies_in(rows, after)
        last = min(seen.last_seq if seen else math.inf, self._record.result_seq or math.inf)
        return [reply for reply in fetched if progress.read_seq(reply.seq)[0] <= last]

    def _answer(self, deadline: float) -> tuple[int, Json]:
        """Wait for an ask's result. If the wait fails, a question that is unsent is paused."""
        try:
            return self._result(deadline)
        except BaseException:
            self._stop_wanting()
            raise

    def _stop_wanting(self) -> None:
        if not self._record.finished:
            with contextlib.suppress(CotalError):
                self._access.client().pause([self._record.id], monotonic() + _LAST_LOOK)

    @contextlib.contextmanager
    def _attach_to_errors(self) -> Iterator[None]:
        """Set ``turn`` on any error, so that the caller can wait for the stored question again."""
        try:
            yield
        except CotalError as error:
            error.turn = self
            raise

    def _no_reply(self, client: TurnClient) -> CotalError:
        if client.store.failure:
            return StoreError(client.store.failure)
        record = self._record
        why = client.explain(record, self._made_at)
        receipt = None
        if record.question_id and record.question_seq is not None:
            body = client.question_of(record, monotonic() + _LAST_LOOK)
            receipt = Receipt(record.question_id, record.question_seq, False, body)
        text = f"no answer from {messages.asked_of(record)} in time; {why.text}"
        return NoReplyError(text, reason=why.reason, receipt=receipt, turn=self)


class TurnFuture(Struct, eq=False):
    """Settles the future of an ask that goes on as a turn. No thread waits: its steps are jobs."""

    promise: Promise[Delivery]
    #: Commits the turn, or returns None if it has passed the promise on to a quick ask.
    start: Callable[[], TurnReader | None]
    deliver: Callable[[int, Json], Delivery]
    run_job: Callable[[Callable[[], None], object], None]
    deadline: float
    #: A ticket for ``take``. The start, the deadline or a cancel gets it, whichever comes first.
    _ticket: list[bool] = field(default_factory=lambda: [True])
    _started: Latch = field(default_factory=Latch)
    _turn: TurnReader | None = None
    _unwatch: Callable[[], object] = lambda: None
    _timer: asyncio.TimerHandle | None = None

    def begin(self, order_key: object) -> None:
        """Call this on the loop. Questions with the same key are queued in the order of calls."""
        self.promise.future.may_cancel = self._withdraw
        # A cancelled promise counts against the limit on pending futures until begin() is called.
        self.promise.future.add_done_callback(lambda _: self.promise.begin())
        if self.deadline < math.inf:
            self._timer = asyncio.get_running_loop().call_at(self.deadline, self._on_deadline)
        self.run_job(self._start_turn, order_key)

    def _start_turn(self) -> None:
        try:
            if not self.promise.future.cancelled() and take(self._ticket):
                self._turn = self.start()
                self._watch()
        except BaseException as error:
            self.promise.fail(error)
        finally:
            self._started.set()

    def _watch(self) -> None:
        if turn := self._turn:
            watch = Watch(turn._record.id, self._on_end, deadline=self.deadline)
            self._unwatch = turn._access.client().watch(watch)

    def _withdraw(self) -> bool:
        """Whether the question is now sure never to be sent. The thread that cancels calls this."""
        if take(self._ticket):
            return True
        if not self._started.wait(min(self.deadline, monotonic() + _CANCEL_TIMEOUT)):
            return False  # The turn may yet be committed.
        if self._turn is None:
            return not self.promise.future.done()
        # Stop watching first. Otherwise the turn's cancellation would fail the future.
        self._unwatch()
        with contextlib.suppress(CotalError):
            if self._turn._access.client().cancel(self._turn._record.id, only_if_unsent=True):
                return True
        self._watch()
        return False

    def _on_end(self, news: TurnNews | CotalError) -> None:
        if self._timer:
            self._timer.cancel()
        if isinstance(news, CotalError):
            news.turn = self._turn
            self.promise.fail(news)
        else:
            self.run_job(partial(self._settle, news), None)

    def _on_deadline(self) -> None:
        if take(self._ticket):
            self.promise.fail(SendTimeoutError("the question could not be queued in time"))
        else:
            self.run_job(partial(self._settle, None), None)

    def _settle(self, news: TurnNews | None) -> None:
        self._started.wait(math.inf)
        self._unwatch()
        turn = self._turn
        if turn is None or not self.promise.begin():
            return
        try:
            with turn._attach_to_errors():
                if news is None:
                    turn._stop_wanting()
                self.promise.succeed(self.deliver(*turn._outcome(news)))
        except BaseException as error:
            self.promise.fail(error)
