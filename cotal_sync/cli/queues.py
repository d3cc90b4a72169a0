"""The ``queues`` command, whose figures ``doctor`` judges too."""

from __future__ import annotations

import argparse
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Literal

import attrs
from attrs import frozen

from cotal_sync._nats import subjects
from cotal_sync._wire import names
from cotal_sync._wire.grants import INBOX_NAME
from cotal_sync._wire.identity import actor_for
from cotal_sync._wire.jsontext import Json
from cotal_sync._wire.presence import Presence
from cotal_sync.cli import output, target
from cotal_sync.cli.probe import Probe
from cotal_sync.errors import StoreError
from cotal_sync.types import TurnCounts

Problem = Literal["blocked", "missing", "no-inbox", "unheld", "not-taken"]
NOTES: dict[Problem, str] = {
    "blocked": "blocked by unacknowledged messages",
    "missing": "it does not exist",
    "no-inbox": "no inbox; counts all its stored DMs, read or not",
    "unheld": "nobody holds it",
    "not-taken": "nobody is taking from it",
}
#: Every caller that has come and gone leaves an address with no inbox, so a mesh has thousands.
_MOST_WITHOUT_INBOX = 20


@frozen
class Queue:
    """A role's queue or an inbox. A figure is None where the credential may not see it."""

    kind: Literal["role", "inbox"]
    #: The role, or the id that the inbox belongs to.
    name: str
    waiting: int | None
    in_flight: int | None
    redelivered: int | None
    #: The live peers with the role or the inbox, or None if the roster may not be read.
    holders: tuple[str, ...] | None
    problem: Problem | None


def read_queues(probe: Probe, roster: Iterable[Presence] | None) -> list[Queue]:
    live = None if roster is None else [peer for peer in roster if peer.status != "offline"]
    return _role_queues(probe, live) + _inboxes(probe, live)


def describe_unseen(probe: Probe) -> str | None:
    """What the credential hides from ``read_queues``, or None if it hides nothing."""
    tasks = probe.space.stream("TASK")
    unseen = []
    if not _may_list_consumers(probe, probe.space.stream("DM")):
        unseen.append("others' inboxes")
    if not _may_count_tasks(probe):
        unseen.append("tasks for roles that it does not hold (one with any role can count them)")
    elif not _may_list_consumers(probe, tasks):
        unseen.append("whether other roles' tasks are in flight")
    return f"this credential cannot see {', or '.join(unseen)}" if unseen else None


def describe_turns(name: str, counts: TurnCounts) -> str:
    figures = ", ".join(f"{count} {state}" for state, count in counts.items())
    return f"turns of {name!r} in the store: {figures}"


def is_blocked(consumer: Json) -> bool:
    """Whether a consumer has so many unacknowledged messages that the broker delivers no more."""
    return bool(0 < consumer["config"].get("max_ack_pending", 0) <= consumer["num_ack_pending"])


def _role_queues(probe: Probe, live: Sequence[Presence] | None) -> list[Queue]:
    stream = probe.space.stream("TASK")
    stored = _stored_tasks(probe)
    listed = _list_consumers(probe, stream)
    roles = {name.removeprefix("svc_") for name in listed or () if name.startswith("svc_")}
    roles |= {*(stored or ()), *probe.roles}
    roles |= {peer.card.role for peer in live or () if peer.card.role}
    queues = []
    # A peer's card can hold any text, which must not get into a subject.
    for role in sorted(role for role in roles if re.fullmatch(names.SEGMENT, role)):
        subject = subjects.consumer_info(stream, f"svc_{role}")
        is_visible = probe.may_publish(subject) and (role in probe.roles or not probe.is_bearer)
        if listed is not None:
            info = listed.get(f"svc_{role}")
        else:
            info = probe.info(subject) if is_visible else None
        holders = _names(live, [peer for peer in live or () if peer.card.role == role])
        if info:
            queues.append(_describe("role", role, info, holders))
        else:
            waiting = None if stored is None else stored[role]
            taken = 0 if is_visible else None
            problem: Problem | None = None
            if holders == ():
                problem = "unheld"
            elif is_visible and waiting:
                problem = "not-taken"
            queues.append(Queue("role", role, waiting, taken, taken, holders, problem))
    return queues


def _inboxes(probe: Probe, live: Sequence[Presence] | None) -> list[Queue]:
    stream = probe.space.stream("DM")
    listed = _list_consumers(probe, stream)
    sees_all = listed is not None
    if listed is None:
        own = probe.identity.consumer("dm")
        subject = subjects.consumer_info(stream, own)
        if not (INBOX_NAME.fullmatch(own) and probe.may_publish(subject, ("agent", "dm-reader"))):
            return []
        info = probe.info(subject)
        if info is None:
            return [Queue("inbox", probe.identity.id, None, None, None, None, "missing")]
        listed = {own: info}
    by_id = {peer.card.id: peer for peer in live or ()}
    queues = []
    for name, info in sorted(listed.items()):
        if found := INBOX_NAME.fullmatch(name):
            address = f"{found[1]}.{found[2]}"
            peer = by_id.get(address)
            readers = [peer] if peer and peer.lifecycle_uid in (None, found[3]) else []
            queues.append(_describe("inbox", address, info, _names(live, readers)))
    if sees_all and probe.may_publish(subjects.stream_info(stream), ()):
        queues += _without_inbox(probe, {queue.name for queue in queues}, live)
    return queues


def _without_inbox(
    probe: Probe, with_inbox: set[str], live: Sequence[Presence] | None
) -> list[Queue]:
    """The other addresses that DMs are stored for. The stream keeps a DM after it is read."""
    received: Counter[str] = Counter()
    senders = set()
    for route, count in _count_stored(probe, "DM", "inst").items():
        tokens = route.split(".")
        received[".".join(tokens[:2])] += count
        senders.add(".".join(tokens[2:]))
    del received[f"local.{actor_for(target.NAME)}"]  # These are the answers to `cotal-sync ask`.
    # An address that has sent a DM did exist, so the likely misspellings come first.
    addresses = sorted(received.keys() - with_inbox, key=lambda each: (each in senders, each))
    queues = []
    for address in addresses:
        holders = _names(live, [peer for peer in live or () if peer.card.id == address])
        queues.append(Queue("inbox", address, received[address], 0, 0, holders, "no-inbox"))
    return queues


def _describe(
    kind: Literal["role", "inbox"], name: str, info: Json, holders: tuple[str, ...] | None
) -> Queue:
    waiting = info["num_pending"]
    in_flight = info["num_ack_pending"]
    # A caller or a DM-only reader has no roster row, but its open pull shows that it is there.
    is_pulled = info["num_waiting"] > 0
    problem: Problem | None = None
    if is_blocked(info):
        problem = "blocked"
    elif holders == () and not is_pulled and (kind == "role" or waiting or in_flight):
        problem = "unheld"
    elif waiting and not (in_flight or is_pulled):
        problem = "not-taken"
    return Queue(kind, name, waiting, in_flight, info["num_redelivered"], holders, problem)


def _names(live: Sequence[Presence] | None, peers: list[Presence]) -> tuple[str, ...] | None:
    return None if live is None else tuple(peer.card.name for peer in peers)


def _may_list_consumers(probe: Probe, stream: str) -> bool:
    return probe.may_publish(subjects.consumer_list(stream), ())


def _may_count_tasks(probe: Probe) -> bool:
    subject = subjects.stream_info(probe.space.stream("TASK"))
    return probe.may_publish(subject, ("agent",) if probe.roles else ())


def _list_consumers(probe: Probe, stream: str) -> dict[str, Json] | None:
    """Every consumer of a stream by its name, or None if they may not be listed."""
    if not _may_list_consumers(probe, stream):
        return None
    consumers = probe.pages(subjects.consumer_list(stream), {}, lambda page: page["consumers"])
    return {info["name"]: info for info in consumers}


def _stored_tasks(probe: Probe) -> Counter[str] | None:
    """How many tasks each role has that are not done. This sees roles that have no consumer."""
    if not _may_count_tasks(probe):
        return None
    counts: Counter[str] = Counter()
    for route, count in _count_stored(probe, "TASK", "svc").items():
        counts[route.partition(".")[0]] += count
    return counts


def _count_stored(probe: Probe, stream: Literal["DM", "TASK"], token: str) -> dict[str, int]:
    """A stream's message counts, by what follows ``token`` in the subject: target, then sender."""
    subject = subjects.stream_info(probe.space.stream(stream))
    prefix = f"{probe.space.root}.{token}."
    request = {"subjects_filter": prefix + ">"}
    counts = probe.pages(subject, request, lambda page: page["state"].get("subjects", {}).items())
    return {name.removeprefix(prefix): count for name, count in counts}


def queues(args: argparse.Namespace) -> None:
    """Show what is waiting in each role's queue and each inbox, and who holds it."""
    mesh = target.Target(args.link, args, only_looks=True)
    with mesh.reader() as endpoint:
        probe = Probe(endpoint, mesh)
        queues = read_queues(probe, probe.roster())
        unseen = describe_unseen(probe)
        turns = _count_turns(probe)
    if args.json:
        rows = list(map(attrs.asdict, queues))
        output.show_json(
            {"space": endpoint.space, "queues": rows, "turns": turns, "unseen": unseen}
        )
        return
    left_out = set([queue for queue in queues if queue.problem == "no-inbox"][_MOST_WITHOUT_INBOX:])
    if queues:
        heads = ("KIND", "NAME", "WAITING", "IN FLIGHT", "REDELIVERED", "HELD BY", "NOTE")
        output.show_table(heads, (_table_row(queue) for queue in queues if queue not in left_out))
    else:
        output.show(f"no queue or inbox is to be seen in the space {endpoint.space!r}")
    if left_out:
        output.show(f"{len(left_out)} more address(es) have DMs and no inbox; --json lists all")
    if turns and any(turns.values()):
        summary = describe_turns(probe.settings.name, turns)
        output.show(f"{summary}; `cotal-sync conversations` lists them")
    if unseen:
        output.show(unseen)


def _count_turns(probe: Probe) -> TurnCounts | None:
    """None if the store cannot be read, which must not hide the broker's queues."""
    try:
        return probe.turns().counts
    except StoreError as error:
        output.complain(error)
        return None


def _table_row(queue: Queue) -> tuple[str | None, ...]:
    counts = (queue.waiting, queue.in_flight, queue.redelivered)
    figures = ("?" if count is None else str(count) for count in counts)
    holders = "?" if queue.holders is None else ", ".join(queue.holders)
    return queue.kind, queue.name, *figures, holders, queue.problem and NOTES[queue.problem]
