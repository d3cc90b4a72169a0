"""Batches: many items, each asked of a role. ``run.py`` is the place to start reading."""
