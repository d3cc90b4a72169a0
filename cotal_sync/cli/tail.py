"""Print messages as they are sent, until Ctrl-C. It takes none from anybody."""

from __future__ import annotations

import argparse
import contextlib
import math
import sys
import threading
from collections.abc import Sequence

from cotal_sync._arguments import check_count
from cotal_sync._rules.receiving import RecentIds
from cotal_sync._wire import names
from cotal_sync._wire.messages import Message
from cotal_sync.cli import messages, output, target
from cotal_sync.endpoint import CotalEndpoint
from cotal_sync.errors import UsageError
from cotal_sync.types import ConnectionEvent


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [options] [LINK] [CHANNEL]"
    parser.add_argument(
        "words",
        nargs="*",
        metavar="LINK, CHANNEL",
        help=f"LINK is {target.LINK_HELP}. CHANNEL may be a pattern. By default it is every "
        "channel that may be read, and on an open mesh the DMs and tasks too",
    )
    parser.add_argument("--count", type=int, metavar="N", help="end after this many messages")
    target.add_options(parser)


def run(args: argparse.Namespace) -> int:
    link, words = target.split_link(args.words, 1)
    if len(words) > 1:
        raise ValueError("give [LINK] [CHANNEL]")
    printer = _Printer(args.count, as_json=args.json)
    with target.Target(link, args, only_looks=True).caller(**target.READ_ONLY) as endpoint:
        for channel in words or _readable(endpoint):
            endpoint.tap(printer.show, channel=channel)
        endpoint.on("connection", _report_outage)
        output.show("Listening. Ctrl-C stops it.", sys.stderr)
        with contextlib.suppress(KeyboardInterrupt):
            printer.done.wait()
        endpoint.off(_report_outage)
    if printer.error:
        raise printer.error
    return 0


class _Printer:
    """The handler of every tap. Patterns can overlap, so it prints each message once."""

    def __init__(self, count: int | None, *, as_json: bool) -> None:
        self._left = math.inf if count is None else check_count(count, "--count")
        self._as_json = as_json
        self._lock = threading.Lock()
        self._seen = RecentIds()
        self.done = threading.Event()
        self.error: BrokenPipeError | None = None

    def show(self, subject: str, message: Message | None) -> None:
        # Only on a delivery subject does the broker vouch for the sender.
        if message is None or names.parse_subject(subject) is None:
            return
        # Messages with no id differ only in their stamps.
        key = subject, message.id or message.ts
        with self._lock:
            if self.done.is_set() or key in self._seen:
                return
            self._seen.add(key)
            self._left -= 1
            try:
                if self._as_json:
                    output.show_json(messages.as_json(message))
                else:
                    messages.show(message)
            except BrokenPipeError as error:
                self.error = error
            if self.error or not self._left:
                self.done.set()


def _readable(endpoint: CotalEndpoint) -> Sequence[str | None]:
    """The patterns that may be read. None stands for a tap's default, which is everything."""
    readable = endpoint.grants.read
    if readable == ():
        raise UsageError("the credential may read no channel; mint one with --allow-subscribe")
    return readable or [None]


def _report_outage(event: ConnectionEvent) -> None:
    if not event.connected:
        output.complain("the connection is down; `history` shows the posts that are missed")
