"""What the store knows about one turn, apart from its messages.

A turn has a ``state``, which the application sees, and a ``phase``, which drives the queue:

    behind ──▶ waiting ──▶ sending ──▶ open ──▶ closed
       │        ▲ │ ▲         ▲         │ │
       ▼        │ ▼ │         └─────────┘ │  a reminder or a correction
       └────── paused └───────────────────┘  a retry

``behind``   An earlier turn of its conversation has not ended.
``waiting``  It is sent as soon as a peer is free for it.
``paused``   Its caller has stopped waiting, so it is not sent unless somebody waits again.
``sending``  A process has claimed its next message, and the broker has not confirmed that yet.
``open``     The peer has it. An agent may still be busy with a turn whose state has ended.
``closed``   Nothing more is sent or expected.
"""

from __future__ import annotations

from typing import Literal

from msgspec import Struct

from cotal_sync._wire.jsontext import Json
from cotal_sync.types import TurnState

Phase = Literal["behind", "waiting", "paused", "sending", "open", "closed"]
TurnMessageKind = Literal["question", "reminder", "correction"]
#: The wildcard for the sender of a task's replies, who may be any holder of the role.
ANY_PEER = "*.*"


class TurnRecord(Struct, kw_only=True):
    """One turn. Times are epoch seconds by the store's clock, and sequences are the DM stream's."""

    id: str
    context_id: str
    #: Its place among all the store's turns, which is also its place in the queue.
    number: int = 0
    #: Grows with every change to any of the identity's turns, so that a follower can find changes.
    revision: int = 0
    state: TurnState = "queued"
    phase: Phase = "waiting"
    created_at: float = 0
    changed_at: float = 0
    ended_at: float | None = None

    # What the application asked for.
    role: str | None = None
    #: Whether the question is for whichever peer has ``peer_name``, and not for one id.
    by_name: bool = False
    #: Whether an agent is asked to mark its replies.
    marks: bool = True
    #: Whether the application's ``until`` decides which reply of a Python peer is the last.
    custom_end: bool = False
    retries: int = 0
    #: The JSON schema that the answer must fit.
    schema: Json | None = None
    #: A digest of a question that has a ``message_id``, which a repeat of the send must match.
    digest: str | None = None
    #: An ask's question is sent only while its caller waits, so not after this time. The caller's
    #: follower keeps extending it. None for a question from ``send()``, which needs no waiter.
    wanted_until: float | None = None

    # Who has it.
    #: The question's ``from``, to whose ``id`` the replies come.
    sender: Json
    #: Under credentials: the inbox that those replies reach. Each mint makes another.
    inbox: str | None = None
    peer: str | None = None
    peer_name: str | None = None
    to_agent: bool = False
    #: Whether this attempt went to the role's queue, and not to one holder.
    is_task: bool = False
    #: Every peer that has had the question. Any of them may still give the answer.
    asked: list[str] = []
    attempts: int = 0
    failures: int = 0
    #: A retry is not sent before this time.
    not_before: float = 0

    # What has been sent.
    #: The code that the agent's replies must carry.
    mark: str | None = None
    #: Whether the question ends with the note. If not, only a reminder tells the agent the code.
    has_note: bool = False
    #: How many messages have been claimed: questions, reminders and corrections.
    messages: int = 0
    #: What the newest message is. A correction gives its reason in ``mismatch``.
    message_kind: TurnMessageKind = "question"
    reminders: int = 0
    corrections: int = 0
    mismatch: str | None = None
    #: When the newest message was claimed or confirmed, and its sequence if it is a DM.
    sent_at: float = 0
    sent_seq: int | None = None
    #: When the newest question was claimed, which is before its peer can have had it.
    asked_at: float = 0
    #: The newest question's id, and its sequence in its own stream.
    question_id: str | None = None
    question_seq: int | None = None
    #: On an open mesh: a sequence from before the question, and when the DM stream was created.
    after_seq: int | None = None
    stream_created: str | None = None
    #: Any failure that the agent's row showed before it was asked. That must not fail this turn.
    asked_failure: str | None = None

    # What has come back.
    #: The newest reply, when it was recorded, and the peer's own stamp on it.
    last_seq: int = 0
    replied_at: float = 0
    last_ts: float = 0
    #: The newest DM from the agent that should have had this turn's mark, and had none.
    unmarked_seq: int = 0
    #: Whether the newest reminder was sent on account of such a DM, and is yet to be answered.
    reminded_of_marks: bool = False
    #: The ``statusSince`` of the agent's row at that reminder, as text.
    status_at_reminder: str | None = None
    #: A DM that held only the done mark, and its sender. The result is their previous reply.
    done_seq: int | None = None
    done_by: str | None = None
    #: Since when the peer has had no roster row, and since when no process could read ``inbox``.
    missing_since: float | None = None
    stranded_since: float | None = None

    # How it ended.
    result_seq: int | None = None
    #: A ``reason``, and its details. If a failed turn has none, ``result_seq`` is its peer's error.
    failure: Json | None = None
    #: Whether the end was inferred from the agent's status, and not stated by the agent.
    guessed: bool = False

    def note_peer(self, peer: str, name: str | None) -> None:
        """Note who has the question now."""
        self.peer = peer
        self.peer_name = name
        if peer not in self.asked:
            self.asked.append(peer)

    @property
    def finished(self) -> bool:
        return self.state in ("done", "failed", "cancelled")

    @property
    def is_unsent(self) -> bool:
        return self.phase in ("behind", "waiting", "paused")

    @property
    def holder(self) -> str | None:
        """Who has the question or had it last. None while it is queued for any holder of a role."""
        return None if self.role and self.is_unsent else self.peer

    @property
    def is_with_peer(self) -> bool:
        return self.phase in ("sending", "open")

    @property
    def lane(self) -> str:
        """The queue that the turn waits in: that of one peer, or that of a role."""
        return f"peer {self.peer}" if self.peer else f"role {self.role}"

    @property
    def source(self) -> str:
        """Where its replies are in the DM stream: the address that they go to, and their sender."""
        # If a worker dies, the broker gives its task to another holder.
        peer = ANY_PEER if self.is_task and not self.to_agent else self.peer
        return f"{self.sender['id']} {peer}"
