"""A store without an endpoint, and a counter to keep in it."""

from cotal_sync._store.location import locate
from cotal_sync._store.scopes import Owner
from cotal_sync._store.store import Store


def open_store(location, *aliases):
    return Store(locate(location), lambda: Owner(aliases or ("me",)))


def count_in(tx):
    rows = tx.execute("SELECT attempts FROM cotal_attempts WHERE key = ?", [tx.scope])
    return rows[0][0] if rows else 0


def increment(tx):
    """Read and then write, which loses counts unless writers run one at a time."""
    count = count_in(tx) + 1
    tx.execute("DELETE FROM cotal_attempts WHERE key = ?", [tx.scope])
    tx.execute("INSERT INTO cotal_attempts VALUES (?, ?, 0, 0, ?)", [tx.scope, count, tx.now])
