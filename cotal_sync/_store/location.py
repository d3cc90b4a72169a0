"""Where an endpoint's store is, from ``store=``, the environment, or the default."""

from __future__ import annotations

import hashlib
import os
import re
from typing import Literal

from attrs import field, frozen

from cotal_sync._fork_safety import delay_forks
from cotal_sync._wire.names import quoted

VARIABLE = "COTAL_SYNC_STORE"
MEMORY = ":memory:"

_URL = re.compile(r"([A-Za-z][A-Za-z0-9+.-]*)://")


@frozen
class Location:
    """A store's kind and its address. A PostgreSQL URL may hold a password."""

    kind: Literal["file", "memory", "postgres"]
    #: An absolute path or a URL. It is empty for the default file, and for memory.
    address: str = field(default="", repr=False)

    @property
    def path(self) -> str:
        if self.address:
            return self.address
        # Here, so that a program that never needs its store does not pay for the import.
        with delay_forks():
            import platformdirs

        return os.path.join(platformdirs.user_state_dir("cotal-sync"), "store.db")

    @property
    def fingerprint(self) -> str:
        """Four hex digits that processes with the same store share. It opens nothing."""
        if self.kind == "postgres":
            place = self.address.partition("?")[0].rpartition("@")[2]
        elif self.kind == "memory":
            place = f"{os.uname().nodename} {os.getpid()}"
        else:
            place = f"{os.uname().nodename} {os.getuid()} {self.address}"
        return hashlib.sha256(os.fsencode(place)).hexdigest()[:4]

    def __str__(self) -> str:
        if self.kind == "file":
            return f"the store {self.path!r}"
        return "the PostgreSQL store" if self.kind == "postgres" else "the store in memory"


def locate(option: object) -> Location:
    if option is None:
        option = os.environ.get(VARIABLE, "").strip() or None
    if option is None:
        return Location("file")
    if not isinstance(option, str | os.PathLike):
        raise TypeError(f"store must be a path or a URL, not {type(option).__name__}")
    text = os.fsdecode(option)
    if text == MEMORY:
        return Location("memory")
    if url := _URL.match(text):
        if url[1] not in ("postgresql", "postgres"):
            raise ValueError(
                f"store cannot be a {quoted(url[1])} URL; give a path, a postgresql:// URL or "
                f"{MEMORY!r}"
            )
        return Location("postgres", text)
    if not text.strip() or "\0" in text:
        raise ValueError("store is not a usable path; leave it out for the default")
    # It must still be found after the program has changed directory.
    return Location("file", os.path.abspath(os.path.expanduser(text)))
