"""The follower: the one task of an endpoint that moves turns on. It runs on the loop thread.

It gathers events (a reply, a receipt, a change in an agent's row, a new waiter), and hands them
all to one pass on a helper thread. Then it sends what the pass has claimed, and wakes only the
waiters whose turns have changed. Nothing tells it what a sibling process has written, so a timer
runs a pass too: soon after an event, and then less and less often.
"""

from __future__ import annotations

import asyncio
import contextlib
import copy
import math
from collections.abc import Callable
from functools import partial
from time import monotonic

from attrs import define

from cotal_sync._engine import (
    Context,
    Engine,
    Outcome,
    Outgoing,
    Page,
    now_ms,
    stopped_error,
)
from cotal_sync._nats.scope import Condition, Timer
from cotal_sync._rules.inbox import ReplyMatch
from cotal_sync._store.store import Store
from cotal_sync._store.turn_record import TurnRecord
from cotal_sync._turns import passes
from cotal_sync._turns.messages import TurnMessage
from cotal_sync._turns.passes import UNSEEN, PassInput, PassResult, TurnNews
from cotal_sync._turns.states import WANTED_FOR, MeshView, TurnChanges
from cotal_sync._wire.envelopes import EnvelopeEncoder
from cotal_sync._wire.messages import Receipt
from cotal_sync.errors import (
    CotalError,
    EndpointStoppedError,
    NotSentError,
    PermissionDeniedError,
    SendTimeoutError,
    UsageError,
)

#: Seconds from an event to the next pass by the timer. Each later pause is twice as long.
_SHORTEST_PAUSE = 0.02
#: The longest pause while any turn is unfinished. Such turns are also judged this often.
_BUSY_PAUSE = 0.25
_IDLE_PAUSE = 1.0
_SWEEP_EVERY = 1.0
#: Seconds between reads of the roster, for an endpoint that does not watch it.
_ROSTER_EVERY = 0.25
#: Seconds for which replies are still fetched after the last turn has ended, since some are late.
_LATE_REPLIES_FOR = 60.0
#: The most seconds that a poll of a turn waits for the broker's DMs to be matched.
_POLL_LIMIT = 2.0


def turn_gone() -> UsageError:
    return UsageError("this turn is no longer in the store; it has expired, or was deleted")


@define(eq=False)
class Watch:
    """A subscription to the changes of one turn. ``on_news`` runs on the loop, and must not block.

    It is called for every change past ``revision``. Its last call has an error, or the news that
    the turn has ended.
    """

    turn_id: str
    on_news: Callable[[TurnNews | CotalError], None]
    revision: int = UNSEEN
    #: Whether this is a wait for the answer, which keeps an ask's question in the queue.
    is_waiting: bool = True
    #: When that wait ends. An ask's question is not sent after it, even if this process is killed.
    deadline: float = math.inf


class _Sending:
    """The outcome of one message that the follower has given to the outbox."""

    def __init__(self, on_end: Callable[[int | CotalError], None]) -> None:
        self._on_end = on_end

    def begin(self) -> bool:
        return True

    def succeed(self, value: Receipt) -> bool:
        self._on_end(value.seq)
        return True

    def fail(self, error: BaseException) -> bool:
        assert isinstance(error, CotalError)
        self._on_end(error)
        return True


class Follower:
    """One session's follower. Until ``follow`` is called, it only matches the inbox's DMs."""

    def __init__(self, ctx: Context, engine: Engine, store: Store) -> None:
        self._ctx = ctx
        self._engine = engine
        self._store = store
        self._agents = engine.agents
        self._replies = engine.replies
        self._is_following = False
        #: The follower of the session that has taken over, after the creds were minted again.
        self._replacement: Follower | None = None
        self._task: asyncio.Task[None] | None = None
        self._timer = Timer(ctx.scope, self._on_timer)
        self._is_due = False
        self._pause = _SHORTEST_PAUSE
        self._passes_begun = self._passes_ended = 0
        self._pass_ended = Condition()
        self._store_error: CotalError | None = None
        self._last = PassResult(revision=None)
        self._verdicts_due: dict[str, object] = {}
        self._next = PassInput()
        #: The receipts that wait for a pass that writes, and the turns that have none committed.
        self._receipts: list[tuple[TurnMessage, int | str]] = []
        self._in_flight: set[str] = set()
        self._watches: dict[str, list[Watch]] = {}
        #: When each source of replies last had an open turn, or a reader.
        self._sources_used: dict[str, float] = {}
        self._catching_up: asyncio.Task[None] | None = None
        self._sweep_after = 0
        self._swept_at = self._checked_at = self._judged_at = -math.inf
        self._replies.queue.on_added = self._on_event
        self._replies.match_page = self._match_page
        self._replies.on_stop = self._on_stop
        self._replies.is_busy = lambda: self._task is not None and not self._store_error
        self._agents.on_change = self._on_agent_change

    # What sessions call.

    def follow(self) -> None:
        """Move this identity's turns on, from now until the session stops."""
        if not self._is_following:
            self._is_following = True
            self._ctx.scope.spawn(self._read_roster())
            self._write_soon()

    async def look(self) -> MeshView:
        """A view of the mesh whose roster is recent enough to route a new question by."""
        agents = self._agents
        await (agents.first_look() if self._engine.watches_presence else agents.refresh())
        return self._view()

    def take_over(self, changes: TurnChanges, *, has_planned: bool = False) -> None:
        """Send the messages that a transaction on a caller's thread has claimed.

        ``has_planned`` says that it has claimed all that can be sent, so no pass is needed at once.
        """
        self._after_commit(changes)
        self.follow()
        if has_planned:
            self._next.has_event = True
            self._timer.after(_SHORTEST_PAUSE)
        else:
            self._write_soon()

    async def confirm(self, message: TurnMessage, seq: int) -> None:
        """Commit the receipt of a message that a caller has sent."""
        self._receipts.append((message, seq))
        await self._next_pass()

    def note_receipt(self, message: TurnMessage, outcome: int | str) -> None:
        """A receipt is not urgent, so it waits a moment to share the commit of a quick reply."""
        self._receipts.append((message, outcome))
        self._pause = _SHORTEST_PAUSE
        self._timer.after(_SHORTEST_PAUSE)
        if self._ctx.lifecycle.draining:
            self._write_soon()

    async def refresh(self, turn: TurnRecord, wait_for_siblings: float) -> None:
        """Fetch what has arrived for a turn, and take the steps that are due."""
        self.follow()
        await self._agents.first_look()
        if turn.attempts:
            self._sources_used[turn.source] = monotonic()
        if self._replies.inbox_name is None:
            await self._next_pass()  # On an open mesh, a pass finds out which sources to read.
        await self._replies.catch_up(_POLL_LIMIT, wait_for_siblings)
        await self._next_pass()
        if turn.id in self._verdicts_due and self._catching_up:
            await asyncio.wait([self._catching_up], timeout=_POLL_LIMIT)
            await self._next_pass()
        if turn.id in self._in_flight:
            await self._pass_ended.wait_for(lambda: turn.id not in self._in_flight, _POLL_LIMIT)
        if self._store_error:
            raise copy.copy(self._store_error)

    def watch(self, watch: Watch) -> None:
        if self._replacement:
            self._replacement.watch(watch)
        elif self._ctx.lifecycle.draining:
            watch.on_news(stopped_error())
        else:
            self._watches.setdefault(watch.turn_id, []).append(watch)
            self._next.to_check[watch.turn_id] = UNSEEN
            self.follow()
            self._on_event()

    def unwatch(self, watch: Watch) -> None:
        if self._replacement:
            self._replacement.unwatch(watch)
        elif watch in self._watches.get(watch.turn_id, ()):
            self._watches[watch.turn_id].remove(watch)
            if not self._watches[watch.turn_id]:
                del self._watches[watch.turn_id]

    def pause(self, turn_ids: list[str]) -> None:
        self._next.to_pause += turn_ids
        self._write_soon()

    def note_deleted(self, turn_ids: list[str]) -> None:
        self._next.to_check.update((each, UNSEEN) for each in turn_ids if each in self._watches)
        self.follow()
        self._write_soon()

    def hand_over(self, replacement: Follower) -> None:
        """Leave the turns to another follower, and only record what reaches this one's inbox."""
        self._replacement = replacement
        for watches in self._watches.values():
            for watch in watches:
                replacement.watch(watch)
        self._watches.clear()
        if self._is_following:
            replacement.follow()
        self.follow()
        self._on_event()

    async def expects_replies(self) -> bool:
        """After ``hand_over``: whether an open turn's replies may still reach only our inbox."""
        assert self._replacement
        address = self._engine.turn_sender()["id"]
        if address == self._replacement._engine.turn_sender()["id"]:
            # With the same id, the new inbox gets every DM that the old one has yet to get.
            if not await self._replies.catch_up(_POLL_LIMIT, _POLL_LIMIT):
                return True
            names = self._replies.inbox_name, self._replacement._replies.inbox_name
            await self._ctx.host.offload(partial(passes.rename_inbox, self._store, *names))
            return False
        await self._next_pass()
        return any(source.split()[0] == address for source in self._last.open_sources)

    # Passes.

    def _on_event(self) -> None:
        self._next.has_event = True
        self._pause = _SHORTEST_PAUSE
        self._pass_soon()

    def _write_soon(self) -> None:
        self._next.writes = True
        self._on_event()

    def _on_timer(self) -> None:
        self._next.writes |= bool(self._receipts)
        self._pass_soon()

    def _on_agent_change(self) -> None:
        # Only a queued question is urgent. A verdict can wait for the timer.
        if self._is_following and self._last.has_waiting:
            self._write_soon()

    def _has_unfinished_turns(self) -> bool:
        return self._last.has_waiting or bool(self._last.open_sources)

    def _pass_soon(self) -> None:
        self._is_due = True
        if self._task is None:
            self._task = self._ctx.scope.spawn(self._run_passes())

    async def _next_pass(self) -> None:
        """Wait for a pass that begins after this call, and commits every receipt so far."""
        number = self._passes_begun + 1
        self._next.writes |= bool(self._receipts)
        self._on_event()
        await self._pass_ended.wait_for(lambda: self._passes_ended >= number)

    async def _run_passes(self) -> None:
        try:
            while self._is_due:
                self._is_due = False
                self._passes_begun += 1
                try:
                    await self._pass()
                finally:
                    self._passes_ended = self._passes_begun
                    self._pass_ended.notify_all()
                if self._store_error:
                    await asyncio.sleep(_BUSY_PAUSE)
        finally:
            self._task = None
            self._set_timer()

    def _set_timer(self) -> None:
        if self._is_following and not self._ctx.lifecycle.closing:
            longest = _BUSY_PAUSE if self._has_unfinished_turns() else _IDLE_PAUSE
            if not self._receipts:
                self._timer.cancel()
            self._timer.after(min(longest, self._pause))
            self._pause = min(longest, self._pause * 2)

    async def _pass(self) -> None:
        dms = [dm for dm, _ in self._replies.queue.waiting]
        pages, self._next.pages = self._next.pages, []
        read = [dm for page in pages for dm in page.dms]
        await self._agents.look_for(dm.sender for dm in (*dms, *read) if "replyTo" in dm.envelope)
        # Pages that came during that wait are left for the next pass, which looks for their peers.
        given, self._next = self._next, PassInput(pages=self._next.pages)
        given.dms, given.pages = dms, pages
        self._add_timed_work(given)
        self._add_state(given)
        try:
            result = await self._ctx.host.offload(partial(passes.run, self._store, given))
        except CotalError as error:
            self._store_error = error
            self._ctx.warn_sparingly("store-failed", str(error))
            self._receipts[:0] = given.receipts
            self._next.to_check = given.to_check | self._next.to_check
            self._next.to_resume += given.to_resume
            self._next.to_pause += given.to_pause
            self._next.has_event = True
            self._next.writes |= given.writes
            self._replies.queue.settle([ReplyMatch.TRY_LATER] * len(dms))
            return
        self._store_error = None
        self._in_flight.difference_update(message.turn_id for message, _ in given.receipts)
        self._apply(given, result)

    def _add_timed_work(self, given: PassInput) -> None:
        """Decide whether the pass writes, and add the checks, judging and sweep that are due."""
        now = monotonic()
        if now - self._checked_at > WANTED_FOR / 3:
            self._checked_at = now
            for turn_id, watches in self._watches.items():
                # A turn that another process has deleted leaves no revision, so only this finds it.
                given.to_check.setdefault(turn_id, watches[0].revision)
                if deadlines := [each.deadline for each in watches if each.is_waiting]:
                    given.to_keep[turn_id] = min(WANTED_FOR, max(deadlines) - now)
        is_judging_due = self._has_unfinished_turns() and now - self._judged_at >= _BUSY_PAUSE
        work = given.dms, given.pages, given.cleared, given.to_resume, given.to_keep
        given.writes |= is_judging_due or any(work)
        if given.writes and self._may_send():
            self._judged_at = now
        if given.writes and now - self._swept_at > _SWEEP_EVERY:
            self._swept_at = now
            given.sweep_after = self._sweep_after

    def _add_state(self, given: PassInput) -> None:
        """Copy what the pass needs, since it runs on another thread."""
        oldest = monotonic() - _LATE_REPLIES_FOR
        self._sources_used = {key: at for key, at in self._sources_used.items() if at > oldest}
        given.view = self._view()
        given.may_send = self._may_send()
        if given.writes:
            given.receipts, self._receipts = self._receipts, []
        given.in_flight = frozenset(self._in_flight)
        given.sources = frozenset(self._sources_used)
        given.revision = self._last.revision
        given.is_watched = self._watches.__contains__

    def _may_send(self) -> bool:
        ctx = self._ctx
        is_ready = self._is_following and self._agents.has_looked and ctx.connections.conn
        return bool(is_ready) and not (self._replacement or ctx.lifecycle.stop_requested)

    def _view(self) -> MeshView:
        return MeshView(
            self._agents.snapshot(),
            self._engine.turn_sender(),
            self._replies.inbox_name,
            self._engine.dm_stream_created,
            self._replies.queue.chat_tag,
            self._ctx.settings.presence_ttl,
        )

    def _apply(self, given: PassInput, result: PassResult | None) -> None:
        if result is None:
            result = PassResult(revision=given.revision)
        else:
            self._last = result
        if result.changes:
            self._after_commit(result.changes)
            self._verdicts_due = result.due
            self._replies.queue.agents_asked = result.agents_asked
            if given.sweep_after is not None:
                self._sweep_after = result.sweep_after
        self._replies.queue.settle(result.matches)
        if ReplyMatch.RECORDED in result.matches:
            self.follow()
        if self._is_following:
            self._fetch_replies()
        if result.due and not self._catching_up:
            self._catching_up = self._ctx.scope.spawn(self._clear(result.due))
        for turn_id, news in result.news.items():
            self._tell_watches(turn_id, news or turn_gone())
        if failure := self._replies.failure:
            self._fail_watches(failure)

    def _after_commit(self, changes: TurnChanges) -> None:
        for message in changes.to_send:
            self._in_flight.add(message.turn_id)
            deadline = monotonic() + self._ctx.settings.timeout
            outcome = _Sending(partial(self._on_sent, message))
            self._engine.send(outgoing(self._ctx.space.name, message, deadline, outcome))
        for role in changes.unlisted_workers:
            self._agents.note_unlisted_worker(role)
        for account in changes.failed_steps:
            self._ctx.warn_sparingly("store-failed", account)
        if changes.has_work_for_handler:
            self._engine.wake_turn_handler()

    def _on_sent(self, message: TurnMessage, outcome: int | CotalError) -> None:
        if isinstance(outcome, int):
            self.note_receipt(message, outcome)
        elif _is_refusal(outcome):
            self.note_receipt(message, str(outcome))
        else:  # The turn stays claimed, and is sent again.
            self._in_flight.discard(message.turn_id)
            self._on_event()

    # The broker.

    async def _read_roster(self) -> None:
        while not (self._agents.has_looked and self._engine.watches_presence):
            if self._has_unfinished_turns() or not self._agents.has_looked:
                with contextlib.suppress(CotalError):
                    await self._agents.refresh()
                self._pass_soon()
            await asyncio.sleep(_ROSTER_EVERY)

    def _fetch_replies(self) -> None:
        self._sources_used.update(dict.fromkeys(self._last.open_sources, monotonic()))
        cursors = self._last.cursors
        self._replies.follow({key: cursors[key] for key in cursors.keys() & self._sources_used})
        if self._last.open_sources:
            self._replies.keep_pulling()

    async def _match_page(self, page: Page) -> None:
        self._next.pages.append(page)
        await self._next_pass()

    async def _clear(self, due: dict[str, object]) -> None:
        """Let the next pass carry these verdicts out, once no reply can still be on its way."""
        try:
            # By then the broker has delivered again whatever a dead process was holding.
            wait_for_siblings = self._ctx.settings.ack_wait + _POLL_LIMIT
            if await self._replies.catch_up(2 * wait_for_siblings, wait_for_siblings):
                self._next.cleared = due
                self._on_event()
        except CotalError:
            await asyncio.sleep(_IDLE_PAUSE)
        finally:
            self._catching_up = None

    # Watches.

    def _is_waited_for(self, turn_id: str) -> bool:
        return any(watch.is_waiting for watch in self._watches.get(turn_id, ()))

    def _tell_watches(self, turn_id: str, news: TurnNews | CotalError) -> None:
        if isinstance(news, CotalError):
            for watch in self._watches.pop(turn_id, ()):
                watch.on_news(copy.copy(news))
            return
        record = news.record
        if record.phase == "paused" and self._is_waited_for(turn_id):
            self._next.to_resume.append(turn_id)
            self._on_event()
        watches = self._watches.pop(turn_id, []) if record.finished else self._watches.get(turn_id)
        for watch in list(watches or ()):
            if watch.revision != record.revision or record.finished:
                watch.revision = record.revision
                watch.on_news(news)

    def _on_stop(self) -> None:
        """Fail the waits, and pause the unsent questions of the asks among them."""
        self._next.to_pause += filter(self._is_waited_for, self._watches)
        self._fail_watches(stopped_error())
        if self._next.to_pause or self._receipts:
            self._write_soon()

    def _fail_watches(self, error: CotalError) -> None:
        for turn_id in list(self._watches):
            self._tell_watches(turn_id, error)


def _is_refusal(error: CotalError) -> bool:
    """Whether the broker will never take a message, however often it is sent."""
    is_passing = isinstance(error, SendTimeoutError | EndpointStoppedError)
    return isinstance(error, NotSentError | PermissionDeniedError) and not is_passing


def outgoing(space: str, message: TurnMessage, deadline: float, outcome: Outcome) -> Outgoing:
    draft = EnvelopeEncoder(space, message.sender).draft(message.id, now_ms(), message.content)
    result = Outgoing(message.id, message.route, (), draft, deadline, outcome)
    result.sender = message.sender["id"]
    return result
