"""The channel registry: each channel's policy, and the list of channels."""

from __future__ import annotations

import asyncio
from collections import Counter
from collections.abc import Collection, Mapping

from attrs import asdict

from cotal_sync._engine.connection import provision
from cotal_sync._engine.context import Context
from cotal_sync._engine.watches import BucketWatches, read_bucket
from cotal_sync._nats import jetstream, subjects
from cotal_sync._nats.connection import Connection
from cotal_sync._nats.watch import Entry
from cotal_sync._wire.names import is_concrete, parse_subject, quoted
from cotal_sync._wire.registry import (
    DEFAULTS_KEY,
    ChannelConfig,
    ChannelInfo,
    Policy,
    read_entry,
    resolve_policy,
)
from cotal_sync.errors import BadMessageError, BrokerError

# Each answer may be as large as a message, and a broker disconnects a client that is 64 MB behind.
_READS_AT_ONCE = 32

#: Each key's entry, or None where it is missing, deleted or invalid.
_Entries = Mapping[str, ChannelConfig | None]


class ChannelRegistry:
    """A view of the bucket in which each channel's policy is registered."""

    def __init__(self, ctx: Context) -> None:
        self._ctx = ctx
        self._entries: dict[str, ChannelConfig | None] = {}
        self._read_slots = asyncio.Semaphore(_READS_AT_ONCE)
        self._watches = BucketWatches(ctx, "channels", self._on_entry)

    def bind(self, conn: Connection) -> None:
        """Only ``list_channels`` reads the watch, so its first call starts the watch."""
        self._entries = {}
        self._watches.use(conn)

    async def retire(self) -> None:
        await self._watches.retire()

    async def policies(self, conn: Connection, channels: Collection[str]) -> dict[str, Policy]:
        """Read each channel's policy afresh, so that no replay follows an outdated setting."""
        entries = await self._read_many(conn, [DEFAULTS_KEY, *filter(is_concrete, channels)])
        defaults = entries[DEFAULTS_KEY]
        return {channel: resolve_policy(entries.get(channel), defaults) for channel in channels}

    async def policy(self, conn: Connection, channel: str) -> Policy:
        return (await self.policies(conn, [channel]))[channel]

    async def list_channels(self) -> list[ChannelInfo]:
        return await self._ctx.connections.retrying(self._list_channels)

    async def _list_channels(self, conn: Connection) -> list[ChannelInfo]:
        entries, counts = await asyncio.gather(self._all_entries(conn), self._count_posts(conn))
        registered = {key for key, entry in entries.items() if entry and is_concrete(key)}
        listed = []
        for channel in sorted(registered | counts.keys()):
            entry = entries.get(channel)
            policy = resolve_policy(entry, entries.get(DEFAULTS_KEY))
            listed.append(ChannelInfo(channel, counts[channel], config=entry, **asdict(policy)))
        return listed

    def _on_entry(self, entry: Entry) -> None:
        self._entries[entry.key] = self._decode(entry.key, entry.value)

    def _decode(self, key: str, value: bytes | None) -> ChannelConfig | None:
        try:
            return None if value is None else read_entry(value)
        except BadMessageError as error:
            message = f"ignored the registry entry {quoted(key)}: {error}"
            self._ctx.warning(BadMessageError(message, reason=error.reason))
            return None

    async def _read_many(self, conn: Connection, keys: list[str]) -> _Entries:
        entries = await asyncio.gather(*(self._read(conn, key) for key in keys))
        return dict(zip(keys, entries, strict=True))

    async def _read(self, conn: Connection, key: str) -> ChannelConfig | None:
        space = self._ctx.space
        stream = space.bucket_stream("channels")
        subject = space.key_subject("channels", key)
        async with self._read_slots:
            return self._decode(key, await jetstream.read_key(conn, stream, subject))

    async def _all_entries(self, conn: Connection) -> _Entries:
        ctx = self._ctx
        watches = ctx.features.watch_presence and ctx.features.watch_channels
        if watches and not ctx.settings.read_once:
            info = await provision.open_bucket(ctx, conn, "channels")
            if info["created"] != self._watches.created:
                self._entries = {}  # A recreated bucket has no tombstones for the old keys.
            await self._watches.catch_up(conn)
            return self._entries
        stream = ctx.space.bucket_stream("channels")
        is_observer = ctx.credential and ctx.credential.is_observing_bearer
        if not (is_observer or ctx.exclusions()(subjects.direct_get(stream))):
            found, _ = await read_bucket(ctx, conn, "channels", self._decode)
            return {key: entry for key, (entry, _) in found.items()}
        # An observer has no Direct Get, but it may list the keys and read each one, more slowly.
        keys = [subject.split(".", 2)[2] for subject in await self._subjects(conn, stream)]
        return await self._read_many(conn, keys)

    async def _count_posts(self, conn: Connection) -> Counter[str]:
        counts: Counter[str] = Counter()
        for subject, count in (await self._subjects(conn, self._ctx.space.stream("CHAT"))).items():
            if address := parse_subject(subject):
                counts[address.target] += count
        return counts

    async def _subjects(self, conn: Connection, stream: str) -> dict[str, int]:
        """The number of messages on each subject of a stream."""
        counts: dict[str, int] = {}
        offset = 0
        while True:
            request = {"subjects_filter": ">", "offset": offset}
            try:
                info = await provision.stream_info(conn, stream, request)
            except BrokerError as error:
                if self._ctx.authed or not jetstream.has_code(error, jetstream.STREAM_NOT_FOUND):
                    raise
                return {}  # Nobody has used this open space yet.
            page = info["state"].get("subjects") or {}
            counts |= page
            offset += len(page)
            if not page or offset >= info.get("total", 0):
                return counts
