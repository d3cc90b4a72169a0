"""Whether the roster can be believed, and when silence says something about a peer.

A silent peer goes offline only while other peers are being heard. If all of them are silent, the
fault is probably in our own link, so the view goes stale and nobody goes offline. On a link that
only lags, peers are judged as of the entry that the watch has reached.

For example, the TTL is 6 s, and a peer's last heartbeat arrives at 10 s. If other peers' heartbeats
keep arriving until 17 s, that peer is offline. If nothing at all arrives until 30 s, the view is
stale from 16 s, and the peer has until 36 s to be heard again.

A peer can also be missing altogether, since its row expires while the bucket cannot be written. So
``listened`` counts the time for which the bucket has been seen to work, with no break. A running
peer writes at least once in a TTL of such time.

Times are monotonic ms, also in the views, until the roster cache converts them.
"""

from __future__ import annotations

import math

from attrs import frozen

from cotal_sync.types import ViewState


@frozen
class PresenceView:
    """How far the roster can be believed.

    ``state`` is ``current``, ``unpopulated`` or ``stale``. Only the first is ``fresh``.
    """

    state: ViewState
    stale_since: float | None = None

    @property
    def fresh(self) -> bool:
        """Whether the state is ``current``."""
        return self.state == "current"


CURRENT = PresenceView("current")
UNPOPULATED = PresenceView("unpopulated")

# A lag that persists may really be the broker's clock, which can drift or be set. So the estimated
# offset between the clocks may grow by this fraction of the time that passes.
_DRIFT = 0.01
# An empty bucket is checked at most twice a second, so a shorter silence is never a break.
_SHORTEST_BREAK = 750


class Freshness:
    """The record of when presence was last heard, from which the view is judged."""

    def __init__(self, ttl: float, heartbeat: float) -> None:
        self._ttl = ttl
        #: A longer silence than this is a *break*: the broker or our link may have stalled.
        self._usual_silence = max(ttl / 2, heartbeat * 1.25, _SHORTEST_BREAK)
        self._lost_at: float | None = None
        #: Nobody goes offline before this time, since peers may still be returning from a break.
        self._grace_until = -math.inf
        self.connected(0.0)

    def connected(self, now: float) -> None:
        if self._lost_at is not None:
            # Peers may have lost the same broker, and need time to come back.
            self._grace_until = now + self._ttl
        self._lost_at = None
        self.populated = False
        #: Whether the bucket was found empty, in which case silence does not make the view stale.
        self.is_empty = False
        self._connected_at = now
        self._rebind_began = now
        self._last_heard: float | None = None
        self._last_contact = -math.inf
        #: For how long the bucket had been seen to work with no break, at the last contact.
        self.listened = 0.0
        self._lag = 0.0
        #: The least difference seen between our clock on receipt and the broker's on storing.
        self._offset = math.inf

    def disconnected(self, now: float) -> None:
        if self._lost_at is None:
            self._lost_at = min(now, self._heard_or(now) + self._ttl)

    def calibrate(self, now: float, broker_time: float) -> None:
        """Note what the broker's clock read, so that even the first entry's lag can be told."""
        self._offset = min(self._offset, now - broker_time)

    def note_contact(self, now: float) -> None:
        """Record a sign that the bucket works: an entry, or an answer from the bucket's leader."""
        silence = now - self._last_contact
        self.listened = self.listened + silence if silence <= self._usual_silence else 0.0
        self._last_contact = now

    def heard(self, now: float, stored: float | None = None) -> float:
        """Record an entry's arrival, and return ``now`` less the link's lag.

        ``stored`` is when the broker stored the entry, by its own clock. A read passes None.
        """
        silence = now - self._heard_or(self._connected_at)
        if silence > min(self._usual_silence, self._ttl):
            # Heartbeats may have been lost in the break, so give every peer time to send the next.
            self._grace_until = max(self._grace_until, now + min(silence, self._ttl))
        self.note_contact(now)
        self._last_heard = now
        self._lag = 0.0
        self.is_empty = False
        if stored:
            self._offset = min(now - stored, self._offset + abs(silence) * _DRIFT)
            self._lag = now - stored - self._offset
        return now - self._lag

    def found_empty(self) -> None:
        self.populated = True
        self.is_empty = True
        self._last_heard = None

    def view(self, now: float) -> PresenceView:
        if not self.populated:
            return UNPOPULATED
        if self._lost_at is not None:
            return PresenceView("stale", self._lost_at)
        if self._last_heard is None:
            return CURRENT if self.is_empty else PresenceView("stale", self._connected_at)
        expires_at = self._last_heard + self._ttl
        return CURRENT if now < expires_at else PresenceView("stale", expires_at)

    def view_after_failed_read(self, now: float) -> PresenceView:
        return PresenceView("stale", self._heard_or(now)) if self.populated else UNPOPULATED

    def silence(self, now: float) -> float:
        """How long a watch has been silent, if that is over a TTL; else 0."""
        silent = now - self._heard_or(self._rebind_began)
        return silent if silent > self._ttl and not self.is_empty else 0.0

    def claim_rebind(self, now: float) -> bool:
        """Whether a silent watch may be replaced now, which is at most once in a TTL."""
        if now - self._rebind_began < self._ttl:
            return False
        self._rebind_began = now
        return True

    def heard_until(self, now: float) -> float | None:
        """The moment by which peers are judged, or None if nobody may be aged out now."""
        if self._last_heard is None or not self.view(now).fresh:
            return None
        # Our link may stall during a grace period, so only a later entry's arrival ends the period.
        reached = min(now, self._last_heard - self._lag)
        return reached if reached >= self._grace_until else None

    def _heard_or(self, default: float) -> float:
        return default if self._last_heard is None else self._last_heard
