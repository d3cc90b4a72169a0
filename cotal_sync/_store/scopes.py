"""Finds the *scope*, the random key on the rows of one identity under one login on one mesh.

A mesh can be reached at several addresses, and creds can be minted again. So an identity has
several *aliases*, texts whose digests ``cotal_scopes`` maps to its scope.

Format 1 left the login out of an open mesh's aliases. Suppose that tenants A and B each ran "desk"
at one URL, A first. They then shared one scope, with these aliases in this order:

    1 and 2: the URL, and the creation time of A's DM stream
    3: the creation time of B's DM stream

Each tenant proves who it is by the stream that it sees. A conversation goes to the tenant in whose
stream it was held. Other rows name no stream, and stay with A, for whom the scope was made.
"""

from __future__ import annotations

import hashlib
import json
import os
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from cotal_sync._store.database import Cursor, DatabaseError


class OldAliases(NamedTuple):
    """How format 1 knew an identity on an open mesh."""

    by_address: str
    by_stream: str
    #: When the login's DM stream was created. None if the broker could not be asked.
    stream_created: str | None
    has_login: bool


class Owner(NamedTuple):
    """Whose rows a store gives."""

    #: The first of these that the store knows decides the scope. The others then lead there too.
    aliases: tuple[str, ...]
    #: Texts that the store only remembers having seen.
    markers: tuple[str, ...] = ()
    old_aliases: OldAliases | None = None


class Registration(NamedTuple):
    """What came of recording an owner."""

    scope: str
    #: The aliases and markers that the store had not seen before.
    added: set[str]
    #: A scope of format 1 at the owner's address, which is not provably the owner's.
    unclaimed_scope: str | None


def digest(alias: str) -> str:
    return hashlib.sha256(os.fsencode(alias)).hexdigest()


def find(cursor: Cursor, owner: Owner) -> str | None:
    """The owner's scope. None if ``register`` has something to write first."""
    known = _known(cursor, owner.aliases + owner.markers)
    return known[owner.aliases[0]] if known.keys() >= {*owner.aliases, *owner.markers} else None


def register(cursor: Cursor, owner: Owner) -> Registration:
    """Record an owner's aliases and markers. A new owner gets its rows from format 1."""
    known = _known(cursor, owner.aliases + owner.markers)
    scope = next((known[alias] for alias in owner.aliases if alias in known), None)
    unclaimed = None
    if scope is None:
        scope = os.urandom(6).hex()
        if owner.old_aliases:
            scope, unclaimed = _inherit(cursor, owner.old_aliases, scope)
    wanted = dict.fromkeys(owner.markers, "") | dict.fromkeys(owner.aliases, scope)
    added = wanted.keys() - known.keys()
    cursor.execute_many(
        "INSERT INTO cotal_scopes (alias, scope) VALUES (?, ?)",
        [(digest(text), wanted[text]) for text in added],
    )
    return Registration(known.get(owner.aliases[0], scope), added, unclaimed)


def _known(cursor: Cursor, texts: Iterable[str]) -> dict[str, str]:
    """The scope of each text that the store has seen."""
    by_digest = {digest(text): text for text in texts}
    marks = ", ".join("?" for _ in by_digest)
    query = f"SELECT alias, scope FROM cotal_scopes WHERE alias IN ({marks})"
    return {by_digest[alias]: scope for alias, scope in cursor.execute(query, list(by_digest))}


def _inherit(cursor: Cursor, old: OldAliases, new_scope: str) -> tuple[str, str | None]:
    """The scope for a new owner, and any scope of format 1 that it had to leave unclaimed."""
    known = _known(cursor, [old.by_stream, old.by_address])
    old_scope = known.get(old.by_stream) or known.get(old.by_address)
    if old_scope is None:
        return new_scope, None
    query = "SELECT alias, old_position FROM cotal_scopes WHERE scope = ?"
    positions = {row[0]: row[1] for row in cursor.execute(query, [old_scope])}
    is_free = None not in positions.values()
    # With no login, another stream at the same address is the same mesh, wiped. And a scope with
    # a single alias has never seen a stream, so nothing can tell against the first who asks.
    if is_free and (not old.has_login or len(positions) == 1):
        return old_scope, None
    if old.stream_created is None and old.has_login:
        raise DatabaseError(
            "it has rows from cotal-sync 0.2, and only the broker can tell whether they are this "
            "login's; try again when the broker can be reached"
        )
    is_founder = is_free and positions.get(digest(old.by_stream)) in (1, 2)
    scope = old_scope if is_founder else new_scope
    if is_founder:
        _move_conversations(cursor, f"unclaimed {old_scope}", "old_scope = ?", [old_scope])
    own = "old_scope = ? AND stream_created = ?", [old_scope, old.stream_created]
    _move_conversations(cursor, scope, *own)
    cursor.execute(f"DELETE FROM cotal_old_conversations WHERE {own[0]}", own[1])
    return scope, old_scope if is_free and not is_founder else None


def _move_conversations(cursor: Cursor, scope: str, where: str, values: Iterable[object]) -> None:
    chosen = f"SELECT context_id FROM cotal_old_conversations WHERE {where}"
    for table in "cotal_conversations", "cotal_turns":
        cursor.execute(
            f"UPDATE {table} SET scope = ? WHERE context_id IN ({chosen})", [scope, *values]
        )


def note_format_1_owners(cursor: Cursor) -> None:
    """The migration's step that keeps the evidence for ``_inherit``."""
    order = cursor.column_types["insertion_order"]
    counts: Counter[str] = Counter()
    positions = []
    for alias, scope in cursor.execute(f"SELECT alias, scope FROM cotal_scopes ORDER BY {order}"):
        counts[scope] += 1
        positions.append((counts[scope], alias))
    cursor.execute_many("UPDATE cotal_scopes SET old_position = ? WHERE alias = ?", positions)

    # A scope that two tenants have used has an address and two streams.
    for scope in (scope for scope, count in counts.items() if count > 2):
        streams = defaultdict(set)
        query = "SELECT context_id, details FROM cotal_turns WHERE scope = ?"
        for context_id, details in cursor.execute(query, [scope]):
            if created := json.loads(details).get("stream_created"):
                streams[context_id].add(created)
        # A conversation that both tenants have written in matches neither's stream.
        cursor.execute_many(
            "INSERT INTO cotal_old_conversations VALUES (?, ?, ?)",
            [(context_id, scope, " ".join(created)) for context_id, created in streams.items()],
        )
