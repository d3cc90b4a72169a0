"""How the commands take a message from their arguments, and how they print one."""

from __future__ import annotations

import argparse
import contextlib
import json
import sys
import textwrap
from collections.abc import Iterator
from datetime import datetime

import attrs

from cotal_sync._notebook.markup import spell_out, to_time
from cotal_sync._wire import names
from cotal_sync._wire.messages import Message
from cotal_sync.cli import output, target
from cotal_sync.endpoint import CotalEndpoint
from cotal_sync.errors import UnknownPeerError

_SUMMARY_WIDTH = 40


def add_arguments(parser: argparse.ArgumentParser, forms: tuple[str, ...]) -> None:
    parser.usage = "\n       ".join(f"%(prog)s [options] {form}" for form in forms)
    parser.add_argument(
        "words",
        nargs="+",
        metavar="LINK, PEER, TEXT",
        help=f"LINK is {target.LINK_HELP}. PEER is a name or an id. A TEXT of - is read from stdin",
    )
    parser.add_argument("--data", metavar="JSON", help="a value to send with the text")


def split_words(
    words: list[str], forms: tuple[str, ...], *, has_peer: bool
) -> tuple[str | None, list[str]]:
    """The link, and the peer, if there is one, and the text."""
    needed = 2 if has_peer else 1
    link, words = target.split_link(words, needed)
    if len(words) != needed:
        raise ValueError(f"give {' or '.join(forms)}; put quotes around the text")
    return link, words


def read_text(word: str) -> str:
    return sys.stdin.read() if word == "-" else word


def read_data(text: str | None) -> object:
    try:
        return None if text is None else json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"--data is not JSON: {error}") from None


def as_json(message: Message) -> dict[str, object]:
    return {
        "id": message.id,
        "ts": to_time(message.ts),
        "from": attrs.asdict(message.sender),
        "channel": message.channel,
        "to": message.to,
        "role": message.to_service,
        "reply_to": message.reply_to,
        "context_id": message.context_id,
        "text": message.text,
        "data": message.data,
    }


def content(message: Message) -> str:
    """Every part, less the markers that this library adds for its own use."""
    shown = tuple(part for part in message.parts if not part.kind.startswith("cotal-sync."))
    return spell_out(attrs.evolve(message, parts=shown))


def destination(message: Message) -> str:
    if message.channel:
        return f"#{message.channel}"
    return f"role {message.to_service}" if message.to_service else str(message.to)


def show(message: Message) -> None:
    """Print a message, with its later lines indented so that none can pass for another message."""
    sender = message.sender.name or message.sender.id
    head = output.one_line(f"{clock_time(to_time(message.ts))} {sender} -> {destination(message)}:")
    output.show(f"{head} {output.indented(content(message))}")


def summary(message: Message) -> str:
    return textwrap.shorten(content(message)[:1000], _SUMMARY_WIDTH, placeholder="...")


def clock_time(when: datetime | None) -> str:
    try:
        return f"{when.astimezone():%Y-%m-%d %H:%M:%S}" if when else "-"
    except (OverflowError, OSError, ValueError):  # A peer's stamp can be at the calendar's end.
        return "-"


@contextlib.contextmanager
def hinting_at_role(endpoint: CotalEndpoint, name: str | None) -> Iterator[None]:
    """Say so when a name that no peer has is a role."""
    try:
        yield
    except UnknownPeerError as error:
        if name is None:
            raise
        for peer in endpoint.roster():
            role = peer.card.role
            if role and names.fold(role) == names.fold(names.trim(name)):
                hint = f"no peer is called {name!r}, but that is a role: use --role {role}"
                raise UnknownPeerError(hint, name=error.name) from None
        raise
