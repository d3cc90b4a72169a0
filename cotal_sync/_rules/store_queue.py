"""What the engine and the store tell each other about the store's queues.

A queue holds work that the broker cannot: DMs that nobody is reading, durable posts behind a
stalled handler, retries that do not fit into the broker's window, and turns that have ended.
"""

from __future__ import annotations

from collections.abc import Sequence

from msgspec import Struct

#: The queue of a lasting inbox. A private inbox's queue has its consumer's name, ``dm_...``.
INBOX = "inbox"
ENDED_TURNS = "turns"
POSTS = "posts"
#: The most seconds for which a claimed row belongs to one process, unless the claim is renewed.
CLAIM = 30.0
#: The most rows that one transaction claims of new messages, and again of retries.
MAX_CLAIMED = 256


def path_name(fingerprint: str) -> str:
    """The name under which a process records its store's fingerprint, among the store's readers.

    Containers that share a volume have different fingerprints, but can see each other's records.
    """
    return f"at {fingerprint}"


class QueuedMessage(Struct, frozen=True, gc=False):
    """One row of a queue. A queue has each pair of ``stored_ns`` and ``seq`` once."""

    seq: int
    stored_ns: int
    envelope: bytes
    #: The deliveries to the application. Those that were handed back unread are not counted.
    deliveries: int = 0
    #: How many attempts have failed. A row with any is a retry, and ``details`` is their JSON.
    failures: int = 0
    details: bytes = b""
    #: The sibling process whose ask this answers, and which may claim it before it is due.
    asker: str | None = None
    #: The row's id, once it has one.
    number: int = 0


class QueueRequest(Struct, frozen=True):
    """Everything that a process has for one queue, and wants from it, in one transaction."""

    queue: str
    #: New rows, each with the seconds until it is due.
    put: Sequence[tuple[QueuedMessage, float]] = ()
    #: The rows that have been handled.
    remove: Sequence[int] = ()
    #: Rows that are handed back, or whose claim is renewed, each with the seconds until it is due.
    #: Their ``failures`` and ``details`` are written too.
    postpone: Sequence[tuple[QueuedMessage, float]] = ()
    #: How many new messages, and how many retries, to claim. Each is capped at ``MAX_CLAIMED``.
    room: int = 0
    room_for_retries: int = 0
    claim_for: float = CLAIM
    #: Whether to claim retries that are not due yet.
    early: bool = False
    #: Also claim the answers that are kept for this asker.
    asker: str | None = None
    #: Names to record among the store's readers: a queue that we read, or a ``path_name``.
    readers: Sequence[str] = ()
    #: A name to look for among the readers.
    look_up: str | None = None
    #: A queue whose rows move to this one.
    inherit: str | None = None


class QueueResponse(Struct, frozen=True):
    """The store's answer to a ``QueueRequest``."""

    claimed: Sequence[QueuedMessage] = ()
    #: Whether more new messages are due.
    more: bool = False
    #: Seconds until the next retry is due, if there is any.
    next_retry: float | None = None
    #: Whether any process has recorded the request's ``look_up`` in this store.
    has_reader: bool = False
    #: How many rows have moved here from the other queue.
    inherited: int = 0
    #: The random name of the identity's rows, which differs from one store to another.
    scope: str | None = None
