"""Turns the ``creds`` and ``bearer`` options into functions that give a credential."""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from typing import Any, Literal

from cotal_sync._arguments import check_function
from cotal_sync._engine import Source
from cotal_sync._wire.credentials import (
    MAX_CREDENTIAL,
    Credential,
    parse_bearer,
    parse_creds,
    redact,
)
from cotal_sync._wire.grants import granted_spaces
from cotal_sync._wire.jsontext import is_number
from cotal_sync._wire.names import check_text
from cotal_sync.errors import CredentialError


def is_creds_text(value: object) -> bool:
    return isinstance(value, str) and (not value.strip() or "\n" in value or "BEGIN " in value)


def load_creds(value: object, what: str = "creds") -> Credential:
    """Read a static credential from the text of a creds file, or from its path."""
    if not isinstance(value, str | os.PathLike):
        raise TypeError(f"{what} must be a path or a creds file's text, not {type(value).__name__}")
    if is_creds_text(value):
        return parse_creds(str(value))
    # A bare JWT or seed given by mistake must not come back in the message.
    shown = repr(redact(os.fsdecode(value))[:300])
    try:
        with open(os.path.expanduser(value), encoding="utf-8-sig") as file:
            return parse_creds(file.read(MAX_CREDENTIAL + 1))
    except OSError as error:
        problem = f"cannot read the {what} file {shown}: {error.strerror}"
    except UnicodeDecodeError:
        problem = f"the {what} file {shown} is not UTF-8; save it as that"
    except CredentialError as error:
        problem = f"{shown}: {error}"
    # Raise outside the ``except``, or an error tracker would find the secret in the chained error.
    raise CredentialError(problem)


def space_of(credential: Credential) -> str | None:
    """The one space that a credential is for. Static creds give only its subject token."""
    if credential.key is None:
        audience = credential.claims.get("aud")
        return audience if type(audience) is str and audience.strip() else None
    spaces = granted_spaces(credential.pub)
    return spaces.pop() if len(spaces) == 1 else None


def make_source(value: object, option: Literal["creds", "bearer"]) -> Source:
    def read_bearer(text: object) -> Credential:
        return parse_bearer(check_text(text, "bearer"))

    read = load_creds if option == "creds" else read_bearer
    if callable(value):
        return _guarded(check_function(value, option, takes=0), read)
    return lambda: read(value)


def _guarded(fetch: Callable[[], Any], parse: Callable[[Any], Credential]) -> Source:
    """Wrap a user's credential function, keeping secrets out of its errors.

    After an error with ``retry_after``, the function is not called again for that many seconds.
    """
    complaint = ""
    retry_at = 0.0

    def source() -> Credential:
        nonlocal complaint, retry_at
        retry_after: Any = retry_at - time.monotonic()
        if retry_after <= 0:
            try:
                return parse(fetch())
            except Exception as error:
                complaint = repr(redact(str(error))[:500])
                if not isinstance(error, CredentialError):
                    complaint = f"{type(error).__name__}({complaint})"
                retry_after = getattr(error, "retry_after", None)
            if is_number(retry_after):
                retry_at = time.monotonic() + retry_after
        raise CredentialError(
            f"the credential source failed: {complaint}",
            retry_after=retry_after if is_number(retry_after) else None,
        )

    return source
