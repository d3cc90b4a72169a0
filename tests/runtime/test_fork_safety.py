"""What a fork waits for, and what it does not."""

import ast
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import cotal_sync
from cotal_sync._runtime import fork_gate
from cotal_sync._runtime.fork_gate import delay_forks, lazy_property
from tests.support import MAX_WAIT, eventually
from tests.support.forks import holds_in_a_child

pytestmark = pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")

FOR_GOOD = 10 * MAX_WAIT


@pytest.fixture(autouse=True)
def patient(monkeypatch):
    """A wait that is cut short by a limit would pass for one that has ended."""
    monkeypatch.setattr(fork_gate, "_LONGEST_WAIT", FOR_GOOD)
    monkeypatch.setattr(fork_gate, "BRIEFLY", FOR_GOOD)


def await_fork():
    eventually(lambda: fork_gate._forks)


def test_a_fork_waits_for_a_block_which_may_enter_another_meanwhile():
    steps = []
    with ThreadPoolExecutor(1) as pool:
        with delay_forks(FOR_GOOD):
            forked = pool.submit(holds_in_a_child, lambda: steps == ["inner", "outer"])
            await_fork()
            with delay_forks():
                steps.append("inner")
            steps.append("outer")
        assert forked.result(MAX_WAIT)


def test_a_new_block_gives_way_to_a_fork_that_is_waiting():
    entered = threading.Event()
    with ThreadPoolExecutor(2) as pool:
        with delay_forks(FOR_GOOD):
            forked = pool.submit(holds_in_a_child, lambda: not entered.is_set())
            await_fork()
            pool.submit(delay_forks()(entered.set))
            assert not entered.wait(0.2)
        assert forked.result(MAX_WAIT) and entered.wait(MAX_WAIT)


def test_a_thread_may_fork_within_its_own_block():
    def go_on():
        with delay_forks():
            return True

    def on_another_thread():
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(go_on).result()

    with delay_forks(FOR_GOOD):
        assert holds_in_a_child(on_another_thread)
    assert on_another_thread()


@pytest.mark.parametrize(("block", "fork"), [(0.1, FOR_GOOD), (FOR_GOOD, 0.1)])
def test_a_block_that_waits_for_a_fork_does_not_hold_it_up_for_good(monkeypatch, block, fork):
    monkeypatch.setattr(fork_gate, "_LONGEST_WAIT", fork)
    with ThreadPoolExecutor(1) as pool, delay_forks(block):
        assert pool.submit(holds_in_a_child, lambda: True).result(MAX_WAIT)


def test_ctrl_c_does_not_cut_the_wait_short_and_is_raised_after_the_fork():
    program = """
import os, signal, sys, threading, time
from cotal_sync._runtime.fork_gate import delay_forks

def interrupt(*_):
    interrupted.set()
    raise KeyboardInterrupt

def work():
    with delay_forks(600):
        began.set()
        main = threading.main_thread().ident
        while sys._current_frames()[main].f_code.co_name != "_wait_for_blocks":
            time.sleep(0.01)
        while not interrupted.wait(0.2):
            signal.pthread_kill(main, signal.SIGINT)
        time.sleep(0.2)
        ended.set()

began, interrupted, ended = (threading.Event() for _ in range(3))
signal.signal(signal.SIGINT, interrupt)
threading.Thread(target=work, daemon=True).start()
began.wait()
try:
    if os.fork() == 0:
        os._exit(not ended.is_set())
    for _ in range(3000):
        time.sleep(0.01)
except KeyboardInterrupt:
    print(os.wait()[1])
"""
    command = [sys.executable, "-W", "ignore", "-c", program]
    done = subprocess.run(command, capture_output=True, text=True, timeout=2 * MAX_WAIT)
    assert (done.stdout, done.stderr) == ("0\n", "")


def test_a_thread_that_outlives_the_main_one_can_import_the_package():
    program = """
import threading

def late():
    threading.main_thread().join()
    import cotal_sync
    print(cotal_sync.CotalEndpoint.__name__)

threading.Thread(target=late).start()
"""
    printed = subprocess.check_output([sys.executable, "-c", program], text=True, timeout=MAX_WAIT)
    assert printed == "CotalEndpoint\n"


class Slow:
    def __init__(self, compute):
        self.compute = compute

    @lazy_property
    def value(self):
        return self.compute()


def test_a_child_can_read_a_lazy_property_that_a_thread_was_computing():
    def fork_meanwhile():
        return pool.submit(holds_in_a_child, lambda: Slow(lambda: True).value).result()

    with ThreadPoolExecutor(1) as pool:
        assert Slow(fork_meanwhile).value


def test_threads_that_compute_a_lazy_property_at_once_get_one_value():
    both = threading.Barrier(2)
    slow = Slow(lambda: [both.wait(MAX_WAIT)])
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(lambda _: slow.value, range(2))
    assert first is second is slow.value


def unguarded_imports(node, in_function=False):
    """The lines of imports that are within a function, and not within ``delay_forks()``."""
    if isinstance(node, ast.With) and ast.unparse(node.items[0]).startswith("delay_forks("):
        return
    is_call = isinstance(node, ast.Call) and ast.unparse(node.func).endswith("import_module")
    if in_function and (is_call or isinstance(node, ast.Import | ast.ImportFrom)):
        yield node.lineno
    in_function |= isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)
    for child in ast.iter_child_nodes(node):
        yield from unguarded_imports(child, in_function)


def test_each_import_within_a_function_delays_forks():
    package = Path(cotal_sync.__file__).parent
    found = {
        path.relative_to(package).as_posix()
        for path in package.rglob("*.py")
        if any(unguarded_imports(ast.parse(path.read_text())))
    }
    # pytest calls its plugin on the main thread, before a test has begun. The supervisor is a
    # process of its own, with one thread.
    assert found == {"testing/plugin.py", "testing/_supervisor.py"}
