"""The credentials that a local mesh gives out: creds files, and bearers with their issuer."""

from __future__ import annotations

import math
import os
import time
from pathlib import Path

from cotal_sync._nats.connection import Connection
from cotal_sync._wire.jsontext import Json
from cotal_sync._wire.names import mint_base36
from cotal_sync.testing._authority import Authority, KeyPair, read_claims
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


class Issuer:
    """A stand-in for Cotal's bearer issuer, which answers the broker's auth callout."""

    def __init__(self, authority: Authority, space: str) -> None:
        self.authority = authority
        self._space = space
        self._key = KeyPair("account")
        self._issued: dict[str, Holder] = {}

    def issue(self, holder: Holder, ttl: float) -> str:
        act = {"owner": holder.owner, "actor": holder.actor, "lifecycleUid": holder.lifecycle_uid}
        if holder.profile != "agent":
            act["view"] = holder.profile
        claims = {"aud": self._space, "sub": holder.owner, "exp": expiry(ttl), "ver": 1, "act": act}
        token = self._key.sign(claims, "EdDSA")
        self._issued[token] = holder
        return token

    async def bind(self, conn: Connection) -> None:
        def on_login(_subject: str, reply: str, _headers: bytes, body: bytes) -> None:
            request = read_claims(body.decode())["nats"]
            nkey = request["user_nkey"]
            server = request["server_id"]["id"]
            verdict = self._judge(request)
            answer = self.authority.auth.issue(
                "authorization_response", nkey, "", verdict, aud=server
            )
            conn.publish(reply, answer.encode())

        conn.subscribe("$SYS.REQ.USER.AUTH", on_login)

    def _judge(self, request: Json) -> Json:
        token = request["connect_opts"].get("auth_token", "")
        name = request["connect_opts"].get("name", "")
        holder = self._issued.get(token)
        if holder is None or (expires := read_claims(token)["exp"]) <= time.time():
            return {"error": "the bearer is unknown or has expired"}
        if not name.startswith(f"{holder.owner}-{holder.actor}-"):
            return {"error": "the connection's name is for another principal"}
        reader = f"{request['server_id']['id']}_{request['client_info']['id']}"
        rights = permissions(holder, self._space, name, reader)
        return {
            "jwt": self.authority.user_jwt(request["user_nkey"], holder.profile, rights, expires)
        }


class Bearer:
    """A bearer source: each call gives a new token. Pass it as ``bearer=``, with its sentinel."""

    def __init__(self, issuer: Issuer, holder: Holder, ttl: float) -> None:
        self._issuer = issuer
        self.holder = holder
        self.ttl = ttl
        self.id = holder.id
        self.lifecycle_uid = holder.lifecycle_uid
        self.sentinel_creds = issuer.authority.sentinel_creds

    def __call__(self) -> str:
        return self._issuer.issue(self.holder, self.ttl)

    def __repr__(self) -> str:
        return f"<Bearer {self.holder.profile} {self.id}>"
