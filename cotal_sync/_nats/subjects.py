"""The subjects of JetStream's API. Permission checks and requests both spell them here."""

from __future__ import annotations

from cotal_sync.errors import PermissionDeniedError


def stream_info(stream: str) -> str:
    return f"$JS.API.STREAM.INFO.{stream}"


def stream_create(stream: str) -> str:
    return f"$JS.API.STREAM.CREATE.{stream}"


def message_get(stream: str) -> str:
    return f"$JS.API.STREAM.MSG.GET.{stream}"


def direct_get(stream: str) -> str:
    return f"$JS.API.DIRECT.GET.{stream}"


def consumer_info(stream: str, consumer: str) -> str:
    return f"$JS.API.CONSUMER.INFO.{stream}.{consumer}"


def consumer_list(stream: str) -> str:
    return f"$JS.API.CONSUMER.LIST.{stream}"


def consumer_create(stream: str, consumer: str, filter_subject: str) -> str:
    """The one form of create that names the filter, so that a grant can pin it."""
    return f"$JS.API.CONSUMER.CREATE.{stream}.{consumer}.{filter_subject}"


def consumer_delete(stream: str, consumer: str) -> str:
    return f"$JS.API.CONSUMER.DELETE.{stream}.{consumer}"


def next_message(stream: str, consumer: str) -> str:
    return f"$JS.API.CONSUMER.MSG.NEXT.{stream}.{consumer}"


def ack(stream: str, consumer: str, seq: int, delivery: int) -> str:
    """Where to settle a message that never arrived, and so brought no reply subject."""
    return f"$JS.ACK.{stream}.{consumer}.1.{seq}.{delivery}.0.0"


def short_ack(reply: str) -> str:
    """A reply subject without the domain and account that newer brokers put before the stream.

    They listen on both forms, and Cotal's credentials grant only this one.
    """
    return "$JS.ACK." + ".".join(reply.split(".")[4:11]) if reply.count(".") > 8 else reply


def message_delete(stream: str) -> str:
    return f"$JS.API.STREAM.MSG.DELETE.{stream}"


def stream_purge(stream: str) -> str:
    return f"$JS.API.STREAM.PURGE.{stream}"


def denied(operation: str, subject: str) -> PermissionDeniedError:
    return PermissionDeniedError(
        f"this credential may not {operation} to {subject!r}; have one minted that grants it "
        "(an old issuer may need upgrading first), since reconnecting will not help",
        operation=operation,
        subject=subject,
    )
