"""The benchmarks keep working. What they measure is never asserted."""

import subprocess
import sys
from pathlib import Path

from benchmarks import table
from benchmarks.processes import CELERY_CHUNKS, NODE, OURS, WRAPPER
from benchmarks.redis_server import celery_can_run
from benchmarks.workloads import Workload


def contenders_in_a_short_run(workload, *more):
    options = ["--rounds=1", "--scale=0.01", "--without=Node", "--without=KiB", "--without=asyncio"]
    printed = subprocess.check_output(
        [sys.executable, "-m", "benchmarks", workload, *options, *more],
        cwd=Path(__file__).parents[1],
        text=True,
    )
    return [line.split(" | ")[1] for line in printed.splitlines()[2:]]


def test_a_short_run_prints_a_row_for_each_contender():
    assert contenders_in_a_short_run("backlog") == ["cotal_sync", "raw socket", "usual wrapper"]


def test_a_batch_runs_against_celery_where_that_is_installed():
    rivals = [CELERY_CHUNKS.name] if celery_can_run() else []
    left_out = [f"--without={name}" for name in ("cotal_sync,", "group", "Dask", "joblib")]
    assert contenders_in_a_short_run("5,000 quick", *left_out) == ["cotal_sync", *rivals]


def test_a_miss_is_reported_as_a_miss_for_rates_and_for_times():
    workload = Workload("w", None, {"rate": "1/s", "median": "ms"}, targets={WRAPPER: 2, NODE: 2})
    figures = {OURS: (30, 2), WRAPPER: (10, 3), NODE: (20, 8)}
    samples = {who: [{"rate": rate, "median": ms}] for who, (rate, ms) in figures.items()}
    endings = [row.split(" | ", 4)[4] for row in table.rows(workload, samples) if "x" in row]
    assert endings == [
        "3.00x | 2x: met |",
        "1.50x | 2x: MISSED |",
        "1.50x | 2x: MISSED |",
        "4.00x | 2x: met |",
    ]
