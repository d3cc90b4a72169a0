"""The keys of an authenticated local mesh, and the creds files and bearers that they sign."""

from __future__ import annotations

import base64
import json
import math
import os
import time
from pathlib import Path
from typing import Any

from nacl.signing import SigningKey

from cotal_sync._nats.connection import Connection
from cotal_sync._wire.credentials import encode_key
from cotal_sync._wire.jsontext import Json
from cotal_sync.testing._profiles import Holder, permissions

_PREFIXES = {"operator": 14 << 3, "account": 0, "user": 20 << 3}
_SEED_PREFIX = 18 << 3
_UNLIMITED = {"subs": -1, "data": -1, "payload": -1}
_ACCOUNT_LIMITS = _UNLIMITED | dict.fromkeys(("conn", "leaf", "imports", "exports"), -1)


def _base64(raw: bytes) -> str:
    return base64.urlsafe_b64encode(raw).decode().rstrip("=")


def _read_claims(jwt: str) -> Any:
    return json.loads(base64.urlsafe_b64decode(jwt.split(".")[1] + "=="))


def _expiry(ttl: float | None) -> int | None:
    """A JWT's ``exp``. It is whole seconds, so a credential lives up to a second over ``ttl``."""
    return None if ttl is None else math.ceil(time.time() + ttl)


class KeyPair:
    """A NATS key pair, which can sign JWTs."""

    def __init__(self, kind: str) -> None:
        prefix = _PREFIXES[kind]
        self._key = SigningKey.generate()
        self.public = encode_key(bytes([prefix]) + bytes(self._key.verify_key))
        seed_prefix = bytes([_SEED_PREFIX | prefix >> 5, (prefix & 31) << 3])
        self.seed = encode_key(seed_prefix + bytes(self._key))

    def sign(self, claims: Json, algorithm: str = "ed25519-nkey") -> str:
        stamps = {"jti": os.urandom(16).hex(), "iat": int(time.time()), "iss": self.public}
        parts = {"typ": "JWT", "alg": algorithm}, stamps | claims
        signed = ".".join(
            _base64(json.dumps(part, separators=(",", ":")).encode()) for part in parts
        )
        return f"{signed}.{_base64(self._key.sign(signed.encode()).signature)}"

    def issue(self, kind: str, subject: str, name: str, nats: Json, **claims: Any) -> str:
        nats = nats | {"type": kind, "version": 2}
        return self.sign({"sub": subject, "name": name, "nats": nats} | claims)


def creds_text(jwt: str, key: KeyPair) -> str:
    return (
        f"-----BEGIN NATS USER JWT-----\n{jwt}\n------END NATS USER JWT------\n\n"
        f"-----BEGIN USER NKEY SEED-----\n{key.seed}\n------END USER NKEY SEED------\n"
    )


class Authority:
    """The operator and the accounts of a local mesh, and a stand-in for Cotal's bearer issuer."""

    def __init__(self, space: str) -> None:
        self.space = space
        self._operator = KeyPair("operator")
        self._system = KeyPair("account")
        self._data = KeyPair("account")
        self._signer = KeyPair("account")
        self._auth = KeyPair("account")
        self._issuer = KeyPair("account")
        self._callout = KeyPair("user")
        self._bearers: dict[str, Holder] = {}
        #: For the mesh's own set-up and its stand-in daemon. It may do anything in the space.
        self.admin_creds = self.creds(KeyPair("user"), "admin", {})
        self.callout_creds = self._auth_creds(self._callout, "callout", {})
        nothing = {"pub": {"deny": [">"]}, "sub": {"deny": [">"]}}
        self.sentinel_creds = self._auth_creds(KeyPair("user"), "sentinel", nothing)

    def broker_config(self) -> Json:
        def account(key: KeyPair, name: str, storage: int, **nats: Any) -> tuple[str, str]:
            limits = _ACCOUNT_LIMITS | {"mem_storage": storage, "disk_storage": storage}
            nats["limits"] = limits | {"wildcards": True}
            return key.public, self._operator.issue("account", key.public, name, nats)

        callout = {"auth_users": [self._callout.public], "allowed_accounts": [self._data.public]}
        accounts = [
            account(self._system, "SYS", 0),
            account(self._data, self.space, -1, signing_keys=[self._signer.public]),
            account(self._auth, "AUTH", 0, authorization=callout),
        ]
        system = {"system_account": self._system.public}
        return system | {
            "operator": self._operator.issue("operator", self._operator.public, "cotal", system),
            "resolver": "MEMORY",
            "resolver_preload": dict(accounts),
            # An agent's JWT is about 10 KB, and travels on the CONNECT line.
            "max_control_line": 65536,
        }

    def creds(self, key: KeyPair, name: str, nats: Json, expires: int | None = None) -> str:
        return creds_text(self._user_jwt(key.public, name, nats, expires), key)

    def issue_bearer(self, holder: Holder, ttl: float) -> str:
        act = {"owner": holder.owner, "actor": holder.actor, "lifecycleUid": holder.lifecycle_uid}
        if holder.profile != "agent":
            act["view"] = holder.profile
        claims = {"aud": self.space, "sub": holder.owner, "exp": _expiry(ttl), "ver": 1, "act": act}
        token = self._issuer.sign(claims, "EdDSA")
        self._bearers[token] = holder
        return token

    async def serve_callout(self, conn: Connection) -> None:
        """Answer the broker when it asks whether a bearer may log in."""

        def on_login(_subject: str, reply: str, _headers: bytes, body: bytes) -> None:
            request = _read_claims(body.decode())["nats"]
            nkey, server = request["user_nkey"], request["server_id"]["id"]
            verdict = self._judge_login(request)
            answer = self._auth.issue("authorization_response", nkey, "", verdict, aud=server)
            conn.publish(reply, answer.encode())

        conn.subscribe("$SYS.REQ.USER.AUTH", on_login)

    def _judge_login(self, request: Json) -> Json:
        token = request["connect_opts"].get("auth_token", "")
        name = request["connect_opts"].get("name", "")
        holder = self._bearers.get(token)
        if holder is None or (expires := _read_claims(token)["exp"]) <= time.time():
            return {"error": "the bearer is unknown or has expired"}
        if not name.startswith(f"{holder.owner}-{holder.actor}-"):
            return {"error": "the connection's name is for another principal"}
        reader = f"{request['server_id']['id']}_{request['client_info']['id']}"
        rights = permissions(holder, self.space, name, reader)
        return {"jwt": self._user_jwt(request["user_nkey"], holder.profile, rights, expires)}

    def _user_jwt(self, nkey: str, name: str, nats: Json, expires: int | None) -> str:
        nats = _UNLIMITED | nats | {"issuer_account": self._data.public}
        return self._signer.issue("user", nkey, name, nats, **({"exp": expires} if expires else {}))

    def _auth_creds(self, key: KeyPair, name: str, nats: Json) -> str:
        return creds_text(self._auth.issue("user", key.public, name, _UNLIMITED | nats), key)


class Minted(os.PathLike[str]):
    """A creds file on disk. Pass it as ``creds=``, like any other path."""

    def __init__(self, authority: Authority, key: KeyPair, holder: Holder, path: Path) -> None:
        self._authority = authority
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
        rights = permissions(self.holder, self._authority.space, nkey, nkey)
        text = self._authority.creds(self.key, self.holder.profile, rights, _expiry(ttl))
        draft = self.path.with_suffix(f".{os.urandom(8).hex()}")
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


class Bearer:
    """A bearer source: each call gives a new token. Pass it as ``bearer=``, with its sentinel."""

    def __init__(self, authority: Authority, holder: Holder, ttl: float) -> None:
        self._authority = authority
        self.holder = holder
        self.ttl = ttl
        self.id = holder.id
        self.lifecycle_uid = holder.lifecycle_uid
        self.sentinel_creds = authority.sentinel_creds

    def __call__(self) -> str:
        return self._authority.issue_bearer(self.holder, self.ttl)

    def __repr__(self) -> str:
        return f"<Bearer {self.holder.profile} {self.id}>"
