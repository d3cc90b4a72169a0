"""Keeps a wanted number of pull requests open on one consumer, over one connection."""

from __future__ import annotations

from collections.abc import Callable

from cotal_sync._transport.connection import Connection
from cotal_sync._transport.frames import Stamp, parse_headers, read_stamp, status_of, status_text
from cotal_sync._transport.jetstream import nothing_listens
from cotal_sync.errors import BrokerError, CotalError, CotalTimeoutError

OnCopy = Callable[[Stamp, str, str, bytes, bytes], None]

_EXPIRES_NS = 30 * 10**9


class Puller:
    """``on_copy`` gets a stamp, subject, reply subject, headers and body.

    After ``on_trouble`` nothing is being pulled, and the owner should check the consumer.
    """

    def __init__(
        self,
        conn: Connection,
        stream: str,
        consumer: str,
        on_copy: OnCopy,
        on_trouble: Callable[[CotalError], None],
        heartbeat: int,
    ) -> None:
        self._conn, self._on_copy, self._on_trouble = conn, on_copy, on_trouble
        self._subject = f"$JS.API.CONSUMER.MSG.NEXT.{stream}.{consumer}"
        self._terms = (
            f',"max_bytes":0,"expires":{_EXPIRES_NS},"idle_heartbeat":{heartbeat * 10**9}}}'
        )
        self._inbox = self._sid = ""
        self._wanted = 0
        #: Copies that the broker has been asked for and has not sent yet.
        self.asked = 0
        self._silent_beats = 0
        conn.refusal_owners[self._subject] = self._fail
        conn.scope.every(heartbeat, self._check_heartbeat)

    def want(self, count: int) -> None:
        """Ask for up to ``count`` more copies. Requests that are open already stay open."""
        self._wanted = count
        # Topping up at half saves requests, and an open one is enough to keep things moving.
        if count > 0 and self.asked <= count // 2:
            if not self._inbox:
                self._listen()
            batch, self.asked = count - self.asked, count
            self._conn.publish(
                self._subject, f'{{"batch":{batch}{self._terms}'.encode(), self._inbox
            )

    def cancel(self) -> None:
        """Withdraw the open requests: the broker drops those whose inbox has no subscriber."""
        if self._inbox:
            self._conn.drain(self._sid)
        self._inbox = ""
        self._wanted = self.asked = 0

    def touch(self) -> None:
        """Count as activity without taking anything: no message fits into one byte."""
        request = b'{"batch":1,"max_bytes":1,"expires":100000000}'
        self._conn.request(self._subject, request)

    def _listen(self) -> None:
        inbox = self._inbox = self._conn.new_inbox()
        self._silent_beats = 0

        def on_frame(subject: str, reply: str, headers: bytes, body: bytes) -> None:
            current = inbox is self._inbox
            if current:
                self._silent_beats = 0
            if stamp := read_stamp(reply):
                if current and self.asked:
                    self.asked -= 1
                    self._wanted -= 1
                self._on_copy(stamp, subject, reply, headers, body)
            elif current:
                self._on_status(headers)

        self._sid = self._conn.subscribe(inbox, on_frame, self._fail)

    def _on_status(self, headers: bytes) -> None:
        status = status_of(headers)
        if status == 408:
            unfilled = parse_headers(headers).get("Nats-Pending-Messages", "")
            self.asked = max(0, self.asked - int(unfilled)) if unfilled.isdecimal() else 0
            self.want(self._wanted)
        elif status == 503:
            self._fail(nothing_listens(self._subject))
        elif status not in (0, 100):
            self._fail(BrokerError(f"the pull on {self._subject} ended: {status_text(headers)!r}"))

    def _check_heartbeat(self) -> None:
        self._silent_beats = self._silent_beats + 1 if self.asked else 0
        if self._silent_beats > 2:
            self._fail(CotalTimeoutError(f"the pull on {self._subject} missed two heartbeats"))

    def _fail(self, error: CotalError) -> None:
        self.cancel()
        self._on_trouble(error)
