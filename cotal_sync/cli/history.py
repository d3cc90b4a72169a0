"""Print the newest posts that the broker holds for a channel."""

from __future__ import annotations

import argparse

from cotal_sync._arguments import check_count
from cotal_sync._engine import MAX_QUEUED
from cotal_sync.cli import messages, output, target


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [options] [LINK] CHANNEL"
    parser.add_argument(
        "words",
        nargs="+",
        metavar="LINK, CHANNEL",
        help=f"LINK is {target.LINK_HELP}. CHANNEL may be a pattern, such as 'team.>'",
    )
    parser.add_argument("--limit", type=int, default=50, help="the most posts (default: 50)")
    parser.add_argument("--since", metavar="AGE", help="how far back to go, such as 2h")
    parser.add_argument("--sender", metavar="PEER", help="only the posts of this name or id")
    target.add_options(parser)


def run(args: argparse.Namespace) -> int:
    link, words = target.split_link(args.words, 1)
    if len(words) != 1:
        raise ValueError("give [LINK] CHANNEL")
    check_count(args.limit, "--limit", most=MAX_QUEUED)
    # An identity has one consumer name for history, so this read could get in an agent's way.
    with target.Target(link, args, only_looks=False).caller(**target.READ_ONLY) as endpoint:
        posts = endpoint.channel_history(
            words[0], limit=args.limit, since=args.since, sender=args.sender
        )
    if args.json:
        rows = [messages.as_json(post) for post in posts]
        output.show_json({"posts": rows, "complete": posts.complete, "skipped": posts.skipped})
        return 0
    for post in posts:
        messages.show(post)
    if not posts:
        output.complain(f"there are no such posts on {words[0]!r}")
    if not posts.complete:
        output.complain("there are older posts; raise --limit to see them")
    if posts.skipped:
        output.complain(f"{posts.skipped} unreadable post(s) were left out")
    return 0
