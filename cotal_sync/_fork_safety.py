"""The fork gate's former address, for the modules that still import it from here."""

from cotal_sync._runtime.fork_gate import BRIEFLY, delay_forks, lazy_property

__all__ = ["BRIEFLY", "delay_forks", "lazy_property"]
