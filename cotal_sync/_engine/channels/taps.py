"""Plain subscriptions for onlookers: no acks, replay or dedupe."""

from __future__ import annotations

from cotal_sync._engine.context import Context
from cotal_sync._engine.ports import MAX_QUEUED, MAX_QUEUED_BYTES, WorkQueue
from cotal_sync._nats.connection import Connection
from cotal_sync.errors import PermissionDeniedError

Frame = tuple[str, bytes, bytes]


class Taps:
    """An endpoint's taps. Each is known by the queue that its frames go to."""

    def __init__(self, ctx: Context) -> None:
        self._ctx = ctx
        self._taps: dict[WorkQueue[Frame], tuple[str, Connection, str]] = {}

    async def add(self, subject: str, queue: WorkQueue[Frame]) -> None:
        async def add_on(conn: Connection) -> None:
            self._taps[queue] = subject, conn, await self._subscribe(conn, subject, queue)

        await self._ctx.connections.retrying(add_on)

    async def _subscribe(self, conn: Connection, subject: str, queue: WorkQueue[Frame]) -> str:
        self._ctx.check_subscribe(subject)
        largest = 0

        def on_frame(delivered_on: str, _reply: str, headers: bytes, body: bytes) -> None:
            nonlocal largest
            largest = max(largest, len(body)) if queue.depth else len(body)
            if queue.depth < MAX_QUEUED and queue.depth * largest < MAX_QUEUED_BYTES:
                queue.submit((delivered_on, headers, body))
            else:
                self._ctx.counts["tap_frames"] += 1
                missed = self._ctx.counts["tap_frames"]
                self._ctx.warn_sparingly(
                    "tap-overflow", f"a tap is too slow, and has missed {missed} frame(s) so far"
                )

        return await conn.subscribe_confirmed(subject, on_frame, self._ctx.error)

    def remove(self, queue: WorkQueue[Frame]) -> None:
        if tap := self._taps.pop(queue, None):
            tap[1].unsubscribe(tap[2])
        queue.recall()
        queue.close()

    async def bind(self, conn: Connection) -> None:
        for queue, (subject, _, _) in list(self._taps.items()):
            try:
                sid = await self._subscribe(conn, subject, queue)
            except PermissionDeniedError as error:
                self.remove(queue)
                self._ctx.error(error)
                continue
            if queue in self._taps:
                self._taps[queue] = subject, conn, sid
            else:  # The tap was closed meanwhile.
                conn.unsubscribe(sid)

    def stop(self) -> None:
        for queue in list(self._taps):
            self.remove(queue)
