"""The ``queues`` command, and the view of a mesh that it shares with ``doctor``."""

from __future__ import annotations

import re
from argparse import Namespace
from collections import Counter
from collections.abc import Callable, Collection
from functools import partial
from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import asdict

from cotal_sync._nats import subjects
from cotal_sync._turns import report
from cotal_sync._wire import names
from cotal_sync._wire.grants import INBOX_NAME
from cotal_sync._wire.identity import actor_for
from cotal_sync._wire.jsontext import Json
from cotal_sync._wire.presence import Presence
from cotal_sync.cli import output, target
from cotal_sync.endpoint import CotalEndpoint
from cotal_sync.errors import CotalTimeoutError, StoreError
from cotal_sync.types import TurnCounts

#: The profiles of bearer that may read the roster and the channels, and those that have an inbox.
ONLOOKERS = ("agent", "observer", "admin")
INBOX_READERS = ("agent", "dm-reader")

Problem = Literal["blocked", "missing", "no-inbox", "unheld", "not-taken", None]
NOTES: dict[Problem, str] = {
    "blocked": "blocked by unacknowledged messages",
    "missing": "it does not exist",
    "no-inbox": "no inbox; counts all its stored DMs, read or not",
    "unheld": "nobody holds it",
    "not-taken": "nobody is taking from it",
}
#: Every caller that has come and gone leaves an address with no inbox, so a mesh has thousands.
_MOST_WITHOUT_INBOX = 20

#: The peers that are online, or None if the roster may not be read or is not current.
_Live = list[Presence] | None


class Probe:
    """A view of a mesh that changes nothing, and asks the broker only what the login may ask."""

    def __init__(self, endpoint: CotalEndpoint, args: Namespace) -> None:
        self.endpoint = endpoint
        self._args = args
        self._sessions = endpoint._sessions
        self.config = self._sessions.complete_config()
        self.space = space = self.config.settings.space
        login = self._sessions.login()
        self.identity = login.identity
        self.credential = login.credential
        self.grants = endpoint.grants
        #: A bearer lists no permissions, so they are inferred from its profile.
        self.is_bearer = self.credential is not None and self.credential.key is None
        #: The roles whose queues the credential holds.
        self.roles = self.grants.roles or tuple(filter(None, [self.identity.role]))
        self.may_write_row = self.may_publish(space.key_subject("presence", self.identity.id))
        may_send_dms = self.may_publish(space.delivery_subject("dm", self.identity.id, "*.*"))
        #: Whether the credential is meant for a peer, rather than for an onlooker.
        self.is_agent = self.may_write_row or may_send_dms

    def may_publish(self, subject: str, bearers: tuple[str, ...] = ("agent",)) -> bool:
        """Whether the login may publish there. A bearer may if its profile is in ``bearers``."""
        if self.is_bearer:
            return self.grants.profile in bearers
        return not (self.credential and self.credential.pub.excludes(subject))

    def may_subscribe(self, subject: str) -> bool:
        return not (self.credential and self.credential.sub.excludes(subject))

    def live_peers(self) -> _Live:
        stream = self.space.bucket_stream("presence")
        info = subjects.stream_info(stream)
        watch = subjects.consumer_create(stream, "any", self.space.key_subject("presence", ">"))
        may_read = self.may_publish(watch, ONLOOKERS) and self.may_publish(info, ONLOOKERS)
        if not (may_read and self.info(info)):
            return None
        # Prefer a Direct Get, since a watch may leave its consumer behind.
        if self.may_publish(subjects.direct_get(stream)):
            roster = self.endpoint.roster()
        elif self.is_bearer:
            return None  # A watch ends by deleting its consumer, which a bearer may be refused.
        else:
            with target.onlooker(self._args) as watcher:
                roster = watcher.roster()
        return [peer for peer in roster if peer.status != "offline"] if roster.view.fresh else None

    def turns(self) -> report.TurnReport:
        """How the turns of this identity stand in its store."""
        return report.make(target.connect(self.endpoint), self._sessions.deadline(None))

    def info(self, subject: str, request: Json | None = None) -> Json | None:
        """JetStream's description of a stream or a consumer, or None if there is none."""
        deadline = self._sessions.deadline(None)
        session = self._sessions.connected(deadline)
        work = partial(session.engine.broker_info, subject, request)
        stream = subject.split(".")[4]
        try:
            return session.call(f"asking about the stream {stream}", work, deadline)
        except CotalTimeoutError:
            if self.endpoint.health()["server"] is None:
                raise
            raise CotalTimeoutError(
                f"the broker is connected, but the stream {stream} did not answer in time; "
                "in a cluster, its node may be down"
            ) from None

    def pages(
        self, subject: str, request: Json, items_of: Callable[[Json], Collection[Any] | None]
    ) -> list[Any]:
        """All the items of a list that JetStream gives a page at a time."""
        items: list[Any] = []
        while page := self.info(subject, request | {"offset": len(items)}):
            items += (more := items_of(page) or ())
            if not more or len(items) >= page["total"]:
                break
        return items

    def consumers(self, stream: str) -> dict[str, Json] | None:
        """Every consumer of a stream by its name, or None if they may not be listed."""
        subject = subjects.consumer_list(stream)
        if not self.may_publish(subject, ()):
            return None
        listed = self.pages(subject, {}, lambda page: page["consumers"])
        return {info["name"]: info for info in listed}

    def count_stored(
        self, stream: str, token: str, bearers: tuple[str, ...]
    ) -> dict[str, int] | None:
        """A stream's message counts, or None if they may not be read.

        They are by what follows ``token`` in the subject: the target, and then the sender.
        """
        subject = subjects.stream_info(stream)
        if not self.may_publish(subject, bearers):
            return None
        prefix = f"{self.space.root}.{token}."
        request = {"subjects_filter": prefix + ">"}
        pairs = self.pages(subject, request, lambda page: page["state"].get("subjects", {}).items())
        return {name.removeprefix(prefix): count for name, count in pairs}


class Queue(Struct, frozen=True):
    """A role's queue or an inbox. A figure is None where the credential may not see it."""

    kind: Literal["role", "inbox"]
    #: The role, or the id that the inbox belongs to.
    name: str
    waiting: int | None
    in_flight: int | None
    redelivered: int | None
    #: The live peers with the role or the inbox, or None if the roster may not be read.
    holders: tuple[str, ...] | None
    problem: Problem


def read_queues(probe: Probe) -> tuple[list[Queue], str | None]:
    """The queues and inboxes, and what the credential hides, if anything."""
    live = probe.live_peers()
    tasks = probe.space.stream("TASK")
    stored = probe.count_stored(tasks, "svc", ("agent",) if probe.roles else ())
    takers = probe.consumers(tasks)
    inboxes = probe.consumers(probe.space.stream("DM"))
    found = _role_queues(probe, live, stored, takers) + _inboxes(probe, live, inboxes)
    unseen = ["others' inboxes"] if inboxes is None else []
    if stored is None:
        unseen.append("tasks for roles that it does not hold (one with any role can count them)")
    elif takers is None:
        unseen.append("whether other roles' tasks are in flight")
    return found, f"this credential cannot see {', or '.join(unseen)}" if unseen else None


def _role_queues(
    probe: Probe, live: _Live, stored: dict[str, int] | None, listed: dict[str, Json] | None
) -> list[Queue]:
    # The stream has the tasks that are not done, also those of a role that has no consumer.
    undone: Counter[str] = Counter()
    for route, count in (stored or {}).items():
        undone[route.partition(".")[0]] += count
    roles = {name.removeprefix("svc_") for name in listed or () if name.startswith("svc_")}
    roles |= {*undone, *probe.roles, *(peer.card.role for peer in live or () if peer.card.role)}
    queues = []
    # A peer's card can hold any text, which must not get into a subject.
    for role in sorted(role for role in roles if re.fullmatch(names.SEGMENT, role)):
        subject = subjects.consumer_info(probe.space.stream("TASK"), f"svc_{role}")
        is_visible = probe.may_publish(subject, ("agent",) if role in probe.roles else ())
        if listed is not None:
            info = listed.get(f"svc_{role}")
        else:
            info = probe.info(subject) if is_visible else None
        holders = _names(live, [peer for peer in live or () if peer.card.role == role])
        if info:
            queues.append(_describe("role", role, info, holders))
        else:
            waiting = None if stored is None else undone[role]
            taken = 0 if is_visible else None
            problem: Problem = None
            if holders == ():
                problem = "unheld"
            elif is_visible and waiting:
                problem = "not-taken"
            queues.append(Queue("role", role, waiting, taken, taken, holders, problem))
    return queues


def _inboxes(probe: Probe, live: _Live, listed: dict[str, Json] | None) -> list[Queue]:
    stream = probe.space.stream("DM")
    stored = None if listed is None else probe.count_stored(stream, "inst", ())
    if listed is None:
        own = probe.identity.consumer("dm")
        subject = subjects.consumer_info(stream, own)
        if not (INBOX_NAME.fullmatch(own) and probe.may_publish(subject, INBOX_READERS)):
            return []
        if (info := probe.info(subject)) is None:
            return [Queue("inbox", probe.identity.id, None, None, None, None, "missing")]
        listed = {own: info}
    by_id = {peer.card.id: [peer] for peer in live or ()}
    queues = []
    for name, info in sorted(listed.items()):
        if found := INBOX_NAME.fullmatch(name):
            address = f"{found[1]}.{found[2]}"
            peers = by_id.get(address, [])
            readers = [peer for peer in peers if peer.lifecycle_uid in (None, found[3])]
            queues.append(_describe("inbox", address, info, _names(live, readers)))

    # Add the other addresses that DMs are stored for. The stream keeps a DM after it is read.
    received: Counter[str] = Counter()
    senders = set()
    for route, count in (stored or {}).items():
        tokens = route.split(".")
        received[".".join(tokens[:2])] += count
        senders.add(".".join(tokens[2:]))
    del received[f"local.{actor_for(target.NAME)}"]  # These are the answers to `cotal-sync ask`.
    addresses = received.keys() - {queue.name for queue in queues}
    # An address that has sent a DM did exist, so the likely misspellings come first.
    for address in sorted(addresses, key=lambda each: (each in senders, each)):
        holders = _names(live, by_id.get(address, []))
        queues.append(Queue("inbox", address, received[address], 0, 0, holders, "no-inbox"))
    return queues


def _describe(
    kind: Literal["role", "inbox"], name: str, info: Json, holders: tuple[str, ...] | None
) -> Queue:
    waiting = info["num_pending"]
    in_flight = info["num_ack_pending"]
    # A caller or a DM-only reader has no roster row, but its open pull shows that it is there.
    is_pulled = info["num_waiting"] > 0
    problem: Problem = None
    if is_blocked(info):
        problem = "blocked"
    elif holders == () and not is_pulled and (kind == "role" or waiting or in_flight):
        problem = "unheld"
    elif waiting and not (in_flight or is_pulled):
        problem = "not-taken"
    return Queue(kind, name, waiting, in_flight, info["num_redelivered"], holders, problem)


def is_blocked(consumer: Json) -> bool:
    """Whether a consumer has so many unacknowledged messages that the broker delivers no more."""
    return bool(0 < consumer["config"].get("max_ack_pending", 0) <= consumer["num_ack_pending"])


def _names(live: _Live, peers: list[Presence]) -> tuple[str, ...] | None:
    return None if live is None else tuple(peer.card.name for peer in peers)


def describe_turns(probe: Probe, counts: TurnCounts) -> str:
    figures = ", ".join(f"{count} {state}" for state, count in counts.items())
    return f"turns of {probe.config.settings.name!r} in the store: {figures}"


def queues(args: Namespace) -> None:
    """Show what is waiting in each role's queue and each inbox, and who holds it."""
    with target.reader(args) as endpoint:
        probe = Probe(endpoint, args)
        found, unseen = read_queues(probe)
        try:
            turns = probe.turns().counts
        except StoreError as error:  # A broken store must not hide the broker's queues.
            output.complain(error)
            turns = None
    # The addresses with no inbox come last.
    left_out = [queue for queue in found if queue.problem == "no-inbox"][_MOST_WITHOUT_INBOX:]
    heads = ("KIND", "NAME", "WAITING", "IN FLIGHT", "REDELIVERED", "HELD BY", "NOTE")
    table = output.table(heads, map(_table_row, found[: len(found) - len(left_out)]))
    lines = [table or f"no queue or inbox is to be seen in the space {endpoint.space!r}"]
    if left_out:
        lines.append(f"{len(left_out)} more address(es) have DMs and no inbox; --json lists all")
    if turns and any(turns.values()):
        lines.append(f"{describe_turns(probe, turns)}; `cotal-sync conversations` lists them")
    if unseen:
        lines.append(unseen)
    rows = [asdict(queue) for queue in found]
    value = {"space": endpoint.space, "queues": rows, "turns": turns, "unseen": unseen}
    output.report(args, value, "\n".join(lines))


def _table_row(queue: Queue) -> tuple[object, ...]:
    counts = (queue.waiting, queue.in_flight, queue.redelivered)
    figures = ("?" if count is None else count for count in counts)
    holders = "?" if queue.holders is None else ", ".join(queue.holders)
    return queue.kind, queue.name, *figures, holders, NOTES.get(queue.problem)
