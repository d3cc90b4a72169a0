"""The engines, and those of their values that need the rest of the loop side."""

from cotal_sync._engine.base import BaseEngine, DmOnlyEngine
from cotal_sync._engine.channels.taps import Frame
from cotal_sync._engine.connection.credentials import SOURCE_TIMEOUT, Source
from cotal_sync._engine.context import Context
from cotal_sync._engine.engine import Engine
from cotal_sync._engine.health import add_problems, blank_health
from cotal_sync._engine.presence.agents import Sighting
from cotal_sync._engine.presence.cache import Listing
from cotal_sync._engine.presence.runtime import runtime_of
from cotal_sync._engine.presence.writer import RowSource
from cotal_sync._engine.receiving.attempts import DeliveryAttempt, InboundMessage
from cotal_sync._engine.receiving.stored_retry import RetryFromStore
from cotal_sync._engine.sending.asks import NeedsTurn
from cotal_sync._engine.sending.outbox import Outgoing

__all__ = [
    "SOURCE_TIMEOUT",
    "BaseEngine",
    "Context",
    "DeliveryAttempt",
    "DmOnlyEngine",
    "Engine",
    "Frame",
    "InboundMessage",
    "Listing",
    "NeedsTurn",
    "Outgoing",
    "RetryFromStore",
    "RowSource",
    "Sighting",
    "Source",
    "add_problems",
    "blank_health",
    "runtime_of",
]
