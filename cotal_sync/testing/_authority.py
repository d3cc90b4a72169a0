"""The keys, operator and accounts that sign an authenticated local mesh's credentials."""

from __future__ import annotations

import base64
import json
import os
import time
from typing import Any

from nacl.signing import SigningKey

from cotal_sync._wire.credentials import encode_key

_PREFIXES = {"operator": 14 << 3, "account": 0, "user": 20 << 3}
_SEED_PREFIX = 18 << 3
UNLIMITED = {"subs": -1, "data": -1, "payload": -1}
_ACCOUNT_LIMITS = UNLIMITED | dict.fromkeys(("conn", "leaf", "imports", "exports"), -1)


def _base64(raw: bytes) -> str:
    return base64.urlsafe_b64encode(raw).decode().rstrip("=")


def read_claims(jwt: str) -> dict[str, Any]:
    claims: dict[str, Any] = json.loads(base64.urlsafe_b64decode(jwt.split(".")[1] + "=="))
    return claims


class KeyPair:
    """A NATS key pair, which can sign JWTs."""

    def __init__(self, kind: str) -> None:
        prefix = _PREFIXES[kind]
        self._key = SigningKey.generate()
        self.public = encode_key(bytes([prefix]) + bytes(self._key.verify_key))
        seed_prefix = bytes([_SEED_PREFIX | prefix >> 5, (prefix & 31) << 3])
        self.seed = encode_key(seed_prefix + bytes(self._key))

    def sign(self, claims: dict[str, Any], algorithm: str = "ed25519-nkey") -> str:
        stamps = {"jti": os.urandom(16).hex(), "iat": int(time.time()), "iss": self.public}
        parts = {"typ": "JWT", "alg": algorithm}, stamps | claims
        signed = ".".join(
            _base64(json.dumps(part, separators=(",", ":")).encode()) for part in parts
        )
        return f"{signed}.{_base64(self._key.sign(signed.encode()).signature)}"

    def issue(self, kind: str, subject: str, name: str, nats: dict[str, Any], **claims: Any) -> str:
        nats = nats | {"type": kind, "version": 2}
        return self.sign({"sub": subject, "name": name, "nats": nats} | claims)


def creds_text(jwt: str, key: KeyPair) -> str:
    return (
        f"-----BEGIN NATS USER JWT-----\n{jwt}\n------END NATS USER JWT------\n\n"
        f"-----BEGIN USER NKEY SEED-----\n{key.seed}\n------END USER NKEY SEED------\n"
    )


class Authority:
    """The operator and the accounts that sign a local mesh's credentials."""

    def __init__(self, space: str) -> None:
        self._space = space
        self._operator = KeyPair("operator")
        self._system = KeyPair("account")
        self._data = KeyPair("account")
        self._signer = KeyPair("account")
        self.auth = KeyPair("account")
        self._callout_user = KeyPair("user")
        #: For the mesh's own set-up and its stand-in daemon. It may do anything in the space.
        self.admin_creds = self.creds(KeyPair("user"), "admin", {})
        self.callout_creds = self._auth_creds(self._callout_user, "callout", {})
        nothing = {"deny": [">"]}
        self.sentinel_creds = self._auth_creds(
            KeyPair("user"), "sentinel", {"pub": nothing, "sub": nothing}
        )

    def broker_config(self) -> dict[str, Any]:
        callout = {
            "auth_users": [self._callout_user.public],
            "allowed_accounts": [self._data.public],
        }
        accounts = [
            self._account(self._system, "SYS", 0, {}),
            self._account(self._data, self._space, -1, {"signing_keys": [self._signer.public]}),
            self._account(self.auth, "AUTH", 0, {"authorization": callout}),
        ]
        system = {"system_account": self._system.public}
        operator = self._operator.issue("operator", self._operator.public, "cotal", system)
        return system | {
            "operator": operator,
            "resolver": "MEMORY",
            "resolver_preload": dict(accounts),
            # An agent's JWT is about 10 KB, and travels on the CONNECT line.
            "max_control_line": 65536,
        }

    def user_jwt(
        self, nkey: str, name: str, nats: dict[str, Any], expires: int | None = None
    ) -> str:
        nats = UNLIMITED | nats | {"issuer_account": self._data.public}
        return self._signer.issue("user", nkey, name, nats, **({"exp": expires} if expires else {}))

    def creds(
        self, key: KeyPair, name: str, nats: dict[str, Any], expires: int | None = None
    ) -> str:
        return creds_text(self.user_jwt(key.public, name, nats, expires), key)

    def _auth_creds(self, key: KeyPair, name: str, nats: dict[str, Any]) -> str:
        return creds_text(self.auth.issue("user", key.public, name, UNLIMITED | nats), key)

    def _account(
        self, key: KeyPair, name: str, storage: int, nats: dict[str, Any]
    ) -> tuple[str, str]:
        limits = _ACCOUNT_LIMITS | {
            "wildcards": True,
            "mem_storage": storage,
            "disk_storage": storage,
        }
        return key.public, self._operator.issue(
            "account", key.public, name, nats | {"limits": limits}
        )
