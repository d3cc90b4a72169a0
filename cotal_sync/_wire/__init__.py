"""Cotal's names, envelopes, records and credentials as values. No I/O happens here."""
