"""Requests that are answered by a run of frames: one pull, or a batched Direct Get."""

from __future__ import annotations

import asyncio
import contextlib
import json
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Generic, TypeVar

from msgspec import Struct

from cotal_sync._nats import jetstream, subjects
from cotal_sync._nats.connection import REQUEST_TIMEOUT, Connection
from cotal_sync._nats.frames import Metadata, parse_headers, read_metadata, status_of, status_text
from cotal_sync._nats.jetstream import NO_RESPONDERS, Json, is_tombstone, nothing_listens, read_time
from cotal_sync._nats.scope import new_future, settle
from cotal_sync.errors import BrokerError, CotalError, CotalTimeoutError

T = TypeVar("T")

_DIRECT_PAGE = 1024
_DIRECT_BYTES = 1024 * 1024
_BEAT_NS = 5 * 10**6
#: The seconds of silence allowed for each attempt at a page in a cluster, before the last one.
_PAGE_TIMEOUTS = (jetstream.REPEAT_AFTER,) * 8
#: How often a bucket is read again when a replica was behind, and the seconds between the reads.
_REREADS = 20
_REREAD_AFTER = 0.02
_STAMP = b"\r\nNats-Time-Stamp: "


#: One message of a pull, with its subject, headers and body.
Pulled = tuple[Metadata, str, bytes, bytes]


class Stored(Struct, frozen=True):
    """The latest value of one key, which is empty for a tombstone. ``stored`` is epoch ms."""

    value: bytes
    revision: int
    stored: float


async def _gather(
    conn: Connection,
    subject: str,
    body: Json,
    on_frame: Callable[[str, str, bytes, bytes], bool],
    timeout: float = REQUEST_TIMEOUT,
) -> None:
    """Give frames to ``on_frame`` until it returns True. ``timeout`` limits each silence."""
    conn.check_open()
    done = new_future()
    finish = partial(settle, done)
    heard = False

    def receive(delivered_on: str, reply: str, headers: bytes, payload: bytes) -> None:
        nonlocal heard
        heard = True
        try:
            if not done.done() and on_frame(delivered_on, reply, headers, payload):
                finish(None)
        except CotalError as error:
            finish(error)

    inbox = conn.new_inbox()
    sid = conn.subscribe(inbox, receive, finish)
    conn.expect(inbox, subject, finish)
    conn.publish(subject, json.dumps(body).encode(), inbox)
    try:
        while not await conn.answers_within(timeout, done):
            if not heard:
                raise CotalTimeoutError(f"{subject} went silent for {timeout:g} s")
            heard = False
        done.result()
    finally:
        conn.forget(inbox)
        conn.unsubscribe(sid)


def _unexpected(subject: str, headers: bytes, err_code: int | None = None) -> BrokerError:
    status = status_text(headers)
    return BrokerError(f"the broker answered {subject} with {status!r}", err_code=err_code)


async def fetch(
    conn: Connection, stream: str, consumer: str, count: int, max_bytes: int
) -> list[Pulled]:
    """The messages that are ready now, up to ``count`` and ``max_bytes``.

    A larger message is fetched alone, so an empty list always means that none is ready.
    """
    subject = subjects.next_message(stream, consumer)
    rows: list[Pulled] = []
    size = 0
    out_of_bytes = False

    def on_frame(delivered_on: str, reply: str, headers: bytes, body: bytes) -> bool:
        nonlocal size, out_of_bytes
        if metadata := read_metadata(reply):
            rows.append((metadata, delivered_on, headers, body))
            size += len(delivered_on) + len(reply) + len(headers) + len(body)
            # A request whose bytes are used up exactly ends with no status frame.
            return len(rows) == count or not metadata.pending or size >= max_bytes
        status = status_text(headers)
        out_of_bytes = status.startswith(("409 Message Size Exceeds", "409 Batch Completed"))
        if out_of_bytes or status_of(headers) in (404, 408):
            return True
        # Any other status says nothing about the data, so it must not pass for its end.
        is_transient = status_of(headers) in (409, 503) and "Exceeded" not in status
        raise _unexpected(subject, headers, NO_RESPONDERS if is_transient else None)

    request = {"batch": count, "max_bytes": max_bytes, "no_wait": True}
    await _gather(conn, subject, request, on_frame)
    if out_of_bytes and not rows:
        count = 1
        await _gather(conn, subject, {"batch": count, "no_wait": True}, on_frame)
    return rows


async def drained_through(conn: Connection, stream: str, consumer: str) -> int:
    """The sequence up to which a consumer has found nothing more, or 0 if it has a message.

    Only a heartbeat tells this. The pull takes nothing, since no message fits into one byte.
    """
    request = {"batch": 1, "max_bytes": 1, "expires": 20 * _BEAT_NS, "idle_heartbeat": _BEAT_NS}
    subject = subjects.next_message(stream, consumer)
    reply = await conn.request(subject, json.dumps(request).encode())
    return int(parse_headers(reply.headers).get("Nats-Last-Stream", 0))


async def read_last(conn: Connection, stream: str, key_subject: str) -> Stored | None:
    """One key of a bucket, from any replica, or None if that replica holds nothing for it."""
    subject = subjects.direct_get(stream)
    request = json.dumps({"last_by_subj": key_subject}).encode()
    reply = await jetstream.request_repeatedly(conn, subject, request, REQUEST_TIMEOUT)
    status = status_of(reply.headers)
    if status == 404:
        return None
    if status:
        raise _unexpected(subject, reply.headers)
    revision = int(parse_headers(reply.headers)["Nats-Sequence"])
    return Stored(reply.body, revision, _stored_at(reply.headers))


@lru_cache(maxsize=64)
def _whole_second(stamp: bytes) -> float:
    return read_time(stamp.decode() + "Z")


def _stored_at(headers: bytes) -> float:
    """The broker's UTC stamp in epoch ms. Many rows share a second, so its parse is cached."""
    start = headers.rfind(_STAMP) + len(_STAMP)
    fraction = headers[start + 19 : headers.find(b"Z", start)]
    return (_whole_second(headers[start : start + 19]) + float(fraction or 0)) * 1000


async def read_bucket(
    conn: Connection, stream: str, prefix: str, decode: Callable[[str, bytes], T | None]
) -> dict[str, T]:
    """Every value of a bucket, from any replica. A value that decodes to None is left out."""
    scan = await _Scan(stream, prefix, decode).run(conn)
    return {key: value for key, (value, _) in scan.values.items()}


async def read_current_bucket(
    conn: Connection, stream: str, prefix: str, decode: Callable[[str, bytes], T | None]
) -> tuple[dict[str, tuple[T, float]], Json]:
    """Every value of a bucket with the time when it was stored, and the stream's description.

    The values are at least as new as the description, which comes from the stream's leader.
    """
    describing = conn.scope.task(jetstream.api(conn, subjects.stream_info(stream)))
    scan = await _Scan(stream, prefix, decode).run(conn)
    await asyncio.wait([describing])
    conn.check_open()
    info = describing.result()
    if not jetstream.is_behind(info, scan.last_seq):
        return scan.values, info
    for _ in range(_REREADS):
        await asyncio.sleep(_REREAD_AFTER)
        info = await jetstream.api(conn, subjects.stream_info(stream))
        scan = await _Scan(stream, prefix, decode).run(conn)
        # If the stream's last message has been deleted, even a current replica stops short of it.
        if jetstream.are_replicas_current(info) or not jetstream.is_behind(info, scan.last_seq):
            return scan.values, info
    raise BrokerError(
        f"only outdated replicas of {stream} have answered; check the cluster's nodes",
        err_code=jetstream.UNAVAILABLE,
    )


class _Scan(Generic[T]):
    """One read of a whole bucket by Direct Get, page by page, with no consumer.

    ``multi_last`` would stop at 1,024 keys. Values are decoded while the broker is still sending.
    """

    def __init__(self, stream: str, prefix: str, decode: Callable[[str, bytes], T | None]) -> None:
        self.subject = subjects.direct_get(stream)
        self._filter = f"{prefix}>"
        self._decode = decode
        self._before_key = f"\r\nNats-Subject: {prefix}".encode()
        self.values: dict[str, tuple[T, float]] = {}
        self.last_seq = 0
        self._complete = False
        self._last_headers = b""

    async def run(self, conn: Connection) -> _Scan[T]:
        while not self._complete:
            await self._read_page(conn)
        return self

    async def _read_page(self, conn: Connection) -> None:
        request = {
            "seq": self.last_seq + 1,
            "batch": _DIRECT_PAGE,
            "max_bytes": _DIRECT_BYTES,
            "next_by_subj": self._filter,
        }
        # A cluster gives each request to a random replica, which may be dead.
        for timeout in _PAGE_TIMEOUTS if jetstream.is_clustered(conn) else ():
            with contextlib.suppress(CotalTimeoutError):
                await _gather(conn, self.subject, request, self._on_frame, timeout)
                return
            self._last_headers = b""
        await _gather(conn, self.subject, request, self._on_frame)

    def _on_frame(self, _subject: str, _reply: str, headers: bytes, body: bytes) -> bool:
        # The last such header is the broker's. Any before it came with the stored value.
        _, found, rest = headers.rpartition(self._before_key)
        if not found:
            self._end_page(headers)
            return True
        key = rest[: rest.find(b"\r\n")].decode("latin-1")
        self._last_headers = headers
        value = None if is_tombstone(headers) else self._decode(key, body)
        # Entries come in order of sequence, so a later one rightly replaces an earlier.
        if value is None:
            self.values.pop(key, None)
        else:
            self.values[key] = value, _stored_at(headers)
        return False

    def _end_page(self, headers: bytes) -> None:
        status = status_of(headers)
        last = parse_headers(self._last_headers)
        self._last_headers = b""
        if status == 503:
            raise nothing_listens(self.subject)
        if status not in (204, 404):
            raise _unexpected(self.subject, headers)
        self._complete = status == 404 or last.get("Nats-Num-Pending") == "0"
        if last:
            self.last_seq = int(last["Nats-Sequence"])
        elif not self._complete:
            raise BrokerError(f"the read on {self.subject} ended before it was complete")
