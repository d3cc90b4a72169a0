"""The loop side. It owns every socket, timer and piece of protocol state, and needs no locks.

Code outside this package uses only the names below, and those of ``interface.py``. The latter
bring in nats-py and every feature, which is nearly half of the time that loading the library
takes. So they are spelt ``_engine.Engine``, and load when the first endpoint is made.
"""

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
    "load",
    "now_ms",
    "stopped_error",
]


def load() -> None:
    """Import the rest of the loop side, and make the names of its interface this package's."""
    import cotal_sync._engine.interface as interface

    globals().update({name: getattr(interface, name) for name in interface.__all__})


if TYPE_CHECKING:
    from cotal_sync._engine.interface import *  # noqa: F403
else:

    def __getattr__(name):
        if not name.startswith("_"):
            load()
        if name not in globals():
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return globals()[name]
