"""``on_turn`` is a handler like the others, for turns that have ended."""

import contextlib
import sqlite3
import time

import pytest

from cotal_sync import UsageError
from tests.support import MAX_WAIT, Seen, eventually, listen, on_both_meshes
from tests.support.messaging import Gate, lasting


@pytest.fixture
def desk(mesh, store_location):
    """Makes endpoints with one identity and one store. Their peer is called ``helper``."""
    options = lasting(mesh) | {"store": store_location}
    mesh.peer("helper", "ok")
    return lambda: mesh.endpoint("desk", **options)


@on_both_meshes
def test_each_turn_with_an_id_is_handled_once_by_one_worker_with_nobody_waiting(desk):
    handled = Seen()
    workers = [desk(), desk()]
    for worker in workers:
        worker.on_turn(lambda turn: handled((turn.conversation.id, turn.result().text)), threads=2)
        worker.start()
    web = desk()
    assert web.conversation("helper").send("no id").result(MAX_WAIT).text == "ok"
    for number in range(10):
        web.conversation("helper", id=str(number)).send("hello")
    web.stop()
    handled.wait(10)
    for worker in workers:
        worker.stop()
    assert sorted(handled) == [(str(number), "ok") for number in range(10)]


def test_turns_count_from_the_first_handler_on_also_while_none_runs(desk):
    web, worker, handled = desk(), desk(), Seen()
    chat = web.conversation("helper", id="ticket")
    chat.send("too early").result(MAX_WAIT)
    worker.start()
    worker.on_turn(handled)
    with pytest.raises(UsageError, match="turn handler already"):
        worker.on_turn(print)
    worker.stop()
    sent = [chat.send(text) for text in ("first", "second")]
    sent[-1].result(MAX_WAIT)
    worker.start()
    assert [turn.id for turn in handled.wait(2)] == [turn.id for turn in sent]


def test_a_turn_is_retried_then_listed_and_goes_with_its_conversation(desk):
    worker, steps, mended = desk(), Seen(), []
    failed, errors, _ = (listen(worker, event) for event in ("failed", "error", "warning"))

    @contextlib.contextmanager
    def around():
        steps("around")
        yield

    @worker.on_turn(max_attempts=2, backoff=0.01, around=around)
    def save(turn):
        steps(turn.id)
        assert mended

    worker.start()
    kept, deleted = (worker.conversation("helper", id=name) for name in ("kept", "deleted"))
    turn = kept.send("hello")
    (entry,) = failed.wait()
    assert (entry.kind, entry.message.id, entry.attempts) == ("turn", turn.id, 2)
    assert entry.message.context_id == "conversation 'kept'"
    assert (list(steps), errors[0].delivery.id) == (["around", turn.id] * 2, turn.id)
    deleted.send("hello")
    failed.wait(2)
    deleted.delete()
    mended.append(True)
    assert [each.retry() for each in worker.failed()] == [True]
    eventually(lambda: worker.failed() == [])


def test_a_conversation_does_not_expire_before_its_turns_are_handled(mesh, store_location):
    options = lasting(mesh) | {"store": store_location, "conversation_ttl": 0.01}
    mesh.peer("helper", "ok")
    desk, handled = mesh.endpoint("desk", **options), Seen()
    desk.on_turn(lambda turn: handled(turn.conversation.id))
    for name in ("first", "second", "third"):
        desk.conversation("helper", id=name).send("hello").result(MAX_WAIT)
        time.sleep(0.05)
    desk.start()
    assert handled.wait(3) == ["first", "second", "third"]


def test_a_store_that_is_locked_for_longer_than_a_claim_runs_no_turn_twice(mesh, tmp_path):
    mesh.peer("helper", "ok")
    worker, gate = mesh.connect("desk", store=tmp_path / "store.db", ack_wait=3), Gate()
    listen(worker, "warning")
    worker.on_turn(gate, threads=2)
    chat = worker.conversation("helper", id="ticket")
    first = chat.send("first")
    gate.wait()
    with contextlib.closing(sqlite3.connect(tmp_path / "store.db")) as backup:
        backup.execute("BEGIN EXCLUSIVE")
        time.sleep(5.5)  # The claim lapses, and then so does the renewal that was waiting.
    second = chat.send("second")
    second.result(MAX_WAIT)
    time.sleep(1.5)  # The worker has looked at its queue by now.
    gate.open()
    eventually(lambda: gate[-1].id == second.id)
    assert [turn.id for turn in gate] == [first.id, second.id]


def test_a_call_that_ends_after_max_hold_leaves_the_next_call_its_turn(mesh, tmp_path):
    def let_the_claim_lapse():
        with contextlib.closing(sqlite3.connect(tmp_path / "store.db")) as store, store:
            store.execute("UPDATE cotal_queue SET available_at = 0")

    mesh.peer("helper", "ok")
    worker = mesh.connect("desk", store=tmp_path / "store.db")
    listen(worker, "warning")
    stuck, again = Gate(), Gate()
    worker.on_turn(lambda turn: (again if stuck else stuck)(turn), threads=2, max_hold=2.5)
    worker.conversation("helper", id="ticket").send("hello")
    stuck.wait()
    time.sleep(2.5)
    let_the_claim_lapse()
    eventually(lambda: worker.health()["queue_depth"] == 2)
    stuck.open()
    again.wait()
    let_the_claim_lapse()
    time.sleep(1)  # The worker has looked at its queue by now.
    depth = worker.health()["queue_depth"]
    again.open()
    assert depth == 1


def test_a_stop_gives_up_a_retry_that_is_waiting_for_the_handlers_thread(mesh, background):
    mesh.peer("helper", "ok")
    worker, gate = mesh.connect("desk", store=":memory:"), Gate()
    failed, errors, _ = (listen(worker, event) for event in ("failed", "error", "warning"))
    worker.on_turn(lambda turn: gate(turn) if failed else 1 / 0, max_attempts=1)
    worker.conversation("helper", id="failing").send("hello")
    (entry,) = failed.wait()
    worker.conversation("helper", id="slow").send("hello")
    gate.wait()
    retrying = background(entry.retry)
    eventually(lambda: worker.health()["queue_depth"] == 2)
    retrying.add_done_callback(lambda _: gate.open())
    worker.stop()
    assert retrying.result(MAX_WAIT) is False
    assert [type(error) for error in errors] == [ZeroDivisionError]
