"""The queries on the store's queues, which ``_rules/store_queue.py`` describes."""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial

from msgspec.structs import replace

from cotal_sync._rules.store_queue import (
    ENDED_TURNS,
    MAX_CLAIMED,
    QueuedMessage,
    QueueRequest,
    QueueResponse,
)
from cotal_sync._store import failed
from cotal_sync._store.store import Store, Transaction
from cotal_sync._store.turn_record import TurnRecord
from cotal_sync._wire import jsontext
from cotal_sync._wire.names import quoted

#: Seconds without a change after which a private inbox's queue is taken to have no owner.
_ABANDONED_AFTER = 30 * 86400
_MAX_CLAIMED_BYTES = 16 * 1024 * 1024
_IN_QUEUE = "FROM cotal_queue WHERE scope = ? AND queue = ?"
_NEW = f"{_IN_QUEUE} AND failures = 0 AND available_at <= ? ORDER BY stored_ns, seq"
_RETRIES = f"{_IN_QUEUE} AND failures > 0"
#: A condition on ``cotal_conversations``: ``on_turn`` has handled all of the conversation's turns.
ALL_TURNS_HANDLED = f"""NOT EXISTS (
    SELECT 1 FROM cotal_turns t WHERE t.context_id = cotal_conversations.context_id AND (
        EXISTS (SELECT 1 FROM cotal_queue q
                WHERE q.scope = t.scope AND q.queue = '{ENDED_TURNS}' AND q.seq = t.number)
        OR EXISTS (SELECT 1 FROM cotal_failed f
                   WHERE f.scope = t.scope AND f.key = '{failed.turn_key("")}' || t.id)))"""
_SIZES = "SELECT number, length(envelope)"


def exchange(store: Store, request: QueueRequest, deadline: float | None = None) -> QueueResponse:
    """Make the request's changes, and claim rows for it. A poll that finds nothing only reads.

    If a commit's confirmation is lost, the transaction runs again. The rows that the first run
    claimed are then only delayed: they can be claimed again once that claim expires.
    """

    def poll(tx: Transaction) -> QueueResponse | None:
        is_recorded = all(has_reader(tx, name) for name in request.readers)
        must_write = request.inherit or not is_recorded or _claimable(tx, request)
        return None if must_write else _state(tx, request)

    if not (request.put or request.remove or request.postpone):
        if not store.exists():
            return QueueResponse()
        if state := store.read(poll, deadline):
            return state
    return store.write(partial(_exchange, request=request), deadline)


def add_reader(tx: Transaction, queue: str) -> None:
    """Record that a process reads this queue."""
    tx.execute("INSERT INTO cotal_readers VALUES (?, ?) ON CONFLICT DO NOTHING", [tx.scope, queue])


def queue_ended_turn(tx: Transaction, turn: TurnRecord, conversation_id: str) -> None:
    """Queue a turn for ``on_turn``, in the transaction that ends the turn."""
    # The row is an empty message, so that the code for messages can order, retry and list it.
    context = f"conversation {quoted(conversation_id)}"
    envelope = {"id": turn.id, "from": {"id": "", "name": ""}, "contextId": context, "parts": []}
    row = QueuedMessage(turn.number, int(tx.now * 1e9), jsontext.dump(envelope))
    _put(tx, ENDED_TURNS, [(row, 0)])


def forget_turns(tx: Transaction, turn_ids: Iterable[str]) -> None:
    """Take turns out of the queue and the failed list. Call this before deleting the turns."""
    turn_ids = list(turn_ids)
    tx.execute_many(
        f"DELETE {_IN_QUEUE} AND seq = (SELECT number FROM cotal_turns WHERE scope = ? AND id = ?)",
        [(tx.scope, ENDED_TURNS, tx.scope, turn_id) for turn_id in turn_ids],
    )
    failed.remove(tx, *map(failed.turn_key, turn_ids))


def _exchange(tx: Transaction, request: QueueRequest) -> QueueResponse:
    queue = request.queue
    for name in request.readers:
        add_reader(tx, name)
    if request.put and queue.startswith("dm_"):
        _delete_abandoned(tx, queue)
    _put(tx, queue, request.put)
    inherited = 0
    if other := request.inherit:
        inherited = tx.execute(f"SELECT count(*) {_IN_QUEUE}", [tx.scope, other])[0][0]
        update = "UPDATE cotal_queue SET queue = ? WHERE scope = ? AND queue = ?"
        tx.execute(update, [queue, tx.scope, other])
    tx.execute_many("DELETE FROM cotal_queue WHERE number = ?", [(n,) for n in request.remove])
    tx.execute_many(
        "UPDATE cotal_queue SET available_at = ?, failures = ?, details = ? WHERE number = ?",
        [(tx.now + due, row.failures, row.details, row.number) for row, due in request.postpone],
    )
    claimed = _claim(tx, _claimable(tx, request), request.claim_for)
    return replace(_state(tx, request), claimed=claimed, inherited=inherited)


def _put(tx: Transaction, queue: str, rows: Iterable[tuple[QueuedMessage, float]]) -> None:
    tx.execute_many(
        "INSERT INTO cotal_queue (scope, queue, seq, stored_ns, envelope, deliveries, failures, "
        "details, asker, available_at) VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?) "
        "ON CONFLICT DO NOTHING",
        [
            (
                *(tx.scope, queue, row.seq, row.stored_ns, row.envelope, row.deliveries),
                *(row.failures, row.details, row.asker, tx.now + delay),
            )
            for row, delay in rows
        ],
    )


def _delete_abandoned(tx: Transaction, own: str) -> None:
    """Before a private inbox's first row, delete the queues that earlier runs' inboxes left."""
    if tx.execute(f"SELECT 1 {_IN_QUEUE} LIMIT 1", [tx.scope, own]):
        return
    tx.execute(
        "DELETE FROM cotal_queue WHERE scope = ? AND queue IN (SELECT queue FROM cotal_queue "
        "WHERE scope = ? AND substr(queue, 1, 3) = 'dm_' GROUP BY queue "
        "HAVING max(available_at) < ?)",
        [tx.scope, tx.scope, tx.now - _ABANDONED_AFTER],
    )


def _claimable(tx: Transaction, request: QueueRequest) -> list[int]:
    """The rows that the request has room for: answers, then new messages, then retries."""
    queue = [tx.scope, request.queue]
    rows = []
    if request.asker:
        rows += tx.execute(f"{_SIZES} {_IN_QUEUE} AND asker = ? LIMIT 256", [*queue, request.asker])
    if request.room > 0:
        limit = min(MAX_CLAIMED, request.room)
        rows += tx.execute(f"{_SIZES} {_NEW} LIMIT ?", [*queue, tx.now, limit])
    if request.room_for_retries > 0:
        query = f"{_SIZES} {_RETRIES} AND available_at <= ? ORDER BY available_at LIMIT ?"
        due_by = float("inf") if request.early else tx.now
        rows += tx.execute(query, [*queue, due_by, min(MAX_CLAIMED, request.room_for_retries)])
    numbers = []
    size = 0
    for number, length in rows:
        numbers.append(number)
        size += length
        if size > _MAX_CLAIMED_BYTES:
            break
    return numbers


def _claim(tx: Transaction, numbers: list[int], seconds: float) -> list[QueuedMessage]:
    if not numbers:
        return []
    chosen = f"WHERE number IN ({', '.join('?' for _ in numbers)})"
    tx.execute(
        "UPDATE cotal_queue SET available_at = ?, asker = NULL, deliveries = deliveries + 1 "
        + chosen,
        [tx.now + seconds, *numbers],
    )
    rows = tx.execute(
        "SELECT seq, stored_ns, envelope, deliveries, failures, details, number "
        f"FROM cotal_queue {chosen} ORDER BY stored_ns, seq",
        numbers,
    )
    return [
        QueuedMessage(seq, ns, bytes(envelope), count, failures, bytes(details or b""), number=n)
        for seq, ns, envelope, count, failures, details, n in rows
    ]


def _state(tx: Transaction, request: QueueRequest) -> QueueResponse:
    queue = [tx.scope, request.queue]
    [(next_retry,)] = tx.execute(f"SELECT min(available_at) {_RETRIES}", queue)
    return QueueResponse(
        more=bool(tx.execute(f"SELECT 1 {_NEW} LIMIT 1", [*queue, tx.now])),
        next_retry=None if next_retry is None else max(0.0, next_retry - tx.now),
        has_reader=request.look_up is not None and has_reader(tx, request.look_up),
        scope=tx.scope,
    )


def has_reader(tx: Transaction, queue: str) -> bool:
    query = "SELECT 1 FROM cotal_readers WHERE scope = ? AND queue = ?"
    return bool(tx.execute(query, [tx.scope, queue]))
