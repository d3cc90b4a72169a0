"""Where an endpoint's store is, from ``store=``, the environment, or the default."""

from __future__ import annotations

import hashlib
import os
import platform
import re
from typing import Literal

import platformdirs
from attrs import field, frozen

VARIABLE = "COTAL_SYNC_STORE"
MEMORY = ":memory:"

# libpq takes a URL, or settings such as "host=db dbname=desk".
_LIBPQ_URL = re.compile(r"postgres(ql)?://")
_LIBPQ_SETTINGS = re.compile(
    r"([a-z_]+\s*=.*\s)?(host|hostaddr|port|dbname|user|service)\s*=", re.S
)
_LIBPQ_PLACE = re.compile(r"\b(?:host|hostaddr|port|dbname|service)\s*=\s*[^\s&]*")
_LOOKS_LIKE_AN_ADDRESS = re.compile(
    r"""
    ^["'$]                          # Quotes or a variable that no shell has processed.
    | ^(?![a-z]:) [^/\\]* [:=@]     # jdbc:..., db:5432/desk, me@db or Server=db, but not C:\...
    | :// | postgres(ql)?:/         # A URL, also once pathlib has merged its slashes.
    | :[^/\\]*@ | (password|pwd)\s*=
    """,
    re.IGNORECASE | re.VERBOSE,
)


@frozen
class Location:
    """A store's kind and its address. A PostgreSQL address may hold a password."""

    kind: Literal["file", "memory", "postgres"]
    #: An absolute path, or a libpq connection string. It is empty for memory, and for the default
    #: file of a user who has no home folder.
    address: str = field(default="", repr=False)
    is_default: bool = False

    @property
    def fingerprint(self) -> str:
        """Four hex digits of a hash of the store's place, by which processes compare stores."""
        if self.kind != "postgres":
            place = f"{platform.node()} {self.address or os.getpid()}"
        elif _LIBPQ_URL.match(self.address):
            path, _, query = self.address.partition("://")[2].partition("?")
            place = " ".join([path.rpartition("@")[2], *sorted(_LIBPQ_PLACE.findall(query))])
        else:
            place = " ".join(sorted(_LIBPQ_PLACE.findall(self.address)))
        return hashlib.sha256(os.fsencode(place)).hexdigest()[:4]

    def __str__(self) -> str:
        if self.kind == "file":
            return f"the store {self.address!r}" if self.address else "the default store"
        return "the PostgreSQL store" if self.kind == "postgres" else "the store in memory"


def locate(option: object) -> Location:
    """The location that ``store=`` names. No error repeats the option, which may be secret."""
    if option is None:
        option = os.environ.get(VARIABLE, "").strip() or None
    if option is None:
        return Location("file", _default_path(), is_default=True)
    if not isinstance(option, str | os.PathLike):
        raise TypeError(f"store must be a path or a URL, not {type(option).__name__}")
    text = os.fsdecode(option)
    stripped = text.strip()
    if not stripped or "\0" in text:
        raise ValueError("store is not a usable path; leave it out for the default")
    if stripped == MEMORY:
        return Location("memory")
    if _LIBPQ_URL.match(stripped) or _LIBPQ_SETTINGS.match(stripped):
        return Location("postgres", stripped)
    if _LOOKS_LIKE_AN_ADDRESS.search(stripped):
        scheme = re.match(r"[\w+]+(?=://)", stripped)
        found = f"a {scheme[0]!r} URL" if scheme else "an address, but not one that libpq takes"
        raise ValueError(
            f"store looks like {found}; give postgresql://... or host=... dbname=... as a str "
            f"with no quotes in it, {MEMORY!r}, or a file's absolute path"
        )
    # The file must still be found after the program has changed directory.
    return Location("file", os.path.abspath(os.path.expanduser(text)))


def _default_path() -> str:
    try:
        folder = platformdirs.user_state_dir("cotal-sync", appauthor=False)
    except (RuntimeError, KeyError, OSError):
        return ""
    # For a user with no home, "~" is not expanded, and we would create a folder called "~".
    return os.path.join(folder, "store.db") if os.path.isabs(folder) else ""
