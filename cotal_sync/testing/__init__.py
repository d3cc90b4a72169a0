"""A throw-away mesh on a real nats-server, for tests and experiments."""

from importlib import import_module
from typing import TYPE_CHECKING

from cotal_sync._runtime.fork_gate import delay_forks

__all__ = [
    "AgentTurn",
    "Bearer",
    "LocalMesh",
    "Minted",
    "ScriptedPeer",
    "StandInAgent",
    "StandInManager",
    "StandInService",
]

if TYPE_CHECKING:
    from cotal_sync.testing._agent import AgentTurn, StandInAgent
    from cotal_sync.testing._authority import Bearer, Minted
    from cotal_sync.testing._mesh import LocalMesh
    from cotal_sync.testing._peers import ScriptedPeer
    from cotal_sync.testing._services import StandInManager, StandInService
else:
    # pytest imports this package for its plugin on every run, so nothing loads until it is used.
    def __getattr__(name):
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        with delay_forks():
            return getattr(import_module(f"{__name__}._mesh"), name)  # It imports all the others.
