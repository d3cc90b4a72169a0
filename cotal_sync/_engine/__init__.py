"""The code that runs on the loop thread. It owns every socket, timer and piece of protocol state.

One thread runs all of it, so it needs no locks. Other packages import only the names below.
These words have a fixed meaning here:

- A *peer* has been started, and runs handlers. A *caller* only sends, asks and reads.
- *Siblings* are processes with one identity. They pull from one *shared* inbox, so any of them may
  get a DM that another is waiting for. A *private* inbox has a random name, and only one reader.
- An *ack wait* is the time after which the broker delivers an unacknowledged message again.
- To *hand back* a message is to nak it on purpose. To *park* a message is to keep it in memory
  until the application reads it. Neither counts as a failed attempt.
- A DM is *tied* to a question by its ``replyTo`` or ``contextId``. An agent's DM is *marked* with a
  code in its text instead (``_wire/marks.py``).
"""

from cotal_sync._engine.base import BaseEngine, DmOnlyEngine
from cotal_sync._engine.channels.taps import Frame
from cotal_sync._engine.connection.credentials import SOURCE_TIMEOUT, Source
from cotal_sync._engine.context import Context
from cotal_sync._engine.engine import Engine
from cotal_sync._engine.health import add_problems, blank_health
from cotal_sync._engine.ports import (
    DEFAULT_MAX_HOLD,
    MAX_QUEUED,
    STORE_TIMEOUT,
    EngineStore,
    Failure,
    Handler,
    Host,
    Outcome,
    now_ms,
    stopped_error,
)
from cotal_sync._engine.presence.cache import Listing
from cotal_sync._engine.presence.writer import RowSource
from cotal_sync._engine.receiving.attempts import DeliveryAttempt, InboundMessage
from cotal_sync._engine.receiving.replies import Page
from cotal_sync._engine.receiving.reply_queue import Dm
from cotal_sync._engine.receiving.stored_retry import RetryFromStore
from cotal_sync._engine.sending.asks import NeedsTurn, TakenTask
from cotal_sync._engine.sending.outbox import Outgoing
from cotal_sync._engine.settings import ConnectOptions, Features, InboxPosition, Settings
from cotal_sync._engine.succession import SessionSteps, hand_over

__all__ = [
    "DEFAULT_MAX_HOLD",
    "MAX_QUEUED",
    "SOURCE_TIMEOUT",
    "STORE_TIMEOUT",
    "BaseEngine",
    "ConnectOptions",
    "Context",
    "DeliveryAttempt",
    "Dm",
    "DmOnlyEngine",
    "Engine",
    "EngineStore",
    "Failure",
    "Features",
    "Frame",
    "Handler",
    "Host",
    "InboundMessage",
    "InboxPosition",
    "Listing",
    "NeedsTurn",
    "Outcome",
    "Outgoing",
    "Page",
    "RetryFromStore",
    "RowSource",
    "SessionSteps",
    "Settings",
    "Source",
    "TakenTask",
    "add_problems",
    "blank_health",
    "hand_over",
    "now_ms",
    "stopped_error",
]
