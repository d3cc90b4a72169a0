"""The fault run: numbered messages, faults drawn from a seed, and a check of the history."""
