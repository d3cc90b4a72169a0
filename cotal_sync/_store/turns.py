"""The queries on conversations, turns and replies.

A database does not use an index for a column that is inside an expression. So ``scope || ''`` and
``number + 0`` keep it off an index that would read many more rows than the one that we intend.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import msgspec
from msgspec import Struct

from cotal_sync._store import queue
from cotal_sync._store.store import Transaction
from cotal_sync._store.turn_record import TurnRecord
from cotal_sync._wire import jsontext
from cotal_sync._wire.jsontext import Json

#: The members of a record that are read from columns. The others are JSON, in ``details``.
_COLUMNS = ("number", "revision", "wanted_until", "id", "context_id", "state", "phase")
#: The members that are copied to columns, because queries select by them.
_COPIED = ("state", "phase", "wanted_until", "mark", "lane", "source", "not_before", "changed_at")
_SELECT = f"SELECT {', '.join(_COLUMNS)}, details FROM cotal_turns WHERE"
#: The highest revision plus one, or the store's clock in microseconds if that is more. Without the
#: clock, deleting the newest turn would let its revision be used again, and hide that change.
_NEXT_REVISION = (
    "(SELECT max(revision) FROM (SELECT max(revision) + 1 AS revision FROM cotal_turns "
    "WHERE scope = ? UNION ALL SELECT CAST(? AS BIGINT)) AS candidates)"
)
_UNFINISHED = "state IN ('queued', 'sent')"
_WITH_PEER = "scope = ? AND phase IN ('sending', 'open')"
_IDS_AT_ONCE = 500
_EXPIRED_AT_ONCE = 16
#: Seconds without a change after which even an unfinished conversation may expire.
_ABANDONED_AFTER = 30 * 86400
_NO_LIMIT = 2**62


class ConversationKey(Struct, frozen=True):
    """What identifies a conversation in its scope. Without a ``name``, only the context does."""

    name: str | None
    #: ``peer <name or id>`` or ``role <role>``.
    target: str


class Backlog(Struct, frozen=True):
    """The unfinished turns of one lane and phase."""

    lane: str
    phase: str
    turns: int
    #: How many have not changed for long. An ask's turn is never overdue, since it has a timeout.
    overdue: int
    #: The most seconds since one of them changed.
    longest_wait: float


def _among(tx: Transaction, sql: str, parameters: list[Any], values: Iterable[str]) -> list[Any]:
    """Run a statement that ends with ``IN``, for any number of values."""
    values = list(values)
    rows = []
    for start in range(0, len(values), _IDS_AT_ONCE):
        batch = values[start : start + _IDS_AT_ONCE]
        rows += tx.execute(f"{sql} ({', '.join('?' for _ in batch)})", [*parameters, *batch])
    return rows


def _encode(text: str) -> bytes:
    return text.encode("utf-8", "surrogatepass")


def _decode(data: bytes) -> str:
    return bytes(data).decode("utf-8", "surrogatepass")


# Conversations.


def find_conversation(tx: Transaction, key: ConversationKey, known: str | None) -> str | None:
    """A conversation's context id. An unnamed one cannot be looked up, so it gets ``known``."""
    if key.name is None:
        return known
    rows = tx.execute(
        "SELECT context_id FROM cotal_conversations WHERE scope = ? AND name = ? AND target = ?",
        [tx.scope, _encode(key.name), _encode(key.target)],
    )
    return str(rows[0][0]) if rows else None


def key_of(tx: Transaction, context_id: str) -> ConversationKey:
    query = "SELECT name, target FROM cotal_conversations WHERE context_id = ?"
    return _key(*tx.execute(query, [context_id])[0])


def _key(name: bytes | None, target: bytes) -> ConversationKey:
    return ConversationKey(None if name is None else _decode(name), _decode(target))


def conversations(
    tx: Transaction, state: str | None, limit: int | None, name: str | None = None
) -> list[tuple[ConversationKey, str]]:
    """Conversations and their context ids, the most recently used first.

    A conversation has the states of its unfinished turns, or else that of its last turn.
    """
    where = "c.scope = ?"
    parameters: list[Any] = [tx.scope]
    if name is not None:
        where += " AND c.name = ?"
        parameters.append(_encode(name))
    if state is not None:
        later = "SELECT 1 FROM cotal_turns WHERE context_id = t.context_id AND number > t.number"
        where += (
            " AND c.context_id IN (SELECT t.context_id FROM cotal_turns t WHERE t.scope = ? "
            f"AND t.state = ? AND (t.{_UNFINISHED} OR NOT EXISTS ({later})))"
        )
        parameters += [tx.scope, state]
    rows = tx.execute(
        f"SELECT c.name, c.target, c.context_id FROM cotal_conversations c WHERE {where} "
        "ORDER BY c.updated_at DESC LIMIT ?",
        [*parameters, limit or _NO_LIMIT],
    )
    return [(_key(name, target), context_id) for name, target, context_id in rows]


def begin_conversation(tx: Transaction, key: ConversationKey, context_id: str, ttl: float) -> None:
    """Add a conversation, or note that it has a new turn."""
    name = None if key.name is None else _encode(key.name)
    expires_at = tx.now + max(ttl, _ABANDONED_AFTER)
    tx.execute(
        "INSERT INTO cotal_conversations (context_id, scope, name, target, updated_at, "
        "unfinished, ttl, expires_at) VALUES (?, ?, ?, ?, ?, 1, ?, ?) ON CONFLICT (context_id) "
        "DO UPDATE SET updated_at = excluded.updated_at, unfinished = 1, ttl = excluded.ttl, "
        "expires_at = excluded.expires_at",
        [context_id, tx.scope, name, _encode(key.target), tx.now, ttl, expires_at],
    )


def finish_conversation(tx: Transaction, context_id: str) -> None:
    """Note that a conversation has no turn left to finish, so that its ``ttl`` runs from now."""
    tx.execute(
        "UPDATE cotal_conversations SET updated_at = ?, unfinished = 0, expires_at = ttl + ? "
        "WHERE context_id = ?",
        [tx.now, tx.now, context_id],
    )


def pin(tx: Transaction, context_id: str, peer: str | None) -> None:
    """Note the holder that a conversation with a role stays with."""
    tx.execute("UPDATE cotal_conversations SET peer = ? WHERE context_id = ?", [peer, context_id])


def pinned_peer(tx: Transaction, context_id: str) -> str | None:
    query = "SELECT peer FROM cotal_conversations WHERE context_id = ?"
    peer: str | None = tx.execute(query, [context_id])[0][0]
    return peer


def delete_conversation(tx: Transaction, context_id: str) -> bool:
    """Delete a conversation with its turns and replies. Returns whether it had any turn."""
    rows = tx.execute("SELECT id FROM cotal_turns WHERE context_id = ?", [context_id])
    delete(tx, [row[0] for row in rows])
    tx.execute("DELETE FROM cotal_conversations WHERE context_id = ?", [context_id])
    return bool(rows)


def expire(tx: Transaction, ttl: float) -> None:
    """Delete a few expired conversations: this scope's by ``ttl``, and others' by their own ttl."""
    select = f"SELECT context_id FROM cotal_conversations WHERE {queue.ALL_TURNS_HANDLED} AND"
    limit = f"LIMIT {_EXPIRED_AT_ONCE}"
    ours = f"{select} scope = ? AND unfinished = ? AND updated_at < ? ORDER BY updated_at {limit}"
    anybodys = f"{select} expires_at < ? ORDER BY expires_at {limit}"
    due = tx.execute(
        f"SELECT *, 1 FROM ({ours}) AS finished UNION ALL SELECT *, 1 FROM ({ours}) AS abandoned "
        f"UNION ALL SELECT *, 0 FROM ({anybodys}) AS expired",
        [tx.scope, 0, tx.now - ttl, tx.scope, 1, tx.now - max(ttl, _ABANDONED_AFTER), tx.now],
    )
    for context_id, is_ours in due:
        if not is_ours:
            # We hold only our own scope's lock, so the owner may be adding a turn just now. Lock
            # the conversation's row by writing it, and then check again that it is due.
            lock = "UPDATE cotal_conversations SET ttl = ttl WHERE context_id = ?"
            tx.execute(lock, [context_id])
            if not tx.execute(f"{select} context_id = ? AND expires_at < ?", [context_id, tx.now]):
                continue
        delete_conversation(tx, context_id)


# Turns.


def add(tx: Transaction, turn: TurnRecord, content: str) -> None:
    """Insert a turn and its question. The turn's own ``content`` column is left from format 1."""
    turn.created_at = turn.changed_at = tx.now
    values = [tx.scope, turn.id, turn.context_id, b"", *_values(turn)]
    tx.execute(
        f"INSERT INTO cotal_turns (scope, id, context_id, content, {', '.join(_COPIED)}, "
        f"to_agent, details, revision) VALUES ({', '.join('?' for _ in values)}, {_NEXT_REVISION})",
        [*values, tx.scope, int(tx.now * 1e6)],
    )
    tx.execute("INSERT INTO cotal_questions VALUES (?, ?)", [turn.id, jsontext.to_bytes(content)])


def save(tx: Transaction, turn: TurnRecord) -> None:
    turn.changed_at = tx.now
    changes = ", ".join(f"{name} = ?" for name in (*_COPIED, "to_agent", "details"))
    tx.execute(
        f"UPDATE cotal_turns SET {changes}, revision = {_NEXT_REVISION} WHERE id = ?",
        [*_values(turn), tx.scope, int(tx.now * 1e6), turn.id],
    )


def _values(turn: TurnRecord) -> list[Any]:
    members = msgspec.structs.asdict(turn)
    columns = [members.pop(name) for name in _COLUMNS]
    details = jsontext.dump(members)
    # A peer chose some of the members. A row that cannot be read would fail every later pass, so
    # fail this one step instead.
    _record(*columns, details)
    return [*(getattr(turn, name) for name in _COPIED), int(turn.to_agent), details]


def _record(*row: Any) -> TurnRecord:
    """The record in a row of ``_SELECT``. Unknown keys, as a later release may add, are ignored."""
    members = jsontext.load_object(bytes(row[-1])) | dict(zip(_COLUMNS, row, strict=False))
    return msgspec.convert(members, TurnRecord)


def delete(tx: Transaction, turn_ids: list[str]) -> None:
    queue.forget_turns(tx, turn_ids)
    for table in ("cotal_questions", "cotal_replies", "cotal_batch_tasks"):
        _among(tx, f"DELETE FROM {table} WHERE turn_id IN", [], turn_ids)
    _among(tx, "DELETE FROM cotal_turns WHERE id IN", [], turn_ids)


def _select(tx: Transaction, where: str, parameters: Sequence[Any]) -> list[TurnRecord]:
    return [_record(*row) for row in tx.execute(f"{_SELECT} {where}", parameters)]


def _first(tx: Transaction, where: str, wanted_id: str, *others: str) -> TurnRecord | None:
    # An id may come from a peer. Ours are printable ASCII, and a database may refuse other text.
    if not (wanted_id.isascii() and wanted_id.isprintable()):
        return None
    return next(iter(_select(tx, f"{where} LIMIT 1", [wanted_id, *others])), None)


def get(tx: Transaction, turn_id: str) -> TurnRecord | None:
    return _first(tx, "id = ? AND scope || '' = ?", turn_id, tx.scope)


def get_many(tx: Transaction, turn_ids: Iterable[str]) -> list[TurnRecord]:
    rows = _among(tx, f"{_SELECT} scope || '' = ? AND id IN", [tx.scope], turn_ids)
    return [_record(*row) for row in rows]


def with_mark(tx: Transaction, code: str) -> list[TurnRecord]:
    return _select(tx, "mark = ? AND scope || '' = ? ORDER BY number DESC", [code, tx.scope])


def of_conversation(
    tx: Transaction, context_id: str, last: int | None, up_to: int | None
) -> list[TurnRecord]:
    """A conversation's ``last`` turns whose number is at most ``up_to``, oldest first."""
    where = "context_id = ? AND number <= ? ORDER BY context_id DESC, number DESC LIMIT ?"
    return _select(tx, where, [context_id, up_to or _NO_LIMIT, last or _NO_LIMIT])[::-1]


def first_in(tx: Transaction, context_id: str, phase: str) -> TurnRecord | None:
    where = "context_id = ? AND phase = ? AND scope || '' = ? ORDER BY context_id, phase, number"
    return _first(tx, where, context_id, phase, tx.scope)


def is_conversation_busy(tx: Transaction, context_id: str) -> bool:
    """Whether one of the conversation's turns is under way, so that the next must wait."""
    under_way = "phase IN ('waiting', 'sending', 'open') AND state || '' IN ('queued', 'sent')"
    query = f"SELECT 1 FROM cotal_turns WHERE context_id = ? AND {under_way}"
    return bool(tx.execute(query, [context_id]))


def content_of(tx: Transaction, turn_id: str) -> str:
    """The members of the question's envelope that its sender chose, as JSON text."""
    rows = tx.execute("SELECT content FROM cotal_questions WHERE turn_id = ?", [turn_id])
    return bytes(rows[0][0]).decode()


# What a follower looks at. Each query costs the same however long the queue is.


def changed_since(tx: Transaction, revision: int | None) -> dict[str, int]:
    """The ids and revisions of the turns past a revision. With None, only the newest."""
    query = "SELECT id, revision FROM cotal_turns WHERE scope = ? AND revision > ?"
    if revision is None:
        query += " ORDER BY scope DESC, revision DESC LIMIT 1"
    return dict(tx.execute(query, [tx.scope, revision or 0]))


def revisions_of(tx: Transaction, turn_ids: Iterable[str]) -> dict[str, int]:
    return dict(_among(tx, "SELECT id, revision FROM cotal_turns WHERE id IN", [], turn_ids))


def keep_wanted(tx: Transaction, seconds_by_id: Mapping[str, float]) -> None:
    """Extend ``wanted_until`` by the given seconds from now, for the turns that have one.

    A ``wanted_until`` of 0 means that the caller has stopped waiting, and is left alone.
    """
    ids_by_end: defaultdict[float, list[str]] = defaultdict(list)
    for turn_id, seconds in seconds_by_id.items():
        ids_by_end[tx.now + round(seconds, 1)].append(turn_id)
    update = "UPDATE cotal_turns SET wanted_until = ? WHERE wanted_until > 0 AND wanted_until < ?"
    for until, turn_ids in ids_by_end.items():
        _among(tx, f"{update} AND id IN", [until, until], turn_ids)


def with_peers(tx: Transaction) -> list[TurnRecord]:
    """The turns that peers have, oldest first."""
    return _select(tx, f"{_WITH_PEER} ORDER BY number + 0", [tx.scope])


def with_agents(tx: Transaction) -> list[TurnRecord]:
    """The turns that agents have, oldest first. Each agent has only a few."""
    return _select(tx, f"{_WITH_PEER} AND to_agent = 1 ORDER BY number + 0", [tx.scope])


def with_others(tx: Transaction, phase: str, after: int, limit: int) -> list[TurnRecord]:
    """A page of the turns that peers other than agents have, past the number ``after``."""
    where = "scope = ? AND phase = ? AND to_agent = 0 AND number > ?"
    order = "ORDER BY scope, phase, to_agent, number LIMIT ?"
    return _select(tx, f"{where} {order}", [tx.scope, phase, after, limit])


def waiting_lanes(tx: Transaction) -> list[str]:
    return [row[0] for row in tx.execute(_distinct("lane", "waiting"), [tx.scope] * 2)]


def open_sources(tx: Transaction) -> set[str]:
    query = f"{_distinct('source', 'sending')} UNION ALL {_distinct('source', 'open')}"
    return {row[0] for row in tx.execute(query, [tx.scope] * 4)}


def _distinct(column: str, phase: str) -> str:
    """A query for a column's distinct values, which takes the scope twice.

    It jumps from each value to the next in an index. ``DISTINCT`` would read every row.
    """
    least = f"SELECT min({column}) FROM cotal_turns WHERE scope = ? AND phase = '{phase}'"
    return (
        f"SELECT value FROM (WITH RECURSIVE found (value) AS ({least} UNION ALL "
        f"SELECT ({least} AND {column} > value) FROM found WHERE value IS NOT NULL) "
        "SELECT value FROM found) AS walk WHERE value IS NOT NULL"
    )


def head_of(tx: Transaction, lane: str, limit: int) -> list[TurnRecord]:
    """The first turns that wait in a lane, apart from retries whose delay has not passed."""
    where = "scope = ? AND phase = 'waiting' AND lane = ? AND not_before <= ?"
    order = "ORDER BY scope, phase, lane, number LIMIT ?"
    return _select(tx, f"{where} {order}", [tx.scope, lane, tx.now, limit])


def backlog(tx: Transaction, overdue_before: float) -> list[Backlog]:
    overdue = "count(CASE WHEN changed_at < ? AND wanted_until IS NULL THEN 1 END)"
    rows = tx.execute(
        f"SELECT lane || '', phase, count(*), {overdue}, ? - min(changed_at) FROM cotal_turns "
        f"WHERE scope = ? AND {_UNFINISHED} AND phase <> 'paused' GROUP BY 1, 2",
        [overdue_before, tx.now, tx.scope],
    )
    return [Backlog(*row) for row in rows]


def served_since(tx: Transaction, since: float) -> set[str]:
    """The targets of the conversations whose last turn has ended since that time."""
    query = "SELECT DISTINCT target FROM cotal_conversations WHERE scope = ? AND unfinished = 0"
    return {_decode(row[0]) for row in tx.execute(f"{query} AND updated_at > ?", [tx.scope, since])}


def count_failed(tx: Transaction) -> int:
    query = "SELECT count(*) FROM cotal_turns WHERE scope = ? AND state = 'failed'"
    return int(tx.execute(query, [tx.scope])[0][0])


# Replies.


def put_reply(tx: Transaction, turn_id: str, seq: int, envelope: Json) -> None:
    tx.execute(
        "INSERT INTO cotal_replies VALUES (?, ?, ?) "
        "ON CONFLICT (turn_id, seq) DO UPDATE SET envelope = excluded.envelope",
        [turn_id, seq, jsontext.dump(envelope)],
    )


def replies_of(
    tx: Transaction, turn_id: str, after: int = 0, limit: int = _NO_LIMIT
) -> list[tuple[int, Json]]:
    """A turn's replies in order, each with its sequence."""
    rows = tx.execute(
        "SELECT seq, envelope FROM cotal_replies WHERE turn_id = ? AND seq > ? "
        "ORDER BY seq LIMIT ?",
        [turn_id, after, limit],
    )
    return [(row[0], jsontext.load_object(bytes(row[1]))) for row in rows]


def result_of(tx: Transaction, turn: TurnRecord) -> Json | None:
    if turn.result_seq is None:
        return None
    return replies_of(tx, turn.id, turn.result_seq - 1, 1)[0][1]


# How far the DM stream has been read, on an open mesh.


def cursors(tx: Transaction, sources: Iterable[str]) -> dict[str, int]:
    query = "SELECT source, seq FROM cotal_cursors WHERE scope = ? AND source IN"
    return dict(_among(tx, query, [tx.scope], sources))


def cursor_of(tx: Transaction, source: str) -> int | None:
    return cursors(tx, [source]).get(source)


def set_cursor(tx: Transaction, source: str, seq: int) -> None:
    tx.execute(
        "INSERT INTO cotal_cursors VALUES (?, ?, ?, ?) ON CONFLICT (scope, source) "
        "DO UPDATE SET seq = excluded.seq, updated_at = excluded.updated_at",
        [tx.scope, source, seq, tx.now],
    )


def is_source_open(tx: Transaction, source: str) -> bool:
    query = f"SELECT 1 FROM cotal_turns WHERE {_WITH_PEER} AND source = ? LIMIT 1"
    return bool(tx.execute(query, [tx.scope, source]))


def forget_old_cursors(tx: Transaction) -> None:
    """Delete unused cursors. A peer with a random address leaves a new one with each run."""
    tx.execute(
        "DELETE FROM cotal_cursors WHERE scope = ? AND updated_at < ? AND source NOT IN "
        f"(SELECT source FROM cotal_turns WHERE {_WITH_PEER})",
        [tx.scope, tx.now - _ABANDONED_AFTER, tx.scope],
    )


# Agents that have failed.


def resting(tx: Transaction) -> set[str]:
    """The agents that get no question for now, because they have failed."""
    query = "SELECT peer FROM cotal_rests WHERE scope = ? AND ends_at > ?"
    return {row[0] for row in tx.execute(query, [tx.scope, tx.now])}


def begin_rest(tx: Transaction, peer: str) -> None:
    """Let an agent rest, for a time that grows with each failure since its last answer."""
    if peer in resting(tx):  # One failure can end several turns.
        return
    query = "SELECT failures FROM cotal_rests WHERE scope = ? AND peer = ?"
    failures = sum(row[0] for row in tx.execute(query, [tx.scope, peer]))
    ends_at = tx.now + min(120.0, 2 * 3.0 ** min(failures, 8))
    delete = "DELETE FROM cotal_rests WHERE scope = ? AND (peer = ? OR ends_at < ?)"
    tx.execute(delete, [tx.scope, peer, tx.now - 86400])
    insert = "INSERT INTO cotal_rests VALUES (?, ?, ?, ?)"
    tx.execute(insert, [tx.scope, peer, failures + 1, ends_at])


def end_rest(tx: Transaction, peer: str) -> None:
    tx.execute("DELETE FROM cotal_rests WHERE scope = ? AND peer = ?", [tx.scope, peer])
