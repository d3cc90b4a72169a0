"""Credentials made without a broker, and what an endpoint said when it logged in."""

import json
import re
import time

from cotal_sync.testing._authority import Authority, KeyPair
from cotal_sync.testing._profiles import Holder, permissions

UID = "a" * 26
OWNER = "u_" + "b" * 26
AUTHORITY = Authority("main")


class Creds:
    """Static creds for the space ``main``, which no broker trusts."""

    def __init__(self, profile="agent", *, key=None, expires=None, **rights):
        self.key = key or KeyPair("user")
        nkey = self.key.public
        usual = {"owner": "local", "actor": nkey, "lifecycle_uid": UID, "role": None}
        holder = Holder(profile, **usual | {"read": (), "post": ()} | rights)
        rows = permissions(holder, "main", nkey, nkey)
        self.text = AUTHORITY.creds(self.key, profile, rows, expires)
        self.jwt = self.text.splitlines()[1]
        self.seed = self.key.seed


def make_bearer(sub=OWNER, **act):
    act = {"owner": sub, "actor": "bot", "lifecycleUid": UID} | act
    claims = {"sub": sub, "exp": int(time.time()) + 900, "act": act}
    return KeyPair("account").sign(claims, "EdDSA")


def logins(proxy):
    """The options of each CONNECT that went through a proxy."""
    return [json.loads(frame.line[8:]) for frame in proxy.sent if frame.op == "CONNECT"]


def shows_part_of(secret, text):
    return any(secret[start : start + 16] in text for start in range(0, len(secret) - 15, 8))


def make_due(endpoint):
    """Bring a renewal forward, so that a test need not race a credential's expiry."""
    session = endpoint._sessions.running()
    session.post(session.base_engine.connections._refresher._schedule, 0)


def reconnects(endpoint):
    return endpoint.health()["retries"]["reconnects"]


def violations(mesh):
    """What the broker refused, less the watch deletes of a bearer, which has to try them."""
    lines = mesh.permission_violations()
    return [line for line in lines if not re.search(r":u_.*CONSUMER\.DELETE\.KV_", line)]
