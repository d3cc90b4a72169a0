"""``on_turn`` is a handler like the others, for turns that have ended."""

import contextlib
import time

import pytest

from cotal_sync import UsageError
from tests.support import PATIENCE, Seen, eventually, listen, on_both_meshes
from tests.support.messaging import lasting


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
    assert web.conversation("helper").send("no id").result(PATIENCE).text == "ok"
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
    chat.send("too early").result(PATIENCE)
    worker.start()
    worker.on_turn(handled)
    with pytest.raises(UsageError, match="turn handler already"):
        worker.on_turn(print)
    worker.stop()
    sent = [chat.send(text) for text in ("first", "second")]
    sent[-1].result(PATIENCE)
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
        desk.conversation("helper", id=name).send("hello").result(PATIENCE)
        time.sleep(0.05)
    desk.start()
    assert handled.wait(3) == ["first", "second", "third"]
