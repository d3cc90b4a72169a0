"""What to do about a turn whose last reply has not come: wait, remind its agent, or give up.

The roster never says that a turn is done. A verdict that rests on a reply's absence is carried out
only if it still stands after the follower has caught up with the broker, since that reply may be
on its way.
"""

from __future__ import annotations

import math
from collections.abc import Callable

from cotal_sync._rules.agents import failure_in, failure_key, is_agent, is_idle, status_since
from cotal_sync._store import turns
from cotal_sync._store.turn_record import TurnRecord
from cotal_sync._turns import replies
from cotal_sync._turns.states import TurnChanges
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

#: The step that a turn needs, or else the ``reason`` for which the turn fails.
Verdict = Callable[[TurnChanges, TurnRecord], None] | str


def move_on(changes: TurnChanges, turn: TurnRecord, cleared: object) -> object:
    """Take the step that a turn which is with its peer needs, if any.

    If the step must wait for a catch-up, this returns the facts that it rests on. The follower
    gives those back as ``cleared`` once it has caught up.
    """
    verdict = _judge(changes, turn)
    if verdict is None:
        return None
    facts = verdict, turn.revision, changes.peers.rows.get(turn.peer or "", {}).get("statusSince")
    is_safe_repeat = turn.phase == "sending" and changes.now - turn.sent_at <= _SAFE_TO_REPEAT
    if turn.finished:
        changes.release(turn)
    elif not is_safe_repeat and facts != cleared:
        return facts
    elif isinstance(verdict, str):
        changes.fail(turn, {"reason": verdict}, may_retry=verdict != "unmarked")
    else:
        verdict(changes, turn)
    return None


def _judge(changes: TurnChanges, turn: TurnRecord) -> Verdict | None:
    view, peers, now = changes.view, changes.peers, changes.now
    if turn.phase == "sending":
        return TurnChanges.claim_again if now - turn.sent_at >= _RESEND_AFTER else None
    if turn.done_seq is not None:
        return _conclude
    if turn.stream_created and view.stream_created and turn.stream_created < view.stream_created:
        return "stream lost"
    if turn.stranded_since is not None and now - turn.stranded_since > _STRANDED_AFTER:
        return "inbox lost"
    if not peers.trusted:
        return None
    if turn.peer is None:
        return _fail_with_condition if _failed_holder(changes, turn) else None
    if row := peers.live(turn.peer):
        return _judge_agent(changes, turn, row) if turn.to_agent else None
    # A broker that has restarted has no row for a peer until its next heartbeat.
    has_expired = turn.missing_since is not None and now - turn.missing_since > view.presence_ttl
    if not (turn.peer in peers.rows or has_expired):
        return None
    if turn.to_agent:
        return "offline"
    return TurnChanges.return_to_role if turn.role and not turn.is_task else None


def _judge_agent(changes: TurnChanges, turn: TurnRecord, row: Json) -> Verdict | None:
    if not _has_stayed_idle(changes, turn, row):
        return None
    if turn.finished:
        return TurnChanges.release
    if _has_new_failure(turn, row):
        return _fail_with_condition
    if turn.mark is None:
        if turn.last_seq > (turn.sent_seq or 0):
            return _conclude
        return "ignored" if changes.now - turn.sent_at > _IGNORED_AFTER else None
    if turn.message_kind == "reminder" and turn.reminded_of_marks:
        if _has_left_unmarked(turn):
            return "unmarked"
        if str(row.get("statusSince")) != turn.status_at_reminder:
            return _excuse
    return _remind if _is_owed_reminder(turn, changes.now) else None


# What the roster and the clock show.


def _has_stayed_idle(changes: TurnChanges, turn: TurnRecord, row: Json) -> bool:
    """Whether an agent has run out of work. It is also idle for a moment between two messages."""
    if changes.peers.status_age(row) < _SETTLED_AFTER or not is_idle(row):
        return False
    settled_by = changes.now - _SETTLED_AFTER
    # A reply can overtake the row which says that its agent is working.
    follows_reply = status_since(row) >= turn.last_ts or turn.replied_at <= settled_by
    return follows_reply and turn.sent_at <= settled_by


def _has_left_unmarked(turn: TurnRecord) -> bool:
    return turn.unmarked_seq > max(turn.sent_seq or 0, turn.last_seq)


def _is_silent(turn: TurnRecord, now: float) -> bool:
    return now - max(turn.sent_at, turn.replied_at) >= REMIND_AFTER


def _has_new_failure(turn: TurnRecord, row: Json) -> bool:
    return failure_key(row) not in (None, turn.asked_failure)


def _is_owed_reminder(turn: TurnRecord, now: float) -> bool:
    return (turn.reminders < MAX_REMINDERS and _is_silent(turn, now)) or _has_left_unmarked(turn)


def is_abandoned(turn: TurnRecord, now: float) -> bool:
    """Whether its agent has let every reminder pass. It stays open, but holds up no other turn."""
    return turn.reminders >= MAX_REMINDERS and _is_silent(turn, now)


def is_put_aside(changes: TurnChanges, turn: TurnRecord, row: Json) -> bool:
    """Whether an agent has read a question and gone idle on it, as it does to ask a colleague."""
    if turn.phase != "open" or turn.mark is None or turn.done_seq or not is_idle(row):
        return False
    if _has_new_failure(turn, row) or _is_owed_reminder(turn, changes.now):
        return False
    has_replied = turn.last_seq > (turn.sent_seq or 0) and 0 < turn.last_ts <= status_since(row)
    return has_replied or _has_stayed_idle(changes, turn, row)


def _failed_holder(changes: TurnChanges, turn: TurnRecord) -> Json | None:
    """For a task with no reply: the agent that has failed since, if no holder can be at work."""
    peers = changes.peers
    holders = peers.holders(turn.role)
    if not all(is_agent(row) and _has_stayed_idle(changes, turn, row) for row in holders):
        return None
    latest = min(filter(failure_in, holders), key=peers.status_age, default=None)
    return latest if latest and peers.status_age(latest) < changes.now - turn.asked_at else None


def observe(changes: TurnChanges, turn: TurnRecord) -> None:
    """Record since when a turn's peer has been missing, or its inbox unreadable.

    Both can be brief, so a verdict follows only once they have lasted.
    """
    view, peers, now = changes.view, changes.peers, changes.now
    _pass_to_restarted_peer(changes, turn)
    before = turn.to_agent, turn.missing_since, turn.stranded_since
    if peers.is_agent(turn.peer) and not turn.is_task:
        turn.to_agent = True  # It may have had no row when it was asked.
    if peers.trusted and turn.peer and (turn.to_agent or (turn.role and not turn.is_task)):
        turn.missing_since = None if turn.peer in peers.rows else turn.missing_since or now
    # An agent that marks its replies is reminded from the new id, and answers again.
    if view.inbox and not (turn.to_agent and turn.mark):
        if turn.sender["id"] != view.sender["id"] or turn.inbox not in (None, view.inbox):
            turn.stranded_since = turn.stranded_since or now
        elif now - (turn.stranded_since or math.inf) > _STRANDED_AFTER / 3:
            # Clear it only after a while. Otherwise two processes with different addresses would
            # set it and clear it on every pass.
            turn.stranded_since = None
    if before != (turn.to_agent, turn.missing_since, turn.stranded_since):
        changes.save(turn)


def _pass_to_restarted_peer(changes: TurnChanges, turn: TurnRecord) -> None:
    """On an open mesh, a Python peer's next run takes over its DMs, and answers from a new id."""
    peers = changes.peers
    has_left = peers.trusted and not peers.live(turn.peer)
    if changes.view.inbox or turn.to_agent or not (turn.by_name and has_left):
        return
    restarted = peers.namesake(str(turn.peer), str(turn.peer_name))
    if restarted and not peers.is_agent(restarted):
        turn.note_peer(restarted, turn.peer_name)
        # Its answer may lie behind the cursor, if the roster was slow to drop the earlier run.
        cursors = turns.cursors(changes.tx, [turn.source]).values()
        turns.set_cursor(changes.tx, turn.source, min([turn.after_seq or 0, *cursors]))
        changes.save(turn)


# The steps.


def _remind(changes: TurnChanges, turn: TurnRecord) -> None:
    turn.reminded_of_marks = _has_left_unmarked(turn)
    turn.status_at_reminder = str(changes.peers.rows[str(turn.peer)].get("statusSince"))
    turn.reminders += 1
    changes.claim_message(turn, "reminder")


def _excuse(changes: TurnChanges, turn: TurnRecord) -> None:
    """The agent has read a reminder, and has said nothing unmarked.

    Its next unmarked DM, which may answer a plain message, is therefore no reason to fail the turn.
    """
    turn.reminded_of_marks = False
    changes.save(turn)


def _fail_with_condition(changes: TurnChanges, turn: TurnRecord) -> None:
    row = changes.peers.live(turn.peer) or _failed_holder(changes, turn)
    assert row
    turn.note_peer(row["card"]["id"], row["card"]["name"])
    turn.to_agent = True
    turns.begin_rest(changes.tx, row["card"]["id"])
    # Keep only flat members: a peer's nested JSON could make the record too deep to read again.
    members = (failure_in(row) or {}).items()
    condition = {name: value for name, value in members if not isinstance(value, dict | list)}
    changes.fail(turn, {"reason": "condition", "condition": condition})


def _conclude(changes: TurnChanges, turn: TurnRecord) -> None:
    """End at the last reply: after a bare done mark, or if ``marks=False`` and the agent idles."""
    before = turn.done_seq or math.inf
    earlier = [
        (seq, reply)
        for seq, reply in turns.replies_of(changes.tx, turn.id)
        if seq < before and turn.done_by in (None, reply["from"]["id"])
    ]
    if earlier and (turn.mark is None or not earlier[-1][0] < turn.unmarked_seq < before):
        turn.guessed = turn.mark is None
        replies.conclude(changes, turn, *earlier[-1])
    else:
        # The answer itself had no mark, or there was none. Either way it must be asked for.
        turn.unmarked_seq = max(turn.unmarked_seq, turn.done_seq or 0)
        turn.done_seq = None
        changes.save(turn)
