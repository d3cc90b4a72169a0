"""The support desk's pages. Any worker can serve any ticket, since the store has them all.

gunicorn --workers 4 --threads 16 web:app
"""

import json
import uuid

import flask
from desk import conversation_of, turn_of

import cotal_sync

# The browser then reconnects. So a page that was closed holds a thread for no longer than this,
# and a worker that is told to stop ends within gunicorn's --graceful-timeout.
STREAM_SECONDS = 10

app = flask.Flask(__name__)
app.config["MAX_CONTENT_LENGTH"] = 64 * 1024


@app.get("/")
def show_form():
    return flask.render_template("form.html", form_id=uuid.uuid4())


@app.post("/forms/<uuid:form_id>")
def open_ticket(form_id):
    question = flask.request.form["question"].strip()
    if not question:
        flask.abort(400, "The question is empty.")
    # Nobody can guess this id. A form that is submitted twice gives the same id, and the
    # message_id then keeps the question from being asked twice.
    ticket = uuid.uuid5(form_id, question)
    conversation_of(ticket).send(question, message_id="question", retries=2)
    return flask.redirect(flask.url_for("show_ticket", ticket=ticket), 303)


@app.get("/tickets/<uuid:ticket>")
def show_ticket(ticket):
    turn = turn_of(ticket) or flask.abort(404)
    return flask.render_template("ticket.html", ticket=ticket, question=turn.question.text)


@app.get("/tickets/<uuid:ticket>/events")
def stream_ticket(ticket):
    last_seen = flask.request.headers.get("Last-Event-ID", 0, type=int)
    if not 0 <= last_seen < 2**53:
        flask.abort(400, "Last-Event-ID is not the id of an event.")
    # The second header keeps nginx from holding events back.
    headers = {"Cache-Control": "no-store", "X-Accel-Buffering": "no"}
    events = follow(ticket, last_seen)
    return flask.Response(events, mimetype="text/event-stream", headers=headers)


@app.errorhandler(cotal_sync.CotalError)
def show_outage(error):
    app.logger.error("the mesh or the store cannot be used: %s", error)
    return "The desk is unavailable. Please try again shortly.", 503


def follow(ticket, last_seen):
    # This goes out before anything can fail. A browser reconnects to a stream that breaks off,
    # but never after an error status.
    yield "retry: 500\n\n"
    turn = turn_of(ticket)
    if turn is None:
        yield event("end", {"state": "unknown"})
        return
    try:
        for reply in turn.stream(timeout=STREAM_SECONDS, after=last_seen):
            yield event("reply", {"sender": reply.sender.name, "text": reply.text}, reply.seq)
    except cotal_sync.NoReplyError as error:
        yield event("waiting", {"reason": error.reason})
    except cotal_sync.CotalError:
        if turn.error is None:
            raise  # An outage, and not the turn's own failure.
        yield event("end", {"state": "failed"})
    else:
        yield event("end", {"state": "done"})


def event(name, data, event_id=None):
    """JSON escapes line breaks, so no peer's text can end the event or begin another."""
    id_line = "" if event_id is None else f"id: {event_id}\n"
    return f"{id_line}event: {name}\ndata: {json.dumps(data)}\n\n"
