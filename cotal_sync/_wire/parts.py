"""The four kinds of message part."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Mapping
from typing import Any, ClassVar

from attrs import field, frozen
from cattrs import BaseConverter

from cotal_sync._wire import jsontext
from cotal_sync._wire.jsontext import Json
from cotal_sync._wire.names import quoted
from cotal_sync._wire.unstructure import DATA_DEPTH, write_data
from cotal_sync.errors import DigestMismatchError

REVERSE_DNS = re.compile(r"[A-Za-z0-9-]+(?:\.[A-Za-z0-9-]+)+")
_DIGEST = re.compile(r"sha256:[0-9a-f]{64}")


@frozen
class TextPart:
    """Text for a person or a model to read."""

    kind: ClassVar[str] = "text"
    text: str


@frozen
class DataPart:
    """Any value that ``data=`` takes. It arrives as plain JSON."""

    kind: ClassVar[str] = "data"
    data: Any


@frozen
class ArtifactPart:
    """A reference to bytes that travel outside the message."""

    kind: ClassVar[str] = "artifact"
    name: str
    media_type: str
    digest: str
    size: int

    @classmethod
    def of(cls, content: bytes, name: str, media_type: str) -> ArtifactPart:
        """Describe some bytes.

        Args:
            content: The bytes.
            name: Their file name.
            media_type: Their MIME type.

        Returns:
            A part with their digest and size.
        """
        return cls(name, media_type, _digest(content), len(content))

    def verify(self, content: bytes) -> bytes:
        """Check that some bytes are the ones that this part describes.

        Args:
            content: The bytes to check.

        Returns:
            ``content``, unchanged.

        Raises:
            DigestMismatchError: They have another digest.
        """
        if (actual := _digest(content)) != self.digest:
            raise DigestMismatchError(
                f"the bytes given for {quoted(self.name)} have digest {actual}, not {self.digest}"
            )
        return content


@frozen
class ExtensionPart:
    """A part of your own, with a reverse-DNS ``kind`` such as ``com.example.chart``."""

    kind: str
    fields: Mapping[str, Any] = field(factory=dict)


Part = TextPart | DataPart | ArtifactPart | ExtensionPart


def _digest(content: bytes) -> str:
    return "sha256:" + hashlib.sha256(content).hexdigest()


def part_fault(part: Any) -> str | None:
    """Why a wire part breaks Cotal's schema, or None if it does not."""
    kind = part.get("kind") if isinstance(part, dict) else None
    if not isinstance(kind, str):
        return "needs a string 'kind'"
    if kind == "text":
        return None if isinstance(part.get("text"), str) else "needs a string 'text'"
    if kind == "data":
        return None if "data" in part else "needs 'data'"
    if kind == "artifact":
        return _artifact_fault(part)
    if not REVERSE_DNS.fullmatch(kind):
        return f"has kind {quoted(kind)}; use text, data, artifact or a reverse-DNS name"
    return None


def _artifact_fault(part: Json) -> str | None:
    for key in ("name", "mediaType", "digest"):
        if not (isinstance(part.get(key), str) and part[key]):
            return f"needs a non-empty string {key!r}"
    if not _DIGEST.fullmatch(part["digest"]):
        return "needs a digest of the form sha256:<64 lower-case hex digits>"
    return None if jsontext.is_count(part.get("size")) else "needs a whole 'size' from 0"


def write_part(part: object, path: str, converter: BaseConverter | None = None) -> Json:
    """The checked wire form of a part, which may be given as a mapping already."""
    match part:
        case TextPart():
            wire = {"kind": "text", "text": part.text}
        case DataPart():
            wire = {"kind": "data", "data": part.data}
        case ArtifactPart():
            wire = {"kind": "artifact", "name": part.name, "mediaType": part.media_type}
            wire |= {"digest": part.digest, "size": part.size}  # type: ignore[dict-item]
        case ExtensionPart():
            wire = {**part.fields, "kind": part.kind}
        case Mapping():
            wire = dict(part)
        case _:
            raise TypeError(f"{path} must be a part or a dict, not {type(part).__name__}")
    if fault := part_fault(wire):
        raise ValueError(f"{path} {fault}")
    written: Json = write_data(wire, path, DATA_DEPTH - 1, converter)
    return written


def read_parts(parts: Any) -> tuple[Part, ...]:
    """A peer's parts, passing over any that cannot be read."""
    if type(parts) is not list:
        return ()
    return tuple(_read_part(part) for part in parts if not part_fault(part))


def _read_part(part: Json) -> Part:
    match part["kind"]:
        case "text":
            return TextPart(part["text"])
        case "data":
            return DataPart(part["data"])
        case "artifact":
            return ArtifactPart(part["name"], part["mediaType"], part["digest"], int(part["size"]))
        case kind:
            return ExtensionPart(kind, {key: part[key] for key in part if key != "kind"})


def read_text(parts: Any) -> str:
    """The text of a peer's parts, without the cost of making values of them."""
    texts = []
    for part in parts if type(parts) is list else ():
        if type(part) is dict and part.get("kind") == "text" and type(part.get("text")) is str:
            texts.append(part["text"])
    return "\n".join(texts)


def read_data(parts: Any) -> Any:
    """The first data of a peer's parts, without the cost of making values of them."""
    for part in parts if type(parts) is list else ():
        if type(part) is dict and part.get("kind") == "data" and "data" in part:
            return part["data"]
    return None
