"""The error of a turn, for the command line."""

from __future__ import annotations

from cotal_sync._turns import messages
from cotal_sync._turns.passes import TurnNews
from cotal_sync.errors import CotalError


def error_of(news: TurnNews, turn: None) -> CotalError | None:
    return messages.error_of(*news)
