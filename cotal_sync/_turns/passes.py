"""One pass of a follower: a transaction that takes in what has happened, and moves turns on.

All of an identity's processes share one write lock. So a pass with no step to take only reads what
the other processes have written.
"""

from __future__ import annotations

from collections.abc import Callable, Container
from functools import partial

from msgspec import Struct, field
from msgspec.structs import replace

from cotal_sync._engine import Dm, Page
from cotal_sync._rules.inbox import ReplyMatch
from cotal_sync._store import turns
from cotal_sync._store.store import Store, Transaction
from cotal_sync._store.turn_record import TurnRecord
from cotal_sync._turns import replies, verdicts
from cotal_sync._turns.queue import Planner
from cotal_sync._turns.states import MeshView, TurnChanges, commit
from cotal_sync._wire.jsontext import Json
from cotal_sync._wire.names import quoted

#: How many turns with Python peers one pass judges, in a *sweep*. There may be thousands of them.
_SWEEP = 50


class TurnNews(Struct, frozen=True):
    """A turn as it is now, and the envelope of its result if it has one."""

    record: TurnRecord
    result: Json | None


class PassResult(Struct):
    """What the passes have found, and what the follower must do about the newest."""

    #: The revision up to which the changes have been reported.
    revision: int | None = None
    has_waiting: bool = False
    open_sources: set[str] = field(default_factory=set)
    cursors: dict[str, int] = field(default_factory=dict)
    #: For each watched turn that has changed: how it is now, or None if it has been deleted.
    news: dict[str, TurnNews | None] = field(default_factory=dict)
    matches: list[ReplyMatch] = field(default_factory=list)
    #: None if the pass has only read.
    changes: TurnChanges | None = None
    #: The verdicts that wait for a catch-up, each with the facts that it rests on.
    due: dict[str, object] = field(default_factory=dict)
    agents_asked: frozenset[str] = frozenset()
    #: The number of the turn after which the next sweep goes on.
    sweep_after: int = 0


class PassInput(Struct, kw_only=True):
    """What a follower has gathered for one pass."""

    view: MeshView
    last: PassResult
    #: Whether the follower moves turns on, and does not only record their replies.
    may_send: bool
    dms: list[Dm]
    pages: list[Page]
    #: The verdicts that were due before the follower last caught up with the broker.
    cleared: dict[str, object]
    #: The turns whose messages the follower is still sending.
    in_flight: Container[str]
    #: The turns to report if they have changed, and those to report in any case.
    watched: Container[str]
    to_report: set[str]
    #: The sources to read, apart from those of open turns.
    sources: set[str]
    #: Whether the pass may have a step to take, and whether it judges Python peers' turns too.
    writes: bool = False
    sweeps: bool = False
    #: The receipts, pauses and resumptions to commit, in order.
    steps: list[Callable[[TurnChanges], None]] = field(default_factory=list)
    #: Every few seconds: the revision at which each watched turn was last seen. Only this finds a
    #: deletion, or a change whose revision is too low because the store's clock has gone back.
    to_check: dict[str, int] = field(default_factory=dict)
    #: In the same passes: the seconds from now to each awaited turn's new ``wanted_until``.
    to_keep: dict[str, float] = field(default_factory=dict)


def run(store: Store, given: PassInput) -> PassResult:
    if not store.exists():
        matches = [replies.match_without_turn(given.view, dm, None) for dm in given.dms]
        return PassResult(matches=matches, news=dict.fromkeys([*given.to_report, *given.to_check]))
    if given.writes:
        return commit(store, given.view, partial(_take_steps, given=given))[0]

    def read(tx: Transaction) -> PassResult:
        has_waiting = bool(turns.waiting_lanes(tx))
        result = replace(given.last, has_waiting=has_waiting, matches=[], changes=None)
        return _report(tx, given, result)

    return store.read(read)


def _take_steps(changes: TurnChanges, given: PassInput) -> PassResult:
    tx = changes.tx
    result = PassResult(changes=changes, sweep_after=given.last.sweep_after)
    turns.keep_wanted(tx, given.to_keep)
    for step in given.steps:
        with changes.step("noting a receipt or a pause"):
            step(changes)
    result.matches = [_match(changes, dm) for dm in given.dms]
    for page in given.pages:
        _match_page(changes, page)
    _judge_all(changes, given, result)
    result.has_waiting = Planner(changes).plan() if given.may_send else True
    _report(tx, given, result)
    if given.view.inbox is None and result.open_sources - result.cursors.keys():
        for turn in turns.with_peers(tx):  # Format 1 had no cursors.
            cursor = result.cursors.setdefault(turn.source, turn.after_seq or 0)
            turns.set_cursor(tx, turn.source, cursor)
    return result


def _report(tx: Transaction, given: PassInput, result: PassResult) -> PassResult:
    """Add to a result where replies are to be read, and the news of the watched turns."""
    result.open_sources = turns.open_sources(tx)
    if given.view.inbox is None:
        result.cursors = turns.cursors(tx, result.open_sources | given.sources)
    changed = turns.changed_since(tx, given.last.revision)
    result.revision = max(changed.values(), default=given.last.revision or 0)
    turn_ids = given.to_report | {turn_id for turn_id in changed if turn_id in given.watched}
    stored = turns.revisions_of(tx, given.to_check)
    turn_ids |= {turn_id for turn_id, seen in given.to_check.items() if stored.get(turn_id) != seen}
    found = {turn.id: news_of(tx, turn) for turn in turns.get_many(tx, turn_ids)}
    result.news = dict.fromkeys(turn_ids) | found
    return result


def _match(changes: TurnChanges, dm: Dm) -> ReplyMatch:
    """If matching raises, the DM counts as no reply, so it is neither lost nor tried for ever."""
    with changes.step(f"matching DM {dm.seq} from {quoted(dm.sender)} to a turn"):
        return replies.match(changes, dm)
    return ReplyMatch.NOT_A_REPLY


def _match_page(changes: TurnChanges, page: Page) -> None:
    if turns.cursor_of(changes.tx, page.source) != page.cursor:
        return  # A sibling has matched it, and the follower reads on from the new cursor.
    cursor = page.next_cursor
    for dm in page.dms:
        if _match(changes, dm) is ReplyMatch.TRY_LATER:
            cursor = dm.seq - 1
            break
    turns.set_cursor(changes.tx, page.source, cursor)


def _judge_all(changes: TurnChanges, given: PassInput, result: PassResult) -> None:
    tx = changes.tx
    judged = turns.with_agents(tx)
    result.agents_asked = frozenset(str(turn.peer) for turn in judged)
    judged += turns.get_many(tx, given.cleared)
    if given.sweeps:
        page = turns.with_others(tx, "open", result.sweep_after, _SWEEP)
        result.sweep_after = page[-1].number if len(page) == _SWEEP else 0
        judged += page + turns.with_others(tx, "sending", 0, _SWEEP)
    for turn in {turn.id: turn for turn in judged if turn.is_with_peer}.values():
        with changes.step(f"moving turn {turn.id} on"):
            verdicts.observe(changes, turn)
            may_act = given.may_send and turn.id not in given.in_flight
            if may_act and (facts := verdicts.move_on(changes, turn, given.cleared.get(turn.id))):
                result.due[turn.id] = facts


def news_of(tx: Transaction, turn: TurnRecord) -> TurnNews:
    return TurnNews(turn, turns.result_of(tx, turn))
