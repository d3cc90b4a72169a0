"""Turns that have waited for long, without the wait."""

import contextlib
import sqlite3

import psycopg


def let_time_pass(store, seconds=300):
    """Make every change to the store's turns and conversations that much older."""
    store = str(store)
    connect = psycopg.connect if store.startswith("postgresql:") else sqlite3.connect
    with contextlib.closing(connect(store)) as database:
        database.execute(f"UPDATE cotal_turns SET changed_at = changed_at - {seconds}")
        database.execute(f"UPDATE cotal_conversations SET updated_at = updated_at - {seconds}")
        database.commit()
