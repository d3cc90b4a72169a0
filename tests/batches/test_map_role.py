"""A batch gives each item's answer in order, and is gentle on the role's queue."""

import dataclasses
import itertools
import threading
import time
import weakref

import pandas
import pytest

from cotal_sync import (
    EndpointStoppedError,
    MessageTooLargeError,
    NoReplyError,
    PeerFailedError,
    RemoteError,
    UsageError,
)
from tests.support import MAX_WAIT, Seen, echo, eventually, numbers, on_both_meshes


def serve(mesh, handler, count=1, **options):
    for _ in range(count):
        mesh.connect("worker", role="scorer").on_task(handler, **options)


@on_both_meshes
def test_strings_go_as_text_and_the_rest_as_data_and_the_order_is_kept(mesh):
    serve(mesh, echo, count=2, threads=2)
    caller = mesh.endpoint("notebook")
    assert [answer.text for answer in caller.map_role("scorer", numbers(300))] == numbers(300)
    answers = caller.map_role("scorer", iter(["a", 0, None, {"b": {1}}]))
    assert [(each.text, each.data) for each in answers] == [
        ("a", None),
        ("", 0),
        ("", None),
        ("", {"b": [1]}),
    ]
    assert caller.map_role("scorer", []) == []


def test_a_frame_goes_by_rows_and_a_series_by_values(mesh):
    serve(mesh, echo)
    caller = mesh.endpoint("notebook")
    frame = pandas.DataFrame({"n": [1, 2], "x": [0.5, None]}, index=["b", "a"])
    rows = [answer.data for answer in caller.map_role("scorer", frame)]
    assert rows == [{"n": 1, "x": 0.5}, {"n": 2, "x": None}]
    assert [answer.data for answer in caller.map_role("scorer", frame["x"])] == [0.5, None]


def test_an_item_that_cannot_be_sent_fails_alone_or_ends_the_batch(mesh):
    serve(mesh, echo)
    caller = mesh.endpoint("notebook")
    items = ["a", b"bytes", "x" * 2**21, "b"]
    answers = caller.map_role("scorer", items, return_exceptions=True, retries=1)
    assert [type(answer) for answer in answers[1:3]] == [TypeError, MessageTooLargeError]
    assert (answers[0].text, answers[3].text) == ("a", "b")
    with pytest.raises(TypeError) as raised:
        caller.map_role("scorer", items, concurrency=1)
    assert "item 1 " in raised.value.__notes__[0]
    assert caller.partial_answers[0].text == "a"


@on_both_meshes
def test_an_exception_is_retried_and_a_refusal_is_not(mesh):
    seen = Seen()

    def handle(task):
        seen(task)
        if task.text == "refused":
            task.fail("no good")
        elif task.text == "broken" or seen.texts.count(task.text) == 1:
            raise OSError
        else:
            echo(task)

    serve(mesh, handle, max_attempts=1)
    items = ["refused", "broken", "flaky"]
    answers = mesh.endpoint("notebook").map_role("scorer", items, retries=2, return_exceptions=True)
    assert [type(answer) for answer in answers[:2]] == [RemoteError, RemoteError]
    assert answers[2].text == "flaky"
    assert [seen.texts.count(item) for item in items] == [1, 3, 2]


def test_only_the_item_that_overruns_times_out_and_not_those_queued_behind_it(mesh):
    def handle(task):
        if task.text == "slow":
            time.sleep(3)
        echo(task)

    serve(mesh, handle)
    items = ["slow", *numbers(20)]
    caller = mesh.endpoint("notebook")
    slow, *rest = caller.map_role(
        "scorer", items, timeout=2, concurrency=10, return_exceptions=True
    )
    assert isinstance(slow, NoReplyError)
    assert [answer.text for answer in rest] == numbers(20)


def test_an_item_that_gets_no_answer_is_sent_again(mesh):
    worker = mesh.peer("worker", [None, "second time"], role="scorer")
    (answer,) = mesh.endpoint("notebook").map_role("scorer", ["?"], timeout=3, retries=1)
    assert (answer.text, worker.texts) == ("second time", ["?", "?"])


@on_both_meshes
def test_a_role_with_no_holder_ends_the_batch_at_the_first_timeout(mesh):
    items = iter(range(10_000))
    with pytest.raises(NoReplyError, match="no live holder"):
        mesh.endpoint("notebook").map_role("scorre", items, timeout=0.2, return_exceptions=True)
    assert next(items) == 2


def test_a_role_that_is_briefly_without_a_holder_costs_only_the_item_that_timed_out(mesh):
    def items():
        yield "first"
        worker.stop()
        eventually(lambda: all(row.status == "offline" for row in caller.roster()))
        yield "unlucky"
        serve(mesh, echo)
        yield "last"

    worker = mesh.connect("worker", role="scorer")
    worker.on_task(echo)
    caller = mesh.endpoint("notebook")
    answers = caller.map_role("scorer", items(), timeout=3, concurrency=1, return_exceptions=True)
    assert isinstance(answers.pop(1), NoReplyError)
    assert [answer.text for answer in answers] == ["first", "last"]


def test_a_role_that_stays_without_a_holder_ends_the_batch_at_the_second_timeout(mesh):
    worker = mesh.connect("worker", role="scorer")
    caller = mesh.endpoint("notebook")

    def items():
        worker.stop()
        eventually(lambda: all(row.status == "offline" for row in caller.roster()))
        yield from range(10_000)

    with pytest.raises(NoReplyError, match="no live holder"):
        caller.map_role("scorer", items(), timeout=0.1, concurrency=1, return_exceptions=True)
    assert len(caller.partial_answers) == 2


def test_waiting_for_the_one_holder_of_many_that_works_does_not_count(mesh):
    for _ in range(7):
        mesh.connect("idle", role="scorer")
    serve(mesh, lambda task: (time.sleep(0.5), echo(task)))
    answers = mesh.endpoint("notebook").map_role("scorer", numbers(8), timeout=3)
    assert [answer.text for answer in answers] == numbers(8)


def test_the_window_grows_to_fill_a_workers_threads(mesh):
    running = set()
    full = threading.Event()

    def handle(task):
        running.add(task.id)
        if len(running) == 16:
            full.set()
        full.wait(0.1)
        running.remove(task.id)
        echo(task)

    serve(mesh, handle, threads=16)
    mesh.endpoint("notebook").map_role("scorer", range(300))
    assert full.is_set()


@dataclasses.dataclass(eq=False)
class Item:
    number: int


@pytest.mark.parametrize(("concurrency", "most"), [(3, 3), (None, 300)])
def test_a_generator_is_read_as_the_work_goes_and_its_items_are_let_go(mesh, concurrency, most):
    alive = weakref.WeakSet()
    counts = []

    def generate():
        for number in range(600):
            alive.add(item := Item(number))
            counts.append(len(alive))
            yield item

    serve(mesh, echo)
    answers = mesh.endpoint("notebook").map_role("scorer", generate(), concurrency=concurrency)
    assert [answer.data["number"] for answer in answers] == list(range(600))
    assert max(counts) <= most + 1


def test_a_stop_ends_the_batch_and_keeps_its_answers(mesh, background):
    worker = mesh.peer("worker", lambda task: "yes" if task.data < 5 else None, role="scorer")
    caller = mesh.connect("notebook")
    items = itertools.islice(itertools.count(), 100)
    batch = background(caller.map_role, "scorer", items, concurrency=1, return_exceptions=True)
    worker.wait(6, MAX_WAIT)
    caller.stop()
    with pytest.raises(EndpointStoppedError):
        batch.result(MAX_WAIT)
    assert [each and each.text for each in caller.partial_answers] == ["yes"] * 5 + [None]


def test_a_bar_is_shown_only_where_somebody_is_watching_or_on_request(mesh, capsys):
    serve(mesh, echo)
    caller = mesh.endpoint("notebook")
    caller.map_role("scorer", numbers(3))
    assert capsys.readouterr() == ("", "")
    caller.map_role("scorer", numbers(3), progress=True)
    assert "3/3" in capsys.readouterr().err


def test_a_bad_argument_is_refused_before_anything_is_sent(mesh):
    caller = mesh.endpoint("notebook")
    for items in ("text", {"a": 1}, 5):
        with pytest.raises(TypeError, match="items must be"):
            caller.map_role("scorer", items)
    for option in ({"retries": -1}, {"concurrency": 0}, {"concurrency": 1001}, {"timeout": 0}):
        with pytest.raises(ValueError, match=next(iter(option))):
            caller.map_role("scorer", ["a"], return_exceptions=True, **option)
    with pytest.raises(UsageError, match="does not consume"):
        mesh.endpoint("sender", consume=False).map_role("scorer", ["a"], return_exceptions=True)


@on_both_meshes
def test_each_item_gets_an_agents_last_reply_to_that_item(mesh):
    def script(turn):
        turn.say("on it")
        if turn.text == "7":
            turn.fail("rate_limit")
        return f"result {turn.text}"

    for name in ("claude", "codex"):
        mesh.agent(name, script, role="scorer")
    answers = mesh.endpoint("notebook").map_role("scorer", numbers(20), return_exceptions=True)
    assert isinstance(answers.pop(7), PeerFailedError)
    assert [answer.text for answer in answers] == [f"result {n}" for n in range(20) if n != 7]
