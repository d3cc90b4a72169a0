"""The contenders, and the process in which one of them runs one job."""

import json
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

_ROOT = Path(__file__).parents[1]
_NODE_FOLDER = Path(__file__).parent / "contenders" / "node"


class Contender(NamedTuple):
    """A client under test. ``module`` is its file in ``contenders``."""

    name: str
    module: str
    #: cotal_sync reads 64 KiB at a time, where asyncio's default is 256 KiB. A rival can too.
    read_size: int | None = None
    #: For a batch: whether Celery uses chunks, or which of our ways is taken.
    options: tuple = ()


OURS = Contender("cotal_sync", "ours")
RAW = Contender("raw socket", "raw")
ASYNCIO = Contender("asyncio nats-py", "aio")
ASYNCIO_TUNED = Contender("asyncio nats-py, 64 KiB reads", "aio", 65536)
WRAPPER = Contender("usual wrapper", "wrapper")
WRAPPER_TUNED = Contender("usual wrapper, 64 KiB reads", "wrapper", 65536)
NODE = Contender("Node", "node")
CELERY = Contender("Celery group on Redis", "celery_tasks")
CELERY_CHUNKS = Contender("Celery chunks, best size", "celery_tasks", options=("chunks",))
DASK = Contender("Dask", "dask_cluster")
JOBLIB = Contender("joblib", "joblib_pool")
OURS_PLAIN = Contender("cotal_sync, on_task", "ours", options=("plain",))
OURS_STORED = Contender("cotal_sync, with an id", "ours", options=("stored",))
EVERYONE = (OURS, RAW, ASYNCIO, ASYNCIO_TUNED, WRAPPER, WRAPPER_TUNED, NODE)


def prepare_node():
    """Install Node's NATS client beside its script. Returns whether Node can take part."""
    if not (shutil.which("node") and shutil.which("npm")):
        return False
    if (_NODE_FOLDER / "node_modules").exists():
        return True
    install = ["npm", "install", "--silent", "--no-package-lock", "--no-audit", "--no-fund"]
    return subprocess.run(install, cwd=_NODE_FOLDER).returncode == 0


class ContenderProcess:
    """A contender's process, which reports on its stdout and waits for a line on its stdin."""

    def __init__(self, contender, job, spec):
        self._title = f"{contender.name}: {job}"
        program = [sys.executable, "-m", "benchmarks.sample", contender.module]
        if contender is NODE:
            program = ["node", str(_NODE_FOLDER / "sample.js")]
        self._process = subprocess.Popen(
            [*program, job, json.dumps(spec | {"read_size": contender.read_size})],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            bufsize=1,
            cwd=_ROOT,
        )

    def read_report(self):
        """The next thing that it reports: that it is ready, or its result."""
        if line := self._process.stdout.readline():
            return json.loads(line)
        raise RuntimeError(f"{self._title} failed")

    def resume(self):
        self._process.stdin.write("\n")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._process.kill()
        self._process.communicate()
