"""What is measured, against whom, and the ratio that cotal_sync aims for."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from benchmarks import batches, scenarios, turns
from benchmarks.processes import (
    ASYNCIO,
    ASYNCIO_TUNED,
    CELERY,
    CELERY_CHUNKS,
    DASK,
    EVERYONE,
    JOBLIB,
    NODE,
    OURS,
    OURS_PLAIN,
    OURS_STORED,
    RAW,
    WRAPPER,
    WRAPPER_TUNED,
)


class Workload(NamedTuple):
    """One job that the contenders are timed on."""

    name: str
    sample: Callable
    #: The unit of each figure that is taken from a sample. Only for a rate is more better.
    units: dict
    contenders: tuple = (OURS,)
    targets: dict | None = None
    #: A figure of our own that must not be passed, or one for each of several figures.
    ceiling: float | dict | None = None
    #: For those that are slow and steady.
    most_rounds: int = 1000


_RATE = {"rate": "messages/s"}
_GROWTH = {"growth": "MB"}
_ASYNCIO_ONLY = (OURS, ASYNCIO, ASYNCIO_TUNED)
_MILLION = 1_000_000

SPEED = [
    Workload(
        "unicast, 1 thread",
        partial(scenarios.self_timed, job="send", count=4000, threads=1),
        _RATE,
        EVERYONE,
        {WRAPPER: 1.6, ASYNCIO: 1.1, NODE: 1.05},
    ),
    Workload(
        "unicast, 8 threads",
        partial(scenarios.self_timed, job="send", count=8000, threads=8),
        _RATE,
        tuple(contender for contender in EVERYONE if contender is not RAW),
        {WRAPPER: 1.6},
    ),
    Workload(
        "futures.unicast, 256 in flight",
        partial(scenarios.self_timed, job="pipeline", count=15_000),
        _RATE,
        EVERYONE,
        {WRAPPER: 3, ASYNCIO: 1.25, NODE: 1.5},
    ),
    Workload(
        "DM backlog through on_dm",
        partial(scenarios.backlog, job="drain", count=15_000),
        _RATE,
        EVERYONE,
        {WRAPPER: 4, ASYNCIO: 1.75},
    ),
    Workload(
        "DM-only reader",
        partial(scenarios.backlog, job="read_singly", count=3000, auth=True),
        _RATE,
        EVERYONE,
        {WRAPPER: 1.8, NODE: 1.05},
    ),
    Workload(
        "channel posts to a handler",
        partial(scenarios.burst, count=30_000),
        _RATE,
        EVERYONE,
        {WRAPPER: 1.2, ASYNCIO: 0.8},
    ),
    Workload(
        "ask round trip",
        partial(scenarios.round_trip, count=1500),
        {"median": "ms", "p99": "ms"},
        EVERYONE,
        {WRAPPER: 1.5, ASYNCIO: 1.05, NODE: 0.85},
    ),
]

_ITEMS = {"rate": "items/s"}

BATCHES = [
    Workload(
        "batch of 5,000 quick items",
        partial(batches.sample, count=5000),
        _ITEMS,
        (OURS, OURS_STORED, OURS_PLAIN, CELERY_CHUNKS, CELERY, DASK, JOBLIB),
        {CELERY_CHUNKS: 3},
        most_rounds=3,
    ),
    Workload(
        "batch of a frame, 50,000 by 32",
        partial(batches.sample, count=50_000, shape="numbers"),
        _ITEMS,
        (OURS, OURS_STORED, DASK, JOBLIB),
        {DASK: 0.67},
        most_rounds=3,
    ),
    Workload(
        "batch of 100 items of 0.2 s",
        partial(batches.sample, count=100, sleep=0.2),
        {"share": "times the workers' own time"},
        ceiling=1.1,
        most_rounds=1,
    ),
    Workload(
        "larger: 50,000 quick items",
        partial(batches.sample, count=50_000),
        _ITEMS,
        (OURS, OURS_STORED, CELERY_CHUNKS, DASK, JOBLIB),
        most_rounds=1,
    ),
    *(
        Workload(
            f"larger: {name}",
            partial(batches.sample, count=count, shape=shape),
            _ITEMS,
            (OURS, DASK, JOBLIB),
            most_rounds=1,
        )
        for name, count, shape in [
            ("a frame of 500,000 by 32", 500_000, "numbers"),
            ("a wide frame, 5,000 by 1,000", 5000, "wide"),
            ("50,000 rows of text", 50_000, "text"),
            ("50,000 ragged rows", 50_000, "ragged"),
        ]
    ),
]

SCALE = [
    *(
        Workload(
            f"read_presence, {peers:,} peers",
            partial(scenarios.self_timed, job="read_roster", count=1, peers=peers),
            {"median": "ms"},
            (*_ASYNCIO_ONLY, RAW),
            {ASYNCIO: 2},
            most_rounds=3,
        )
        for peers in (1000, 10_000)
    ),
    Workload(
        "following 1,000 peers",
        partial(scenarios.heartbeats, peers=1000),
        {"cpu": "% of a core"},
        _ASYNCIO_ONLY,
        {ASYNCIO: 1},
        most_rounds=3,
    ),
    *(
        Workload(
            f"CPU for a heartbeat, {peers:,} peers",
            partial(scenarios.heartbeats, peers=peers, ttl=60),
            {"per_beat": "µs"},
            most_rounds=3,
        )
        for peers in (100, 10_000)
    ),
    *(
        Workload(
            f"unicast by name, {peers:,} peers",
            partial(
                scenarios.self_timed, job="send", count=4000, threads=1, peers=peers, to="peer-7"
            ),
            _RATE,
        )
        for peers in (100, 10_000)
    ),
    *(
        Workload(
            f"a turn on {store}",
            partial(turns.sample_sizes, store=store),
            turns.SIZE_UNITS,
            most_rounds=3,
        )
        for store in turns.STORES
    ),
    *(
        Workload(
            f"waiting for turns on {store}, {'credentials' if auth else 'open'}",
            partial(turns.sample_waiters, store=store, auth=auth),
            turns.WAITER_UNITS,
            ceiling=turns.WAITER_CEILINGS,
            most_rounds=3,
        )
        for store in turns.STORES
        for auth in (False, True)
    ),
]

COST = [
    *(
        Workload(f"memory growth, {name}", sample, _GROWTH, ceiling=10, most_rounds=1)
        for name, sample in {
            "sending": partial(scenarios.self_timed, job="grow_sending", count=_MILLION),
            "receiving": partial(scenarios.backlog, job="grow_receiving", count=_MILLION),
            "stuck handlers": partial(scenarios.flood, count=_MILLION),
        }.items()
    ),
    Workload(
        "idle peer",
        partial(scenarios.heartbeats, peers=0, seconds=10),
        {"cpu": "% of a core"},
        most_rounds=1,
    ),
    Workload(
        "unicast beside a CPU-bound thread",
        partial(scenarios.self_timed, job="send_beside_busy_thread", count=40),
        {"median": "ms"},
        (OURS, RAW, WRAPPER, WRAPPER_TUNED),
        most_rounds=3,
    ),
    Workload(
        "heartbeat delay beside a CPU-bound thread",
        partial(scenarios.beat_delay, beats=6),
        {"delay": "ms"},
        most_rounds=1,
    ),
]

WORKLOADS = SPEED + BATCHES + SCALE + COST
