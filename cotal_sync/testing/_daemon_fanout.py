"""The stand-in daemon's copying of posts to the inboxes of members and of mentioned peers."""

from __future__ import annotations

import asyncio
import re
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, NamedTuple, TypeVar

from cotal_sync._nats import batches, jetstream, subjects
from cotal_sync._nats.connection import Connection, Metadata, parse_headers
from cotal_sync._nats.jetstream import Json
from cotal_sync._nats.pull import Puller
from cotal_sync._nats.scope import Condition
from cotal_sync._wire.names import Space
from cotal_sync.testing._daemon_members import Members, Reader, may_read
from cotal_sync.testing._daemon_wire import as_object, decode, send_notice, store

T = TypeVar("T")

_DURABLE = "fanout"
_BATCH = 256
_OWNER = re.compile("local|u_[a-z2-7]{26}")
# These mark a stored message that somebody has had the broker send to this subject.
_STORED_ORIGIN = {"nats-stream", "nats-subject", "nats-sequence", "nats-time-stamp"}


class _Post(NamedTuple):
    """A post that is being copied to members' inboxes."""

    seq: int
    subject: str
    headers: bytes
    body: bytes


class FanOut:
    """Reads every post, and copies it to the inboxes of members and of mentioned peers.

    A copy that is written twice around a restart is stored once, thanks to its message id.
    """

    def __init__(self, space: Space, members: Members) -> None:
        self._space = space
        self._members = members
        self._stream = space.stream("CHAT")
        #: Every post up to this sequence has been copied.
        self._done = 0

    async def bind(self, conn: Connection) -> None:
        # The consumer is recreated at our cursor, so that posts which were in flight at a restart
        # are delivered again at once, and not after an ack wait.
        await jetstream.find(conn, subjects.consumer_delete(self._stream, _DURABLE))
        config = {
            "durable_name": _DURABLE,
            "filter_subject": f"{self._space.root}.chat.>",
            "deliver_policy": "by_start_sequence",
            "opt_start_seq": self._done + 1,
            "ack_policy": "none",
            "mem_storage": True,
        }
        await jetstream.api(conn, *jetstream.create_request(self._stream, config))
        conn.scope.spawn(self._run(conn)).add_done_callback(lambda _: conn.close())

    async def _run(self, conn: Connection) -> None:
        posts: list[_Post] = []
        arrived = Condition()

        def on_post(
            metadata: Metadata, subject: str, _reply: str, headers: bytes, body: bytes
        ) -> None:
            posts.append(_Post(metadata.seq, subject, headers, body))
            arrived.notify_all()

        puller = Puller(conn, self._stream, _DURABLE, on_post, lambda _: conn.close(), 10)
        while True:
            puller.want(_BATCH)
            await arrived.wait_for(lambda: posts)
            batch = posts.copy()
            posts.clear()
            async with self._members.lock:
                await _BatchCopier(conn, self._space, self._members).copy(batch)
            self._done = batch[-1].seq


class _BatchCopier:
    """The copier of one batch of posts. It reads each ACL and setting once for the batch."""

    def __init__(self, conn: Connection, space: Space, members: Members) -> None:
        self._conn = conn
        self._space = space
        self._members = members
        self._facts: dict[tuple[Any, ...], Any] = {}
        self._writes: list[asyncio.Task[None]] = []

    async def copy(self, posts: list[_Post]) -> None:
        for post in posts:
            await self._route(post)
        await asyncio.gather(*self._writes)

    async def _route(self, post: _Post) -> None:
        tokens = post.subject.split(".")
        sender = ".".join(tokens[3:5])
        channel = ".".join(tokens[5:])
        readers = {r for r in self._members.of_post(channel, post.seq) if r.id != sender}
        if not (channel and (readers or b'"mentions"' in post.body)):
            return
        message = decode(post.body)
        if (
            as_object(message.get("from")).get("id") != sender
            or not _OWNER.fullmatch(tokens[3])
            or _STORED_ORIGIN & {name.strip().lower() for name in parse_headers(post.headers)}
        ):
            return
        mentioned = await self._mentioned(message.get("mentions"), sender)
        if not await self._is_durable(channel):
            readers = set(mentioned.values())
        for reader in readers:
            if await self._may_read(reader, channel):
                await self._write_copy(reader, channel, message)
        barred = [name for name, who in mentioned.items() if not await self._may_read(who, channel)]
        if barred:
            details = {"channel": channel, "message": message.get("id"), "names": barred}
            text = f"{', '.join(barred)} may not read {channel}, and did not get your post."
            notice_id = f"mention.{post.seq}.{message.get('id')}"
            data = {"cotalMentionNotice": details}
            self._start(send_notice(self._conn, self._space, sender, notice_id, text, data))

    async def _write_copy(self, reader: Reader, channel: str, message: Json) -> None:
        post = {key: value for key, value in message.items() if key not in ("to", "toService")}
        frame = {"version": 1, "channel": channel, "msg": post | {"channel": channel}}
        subject = f"{self._space.root}.dlv.{reader.id}.{reader.uid}"
        message_id = f"{post['id']}:{reader.id}:{reader.uid}" if post.get("id") else ""
        info = await self._once(jetstream.api, subjects.stream_info(self._space.stream("DLV")))
        limit = info["config"]["max_msgs_per_subject"]
        fields = (
            "Cotal-Delivery-Frame: 1",
            f"Cotal-Delivery-Limit: {limit if limit > 0 else 'none'}",
        )
        self._start(store(self._conn, subject, frame, message_id, *fields))

    async def _mentioned(self, names: Any, sender: str) -> dict[str, Reader]:
        """The names that stand for exactly one other peer, which has exactly one ACL."""
        found: dict[str, Reader] = {}
        for name in names if isinstance(names, list) else ():
            peers = (await self._once(self._read_names)).get(str(name).lower(), [])
            if len(peers) == 1 and peers != [sender]:
                lists = await self._once(self._members.read_lists, peers[0])
                if len(lists) == 1:
                    found[str(name)] = next(iter(lists))
        return found

    async def _read_names(self, conn: Connection) -> dict[str, list[str]]:
        stream = self._space.bucket_stream("presence")
        prefix = self._space.key_subject("presence", "")
        peers: dict[str, list[str]] = {}
        rows = await batches.read_bucket(conn, stream, prefix, lambda _, row: decode(row))
        for key, row in rows.items():
            name = as_object(row.get("card")).get("name")
            peers.setdefault(str(name).lower(), []).append(key)
        return peers

    async def _may_read(self, reader: Reader, channel: str) -> bool:
        lists = await self._once(self._members.read_lists, reader.id)
        return may_read(lists.get(reader, []), channel)

    async def _is_durable(self, channel: str) -> bool:
        stream = self._space.bucket_stream("channels")
        for key in (channel, "=defaults"):
            subject = self._space.key_subject("channels", key)
            entry = decode(await self._once(jetstream.read_key, stream, subject))
            if entry.get("deliveryClass") in ("live", "durable"):
                return bool(entry["deliveryClass"] == "durable")
        return True

    async def _once(self, read: Callable[..., Awaitable[T]], *args: str) -> T:
        if (read, args) not in self._facts:
            self._facts[read, args] = await read(self._conn, *args)
        fact: T = self._facts[read, args]
        return fact

    def _start(self, write: Coroutine[Any, Any, None]) -> None:
        self._writes.append(self._conn.scope.task(write))
