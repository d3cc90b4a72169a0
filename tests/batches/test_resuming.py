"""A batch with an ``id`` asks only what has no answer and is not in flight."""

import socket
import sqlite3
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from unittest import mock
from zoneinfo import ZoneInfo

import numpy
import pandas
import polars
import pyarrow
import pytest

from cotal_sync import CotalEndpoint, CotalTimeoutError, EndpointStoppedError, RemoteError
from cotal_sync._batches import asking, chunks
from cotal_sync._session.session import Session
from tests.support import MAX_WAIT, eventually, on_both_meshes


@pytest.fixture
def calls(mesh):
    """Starts a worker that doubles numbers, and counts its calls by item."""
    calls = Counter()

    @mesh.connect("worker", role="scorer").on_item(threads=2)
    def double(n):
        calls.update([n])
        return 2 * n // (n != 13 or calls[n] > 1)

    return calls


def run(endpoint, items, **options):
    answers = endpoint.batch("scorer", items, **{"id": "job"} | options).results(MAX_WAIT)
    return [each if isinstance(each, Exception) else each.data for each in answers]


@on_both_meshes
def test_a_second_run_asks_only_the_failed_the_changed_and_the_new(mesh, calls):
    caller = mesh.endpoint("notebook")
    assert isinstance(run(caller, range(1000))[13], RemoteError)
    items = [2000, *range(999, 500, -1), 3000, *range(500), 7]
    assert run(caller, iter(items)) == [2 * n for n in items]
    # The second 7 is an item of its own.
    assert calls == Counter([*range(1000), 13, 2000, 3000, 7])
    assert run(caller, items) == [2 * n for n in items]
    assert calls.total() == 1004


def test_another_id_or_another_type_of_answer_is_another_question(mesh, calls):
    caller = mesh.endpoint("notebook")
    for options in ({}, {"id": "other"}, {"returns": int}, {"id": None}, {}):
        assert run(caller, [1, 2], **options) == [2, 4]
    assert calls == {1: 4, 2: 4}


def test_numpys_scalars_are_the_same_items_as_pythons(mesh, calls):
    caller = mesh.endpoint("notebook")
    assert run(caller, numpy.array([0.5, 1.5])) == run(caller, [0.5, 1.5]) == [1, 3]
    assert calls.total() == 2


def test_stored_answers_need_no_worker_and_keep_their_dtypes(mesh):
    rows = []
    worker = mesh.connect("worker", role="scorer")
    worker.on_frame(lambda frame: rows.extend(frame["n"]) or frame["n"].astype("int16"))
    caller = mesh.endpoint("notebook")
    frame = pandas.DataFrame({"n": range(500), "x": numpy.inf})
    caller.batch("scorer", frame, id="job").results(MAX_WAIT)
    frame.loc[250, "n"] = -1
    caller.batch("scorer", frame, id="job").results(MAX_WAIT)
    assert rows[500:] == [-1]
    worker.stop()
    back = caller.batch("scorer", frame[::-1], id="job").to_frame(MAX_WAIT)
    assert back["answer"].equals(frame["n"][::-1].astype("int16"))


@pytest.mark.parametrize(
    "cells",
    [
        pandas.to_datetime([1, 2]),
        polars.Series([1, 2]).cast(polars.Datetime("ns")),
        [numpy.inf, -numpy.inf],
        [2**62, 2**62 + 1],
        [numpy.arange(2000), numpy.where(numpy.arange(2000) == 1000, 0, numpy.arange(2000))],
        [numpy.r_[numpy.nan, 0.1], numpy.r_[numpy.nan, 0.1 + 1e-12]],
        [b"a", b"b"],
        [numpy.array([b"a"] * 600 + [each] + [b"a"] * 600, object) for each in (b"a", b"b")],
    ],
    ids=[
        "pandas times",
        "polars times",
        "infinities",
        "integers",
        "arrays",
        "NaN",
        "bytes",
        "blobs",
    ],
)
def test_the_smallest_change_to_a_row_is_a_change(mesh, cells):
    calls = []
    mesh.connect("worker", role="scorer").on_frame(lambda frame: calls.append(1) or [len(calls)])
    make = polars.DataFrame if isinstance(cells, polars.Series) else pandas.DataFrame
    caller = mesh.endpoint("notebook")
    frames = [make({"x": cells})[n : n + 1] for n in (0, 1, 0)]
    assert [run(caller, frame) for frame in frames] == [[1], [2], [1]]


@pytest.mark.parametrize("is_added", [False, True])
def test_ctrl_c_while_a_frames_rows_get_their_keys_changes_no_key(mesh, monkeypatch, is_added):
    calls = []
    mesh.connect("worker", role="scorer").on_item(calls.append)
    caller, frame = mesh.endpoint("notebook"), pandas.DataFrame({"n": [1, 2, 3]})
    run(caller, frame)

    class Interrupted(list):
        has_struck = False

        def append(self, key):
            if self.has_struck or is_added:
                super().append(key)
            if not self.has_struck:
                self.has_struck = True
                raise KeyboardInterrupt

    batch = caller.batch("scorer", frame, id="job")
    monkeypatch.setattr(batch._job.items, "_keys", Interrupted())
    with pytest.raises(KeyboardInterrupt):
        batch.results(MAX_WAIT)
    batch.results(MAX_WAIT)
    assert len(calls) == 3


def test_ctrl_c_while_a_stored_answer_is_read_does_not_lose_it(mesh, calls, monkeypatch):
    caller = mesh.endpoint("notebook")
    run(caller, [1])
    batch = caller.batch("scorer", [1], id="job")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(asking, "TurnAsk", mock.Mock(side_effect=KeyboardInterrupt))
        batch.results(MAX_WAIT)
    assert batch.results(MAX_WAIT)[0].data == 2
    assert calls == {1: 1}


@pytest.mark.parametrize("nest", [lambda time: time, lambda time: [{"at": time}]])
def test_the_same_moment_in_another_time_zone_is_another_question(mesh, nest):
    mesh.connect("worker", role="scorer").on_item(lambda row: [row["x"]])
    caller = mesh.endpoint("notebook")
    for zone in ("Europe/Oslo", "Asia/Tokyo"):
        time = datetime.fromtimestamp(0, ZoneInfo(zone))
        assert run(caller, pyarrow.table({"x": [nest(time)]})) == [[nest(time.isoformat())]]


@on_both_meshes
def test_answers_that_come_after_the_endpoint_has_stopped_are_kept(mesh, cleanup, background):
    release = threading.Event()
    cleanup.callback(release.set)
    seen = []

    @mesh.connect("worker", role="scorer").on_task(threads=2)
    def double(task):
        seen.append(task.data)
        release.wait(MAX_WAIT)
        task.reply(data=2 * task.data)

    caller = mesh.connect("notebook")
    first = caller.batch("scorer", range(6), id="job", concurrency=2)
    waiting = background(first.results)
    eventually(lambda: len(seen) == 2)
    caller.stop()
    with pytest.raises(EndpointStoppedError):
        waiting.result(MAX_WAIT)
    release.set()
    caller.start()
    assert run(caller, range(6)) == [0, 2, 4, 6, 8, 10]
    assert [each.data for each in first.results(MAX_WAIT)] == [0, 2, 4, 6, 8, 10]
    assert sorted(seen) == list(range(6))


@pytest.mark.parametrize("chunked", [False, True], ids=["on_task", "on_item"])
def test_runs_at_the_same_time_ask_each_item_once(mesh, chunked):
    seen = []
    worker = mesh.connect("worker", role="scorer")
    if chunked:
        worker.on_item(lambda n: seen.append(n) or n)
    else:
        worker.on_task(lambda task: (seen.append(task.data), task.reply(data=task.data)))
    items = list(range(2000 if chunked else 40))
    callers = [mesh.endpoint("notebook") for _ in range(3)]
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(lambda caller: run(caller, items), callers)) == [items] * 3
    assert sorted(seen) == items


def test_delete_leaves_nothing_in_the_store_and_the_next_run_starts_afresh(mesh, calls, tmp_path):
    path = tmp_path / "batch.db"
    caller = mesh.endpoint("notebook", store=path)
    run(caller, [1], id="other")
    run(caller, ["confidential"] + [1] * 5)
    assert any(b"confidential" in each.read_bytes() for each in tmp_path.glob("batch.db*"))
    caller.batch("scorer", [], id="job").delete()
    assert not any(b"confidential" in each.read_bytes() for each in tmp_path.glob("batch.db*"))
    database = sqlite3.connect(path)
    assert database.execute("SELECT count(*) FROM cotal_batch_tasks").fetchone() == (1,)
    database.close()
    assert run(caller, [1]) == run(caller, [1], id="other") == [2]
    assert calls[1] == 7


def test_a_batch_resumes_from_either_database(mesh, calls, store_location):
    items = list(range(20, 320))
    for _ in range(2):
        with mesh.endpoint("notebook", store=store_location) as caller:
            assert run(caller, items) == [2 * n for n in items]
    assert calls == Counter(items)


def test_the_late_answer_to_a_chunk_is_read_once_and_not_for_each_item(mesh, cleanup):
    release = threading.Event()
    cleanup.callback(release.set)
    worker = mesh.connect("worker", role="scorer")
    worker.on_item(lambda n: (n < 299 or release.wait(MAX_WAIT)) and n)
    batch = mesh.connect("notebook").batch("scorer", range(300), id="job", timeout=1, retries=3)
    with pytest.raises(CotalTimeoutError):
        batch.results(2)
    with mock.patch.object(chunks, "read_answers", wraps=chunks.read_answers) as read_answers:
        release.set()
        assert [each.data for each in batch.results(MAX_WAIT)] == list(range(300))
    assert read_answers.call_count < 20


def test_a_wait_that_runs_out_leaves_the_batch_whole(mesh):
    batch = mesh.endpoint("notebook").batch("scorer", range(5), id="job")
    with pytest.raises(CotalTimeoutError, match="wait on it again"):
        batch.results(timeout=0.2)
    seen = []
    mesh.connect("worker", role="scorer").on_item(lambda n: seen.append(n) or n)
    assert [each.data for each in batch.results(MAX_WAIT)] == sorted(seen) == list(range(5))


def test_a_wait_that_runs_out_during_a_send_fails_no_item(mesh):
    send = Session.send_outgoing

    def send_late(session, make, deadline):
        time.sleep(max(0, deadline - time.monotonic()))
        return send(session, make, deadline)

    mesh.connect("worker", role="scorer").on_item(lambda n: n)
    batch = mesh.connect("notebook").batch("scorer", range(5), id="job")
    runs_out = pytest.raises(CotalTimeoutError, match="wait on it again")
    with mock.patch.object(Session, "send_outgoing", send_late), runs_out:
        batch.results(timeout=1)
    assert [each.data for each in batch.results(MAX_WAIT)] == list(range(5))


@pytest.mark.parametrize("id", [None, "job"])
def test_a_wait_ends_on_time_while_the_broker_is_silent(id, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        link = f"cotal://127.0.0.1:{silent.getsockname()[1]}/main"
        caller = CotalEndpoint(link, name="notebook", store=tmp_path / "db", timeout=3 * MAX_WAIT)
        began = time.monotonic()
        with pytest.raises(CotalTimeoutError):
            caller.batch("scorer", range(5), id=id).results(timeout=0.2)
        assert time.monotonic() - began < MAX_WAIT
        caller.stop()
