"""A watch on one bucket, through a named ordered consumer that heals itself."""

from __future__ import annotations

import asyncio
import copy
import os
from collections.abc import Callable

from msgspec import Struct

from cotal_sync._nats import jetstream, subjects
from cotal_sync._nats.connection import Connection
from cotal_sync._nats.frames import parse_headers, read_metadata, status_of
from cotal_sync._nats.jetstream import Json
from cotal_sync._nats.scope import Condition
from cotal_sync.errors import (
    CotalError,
    CotalTimeoutError,
    NotConnectedError,
    PermissionDeniedError,
)

IDLE_HEARTBEAT = 30.0
# The broker deletes a consumer this long after its subscriber has gone. The time is short, since a
# new connection never reuses a consumer, and a stream allows only a limited number.
_INACTIVE_THRESHOLD_NS = 10**9
_CATCH_UP = 1.0


class Entry(Struct, frozen=True):
    """One key of a bucket. ``stored`` is epoch ms by the broker's clock."""

    key: str
    #: None for a tombstone.
    value: bytes | None
    revision: int
    stored: float
    #: Whether it was in the bucket before the consumer was made.
    replayed: bool


class BucketWatch:
    """A watch on one bucket.

    ``is_excluded`` tells whether the credential is known to refuse a subject.
    """

    def __init__(
        self,
        conn: Connection,
        stream: str,
        prefix: str,
        on_entry: Callable[[Entry], None],
        is_excluded: Callable[[str], bool],
        warn: Callable[[CotalError], None],
    ) -> None:
        self._conn = conn
        self._stream = stream
        self._prefix = prefix
        self._on_entry = on_entry
        self._is_excluded = is_excluded
        self._warn = warn
        self._base_name = f"oc_{os.urandom(11).hex()}"
        self._serial = 0
        self._sid = ""
        self._creating: asyncio.Task[Json] | None = None
        self._healing: asyncio.Task[None] | None = None
        self._retired = False
        self._progress = Condition()
        self._seq = 0
        self.delivered = 0
        self._silent_beats = 0
        self._drained = False
        #: Why the consumer could not be created again. It is cleared once that succeeds.
        self.failure: CotalError | None = None
        #: The number of entries in the snapshot, once the broker has reported it.
        self.expected: int | None = None
        self._heartbeat = conn.scope.every(IDLE_HEARTBEAT, self._check_heartbeat)

    @property
    def complete(self) -> bool:
        """Whether the snapshot has arrived. It may be short, since entries can expire unsent."""
        return self._drained or (self.expected is not None and self.delivered >= self.expected)

    @property
    def found_nothing(self) -> bool:
        """Whether the bucket was empty at the start, and nothing has come since."""
        return self.expected == 0 and not self._seq

    async def start(self) -> None:
        for timeout in jetstream.CREATE_TIMEOUTS:
            creating = self._create()
            if await jetstream.is_answered(self._conn, creating, timeout) or self._retired:
                break
            self._abandon()
        await asyncio.wait([creating])
        self._conn.check_open()
        self.expected = creating.result()["num_pending"]
        self.failure = None
        self._progress.notify_all()

    def _abandon(self) -> None:
        """Delete a consumer that may be on a dead node, where it would never expire.

        The cluster removes it, although no answer comes.
        """
        self._conn.unsubscribe(self._sid)
        if subject := self._delete_subject():
            self._conn.request(subject)

    def _delete_subject(self) -> str | None:
        """The subject that deletes the newest consumer, unless the credential refuses it."""
        subject = subjects.consumer_delete(self._stream, f"{self._base_name}_{self._serial}")
        return None if self._is_excluded(subject) else subject

    def _create(self) -> asyncio.Task[Json]:
        self._serial += 1
        self.delivered = 0
        self._silent_beats = 0
        self._drained = False
        self.expected = None
        inbox = self._conn.new_inbox()
        self._sid = self._conn.subscribe(inbox, self._on_frame)
        request = jetstream.create_request(self._stream, self._config(inbox))
        # The create outlives a cancelled caller, so that retire() can delete what it makes.
        self._creating = self._conn.scope.task(jetstream.api(self._conn, *request))
        return self._creating

    def _config(self, inbox: str) -> Json:
        resume = {"deliver_policy": "by_start_sequence", "opt_start_seq": self._seq + 1}
        return {
            "name": f"{self._base_name}_{self._serial}",
            "deliver_subject": inbox,
            "filter_subject": f"{self._prefix}>",
            "ack_policy": "none",
            "max_deliver": 1,
            "num_replicas": 1,
            "mem_storage": True,
            "flow_control": True,
            "idle_heartbeat": int(IDLE_HEARTBEAT * 1e9),
            "inactive_threshold": _INACTIVE_THRESHOLD_NS,
            **(resume if self._seq else {"deliver_policy": "last_per_subject"}),
        }

    async def catch_up(self, state: Json) -> None:
        """Return once everything in a stream whose ``state`` was just read has been delivered.

        It also returns if this watch is retired meanwhile.
        """

        def caught_up() -> bool:
            return self._retired or not state["messages"] or self._seq >= state["last_seq"]

        seq = -1
        while seq != self._seq:
            seq = self._seq
            if await self._progress.wait_for(caught_up, _CATCH_UP):
                return
        self._conn.check_open()
        await asyncio.wait([self._heal()])
        if self.failure:
            raise copy.copy(self.failure)
        if not await self._progress.wait_for(lambda: self.complete, _CATCH_UP):
            raise CotalTimeoutError(f"the watch on {self._stream} is not delivering")

    def silence(self) -> None:
        """Stop local delivery for good."""
        self._retired = True
        self._heartbeat.cancel()
        self._conn.unsubscribe(self._sid)
        self._progress.notify_all()

    async def retire(self) -> None:
        """Stop local delivery, then delete the consumer if we may. Never raises."""
        self.silence()
        if self._healing:
            await asyncio.wait([self._healing])
        await self._delete()

    async def _delete(self) -> None:
        creating = self._creating
        self._creating = None
        if creating is None:
            return
        subject = self._delete_subject()
        await asyncio.wait([creating])
        # If the credential may not delete the consumer, it expires a second or two later.
        if self._conn.closed or subject is None:
            return
        try:
            await jetstream.find(self._conn, subject)
        except (PermissionDeniedError, NotConnectedError):
            pass
        except CotalError as error:
            # In a cluster with no leader, every attempt to bind would give a warning.
            if not (jetstream.is_clustered(self._conn) and jetstream.is_transient(error)):
                self._warn(error)

    def _on_frame(self, subject: str, reply: str, headers: bytes, body: bytes) -> None:
        self._silent_beats = 0
        metadata = read_metadata(reply)
        if metadata is None:
            self._on_control(reply, headers)
        elif metadata.delivery != self.delivered + 1:
            self._heal()
        else:
            replayed = not self.complete
            self.delivered = metadata.delivery
            self._seq = metadata.seq
            self._drained = self._drained or not metadata.pending
            key = subject[len(self._prefix) :]
            value = None if jetstream.is_tombstone(headers) else body
            stored = metadata.stored_ns / 1e6
            self._on_entry(Entry(key, value, metadata.seq, stored, replayed))
            self._progress.notify_all()

    def _on_control(self, reply: str, headers: bytes) -> None:
        if status_of(headers) != 100:
            return
        fields = parse_headers(headers)
        # Unanswered flow control stalls a snapshot at about 2 MB.
        target = reply or fields.get("Nats-Consumer-Stalled", "")
        if target.startswith("$JS.FC.") and " " not in target:
            self._conn.publish(target)
        if fields.get("Nats-Last-Consumer", str(self.delivered)) != str(self.delivered):
            self._heal()

    def _check_heartbeat(self) -> None:
        self._silent_beats += 1
        if self._silent_beats > 2:
            self._heal()

    def _heal(self) -> asyncio.Task[None]:
        if self._healing is None or self._healing.done():
            self._conn.unsubscribe(self._sid)
            self._healing = self._conn.scope.spawn(self._resume())
        return self._healing

    async def _resume(self) -> None:
        await self._delete()
        if not self._retired:
            try:
                await self.start()
            except CotalError as error:
                # The watch stays silent, so the heartbeat check tries again.
                self.failure = error
