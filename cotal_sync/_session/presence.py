"""Reads the roster, and changes the endpoint's own row in it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import get_args

import attrs

from cotal_sync._config import card
from cotal_sync._rules.freshness import CURRENT, UNPOPULATED, PresenceView
from cotal_sync._rules.own_presence import OwnPresence
from cotal_sync._session.manager import SessionManager
from cotal_sync._session.session import Session
from cotal_sync._wire import names
from cotal_sync._wire.jsontext import Json, is_number
from cotal_sync._wire.presence import Condition
from cotal_sync.errors import (
    CotalError,
    EndpointStoppedError,
    NotConnectedError,
)
from cotal_sync.types import ConditionCode
from cotal_sync.values import Roster, make_roster


def roster(sessions: SessionManager, timeout: float | None) -> Roster:
    deadline = sessions.deadline(timeout)
    session = sessions.connected(deadline)
    if not session.features.watch_presence:
        return read_once(session, deadline)
    return make_roster(
        session.call("the first presence snapshot", session.engine.watch.roster, deadline)
    )


def read_once(session: Session, deadline: float) -> Roster:
    engine = session.engine
    try:
        return make_roster(session.call("reading presence", engine.reader.read_roster, deadline))
    except EndpointStoppedError:
        raise
    except CotalError as error:
        error.roster = make_roster(session.read(engine.cache.last_known))
        raise


def view(sessions: SessionManager) -> PresenceView:
    if session := sessions.running():
        return session.read(session.base_engine.presence_view)
    sessions.check_not_stopped()
    return UNPOPULATED if sessions.config.may_watch_presence else CURRENT


def already_connected(sessions: SessionManager) -> Session:
    session = sessions.running()
    if session is None:
        sessions.check_not_stopped()
        raise NotConnectedError("the endpoint is not connected; call start() first")
    return session


def publish(
    sessions: SessionManager, change: Callable[[OwnPresence], OwnPresence], timeout: float | None
) -> None:
    """Change the endpoint's own row, and write it if the endpoint is in the roster.

    A failed write raises, but the new state stands and the next heartbeat carries it.
    """
    deadline = sessions.deadline(timeout)
    session = sessions.running_peer()
    if session is None:
        sessions.check_not_stopped()
    with sessions.lock:
        own = change(sessions.own_row.state)
        card.check_size(own.row({}, 0), "the presence row")
        sessions.own_row.state = own
    if session and session.features.register_presence:
        session.call("the presence write", session.engine.writer.write_when_connected, deadline)


def publish_card(
    sessions: SessionManager, change: Callable[[Json], Json], timeout: float | None
) -> None:
    sessions.deadline(timeout)  # Check the timeout first, so that a bad one changes nothing.
    if sessions.running_peer() is None:
        sessions.check_not_stopped()
    with sessions.lock:
        config = sessions.config
        config.card = change(config.card)
        if session := sessions.running():
            session.rename(config.card["name"])
    publish(sessions, lambda own: own, timeout)


def write_condition(condition: object, message: str | None) -> Json:
    if isinstance(condition, Condition):
        condition = attrs.asdict(condition)
    members = dict(condition) if isinstance(condition, Mapping) else {"code": condition}
    for key in members:
        names.check_choice(key, "a condition's key", attrs.fields_dict(Condition))
    members["message"] = members.get("message") if message is None else message
    code = names.check_choice(members.get("code"), "condition.code", get_args(ConditionCode))
    written: Json = {"code": code}
    for key in ("source", "message"):
        if members.get(key) is not None:
            written[key] = names.check_text(members[key], f"condition.{key}")
    if (since := members.get("since")) is not None:
        if not is_number(since):
            raise TypeError("condition.since must be epoch milliseconds")
        written["since"] = since
    return written
