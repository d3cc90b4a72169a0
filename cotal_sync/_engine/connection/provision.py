"""Finds a space's streams and buckets. On an open mesh it creates the missing ones."""

from __future__ import annotations

import asyncio

from cotal_sync._engine.context import Context
from cotal_sync._nats import jetstream, subjects
from cotal_sync._nats.connection import Connection
from cotal_sync._wire import streams
from cotal_sync._wire.jsontext import Json
from cotal_sync.errors import BrokerError, CotalTimeoutError, PermissionDeniedError

_SURVEY_WAIT = 1.0
_PROBE_WAIT = 2.0
# Every stream refuses a message with this header, so an answer proves that a stream exists.
_NEVER_STORED = b"NATS/1.0\r\nNats-Expected-Stream: none\r\n\r\n"


async def stream_info(conn: Connection, stream: str, request: Json | None = None) -> Json:
    """The description of a stream that must exist."""
    if info := await jetstream.find(conn, subjects.stream_info(stream), request):
        return info
    raise BrokerError(
        f"the stream {stream} does not exist; set the space up, for example with `cotal up`",
        err_code=jetstream.STREAM_NOT_FOUND,
    )


async def open_bucket(ctx: Context, conn: Connection, kind: str) -> Json:
    if ctx.authed or ctx.settings.read_once:
        return await stream_info(conn, ctx.space.bucket_stream(kind))
    return await jetstream.ensure_stream(conn, _bucket_config(ctx, kind))


def _bucket_config(ctx: Context, kind: str) -> Json:
    ttl = ctx.settings.presence_ttl if kind == "presence" else 0
    return streams.bucket(ctx.space, kind, ttl)


async def create_streams(ctx: Context, conn: Connection) -> None:
    await _ensure_all(conn, streams.message_streams(ctx.space))


async def _ensure_all(conn: Connection, configs: list[Json]) -> None:
    creating = (jetstream.ensure_stream(conn, config) for config in configs)
    for result in await asyncio.gather(*creating, return_exceptions=True):
        if isinstance(result, BaseException):
            raise result


async def set_up_open_space(ctx: Context, conn: Connection) -> None:
    features = ctx.features
    buckets = []
    if features.register_presence or features.watch_presence:
        buckets.append(_bucket_config(ctx, "presence"))
    if features.consume or (features.watch_presence and features.watch_channels):
        buckets.append(_bucket_config(ctx, "channels"))
    messages = streams.message_streams(ctx.space)
    if jetstream.is_clustered(conn):
        exists = await _survey(conn, [config["name"] for config in buckets + messages])
        if any(exists.values()):
            # A stream that gives no answer is offline, and must not hold up the others.
            buckets = [config for config in buckets if exists.get(config["name"]) is False]
            messages = [config for config in messages if exists.get(config["name"]) is False]
    # A name look-up assumes that a presence bucket younger than the streams has been wiped. So
    # create the buckets first.
    await _ensure_all(conn, buckets)
    await _ensure_all(conn, messages)


async def _survey(conn: Connection, names: list[str]) -> dict[str, bool]:
    """Whether each stream exists. A stream that gives no prompt answer is left out."""
    lookups = {
        name: conn.scope.task(jetstream.find(conn, subjects.stream_info(name))) for name in names
    }
    answered, late = await asyncio.wait(lookups.values(), timeout=_SURVEY_WAIT)
    for lookup in late:
        lookup.cancel()
    conn.check_open()
    return {
        name: lookup.result() is not None
        for name, lookup in lookups.items()
        if lookup in answered and not lookup.exception()
    }


async def check_domain(ctx: Context, conn: Connection) -> None:
    """Refuse a leaf node whose own JetStream domain hides the space that lives on its hub.

    On an open mesh the endpoint would otherwise create a second set of streams, and see no peers.
    """

    async def has_stream(kind: str) -> bool:
        return bool(await jetstream.find(conn, subjects.stream_info(ctx.space.stream(kind))))

    domain = conn.info.get("domain")
    if not domain or ctx.exclusions()(subjects.stream_info(ctx.space.stream("CHAT"))):
        return
    if jetstream.is_clustered(conn) and not ctx.authed:
        # In a cluster CHAT may be offline, so any of the space's streams will do.
        exists = await _survey(conn, [ctx.space.stream(kind) for kind in ("CHAT", "DM", "TASK")])
        if any(exists.values()):
            return
    if await has_stream("CHAT"):
        return
    if ctx.authed:
        finding = "is not set up in it. If this is a leaf node and the space is on its hub,"
    # The stream that answers the probe may be in this domain, if an endpoint has just created it.
    elif await _is_stored_somewhere(ctx, conn) and not await has_stream("DLV"):
        finding = "lives in another domain, so"
    else:
        return
    raise BrokerError(
        f"the broker at {conn.socket.server.url} has the JetStream domain {domain!r}, and the "
        f"space {finding} connect to the hub, or to a leaf node that runs no JetStream",
        err_code=jetstream.STREAM_NOT_FOUND,
    )


async def _is_stored_somewhere(ctx: Context, conn: Connection) -> bool:
    """Whether any domain has the space. Messages cross a leaf connection, and API calls do not."""
    subject = f"{ctx.space.root}.dlv.probe"
    try:
        return bool((await conn.request(subject, b"", _PROBE_WAIT, headers=_NEVER_STORED)).body)
    except (CotalTimeoutError, PermissionDeniedError):
        return False
