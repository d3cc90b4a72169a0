"""Following an agent's events: live frames first, and history for the frames that were missed."""

from __future__ import annotations

import contextlib
import math
from collections import deque
from collections.abc import Callable, Hashable, Iterator
from functools import partial
from time import monotonic

from attrs import define
from typing_extensions import Self

from cotal_sync._arguments import check_flag, check_timeout
from cotal_sync._engine import Frame
from cotal_sync._rules.roster import look_up_step
from cotal_sync._runtime.threads import Latch
from cotal_sync._session import channels
from cotal_sync._session.manager import SessionManager
from cotal_sync._session.session import Session
from cotal_sync._wire import activity, names
from cotal_sync._wire.activity import ActivityEvent, FrameReader
from cotal_sync._wire.envelopes import open_envelope, route_to
from cotal_sync._wire.messages import read_message
from cotal_sync._wire.presence import Presence, read_presence
from cotal_sync.errors import (
    BadMessageError,
    CotalError,
    EndpointStoppedError,
    PermissionDeniedError,
    UsageError,
)

#: Seconds of silence after which we check for a reconnect, and that the agent is still there.
_CHECK_INTERVAL = 1.0
_READ_TIMEOUT = 5.0


@define(eq=False)
class _TapQueue:
    """The queue of one tap. It has no thread: the loop adds each frame, and calls ``wake``."""

    frames: deque[Frame]
    wake: Callable[[], None]
    threads: int = 1

    @property
    def depth(self) -> int:
        return len(self.frames)

    def submit(self, frame: Frame, key: Hashable = None) -> None:
        self.frames.append(frame)
        self.wake()

    def recall(self) -> list[Frame]:
        return []

    def close(self) -> None:
        pass


class Activity:
    """An agent's events, for one thread to iterate over or poll. Any thread may close it.

    The iteration ends at ``close()``, when the endpoint stops, and when the agent leaves the mesh.
    """

    def __init__(
        self, sessions: SessionManager, agent: object, replay: bool, timeout: float | None
    ) -> None:
        route = route_to("dm", agent)
        check_flag(replay, "replay")
        deadline = sessions.deadline(timeout)
        session = sessions.connected(deadline)
        self._id = route.target
        if route.by_name:
            look_up = partial(session.engine.resolve_name, route.target)
            self._id = session.call(look_up_step(route.target), look_up, deadline)
        self._sessions = sessions
        self._subject = activity.channel_subject(session.settings.space, self._id)
        self._payload_subject = activity.payload_subject(session.settings.space, self._id)
        self._reader = FrameReader()
        # A reader that falls behind loses the oldest frames. It then finds a jump in their
        # numbers, which history fills or a gap event reports.
        self._arrived: deque[Frame] = deque(maxlen=2 * activity.KEPT_FRAMES)
        self._events: deque[ActivityEvent] = deque()
        self._woken = Latch()
        self._taps = contextlib.ExitStack()
        self._closed = False
        self._check_at = monotonic() + _CHECK_INTERVAL
        #: The session that has the taps, and its count of reconnects when history was last read.
        self._link = session, sessions.health()["retries"]["reconnects"]
        peer, _ = self._read_row(session, deadline)
        if peer and (peer.card.meta or {}).get(activity.SWITCH) == "off":
            name = names.quoted(peer.card.name)
            raise UsageError(f"{name} publishes no events; spawn it again without --no-events")
        try:
            self._subscribe(session, deadline)
            self._read_history(deadline)
        except BaseException:
            self.close()
            raise
        if not replay:
            self._keep_only_the_open_run()

    @property
    def agent_id(self) -> str:
        """The id of the agent."""
        return self._id

    @property
    def closed(self) -> bool:
        """Whether no further event will come."""
        return self._closed and not self._events

    def poll(self, timeout: float = 0) -> list[ActivityEvent]:
        """Take the events that have come.

        Args:
            timeout: Seconds to wait for the first event. The default is not to wait.

        Returns:
            The events, oldest first, or an empty list.
        """
        self._wait(monotonic() + check_timeout(timeout))
        return [self._events.popleft() for _ in range(len(self._events))]

    def close(self) -> None:
        """Stop following the agent. Events that have been read already are still given."""
        self._closed = True
        self._woken.set()
        self._taps.close()

    def __iter__(self) -> Iterator[ActivityEvent]:
        while self._wait(math.inf):
            yield self._events.popleft()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Activity of {self._id}{', closed' if self._closed else ''}>"

    def _subscribe(self, session: Session, deadline: float) -> None:
        """Tap the event and payload subjects. A join would have each frame copied to our inbox."""

        def tap(subject: str) -> None:
            queue = _TapQueue(self._arrived, lambda: self._woken.set())
            self._taps.callback(session.post, session.engine.taps.remove, queue)
            session.call("activity()", partial(session.engine.taps.add, subject, queue), deadline)

        try:
            tap(self._subject)
        except PermissionDeniedError as error:
            credential = session.engine.ctx.credential
            owner = names.owner_of(self._id)
            remedy = f"mint one with --provision --allow-subscribe 'events.{owner}.>'"
            if credential and credential.key is None:  # A bearer: its space mints no creds.
                remedy = f"ask for {activity.channel_of(self._id)!r} with `cotal actor grant`"
            raise PermissionDeniedError(
                f"this credential may not read the agent's events; {remedy}",
                operation=error.operation,
                subject=error.subject,
            ) from None
        with contextlib.suppress(PermissionDeniedError):
            tap(self._payload_subject)

    def _keep_only_the_open_run(self) -> None:
        last = self._events[-1] if self._events else None
        open_run = last.run_id if last and last.type != "run_end" else None
        self._events = deque(each for each in self._events if open_run and each.run_id == open_run)

    def _wait(self, deadline: float) -> bool:
        """Wait until there is an event, and say whether there is one."""
        while not self._closed:
            woken = self._woken = Latch()
            try:
                while self._arrived and len(self._events) < activity.KEPT_FRAMES:
                    self._read_arrival(*self._arrived.popleft())
                    self._check_at = max(self._check_at, monotonic() + _CHECK_INTERVAL)
                if not self._arrived and monotonic() >= self._check_at:
                    self._check_at = monotonic() + _CHECK_INTERVAL
                    self._check_silence()
            except EndpointStoppedError:
                self.close()
            except CotalError:
                pass  # The broker is out of reach. The next check tries again.
            if self._events or self._closed or monotonic() >= deadline:
                break
            woken.wait(min(deadline, self._check_at))
        return bool(self._events)

    def _read_arrival(self, subject: str, headers: bytes, body: bytes) -> None:
        try:
            # A payload's envelope is like a post's, and must pass the same checks.
            post = read_message(open_envelope("channel", self._subject, headers, body))
            frame = activity.read_frame(post)
            if subject == self._payload_subject:
                self._reader.read_payloads(frame)
                return
        except (BadMessageError, ValueError) as error:
            if getattr(error, "reason", None) not in ("sender-mismatch", "redirected"):
                self._events.append(ActivityEvent("unreadable", text=f"a bad frame: {error}"))
            return
        if self._reader.skips_frames(frame):
            with contextlib.suppress(CotalError):  # The reader reports a gap that is not filled.
                self._read_history(monotonic() + _READ_TIMEOUT)
        self._events.extend(self._reader.read(frame))

    def _check_silence(self) -> None:
        """Find out whether frames were missed, or the agent has left."""
        deadline = monotonic() + _READ_TIMEOUT
        session = self._sessions.connected(deadline)
        health = self._sessions.health()
        if health["state"] != "connected":
            return
        if (link := (session, health["retries"]["reconnects"])) != self._link:
            if session is not self._link[0]:  # The creds were minted again, or the process forked.
                self._taps.close()
                with contextlib.suppress(PermissionDeniedError):
                    self._subscribe(session, deadline)
            self._read_history(deadline)
            self._link = link
            # The agent may have lost its connection too, and needs time to write its row again.
            self._check_at = monotonic() + session.settings.presence_ttl
            return
        peer, is_fresh = self._read_row(session, deadline)
        # The agent's last frames may have arrived while the roster was being read.
        if is_fresh and (peer is None or peer.status == "offline") and not self._arrived:
            self._events.extend(self._reader.end_open_runs())
            self.close()

    def _read_row(self, session: Session, deadline: float) -> tuple[Presence | None, bool]:
        """The agent's row in the roster as it is now, and whether the roster is fresh."""
        rows, view = session.call("reading presence", session.engine.cache.read_roster, deadline)
        found = (read_presence(row) for row in rows if row["card"]["id"] == self._id)
        return next(found, None), view.fresh

    def _read_history(self, deadline: float) -> None:
        channel = activity.channel_of(self._id)
        timeout = max(0.0, deadline - monotonic())
        with contextlib.suppress(PermissionDeniedError):
            for post in channels.history(
                self._sessions, channel, activity.KEPT_FRAMES, None, timeout, self._id
            ):
                with contextlib.suppress(ValueError):  # The next frame reports a gap.
                    self._events.extend(self._reader.read(activity.read_frame(post)))
