"""Measures cotal_sync beside the other ways to do the same jobs. Run ``python -m benchmarks``."""
