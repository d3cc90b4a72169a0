"""A worker for the role "reviewer". SIGTERM or Ctrl-C lets its running tasks finish.

COTAL_LINK=cotal://127.0.0.1/main python role_worker.py
"""

import cotal_sync

worker = cotal_sync.CotalEndpoint.from_env(name="review-worker", role="reviewer")


@worker.on_task(threads=4)
def review(task):
    task.reply(f"{len(task.text.split())} word(s): {task.text}")


worker.serve_forever()
