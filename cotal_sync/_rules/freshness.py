"""Whether the roster can be believed, and when silence says something about a peer.

Silence from one peer counts against it only while others are being heard. Silence from all
of them says that our own link is at fault: the view turns stale and nobody goes offline.
Times are epoch ms.
"""

from __future__ import annotations

import math

from attrs import frozen


@frozen
class PresenceView:
    """``state`` is ``current``, ``unpopulated`` or ``stale``. Only the first is ``fresh``."""

    state: str
    stale_since: float | None = None

    @property
    def fresh(self) -> bool:
        return self.state == "current"


CURRENT = PresenceView("current")
UNPOPULATED = PresenceView("unpopulated")


class Freshness:
    def __init__(self, ttl: float) -> None:
        self._ttl = ttl
        self.populated = False
        #: The bucket was empty, so silence is all that can be expected.
        self.holding = False
        self._last = 0.0
        self._lost_at: float | None = None
        self._spare_until = 0.0
        self._rebind_began = -math.inf

    def connected(self, now: float) -> None:
        if self._lost_at is not None:
            # Peers may have lost the same broker, and need time to come back.
            self._spare_until = now + self._ttl
        self.populated = self.holding = False
        self._lost_at, self._last, self._rebind_began = None, 0.0, now

    def disconnected(self, now: float) -> None:
        if self._lost_at is None:
            self._lost_at = min(now, self._last + self._ttl) if self._last else now

    def heard(self, now: float) -> None:
        silence = now - self._last
        if self._last and silence > self._ttl / 2:
            # What was held up is still arriving, so nobody is judged by the first of it.
            self._spare_until = now + (self._ttl if silence > self._ttl else self._ttl / 4)
        self._last, self.holding = now, False

    def hold_empty(self) -> None:
        self.populated = self.holding = True
        self._last = 0.0

    def view(self, now: float) -> PresenceView:
        if not self.populated:
            return UNPOPULATED
        if self._lost_at is not None:
            return PresenceView("stale", self._lost_at)
        if self.holding or now < self._last + self._ttl:
            return CURRENT
        return PresenceView("stale", self._last + self._ttl)

    def doubtful_view(self, now: float) -> PresenceView:
        return PresenceView("stale", self._last or now) if self.populated else UNPOPULATED

    def silence(self, now: float) -> float:
        """How long a watch has been silent, if that is over a TTL; else 0."""
        silent = now - (self._last or self._rebind_began)
        return silent if silent > self._ttl and not self.holding else 0.0

    def claim_rebind(self, now: float) -> bool:
        """Whether a rebind may begin now, which is at most once in a TTL."""
        if now - self._rebind_began < self._ttl:
            return False
        self._rebind_began = now
        return True

    def heard_until(self, now: float) -> float | None:
        """The moment by which peers are judged, or None if nobody may be aged out now."""
        if now < self._spare_until or not self.view(now).fresh:
            return None
        return now if self.holding else min(now, self._last)
