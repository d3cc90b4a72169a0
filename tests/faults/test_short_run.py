"""One fault of every kind, at a modest rate. ``python -m tests.faults`` is the long form."""

import pytest

from tests.faults import plan
from tests.faults.checker import Checker
from tests.faults.handlers import is_deferred
from tests.faults.history import Handled, Heartbeat, Settled
from tests.faults.report import summarise
from tests.faults.runner import run

MESSAGES = 1000
SETUPS = {"open broker": plan.Setup(), "cluster": plan.Setup(auth=True, cluster=True)}


@pytest.mark.timeout(600)
@pytest.mark.parametrize("setup", SETUPS.values(), ids=SETUPS)
def test_nothing_is_lost_under_faults_and_a_planted_loss_is_caught(tmp_path, setup):
    kinds = plan.kinds(setup)
    history, streams = run(tmp_path, setup, messages=MESSAGES, faults=len(kinds), seed=1, limit=400)
    report = summarise(history, streams, auth=setup.auth)
    assert not report.violations, f"{report}\nThe history is in {tmp_path}"

    assert report.faults.keys() == kinds.keys()
    posts = {f"{channel}_post" for channel in setup.channels}
    assert report.messages.keys() >= {"unicast", "anycast", "ask", "ask_role", *posts}
    assert report.messages.keys() >= {"agent_turn", "peer_turn"}
    assert report.messages.total() >= MESSAGES
    assert min(report.answers, report.turns["done"], report.large_messages) > 0
    answered = [c for c in history[Settled] if (c.call, c.outcome) == ("agent_turn", "ok")]
    assert any(is_deferred(call.number) for call in answered)
    skews = {(beat.peer, beat.skew) for beat in history[Heartbeat]}
    assert skews >= {(plan.address(peer), plan.SKEW.get(peer, 0)) for peer in plan.PEERS}

    for call in ("unicast", "anycast"):
        victim = next(c for c in history[Settled] if c.call == call and c.outcome == "ok")
        history[Handled][:] = [event for event in history[Handled] if event.number != victim.number]
    violations = Checker(history, streams).violations()
    assert len(violations["nothing_lost"]) == len(violations["acknowledged_means_handled"]) == 2


def test_a_seed_decides_the_faults():
    setup = SETUPS["cluster"]
    assert plan.draw(5, 40, setup) == plan.draw(5, 40, setup) != plan.draw(6, 40, setup)
