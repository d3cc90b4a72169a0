"""Finds an endpoint's DM durable. On an open mesh it also creates it, and again if it is lost."""

from __future__ import annotations

from cotal_sync._engine.connection import provision
from cotal_sync._engine.context import Context
from cotal_sync._engine.settings import InboxPosition
from cotal_sync._nats import jetstream, subjects
from cotal_sync._nats.connection import Connection
from cotal_sync._rules.receiving import AckFloor
from cotal_sync._wire import streams
from cotal_sync._wire.identity import actor_for
from cotal_sync._wire.jsontext import Json
from cotal_sync.errors import CotalError, DmBindRefusedError, DmDurableMissingError

_MAX_RECLAIMED = 4096
#: The default seconds without use after which the broker deletes an inbox. A private inbox can go
#: soon, since its own endpoint creates it again after a long outage.
_PRIVATE_THRESHOLD = 10.0
_LASTING_THRESHOLD = 24 * 3600.0
_LONGEST_CHECK = 30.0
#: The name of a consumer that nobody reads, and that only records a sequence: its start is past
#: every DM that an evicted inbox has delivered.
_EVICTION_MARK = "cotal_sync_evicted"
#: The key, in a private inbox's metadata, of the name whose next run inherits its DMs.
_NEXT_RUN_NAME = "cotal-sync.heir"


class DmDurable:
    """The broker's durable consumer behind an endpoint's inbox."""

    def __init__(self, ctx: Context) -> None:
        self._ctx = ctx
        self.stream = ctx.space.stream("DM")
        self.name = ctx.identity.consumer("dm")
        # Only a private inbox resumes from this endpoint's own position.
        self._position = ctx.inbox_position if ctx.identity.private else InboxPosition()
        self.ack_floor = self._position.ack_floor
        self._created: str | None = None
        #: The sequence at which the inbox begins, once it has been found.
        self.start = 1
        #: Whether it has been found in a cluster, where it can be behind its stream.
        self.may_lag = False
        self._last_delivery = 0
        #: Seconds between checks of the consumer. They come often enough to keep it from expiring.
        self.check_every = _LONGEST_CHECK
        #: Whether this private inbox outlives a crash, for the next run with this name to inherit.
        self.stays_for_next_run = False
        self.stream_created = self._position.stream_created
        self._info_subject = subjects.consumer_info(self.stream, self.name)

    async def find(self, conn: Connection) -> Json:
        if self._ctx.authed:
            info = await self._find_provisioned(conn)
        else:
            info = await self._find_or_create(conn)
            if self.stays_for_next_run and _NEXT_RUN_NAME not in info["config"].get("metadata", {}):
                config = info["config"] | self._lifetime()
                subject = subjects.consumer_create(self.stream, self.name, config["filter_subject"])
                info = await jetstream.api(
                    conn, subject, {"stream_name": self.stream, "config": config}
                )
        if info["created"] != self._created:
            self._created = info["created"]
            self.start = info["config"].get("opt_start_seq", 1)
            self.ack_floor = self._position.ack_floor = AckFloor(self.start)
        if threshold := info["config"].get("inactive_threshold"):
            self.check_every = min(_LONGEST_CHECK, threshold / 3e9)
        # A leaf node's greeting does not say that its hub is a cluster.
        self.may_lag = self.may_lag or jetstream.is_clustered(conn) or "cluster" in info
        floor = info["ack_floor"]["stream_seq"]
        self._last_delivery = info["delivered"]["consumer_seq"]
        self.ack_floor.reported(floor, self._last_delivery, info["num_ack_pending"])
        return info

    @property
    def exists(self) -> bool:
        """Whether this session has found it or created it."""
        return self._created is not None

    def redeliver(self, conn: Connection, seqs: range, excepted: set[int]) -> None:
        delivery = max(self._last_delivery, self.ack_floor.last_delivery)
        redeliver(conn, self.stream, self.name, seqs, delivery, excepted)

    async def note_start(self, conn: Connection) -> None:
        """Fix where the inbox begins, so that it can be created later and miss nothing."""
        stream = await provision.stream_info(conn, self.stream)
        start = self._config(stream).get("opt_start_seq", 1)
        self.ack_floor = self._position.ack_floor = AckFloor(start)
        self.stream_created = self._position.stream_created = stream["created"]

    async def last_dm_seq(self, conn: Connection, info: Json) -> int:
        """The sequence of the stream's last DM for the inbox that ``info`` describes, or 0."""
        last = await jetstream.last_message(conn, self.stream, info["config"]["filter_subject"])
        return int(last["seq"]) if last else 0

    async def has_undelivered(self, conn: Connection, info: Json) -> bool:
        """Whether the stream has a DM that the inbox which ``info`` describes has yet to deliver.

        ``num_pending`` does not tell. The broker's running count can stay too high after the last
        DM has been delivered, and in a cluster an inbox that is behind its stream looks empty.
        """
        return await self.last_dm_seq(conn, info) > _last_seq_passed(info)

    async def delete_if_private(self, conn: Connection, *, has_unhandled: bool) -> None:
        """An inbox with ``stays_for_next_run`` is not deleted while it has DMs."""
        if not (self._ctx.identity.private and self.exists):
            return
        if self.stays_for_next_run:
            info = await jetstream.find(conn, self._info_subject)
            if has_unhandled or info is None:
                return
            if (info["num_pending"] or self.may_lag) and await self.has_undelivered(conn, info):
                return
        await jetstream.find(conn, subjects.consumer_delete(self.stream, self.name))

    async def _find_provisioned(self, conn: Connection) -> Json:
        try:
            return await jetstream.api(conn, self._info_subject)
        except CotalError as error:
            if jetstream.is_transient(error):
                raise
            raise self.refusal(error) from None

    def refusal(self, error: CotalError) -> CotalError:
        if jetstream.has_code(error, jetstream.CONSUMER_NOT_FOUND):
            remedy = "mint the credential with --provision, or have the inbox provisioned again"
            if self._ctx.settings.connect_options.sentinel:
                # A space of signed-in users refuses `cotal auth mint`.
                remedy = "ask the mesh's operator to provision it for this bearer's actor"
            return DmDurableMissingError(
                f"the DM inbox {self.name} does not exist on {self.stream}; {remedy}",
                stream=self.stream,
                durable=self.name,
            )
        return DmBindRefusedError(
            f"could not bind the DM inbox {self.name}: {error}",
            stream=self.stream,
            durable=self.name,
        )

    async def _find_or_create(self, conn: Connection) -> Json:
        info = await jetstream.find(conn, self._info_subject)
        # An inbox that a sibling has made anew may be in a new stream.
        if info and self.stream_created and info["created"] == self._created:
            return info
        if not await jetstream.find(conn, subjects.stream_info(self.stream)):
            await provision.create_streams(self._ctx, conn)
        stream = await provision.stream_info(conn, self.stream)
        if info is None:
            missed = await self._first_missed(conn, stream)
            info = await self._create(conn, self._config(stream, missed))
        self.stream_created = self._position.stream_created = stream["created"]
        return info

    async def _first_missed(self, conn: Connection, stream: Json) -> int | None:
        """Where a service's new inbox starts, so that it gets the DMs sent while it had none.

        An earlier inbox may have delivered older DMs, and those must not come again. If it expired,
        it was unused for its ``inactive_threshold``, so it delivered no DM younger than that. If it
        was evicted, it delivered none past the eviction mark. A binary search of the stream finds
        the first DM that meets both conditions.
        """
        identity = self._ctx.identity
        if self.stream_created or identity.private or not identity.actor.startswith("svc_"):
            return None
        subject = self._config(stream)["filter_subject"]
        if await jetstream.next_message(conn, self.stream, subject, 0) is None:
            return None
        low = 1
        for info in await jetstream.list_consumers(conn, self.stream):
            if info["config"].get("filter_subject") == subject:
                return None  # Another lifecycle of this address has had them.
            if info["name"] == _EVICTION_MARK:
                low = info["config"].get("opt_start_seq", 1)
        unused_for = min(self._inactive_threshold(), _LASTING_THRESHOLD)
        cutoff = jetstream.read_time(stream["ts"]) - unused_for
        high = stream["state"]["last_seq"] + 1
        while low < high:
            middle = (low + high) // 2
            dm = await jetstream.next_message(conn, self.stream, subject, middle - 1)
            if dm is None or jetstream.read_time(dm["time"]) > cutoff:
                high = middle
            else:
                low = dm["seq"] + 1
        return low

    async def _create(self, conn: Connection, config: Json) -> Json:
        try:
            return await jetstream.ensure_consumer(conn, self.stream, config)
        except CotalError as error:
            if not jetstream.has_code(error, jetstream.TOO_MANY_CONSUMERS):
                raise
        await self._evict_unused(conn)
        return await jetstream.ensure_consumer(conn, self.stream, config)

    async def _evict_unused(self, conn: Connection) -> None:
        """Make room by deleting the empty inboxes that have gone unused for longest.

        A service that has a new name for each run leaves one behind every time, for a day.
        """
        consumers = await jetstream.list_consumers(conn, self.stream)
        is_marked = any(info["name"] == _EVICTION_MARK for info in consumers)
        wanted = (1 if is_marked else 2) + len(consumers) // 10
        evicted: list[Json] = []
        for info in sorted(filter(_is_unused, consumers), key=_last_used):
            if not await self.has_undelivered(conn, info):
                await jetstream.find(conn, subjects.consumer_delete(self.stream, info["name"]))
                evicted.append(info)
            if len(evicted) == wanted:
                break
        if evicted:
            await self._mark_eviction(conn, max(map(_last_seq_passed, evicted)) + 1)
            self._ctx.warn(
                "inboxes-evicted",
                f"{self.stream} had as many consumers as the broker allows, so {len(evicted)} "
                "empty inbox(es) with no reader were deleted early; give a service the same name "
                "in each run, or a shorter inactive_threshold",
            )

    async def _mark_eviction(self, conn: Connection, start: int) -> None:
        """Record the eviction, so that an evicted service does not get its handled DMs again."""
        ctx = self._ctx
        mark = await jetstream.find(conn, subjects.consumer_info(self.stream, _EVICTION_MARK))
        if mark:
            # Another newcomer may have evicted later inboxes since we listed them.
            start = max(start, _last_seq_passed(mark) + 1)
        nobody = f"local.{_EVICTION_MARK}"
        config = streams.dm_durable(ctx.space, _EVICTION_MARK, nobody, ctx.settings.ack_wait, start)
        config["inactive_threshold"] = streams.nanos(_LASTING_THRESHOLD)
        await jetstream.find(conn, subjects.consumer_delete(self.stream, _EVICTION_MARK))
        await jetstream.ensure_consumer(conn, self.stream, config)

    def _config(self, stream: Json, first_missed: int | None = None) -> Json:
        ctx = self._ctx
        after_last = stream["state"]["last_seq"] + 1
        if self.stream_created is None:
            start = first_missed or after_last
        elif self.stream_created == stream["created"]:
            start = min(self.ack_floor.start, after_last)
        else:
            start = 1
        config = streams.dm_durable(
            ctx.space, self.name, ctx.identity.id, ctx.settings.ack_wait, start
        )
        return config | self._lifetime()

    def _lifetime(self) -> Json:
        """The part of the consumer's config that says what becomes of it when its reader goes."""
        config: Json = {"inactive_threshold": streams.nanos(self._inactive_threshold())}
        if self.stays_for_next_run:
            config["metadata"] = {_NEXT_RUN_NAME: actor_for(self._ctx.settings.name)}
        return config

    def _inactive_threshold(self) -> float:
        is_brief = self._ctx.identity.private and not self.stays_for_next_run
        default = _PRIVATE_THRESHOLD if is_brief else _LASTING_THRESHOLD
        return self._ctx.settings.inactive_threshold or default


def redeliver(
    conn: Connection, stream: str, name: str, seqs: range, delivery: int, excepted: set[int]
) -> None:
    """Nak DMs that this process does not hold, so that they come again before their ack wait.

    The broker ignores a nak for a DM that is not unacknowledged. It also ignores a delivery number
    at or below its ack floor, so ``delivery`` should be the newest.
    """
    # A long range is mostly other inboxes' DMs, so only its two ends are tried.
    half = _MAX_RECLAIMED // 2
    for seq in (*seqs[:half], *seqs[half:][-half:]):
        if seq not in excepted:
            conn.publish(subjects.ack(stream, name, seq, delivery), b"-NAK")


def previous_owner(info: Json, name: str) -> str | None:
    """The address of the inbox that ``info`` describes, if a run with this name may inherit it."""
    config = info["config"]
    if config.get("metadata", {}).get(_NEXT_RUN_NAME) != actor_for(name):
        return None
    return ".".join(config.get("filter_subject", "").split(".")[-3:-1])


def _is_unused(info: Json) -> bool:
    """Whether an inbox is empty, has no reader, and has a lifetime that nobody chose."""
    by_default = info["config"].get("inactive_threshold") == streams.nanos(_LASTING_THRESHOLD)
    in_use = info["num_waiting"] or info["num_pending"] or info["num_ack_pending"]
    return by_default and info["name"].startswith("dm_") and not in_use


def _last_seq_passed(info: Json) -> int:
    """The stream's sequence up to which a consumer has nothing more to deliver."""
    return int(max(info["delivered"]["stream_seq"], info["config"].get("opt_start_seq", 1) - 1))


def _last_used(info: Json) -> float:
    return jetstream.read_time(info["delivered"].get("last_active") or info["created"])
