"""The batch workloads: their inputs, the work on them, and the check of the results.

A contender has ``work(spec)`` for a worker's process, and ``map_items(spec)`` for the caller's.
The spec says what the job is: ``count`` numbers that each take ``sleep`` seconds, or a frame of
``count`` rows and some ``shape``.
"""

import contextlib
import statistics
import tempfile
import time

from benchmarks.broker import Broker
from benchmarks.processes import ContenderProcess
from benchmarks.redis_server import redis_server

WORKERS = 4
#: The sizes of chunk that Celery is tried with. Its best one counts.
CELERY_CHUNKS = (50, 250, 1250)


def sample(contender, scale, count, **job):
    """One process maps a job over the workers, each of which has a process and one thread."""
    job |= dict.fromkeys(contender.options, True)
    with contextlib.ExitStack() as stack:
        job["store"] = stack.enter_context(tempfile.TemporaryDirectory()) + "/store.db"
        specs = [{}]  # Dask and joblib start workers of their own.
        if contender.module == "celery_tasks":
            specs = [{"redis_port": stack.enter_context(redis_server())}] * (WORKERS + 1)
        elif contender.module == "ours":
            broker = stack.enter_context(Broker())
            specs = [broker.make_inbox(f"bench{number}") for number in range(WORKERS + 1)]
        workers = [ContenderProcess(contender, "work", spec | job) for spec in specs[1:]]
        for worker in [stack.enter_context(worker) for worker in workers]:
            worker.read_report()
        spec = specs[0] | job | {"count": max(8, int(count * scale))}
        return stack.enter_context(ContenderProcess(contender, "map_items", spec)).read_report()


def double(number, sleep=0):
    if sleep:
        time.sleep(sleep)
    return 2 * number


def score(frame):
    """Light work on every row, so that the time is that of moving the frame."""
    return 2 * frame["c0"]


def make_frame(count, shape):
    import numpy
    import pandas

    random = numpy.random.default_rng(1)
    width = {"numbers": 32, "wide": 1000}.get(shape, 1)
    frame = pandas.DataFrame(random.random((count, width)), columns=[f"c{n}" for n in range(width)])
    if shape == "text":
        for name in ("title", "body", "author", "tags"):
            frame[name] = [f"{name} {n} " * 8 for n in range(count)]
    if shape == "ragged":  # Most rows have about 20 bytes, and a few have up to 200 KB.
        lengths = numpy.minimum(200_000, 10 * (1 + random.pareto(0.9, count))).astype(int)
        frame["body"] = ["x" * length for length in lengths]
    return frame


def timed(spec, run):
    """The median rate of ``run(items)``, which gives the results in order, after a warm-up."""
    count, sleep = spec["count"], spec.get("sleep", 0)
    items = make_frame(count, spec["shape"]) if "shape" in spec else range(count)
    expected = list(score(items)) if "shape" in spec else [2 * number for number in items]
    for _ in range(1 if sleep else 3):  # Each worker must have loaded what it needs.
        run(items[: max(8, count // 10)])
    seconds = []
    while not seconds or (len(seconds) < 5 and sum(seconds) < 1):
        start = time.perf_counter()
        results = run(items)
        seconds.append(time.perf_counter() - start)
        if list(results) != expected:
            raise ValueError("a wrong result")
    median = statistics.median(seconds)
    return {"rate": count / median} | ({"share": median * WORKERS / count / sleep} if sleep else {})
