"""The ``cotal-sync`` command: its arguments, and how an error becomes an exit status.

Each subcommand is a function of the parsed arguments, and its docstring is its help.
"""

from __future__ import annotations

import argparse
import os
import re
import sys
from collections.abc import Callable, Sequence
from typing import NoReturn, get_args

from cotal_sync import __version__
from cotal_sync._config.options import ASK_TIMEOUT, DEFAULT_TIMEOUT
from cotal_sync.cli import doctor, local, messages, output, peers, queues, stored, target
from cotal_sync.errors import CotalError, MeshNotFoundError
from cotal_sync.types import TurnState

_FAILED = 1
_MISUSED = 2
_INTERRUPTED = 130

_LINK_HELP = (
    "a join link, cotal://host/space; without one, the COTAL_* variables are read, and then the "
    "records of `cotal up`"
)

#: A subcommand. It returns its exit status, or None for 0.
_Command = Callable[[argparse.Namespace], int | None]


class _Parser(argparse.ArgumentParser):
    """An argument parser that never repeats a secret in its error message."""

    def error(self, message: str) -> NoReturn:
        # argparse repeats what it did not understand, which may be a link with its token.
        if message.startswith("unrecognized arguments:"):
            options = re.findall(r" (--?[A-Za-z][\w-]*)", message)
            message = f"unrecognized arguments: {' '.join(options) or 'too many words'}"
        super().error(output.without_secrets(output.clean(message)))


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command, and return its exit status."""
    try:
        return _run(_parse(list(sys.argv[1:] if argv is None else argv)))
    except KeyboardInterrupt:
        return _INTERRUPTED
    except BrokenPipeError:
        # Python flushes stdout once more as it exits, and would complain.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _FAILED


def _parse(argv: list[str]) -> argparse.Namespace:
    parser = _Parser(prog="cotal-sync", description="Try, inspect and talk to a Cotal mesh.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    _add_commands(commands)
    if argv and argv[0] in commands.choices:
        # Only a parser without subcommands lets options stand between its other arguments.
        return commands.choices[argv[0]].parse_intermixed_args(argv[1:])
    return parser.parse_args(argv)


def _run(args: argparse.Namespace) -> int:
    try:
        return args.run(args) or 0
    except (CotalError, ValueError, TypeError) as error:
        code = error.code if isinstance(error, CotalError) else "bad-argument"
        output.report(args, {"error": {"code": code, "message": output.explain(error)}}, "")
        output.complain(error)
        misused = isinstance(error, MeshNotFoundError) or not isinstance(error, CotalError)
        return _MISUSED if misused else _FAILED


def _add_commands(commands: argparse._SubParsersAction[_Parser]) -> None:
    def add(run: _Command) -> _Parser:
        parser = commands.add_parser(run.__name__, help=run.__doc__, description=run.__doc__)
        parser.set_defaults(run=run, json=False)
        return parser

    add(local.demo)

    option: Callable[..., object] = add(local.up).add_argument
    option("--space", default="main", help="the space's name (default: main)")
    option("--port", type=int, help="a port on 127.0.0.1 (default: a free one)")
    option("--auth", action="store_true", help="mint and enforce credentials")
    option("--role", action="append", default=[], help="with --auth, also mint one with this role")
    option(
        "--agent",
        action="append",
        nargs="?",
        const="stand-in",
        default=[],
        metavar="NAME[:ROLE]",
        help="add a scripted stand-in for an LLM agent (default name: %(const)s)",
    )
    option("--json", action="store_true", help="print one line of JSON")

    _on_a_mesh(add(peers.roster))

    option = _on_a_mesh(add(peers.agents))
    option("--instance", metavar="ID", help="the manager to ask, if there are several")

    forms = "[LINK] PEER TEXT", "[LINK] --role ROLE TEXT"
    words = "PEER is a name or an id. A TEXT of - is read from stdin"
    option = _on_a_mesh(add(messages.ask), *forms, words=words, timeout=ASK_TIMEOUT)
    option("--role", help="ask one holder of this role instead of a peer")
    option("--data", metavar="JSON", help="a value to send with the text, or alone")
    option("--conversation", metavar="ID", help="go on with this conversation, or start it")

    option = _on_a_mesh(add(messages.send), *forms, "[LINK] --channel CHANNEL TEXT", words=words)
    option("--role", help="queue a task for this role instead of sending a DM")
    option("--channel", help="post on this channel instead of sending a DM")
    option("--data", metavar="JSON", help="a value to send with the text, or alone")

    words = (
        "CHANNEL may be a pattern. By default it is every channel that may be read, and on an open "
        "mesh the DMs and tasks too"
    )
    option = _on_a_mesh(add(messages.tail), "[LINK] [CHANNEL]", words=words)
    option("--count", type=int, metavar="N", help="end after this many messages")

    option = _on_a_mesh(add(peers.watch), "[LINK] AGENT", words="AGENT is a name or an id")
    option("--replay", action="store_true", help="begin with its earlier runs")
    option("--once", action="store_true", help="end when a run does")

    words = "CHANNEL may be a pattern, such as 'team.>'"
    option = _on_a_mesh(add(messages.history), "[LINK] CHANNEL", words=words)
    option("--limit", type=int, default=50, help="the most posts (default: %(default)s)")
    option("--since", metavar="AGE", help="how far back to go, such as 2h")
    option("--sender", metavar="PEER", help="only the posts of this name or id")

    words = "ID is a conversation's id, or that of one of its turns"
    option = _on_a_mesh(add(stored.conversations), "[LINK] [ID]", words=words)
    option(
        "--state",
        choices=get_args(TurnState),
        help="list only those with an unfinished turn in this state, or whose last turn ended so",
    )
    option("--limit", type=int, help=f"the most to list (default: {stored.MOST_CONVERSATIONS})")

    _on_a_mesh(add(queues.queues))

    words = "An ID is a message's, as the list shows it"
    actions = "[LINK] [list]", "[LINK] discard (ID... | --all)", "retry --app APP (ID... | --all)"
    option = _on_a_mesh(add(stored.failed), *actions, words=words)
    option(
        "--app",
        metavar="MODULE:NAME",
        help="import this endpoint, and use its mesh, identity, store and handlers",
    )
    option("--all", action="store_true", help="retry or discard every message")

    _on_a_mesh(add(doctor.doctor))


def _on_a_mesh(
    parser: _Parser, *forms: str, words: str = "", timeout: float = DEFAULT_TIMEOUT
) -> Callable[..., object]:
    """Add the arguments that name a mesh, and return the function that adds a command's own.

    A command that takes more than a link lists its ``forms``, and explains their ``words``. It
    then calls ``target.take_words``, since argparse cannot tell a link from the other words.
    """
    if forms:
        parser.usage = "\n       ".join(f"%(prog)s [options] {form}" for form in forms)
        parser.set_defaults(forms=forms)
        explained = f"LINK is {_LINK_HELP}. {words}"
        parser.add_argument("words", nargs="*", metavar="LINK ...", help=explained)
    else:
        parser.add_argument("link", nargs="?", metavar="LINK", help=_LINK_HELP)
    option = parser.add_argument_group("common options").add_argument
    option("--space", help="the space, where there are several to choose from")
    option("--name", help=f"the name to use, and to find creds by (default: {target.NAME})")
    option("--creds", metavar="FILE", help="a creds file, for an authenticated mesh")
    option("--store", metavar="PATH", help="where conversations and failed messages are kept")
    option("--as-agent", action="store_true", help="in an agent's shell, act as that agent")
    option("--json", action="store_true", help="print JSON, one value to a line")
    waits = f"how long to wait (default: {timeout:g})"
    option("--timeout", type=float, default=timeout, metavar="SECONDS", help=waits)
    return parser.add_argument
