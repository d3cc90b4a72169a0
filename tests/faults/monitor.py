"""An actor's watch on its own process: when it was starved, what it holds and logs."""

import gc
import logging
import os
import sys
import threading
import time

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
        self._baseline = self._read()

    def usage(self, phase):
        if phase == "idle":  # For whoever has to find a leak.
            print(self._process.open_files(), self._process.net_connections(), file=sys.stderr)
        growth = (now - before for now, before in zip(self._read(), self._baseline, strict=True))
        return Usage(self._actor, phase, *growth)

    def _read(self):
        gc.collect()
        process = self._process
        megabytes = process.memory_info().rss >> 20
        # Another thread may have a file open for a moment, as to read the creds. A leak stays.
        counts = []
        for _ in range(5):
            counts.append(process.num_fds())
            time.sleep(_TICK)
        return process.num_threads(), min(counts), sys.getallocatedblocks(), megabytes
