"""Keeps track of the endpoints whose mesh comes from their surroundings and not from their code.

These are the ones made by ``from_env()``, or with no link and no servers. The pytest fixture
moves them to a test's mesh.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable

from cotal_sync._session.manager import SessionManager

#: Functions that are called with each such endpoint as it is made.
observers: list[Callable[[SessionManager], None]] = []

_known: weakref.WeakSet[SessionManager] = weakref.WeakSet()


def register(sessions: SessionManager) -> None:
    if sessions not in _known:
        _known.add(sessions)
        for observer in list(observers):
            observer(sessions)


def registered() -> list[SessionManager]:
    return list(_known)
