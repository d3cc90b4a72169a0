"""The commands that send and read messages: ``ask``, ``send``, ``tail`` and ``history``."""

from __future__ import annotations

import contextlib
import json
import math
import sys
import threading
from argparse import Namespace
from collections.abc import Iterator
from concurrent.futures import Future
from time import monotonic

from cotal_sync._arguments import check_count
from cotal_sync._engine import MAX_QUEUED
from cotal_sync._rules.receiving import RecentIds
from cotal_sync._turns.client import Question
from cotal_sync._wire import names
from cotal_sync._wire.envelopes import write_content
from cotal_sync._wire.messages import Message
from cotal_sync.cli import output, target
from cotal_sync.endpoint import CotalEndpoint
from cotal_sync.errors import CotalError, UnknownPeerError, UsageError
from cotal_sync.types import ConnectionEvent


def ask(args: Namespace) -> None:
    """Ask a peer or a role, and print the answer. What comes before it goes to stderr."""
    peer, text, data = _read_message(args, has_peer=args.role is None)
    with target.caller(args, only_looks=False) as endpoint:
        chat = endpoint.conversation(peer, role=args.role, id=args.conversation)
        content = write_content(_read_text(text), data, None)
        # If this command is killed, a later command on the same store must not send its question.
        question = Question(chat._route, content, needs_waiter=True)
        deadline = monotonic() + args.timeout
        with _hinting_at_role(endpoint, peer):
            turn = chat._start(question, deadline)
        try:
            for reply in turn.stream(max(0, deadline - monotonic())):
                if not reply.is_final:
                    output.show(output.quote(reply.message), sys.stderr)
            answer = turn.result(0).message
        except BaseException:
            # A question that nobody waits for must not hold up this identity's later ones.
            with contextlib.suppress(CotalError):
                turn.cancel()
            raise
    if args.json:
        output.show_json(answer)
    else:
        output.show(output.content(answer))


def send(args: Namespace) -> None:
    """Send a DM, a task or a post, and wait only for the broker to store it."""
    if args.role is not None and args.channel is not None:
        raise ValueError("give --role or --channel, not both")
    peer, text, data = _read_message(args, has_peer=args.role is None and args.channel is None)
    with target.caller(args, only_looks=False) as endpoint, _hinting_at_role(endpoint, peer):
        text = _read_text(text)
        if peer is not None:
            receipt = endpoint.unicast(peer, text, data=data)
        elif args.role is not None:
            receipt = endpoint.anycast(args.role, text, data=data)
        else:
            receipt = endpoint.multicast(args.channel, text, data=data)
    where = output.destination(receipt.message)
    stored = f"stored for {where} at sequence {receipt.seq}, as {receipt.id}"
    output.report(args, output.message_json(receipt.message) | {"seq": receipt.seq}, stored)


def _read_message(args: Namespace, *, has_peer: bool) -> tuple[str | None, str | None, object]:
    """The peer, the text and the data in the arguments of ``ask`` or ``send``."""
    count = 2 if has_peer else 1
    words = target.take_words(args, count if args.data is None else count - 1, count)
    try:
        data = None if args.data is None else json.loads(args.data)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"--data is not JSON: {error}") from None
    return words[0] if has_peer else None, words[-1] if len(words) == count else None, data


def _read_text(word: str | None) -> str | None:
    return sys.stdin.read() if word == "-" else word


@contextlib.contextmanager
def _hinting_at_role(endpoint: CotalEndpoint, name: str | None) -> Iterator[None]:
    """If no peer has the name but a role does, say so in the error."""
    try:
        yield
    except UnknownPeerError as error:
        for role in filter(None, (peer.card.role for peer in endpoint.roster())):
            if name and names.fold(role) == names.fold(name):
                hint = f"no peer is called {name!r}, but that is a role: use --role {role}"
                raise UnknownPeerError(hint, name=error.name) from None
        raise


def tail(args: Namespace) -> None:
    """Print messages as they are sent, until Ctrl-C. Their readers still get them."""
    channels = target.take_words(args, 0, 1)
    left = math.inf if args.count is None else check_count(args.count, "--count")
    seen = RecentIds()  # Patterns can overlap, and each has a tap with a thread of its own.
    lock = threading.Lock()
    done: Future[None] = Future()

    def show(subject: str, message: Message | None) -> None:
        nonlocal left
        # Only on a delivery subject does the broker vouch for the sender.
        if message is None or names.parse_subject(subject) is None:
            return
        key = subject, message.id or message.ts  # Messages with no id differ only in their stamps.
        with lock:
            if done.done() or key in seen:
                return
            seen.add(key)
            left -= 1
            try:
                output.report(args, message, output.log_entry(message))
                if not left:
                    done.set_result(None)
            except BrokenPipeError as error:
                done.set_exception(error)

    with target.reader(args) as endpoint:
        if not channels and endpoint.grants.read == ():
            raise UsageError("the credential may read no channel; mint one with --allow-subscribe")
        for channel in channels or endpoint.grants.read or (None,):  # None taps everything.
            endpoint.tap(show, channel=channel)
        endpoint.on("connection", _report_outage)
        output.show("Listening. Ctrl-C stops it.", sys.stderr)
        try:
            with contextlib.suppress(KeyboardInterrupt):
                done.result()
        finally:
            endpoint.off(_report_outage)


def _report_outage(event: ConnectionEvent) -> None:
    if not event.connected:
        output.complain("the connection is down; `history` shows the posts that are missed")


def history(args: Namespace) -> None:
    """Print the newest posts that the broker holds for a channel."""
    (channel,) = target.take_words(args, 1, 1)
    check_count(args.limit, "--limit", most=MAX_QUEUED)
    # An identity has one history consumer, so reading as an agent could disturb that agent's reads.
    with target.reader(args, only_looks=False) as endpoint:
        posts = endpoint.channel_history(
            channel, limit=args.limit, since=args.since, sender=args.sender
        )
    page = {"posts": list(posts), "complete": posts.complete, "skipped": posts.skipped}
    output.report(args, page, "\n".join(map(output.log_entry, posts)))
    if args.json:
        return
    if not posts:
        output.complain(f"there are no such posts on {channel!r}")
    if not posts.complete:
        output.complain("there are older posts; raise --limit to see them")
    if posts.skipped:
        output.complain(f"{posts.skipped} unreadable post(s) were left out")
