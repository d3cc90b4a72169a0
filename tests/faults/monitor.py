"""An actor's watch on its own process: when it was starved, what it holds and logs."""

import contextlib
import gc
import logging
import os
import sys
import threading
import time
from collections import Counter

import psutil

from tests.faults.history import Starved, Unexpected, Usage

_TICK = 0.02


def watch_for_starvation(journal, actor, parent):
    """Note each time this process is kept from running, and end it if ``parent`` dies."""

    def tick():
        due = time.monotonic()
        while os.getppid() == parent:
            if (now := time.monotonic()) - due > _TICK:
                journal.note(Starved(actor, due, now))
            due = now + _TICK
            time.sleep(_TICK)
        os._exit(1)

    threading.Thread(target=tick, name="monitor", daemon=True).start()


class ErrorRecorder(logging.Handler):
    """Notes each error that is logged as unexpected."""

    def __init__(self, journal, actor):
        super().__init__(logging.ERROR)
        self._journal = journal
        self._actor = actor

    def emit(self, record):
        self._journal.note(Unexpected(self._actor, self.format(record)))


class ResourceMeter:
    """Measures what this process holds, over what it held when the meter was made."""

    def __init__(self, actor):
        self._actor = actor
        self._process = psutil.Process()
        self._descriptors = _open_descriptors()
        self._baseline = self._read()

    def usage(self, phase, passing=()):
        """``passing`` names the files that a thread may have open just now, once each."""
        descriptors = _open_descriptors() - self._descriptors - Counter(passing)
        print(phase, dict(descriptors), file=sys.stderr)  # For whoever has to find a leak.
        growth = (now - before for now, before in zip(self._read(), self._baseline, strict=True))
        threads, objects, megabytes = growth
        return Usage(self._actor, phase, threads, descriptors.total(), objects, megabytes)

    def _read(self):
        gc.collect()
        megabytes = self._process.memory_info().rss >> 20
        return self._process.num_threads(), sys.getallocatedblocks(), megabytes


def _open_descriptors():
    """What each descriptor of this process leads to: a path, or a name such as ``socket:[7]``."""
    targets = Counter()
    for number in os.listdir("/proc/self/fd"):
        with contextlib.suppress(FileNotFoundError):  # It has been closed since.
            targets[os.readlink(f"/proc/self/fd/{number}").removesuffix(" (deleted)")] += 1
    return targets
