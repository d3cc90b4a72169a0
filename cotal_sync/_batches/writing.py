"""A batch's items as a task, in the form that the role's holders take: text, data or a chunk."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from time import monotonic
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from cotal_sync._batches import chunks, frames, ipc
from cotal_sync._batches.items import Job, as_text
from cotal_sync._batches.pacing import ChunkSize
from cotal_sync._wire import jsontext
from cotal_sync._wire.jsontext import Json
from cotal_sync._wire.shapes import fits
from cotal_sync.errors import (
    BrokerError,
    CotalTimeoutError,
    NotConnectedError,
    PermissionDeniedError,
)

_ROSTER_INTERVAL = 1.0
_LARGEST_CHUNK = 1024 * 1024
#: The seconds that a chunk of items should take.
_ITEM_CHUNK_SECONDS = 0.05
#: A JSON chunk holds at most one worker thread's share of the items, clamped to these bounds.
_SMALLEST_SHARE = 500
_LARGEST_SHARE = 2000
#: A frame's chunks take longer, since a model often has a fixed cost for each call.
_FRAME_CHUNK_SECONDS = 10.0
#: By what factor a chunk may overrun its time before the worker hands the rest back.
_BUDGET_FACTOR = 5
#: How many items a task holds, and its content or else the first item's error.
_Written = tuple[int, str | Exception]


class Holders(Struct, frozen=True):
    """A role's live holders, as their cards describe them."""

    live: int = 0
    agents: int = 0
    #: The holders' handler threads in all, if every holder takes chunks. Otherwise 0.
    threads: int = 0
    #: How many holders have an ``on_frame`` handler.
    take_frames: int = 0


class TaskWriter:
    """Writes one batch's tasks, and keeps track of the holders that they are for."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._items = job.items
        self.holders = Holders()
        #: When the holders should be read again.
        self.stale_at = -math.inf
        #: None while items go as plain tasks.
        self.chunk_size: ChunkSize | None = None
        self._chunks_refused = False

    def read_holders(self, wait_deadline: float) -> None:
        """Read the roster, for no longer than the wait on the batch may last."""
        deadline = min(wait_deadline, self._job.sessions.deadline(None))
        holders = _read_holders(self._job, max(0, deadline - monotonic()))
        if monotonic() >= wait_deadline:  # A read that was cut short does not show the role vacant.
            return
        # on_item workers need JSON and on_frame workers Arrow, so a mixed role gets plain tasks.
        if self._chunks_refused or 0 < holders.take_frames < holders.live:
            holders = replace(holders, threads=0)
        before = self.holders
        if (holders.threads, holders.take_frames) != (before.threads, before.take_frames):
            self.chunk_size = self._new_chunk_size(holders, deadline) if holders.threads else None
        self.holders = holders
        self.stale_at = monotonic() + _ROSTER_INTERVAL

    def stop_chunking(self) -> None:
        """Send plain tasks from now on, since a holder has not understood a chunk."""
        self._chunks_refused = True
        self.stale_at = -math.inf

    def write(self, positions: Sequence[int]) -> _Written:
        """Write a task for the first of these items, and for as many more as it can hold."""
        if self.chunk_size:
            return self._write_chunk(positions, self.chunk_size)
        return 1, self._write_task(positions)

    def _new_chunk_size(self, holders: Holders, deadline: float) -> ChunkSize:
        session = self._job.sessions.connected(deadline)
        max_payload = session.call("max_payload", session.engine.max_payload, deadline)
        limit = min(max_payload, _LARGEST_CHUNK) * 15 // 16  # The rest is for the envelope.
        # Even a chunk that uses its whole budget must end well within the timeout.
        longest = self._job.timeout / _BUDGET_FACTOR / 2
        seconds = _FRAME_CHUNK_SECONDS if holders.take_frames else _ITEM_CHUNK_SECONDS
        share = math.ceil((self._items.total or 0) / holders.threads)
        if holders.take_frames and self._items.is_table:
            # Two chunks for each thread, so that the workers finish at about the same time.
            most = min(math.ceil(share / 2), ipc.most_rows(self._items.arrow))
        else:
            most = min(max(share, _SMALLEST_SHARE), _LARGEST_SHARE)
        return ChunkSize(min(longest, seconds), most, limit, monotonic())

    def _write_task(self, positions: Sequence[int]) -> str | Exception:
        """One item as a plain task. An agent gets it as text, and any other holder as data."""
        (question,) = self._items.questions(positions)
        if isinstance(question, Exception):
            return question
        holders = self.holders
        text = as_text(question) if holders.agents or isinstance(question, str) else None
        if holders.agents and not (text or "").strip():
            return ValueError("the item is empty, so there is nothing to ask an agent")
        parts = [] if text is None else [f'{{"kind":"text","text":{jsontext.to_text(text)}}}']
        if not (isinstance(question, str) or 0 < holders.agents == holders.live):
            parts.append(f'{{"kind":"data","data":{jsontext.to_text(question)}}}')
            try:
                if holders.agents:
                    jsontext.check_safe_integers(question, "data")
            except ValueError as error:
                return error
        content = f'"parts":[{",".join(parts)}]'
        if (holders.take_frames or not holders.live) and self._items.has_arrow:
            # An on_frame worker may take this task, and must get the row with its dtypes.
            part = self._chunk_part(frames.take(self._items.arrow, positions), 0, _LARGEST_CHUNK)
            content += f',"{chunks.CHUNK}":{jsontext.to_text(part)}'
        return content

    def _chunk_part(self, values: Any, budget: float, limit: int) -> Json:
        fields = {"budget": budget, "limit": limit, "library": self._items.library}
        return chunks.make_part(chunks.CHUNK, fields, values)

    def _write_chunk(self, positions: Sequence[int], size: ChunkSize) -> _Written:
        """As many of the items as fit in a chunk. It ends before an item that cannot be sent."""
        values: Any
        if self.holders.take_frames and self._items.is_table:
            values = frames.take(self._items.arrow, positions)
        else:
            questions = self._items.questions(positions)
            values = list(itertools.takewhile(lambda q: not isinstance(q, Exception), questions))
            if not values:
                return 1, questions[0]
        budget = size.seconds * _BUDGET_FACTOR
        chunk = chunks.fit(
            len(values), lambda n: self._chunk_part(values[:n], budget, size.limit), size.limit
        )
        if chunk.items > 1:  # The size of a single item's chunk is mostly overhead.
            size.note_question(chunk.items, chunk.size)
        return chunk.items, chunk.content


def _read_holders(job: Job, timeout: float) -> Holders:
    """The role's live holders. While the roster cannot be read, the role counts as vacant."""
    try:
        roster = job.sessions.roster(timeout)
    except (BrokerError, CotalTimeoutError, NotConnectedError, PermissionDeniedError):
        return Holders()
    live = [row.card for row in roster if row.status != "offline" and roster.view.fresh]
    metas = [card.meta or {} for card in live if card.role == job.route.target]
    entries = [meta.get(chunks.CARD_KEY) for meta in metas]
    support = [entry for entry in entries if entry and fits(entry, chunks.ChunkSupport)]
    return Holders(
        live=len(metas),
        agents=sum(bool(meta.get("connector")) for meta in metas),
        threads=sum(each["threads"] for each in support) if len(support) == len(metas) else 0,
        take_frames=sum(each["takes"] == "frames" for each in support),
    )
