"""Batches for agents, here stand-ins: prompts, typed answers, and never paying twice."""

import contextlib
import dataclasses
import json
import re
import sqlite3
import threading
import time
from collections import Counter
from decimal import Decimal
from typing import Literal

import numpy
import pandas
import polars
import pydantic
import pytest

from cotal_sync import CotalTimeoutError, DataMismatchError, NoReplyError
from cotal_sync._turns.client import TurnClient
from tests.support import MAX_WAIT, on_both_meshes
from tests.support.kernel import Kernel


@dataclasses.dataclass
class Label:
    label: str
    score: int = 0


@pytest.fixture
def ask(mesh):
    """Gives the questions that an agent reads for some items, or the items' errors."""
    mesh.agent("claude", lambda turn: turn.text, role="labeller")

    def ask(items, **options):
        answers = mesh.endpoint("notebook").batch("labeller", items, **options).results(MAX_WAIT)
        return [each if isinstance(each, Exception) else each.text for each in answers]

    return ask


def test_a_prompt_is_a_format_string_or_a_function(ask):
    frame = pandas.DataFrame({"x": [1.256], "day": pandas.to_datetime(["2030-01-31"]), "b": [b"."]})
    assert ask(frame, prompt="{x:.1f} in {day:%B}, {{ok}}") == ["1.3 in January, {ok}"]
    assert ask(polars.DataFrame({"x": [2]}), prompt=lambda row: str(row["x"] + 1)) == ["3"]
    assert ask(["a", 1], prompt="Say {}, {item!r}") == ["Say a, 'a'", "Say 1, 1"]
    assert ask([Label("good")], prompt="Is it {label}?") == ["Is it good?"]


def test_a_bare_answer_is_read_whole_and_needs_no_correction(mesh):
    questions = []
    mesh.agent("claude", lambda turn: questions.append(1) or turn.text.split()[0], role="labeller")
    caller, digits = mesh.endpoint("notebook"), "0.1234567890123456789012"
    cases = [
        (Decimal, digits, Decimal(digits)),
        (float, digits, float(digits)),
        (Literal["good", "bad"], "good", "good"),
        (str, "42", "42"),
        (str, '"quoted"', "quoted"),
    ]
    for returns, text, expected in cases:
        assert caller.map_role("labeller", [text], returns=returns)[0].value == expected
    assert len(questions) == len(cases)


def test_a_rows_seconds_include_the_agents_work(mesh):
    mesh.agent("claude", lambda turn: time.sleep(0.05) or "done", role="labeller")
    back = mesh.endpoint("notebook").batch("labeller", ["a", "b", "c"]).to_frame(MAX_WAIT)
    assert 0.04 < back["seconds"].min() <= back["seconds"].max() < MAX_WAIT


def test_a_row_with_no_prompt_is_readable_text(ask):
    frame = pandas.DataFrame({"id": [2**60 + 1], "review": ["très bon"], "stars": [None]})
    assert ask(frame) == [f"id: {2**60 + 1}\nreview: très bon"]


def test_a_missing_value_is_never_an_empty_question(ask):
    texts = pandas.Series(["a", None, " "])
    for answers in (
        ask(texts),
        ask(texts.to_frame("text"), prompt="{text}"),
        ask(texts, prompt=lambda text: text),
    ):
        assert [type(each) for each in answers] == [str, ValueError, ValueError]
    (error,) = ask([{"text": float("nan")}], prompt="Label this: {text}")
    assert "no value for 'text'" in str(error)


def test_a_missing_value_of_any_kind_or_depth_is_not_spelt_out(ask):
    gaps = [None, pandas.NA, pandas.NaT, numpy.float32("nan")]
    items = [{"by": None}] + [{"by": {"name": name}} for name in [*gaps, "Ann"]]
    assert [type(each) for each in ask(items, prompt="{by[name]}")] == [ValueError] * 5 + [str]


def test_a_prompt_can_name_a_numbered_column_or_a_key_with_an_underscore(ask):
    frame = pandas.DataFrame([["a", "b", "c"]], columns=[0, 1, "_id"])
    assert ask(frame, prompt="{0} {1} {_id}") == ["a b c"]
    assert ask(frame.itertuples(), prompt="{_2}") == ["b"]


@pytest.mark.parametrize(
    "prompt", ["{item.__init__.__globals__}", "{__dict__}", "{score:{item._x}}", "{label.upper}"]
)
def test_a_prompt_reaches_no_private_attribute_and_no_method(mesh, prompt):
    with pytest.raises(ValueError, match="the prompt names"):
        mesh.endpoint("notebook").batch("labeller", [Label("good")], prompt=prompt)


def test_a_prompt_that_does_not_fit_is_refused_at_the_call(mesh):
    caller = mesh.endpoint("notebook")
    with pytest.raises(ValueError, match=r"names \{text\}.*\['txt'\]"):
        caller.batch("labeller", [{"text": "a"}, {"txt": "b"}], prompt="{text}")
    with pytest.raises(ValueError, match=r"names \{title\}"):
        caller.batch("labeller", ["a"], prompt="{title}")
    with pytest.raises(ValueError, match="same question"):
        caller.batch("labeller", ["a"], prompt="Label this")


def test_an_answer_that_never_fits_returns_is_its_items_error(mesh):
    def script(turn):
        return '```json\n{"label": "good"}\n```' if turn.text == "a" else "I cannot say"

    mesh.agent("claude", script, role="labeller")
    batch = mesh.endpoint("notebook").batch("labeller", ["a", "b"], returns=Label)
    good, bad = batch.results(MAX_WAIT)
    assert good.value == Label("good") and isinstance(bad, DataMismatchError)
    frame = batch.to_frame()
    assert list(frame["score"].isna()) == list(frame["error"].notna()) == [False, True]
    assert list(frame["peer"]) == ["claude", "claude"]


@on_both_meshes
def test_once_nobody_waits_no_more_is_sent_and_what_was_in_flight_is_kept(mesh, cleanup):
    release = threading.Event()
    cleanup.callback(release.set)
    agent = mesh.agent("claude", lambda turn: release.wait(MAX_WAIT) and turn.text, role="labeller")
    caller = mesh.endpoint("notebook")
    caller.wait_for_peer("claude")
    batch = caller.batch("labeller", list("abcde"))
    while not agent.received:
        with pytest.raises(CotalTimeoutError):
            batch.results(timeout=0.1)
    release.set()
    # This joins the queue behind the batch's questions, which would therefore go first.
    caller.ask_role("labeller", "later", timeout=MAX_WAIT)
    # Tasks have no order. If the first wait ends just as "a" is stored, the next may send "b".
    assert agent.texts[1:] == ["later"]
    assert [each.text for each in batch.results(MAX_WAIT)] == list("abcde")
    assert sorted(agent.texts) == [*"abcde", "later"]


@pytest.mark.parametrize("call", ["map_role", "ask_role"])
def test_ctrl_c_just_as_a_wait_begins_leaves_its_question_unsent(mesh, cleanup, monkeypatch, call):
    release = threading.Event()
    cleanup.callback(release.set)
    agent = mesh.agent("claude", lambda turn: release.wait(MAX_WAIT) and "done", role="labeller")
    caller = mesh.connect("notebook", timeout=MAX_WAIT)
    caller.conversation("claude").send("first")
    agent.wait(1)

    def watch_and_interrupt(client, watch, original=TurnClient.watch):
        original(client, watch)
        monkeypatch.setattr(TurnClient, "watch", original)
        raise KeyboardInterrupt

    monkeypatch.setattr(TurnClient, "watch", watch_and_interrupt)
    with pytest.raises(KeyboardInterrupt):
        getattr(caller, call)("labeller", ["unwanted"] if call == "map_role" else "unwanted")
    last = caller.conversation("claude").send("last")
    release.set()
    last.result(MAX_WAIT)
    assert agent.texts == ["first", "last"]


def test_no_more_is_sent_even_if_the_store_was_busy_when_the_wait_ended(mesh, cleanup, tmp_path):
    proceed = threading.Semaphore(1)
    cleanup.callback(proceed.release, 3)
    agent = mesh.agent(
        "claude", lambda turn: proceed.acquire(timeout=MAX_WAIT) and "ok", role="labeller"
    )
    caller = mesh.connect("notebook", store=tmp_path / "busy.db", timeout=MAX_WAIT)
    caller.wait_for_peer("claude")
    answers = caller.batch("labeller", list("abc")).as_completed(MAX_WAIT)
    next(answers)
    agent.wait(2)
    with contextlib.closing(sqlite3.connect(tmp_path / "busy.db", timeout=MAX_WAIT)) as other:
        other.execute("BEGIN IMMEDIATE")
        answers.close()
    proceed.release(3)
    caller.ask_role("labeller", "later", timeout=MAX_WAIT)
    assert agent.texts == ["a", "b", "later"]


def test_a_wait_that_gives_up_does_not_hold_back_another_wait(mesh):
    proceed = threading.Semaphore(1)
    mesh.agent("claude", lambda turn: proceed.acquire(timeout=MAX_WAIT) and "ok", role="labeller")
    batch = mesh.endpoint("notebook").batch("labeller", list("abcd"))
    answers = batch.as_completed(timeout=MAX_WAIT)
    next(answers)
    with pytest.raises(CotalTimeoutError):
        batch.results(timeout=0.2)
    proceed.release(3)
    assert [answer.text for _, answer in answers] == ["ok"] * 3


def test_a_timed_out_rows_answer_can_still_be_had_without_asking_again(mesh, cleanup):
    release = threading.Event()
    cleanup.callback(release.set)
    agent = mesh.agent("claude", lambda turn: release.wait(MAX_WAIT) and "label", role="labeller")
    batch = mesh.endpoint("notebook").batch("labeller", ["row"], timeout=3)
    (error,) = batch.results(MAX_WAIT)
    assert isinstance(error, NoReplyError) and error.reason == "working"
    release.set()
    assert error.turn.result(MAX_WAIT).text == "label"
    assert batch.retry_failed() == 1
    assert batch.results(MAX_WAIT)[0].text == "label"
    assert agent.texts == ["row"]


def test_a_python_workers_text_is_read_as_json_where_it_does_not_fit_as_text(mesh):
    mesh.peer("model", lambda task: task.text, role="labeller")
    caller = mesh.endpoint("notebook")
    texts = ['{"label": "good"}', '```json\n{"label": "bad"}\n```', "I cannot say"]
    good, bad, neither = caller.batch("labeller", texts, returns=Label).results(MAX_WAIT)
    assert (good.value, bad.value) == (Label("good"), Label("bad"))
    assert isinstance(neither, DataMismatchError)
    assert caller.map_role("labeller", ["42"], returns=str)[0].value == "42"


def test_a_number_that_cannot_be_read_exactly_fails_only_its_row(mesh):
    mesh.agent("claude", lambda turn: turn.text, role="labeller")
    caller = mesh.endpoint("notebook")
    model = pydantic.create_model("Count", n=(int, ...))
    for returns, texts in [
        (int, ["3.0", "1234567890123456789.0"]),
        (model, ['{"n": 3.0}', '{"n": 1234567890123456789.0}']),
        (float, ["3", "1e999"]),
    ]:
        frame = caller.batch("labeller", texts, returns=returns).to_frame(MAX_WAIT)
        assert frame.iloc[0, 0] == 3 and list(frame["error"].notna()) == [False, True]


def test_a_frame_has_the_columns_of_returns_even_if_every_row_fails(mesh):
    mesh.peer("model", "I cannot say", role="labeller")
    frame = mesh.endpoint("notebook").batch("labeller", ["a"], returns=Label).to_frame(MAX_WAIT)
    assert list(frame)[:3] == ["label", "score", "error"]


@pytest.mark.parametrize("prompt", ["{n} {x:.3}", lambda row: json.dumps(row), None])
def test_a_row_with_a_gap_does_not_make_the_other_rows_new_questions(mesh, prompt):
    agent = mesh.agent("claude", lambda turn: "ok", role="labeller")
    caller = mesh.endpoint("notebook")
    frame = pandas.DataFrame({"n": [1, 2], "x": [1.0, 0.5]})
    longer = pandas.concat([frame, pandas.DataFrame({"n": [numpy.nan, 3], "x": [7.5, 8.5]})])
    caller.batch("labeller", frame, id="labels", prompt=prompt).results(MAX_WAIT)
    caller.batch("labeller", longer, id="labels", prompt=prompt).results(MAX_WAIT)
    assert all("7.5" in text or "8.5" in text for text in agent.texts[2:]) and agent.texts[2:]


ROWS = 300
CELL = """
import cotal_sync, pandas, pydantic

class Label(pydantic.BaseModel):
    row: int
    even: bool

mesh = cotal_sync.connect({link!r}, name="notebook", creds={creds!r}, store="notebook.db")
frame = pandas.DataFrame({{"text": [f"review {{n}}" for n in range({rows})]}})
frame.index = frame.index[::-1]
job = mesh.batch("labeller", frame, id="labels", prompt="Label: {{text}}", returns=Label, retries=2)
labelled = frame.join(job.to_frame())
"""


@on_both_meshes
@pytest.mark.mesh(ack_wait=10)  # The broker may give an answer to the kernel that has just died.
def test_a_notebook_that_is_interrupted_and_killed_pays_once_for_each_row(mesh, tmp_path, cleanup):
    paid, counting = Counter(), threading.Lock()
    refused = []
    gate = threading.Event()
    gate.set()
    cleanup.callback(gate.set)
    held = []

    def healthy(turn):
        row = int(re.fullmatch(r"Label: review (\d+)", turn.text)[1])
        with counting:
            paid.update([row])
            if paid.total() in (100, 200):
                gate.clear()  # So that the interrupt and the kill each find both agents at work.
        if not gate.is_set():
            held.append(row)
            gate.wait(MAX_WAIT)
        return json.dumps({"row": row, "even": row % 2 == 0})

    def limited(turn):
        refused.append(turn.text)
        turn.fail("rate_limit", "429")

    ann, ben = (mesh.agent(name, healthy, role="labeller") for name in ("ann", "ben"))
    mesh.agent("cy", limited, role="labeller")
    creds = str(mesh.mint().path) if mesh.auth else None
    code = CELL.format(link=mesh.link, creds=creds, rows=ROWS)

    def release_and_see_that_no_more_is_sent():
        # An agent that was slow to start on a row may hold another, which it has not begun.
        count = len(ann.received) + len(ben.received)
        gate.set()
        time.sleep(0.5)
        assert len(ann.received) + len(ben.received) == count

    with contextlib.closing(Kernel(tmp_path)) as kernel:
        cell = kernel.start(code)
        kernel.until(lambda: cell.done or len(held) == 2)
        kernel.interrupt()
        kernel.until(lambda: cell.done)
        assert cell.error.startswith("KeyboardInterrupt")
        release_and_see_that_no_more_is_sent()
        cell = kernel.start(code)
        kernel.until(lambda: cell.done or len(held) == 4)
        assert not cell.done
    # Closing the kernel has killed it with SIGKILL.
    release_and_see_that_no_more_is_sent()
    with contextlib.closing(Kernel(tmp_path)) as kernel:
        assert f"{ROWS}/{ROWS}" in kernel.run(code).stdout
        kernel.run(f"""
assert labelled["error"].isna().all(), labelled["error"].dropna()
assert list(labelled["row"]) == list(range({ROWS}))
assert list(labelled["even"]) == [n % 2 == 0 for n in range({ROWS})]
assert set(labelled["peer"]) == {{"ann", "ben"}} and labelled["attempts"].max() == 2
assert job.results()[7].value == Label(row=7, even=False)
""")
    assert paid == Counter(range(ROWS))
    assert 1 <= len(refused) < 10
