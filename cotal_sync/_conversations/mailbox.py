"""The store's side of the inbox: it records replies, and keeps the DMs that nobody has read."""

from __future__ import annotations

import json
from collections.abc import Sequence
from time import monotonic
from typing import TypeGuard

from cotal_sync._engine import CLAIM, Adoption, Delivered, Exchange, Sorting, UnreadDm
from cotal_sync._rules import asking
from cotal_sync._rules.turn_replies import Dm, Unattributed, add_reply, attribute
from cotal_sync._rules.turns import TurnRecord
from cotal_sync._store import turns
from cotal_sync._store.store import Store, Transaction
from cotal_sync._wire import extensions, jsontext

# A process renews its list of held DMs every second.
_HELD_FOR = 3.0
#: Seconds without a change after which the inbox of a random address is taken to have no owner.
_ABANDONED_AFTER = 30 * 86400
_MAX_TAKEN_BYTES = 16 * 1024 * 1024
_READY = "FROM cotal_queue WHERE scope = ? AND queue = ? AND available_at <= ?"
_UNREAD = "SELECT seq, stored_ns, deliveries, number, length(envelope)"


class StoreMailbox:
    """The engine's ``Mailbox``. ``address`` is the one that the store's scope stands for."""

    def __init__(self, store: Store, address: str) -> None:
        self.store = store
        self._chat_tag = asking.principal_tag(address)
        self._listed_held = False
        self._has_put = False

    def record(self, dms: Sequence[tuple[Dm, Adoption | None]]) -> list[Sorting]:
        if not (self.store.exists() or any(adoption for _, adoption in dms)):
            return [self._unrecorded(dm, scope=None) for dm, _ in dms]
        with self.store.transaction() as tx:
            for _, adoption in dms:
                if adoption:
                    _adopt(tx, adoption)
            return self.record_in(tx, [dm for dm, _ in dms])

    def record_in(self, tx: Transaction, dms: Sequence[Dm]) -> list[Sorting]:
        """Attribute DMs to their turns. Doing so twice changes nothing."""
        return [self._record_one(tx, dm) for dm in dms]

    def _record_one(self, tx: Transaction, dm: Dm) -> Sorting:
        sender = dm.sender
        if turns.has_reply(tx, dm.seq, dm.envelope["id"], sender):
            return Sorting.RECORDED
        sent = _possible_turns(tx, dm)
        if self._unrecorded(dm, tx.scope) is Sorting.FOREIGN:
            _count_only_tied(tx, [turn for turn in sent if turn.peer == sender])
            return Sorting.FOREIGN
        turn = attribute(dm, sent)
        if isinstance(turn, Unattributed):
            return Sorting.TOO_EARLY if turn is Unattributed.TOO_EARLY else Sorting.NOT_A_REPLY
        is_new_holder = turn.peer is None or (turn.is_task and turn.peer != sender)
        was_to_agent = turn.to_agent
        add_reply(turn, dm)
        turns.add_reply(tx, turn.id, dm.seq, dm.envelope)
        turns.save(tx, turn)
        if is_new_holder and not extensions.find_part(dm.envelope, extensions.TASKS_ONLY):
            turns.pin(tx, turn.context_id, sender)
        if turn.to_agent and not was_to_agent:
            rivals = [other for other in sent if other.peer == sender]
            if len(rivals) > 1:
                _count_only_tied(tx, rivals)
        return Sorting.RECORDED

    def _unrecorded(self, dm: Dm, scope: str | None) -> Sorting:
        named = asking.chat_scope(dm.envelope, self._chat_tag)
        # Without a replyTo it may be a question that a sibling has put to this very identity.
        is_foreign = named not in (None, scope) and "replyTo" in dm.envelope
        return Sorting.FOREIGN if is_foreign else Sorting.NOT_A_REPLY

    def exchange(self, request: Exchange) -> Delivered:
        began = monotonic()
        if not (request.put or request.handled or request.handed_back or request.renewed):
            if not self.store.exists():
                return Delivered()
            with self.store.transaction(write=False) as tx:
                news = _read_news(tx, request, began)
                lists_held = bool(request.held and turns.open_peers(tx))
                if not (lists_held or self._listed_held or _claimable(tx, request)):
                    return news
        with self.store.transaction() as tx:
            _write_changes(tx, request)
            if request.put and not self._has_put:
                _delete_abandoned(tx)
            listed = self._list_held(tx, request)
            dms = _claim(tx, _claimable(tx, request))
            news = _read_news(tx, request, began)._replace(dms=dms)
        self._listed_held = listed
        self._has_put = self._has_put or bool(request.put)
        return news

    def _list_held(self, tx: Transaction, request: Exchange) -> bool:
        """Tell the siblings that wait for a turn which unacknowledged DMs are none of theirs."""
        if not (request.held or self._listed_held):
            return False
        tx.execute(
            "DELETE FROM cotal_held WHERE scope = ? AND (holder = ? OR expires_at < ?)",
            [tx.scope, request.asker, tx.now],
        )
        if not (request.held and turns.open_peers(tx)):
            return False
        # The store's clock is read first, so that a delay can only make a time too early.
        offset = tx.now - monotonic()
        held = [(seq, round(at + offset, 3)) for seq, at in request.held.items()]
        tx.execute(
            "INSERT INTO cotal_held VALUES (?, ?, ?, ?)",
            [tx.scope, request.asker, json.dumps(held), tx.now + _HELD_FOR],
        )
        return True


def _possible_turns(tx: Transaction, dm: Dm) -> list[TurnRecord]:
    """The turns that bear on which of them a DM belongs to."""
    reply_to = dm.envelope.get("replyTo")
    context_id = dm.envelope.get("contextId")
    found = []
    if _is_plain(reply_to):
        named = turns.get(tx, reply_to)
        if named and named.phase in ("sending", "open"):
            if not (named.to_agent or dm.from_agent) and named.peer == dm.sender:
                return [named]
            found.append(named)
    elif _is_plain(context_id):
        found += turns.sent_in(tx, [context_id])
    found += turns.sent_to(tx, [dm.sender])
    if dm.from_agent:
        found += turns.unanswered_tasks(tx)
    return list({turn.id: turn for turn in found}.values())


def _is_plain(value: object) -> TypeGuard[str]:
    """Whether a peer's value could be an id of ours. A database may refuse any other text."""
    return type(value) is str and value.isascii() and value.isprintable()


def _adopt(tx: Transaction, adoption: Adoption) -> None:
    question = adoption.question
    context_id = question["contextId"]
    role = question.get("toService")
    key = turns.ConversationKey(None, f"role {role}" if role else f"peer {question['to']}")
    turns.touch_conversation(tx, key, context_id)
    turn = TurnRecord(
        question["id"], context_id, question["from"], role, state="sent", phase="open"
    )
    turn.question_seq = adoption.question_seq
    turn.sent_at = tx.now
    turns.add(tx, turn, f'"parts":{jsontext.to_text(question["parts"])}')


def _count_only_tied(tx: Transaction, rivals: list[TurnRecord]) -> None:
    for turn in rivals:
        if turn.to_agent and not turn.tied_only:
            turn.tied_only = True
            turns.save(tx, turn)


def _write_changes(tx: Transaction, request: Exchange) -> None:
    tx.execute_many(
        "INSERT INTO cotal_queue "
        "(scope, queue, seq, stored_ns, deliveries, envelope, asker, available_at) "
        "VALUES (?, ?, ?, ?, ?, ?, ?, ?) ON CONFLICT DO NOTHING",
        [(tx.scope, request.inbox, *dm[:5], tx.now + dm.reserved_for) for dm in request.put],
    )
    tx.execute_many("DELETE FROM cotal_queue WHERE number = ?", [(n,) for n in request.handled])
    postponed = [*request.handed_back, *((number, CLAIM) for number in request.renewed)]
    tx.execute_many(
        "UPDATE cotal_queue SET available_at = ? WHERE number = ?",
        [(tx.now + delay, number) for number, delay in postponed],
    )


def _delete_abandoned(tx: Transaction) -> None:
    """Delete the unread DMs of earlier runs with random addresses, which nobody can receive."""
    tx.execute(
        "DELETE FROM cotal_queue WHERE scope = ? AND queue IN (SELECT queue FROM cotal_queue "
        "WHERE scope = ? AND queue LIKE ? GROUP BY queue HAVING max(available_at) < ?)",
        [tx.scope, tx.scope, "dm%", tx.now - _ABANDONED_AFTER],
    )


def _claimable(tx: Transaction, request: Exchange) -> list[UnreadDm]:
    """The oldest DMs that there is room for, and the answers kept for us, without envelopes."""
    rows = []
    if request.asking:
        query = f"{_UNREAD} FROM cotal_queue WHERE scope = ? AND asker = ? LIMIT 256"
        rows += tx.execute(query, [tx.scope, request.asker])
    if request.room:
        query = f"{_UNREAD} {_READY} ORDER BY stored_ns, seq LIMIT {request.room}"
        rows += tx.execute(query, [tx.scope, request.inbox, tx.now])
    dms: dict[int, UnreadDm] = {}
    size = 0
    for seq, stored_ns, deliveries, number, length in rows:
        dms[number] = UnreadDm(seq, stored_ns, deliveries + 1, b"", number=number)
        size += length
        if size > _MAX_TAKEN_BYTES:
            break
    return list(dms.values())


def _claim(tx: Transaction, dms: list[UnreadDm]) -> list[UnreadDm]:
    if not dms:
        return []
    numbers = [dm.number for dm in dms]
    chosen = f"WHERE number IN ({', '.join('?' for _ in numbers)})"
    tx.execute(
        "UPDATE cotal_queue SET available_at = ?, asker = NULL, deliveries = deliveries + 1 "
        + chosen,
        [tx.now + CLAIM, *numbers],
    )
    rows = tx.execute(f"SELECT number, envelope FROM cotal_queue {chosen}", numbers)
    envelopes = {row[0]: bytes(row[1]) for row in rows}
    return [dm._replace(envelope=envelopes[dm.number]) for dm in dms]


def _read_news(tx: Transaction, request: Exchange, began: float) -> Delivered:
    """``began`` is a monotonic time from before the transaction."""
    # The order makes PostgreSQL use the index, and not read other inboxes' rows.
    query = f"SELECT 1 {_READY} ORDER BY stored_ns, seq LIMIT 1"
    more = tx.execute(query, [tx.scope, request.inbox, tx.now])
    lists = tx.execute(
        "SELECT seqs FROM cotal_held WHERE scope = ? AND holder <> ? AND expires_at > ?",
        [tx.scope, request.asker, tx.now],
    )
    # In order, so that of two reports on one DM the later counts.
    reports = sorted(report for row in lists for report in json.loads(row[0]))
    return Delivered(
        more=bool(more),
        peers_asked=frozenset(filter(None, turns.open_peers(tx))),
        held_elsewhere={seq: began + (at - tx.now) for seq, at in reports},
    )
