"""Reads the headers and the JetStream reply subject of a message."""

from __future__ import annotations

from collections.abc import Callable

from msgspec import DecodeError, Struct, json

from cotal_sync._nats.subjects import short_ack

#: Called with a message's subject, reply subject, header block and body.
OnMessage = Callable[[str, str, bytes, bytes], None]


def status_of(headers: bytes) -> int:
    """The code on a header block's first line, or 0. A header named Status is not one."""
    code = headers[9:12]
    return int(code) if headers[8:9] == b" " and code.isdigit() else 0


def status_text(headers: bytes) -> str:
    return headers[9:].partition(b"\r\n")[0].decode("latin-1")


def parse_headers(headers: bytes) -> dict[str, str]:
    """The last value of each header wins, since the broker puts its own after a peer's."""
    fields = {}
    for line in headers.decode("latin-1").split("\r\n")[1:]:
        name, colon, value = line.partition(":")
        if colon:
            fields[name] = value.strip()
    return fields


class Metadata(Struct, frozen=True, gc=False, array_like=True, forbid_unknown_fields=True):
    """What JetStream writes into the reply subject of each delivery."""

    #: How often this message has been delivered, this time included.
    deliveries: int
    #: The message's sequence in its stream.
    seq: int
    #: The consumer's own sequence, which counts its deliveries of all messages.
    delivery: int
    stored_ns: int
    #: How many messages the consumer has yet to deliver.
    pending: int


_decode_metadata = json.Decoder(Metadata).decode


def read_metadata(reply: str) -> Metadata | None:
    """None means that the frame is not a JetStream delivery."""
    if not reply.startswith("$JS.ACK."):
        return None
    numbers = short_ack(reply).split(".", 4)[-1]
    try:
        # As a JSON array, the five numbers are read three times as fast as by int().
        return _decode_metadata(f"[{numbers.replace('.', ',')}]")
    except DecodeError:
        return None
