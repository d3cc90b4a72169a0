"""One connection to a broker: its frames, subscriptions, requests and refusals."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import os
import random
import re
import uuid
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any, cast

from msgspec import Struct

from cotal_sync._nats.client import Callbacks, Server, Socket
from cotal_sync._nats.frames import OnMessage
from cotal_sync._nats.keepalive import BACKLOG, Keepalive
from cotal_sync._nats.scope import Scope, Timer, new_future, settle, with_timeout
from cotal_sync._nats.subjects import denied
from cotal_sync._runtime.bursts import burst_of
from cotal_sync.errors import (
    BrokerError,
    CotalError,
    CotalTimeoutError,
    NotConnectedError,
    PermissionDeniedError,
)

REQUEST_TIMEOUT = 5.0
_PING_INTERVAL = 5.0
_BACKLOG_WAIT = 10.0
# A long burst is written in parts of this many frames, so that the broker can work on one part
# while we build the next.
_FRAMES_A_WRITE = 64
_REFUSAL = re.compile(r'Permissions Violation for (Publish|Subscription) to "([^"]*)"', re.I)
_REPLY_REFUSAL = re.compile(r'Permissions Violation for Publish with Reply of "([^"]*)"', re.I)
# The refusals of a subscription that name no subject. The connection survives them.
_UNNAMED_REFUSAL = re.compile(r"maximum subscriptions exceeded|invalid subject", re.I)
_NODE_ADDRESS = re.compile(r"(?:[\w.-]+|\[[0-9a-fA-F:.]+\]):[0-9]{1,5}", re.ASCII)


class Response(Struct, frozen=True, gc=False):
    """The answer to a request."""

    headers: bytes
    body: bytes


OnResponse = Callable[[Response | CotalError], None]
OnRefusal = Callable[[PermissionDeniedError], None]


class Connection:
    """One connection to a broker. Its subscriptions and requests all end when it does."""

    def __init__(
        self, socket: Socket, inbox_prefix: str, report: Callable[[BaseException], None]
    ) -> None:
        self.socket = socket
        #: What the broker has said of itself, in its greeting and since.
        self.info: dict[str, Any] = {}
        self.max_payload = 1 << 20
        #: The nodes that the broker has announced, with those that it names now first.
        self.nodes: list[Server] = []
        #: Whether the broker has said that it is about to shut down.
        self.lame_duck = False
        self.on_lame_duck: Callable[[], object] = lambda: None
        #: Called when the broker says that a node has joined or left its cluster.
        self.on_cluster_change: Callable[[], object] = lambda: None
        self.scope = Scope(report)
        #: Why the connection ended, once it has.
        self.closed: str | None = None
        #: Whether the broker ended it with an error.
        self.dismissed = False
        #: What the broker keeps refusing on this connection, by subject, for the health report.
        self.problems: dict[str, CotalError] = {}
        #: Pulls that were given up, and that may still bring messages until they expire.
        self.expiring_pulls: set[asyncio.Future[None]] = set()
        #: By subject, the callback for a refused publish that was not a request.
        self.refusal_owners: dict[str, OnRefusal] = {}
        self._inbox = f"{inbox_prefix}.{os.urandom(8).hex()}"
        self._numbers = itertools.count(1)
        self._routes: dict[int, OnMessage] = {}
        self._subscriptions: dict[str, tuple[str, OnRefusal | None]] = {}
        self._requests: dict[str, tuple[str, OnResponse]] = {}
        #: For each ping that awaits its pong: a future, and the subscription written just before.
        self._pongs: deque[tuple[asyncio.Future[None], str]] = deque()
        #: The id of the subscription that has been written since the last ping, if any.
        self._unconfirmed = ""
        self._on_close: list[Callable[[], object]] = []
        self._keepalive = Keepalive(socket.transport)
        self._unwritten: list[bytes] = []
        self._after_burst = burst_of().defer
        self._on_info(socket.transport.info)
        self._has_later_info = False
        socket.client.attach(
            Callbacks(
                routes=self._routes,
                report=report,
                on_ping=lambda: self._write(b"PONG\r\n"),
                on_pong=self._on_pong,
                on_info=self._on_info,
                on_error=self._on_error,
                on_lost=self.close,
            )
        )
        self.subscribe(f"{self._inbox}.r.*", self._on_reply)
        self._unconfirmed = ""  # No limit refuses a first subscription, so it needs no ping.
        self.scope.every(_PING_INTERVAL, self._check_alive)

    @property
    def congested(self) -> bool:
        """Whether pings are waiting behind a long transfer, and so is everything else."""
        return self._keepalive.congested

    async def learn_limits(self) -> None:
        """Wait for the account's own limits, which the broker sends just after the login."""
        await asyncio.sleep(0)  # The read loop now parses what came together with the login's pong.
        if not self._has_later_info:
            await self.flush()

    async def outlast_pulls(self) -> None:
        """Wait until no pull that was given up can bring another message."""
        if self.expiring_pulls:
            await asyncio.wait(self.expiring_pulls)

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
        """Queue a message. The subject is not checked, and a closed connection ignores the call."""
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
        self._routes[int(sid)] = on_message
        self._subscriptions[sid] = subject, on_refusal
        if self._unconfirmed:
            # Some refusals name no subject. With a ping between two subscriptions, a refusal's
            # place among the pongs shows which subscription it is for.
            self.flush()
        self._unconfirmed = sid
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
        self._routes.pop(int(sid or 0), None)
        if self._subscriptions.pop(sid, None):
            self._write(f"UNSUB {sid}\r\n".encode())

    def drain(self, sid: str) -> asyncio.Future[None]:
        """Unsubscribe, but still receive what is already on its way."""
        if self._subscriptions.pop(sid, None):
            self._write(f"UNSUB {sid}\r\n".encode())
        drained = self.flush()
        drained.add_done_callback(lambda _: self._routes.pop(int(sid or 0), None))
        return drained

    def flush(self) -> asyncio.Future[None]:
        """A future that is done once the broker has read everything written so far."""
        pong = new_future()
        if self.closed:
            settle(pong, self._lost())
        else:
            self._pongs.append((pong, self._unconfirmed))
            self._unconfirmed = ""
            self._write(b"PING\r\n")
        return pong

    async def answers_within(self, timeout: float, *requests: asyncio.Future[Any]) -> bool:
        """Whether any request is answered within the timeout, allowing for a slow link.

        An answer that the broker has sent arrives before the pong of any later ping. So after the
        timeout, the wait goes on until such a pong.
        """
        first = asyncio.FIRST_COMPLETED
        answered, _ = await asyncio.wait(requests, timeout=timeout, return_when=first)
        if not answered:
            await asyncio.wait([*requests, self.flush()], return_when=first)
        return any(request.done() for request in requests)

    def send(self, subject: str, body: bytes, headers: bytes, on_reply: OnResponse) -> str:
        """A request with no timer. ``on_reply`` is called once, unless ``forget`` comes first."""
        reply = f"{self._inbox}.r.{next(self._numbers)}"
        self._requests[reply] = subject, on_reply
        self.publish(subject, body, reply, headers)
        return reply

    def expect(self, reply: str, subject: str, on_failure: Callable[[CotalError], None]) -> None:
        """Call ``on_failure`` if a request with its own reply inbox is refused, or cut off."""
        self._requests[reply] = subject, cast(OnResponse, on_failure)

    def forget(self, reply: str) -> None:
        self._requests.pop(reply, None)

    def request(
        self,
        subject: str,
        body: bytes = b"",
        timeout: float = REQUEST_TIMEOUT,
        *,
        reply_beneath: bool = False,
        headers: bytes = b"",
    ) -> asyncio.Future[Response]:
        """Send a request. With ``reply_beneath``, its reply goes to ``<subject>.reply.<UUID>``."""
        self.check_open()
        answer = new_future()
        on_reply = partial(settle, answer)

        def clean_up(_: object) -> None:
            timer.cancel()
            self.forget(reply)
            self.unsubscribe(sid)

        if reply_beneath:
            reply = f"{subject}.reply.{uuid.uuid4()}"
            sid = self.subscribe(reply, self._on_reply, on_reply)
            self._requests[reply] = subject, on_reply
            self.publish(subject, body, reply, headers)
        else:
            sid = ""
            reply = self.send(subject, body, headers, on_reply)
        late = f"no answer on {subject} within {timeout:.3g} s"
        timer = self._give_up_after(timeout, lambda: on_reply(CotalTimeoutError(late)))
        answer.add_done_callback(clean_up)
        return answer

    def close(self, reason: str = "the connection was closed") -> None:
        if self.closed:
            return
        self._write_out()
        self.closed = reason
        self._routes.clear()
        self.socket.abort()
        self.scope.close()
        for callback in self._on_close:
            callback()
        requests = self._requests
        self._requests = {}
        for _, on_reply in requests.values():
            on_reply(self._lost())
        for pull in self.expiring_pulls:
            pull.cancel()
        for pong, _ in self._pongs:
            settle(pong, self._lost())

    def _give_up_after(self, timeout: float, give_up: Callable[[], None]) -> Timer:
        """Call ``give_up`` after a timeout.

        If much has arrived meanwhile, the reply may be queued behind a large snapshot. The rest of
        that backlog is then read first.
        """
        transport = self.socket.transport
        received = transport.received

        def callback() -> None:
            if transport.received - received < BACKLOG:
                give_up()
            else:
                # The pong marks the backlog's end. It never comes if only incoming traffic works.
                drained = self.scope.task(with_timeout(_BACKLOG_WAIT, self.flush(), "the backlog"))
                drained.add_done_callback(lambda _: give_up())

        timer = Timer(self.scope, callback)
        timer.after(timeout)
        return timer

    def _lost(self) -> NotConnectedError:
        return NotConnectedError(f"lost the broker at {self.socket.server.url}: {self.closed}")

    def _write(self, frame: bytes) -> None:
        # The frames of one burst share a write.
        if not self._unwritten:
            self._after_burst(self._write_out)
        self._unwritten.append(frame)
        if len(self._unwritten) >= _FRAMES_A_WRITE:
            self._write_out()

    def _write_out(self) -> None:
        if self._unwritten:
            frames = self._unwritten
            self._unwritten = []
            if not self.closed:
                data = b"".join(frames)
                self._keepalive.wrote(len(data))
                self.socket.transport.write(data)

    def _on_reply(self, subject: str, reply: str, headers: bytes, body: bytes) -> None:
        if request := self._requests.pop(subject, None):
            request[1](Response(headers, body))

    def _on_pong(self) -> None:
        self._keepalive.answered()
        if self._pongs:
            pong, _ = self._pongs.popleft()
            settle(pong, None)

    def _on_info(self, info: dict[str, Any]) -> None:
        if self.closed:
            return
        self._has_later_info = True
        if set(info.get("connect_urls") or ()) != set(self.info.get("connect_urls") or ()):
            self.on_cluster_change()
        self.info.update(info)
        if type(limit := info.get("max_payload")) is int and limit > 0:
            self.max_payload = limit
        nodes = []
        for address in info.get("connect_urls") or ():
            if _NODE_ADDRESS.fullmatch(str(address)):
                with contextlib.suppress(ValueError):
                    nodes.append(self.socket.server.neighbour(address))
        random.shuffle(nodes)
        self.nodes = list(dict.fromkeys(nodes + self.nodes))
        if info.get("ldm") and not self.lame_duck:
            self.lame_duck = True
            self.on_lame_duck()

    def _on_error(self, text: str) -> None:
        if self.closed:
            return
        if refusal := _REFUSAL.search(text):
            self._on_refusal(refusal[2], publishing=refusal[1].lower() == "publish")
        elif refusal := _REPLY_REFUSAL.search(text):
            request = self._requests.pop(refusal[1], None)
            (request[1] if request else self.scope.report)(denied("publish", refusal[1]))
        elif _UNNAMED_REFUSAL.match(text):
            self._on_unnamed_refusal(text)
        elif text.lower() == "invalid publish subject":
            self.scope.report(BrokerError(f"the broker dropped a message: {text!r}"))
        else:
            self.dismissed = True
            self.close(f"it said {text[:200]!r}")

    def _on_unnamed_refusal(self, text: str) -> None:
        sid = self._pongs[0][1] if self._pongs else self._unconfirmed
        if not sid:
            self.scope.report(BrokerError(f"the broker said {text[:200]!r}"))
        if sid not in self._subscriptions:
            return
        subject, on_refusal = self._subscriptions[sid]
        self.unsubscribe(sid)
        error = PermissionDeniedError(
            f"the broker refused a subscription to {subject!r} ({text[:200]!r}); check its "
            "max_subscriptions and the account's limit, or join fewer channels",
            operation="subscribe",
            subject=subject,
        )
        (on_refusal or self.scope.report)(error)

    def _on_refusal(self, subject: str, *, publishing: bool) -> None:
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
        self._write_out()
        if self._keepalive.is_alive(mid_frame=self.socket.client.mid_frame):
            self.flush()
        else:
            self.close("it stopped answering pings")
