"""joblib's pool of processes, with its default settings. It works on one machine only."""

import pandas
from joblib import Parallel, delayed
from joblib.externals.loky import get_reusable_executor

from benchmarks import batches


def map_items(spec):
    parallel = Parallel(n_jobs=batches.WORKERS)

    def run(items):
        if "shape" not in spec:
            return parallel(delayed(batches.double)(number) for number in items)
        size = -(-len(items) // batches.WORKERS)
        slices = (items[start : start + size] for start in range(0, len(items), size))
        return pandas.concat(parallel(map(delayed(batches.score), slices)))

    try:
        with parallel:
            return batches.timed(spec, run)
    finally:
        get_reusable_executor(reuse=True).terminate()
