"""One pass of a follower: a transaction that takes in what has happened, and moves turns on.

All of an identity's processes share one write lock. So a pass with no step to take only reads what
the other processes have written.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from attrs import Factory, define, field

from cotal_sync._engine import Dm, Page
from cotal_sync._rules.inbox import ReplyMatch
from cotal_sync._store import turns
from cotal_sync._store.store import Store, Transaction
from cotal_sync._store.turn_record import TurnRecord
from cotal_sync._turns import messages, replies, verdicts
from cotal_sync._turns.messages import TurnMessage
from cotal_sync._turns.queue import Planner
from cotal_sync._turns.states import MeshView, TurnChanges, commit
from cotal_sync._wire.jsontext import Json
from cotal_sync._wire.names import quoted

#: The revision of a turn that a watch has not been told about yet.
UNSEEN = -1
#: Python peers may have thousands of turns, so a sweep looks at only this many of those.
_SWEEP = 200


class TurnNews(NamedTuple):
    """A turn as it is now, and the envelope of its result if it has one."""

    record: TurnRecord
    result: Json | None


@define(kw_only=True)
class PassInput:
    """What a follower gathers for its next pass."""

    #: Whether the pass may have a step to take, and whether more than a timer has caused it.
    writes: bool = False
    has_event: bool = False
    pages: list[Page] = Factory(list)
    #: The verdicts that were due before the follower last caught up with the broker.
    cleared: dict[str, object] = Factory(dict)
    #: The turns to report unless they still have the revision given. No turn has ``UNSEEN``.
    to_check: dict[str, int] = Factory(dict)
    to_resume: list[str] = Factory(list)
    to_pause: list[str] = Factory(list)

    # The rest is filled in as the pass begins.
    view: MeshView = field(init=False)
    #: Whether the follower moves turns on, and does not only record their replies.
    may_send: bool = False
    dms: Sequence[Dm] = ()
    #: For each message that it has sent: its sequence, or why the broker will never take it.
    receipts: Sequence[tuple[TurnMessage, int | str]] = ()
    #: The turns whose messages it is still sending.
    in_flight: frozenset[str] = frozenset()
    #: Where the sweep of Python peers' turns goes on, if one is due.
    sweep_after: int | None = None
    #: The sources to read, apart from those of open turns.
    sources: frozenset[str] = frozenset()
    #: The revision up to which it has had the changes, and which turns' changes it wants.
    revision: int | None = None
    is_watched: Callable[[str], bool] = field(init=False)
    #: For each turn that is waited for: the seconds for which it stays wanted.
    to_keep: dict[str, float] = Factory(dict)


@define(kw_only=True)
class PassResult:
    """What a pass has committed, and what the follower must do about it."""

    revision: int | None
    matches: list[ReplyMatch] = Factory(list)
    #: None if the pass has only read.
    changes: TurnChanges | None = None
    #: The verdicts that wait for a catch-up, each with the facts that it rests on.
    due: dict[str, object] = Factory(dict)
    sweep_after: int = 0
    has_waiting: bool = False
    open_sources: set[str] = Factory(set)
    agents_asked: frozenset[str] = frozenset()
    cursors: dict[str, int] = Factory(dict)
    #: For each watched turn that has changed: how it is now, or None if it has been deleted.
    news: dict[str, TurnNews | None] = Factory(dict)


def run(store: Store, given: PassInput) -> PassResult | None:
    """Returns None if nothing has happened since the last pass."""
    if not store.exists():
        matches = [replies.match_without_turn(given.view, dm, None) for dm in given.dms]
        return PassResult(revision=None, matches=matches, news=dict.fromkeys(given.to_check))
    if given.writes:
        return commit(store, partial(_take_steps, given=given))[0]
    return store.read(partial(_read_changes, given=given))


def rename_inbox(store: Store, old: str | None, new: str | None) -> None:
    """Note that the replies which were to reach one inbox now reach another."""

    def rename(tx: Transaction) -> None:
        for turn in turns.with_peers(tx):
            if turn.inbox == old:
                turn.inbox, turn.stranded_since = new, None
                turns.save(tx, turn)

    if store.exists():
        store.write(rename)


def _read_changes(tx: Transaction, given: PassInput) -> PassResult | None:
    changed = turns.changed_since(tx, given.revision)
    if not (changed or given.has_event or given.to_check):
        return None
    result = PassResult(revision=None, has_waiting=bool(turns.waiting_lanes(tx)))
    _report(tx, given, changed, result)
    return result


def _take_steps(changes: TurnChanges, given: PassInput) -> PassResult:
    tx = changes.tx
    view = given.view
    result = PassResult(revision=None, changes=changes)
    for message, outcome in given.receipts:
        _note_receipt(changes, view, message, outcome)
    result.matches = [_match(changes, view, dm) for dm in given.dms]
    for page in given.pages:
        _match_page(changes, view, page)
    turns.keep_wanted(tx, given.to_keep)
    for turn in turns.get_many(tx, given.to_resume):
        changes.resume(turn)
    for turn_id in given.to_pause:
        # Pausing a turn can change the next in its conversation, so each is read just in time.
        if wanted := turns.get(tx, turn_id):
            changes.pause(wanted)
    _judge_all(changes, given, result)
    result.has_waiting = Planner(changes, view).plan() if given.may_send else True
    _report(tx, given, turns.changed_since(tx, given.revision), result)
    if view.inbox is None:
        for source in result.open_sources - result.cursors.keys():  # Format 1 had no cursors.
            oldest = turns.oldest_open_in(tx, source)
            result.cursors[source] = (oldest and oldest.after_seq) or 0
            turns.set_cursor(tx, source, result.cursors[source])
    return result


def _report(tx: Transaction, given: PassInput, changed: dict[str, int], result: PassResult) -> None:
    """Add to a result where replies are to be read, and the news of the watched turns."""
    result.open_sources = turns.open_sources(tx)
    if given.view.inbox is None:
        result.cursors = turns.cursors(tx, result.open_sources | given.sources)
    result.revision = max(changed.values(), default=given.revision or 0)
    stored = turns.revisions_of(tx, (key for key, at in given.to_check.items() if at != UNSEEN))
    turn_ids = {key for key, known in given.to_check.items() if stored.get(key) != known}
    turn_ids.update(filter(given.is_watched, changed))
    found = {turn.id: news_of(tx, turn) for turn in turns.get_many(tx, turn_ids)}
    result.news = dict.fromkeys(turn_ids) | found


def _note_receipt(
    changes: TurnChanges, view: MeshView, message: TurnMessage, outcome: int | str
) -> None:
    turn = turns.get(changes.tx, message.turn_id)
    if turn is None:
        return
    if isinstance(outcome, int):
        changes.confirm(turn, view, message, outcome)
    elif turn.phase == "sending" and message.id == messages.newest_message_id(turn):
        if turn.finished:
            changes.release(turn)
        else:
            changes.fail(turn, {"reason": f"not sent: {outcome}"}, may_retry=False)


def _match(changes: TurnChanges, view: MeshView, dm: Dm) -> ReplyMatch:
    """A DM that cannot be matched is a plain DM, so that it is neither lost nor tried for ever."""
    with changes.step(f"matching DM {dm.seq} from {quoted(dm.sender)} to a turn"):
        return replies.match(changes, view, dm)
    return ReplyMatch.NOT_A_REPLY


def _match_page(changes: TurnChanges, view: MeshView, page: Page) -> None:
    if turns.cursor_of(changes.tx, page.source) != page.cursor:
        return  # A sibling has matched it, and the follower reads on from the new cursor.
    cursor = page.next_cursor
    for dm in page.dms:
        if _match(changes, view, dm) is ReplyMatch.TRY_LATER:
            cursor = dm.seq - 1
            break
    turns.set_cursor(changes.tx, page.source, cursor)


def _judge_all(changes: TurnChanges, given: PassInput, result: PassResult) -> None:
    tx = changes.tx
    judged = turns.with_agents(tx)
    result.agents_asked = frozenset(str(turn.peer) for turn in judged)
    judged += turns.get_many(tx, given.cleared)
    if given.sweep_after is not None:
        page = turns.with_others(tx, "open", given.sweep_after, _SWEEP)
        result.sweep_after = page[-1].number if len(page) == _SWEEP else 0
        judged += page + turns.with_others(tx, "sending", 0, _SWEEP)
    for turn in {turn.id: turn for turn in judged if turn.is_with_peer}.values():
        with changes.step(f"moving turn {turn.id} on"):
            _judge(changes, given, turn, result)


def _judge(changes: TurnChanges, given: PassInput, turn: TurnRecord, result: PassResult) -> None:
    view = given.view
    now = changes.tx.now
    verdicts.observe(changes, view, turn)
    verdict = verdicts.judge(turn, view, now)
    if verdict is None or not given.may_send or turn.id in given.in_flight:
        return
    facts = verdict, turn.revision, view.peers.rows.get(turn.peer or "", {}).get("statusSince")
    if verdicts.needs_catch_up(verdict, turn, now) and given.cleared.get(turn.id) != facts:
        result.due[turn.id] = facts
    else:
        verdicts.carry_out(changes, view, turn, verdict)


def news_of(tx: Transaction, turn: TurnRecord) -> TurnNews:
    return TurnNews(turn, turns.result_of(tx, turn))
