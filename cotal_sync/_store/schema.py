"""The store's tables, as the statements that take each version of the format to the next.

A released step is never edited: add another.
"""

from __future__ import annotations

from collections.abc import Callable

from cotal_sync._store import migrate_turns, scopes
from cotal_sync._store.database import Cursor, DatabaseError

#: A statement, or a function for what SQL alone cannot do.
Step = str | Callable[[Cursor], None]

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
    *migrate_turns.STEPS,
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


def version_of(cursor: Cursor) -> int:
    """The version of the format, which is 0 for an empty database. A newer one is refused."""
    if not cursor.has_table("cotal_schema"):
        return 0
    rows = cursor.execute("SELECT version FROM cotal_schema")
    if len(rows) != 1 or type(rows[0][0]) is not int:
        raise DatabaseError("it is damaged: it does not say which version of the format it has")
    if (version := rows[0][0]) > len(MIGRATIONS):
        raise DatabaseError(
            f"a newer cotal-sync wrote it, in format {version}, and this one reads up to "
            f"{len(MIGRATIONS)}; upgrade cotal-sync"
        )
    return version


def migrate(cursor: Cursor) -> None:
    """Bring the database up to date, in a transaction that has the schema's lock."""
    version = version_of(cursor)
    if version == len(MIGRATIONS):
        return
    cursor.begin_migration()
    if version == 0:
        cursor.execute("CREATE TABLE cotal_schema (version INTEGER NOT NULL)")
        cursor.execute("INSERT INTO cotal_schema VALUES (0)")
    for migration in MIGRATIONS[version:]:
        for step in migration:
            if isinstance(step, str):
                cursor.execute(step.format(**cursor.column_types))
            else:
                step(cursor)
    cursor.execute("UPDATE cotal_schema SET version = ?", [len(MIGRATIONS)])
