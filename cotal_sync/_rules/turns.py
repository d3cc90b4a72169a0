"""A turn's record, and the changes of its state.

A connector's agent ties at most one DM to each question, and may tie it to the wrong one. So it
is given one question at a time, and everything that it sends until it is idle is the answer.
Any other peer ties every reply, and may have many questions at once.

An agent also takes its role's tasks, without waiting to be free. So a role that is not known to
have any other kind of holder has at most one *untaken* task, which is one that has had no reply.
While it has, its agents are given nothing else.
"""

from __future__ import annotations

from typing import Literal

from attrs import define

from cotal_sync._wire.jsontext import Json
from cotal_sync.types import TurnState

#: ``waiting`` is in the store's queue, and ``paused`` is left out of it until somebody waits.
#: ``sending`` has been claimed by a process. ``open`` takes replies, and keeps an agent busy
#: even if the application has been told how the turn ended.
Phase = Literal["waiting", "paused", "sending", "open", "closed"]


@define
class TurnRecord:
    """Everything that the store knows about one turn, apart from its messages."""

    id: str
    context_id: str
    #: The question's ``from``, to whose ``id`` the replies come.
    sender: Json
    role: str | None = None
    peer: str | None = None
    #: The peer's display name, and whether the question is for whoever has that name.
    peer_name: str | None = None
    by_name: bool = False
    state: TurnState = "queued"
    phase: Phase = "waiting"
    #: On an open mesh: when the DM stream that its sequences count in was created.
    stream_created: str | None = None
    #: Replies come after this sequence of the DM stream.
    after_seq: int | None = None
    #: The question's sequence in its own stream.
    question_seq: int | None = None
    to_agent: bool = False
    #: It went to the role's queue. If the first worker to reply then fails, another may answer.
    is_task: bool = False
    #: The agent has another question of ours, so a DM that is not tied could be for either.
    tied_only: bool = False
    #: The application's ``until`` takes the place of the usual end.
    custom_end: bool = False
    #: The ask behind it has timed out.
    given_up: bool = False
    #: When the ask behind it times out. A question that has not gone by then is paused.
    wanted_until: float | None = None
    #: When it was first claimed, and how far its stream has been searched for it since.
    claimed_at: float = 0
    searched_seq: int = 0
    #: When it was last claimed or sent, and when its ``until`` was last in somebody's hands.
    sent_at: float = 0
    watched_at: float = 0
    #: Since when the agent has had no roster row.
    missing_since: float | None = None
    #: Since when its replies may have been in an inbox from before a mint, with nobody reading it.
    stranded_since: float | None = None
    #: For an untaken task: since when no agent can have had it, and whether that is settled.
    unattended_since: float | None = None
    passed_over: bool = False
    #: The agent's row when the question was sent: its stamp, its status and its failure.
    asked_ts: float = 0
    asked_idle: bool = False
    asked_failure: str | None = None
    #: The stamp on the agent's row when the question was sent, if it was at work.
    busy_ts: float = 0
    #: The agent's stamp on its latest failure before any reply, and when we first saw that.
    failure_ts: float = 0
    failure_seen_at: float = 0
    #: One of its replies is tied to a plain message of ours, which did not wait its turn.
    mixed: bool = False
    #: The plain messages that the agent may still have had when this turn began, and at its end.
    plain_ahead: int = 0
    plain_left: int = 0
    #: The newest reply, and the agent's stamp on it.
    last_seq: int = 0
    last_ts: float = 0
    #: The first reply that is not progress, and whether it reports an error.
    final_seq: int | None = None
    final_is_error: bool = False
    #: Every reply up to here has been recorded, so these may be shown.
    read_seq: int = 0
    result_seq: int | None = None
    #: Why it failed: a ``reason``, and the agent's ``condition`` if it gave one.
    failure: Json | None = None
    #: The agent's row that ended it may be that of its turn for another message.
    end_unseen: bool = False

    @property
    def finished(self) -> bool:
        return self.state in ("done", "failed", "cancelled")

    @property
    def may_be_accepted(self) -> bool:
        """Whether the application's ``until`` may yet end it.

        That outranks a failure from the roster, which may have been noted before it was asked.
        """
        return not self.finished or (self.custom_end and self.failure is not None)

    @property
    def untaken(self) -> bool:
        """Whether it is a task that an agent may yet take, or may have without our knowing."""
        return self.peer is None and self.phase in ("sending", "open") and not self.passed_over

    @property
    def may_change_hands(self) -> bool:
        """Whether a holder other than ``peer`` may yet reply."""
        return self.is_task and not self.to_agent


def unread_after(turn: TurnRecord) -> int | None:
    """The sequence after which the DM stream may hold replies that are not noted, if known."""
    if turn.after_seq is None:
        return None
    if turn.last_seq and turn.question_seq is None and not turn.to_agent:
        return turn.read_seq  # With no receipt yet, nothing says where the replies begin.
    return max(turn.after_seq, turn.read_seq)


def mark_sent(turn: TurnRecord, after_seq: int | None) -> None:
    # A reply that was noted ahead of the receipt may not have been the first.
    if after_seq is not None and (turn.after_seq is None or after_seq < turn.after_seq):
        turn.after_seq = after_seq
    if turn.phase == "sending":
        turn.phase = "open"
    if turn.state == "queued":
        turn.state = "sent"


def cancel(turn: TurnRecord) -> bool:
    """Give a turn up. An agent that has the question, or takes it later, is busy with it."""
    if turn.finished:
        return False
    turn.state = "cancelled"
    if not (turn.untaken or (turn.to_agent and turn.phase in ("sending", "open"))):
        turn.phase = "closed"
    return True


def finish(turn: TurnRecord, result_seq: int) -> None:
    """End a turn at the reply that the application's ``until`` has accepted."""
    if turn.may_be_accepted:
        turn.state = "done"
        turn.result_seq = result_seq
        turn.failure = None
        turn.end_unseen = False
        if not turn.to_agent:
            turn.phase = "closed"


def fail(turn: TurnRecord, reason: str, condition: Json | None = None) -> None:
    if not turn.finished:
        turn.state = "failed"
        turn.failure = {"reason": reason, "condition": condition}


def close_failed(turn: TurnRecord, reason: str) -> None:
    """Fail a turn that can get no more replies."""
    fail(turn, reason)
    turn.phase = "closed"
