"""An endpoint's threads and loop-side state, from its first use in a process until it stops."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from functools import partial
from time import monotonic
from typing import Any, TypeVar

from cotal_sync._facade import events, running
from cotal_sync._facade.arguments import check_seconds
from cotal_sync._facade.delivery import Delivery
from cotal_sync._mesh.calls import stopped_error
from cotal_sync._mesh.context import now_ms
from cotal_sync._mesh.full_node import FullNode
from cotal_sync._mesh.node import Node, ReaderNode
from cotal_sync._mesh.offers import Offer
from cotal_sync._mesh.outbox import Outgoing, too_large
from cotal_sync._mesh.ports import Outcome
from cotal_sync._threads import process
from cotal_sync._threads.events import EventDispatcher, Listener
from cotal_sync._threads.executor import Executor
from cotal_sync._threads.futures import MAX_PENDING, FutureBook
from cotal_sync._threads.native import Home
from cotal_sync._threads.portal import shared_portal
from cotal_sync._threads.waiting import Latch, Waiter
from cotal_sync._transport.scope import quiet
from cotal_sync._wire import compose
from cotal_sync._wire.compose import Route
from cotal_sync._wire.messages import Receipt
from cotal_sync._wire.names import Entropy
from cotal_sync.errors import (
    CotalError,
    CotalTimeoutError,
    InheritedError,
    OutcomeUnknownError,
    SendTimeoutError,
    UsageError,
)

T = TypeVar("T")

# The loop keeps each deadline. A caller waits this much longer, in case the loop is starved.
_GRACE = 1.0
_HELPER_THREADS = 4


class _Answer:
    """Gives an ask's caller a Delivery where the loop has an offer."""

    def __init__(self, outcome: Outcome, session: Session) -> None:
        self._outcome, self._session = outcome, session
        self.begin, self.fail = outcome.begin, outcome.fail

    def succeed(self, value: Offer) -> bool:
        return self._outcome.succeed(Delivery(value, self._session))


class Session:
    def __init__(
        self, make_node: Callable[[Session], Node], listeners: Callable[[str], tuple[Listener, ...]]
    ) -> None:
        self._home = Home()
        self._listeners = listeners
        self.events = EventDispatcher(listeners, partial(events.present, self), self._home)
        self.emit = self.events.emit
        self._futures = FutureBook(self._home)
        self._helpers: Executor[Callable[[], None]] = Executor(
            "cotal-helper", lambda job: job(), _HELPER_THREADS, self._home
        )
        self._queues: list[Executor[Any]] = []
        self._entropy = Entropy()
        self.node = make_node(self)
        ctx = self.node.ctx
        self._letterhead = compose.Letterhead(ctx.space.name, ctx.sender)
        self._timeout = ctx.settings.timeout
        self.closed = Latch()
        self.stop_requested = self.inherited = self._ends_loop = False
        self.stop_error: BaseException | None = None
        self._stopping: asyncio.Task[None] | None = None
        self._portal = shared_portal.enter()
        self.post = self._portal.post
        process.call_at_exit(self)

    # What the loop needs from threads.

    def listens(self, event: str) -> bool:
        return bool(self._listeners(event))

    def handler_queue(self, threads: int) -> Executor[Offer]:
        def run(offer: Offer) -> None:
            reading = isinstance(self.node, ReaderNode)
            (running.run_reader if reading else running.run_handler)(self, offer)

        return self.new_queue("cotal-handler", run, threads)

    def new_queue(self, name: str, run: Callable[[T], None], threads: int) -> Executor[T]:
        queue = Executor(name, run, threads, self._home)
        self._queues.append(queue)
        for finished in [known for known in self._queues if known.finished]:
            self._queues.remove(finished)
        return queue

    def offload(self, function: Callable[[], T]) -> asyncio.Future[T]:
        done: asyncio.Future[T] = quiet(asyncio.get_running_loop().create_future())

        def settle(setter: Callable[[Any], None], value: Any) -> None:
            if not done.done():
                setter(value)

        def run() -> None:
            try:
                self.post(settle, done.set_result, function())
            except CotalError as error:
                self.post(settle, done.set_exception, error)
            except BaseException as error:
                self.post(settle, done.set_exception, CotalError(type(error).__name__))

        self._helpers.submit(run)
        return done

    # What threads need from the loop.

    @property
    def full(self) -> FullNode:
        if not isinstance(self.node, FullNode):
            raise UsageError("a DM-only reader does nothing but read DMs")
        return self.node

    def deadline(self, timeout: float | None) -> float:
        return monotonic() + (
            self._timeout if timeout is None else check_seconds(timeout, "timeout")
        )

    def check_process(self) -> None:
        process.notice_fork()
        if self.inherited:
            raise InheritedError("this was received before a fork; only the parent may use it")

    def call(self, what: str, work: Callable[[], Coroutine[Any, Any, T]], deadline: float) -> T:
        """Run a coroutine on the loop. At the deadline, or on Ctrl-C, it is cancelled."""
        waiter: Waiter[T] = Waiter()
        return self._wait(waiter, deadline, self.node.calls.run, what, work, deadline, waiter)

    def read(self, look: Callable[[], T]) -> T:
        """Look at the loop's state, from the loop."""

        async def work() -> T:
            return look()

        return self.call("reading the endpoint's state", work, self.deadline(None))

    def send(
        self, route: Route, content: str, mentions: tuple[str, ...], deadline: float
    ) -> Receipt:
        self.check_process()
        waiter: Waiter[Receipt] = Waiter()
        message = self._draft(self._entropy.uuid(), route, content, mentions, deadline, waiter)
        return self._wait(waiter, deadline, self.full.send, message)

    def ask(self, route: Route, content: str, deadline: float) -> Delivery:
        waiter: Waiter[Offer] = Waiter()
        question = self._question(route, content, deadline, waiter)
        return Delivery(self._wait(waiter, deadline, self.full.ask, *question), self)

    def receive(self, deadline: float) -> Delivery:
        waiter: Waiter[Offer] = Waiter()
        node = self._consuming("receive")
        return Delivery(self._wait(waiter, deadline, node.receive, deadline, waiter), self)

    def send_later(
        self, route: Route, content: str, mentions: tuple[str, ...], deadline: float
    ) -> Future[Receipt]:
        send, promise = self.full.send, self._promise(content, deadline)
        message = self._draft(self._entropy.uuid(), route, content, mentions, deadline, promise)
        if not self.post(send, message):
            promise.fail(stopped_error())
        return promise.future  # type: ignore[no-any-return]

    def ask_later(self, route: Route, content: str, deadline: float) -> Future[Delivery]:
        ask, promise = self._consuming("ask").ask, self._promise(content, deadline)
        if not self.post(ask, *self._question(route, content, deadline, _Answer(promise, self))):
            promise.fail(stopped_error())
        return promise.future  # type: ignore[no-any-return]

    def _promise(self, content: str, deadline: float) -> Any:
        conn = self.node.link.conn
        if conn and len(content) > conn.max_payload:
            raise too_large(len(content), conn.max_payload)
        if not self._futures.wait_for_room(deadline):
            raise SendTimeoutError(
                f"the send timed out behind up to {MAX_PENDING} unsettled futures"
            )
        return self._futures.add(len(content))

    def _consuming(self, what: str) -> FullNode:
        if not self.full.ctx.duties.consume:
            raise UsageError(
                f"this endpoint does not consume, so it has no inbox and cannot {what}"
            )
        return self.full

    def _question(
        self, route: Route, content: str, deadline: float, outcome: Outcome
    ) -> tuple[Outgoing, str]:
        questions = self._consuming("ask").inbox.asks.questions
        question_id, ends_ms = self._entropy.uuid(), now_ms() + int((deadline - monotonic()) * 1000)
        context_id = questions.mint_context(question_id, ends_ms, self._entropy.hex())
        content += f',"contextId":"{context_id}"'
        return self._draft(question_id, route, content, (), deadline, outcome), context_id

    def _draft(
        self,
        message_id: str,
        route: Route,
        content: str,
        mentions: tuple[str, ...],
        deadline: float,
        outcome: Outcome,
    ) -> Outgoing:
        draft = self._letterhead.draft(message_id, now_ms(), content)
        return Outgoing(message_id, route, mentions, draft, deadline, outcome)

    def _wait(
        self, waiter: Waiter[T], deadline: float, start: Callable[..., None], *args: Any
    ) -> T:
        try:
            if not self.post(start, *args):
                waiter.fail(stopped_error())
            if not waiter.wait(deadline, _GRACE):
                late = OutcomeUnknownError if isinstance(args[0], Outgoing) else CotalTimeoutError
                raise late("the call timed out, and the loop thread is too busy to say how it went")
        except BaseException:
            waiter.withdraw()
            self.post(lambda: self.node.abandon(waiter, waiter.peek()))
            raise
        return waiter.result()

    # Stopping.

    def runs_this_thread(self) -> bool:
        """Whether the caller is one of the handlers that a stop would wait for."""
        return any(queue.owns_this_thread() for queue in list(self._queues))

    def begin_stop(self, timeout: float, *, exiting: bool = False) -> None:
        self.stop_requested = True
        self.post(self._stop_on_loop, timeout, exiting)

    def await_stop(self, deadline: float) -> None:
        """Wait for the stop, and then briefly for the threads, except any that are stuck."""
        if not self.closed.wait(deadline + _GRACE):
            return
        soon = monotonic() + max(0.05, min(_GRACE, deadline - monotonic()))
        for executor in self._executors():
            executor.join(soon)
        if self._ends_loop:
            self._portal.join(monotonic() + _GRACE)

    def begin_goodbye(self, deadline: float) -> None:
        self.events.muted = True
        self.begin_stop(deadline - monotonic() - 0.25, exiting=True)

    def await_goodbye(self, deadline: float) -> None:
        self.closed.wait(deadline)

    def _stop_on_loop(self, timeout: float, exiting: bool) -> None:
        if self._stopping is None:
            self._stopping = asyncio.create_task(self.node.stop(timeout, exiting=exiting))
            self._stopping.add_done_callback(self._finish)

    def _finish(self, stopping: asyncio.Task[None]) -> None:
        self.stop_error = stopping.exception()
        for executor in self._executors():
            executor.close()
        process.forget(self)
        self._ends_loop = shared_portal.leave()
        self.closed.set()

    def _executors(self) -> list[Executor[Any]]:
        return [*self._queues, self._helpers, self._futures.callbacks, self.events.executor]
