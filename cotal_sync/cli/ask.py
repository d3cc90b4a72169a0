"""Ask a peer or a role, and print the answer. What comes before it goes to stderr."""

from __future__ import annotations

import argparse
import contextlib
import sys
from time import monotonic

from cotal_sync._config.options import ASK_TIMEOUT
from cotal_sync._turns.client import Question
from cotal_sync._wire.envelopes import write_content
from cotal_sync.cli import messages, output, target
from cotal_sync.conversation import Turn
from cotal_sync.errors import CotalError
from cotal_sync.values import Reply

_FORMS = ("[LINK] PEER TEXT", "[LINK] --role ROLE TEXT")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    messages.add_arguments(parser, _FORMS)
    parser.add_argument("--role", help="ask one holder of this role instead of a peer")
    parser.add_argument(
        "--conversation", metavar="ID", help="go on with the conversation of this id, or start it"
    )
    target.add_options(parser, timeout=ASK_TIMEOUT)


def run(args: argparse.Namespace) -> int:
    link, words = messages.split_words(args.words, _FORMS, has_peer=args.role is None)
    mesh = target.Target(link, args, only_looks=False)
    data = messages.read_data(args.data)
    peer = words[0] if args.role is None else None
    with mesh.caller(watch_channels=False) as endpoint:
        chat = endpoint.conversation(peer, role=args.role, id=args.conversation)
        content = write_content(messages.read_text(words[-1]), data, None)
        # If this command is killed, the next with its name and store must not send the question.
        question = Question(chat._route, content, needs_waiter=True)
        deadline = monotonic() + args.timeout
        with messages.hinting_at_role(endpoint, peer):
            turn = chat._start(question, deadline)
        try:
            answer = _follow(turn, deadline)
        except BaseException:
            # A question that nobody waits for must not hold up this identity's later ones.
            with contextlib.suppress(CotalError):
                turn.cancel()
            raise
    if args.json:
        output.show_json(messages.as_json(answer.message))
    else:
        output.show(messages.content(answer.message))
    return 0


def _follow(turn: Turn, deadline: float) -> Reply:
    """Return the last reply, and show the others on stderr as they come."""
    for reply in turn.stream(max(0, deadline - monotonic())):
        if not reply.is_final:
            sender = output.one_line(reply.sender.name or reply.sender.id)
            said = output.indented(messages.content(reply.message))
            output.show(f"{sender}: {said}", sys.stderr)
    return turn.result(0)
