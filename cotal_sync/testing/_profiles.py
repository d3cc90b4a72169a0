"""Expands a credential profile into exactly the permission rows that Cotal's issuer gives it."""

from __future__ import annotations

import functools
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from importlib import resources
from typing import Any

from attrs import frozen

from cotal_sync._arguments import check_flag
from cotal_sync._wire import names
from cotal_sync._wire.services.values import check_command, check_endpoint


@frozen
class Holder:
    """A credential's holder and rights. ``without`` has prefixes of the rows to leave out."""

    profile: str
    owner: str
    actor: str
    lifecycle_uid: str
    role: str | None
    read: tuple[str, ...]
    post: tuple[str, ...]
    without: tuple[str, ...] = ()
    capabilities: tuple[str, ...] = ()
    #: The commands of services that it may call, each as ``<service's token>.<command>``.
    calls: tuple[str, ...] = ()
    #: Only an issued credential has these two.
    generation: str | None = None
    accepted_token: str | None = None

    @property
    def id(self) -> str:
        return f"{self.owner}.{self.actor}"

    def consumer(self, prefix: str) -> str:
        return f"{prefix}_{self.owner}-{self.actor}-{self.lifecycle_uid}"


def make_holder(
    profile: str,
    default_owner: str,
    default_actor: str,
    *,
    role: str | None = None,
    read: Iterable[str] = (),
    post: Iterable[str] = (),
    owner: str | None = None,
    actor: str | None = None,
    lifecycle_uid: str | None = None,
    without: Iterable[str] = (),
    capabilities: Iterable[str] = (),
    services: Mapping[str, Iterable[str]] | None = None,
    issued: bool = False,
) -> Holder:
    """Check the rights that a test asks a local mesh to grant."""
    check_flag(issued, "issued")
    return Holder(
        profile=names.check_choice(profile, "profile", profiles()),
        owner=names.check_owner(owner or default_owner),
        actor=names.check_actor(actor or default_actor),
        lifecycle_uid=names.check_lifecycle_uid(lifecycle_uid or names.mint_lifecycle_uid()),
        role=role and names.check_role(role),
        read=tuple(map(names.check_pattern, names.check_texts(read, "read"))),
        post=tuple(map(names.check_pattern, names.check_texts(post, "post"))),
        without=names.check_texts(without, "without"),
        capabilities=tuple(
            names.check_choice(capability, "a capability", ("spawn", "admin"))
            for capability in names.check_texts(capabilities, "capabilities")
        ),
        calls=tuple(
            f"{check_endpoint(service).replace('.', '_')}.{check_command(command)}"
            for service, commands in (services or {}).items()
            for command in names.check_texts(commands, "a service's commands")
        ),
        generation=os.urandom(16).hex() if issued else None,
        accepted_token=os.urandom(16).hex() if issued else None,
    )


@functools.cache
def profiles() -> dict[str, Any]:
    table = resources.files("cotal_sync.testing").joinpath("grants.json").read_text("utf-8")
    return dict(json.loads(table)["profiles"])


def permissions(holder: Holder, space: str, connection_id: str, reader_id: str) -> dict[str, Any]:
    """The ``pub``, ``sub`` and ``tags`` members of a user JWT."""
    fixed = {"space": space, "owner": holder.owner, "actor": holder.actor}
    fixed |= {"uid": holder.lifecycle_uid, "connId": connection_id, "readerId": reader_id}
    fixed["acceptedToken"] = holder.accepted_token or ""
    claims: dict[str, Any] = {"pub": {}, "sub": {}}
    for direction, rules in claims.items():
        for effect in ("allow", "deny"):
            groups = profiles()[holder.profile][f"{direction}_{effect}"]
            rows = [row for group in groups for row in _expand(group, holder, fixed)]
            if holder.generation:
                rows = [_on_issued_rail(row, holder) for row in rows]
            if kept := [row for row in rows if not row.startswith(holder.without)]:
                rules[effect] = kept
    tags = [f"owner:{holder.owner}", f"actor:{holder.actor}", f"principal:{holder.id}"]
    return claims | {"tags": tags}


def _on_issued_rail(row: str, holder: Holder) -> str:
    shape = rf"^(cotal\.[^.]+\.ep)(\.(?:one|reply)\..*\.{holder.lifecycle_uid})\.\*$"
    return re.sub(shape, rf"\1.v1\2.{holder.generation}.*", row)


def _expand(group: dict[str, Any], holder: Holder, fixed: dict[str, str]) -> Iterator[str]:
    holds = {
        "always": True,
        "any_subscribe_channel": holder.read,
        "any_role": holder.role,
        "capability:spawn": holder.capabilities,
        "capability:admin": "admin" in holder.capabilities,
        "issued": holder.generation,
    }
    repeats: dict[str | None, list[dict[str, object]]] = {
        None: [{}],
        "publish_channel": [{"channel": channel} for channel in holder.post],
        "subscribe_channel": [{"channel": channel} for channel in holder.read],
        "role": [{"role": holder.role}],
        "call": [{"call": call} for call in holder.calls],
        "slot": [{"slot": slot} for slot in range(8)],
    }
    if holds.get(group["when"]):
        for values in repeats[group.get("each")]:
            yield from (subject.format(**fixed, **values) for subject in group["subjects"])
