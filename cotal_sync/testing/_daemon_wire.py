"""How the stand-in daemon reads and writes.

It shares the transport with the endpoint, but none of the endpoint's code for subjects, frames
or replies, so that a mistake in one of them shows up as a disagreement.
"""

from __future__ import annotations

import json
import math
from decimal import Decimal
from typing import Any
from urllib.parse import quote

from cotal_sync._engine import now_ms
from cotal_sync._nats import jetstream
from cotal_sync._nats.connection import Connection
from cotal_sync._nats.jetstream import Json
from cotal_sync._wire.names import Space

PRINCIPAL = "local.delivery"


class Refusal(Exception):
    """An error that becomes a reply with ``ok: false``. Only a take's refusal has a ``code``."""

    def __init__(self, error: str, code: str | None = None) -> None:
        super().__init__(error)
        self.reply = {"ok": False, "error": error} | ({"code": code} if code else {})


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


def decode(body: bytes | None) -> Json:
    """Parse a JSON object. Any other body gives an empty dict."""
    try:
        return as_object(json.loads((body or b"").decode()))
    except (ValueError, RecursionError):
        return {}


def as_object(value: Any) -> Json:
    return value if isinstance(value, dict) else {}


async def store(
    conn: Connection, subject: str, value: Json, message_id: str = "", *fields: str
) -> None:
    """Publish through JetStream. A message over the broker's size limit is dropped."""
    if message_id:
        fields += (f"Nats-Msg-Id: {quote(message_id, safe=':', errors='backslashreplace')}",)
    headers = "\r\n".join(("NATS/1.0", *fields, "", "")).encode() if fields else b""
    body = encode(value)
    if len(headers) + len(body) <= conn.max_payload:
        # No timeout is needed: a silent broker misses its pings, which fails the request.
        jetstream.read_answer(subject, await conn.request(subject, body, math.inf, headers=headers))


async def send_notice(
    conn: Connection, space: Space, to: str, message_id: str, text: str, data: Json
) -> None:
    notice = {
        "id": message_id,
        "ts": now_ms(),
        "space": space.name,
        "from": {"id": PRINCIPAL, "name": "delivery"},
        "to": to,
        "parts": [{"kind": "text", "text": text}, {"kind": "data", "data": data}],
    }
    await store(conn, f"{space.root}.inst.{to}.{PRINCIPAL}", notice, message_id)
