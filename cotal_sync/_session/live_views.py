"""Notebook displays that redraw themselves in place while other cells run."""

from __future__ import annotations

import uuid
from collections import deque
from collections.abc import Callable
from time import monotonic
from typing import Any

from cotal_sync._arguments import check_count
from cotal_sync._engine import now_ms
from cotal_sync._notebook import markup
from cotal_sync._notebook.shell import ipython_shell
from cotal_sync._runtime.threads import Latch
from cotal_sync._session import channels, presence
from cotal_sync._session.manager import SessionManager
from cotal_sync._session.session import Session
from cotal_sync._wire import names
from cotal_sync._wire.messages import Message
from cotal_sync.errors import CotalError, UsageError

_INTERVAL = 0.5
_TICK = 0.1
#: A display rests this many times as long as a redraw took, so a huge roster slows no cell.
_REST = 20
_LONGEST_REST = 10.0
_READ_TIMEOUT = 2.0


class _RosterSource:
    """The content of a live roster."""

    title = "roster"

    def __init__(self, sessions: SessionManager, timeout: float | None) -> None:
        self._sessions = sessions
        self._roster = presence.roster(sessions, timeout)

    def refresh(self) -> None:
        self._roster = presence.roster(self._sessions, _READ_TIMEOUT)

    def html(self, alert: str) -> str:
        notes = ["live"] if self._roster.view.fresh and not alert else []
        return markup.roster(self._roster, self._roster.view, now_ms(), notes, alert)

    def close(self) -> None:
        pass


class _ChannelSource:
    """The content of a live channel, from a tap and history, which take no post from anybody."""

    def __init__(
        self, sessions: SessionManager, pattern: str, limit: int, timeout: float | None
    ) -> None:
        self.title = f"#{pattern}"
        self._sessions = sessions
        self._pattern = pattern
        self._limit = limit
        self._tapped: deque[Message] = deque(maxlen=limit)
        self._posts: list[Message] = []
        self._reconnects: int | None = None
        self._silent = False
        self._watches_presence = not sessions.config.settings.read_once
        # The tap comes first, so that no post can fall between it and the history.
        self._tap = channels.tap(sessions, self._on_frame, None, pattern, timeout)
        try:
            self.refresh(timeout)
        except BaseException:
            self.close()
            raise

    def _on_frame(self, _subject: str, post: Message | None) -> None:
        if post:
            self._tapped.append(post)

    def refresh(self, timeout: float | None = _READ_TIMEOUT) -> None:
        health = self._sessions.health()
        # Heartbeats stop long before a stalled connection is given up, if we watch them at all.
        stalled = self._watches_presence and presence.view(self._sessions).state == "stale"
        self._silent = stalled or health["state"] != "connected"
        reconnects = health["retries"]["reconnects"]
        if health["state"] == "connected" and reconnects != self._reconnects:
            # The tap has missed whatever was posted during the outage.
            self._tapped.clear()
            self._posts = list(
                channels.history(self._sessions, self._pattern, self._limit, None, timeout)
            )
            self._reconnects = reconnects
        fresh = [self._tapped.popleft() for _ in range(len(self._tapped))]
        repeated = {_key(post) for post in fresh}
        older = [post for post in self._posts if _key(post) not in repeated]
        self._posts = [*older, *{_key(post): post for post in fresh}.values()][-self._limit :]

    def html(self, alert: str) -> str:
        if not alert and self._silent:
            alert = "stale: nothing is arriving from the broker"
        return markup.posts(self._pattern, self._posts, [] if alert else ["live"], alert)

    def close(self) -> None:
        self._tap.close()


_Source = _RosterSource | _ChannelSource


def _key(post: Message) -> tuple[object, ...]:
    return post.sender.id, post.id, post.ts


class LiveView:
    """A notebook display that updates itself, until ``close()`` or the endpoint's stop."""

    def __init__(self, shell: Any, session: Session, source: _Source) -> None:
        self._shell = shell
        self._session = session
        self._source = source
        # A cell that captures its output swaps the shell's publisher, and would swallow updates.
        self._publisher = shell.display_pub
        self._id = uuid.uuid4().hex
        self._closing = False
        self._ended = Latch()
        self._html = source.html("")
        self._shown_in: int | None = None
        self._ipython_display_()
        thread = session.workers.new_queue("cotal-live", LiveView._run, 1)
        thread.submit(self)
        thread.close()

    @property
    def closed(self) -> bool:
        """Whether the display has stopped updating."""
        return self._ended.is_set

    def close(self) -> None:
        """Stop updating. The last picture stays, marked as no longer live."""
        self._closing = True
        self._ended.wait(monotonic() + _READ_TIMEOUT + 1)

    def __enter__(self) -> LiveView:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<LiveView of {self._source.title}>"

    def _ipython_display_(self) -> None:
        # The cell that made the display may also end with it, and must show it just once.
        if self._shown_in != self._shell.execution_count:
            self._shown_in = self._shell.execution_count
            self._publish(update=False)

    def _publish(self, *, update: bool) -> None:
        data = {"text/html": self._html, "text/plain": repr(self)}
        self._publisher.publish(data, transient={"display_id": self._id}, update=update)

    def _run(self) -> None:
        due = monotonic() + _INTERVAL
        try:
            while not (self._closing or self._session.closed.wait(monotonic() + _TICK)):
                if (began := monotonic()) >= due and not self._session.lifecycle.stop_requested:
                    self._redraw()
                    rest = max(_INTERVAL, _REST * (monotonic() - began))
                    due = monotonic() + min(rest, _LONGEST_REST)
            self._draw("no longer live: " + ("closed" if self._closing else "endpoint stopped"))
        except Exception as error:
            self._session.emit("error", error)
        finally:
            self._source.close()
            self._ended.set()

    def _redraw(self) -> None:
        try:
            self._source.refresh()
        except CotalError as error:
            self._draw(f"stale: {error}")
        else:
            self._draw("")

    def _draw(self, alert: str) -> None:
        html = self._source.html(alert)
        if html != self._html:
            self._html = html
            self._publish(update=True)


class LiveViews:
    """An endpoint's live views, of which a new one ends any earlier one of the same thing."""

    def __init__(self, sessions: SessionManager) -> None:
        self._sessions = sessions
        self._views: dict[str, LiveView] = {}

    def show_roster(self, timeout: float | None) -> LiveView:
        return self._show(lambda: _RosterSource(self._sessions, timeout), timeout)

    def show_channel(self, pattern: str, limit: int, timeout: float | None) -> LiveView:
        pattern = names.check_pattern(pattern)
        limit = check_count(limit, "limit", most=markup.MAX_ROWS)
        return self._show(lambda: _ChannelSource(self._sessions, pattern, limit, timeout), timeout)

    def _show(self, make_source: Callable[[], _Source], timeout: float | None) -> LiveView:
        shell = ipython_shell()
        if not hasattr(shell, "kernel"):
            raise UsageError(
                "a live display needs a notebook; elsewhere, use on('roster', ...) or tap()"
            )
        session = self._sessions.connected(self._sessions.deadline(timeout))
        source = make_source()
        if earlier := self._views.pop(source.title, None):
            earlier.close()
        view = LiveView(shell, session, source)
        self._views[source.title] = view
        return view
