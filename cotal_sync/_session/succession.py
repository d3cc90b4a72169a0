"""The part of moving to freshly minted creds that needs threads: see ``_engine/succession.py``."""

from __future__ import annotations

import contextlib
import copy
import math
from collections.abc import Callable
from functools import partial
from time import monotonic

from cotal_sync._config.options import STOP_TIMEOUT
from cotal_sync._engine import Handler, SessionSteps, hand_over
from cotal_sync._nats.scope import with_timeout
from cotal_sync._session.session import Registrations, Session
from cotal_sync.errors import CotalError, StoreError

# The other events describe the connection and the roster, so only the successor emits them.
_EVENTS_OF_A_PREDECESSOR = ("warning", "error", "late-reply", "notice", "failed")
#: Seconds for a call that has just chosen the old session to reach it.
_LAST_CALLS = 0.25


def channel_handlers(handlers: tuple[Handler, ...]) -> tuple[Handler, ...]:
    """The handlers that a successor has until the old inbox is empty.

    Live posts must be queued from its start, while DMs and tasks can wait in the broker.
    """
    return tuple(handler for handler in handlers if handler.kind == "channel")


def run(old: Session, new: Session, switch: Callable[[], bool], resume: Callable[[], None]) -> None:
    """Wait until the old session has handed over its work. ``switch`` must call ``link``."""
    registrations = new.registrations
    # The application is connected already, so the successor's start must emit no events.
    new.registrations = _with_listeners(registrations, ())

    def prepare() -> tuple[Handler, ...]:
        with contextlib.suppress(StoreError):
            if new.store.exists():
                # Any transaction records that the new id has the old one's rows.
                new.store.read(lambda tx: None)
        return channel_handlers(registrations.handlers)

    def switch_and_repeat_standing_calls() -> bool:
        has_received = switch()
        for repeat_on in list(old.standing_calls.values()):
            try:
                repeat_on(new, new.deadline(None))
            except CotalError as error:
                new.emit("error", error)
        return has_received

    def stop_successor() -> None:
        resume()  # Its handlers must not be left waiting for the old inbox.
        stop(new)

    async def is_needed() -> bool:
        if old.follower and old.features.consume:
            try:
                check = old.follower.expects_replies()
                if await with_timeout(old.settings.timeout, check, "reading the inbox"):
                    return True
            except CotalError:
                return not (old.lifecycle.stop_requested or new.lifecycle.stop_requested)
        # A still older session reaches the store's turns through this one.
        return old.predecessor is not None

    steps = SessionSteps(
        prepare=prepare,
        stop_successor=stop_successor,
        switch=switch_and_repeat_standing_calls,
        resume=resume,
        is_needed=is_needed,
    )
    new.lifecycle.open()
    old.call("changing creds", partial(hand_over, old.engine, new.engine, steps), math.inf)


def link(old: Session, new: Session) -> None:
    """Make the sessions known to each other, and give the application's listeners to the new."""
    new.predecessor = old
    new.registrations = old.registrations
    old.successor = new
    if old.follower and new.follower and old.features.consume:
        old.post(old.follower.hand_over, new.follower)
    old.registrations = _with_listeners(new.registrations, _EVENTS_OF_A_PREDECESSOR)


def retire(old: Session, new: Session) -> None:
    new.predecessor = None
    old.closed.wait(monotonic() + _LAST_CALLS)
    stop(old)


def stop(session: Session) -> None:
    session.runner.begin_stop(STOP_TIMEOUT)
    session.closed.wait(math.inf)
    session.store.close()


def _with_listeners(registrations: Registrations, events: tuple[str, ...]) -> Registrations:
    """A copy that has the listeners of only these events."""
    narrowed = copy.copy(registrations)
    listeners = registrations.listeners
    narrowed.listeners = {event: listeners[event] for event in events if event in listeners}
    return narrowed
