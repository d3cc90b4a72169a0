"""A Celery app whose job asks an agent, and is run again until the answer has come."""

import os

import celery

import cotal_sync

app = celery.Celery("jobs", broker=os.environ["CELERY_BROKER_URL"])
mesh = cotal_sync.CotalEndpoint.from_env(name="jobs")


@app.task(
    bind=True, autoretry_for=[cotal_sync.NoReplyError], default_retry_delay=0, max_retries=100
)
def ask(job, text):
    turn = mesh.conversation("claude", id=text).send(text, message_id=job.request.id)
    publish.delay(turn.id, turn.result(timeout=0.2).text)


@app.task
def publish(turn_id, answer):
    mesh.multicast("answers", answer, data=mesh.turn(turn_id).question.text)
