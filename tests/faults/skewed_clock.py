"""Runs a module with a wall clock that is wrong: ``skewed_clock SECONDS MODULE [ARGUMENT...]``."""

import runpy
import sys
import time
from types import SimpleNamespace
from unittest import mock


def main(seconds, module, *arguments):
    skew = float(seconds)
    true_time = time.time
    # Before any import of the library, which may bind these names.
    time.time = lambda: true_time() + skew
    time.time_ns = lambda: int(time.time() * 1e9)
    sys.argv = [module, *arguments]
    # Processes on two machines share a database server, which has one clock for both.
    with mock.patch("cotal_sync._store.sqlite.time", SimpleNamespace(time=true_time)):
        runpy.run_module(module, run_name="__main__")


if __name__ == "__main__":
    main(*sys.argv[1:])
