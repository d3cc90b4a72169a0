"""The manager's calls, which are now in ``services``."""

from cotal_sync._session.services import (
    SpawnedAgent,
    despawn,
    inspect_agent,
    list_agents,
    resume_spawn,
    spawn,
)

__all__ = ["SpawnedAgent", "despawn", "inspect_agent", "list_agents", "resume_spawn", "spawn"]
