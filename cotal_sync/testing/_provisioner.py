"""Sets up a space and its agents' durables, as ``cotal up`` and ``cotal auth mint`` do."""

from __future__ import annotations

from msgspec import Struct

from cotal_sync._nats import jetstream, subjects
from cotal_sync._nats.connection import Connection
from cotal_sync._wire import jsontext, streams
from cotal_sync._wire.jsontext import Json
from cotal_sync._wire.names import Space
from cotal_sync.testing._profiles import Holder

_DELIVERY_TTL = 30.0


class Provisioner(Struct, frozen=True):
    """A stand-in for the set-up that Cotal's command line does."""

    space: Space
    presence_ttl: float
    ack_wait: float

    async def set_up_space(self, conn: Connection) -> None:
        ttls = {"presence": self.presence_ttl, "channels": 0, "delivery": _DELIVERY_TTL, "acl": 0}
        buckets = [streams.bucket(self.space, kind, ttl) for kind, ttl in ttls.items()]
        for config in buckets + streams.message_streams(self.space):
            await jetstream.ensure_stream(conn, config)

    async def set_up_agent(self, conn: Connection, holder: Holder) -> None:
        space = self.space
        dms = await jetstream.api(conn, subjects.stream_info(space.stream("DM")))
        start = dms["state"]["last_seq"] + 1
        inbox = streams.dm_durable(space, holder.consumer("dm"), holder.id, self.ack_wait, start)
        durables = {"DM": inbox}
        if holder.read:
            copies = f"{space.root}.dlv.{holder.id}.{holder.lifecycle_uid}"
            durables["DLV"] = streams.durable(holder.consumer("dlv"), copies, self.ack_wait)
        if holder.role:
            durables["TASK"] = streams.role_durable(space, holder.role, self.ack_wait)
        for kind, config in durables.items():
            await jetstream.ensure_consumer(conn, space.stream(kind), config)
        if holder.profile == "agent":
            await self._record_acl(conn, holder)
        if holder.issued:
            await self._record_issuance(conn, holder)

    async def _record_issuance(self, conn: Connection, holder: Holder) -> None:
        ref = {
            "space": self.space.name,
            "owner": holder.owner,
            "actor": holder.actor,
            "uid": holder.lifecycle_uid,
            "generation": holder.generation,
        }
        key = f"accepted.v1.{holder.accepted_token}"
        await self.put(conn, "accepted", key, {"version": 1, "ref": ref})

    async def _record_acl(self, conn: Connection, holder: Holder) -> None:
        """Record what a holder may read, and purge its older rows: the daemon needs exactly one."""
        purge = subjects.stream_purge(self.space.bucket_stream("acl"))
        rows = self.space.key_subject("acl", f"{holder.id}.*")
        key = f"{holder.id}.{holder.lifecycle_uid}"
        await self.put(conn, "acl", key, {"allowSubscribe": holder.read})
        await jetstream.api(conn, purge, {"filter": rows, "keep": 1})

    async def put(self, conn: Connection, bucket: str, key: str, value: Json) -> None:
        await jetstream.ensure_stream(conn, streams.bucket(self.space, bucket))
        subject = self.space.key_subject(bucket, key)
        jetstream.read_answer(subject, await conn.request(subject, jsontext.dump(value)))
