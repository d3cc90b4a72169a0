"""When a turn ends, and how, given its replies and what the roster has shown of its peer.

An agent's stamps are compared only with each other, and ``now`` is always the store's clock.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from attrs import evolve

from cotal_sync._rules.agents import (
    AgentView,
    failure_in,
    failure_mark,
    is_agent,
    is_idle,
    status_since,
)
from cotal_sync._rules.turn_replies import answers_plain_message
from cotal_sync._rules.turns import TurnRecord, fail
from cotal_sync._wire.jsontext import Json, is_number

#: Seconds after which a question that nobody is waiting for is taken to have been passed over
#: by an idle agent.
GIVEN_UP_PATIENCE = 3.0
#: The same for a question that somebody may still want. It outlasts a redelivery to the agent.
IGNORED_PATIENCE = 120.0
#: Seconds for which a sibling that still has the creds from before a mint may read their inbox.
STRANDED_PATIENCE = 15.0
_HEARTBEAT = 2.0
#: Milliseconds within which an idle agent turns to a message that is waiting for it.
_NEXT_TURN_MS = 1000


class Evidence(NamedTuple):
    """What one look at the broker found.

    ``view`` was taken first. Then the replies were fetched: all of those up to ``read_seq``,
    which is None if that could not be established.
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
    #: Whether the broker is known to have had none after ``read_seq``, when the view was taken.
    is_all: bool = True
    #: The first sequence that the inbox can have had. Each mint makes a new one.
    inbox_start: int = 1


def advance(turn: TurnRecord, evidence: Evidence) -> None:
    """Move an open turn on, as far as the evidence allows."""
    if turn.phase != "open" or evidence.read_seq is None:
        return
    # A task's replies are looked for among all senders' DMs, which should be read only once.
    reached = evidence.read_seq if turn.may_change_hands else min(evidence.read_seq, turn.last_seq)
    turn.read_seq = max(turn.read_seq, reached)
    if turn.peer is None or not _may_have_missed_replies(turn, evidence):
        turn.stranded_since = None
    turn.to_agent = turn.to_agent or is_agent(evidence.view.row)
    if turn.peer is None:
        if turn.after_seq is not None:
            turn.after_seq = max(turn.after_seq, evidence.read_seq)
    elif turn.to_agent:
        if turn.last_seq <= turn.read_seq and not needs_all_replies(turn, evidence):
            _advance_with_agent(turn, evidence)
    elif turn.finished:
        turn.phase = "closed"
    elif turn.final_seq is not None and turn.final_seq <= turn.read_seq:
        _end_at_final(turn)


def _end_at_final(turn: TurnRecord) -> None:
    turn.phase = "closed"
    turn.result_seq = turn.final_seq
    turn.state = "failed" if turn.final_is_error else "done"


def note_stranded(turn: TurnRecord, now: float) -> None:
    """Fail a turn whose replies we cannot read, unless a process that can soon does."""
    if turn.finished:
        return
    if turn.stranded_since is None:
        turn.stranded_since = now
    if turn.final_seq is not None and not turn.to_agent:
        turn.read_seq = max(turn.read_seq, turn.last_seq)
        _end_at_final(turn)
    elif now - turn.stranded_since < STRANDED_PATIENCE:
        return
    elif turn.read_seq < turn.last_seq:
        turn.read_seq = turn.last_seq  # The application's ``until`` may yet accept one of these.
    else:
        fail(turn, "inbox lost")


def _may_have_missed_replies(turn: TurnRecord, evidence: Evidence) -> bool:
    """Whether the inbox was made after the last that we know of a turn."""
    return max(turn.read_seq, turn.after_seq or 0) + 1 < evidence.inbox_start


def needs_all_replies(turn: TurnRecord, evidence: Evidence) -> bool:
    """Whether a turn would end, were it known that its agent has sent nothing more."""
    if evidence.is_all:
        return False
    trial = evolve(turn)
    advance(trial, evidence._replace(is_all=True))
    return (trial.state, trial.phase) != (turn.state, turn.phase)


def deciding_spell(turn: TurnRecord, view: AgentView) -> float:
    """The agent's stamp on the status at which a turn would end. Its replies came before that."""
    row = ending_row(turn, view) if turn.last_seq and not turn.mixed else None
    row = row or view.row
    return status_since(row) if row else 0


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
        if answers_plain_message(turn, envelope):
            turn.busy_ts = max(turn.busy_ts, envelope["ts"])
    own = replies[first:]
    if not turn.custom_end and any(answers_plain_message(turn, each) for _, each in own):
        _leave_out_later_turns(turn, evidence.view, own)
    return bool(own)


def _leave_out_later_turns(
    turn: TurnRecord, view: AgentView, replies: Sequence[tuple[int, Json]]
) -> None:
    """Make the last of ``replies`` that came in the question's own turn the turn's last."""
    first_ts = replies[0][1]["ts"]
    for ended in view.turn_ends():
        if ended <= first_ts:
            continue
        seq, ts = max((seq, each["ts"]) for seq, each in replies if each["ts"] <= ended)
        ts = min(ts, ended - 1)  # The spell came after the reply, even within one millisecond.
        if not _may_be_unread(evolve(turn, last_ts=ts), view):
            turn.last_seq = seq
            turn.last_ts = ts
            turn.end_unseen = not view.saw_all(min(turn.busy_ts or first_ts, first_ts), ended)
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
    return not any(turn.busy_ts < ended < turn.last_ts for ended in view.turn_ends())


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
    ended = status_since(idle)
    unseen = ended > status_since(first) or not view.saw_all(turn.last_ts, ended)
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
        if _may_have_missed_replies(turn, evidence):
            note_stranded(turn, evidence.now)
            return
        turn.state = "done"
        turn.result_seq = turn.last_seq
    turn.end_unseen = (unseen or turn.end_unseen) and not was_finished
    turn.phase = "closed"


def _had_moved_on(turn: TurnRecord, idle: Json, evidence: Evidence) -> bool:
    """Whether the agent had answered us, and turned to another message, before it failed.

    A lone reply may be a mere "on it", and what failed one turn has often failed the one before.
    """
    if turn.final_seq in (None, turn.last_seq):
        return False
    ended = status_since(idle)
    if evidence.moved_on_ts is not None and evidence.moved_on_ts <= ended:
        return True
    return any(turn.last_ts <= resumed <= ended for resumed in evidence.view.resumptions)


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
    elif _may_have_missed_replies(turn, evidence) and not turn.finished:
        note_stranded(turn, evidence.now)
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
