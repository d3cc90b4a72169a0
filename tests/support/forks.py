"""Checking something in a forked child."""

import os
import signal

from tests.support import MAX_WAIT


def holds_in_a_child(check):
    """Whether ``check()`` is true there, and in time."""
    if (child := os.fork()) == 0:
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(MAX_WAIT)
        try:
            os._exit(not check())
        finally:
            os._exit(1)
    return os.waitpid(child, 0)[1] == 0
