"""What a credential says about the channels that it may read.

The broker matches a requested ``>`` as if it were a plain word, so it would let a grant of
``team.*`` read ``team.>``. A client has to keep within its ACL, so it compares them itself.
"""

from __future__ import annotations

from cotal_sync._engine.context import Context
from cotal_sync._nats.subjects import denied
from cotal_sync._wire.credentials import Credential


def check_subscribe(ctx: Context, subject: str) -> None:
    if ctx.credential and ctx.credential.sub.excludes(subject):
        raise denied("subscribe", subject)


def check_publish(ctx: Context, subject: str) -> None:
    if ctx.exclusions()(subject):
        raise denied("publish", subject)


def is_observing_bearer(credential: Credential) -> bool:
    """A bearer lists no rights, so its view is all that tells which reads it may make."""
    return credential.section("act").get("view") in ("observer", "admin")
