"""``on_frame`` and ``to_frame()``: frames keep their rows, their dtypes and their index."""

import base64
import hashlib
import io
import struct
from datetime import datetime, timezone
from decimal import Decimal

import numpy
import pandas
import polars
import polars.testing
import pyarrow
import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from cotal_sync import CotalTimeoutError, DataMismatchError, RemoteError
from tests.support import MAX_WAIT

DETAILS = ["error", "peer", "attempts", "seconds"]
MAKERS = {"pandas": pandas.DataFrame, "polars": polars.DataFrame, "pyarrow": pyarrow.table}
each_library = pytest.mark.parametrize("library", MAKERS)


@pytest.fixture
def run(mesh):
    """Makes a batch of some items, for a worker that has this function."""

    def run(function, items, **options):
        mesh.connect("worker", role="scorer").on_frame(function, expose_errors=True, **options)
        return mesh.endpoint("notebook").batch("scorer", items)

    return run


def _integers(bits, signed):
    return st.integers(-(2 ** (bits - 1)) * signed, 2 ** (bits - signed) - 1)


_NANOSECONDS = st.integers(-(2**62), 2**62)
_WORDS = st.sampled_from(["low", "mid", "high"])
_DECIMALS = st.integers(-(10**19), 10**19).map(lambda n: Decimal(n).scaleb(-3))
_RECORDS = st.fixed_dictionaries({"n": _integers(64, True), "s": st.text()})
#: Each Arrow type, with the values of a cell.
ARROW_TYPES = {
    **{getattr(pyarrow, f"int{n}")(): _integers(n, True) for n in (8, 16, 32, 64)},
    **{getattr(pyarrow, f"uint{n}")(): _integers(n, False) for n in (8, 16, 32, 64)},
    **{getattr(pyarrow, f"float{n}")(): st.floats(width=n, allow_nan=False) for n in (32, 64)},
    **{pyarrow.timestamp(unit): st.integers(0, 2**32) for unit in ("s", "ms", "us")},
    pyarrow.timestamp("ns", "Europe/Oslo"): _NANOSECONDS,
    pyarrow.duration("ns"): _NANOSECONDS,
    pyarrow.bool_(): st.booleans(),
    pyarrow.string(): st.text(),
    pyarrow.large_string(): st.text(),
    pyarrow.binary(): st.binary(),
    pyarrow.date32(): st.dates(),
    pyarrow.time64("us"): st.times(),
    pyarrow.decimal128(25, 3): _DECIMALS,
    pyarrow.dictionary(pyarrow.int8(), pyarrow.string()): _WORDS,
    pyarrow.list_(pyarrow.int64()): st.lists(_integers(64, True) | st.none(), max_size=3),
    pyarrow.list_(pyarrow.int16(), 2): st.lists(_integers(16, True), min_size=2, max_size=2),
    pyarrow.struct({"n": pyarrow.int64(), "s": pyarrow.string()}): _RECORDS,
    pyarrow.null(): st.none(),
}
#: pandas' own dtypes, likewise. Its Arrow-backed ones are made from ``ARROW_TYPES``.
PANDAS_TYPES = [
    *((f"int{n}", _integers(n, True)) for n in (8, 16, 32, 64)),
    *((f"uint{n}", _integers(n, False)) for n in (8, 16, 32, 64)),
    *((f"float{n}", st.floats(width=n)) for n in (16, 32, 64)),
    ("bool", st.booleans()),
    ("Int64", _integers(64, True) | st.none()),
    ("UInt8", _integers(8, False) | st.none()),
    ("Float64", st.floats(allow_nan=False) | st.none()),
    ("boolean", st.booleans() | st.none()),
    ("str", st.text() | st.none()),
    ("string", st.text() | st.none()),
    ("datetime64[s]", st.integers(0, 2**32) | st.none()),
    ("datetime64[ns, Europe/Oslo]", st.integers(0, 2**61) | st.none()),
    ("timedelta64[ns]", _NANOSECONDS | st.none()),
    ("period[M]", st.dates().map(str) | st.none()),
    ("interval[int64, right]", st.integers(0, 99).map(lambda n: pandas.Interval(n, n + 1))),
    (pandas.CategoricalDtype(["mid", "low", "high"], ordered=True), _WORDS | st.none()),
    *(
        (object, cells | st.none())
        for cells in (st.text(), st.binary(), st.dates(), st.times(), st.booleans(), _DECIMALS)
    ),
    *((object, cells | st.none()) for cells in (_integers(64, True), _RECORDS)),
    (object, st.lists(_integers(64, True) | st.none(), max_size=3)),
]


@st.composite
def frames_of(draw, library):
    """A frame with a column of every dtype."""
    length = draw(st.integers(1, 12))

    def cells(strategy):
        # A few values, repeated: the columns are many, and the rows must span several chunks.
        return (draw(st.lists(strategy, min_size=1, max_size=3)) * length)[:length]

    table = pyarrow.table(
        {str(kind): pyarrow.array(cells(s | st.none()), kind) for kind, s in ARROW_TYPES.items()}
    )
    if library == "pyarrow":
        return table
    if library == "polars":
        enum = polars.Series("enum", cells(_WORDS), polars.Enum(["mid", "low", "high"]))
        return polars.from_arrow(table).with_columns(enum)
    frame = table.to_pandas(types_mapper=pandas.ArrowDtype)
    own = {
        f"{n} {dtype}": pandas.Series(cells(strategy), dtype=dtype)
        for n, (dtype, strategy) in enumerate(PANDAS_TYPES)
    }
    labels = draw(st.permutations(range(length)))
    return pandas.concat([frame, pandas.DataFrame(own)], axis=1).set_axis(labels)


@each_library
def test_frames_of_every_dtype_come_back_equal(mesh, library):
    seen = []
    mesh.connect("worker", role="scorer").on_frame(lambda frame: seen.append(frame) or frame)
    caller = mesh.endpoint("notebook")

    @settings(
        max_examples=12,
        phases=[Phase.generate],
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
    @given(frames_of(library))
    def check(frame):
        back = caller.batch("scorer", frame).to_frame()
        assert type(seen[-1]) is type(back) is type(frame)
        if library == "pandas":
            assert list(seen[-1].dtypes) == list(frame.dtypes)
            pandas.testing.assert_frame_equal(back.drop(columns=DETAILS), frame, check_exact=True)
        elif library == "polars":
            assert seen[-1].schema == frame.schema
            polars.testing.assert_frame_equal(back.drop(DETAILS), frame, check_exact=True)
        else:
            assert seen[-1].schema == frame.schema
            assert back.drop_columns(DETAILS).equals(frame)

    check()


@each_library
def test_a_bad_row_costs_only_itself_and_leaves_integers_exact(run, library):
    def score(frame):
        return [2**60 + 1 // n + n for n in pyarrow.table(frame)["n"].to_pylist()]

    numbers = [*range(2, 300), 0, *range(300, 400)]
    batch = run(score, MAKERS[library]({"n": numbers}))
    back = pyarrow.table(batch.to_frame()).to_pydict()
    assert list(back) == ["answer", *DETAILS]
    assert back["answer"] == [2**60 + n if n else None for n in numbers]
    assert [n for n, error in enumerate(back["error"]) if error] == [298]
    assert "ZeroDivisionError" in back["error"][298]
    assert set(back["peer"]) == {"worker"} and set(back["attempts"]) == {1}
    answers = batch.results()
    assert isinstance(answers[298], RemoteError) and answers[0].data == 2**60 + 2


def test_a_frame_larger_than_a_message_goes_in_few_calls_and_keeps_its_index(run):
    calls = []
    values = numpy.random.default_rng(1).random((20_000, 16))
    frame = pandas.DataFrame(values, index=[f"row {n}" for n in range(20_000)])
    back = run(lambda rows: calls.append(1) or rows[0] + rows[15], frame).to_frame()
    assert frame.join(back)["answer"].equals(frame[0] + frame[15])
    assert len(calls) < 30


@pytest.mark.parametrize("labels", [["a", "b"], [7, 8], [("a", "x"), ("a", "y")]])
def test_a_frame_of_floats_arrives_as_it_was_at_the_call_and_can_be_changed(run, labels):
    def score(rows):
        seen.append(rows.copy())
        rows.iloc[:, :] = 0
        rows.columns.names = ["changed"] * rows.columns.nlevels
        return [1] * len(rows)

    seen = []
    values = [[n, numpy.nan if n == 3 else numpy.inf] for n in range(9)]
    frame = pandas.DataFrame(values, columns=pandas.Index(labels), dtype="float32")
    expected, batch = frame.copy(), run(score, frame)
    frame.iloc[0, 0] = 99
    assert list(batch.to_frame(MAX_WAIT)["answer"]) == [1] * 9
    arrived = pandas.concat(seen).sort_values(labels[0], ignore_index=True)
    pandas.testing.assert_frame_equal(arrived, expected)


@pytest.mark.parametrize("dtype", ["str", "category"])
def test_repeated_text_goes_in_few_calls_however_large_it_is_when_spelt_out(run, dtype):
    calls = []
    count = 1000 if dtype == "str" else 100_000
    codes = numpy.arange(count) % 2
    texts = pandas.Series(pandas.Categorical.from_codes(codes, ["a" * 10_000, "b" * 10_001]))
    batch = run(lambda rows: calls.append(1) or rows["item"].str.len(), texts.astype(dtype))
    assert numpy.array_equal(batch.to_frame(MAX_WAIT)["answer"], 10_000 + codes)
    assert len(calls) < 30


def test_a_function_that_sorts_or_drops_rows_gives_no_row_anothers_answer(run):
    frame = pandas.DataFrame({"n": [None if n == 40 else -n for n in range(100)]})
    back = run(lambda rows: rows.dropna().sort_values("n"), frame).to_frame()
    assert back["n"].equals(frame["n"])
    assert "returned 0 rows for 1" in back["error"][40]


def test_a_result_is_not_sorted_by_keys_that_look_like_row_numbers(run):
    def score(rows):
        return rows.assign(rank=range(len(rows))[::-1]).set_index("rank")["n"]

    frame = pandas.DataFrame({"n": range(100)})
    assert list(run(score, frame).to_frame()["answer"]) == list(range(100))


def test_an_answer_that_json_cannot_carry_fails_returns_alone(mesh):
    mesh.connect("worker", role="scorer").on_frame(lambda rows: rows["x"])
    frame = pandas.DataFrame({"x": [1.0] * 20 + [numpy.inf, 2.0]})
    answers = mesh.endpoint("notebook").batch("scorer", frame, returns=float).results(MAX_WAIT)
    assert isinstance(answers.pop(20), DataMismatchError)
    assert [each.value for each in answers] == [1.0] * 20 + [2.0]


def test_a_frame_worker_takes_rows_from_any_caller_in_its_own_library(mesh, run):
    rows = [{"a": n, "b": 0.5} for n in range(50)]
    batch = run(lambda frame: frame.select(sum=polars.col("a") + 1), rows, library="polars")
    assert [each.data for each in batch.results()] == [{"sum": n + 1} for n in range(50)]
    caller = mesh.endpoint("notebook")
    assert caller.ask_role("scorer", data={"a": 1}).data == {"sum": 2}
    assert list(caller.batch("scorer", pandas.DataFrame(rows)).to_frame()["sum"][:2]) == [1, 2]


@each_library
def test_a_frame_goes_by_rows_to_a_worker_that_takes_none(mesh, library):
    mesh.connect("worker", role="scorer").on_item(lambda row: row | {"peer": "mine"})
    columns = {"a": [2**60 + 1, 2, 3], "b": ["x", "y", None]}
    back = mesh.endpoint("notebook").batch("scorer", MAKERS[library](columns)).to_frame()
    assert type(back) is type(MAKERS[library](columns))
    back = pyarrow.table(back).to_pydict()
    assert {name: back[name] for name in columns} == columns
    assert (back["answer_peer"], back["peer"]) == (["mine"] * 3, ["worker"] * 3)


def test_a_worker_that_starts_after_the_batch_gets_its_first_rows_with_their_dtypes(mesh):
    frame = pandas.DataFrame({"day": pandas.date_range("2030-01-01", periods=9)})
    batch = mesh.endpoint("notebook").batch("scorer", frame)
    with pytest.raises(CotalTimeoutError):
        batch.results(timeout=0.2)
    mesh.connect("worker", role="scorer").on_frame(lambda rows: rows["day"].dt.day)
    assert batch.to_frame(MAX_WAIT)["answer"].equals(frame["day"].dt.day)


@pytest.mark.parametrize("make", [pandas.Series, polars.Series, pyarrow.array])
def test_a_column_keeps_its_dtype_too(run, make):
    times = [datetime(2030, 1, 1), datetime(2030, 1, 2)]
    assert [each.data for each in run(lambda rows: rows["item"], make(times)).results()] == times


@pytest.mark.parametrize("dtype", ["string", "category"])
def test_the_unique_values_of_a_column_are_items(run, dtype):
    cities = pandas.Series(["Oslo", "Lima", "Oslo"], dtype=dtype).unique()
    batch = run(lambda rows: rows["item"].str.upper(), cities)
    cities[0] = "Lima"
    assert list(batch.to_frame(MAX_WAIT)["answer"]) == ["OSLO", "LIMA"]


@each_library
def test_an_empty_frame_gives_an_empty_frame(run, library):
    back = run(lambda frame: frame, MAKERS[library]({"a": []})).to_frame()
    assert len(back) == 0 and pyarrow.table(back).column_names[:5] == ["answer", *DETAILS]


def test_what_cannot_travel_is_refused_before_anything_is_sent(mesh, run):
    calls = []
    with pytest.raises(TypeError, match=r"cannot travel as Arrow.*mixed"):
        run(calls.append, pandas.DataFrame({"mixed": [1, "a"]})).results()
    caller = mesh.endpoint("notebook")
    with pytest.raises(TypeError, match=r"cannot travel as Arrow.*MultiIndex"):
        caller.batch("scorer", pandas.MultiIndex.from_tuples([("a", 1)])).results()
    with pytest.raises(TypeError, match=r"collect\(\)"):
        caller.batch("scorer", polars.LazyFrame({"a": [1]}))
    plain = mesh.peer("plain", "ok", role="plain")
    with pytest.raises(ValueError, match=r"items\[200\]\['ratio'\]"):
        caller.batch("plain", pandas.DataFrame({"ratio": [1.0] * 200 + [numpy.inf]})).results()
    assert calls == list(plain.received) == []


@pytest.mark.parametrize(
    "labels", [[False, True], [["n", "n"], [False, True]], pandas.cut([1, 2], 2)]
)
def test_column_labels_that_arrow_cannot_read_back_are_refused(run, labels):
    batch = run(lambda rows: rows, pandas.DataFrame([[1, 2]], columns=labels))
    with pytest.raises(TypeError, match="booleans or intervals"):
        batch.results(MAX_WAIT)


def test_a_frame_whose_columns_are_labelled_by_categories_keeps_its_labels(run):
    frame = pandas.get_dummies(pandas.Series([1, 2], dtype="category"))
    assert list(run(lambda rows: rows[2], frame).to_frame(MAX_WAIT)["answer"]) == [False, True]


def test_a_polars_column_of_objects_never_travels_as_memory_addresses(mesh, run):
    batch = run(lambda rows: polars.Series([object()] * len(rows)), polars.DataFrame({"n": [1]}))
    (error,) = batch.results(MAX_WAIT)
    assert isinstance(error, RemoteError) and "Python objects" in str(error)
    frame = polars.DataFrame({"thing": polars.Series([object()])})
    with pytest.raises(TypeError, match="'thing' holds Python objects"):
        mesh.endpoint("other").batch("scorer", frame).results(MAX_WAIT)


@pytest.mark.parametrize(
    "make",
    [
        pandas.Categorical,
        lambda ids: polars.Series(ids, dtype=polars.Categorical),
        lambda ids: pyarrow.array(ids, pyarrow.string_view()),
    ],
    ids=["pandas", "polars", "views"],
)
def test_a_column_whose_rows_share_more_than_a_message_holds_is_refused_at_once(run, make):
    ids = [hashlib.sha256(b"%d" % n).hexdigest() for n in range(20_000)]
    calls = []
    with pytest.raises(TypeError, match="cast it to plain strings"):
        run(calls.append, make(ids)).results(MAX_WAIT)
    assert calls == []


def test_a_bad_row_costs_only_itself_in_a_type_that_arrow_cannot_take_from(run):
    def score(rows):
        assert "7" not in rows["n"].to_pylist()
        return rows

    texts = list(map(str, range(20)))
    table = pyarrow.table({"n": pyarrow.array(texts, pyarrow.string_view())})
    back = run(score, table).to_frame(MAX_WAIT)
    assert back["n"].to_pylist() == [None if text == "7" else text for text in texts]


@pytest.mark.parametrize(
    "score",
    [
        lambda rows: rows["n"].set_axis(range(len(rows))[::-1]),
        lambda rows: rows.rename_axis("row")["n"][::-1],
        lambda rows: rows.groupby(rows["n"] % 2)["n"].apply(lambda group: group),
    ],
    ids=["unnamed keys", "named row numbers", "groups"],
)
def test_an_index_of_row_numbers_in_another_order_is_never_guessed_at(run, score):
    frame = pandas.DataFrame({"n": range(30)})
    assert list(run(score, frame).to_frame(MAX_WAIT)["answer"]) == list(range(30))


@pytest.mark.parametrize(
    ("make", "score"),
    [
        (pandas.DataFrame, lambda rows: rows.sort_values("key", ignore_index=True)),
        (pandas.DataFrame, lambda rows: rows.sort_values("key", ignore_index=True)["n"]),
        (pandas.DataFrame, lambda rows: rows.groupby("key")["n"].sum().rename("total")),
        (polars.DataFrame, lambda rows: rows.sort("key").select(total="n", gaps="gaps")),
        (polars.DataFrame, lambda rows: rows.sort("key").select(total="n", tags="tags")),
        (pyarrow.table, lambda rows: rows.sort_by("key")),
        (lambda c: pyarrow.table(c).to_pylist(), lambda rows: rows[::-1].reset_index(drop=True)),
    ],
    ids=["frame", "column", "groups", "NaN", "nested", "pyarrow", "items"],
)
def test_a_sort_that_leaves_no_index_is_noticed_by_the_inputs_columns(run, make, score):
    numbers = list(range(12))
    columns = {"n": numbers, "key": [f"k{99 - n}" for n in numbers], "tags": [[n] for n in numbers]}
    if make is polars.DataFrame:
        columns["gaps"] = [numpy.nan if n == 5 else n / 2 for n in numbers]
    back = run(score, make(columns)).to_frame(MAX_WAIT)
    assert pyarrow.table(back).column(0).to_pylist() == numbers


def test_a_column_that_arrow_would_change_is_refused(mesh):
    calls = []
    mesh.connect("worker", role="scorer").on_frame(calls.append)
    caller = mesh.endpoint("notebook")
    noon = datetime(2030, 1, 1, 12)
    mixtures = [
        [noon.date(), noon],
        [noon.replace(tzinfo=timezone.utc), noon],
        [noon.replace(tzinfo=timezone.utc).timetz()],
        [{"a": 1}, {"b": 2}],
        [b"a", "b"],
        [0.5, True],
    ]
    for column in [*(pandas.Series(each, dtype=object) for each in mixtures), pandas.cut([1], 2)]:
        with pytest.raises(TypeError, match=r"cannot travel as Arrow.*odd"):
            caller.batch("scorer", pandas.DataFrame({"odd": column})).results(MAX_WAIT)
    with pytest.raises(TypeError, match="no columns"):
        caller.batch("scorer", pandas.DataFrame(index=[1, 2])).results(MAX_WAIT)
    assert calls == []


def test_slices_may_answer_with_labels_of_different_types(run):
    def score(rows):
        if len(rows) > 1:
            raise ValueError("one row at a time")
        return pandas.DataFrame({0 if rows["n"][0] == 1 else "even": rows["n"]})

    frame = run(score, pandas.DataFrame({"n": [1, 2]})).to_frame()
    assert (frame["0"][0], frame["even"][1]) == (1, 2)


def test_answers_do_not_gain_each_others_keys(run):
    batch = run(
        lambda rows: [{f"k{n % 2}": n} for n in rows["n"]], pandas.DataFrame({"n": range(12)})
    )
    assert [each.data for each in batch.results(MAX_WAIT)] == [{f"k{n % 2}": n} for n in range(12)]


@pytest.mark.parametrize(
    ("score", "why"),
    [(lambda rows: rows[[]], "no columns"), (lambda rows: pandas.cut(rows["n"], 2), "labels")],
)
def test_a_result_that_cannot_travel_fails_its_rows_and_says_why(mesh, score, why):
    mesh.connect("worker", role="scorer").on_frame(score)
    batch = mesh.endpoint("notebook").batch("scorer", pandas.DataFrame({"n": [1, 2]}))
    assert [why in str(each) for each in batch.results(MAX_WAIT)] == [True, True]


@each_library
def test_answers_of_mixed_types_are_kept_or_refused(mesh, library):
    mixtures = [[1, "a", True], [2**60 + 1, 0.5], [2**200, None], [[1], ["a", 2]], [True, 2]]
    mesh.connect("worker", role="scorer").on_item(lambda row: mixtures[row["m"]][row["n"]])
    caller = mesh.endpoint("notebook")
    for number, answers in enumerate(mixtures):
        rows = MAKERS[library]({"m": [number] * len(answers), "n": list(range(len(answers)))})
        batch = caller.batch("scorer", rows)
        if library == "pyarrow":
            with pytest.raises(TypeError, match=r"'answer'.*results\(\)"):
                batch.to_frame(MAX_WAIT)
        else:
            assert repr(batch.to_frame(MAX_WAIT)["answer"].to_list()) == repr(answers)


def _stream(*columns, compression=None):
    table, sink = pyarrow.table(columns, list(map(str, range(len(columns))))), io.BytesIO()
    options = pyarrow.ipc.IpcWriteOptions(compression=compression)
    with pyarrow.ipc.new_stream(sink, table.schema, options=options) as writer:
        writer.write_table(table)
    return sink.getvalue()


def _overlapping_buffers():
    """A stream whose second column claims the bytes of the first, as well as its own."""
    stream = _stream(*[pyarrow.array(range(1000))] * 2)
    head, _, tail = stream.rpartition(struct.pack("<2Q", 8000, 8000))  # An offset and a length.
    return head + struct.pack("<2Q", 0, 16000) + tail


def test_a_worker_refuses_a_small_chunk_that_could_be_a_huge_table(mesh):
    calls = []
    mesh.connect("worker", role="scorer").on_frame(calls.append, expose_errors=True)
    caller = mesh.endpoint("notebook")
    long, zeros = pyarrow.array(["x" * 100_000]), pyarrow.array([0] * 10_000, "int8")
    categories = pyarrow.DictionaryArray.from_arrays(zeros, long)
    streams = [
        (_stream(zeros, compression="zstd"), "compressed"),
        (_stream(categories, compression="lz4"), "compressed"),
        (_stream(*[pyarrow.nulls(2**24)] * 3), "more than .* values"),
        (_stream(pyarrow.ListArray.from_arrays([0, 2**25], pyarrow.nulls(2**25))), "values"),
        (_overlapping_buffers(), "overlap"),
        (struct.pack("<I", 2**23) + pyarrow.compress(bytes(2**23), "lz4", asbytes=True), "bytes"),
        (_stream(categories), "more than .* bytes"),
        (_stream(pyarrow.StructArray.from_arrays([categories], ["inner"])), "bytes"),
        (_stream(pyarrow.RunEndEncodedArray.from_arrays([10_000], long)), "bytes"),
    ]
    if hasattr(pyarrow, "ListViewArray"):
        views = pyarrow.array(long.to_pylist(), pyarrow.string_view()).buffers()
        views[1] = pyarrow.py_buffer(views[1].to_pybytes()[:16] * 10_000)
        shared_text = pyarrow.Array.from_buffers(pyarrow.string_view(), 10_000, views)
        shared_list = pyarrow.ListViewArray.from_arrays([0] * 10_000, [1] * 10_000, long)
        streams += [(_stream(shared_text), "bytes"), (_stream(shared_list), "bytes")]
    for stream, why in streams:
        arrow = base64.b64encode(stream).decode()
        chunk = {"kind": "cotal-sync.chunk", "budget": 1, "limit": 1000, "arrow": arrow}
        with pytest.raises(RemoteError, match=why):
            caller.ask_role("scorer", parts=[chunk], timeout=MAX_WAIT)
    assert calls == []
