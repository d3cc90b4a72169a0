"""Opens a space's streams and buckets. On an open mesh it creates the missing ones first."""

from __future__ import annotations

import asyncio

from cotal_sync._engine.context import Context
from cotal_sync._nats import jetstream, subjects
from cotal_sync._nats.connection import Connection
from cotal_sync._wire import streams
from cotal_sync._wire.jsontext import Json
from cotal_sync.errors import BrokerError

_SURVEY_WAIT = 1.0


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
        exists = await survey(conn, [config["name"] for config in buckets + messages])
        if any(exists.values()):
            # A stream that gives no answer is offline, and must not hold up the others.
            buckets = [config for config in buckets if exists.get(config["name"]) is False]
            messages = [config for config in messages if exists.get(config["name"]) is False]
    # Name look-ups take a presence bucket that is younger than the streams for a wiped one, so
    # create the buckets first.
    await _ensure_all(conn, buckets)
    await _ensure_all(conn, messages)


async def survey(conn: Connection, names: list[str]) -> dict[str, bool]:
    """Whether each stream exists. One that gives no prompt answer is left out."""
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
