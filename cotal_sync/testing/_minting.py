"""A minted static credential."""

from __future__ import annotations

import math
import os
import time
from pathlib import Path

from cotal_sync._wire.names import mint_base36
from cotal_sync.testing._authority import Authority
from cotal_sync.testing._keys import KeyPair
from cotal_sync.testing._profiles import Holder, permissions


def expiry(ttl: float | None) -> int | None:
    """A JWT's ``exp``. It is whole seconds, so a credential lives up to a second over ``ttl``."""
    return None if ttl is None else math.ceil(time.time() + ttl)


class Minted(os.PathLike[str]):
    """A creds file on disk. Pass it as ``creds=``, like any other path."""

    def __init__(
        self, authority: Authority, space: str, key: KeyPair, holder: Holder, path: Path
    ) -> None:
        self._authority = authority
        self._space = space
        self.key = key
        self.holder = holder
        self.path = path
        self.id = holder.id
        self.lifecycle_uid = holder.lifecycle_uid

    @property
    def text(self) -> str:
        """The contents of the file."""
        return self.path.read_text(encoding="utf-8")

    def renew(self, ttl: float | None = None) -> str:
        """Replace the file with a new JWT for the same key and rights, and return its text.

        Args:
            ttl: Seconds until the new credential expires, or None for never.

        Returns:
            The text of the new file.
        """
        nkey = self.key.public
        rights = permissions(self.holder, self._space, nkey, nkey)
        text = self._authority.creds(self.key, self.holder.profile, rights, expiry(ttl))
        draft = self.path.with_suffix(f".{mint_base36(8, 0)}")
        draft.touch(mode=0o600)
        draft.write_text(text, encoding="utf-8")
        draft.replace(self.path)
        return text

    def __fspath__(self) -> str:
        return str(self.path)

    def __str__(self) -> str:
        return str(self.path)

    def __repr__(self) -> str:
        return f"<Minted {self.holder.profile} {self.id}>"
