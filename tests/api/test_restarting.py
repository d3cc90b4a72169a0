"""A peer that is stopped and started again."""

import concurrent.futures
import gc
import weakref

import pytest

from cotal_sync import BrokerUnreachableError, CotalEndpoint
from tests.support import MAX_WAIT, eventually


def test_a_peer_that_was_stopped_and_dropped_lets_go_of_its_handlers(mesh):
    def handler(_):
        pass

    peer = CotalEndpoint(mesh.link, name="worker")
    handler.peer = peer  # As one that sends does.
    peer.on_dm(handler)
    for _ in range(2):
        peer.start()
        peer.stop()
    held = weakref.ref(handler)
    del peer, handler

    def is_collected():
        gc.collect()
        return held() is None

    eventually(is_collected)


def test_after_a_restart_has_failed_a_send_waits_through_the_outage(mesh, proxy):
    peer = mesh.connect("worker", servers=proxy.url)
    peer.stop()
    proxy.cut(refuse=True)
    with pytest.raises(BrokerUnreachableError):
        peer.start()
    sent = peer.futures.unicast("local.absent", "hi", timeout=MAX_WAIT)
    assert not concurrent.futures.wait([sent], timeout=1).done
    assert not peer.health()["ok"]
    proxy.resume()
    assert sent.result().seq == 1
