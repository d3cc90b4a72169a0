"""Two handlers that always reply must not answer each other for ever."""

import threading

import pytest

from cotal_sync import NoReplyError
from tests.support import Seen, eventually, listen


def two_repliers(mesh, register):
    calls, failed = Seen(), Seen()
    peers = mesh.connect("triage"), mesh.connect("billing")
    for peer in peers:
        listen(peer, "warning")
        peer.on("failed", failed)
        register(peer, calls)
    return peers, calls, failed


def test_a_late_answer_starts_no_endless_exchange(mesh):
    go = threading.Event()

    def register(peer, calls):
        peer.on_dm(lambda dm: (go.wait(), calls(dm), dm.reply("an answer")))

    (triage, billing), calls, failed = two_repliers(mesh, register)
    try:
        with pytest.raises(NoReplyError):
            triage.ask(billing.id, "slow", timeout=0.3)
    finally:
        go.set()
    (entry,) = failed.wait()
    assert (entry.reason, len(calls)) == ("reply-loop", 5)
    assert entry.retry(lambda dm: None)


@pytest.mark.parametrize("kind", ["dm", "channel"])
def test_any_other_exchange_ends_after_a_hundred_replies(mesh, kind):
    def register(peer, calls):
        def handle(delivery):
            calls(delivery)
            delivery.reply("and you")

        peer.on_dm(handle) if kind == "dm" else peer.on_channel("chat", handle)

    (triage, billing), calls, failed = two_repliers(mesh, register)
    triage.unicast(billing.id, "hello") if kind == "dm" else triage.multicast("chat", "hello")
    assert (failed.wait()[0].reason, len(calls)) == ("reply-loop", 101)


def test_two_loops_over_deliveries_are_stopped_too(mesh):
    def register(peer, calls):
        def serve():
            for dm in peer.deliveries():
                calls(dm)
                dm.reply("and you")

        threading.Thread(target=serve, daemon=True).start()

    (triage, billing), calls, failed = two_repliers(mesh, register)
    triage.unicast(billing.id, "hello")
    eventually(lambda: failed or len(calls) > 101)
    assert ([entry.reason for entry in failed], len(calls)) == (["reply-loop"], 101)
