"""The stand-in daemon's durable channels: their members, and the copying of posts to them."""

from __future__ import annotations

import asyncio
import math
import re
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from typing import Annotated, Any, NamedTuple, TypeVar

from attrs import define
from msgspec import Meta

from cotal_sync._nats import batches, jetstream, subjects
from cotal_sync._nats.connection import Connection, Metadata, parse_headers
from cotal_sync._nats.jetstream import Json
from cotal_sync._nats.pull import Puller
from cotal_sync._wire.names import Space, covers
from cotal_sync._wire.shapes import read_as
from cotal_sync.testing._daemon_wire import Refusal, as_object, decode, send_notice, store

T = TypeVar("T")

_DURABLE = "fanout"
_BATCH = 256
_OWNER = re.compile("local|u_[a-z2-7]{26}")
#: These headers mark a stored message that somebody has had the broker send to a channel.
_STORED_ORIGIN = {"nats-stream", "nats-subject", "nats-sequence", "nats-time-stamp"}

#: One channel, or a family such as ``team.>``.
_Channel = Annotated[str, Meta(pattern=r"(?a)\A[\w-]+(\.[\w-]+)*(\.>)?\Z")]
_Uid = Annotated[str, Meta(pattern=r"\A[a-z0-9]{26,32}\Z")]


class _Reader(NamedTuple):
    """One lifecycle of a principal."""

    id: str
    uid: str


@define
class _Member:
    """A member of a channel, who gets the posts above sequence ``joined`` and up to ``left``."""

    generation: int
    joined: int
    left: float = math.inf


class Channels:
    """The table of durable members. It copies each post to them, and to the peers it mentions.

    A copy that is written twice around a restart is stored once, thanks to its message id.
    """

    def __init__(self, space: Space) -> None:
        self._space = space
        self._stream = space.stream("CHAT")
        self._members: dict[str, dict[_Reader, _Member]] = {}
        #: Every post up to this sequence has been copied.
        self._done = 0
        #: What has been read from the broker for the batch of posts that is being copied.
        self._facts: dict[tuple[Any, ...], Any] = {}

    async def bind(self, conn: Connection) -> None:
        # This lock is held while posts are copied, so that none is passed over for a member whose
        # first sequence is being read. A lock cannot be shared with an earlier connection's loop.
        self._lock = asyncio.Lock()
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
        conn.scope.spawn(self._copy_posts(conn)).add_done_callback(lambda _: conn.close())

    async def join(self, conn: Connection, caller: str, args: Json) -> Json:
        channel = read_as(args.get("channel"), _Channel)
        acls = await self._read_acls(conn, caller)
        if len(acls) != 1:
            raise Refusal(f"{caller} has {len(acls)} read ACLs on record, and needs exactly one")
        [(reader, allowed)] = acls.items()
        if not any(covers(pattern, channel) for pattern in allowed):
            raise Refusal(f"the read ACL of {caller} does not cover {channel}")
        async with self._lock:
            rows = self._members.setdefault(channel, {})
            member = rows.get(reader)
            if member is None or member.left < math.inf:
                generation = member.generation + 1 if member else 1
                member = rows[reader] = _Member(generation, await self._last_seq(conn))
        return {"durable": True, "generation": member.generation}

    async def leave(self, conn: Connection, caller: str, args: Json) -> Json:
        channel = read_as(args.get("channel"), _Channel)
        reader = _Reader(caller, read_as(args.get("lifecycleUid"), _Uid))
        generation = read_as(args.get("generation"), float)
        async with self._lock:
            member = self._members.get(channel, {}).get(reader)
            if member is None:
                return {"channel": channel, "alreadyLeft": True}
            if member.generation != generation:
                raise Refusal("that generation is not the current membership's")
            member.left = min(member.left, await self._last_seq(conn))
        return {"channel": channel}

    async def listing(self, _: Connection, caller: str, args: Json) -> Json:
        """One lifecycle's memberships, or for one channel, those of all the caller's lifecycles."""
        uid = read_as(args.get("lifecycleUid"), _Uid)
        wanted = read_as(args.get("channel"), _Channel) if "channel" in args else None
        rows = [
            {"channel": channel, "generation": member.generation, "activated": True}
            | ({"lifecycleUid": reader.uid} if wanted else {})
            for channel, members in self._members.items()
            for reader, member in members.items()
            if reader.id == caller and member.left == math.inf
            if (channel == wanted if wanted else reader.uid == uid)
        ]
        return {"memberships": rows}

    async def _last_seq(self, conn: Connection) -> int:
        info = await jetstream.api(conn, subjects.stream_info(self._stream))
        return int(info["state"]["last_seq"])

    async def _copy_posts(self, conn: Connection) -> None:
        posts: asyncio.Queue[tuple[int, str, bytes, bytes]] = asyncio.Queue()

        def on_post(metadata: Metadata, subject: str, _: str, headers: bytes, body: bytes) -> None:
            posts.put_nowait((metadata.seq, subject, headers, body))

        puller = Puller(conn, self._stream, _DURABLE, on_post, lambda _: conn.close(), 10)
        while True:
            puller.want(_BATCH)
            batch = [await posts.get(), *(posts.get_nowait() for _ in range(posts.qsize()))]
            async with self._lock:
                self._facts.clear()
                writes = [
                    conn.scope.task(write)
                    for post in batch
                    async for write in self._writes_for(conn, *post)
                ]
                await asyncio.gather(*writes)
            self._done = batch[-1][0]

    async def _writes_for(
        self, conn: Connection, seq: int, subject: str, headers: bytes, body: bytes
    ) -> AsyncIterator[Coroutine[Any, Any, None]]:
        """The writes of a post's copies, and of a notice if it mentions who may not read it."""
        tokens = subject.split(".")
        sender = ".".join(tokens[3:5])
        channel = ".".join(tokens[5:])
        families = [".".join([*tokens[5:end], ">"]) for end in range(6, len(tokens))]
        readers = {
            reader
            for key in (channel, *families)
            for reader, member in self._members.get(key, {}).items()
            if member.joined < seq <= member.left and reader.id != sender
        }
        if not (channel and (readers or b'"mentions"' in body)):
            return
        message = decode(body)
        if (
            as_object(message.get("from")).get("id") != sender
            or not _OWNER.fullmatch(tokens[3])
            or _STORED_ORIGIN & {name.strip().lower() for name in parse_headers(headers)}
        ):
            return
        mentioned = await self._mentioned(conn, message.get("mentions"), sender)
        if not await self._once(self._is_durable, conn, channel):
            readers = set(mentioned.values())
        allowed = set()
        for reader in readers | set(mentioned.values()):
            acls = await self._once(self._read_acls, conn, reader.id)
            if any(covers(pattern, channel) for pattern in acls.get(reader, ())):
                allowed.add(reader)
        for reader in readers & allowed:
            limit = await self._once(self._read_copy_limit, conn)
            yield self._write_copy(conn, reader, channel, message, limit)
        if barred := [name for name, reader in mentioned.items() if reader not in allowed]:
            details = {"channel": channel, "message": message.get("id"), "names": barred}
            text = f"{', '.join(barred)} may not read {channel}, and did not get your post."
            notice_id = f"mention.{seq}.{message.get('id')}"
            data = {"cotalMentionNotice": details}
            yield send_notice(conn, self._space, sender, notice_id, text, data)

    async def _write_copy(
        self, conn: Connection, reader: _Reader, channel: str, message: Json, limit: str
    ) -> None:
        post = {key: value for key, value in message.items() if key not in ("to", "toService")}
        frame = {"version": 1, "channel": channel, "msg": post | {"channel": channel}}
        subject = f"{self._space.root}.dlv.{reader.id}.{reader.uid}"
        message_id = f"{post['id']}:{reader.id}:{reader.uid}" if post.get("id") else ""
        fields = "Cotal-Delivery-Frame: 1", f"Cotal-Delivery-Limit: {limit}"
        await store(conn, subject, frame, message_id, *fields)

    async def _mentioned(self, conn: Connection, names: Any, sender: str) -> dict[str, _Reader]:
        """The names that stand for exactly one other peer, which has exactly one ACL."""
        found: dict[str, _Reader] = {}
        for name in map(str, names if isinstance(names, list) else ()):
            roster = await self._once(self._read_bucket, conn, "presence", "")
            cards = {key: as_object(row.get("card")) for key, row in roster.items()}
            peers = [key for key in cards if str(cards[key].get("name")).lower() == name.lower()]
            if len(peers) == 1 and peers != [sender]:
                acls = await self._once(self._read_acls, conn, peers[0])
                if len(acls) == 1:
                    [found[name]] = acls
        return found

    async def _once(self, read: Callable[..., Awaitable[T]], *args: object) -> T:
        """Read something only once for a batch of posts."""
        if (read, args) not in self._facts:
            self._facts[read, args] = await read(*args)
        fact: T = self._facts[read, args]
        return fact

    async def _read_bucket(self, conn: Connection, bucket: str, prefix: str) -> dict[str, Json]:
        stream, keys = self._space.bucket_stream(bucket), self._space.key_subject(bucket, prefix)
        return await batches.read_bucket(conn, stream, keys, lambda _, row: decode(row))

    async def _read_acls(self, conn: Connection, principal: str) -> dict[_Reader, list[str]]:
        """What each lifecycle of a principal may read now."""
        rows = await self._read_bucket(conn, "acl", f"{principal}.")
        return {_Reader(principal, uid): row.get("allowSubscribe", []) for uid, row in rows.items()}

    async def _read_copy_limit(self, conn: Connection) -> str:
        info = await jetstream.api(conn, subjects.stream_info(self._space.stream("DLV")))
        limit = info["config"]["max_msgs_per_subject"]
        return str(limit) if limit > 0 else "none"

    async def _is_durable(self, conn: Connection, channel: str) -> bool:
        stream = self._space.bucket_stream("channels")
        for key in (channel, "=defaults"):
            subject = self._space.key_subject("channels", key)
            entry = decode(await jetstream.read_key(conn, stream, subject))
            if entry.get("deliveryClass") in ("live", "durable"):
                return bool(entry["deliveryClass"] == "durable")
        return True
