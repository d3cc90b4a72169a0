"""Tells a dead connection from a slow one."""

from __future__ import annotations

from cotal_sync._nats.transport import DialledTransport

#: If this many bytes arrive between two checks, an answer may be queued behind more of them.
BACKLOG = 64 * 1024
_MAX_MISSED_PONGS = 2
#: The most missed pongs that are put down to a transfer hidden in a proxy's buffer.
_MAX_EXCUSES = 6


class Keepalive:
    """Decides before each ping whether the connection still works.

    Only a pong proves that both directions work. But a ping can wait behind a large upload, and
    its pong behind a large download, so a check at which such a transfer has moved does not count
    as a missed pong. Checks are counted and not timed, so that a pause of our own process does not
    count either.

    For example, 1 MB is unsent when a ping is written. At the next checks 700 kB, 400 kB and 400 kB
    are still ahead of the ping. The first two show progress, and the third is a missed pong.
    """

    def __init__(self, transport: DialledTransport) -> None:
        self._transport = transport
        #: Whether the last check found the ping waiting behind a transfer.
        self.congested = False
        self._written = 0
        self._largest_write = 0
        self._received = 0
        self._unanswered_pings = 0
        self._excuses = 0
        # These three describe the oldest ping that is unanswered.
        self._ping_offset = 0
        self._unsent_before_ping = 0
        self._largest_before_ping = 0

    def wrote(self, size: int) -> None:
        self._written += size
        if size > self._largest_write:
            self._largest_write = size

    def answered(self) -> None:
        self._unanswered_pings = 0
        self.congested = False

    def is_alive(self, *, mid_frame: bool) -> bool:
        """``mid_frame`` says that a message has begun to arrive, so that more bytes are due."""
        arrived = self._transport.received - self._received
        self._received += arrived
        if not self._unanswered_pings:
            self._start_ping()
            return True
        downloading = arrived > 0 and mid_frame
        self.congested = self._is_uploading() or downloading or self._may_be_buffered(arrived)
        if not self.congested:
            self._unanswered_pings += 1
        return self._unanswered_pings <= _MAX_MISSED_PONGS

    def _start_ping(self) -> None:
        self._unanswered_pings = 1
        self._excuses = 0
        self._ping_offset = self._written
        self._unsent_before_ping = self._transport.unsent()
        self._largest_before_ping = self._largest_write
        self._largest_write = 0

    def _is_uploading(self) -> bool:
        """Whether fewer bytes are ahead of the ping than at the last check.

        Bytes written after the ping do not count, since a broken proxy can swallow any number.
        """
        earlier = self._unsent_before_ping
        after_ping = self._written - self._ping_offset
        self._unsent_before_ping = max(0, self._transport.unsent() - after_ping)
        return self._unsent_before_ping < earlier

    def _may_be_buffered(self, arrived: int) -> bool:
        """Whether a proxy's buffer may hide a transfer. That excuses only a few missed pongs."""
        hidden_upload = 0 if self._unsent_before_ping else self._largest_before_ping // BACKLOG
        plausible = arrived >= BACKLOG or self._excuses < hidden_upload
        if not plausible or self._excuses >= _MAX_EXCUSES:
            return False
        self._excuses += 1
        return True
