"""Reads static creds, their keys and bearer tokens. Verifying them is the broker's job."""

from __future__ import annotations

import base64
import binascii
import re
from typing import Any

# PyNaCl imports this from C, where PyInstaller would not find it.
import _cffi_backend  # type: ignore[import-untyped]  # noqa: F401
from attrs import field, frozen
from nacl.signing import SigningKey

from cotal_sync._wire import jsontext
from cotal_sync._wire.grants import Rules
from cotal_sync._wire.jsontext import Json, is_number
from cotal_sync.errors import BadMessageError, CredentialError

#: The prefix bytes of a seed and of a user's key.
_SEED = 18 << 3
_USER = 20 << 3
#: Characters in a creds file or a bearer. Cotal's issuers stop at about a quarter of this.
MAX_CREDENTIAL = 256 * 1024

_JWT = re.compile(r"[\w-]+\.([\w-]+)\.[\w-]+", re.ASCII)
_SECRET = re.compile(r"eyJ[\w.-]{8,}|(?<![A-Z2-7])S[UAO][A-Z2-7]{20,}")


def encode_key(raw: bytes) -> str:
    """The text form of a prefixed key: base32 of the bytes and their CRC-16."""
    return base64.b32encode(raw + _checksum(raw)).decode().rstrip("=")


def _checksum(raw: bytes) -> bytes:
    return binascii.crc_hqx(raw, 0).to_bytes(2, "little")


class UserKey:
    """The key pair behind a seed. ``public`` is the user's nkey.

    The nkeys package accepts a seed with a bad checksum, so the seed is decoded here.
    """

    def __init__(self, seed: str) -> None:
        try:
            raw = base64.b32decode(seed + "=" * (-len(seed) % 8))
        except ValueError:
            raw = b""
        if len(raw) != 36 or _checksum(raw[:-2]) != raw[-2:]:
            raise CredentialError("the seed is damaged or cut short: its checksum does not match")
        if raw[:2] != bytes([_SEED | _USER >> 5, (_USER & 31) << 3]):
            raise CredentialError("the seed is not a user seed, which starts with SU")
        self._key = SigningKey(raw[2:-2])
        self.public = encode_key(bytes([_USER]) + bytes(self._key.verify_key))

    def sign(self, nonce: str) -> bytes:
        return base64.b64encode(self._key.sign(nonce.encode()).signature)


def redact(text: str) -> str:
    """Hide whatever looks like a JWT or a seed, so that an error can quote foreign text."""
    return _SECRET.sub("<secret>", text)


@frozen
class Credential:
    """A static credential, which has a ``key``, or a bearer, which has none."""

    jwt: str = field(repr=False)
    claims: Json = field(repr=False)
    key: UserKey | None = field(default=None, repr=False, eq=False)
    pub: Rules = field(default=Rules(), repr=False)
    sub: Rules = field(default=Rules(), repr=False)

    @property
    def issued_at(self) -> float | None:
        """Epoch seconds."""
        return _seconds(self.claims.get("iat"))

    @property
    def expires_at(self) -> float | None:
        """Epoch seconds, or None if it never expires."""
        return _seconds(self.claims.get("exp"))

    def expired(self, now: float) -> bool:
        return self.expires_at is not None and now >= self.expires_at

    @property
    def is_observing_bearer(self) -> bool:
        """Whether it is an observer's bearer. A bearer lists no rights, but names its ``view``."""
        return self.section("act").get("view") in ("observer", "admin")

    def section(self, name: str) -> Json:
        """The claim of this name if it is an object, and otherwise an empty dict."""
        section = self.claims.get(name)
        return section if type(section) is dict else {}


def _seconds(value: Any) -> float | None:
    return float(value) if is_number(value) and value else None


def parse_creds(text: str) -> Credential:
    _check_size(text, "creds")
    lines = [line.strip("\ufeff \t") for line in text.splitlines()]
    jwt = _block(lines, "NATS USER JWT")
    seed = _block(lines, "USER NKEY SEED")
    credential = Credential(jwt, _claims(jwt, "the JWT in the creds"))
    key = UserKey(seed)
    if credential.claims.get("sub") != key.public:
        raise CredentialError("the seed in the creds belongs to another key than its JWT")
    nats = credential.section("nats")
    pub = Rules.read(nats.get("pub"))
    sub = Rules.read(nats.get("sub"))
    return Credential(jwt, credential.claims, key, pub, sub)


def parse_bearer(text: str) -> Credential:
    _check_size(text, "bearer")
    token = text.strip("\ufeff \t\r\n")
    bearer = Credential(token, _claims(token, "the bearer"))
    owner = bearer.claims.get("sub")
    actor = bearer.section("act").get("actor")
    if type(owner) is not str or type(actor) is not str:
        raise CredentialError("the bearer names no principal: it needs sub and act.actor")
    return bearer


def _check_size(text: str, what: str) -> None:
    if len(text) > MAX_CREDENTIAL:
        raise CredentialError(f"{what}: over the limit of {MAX_CREDENTIAL} characters")
    if not text.strip():
        raise CredentialError(f"{what}: empty; to connect with no login, give none at all")


def _block(lines: list[str], title: str) -> str:
    labels = [line.strip("- ") for line in lines]
    if f"BEGIN {title}" not in labels:
        raise CredentialError(f"the creds have no {title} block; copy the whole file again")
    start = labels.index(f"BEGIN {title}") + 1
    if f"END {title}" not in labels[start:]:
        raise CredentialError(f"the creds are truncated in the {title} block; copy them again")
    return "".join(lines[start : labels.index(f"END {title}", start)])


def _claims(jwt: str, what: str) -> Json:
    found = _JWT.fullmatch(jwt)
    try:
        return jsontext.load_object(base64.urlsafe_b64decode(f"{found[1] if found else ''}=="))
    except (ValueError, BadMessageError):
        raise CredentialError(f"{what} is damaged or truncated: it is not a JWT") from None
