"""The calls about presence: their arguments are checked here, and the engine does the rest."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from time import monotonic
from typing import Any, Literal, get_args

import attrs

from cotal_sync._arguments import check_function, check_timeout, deadline_after
from cotal_sync._config import card
from cotal_sync._engine import now_ms
from cotal_sync._rules.freshness import CURRENT, UNPOPULATED, PresenceView
from cotal_sync._rules.own_presence import OwnPresence, PresenceWriteFailure
from cotal_sync._runtime import process
from cotal_sync._session import invoking
from cotal_sync._session.manager import SessionManager
from cotal_sync._session.session import Session
from cotal_sync._wire import names
from cotal_sync._wire.jsontext import Json, is_number
from cotal_sync._wire.presence import PLANES, Condition, Liveness, Presence, read_presence
from cotal_sync.errors import (
    BrokerUnreachableError,
    CotalError,
    CotalTimeoutError,
    EndpointStoppedError,
    NotConnectedError,
    UsageError,
)
from cotal_sync.types import Attention, ChannelMode, ConditionCode, LiveStatus, Plane
from cotal_sync.values import Roster, make_roster

SNAPSHOT_TIMEOUT = 1.0
PROBE_TIMEOUT = 2.0


def roster(sessions: SessionManager, timeout: float | None) -> Roster:
    deadline = sessions.deadline(timeout)
    session = sessions.connected(deadline)
    if not session.features.watch_presence:
        return _read(session, deadline)
    return make_roster(
        session.call("the first presence snapshot", session.engine.watch.roster, deadline)
    )


def read_once(sessions: SessionManager, timeout: float | None) -> Roster:
    deadline = sessions.deadline(timeout)
    session = sessions.connected(deadline)
    if session.engine.watches_presence:
        raise UsageError(
            "this endpoint watches presence, so use roster(); read_presence() is for one "
            "made with watch_presence=False or read_once=True"
        )
    return _read(session, deadline)


def _read(session: Session, deadline: float) -> Roster:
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


def wait_for_snapshot(
    sessions: SessionManager, timeout: float | None
) -> Literal["snapshot", "timeout"]:
    deadline = deadline_after(timeout, SNAPSHOT_TIMEOUT)
    session = sessions.connected(deadline)
    try:
        session.call("the presence snapshot", session.engine.watch.wait_for_snapshot, deadline)
    except CotalTimeoutError:
        return "timeout"
    except BrokerUnreachableError:
        if monotonic() < deadline:
            raise
        return "timeout"
    return "snapshot"


def wait_for_peer(
    sessions: SessionManager, name: str | None, role: str | None, timeout: float | None
) -> Presence:
    if name is None and role is None:
        raise TypeError("wait_for_peer() needs a name, a role or both")
    what = "waiting for a live peer"
    if name is not None:
        what += f" called {name!r}"
        name = names.fold(names.check_name(name))
    if role is not None:
        what += f" as {names.check_role(role)!r}"
    deadline = sessions.deadline(timeout)
    session = sessions.connected(deadline)
    # To a caller, the row with its own id is a sibling process, which may well be the one meant.
    work = partial(
        session.engine.resolver.wait_for_peer, name, role, skip_self=session.lifecycle.peer
    )
    return read_presence(session.call(what, work, deadline))


def set_status(
    sessions: SessionManager, status: str, activity: str | None, timeout: float | None
) -> None:
    names.check_choice(status, "status", get_args(LiveStatus))
    if activity is not None:
        names.check_text(activity, "activity")

    def change(own: OwnPresence) -> OwnPresence:
        now = now_ms()
        own = own.with_status(status, now)
        return own if activity is None else own.with_activity(activity, now)

    _publish(sessions, change, timeout)


def set_activity(sessions: SessionManager, activity: str | None, timeout: float | None) -> None:
    if activity is not None:
        names.check_text(activity, "activity")
    _publish(sessions, lambda own: own.with_activity(activity, now_ms()), timeout)


def set_condition(
    sessions: SessionManager, condition: object, message: str | None, timeout: float | None
) -> None:
    written = None if condition is None else _write_condition(condition, message)
    _publish(sessions, lambda own: attrs.evolve(own, condition=written), timeout)


def set_attention(sessions: SessionManager, attention: str, timeout: float | None) -> None:
    names.check_choice(attention, "attention", get_args(Attention))
    _publish(sessions, lambda own: attrs.evolve(own, attention=attention), timeout)


def set_channel_modes(sessions: SessionManager, modes: object, timeout: float | None) -> None:
    if not isinstance(modes, Mapping):
        raise TypeError(f"modes must be a dict, not {type(modes).__name__}")
    checked = {
        names.check_pattern(channel): names.check_choice(mode, "mode", get_args(ChannelMode))
        for channel, mode in modes.items()
    }
    _publish(sessions, lambda own: attrs.evolve(own, channel_modes=checked), timeout)


def set_name(sessions: SessionManager, name: str, timeout: float | None) -> None:
    names.check_name(name)
    _publish_card(sessions, lambda old: card.describe(name, old), timeout)


def set_meta(sessions: SessionManager, changes: object, timeout: float | None) -> None:
    _publish_card(sessions, lambda old: card.with_meta(old, changes), timeout)


def note_activity(sessions: SessionManager, at: Any) -> None:
    if at is None:
        at = now_ms()
    if isinstance(at, bool) or not isinstance(at, int | float):
        raise TypeError(f"at must be epoch milliseconds, not {type(at).__name__}")
    # A subclass, such as numpy's float, is no JSON number.
    stamp = float(at) if isinstance(at, float) else int(at)
    process.notice_fork()
    with sessions.lock:
        sessions.own_row.state = sessions.own_row.state.with_active_at(stamp)


def write_failure(sessions: SessionManager) -> PresenceWriteFailure | None:
    session = sessions.running()
    return session.read(session.engine.writer.failure) if session else None


def probe_liveness(sessions: SessionManager, plane: Plane, timeout: float | None) -> Liveness:
    names.check_choice(plane, "plane", PLANES)
    timeout = PROBE_TIMEOUT if timeout is None else check_timeout(timeout)
    session = _already_connected(sessions)
    work = partial(session.engine.responders.probe, plane, timeout)
    try:
        return session.call("the probe", work, monotonic() + timeout)
    except (CotalTimeoutError, EndpointStoppedError):
        return Liveness(plane, "unknown")


def serve_liveness(
    sessions: SessionManager, plane: Plane, read_state: Callable[[], str], timeout: float | None
) -> None:
    names.check_choice(plane, "plane", PLANES)
    check_function(read_state, "read_state", takes=0)
    deadline = sessions.deadline(timeout)

    def serve_on(session: Session, deadline: float) -> None:
        guarded = partial(invoking.run_read_state, session, read_state)
        work = partial(session.engine.responders.serve, plane, guarded)
        session.call("serve_liveness()", work, deadline)
        session.standing_calls[plane] = serve_on

    serve_on(_already_connected(sessions), deadline)


def _already_connected(sessions: SessionManager) -> Session:
    session = sessions.running()
    if session is None:
        sessions.check_not_stopped()
        raise NotConnectedError("the endpoint is not connected; call start() first")
    return session


def _publish(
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


def _publish_card(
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
    _publish(sessions, lambda own: own, timeout)


def _write_condition(condition: object, message: str | None) -> Json:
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
