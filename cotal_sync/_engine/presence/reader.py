"""The old name of the roster's reads."""

from cotal_sync._engine.context import Context
from cotal_sync._engine.presence.cache import RosterCache


def PresenceReader(ctx: Context, cache: RosterCache) -> RosterCache:
    return cache
