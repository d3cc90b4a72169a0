"""Which mesh a command is about: its link's, the ``COTAL_*`` variables', or the one found here."""

from __future__ import annotations

import contextlib
import os
import re
from argparse import Namespace
from collections.abc import Iterator
from typing import Any

from cotal_sync._arguments import check_timeout
from cotal_sync._config.environment import options_from
from cotal_sync._session.session import Session
from cotal_sync.cli import output
from cotal_sync.endpoint import CotalEndpoint

NAME = "cotal-sync"
_STOP_TIMEOUT = 2.0
_LINK = re.compile(r"\s*cotals?://")


def take_link(args: Namespace, most: int) -> list[str]:
    """Set ``args.link`` if the command's words start with a link, and return the other words."""
    words: list[str] = args.words
    # A message may well start with a URL. So any URL but a join link counts as the link only if
    # there are more than ``most`` words.
    has_link = words and (_LINK.match(words[0]) or (len(words) > most and "://" in words[0]))
    args.link = words.pop(0) if has_link else None
    return words


def take_words(args: Namespace, least: int, most: int) -> list[str]:
    """Like ``take_link``, for a command that has from ``least`` to ``most`` other words."""
    words = take_link(args, most)
    if not least <= len(words) <= most:
        advice = "; put quotes around the text" if "TEXT" in args.forms[0] else ""
        raise ValueError(f"give {' or '.join(args.forms)}{advice}")
    return words


def endpoint_options(args: Namespace) -> dict[str, Any]:
    """The endpoint's options that the command was given."""
    options = {"space": args.space, "name": args.name, "creds": args.creds, "store": args.store}
    return {key: value for key, value in options.items() if value is not None}


@contextlib.contextmanager
def caller(args: Namespace, *, only_looks: bool, **options: Any) -> Iterator[CotalEndpoint]:
    """An endpoint that is never started, so that it leaves no row in the roster.

    With a link, the ``COTAL_*`` variables are ignored. A command that ``only_looks`` neither sends
    nor takes a message, so it cannot harm an agent whose shell it is run from.
    """
    # A command joins nothing, whatever channels the link or the variables list.
    options |= endpoint_options(args) | {"channels": (), "watch_channels": False}
    options["timeout"] = check_timeout(args.timeout, "--timeout", least=0.001)
    if (link := args.link) is None:
        as_agent = args.as_agent or (only_looks and args.creds is None)
        link, options = options_from(os.environ, options, as_agent=as_agent, default_name=NAME)
        options.pop("channel_modes", None)
    options.setdefault("name", NAME)
    endpoint = CotalEndpoint(link, **options)
    endpoint.on("warning", output.complain)
    endpoint.on("error", output.complain)
    try:
        yield endpoint
    finally:
        endpoint.stop(_STOP_TIMEOUT)


def reader(
    args: Namespace, *, only_looks: bool = True
) -> contextlib.AbstractContextManager[CotalEndpoint]:
    """A caller that binds no inbox, starts no watch and creates no stream."""
    return caller(args, only_looks=only_looks, read_once=True, watch_presence=False)


def onlooker(args: Namespace) -> contextlib.AbstractContextManager[CotalEndpoint]:
    """A caller with no inbox that can read the roster, and creates no streams on an open mesh."""
    # ``read_once`` creates nothing, but an observer's credential can read the roster only by watch.
    with reader(args) as endpoint:
        sessions = endpoint._sessions  # The search for a mesh may find creds too.
        is_open = not (sessions.config.source or sessions.complete_config().source)
    return caller(args, only_looks=True, read_once=is_open, consume=False, register_presence=False)


def connect(endpoint: CotalEndpoint) -> Session:
    """Connect now, as a read of the store needs: it identifies an open mesh by its streams."""
    deadline = endpoint._sessions.deadline(None)
    session = endpoint._sessions.connected(deadline)
    session.call("connecting", session.engine.connections.connection, deadline)
    return session
