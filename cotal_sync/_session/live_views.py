"""What an endpoint's live displays show, and the thread that redraws each."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from functools import partial
from weakref import WeakKeyDictionary, WeakValueDictionary

from cotal_sync._arguments import check_count
from cotal_sync._engine import now_ms
from cotal_sync._notebook import markup
from cotal_sync._notebook.live import LiveView, Source
from cotal_sync._notebook.shell import ipython_shell
from cotal_sync._notebook.transcript import LiveTranscript, Steps, transcript
from cotal_sync._session import channels
from cotal_sync._session.activity import Activity
from cotal_sync._session.manager import SessionManager
from cotal_sync._turns.reader import TurnAccess
from cotal_sync._wire import names
from cotal_sync._wire.messages import Message
from cotal_sync.errors import CotalError, PermissionDeniedError, UsageError

_READ_TIMEOUT = 2.0

#: The open views of each endpoint, by their sources' titles.
_views: WeakKeyDictionary[SessionManager, WeakValueDictionary[str, LiveView]] = WeakKeyDictionary()


class RosterSource(Source):
    """The content of a live roster."""

    title = "roster"

    def __init__(self, sessions: SessionManager, timeout: float | None) -> None:
        self._sessions = sessions
        self._roster = sessions.roster(timeout)

    def refresh(self) -> None:
        self._roster = self._sessions.roster(_READ_TIMEOUT)

    def html(self, notes: list[str], alert: str) -> str:
        view = self._roster.view
        return markup.roster(self._roster, view, now_ms(), notes if view.fresh else [], alert)


class ChannelSource(Source):
    """The content of a live channel. It uses a tap and history, and takes no post from handlers."""

    def __init__(
        self, sessions: SessionManager, pattern: str, limit: int, timeout: float | None
    ) -> None:
        self._pattern = names.check_pattern(pattern)
        self._limit = check_count(limit, "limit", most=markup.MAX_ROWS)
        self.title = f"#{pattern}"
        self._sessions = sessions
        self._tapped: deque[Message] = deque(maxlen=limit)
        self._posts: list[Message] = []
        self._reconnects: int | None = None
        self._silent = False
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
        # A stalled connection counts as connected for a long time, but the roster goes stale soon.
        is_watching = not self._sessions.config.settings.read_once
        stalled = is_watching and self._sessions.presence_view().state == "stale"
        self._silent = stalled or health["state"] != "connected"
        reconnects = health["retries"]["reconnects"]
        if health["state"] == "connected" and reconnects != self._reconnects:
            # The tap has missed whatever was posted during the outage.
            self._tapped.clear()
            history = channels.history(self._sessions, self._pattern, self._limit, None, timeout)
            self._posts = list(history)
            self._reconnects = reconnects
        fresh = [self._tapped.popleft() for _ in range(len(self._tapped))]
        # A post that came both live and from history is shown once.
        live = {_key(post): post for post in fresh}
        older = [post for post in self._posts if _key(post) not in live]
        self._posts = [*older, *live.values()][-self._limit :]

    def html(self, notes: list[str], alert: str) -> str:
        if not alert and self._silent:
            notes, alert = [], "stale: nothing is arriving from the broker"
        return markup.posts(self._pattern, self._posts, notes, alert)

    def close(self) -> None:
        self._tap.close()


def _key(post: Message) -> tuple[object, ...]:
    return post.sender.id, post.id, post.ts


class TranscriptSource(Source):
    """The content of a live turn or conversation, with its agent's events if they may be read."""

    def __init__(self, sessions: SessionManager, subject: LiveTranscript) -> None:
        self.title = subject.key
        self._sessions = sessions
        self._subject = subject
        #: The agent whose events are followed, or have been refused.
        self._agent_id: str | None = None
        self._activity: Activity | None = None
        self._steps = Steps()
        self.refresh()

    def refresh(self) -> None:
        self._heading, self._turns = self._subject.read()
        open_turn = next((turn for turn in self._turns if turn.state == "sent"), None)
        is_open = open_turn or any(turn.state == "queued" for turn in self._turns)
        self.is_finished = self._subject.ends and not is_open
        if open_turn and open_turn.agent_id not in (None, self._agent_id):
            self._follow(open_turn.agent_id)
        for event in self._activity.poll() if self._activity else ():
            self._steps.add(event)
        if self._activity and self._activity.closed:  # The agent has left, and may come back.
            self._agent_id = self._activity = None

    def _follow(self, agent_id: str | None) -> None:
        self.close()
        self._agent_id, self._activity, self._steps = agent_id, None, Steps()
        try:
            self._activity = Activity(self._sessions, agent_id, False, _READ_TIMEOUT)
        except (PermissionDeniedError, UsageError):
            pass  # The transcript is shown without events.
        except CotalError:
            self._agent_id = None  # The broker is slow or away, so the next refresh tries again.

    def html(self, notes: list[str], alert: str) -> str:
        steps = None if alert else self._steps
        return transcript(self._heading, self._turns, notes, alert, steps)

    def close(self) -> None:
        if self._activity:
            self._activity.close()


def turn_access(sessions: SessionManager) -> TurnAccess:
    """What a conversation needs of its endpoint, which includes the means to show it live."""
    return TurnAccess(
        lambda deadline: sessions.connected(deadline).turn_client(deadline),
        sessions.deadline,
        sessions.config.settings.converter,
        partial(show_transcript, sessions),
    )


def show_transcript(sessions: SessionManager, subject: LiveTranscript) -> LiveView:
    return show(sessions, partial(TranscriptSource, sessions, subject))


def show(
    sessions: SessionManager, make_source: Callable[[], Source], timeout: float | None = None
) -> LiveView:
    shell = ipython_shell()
    if not hasattr(shell, "kernel"):
        raise UsageError(
            "a live display needs a notebook; elsewhere, use on('roster', ...), tap() or activity()"
        )
    session = sessions.connected(sessions.deadline(timeout))
    source = make_source()
    views = _views.setdefault(sessions, WeakValueDictionary())
    if earlier := views.get(source.title):
        earlier.close()
    view = views[source.title] = LiveView(shell, source)

    def run(view: LiveView) -> None:
        try:
            view._run(lambda: session.latest.lifecycle.stop_requested)
        except Exception as error:
            session.latest.emit("error", error)

    thread = session.workers.new_queue("cotal-live", run, 1)
    thread.submit(view)
    thread.close()
    return view
