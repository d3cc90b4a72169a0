"""Expands a credential profile into exactly the permission rows that Cotal's issuer gives it."""

from __future__ import annotations

import functools
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from importlib import resources
from typing import Any

from attrs import define, field

from cotal_sync._arguments import check_flag
from cotal_sync._wire import names
from cotal_sync._wire.services.values import check_command, check_endpoint


@define
class Holder:
    """A credential's holder, and the rights that ``LocalMesh.mint`` describes."""

    profile: str
    owner: str
    actor: str
    lifecycle_uid: str = field(factory=names.mint_lifecycle_uid)
    role: str | None = None
    read: tuple[str, ...] = ()
    post: tuple[str, ...] = ()
    without: tuple[str, ...] = ()
    capabilities: tuple[str, ...] = ()
    services: Mapping[str, Iterable[str]] = field(factory=dict)
    issued: bool = False
    #: Only an issued credential uses these two.
    generation: str = field(factory=lambda: os.urandom(16).hex())
    accepted_token: str = field(factory=lambda: os.urandom(16).hex())

    def __attrs_post_init__(self) -> None:
        names.check_choice(self.profile, "profile", profiles())
        names.check_owner(self.owner)
        names.check_actor(self.actor)
        names.check_lifecycle_uid(self.lifecycle_uid)
        check_flag(self.issued, "issued")
        self.role = self.role and names.check_role(self.role)
        self.read = tuple(map(names.check_pattern, names.check_texts(self.read, "read")))
        self.post = tuple(map(names.check_pattern, names.check_texts(self.post, "post")))
        self.without = names.check_texts(self.without, "without")
        self.capabilities = names.check_texts(self.capabilities, "capabilities")
        for capability in self.capabilities:
            names.check_choice(capability, "a capability", ("spawn", "admin"))
        self.services = {
            check_endpoint(name): tuple(map(check_command, names.check_texts(listed, "commands")))
            for name, listed in self.services.items()
        }

    @property
    def id(self) -> str:
        return f"{self.owner}.{self.actor}"

    def consumer(self, prefix: str) -> str:
        return f"{prefix}_{self.owner}-{self.actor}-{self.lifecycle_uid}"


@functools.cache
def profiles() -> dict[str, Any]:
    table = resources.files("cotal_sync.testing").joinpath("grants.json").read_text("utf-8")
    return dict(json.loads(table)["profiles"])


def permissions(holder: Holder, space: str, connection_id: str, reader_id: str) -> dict[str, Any]:
    """The ``pub``, ``sub`` and ``tags`` members of a user JWT."""
    fixed = {"space": space, "owner": holder.owner, "actor": holder.actor}
    fixed |= {"uid": holder.lifecycle_uid, "connId": connection_id, "readerId": reader_id}
    fixed["acceptedToken"] = holder.accepted_token
    claims: dict[str, Any] = {"pub": {}, "sub": {}}
    for direction, rules in claims.items():
        for effect in ("allow", "deny"):
            groups = profiles()[holder.profile][f"{direction}_{effect}"]
            rows = [row for group in groups for row in _expand(group, holder, fixed)]
            if holder.issued:
                rows = [_on_issued_rail(row, holder) for row in rows]
            if kept := [row for row in rows if not row.startswith(holder.without)]:
                rules[effect] = kept
    tags = [f"owner:{holder.owner}", f"actor:{holder.actor}", f"principal:{holder.id}"]
    return claims | {"tags": tags}


def _on_issued_rail(row: str, holder: Holder) -> str:
    """An issued credential calls services under ``ep.v1``, and adds its generation."""
    shape = rf"^(cotal\.[^.]+\.ep)(\.(?:one|reply)\..*\.{holder.lifecycle_uid})\.\*$"
    return re.sub(shape, rf"\1.v1\2.{holder.generation}.*", row)


def _expand(group: dict[str, Any], holder: Holder, fixed: dict[str, str]) -> Iterator[str]:
    """The rows of one group in ``grants.json``: none unless its ``when`` holds."""
    holds = {
        "always": True,
        "any_subscribe_channel": holder.read,
        "any_role": holder.role,
        "capability:spawn": holder.capabilities,
        "capability:admin": "admin" in holder.capabilities,
        "issued": holder.issued,
    }
    repeats: dict[str | None, list[dict[str, object]]] = {
        None: [{}],
        "publish_channel": [{"channel": channel} for channel in holder.post],
        "subscribe_channel": [{"channel": channel} for channel in holder.read],
        "role": [{"role": holder.role}],
        "call": [
            {"call": f"{service.replace('.', '_')}.{command}"}
            for service, commands in holder.services.items()
            for command in commands
        ],
        "slot": [{"slot": slot} for slot in range(8)],
    }
    if holds.get(group["when"]):
        for values in repeats[group.get("each")]:
            yield from (subject.format(**fixed, **values) for subject in group["subjects"])
