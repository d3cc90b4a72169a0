"""Which mesh a command is about: its link's, the ``COTAL_*`` variables', or the one found here."""

from __future__ import annotations

import argparse
import contextlib
import os
import re
from collections.abc import Iterator
from typing import Any

from cotal_sync._arguments import check_timeout
from cotal_sync._config.environment import options_from
from cotal_sync._session.session import Session
from cotal_sync.cli import output
from cotal_sync.endpoint import CotalEndpoint

#: The endpoint's options that a command takes under the same name.
ENDPOINT_OPTIONS = ("space", "name", "creds", "store")

NAME = "cotal-sync"
_STOP_TIMEOUT = 2.0
_LINK = re.compile(r"\s*cotals?://")


def split_words(args: argparse.Namespace, least: int, most: int) -> tuple[str | None, list[str]]:
    """The link, if the command's words start with one, and ``least`` to ``most`` other words."""
    link, words = split_link(args.words, most)
    if not least <= len(words) <= most:
        advice = "; put quotes around the text" if "TEXT" in args.forms[0] else ""
        raise ValueError(f"give {' or '.join(args.forms)}{advice}")
    return link, words


def split_link(words: list[str], most: int) -> tuple[str | None, list[str]]:
    # A message may well start with a URL. So any URL but a join link counts as the link only if
    # there is a word too many.
    if words and (_LINK.match(words[0]) or (len(words) > most and "://" in words[0])):
        return words[0], words[1:]
    return None, words


def connect(endpoint: CotalEndpoint) -> Session:
    """Connect now. Reading the store needs that, since it knows an open mesh by its streams."""
    deadline = endpoint._sessions.deadline(None)
    session = endpoint._sessions.connected(deadline)
    session.call("connecting", session.engine.connect, deadline)
    return session


class Target:
    """A command's mesh and login. With a link, the ``COTAL_*`` variables are ignored.

    A command that ``only_looks`` neither sends nor takes a message, so it cannot harm an agent
    whose shell it is run from.
    """

    def __init__(self, link: str | None, args: argparse.Namespace, *, only_looks: bool) -> None:
        given = {
            key: value for key in ENDPOINT_OPTIONS if (value := getattr(args, key)) is not None
        }
        # A command joins nothing, whatever channels the link or the variables list.
        given["channels"] = ()
        given["timeout"] = check_timeout(args.timeout, "--timeout", least=0.001)
        if link is None:
            as_agent = args.as_agent or (only_looks and args.creds is None)
            link, given = options_from(os.environ, given, as_agent=as_agent, default_name=NAME)
            given.pop("channel_modes", None)
        self._link = link
        self._options: dict[str, Any] = {"name": NAME} | given

    @contextlib.contextmanager
    def caller(self, **options: Any) -> Iterator[CotalEndpoint]:
        """An endpoint that is never started, so that it leaves no row in the roster."""
        endpoint = CotalEndpoint(self._link, **self._options | options)
        endpoint.on("warning", output.complain)
        endpoint.on("error", output.complain)
        try:
            yield endpoint
        finally:
            endpoint.stop(_STOP_TIMEOUT)

    def reader(self) -> contextlib.AbstractContextManager[CotalEndpoint]:
        """A caller that binds no inbox, starts no watch and creates no stream."""
        return self.caller(read_once=True, watch_presence=False, watch_channels=False)

    def onlooker(self) -> contextlib.AbstractContextManager[CotalEndpoint]:
        """A caller with no inbox, which can read the roster and creates no mistyped space."""
        # An observer's credential allows a watch of the roster, but not a single read.
        if read_once := self._options.keys().isdisjoint(("creds", "bearer")):
            with self.caller() as endpoint:  # The search for a mesh may find creds too.
                read_once = endpoint._sessions.complete_config().source is None
        return self.caller(
            read_once=read_once, consume=False, register_presence=False, watch_channels=False
        )
