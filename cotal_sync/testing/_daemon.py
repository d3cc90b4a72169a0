"""A stand-in for Cotal's delivery daemon."""

from __future__ import annotations

from cotal_sync._transport.connection import Connection
from cotal_sync._wire.space import Space


class StandInDaemon:
    def __init__(self, space: Space) -> None:
        self._space = space

    async def bind(self, conn: Connection) -> None:
        """Start serving on a new connection."""
