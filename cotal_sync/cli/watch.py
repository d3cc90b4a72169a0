"""Print an agent's text and tool calls as it works, until Ctrl-C or until it leaves."""

from __future__ import annotations

import argparse
import contextlib
import sys

import attrs

from cotal_sync._notebook.markup import describe_call
from cotal_sync._wire.activity import ActivityEvent
from cotal_sync.cli import output, target

_WRITING = ("text", "reasoning", "prompt")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [options] [LINK] AGENT"
    parser.add_argument(
        "words",
        nargs="+",
        metavar="LINK, AGENT",
        help=f"LINK is {target.LINK_HELP}. AGENT is a name or an id",
    )
    parser.add_argument("--replay", action="store_true", help="begin with its earlier runs")
    parser.add_argument("--once", action="store_true", help="end when a run does")
    target.add_options(parser)


def run(args: argparse.Namespace) -> int:
    link, words = target.split_link(args.words, 1)
    if len(words) != 1:
        raise ValueError("give [LINK] AGENT")
    printer = _Printer()
    with (
        target.Target(link, args, only_looks=True).onlooker() as endpoint,
        endpoint.activity(words[0], replay=args.replay) as events,
        contextlib.suppress(KeyboardInterrupt),
    ):
        output.show("Watching. Ctrl-C stops it.", sys.stderr)
        for event in events:
            if args.json:
                output.show_json(attrs.asdict(event))
            else:
                printer.show(event)
            if args.once and event.type == "run_end":
                break
        else:
            output.show("The agent has left the mesh.", sys.stderr)
    printer.end_line()
    return 0


class _Printer:
    """The printer of events. The agent's words are indented, so they cannot pose as an event."""

    def __init__(self) -> None:
        #: The type and id of the message whose last line is unfinished.
        self._writing: tuple[str, str | None] | None = None

    def show(self, event: ActivityEvent) -> None:
        if event.type in _WRITING:
            if self._writing != (event.type, event.message_id):
                self.end_line()
                self._writing = event.type, event.message_id
                sys.stdout.write("    " if event.type == "text" else f"{event.type}: ")
            output.show(output.indented(event.text or ""), end="")
            return
        self.end_line()
        if line := _describe(event):
            output.show(output.one_line(line))

    def end_line(self) -> None:
        if self._writing:
            self._writing = None
            output.show()


def _describe(event: ActivityEvent) -> str | None:
    match event.type:
        case "run_start":
            return "run started"
        case "run_end":
            return f"run {event.outcome}"
        case "tool_start" if event.call:
            return f"tool {describe_call(event.call)}"
        case "tool_end" if event.call and event.call.is_error:
            return f"tool {event.tool} failed"
        case "gap" | "unreadable":
            return f"{event.type}: {event.text}"
    return None
