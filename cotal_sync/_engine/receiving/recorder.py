"""Passes the DMs that may be replies in a turn through the store, in order and in batches."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from functools import partial

from cotal_sync._engine.context import Context
from cotal_sync._engine.presence.agents import AgentTracker
from cotal_sync._engine.receiving.mailbox import Adoption, Mailbox, Sorting
from cotal_sync._rules.turn_replies import Dm
from cotal_sync.errors import CotalError

#: Is told what the store made of a DM, or why it could not be asked.
OnSorted = Callable[[Sorting | CotalError], None]


class Recorder:
    """The DMs that are waiting for the store to say whether they are replies."""

    def __init__(self, ctx: Context, mailbox: Mailbox, agents: AgentTracker) -> None:
        self._ctx = ctx
        self._mailbox = mailbox
        self._agents = agents
        self._queue: list[tuple[Dm, Adoption | None, OnSorted]] = []
        #: Who sent them. A later DM of theirs must wait its turn, since it may be a reply too.
        self.senders: set[str] = set()
        self._task: asyncio.Task[None] | None = None

    def add(self, dm: Dm, adoption: Adoption | None, on_sorted: OnSorted) -> None:
        self._queue.append((dm, adoption, on_sorted))
        self.senders.add(dm.sender)
        if self._task is None:
            self._task = self._ctx.scope.spawn(self._run())

    @property
    def pending(self) -> set[int]:
        """The sequences of the DMs that have not been sorted yet."""
        return {dm.seq for dm, _, _ in self._queue}

    async def _run(self) -> None:
        try:
            while self._queue:
                await self._record(list(self._queue))
        finally:
            self._task = None

    async def _record(self, batch: list[tuple[Dm, Adoption | None, OnSorted]]) -> None:
        dms = await self._agents.identify([dm for dm, _, _ in batch])
        adoptions = [adoption for _, adoption, _ in batch]
        work = partial(self._mailbox.record, list(zip(dms, adoptions, strict=True)))
        outcomes: list[Sorting | CotalError]
        try:
            outcomes = list(await self._ctx.host.offload(work))
        except CotalError as error:
            self._ctx.warn_sparingly("store-failed", str(error))
            outcomes = [error for _ in batch]
        del self._queue[: len(batch)]
        self.senders = {dm.sender for dm, _, _ in self._queue}
        for (_, _, on_sorted), outcome in zip(batch, outcomes, strict=True):
            on_sorted(outcome)
        if Sorting.RECORDED in outcomes:
            self._agents.note_event()
