"""A gunicorn config whose one worker is also the peer, so that no second process is needed.

COTAL_LINK=cotal://127.0.0.1/main gunicorn --config gunicorn_peer.py flask_app:app
"""

workers = 1
threads = 8


def post_worker_init(worker):
    from flask_app import mesh

    mesh.start()


def worker_exit(server, worker):
    from flask_app import mesh

    mesh.stop()
