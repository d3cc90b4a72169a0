"""List who is on a mesh."""

from __future__ import annotations

import argparse

from cotal_sync._notebook.markup import age
from cotal_sync._wire.presence import Presence
from cotal_sync.cli import output, target
from cotal_sync.values import Roster, presence_ages


def add_arguments(parser: argparse.ArgumentParser) -> None:
    target.add_link(parser)
    target.add_options(parser)


def run(args: argparse.Namespace) -> int:
    with target.Target(args.link, args, only_looks=True).onlooker() as endpoint:
        roster = endpoint.roster()
    if args.json:
        view = roster.view.state
        output.show_json({"space": endpoint.space, "view": view, "peers": roster.records()})
    elif roster:
        show(roster)
    else:
        output.show(f"nobody is in the space {endpoint.space!r}")
    if not roster.view.fresh:
        output.complain(f"the roster is {roster.view.state}, so this is only the last known state")
    return 0


def show(roster: Roster, indent: str = "") -> None:
    heads = ("NAME", "ROLE", "STATUS", "FOR", "ACTIVITY", "ID")
    output.show_table(heads, map(_describe, roster), indent)


def _describe(peer: Presence) -> tuple[str | None, ...]:
    status = peer.status + (f" ({peer.condition.code})" if peer.condition else "")
    since = age(presence_ages(peer).status_since)
    return peer.card.name, peer.card.role, status, since, peer.activity, peer.card.id
