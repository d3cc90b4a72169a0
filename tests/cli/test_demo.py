import math
import os
import re
import subprocess
import sysconfig
from collections import Counter
from pathlib import Path

from tests.support import MAX_WAIT


def test_the_installed_command_shows_real_traffic_and_cleans_up(tmp_path):
    command = [Path(sysconfig.get_path("scripts"), "cotal-sync"), "demo"]
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    done = subprocess.run(
        command, env=environment, capture_output=True, text=True, timeout=MAX_WAIT * 3
    )
    assert (done.returncode, done.stderr) == (0, "")
    shown = done.stdout

    peers = re.findall(r"^  (\S+) .* local\.[0-9a-f]{32}$", shown, re.MULTILINE)
    assert peers == ["alice", "bob", "stand-in", "worker-1", "worker-2"]
    assert "bob received from alice: Good morning, everyone" in shown
    question, count = re.search(r"asked bob: (.*)\n.* ms: (\d+) words", shown).groups()
    assert len(question.split()) == int(count)

    answers = re.findall(r"(worker-\d): (\d+) = ([\d x]+)", shown)
    assert len(answers) == 6
    assert all(math.prod(map(int, factors.split(" x "))) == int(n) for _, n, factors in answers)
    shares = Counter(worker for worker, _, _ in answers)
    assert f"worker-1 took {shares['worker-1']}, worker-2 took {shares['worker-2']}" in shown

    turns = re.findall(r"alice asked: (.*)\?\n((?:.* s  stand-in: .*\n)+)", shown)
    assert len(turns) == 2
    for question, replies in turns:
        words = question.split()
        assert re.findall(r"stand-in: (.*)", replies) == [
            "On it.",
            f"Comparing {len(words)} words.",
            f"The longest is {max(words, key=len)!r}.",
        ]
    assert "The store has 2 turns and 6 replies for ticket-17" in shown
    assert list(tmp_path.iterdir()) == []
