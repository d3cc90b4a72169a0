"""The part of an inbox that is in the store: DMs move there before they can jam the broker's."""

from __future__ import annotations

import asyncio
from functools import partial
from time import monotonic
from typing import Protocol

from cotal_sync._engine.context import Context
from cotal_sync._engine.receiving.attempts import InboundMessage
from cotal_sync._engine.receiving.consumer import Lease, Leases
from cotal_sync._engine.receiving.mailbox import CLAIM, Delivered, Exchange, Mailbox, UnreadDm
from cotal_sync._nats.connection import Metadata
from cotal_sync._nats.scope import Timer, poll
from cotal_sync._rules.asking import Sibling
from cotal_sync._wire import jsontext
from cotal_sync.errors import CotalError

_POLL = 1.0
_MAX_TAKEN = 256


class StoredLease(Lease):
    """The claim on a DM that came from the store. It has no reply subject."""

    __slots__ = ("number",)

    def __init__(self, dm: UnreadDm) -> None:
        super().__init__(Metadata(dm.deliveries, dm.seq, 0, dm.stored_ns, 0), "", CLAIM)
        self.number = dm.number


class OverflowOwner(Protocol):
    """What the overflow needs from its inbox."""

    asker: str

    def room_for_stored(self) -> int: ...

    def has_readers(self) -> bool:
        """Whether anything here wants DMs, or news from the store."""

    def has_slow_ask(self) -> bool: ...

    def recently_held(self) -> dict[int, float]: ...

    def on_stored(self, lease: Lease, envelope: bytes) -> None: ...

    def on_moved(self, inbound: InboundMessage, *, committed: bool) -> None: ...

    def on_exchanged(self) -> None: ...


class Overflow:
    """The inbox's traffic with the store, one transaction at a time.

    A shared inbox looks at the store every second while it has readers, since a sibling may have
    moved DMs there. Where there is no store yet, that look is one ``stat``.
    """

    def __init__(
        self, ctx: Context, mailbox: Mailbox, leases: Leases, owner: OverflowOwner, name: str
    ) -> None:
        self._ctx = ctx
        self._mailbox = mailbox
        self._leases = leases
        self._owner = owner
        self._shared = not ctx.identity.private
        self._name = "inbox" if self._shared else name
        self._moving: list[tuple[InboundMessage, UnreadDm]] = []
        self._handled: list[int] = []
        self._handed_back: list[tuple[int, float]] = []
        self._task: asyncio.Task[None] | None = None
        self._again = False
        self._timer = Timer(ctx.scope, self.exchange_soon)
        self._failed_at = -_POLL
        #: Whether the store may hold DMs that are older than the broker's.
        self.waiting = self._shared or ctx.inbox_position.moved > 0
        #: The store's last answer, or None before it has been asked.
        self.news: Delivered | None = None if self.waiting else Delivered()
        leases.settle_stored = self._settle

    @property
    def available(self) -> bool:
        """False just after a failure."""
        return monotonic() - self._failed_at >= _POLL

    def put(self, inbound: InboundMessage, sibling: Sibling | None, reserved_for: float) -> None:
        assert inbound.lease
        metadata = inbound.lease.metadata
        envelope = jsontext.dump(inbound.envelope)
        asker = sibling.asker if sibling else None
        dm = UnreadDm(metadata.seq, metadata.stored_ns, 0, envelope, asker, reserved_for)
        self._moving.append((inbound, dm))
        self.waiting = self.waiting or sibling is None
        self.exchange_soon()

    def keep_polling(self) -> None:
        if self._shared:
            self._timer.after(_POLL)

    def exchange_soon(self) -> None:
        self._again = True
        if self._task is None:
            self._task = self._ctx.scope.spawn(self._run())

    async def flush(self, deadline: float) -> None:
        await poll(lambda: self._task is None, deadline)

    def _settle(self, lease: Lease, delay: float | None) -> None:
        assert isinstance(lease, StoredLease)
        if delay is None:
            self._handled.append(lease.number)
            self._ctx.inbox_position.moved -= 1
        else:
            self._handed_back.append((lease.number, delay))
            self._timer.after(delay)
        self.exchange_soon()

    async def _run(self) -> None:
        try:
            while self._again:
                self._again = False
                await self._exchange()
        finally:
            self._task = None
        unfinished = self._handled or self._handed_back or self._claims()
        may_have_dms = self._shared or self._ctx.inbox_position.moved > 0
        if unfinished or (may_have_dms and self._owner.has_readers()):
            self._timer.after(_POLL)

    def _claims(self) -> list[StoredLease]:
        held = self._leases.held
        return [lease for lease in held if isinstance(lease, StoredLease) and not lease.lost]

    async def _exchange(self) -> None:
        moving = self._moving
        self._moving = []
        began = monotonic()
        due = [lease for lease in self._claims() if lease.expires_at - began < CLAIM * 2 / 3]
        stopping = self._ctx.lifecycle.closing
        request = Exchange(
            inbox=self._name,
            asker=self._owner.asker,
            put=[dm for _, dm in moving],
            handled=list(self._handled),
            handed_back=list(self._handed_back),
            renewed=[lease.number for lease in due],
            room=0 if stopping else min(_MAX_TAKEN, max(0, self._owner.room_for_stored())),
            asking=self._shared and self._owner.has_slow_ask(),
            held=self._owner.recently_held() if self._ctx.authed else {},
        )
        try:
            news = await self._ctx.host.offload(partial(self._mailbox.exchange, request))
        except CotalError as error:
            self._failed(error, moving)
            return
        del self._handled[: len(request.handled)]
        del self._handed_back[: len(request.handed_back)]
        for lease in due:
            if not lease.lost:
                lease.expires_at = began + CLAIM
        self._ctx.inbox_position.moved += len(moving)
        self.news = news
        self.waiting = news.more or any(dm.asker is None for _, dm in self._moving)
        for inbound, _ in moving:
            self._owner.on_moved(inbound, committed=True)
        for dm in news.dms:
            lease = StoredLease(dm)
            self._leases.hold(lease)
            self._owner.on_stored(lease, dm.envelope)
        self._owner.on_exchanged()

    def _failed(self, error: CotalError, moving: list[tuple[InboundMessage, UnreadDm]]) -> None:
        """The broker's DMs are not kept waiting behind a store that cannot be read."""
        self._ctx.warn_sparingly("store-failed", str(error))
        self._failed_at = monotonic()
        self._again = False
        self.waiting = False
        self.news = self.news or Delivered()
        moving += self._moving
        self._moving = []
        for inbound, _ in moving:
            self._owner.on_moved(inbound, committed=False)
        self._owner.on_exchanged()
