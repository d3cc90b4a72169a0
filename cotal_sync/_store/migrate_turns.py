"""The steps that take the turns of a store from format 1 to format 2.

They use neither ``TurnRecord`` nor the queries, so that later changes to those cannot break them.
"""

from __future__ import annotations

import json
from collections.abc import Callable
from typing import Any

from cotal_sync._store.database import Cursor

_PAGE = 500
#: The members of a turn's ``details`` that mean the same in both formats.
_KEPT = (
    *("sender", "peer_name", "by_name", "to_agent", "is_task", "custom_end", "stream_created"),
    *("question_seq", "sent_at", "asked_failure", "last_seq", "last_ts", "result_seq", "failure"),
)
_COLUMNS = ("number", "id", "context_id", "state", "phase", "role", "peer", "after_seq")


def _convert_turns(cursor: Cursor) -> None:
    columns = ", ".join(f"t.{name}" for name in _COLUMNS)
    query = (
        f"SELECT {columns}, t.details, c.updated_at, c.peer FROM cotal_turns t "
        "JOIN cotal_conversations c ON c.context_id = t.context_id "
        f"WHERE t.number > ? ORDER BY t.number LIMIT {_PAGE}"
    )
    busy_contexts: set[str] = set()
    number = 0
    while rows := cursor.execute(query, [number]):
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
            cursor.execute(
                "UPDATE cotal_turns SET state = ?, phase = ?, lane = ?, source = ?, to_agent = ?, "
                "wanted_until = ?, changed_at = ?, details = ? WHERE number = ?",
                [
                    *(state, phase, lane, source, int(new["to_agent"]), old.get("wanted_until")),
                    *(updated_at, json.dumps(new).encode(), number),
                ],
            )
    cursor.execute_many(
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


STEPS: tuple[str | Callable[[Cursor], None], ...] = (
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
)
