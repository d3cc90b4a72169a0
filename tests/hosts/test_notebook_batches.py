"""``map_role`` in a real ipykernel.

``BATCH_ROWS=2000`` runs the full size, and then also checks the time against the workers' own.
"""

import contextlib
import dataclasses
import os
import threading
import time
from datetime import date

import pytest

from tests.support import MAX_WAIT, Seen, on_both_meshes
from tests.support.kernel import Kernel

ROWS = int(os.environ.get("BATCH_ROWS", 100))
WORKERS = 3


@dataclasses.dataclass
class Row:
    n: int
    day: date | None
    amount: float | None


@pytest.fixture
def kernel(mesh, tmp_path):
    creds = str(mesh.mint().path) if mesh.auth else None
    with contextlib.closing(Kernel(tmp_path)) as kernel:
        kernel.run(f"""
import time, cotal_sync, pandas
mesh = cotal_sync.connect({mesh.link!r}, name="notebook", creds={creds!r}, timeout=30)
""")
        yield kernel


@on_both_meshes
def test_a_frame_goes_through_three_workers_and_only_its_bad_rows_fail(mesh, kernel):
    seconds = []

    def score(task):
        began = time.monotonic()
        row = task.data_as(Row)
        time.sleep(1 if row.n % 50 == 3 else 0.05)
        try:
            if row.n % 80 == 7:
                task.fail(f"row {row.n} is bad")
            elif row.n % 80 == 47:
                raise ValueError(f"row {row.n} is bad")
            else:
                task.reply(data=row)
        finally:
            seconds.append(time.monotonic() - began)

    for _ in range(WORKERS):
        mesh.connect("worker", role="scorer").on_task(score, expose_errors=True)
    kernel.run(f"""
frame = pandas.DataFrame({{"n": range({ROWS})}})
frame["day"] = pandas.date_range("2026-01-01", periods={ROWS}).where(frame.n % 5 > 0)
frame["amount"] = (frame.n / 2).where(frame.n % 3 > 0)
""")
    cell = kernel.start("""
began = time.monotonic()
answers = mesh.map_role("scorer", frame, return_exceptions=True)
took = time.monotonic() - began
""")
    for count in range(0, ROWS, 100):
        kernel.until(lambda count=count: cell.done or len(seconds) >= count)
    kernel.until(lambda: cell.done)
    assert (cell.error, cell.stderr) == (None, "")
    assert f"{ROWS}/{ROWS}" in cell.stdout
    kernel.run(f"""
assert len(answers) == {ROWS}
for n, answer in enumerate(answers):
    if n % 40 == 7:
        assert isinstance(answer, cotal_sync.RemoteError) and f"row {{n}} is bad" in str(answer)
    else:
        day = str(frame.day[n].date()) if n % 5 else None
        assert answer.data == {{"n": n, "day": day, "amount": n / 2 if n % 3 else None}}
""")
    if "BATCH_ROWS" in os.environ:
        ratio = float(kernel.run("print(took)").stdout) / (sum(seconds) / WORKERS)
        print(f"{ratio:.3f} times the workers' own time")
        assert ratio <= 1.15


def test_an_interrupt_keeps_the_answers_and_leaves_few_tasks_behind(mesh, kernel, cleanup):
    seen = Seen()
    release = threading.Event()
    cleanup.callback(release.set)

    def score(task):
        seen(task)
        if task.data == 20:
            release.wait(MAX_WAIT)
        time.sleep(0.02)
        task.reply(data=task.data)

    mesh.connect("worker", role="scorer").on_task(score)
    kernel.run("mesh.on_dm(lambda dm: dm.reply('yes'));")
    cell = kernel.start("mesh.map_role('scorer', range(10_000))")
    notebook = seen.wait(21)[0].sender
    # This follows the first twenty answers through the notebook's inbox.
    mesh.endpoint("test").ask(notebook, "are you there?")
    kernel.interrupt()
    kernel.until(lambda: cell.done)
    assert cell.error.startswith("KeyboardInterrupt")
    release.set()
    kernel.run("""
kept = [answer and answer.data for answer in mesh.partial_answers]
assert kept[:20] == list(range(20)) and set(kept[20:]) == {None} and len(kept) < 50, kept
assert mesh.map_role("scorer", [-1])[0].data == -1
""")
    assert len(seen) <= 50


@pytest.mark.parametrize("auth", [False, True])
def test_a_local_meshs_peers_are_replaced_when_their_cell_runs_again(tmp_path, auth):
    cell = """
local.agent("claude", lambda turn: asked.append(turn.text) or "{0}", role="labeller")
workers = [local.connect("worker", role="scorer") for _ in range(count)]
for worker in workers:
    worker.on_item(lambda n: {0})
mesh = local.connect("notebook")
assert {{each.data for each in mesh.map_role("scorer", range(50))}} == {{{0}}}
assert [each.text for each in mesh.map_role("labeller", list("abc"))] == ["{0}"] * 3
live = [row.card.name for row in mesh.roster() if row.status != "offline"]
assert live.count("worker") == count
mesh.batch("labeller", ["row"], id="labels").results()
assert asked.count("row") == 1
"""
    with contextlib.closing(Kernel(tmp_path)) as kernel:
        kernel.run(f"from cotal_sync.testing import LocalMesh; local = LocalMesh(auth={auth})")
        # With auth, a second credential for one name would draw a warning.
        kernel.run(f"asked = []; count = {1 if auth else 2}")
        kernel.run(cell.format(1))
        kernel.run(cell.format(2))
        kernel.run("local.stop()")
