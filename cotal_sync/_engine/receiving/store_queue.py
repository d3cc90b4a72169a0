"""One of the store's queues, as the loop sees it. ``_rules/store_queue.py`` says what they hold."""

from __future__ import annotations

import asyncio
import math
from collections.abc import Callable
from functools import partial
from time import monotonic

from msgspec.structs import replace

from cotal_sync._engine.context import Context
from cotal_sync._engine.receiving.leases import Lease, Leases
from cotal_sync._nats.frames import Metadata
from cotal_sync._nats.scope import Timer, poll
from cotal_sync._rules.store_queue import CLAIM, QueuedMessage, QueueRequest, QueueResponse
from cotal_sync.errors import CotalError

#: Seconds before a failed transaction is repeated, or the claims are checked for renewal.
_TICK = 1.0
#: Retries that fall due within this many seconds of each other share a transaction.
_RETRY_STEP = 0.05


class StoredLease(Lease):
    """The claim on a row. It has no reply subject, since the broker no longer has the message."""

    __slots__ = ("row",)

    def __init__(self, row: QueuedMessage, seconds: float) -> None:
        super().__init__(Metadata(row.deliveries, row.seq, 0, row.stored_ns, 0), "", seconds)
        self.row = row


async def exchange(ctx: Context, request: QueueRequest) -> QueueResponse:
    return await ctx.host.offload(partial(ctx.host.store.exchange, request))


class StoreQueue:
    """A dispatcher's traffic with its queue. All that has gathered goes in one transaction.

    ``to_claim`` gives what to claim, or None while nothing here reads the queue. Other processes
    write to the queue too, so a reader looks again every ``interval`` seconds. Where there is no
    store yet, that look costs one ``stat``. ``on_exchanged`` is called after each transaction,
    whether or not it has worked.
    """

    def __init__(
        self,
        ctx: Context,
        name: str,
        leases: Leases,
        interval: float,
        to_claim: Callable[[], QueueRequest | None],
        on_claimed: Callable[[StoredLease], None],
        on_exchanged: Callable[[], None],
    ) -> None:
        self._ctx = ctx
        self.name = name
        self._leases = leases
        self._interval = interval
        self._to_claim = to_claim
        self._on_claimed = on_claimed
        self._on_exchanged = on_exchanged
        self._claim_seconds = min(CLAIM, max(3 * _TICK, ctx.settings.ack_wait))
        self._puts: list[tuple[QueuedMessage, float, Callable[[bool], None]]] = []
        #: Claimed rows that have a verdict: the seconds until they are due again, or None.
        self._settled: list[tuple[QueuedMessage, float | None]] = []
        self.uncommitted_bytes = 0
        #: The claimed retries that have no verdict yet.
        self.retries: set[StoredLease] = set()
        #: How many rows this process has added to the queue, less those that it has removed.
        self.size = 0
        #: Whether the queue may hold new messages that are due. They are older than the broker's.
        self.has_new = False
        #: The store's last answer, or None before it has been asked.
        self.state: QueueResponse | None = None
        self._task: asyncio.Task[None] | None = None
        #: How many calls of ``inherit`` are under way. A stop must see their rows in ``size``.
        self._inheriting = 0
        self._again = False
        self._next_look = math.inf
        self._timer = Timer(ctx.scope, self._look)
        self._failed_at = -math.inf
        leases.settle_stored = self._settle

    @property
    def available(self) -> bool:
        """False just after the store has failed."""
        return monotonic() - self._failed_at >= _TICK

    @property
    def busy(self) -> bool:
        """Whether a transaction is under way, and the store is working."""
        return bool(self._task or self._inheriting) and self.available

    @property
    def has_rows(self) -> bool:
        """``size`` misses the rows of a commit whose answer was lost, so ``state`` counts too."""
        has_retries = self.state is not None and self.state.next_retry is not None
        return self.size > 0 or self.has_new or has_retries

    @property
    def uncommitted(self) -> int:
        return len(self._puts)

    def put(self, row: QueuedMessage, delay: float, on_done: Callable[[bool], None]) -> None:
        """Add a row that is due after ``delay``. ``on_done`` is told whether it was committed."""
        self._puts.append((row, delay, on_done))
        self.uncommitted_bytes += len(row.envelope)
        self.has_new = self.has_new or _is_new(row)
        self.exchange_soon()

    async def inherit(self, queue: str) -> bool:
        """Move another queue's rows to this one. False if the store has failed."""
        self._inheriting += 1
        try:
            state = await exchange(self._ctx, QueueRequest(self.name, inherit=queue))
        except CotalError as error:
            self._ctx.warn_sparingly("store-failed", str(error))
            return False
        finally:
            self._inheriting -= 1
        self.size += state.inherited
        self.has_new = self.has_new or state.more
        self.exchange_soon()
        return True

    def start(self) -> None:
        """Begin to poll. Finding this identity's rows in the store may need a connection."""
        self._next_look = min(self._next_look, monotonic())
        self.refresh()

    def refresh(self) -> None:
        """Poll the store if need be, since the queue may have a reader now."""
        self._timer.at(self._next_look)

    def exchange_soon(self) -> None:
        self._again = True
        if self._task is None:
            self._task = self._ctx.scope.spawn(self._run())

    async def flush(self, deadline: float) -> None:
        await poll(lambda: not (self._task or self._inheriting), deadline)

    def _look(self) -> None:
        if self._settled or self._claims() or self._to_claim():
            self.exchange_soon()

    def _claims(self) -> list[StoredLease]:
        held = self._leases.held
        return [lease for lease in held if isinstance(lease, StoredLease) and not lease.lost]

    def _settle(self, lease: Lease, delay: float | None) -> None:
        assert isinstance(lease, StoredLease)
        self.retries.discard(lease)
        self._settled.append((lease.row, delay))
        self.size -= delay is None
        self.exchange_soon()

    async def _run(self) -> None:
        try:
            while self._again:
                self._again = False
                await self._exchange()
                self._on_exchanged()
        finally:
            self._task = None
        wait = self._interval
        if self._settled or self._claims() or not self.available:
            wait = min(wait, _TICK)
        if self.state and self.state.next_retry is not None and not self.retries:
            wait = min(wait, max(_RETRY_STEP, self.state.next_retry))
        self._next_look = monotonic() + wait
        self.refresh()

    async def _exchange(self) -> None:
        began = monotonic()
        seconds = self._claim_seconds
        self.retries &= self._leases.held
        renewed = [lease for lease in self._claims() if lease.expires_at - began < seconds * 2 / 3]
        puts, settled = list(self._puts), list(self._settled)
        handed_back = [(row, delay) for row, delay in settled if delay is not None]
        request = replace(
            self._to_claim() or QueueRequest(self.name),
            put=[(row, delay) for row, delay, _ in puts],
            remove=[row.number for row, delay in settled if delay is None],
            postpone=handed_back + [(lease.row, seconds) for lease in renewed],
            claim_for=seconds,
        )
        try:
            state = await exchange(self._ctx, request)
        except CotalError as error:
            self._fail(error)
            return
        del self._puts[: len(puts)]
        self.uncommitted_bytes -= sum(len(row.envelope) for row, _, _ in puts)
        del self._settled[: len(settled)]
        for lease in renewed:
            if not lease.lost:
                lease.expires_at = began + seconds
        self.size += len(puts)
        self.state = state
        self.has_new = state.more or any(_is_new(row) for row, _, _ in self._puts)
        for _, _, on_done in puts:
            on_done(True)
        for row in state.claimed:
            lease = StoredLease(row, seconds)
            self._leases.hold(lease)
            if row.failures:
                self.retries.add(lease)
            self._on_claimed(lease)

    def _fail(self, error: CotalError) -> None:
        """The broker's messages must not wait behind a store that cannot be read."""
        self._ctx.warn_sparingly("store-failed", str(error))
        self._failed_at = monotonic()
        self._again = False
        self.has_new = False
        self.state = self.state or QueueResponse()
        puts, self._puts = self._puts, []
        self.uncommitted_bytes = 0
        for _, _, on_done in puts:
            on_done(False)


def _is_new(row: QueuedMessage) -> bool:
    return not row.failures and row.asker is None
