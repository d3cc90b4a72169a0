"""The loop side. It owns every socket, timer and piece of protocol state, and needs no locks.

Code outside this package uses only the names below, and those of ``interface.py``. The latter
bring in nats-py and every feature, which is nearly half of the time that loading the library
takes. So they load when the first endpoint is made, and a module that loads earlier spells them
as attributes: ``_engine.Engine``.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from cotal_sync._engine.ports import (
    DEFAULT_MAX_HOLD,
    MAX_QUEUED,
    Failure,
    Handler,
    Host,
    Outcome,
    now_ms,
    stopped_error,
)
from cotal_sync._engine.receiving.mailbox import (
    CLAIM,
    Adoption,
    Delivered,
    Exchange,
    Mailbox,
    Sorting,
    UnreadDm,
)
from cotal_sync._engine.settings import ConnectOptions, Features, InboxPosition, Settings
from cotal_sync._fork_safety import delay_forks

__all__ = [
    "CLAIM",
    "DEFAULT_MAX_HOLD",
    "MAX_QUEUED",
    "Adoption",
    "ConnectOptions",
    "Delivered",
    "Exchange",
    "Failure",
    "Features",
    "Handler",
    "Host",
    "InboxPosition",
    "Mailbox",
    "Outcome",
    "Settings",
    "Sorting",
    "UnreadDm",
    "now_ms",
    "stopped_error",
]

if TYPE_CHECKING:
    from cotal_sync._engine.interface import *  # noqa: F403
else:

    def __getattr__(name):
        if not name.startswith("_"):
            with delay_forks():
                interface = import_module("cotal_sync._engine.interface")
            globals().update({key: getattr(interface, key) for key in interface.__all__})
        if name not in globals():
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return globals()[name]
