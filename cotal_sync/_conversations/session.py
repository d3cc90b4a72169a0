"""What the work on turns needs from a session: its store, its engine and its roster."""

from __future__ import annotations

from collections.abc import Callable, Coroutine
from functools import partial
from typing import Any, Protocol, TypeVar

from cotal_sync import _engine
from cotal_sync._conversations.mailbox import StoreMailbox
from cotal_sync._engine import Settings
from cotal_sync._rules.lifecycle import Lifecycle
from cotal_sync._store.store import Store
from cotal_sync._wire.envelopes import Route
from cotal_sync._wire.messages import Receipt

T = TypeVar("T")


class TurnSession(Protocol):
    """The part of a ``Session`` that turns use."""

    store: Store
    mailbox: StoreMailbox
    settings: Settings
    lifecycle: Lifecycle

    @property
    def engine(self) -> _engine.Engine: ...

    def call(self, what: str, work: Callable[[], Coroutine[Any, Any, T]], deadline: float) -> T: ...

    def read(self, method: Callable[[], T]) -> T: ...

    def with_trace(self, content: str) -> str: ...

    def reader_of(self, address: str) -> TurnSession: ...

    def send_as(
        self, sender: str, message_id: str, route: Route, draft: bytes, deadline: float
    ) -> Receipt: ...


def look(
    session: TurnSession, peer: str | None, role: str | None, deadline: float
) -> _engine.Sighting:
    """The peers that a question for this peer or role may go to."""
    work = partial(session.engine.look_at_peers, peer, role)
    return session.call("reading the roster", work, deadline)
