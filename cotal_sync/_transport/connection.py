"""One connection's subscriptions, requests and refusals. All of them end when it does."""

from __future__ import annotations

import asyncio
import itertools
import os
import re
import uuid
from collections import deque
from collections.abc import Callable
from typing import NamedTuple, cast

from cotal_sync._transport.client import Socket
from cotal_sync._transport.frames import FrameReader, OnMessage
from cotal_sync._transport.scope import Alarm, Scope, quiet, within
from cotal_sync.errors import (
    CotalError,
    CotalTimeoutError,
    NotConnectedError,
    PermissionDeniedError,
)

REQUEST_TIMEOUT = 5.0
_PING_INTERVAL = 5.0
_MAX_SILENT_PINGS = 2
_BACKLOG = 64 * 1024
_BACKLOG_WAIT = 10.0
# Few enough that the broker works on one batch while we build the next.
_FRAMES_A_WRITE = 64
_REFUSAL = re.compile(r'Permissions Violation for (Publish|Subscription) to "([^"]*)"', re.I)


class Reply(NamedTuple):
    headers: bytes
    body: bytes


OnReply = Callable[[Reply | CotalError], None]
OnRefusal = Callable[[PermissionDeniedError], None]


class Connection:
    def __init__(
        self, socket: Socket, inbox_prefix: str, report: Callable[[BaseException], None]
    ) -> None:
        self.socket = socket
        self.info = socket.info
        self.max_payload: int = self.info.get("max_payload", 1 << 20)
        self.scope = Scope(report)
        #: Why the connection ended, once it has.
        self.closed: str | None = None
        #: Who hears that a publish with no request behind it was refused, by subject.
        self.refusal_owners: dict[str, OnRefusal] = {}
        self._inbox = f"{inbox_prefix}.{os.urandom(8).hex()}"
        self._numbers = itertools.count(1)
        self._frames = FrameReader(self._on_line, report)
        self._subscriptions: dict[str, tuple[str, OnRefusal | None]] = {}
        self._requests: dict[str, tuple[str, OnReply]] = {}
        self._pongs: deque[asyncio.Future[None]] = deque()
        self._on_close: list[Callable[[], object]] = []
        self._silent_pings = self._received = 0
        self._unwritten: list[bytes] = []
        self._corked = False
        self._call_soon = asyncio.get_running_loop().call_soon
        socket.attach(self._on_bytes, self.close)
        self.subscribe(f"{self._inbox}.r.*", self._on_reply)
        self.scope.every(_PING_INTERVAL, self._check_alive)

    def new_inbox(self) -> str:
        return f"{self._inbox}.{next(self._numbers)}"

    def on_close(self, callback: Callable[[], object]) -> None:
        self.check_open()
        self._on_close.append(callback)

    def check_open(self) -> None:
        if self.closed:
            raise self._lost()

    def publish(
        self, subject: str, body: bytes = b"", reply: str = "", headers: bytes = b""
    ) -> None:
        """Subjects are not checked here. On a closed connection this does nothing."""
        route = f"{subject} {reply}" if reply else subject
        if headers:
            line = f"HPUB {route} {len(headers)} {len(headers) + len(body)}\r\n"
        else:
            line = f"PUB {route} {len(body)}\r\n"
        self._write(b"".join((line.encode("latin-1"), headers, body, b"\r\n")))

    def subscribe(
        self,
        subject: str,
        on_message: OnMessage,
        on_refusal: OnRefusal | None = None,
        queue: str = "",
    ) -> str:
        sid = str(next(self._numbers))
        self._frames.routes[sid] = on_message
        self._subscriptions[sid] = subject, on_refusal
        self._write(" ".join(filter(None, ("SUB", subject, queue, sid))).encode() + b"\r\n")
        return sid

    async def subscribe_confirmed(
        self, subject: str, on_message: OnMessage, on_late_refusal: OnRefusal, queue: str = ""
    ) -> str:
        """Return only once the broker has accepted the subscription."""
        refusals: list[PermissionDeniedError] = []
        sid = self.subscribe(subject, on_message, refusals.append, queue)
        try:
            await self.flush()
            if refusals:
                raise refusals[0]
        except BaseException:
            self.unsubscribe(sid)
            raise
        self._subscriptions[sid] = subject, on_late_refusal
        return sid

    def unsubscribe(self, sid: str) -> None:
        self._frames.routes.pop(sid, None)
        if self._subscriptions.pop(sid, None):
            self._write(f"UNSUB {sid}\r\n".encode())

    def drain(self, sid: str) -> asyncio.Future[None]:
        """Unsubscribe, but still receive what is already on its way."""
        if self._subscriptions.pop(sid, None):
            self._write(f"UNSUB {sid}\r\n".encode())
        drained = self.flush()
        drained.add_done_callback(lambda _: self._frames.routes.pop(sid, None))
        return drained

    def flush(self) -> asyncio.Future[None]:
        """Done once the broker has read everything written so far."""
        pong: asyncio.Future[None] = quiet(asyncio.get_running_loop().create_future())
        if self.closed:
            pong.set_exception(self._lost())
        else:
            self._pongs.append(pong)
            self._write(b"PING\r\n")
        return pong

    def send(self, subject: str, body: bytes, headers: bytes, on_reply: OnReply) -> str:
        """A request with no timer. ``on_reply`` is called once, unless ``forget`` comes first."""
        reply = f"{self._inbox}.r.{next(self._numbers)}"
        self._requests[reply] = subject, on_reply
        self.publish(subject, body, reply, headers)
        return reply

    def expect(self, reply: str, subject: str, on_failure: Callable[[CotalError], None]) -> None:
        """Hear of a refusal or a lost connection, for a request with its own reply inbox."""
        self._requests[reply] = subject, cast(OnReply, on_failure)

    def forget(self, reply: str) -> None:
        self._requests.pop(reply, None)

    def request(
        self,
        subject: str,
        body: bytes = b"",
        timeout: float = REQUEST_TIMEOUT,
        *,
        reply_beneath: bool = False,
    ) -> asyncio.Future[Reply]:
        """With ``reply_beneath``, the reply comes to ``<subject>.reply.<UUID>``."""
        self.check_open()
        answer: asyncio.Future[Reply] = quiet(asyncio.get_running_loop().create_future())

        def settle(outcome: Reply | CotalError) -> None:
            if answer.done():
                return
            if isinstance(outcome, CotalError):
                answer.set_exception(outcome)
            else:
                answer.set_result(outcome)

        def clean_up(_: object) -> None:
            alarm.cancel()
            self.forget(reply)
            self.unsubscribe(sid)

        if reply_beneath:
            reply = f"{subject}.reply.{uuid.uuid4()}"
            sid = self.subscribe(reply, self._on_reply, settle)
            self._requests[reply] = subject, settle
            self.publish(subject, body, reply)
        else:
            sid, reply = "", self.send(subject, body, b"", settle)
        late = f"no answer on {subject} within {timeout:.3g} s"
        alarm = self._give_up_after(timeout, lambda: settle(CotalTimeoutError(late)))
        answer.add_done_callback(clean_up)
        return answer

    def close(self, reason: str = "the connection was closed") -> None:
        if self.closed:
            return
        self._write_out()
        self.closed = reason
        self._frames.routes.clear()
        self.socket.abort()
        self.scope.close()
        for callback in self._on_close:
            callback()
        requests, self._requests = self._requests, {}
        for _, on_reply in requests.values():
            on_reply(self._lost())
        for pong in self._pongs:
            if not pong.done():
                pong.set_exception(self._lost())

    def _give_up_after(self, timeout: float, give_up: Callable[[], None]) -> Alarm:
        """A reply may be queued behind a large snapshot, so any such backlog is read first."""
        received = self._received

        def ring() -> None:
            if self._received - received < _BACKLOG:
                give_up()
            else:
                # The pong ends the backlog, but never comes if the link works only inwards.
                drained = self.scope.task(within(_BACKLOG_WAIT, self.flush(), "the backlog"))
                drained.add_done_callback(lambda _: give_up())

        alarm = Alarm(self.scope, ring)
        alarm.after(timeout)
        return alarm

    def _lost(self) -> NotConnectedError:
        return NotConnectedError(f"lost the broker at {self.socket.server.url}: {self.closed}")

    def _write(self, frame: bytes) -> None:
        # A lone frame leaves at once. Whatever follows in this turn of the loop shares one write.
        self._unwritten.append(frame)
        if not self._corked:
            self._write_out()
            self._corked = True
            self._call_soon(self._uncork)
        elif len(self._unwritten) >= _FRAMES_A_WRITE:
            self._write_out()

    def _uncork(self) -> None:
        self._corked = False
        self._write_out()

    def _write_out(self) -> None:
        if self._unwritten:
            frames, self._unwritten = self._unwritten, []
            if not self.closed:
                self.socket.write(b"".join(frames))

    def _on_bytes(self, data: bytes) -> None:
        self._silent_pings = 0
        self._received += len(data)
        self._corked = True
        try:
            self._frames.feed(data)
        except (ValueError, IndexError):
            self.close("it sent something that is not the NATS protocol")
        finally:
            self._uncork()

    def _on_reply(self, subject: str, reply: str, headers: bytes, body: bytes) -> None:
        if request := self._requests.pop(subject, None):
            request[1](Reply(headers, body))

    def _on_line(self, line: str) -> None:
        if self.closed:
            return
        if line == "PONG":
            if self._pongs and not (pong := self._pongs.popleft()).done():
                pong.set_result(None)
        elif not line.startswith("-ERR"):
            self.socket.pass_on(line.encode("latin-1") + b"\r\n")
        elif refusal := _REFUSAL.search(line):
            self._on_refusal(refusal[1].lower() == "publish", refusal[2])
        else:
            self.close(f"it said {line[5:200].strip(chr(39))!r}")

    def _on_refusal(self, publishing: bool, subject: str) -> None:
        error = denied("publish" if publishing else "subscribe", subject)
        owner = self._publisher_of(subject) if publishing else self._subscriber_of(subject)
        (owner or self.scope.report)(error)

    def _publisher_of(self, subject: str) -> OnRefusal | None:
        # A refusal names no reply subject, but refusals come in the order of the publishes.
        for reply, (requested, on_reply) in self._requests.items():
            if requested == subject:
                del self._requests[reply]
                return on_reply
        return self.refusal_owners.get(subject)

    def _subscriber_of(self, subject: str) -> OnRefusal | None:
        for sid, (subscribed, on_refusal) in self._subscriptions.items():
            if subscribed == subject:
                self.unsubscribe(sid)
                return on_refusal
        return None

    def _check_alive(self) -> None:
        # Pings are counted, not timed, so that a pause of our own process is not held against it.
        self._silent_pings += 1
        if self._silent_pings > _MAX_SILENT_PINGS:
            self.close("it stopped answering pings")
        else:
            self.flush()


def denied(operation: str, subject: str) -> PermissionDeniedError:
    return PermissionDeniedError(
        f"this credential may not {operation} to {subject!r}; have one minted that grants it "
        "(an old issuer may need upgrading first), since reconnecting will not help",
        operation=operation,
        subject=subject,
    )
