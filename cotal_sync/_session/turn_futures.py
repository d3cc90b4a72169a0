"""The former home of ``TurnFuture``."""

from cotal_sync._turns.reader import TurnFuture as TurnFuture
