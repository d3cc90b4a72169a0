"""``RetryFromStore`` has moved to ``dispatcher.py``."""

from cotal_sync._engine.receiving.dispatcher import RetryFromStore as RetryFromStore
