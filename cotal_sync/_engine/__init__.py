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

from cotal_sync._engine.base import BaseEngine as BaseEngine
from cotal_sync._engine.base import DmOnlyEngine as DmOnlyEngine
from cotal_sync._engine.channels.taps import Frame as Frame
from cotal_sync._engine.connection.credentials import SOURCE_TIMEOUT as SOURCE_TIMEOUT
from cotal_sync._engine.connection.credentials import Source as Source
from cotal_sync._engine.context import Context as Context
from cotal_sync._engine.engine import Engine as Engine
from cotal_sync._engine.health import add_problems as add_problems
from cotal_sync._engine.health import blank_health as blank_health
from cotal_sync._engine.ports import DEFAULT_MAX_HOLD as DEFAULT_MAX_HOLD
from cotal_sync._engine.ports import MAX_QUEUED as MAX_QUEUED
from cotal_sync._engine.ports import STORE_TIMEOUT as STORE_TIMEOUT
from cotal_sync._engine.ports import EngineStore as EngineStore
from cotal_sync._engine.ports import Failure as Failure
from cotal_sync._engine.ports import Handler as Handler
from cotal_sync._engine.ports import Host as Host
from cotal_sync._engine.ports import Outcome as Outcome
from cotal_sync._engine.ports import now_ms as now_ms
from cotal_sync._engine.ports import stopped_error as stopped_error
from cotal_sync._engine.presence.writer import RowSource as RowSource
from cotal_sync._engine.receiving.attempts import DeliveryAttempt as DeliveryAttempt
from cotal_sync._engine.receiving.attempts import InboundMessage as InboundMessage
from cotal_sync._engine.receiving.dispatcher import RetryFromStore as RetryFromStore
from cotal_sync._engine.receiving.replies import Page as Page
from cotal_sync._engine.receiving.reply_queue import Dm as Dm
from cotal_sync._engine.sending.asks import NeedsTurn as NeedsTurn
from cotal_sync._engine.sending.asks import TakenTask as TakenTask
from cotal_sync._engine.sending.outbox import Outgoing as Outgoing
from cotal_sync._engine.settings import ConnectOptions as ConnectOptions
from cotal_sync._engine.settings import Features as Features
from cotal_sync._engine.settings import InboxPosition as InboxPosition
from cotal_sync._engine.settings import Settings as Settings
from cotal_sync._engine.succession import HandOver as HandOver
