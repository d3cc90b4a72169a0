"""The ``cotal-sync`` command. Each command is a module with ``add_arguments`` and ``run``."""

from __future__ import annotations

import argparse
import os
import re
import sys
from collections.abc import Sequence
from typing import NoReturn

from cotal_sync import __version__
from cotal_sync.cli import (
    agents,
    ask,
    conversations,
    demo,
    doctor,
    failed,
    history,
    output,
    queues,
    roster,
    send,
    tail,
    up,
    watch,
)
from cotal_sync.errors import CotalError, MeshNotFoundError

_COMMANDS = {
    "demo": demo,
    "up": up,
    "roster": roster,
    "agents": agents,
    "ask": ask,
    "send": send,
    "tail": tail,
    "watch": watch,
    "history": history,
    "conversations": conversations,
    "queues": queues,
    "failed": failed,
    "doctor": doctor,
}
_FAILED = 1
_MISUSED = 2
_INTERRUPTED = 130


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
    for name, module in _COMMANDS.items():
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
        command.set_defaults(run=module.run, json=False)
    if argv and argv[0] in _COMMANDS:
        # Only a parser without subcommands lets options stand between its other arguments.
        return commands.choices[argv[0]].parse_intermixed_args(argv[1:])
    return parser.parse_args(argv)


def _run(args: argparse.Namespace) -> int:
    try:
        return int(args.run(args))
    except (CotalError, ValueError, TypeError) as error:
        code = error.code if isinstance(error, CotalError) else "bad-argument"
        if args.json:
            output.show_json({"error": {"code": code, "message": output.explain(error)}})
        output.complain(error)
        misused = isinstance(error, MeshNotFoundError) or not isinstance(error, CotalError)
        return _MISUSED if misused else _FAILED
