"""Tells a dead link from a slow one."""

from __future__ import annotations

from cotal_sync._nats.transport import DialledTransport

#: So many bytes between two looks may be a queue that an answer is waiting in.
BACKLOG = 64 * 1024
_MAX_SILENT_PINGS = 2
_MAX_DOUBTS = 6


class Keepalive:
    """The judge of whether a link works, which is asked before each ping.

    Only a pong proves that both directions do. A ping is not held against the link while it, or
    its pong, is seen to be waiting behind bytes that move. Pings are counted and not timed, so
    that a pause of our own process is not held against it either.
    """

    def __init__(self, transport: DialledTransport) -> None:
        self._transport = transport
        #: Whether the last look found the ping waiting behind a transfer.
        self.congested = False
        self._written = 0
        self._largest_write = 0
        self._received = 0
        self._silent_pings = 0
        self._doubts = 0
        # These three describe the oldest ping that is unanswered.
        self._ping_offset = 0
        self._unsent_before_ping = 0
        self._largest_before_ping = 0

    def wrote(self, size: int) -> None:
        self._written += size
        if size > self._largest_write:
            self._largest_write = size

    def answered(self) -> None:
        self._silent_pings = 0
        self.congested = False

    def is_alive(self, *, mid_frame: bool) -> bool:
        """``received`` counts every byte so far, and ``mid_frame`` says that more are due."""
        received = self._transport.received
        arrived = received - self._received
        self._received = received
        if not self._silent_pings:
            self._start_ping()
            return True
        downloading = arrived > 0 and mid_frame
        self.congested = self._is_uploading() or downloading or self._is_in_doubt(arrived)
        if not self.congested:
            self._silent_pings += 1
        return self._silent_pings <= _MAX_SILENT_PINGS

    def _start_ping(self) -> None:
        self._silent_pings = 1
        self._doubts = 0
        self._ping_offset = self._written
        self._unsent_before_ping = self._transport.unsent()
        self._largest_before_ping = self._largest_write
        self._largest_write = 0

    def _is_uploading(self) -> bool:
        """Bytes written after the ping do not count: a broken proxy can swallow any number."""
        earlier = self._unsent_before_ping
        after_ping = self._written - self._ping_offset
        self._unsent_before_ping = max(0, self._transport.unsent() - after_ping)
        return self._unsent_before_ping < earlier

    def _is_in_doubt(self, arrived: int) -> bool:
        """Whether a proxy's buffer may hide a transfer. That excuses only so many pings."""
        hidden_upload = 0 if self._unsent_before_ping else self._largest_before_ping // BACKLOG
        plausible = arrived >= BACKLOG or self._doubts < hidden_upload
        if not plausible or self._doubts >= _MAX_DOUBTS:
            return False
        self._doubts += 1
        return True
