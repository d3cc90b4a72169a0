"""What the log and the middleware are told."""

import contextlib
import logging
import logging.handlers
import queue
from concurrent.futures import Future

import pytest

from cotal_sync._runtime import events
from tests.support import Seen, echo, eventually, listen, numbers
from tests.support.messaging import send_all


def logged(caplog, level):
    return [r.getMessage() for r in caplog.records if (r.name, r.levelno) == ("cotal_sync", level)]


@pytest.mark.mesh(token="hunter2")
def test_info_tells_the_life_and_debug_each_message_without_its_content(mesh, caplog):
    caplog.set_level(logging.DEBUG, "cotal_sync")
    web, worker = mesh.endpoint("web"), mesh.endpoint("worker")
    worker.on_dm(echo)
    worker.start().reconnect()
    answer = web.ask("worker", "top secret", data={"card": "4111-1111"})
    worker.stop()
    eventually(lambda: any("has stopped" in line for line in logged(caplog, logging.INFO)))

    connected = f"'worker' is connected to space 'main' at {mesh.url}, as the peer {worker.id}"
    assert [line for line in logged(caplog, logging.INFO) if line.startswith("'worker'")] == [
        "'worker' has tests.support.echo as a DM handler",
        connected,
        f"'worker' is disconnected from {mesh.url}",
        connected,
        "'worker' is stopping",
        "'worker' has stopped: 1 sent, 1 handled, 0 failed",
    ]
    for message_id, steps in [
        (answer.message.reply_to, ["'web' is sending", "'worker' received", "'worker' ran"]),
        (answer.id, ["'worker' is sending", "'web' received"]),
    ]:
        lines = [line for line in logged(caplog, logging.DEBUG) if message_id in line]
        assert all(step in line for step, line in zip(steps, lines, strict=True))
    assert not any(word in caplog.text for word in ("top secret", "4111-1111", "hunter2"))


def test_a_failure_names_its_message_and_the_event_carries_the_delivery(mesh, wire, caplog):
    def charge(dm):
        raise KeyError

    worker = mesh.connect("worker")
    listen(worker, "warning")
    worker.on_dm(charge, max_attempts=2, backoff=0)
    wire.dm(worker.id, id="order\n17", **{"from": {"id": "local.raw", "name": "\x1b[2Jweb"}})
    eventually(lambda: len(logged(caplog, logging.ERROR)) == 2)
    assert logged(caplog, logging.ERROR)[1].endswith(
        r"charge raised KeyError on DM 'order\n17' from '\x1b[2Jweb' (local.raw), in attempt 2"
    )
    errors = listen(worker, "error")
    wire.dm(worker.id, "next")
    assert [(type(e), e.delivery.text, e.delivery.attempt) for e in errors.wait(2)] == [
        (KeyError, "next", 1),
        (KeyError, "next", 2),
    ]


@pytest.mark.parametrize("ending", ["period", "stop"])
def test_a_flood_of_one_failure_is_summarised_and_hides_no_other(mesh, caplog, monkeypatch, ending):
    monkeypatch.setattr(events, "_PERIOD", 3 if ending == "period" else 600)
    worker = mesh.connect("worker")
    send_all(worker, worker.id, [*numbers(200), "other"])
    worker.on_dm(lambda dm: int(dm.text) / 0, max_attempts=1)
    eventually(lambda: worker.health()["messages"]["failed"] == 201)
    if ending == "stop":
        worker.stop()
    for level, total in [(logging.ERROR, "makes 200:"), (logging.WARNING, "makes 201:")]:
        eventually(lambda level=level, total=total: total in str(logged(caplog, level)))
        assert len(logged(caplog, level)) < 20
    assert sum("raised ValueError" in line for line in logged(caplog, logging.ERROR)) == 1


@pytest.mark.parametrize("style", ["direct", "queued", "terse"])
def test_a_log_handler_that_sends_causes_no_endless_loop(mesh, caplog, cleanup, style):
    app, reader = mesh.connect("app"), mesh.connect("reader")
    posts = reader.on_channel("logs", Seen()) if style != "terse" else None
    emitted = Seen()

    class ToMesh(logging.Handler):
        def emit(self, record):
            emitted(record)
            if len(emitted) < 50:
                app.multicast("logs", "a record" if style == "terse" else self.format(record))

    handler = ToMesh()
    if style == "queued":
        listener = logging.handlers.QueueListener(records := queue.Queue(), handler)
        listener.start()
        cleanup.callback(listener.stop)
        handler = logging.handlers.QueueHandler(records)
    handler.addFilter(lambda record: record.levelno == logging.DEBUG)
    caplog.set_level(logging.DEBUG, "cotal_sync")
    logging.getLogger("cotal_sync").addHandler(handler)
    cleanup.callback(logging.getLogger("cotal_sync").removeHandler, handler)
    for count in (1, 2, 3):
        app.multicast("news", "x")
        if posts is not None:
            eventually(lambda count=count: reader.health()["messages"]["handled"] >= count)
    assert len(emitted) == 3


def test_middleware_wraps_each_kind_of_call_outermost_first(mesh, wire):
    me, steps = mesh.connect("me", role="r"), Seen()
    listen(me, "error")

    def recorder(name):
        @contextlib.contextmanager
        def middleware(delivery=None):
            steps(f"{name} {delivery.text}" if delivery else name)
            try:
                yield
            except KeyError:
                steps(f"{name} saw it")
                raise

        return middleware

    def handle(delivery):
        steps("handler")
        if delivery.attempt == 1:
            raise KeyError

    outer = me.use(recorder("outer"))
    me.use(recorder("inner")), me.use(outer)
    options = {"around": recorder("around"), "backoff": 0}
    me.on_dm(handle, **options), me.on_task(handle, **options)
    me.on_channel("news", handle, **options)
    sends = (
        lambda: wire.dm(me.id, "x"),
        lambda: me.anycast("r", "x"),
        lambda: wire.post("news", "x"),
    )
    call = ["outer x", "inner x", "around", "handler"]
    for send in sends:
        send()
        assert steps.wait(11) == [*call, "around saw it", "inner saw it", "outer saw it", *call]
        steps.clear()
    me.off(outer)
    wire.dm(me.id, "x")
    assert steps.wait(3)[:3] == call[1:]


def test_a_middleware_that_swallows_the_exception_has_handled_the_message(mesh, wire):
    me = mesh.connect("me")
    me.use(lambda delivery: contextlib.suppress(ZeroDivisionError))
    me.on_dm(lambda dm: 1 / 0)
    wire.dm(me.id)
    eventually(lambda: me.health()["messages"]["handled"] == 1)
    assert me.health()["retries"]["handler_retries"] == 0


@pytest.mark.parametrize("around", [None, contextlib.nullcontext])
def test_a_handler_that_returns_its_answer_is_warned_of_once(mesh, around):
    web, worker = mesh.endpoint("web"), mesh.endpoint("worker", role="upper")
    warnings = listen(worker, "warning")

    def harmless(dm):
        if dm.text == "answer":
            dm.reply("done")
        return Future() if dm.text == "later" else dm.text

    def forgetful(task):
        return task.text.upper()

    worker.on_dm(harmless, around=around)
    worker.on_task(forgetful, around=around)
    worker.start()
    web.unicast("worker", "no question")
    web.futures.ask("worker", "later")
    web.ask("worker", "answer")
    eventually(lambda: worker.health()["messages"]["handled"] == 3)
    web.futures.ask_role("upper", "one")
    web.futures.ask_role("upper", "two")
    eventually(lambda: worker.health()["messages"]["handled"] == 5)
    worker.stop()
    (warning,) = warnings.wait()
    assert warning.code == "not-answered"
    assert "forgetful returned a value" in str(warning) and "reply()" in str(warning)
