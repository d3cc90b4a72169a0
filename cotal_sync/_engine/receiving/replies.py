"""Fetches the replies of turns: from the inbox, and on an open mesh from the DM stream."""

from __future__ import annotations

import asyncio
import base64
import contextlib
import math
from collections.abc import Awaitable, Callable, Mapping
from time import monotonic

from msgspec import Struct

from cotal_sync._engine.connection import provision
from cotal_sync._engine.context import Context
from cotal_sync._engine.receiving.inbox import Inbox
from cotal_sync._engine.receiving.reply_queue import Dm
from cotal_sync._nats import jetstream
from cotal_sync._nats.connection import Connection
from cotal_sync._nats.scope import Condition
from cotal_sync._wire.envelopes import open_envelope
from cotal_sync.errors import BadMessageError, CotalError

_PAGE = 256
_PAGE_BYTES = 8 * 1024 * 1024
#: The bounds on the seconds between two reads of a source, or two looks at the inbox.
_SHORTEST_PAUSE = 0.002
_LONGEST_PAUSE = 2.0
_LONGEST_INBOX_PAUSE = 0.1


class Page(Struct, frozen=True):
    """The DMs that were read from a source, and the cursor before and after them."""

    source: str
    cursor: int
    dms: list[Dm]
    next_cursor: int


class _Source:
    """The DMs from one peer, or from any, to one address. ``name`` is those two ids."""

    task: asyncio.Task[None]

    def __init__(self, name: str, cursor: int) -> None:
        self.name = name
        #: The store has matched every DM up to this sequence.
        self.cursor = cursor
        #: When the last read that reached the end began.
        self.read_at = -math.inf
        self.is_due = True
        self.became_due = Condition()

    def read_soon(self, *_: object) -> None:
        self.is_due = True
        self.became_due.notify_all()


class ReplyReader:
    """The broker's side of the follower of turns.

    Under credentials, replies can be had only from the inbox, which sibling processes pull too.
    On an open mesh they go to an address that may have no inbox, so they are read from the DM
    stream. Such a read consumes nothing, so every sibling can make it.
    """

    def __init__(self, ctx: Context, inbox: Inbox) -> None:
        self._ctx = ctx
        self._inbox = inbox
        self._stream = ctx.space.stream("DM")
        self._sources: dict[str, _Source] = {}
        self._caught_up = Condition()
        self.queue = inbox.reply_queue
        #: Has the store match a page, and returns once ``follow`` has given the new cursors.
        self.match_page: Callable[[Page], Awaitable[None]]
        self.on_stop: Callable[[], None] = lambda: None
        #: Whether the follower has something to commit, which a stop then waits for.
        self.is_busy: Callable[[], bool] = lambda: False

    @property
    def inbox_name(self) -> str | None:
        """The inbox that replies must reach, or None on an open mesh."""
        return self._inbox.durable.name if self._ctx.authed else None

    @property
    def failure(self) -> CotalError | None:
        """Why no reply can arrive, if that is known."""
        return self._inbox.consumer.failure if self._ctx.authed else None

    def keep_pulling(self) -> None:
        """Pull the inbox for a while, although no handler may want its DMs."""
        if self._ctx.authed or self._ctx.lifecycle.peer:
            self._inbox.want_replies()

    def follow(self, cursors: Mapping[str, int]) -> None:
        """Read these sources from now on, each past its cursor, and no others."""
        for name in self._sources.keys() - cursors.keys():
            self._sources.pop(name).task.cancel()
            self._caught_up.notify_all()
        for name, cursor in cursors.items():
            if (source := self._sources.get(name)) is None:
                source = self._sources[name] = _Source(name, cursor)
                source.task = self._ctx.scope.spawn(self._keep_reading(source))
            elif cursor < source.cursor:
                source.read_soon()
            source.cursor = cursor

    async def last_seq(self) -> int:
        info = await self._ctx.connections.retrying(
            lambda conn: provision.stream_info(conn, self._stream)
        )
        return int(info["state"]["last_seq"])

    async def catch_up(self, limit: float, wait_for_siblings: float) -> bool:
        """Wait until the DMs that the broker has now are matched, or False after ``limit`` seconds.

        A DM may be in the hands of a sibling process that is slow, or has died. That is waited for
        up to ``wait_for_siblings`` seconds.
        """
        began = monotonic()
        if self._ctx.authed:
            return await self._ctx.connections.retrying(
                lambda conn: self._read_inbox(conn, began + limit, wait_for_siblings)
            )
        sources = list(self._sources.values())
        for source in sources:
            source.read_soon()

        def is_read(source: _Source) -> bool:
            return source.read_at >= began or self._sources.get(source.name) is not source

        return await self._caught_up.wait_for(lambda: all(map(is_read, sources)), limit)

    async def _read_inbox(
        self, conn: Connection, deadline: float, wait_for_siblings: float
    ) -> bool:
        """Pull the inbox until none of the DMs that it has now can be an unrecorded reply.

        A reply is acknowledged only once it is stored, so only unacknowledged DMs matter. The
        broker says how many those are, but not which. For example, it counts three. If we have
        since held or delayed three DMs that are not replies, then no sibling is holding a reply.
        """
        goal = None
        count = math.inf
        pause = _SHORTEST_PAUSE
        while True:
            self._inbox.want_replies()
            info = await self._inbox.consumer.check(conn)
            delivered = info["delivered"]["stream_seq"]
            if goal is None and not info["num_pending"]:
                goal = delivered
                siblings_deadline = monotonic() + wait_for_siblings
            if goal is not None:
                if info["num_ack_pending"] < count:
                    count, last_counted, explained = info["num_ack_pending"], delivered, set[int]()
                unmatched = {dm.seq for dm, _ in self.queue.waiting}
                ours = self._inbox.unacknowledged() - unmatched
                explained |= {seq for seq in ours if seq <= last_counted}
                if info["ack_floor"]["stream_seq"] >= goal or len(explained) >= count:
                    return True
                if monotonic() >= siblings_deadline and min(unmatched, default=math.inf) > goal:
                    return True
            if monotonic() >= deadline:
                return False
            await asyncio.sleep(pause)
            pause = min(_LONGEST_INBOX_PAUSE, pause * 2)

    async def _keep_reading(self, source: _Source) -> None:
        while True:
            try:
                await self._read_on(await self._ctx.connections.connection(), source)
            except CotalError:
                await asyncio.sleep(_LONGEST_INBOX_PAUSE)

    async def _read_on(self, conn: Connection, source: _Source) -> None:
        """Read a source whenever a DM passes, for as long as this connection lasts."""
        address, peer = source.name.split()
        subject = self._ctx.space.delivery_subject("dm", peer, address)
        subscription = conn.subscribe(subject, source.read_soon)
        try:
            # A broker that was restored or wiped numbers its DMs from further back.
            while source.cursor > await self.last_seq():
                await self.match_page(Page(source.name, source.cursor, [], 0))
            pause = _SHORTEST_PAUSE
            while True:
                # The broker passes a DM on before it stores it, so one read may be too early.
                pause = _SHORTEST_PAUSE if source.is_due else min(_LONGEST_PAUSE, pause * 4)
                source.is_due = False
                began = monotonic()
                page, is_last = await self._read_page(conn, source, subject)
                if page.next_cursor != page.cursor:
                    await self.match_page(page)
                if is_last and source.cursor >= page.next_cursor:
                    source.read_at = began
                    self._caught_up.notify_all()
                elif source.cursor != page.cursor:
                    continue  # There is more to read, and the store has matched some of this page.
                if source.cursor != page.cursor:
                    pause = _LONGEST_PAUSE / 16
                await source.became_due.wait_for(lambda: source.is_due, pause)
        finally:
            if not conn.closed:
                conn.unsubscribe(subscription)

    async def _read_page(
        self, conn: Connection, source: _Source, subject: str
    ) -> tuple[Page, bool]:
        cursor = seq = source.cursor
        dms: list[Dm] = []
        size = 0
        for _ in range(_PAGE):
            stored = await jetstream.next_message(conn, self._stream, subject, seq)
            if stored is None:
                break
            seq = stored["seq"]
            headers, body = (base64.b64decode(stored.get(key, "")) for key in ("hdrs", "data"))
            with contextlib.suppress(BadMessageError):
                dms.append(Dm(seq, open_envelope("dm", stored["subject"], headers, body)))
            if (size := size + len(body)) > _PAGE_BYTES:
                break
        return Page(source.name, cursor, dms, seq), stored is None
