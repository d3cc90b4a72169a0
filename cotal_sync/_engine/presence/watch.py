"""The old name of the roster's watch."""

from cotal_sync._engine.context import Context
from cotal_sync._engine.presence.cache import RosterCache
from cotal_sync._nats.connection import Connection
from cotal_sync.errors import CotalError


class PresenceWatch:
    """A forwarder to the cache."""

    def __init__(self, ctx: Context, cache: RosterCache, writer: object) -> None:
        self._cache = cache
        self.need = cache.need
        self.roster = cache.known_roster
        self.wait_for_snapshot = cache.wait_for_snapshot
        self.retire = cache.retire
        self.catch_up = cache.catch_up

    @property
    def failure(self) -> CotalError | None:
        return self._cache.failure

    async def bind(self, conn: Connection, *, registering: bool) -> None:
        await self._cache.bind(conn)
