"""A Flask service that puts questions to a role.

COTAL_LINK=cotal://127.0.0.1/main gunicorn --workers 4 flask_app:app
"""

import os

import flask

import cotal_sync

app = flask.Flask(__name__)
# Nothing connects here. Each web worker connects by itself, on its first use.
mesh = cotal_sync.CotalEndpoint.from_env(name="web")


@app.get("/review")
def review():
    try:
        answer = mesh.ask_role("reviewer", flask.request.args["text"], timeout=25)
    except cotal_sync.CotalError as error:
        return {"error": error.code}, 504 if isinstance(error, TimeoutError) else 502
    return {"review": answer.text, "worker": os.getpid()}


@app.get("/health")
def health():
    report = mesh.health()
    return report, 200 if report["ok"] else 503


# This runs only in a process that has called start() or serve_forever().
@mesh.on_dm(around=app.app_context)
def greet(dm):
    dm.reply(f"{flask.current_app.name} got: {dm.text}")
