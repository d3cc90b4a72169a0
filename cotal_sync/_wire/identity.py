"""Who an endpoint is on the wire: read from its credential, or chosen on an open mesh."""

from __future__ import annotations

import os
from collections.abc import Callable

from attrs import frozen

from cotal_sync._wire import grants, names
from cotal_sync._wire.credentials import Credential
from cotal_sync._wire.grants import Grants
from cotal_sync._wire.names import quoted
from cotal_sync._wire.space import Space
from cotal_sync.errors import CredentialError


@frozen
class Wishes:
    """The parts of an identity that the user gave as options."""

    owner: str | None = None
    actor: str | None = None
    lifecycle_uid: str | None = None
    role: str | None = None
    connection_id: str | None = None


@frozen
class Identity:
    owner: str
    actor: str
    lifecycle_uid: str | None
    role: str | None
    connection_id: str
    #: We chose the lifecycle UID, so no other process shares the inbox or will inherit it.
    private: bool = False

    @property
    def id(self) -> str:
        return f"{self.owner}.{self.actor}"

    def consumer(self, prefix: str) -> str:
        return f"{prefix}_{self.owner}-{self.actor}-{self.lifecycle_uid}"


def identify(wishes: Wishes, credential: Credential | None, space: Space) -> Identity:
    """Settle the identity, or raise CredentialError if an option contradicts the credential."""
    if credential is None:
        return _open_identity(wishes)
    if credential.key is None:
        return _bearer_identity(wishes, credential, space)
    return _static_identity(wishes, credential, credential.key.public, space)


def _open_identity(wishes: Wishes) -> Identity:
    connection_id = os.urandom(16).hex()
    actor = wishes.actor or wishes.connection_id
    return Identity(
        owner=wishes.owner or "local",
        actor=names.check_actor(actor or connection_id),
        lifecycle_uid=wishes.lifecycle_uid or names.mint_lifecycle_uid(),
        role=wishes.role,
        connection_id=connection_id,
        private=not (actor and wishes.lifecycle_uid),
    )


def _bearer_identity(wishes: Wishes, bearer: Credential, space: Space) -> Identity:
    audience = bearer.claims.get("aud")
    if type(audience) is str and names.space_token(audience) != space.token:
        raise CredentialError(
            f"the bearer is for space {quoted(audience)}, not {quoted(space.name)}"
        )
    act = bearer.section("act")
    owner = _agree("owner", wishes.owner, bearer.claims["sub"], names.check_owner)
    actor = _agree("actor", wishes.actor, act["actor"], names.check_actor)
    uid = _agree(
        "lifecycle_uid", wishes.lifecycle_uid, act.get("lifecycleUid"), names.check_lifecycle_uid
    )
    nonce = names.mint_base36(16, 25)
    return Identity(str(owner), str(actor), uid, wishes.role, f"{owner}-{actor}-{nonce}")


def _static_identity(wishes: Wishes, creds: Credential, nkey: str, space: Space) -> Identity:
    spaces = grants.granted_spaces(creds.pub)
    if spaces and space.token not in spaces:
        raise CredentialError(
            f"the creds are for space {quoted(min(spaces))}, not {quoted(space.name)}"
        )
    _agree("connection_id", wishes.connection_id, nkey, str)
    owner, actor, uid = grants.granted_inbox(creds.pub, space) or (
        _tag(creds, "owner"),
        _tag(creds, "actor"),
        None,
    )
    if actor == nkey.lower():
        actor = nkey  # NATS tools fold tags to lower case.
    return Identity(
        owner=_agree("owner", wishes.owner, owner, names.check_owner) or "local",
        actor=_agree("actor", wishes.actor, actor, names.check_actor) or nkey,
        lifecycle_uid=_agree("lifecycle_uid", wishes.lifecycle_uid, uid, str),
        role=_static_role(wishes.role, creds, space),
        connection_id=nkey,
    )


def _static_role(wish: str | None, creds: Credential, space: Space) -> str | None:
    roles = grants.granted_roles(creds.pub, space)
    if wish and creds.pub.excludes(f"$JS.API.CONSUMER.INFO.{space.stream('TASK')}.svc_{wish}"):
        raise CredentialError(
            f"role={wish!r} conflicts with the credential, which grants "
            f"{', '.join(roles) or 'no role'}; leave the option out, or mint one with that role"
        )
    return wish or next(iter(roles), None)


def _tag(creds: Credential, name: str) -> str | None:
    tags = creds.section("nats").get("tags")
    texts = [tag for tag in tags if type(tag) is str] if type(tags) is list else []
    return next((tag.partition(":")[2] for tag in texts if tag.startswith(f"{name}:")), None)


def _agree(
    option: str, wish: str | None, granted: object, check: Callable[[object], str]
) -> str | None:
    if granted is None:
        return wish
    if wish is not None and wish != granted:
        raise CredentialError(
            f"{option}={wish!r} conflicts with the credential, which is for {quoted(granted)}; "
            "leave the option out"
        )
    try:
        return check(granted)
    except (TypeError, ValueError) as error:
        raise CredentialError(f"the credential is unusable: its {error}") from None


def check_successor(identity: Identity, credential: Credential, space: Space) -> None:
    """A renewed credential must be for the same key, principal, lifecycle and role."""
    key = identity.connection_id if credential.key else None
    same = Wishes(identity.owner, identity.actor, identity.lifecycle_uid, identity.role, key)
    try:
        identify(same, credential, space)
    except CredentialError:
        raise CredentialError(
            "the new credential is for another key, principal, lifecycle or role, so it is no "
            "renewal; make a new endpoint to use it"
        ) from None


def describe_grants(credential: Credential | None, identity: Identity, space: Space) -> Grants:
    if credential is None:
        return Grants()
    expires_at = credential.expires_at and credential.expires_at * 1000
    if credential.key is None:
        return Grants(str(credential.section("act").get("view", "agent")), expires_at)
    return Grants(
        profile=str(credential.claims.get("name", "")) or None,
        expires_at=expires_at,
        roles=grants.granted_roles(credential.pub, space),
        read=credential.sub.tails(space.channel_filter("")),
        post=credential.pub.tails(space.delivery_subject("channel", identity.id, "")),
    )
