"""An endpoint's own presence row: what it says, and whether its writes are getting through."""

from __future__ import annotations

from attrs import evolve, frozen

from cotal_sync._wire.jsontext import Json, is_number
from cotal_sync._wire.presence import as_offline


@frozen
class OwnPresence:
    """The members of an endpoint's own row that it can change. Times are epoch ms."""

    status_since: int
    status: str = "idle"
    activity: str | None = None
    activity_since: int | None = None
    active_at: float | None = None
    condition: Json | None = None
    attention: str | None = None
    channel_modes: Json | None = None
    #: Whether the application has ever set the status, after which it is never automatic.
    status_chosen: bool = False

    def with_status(self, status: str, now: int) -> OwnPresence:
        if status == self.status:
            return evolve(self, status_chosen=True)
        condition = None if status == "working" else self.condition
        return evolve(
            self, status=status, status_since=now, condition=condition, status_chosen=True
        )

    def as_shown(self, working_since: int | None) -> OwnPresence:
        """The row as peers see it: ``working`` while handlers are busy, unless a status was set."""
        if working_since is None or self.status_chosen:
            return self
        return evolve(self, status="working", status_since=working_since)

    def with_activity(self, activity: str | None, now: int) -> OwnPresence:
        if activity == self.activity:
            return self
        since = None if activity is None else now
        return evolve(self, activity=activity, activity_since=since, status_since=now)

    def with_active_at(self, at: float) -> OwnPresence:
        newer = is_number(at) and (self.active_at is None or at > self.active_at)
        return evolve(self, active_at=at) if newer else self

    def row(self, fixed: Json, now: int, *, offline: bool = False) -> Json:
        """The wire row. ``fixed`` holds the card and the other members that never change."""
        members = fixed | {
            "status": self.status,
            "ts": now,
            "statusSince": self.status_since,
            "activity": self.activity,
            "activitySince": self.activity_since,
            "activeAt": self.active_at,
            "condition": self.condition,
            "attention": self.attention,
            "channelModes": self.channel_modes or None,
        }
        row = {key: value for key, value in members.items() if value is not None}
        return as_offline(row) if offline else row


@frozen
class PresenceWriteFailure:
    """A run of failed presence writes. ``since`` is epoch ms, and ``duration`` is seconds."""

    bucket: str
    since: int
    duration: float
    consecutive_failures: int
    error: str
    stuck: bool


class WriteHealth:
    """The record of one connection's presence writes, from which a failure is reported.

    Times are monotonic ms.
    """

    def __init__(self, bucket: str, ttl: float) -> None:
        self._bucket = bucket
        self._ttl = ttl
        self._started = 0
        self._settled = 0
        self._failure: PresenceWriteFailure | None = None
        self._began = 0.0

    def start(self) -> int:
        """Number a write."""
        self._started += 1
        return self._started

    def succeeded(self, number: int) -> None:
        if self._counts(number):
            self._failure = None

    def failed(self, number: int, error: str, now: float, epoch_ms: int) -> bool:
        """Returns whether this is the failure that makes the writer stuck."""
        if not self._counts(number):
            return False
        if self._failure is None:
            self._began = now
            self._failure = PresenceWriteFailure(self._bucket, epoch_ms, 0, 1, error, stuck=False)
            return False
        before = self._failure
        count = before.consecutive_failures + 1
        stuck = now - self._began >= self._ttl
        self._failure = evolve(before, consecutive_failures=count, error=error, stuck=stuck)
        return stuck and not before.stuck

    def failure(self, now: float) -> PresenceWriteFailure | None:
        return self._failure and evolve(self._failure, duration=(now - self._began) / 1000)

    def _counts(self, number: int) -> bool:
        """Whether a write's result counts, which it does unless a later write has already ended."""
        self._settled = max(self._settled, number)
        return number == self._settled
