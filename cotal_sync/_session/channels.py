"""Joins, history and taps, which the endpoint shares with its handlers and its live views."""

from __future__ import annotations

import time
from datetime import datetime, timedelta
from functools import partial

from cotal_sync._arguments import check_count, check_function
from cotal_sync._config.config import Config
from cotal_sync._engine import MAX_QUEUED, Frame
from cotal_sync._runtime.executor import Executor
from cotal_sync._session import invoking
from cotal_sync._session.manager import SessionManager
from cotal_sync._session.session import Session
from cotal_sync._wire import names
from cotal_sync._wire.envelopes import Recipient, Route, route_to
from cotal_sync._wire.messages import read_message
from cotal_sync._wire.registry import parse_duration
from cotal_sync.errors import UsageError
from cotal_sync.types import JoinResult
from cotal_sync.values import History


class Tap:
    """A running tap. It lasts through reconnects, until ``close()`` or the endpoint's stop."""

    def __init__(self, subject: str, handler: invoking.TapHandler) -> None:
        self._subject = subject
        self._handler = handler
        self._open: tuple[Session, Executor[Frame]] | None = None

    def close(self) -> None:
        """Stop the tap, dropping any frames that are still queued."""
        if self._open:
            session, queue = self._open
            session.standing_calls.pop(self, None)
            session.post(session.engine.taps.remove, queue)

    def _open_on(self, session: Session, deadline: float) -> None:
        taps = session.engine.taps
        run = partial(invoking.run_tap, session, self._handler)
        queue = session.workers.new_queue("cotal-tap", run, 1)
        self.close()
        self._open = session, queue
        # If the creds are minted again, the session that takes over calls this to reopen the tap.
        session.standing_calls[self] = self._open_on
        try:
            session.call("tap()", partial(taps.add, self._subject, queue), deadline)
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> Tap:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def join(sessions: SessionManager, channel: str, timeout: float | None) -> JoinResult:
    channel = names.check_pattern(channel)
    deadline = sessions.deadline(timeout)
    session = consuming_peer(sessions, "join")
    work = partial(session.engine.channels.join, channel, deadline)
    return session.call(f"joining {channel!r}", work, deadline)


def history(
    sessions: SessionManager,
    channel: str,
    limit: int,
    since: object,
    timeout: float | None,
    sender: Recipient | None = None,
) -> History:
    channel = names.check_pattern(channel)
    limit = check_count(limit, "limit", most=MAX_QUEUED)
    start = _start_of(since)
    poster = _poster_of(sender)
    what = f"reading the history of {channel!r}"
    page = sessions.call(
        what, lambda engine: engine.history.query(channel, limit, start, poster), timeout
    )
    posts = tuple(read_message(row.envelope) for row in page.rows)
    return History(posts, channel, complete=not page.older, skipped=page.skipped)


def tap(
    sessions: SessionManager,
    handler: invoking.TapHandler,
    subject: str | None,
    channel: str | None,
    timeout: float | None,
) -> Tap:
    check_function(handler, "the tap's handler", takes=2)
    opened = Tap(_tapped_subject(sessions.complete_config(), subject, channel), handler)
    deadline = sessions.deadline(timeout)
    opened._open_on(sessions.connected(deadline), deadline)
    return opened


def _tapped_subject(config: Config, subject: str | None, channel: str | None) -> str:
    space = config.settings.space
    if subject is None and channel is None:
        return space.channel_filter(">") if config.source else f"{space.root}.>"
    if subject is None:
        return space.channel_filter(names.check_pattern(channel))
    if channel is not None:
        raise ValueError("give a tap a subject or a channel, not both")
    if not names.check_text(subject, "subject").startswith(f"{space.root}."):
        raise ValueError(f"a tapped subject must start with '{space.root}.'")
    return names.check_pattern(subject)


def consuming_peer(sessions: SessionManager, verb: str) -> Session:
    session = sessions.running_peer()
    if session is None or session.lifecycle.stop_requested:
        sessions.check_not_stopped()
        raise UsageError(f"only a peer can {verb} a channel; call start() first")
    if not session.features.consume:
        raise UsageError(f"this endpoint does not consume, so it cannot {verb} channels; use tap()")
    return session


def _poster_of(sender: object) -> Route | None:
    if sender is None:
        return None
    if not isinstance(sender, Recipient):
        raise TypeError(f"sender must be a name, an id or a peer, not {type(sender).__name__}")
    if isinstance(sender, str) and not names.is_principal(names.trim(sender)):
        names.check_name(names.trim(sender), "sender")
    return route_to("dm", sender)


def _start_of(since: object) -> float:
    if since is None:
        return 0
    if isinstance(since, datetime):
        return since.timestamp()
    if isinstance(since, timedelta):
        seconds: float | None = since.total_seconds()
    elif isinstance(since, str):
        seconds = parse_duration(since)
    else:
        raise TypeError(
            f"since must be a datetime, a timedelta or text, not {type(since).__name__}"
        )
    if seconds is None or seconds < 0:
        raise ValueError(f"since={names.quoted(since)} is not a time back from now, such as '2h'")
    return time.time() - seconds
