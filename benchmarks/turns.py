"""What a turn of a conversation costs: as the store fills, and as more threads wait for theirs."""

import contextlib
import multiprocessing
import os
import statistics
import tempfile
import threading
import time
from functools import partial
from pathlib import Path

import cotal_sync
from cotal_sync.testing import LocalMesh

STORES = ("SQLite", "PostgreSQL") if os.environ.get("COTAL_SYNC_TEST_POSTGRES") else ("SQLite",)
#: How many turns in the store have finished, and how many are queued for a busy agent.
SIZES = {"1,000 stored": (1000, 100), "100,000 stored": (100_000, 10_000)}
SIZE_UNITS = dict.fromkeys(SIZES, "ms") | {"ratio": "100,000 to 1,000"}
WAITER_UNITS = {
    "CPU for a turn, 1 waiter": "ms",
    "CPU for a turn, 1,000 waiters": "ms",
    "ratio": "1,000 to 1",
    "1,000 idle waiters": "% of a core",
    "until the next question": "ms",
}
WAITER_CEILINGS = {"ratio": 1.5, "1,000 idle waiters": 2, "until the next question": 20}

_TIMED_TURNS = 200
_WAITERS = 1000
_STARTED_AT_ONCE = 50
_IDLE_SECONDS = 10
_TIMEOUT = 600
_NUMBERS = (
    "WITH RECURSIVE copies (n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM copies WHERE n < ?) "
    "SELECT n, '-' || CAST(n AS TEXT) AS suffix FROM copies"
)
_AS_BYTES = {"SQLite": "CAST({} AS BLOB)", "PostgreSQL": "convert_to({}, 'UTF8')"}


@contextlib.contextmanager
def new_store(store):
    """A value for ``store=``. What it holds is deleted afterwards."""
    if store == "SQLite":
        with tempfile.TemporaryDirectory() as folder:
            yield Path(folder, "store.db")
    else:
        # Here, because it needs pytest.
        from tests.support.postgres import new_database

        with new_database() as url:
            yield url


class Script:
    """The agent's script. It answers at once, but stays at work on "hold" until ``go`` is set."""

    def __init__(self, go):
        self._go = go
        self._finished_at = None
        #: From "hold" on: the seconds between sending each answer and getting the next question.
        self.gaps = []

    def __call__(self, turn):
        if self._finished_at:
            self.gaps.append(time.perf_counter() - self._finished_at)
        if turn.text == "hold":
            self._go.wait(_TIMEOUT)
        if turn.text == "hold" or self._finished_at:
            self._finished_at = time.perf_counter()
        return "an answer"


# As the store fills.


def sample_sizes(contender, scale, store):
    """Two callers, one for each size, alternate, so that a busy machine slows both alike."""
    go = threading.Event()
    with contextlib.ExitStack() as stack:
        locations = {label: stack.enter_context(new_store(store)) for label in SIZES}
        mesh = stack.enter_context(LocalMesh())
        stack.callback(go.set)
        mesh.agent("answerer", Script(go))
        mesh.agent("busy", Script(go))
        callers = {}
        for label, sizes in SIZES.items():
            callers[label] = mesh.endpoint(f"caller-{sizes[0]}", store=locations[label])
            fill(callers[label], store, *(int(size * scale) + 1 for size in sizes))
        times = {label: [] for label in SIZES}
        for number in range(max(4, int(_TIMED_TURNS * scale))):
            for label, caller in callers.items():
                start = time.perf_counter()
                caller.conversation("answerer", id=f"ticket-{number}").ask("a question")
                times[label].append(time.perf_counter() - start)
    medians = {label: statistics.median(values) * 1e3 for label, values in times.items()}
    few, many = medians.values()
    return medians | {"ratio": many / few}


def fill(caller, store, finished, queued):
    """Copy a real turn that has finished, and one that is queued for the agent "busy"."""
    answered = caller.conversation("answerer", id="finished").send("a question")
    answered.result()
    caller.conversation("busy").send("hold")
    waiting = caller.conversation("busy", id="queued").send("a question")
    for turn, count in (answered, finished), (waiting, queued):
        _copy(caller._sessions.running().store, store, turn, count)


def _copy(database, store, turn, count):
    """Add ``count`` conversations, each with a copy of this turn and of its replies."""
    context_id = turn.question.context_id
    # For each table: the column that finds the row, and the columns that differ in a copy.
    tables = {
        "cotal_conversations": (
            ("context_id", context_id),
            {"name": _AS_BYTES[store].format("context_id || suffix")},
        ),
        "cotal_turns": (
            ("id", turn.id),
            {"context_id": "context_id || suffix", "mark": "mark || suffix"},
        ),
        "cotal_questions": (("turn_id", turn.id), {}),
        "cotal_replies": (("turn_id", turn.id), {}),
    }

    def copy(tx, table, key, value, changed):
        if store == "PostgreSQL":
            tx.execute("SET LOCAL statement_timeout = 0")
            query = "SELECT column_name FROM information_schema.columns WHERE table_name = ?"
        else:
            query = "SELECT name FROM pragma_table_info(?)"
        columns = {name: name for (name,) in tx.execute(query, [table]) if name != "number"}
        columns |= changed | {key: f"{key} || suffix"}
        tx.execute(
            f"INSERT INTO {table} ({', '.join(columns)}) SELECT {', '.join(columns.values())} "
            f"FROM {table}, ({_NUMBERS}) AS numbers WHERE {key} = ?",
            [count, value],
        )
        if store == "PostgreSQL":
            tx.execute(f"ANALYZE {table}")  # As autovacuum would have, while it filled.

    for table, ((key, value), changed) in tables.items():
        work = partial(copy, table=table, key=key, value=value, changed=changed)
        database.write(work, time.monotonic() + 600)


# As more threads wait.


def sample_waiters(contender, scale, store, auth):
    """The asker is a process of its own, so that its CPU time has none of the agent's."""
    processes = multiprocessing.get_context("spawn")
    go = processes.Event()
    results = processes.Queue()
    script = Script(go)
    with new_store(store) as location, LocalMesh(auth=auth) as mesh:
        mesh.agent("answerer", script)
        options = {"name": "web", "store": location, "creds": mesh.mint().path if auth else None}
        asker = processes.Process(target=_ask, args=(mesh.link, options, scale, go, results))
        asker.start()
        try:
            alone, crowded, idle = results.get(timeout=_TIMEOUT)
        finally:
            asker.kill()
            asker.join()
    figures = alone * 1e3, crowded * 1e3, crowded / alone, idle * 100
    return dict(zip(WAITER_UNITS, (*figures, statistics.median(script.gaps) * 1e3), strict=True))


def _ask(link, options, scale, go, results):
    """Every waiter is a thread that asks the one agent again as soon as it has its answer."""
    mesh = cotal_sync.CotalEndpoint(link, **options)
    count = max(4, int(_TIMED_TURNS * scale))
    waiters = max(4, int(_WAITERS * scale))
    answers = threading.Semaphore(0)

    def keep_asking(times):
        for _ in range(times):
            mesh.conversation("answerer").ask("a question", timeout=_TIMEOUT)
            answers.release()

    def cpu_per_answer():
        answers.acquire()  # The first may have had to connect.
        start = time.process_time()
        for _ in range(count):
            answers.acquire()
        return (time.process_time() - start) / count

    threading.Thread(target=keep_asking, args=(count + 1,)).start()
    alone = cpu_per_answer()

    mesh.conversation("answerer").send("hold")
    for number in range(1, waiters + 1):
        threading.Thread(target=keep_asking, args=(count,), daemon=True).start()
        if number % _STARTED_AT_ONCE == 0 or number == waiters:
            while len(mesh.conversations(state="queued", limit=waiters)) < number:
                time.sleep(0.1)
    time.sleep(scale)
    start = time.process_time()
    time.sleep(_IDLE_SECONDS * scale)
    idle = (time.process_time() - start) / (_IDLE_SECONDS * scale)

    go.set()
    results.put((alone, cpu_per_answer(), idle))
    time.sleep(_TIMEOUT)  # Until it is killed. A stop would raise an error in every waiter.
