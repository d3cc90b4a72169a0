"""The ``runtime`` of an endpoint's presence row: which process it is, and when that started."""

from __future__ import annotations

import math
import os
import uuid

import psutil

from cotal_sync._wire.jsontext import Json
from cotal_sync._wire.presence import RUNTIME_SOURCE

# By pid as well as lifecycle, so that a forked child never shows its parent's observation.
_runtimes: dict[tuple[int, str | None], Json] = {}
_start_times: dict[int, int] = {}


def runtime_of(lifecycle_uid: str | None) -> Json:
    pid = os.getpid()
    if pid not in _start_times:
        _start_times.setdefault(pid, math.floor(psutil.Process(pid).create_time() * 1000))
    runtime = {"id": str(uuid.uuid4()), "startedAt": _start_times[pid], "source": RUNTIME_SOURCE}
    return _runtimes.setdefault((pid, lifecycle_uid), runtime)
