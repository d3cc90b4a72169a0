"""A Celery group on Redis, with Celery's default settings."""

import os
import warnings

from celery import Celery, group, signals
from celery.exceptions import SecurityWarning

from benchmarks import job


def _app(spec):
    # These would win over the arguments, and lead to somebody's real broker.
    for variable in [name for name in os.environ if name.startswith("CELERY_")]:
        del os.environ[variable]
    url = f"redis://127.0.0.1:{spec['redis_port']}/0"
    app = Celery("bench", broker=url, backend=url)
    app.conf.worker_redirect_stdouts = False

    @app.task(name="double")
    def double(number):
        return 2 * number

    return app


def work(spec):
    """One process that runs one task at a time, as each of our workers is."""
    warnings.simplefilter("ignore", SecurityWarning)  # Of running as root, in a container.
    signals.worker_ready.connect(lambda **_: job.report({}), weak=False)
    options = ["--pool=solo", "--without-gossip", "--without-mingle", "--loglevel=ERROR"]
    _app(spec).worker_main(["--quiet", "worker", f"--hostname={os.getpid()}", *options])


def map_items(spec):
    double = _app(spec).tasks["double"]
    return job.rate_of_batch(spec, lambda items: group(map(double.s, items))().get(timeout=300))
