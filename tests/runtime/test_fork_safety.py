"""What a fork waits for, and what it does not."""

import ast
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import cotal_sync
from cotal_sync import _fork_safety
from cotal_sync._fork_safety import delay_forks, lazy_property
from tests.support import PATIENCE

pytestmark = pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")


def holds_in_a_child(check):
    if (child := os.fork()) == 0:
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(PATIENCE)
        try:
            os._exit(not check())
        finally:
            os._exit(1)
    return os.waitpid(child, 0)[1] == 0


def test_a_fork_waits_for_a_block_which_may_enter_another_meanwhile(monkeypatch):
    monkeypatch.setattr(_fork_safety, "_PATIENCE", 10 * PATIENCE)
    steps = []
    with ThreadPoolExecutor(1) as pool:
        with delay_forks():
            forked = pool.submit(holds_in_a_child, lambda: steps == ["inner", "outer"])
            time.sleep(0.2)
            with delay_forks():
                steps.append("inner")
            steps.append("outer")
        assert forked.result(PATIENCE)


def test_a_thread_may_fork_within_its_own_block_and_the_child_may_enter_one(monkeypatch):
    monkeypatch.setattr(_fork_safety, "_PATIENCE", 10 * PATIENCE)

    @delay_forks()
    def enter():
        return True

    with delay_forks():
        assert holds_in_a_child(lambda: ThreadPoolExecutor(1).submit(enter).result())


def test_a_block_that_waits_for_a_fork_does_not_hold_it_up_for_good(monkeypatch):
    monkeypatch.setattr(_fork_safety, "_PATIENCE", 0.1)
    with ThreadPoolExecutor(1) as pool, delay_forks():
        assert pool.submit(holds_in_a_child, lambda: True).result(PATIENCE)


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
    slow = Slow(lambda: [both.wait(PATIENCE)])
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(lambda _: slow.value, range(2))
    assert first is second is slow.value


def unguarded_imports(node, in_function=False):
    """The lines of imports that are within a function, and not within ``delay_forks()``."""
    if isinstance(node, ast.With) and ast.unparse(node.items[0]) == "delay_forks()":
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
    # pytest calls its plugin on the main thread, before a test has begun.
    assert found == {"testing/plugin.py"}
