"""Send a DM, a task or a post, and wait only for the broker to store it."""

from __future__ import annotations

import argparse

from cotal_sync.cli import messages, output, target

_FORMS = ("[LINK] PEER TEXT", "[LINK] --role ROLE TEXT", "[LINK] --channel CHANNEL TEXT")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    messages.add_arguments(parser, _FORMS)
    parser.add_argument("--role", help="queue a task for this role instead of sending a DM")
    parser.add_argument("--channel", help="post on this channel instead of sending a DM")
    target.add_options(parser)


def run(args: argparse.Namespace) -> int:
    if args.role is not None and args.channel is not None:
        raise ValueError("give --role or --channel, not both")
    has_peer = args.role is None and args.channel is None
    link, words = messages.split_words(args.words, _FORMS, has_peer=has_peer)
    mesh = target.Target(link, args, only_looks=False)
    data = messages.read_data(args.data)
    with mesh.caller(watch_channels=False) as endpoint:
        text = messages.read_text(words[-1])
        if has_peer:
            with messages.hinting_at_role(endpoint, words[0]):
                receipt = endpoint.unicast(words[0], text, data=data)
        elif args.role is not None:
            receipt = endpoint.anycast(args.role, text, data=data)
        else:
            receipt = endpoint.multicast(args.channel, text, data=data)
    if args.json:
        output.show_json(messages.as_json(receipt.message) | {"seq": receipt.seq})
    else:
        where = messages.destination(receipt.message)
        output.show(f"stored for {where} at sequence {receipt.seq}, as {receipt.id}")
    return 0
