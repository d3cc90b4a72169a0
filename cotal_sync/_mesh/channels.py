"""Joins and leaves channels, and carries the joins from one connection to the next."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncIterator, Iterable
from time import monotonic

from attrs import frozen

from cotal_sync._mesh import provision
from cotal_sync._mesh.board import Board
from cotal_sync._mesh.context import Context
from cotal_sync._mesh.daemon import Daemon
from cotal_sync._mesh.history import History
from cotal_sync._mesh.memberships import Memberships
from cotal_sync._mesh.registry import Registry
from cotal_sync._mesh.tails import Mark, Tail
from cotal_sync._transport.connection import Connection
from cotal_sync._transport.jetstream import is_passing
from cotal_sync._transport.scope import Pulse
from cotal_sync._wire.registry import Policy
from cotal_sync.errors import CotalError, PermissionDeniedError

_BOOT_PATIENCE = 2.0
_GAP_READ_TRIES = 5


@frozen
class JoinResult:
    """``joined`` is False if it was joined already. ``reason`` says why it is not ``durable``."""

    joined: bool
    backfilled: int
    durable: bool
    reason: str | None = None


class Channels:
    def __init__(
        self, ctx: Context, board: Board, registry: Registry, history: History, daemon: Daemon
    ) -> None:
        self._ctx, self._board, self._registry, self._history = ctx, board, registry, history
        self._memberships = Memberships(ctx, daemon, board.backstop)
        self._tails: dict[str, Tail] = {}
        #: Channels that a join or a leave is working on.
        self._busy: set[str] = set()
        self._freed = Pulse()
        self._catching_up: dict[str, asyncio.Task[None]] = {}
        board.on_milestone = self._on_milestone

    @property
    def joined(self) -> tuple[str, ...]:
        return tuple(sorted(self._tails))

    async def join(self, channel: str, deadline: float) -> JoinResult:
        async with self._exclusively(channel):
            new = channel not in self._tails
            count = await self._join(channel) if new else 0
            # Half of the time that is left, so that a silent daemon gives a result and no timeout.
            reason = await self._memberships.why_live_only(channel, (deadline - monotonic()) / 2)
            return JoinResult(new, count, reason is None, reason)

    async def _join(self, channel: str) -> int:
        link, tail = self._ctx.link, self._new_tail(channel)
        policy = await link.retrying(lambda conn: self._subscribe(conn, tail))
        try:
            return await link.retrying(lambda conn: self._catch_up(conn, tail, policy))
        finally:
            if self._tails.get(channel) is tail:
                self._memberships.keep_joining(link.conn, channel, policy)

    async def leave(self, channel: str) -> bool:
        """Also ends a membership that an earlier run left behind."""
        async with self._exclusively(channel):
            await self._ctx.link.retrying(lambda conn: self._memberships.leave(conn, channel))
            return self._drop(channel)

    async def join_at_start(self, conn: Connection, channels: Iterable[str]) -> None:
        for channel in channels:
            # A bind that failed may have left the tail half done.
            tail = self._tails.get(channel) or self._new_tail(channel)
            if tail.mark is None:
                policy = await self._subscribe(conn, tail)
                await tail.catch_up(conn, policy, self._ctx.settings.backfill_floor)
                self._memberships.keep_joining(conn, channel, policy)
                await self._memberships.why_live_only(channel, _BOOT_PATIENCE)

    async def listen(self, conn: Connection) -> None:
        """Subscribe again on a new connection. Its posts are held until ``resume``."""
        for tail in list(self._tails.values()):
            try:
                await tail.listen(conn)
            except PermissionDeniedError as error:
                self._refused(tail.channel, error)
            if self._tails.get(tail.channel) is not tail:
                tail.close()

    async def hand_over(self, old: Connection, new: Connection) -> None:
        """With both connections subscribed for a moment, no post falls between them."""
        await self.listen(new)
        covered = [tail for tail in self._tails.values() if tail.flowing is old]
        await old.flush()
        for tail in covered:
            if tail.flowing is old:
                tail.flow(new)

    def resume(self, conn: Connection) -> None:
        for channel, tail in self._tails.items():
            if tail.flowing is not conn and channel not in self._busy:
                self._read_gap_soon(conn, tail)

    def stop(self) -> None:
        for channel, tail in list(self._tails.items()):
            tail.release_held()
            self._drop(channel)

    def _new_tail(self, channel: str) -> Tail:
        def on_refusal(error: PermissionDeniedError) -> None:
            self._refused(channel, error)

        return Tail(self._ctx, channel, self._board, self._history, on_refusal)

    async def _subscribe(self, conn: Connection, tail: Tail) -> Policy:
        try:
            await tail.listen(conn)
            policy = await self._registry.policy(conn, tail.channel)
        except BaseException:
            tail.close()
            raise
        self._tails[tail.channel] = tail
        return policy

    async def _catch_up(self, conn: Connection, tail: Tail, policy: Policy) -> int:
        await tail.listen(conn)
        return await tail.catch_up(conn, policy)

    def _keep_flowing(self, tail: Tail) -> None:
        """A join that ended early, or on an old connection, finishes in the background."""
        conn = self._ctx.link.conn
        if conn and tail.flowing is not conn:
            self._read_gap_soon(conn, tail)

    def _read_gap_soon(self, conn: Connection, tail: Tail) -> None:
        if earlier := self._catching_up.get(tail.channel):
            earlier.cancel()
        self._catching_up[tail.channel] = conn.scope.spawn(self._read_gap(conn, tail))

    async def _read_gap(self, conn: Connection, tail: Tail) -> None:
        for tries_left in reversed(range(_GAP_READ_TRIES)):
            try:
                await self._catch_up(conn, tail, await self._registry.policy(conn, tail.channel))
                return
            except CotalError as error:
                if isinstance(error, PermissionDeniedError) and not tail.is_listening(conn):
                    self._refused(tail.channel, error)
                    return
                if not (tries_left and is_passing(error)):
                    tail.warn_of_gap(error)
                    tail.flow(conn)
                    return
            await asyncio.sleep(0.5)

    def _on_milestone(self) -> None:
        if conn := self._ctx.link.conn:
            conn.scope.spawn(self._advance_marks(conn))

    async def _advance_marks(self, conn: Connection) -> None:
        """Live posts carry no sequence, so ask the stream how far it has got.

        A gap is read from the mark, and dedupe must reach back that far. All channels share its
        memory, so a busy one has to move the marks of the quiet ones too.
        """
        tails = [tail for tail in self._tails.values() if tail.flowing is conn]
        with contextlib.suppress(CotalError):
            mark = Mark.of(await provision.stream_info(conn, self._ctx.space.stream("CHAT")))
            for tail in tails:
                tail.advance(mark)

    def _refused(self, channel: str, error: PermissionDeniedError) -> None:
        if self._drop(channel):
            self._ctx.error(error)
            self._memberships.keep_leaving(channel)

    def _drop(self, channel: str) -> bool:
        if task := self._catching_up.pop(channel, None):
            task.cancel()
        if tail := self._tails.pop(channel, None):
            tail.close()
        return tail is not None

    @contextlib.asynccontextmanager
    async def _exclusively(self, channel: str) -> AsyncIterator[None]:
        await self._freed.until(lambda: channel not in self._busy)
        self._busy.add(channel)
        try:
            yield
        finally:
            self._busy.remove(channel)
            self._freed.fire()
            if tail := self._tails.get(channel):
                self._keep_flowing(tail)
