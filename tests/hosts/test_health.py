"""health(), as a health-check route would use it."""

import json
import threading

import pytest

import cotal_sync
from tests.support import MAX_WAIT, eventually, listen
from tests.support.presence import HeldReplies


def report(endpoint):
    health = endpoint.health()
    assert json.loads(json.dumps(health, allow_nan=False)) == health
    assert health.keys() == cotal_sync.Health.__annotations__.keys()
    assert health["ok"] == (not health["problems"])
    return health


def summary(endpoint):
    health = report(endpoint)
    return health["state"], health["peer"], health["ok"]


@pytest.mark.mesh(token="s3cret")
def test_it_follows_the_endpoints_life_and_never_connects(mesh, proxy):
    endpoint = mesh.endpoint("web", servers=proxy.url)
    assert summary(endpoint) == ("idle", False, True)
    assert proxy.connections == 0
    endpoint.multicast("news", "hi")
    assert summary(endpoint) == ("connected", False, True)
    assert summary(endpoint.start()) == ("connected", True, True)
    eventually(lambda: report(endpoint)["presence_view"] == "current")
    reconnects = report(endpoint)["retries"]["reconnects"]
    assert report(endpoint)["server"] == proxy.url

    proxy.cut(refuse=True)
    eventually(lambda: summary(endpoint) == ("reconnecting", True, False))
    waiting = endpoint.futures.multicast("news", "later", timeout=60)
    assert report(endpoint)["pending_sends"] == 1
    assert report(endpoint)["presence_view"] != "current"
    assert "s3cret" not in json.dumps(report(endpoint))
    proxy.resume()
    waiting.result()
    assert summary(endpoint) == ("connected", True, True)

    endpoint.stop()
    assert summary(endpoint) == ("stopped", False, False)
    assert report(endpoint)["retries"]["reconnects"] == reconnects + 1


def test_a_connection_that_is_being_made_is_no_problem_until_something_fails(mesh, proxy):
    endpoint = mesh.endpoint("web", servers=proxy.url, timeout=MAX_WAIT)
    proxy.stall()
    first_use = endpoint.futures.multicast("news", "hi")
    eventually(lambda: proxy.connections)
    assert summary(endpoint) == ("connecting", False, True)
    proxy.resume()
    first_use.result()


def test_a_planned_change_of_connection_is_no_problem(mesh, proxy, wire, background):
    endpoint = mesh.connect("web", servers=proxy.url)
    held = HeldReplies(proxy, wire, "$JS.API.STREAM.INFO.")
    reconnecting = background(endpoint.reconnect, MAX_WAIT)
    held.replies.wait()
    assert summary(endpoint) == ("reconnecting", True, True)
    held.release()
    reconnecting.result(MAX_WAIT)


def test_a_caller_that_could_not_connect_says_why(mesh, proxy):
    proxy.cut(refuse=True)
    endpoint = mesh.endpoint("web", servers=proxy.url)
    with pytest.raises(cotal_sync.CotalError):
        endpoint.multicast("news", "hi")
    assert proxy.url in report(endpoint)["problems"][0]
    proxy.resume()
    endpoint.multicast("news", "hi")
    assert report(endpoint)["ok"]


def test_a_start_that_failed_is_a_problem_until_a_retry_has_worked(mesh, proxy, background):
    endpoint = mesh.endpoint("web", servers=proxy.url, timeout=MAX_WAIT)
    proxy.cut(refuse=True)
    with pytest.raises(cotal_sync.BrokerUnreachableError) as caught:
        endpoint.start()
    proxy.resume()
    proxy.stall()
    retry = background(endpoint.start)
    eventually(lambda: proxy.connections)
    assert report(endpoint)["problems"] == [str(caught.value)]
    proxy.resume()
    assert summary(retry.result(MAX_WAIT)) == ("connected", True, True)
    endpoint.stop()
    assert report(endpoint)["problems"] == ["the endpoint is stopped"]


def test_it_shows_the_queue_the_retries_and_the_drops(mesh, wire):
    endpoint, release = mesh.connect("worker", channels=["news"]), threading.Event()
    listen(endpoint, "error")
    listen(endpoint, "warning")
    endpoint.on_channel("news", lambda post: release.wait())
    endpoint.on_dm(lambda dm: 1 / 0, max_attempts=2)
    for _ in range(3):
        wire.post("news")
    eventually(lambda: report(endpoint)["queue_depth"] == 3)
    eventually(lambda: report(endpoint)["oldest_age"] > 0.05)
    release.set()

    wire.store(f"cotal.main.inst.{endpoint.id}.local.raw", b"not JSON")
    wire.dm(endpoint.id)
    eventually(lambda: report(endpoint)["drops"]["given_up"] == 1)
    eventually(lambda: report(endpoint)["queue_depth"] == 0)
    health = report(endpoint)
    assert health["oldest_age"] == 0
    assert (health["drops"]["bad_messages"], health["retries"]["handler_retries"]) == (1, 1)


def test_it_answers_with_a_frozen_broker_and_even_with_a_blocked_loop(mesh):
    endpoint, release = mesh.connect("web", timeout=600), threading.Event()
    mesh.freeze()
    assert report(endpoint)["peer"]
    endpoint._sessions.running().post(release.wait)
    try:
        assert summary(endpoint) == ("connected", True, False)
    finally:
        release.set()
        mesh.thaw()
    eventually(lambda: report(endpoint)["ok"])


@pytest.mark.mesh(auth=True)
def test_a_start_that_failed_is_a_problem(mesh):
    endpoint = mesh.endpoint("web", creds=mesh.mint(provision=False))
    with pytest.raises(cotal_sync.DmDurableMissingError) as caught:
        endpoint.start()
    eventually(lambda: report(endpoint)["problems"] == [str(caught.value)])
