"""The operator and accounts behind an authenticated local mesh."""

from __future__ import annotations

from typing import Any

from cotal_sync.testing._keys import UNLIMITED, KeyPair, creds_text

_ACCOUNT_LIMITS = UNLIMITED | dict.fromkeys(("conn", "leaf", "imports", "exports"), -1)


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
