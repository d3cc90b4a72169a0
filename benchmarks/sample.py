"""Runs one job of one Python contender: ``python -m benchmarks.sample MODULE JOB SPEC``."""

import asyncio
import importlib
import inspect
import json
import os
import sys

from benchmarks import job

if __name__ == "__main__":
    contender = importlib.import_module(f"benchmarks.contenders.{sys.argv[1]}")
    result = getattr(contender, sys.argv[2])(json.loads(sys.argv[3]))
    job.report((asyncio.run(result) if inspect.iscoroutine(result) else result) or {})
    # The runner may still be waiting for the last acks to reach the broker.
    sys.stdin.read()
    os._exit(0)
