"""Dask's distributed scheduler on loopback, with its default settings."""

import logging
import os
import warnings

import dask.bag
import dask.dataframe
from distributed import Client

from benchmarks import batches


def map_items(spec):
    # A Dask that has been configured for a real cluster must not connect to it.
    os.environ.pop("DASK_SCHEDULER_ADDRESS", None)
    dask.config.set({"scheduler-address": None})

    def run(items):
        if "shape" not in spec:
            bag = dask.bag.from_sequence(items, npartitions=batches.WORKERS)
            return bag.map(batches.double).compute()
        frame = dask.dataframe.from_pandas(items, npartitions=batches.WORKERS)
        return frame.map_partitions(batches.score, meta=("c0", "f8")).compute()

    warnings.filterwarnings("ignore", "Sending large graph")
    workers = {"n_workers": batches.WORKERS, "threads_per_worker": 1, "host": "127.0.0.1"}
    with Client(**workers, dashboard_address="127.0.0.1:0", silence_logs=logging.CRITICAL):
        return batches.timed(spec, run)
