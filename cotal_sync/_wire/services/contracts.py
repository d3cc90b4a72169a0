"""Reads a service's *contract*: the commands that it offers, with their schemas.

A contract is a tree of JSON documents, which the broker stores under their SHA-256 digests::

    the answer to ``describe``
      -> for each *cluster* (a group of commands), a manifest -> the list of its commands
           -> for each command's input and output, a manifest -> a JSON Schema

A *manifest* names a root document, and the other documents that the root may refer to.
"""

from __future__ import annotations

import hashlib
from collections.abc import Iterator
from typing import Annotated, Any

from msgspec import Meta, Struct, field
from msgspec.structs import replace

from cotal_sync._wire import jsontext
from cotal_sync._wire.jsontext import Json
from cotal_sync._wire.names import Space, quoted
from cotal_sync._wire.services.calls import Invocation, object_at, text_at
from cotal_sync._wire.services.values import ServiceCommand, Version1, not_executed
from cotal_sync._wire.shapes import fits, read_as
from cotal_sync.errors import BadMessageError, ServiceError

MAX_DOCUMENT = 256 * 1024
MAX_CLOSURE = 1024 * 1024
MAX_REFERENCE_DEPTH = 32
#: This library's own limits. Without them, a service could make its callers read without bound.
MAX_CLUSTERS = 64
MAX_CONTRACT = 16 * 1024 * 1024

REFERENCE_PREFIX = "cotal:"

_Digest = Annotated[str, Meta(pattern=r"\Asha256:[0-9a-f]{64}\Z")]


class _Cluster(Struct):
    digest: _Digest
    commands: list[str]


class Manifest(Struct):
    v: Version1
    root: _Digest
    members: frozenset[_Digest]


class _Command(Struct, rename="camel"):
    name: Annotated[str, Meta(pattern=r"\A[a-z0-9-]{1,32}\Z")]
    targeted: bool
    input_digest: _Digest
    output_digest: _Digest
    kind: str = field(name="class")
    modes: tuple[str, ...] = ()


def artifact_subject(space: Space, digest: str) -> str:
    key = f"{space.root}.epc.{digest.removeprefix('sha256:')}"
    return f"$JS.API.DIRECT.GET.{space.stream('EPC')}.{key}"


def digest_of(stored: bytes) -> str:
    return f"sha256:{hashlib.sha256(stored).hexdigest()}"


def invalid(problem: str) -> ServiceError:
    return not_executed("contract-invalid", f"the service's contract is unusable: {problem}")


def read_descriptor(data: Any, endpoint: str) -> Json | None:
    """The descriptor in an answer, or None if it is malformed or describes another service."""
    descriptor = object_at(data, "descriptor")
    if descriptor.get("endpoint") != endpoint or type(descriptor.get("protocol")) is not dict:
        return None
    version = descriptor["protocol"].get("v")
    if not fits(version, Version1):
        message = f"{endpoint} speaks protocol {quoted(version)}, and only 1 is known here"
        raise not_executed("unsupported-version", message)
    if not fits(descriptor.get("clusters"), list[_Cluster]):
        return None
    if len(descriptor["clusters"]) > MAX_CLUSTERS:
        raise invalid(f"it has over {MAX_CLUSTERS} clusters")
    return descriptor


def read_artifact(digest: str, stored: bytes) -> Any:
    if len(stored) > MAX_DOCUMENT:
        raise invalid(f"{digest} is over the limit of {MAX_DOCUMENT} bytes")
    if digest_of(stored) != digest:
        raise invalid(f"the stored bytes of {digest} have been altered")
    try:
        return jsontext.load(stored)
    except BadMessageError as error:
        raise invalid(f"in {digest}, {error}") from None


def read_manifest(digest: str, manifest: Any) -> Manifest:
    try:
        return read_as(manifest, Manifest)
    except ValueError as error:
        raise invalid(f"{digest} is not a manifest: {error}") from None


def references(document: Any) -> Iterator[str]:
    """The digests of the other documents that a schema refers to."""
    if type(document) is str:
        digest = document.removeprefix(REFERENCE_PREFIX).partition("#")[0]
        if document.startswith(REFERENCE_PREFIX) and fits(digest, _Digest):
            yield digest
    elif type(document) in (dict, list):
        for value in document.values() if type(document) is dict else document:
            yield from references(value)


def read_commands(cluster: Any) -> list[Json]:
    commands: Any = cluster.get("commands") if type(cluster) is dict else None
    if not fits(commands, list[_Command]):
        raise invalid("a cluster's list of commands is malformed")
    return list(commands)


def make_commands(declared: dict[str, Json], schemas: Json) -> dict[str, ServiceCommand]:
    return {
        name: ServiceCommand(
            name=name,
            targeted=entry["targeted"],
            modes=tuple(entry.get("modes", ())),
            capability=text_at(entry, "capability"),
            input_schema=schemas[entry["inputDigest"]],
            output_schema=schemas[entry["outputDigest"]],
            fields=jsontext.clone(entry),
        )
        for name, entry in declared.items()
    }


def fit(call: Invocation, declared: Json, input_schema: Any) -> Invocation:
    """The call as it is to be sent, or an error if the command cannot be called that way."""
    what = f"{call.endpoint}'s {call.command}"
    modes = declared.get("modes", [])
    if declared["class"] != "ephemeral":
        kind = quoted(declared["class"])
        raise not_executed("class-mismatch", f"{what} is of class {kind}, which is not supported")
    if call.target and not declared["targeted"]:
        raise not_executed("bad-request", f"{what} takes no target")
    if declared["targeted"] and not (call.target and call.target.mode in modes):
        message = f"{what} needs a target in one of the modes {quoted(modes)}"
        raise not_executed("bad-request", message)
    # A service validates absent arguments as null, so send {} unless the schema accepts null.
    kinds = input_schema.get("type") if type(input_schema) is dict else None
    takes_null = kinds == "null" or (type(kinds) is list and "null" in kinds)
    return replace(call, args="{}") if call.args is None and not takes_null else call
