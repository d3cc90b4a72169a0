"""How the stand-in daemon reads and writes.

It shares the transport with the endpoint, but none of the endpoint's code for subjects, frames
or replies, so that a mistake on either side shows up as a disagreement.
"""

from __future__ import annotations

import json
import math
from decimal import Decimal
from typing import Any
from urllib.parse import quote

from cotal_sync._engine import now_ms
from cotal_sync._nats import batches, jetstream, subjects
from cotal_sync._nats.connection import Connection
from cotal_sync._wire.jsontext import Json
from cotal_sync._wire.names import Space

PRINCIPAL = "local.delivery"
_LEASE_RENEWAL = 10.0


def as_javascript(value: Any) -> Any:
    """Parsed JSON as it is after JavaScript's ``JSON.parse`` and ``JSON.stringify``.

    Every number passes through a double, so ``2**60 + 1`` becomes 1152921504606847000. A number
    too large for a double becomes null.
    """
    if isinstance(value, dict):
        return {key: as_javascript(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(as_javascript, value))
    if type(value) not in (int, float):
        return value
    double = float(Decimal(value))
    if not math.isfinite(double):
        return None
    # JavaScript writes a whole number below 1e21 as an integer, in its shortest digits.
    return int(Decimal(repr(double))) if double.is_integer() and abs(double) < 1e21 else double


def encode(value: Any) -> bytes:
    text = json.dumps(as_javascript(value), ensure_ascii=False, separators=(",", ":"))
    return text.encode(errors="backslashreplace")


def decode(body: bytes) -> Json:
    """Parse a JSON object. Any other body gives an empty dict."""
    try:
        return as_object(json.loads(body.decode()))
    except (ValueError, RecursionError):
        return {}


def as_object(value: Any) -> Json:
    return value if isinstance(value, dict) else {}


class Link:
    """The daemon's access to its space, over one connection after another."""

    def __init__(self, space: Space) -> None:
        self.space = space
        #: Notices that the broker has not confirmed, by message id.
        self._owed: dict[str, Json] = {}

    async def bind(self, conn: Connection) -> None:
        """Hold the daemon's lease on a new connection, and send the notices that are owed."""
        self.conn = conn
        lease = {"holder": PRINCIPAL, "since": now_ms(), "ready": True}
        key = self.space.key_subject("delivery", "lease.0")
        # Endpoints trust a notice only from the holder of the lease, so write the lease first.
        await self.store(key, lease)
        conn.scope.every(_LEASE_RENEWAL, lambda: conn.scope.spawn(self.store(key, lease)))
        for notice in self._owed.values():
            conn.scope.spawn(self._send(notice))

    async def describe(self, kind: str) -> Json:
        return await jetstream.api(self.conn, subjects.stream_info(self.space.stream(kind)))

    async def read_bucket(self, bucket: str, prefix: str = "") -> dict[str, Json]:
        stream, keys = self.space.bucket_stream(bucket), self.space.key_subject(bucket, prefix)
        return await batches.read_bucket(self.conn, stream, keys, lambda _, row: decode(row))

    async def store(self, subject: str, value: Json, message_id: str = "", *fields: str) -> None:
        """Publish through JetStream. A message over the broker's size limit is dropped."""
        if message_id:
            fields += (f"Nats-Msg-Id: {quote(message_id, safe=':', errors='backslashreplace')}",)
        headers = "\r\n".join(("NATS/1.0", *fields, "", "")).encode() if fields else b""
        body = encode(value)
        if len(headers) + len(body) <= self.conn.max_payload:
            # No timeout is needed: a silent broker misses its pings, which fails the request.
            reply = await self.conn.request(subject, body, math.inf, headers=headers)
            jetstream.read_answer(subject, reply)

    def notify(self, to: str, notice_id: str, text: str, data: Json) -> None:
        self._owed[notice_id] = {
            "id": notice_id,
            "ts": now_ms(),
            "space": self.space.name,
            "from": {"id": PRINCIPAL, "name": "delivery"},
            "to": to,
            "parts": [{"kind": "text", "text": text}, {"kind": "data", "data": data}],
        }
        self.conn.scope.spawn(self._send(self._owed[notice_id]))

    async def _send(self, notice: Json) -> None:
        await self.store(f"{self.space.root}.inst.{notice['to']}.{PRINCIPAL}", notice, notice["id"])
        self._owed.pop(notice["id"], None)
