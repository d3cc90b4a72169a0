"""Fetches the replies of a turn, and establishes that none is still on its way."""

from __future__ import annotations

import asyncio
import base64
import contextlib
import math
from time import monotonic
from typing import NamedTuple

from cotal_sync._engine.connection import provision
from cotal_sync._engine.context import Context
from cotal_sync._engine.presence.agents import AgentTracker
from cotal_sync._engine.receiving.inbox import Inbox
from cotal_sync._nats import jetstream
from cotal_sync._nats.connection import Connection
from cotal_sync._rules.ack_counts import AckCounts
from cotal_sync._rules.turn_replies import Dm
from cotal_sync._wire.envelopes import open_envelope
from cotal_sync._wire.jsontext import Json
from cotal_sync.errors import BadMessageError

_PAGE = 256
_PAGE_BYTES = 8 * 1024 * 1024
# Long enough for a sibling to have told the store which DMs it is handling.
_REPORT_TIME = 2.5
# Long enough for a sibling to have stored a reply that it had just been given.
_RECORDING_TIME = 0.2


class Page(NamedTuple):
    """DMs that were read from the stream, and the sequence that the read has reached."""

    dms: list[Dm]
    read_seq: int
    complete: bool


class ReplyReader:
    """The two ways to a turn's replies: the DM stream on an open mesh, and else the inbox."""

    def __init__(self, ctx: Context, inbox: Inbox, agents: AgentTracker) -> None:
        self._ctx = ctx
        self._inbox = inbox
        self._agents = agents
        self._stream = ctx.space.stream("DM")
        self._subscribed: dict[str, Connection] = {}
        #: Since when DMs that we know nothing of have been unacknowledged.
        self._stuck_since = math.inf
        self._counts = AckCounts()
        #: When the inbox that those are of was created.
        self._counted_inbox = ""

    async def last_seq(self, conn: Connection) -> int:
        return int((await provision.stream_info(conn, self._stream))["state"]["last_seq"])

    async def read_stream(
        self, conn: Connection, address: str, peer: str | None, after: int
    ) -> Page:
        """The DMs to an address, from one peer or from any. This takes nothing from an inbox."""
        self._wake_on_dms(conn, address)
        subject = self._ctx.space.delivery_subject("dm", peer or "*.*", address)
        dms: list[Dm] = []
        size = 0
        stored = None
        for _ in range(_PAGE):
            stored = await jetstream.next_message(conn, self._stream, subject, after)
            if stored is None:
                break
            after = stored["seq"]
            size += len(stored.get("data", ""))
            with contextlib.suppress(BadMessageError):
                dms.append(self._read_dm(stored))
            if size > _PAGE_BYTES:
                break
        return Page(await self._agents.identify(dms), after, complete=stored is None)

    def _read_dm(self, stored: Json) -> Dm:
        headers = base64.b64decode(stored.get("hdrs", ""))
        body = base64.b64decode(stored.get("data", ""))
        envelope = open_envelope("dm", stored["subject"], headers, body)
        sender = envelope["from"]["id"]
        if "replyTo" not in envelope and "contextId" not in envelope:
            self._agents.note_untied(sender)
        # Read in order, a DM never has to wait for an earlier one to be sorted.
        return Dm(stored["seq"], envelope, self._agents.is_agent(sender), math.inf)

    def _wake_on_dms(self, conn: Connection, address: str) -> None:
        def on_dm(*_: object) -> None:
            # The broker passes a message on just before it stores it.
            asyncio.get_running_loop().call_later(0.002, self._agents.note_event)

        own = self._ctx.identity.id, self._inbox.shared_address
        if address in own and self._subscribed.get(address) is not conn:
            self._subscribed[address] = conn
            conn.subscribe(self._ctx.space.delivery_subject("dm", "*.*", address), on_dm)

    async def read_inbox(
        self, conn: Connection, peer: str | None, patience: float, deadline: float, barrier: int = 0
    ) -> int | None:
        """Pull until every reply that the inbox held is in the store, whoever put it there.

        Returns the sequence up to which that is so, which is never below ``barrier``, or None if
        the patience ran out. Where siblings hold DMs it waits longer, for their next report, but
        not past the deadline.
        """
        inbox = self._inbox
        began = monotonic()
        goal: int | None = None
        pause = 0.002
        await inbox.await_store()
        while True:
            inbox.want_replies()
            asked_at = monotonic()
            info = await inbox.consumer.check(conn)
            if info["created"] != self._counted_inbox:
                self._counted_inbox = info["created"]
                self._counts = AckCounts()
            delivered = info["delivered"]["stream_seq"]
            if goal is None and delivered >= barrier and not info["num_pending"]:
                goal = delivered
            if goal is not None and await self._is_settled(conn, info, goal, asked_at):
                self._stuck_since = math.inf
                return goal
            if inbox.held_elsewhere:
                patience = max(patience, _REPORT_TIME)
            if monotonic() >= min(began + patience, deadline):
                return self._settled_earlier(peer, barrier)
            await asyncio.sleep(pause)
            pause = min(0.05, pause * 2)

    async def _is_settled(self, conn: Connection, info: Json, goal: int, asked_at: float) -> bool:
        """Whether no DM up to ``goal`` can be a reply that the store does not have."""
        inbox = self._inbox
        counts = self._counts
        floor = info["ack_floor"]["stream_seq"]
        if floor >= goal:
            return True
        ours = inbox.known_not_replies()
        counts.report(inbox.held_elsewhere)
        if not (info["num_pending"] or counts.covering(goal)):
            seqs = range(floor + 1, info["delivered"]["stream_seq"] + 1)
            counts.add(asked_at, monotonic(), info["num_ack_pending"], seqs, ours)
        count = counts.covering(goal)
        if count is None:
            self._reclaim_if_stuck(conn, range(floor + 1, goal + 1), ours)
            return False
        is_alone = inbox.durable.ack_floor.saw_all(info["delivered"]["consumer_seq"])
        if count.unacknowledged and not is_alone:
            # A sibling that reconnects may fetch a DM that we have counted, and acknowledge it.
            await asyncio.sleep(count.at + _RECORDING_TIME - monotonic())
        return True

    def _settled_earlier(self, peer: str | None, barrier: int) -> int | None:
        """What an earlier call's count has shown, if the peer's row has not changed since.

        In a busy inbox, a call that is too short for the siblings' reports has nothing else.
        """
        count = self._counts.explained
        if count is None or count.asked_at <= self._agents.changed_at(peer):
            return None
        is_recorded = count.at < monotonic() - _RECORDING_TIME
        return count.last_seq if is_recorded and count.last_seq >= barrier else None

    def _reclaim_if_stuck(self, conn: Connection, seqs: range, ours: set[int]) -> None:
        """A DM that no process owns up to went to one that died, and would wait an ack wait."""
        now = monotonic()
        self._stuck_since = min(self._stuck_since, now)
        if now - self._stuck_since > _REPORT_TIME:
            self._stuck_since = now
            self._inbox.reclaim(conn, seqs, ours | self._inbox.held_elsewhere.keys())
