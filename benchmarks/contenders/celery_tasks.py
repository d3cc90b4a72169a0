"""Celery on Redis, as a group or in chunks, with Celery's default settings."""

import os
import warnings
from functools import partial

from celery import Celery, group, signals
from celery.exceptions import SecurityWarning

from benchmarks import batches, job


def _app(spec):
    # These would win over the arguments, and lead to somebody's real broker.
    for variable in [name for name in os.environ if name.startswith("CELERY_")]:
        del os.environ[variable]
    url = f"redis://127.0.0.1:{spec['redis_port']}/0"
    app = Celery("bench", broker=url, backend=url)
    app.conf.worker_redirect_stdouts = False
    app.task(name="double")(batches.double)
    return app


def work(spec):
    """One process that runs one task at a time, as each of our workers is."""
    warnings.simplefilter("ignore", SecurityWarning)  # Of running as root, in a container.
    signals.worker_ready.connect(lambda **_: job.report({}), weak=False)
    options = ["--pool=solo", "--without-gossip", "--without-mingle", "--loglevel=ERROR"]
    _app(spec).worker_main(["--quiet", "worker", f"--hostname={os.getpid()}", *options])


def map_items(spec):
    double = _app(spec).tasks["double"]
    if not spec.get("chunks"):
        return batches.timed(spec, lambda items: group(map(double.s, items))().get(timeout=300))

    def run(items, size):
        chunks = double.chunks(zip(items), size)().get(timeout=300)
        return [result for chunk in chunks for result in chunk]

    samples = [batches.timed(spec, partial(run, size=size)) for size in batches.CELERY_CHUNKS]
    return max(samples, key=lambda sample: sample["rate"])
