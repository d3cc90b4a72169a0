"""NATS user keys. The nkeys package accepts a seed with a bad checksum, so we read them here."""

from __future__ import annotations

import base64
import binascii

# PyNaCl imports this from C, where PyInstaller would miss it.
import _cffi_backend  # type: ignore[import-untyped]  # noqa: F401
from nacl.signing import SigningKey

from cotal_sync.errors import CredentialError

_SEED = 18 << 3
_USER = 20 << 3


def encode_key(raw: bytes) -> str:
    """The text form of a prefixed key: base32 of the bytes and their CRC-16."""
    return base64.b32encode(raw + _checksum(raw)).decode().rstrip("=")


def _checksum(raw: bytes) -> bytes:
    return binascii.crc_hqx(raw, 0).to_bytes(2, "little")


class UserKey:
    """The key pair behind a seed. ``public`` is the user's nkey."""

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
