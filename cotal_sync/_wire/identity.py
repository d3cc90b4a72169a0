"""Who an endpoint is on the wire: read from its credential, or chosen on an open mesh."""

from __future__ import annotations

import hashlib
import os
import re
from collections.abc import Callable

from attrs import frozen

from cotal_sync._wire import grants, names
from cotal_sync._wire.credentials import Credential
from cotal_sync._wire.grants import Grants
from cotal_sync._wire.names import Space, quoted
from cotal_sync.errors import CredentialError


@frozen
class IdentityOptions:
    """The parts of an identity that the user gave as options."""

    owner: str | None = None
    actor: str | None = None
    lifecycle_uid: str | None = None
    role: str | None = None
    connection_id: str | None = None
    #: On an open mesh, the text from which the actor and the lifecycle UID are derived.
    label: str | None = None


@frozen
class Identity:
    """Who an endpoint is on the wire."""

    owner: str
    actor: str
    lifecycle_uid: str | None
    role: str | None
    connection_id: str
    #: Whether the address or lifecycle UID is random, so that no other process can read the inbox.
    private: bool = False

    @property
    def id(self) -> str:
        return f"{self.owner}.{self.actor}"

    def consumer(self, prefix: str) -> str:
        return f"{prefix}_{self.owner}-{self.actor}-{self.lifecycle_uid}"


def identify(wanted: IdentityOptions, credential: Credential | None, space: Space) -> Identity:
    """Work out the identity, or raise CredentialError if an option contradicts the credential."""
    if credential is None:
        return _open_identity(wanted)
    if credential.key is None:
        return _bearer_identity(wanted, credential, space)
    return _static_identity(wanted, credential, credential.key.public, space)


def _open_identity(wanted: IdentityOptions) -> Identity:
    connection_id = os.urandom(16).hex()
    actor = wanted.actor or wanted.connection_id
    lifecycle_uid = wanted.lifecycle_uid
    if wanted.label is not None:
        actor = actor or actor_for(wanted.label)
        lifecycle_uid = lifecycle_uid or _digest(wanted.label)[:32]
    return Identity(
        owner=wanted.owner or "local",
        actor=names.check_actor(actor or connection_id),
        lifecycle_uid=lifecycle_uid or names.mint_lifecycle_uid(),
        role=wanted.role,
        connection_id=connection_id,
        private=not (actor and lifecycle_uid),
    )


def actor_for(label: str) -> str:
    """The actor that a name has on an open mesh. A change here would strand existing inboxes."""
    readable = re.sub(r"[^a-z0-9]", "_", names.fold(label))[:32]
    return f"svc_{readable}_{_digest(label)[-12:]}"


def shared_address(identity: Identity, name: str) -> str:
    """The address that all of an endpoint's processes and runs have in common."""
    return f"{identity.owner}.{actor_for(name)}" if identity.private else identity.id


def _digest(label: str) -> str:
    return hashlib.sha256(names.fold(label).encode()).hexdigest()


def _bearer_identity(wanted: IdentityOptions, bearer: Credential, space: Space) -> Identity:
    audience = bearer.claims.get("aud")
    if type(audience) is str and names.space_token(audience) != space.token:
        raise CredentialError(
            f"the bearer is for space {quoted(audience)}, not {quoted(space.name)}"
        )
    act = bearer.section("act")
    owner = _agree("owner", wanted.owner, bearer.claims["sub"], names.check_owner)
    actor = _agree("actor", wanted.actor, act["actor"], names.check_actor)
    uid = _agree(
        "lifecycle_uid", wanted.lifecycle_uid, act.get("lifecycleUid"), names.check_lifecycle_uid
    )
    nonce = names.mint_base36(16, 25)
    return Identity(str(owner), str(actor), uid, wanted.role, f"{owner}-{actor}-{nonce}")


def _static_identity(
    wanted: IdentityOptions, creds: Credential, nkey: str, space: Space
) -> Identity:
    spaces = grants.granted_spaces(creds.pub)
    if spaces and space.token not in spaces:
        raise CredentialError(
            f"the creds are for space {quoted(min(spaces))}, not {quoted(space.name)}"
        )
    _agree("connection_id", wanted.connection_id, nkey, str)
    tagged = _tag(creds, "owner"), _tag(creds, "actor"), None
    owner, actor, uid = grants.granted_inbox(creds.pub, space) or tagged
    if actor == nkey.lower():
        actor = nkey  # NATS tools fold tags to lower case.
    return Identity(
        owner=_agree("owner", wanted.owner, owner, names.check_owner) or "local",
        actor=_agree("actor", wanted.actor, actor, names.check_actor) or nkey,
        lifecycle_uid=_agree("lifecycle_uid", wanted.lifecycle_uid, uid, str),
        role=_static_role(wanted.role, creds, space),
        connection_id=nkey,
    )


def _static_role(asked: str | None, creds: Credential, space: Space) -> str | None:
    roles = grants.granted_roles(creds.pub, space)
    if asked and creds.pub.excludes(f"$JS.API.CONSUMER.INFO.{space.stream('TASK')}.svc_{asked}"):
        raise CredentialError(
            f"role={asked!r} conflicts with the credential, which grants "
            f"{', '.join(roles) or 'no role'}; leave the option out, or mint one with that role"
        )
    return asked or next(iter(roles), None)


def _tag(creds: Credential, name: str) -> str | None:
    tags = creds.section("nats").get("tags")
    texts = [tag for tag in tags if type(tag) is str] if type(tags) is list else []
    return next((tag.partition(":")[2] for tag in texts if tag.startswith(f"{name}:")), None)


def _agree(
    option: str, asked: str | None, granted: object, check: Callable[[object], str]
) -> str | None:
    """The credential's value if it has one, and otherwise the option's. The two must not differ."""
    if granted is None:
        return asked
    if asked is not None and asked != granted:
        raise CredentialError(
            f"{option}={asked!r} conflicts with the credential, which is for {quoted(granted)}; "
            "leave the option out"
        )
    try:
        return check(granted)
    except (TypeError, ValueError) as error:
        raise CredentialError(f"the credential is unusable: its {error}") from None


def check_renewal(identity: Identity, credential: Credential, space: Space) -> None:
    """Raise unless a renewed credential is for the same key, principal, lifecycle and role."""
    key = identity.connection_id if credential.key else None
    same = IdentityOptions(
        identity.owner, identity.actor, identity.lifecycle_uid, identity.role, key
    )
    try:
        identify(same, credential, space)
    except CredentialError:
        raise CredentialError(
            "the new credential is for another key, principal, lifecycle or role, so it cannot "
            "renew the old one; make a new endpoint to use it"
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
