"""Refuses a leaf node whose own JetStream domain hides the space that lives on its hub."""

from __future__ import annotations

import asyncio

from cotal_sync._engine.connection import provision
from cotal_sync._engine.context import Context
from cotal_sync._nats import jetstream, subjects
from cotal_sync._nats.connection import Connection, Response
from cotal_sync.errors import BrokerError, CotalError

_PROBE_WAIT = 2.0
# Every stream refuses a message with this header, so an answer proves that a stream exists.
_NEVER_STORED = b"NATS/1.0\r\nNats-Expected-Stream: none\r\n\r\n"


async def check_domain(ctx: Context, conn: Connection) -> None:
    """Raise if the space lives in another JetStream domain than this broker's.

    On an open mesh the endpoint would otherwise create a second set of streams, and see no peers.
    """
    domain = conn.info.get("domain")
    info = subjects.stream_info(ctx.space.stream("CHAT"))
    if not domain or ctx.exclusions()(info):
        return
    if await _cluster_has_space(ctx, conn) or await jetstream.find(conn, info):
        return
    if ctx.authed:
        finding = "is not set up in it. If this is a leaf node and the space is on its hub,"
    elif await _is_stored_somewhere(ctx, conn) and not await _is_here(ctx, conn):
        finding = "lives in another domain, so"
    else:
        return
    raise BrokerError(
        f"the broker at {conn.socket.server.url} has the JetStream domain {domain!r}, and the "
        f"space {finding} connect to the hub, or to a leaf node that runs no JetStream",
        err_code=jetstream.STREAM_NOT_FOUND,
    )


async def _cluster_has_space(ctx: Context, conn: Connection) -> bool:
    """In a cluster CHAT may be offline, so any of the space's streams will do."""
    if ctx.authed or not jetstream.is_clustered(conn):
        return False
    names = [ctx.space.stream(kind) for kind in ("CHAT", "DM", "TASK")]
    return any((await provision.survey(conn, names)).values())


async def _is_here(ctx: Context, conn: Connection) -> bool:
    """Whether this domain has the space now. Another endpoint may just have created it."""
    return bool(await jetstream.find(conn, subjects.stream_info(ctx.space.stream("DLV"))))


async def _is_stored_somewhere(ctx: Context, conn: Connection) -> bool:
    """Whether any domain has the space. Messages cross a leaf connection, and API calls do not."""
    answer: asyncio.Future[Response | CotalError] = asyncio.get_running_loop().create_future()
    inbox = conn.send(f"{ctx.space.root}.dlv.probe", b"", _NEVER_STORED, answer.set_result)
    try:
        await asyncio.wait([answer], timeout=_PROBE_WAIT)
    finally:
        conn.forget(inbox)
    conn.check_open()
    return answer.done() and isinstance(reply := answer.result(), Response) and bool(reply.body)
