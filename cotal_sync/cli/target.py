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
from cotal_sync._config.options import DEFAULT_TIMEOUT
from cotal_sync.cli import output
from cotal_sync.endpoint import CotalEndpoint

LINK_HELP = (
    "a join link, cotal://host/space; without one, the COTAL_* variables are read, and then the "
    "records of `cotal up`"
)

#: An endpoint with these options binds no inbox, starts no watch and creates no stream.
READ_ONLY = {"read_once": True, "watch_presence": False, "watch_channels": False}

#: The endpoint's options that a command takes under the same name.
ENDPOINT_OPTIONS = ("space", "name", "creds", "store")

_NAME = "cotal-sync"
_STOP_TIMEOUT = 2.0
_LINK = re.compile(r"\s*cotals?://")


def add_link(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("link", nargs="?", metavar="LINK", help=LINK_HELP)


def add_options(parser: argparse.ArgumentParser, timeout: float = DEFAULT_TIMEOUT) -> None:
    parser.add_argument("--space", help="the space, where there are several to choose from")
    parser.add_argument("--name", help=f"the name to use, and to find creds by (default: {_NAME})")
    parser.add_argument("--creds", metavar="FILE", help="a creds file, for an authenticated mesh")
    parser.add_argument(
        "--store", metavar="PATH", help="where conversations and failed messages are kept"
    )
    parser.add_argument(
        "--as-agent", action="store_true", help="in an agent's shell, act as that agent"
    )
    parser.add_argument("--json", action="store_true", help="print JSON, one value to a line")
    parser.add_argument(
        "--timeout",
        type=float,
        default=timeout,
        metavar="SECONDS",
        help=f"how long to wait (default: {timeout:g})",
    )


def split_link(words: list[str], most: int) -> tuple[str | None, list[str]]:
    """The link, if the words start with one, and the rest, of which a command takes ``most``."""
    # A message may well start with a URL, so only a join link is sure to be the link.
    if words and (_LINK.match(words[0]) or (len(words) > most and "://" in words[0])):
        return words[0], words[1:]
    return None, words


def connect(endpoint: CotalEndpoint) -> None:
    deadline = endpoint._sessions.deadline(None)
    session = endpoint._sessions.connected(deadline)
    session.call("connecting", session.engine.connect, deadline)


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
            link, given = options_from(os.environ, given, as_agent=as_agent, default_name=_NAME)
            given.pop("channel_modes", None)
        self._link = link
        self._options: dict[str, Any] = {"name": _NAME} | given

    def has_credential(self) -> bool:
        """Whether it logs in with creds or a bearer, given or found."""
        if self._options.keys() & {"creds", "bearer"}:
            return True
        with self.caller() as endpoint:
            return endpoint._sessions.complete_config().source is not None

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

    def onlooker(self) -> contextlib.AbstractContextManager[CotalEndpoint]:
        """A caller with no inbox, which can read the roster and creates no mistyped space."""
        # Observers are allowed only the watch, and not a single read.
        read_once = not self.has_credential()
        return self.caller(
            read_once=read_once, consume=False, register_presence=False, watch_channels=False
        )
