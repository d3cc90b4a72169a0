"""The rows of conversations, turns and replies."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import attrs

from cotal_sync._rules.turns import TurnRecord
from cotal_sync._store.store import Transaction
from cotal_sync._wire import jsontext
from cotal_sync._wire.jsontext import Json

#: The members of a record that have columns, because queries use them. The rest are ``details``.
_COLUMNS = ("id", "context_id", "state", "phase", "role", "peer", "after_seq")
_SELECT = f"SELECT {', '.join(_COLUMNS)}, details FROM cotal_turns WHERE "
_SENT = "phase IN ('sending', 'open')"
_MAX_WAITING = 500
_MAX_SENT = 16
_EXPIRED_AT_ONCE = 16
#: Seconds without a change after which even an unfinished conversation may expire.
_ABANDONED_AFTER = 30 * 86400


class ConversationKey(NamedTuple):
    """What identifies a conversation in its scope. Without a ``name``, only the context does."""

    name: str | None
    #: ``peer <name or id>`` or ``role <role>``.
    target: str


def _marks(values: Collection[Any]) -> str:
    # An empty list is not valid SQL.
    return ", ".join("?" for _ in values) or "NULL"


def find_conversation(tx: Transaction, key: ConversationKey) -> str | None:
    """The context id of the conversation with this name and target."""
    rows = tx.execute(
        "SELECT context_id FROM cotal_conversations WHERE scope = ? AND name = ? AND target = ?",
        [tx.scope, jsontext.to_bytes(key.name or ""), jsontext.to_bytes(key.target)],
    )
    return str(rows[0][0]) if rows else None


def touch_conversation(tx: Transaction, key: ConversationKey, context_id: str) -> None:
    """Add a conversation, or note that it is in use."""
    name = None if key.name is None else jsontext.to_bytes(key.name)
    tx.execute(
        "INSERT INTO cotal_conversations VALUES (?, ?, ?, ?, NULL, ?, 0) "
        "ON CONFLICT (context_id) DO UPDATE SET updated_at = excluded.updated_at, unfinished = 0",
        [context_id, tx.scope, name, jsontext.to_bytes(key.target), tx.now],
    )


def pin(tx: Transaction, context_id: str, peer: str) -> None:
    tx.execute("UPDATE cotal_conversations SET peer = ? WHERE context_id = ?", [peer, context_id])


def pinned_peers(tx: Transaction, context_ids: Collection[str]) -> dict[str, str]:
    rows = tx.execute(
        "SELECT context_id, peer FROM cotal_conversations "
        f"WHERE context_id IN ({_marks(context_ids)}) AND peer IS NOT NULL",
        list(context_ids),
    )
    return {row[0]: row[1] for row in rows}


def expire(tx: Transaction, ttl: float) -> None:
    """Delete a few of the conversations that have been finished for ``ttl`` seconds.

    One that is found unfinished is marked, so that it is not read again until it has changed
    or been abandoned.
    """
    abandoned = _unchanged_for(tx, max(ttl, _ABANDONED_AFTER), unfinished=True)
    for context_id in abandoned:
        _delete_conversation(tx, context_id)
    for context_id in _unchanged_for(tx, ttl, unfinished=False):
        phases = tx.execute(
            "SELECT DISTINCT phase FROM cotal_turns WHERE context_id = ?", [context_id]
        )
        if any(phase not in ("paused", "closed") for (phase,) in phases):
            tx.execute(
                "UPDATE cotal_conversations SET unfinished = 1 WHERE context_id = ?", [context_id]
            )
        else:
            _delete_conversation(tx, context_id)


def _unchanged_for(tx: Transaction, seconds: float, *, unfinished: bool) -> list[str]:
    rows = tx.execute(
        "SELECT context_id FROM cotal_conversations WHERE scope = ? AND unfinished = ? "
        f"AND updated_at < ? ORDER BY updated_at LIMIT {_EXPIRED_AT_ONCE}",
        [tx.scope, int(unfinished), max(0, tx.now - seconds)],
    )
    return [row[0] for row in rows]


def _delete_conversation(tx: Transaction, context_id: str) -> None:
    turn_ids = "SELECT id FROM cotal_turns WHERE context_id = ?"
    tx.execute(f"DELETE FROM cotal_replies WHERE turn_id IN ({turn_ids})", [context_id])
    tx.execute("DELETE FROM cotal_turns WHERE context_id = ?", [context_id])
    tx.execute("DELETE FROM cotal_conversations WHERE context_id = ?", [context_id])


def _split(turn: TurnRecord) -> tuple[list[Any], bytes]:
    details = attrs.asdict(turn, recurse=False)
    columns = [details.pop(name) for name in _COLUMNS]
    return columns, jsontext.dump(details)


def add(tx: Transaction, turn: TurnRecord, content: str) -> None:
    columns, details = _split(turn)
    tx.execute(
        f"INSERT INTO cotal_turns ({', '.join(_COLUMNS)}, details, scope, content) "
        f"VALUES ({_marks(_COLUMNS)}, ?, ?, ?)",
        [*columns, details, tx.scope, jsontext.to_bytes(content)],
    )


def save(tx: Transaction, turn: TurnRecord) -> None:
    columns, details = _split(turn)
    changes = ", ".join(f"{name} = ?" for name in _COLUMNS[2:])
    tx.execute(
        f"UPDATE cotal_turns SET {changes}, details = ? WHERE id = ?",
        [*columns[2:], details, turn.id],
    )
    tx.execute(
        "UPDATE cotal_conversations SET updated_at = ?, unfinished = 0 WHERE context_id = ?",
        [tx.now, turn.context_id],
    )


def delete(tx: Transaction, turn_id: str) -> None:
    tx.execute("DELETE FROM cotal_turns WHERE id = ?", [turn_id])


def _select(tx: Transaction, where: str, parameters: Sequence[Any]) -> list[TurnRecord]:
    return [
        TurnRecord(**dict(zip(_COLUMNS, row, strict=False)), **jsontext.load_object(row[-1]))
        for row in tx.execute(_SELECT + where, parameters)
    ]


def get(tx: Transaction, turn_id: str) -> TurnRecord | None:
    return next(iter(_select(tx, "id = ? AND scope = ?", [turn_id, tx.scope])), None)


def of_conversation(tx: Transaction, context_id: str) -> list[TurnRecord]:
    return _select(tx, "context_id = ? ORDER BY number", [context_id])


def all_sent(tx: Transaction) -> list[TurnRecord]:
    return _select(tx, f"scope = ? AND {_SENT}", [tx.scope])


def _some_sent(tx: Transaction, where: str, parameters: Sequence[Any]) -> list[TurnRecord]:
    """The newest few of the turns that are sending or open, oldest first.

    An agent has one or two. A worker may have thousands, and they do not bear on each other.
    """
    # The order is that of the index, phase by phase, so that neither database has to sort.
    newest = (
        f"SELECT number FROM cotal_turns WHERE scope = ? AND phase = ? AND {where} "
        f"ORDER BY phase DESC, peer DESC, number DESC LIMIT {_MAX_SENT}"
    )
    numbers = f"SELECT * FROM ({newest}) AS sending UNION ALL SELECT * FROM ({newest}) AS open"
    both = [tx.scope, "sending", *parameters, tx.scope, "open", *parameters]
    return _select(tx, f"number IN ({numbers}) ORDER BY number", both)


def sent_to(tx: Transaction, peers: Collection[str]) -> list[TurnRecord]:
    """For each of these peers, the newest few of its turns that are sending or open."""
    return [turn for peer in peers for turn in _some_sent(tx, "peer = ?", [peer])]


def last_closed(tx: Transaction, peer: str) -> TurnRecord | None:
    """The newest of the turns that were sent to a peer, and that take no more replies."""
    # Given "peer = ?", PostgreSQL walks every newer turn, of any peer.
    where = (
        "scope = ? AND phase = 'closed' AND peer BETWEEN ? AND ? AND after_seq IS NOT NULL "
        "ORDER BY phase DESC, peer DESC, number DESC LIMIT 1"
    )
    return next(iter(_select(tx, where, [tx.scope, peer, peer])), None)


def unanswered_tasks(tx: Transaction, role: str | None = None) -> list[TurnRecord]:
    """The newest few of the tasks that no holder has replied to, for one role or for any."""
    if role is None:
        return _some_sent(tx, "peer IS NULL", [])
    return _some_sent(tx, "peer IS NULL AND role = ?", [role])


def sent_to_holders(tx: Transaction, role: str) -> list[TurnRecord]:
    """A few of a role's turns that are sending or open, and whose holder is known."""
    return _some_sent(tx, "peer IS NOT NULL AND role = ?", [role])


def sent_in(tx: Transaction, context_ids: Collection[str]) -> list[TurnRecord]:
    """The turns of these conversations that are sending or open, oldest first."""
    numbers = f"SELECT number FROM cotal_turns WHERE context_id IN ({_marks(context_ids)})"
    # The joined texts keep both databases on the conversation's index, which is the narrower.
    where = f"number IN ({numbers}) AND phase || '' IN ('sending', 'open') AND scope || '' = ?"
    return _select(tx, f"{where} ORDER BY number", [*context_ids, tx.scope])


def _waiting_numbers(peers: Collection[str], roles: Collection[str]) -> str:
    wanted = f"peer IN ({_marks(peers)}) OR role IN ({_marks(roles)})"
    return f"SELECT number FROM cotal_turns WHERE scope = ? AND phase = 'waiting' AND ({wanted})"


def is_any_waiting(tx: Transaction, peers: Collection[str], roles: Collection[str]) -> bool:
    return bool(tx.execute(f"{_waiting_numbers(peers, roles)} LIMIT 1", [tx.scope, *peers, *roles]))


def waiting_for(
    tx: Transaction, peers: Collection[str], roles: Collection[str]
) -> list[TurnRecord]:
    """The head of the queue for these peers and roles."""
    numbers = _waiting_numbers(peers, roles)
    # Without the sum, PostgreSQL finds a long queue's head by walking every finished turn.
    head = f"{numbers} ORDER BY number + 0 LIMIT {_MAX_WAITING}"
    where = f"number IN ({head}) ORDER BY number"
    return _select(tx, where, [tx.scope, *peers, *roles])


def open_peers(tx: Transaction) -> list[str | None]:
    """The peers that have a question of ours. None stands for any holder of a role."""
    query = f"SELECT DISTINCT peer FROM cotal_turns WHERE scope = ? AND {_SENT}"
    return [row[0] for row in tx.execute(query, [tx.scope])]


def content_of(tx: Transaction, turn_id: str) -> str:
    """The members of the question's envelope that its sender chose, as JSON text."""
    rows = tx.execute("SELECT content FROM cotal_turns WHERE id = ?", [turn_id])
    return bytes(rows[0][0]).decode()


def add_reply(tx: Transaction, turn_id: str, seq: int, envelope: Json) -> None:
    tx.execute(
        "INSERT INTO cotal_replies VALUES (?, ?, ?) ON CONFLICT DO NOTHING",
        [turn_id, seq, jsontext.dump(envelope)],
    )


def has_reply(tx: Transaction, seq: int, message_id: str, sender: str) -> bool:
    """Whether a DM has been recorded already. A broker that was wiped uses a sequence again."""
    rows = tx.execute(
        "SELECT envelope FROM cotal_replies WHERE seq = ? AND EXISTS "
        "(SELECT 1 FROM cotal_turns WHERE id = turn_id AND scope = ?)",
        [seq, tx.scope],
    )
    recorded = (jsontext.load_object(row[0]) for row in rows)
    return any(dm["id"] == message_id and dm["from"]["id"] == sender for dm in recorded)


def replies_of(tx: Transaction, turn: TurnRecord, after: int = 0) -> list[tuple[int, Json]]:
    """The replies that may be shown, in order, each with its sequence."""
    return replies_between(tx, turn.id, after, turn.read_seq)


def replies_between(tx: Transaction, turn_id: str, after: int, last: int) -> list[tuple[int, Json]]:
    rows = tx.execute(
        "SELECT seq, envelope FROM cotal_replies WHERE turn_id = ? AND seq > ? AND seq <= ? "
        "ORDER BY seq",
        [turn_id, after, last],
    )
    return [(row[0], jsontext.load_object(row[1])) for row in rows]
