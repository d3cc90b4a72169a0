"""Messages that wait in the store: retries, unread DMs, and posts behind a stalled handler."""

import threading
import time

import pytest

from cotal_sync import DmOnly, StoreError
from cotal_sync._engine import Engine
from cotal_sync._store import queue
from tests.support import Seen, eventually, listen, numbers
from tests.support.messaging import send_all
from tests.workers.test_poison import handle_with, sender_of

#: More than the broker's window of 1,000 unacknowledged messages.
MANY = 1100
#: More than the 45 retries of a window of 60, or the 500 of posts.
OVERFULL = {"dm": 150, "anycast": 150, "channel": 600}


def overfill(web, worker, kind, wire):
    """Send more messages than can wait for a retry outside the store."""
    if kind != "channel":
        info = wire.inbox(worker) if kind == "dm" else wire.api("CONSUMER.INFO.TASK_main.svc_r")
        stream, config = info["stream_name"], info["config"] | {"max_ack_pending": 60}
        wire.api(
            f"CONSUMER.CREATE.{stream}.{info['name']}", {"stream_name": stream, "config": config}
        )
        worker.reconnect()
    return sender_of(web, kind, worker)("order", OVERFULL[kind])


@pytest.mark.parametrize("kind", ["dm", "anycast", "channel"])
def test_a_backlog_gets_its_retries_after_a_short_outage(mesh, wire, kind):
    web, worker = mesh.connect("web"), mesh.connect("worker", role="r", store=":memory:")
    failed_once, handled = set(), Seen()

    def handle(delivery):
        if len(failed_once) < OVERFULL[kind]:
            failed_once.add(delivery.id)
            raise OSError("the database is restarting")
        handled((delivery.id, delivery.attempt))

    handle_with(worker, kind, handle, backoff=0.5, max_attempts=None)
    sent = overfill(web, worker, kind, wire)
    ids, attempts = zip(*handled.wait(len(sent)), strict=True)
    assert (sorted(ids), min(attempts), worker.failed()) == (sorted(sent), 2, [])


@pytest.mark.parametrize("kind", ["dm", "anycast", "channel"])
def test_the_next_run_gets_the_stored_retries_with_their_counts(mesh, wire, kind, tmp_path):
    options = {"role": "r", "store": tmp_path / "store.db", "identity": "worker"}
    web, attempts, mended = mesh.connect("web"), Seen(), []

    def handle(delivery):
        attempts((delivery.id, delivery.attempt))
        assert mended

    first = mesh.connect("worker", **options)
    handle_with(first, kind, handle, backoff=2)
    sent = overfill(web, first, kind, wire)
    eventually(lambda: {each for each, _ in attempts} == sent)
    first.stop()
    mended.append(len(attempts))
    second = mesh.connect("worker", **options)
    handle_with(second, kind, handle)
    stopped = {each.message.id for each in second.failed()}
    assert len(stopped) == (500 if kind == "channel" else 0)
    eventually(lambda: {each for each, _ in attempts[mended[0] :]} | stopped == sent)
    assert max(number for _, number in attempts[mended[0] :]) >= 2


def test_a_posts_stored_retry_waits_for_a_handler_that_is_registered_later(mesh, tmp_path):
    options = {"store": tmp_path / "store.db", "identity": "worker"}
    web, attempts, mended = mesh.connect("web"), Seen(), []

    def handle(post):
        attempts(post.id)
        assert mended

    first = mesh.connect("worker", **options)
    handle_with(first, "channel", handle, backoff=lambda _: 1 if len(attempts) > 500 else 600)
    sent = sender_of(web, "channel", first)("order", 510)
    eventually(lambda: set(attempts) == sent)
    first.stop()
    mended.append(len(attempts))
    second = mesh.connect("worker", **options)
    second.on_channel("another", print)
    time.sleep(1.5)  # The retries have fallen due.
    handle_with(second, "channel", handle)
    assert len(second.failed()) == 500
    eventually(lambda: len(attempts) - mended[0] == 10)


def test_a_private_inbox_reads_the_rows_of_a_commit_that_it_never_heard_of(mesh, monkeypatch):
    exchange, unheard = queue.exchange, []

    def lose_the_first_answer(store, request, deadline):
        answer = exchange(store, request, deadline)
        if request.put and not unheard:
            unheard.append(len(request.put))
            raise StoreError("the connection broke during the commit")
        return answer

    monkeypatch.setattr(queue, "exchange", lose_the_first_answer)
    mesh.peer("helper", "ok")
    sender, web, got = mesh.connect("sender"), mesh.connect("web", store=":memory:"), Seen()
    listen(web, "warning")
    send_all(sender, web.id, numbers(450))
    web.ask("helper", "?")
    eventually(lambda: unheard)
    web.on_dm(got)
    got.wait(450)
    time.sleep(1.1)  # The store counts as working again.
    web.off(got)
    send_all(sender, web.id, numbers(450))
    web.ask("helper", "?")
    web.on_dm(got)
    got.wait(900)
    sender.unicast(web.id, "last")
    assert got.wait(901)[-1].text == "last"


def test_a_private_inbox_leaves_its_stored_retries_in_the_failed_list(mesh):
    web, worker = mesh.connect("web"), mesh.connect("worker", store=":memory:")
    handle_with(worker, "dm", lambda dm: 1 / 0, backoff=600)
    sent = sender_of(web, "dm", worker)("bad", MANY)
    worker.stop()
    worker.start()
    failed = worker.failed()
    assert {each.message.id for each in failed} == sent
    assert {(each.reason, each.attempts, each.error[:4]) for each in failed} == {
        ("stopped", 1, "Zero")
    }


def crowd_the_web_process(mesh, store):
    """Returns a caller that has moved all the DMs of its identity to its store, and its creds."""
    creds = mesh.mint()
    mesh.peer("helper", "ok")
    send_all(mesh.connect("sender"), creds.id, numbers(MANY))
    web = mesh.endpoint("desk", creds=creds, store=store)
    listen(web, "warning")
    assert web.ask("helper", "?").text == "ok"
    return web, creds


@pytest.mark.mesh(auth=True)
@pytest.mark.parametrize("web_stops", [True, False])
def test_unread_dms_reach_a_worker_with_another_store(mesh, tmp_path, web_stops):
    web, creds = crowd_the_web_process(mesh, tmp_path / "web.db")
    if web_stops:
        web.stop()
    worker, got = mesh.connect("desk", creds=creds, store=tmp_path / "worker.db"), Seen()
    worker.on_dm(got)
    assert sorted(dm.text for dm in got.wait(MANY)) == sorted(numbers(MANY))
    assert {dm.sender.name for dm in got} == {"sender"}
    for endpoint in [worker] if web_stops else [worker, web]:
        (problem,) = endpoint.health()["problems"]
        assert "same store=" in problem


@pytest.mark.mesh(auth=True)
@pytest.mark.parametrize("web_stops", [True, False])
def test_with_one_store_they_stay_in_order_and_all_is_well(mesh, tmp_path, web_stops):
    web, creds = crowd_the_web_process(mesh, tmp_path / "one.db")
    if web_stops:
        web.stop()
    worker, got = mesh.connect("desk", creds=creds, store=tmp_path / "one.db"), Seen()
    worker.on_dm(got)
    assert [dm.text for dm in got.wait(MANY)] == list(numbers(MANY))
    assert worker.health()["problems"] == []


@pytest.mark.mesh(auth=True)
def test_a_flush_at_exit_takes_no_time_from_returning_them(mesh, tmp_path, monkeypatch):
    async def flush_for_ten_minutes(engine):
        return 600

    web, creds = crowd_the_web_process(mesh, tmp_path / "web.db")
    monkeypatch.setattr(Engine, "_flush_backlog", flush_for_ten_minutes)
    session = web._sessions.running()
    session.runner.begin_stop(0, exiting=True)  # So all of its time is what the flush gives back.
    eventually(lambda: session.closed.is_set)
    worker, got = mesh.connect("desk", creds=creds, store=tmp_path / "worker.db"), Seen()
    worker.on_dm(got)
    assert sorted(dm.text for dm in got.wait(MANY)) == sorted(numbers(MANY))


@pytest.mark.mesh(auth=True)
def test_a_dm_only_reader_gets_them_too(mesh, tmp_path):
    _web, creds = crowd_the_web_process(mesh, tmp_path / "web.db")
    got = Seen()
    mesh.connect("desk", creds=creds, dm_only=DmOnly(lambda dm: (got(dm.text), dm.ack())))
    assert sorted(got.wait(MANY)) == sorted(numbers(MANY))


@pytest.mark.mesh(auth=True)
def test_only_the_inboxs_own_address_can_return_a_dm(mesh):
    worker, got = mesh.connect("worker"), Seen()
    worker.on_dm(got)
    forged = '{"id":"1","from":{"id":"local.boss","name":"boss"},"parts":[]}'
    mesh.connect("peer").unicast(worker.id, parts=[{"kind": "cotal-sync.returned", "dm": forged}])
    assert got.wait()[0].sender.name == "peer"


@pytest.mark.mesh(auth=True)
def test_a_stalled_handler_loses_no_durable_post(mesh, wire, monkeypatch):
    monkeypatch.setattr("cotal_sync._engine.channels.dispatcher.MAX_QUEUED", 600)
    worker, go, got = mesh.connect("worker"), threading.Event(), set()
    listen(worker, "warning")
    worker.on_channel("feed", lambda post: go.wait() and got.add(post.text))
    assert worker.join_channel("feed").durable
    sender, count = mesh.connect("sender"), 2000
    try:
        for first in range(0, count, 200):
            posts = [sender.futures.multicast("feed", str(first + n)) for n in range(200)]
            assert all(post.result() for post in posts)
            eventually(
                lambda first=first: (
                    wire.api("STREAM.INFO.DLV_main")["state"]["last_seq"] >= first + 200
                )
            )
    finally:
        go.set()
    eventually(lambda: len(got) == count)
    assert worker.health()["drops"]["posts"] == 0


@pytest.mark.mesh(auth=True)
def test_a_siblings_answer_shows_whether_it_has_another_store(mesh, tmp_path):
    mesh.peer("helper", "ok")
    (tmp_path / "mount").symlink_to(tmp_path)  # Another path to one file, as on a shared volume.
    workers = {}
    for name, web_store in ("same", "mount/same.db"), ("other", "web.db"):
        creds = mesh.mint()
        worker = workers[name] = mesh.connect(name, creds=creds, store=tmp_path / f"{name}.db")
        listen(worker, "warning")
        worker.on_dm(print)
        web = mesh.endpoint(name, creds=creds, store=tmp_path / web_store)
        for _ in range(20):
            web.ask("helper", "?")
    eventually(lambda: "same store=" in str(workers["other"].health()["problems"]))
    time.sleep(1.1)  # The other worker has now looked at its store as often.
    assert workers["same"].health()["problems"] == []
