"""The store's tables, as the statements that take each version of the format to the next.

A released step is never edited: add another. The steps use neither ``TurnRecord`` nor the queries,
so that later changes to those cannot break them.
"""

from __future__ import annotations

import json
from collections.abc import Callable
from typing import Any

from cotal_sync._store import scopes
from cotal_sync._store.database import DatabaseError, Transaction

#: A statement, or a function for what SQL alone cannot do.
Step = str | Callable[[Transaction], None]

_VERSION_1 = (
    """CREATE TABLE cotal_scopes (
        alias TEXT PRIMARY KEY,
        scope TEXT NOT NULL
    )""",
    """CREATE TABLE cotal_conversations (
        context_id TEXT PRIMARY KEY,
        scope TEXT NOT NULL,
        name {bytes},
        target {bytes} NOT NULL,
        peer TEXT,
        updated_at DOUBLE PRECISION NOT NULL,
        unfinished INTEGER NOT NULL DEFAULT 0
    )""",
    "CREATE UNIQUE INDEX cotal_conversations_name ON cotal_conversations (scope, name, target)",
    "CREATE INDEX cotal_conversations_age ON cotal_conversations (scope, unfinished, updated_at)",
    """CREATE TABLE cotal_turns (
        number {id},
        scope TEXT NOT NULL,
        id TEXT NOT NULL UNIQUE,
        context_id TEXT NOT NULL REFERENCES cotal_conversations,
        state TEXT NOT NULL,
        phase TEXT NOT NULL,
        role TEXT,
        peer TEXT,
        after_seq BIGINT,
        details {bytes} NOT NULL,
        content {bytes} NOT NULL
    )""",
    "CREATE INDEX cotal_turns_context ON cotal_turns (context_id, number)",
    "CREATE INDEX cotal_turns_phase ON cotal_turns (scope, phase, peer, number)",
    """CREATE TABLE cotal_replies (
        turn_id TEXT NOT NULL REFERENCES cotal_turns (id),
        seq BIGINT NOT NULL,
        envelope {bytes} NOT NULL,
        PRIMARY KEY (turn_id, seq)
    )""",
    "CREATE INDEX cotal_replies_seq ON cotal_replies (seq)",
    """CREATE TABLE cotal_unread (
        number {id},
        scope TEXT NOT NULL,
        inbox TEXT NOT NULL,
        seq BIGINT NOT NULL,
        stored_ns BIGINT NOT NULL,
        envelope {bytes} NOT NULL,
        deliveries BIGINT NOT NULL,
        asker TEXT,
        available_at DOUBLE PRECISION NOT NULL
    )""",
    "CREATE UNIQUE INDEX cotal_unread_order ON cotal_unread (scope, inbox, stored_ns, seq)",
    "CREATE INDEX cotal_unread_asker ON cotal_unread (scope, asker)",
    """CREATE TABLE cotal_held (
        scope TEXT NOT NULL,
        holder TEXT NOT NULL,
        seqs TEXT NOT NULL,
        expires_at DOUBLE PRECISION NOT NULL,
        PRIMARY KEY (scope, holder)
    )""",
    """CREATE TABLE cotal_failed (
        number {id},
        scope TEXT NOT NULL,
        key TEXT NOT NULL,
        envelope {bytes} NOT NULL,
        details {bytes} NOT NULL,
        failed_at DOUBLE PRECISION NOT NULL
    )""",
    "CREATE UNIQUE INDEX cotal_failed_key ON cotal_failed (scope, key)",
    "CREATE INDEX cotal_failed_order ON cotal_failed (scope, number)",
    """CREATE TABLE cotal_attempts (
        key TEXT PRIMARY KEY,
        attempts BIGINT NOT NULL,
        hand_backs BIGINT NOT NULL,
        unfinished INTEGER NOT NULL,
        updated_at DOUBLE PRECISION NOT NULL
    )""",
    "CREATE INDEX cotal_attempts_age ON cotal_attempts (updated_at)",
)

_PAGE = 500
#: The members of a turn's ``details`` that mean the same in both formats.
_KEPT = (
    *("sender", "peer_name", "by_name", "to_agent", "is_task", "custom_end", "stream_created"),
    *("question_seq", "sent_at", "asked_failure", "last_seq", "last_ts", "result_seq", "failure"),
)
_COLUMNS = ("number", "id", "context_id", "state", "phase", "role", "peer", "after_seq")


def _convert_turns(tx: Transaction) -> None:
    """Rewrite the turns of format 1 in format 2."""
    columns = ", ".join(f"t.{name}" for name in _COLUMNS)
    query = (
        f"SELECT {columns}, t.details, c.updated_at, c.peer FROM cotal_turns t "
        "JOIN cotal_conversations c ON c.context_id = t.context_id "
        f"WHERE t.number > ? ORDER BY t.number LIMIT {_PAGE}"
    )
    busy_contexts: set[str] = set()
    number = 0
    while rows := tx.execute(query, [number]):
        for *values, details, updated_at, pinned in rows:
            old = json.loads(bytes(details)) | dict(zip(_COLUMNS, values, strict=True))
            number = old["number"]
            state, phase, new = _convert(old, updated_at)
            if phase == "waiting" and old["context_id"] in busy_contexts:
                phase = "behind"
            elif phase == "waiting" and old["role"]:
                new["peer"] = pinned
            if phase in ("waiting", "sending", "open") and state in ("queued", "sent"):
                busy_contexts.add(old["context_id"])
            lane = f"peer {new['peer']}" if new["peer"] else f"role {old['role']}"
            replier = "*.*" if new["is_task"] and not new["to_agent"] else new["peer"]
            source = f"{new['sender']['id']} {replier}"
            tx.execute(
                "UPDATE cotal_turns SET state = ?, phase = ?, lane = ?, source = ?, to_agent = ?, "
                "wanted_until = ?, changed_at = ?, details = ? WHERE number = ?",
                [
                    *(state, phase, lane, source, int(new["to_agent"]), old.get("wanted_until")),
                    *(updated_at, json.dumps(new).encode(), number),
                ],
            )
    tx.execute_many(
        "UPDATE cotal_conversations SET unfinished = 1 WHERE context_id = ?",
        [(context_id,) for context_id in busy_contexts],
    )


def _convert(old: dict[str, Any], updated_at: float) -> tuple[str, str, dict[str, Any]]:
    """A turn's state, phase and details in format 2."""
    state, phase, peer = old["state"], old["phase"], old["peer"]
    was_claimed = phase in ("sending", "open") or bool(old.get("claimed_at") or old.get("sent_at"))
    new = {"to_agent": False} | {name: old[name] for name in _KEPT if name in old}
    new |= {name: old[name] for name in ("role", "peer", "after_seq")}
    new["is_task"] = bool(old.get("is_task") or (was_claimed and peer is None))
    new["created_at"] = old.get("claimed_at") or old.get("watched_at") or updated_at
    new["changed_at"] = updated_at
    new["guessed"] = bool(old.get("end_unseen"))
    if was_claimed:
        # The question was sent without a note, so the turn ends as one with marks=False does.
        new |= {"marks": False, "attempts": 1, "messages": 1, "question_id": old["id"]}
        new |= {"asked": [peer] if peer else [], "sent_seq": old["after_seq"]}
        new["asked_at"] = old.get("sent_at") or updated_at
    if state == "sent" and old.get("final_seq") and not new["to_agent"]:
        # Format 1 stored a Python peer's answer, and ended the turn only when somebody read it.
        state, phase = "failed" if old.get("final_is_error") else "done", "closed"
        new["result_seq"] = old["final_seq"]
    if state not in ("queued", "sent"):
        new["ended_at"] = updated_at
        phase = phase if new["to_agent"] else "closed"
    return state, phase, new


_VERSION_2: tuple[Step, ...] = (
    # Which login owns which rows is read from format 1's turns, so do that before converting them.
    "ALTER TABLE cotal_scopes ADD COLUMN old_position INTEGER",
    """CREATE TABLE cotal_old_conversations (
        context_id TEXT PRIMARY KEY,
        old_scope TEXT NOT NULL,
        stream_created TEXT NOT NULL
    )""",
    scopes.note_format_1_owners,
    "DROP TABLE cotal_held",
    # The unread DMs become one of several queues.
    "DROP INDEX cotal_unread_order",
    "DROP INDEX cotal_unread_asker",
    "ALTER TABLE cotal_unread RENAME TO cotal_queue",
    "ALTER TABLE cotal_queue RENAME COLUMN inbox TO queue",
    "ALTER TABLE cotal_queue ADD COLUMN failures BIGINT NOT NULL DEFAULT 0",
    "ALTER TABLE cotal_queue ADD COLUMN details {bytes}",
    "UPDATE cotal_queue SET queue = 'inbox' WHERE queue = ''",
    "CREATE UNIQUE INDEX cotal_queue_key ON cotal_queue (scope, queue, seq, stored_ns)",
    "CREATE INDEX cotal_queue_new ON cotal_queue (scope, queue, stored_ns, seq) WHERE failures = 0",
    "CREATE INDEX cotal_queue_due ON cotal_queue (scope, queue, available_at) WHERE failures > 0",
    "CREATE INDEX cotal_queue_asker ON cotal_queue (scope, queue, asker) WHERE asker IS NOT NULL",
    """CREATE TABLE cotal_readers (
        scope TEXT NOT NULL,
        queue TEXT NOT NULL,
        PRIMARY KEY (scope, queue)
    )""",
    "DROP INDEX cotal_turns_phase",
    "DROP INDEX cotal_replies_seq",
    *(
        f"ALTER TABLE cotal_turns ADD COLUMN {column}"
        for column in (
            "revision BIGINT NOT NULL DEFAULT 0",
            "mark TEXT",
            "lane TEXT",
            "source TEXT",
            "to_agent INTEGER NOT NULL DEFAULT 0",
            "not_before DOUBLE PRECISION NOT NULL DEFAULT 0",
            "wanted_until DOUBLE PRECISION",
            "changed_at DOUBLE PRECISION NOT NULL DEFAULT 0",
        )
    ),
    # Format 1 did not record a conversation's ttl, so only its own identity expires an old row.
    "ALTER TABLE cotal_conversations ADD COLUMN ttl DOUBLE PRECISION",
    "ALTER TABLE cotal_conversations ADD COLUMN expires_at DOUBLE PRECISION",
    """CREATE TABLE cotal_cursors (
        scope TEXT NOT NULL,
        source TEXT NOT NULL,
        seq BIGINT NOT NULL,
        updated_at DOUBLE PRECISION NOT NULL,
        PRIMARY KEY (scope, source)
    )""",
    """CREATE TABLE cotal_rests (
        scope TEXT NOT NULL,
        peer TEXT NOT NULL,
        failures INTEGER NOT NULL,
        ends_at DOUBLE PRECISION NOT NULL,
        PRIMARY KEY (scope, peer)
    )""",
    # SQLite rewrites a whole row at each update, so a large question must not be in its turn's row.
    "CREATE TABLE cotal_questions (turn_id TEXT PRIMARY KEY, content {bytes} NOT NULL)",
    "INSERT INTO cotal_questions SELECT id, content FROM cotal_turns",
    _convert_turns,
    # SQLite before 3.35 cannot drop the columns whose values have moved.
    "UPDATE cotal_turns SET role = NULL, peer = NULL, after_seq = NULL, content = ''",
    "CREATE INDEX cotal_conversations_expiry ON cotal_conversations (expires_at)",
    "CREATE INDEX cotal_turns_revision ON cotal_turns (scope, revision)",
    "CREATE INDEX cotal_turns_state ON cotal_turns (scope, state)",
    "CREATE INDEX cotal_turns_mark ON cotal_turns (mark)",
    "CREATE INDEX cotal_turns_next ON cotal_turns (context_id, phase, number)",
    "CREATE INDEX cotal_turns_lane ON cotal_turns (scope, phase, lane, number)",
    "CREATE INDEX cotal_turns_source ON cotal_turns (scope, phase, source)",
    "CREATE INDEX cotal_turns_kind ON cotal_turns (scope, phase, to_agent, number)",
    """CREATE TABLE cotal_batch_tasks (
        number {id},
        scope TEXT NOT NULL,
        batch TEXT NOT NULL,
        turn_id TEXT NOT NULL UNIQUE,
        keys {bytes} NOT NULL,
        attempts BIGINT NOT NULL,
        is_chunk INTEGER NOT NULL
    )""",
    "CREATE INDEX cotal_batch_tasks_order ON cotal_batch_tasks (scope, batch, number)",
)

MIGRATIONS: tuple[tuple[Step, ...], ...] = (_VERSION_1, _VERSION_2)


def version_of(tx: Transaction) -> int:
    """The version of the format, which is 0 for an empty database. A newer one is refused."""
    if not tx.has_table("cotal_schema"):
        return 0
    rows = tx.execute("SELECT version FROM cotal_schema")
    if len(rows) != 1 or type(rows[0][0]) is not int:
        raise DatabaseError("it is damaged: it does not say which version of the format it has")
    if (version := rows[0][0]) > len(MIGRATIONS):
        raise DatabaseError(
            f"a newer cotal-sync wrote it, in format {version}, and this one reads up to "
            f"{len(MIGRATIONS)}; upgrade cotal-sync"
        )
    return version


def migrate(tx: Transaction) -> None:
    """Bring the database up to date, in a transaction that has the schema's lock."""
    version = version_of(tx)
    if version == len(MIGRATIONS):
        return
    tx.begin_migration()
    if version == 0:
        tx.execute("CREATE TABLE cotal_schema (version INTEGER NOT NULL)")
        tx.execute("INSERT INTO cotal_schema VALUES (0)")
    for migration in MIGRATIONS[version:]:
        for step in migration:
            if isinstance(step, str):
                tx.execute(step.format(**tx.column_types))
            else:
                step(tx)
    tx.execute("UPDATE cotal_schema SET version = ?", [len(MIGRATIONS)])
