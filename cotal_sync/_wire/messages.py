"""A message and its receipt, as users see them."""

from __future__ import annotations

from typing import Any, TypeVar

from attrs import field, frozen
from cattrs import BaseConverter

from cotal_sync._wire import jsontext
from cotal_sync._wire.convert import reader
from cotal_sync._wire.parts import DataPart, Part, TextPart, read_parts
from cotal_sync._wire.structure import data_as

T = TypeVar("T")


@frozen
class Sender:
    """Who sent a message. The broker vouches for ``id``; ``name`` and ``role`` are claims."""

    id: str
    name: str = ""
    role: str | None = None


read_sender = reader(Sender)


@frozen
class Message:
    """One Cotal envelope. Exactly one of ``channel``, ``to`` and ``to_service`` is set."""

    id: str
    sender: Sender = field(metadata={"wire": "from"})
    ts: float | None = None
    space: str | None = None
    channel: str | None = None
    to: str | None = None
    to_service: str | None = None
    parts: tuple[Part, ...] = field(default=(), metadata={"read": read_parts})
    mentions: tuple[str, ...] = ()
    mention_ids: tuple[str, ...] | None = None
    reply_to: str | None = None
    context_id: str | None = None

    @property
    def text(self) -> str:
        """The text parts, one to a line."""
        return "\n".join([part.text for part in self.parts if isinstance(part, TextPart)])

    @property
    def data(self) -> Any:
        """The value of the first data part, or None."""
        return next((part.data for part in self.parts if isinstance(part, DataPart)), None)

    def data_as(self, cls: type[T], *, converter: BaseConverter | None = None) -> T:
        """Read ``data`` as a type, strictly: the string ``"3"`` is no ``int``.

        Args:
            cls: A dataclass, an attrs class, a pydantic model, or a type such as ``list[Order]``.
            converter: A cattrs converter to use in place of the built-in one.

        Returns:
            The value.

        Raises:
            DataMismatchError: The data does not fit. The error names the path.
            TypeError: The converter has no hook for the type.
        """
        return data_as(self.data, cls, converter=converter)


read_message = reader(Message)


@frozen(slots=False)
class Receipt:
    """Proof that the broker stored a message, at ``seq`` in its stream.

    ``duplicate`` says that an earlier try had stored it already; it is still stored once.
    """

    id: str
    seq: int
    duplicate: bool
    _body: bytes = field(repr=False)

    @property
    def message(self) -> Message:
        """The message as it was sent."""
        return read_message(jsontext.load(self._body))
