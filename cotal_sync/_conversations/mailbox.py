"""The store's side of the inbox: it records replies, and keeps the DMs that nobody has read."""

from __future__ import annotations

from time import monotonic

from cotal_sync._engine import CLAIM, Delivered, Exchange, UnreadDm
from cotal_sync._store.store import Store, Transaction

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
        self._listed_held = False
        self._has_put = False

    def exchange(self, request: Exchange) -> Delivered:
        began = monotonic()
        if not (request.put or request.handled or request.handed_back or request.renewed):
            if not self.store.exists():
                return Delivered()
            with self.store.transaction(write=False) as tx:
                news = _read_news(tx, request, began)
                if not (_claimable(tx, request)):
                    return news
        with self.store.transaction() as tx:
            _write_changes(tx, request)
            if request.put and not self._has_put:
                _delete_abandoned(tx)
            dms = _claim(tx, _claimable(tx, request))
            news = _read_news(tx, request, began)._replace(dms=dms)
        self._has_put = self._has_put or bool(request.put)
        return news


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
    return Delivered(more=bool(more))
