"""Which turn a DM belongs to, and when a turn ends.

A connector's agent ties at most one DM to each question, and may tie it to the wrong one. So it
is given one question at a time, and everything that it sends until it is idle is the answer.
Any other peer ties every reply, and may have many questions at once.

An agent also takes its role's tasks, without waiting to be free. So a role that is not known to
have any other kind of holder has at most one *untaken* task, which is one that has had no reply.
While it has, its agents are given nothing else.

An agent's stamps are compared only with each other, and ``now`` is always the store's clock.
"""

from __future__ import annotations

import enum
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

from attrs import define, evolve

from cotal_sync._rules.agents import (
    AgentView,
    failure_in,
    failure_mark,
    is_agent,
    is_idle,
    status_since,
)
from cotal_sync._wire import extensions
from cotal_sync._wire.jsontext import Json, is_number
from cotal_sync.types import TurnState

#: Seconds after which a question that nobody is waiting for is taken to have been passed over
#: by an idle agent.
GIVEN_UP_PATIENCE = 3.0
#: The same for a question that somebody may still want. It outlasts a redelivery to the agent.
IGNORED_PATIENCE = 120.0
_HEARTBEAT = 2.0
#: Milliseconds within which an idle agent turns to a message that is waiting for it.
_NEXT_TURN_MS = 1000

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
    #: For an untaken task: since when no agent can have had it, and whether that is settled.
    unattended_since: float | None = None
    passed_over: bool = False
    #: The agent's row when the question was sent: its stamp, its status and its failure.
    asked_ts: float = 0
    asked_idle: bool = False
    asked_failure: str | None = None
    #: The agent's latest stamp at which it is known to have been at work on another message.
    busy_ts: float = 0
    #: One of its replies is tied to a plain message of ours, which did not wait its turn.
    mixed: bool = False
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
    #: The agent's row that ended it may be that of a later turn, for another asker.
    end_unseen: bool = False

    @property
    def finished(self) -> bool:
        return self.state in ("done", "failed", "cancelled")

    @property
    def untaken(self) -> bool:
        """Whether it is a task that an agent may yet take, or may have without our knowing."""
        return self.peer is None and self.phase in ("sending", "open") and not self.passed_over


class Dm(NamedTuple):
    """A DM that may be a reply."""

    seq: int
    envelope: Json
    from_agent: bool
    #: How often the inbox has offered it. It is infinite for one that cannot be put off.
    deliveries: float = 1


class Unattributed(enum.Enum):
    """Why a DM has no turn."""

    NOT_A_REPLY = enum.auto()
    #: It is not yet known where a turn's replies begin, or who has taken a task.
    TOO_EARLY = enum.auto()


# How often a DM is put off, at growing intervals. A process that died may have the tied DM that
# would settle the matter. The first, some 80 s, outlasts the ack wait. The second, some 10 s, is
# enough for a process that waits to reclaim it, and a role may always have some task untaken.
_PUT_OFF_WHILE_SENDING = 90
_PUT_OFF_WHILE_UNTAKEN = 20


def attribute(dm: Dm, turns: Iterable[TurnRecord]) -> TurnRecord | Unattributed:
    """The turn that a DM is a reply in. ``turns`` are those sending or open, oldest first."""
    sender = dm.envelope["from"]["id"]
    asked = [
        turn
        for turn in turns
        if turn.sender["id"] == dm.envelope["to"] and turn.peer in (None, sender)
    ]
    tied = _tied_turn(dm, asked)
    # A peer that had no roster row when it was asked may have turned out to be an agent.
    with_agent = [turn for turn in asked if turn.to_agent or (turn.peer and dm.from_agent)]
    if tied is None and len(with_agent) == 1 and not with_agent[0].tied_only:
        (turn,) = with_agent
        if turn.after_seq is not None:
            return turn if dm.seq > turn.after_seq else Unattributed.NOT_A_REPLY
    elif tied is not None:
        ended = tied.final_seq is not None and dm.seq > tied.final_seq
        return Unattributed.NOT_A_REPLY if ended and _ends_at_final(tied) else tied
    if dm.from_agent and any(_may_yet_claim(turn, dm) for turn in asked):
        return Unattributed.TOO_EARLY
    return Unattributed.NOT_A_REPLY


def _may_yet_claim(turn: TurnRecord, dm: Dm) -> bool:
    if turn.untaken:
        holds_role = dm.envelope["from"].get("role") == turn.role
        return holds_role and dm.deliveries < _PUT_OFF_WHILE_UNTAKEN
    return turn.phase == "sending" and dm.deliveries < _PUT_OFF_WHILE_SENDING


def _tied_turn(dm: Dm, turns: Sequence[TurnRecord]) -> TurnRecord | None:
    reply_to = dm.envelope.get("replyTo")
    for turn in turns:
        if reply_to == turn.id:
            return turn
    if reply_to is not None:
        return None
    # A question carries the context too, and a peer may be asking itself.
    if any(dm.envelope["id"] == turn.id for turn in turns):
        return None
    for turn in turns:
        is_open = turn.final_seq is None or not _ends_at_final(turn)
        if is_open and not turn.to_agent and dm.envelope.get("contextId") == turn.context_id:
            return turn
    return None


def _ends_at_final(turn: TurnRecord) -> bool:
    return not (turn.to_agent or turn.custom_end)


def add_reply(turn: TurnRecord, dm: Dm) -> None:
    """Note a reply. Replies may be noted in any order, and more than once."""
    envelope = dm.envelope
    if turn.peer is None:
        turn.peer = envelope["from"]["id"]
        # An agent's turn begins at its tied reply. Another peer may have tied earlier ones too.
        if dm.from_agent:
            turn.after_seq = None
    if turn.peer_name is None and type(name := envelope["from"].get("name")) is str:
        turn.peer_name = name
    turn.mixed = turn.mixed or _answers_plain_message(turn, envelope)
    turn.to_agent = turn.to_agent or dm.from_agent
    if turn.after_seq is None or turn.after_seq >= dm.seq:
        turn.after_seq = dm.seq - 1
    if turn.phase == "sending":
        mark_sent(turn, None)
    if dm.seq > turn.last_seq:
        turn.last_seq = dm.seq
        turn.last_ts = envelope["ts"] if is_number(envelope.get("ts")) else turn.asked_ts + 1
    is_error = extensions.find_part(envelope, extensions.ERROR) is not None
    if turn.custom_end and not is_error:
        return
    is_progress = extensions.find_part(envelope, extensions.PROGRESS) is not None
    if not is_progress and (turn.final_seq is None or dm.seq < turn.final_seq):
        turn.final_seq = dm.seq
        turn.final_is_error = is_error


def _answers_plain_message(turn: TurnRecord, envelope: Json) -> bool:
    """Whether a DM is tied to a DM or task of ours that was no turn, and so waited for nothing."""
    in_conversation = str(envelope.get("contextId")).startswith("chat.")
    return envelope.get("replyTo") not in (None, turn.id) and not in_conversation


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
    if not turn.finished:
        turn.state = "done"
        turn.result_seq = result_seq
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


class Evidence(NamedTuple):
    """What one look at the broker found.

    ``view`` was taken first. Then the replies were fetched: all of those up to ``read_seq``,
    and that was all there were. It is None if that could not be established.
    """

    view: AgentView
    read_seq: int | None
    now: float
    #: Whether another question is waiting for this agent.
    contended: bool
    presence_ttl: float
    #: The agent's stamp on its first answer to another asker since its last reply, if known.
    moved_on_ts: float | None = None
    #: For a ``mixed`` turn, its replies in order, each with its sequence.
    replies: Sequence[tuple[int, Json]] = ()


def advance(turn: TurnRecord, evidence: Evidence) -> None:
    """Move an open turn on, as far as the evidence allows."""
    if turn.phase != "open" or evidence.read_seq is None:
        return
    turn.read_seq = max(turn.read_seq, min(evidence.read_seq, turn.last_seq))
    turn.to_agent = turn.to_agent or is_agent(evidence.view.row)
    if turn.peer is None:
        if turn.after_seq is not None:
            turn.after_seq = max(turn.after_seq, evidence.read_seq)
    elif turn.to_agent:
        if turn.last_seq <= turn.read_seq:
            _advance_with_agent(turn, evidence)
    elif turn.finished:
        turn.phase = "closed"
    elif turn.final_seq is not None and turn.final_seq <= turn.read_seq:
        turn.phase = "closed"
        turn.result_seq = turn.final_seq
        turn.state = "failed" if turn.final_is_error else "done"


def advance_untaken(turn: TurnRecord, holders: Sequence[Json], *, queued: bool, now: float) -> None:
    """Stop holding a role up for a task that no agent has, or will take.

    That is so once its live ``holders``, all agents, have stayed idle. With none, it is so once
    the task is no longer ``queued`` in the broker.
    """
    if turn.phase != "open" or not turn.untaken:
        return
    unattended = all(map(is_idle, holders)) if holders else not queued
    if not unattended:
        turn.unattended_since = None
        return
    if turn.unattended_since is None:
        turn.unattended_since = now
    waited = min([now - turn.unattended_since, *map(_longest_idle, holders)])
    turn.passed_over = waited >= GIVEN_UP_PATIENCE
    if turn.passed_over and turn.finished:
        turn.phase = "closed"


def _advance_with_agent(turn: TurnRecord, evidence: Evidence) -> None:
    view = evidence.view
    has_replied = _sort_out_plain_messages(turn, evidence) if turn.mixed else turn.last_seq > 0
    if has_replied and (idle := ending_row(turn, view)):
        _end_after_replies(turn, idle, evidence)
    elif _is_offline(turn, evidence):
        # It stays open, since an agent that was only cut off will still answer.
        fail(turn, "offline")
    elif not has_replied and view.row is not None:
        _advance_unanswered(turn, view.row, evidence)


def _sort_out_plain_messages(turn: TurnRecord, evidence: Evidence) -> bool:
    """Tell the agent's turn for the question from those for our plain messages.

    Returns whether the question has had a reply. A tie does not say what a DM is about: after
    "on it" has used up the question's, the answer goes out tied to whatever else is waiting. But
    the order of the ties is the order in which the agent took the messages.
    """
    replies = [(seq, each) for seq, each in evidence.replies if is_number(each.get("ts"))]
    ties = (n for n, (_, each) in enumerate(replies) if each.get("replyTo") == turn.id)
    first = next(ties, len(replies))
    for _, envelope in replies[:first]:
        if _answers_plain_message(turn, envelope):
            turn.busy_ts = max(turn.busy_ts, envelope["ts"])
    own = replies[first:]
    if not turn.custom_end and any(_answers_plain_message(turn, each) for _, each in own):
        _leave_out_later_turns(turn, evidence.view, own)
    return bool(own)


def _leave_out_later_turns(
    turn: TurnRecord, view: AgentView, replies: Sequence[tuple[int, Json]]
) -> None:
    """Make the last of ``replies`` that came in the question's own turn the turn's last."""
    first_ts = replies[0][1]["ts"]
    for ended in map(status_since, view.idle_rows):
        if ended <= first_ts:
            continue
        seq, ts = max((seq, each["ts"]) for seq, each in replies if each["ts"] <= ended)
        ts = min(ts, ended - 1)  # The spell came after the reply, even within one millisecond.
        if not _may_be_unread(evolve(turn, last_ts=ts), view):
            turn.last_seq = seq
            turn.last_ts = ts
            turn.end_unseen = view.followed_since > first_ts
            return


def ending_row(turn: TurnRecord, view: AgentView) -> Json | None:
    """The idle row that ends a turn which has had a reply."""
    idle = _first_idle_since_reply(turn, view)
    if idle is None or not _may_be_unread(turn, view):
        return idle
    # An agent that has yet to read the question is idle only for a moment.
    began = status_since(idle)
    later = (row for row in view.idle_rows if row["ts"] >= idle["ts"])
    settled = (row for row in later if status_since(row) > began or _has_stayed_idle(row))
    return next(settled, None)


def _may_be_unread(turn: TurnRecord, view: AgentView) -> bool:
    """Whether every reply came while the agent was still at work on another message."""
    if not turn.busy_ts or view.followed_since > turn.last_ts:
        return False
    return not any(turn.busy_ts < status_since(row) < turn.last_ts for row in view.idle_rows)


def _has_stayed_idle(row: Json) -> bool:
    return bool(row["ts"] - status_since(row) >= _NEXT_TURN_MS)


def _first_idle_since_reply(turn: TurnRecord, view: AgentView) -> Json | None:
    for row in view.idle_rows:
        if row["ts"] > turn.last_ts:
            return row
        # In the reply's own millisecond it counts if the agent has gone on to nothing since.
        if row["ts"] == turn.last_ts and row["ts"] > turn.asked_ts and view.is_current(row):
            return row
    return None


def _end_after_replies(turn: TurnRecord, idle: Json, evidence: Evidence) -> None:
    view = evidence.view
    was_finished = turn.finished
    first = _first_idle_since_reply(turn, view) or idle
    unseen = view.followed_since > turn.last_ts or status_since(idle) > status_since(first)
    condition = _new_failure(turn, idle)
    if condition and not (unseen and _had_moved_on(turn, idle, evidence)):
        fail(turn, "condition", condition)
    elif _started_at(idle) > turn.last_ts:
        # This is another process. The one that replied may have died halfway.
        fail(turn, "restarted")
    elif not turn.finished:
        unwatched = evidence.now - turn.watched_at > IGNORED_PATIENCE
        if turn.custom_end and not (evidence.contended and (unwatched or turn.given_up)):
            return
        turn.state = "done"
        turn.result_seq = turn.last_seq
    turn.end_unseen = (unseen or turn.end_unseen) and not was_finished
    turn.phase = "closed"


def _had_moved_on(turn: TurnRecord, idle: Json, evidence: Evidence) -> bool:
    """Whether the agent had answered us, and turned to another asker, before it failed.

    A lone reply may be a mere "on it", and what failed one turn has often failed the one before.
    """
    if evidence.moved_on_ts is None or turn.final_seq in (None, turn.last_seq):
        return False
    return evidence.moved_on_ts <= status_since(idle)


def _started_at(row: Json) -> float:
    runtime = row.get("runtime")
    if type(runtime) is dict and is_number(runtime.get("startedAt")):
        return float(runtime["startedAt"])
    return 0


def _is_offline(turn: TurnRecord, evidence: Evidence) -> bool:
    view = evidence.view
    if view.row is not None or not view.trusted:
        turn.missing_since = None
        return view.row is not None and view.row["status"] == "offline"
    # A broker that has restarted has no rows until the next heartbeats.
    if turn.missing_since is None:
        turn.missing_since = evidence.now
    return evidence.now - turn.missing_since > evidence.presence_ttl


def _advance_unanswered(turn: TurnRecord, row: Json, evidence: Evidence) -> None:
    """With no reply, a turn of the agent's that ends may have been another sender's."""
    waited = min(evidence.now - turn.sent_at, _longest_idle(row))
    settled = evidence.view.trusted and is_idle(row) and waited >= GIVEN_UP_PATIENCE
    if turn.asked_idle:
        ended = [each for each in evidence.view.idle_rows if each["ts"] >= turn.asked_ts]
        failures = filter(None, (_new_failure(turn, each) for each in ended))
        if condition := next(failures, None):
            fail(turn, "condition", condition)
    if not settled:
        return
    if condition := _new_failure(turn, row):
        fail(turn, "condition", condition)
    elif waited < IGNORED_PATIENCE and _idle_since_asked(turn, row):
        # The question was lost on its way, and the agent will get it after the ack wait.
        return
    if evidence.contended and (turn.given_up or waited >= IGNORED_PATIENCE):
        fail(turn, "ignored")
    if turn.finished:
        turn.phase = "closed"


def _idle_since_asked(turn: TurnRecord, row: Json) -> bool:
    since = row.get("statusSince")
    return is_number(since) and row["statusSince"] <= turn.asked_ts


def _longest_idle(row: Json) -> float:
    """The most seconds for which an idle agent can have been so, given that its row has aged."""
    since = row.get("statusSince")
    return float(row["ts"] - since) / 1000 + _HEARTBEAT if is_number(since) else float("inf")


def _new_failure(turn: TurnRecord, row: Json) -> Json | None:
    """A condition from before our question says nothing about it."""
    return failure_in(row) if failure_mark(row) != turn.asked_failure else None
