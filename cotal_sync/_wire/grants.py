"""What a JWT's permissions say of its holder. A *row* is a subject that they allow or deny."""

from __future__ import annotations

import re
from typing import Annotated

from attrs import frozen
from msgspec import Meta, Struct

from cotal_sync._wire import names
from cotal_sync._wire.names import Space
from cotal_sync._wire.shapes import read_as

#: The name of a DM durable. Its groups are the owner, the actor and the lifecycle UID.
INBOX_NAME = re.compile(rf"dm_({names.ACTOR})-({names.ACTOR})-({names.LIFECYCLE_UID})")

_Subject = Annotated[str, Meta(pattern=r"\A(?:(?:[^\s.*>]+|\*)\.)*(?:[^\s.*>]+|\*|>)\Z")]


class Rules(Struct, frozen=True, forbid_unknown_fields=True):
    """What a JWT may publish, or may subscribe to. With no rows, nothing is known to be refused."""

    allow: tuple[_Subject, ...] = ()
    deny: tuple[_Subject, ...] = ()

    @classmethod
    def read(cls, claim: object) -> Rules:
        """The rules in a JWT's claim. A malformed one tells us nothing, so it reads as no rows."""
        try:
            return read_as(claim, cls)
        except ValueError:
            return cls()

    def excludes(self, subject: str) -> bool:
        """Whether the broker would refuse the subject."""
        if any(names.covers(row, subject) for row in self.deny):
            return True
        return bool(self.allow) and not any(names.covers(row, subject) for row in self.allow)

    def tails(self, prefix: str) -> tuple[str, ...]:
        """What follows ``prefix`` in each allowed row; ``>`` if a row allows all of it."""
        if not self.excludes(prefix + ">"):
            return (">",)
        return tuple(row.removeprefix(prefix) for row in self.allow if row.startswith(prefix))


@frozen
class Grants:
    """What a credential allows, as far as it says. ``expires_at`` is epoch milliseconds.

    ``read`` and ``post`` are channel patterns, or None when only the broker knows them.
    """

    profile: str | None = None
    expires_at: float | None = None
    roles: tuple[str, ...] = ()
    read: tuple[str, ...] | None = None
    post: tuple[str, ...] | None = None


def granted_inbox(pub: Rules, space: Space) -> tuple[str, str, str] | None:
    """The owner, actor and lifecycle UID in the name of the DM durable that may be read."""
    for tail in pub.tails(f"$JS.API.CONSUMER.INFO.{space.stream('DM')}."):
        if found := INBOX_NAME.fullmatch(tail):
            return found[1], found[2], found[3]
    return None


def granted_roles(pub: Rules, space: Space) -> tuple[str, ...]:
    tails = pub.tails(f"$JS.API.CONSUMER.INFO.{space.stream('TASK')}.")
    return tuple(tail[4:] for tail in tails if re.fullmatch(f"svc_{names.SEGMENT}", tail))


def granted_spaces(pub: Rules) -> set[str]:
    """The space tokens that the rows mention."""
    shape = re.compile(rf"\$JS\.API\.\w+\.INFO\.(?:CHAT|DM)_({names.SEGMENT})(?:\.|$)")
    return {found[1] for row in pub.allow if (found := shape.match(row))}
