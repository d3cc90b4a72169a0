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

from msgspec import Struct

from cotal_sync._engine import Context, Engine, Outcome, Outgoing, Page, now_ms, stopped_error
from cotal_sync._nats.scope import Condition, Timer
from cotal_sync._rules.inbox import ReplyMatch
from cotal_sync._store import turns
from cotal_sync._store.store import Store, Transaction
from cotal_sync._store.turn_record import TurnRecord
from cotal_sync._turns import passes
from cotal_sync._turns.messages import TurnMessage
from cotal_sync._turns.passes import PassInput, PassResult, TurnNews
from cotal_sync._turns.states import WANTED_FOR, MeshView, TurnChanges
from cotal_sync._wire.envelopes import EnvelopeEncoder
from cotal_sync._wire.messages import Receipt
from cotal_sync.errors import (
    CotalError,
    NotSentError,
    PermissionDeniedError,
    SendTimeoutError,
    UsageError,
)

#: The revision of a turn that a watch has not been told about yet. A migrated turn's is 0.
UNSEEN = -1
#: Seconds from an event to the next pass by the timer. Each later pause is twice as long.
_SHORTEST_PAUSE = 0.02
#: The longest pause while any turn is unfinished. Such turns are also judged this often, and the
#: roster is read this often if the endpoint does not watch it.
_BUSY_PAUSE = 0.25
_IDLE_PAUSE = 1.0
#: Seconds for which replies are still fetched after the last turn has ended, since some are late.
_LATE_REPLIES_FOR = 60.0
#: The most seconds that a poll of a turn waits for the broker's DMs to be matched.
_POLL_LIMIT = 2.0


def turn_gone() -> UsageError:
    return UsageError("this turn is no longer in the store; it has expired, or was deleted")


class Watch(Struct, eq=False):
    """A subscription to the changes of one turn. ``on_news`` runs on the loop, and must not block.

    Its last call has an error, or the news that the turn has ended.
    """

    turn_id: str
    on_news: Callable[[TurnNews | CotalError], None]
    #: The turn's revision when it was last seen.
    revision: int = UNSEEN
    #: Whether ``on_news`` is also called for every change past that revision.
    wants_changes: bool = False
    #: Whether this is a wait for the answer, which keeps an ask's question in the queue.
    is_waiting: bool = True
    #: When that wait ends. An ask's question is not sent after it, even if this process is killed.
    deadline: float = math.inf


class _Sending(Struct, eq=False):
    """The outcome of one message that the follower has given to the outbox."""

    follower: Follower
    message: TurnMessage

    def begin(self) -> bool:
        return True

    def succeed(self, value: Receipt) -> bool:
        self.follower.note_receipt(self.message, value.seq)
        return True

    def fail(self, error: BaseException) -> bool:
        is_refusal = isinstance(error, NotSentError | PermissionDeniedError)
        if is_refusal and not isinstance(error, SendTimeoutError):
            self.follower.note_receipt(self.message, str(error))
        else:  # The turn stays claimed, and a later pass sends it again.
            self.follower.in_flight.discard(self.message.turn_id)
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
        self._pause = _SHORTEST_PAUSE
        self._passes_wanted = self._passes_begun = self._passes_ended = 0
        self._pass_ended = Condition()
        self._store_error: CotalError | None = None
        self._last = PassResult()
        # What the next pass is to do. ``PassInput`` has a field of each name, and describes it.
        self._writes = False
        self._steps: list[Callable[[TurnChanges], None]] = []
        self._pages: list[Page] = []
        self._cleared: dict[str, object] = {}
        self._to_report: set[str] = set()
        #: The turns whose messages have been given to the outbox, and have no committed receipt.
        self.in_flight: set[str] = set()
        self._watches: dict[str, list[Watch]] = {}
        #: When each ``TurnRecord.source`` last had an open turn, or a turn that was polled.
        self._sources_used: dict[str, float] = {}
        self._catching_up: asyncio.Task[None] | None = None
        self._could_send = False
        self._swept_at = self._checked_at = -math.inf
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

    def view(self) -> MeshView:
        return MeshView(
            self._agents.snapshot(),
            self._engine.turn_sender(),
            self._replies.inbox_name,
            self._ctx.inbox_position.stream_created,
            self._replies.queue.chat_tag,
            self._ctx.settings.presence_ttl,
        )

    def take_over(self, changes: TurnChanges, *, has_planned: bool = False) -> None:
        """Send the messages that a transaction on a caller's thread has claimed.

        ``has_planned`` says that it has claimed all that can be sent, so no pass is needed at once.
        """
        self._after_commit(changes)
        self.follow()
        if has_planned:
            self._timer.after(_SHORTEST_PAUSE)
        else:
            self._write_soon()

    def note_receipt(self, message: TurnMessage, outcome: int | str) -> None:
        """A receipt is not urgent, so it waits a moment to share the commit of a quick reply."""
        self._steps.append(lambda changes: changes.note_receipt(message, outcome))
        self._pause = _SHORTEST_PAUSE
        self._timer.after(_SHORTEST_PAUSE)
        if self._ctx.lifecycle.draining:
            self._write_soon()

    async def next_pass(self) -> None:
        """Wait for a pass that begins after this call, and commits every receipt so far."""
        self._writes |= bool(self._steps)
        self._on_event()
        number = self._passes_wanted
        await self._pass_ended.wait_for(lambda: self._passes_ended >= number)

    async def refresh(self, turn: TurnRecord, wait_for_siblings: float) -> None:
        """Fetch what has arrived for a turn, and take the steps that are due."""
        self.follow()
        await self._agents.first_look()
        if turn.attempts:
            self._sources_used[turn.source] = monotonic()
        if self._replies.inbox_name is None:
            await self.next_pass()  # On an open mesh, a pass finds out which sources to read.
        await self._replies.catch_up(_POLL_LIMIT, wait_for_siblings)
        await self.next_pass()
        if turn.id in self._last.due and self._catching_up:
            await asyncio.wait([self._catching_up], timeout=_POLL_LIMIT)
            await self.next_pass()
        await self._pass_ended.wait_for(lambda: turn.id not in self.in_flight, _POLL_LIMIT)
        if self._store_error:
            raise copy.copy(self._store_error)

    def watch(self, watch: Watch) -> None:
        if self._replacement:
            self._replacement.watch(watch)
        elif self._ctx.lifecycle.draining:
            watch.on_news(stopped_error())
        else:
            self._watches.setdefault(watch.turn_id, []).append(watch)
            self._to_report.add(watch.turn_id)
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
        self._steps += [partial(TurnChanges.pause, turn_id=turn_id) for turn_id in turn_ids]
        self._write_soon()

    def note_deleted(self) -> None:
        """Check the watched turns at once, since this process may have deleted some."""
        self._checked_at = -math.inf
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
        old, new = self.view(), self._replacement.view()
        if old.sender["id"] != new.sender["id"]:
            await self.next_pass()
            return any(source.split()[0] == old.sender["id"] for source in self._last.open_sources)

        def move_to_new_inbox(tx: Transaction) -> None:
            for turn in turns.with_peers(tx):
                if turn.inbox == old.inbox:
                    turn.inbox, turn.stranded_since = new.inbox, None
                    turns.save(tx, turn)

        # With the same id, the new inbox gets every DM that the old one has yet to get.
        if not await self._replies.catch_up(_POLL_LIMIT, _POLL_LIMIT):
            return True
        if await self._ctx.host.offload(self._store.exists):
            await self._ctx.host.offload(partial(self._store.write, move_to_new_inbox))
        return False

    # Passes.

    def _on_event(self) -> None:
        self._pause = _SHORTEST_PAUSE
        self._pass_soon()

    def _write_soon(self) -> None:
        self._writes = True
        self._on_event()

    def _on_timer(self) -> None:
        self._writes |= bool(self._steps)
        self._pass_soon()

    def _on_agent_change(self) -> None:
        # Only a queued question is urgent. A verdict can wait for the timer.
        if self._is_following and self._last.has_waiting:
            self._write_soon()

    def _has_unfinished_turns(self) -> bool:
        return self._last.has_waiting or bool(self._last.open_sources)

    def _pass_soon(self) -> None:
        self._passes_wanted = self._passes_begun + 1
        if self._task is None:
            self._task = self._ctx.scope.spawn(self._run_passes())

    async def _run_passes(self) -> None:
        try:
            while self._passes_begun < self._passes_wanted:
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
            if not self._steps:
                self._timer.cancel()
            self._timer.after(min(longest, self._pause))
            self._pause = min(longest, self._pause * 2)

    async def _pass(self) -> None:
        given = await self._gather()
        try:
            self._last = await self._ctx.host.offload(partial(passes.run, self._store, given))
        except CotalError as error:
            self._store_error = error
            self._ctx.warn_sparingly("store-failed", str(error))
            self._to_report |= given.to_report
            self._writes |= given.writes
            self._replies.queue.settle([ReplyMatch.TRY_LATER] * len(given.dms))
        else:
            self._store_error = None
            del self._steps[: len(given.steps)]
            self._apply(self._last)

    async def _gather(self) -> PassInput:
        dms = [dm for dm, _ in self._replies.queue.waiting]
        pages, self._pages = self._pages, []
        read = [dm for page in pages for dm in page.dms]
        await self._agents.look_for(dm.sender for dm in (*dms, *read) if "replyTo" in dm.envelope)
        ctx = self._ctx
        now = monotonic()
        is_ready = self._is_following and self._agents.has_looked and ctx.connections.conn
        given = PassInput(
            view=self.view(),
            last=self._last,
            may_send=bool(is_ready) and not (self._replacement or ctx.lifecycle.stop_requested),
            dms=dms,
            pages=pages,
            cleared=self._cleared,
            in_flight=self.in_flight,
            watched=self._watches,
            to_report=self._to_report,
            sources=set(self._sources_used),
        )
        if now - self._checked_at > WANTED_FOR / 3:
            self._checked_at = now
            for turn_id, watches in self._watches.items():
                given.to_check[turn_id] = watches[0].revision
                if deadlines := [each.deadline for each in watches if each.is_waiting]:
                    given.to_keep[turn_id] = min(WANTED_FOR, max(deadlines) - now)
        can_send_again = given.may_send and not self._could_send
        has_work = any([self._writes, can_send_again, dms, pages, given.cleared, given.to_keep])
        if (has_work or self._has_unfinished_turns()) and now - self._swept_at >= _BUSY_PAUSE:
            self._swept_at = now
            given.sweeps = True
        if has_work or given.sweeps:
            given.writes = True
            given.steps = self._steps.copy()
        self._could_send = given.may_send
        self._writes = False
        self._cleared = {}
        self._to_report = set()
        return given

    def _apply(self, result: PassResult) -> None:
        if result.changes:
            self._after_commit(result.changes)
            if result.due and not self._catching_up:
                self._catching_up = self._ctx.scope.spawn(self._clear(result.due))
        self._replies.queue.agents_asked = result.agents_asked
        self._replies.queue.settle(result.matches)
        if ReplyMatch.RECORDED in result.matches:
            self.follow()
        if self._is_following:
            self._fetch_replies(result)
        for turn_id, news in result.news.items():
            self._tell_watches(turn_id, news or turn_gone())
        if failure := self._replies.failure:
            self._fail_watches(failure)

    def _after_commit(self, changes: TurnChanges) -> None:
        self.in_flight -= changes.receipted
        for message in changes.to_send:
            self.in_flight.add(message.turn_id)
            deadline = monotonic() + self._ctx.settings.timeout
            outcome = _Sending(self, message)
            self._engine.send(outgoing(self._ctx.space.name, message, deadline, outcome))
        for role in changes.unlisted_workers:
            self._agents.note_unlisted_worker(role)
        for account in changes.failed_steps:
            self._ctx.warn_sparingly("store-failed", account)
        if changes.has_work_for_handler:
            self._engine.ended_turns.wake()

    # The broker.

    async def _read_roster(self) -> None:
        while not (self._agents.has_looked and self._engine.cache.watching):
            if self._has_unfinished_turns() or not self._agents.has_looked:
                with contextlib.suppress(CotalError):
                    await self._agents.refresh()
                self._pass_soon()
            await asyncio.sleep(_BUSY_PAUSE)

    def _fetch_replies(self, result: PassResult) -> None:
        now = monotonic()
        used = self._sources_used | dict.fromkeys(result.open_sources, now)
        self._sources_used = {key: at for key, at in used.items() if now - at < _LATE_REPLIES_FOR}
        cursors = result.cursors
        self._replies.follow({key: cursors[key] for key in cursors.keys() & self._sources_used})
        if result.open_sources:
            self._replies.keep_pulling()

    async def _match_page(self, page: Page) -> None:
        self._pages.append(page)
        await self.next_pass()

    async def _clear(self, due: dict[str, object]) -> None:
        """Let the next pass carry these verdicts out, once no reply can still be on its way."""
        try:
            # After an ack wait, the broker has redelivered whatever a dead sibling was holding.
            wait_for_siblings = self._ctx.settings.ack_wait + _POLL_LIMIT
            if await self._replies.catch_up(2 * wait_for_siblings, wait_for_siblings):
                self._cleared = due
                self._on_event()
        except CotalError:
            await asyncio.sleep(_IDLE_PAUSE)
        finally:
            self._catching_up = None

    # Watches.

    def _is_waited_for(self, turn_id: str) -> bool:
        return any(watch.is_waiting for watch in self._watches.get(turn_id, ()))

    def _tell_watches(self, turn_id: str, news: TurnNews | CotalError) -> None:
        if isinstance(news, CotalError) or news.record.finished:
            for watch in self._watches.pop(turn_id, ()):
                watch.on_news(copy.copy(news))
            return
        if news.record.phase == "paused" and self._is_waited_for(turn_id):
            self._steps.append(partial(TurnChanges.resume, turn_id=turn_id))
            self._write_soon()
        for watch in list(self._watches.get(turn_id, ())):
            has_changed = watch.revision != news.record.revision
            watch.revision = news.record.revision
            if has_changed and watch.wants_changes:
                watch.on_news(news)

    def _on_stop(self) -> None:
        """Fail the waits, and pause the unsent questions of the asks among them."""
        waited_for = list(filter(self._is_waited_for, self._watches))
        self._fail_watches(stopped_error())
        if waited_for or self._steps:
            self.pause(waited_for)

    def _fail_watches(self, error: CotalError) -> None:
        for turn_id in list(self._watches):
            self._tell_watches(turn_id, error)


def outgoing(space: str, message: TurnMessage, deadline: float, outcome: Outcome) -> Outgoing:
    draft = EnvelopeEncoder(space, message.sender).draft(message.id, now_ms(), message.content)
    result = Outgoing(message.id, message.route, (), draft, deadline, outcome)
    result.sender = message.sender["id"]
    return result
