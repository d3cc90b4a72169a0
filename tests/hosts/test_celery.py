"""A module-level endpoint in Celery's prefork pool, on a real Redis."""

import sys
import threading

from benchmarks.redis_server import celery_can_run, redis_server
from tests.support import MAX_WAIT, eventually, postgres


def test_a_job_that_is_run_again_asks_once_and_hands_its_turn_on(cleanup, launch, mesh):
    if not celery_can_run():
        postgres.missing("install redis-server, and the dev extra")
    env = {"CELERY_BROKER_URL": f"redis://127.0.0.1:{cleanup.enter_context(redis_server())}"}
    retried = threading.Event()
    agent = mesh.agent("claude", lambda turn: retried.wait(4 * MAX_WAIT) and "42")
    reader = mesh.peer("reader", channels=["answers"])
    options = ["--concurrency=2", "--without-mingle", "--without-gossip", "--loglevel=INFO"]
    worker = launch(sys.executable, "-m", "celery", "--app=celery_jobs", "worker", *options, **env)
    launch(sys.executable, "-c", "import celery_jobs; celery_jobs.ask.delay('why?')", **env)

    eventually(lambda: worker.stderr.count("retry: Retry in") >= 2, 3 * MAX_WAIT)
    retried.set()
    (post,) = reader.wait(timeout=MAX_WAIT)
    assert (post.text, post.data, agent.texts) == ("42", "why?", ["why?"])
