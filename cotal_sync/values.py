"""The results of reads and of turns. Each has a view for notebooks."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeVar, overload

from attrs import field, frozen
from cattrs import BaseConverter

from cotal_sync._engine import now_ms
from cotal_sync._notebook import markup, transcript
from cotal_sync._notebook.markup import to_time
from cotal_sync._rules.freshness import PresenceView
from cotal_sync._runtime.fork_gate import lazy_property
from cotal_sync._wire import names
from cotal_sync._wire.jsontext import Json
from cotal_sync._wire.messages import Message, Sender
from cotal_sync._wire.presence import Presence, PresenceAges, ages_at, read_presence
from cotal_sync._wire.registry import ChannelInfo
from cotal_sync._wire.services.values import AgentInfo, ServiceCommand
from cotal_sync.errors import UsageError

T = TypeVar("T")

_PRINTED_ROWS = 20


def presence_ages(row: Presence, now: float | None = None) -> PresenceAges:
    """Work out how old each of a row's stamps is, even if the peer's clock is wrong.

    Args:
        row: A row of the roster.
        now: The time to count from, in epoch milliseconds by this machine's clock. The default
            is now.

    Returns:
        The ages in seconds.
    """
    return ages_at(row, now_ms() if now is None else now)


def _first_rows(rows: Sequence[Any]) -> str:
    """A short repr of the rows, since a notebook saves the repr beside the HTML."""
    more = len(rows) - _PRINTED_ROWS
    shown = repr(rows[:_PRINTED_ROWS])
    return f"{shown} and {more} more" if more > 0 else shown


@frozen
class _Table(Sequence[T]):
    """A frozen sequence of rows."""

    rows: tuple[T, ...] = field(repr=_first_rows)

    @overload
    def __getitem__(self, index: int) -> T: ...

    @overload
    def __getitem__(self, index: slice) -> Sequence[T]: ...

    def __getitem__(self, index: int | slice) -> T | Sequence[T]:
        return self.rows[index]

    def __len__(self) -> int:
        return len(self.rows)

    def __iter__(self) -> Iterator[T]:
        return iter(self.rows)


def _by_name(row: Presence | Json) -> tuple[str, str]:
    if isinstance(row, Presence):
        return row.card.name.casefold(), row.card.id
    return row["card"]["name"].casefold(), row["card"]["id"]


def _as_peer(row: Presence | Json) -> Presence:
    return row if isinstance(row, Presence) else read_presence(row)


def _sorted_peers(rows: Iterable[Presence | Json]) -> tuple[Presence, ...]:
    return tuple(map(_as_peer, sorted(rows, key=_by_name)))


@frozen(slots=False, repr=False)
class Roster(Sequence[Presence]):
    """The peers, sorted by name, offline ones included. ``view`` says how far to trust it."""

    #: Converting a large roster is slow, so each row from the wire waits until it is looked at.
    _rows: Sequence[Presence | Json] = field(eq=_sorted_peers)
    view: PresenceView

    @lazy_property
    def _sorted(self) -> list[Presence | Json]:
        return sorted(self._rows, key=_by_name)

    @lazy_property
    def rows(self) -> tuple[Presence, ...]:
        """All the peers, as a tuple."""
        return tuple(self)

    @overload
    def __getitem__(self, index: int) -> Presence: ...

    @overload
    def __getitem__(self, index: slice) -> Sequence[Presence]: ...

    def __getitem__(self, index: int | slice) -> Presence | Sequence[Presence]:
        if isinstance(index, slice):
            return tuple(self[place] for place in range(len(self))[index])
        peer = self._sorted[index] = _as_peer(self._sorted[index])
        return peer

    def __len__(self) -> int:
        return len(self._rows)

    def __repr__(self) -> str:
        return f"Roster(rows={_first_rows(self)}, view={self.view!r})"

    def records(self) -> list[dict[str, Any]]:
        """Flatten the rows, for ``pandas.DataFrame``.

        Returns:
            One flat dict for each peer.
        """
        return [
            {
                "id": row.card.id,
                "name": row.card.name,
                "role": row.card.role,
                "kind": row.card.kind,
                "description": row.card.description,
                "skills": markup.skill_names(row.card) or None,
                "status": row.status,
                "activity": row.activity,
                "condition": row.condition and row.condition.code,
                "attention": row.attention,
                "environment": row.environment,
                "ts": to_time(row.ts),
                "status_since": to_time(row.status_since),
                "activity_since": to_time(row.activity_since),
                "active_at": to_time(row.active_at),
                "started_at": to_time(row.runtime.started_at if row.runtime else None),
            }
            for row in self
        ]

    def _repr_html_(self) -> str:
        return markup.roster(self.rows, self.view, now_ms())


@frozen
class History(_Table[Message]):
    """A channel's posts, oldest first. ``complete`` says that the broker holds no older ones.

    ``skipped`` counts the rows among them that failed a check.
    """

    channel: str
    complete: bool
    skipped: int

    def records(self) -> list[dict[str, Any]]:
        """Flatten the rows, for ``pandas.DataFrame``.

        Returns:
            One flat dict for each post.
        """
        return [
            {
                "id": post.id,
                "ts": to_time(post.ts),
                "channel": post.channel,
                "sender_id": post.sender.id,
                "sender_name": post.sender.name,
                "sender_role": post.sender.role,
                "text": post.text,
                "data": post.data,
                "reply_to": post.reply_to,
                "context_id": post.context_id,
            }
            for post in self
        ]

    def _repr_html_(self) -> str:
        notes = [] if self.complete else ["older posts exist"]
        if self.skipped:
            notes.append(f"{self.skipped} unreadable skipped")
        return markup.posts(self.channel, self.rows, notes)


@frozen
class ChannelList(_Table[ChannelInfo]):
    """The channels that are registered or have posts, sorted by name."""

    def records(self) -> list[dict[str, Any]]:
        """Flatten the rows, for ``pandas.DataFrame``.

        Returns:
            One flat dict for each channel.
        """
        return [
            {
                "channel": info.channel,
                "messages": info.messages,
                "delivery_class": info.delivery_class,
                "replay": info.replay,
                "replay_window": info.replay_window,
                "description": info.config and info.config.description,
            }
            for info in self
        ]

    def _repr_html_(self) -> str:
        keys = ("channel", "messages", "delivery_class", "replay", "description")
        return markup.listing("Channel list", "channel", keys, self.records())


@frozen
class AgentList(_Table[AgentInfo]):
    """The agents of the managers that answered, sorted by name."""

    def records(self) -> list[dict[str, Any]]:
        """Flatten the rows, for ``pandas.DataFrame``.

        Returns:
            One flat dict for each agent.
        """
        return [
            {
                "name": agent.name,
                "id": agent.id,
                "lifecycle_uid": agent.lifecycle_uid,
                "role": agent.role,
                "harness": agent.harness,
                "model": agent.model,
                "status": agent.status,
                "presence": agent.presence,
                "uptime": agent.uptime,
            }
            for agent in self
        ]

    def _repr_html_(self) -> str:
        keys = ("name", "role", "harness", "model", "status", "presence", "uptime")
        rows = [row | {"uptime": markup.age(row["uptime"])} for row in self.records()]
        return markup.listing("Agents", "agent", keys, rows)


@frozen
class ServiceDescription:
    """A service's verified contract, as one of its instances gave it.

    ``commands`` maps each name to its command. One that is listed is not always granted.
    ``schemas`` maps each ``$ref`` in their schemas to the schema that it names, and ``fields`` is
    the service's whole descriptor.
    """

    name: str
    instance_id: str
    epoch: int
    commands: dict[str, ServiceCommand]
    schemas: dict[str, Any] = field(repr=False)
    fields: dict[str, Any] = field(repr=False)

    def records(self) -> list[dict[str, Any]]:
        """Flatten the commands, for ``pandas.DataFrame``.

        Returns:
            One flat dict for each command.
        """
        return [
            {
                "command": command.name,
                "arguments": _argument_names(command.input_schema),
                "target_modes": ", ".join(command.modes),
                "capability": command.capability,
            }
            for command in self.commands.values()
        ]

    def _repr_html_(self) -> str:
        keys = ("command", "arguments", "target_modes", "capability")
        return markup.listing(self.name, "command", keys, self.records())


def _argument_names(schema: Any) -> str:
    properties = schema.get("properties") if isinstance(schema, dict) else None
    return ", ".join(properties) if isinstance(properties, dict) else ""


@frozen
class Reply:
    """One message of a turn's answer. ``seq`` is what ``stream(after=...)`` takes.

    That is its place in the broker's stream of DMs, except for progress that shares a DM.
    ``is_final`` says whether it is the turn's result. ``is_restart`` says that the peer has begun
    the work again, after a failure, so that the progress before this reply no longer counts.
    """

    seq: int
    message: Message = field(repr=lambda message: names.quoted(transcript.content_of(message)))
    is_final: bool = field(default=False, eq=False)
    _converter: BaseConverter | None = field(default=None, repr=False, eq=False)
    _returns: Any = field(default=None, repr=False, eq=False)
    is_restart: bool = field(default=False, eq=False, kw_only=True)

    @property
    def text(self) -> str:
        """The text parts, one to a line."""
        return self.message.text

    @property
    def data(self) -> Any:
        """The value of the first data part, or None. With ``returns=``, the answer's JSON."""
        return self.message.data

    @property
    def value(self) -> Any:
        """``data`` as the type that ``returns=`` gave. In another process, use ``data_as``."""
        if self._returns is None:
            raise UsageError("value needs the type that returns= gives; use data_as() here")
        return self.data_as(self._returns)

    @property
    def sender(self) -> Sender:
        """Who sent it."""
        return self.message.sender

    def data_as(self, cls: type[T], *, converter: BaseConverter | None = None) -> T:
        """Read ``data`` as a type, strictly.

        Args:
            cls: A dataclass, an attrs class, a pydantic model, or a type such as ``list[Order]``.
            converter: A cattrs converter to use in place of the endpoint's.

        Returns:
            The value.

        Raises:
            DataMismatchError: The data does not fit. The error names the path.
        """
        return self.message.data_as(cls, converter=converter or self._converter)

    def _repr_html_(self) -> str:
        return transcript.message_html(self.message)
