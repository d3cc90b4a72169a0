"""When a turn ends, and how, given its replies and what the roster has shown of its peer.

An agent's stamps are compared only with each other, and ``now`` is always the store's clock.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from attrs import evolve

from cotal_sync._rules.agent_turns import Ending, find_ending, has_answered
from cotal_sync._rules.agents import (
    AgentView,
    IdleSpell,
    failure_in,
    failure_mark,
    is_agent,
    is_idle,
    status_since,
)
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
#: Seconds for which an agent that has failed is given the chance to turn to our question.
_REST = 0.5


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
    #: For an agent's turn that may have ended, its replies in order, each with its sequence.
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


def deciding_spell(turn: TurnRecord, view: AgentView, replies: Sequence[tuple[int, Json]]) -> float:
    """The agent's stamp on the status at which a turn would end. Its replies came before that."""
    ending = find_ending(turn, view, replies)
    if ending:
        return ending.decided_at
    return status_since(view.row) if view.row else 0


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
    if ending := find_ending(turn, view, evidence.replies):
        _end_after_replies(turn, ending, evidence)
    elif _is_offline(turn, evidence):
        # It stays open, since an agent that was only cut off will still answer.
        fail(turn, "offline")
    elif view.row is not None and not has_answered(turn, evidence.replies):
        _advance_unanswered(turn, view.row, evidence)


def _end_after_replies(turn: TurnRecord, ending: Ending, evidence: Evidence) -> None:
    was_finished = turn.finished
    failed = _first_failure(turn, ending.spells)
    if failed and (ending.is_certain or not _had_moved_on(turn, ending, failed, evidence)):
        fail(turn, "condition", failure_in(failed.row))
    elif _started_at(ending.spells[-1].row) > ending.last.ts:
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
        turn.result_seq = ending.last.seq
    if not was_finished:
        turn.end_unseen = not ending.is_certain
    turn.plain_left = ending.plain_left
    turn.phase = "closed"


def _had_moved_on(turn: TurnRecord, ending: Ending, failed: IdleSpell, evidence: Evidence) -> bool:
    """Whether the agent had answered us, and turned to another message, before it failed.

    A lone reply may be a mere "on it", and what failed one turn has often failed the one before.
    """
    if turn.final_seq in (None, ending.last.seq):
        return False
    if evidence.moved_on_ts is not None and evidence.moved_on_ts <= failed.began:
        return True
    # By itself a resumption may be a wait for approval, and a false success is the worse mistake.
    resumptions = evidence.view.resumptions if ending.plain_behind else ()
    return any(ending.last.ts < resumed <= failed.began for resumed in resumptions)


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
    since_asked = [each for each in evidence.view.idle_spells if each.row["ts"] >= turn.asked_ts]
    if failed := _first_failure(turn, since_asked[::-1]):
        if not turn.finished and (settled or _rests_after(failed, turn, evidence.now)):
            fail(turn, "condition", failure_in(failed.row))
            turn.end_unseen = True
        if settled:
            turn.phase = "closed"
        return
    if not settled:
        return
    if _may_have_missed_replies(turn, evidence) and not turn.finished:
        note_stranded(turn, evidence.now)
    elif waited < IGNORED_PATIENCE and _idle_since_asked(turn, row):
        # The question was lost on its way, and the agent will get it after the ack wait.
        return
    if evidence.contended and (turn.given_up or waited >= IGNORED_PATIENCE):
        fail(turn, "ignored")
    if turn.finished:
        turn.phase = "closed"


def _rests_after(failed: IdleSpell, turn: TurnRecord, now: float) -> bool:
    """Whether an agent that was idle when asked has turned to nothing since it failed.

    It may have been idle only between two turns, with other senders' messages ahead of ours.
    """
    if not (turn.asked_idle and failed.ongoing):
        return False
    if turn.failure_ts != failed.began:
        turn.failure_ts = failed.began
        turn.failure_seen_at = now
    return failed.has_lasted or now - turn.failure_seen_at >= _REST


def _idle_since_asked(turn: TurnRecord, row: Json) -> bool:
    since = row.get("statusSince")
    return is_number(since) and row["statusSince"] <= turn.asked_ts


def _longest_idle(row: Json) -> float:
    """The most seconds for which an idle agent can have been so, given that its row has aged."""
    since = row.get("statusSince")
    return float(row["ts"] - since) / 1000 + _HEARTBEAT if is_number(since) else float("inf")


def _first_failure(turn: TurnRecord, spells: Sequence[IdleSpell]) -> IdleSpell | None:
    """A condition from before our question says nothing about it."""
    failures = (spell for spell in spells if failure_in(spell.row))
    return next((each for each in failures if failure_mark(each.row) != turn.asked_failure), None)
