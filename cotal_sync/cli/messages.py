"""The commands that send and read messages: ``ask``, ``send``, ``tail`` and ``history``."""

from __future__ import annotations

import argparse
import contextlib
import json
import math
import sys
import threading
from collections.abc import Iterator, Sequence
from time import monotonic

from cotal_sync._arguments import check_count
from cotal_sync._engine import MAX_QUEUED
from cotal_sync._rules.receiving import RecentIds
from cotal_sync._turns.client import Question
from cotal_sync._wire import names
from cotal_sync._wire.envelopes import write_content
from cotal_sync._wire.messages import Message
from cotal_sync.cli import output
from cotal_sync.cli.target import Target, split_words
from cotal_sync.conversation import Turn
from cotal_sync.endpoint import CotalEndpoint
from cotal_sync.errors import CotalError, UnknownPeerError, UsageError
from cotal_sync.types import ConnectionEvent
from cotal_sync.values import Reply


def ask(args: argparse.Namespace) -> None:
    """Ask a peer or a role, and print the answer. What comes before it goes to stderr."""
    mesh, peer, text, data = _read_message(args, has_peer=args.role is None)
    with mesh.caller(watch_channels=False) as endpoint:
        chat = endpoint.conversation(peer, role=args.role, id=args.conversation)
        content = write_content(_read_text(text), data, None)
        # If this command is killed, a later command on the same store must not send its question.
        question = Question(chat._route, content, needs_waiter=True)
        deadline = monotonic() + args.timeout
        with _hinting_at_role(endpoint, peer):
            turn = chat._start(question, deadline)
        try:
            answer = _follow(turn, deadline)
        except BaseException:
            # A question that nobody waits for must not hold up this identity's later ones.
            with contextlib.suppress(CotalError):
                turn.cancel()
            raise
    if args.json:
        output.show_json(output.message_json(answer.message))
    else:
        output.show(output.content(answer.message))


def _follow(turn: Turn, deadline: float) -> Reply:
    """Return the last reply, and show the others on stderr as they come."""
    for reply in turn.stream(max(0, deadline - monotonic())):
        if not reply.is_final:
            said = output.indented(output.content(reply.message))
            output.show(f"{output.sender(reply.message)}: {said}", sys.stderr)
    return turn.result(0)


def send(args: argparse.Namespace) -> None:
    """Send a DM, a task or a post, and wait only for the broker to store it."""
    if args.role is not None and args.channel is not None:
        raise ValueError("give --role or --channel, not both")
    has_peer = args.role is None and args.channel is None
    mesh, peer, text, data = _read_message(args, has_peer=has_peer)
    with mesh.caller(watch_channels=False) as endpoint:
        text = _read_text(text)
        if peer is not None:
            with _hinting_at_role(endpoint, peer):
                receipt = endpoint.unicast(peer, text, data=data)
        elif args.role is not None:
            receipt = endpoint.anycast(args.role, text, data=data)
        else:
            receipt = endpoint.multicast(args.channel, text, data=data)
    if args.json:
        output.show_json(output.message_json(receipt.message) | {"seq": receipt.seq})
    else:
        where = output.destination(receipt.message)
        output.show(f"stored for {where} at sequence {receipt.seq}, as {receipt.id}")


def _read_message(
    args: argparse.Namespace, *, has_peer: bool
) -> tuple[Target, str | None, str | None, object]:
    """The mesh, the peer, the text and the data in the arguments of ``ask`` or ``send``."""
    count = 2 if has_peer else 1
    link, words = split_words(args, count if args.data is None else count - 1, count)
    mesh = Target(link, args, only_looks=False)
    try:
        data = None if args.data is None else json.loads(args.data)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"--data is not JSON: {error}") from None
    return mesh, words[0] if has_peer else None, words[-1] if len(words) == count else None, data


def _read_text(word: str | None) -> str | None:
    return sys.stdin.read() if word == "-" else word


@contextlib.contextmanager
def _hinting_at_role(endpoint: CotalEndpoint, name: str | None) -> Iterator[None]:
    """If no peer has the name but a role does, say so in the error."""
    try:
        yield
    except UnknownPeerError as error:
        if name is None:
            raise
        for peer in endpoint.roster():
            role = peer.card.role
            if role and names.fold(role) == names.fold(name):
                hint = f"no peer is called {name!r}, but that is a role: use --role {role}"
                raise UnknownPeerError(hint, name=error.name) from None
        raise


def tail(args: argparse.Namespace) -> None:
    """Print messages as they are sent, until Ctrl-C. Their readers still get them."""
    link, words = split_words(args, 0, 1)
    printer = _Printer(args.count, as_json=args.json)
    with Target(link, args, only_looks=True).reader() as endpoint:
        for channel in words or _readable(endpoint):
            endpoint.tap(printer.show, channel=channel)
        endpoint.on("connection", _report_outage)
        output.show("Listening. Ctrl-C stops it.", sys.stderr)
        with contextlib.suppress(KeyboardInterrupt):
            printer.done.wait()
        endpoint.off(_report_outage)
    if printer.error:
        raise printer.error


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
                    output.show_json(output.message_json(message))
                else:
                    output.show_message(message)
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


def history(args: argparse.Namespace) -> None:
    """Print the newest posts that the broker holds for a channel."""
    link, (channel,) = split_words(args, 1, 1)
    check_count(args.limit, "--limit", most=MAX_QUEUED)
    # An identity has one consumer name for history, so this read could get in an agent's way.
    with Target(link, args, only_looks=False).reader() as endpoint:
        posts = endpoint.channel_history(
            channel, limit=args.limit, since=args.since, sender=args.sender
        )
    if args.json:
        rows = [output.message_json(post) for post in posts]
        output.show_json({"posts": rows, "complete": posts.complete, "skipped": posts.skipped})
        return
    for post in posts:
        output.show_message(post)
    if not posts:
        output.complain(f"there are no such posts on {channel!r}")
    if not posts.complete:
        output.complain("there are older posts; raise --limit to see them")
    if posts.skipped:
        output.complain(f"{posts.skipped} unreadable post(s) were left out")
