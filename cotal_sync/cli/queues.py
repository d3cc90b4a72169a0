"""Show what is waiting in each role's queue and each inbox, and who holds it."""

from __future__ import annotations

import argparse

import attrs

from cotal_sync.cli import output, target
from cotal_sync.cli.inspection import Problem, Queue, describe_unseen, read_queues
from cotal_sync.cli.probe import Probe

NOTES: dict[Problem, str] = {
    "blocked": "blocked by unacknowledged messages",
    "missing": "it does not exist",
    "no-inbox": "no inbox; counts all its stored DMs, read or not",
    "unheld": "nobody holds it",
    "not-taken": "nobody is taking from it",
}
#: Every caller that has come and gone leaves such an address, so a busy mesh has thousands.
_MOST_WITHOUT_INBOX = 20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    target.add_link(parser)
    target.add_options(parser)


def run(args: argparse.Namespace) -> int:
    mesh = target.Target(args.link, args, only_looks=True)
    with mesh.caller(**target.READ_ONLY) as endpoint:
        probe = Probe(endpoint, mesh)
        queues = read_queues(probe, probe.roster())
        unseen = describe_unseen(probe)
    if args.json:
        rows = list(map(attrs.asdict, queues))
        output.show_json({"space": endpoint.space, "queues": rows, "unseen": unseen})
        return 0
    left_out = set([queue for queue in queues if queue.problem == "no-inbox"][_MOST_WITHOUT_INBOX:])
    if queues:
        heads = ("KIND", "NAME", "WAITING", "IN FLIGHT", "REDELIVERED", "HELD BY", "NOTE")
        output.show_table(heads, (_describe(queue) for queue in queues if queue not in left_out))
    else:
        output.show(f"no queue or inbox is to be seen in the space {endpoint.space!r}")
    if left_out:
        output.show(f"{len(left_out)} more address(es) have DMs and no inbox; --json lists all")
    if unseen:
        output.show(unseen)
    return 0


def _describe(queue: Queue) -> tuple[str | None, ...]:
    counts = (queue.waiting, queue.in_flight, queue.redelivered)
    figures = ("?" if count is None else str(count) for count in counts)
    holders = "?" if queue.holders is None else ", ".join(queue.holders)
    return queue.kind, queue.name, *figures, holders, queue.problem and NOTES[queue.problem]
