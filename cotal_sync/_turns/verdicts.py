"""What to do about a turn whose last reply has not come: wait, remind its agent, or give up.

The roster never says that a turn is done. A verdict that rests on a reply's absence is carried out
only if it still stands after the follower has caught up with the broker, since that reply may be
on its way.
"""

from __future__ import annotations

import enum
import math

from cotal_sync._rules.agents import Peers, failure_in, failure_key, is_agent, is_idle, status_since
from cotal_sync._store import turns
from cotal_sync._store.turn_record import TurnRecord
from cotal_sync._turns import replies
from cotal_sync._turns.states import MeshView, TurnChanges
from cotal_sync._wire.jsontext import Json

#: Seconds within which an idle agent starts on a message that is waiting for it.
_SETTLED_AFTER = 1.0
#: Seconds of silence after which an agent is reminded. It is probably waiting for a colleague.
REMIND_AFTER = 60.0
MAX_REMINDERS = 2
#: Seconds of silence after which a question with ``marks=False`` counts as ignored.
_IGNORED_AFTER = 120.0
#: Seconds after which a message that was claimed, and never confirmed, is sent again.
_RESEND_AFTER = 3.0
#: Seconds for which the broker surely remembers a message's id, and so drops a repeat.
_SAFE_TO_REPEAT = 60.0
#: Seconds for which a sibling that still has the creds from before a mint may read their inbox.
_STRANDED_AFTER = 15.0


class Verdict(enum.Enum):
    """A step for a turn. The value of one that fails the turn is the ``reason`` that is stored."""

    RESEND = enum.auto()
    #: The turn has ended, and now its agent has finished with the question too.
    RELEASE = enum.auto()
    #: The last reply was only the done mark, or the turn has no marks and its agent is idle.
    CONCLUDE = enum.auto()
    REMIND = enum.auto()
    #: The agent has read a reminder, and has said nothing unmarked. Its next unmarked DM, which may
    #: answer a plain message, is therefore no reason to fail the turn.
    EXCUSE = enum.auto()
    #: The Python worker that a conversation had stayed with has left.
    RETURN_TO_ROLE = enum.auto()
    CONDITION = "condition"
    OFFLINE = "offline"
    UNMARKED = "unmarked"
    IGNORED = "ignored"
    STREAM_LOST = "stream lost"
    INBOX_LOST = "inbox lost"


def judge(turn: TurnRecord, view: MeshView, now: float) -> Verdict | None:
    """The step that a turn which is with its peer needs, if any."""
    if turn.phase == "sending":
        if now - turn.sent_at < _RESEND_AFTER:
            return None
        return Verdict.RELEASE if turn.finished else Verdict.RESEND
    verdict = _judge_open(turn, view, now)
    return Verdict.RELEASE if verdict and turn.finished else verdict


def needs_catch_up(verdict: Verdict, turn: TurnRecord, now: float) -> bool:
    if verdict is Verdict.RESEND:
        return now - turn.sent_at > _SAFE_TO_REPEAT
    return verdict is not Verdict.RELEASE


def _judge_open(turn: TurnRecord, view: MeshView, now: float) -> Verdict | None:
    if turn.done_seq is not None:
        return Verdict.CONCLUDE
    if turn.stream_created and view.stream_created and turn.stream_created < view.stream_created:
        return Verdict.STREAM_LOST
    if turn.stranded_since is not None and now - turn.stranded_since > _STRANDED_AFTER:
        return Verdict.INBOX_LOST
    if not view.peers.trusted:
        return None
    if turn.peer is None:
        return Verdict.CONDITION if _failed_holder(turn, view.peers, now) else None
    if row := view.peers.live(turn.peer):
        return _judge_agent(turn, row, view.peers, now) if turn.to_agent else None
    # A broker that has restarted has no row for a peer until its next heartbeat.
    has_expired = turn.missing_since is not None and now - turn.missing_since > view.presence_ttl
    if not (turn.peer in view.peers.rows or has_expired):
        return None
    if turn.to_agent:
        return Verdict.OFFLINE
    return Verdict.RETURN_TO_ROLE if turn.role and not turn.is_task else None


def _judge_agent(turn: TurnRecord, row: Json, peers: Peers, now: float) -> Verdict | None:
    if not _has_stayed_idle(turn, row, peers, now):
        return None
    if turn.finished:
        return Verdict.RELEASE
    if has_new_failure(turn, row):
        return Verdict.CONDITION
    if turn.mark is None:
        if turn.last_seq > (turn.sent_seq or 0):
            return Verdict.CONCLUDE
        return Verdict.IGNORED if now - turn.sent_at > _IGNORED_AFTER else None
    if turn.message_kind == "reminder" and turn.reminded_of_marks:
        if _has_left_unmarked(turn):
            return Verdict.UNMARKED
        if str(row.get("statusSince")) != turn.status_at_reminder:
            return Verdict.EXCUSE
    return Verdict.REMIND if is_owed_reminder(turn, now) else None


def _has_stayed_idle(turn: TurnRecord, row: Json, peers: Peers, now: float) -> bool:
    """Whether an agent has run out of work. It is also idle for a moment between two messages."""
    if peers.status_age(row) < _SETTLED_AFTER or not is_idle(row):
        return False
    # A reply can overtake the row which says that its agent is working.
    follows_reply = status_since(row) >= turn.last_ts or now - turn.replied_at >= _SETTLED_AFTER
    return follows_reply and now - turn.sent_at >= _SETTLED_AFTER


def _has_left_unmarked(turn: TurnRecord) -> bool:
    return turn.unmarked_seq > max(turn.sent_seq or 0, turn.last_seq)


def _quiet_for(turn: TurnRecord, now: float) -> float:
    return now - max(turn.sent_at, turn.replied_at)


def has_new_failure(turn: TurnRecord, row: Json) -> bool:
    return failure_key(row) not in (None, turn.asked_failure)


def is_owed_reminder(turn: TurnRecord, now: float) -> bool:
    is_overdue = turn.reminders < MAX_REMINDERS and _quiet_for(turn, now) >= REMIND_AFTER
    return is_overdue or _has_left_unmarked(turn)


def is_abandoned(turn: TurnRecord, now: float) -> bool:
    """Whether its agent has let every reminder pass. It stays open, but holds up no other turn."""
    return turn.reminders >= MAX_REMINDERS and _quiet_for(turn, now) >= REMIND_AFTER


def is_put_aside(turn: TurnRecord, row: Json, peers: Peers, now: float) -> bool:
    """Whether an agent has read a question and gone idle on it, as it does to ask a colleague."""
    if turn.phase != "open" or turn.mark is None or turn.done_seq or not is_idle(row):
        return False
    if has_new_failure(turn, row) or is_owed_reminder(turn, now):
        return False
    has_replied = turn.last_seq > (turn.sent_seq or 0) and 0 < turn.last_ts <= status_since(row)
    return has_replied or _has_stayed_idle(turn, row, peers, now)


def _failed_holder(turn: TurnRecord, peers: Peers, now: float) -> Json | None:
    """For a task with no reply: the agent that has failed since, if no holder can be at work."""
    holders = peers.holders(turn.role)
    if not all(is_agent(row) and _has_stayed_idle(turn, row, peers, now) for row in holders):
        return None
    failed = [row for row in holders if failure_in(row)]
    latest = min(failed, key=peers.status_age, default=None)
    return latest if latest and peers.status_age(latest) < now - turn.asked_at else None


def observe(changes: TurnChanges, view: MeshView, turn: TurnRecord) -> None:
    """Record since when a turn's peer has been missing, or its inbox unreadable.

    Both can be brief, so ``judge`` acts on them only once they have lasted.
    """
    now = changes.tx.now
    _pass_to_restarted_peer(changes, view, turn)
    before = turn.to_agent, turn.missing_since, turn.stranded_since
    if view.peers.is_agent(turn.peer) and not (turn.to_agent or turn.is_task):
        turn.to_agent = True  # It had no row when it was asked.
    if view.peers.trusted and turn.peer and (turn.to_agent or (turn.role and not turn.is_task)):
        turn.missing_since = None if turn.peer in view.peers.rows else turn.missing_since or now
    # An agent that marks its replies is reminded from the new id, and answers again.
    if view.inbox and not (turn.to_agent and turn.mark):
        if turn.sender["id"] != view.sender["id"] or turn.inbox not in (None, view.inbox):
            turn.stranded_since = turn.stranded_since or now
        elif now - (turn.stranded_since or math.inf) > _STRANDED_AFTER / 3:
            # Clear it only after a while. Otherwise two processes with different addresses would
            # set it and clear it on every pass.
            turn.stranded_since = None
    if before != (turn.to_agent, turn.missing_since, turn.stranded_since):
        turns.save(changes.tx, turn)


def _pass_to_restarted_peer(changes: TurnChanges, view: MeshView, turn: TurnRecord) -> None:
    """On an open mesh, a Python peer's next run takes over its DMs, and answers from a new id."""
    peers = view.peers
    if view.inbox or turn.to_agent or not (turn.by_name and peers.trusted) or peers.live(turn.peer):
        return
    restarted = peers.namesake(str(turn.peer), str(turn.peer_name))
    if restarted and not peers.is_agent(restarted):
        turn.peer = restarted
        turn.asked.append(restarted)
        # Its answer may lie behind the cursor, if the roster was slow to drop the earlier run.
        cursors = turns.cursors(changes.tx, [turn.source]).values()
        turns.set_cursor(changes.tx, turn.source, min([turn.after_seq or 0, *cursors]))
        turns.save(changes.tx, turn)


def carry_out(changes: TurnChanges, view: MeshView, turn: TurnRecord, verdict: Verdict) -> None:
    if verdict is Verdict.RESEND:
        changes.claim_again(turn, view)
    elif verdict is Verdict.RELEASE:
        changes.release(turn)
    elif verdict is Verdict.CONCLUDE:
        _conclude(changes, view, turn)
    elif verdict is Verdict.REMIND:
        turn.reminded_of_marks = _has_left_unmarked(turn)
        turn.status_at_reminder = str(view.peers.rows[str(turn.peer)].get("statusSince"))
        turn.reminders += 1
        changes.claim_message(turn, view, "reminder")
    elif verdict is Verdict.EXCUSE:
        turn.reminded_of_marks = False
        turns.save(changes.tx, turn)
    elif verdict is Verdict.RETURN_TO_ROLE:
        changes.return_to_role(turn)
    elif verdict is Verdict.CONDITION:
        row = view.peers.live(turn.peer) or _failed_holder(turn, view.peers, changes.tx.now)
        assert row
        turn.peer = row["card"]["id"]
        turn.peer_name = row["card"]["name"]
        turn.to_agent = True
        turn.asked = list(dict.fromkeys([*turn.asked, row["card"]["id"]]))
        changes.rest(row["card"]["id"])
        # A peer's own members could nest the turn's record too deeply to be read again.
        members = (failure_in(row) or {}).items()
        condition = {name: value for name, value in members if not isinstance(value, dict | list)}
        changes.fail(turn, {"reason": verdict.value, "condition": condition})
    else:
        changes.fail(turn, {"reason": verdict.value}, may_retry=verdict is not Verdict.UNMARKED)


def _conclude(changes: TurnChanges, view: MeshView, turn: TurnRecord) -> None:
    before = turn.done_seq or math.inf
    earlier = [
        (seq, reply)
        for seq, reply in turns.replies_of(changes.tx, turn.id)
        if seq < before and turn.done_by in (None, reply["from"]["id"])
    ]
    if earlier and (turn.mark is None or not earlier[-1][0] < turn.unmarked_seq < before):
        turn.guessed = turn.mark is None
        replies.conclude(changes, view, turn, *earlier[-1])
    else:
        # The answer itself had no mark, or there was none. Either way it must be asked for.
        turn.unmarked_seq = max(turn.unmarked_seq, turn.done_seq or 0)
        turn.done_seq = None
        turns.save(changes.tx, turn)
