"""Keeps pull requests open on a durable consumer, bounded in messages and in bytes."""

from __future__ import annotations

import asyncio
import json
import re
from collections.abc import Callable
from functools import partial
from time import monotonic

from cotal_sync._nats import subjects
from cotal_sync._nats.connection import Connection
from cotal_sync._nats.frames import Metadata, parse_headers, read_metadata, status_of, status_text
from cotal_sync._nats.jetstream import nothing_listens
from cotal_sync._nats.scope import Timer
from cotal_sync.errors import BrokerError, CotalError, CotalTimeoutError

OnDelivery = Callable[[Metadata, str, str, bytes, bytes], None]

_EXPIRES_NS = 30 * 10**9
_BRIEF_EXPIRES_NS = 250 * 10**6
# Brief requests are renewed for this many seconds after a message. Then one long request waits.
_BUSY_FOR = 2.0
_LONGEST_EXPIRY_WAIT = 1.0

_HELD_BYTES = 32 * 1024 * 1024
_MOST_PULL_BYTES = 8 * 1024 * 1024
# A request's size counts each message's two subjects, which ``max_payload`` does not.
_SUBJECT_ROOM = 16 * 1024
# A broker cuts off a client that it cannot write to within ten seconds. So a request's limit in
# bytes grows only while its messages arrive within this many seconds.
_PULL_TIME = 1.0

_LIMIT = re.compile(r"Exceeded MaxRequest(Batch|Expires|MaxBytes) of (\d+)")
_TRANSIENT_STATUSES = ("Consumer Deleted", "Leadership Change", "Server Shutdown")
_LASTING_REFUSALS = 3
_LONGEST_PAUSE = 5.0


class _ReplyInbox:
    """The subscription on which the broker answers a series of pull requests."""

    def __init__(self, subject: str) -> None:
        self.subject = subject
        self.sid = ""
        #: None, except while the inbox's requests are left to expire. It is done when they have.
        self.expiry: asyncio.Future[None] | None = None
        #: How many messages those requests may still bring, and the ones that they have brought.
        self.owed = 0
        self.held: list[tuple[Metadata, str, str, bytes, bytes]] = []


class Puller:
    """The pull requests that are kept open on one consumer, over one connection.

    ``on_message`` gets the metadata, subject, reply subject, headers and body. After ``on_trouble``
    nothing is being pulled, and the owner should check the consumer.

    A request can be withdrawn only by unsubscribing. Where the consumer is on another node, that
    drops the messages that are between the nodes, and they return only after the ack wait. So while
    messages flow there, requests are ``brief``, and are left to expire instead.

    For example, a brief request for 10 messages has brought 4 when ``cancel`` is called. Its inbox
    stays subscribed, and is owed 6. Two more messages come, and are held. The request then expires
    with 4 unfilled, so nothing is owed: the inbox is closed, and the two go to ``on_message``.
    """

    def __init__(
        self,
        conn: Connection,
        stream: str,
        consumer: str,
        on_message: OnDelivery,
        on_trouble: Callable[[CotalError], None],
        heartbeat: float,
        *,
        brief: bool = True,
    ) -> None:
        self._conn = conn
        self._on_message = on_message
        self._on_trouble = on_trouble
        self._subject = subjects.next_message(stream, consumer)
        self._heartbeat = heartbeat
        self._brief = brief and bool(conn.info.get("cluster") or not conn.info.get("jetstream"))
        self._inbox: _ReplyInbox | None = None
        self._expiring: list[_ReplyInbox] = []
        self._wanted = 0
        #: How many deliveries the broker has been asked for and has not sent yet.
        self.asked = 0
        self._asked_bytes = 0
        self.asked_at = 0.0
        self._received_since_asking = False
        self._busy_until = monotonic() + _BUSY_FOR
        self._long_request_open = False
        self._next_is_oversized = False
        self._pull_bytes = 0
        self._typical_size = 0.0
        # These three shrink to the consumer's own limits, once it has named them.
        self._max_batch = 2**31
        self._max_bytes = 2**31
        self._expires = _EXPIRES_NS
        self._silent_beats = 0
        self._refusals = 0
        self._pause_until = 0.0
        self._pause = Timer(conn.scope, lambda: self.want(self._wanted))
        conn.refusal_owners[self._subject] = self._refused
        conn.scope.every(heartbeat, self._check_heartbeat)

    @property
    def capacity(self) -> int:
        """How many messages like the latest may be held in memory."""
        return 1 + int(_HELD_BYTES / (self._typical_size + 1))

    def has_open(self, count: int) -> bool:
        """Whether more than ``count`` messages are asked for, and would all fit into memory."""
        return self.asked > count and self.asked * self._typical_size < _MOST_PULL_BYTES

    def want(self, count: int) -> None:
        """Have up to ``count`` deliveries asked for in all. Open requests stay open."""
        self._wanted = count = min(count, self._max_batch)
        # Messages keep coming while any request is open, so we save requests by topping up at half.
        if count > 0 and self.asked <= count // 2 and not self._long_request_open:
            self._ask(count - self.asked)

    def cancel(self) -> None:
        """Give up the open requests. What they still bring goes to ``on_message``."""
        inbox = self._inbox
        self._inbox = None
        if inbox and self._brief and self.asked and not self._long_request_open:
            self._let_expire(inbox)
        elif inbox:
            # The broker drops a request whose inbox has no subscriber.
            self._conn.drain(inbox.sid)
        self._wanted = 0
        self.asked = 0
        self._asked_bytes = 0
        self._long_request_open = False

    def touch(self) -> None:
        """Keep the consumer from expiring, with a request that no message is small enough for."""
        expires = min(self._expires, 10**8)
        request = {"batch": 1, "max_bytes": 1, "expires": expires}
        self._conn.request(self._subject, json.dumps(request).encode())

    # Requests.

    def _ask(self, batch: int) -> None:
        now = monotonic()
        if now < self._pause_until:
            self._pause.at(self._pause_until)
            return
        if self._received_since_asking:
            self._busy_until = now + _BUSY_FOR
        idle = self._brief and now >= self._busy_until
        if idle and self.asked:
            return
        if idle or self._next_is_oversized:
            batch = 1
        # One message needs no limit, and so gets through whatever its size.
        limit = self._byte_limit() if batch > 1 else 0
        if self._brief and not idle:
            terms = f'"expires":{min(self._expires, _BRIEF_EXPIRES_NS)}'
        else:
            beat = min(int(self._heartbeat * 10**9), self._expires // 2)
            terms = f'"expires":{self._expires},"idle_heartbeat":{beat}'
        inbox = self._inbox or self._listen()
        self.asked += batch
        self._asked_bytes += limit
        self.asked_at = now
        self._received_since_asking = False
        self._long_request_open = idle
        self._next_is_oversized = False
        request = f'{{"batch":{batch},"max_bytes":{limit},{terms}}}'
        self._conn.publish(self._subject, request.encode(), inbox.subject)

    def _byte_limit(self) -> int:
        return min(max(self._pull_bytes, self._conn.max_payload + _SUBJECT_ROOM), self._max_bytes)

    def _listen(self) -> _ReplyInbox:
        inbox = self._inbox = _ReplyInbox(self._conn.new_inbox())
        self._silent_beats = 0
        on_frame = partial(self._on_frame, inbox)
        inbox.sid = self._conn.subscribe(inbox.subject, on_frame, self._refused)
        return inbox

    def _ask_afresh(self) -> None:
        wanted = self._wanted
        self.cancel()
        self.want(wanted)

    # Answers.

    def _on_frame(
        self, inbox: _ReplyInbox, subject: str, reply: str, headers: bytes, body: bytes
    ) -> None:
        current = inbox is self._inbox
        if current:
            self._silent_beats = 0
        metadata = read_metadata(reply)
        if metadata is None:
            if current:
                self._on_status(headers)
            elif inbox.expiry:
                self._count_down(inbox, _pending(headers, "Messages") or 0)
            return
        size = len(subject) + len(reply) + len(headers) + len(body)
        self._typical_size += (size - self._typical_size) / 8
        reply = subjects.short_ack(reply)
        if inbox.expiry:
            inbox.held.append((metadata, subject, reply, headers, body))
            self._count_down(inbox, 1)
            return
        if current:
            self._count_delivery(size)
        if self._expiring:
            for earlier in list(self._expiring):
                self._release(earlier)
        self._on_message(metadata, subject, reply, headers, body)

    def _count_delivery(self, size: int) -> None:
        self._received_since_asking = True
        self._long_request_open = False
        if self.asked:
            self.asked -= 1
            self._wanted -= 1
        if self._refusals:
            self._forget_refusals()
        # The broker sends no status when a request's bytes are used up exactly.
        if self._asked_bytes > size:
            self._asked_bytes -= size
        elif self._asked_bytes:
            self._asked_bytes = 0
            if self.asked:
                self._ask_afresh()

    def _on_status(self, headers: bytes) -> None:
        status = status_of(headers)
        text = status_text(headers)
        if status in (0, 100):
            self._forget_refusals()
        elif status == 408 or "Batch Completed" in text:
            self._request_ended(headers)
        elif "Message Size Exceeds MaxBytes" in text:
            self._next_is_oversized = not self._received_since_asking
            quick = monotonic() - self.asked_at < _PULL_TIME
            limit = self._byte_limit()
            self._pull_bytes = min(2 * limit, _MOST_PULL_BYTES) if quick else limit // 2
            self._request_ended(headers)
        elif self._learn_limit(text):
            self._ask_afresh()
        elif status == 503:
            self._fail(nothing_listens(self._subject))
        elif any(phrase in text for phrase in _TRANSIENT_STATUSES):
            self._fail(BrokerError(f"the pull on {self._subject} ended: {text!r}"))
        else:
            remedy = "check the consumer's settings, and how many processes read it"
            self._refused(BrokerError(f"the pull on {self._subject} got {text!r}; {remedy}"))

    def _request_ended(self, headers: bytes) -> None:
        unfilled = _pending(headers, "Messages")
        self._asked_bytes = max(0, self._asked_bytes - (_pending(headers, "Bytes") or 0))
        if self._refusals:
            self._forget_refusals()
        if unfilled != 0:
            self.asked = 0 if unfilled is None else max(0, self.asked - unfilled)
            self._long_request_open = False
            self.want(self._wanted)

    def _learn_limit(self, text: str) -> bool:
        found = _LIMIT.search(text)
        if found is None:
            return False
        if found[1] == "Batch":
            self._max_batch = int(found[2])
        elif found[1] == "MaxBytes":
            self._max_bytes = int(found[2])
        else:
            self._expires //= 2
        return True

    # Requests that are left to expire.

    def _let_expire(self, inbox: _ReplyInbox) -> None:
        inbox.owed = self.asked
        inbox.expiry = asyncio.get_running_loop().create_future()
        self._expiring.append(inbox)
        self._conn.expiring_pulls.add(inbox.expiry)
        Timer(self._conn.scope, lambda: self._count_down(inbox, inbox.owed)).after(
            _LONGEST_EXPIRY_WAIT
        )

    def _count_down(self, inbox: _ReplyInbox, count: int) -> None:
        """Count messages off an expiring request, and pass on those that were held back.

        They are held while nobody wants them, because one that the owner naks would be redelivered
        to the same request at once.
        """
        inbox.owed -= count
        expiry = inbox.expiry
        if expiry and inbox.owed <= 0:
            inbox.expiry = None
            self._expiring.remove(inbox)
            self._conn.expiring_pulls.discard(expiry)
            self._conn.drain(inbox.sid)
            expiry.set_result(None)
            self._release(inbox)
        elif self._wanted > 0:
            self._release(inbox)

    def _release(self, inbox: _ReplyInbox) -> None:
        while inbox.held:
            self._on_message(*inbox.held.pop(0))

    # Trouble.

    def _check_heartbeat(self) -> None:
        if self._refusals and monotonic() > self._pause_until + 2 * _LONGEST_PAUSE:
            self._forget_refusals()  # No pull has been tried since, so stop reporting them.
        self._silent_beats = self._silent_beats + 1 if self.asked else 0
        if self._silent_beats > 2 and not self._conn.congested:
            self._fail(CotalTimeoutError(f"the pull on {self._subject} missed two heartbeats"))

    def _refused(self, error: CotalError) -> None:
        """Pause before the next request. The consumer exists, so an immediate retry would spin."""
        self._refusals += 1
        self._pause_until = monotonic() + min(_LONGEST_PAUSE, 0.05 * 2 ** min(self._refusals, 16))
        if self._refusals >= _LASTING_REFUSALS:
            self._conn.problems[self._subject] = error
        self._fail(error)

    def _forget_refusals(self) -> None:
        self._refusals = 0
        self._conn.problems.pop(self._subject, None)

    def _fail(self, error: CotalError) -> None:
        self.cancel()
        self._on_trouble(error)


def _pending(headers: bytes, unit: str) -> int | None:
    """What was left of a request when it ended, in ``Messages`` or in ``Bytes``."""
    left = parse_headers(headers).get(f"Nats-Pending-{unit}", "")
    return int(left) if left.isdecimal() else None
