"""What the inbox needs from the store. Every method blocks, so none is called on the loop."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol


class UnreadDm(NamedTuple):
    """A DM on its way into the store, or out of it."""

    seq: int
    stored_ns: int
    #: How often the store has given it out. Going round unread in the broker does not count.
    deliveries: int
    envelope: bytes
    #: The sibling whose ask it answers, for whom it is kept for ``reserved_for`` seconds.
    asker: str | None = None
    reserved_for: float = 0
    #: Its row, once it has one.
    number: int = 0


class Exchange(NamedTuple):
    """Everything that the inbox has for the store, and wants from it, in one transaction."""

    #: Tells apart the unread DMs of inboxes that no other process shares.
    inbox: str
    asker: str
    put: Sequence[UnreadDm]
    #: Rows that have been handled, and rows that are handed back with a delay.
    handled: Sequence[int]
    handed_back: Sequence[tuple[int, float]]
    #: Rows that are still in this process's hands.
    renewed: Sequence[int]
    #: How many unread DMs there is room for, and whether we want answers kept for our asks.
    room: int
    asking: bool
    #: The broker's DMs that this process knows to be no replies, each with the last monotonic
    #: time at which it was unacknowledged.
    held: Mapping[int, float]


class Delivered(NamedTuple):
    """The store's side of an exchange."""

    dms: Sequence[UnreadDm] = ()
    #: Whether more unread DMs are ready.
    more: bool = False
    #: The peers that have an open turn, who may have left the roster.
    peers_asked: frozenset[str] = frozenset()
    #: What the siblings have given as ``held``.
    held_elsewhere: Mapping[int, float] = {}


#: Seconds for which a DM from the store is one process's, unless it is renewed.
CLAIM = 30.0


class Mailbox(Protocol):
    """The store, as the inbox sees it. Each method raises StoreError if it has changed nothing."""

    def exchange(self, request: Exchange) -> Delivered: ...
