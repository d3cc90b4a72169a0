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
        # The default of 120 s would outlast gunicorn's --timeout.
        answer = mesh.ask_role("reviewer", flask.request.args["text"], timeout=25)
    except cotal_sync.CotalError as error:
        return {"error": error.code}, 504 if isinstance(error, TimeoutError) else 502
    return {"review": answer.text, "worker": os.getpid()}


@app.post("/tickets")
def open_ticket():
    """Nobody waits here. The answer is a DM to the service, which its peer handles."""
    receipt = mesh.anycast("reviewer", flask.request.form["text"])
    return {"ticket": receipt.message.id}, 202


@app.get("/health")
def health():
    report = mesh.health()
    return report, 200 if report["ready"] else 503


# This runs only in a process that has called start() or serve_forever(). Every process registers
# it all the same: on an open mesh, that is what gives them one address.
@mesh.on_dm(around=app.app_context)
def handle_dm(dm):
    if ticket := dm.message.reply_to:
        mesh.multicast("reviews", dm.text, data={"ticket": ticket})
    else:
        dm.reply(f"{flask.current_app.name} got: {dm.text}")
