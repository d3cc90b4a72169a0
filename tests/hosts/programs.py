"""Real processes for the tests: a function run as a script, or any command."""

import ast
import contextlib
import inspect
import os
import signal
import subprocess
import sys
import textwrap
import threading
from pathlib import Path

import pytest

from tests.support import MAX_WAIT, eventually

ROOT = Path(__file__).parents[2]
EXAMPLES = ROOT / "docs" / "examples"

green_or_not = pytest.mark.parametrize("green", [False, True], ids=["threads", "gevent"])

#: The goodbye's limit of 3 s, and room for a busy machine. A full stop would take 30 s, and four
#: goodbyes one after another 12.
PROMPT = 11

# A shell starts background jobs with SIGINT ignored, and children would inherit that.
_PREAMBLE = """
import signal, warnings
signal.signal(signal.SIGINT, signal.default_int_handler)
warnings.simplefilter("default", ResourceWarning)
warnings.filterwarnings("ignore", "This process .* is multi-threaded")
"""
_PATCH = "from gevent import monkey; monkey.patch_all()"


def script_of(function, args, green):
    """The function's source, its module's imports other than the tests' own, and a call."""
    body = ast.parse(inspect.getsource(sys.modules[function.__module__])).body
    imports = [ast.unparse(node) for node in body if isinstance(node, ast.Import | ast.ImportFrom)]
    return "\n".join(
        [
            _PATCH if green else "",
            _PREAMBLE,
            *(line for line in imports if not line.split()[1].startswith(("tests", "pytest"))),
            textwrap.dedent(inspect.getsource(function)),
            f"kept = {function.__name__}(*{args!r})",
        ]
    )


class Program:
    """A process in a group of its own, whose output is collected as it comes."""

    def __init__(self, command, folder, env, pass_fds=()):
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("COTAL_")}
        path = os.pathsep.join(map(str, (ROOT, EXAMPLES, Path(__file__).parent / "site")))
        ours = {"PYTHONPATH": path, "PYTHONUNBUFFERED": "1"}
        self._process = subprocess.Popen(
            list(map(str, command)),
            cwd=folder,
            env=inherited | ours | {key: str(value) for key, value in env.items()},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            pass_fds=pass_fds,
            start_new_session=True,
        )
        self.pid = self._process.pid
        self.lines, self.complaints = [], []
        self._taken = 0
        self._readers = [
            threading.Thread(target=_collect, args=pair, daemon=True)
            for pair in (
                (self._process.stdout, self.lines),
                (self._process.stderr, self.complaints),
            )
        ]
        for reader in self._readers:
            reader.start()

    @property
    def stderr(self):
        return "\n".join(self.complaints)

    def line(self):
        """The next line of its output."""
        eventually(lambda: len(self.lines) > self._taken or not self._readers[0].is_alive())
        assert len(self.lines) > self._taken, self.stderr
        self._taken += 1
        return self.lines[self._taken - 1]

    def go_on(self):
        """Answer its ``input()``."""
        print(file=self._process.stdin, flush=True)

    def signal(self, number):
        self._process.send_signal(number)

    def wait(self, timeout=MAX_WAIT):
        return self._process.wait(timeout)

    def finish(self, timeout=MAX_WAIT):
        """See it end well and in silence, and return the rest of its output."""
        code = self.wait(timeout)
        for reader in self._readers:
            reader.join(MAX_WAIT)
        assert (code, self.stderr) == (0, ""), self.stderr
        return self.lines[self._taken :]

    def close(self):
        # The group outlives its leader only while a member does, and members hold the pipes.
        if self._process.poll() is None or any(reader.is_alive() for reader in self._readers):
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.pid, signal.SIGKILL)
        self._process.wait()
        self._process.stdin.close()
        for reader in self._readers:
            reader.join()
        print(self.stderr, file=sys.stderr)  # pytest shows it if the test has failed.


def _collect(pipe, lines):
    with pipe:
        for line in pipe:
            lines.append(line.rstrip("\n"))
