import json
import os
import signal
import subprocess
import sys
from typing import NamedTuple

import pytest

from cotal_sync.cli import main
from tests.support import MAX_WAIT
from tests.support.home import make_home


class Outcome(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture(autouse=True)
def home(monkeypatch, tmp_path_factory):
    """An empty home, with none of the variables that could name another mesh."""
    return make_home(tmp_path_factory.mktemp("home"), monkeypatch)


@pytest.fixture
def cli(capsys):
    """Run a command in this process."""

    def run(*argv):
        capsys.readouterr()
        try:
            status = main(list(map(_text, argv)))
        except SystemExit as exit:
            status = exit.code
        return Outcome(status, *capsys.readouterr())

    return run


@pytest.fixture
def spawn(cleanup):
    """Start a command as a process of its own."""

    def start(*argv, **options):
        # A test run in the background ignores SIGINT, and a child would inherit that.
        cleanup.callback(signal.signal, signal.SIGINT, signal.getsignal(signal.SIGINT))
        signal.signal(signal.SIGINT, signal.default_int_handler)
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        command = [sys.executable, "-m", "cotal_sync", *map(_text, argv)]
        process = cleanup.enter_context(subprocess.Popen(command, text=True, **pipes | options))
        cleanup.callback(process.kill)
        return process

    return start


@pytest.fixture
def finish():
    def wait(process, stdin=None):
        out, err = process.communicate(stdin, timeout=MAX_WAIT * 2)
        return Outcome(process.returncode, out, err)

    return wait


def _text(word):
    return os.fspath(word) if isinstance(word, os.PathLike) else word
