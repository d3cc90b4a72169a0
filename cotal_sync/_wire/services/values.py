"""The values that service calls take and give, and the grammar of their names."""

from __future__ import annotations

import base64
import os
from typing import Annotated, Any, get_args

from attrs import field, frozen
from cattrs import BaseConverter
from msgspec import Meta

from cotal_sync._wire import jsontext, names
from cotal_sync._wire.names import check_match
from cotal_sync._wire.unstructure import write_data
from cotal_sync.errors import ServiceError
from cotal_sync.types import TargetMode

MANAGER = "manager"
#: The most characters in an endpoint's name, an owner or an actor.
MAX_TOKEN = 64
#: The version of a record, which must be 1. To JavaScript, 1.0 is the same number.
Version1 = Annotated[float, Meta(ge=1, le=1)]

_LABEL = r"[a-z0-9](?:[a-z0-9-]*[a-z0-9])?"
_MAX_TEXT = 2000


def check_endpoint(value: object) -> str:
    rule = "a-z, 0-9 and inner '-', in labels that dots separate"
    return check_match(value, "service", rf"{_LABEL}(?:\.{_LABEL})*", rule, MAX_TOKEN)


def check_command(value: object) -> str:
    return check_match(value, "command", r"[a-z0-9-]{1,32}", "1 to 32 of a-z, 0-9 and '-'")


def check_instance(value: object) -> str | None:
    if value is None:
        return None
    return check_match(value, "instance", names.LIFECYCLE_UID, "26 to 32 of a-z and 0-9")


def check_goal_id(value: object) -> str:
    return check_match(value, "goal_id", names.SEGMENT, "that of an unfinished spawn", MAX_TOKEN)


def mint_id() -> str:
    """A nonce, a request id or a goal id."""
    return base64.urlsafe_b64encode(os.urandom(24)).decode()


def write_args(args: object, converter: BaseConverter | None) -> str | None:
    """The JSON text of a call's arguments, so that the caller may change them afterwards."""
    if args is None:
        return None
    written = write_data(args, "args", 1, converter)
    if not isinstance(written, dict):
        raise TypeError(f"args must be a dict or a value with fields, not {type(args).__name__}")
    return jsontext.to_text(written)


def printable(text: object) -> str:
    """A service's own words, made safe for an error's message."""
    return "".join(each if each.isprintable() else " " for each in str(text)[:_MAX_TEXT])


def not_executed(code: str, message: str) -> ServiceError:
    return ServiceError(message, code=code, outcome="not-executed")


def unreadable(message: str) -> ServiceError:
    """The error for an answer that does not show whether the command ran."""
    return ServiceError(message, code="internal", outcome="unknown")


@frozen
class Target:
    """The agent that a targeted command acts on.

    ``mode`` is the authority that the caller claims over it. ``Target("self")`` is the caller
    itself. Every other mode needs the agent's ``id`` (``<owner>.<actor>``) and ``lifecycle_uid``.
    """

    mode: TargetMode
    id: str | None = None
    lifecycle_uid: str | None = None

    def __attrs_post_init__(self) -> None:
        names.check_choice(self.mode, "mode", get_args(TargetMode))
        if self.mode == "self":
            if self.id is not None or self.lifecycle_uid is not None:
                raise ValueError("a target in mode 'self' takes no id or lifecycle_uid")
            return
        owner, _, actor = names.check_text(self.id, "a target's id").partition(".")
        names.check_owner(owner)
        check_match(actor, "actor", names.ACTOR, "ASCII letters, digits and '_'", MAX_TOKEN)
        names.check_lifecycle_uid(self.lifecycle_uid)


@frozen
class ServiceCommand:
    """One command of a service. A ``targeted`` one takes a ``Target`` in one of its ``modes``.

    The schemas are JSON Schema 2020-12. ``fields`` is the contract's whole entry for the command.
    """

    name: str
    targeted: bool
    modes: tuple[str, ...]
    capability: str | None
    input_schema: Any = field(repr=False)
    output_schema: Any = field(repr=False)
    fields: dict[str, Any] = field(repr=False)


@frozen
class AgentInfo:
    """What a manager says of an agent that it runs.

    ``status`` is its process's, and ``presence`` is its status on the mesh. ``harness`` names the
    program, and ``uptime`` is seconds. ``fields`` is the manager's whole row, under its own names.
    """

    name: str
    id: str
    lifecycle_uid: str
    role: str | None
    harness: str | None
    model: str | None
    status: str | None
    presence: str | None
    uptime: float | None
    fields: dict[str, Any] = field(repr=False)
