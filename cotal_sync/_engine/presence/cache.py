"""An endpoint's copy of the roster, which the watch or the reader fills, and its events."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from time import monotonic

from cotal_sync._engine.context import Context
from cotal_sync._engine.ports import now_ms
from cotal_sync._nats.scope import Condition, Timer
from cotal_sync._rules.freshness import CURRENT, UNPOPULATED, Freshness, PresenceView
from cotal_sync._rules.roster import Change, RosterState
from cotal_sync._wire import jsontext
from cotal_sync._wire.jsontext import Json
from cotal_sync._wire.names import quoted
from cotal_sync._wire.presence import MAINTENANCE_KEY, bad_field
from cotal_sync.errors import BadMessageError

Listing = tuple[list[Json], PresenceView]

# A roster event lists every peer, so a large roster gathers its changes for longer. Otherwise
# the events would come faster than they can be converted, and hold up every other kind.
_GATHER_PER_ROW = 50e-6


def steady_ms() -> float:
    return monotonic() * 1000


def _in_epoch_time(view: PresenceView) -> PresenceView:
    if view.stale_since is None:
        return view
    return PresenceView(view.state, round(now_ms() - (steady_ms() - view.stale_since)))


class RosterCache:
    """An endpoint's copy of the roster, and how fresh it is."""

    def __init__(self, ctx: Context) -> None:
        self._ctx = ctx
        ttl = ctx.settings.presence_ttl * 1000
        self.roster = RosterState(ttl)
        self.freshness = Freshness(ttl, ctx.settings.heartbeat_interval * 1000)
        self.watching = ctx.features.watch_presence and not ctx.settings.read_once
        #: Fires when a row or the view changes, but not for a plain heartbeat.
        self.changed = Condition()
        #: Called with each row that has changed, in order.
        self.on_change: Callable[[Json], None] = lambda _: None
        #: When the bucket that we first saw was created.
        self.first_bucket: str | None = None
        self.ever_populated = False
        self._view_state = UNPOPULATED.state
        self._roster_event = Timer(ctx.scope, lambda: ctx.host.emit("roster", self.listing()))

    def view(self) -> PresenceView:
        if not self._ctx.features.watch_presence:
            return CURRENT
        return _in_epoch_time(self.freshness.view(steady_ms()))

    def listing(self) -> Listing:
        return list(self.roster.rows.values()), self.view()

    def last_known(self) -> Listing:
        """The roster after a read has failed. Its view is never fresh."""
        view = _in_epoch_time(self.freshness.view_after_failed_read(steady_ms()))
        return list(self.roster.rows.values()), view

    @property
    def following(self) -> bool:
        """Whether a watch has delivered its snapshot on this connection."""
        return self.watching and self.freshness.populated

    async def snapshot(self, timeout: float = math.inf) -> bool:
        """Wait for the newest connection's snapshot."""
        return not self.watching or await self.changed.wait_for(
            lambda: self.freshness.populated, timeout
        )

    def decode(self, key: str, value: bytes) -> Json | None:
        """The row in an entry of the bucket, or None if the entry holds no valid row."""
        if key == MAINTENANCE_KEY:
            return None
        try:
            row: Json = jsontext.load(value)
        except BadMessageError:
            return None
        if field := bad_field(key, row):
            self._ctx.counts["presence_rows"] += 1
            message = f"ignored the presence row of {quoted(key)}: its {field} is not valid"
            self._ctx.warning(BadMessageError(message, reason="malformed-record"))
            return None
        return row

    def announce(self, changes: Iterable[Change]) -> None:
        for change in changes:
            self.on_change(change.row)
            if change.type:
                self._ctx.host.emit("presence", change)
            self.changed.notify_all()
            if self._ctx.host.listens("roster"):
                self._roster_event.after(len(self.roster.rows) * _GATHER_PER_ROW)

    def announce_view(self, now: float) -> None:
        view = self.freshness.view(now)
        if view.state != self._view_state:
            self._view_state = view.state
            self.ever_populated = self.ever_populated or self.freshness.populated
            self._ctx.host.emit("presence-view", _in_epoch_time(view))
            self.changed.notify_all()
