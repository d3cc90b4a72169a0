"""A stand-in for Cotal's delivery daemon, which keeps its records in memory."""

from __future__ import annotations

import asyncio
import base64
import itertools
import math
import re
import uuid
from collections.abc import Awaitable, Callable, Iterable
from typing import Annotated, Any

from msgspec import Meta, Struct, field

from cotal_sync._engine import now_ms
from cotal_sync._nats import jetstream, subjects
from cotal_sync._nats.connection import Connection
from cotal_sync._nats.frames import Metadata, parse_headers
from cotal_sync._nats.pull import Puller
from cotal_sync._wire.jsontext import Json
from cotal_sync._wire.names import Space, covers
from cotal_sync._wire.shapes import read_as
from cotal_sync.errors import BrokerError, CotalError
from cotal_sync.testing._daemon_wire import Link, as_object, decode, encode

_MAX_RECORDS = 100_000
_DURABLE = "fanout"
_BATCH = 256
_OWNER = re.compile("local|u_[a-z2-7]{26}")
#: These headers mark a stored message that somebody has had the broker send to a channel.
_STORED_ORIGIN = {"nats-stream", "nats-subject", "nats-sequence", "nats-time-stamp"}

#: One channel, or a family such as ``team.>``.
_Channel = Annotated[str, Meta(pattern=r"(?a)\A[\w-]+(\.[\w-]+)*(\.>)?\Z")]
_Uid = Annotated[str, Meta(pattern=r"\A[a-z0-9]{26,32}\Z")]
_Ordinal = Annotated[int, Meta(ge=1, lt=2**53)]
#: A function from the tokens of a request's subject, and its body, to its reply.
_Responder = Callable[[list[str], Json], Awaitable[Json]]


class _Refusal(ValueError):
    """A refused take. The replies to other requests have no ``code``."""

    def __init__(self, code: str, error: str) -> None:
        super().__init__(error)
        self.code = code


class StandInDaemon:
    """The daemon's subscriptions, which pass each request to ``_Tasks`` or ``_Channels``."""

    def __init__(self, space: Space) -> None:
        self._link = Link(space)
        self._tasks = _Tasks(self._link)
        self._channels = _Channels(self._link)

    async def bind(self, conn: Connection) -> None:
        """Start serving on a new connection."""
        self._instance = str(uuid.uuid4())
        await self._link.bind(conn)
        await self._channels.bind(conn)
        self._serve("ctl.delivery.*.*", "delivery", self._on_control)
        self._serve("take.*.*.*", "take", self._tasks.take)
        self._serve("live.delivery.*.*", "live.delivery", self._on_probe)

    def _serve(self, route: str, queue: str, respond: _Responder) -> None:
        conn = self._link.conn

        async def answer(subject: str, reply_to: str, body: bytes) -> None:
            try:
                reply = await respond(subject.split("."), decode(body))
            except _Refusal as error:
                reply = {"ok": False, "error": str(error), "code": error.code}
            except (ValueError, CotalError) as error:
                reply = {"ok": False, "error": str(error)}
                if queue == "take":
                    reply["code"] = "mismatch" if isinstance(error, ValueError) else "busy"
            conn.publish(reply_to, encode(reply))

        def on_request(subject: str, reply_to: str, _headers: bytes, body: bytes) -> None:
            # The broker does not check a reply subject, so a subject outside this prefix could be
            # another peer's.
            if reply_to.startswith(f"{subject}.reply."):
                conn.scope.spawn(answer(subject, reply_to, body))

        conn.subscribe(f"{self._link.space.root}.{route}", on_request, queue=queue)

    async def _on_control(self, tokens: list[str], request: Json) -> Json:
        operations = {
            "durableJoin": self._channels.join,
            "durableLeave": self._channels.leave,
            "listMemberships": self._channels.listing,
            "anycastStatus": self._tasks.status,
            "anycastCancel": self._tasks.cancel,
        }
        caller = ".".join(tokens[-2:])
        op = str(request.get("op"))
        if as_object(request.get("from")).get("id") != caller:
            raise ValueError("from.id is not the subject's sender")
        if op == "anycastTakes":
            return {"ok": True, "data": {"takes": True}}
        if op not in operations:
            raise ValueError(f'op "{op[:100]}" not supported on the delivery control service')
        return {"ok": True, "data": await operations[op](caller, as_object(request.get("args")))}

    async def _on_probe(self, _tokens: list[str], _request: Json) -> Json:
        return {"plane": "delivery", "responder": "bound", "instance": self._instance}


class _Query(Struct):
    """The arguments that name a role request."""

    seq: _Ordinal
    id: Annotated[str, Meta(max_length=256)] | None = None


class _Holder(Struct):
    id: str
    name: Annotated[str, Meta(min_length=1, max_length=128)]


class _Take(_Query, kw_only=True):
    """A holder's claim to the ``count``-th delivery of a request, in the stream of one epoch."""

    count: _Ordinal
    epoch: str
    holder: _Holder = field(name="from")


class _Request(Struct):
    """A role request, which is waiting until it has either a ``taker`` or a ``removal``."""

    epoch: str
    seq: int
    id: Any
    role: str
    sender: str
    taker: Json | None = None
    previous: Json | None = None
    count: int = 0
    at: int = 0
    revision: int = 0
    removal: str | None = None

    def holders(self) -> Json:
        return {"taker": self.taker} | ({"previous": self.previous} if self.previous else {})

    def status(self) -> Json:
        known = {"seq": self.seq, "role": self.role}
        if self.removal:
            return known | {"state": "cancelled", "removal": self.removal}
        if self.taker:
            return known | {"state": "taken", "at": self.at} | self.holders()
        return known | {"state": "waiting"}


class _Tasks:
    """The record of which role requests were taken or cancelled.

    Each decision is made with no await in it, so a take and a cancel cannot both win. An *epoch* is
    the time when the task stream was created, which tells it from an earlier stream of that name.
    """

    def __init__(self, link: Link) -> None:
        self._link = link
        self._stream = link.space.stream("TASK")
        self._records: dict[tuple[str, int], _Request] = {}

    async def take(self, tokens: list[str], body: Json) -> Json:
        role, caller = tokens[-3], ".".join(tokens[-2:])
        take = read_as(body, _Take)
        if take.holder.id != caller or take.id is None:
            raise _Refusal("mismatch", "a take needs its sender's id, and the request's")
        epoch, request, queued = await self._look_up(take.seq)
        if take.epoch != epoch:
            raise _Refusal("mismatch", "that copy came from an earlier stream")
        if request and queued and (request.role, request.id) != (role, take.id):
            raise _Refusal("mismatch", f"another request is stored at {take.seq}")
        if request and request.removal and request.id == take.id:
            raise _Refusal("cancelled", "its sender cancelled it")
        if not (request and queued):
            raise _Refusal("gone", "it has left the queue")
        same_holder = request.taker is not None and request.taker["id"] == caller
        if take.count > request.count:
            request.count = take.count
            request.at = now_ms()
            request.revision += 1
            self._keep(request)
            if not same_holder:
                self._hand_over(request, take.holder)
        elif not (same_holder and take.count == request.count):
            raise _Refusal("taken", f"it was taken on delivery {request.count}")
        return {"ok": True}

    async def status(self, caller: str, args: Json) -> Json:
        request = await self._own_request(caller, args)
        return request.status() if request else {"state": "unknown", "seq": args["seq"]}

    async def cancel(self, caller: str, args: Json) -> Json:
        request = await self._own_request(caller, args)
        if request is None:
            return {"state": "unknown", "seq": args["seq"]}
        if request.taker is None and request.removal in (None, "pending"):
            request.removal = "pending"
            self._keep(request)
            delete = subjects.message_delete(self._stream)
            try:
                await jetstream.api(self._link.conn, delete, {"seq": request.seq, "no_erase": True})
                request.removal = "deleted"
            except BrokerError:
                request.removal = "already-gone"
        return request.status()

    async def _own_request(self, caller: str, args: Json) -> _Request | None:
        query = read_as(args, _Query)
        _, request, _ = await self._look_up(query.seq)
        own = request and request.sender == caller and query.id in (None, request.id)
        return request if own else None

    async def _look_up(self, seq: int) -> tuple[str, _Request | None, bool]:
        """The stream's epoch, what is known of the request, and whether it is still queued."""
        info, found = await asyncio.gather(
            self._link.describe("TASK"),
            jetstream.find(self._link.conn, subjects.message_get(self._stream), {"seq": seq}),
        )
        epoch = info["created"]
        request = self._records.get((epoch, seq))
        if found and not request:
            role, _, sender = found["message"]["subject"].split(".", 3)[3].partition(".")
            body = decode(base64.b64decode(found["message"].get("data", "")))
            request = _Request(epoch, seq, body.get("id"), role, sender)
        return epoch, request, found is not None

    def _keep(self, request: _Request) -> None:
        self._records[request.epoch, request.seq] = request
        if len(self._records) > _MAX_RECORDS:
            del self._records[next(iter(self._records))]

    def _hand_over(self, request: _Request, holder: _Holder) -> None:
        """Record a request's new taker, and tell the request's sender."""
        request.previous = request.taker
        request.taker = {"id": holder.id, "name": holder.name}
        epoch = re.sub("[^0-9A-Za-z]", "", request.epoch)
        notice_id = f"anycast.{epoch}.{request.seq}.{request.revision}"
        event = "redelivered" if request.previous else "taken"
        details = {"seq": request.seq, "role": request.role, "event": event} | request.holders()
        text = f"Request {request.seq} for {request.role} is now with {holder.name}."
        self._link.notify(request.sender, notice_id, text, {"cotalAnycastNotice": details})


class _Reader(Struct, frozen=True):
    """One lifecycle of a principal."""

    id: str
    uid: str


class _Member(Struct):
    """A member of a channel, who gets the posts above sequence ``joined`` and up to ``left``."""

    generation: int
    joined: int
    left: float = math.inf


class _Post(Struct, frozen=True):
    seq: int
    sender: str
    channel: str
    message: Json
    members: set[_Reader]


class _Channels:
    """The table of durable members. It copies each post to them, and to the peers it mentions.

    A copy that is written twice around a restart is stored once, thanks to its message id.
    """

    def __init__(self, link: Link) -> None:
        self._link = link
        self._stream = link.space.stream("CHAT")
        self._members: dict[str, dict[_Reader, _Member]] = {}
        #: Every post up to this sequence has been copied.
        self._done = 0

    async def bind(self, conn: Connection) -> None:
        # This lock is held while posts are copied, so that none is passed over for a member whose
        # first sequence is being read. A lock cannot be shared with an earlier connection's loop.
        self._lock = asyncio.Lock()
        # The consumer is recreated at our cursor, so that posts which were in flight at a restart
        # are delivered again at once, and not after an ack wait.
        await jetstream.find(conn, subjects.consumer_delete(self._stream, _DURABLE))
        config = {
            "durable_name": _DURABLE,
            "filter_subject": f"{self._link.space.root}.chat.>",
            "deliver_policy": "by_start_sequence",
            "opt_start_seq": self._done + 1,
            "ack_policy": "none",
            "mem_storage": True,
        }
        await jetstream.api(conn, *jetstream.create_request(self._stream, config))
        conn.scope.spawn(self._follow_posts(conn)).add_done_callback(lambda _: conn.close())

    async def join(self, caller: str, args: Json) -> Json:
        channel = read_as(args.get("channel"), _Channel)
        acls = await self._link.read_bucket("acl", f"{caller}.")
        if len(acls) != 1:
            raise ValueError(f"{caller} has {len(acls)} read ACLs on record, and needs exactly one")
        [(uid, acl)] = acls.items()
        if not _allows(acl, channel):
            raise ValueError(f"the read ACL of {caller} does not cover {channel}")
        reader = _Reader(caller, uid)
        async with self._lock:
            rows = self._members.setdefault(channel, {})
            member = rows.get(reader)
            if member is None or member.left < math.inf:
                generation = member.generation + 1 if member else 1
                member = rows[reader] = _Member(generation, await self._last_seq())
        return {"durable": True, "generation": member.generation}

    async def leave(self, caller: str, args: Json) -> Json:
        channel = read_as(args.get("channel"), _Channel)
        reader = _Reader(caller, read_as(args.get("lifecycleUid"), _Uid))
        generation = read_as(args.get("generation"), float)
        async with self._lock:
            member = self._members.get(channel, {}).get(reader)
            if member is None:
                return {"channel": channel, "alreadyLeft": True}
            if member.generation != generation:
                raise ValueError("that generation is not the current membership's")
            member.left = min(member.left, await self._last_seq())
        return {"channel": channel}

    async def listing(self, caller: str, args: Json) -> Json:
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

    async def _last_seq(self) -> int:
        return int((await self._link.describe("CHAT"))["state"]["last_seq"])

    async def _follow_posts(self, conn: Connection) -> None:
        pulled: asyncio.Queue[tuple[int, str, bytes, bytes]] = asyncio.Queue()

        def on_post(metadata: Metadata, subject: str, _: str, headers: bytes, body: bytes) -> None:
            pulled.put_nowait((metadata.seq, subject, headers, body))

        puller = Puller(conn, self._stream, _DURABLE, on_post, lambda _: conn.close(), 10)
        while True:
            puller.want(_BATCH)
            batch = [await pulled.get(), *(pulled.get_nowait() for _ in range(pulled.qsize()))]
            async with self._lock:
                if posts := list(filter(None, itertools.starmap(self._read_post, batch))):
                    await self._copy(posts)
            self._done = batch[-1][0]

    def _read_post(self, seq: int, subject: str, headers: bytes, body: bytes) -> _Post | None:
        """A post, or None if it is forged or is for nobody."""
        tokens = subject.split(".")
        sender = ".".join(tokens[3:5])
        channel = ".".join(tokens[5:])
        families = [".".join([*tokens[5:end], ">"]) for end in range(6, len(tokens))]
        members = {
            reader
            for key in (channel, *families)
            for reader, member in self._members.get(key, {}).items()
            if member.joined < seq <= member.left and reader.id != sender
        }
        message = decode(body)
        if (
            not (channel and (members or message.get("mentions")))
            or as_object(message.get("from")).get("id") != sender
            or not _OWNER.fullmatch(tokens[3])
            or _STORED_ORIGIN & {name.strip().lower() for name in parse_headers(headers)}
        ):
            return None
        return _Post(seq, sender, channel, message, members)

    async def _copy(self, posts: list[_Post]) -> None:
        """Write each post's copies, and a notice if it mentions a peer who may not read it."""
        has_mentions = any(post.message.get("mentions") for post in posts)
        roster = await self._link.read_bucket("presence") if has_mentions else {}
        registry = await self._link.read_bucket("channels")
        rows = await self._link.read_bucket("acl")
        acls = {_Reader(*key.rsplit(".", 1)): acl for key, acl in rows.items() if "." in key}
        limit = (await self._link.describe("DLV"))["config"]["max_msgs_per_subject"]
        writes = []
        for post in posts:
            mentioned = _mentioned(post, roster, acls)
            readers = post.members if _is_durable(post.channel, registry) else mentioned.values()
            for reader in set(readers):
                if _allows(acls.get(reader, {}), post.channel):
                    writes.append(self._write_copy(post, reader, limit))
            barred = [key for key in mentioned if not _allows(acls[mentioned[key]], post.channel)]
            if barred:
                self._tell_barred(post, barred)
        await asyncio.gather(*map(self._link.conn.scope.task, writes))

    async def _write_copy(self, post: _Post, reader: _Reader, limit: int) -> None:
        copy = {key: value for key, value in post.message.items() if key not in ("to", "toService")}
        frame = {"version": 1, "channel": post.channel, "msg": copy | {"channel": post.channel}}
        subject = f"{self._link.space.root}.dlv.{reader.id}.{reader.uid}"
        message_id = f"{copy['id']}:{reader.id}:{reader.uid}" if copy.get("id") else ""
        limit_field = f"Cotal-Delivery-Limit: {limit if limit > 0 else 'none'}"
        await self._link.store(subject, frame, message_id, "Cotal-Delivery-Frame: 1", limit_field)

    def _tell_barred(self, post: _Post, names: list[str]) -> None:
        post_id = post.message.get("id")
        text = f"{', '.join(names)} may not read {post.channel}, and did not get your post."
        data = {"cotalMentionNotice": {"channel": post.channel, "message": post_id, "names": names}}
        self._link.notify(post.sender, f"mention.{post.seq}.{post_id}", text, data)


def _allows(acl: Json, channel: str) -> bool:
    return any(covers(pattern, channel) for pattern in acl.get("allowSubscribe", ()))


def _is_durable(channel: str, registry: dict[str, Json]) -> bool:
    for key in (channel, "=defaults"):
        delivery_class = registry.get(key, {}).get("deliveryClass")
        if delivery_class in ("live", "durable"):
            return bool(delivery_class == "durable")
    return True


def _mentioned(post: _Post, roster: dict[str, Json], acls: Iterable[_Reader]) -> dict[str, _Reader]:
    """The names in a post that stand for exactly one other peer, which has exactly one ACL."""
    names = post.message.get("mentions")
    named = {key: str(as_object(row.get("card")).get("name")) for key, row in roster.items()}
    found = {}
    for name in map(str, names if isinstance(names, list) else ()):
        peers = [key for key in named if named[key].lower() == name.lower()]
        readers = [reader for reader in acls if peers == [reader.id]]
        if len(readers) == 1 and peers != [post.sender]:
            found[name] = readers[0]
    return found
