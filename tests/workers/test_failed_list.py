"""What becomes of a message whose handler keeps failing."""

import contextlib
import json
import pickle
import sqlite3
import subprocess
import sys
import threading
import time
from datetime import datetime, timezone

import pytest

import cotal_sync
from cotal_sync import StoreError
from cotal_sync._wire import extensions
from tests.support import MAX_WAIT, Seen, eventually, listen, on_both_meshes
from tests.support.messaging import Gate, lasting, verdicts
from tests.support.wire import envelope


def quiet(endpoint):
    """Keep its faults out of the log, and give what it sets aside."""
    listen(endpoint, "error"), listen(endpoint, "warning")
    return listen(endpoint, "failed")


def broken(delivery):
    raise KeyError("card 4111")


def error_reply(wire_messages):
    reply = json.loads(wire_messages.wait()[0].data)
    return reply, extensions.find_part(reply, extensions.ERROR)


@on_both_meshes
def test_by_default_a_question_gets_3_attempts_and_anything_else_20(mesh, wire):
    web, worker = mesh.connect("web"), mesh.connect("worker", role="r")
    failed, attempts = quiet(worker), Seen()

    def handle(delivery):
        attempts((delivery.id, delivery.attempt))
        broken(delivery)

    worker.on_dm(handle, backoff=0), worker.on_task(handle, backoff=0)
    worker.on_channel("news", handle, backoff=0)
    web.futures.ask(worker.id, "question"), web.futures.ask_role("r", "question")
    web.unicast(worker.id, "other"), web.anycast("r", "other"), web.multicast("news", "other")
    failed.wait(5)
    listed = worker.failed()
    assert sorted((each.kind, each.message.text, each.attempts) for each in listed) == [
        ("anycast", "other", 20),
        ("anycast", "question", 3),
        ("channel", "other", 20),
        ("dm", "other", 20),
        ("dm", "question", 3),
    ]
    for each in listed:
        numbers = [number for message_id, number in attempts if message_id == each.message.id]
        assert numbers == list(range(1, each.attempts + 1))
        assert (each.error, each.reason) == ("KeyError: 'card 4111'", "max-attempts")
        assert each.handler.endswith("handle") and each.traceback.endswith("in broken")
        assert abs((datetime.now(timezone.utc) - each.failed_at).total_seconds()) < 600
    eventually(lambda: wire.is_drained(worker) and not wire.state("TASK")["messages"])
    assert worker.health()["messages"]["failed"] == 5
    assert (len(worker.failed(limit=2)), web.failed()) == (2, [])


@pytest.mark.parametrize("exposed", [False, True])
def test_the_asker_learns_only_the_type_unless_errors_are_exposed(mesh, wire, exposed):
    web, worker = mesh.connect("web"), mesh.connect("worker")
    quiet(worker)
    replies = wire.subscribe(f"cotal.main.inst.{web.id}.>")
    questions = Seen()
    worker.on_dm(lambda dm: (questions(dm), broken(dm)), max_attempts=1, expose_errors=exposed)
    web.futures.ask(worker.id, "pay")
    reply, part = error_reply(replies)
    text = "KeyError: 'card 4111'" if exposed else "the handler raised KeyError"
    assert reply["parts"] == [{"kind": "text", "text": text}, part]
    assert part["type"] == "KeyError"
    assert (reply["replyTo"], reply["contextId"]) == (questions[0].id, questions[0].context_id)
    assert len(worker.failed()) == 1


def test_fail_settles_at_once_and_gives_its_text_to_the_asker(mesh, wire):
    web, worker = mesh.connect("web"), mesh.connect("worker", role="r")
    warnings, calls = listen(worker, "warning"), Seen()
    replies = wire.subscribe(f"cotal.main.inst.{web.id}.>")
    worker.on_task(lambda task: (calls(task), task.fail("card declined"), task.ack()))
    web.futures.ask_role("r", "pay")
    reply, part = error_reply(replies)
    assert (reply["parts"][0]["text"], part) == ("card declined", {"kind": extensions.ERROR})
    eventually(lambda: not wire.state("TASK")["messages"])
    (entry,) = worker.failed()
    assert (entry.error, entry.reason, entry.attempts) == ("card declined", "rejected", 1)
    assert (len(calls), warnings.codes) == (1, [])


def test_only_an_unanswered_question_gets_an_error(mesh, wire):
    worker = mesh.connect("worker")
    failed = quiet(worker)
    replies = wire.subscribe("cotal.main.inst.local.raw.>")

    def handle(dm):
        if dm.text == "answered":
            dm.reply("done")
        broken(dm)

    worker.on_dm(handle, max_attempts=1)
    wire.dm(worker.id, "no question")
    wire.dm(worker.id, "an answer", contextId="chat.1", replyTo="earlier")
    wire.dm(worker.id, "an error", contextId="chat.2", parts=[extensions.error_part(None)])
    wire.dm(worker.id, "answered", contextId="chat.3")
    wire.dm(worker.id, "a question", contextId="chat.4")
    failed.wait(5)
    worker.unicast("local.raw", "end", context_id="end")
    contexts = [json.loads(each.data)["contextId"] for each in replies.wait(3)]
    assert contexts == ["chat.3", "chat.4", "end"]


def test_retry_on_and_backoff(mesh, proxy):
    worker = mesh.connect("worker", servers=proxy.url)
    failed = quiet(worker)

    @worker.on_dm(retry_on=(OSError,), backoff=lambda attempt: attempt / 100, max_attempts=None)
    def handle(dm):
        raise ConnectionError if dm.attempt < 3 else ValueError

    worker.unicast(worker.id, "x")
    assert (failed.wait()[0].reason, failed[0].attempts) == ("not-retried", 3)
    expected = [b'-NAK {"delay":10000000}', b'-NAK {"delay":20000000}', b"+ACK"]
    eventually(lambda: verdicts(proxy) == expected)


def test_a_broken_backoff_and_an_unprintable_exception_lose_nothing(mesh):
    class Unprintable(Exception):
        def __str__(self):
            raise RuntimeError

    def handle(dm):
        raise Unprintable

    worker = mesh.connect("worker")
    errors, failed = listen(worker, "error"), quiet(worker)
    worker.on_dm(handle, max_attempts=2, backoff=lambda _: "soon")
    worker.unicast(worker.id, "x")
    assert failed.wait()[0].error == "Unprintable"
    assert "what backoff returns" in str(errors[0])


def test_with_no_limit_a_question_is_tried_until_it_works(mesh):
    web, worker = mesh.connect("web"), mesh.connect("worker")
    quiet(worker)
    worker.on_dm(lambda dm: dm.reply(str(1 // (dm.attempt // 25))), max_attempts=None, backoff=0)
    assert web.ask(worker.id, "?").text == "1"


@on_both_meshes
def test_a_later_process_retries_the_original_and_its_reply_reaches_the_sender(
    mesh, store_location
):
    options = lasting(mesh) | {"store": store_location}
    web, worker = mesh.connect("web"), mesh.connect("worker", **options)
    failed = quiet(worker)
    worker.on_dm(lambda dm: (dm.data.clear(), broken(dm)), max_attempts=1)
    data = {"order": 17, "odd": "\0 \ud800 %s ?"}
    sent = web.unicast(worker.id, "pay", data=data)
    web.unicast(worker.id, "unwanted", data={})
    failed.wait(2)
    worker.stop()

    later = mesh.endpoint("worker", **options)
    quiet(later)
    entry, unwanted = later.failed()
    with pytest.raises(cotal_sync.UsageError, match="register it, or pass it"):
        entry.retry()
    assert entry.retry(lambda dm: 1 / 0) is False
    assert entry.retry(lambda dm: dm.nak()) is False
    assert (entry.attempts, later.failed()[0].error) == (3, entry.error)
    later.on_dm(lambda dm: dm.reply(data=[dm.data, dm.attempt]))
    assert entry.retry() is True
    with web.receive(MAX_WAIT) as reply:
        assert (reply.data, reply.message.reply_to) == ([data, 4], sent.id)
    assert entry.retry() is False  # It has gone, which must not end a loop over the list.
    unwanted.discard(), unwanted.discard()
    assert later.failed() == []


def test_a_retry_runs_on_the_failed_handlers_threads_and_on_no_other_handler(mesh, wire):
    me, steady, threads = mesh.connect("me"), Seen(), Seen()
    failed = quiet(me)

    def flaky(post):
        threads(threading.current_thread().name)
        assert post.attempt > 1

    me.on_channel("news", steady), me.on_channel("news", flaky, max_attempts=1)
    wire.post("news", "x")
    assert failed.wait()[0].retry()
    assert (list(threads), steady.wait()[0].text, len(steady)) == (["cotal-handler"] * 2, "x", 1)

    wire.post("news", "y")
    failed.wait(2)
    me.off(flaky)
    with pytest.raises(cotal_sync.UsageError, match="flaky"):
        failed[1].retry()


def test_a_handler_can_retry_a_message_of_its_own(mesh):
    worker, results = mesh.connect("worker"), Seen()
    failed = quiet(worker)

    @worker.on_dm(max_attempts=1)
    def handle(dm):
        if dm.text == "retry":
            results(worker.failed()[0].retry())
        elif dm.attempt == 1:
            broken(dm)

    worker.unicast(worker.id, "x")
    failed.wait()
    worker.unicast(worker.id, "retry")
    assert results.wait() == [True]


def test_two_processes_never_retry_one_message_at_once(mesh, store_location, background, cleanup):
    options = lasting(mesh) | {"store": store_location, "ack_wait": 3}
    worker, gate = mesh.connect("worker", **options), Gate()
    cleanup.callback(gate.open)
    failed = quiet(worker)
    worker.on_dm(broken, max_attempts=1)
    worker.unicast(worker.id, "pay")
    first = background(failed.wait()[0].retry, gate)
    gate.wait()
    (entry,) = mesh.endpoint("worker", **options).failed()
    assert entry.failed_at == failed[0].failed_at
    time.sleep(3.3)  # Longer than a claim lasts without renewal.
    assert entry.retry(gate) is False
    gate.open()
    assert (first.result(MAX_WAIT), len(gate), worker.failed()) == (True, 1, [])


def test_a_retry_that_is_interrupted_or_outlasts_its_timeout_is_not_left_half_done(mesh, cleanup):
    def interrupted(dm):
        raise KeyboardInterrupt

    worker, gate = mesh.connect("worker"), Gate()
    cleanup.callback(gate.open)
    failed = quiet(worker)
    worker.on_dm(lambda dm: broken(dm) if dm.attempt == 1 else gate(dm), max_attempts=1)
    worker.unicast(worker.id, "pay")
    (entry,) = failed.wait()
    with pytest.raises(KeyboardInterrupt):
        entry.retry(interrupted)
    assert worker.failed()[0].attempts == 1
    with pytest.raises(cotal_sync.CotalTimeoutError):
        entry.retry(timeout=0.5)
    assert entry.retry() is False
    gate.open()
    eventually(lambda: worker.failed() == [])
    assert len(gate) == 1


DIES_IN_A_RETRY = """
import json, os, sys, cotal_sync
(entry,) = cotal_sync.CotalEndpoint(sys.argv[1], name="worker", **json.loads(sys.argv[2])).failed()
entry.retry(lambda dm: os._exit(9))
"""


def test_the_claim_of_a_retry_that_never_ended_lapses(mesh, tmp_path):
    options = lasting(mesh) | {"store": str(tmp_path / "store.db"), "ack_wait": 1}
    worker = mesh.connect("worker", **options)
    failed = quiet(worker)
    worker.on_dm(broken, max_attempts=1)
    worker.unicast(worker.id, "pay")
    (entry,) = failed.wait()
    command = [sys.executable, "-c", DIES_IN_A_RETRY, mesh.link, json.dumps(options)]
    assert subprocess.run(command, timeout=MAX_WAIT).returncode == 9
    eventually(lambda: entry.retry(lambda dm: None))


def test_odd_messages_are_kept_apart_and_whole(mesh, wire, store_location):
    worker = mesh.connect("worker", store=store_location)
    failed = quiet(worker)
    worker.on_dm(broken, max_attempts=1)
    body = json.dumps(envelope("x", id="", parts=[{"kind": "data", "data": 7.5}]))
    for _ in range(2):
        wire.store(f"cotal.main.inst.{worker.id}.local.raw", body.replace("7.5", "1e999").encode())
    failed.wait(2)
    assert [each.message.data for each in worker.failed()] == [float("inf")] * 2


def test_nothing_is_acknowledged_until_the_store_has_it(mesh, proxy, wire, tmp_path):
    (blocker := tmp_path / "folder").write_text("a file is in the way")
    web = mesh.connect("web")
    worker = mesh.connect("worker", servers=proxy.url, store=blocker / "store.db")
    errors, failed, calls = listen(worker, "error"), quiet(worker), Seen()
    replies = wire.subscribe(f"cotal.main.inst.{web.id}.>")
    worker.on_dm(lambda dm: (calls(dm), dm.fail("no")))
    web.futures.ask(worker.id, "?")
    errors.wait_for_code("store-failed")
    assert error_reply(replies)[1]
    assert "store=" in worker.health()["problems"][0]
    assert verdicts(proxy) == []
    blocker.unlink()
    failed.wait()
    eventually(lambda: verdicts(proxy) == [b"+ACK"] and worker.health()["ok"])
    assert (len(calls), len(replies)) == (1, 1)


def test_what_only_this_process_could_retry_is_set_aside_at_a_stop(mesh, wire):
    me = mesh.connect("me")
    errors, _ = listen(me, "error"), quiet(me)
    me.on_dm(broken, backoff=600), me.on_channel("news", broken, backoff=600)
    wire.dm(me.id), wire.post("news")
    errors.wait(2)
    eventually(lambda: me.health()["retries"]["handler_retries"] == 2)
    me.stop()
    left = sorted((each.kind, each.reason) for each in mesh.endpoint("me").failed())
    assert left == [("channel", "stopped"), ("dm", "stopped")]


@pytest.mark.parametrize("kind", ["dm", "anycast", "channel"])
def test_a_with_block_that_raises_backs_off_and_counts(mesh, kind, monkeypatch):
    delays = Seen()
    monkeypatch.setattr("cotal_sync.delivery.retry_delay", lambda n: delays(n) or 0)
    web, me = mesh.connect("web"), mesh.connect("me", role="r", channels=["r"])
    failed = quiet(me)
    send = {"dm": web.unicast, "anycast": web.anycast, "channel": web.multicast}[kind]
    send(me.id if kind == "dm" else "r", "x")
    for _ in range(20):
        with pytest.raises(KeyError), me.receive(MAX_WAIT) as delivery:
            broken(delivery)
    assert (failed.wait()[0].attempts, failed[0].handler) == (20, None)
    assert list(delays) == list(range(1, 21))


def test_reading_an_empty_list_creates_no_file(mesh, tmp_path):
    assert mesh.connect("me", store=tmp_path / "store.db").failed() == []
    assert list(tmp_path.iterdir()) == []


def test_bad_options_are_refused():
    inert = cotal_sync.CotalEndpoint("cotal://127.0.0.1:1/main", name="inert")
    for option, value in [
        ("max_attempts", "3"),
        ("max_attempts", 0),
        ("retry_on", KeyError()),
        ("retry_on", (KeyError, int)),
        ("backoff", -1),
        ("backoff", lambda: 1),
        ("expose_errors", 1),
        ("ordered", "no"),
    ]:
        with pytest.raises((TypeError, ValueError), match=option):
            inert.on_dm(print, **{option: value})
    with pytest.raises(ValueError, match="grace"):
        inert.serve_forever(grace=-1)


@on_both_meshes
def test_an_ask_and_a_turn_raise_the_workers_error(mesh):
    web, worker = mesh.connect("web"), mesh.connect("worker", role="r")
    quiet(worker)
    worker.on_task(broken), worker.on_dm(lambda dm: dm.fail("card declined"))
    with pytest.raises(cotal_sync.RemoteError, match="the handler raised KeyError") as caught:
        web.ask_role("r", "pay")
    assert (caught.value.type, "4111" in str(caught.value)) == ("KeyError", False)
    with pytest.raises(cotal_sync.RemoteError, match="card declined"):
        web.conversation("worker").ask("pay")
    assert [each.attempts for each in worker.failed()] == [3, 1]


def test_an_entry_shows_the_causes_and_the_members_of_a_group(mesh):
    def handle(dm):
        try:
            raise ConnectionError("the price service is down")
        except ConnectionError as error:
            if dm.text == "group":
                raise ExceptionGroup("all", [error, KeyError("tea")]) from None  # noqa: F821
            if dm.text == "context":
                broken(dm)
            raise RuntimeError("pricing failed") from (error if dm.text == "cause" else None)

    worker = mesh.connect("worker")
    failed = quiet(worker)
    worker.on_dm(handle, max_attempts=1)
    texts = ["hidden", "cause", "context", *["group"] * (sys.version_info >= (3, 11))]
    for text in texts:
        worker.unicast(worker.id, text)
    shown = [
        "ConnectionError: the price service is down\nFile" in entry.traceback
        for entry in failed.wait(len(texts))
    ]
    assert shown == [text != "hidden" for text in texts]


def test_a_listeners_exception_keeps_its_own_delivery_and_can_be_pickled(mesh):
    def handle(dm):
        error = ValueError("no van")
        if dm.text == "own":
            error.delivery = "by Tuesday"
        raise error

    worker = mesh.connect("worker")
    errors = listen(worker, "error")
    listen(worker, "warning")
    worker.on_dm(handle, max_attempts=1)
    worker.unicast(worker.id, "own")
    sent = worker.unicast(worker.id, "plain")
    own, plain = errors.wait(2)
    assert (own.delivery, plain.delivery.attempt) == ("by Tuesday", 1)
    copy = pickle.loads(pickle.dumps(plain))
    assert (copy.args, copy.delivery.id, copy.delivery.text) == (("no van",), sent.id, "plain")


def test_a_retry_waits_for_a_locked_store_only_until_its_timeout(mesh, tmp_path):
    worker = mesh.connect("worker", store=tmp_path / "store.db", timeout=60)
    failed = listen(worker, "failed")
    listen(worker, "warning")
    worker.on_dm(lambda dm: dm.fail("no"))
    mesh.connect("web").unicast(worker.id, "hello")
    (entry,) = failed.wait()
    with contextlib.closing(sqlite3.connect(tmp_path / "store.db")) as backup:
        backup.execute("BEGIN EXCLUSIVE")
        began = time.monotonic()
        with pytest.raises(StoreError):
            entry.retry(timeout=0.5)
        assert time.monotonic() - began < MAX_WAIT
