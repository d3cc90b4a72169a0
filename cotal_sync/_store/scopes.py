"""Finds the *scope*, the random key on the rows of one identity under one login on one mesh.

A mesh can be reached at several addresses, and creds can be minted again. So an identity has
several *aliases*, texts whose digests ``cotal_scopes`` maps to its scope.

Format 1 left the login out of an open mesh's aliases. Suppose that tenants A and B each ran "desk"
at one URL, A first. They then shared one scope, with these aliases in this order:

    1 and 2: the URL, and the creation time of A's DM stream
    3: the creation time of B's DM stream

Each tenant proves who it is by the stream that it sees. A conversation goes to the tenant in whose
stream it was held, and an unread DM to the tenant whose stream has it. Other rows leave no such
trace. They stay with the *founder*, A, for whom the scope was made.
"""

from __future__ import annotations

import hashlib
import json
import os
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable

from msgspec import Struct

from cotal_sync._store.database import DatabaseError, Row, Transaction

#: A scope that two tenants shared has at least an address and two streams as its aliases.
_ALIASES_OF_TWO_TENANTS = 3


class OldAliases(Struct, frozen=True):
    """How format 1 knew an identity on an open mesh."""

    by_address: str
    by_stream: str
    #: When the login's DM stream was created. None if the broker could not be asked.
    stream_created: str | None
    has_login: bool
    #: Asks the broker whether each row of ``disputed_dms`` is this login's. The result is by row
    #: number, and lacks the DMs that the broker no longer has.
    judge_dms: Callable[[list[Row]], dict[int, bool]]


class _OldScope(Struct, frozen=True):
    """A scope that format 1 made."""

    scope: str
    #: The digests of its aliases, each with its place in the order in which they were added.
    positions: dict[str, int]
    #: False once an owner has taken it over.
    is_free: bool


class Owner(Struct, frozen=True):
    """The identity whose rows a ``Store`` reads and writes."""

    #: The first alias that the store knows decides the scope. New aliases are mapped to that scope.
    aliases: tuple[str, ...]
    #: Texts that have no scope. The store records them, so that a later run can tell what is new.
    markers: tuple[str, ...] = ()
    old_aliases: OldAliases | None = None


class Registration(Struct, frozen=True):
    """The result of recording an owner in the store."""

    scope: str
    #: The aliases and markers that the store had not seen before.
    added: set[str]
    #: A scope of format 1 at the owner's address, which is not provably the owner's.
    unclaimed_scope: str | None


def digest(alias: str) -> str:
    return hashlib.sha256(os.fsencode(alias)).hexdigest()


def find(tx: Transaction, owner: Owner) -> str | None:
    """The owner's scope. None if ``register`` has something to write first."""
    known = _known(tx, owner.aliases + owner.markers)
    return known[owner.aliases[0]] if known.keys() >= {*owner.aliases, *owner.markers} else None


def register(tx: Transaction, owner: Owner, is_own_dm: dict[int, bool]) -> Registration:
    """Record an owner's aliases and markers. A new owner gets its rows from format 1."""
    known = _known(tx, owner.aliases + owner.markers)
    scope = next((known[alias] for alias in owner.aliases if alias in known), None)
    unclaimed = None
    if scope is None:
        scope = os.urandom(6).hex()
        if owner.old_aliases:
            scope, unclaimed = _inherit(tx, owner.old_aliases, scope, is_own_dm)
    wanted = dict.fromkeys(owner.markers, "") | dict.fromkeys(owner.aliases, scope)
    added = wanted.keys() - known.keys()
    tx.execute_many(
        "INSERT INTO cotal_scopes (alias, scope) VALUES (?, ?)",
        [(digest(text), wanted[text]) for text in added],
    )
    return Registration(scope, added, unclaimed)


def _known(tx: Transaction, texts: Iterable[str]) -> dict[str, str]:
    """The scope of each text that the store has seen."""
    by_digest = {digest(text): text for text in texts}
    marks = ", ".join("?" for _ in by_digest)
    query = f"SELECT alias, scope FROM cotal_scopes WHERE alias IN ({marks})"
    return {by_digest[alias]: scope for alias, scope in tx.execute(query, list(by_digest))}


def disputed_dms(tx: Transaction, owner: Owner) -> list[Row]:
    """The number, sequence and envelope of each unread DM that a new owner may have a claim to."""
    old = owner.old_aliases
    found = old and not _known(tx, owner.aliases) and _find_old_scope(tx, old)
    if not found or len(found.positions) < _ALIASES_OF_TWO_TENANTS:
        return []
    scope = found.scope if found.is_free else _unclaimed(found.scope)
    return tx.execute("SELECT number, seq, envelope FROM cotal_queue WHERE scope = ?", [scope])


def _find_old_scope(tx: Transaction, old: OldAliases) -> _OldScope | None:
    known = _known(tx, [old.by_stream, old.by_address])
    scope = known.get(old.by_stream) or known.get(old.by_address)
    if scope is None:
        return None
    rows = tx.execute("SELECT alias, old_position FROM cotal_scopes WHERE scope = ?", [scope])
    positions = {alias: position for alias, position in rows if position}
    return _OldScope(scope, positions, is_free=len(positions) == len(rows))


def _inherit(
    tx: Transaction, old: OldAliases, new_scope: str, is_own_dm: dict[int, bool]
) -> tuple[str, str | None]:
    """The scope for a new owner, and any scope of format 1 that it had to leave unclaimed."""
    found = _find_old_scope(tx, old)
    if found is None:
        return new_scope, None
    # A mesh with no login has one tenant, so a new stream there only means that it was wiped. A
    # scope with one alias records no stream, so there is no evidence against the first claimant.
    if found.is_free and (not old.has_login or len(found.positions) == 1):
        return found.scope, None
    if old.stream_created is None and old.has_login:
        raise DatabaseError(
            "it has rows from cotal-sync 0.2, and only the broker can tell whether they are this "
            "login's; try again when the broker can be reached"
        )
    is_founder = found.is_free and found.positions.get(digest(old.by_stream)) in (1, 2)
    scope = found.scope if is_founder else new_scope

    # The founder keeps the old scope, and moves other tenants' rows to the "unclaimed" scope. Any
    # other tenant moves its own rows to its new scope, from wherever they are by then.
    unclaimed = _unclaimed(found.scope)
    query = "SELECT context_id, stream_created FROM cotal_old_conversations WHERE old_scope = ?"
    streams = tx.execute(query, [found.scope])
    is_own_conversation = {row[0]: row[1] == old.stream_created for row in streams}
    for table, key, is_own in (
        ("cotal_conversations", "context_id", is_own_conversation),
        ("cotal_turns", "context_id", is_own_conversation),
        ("cotal_queue", "number", is_own_dm),
    ):
        source = found.scope if found.is_free else unclaimed
        tx.execute_many(
            f"UPDATE {table} SET scope = ? WHERE {key} = ? AND scope = ?",
            [
                (scope if own else unclaimed, row, source)
                for row, own in is_own.items()
                if own != is_founder
            ],
        )
    return scope, found.scope if found.is_free and not is_founder else None


def _unclaimed(old_scope: str) -> str:
    return f"unclaimed {old_scope}"


def note_format_1_owners(tx: Transaction) -> None:
    """A step of the migration: record the aliases' order and the conversations' streams."""
    order = tx.column_types["insertion_order"]
    counts: Counter[str] = Counter()
    positions = []
    for alias, scope in tx.execute(f"SELECT alias, scope FROM cotal_scopes ORDER BY {order}"):
        counts[scope] += 1
        positions.append((counts[scope], alias))
    tx.execute_many("UPDATE cotal_scopes SET old_position = ? WHERE alias = ?", positions)

    for scope in (scope for scope, count in counts.items() if count >= _ALIASES_OF_TWO_TENANTS):
        streams = defaultdict(set)
        query = "SELECT context_id, details FROM cotal_turns WHERE scope = ?"
        for context_id, details in tx.execute(query, [scope]):
            if created := json.loads(details).get("stream_created"):
                streams[context_id].add(created)
        # If both tenants wrote in a conversation, the joined text matches neither tenant's stream.
        tx.execute_many(
            "INSERT INTO cotal_old_conversations VALUES (?, ?, ?)",
            [(context_id, scope, " ".join(created)) for context_id, created in streams.items()],
        )
