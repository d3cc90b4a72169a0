import asyncio
import socket
import sys
import threading
import types
from concurrent.futures import ThreadPoolExecutor
from time import monotonic

import psutil
import pytest

from cotal_sync import CotalEndpoint, UsageError
from cotal_sync._runtime.portal import Portal, SharedPortal
from tests.support import MAX_WAIT, Seen, eventually


def end(portal):
    portal.close()
    portal.join(monotonic() + MAX_WAIT)


@pytest.fixture
def portal():
    portal = Portal()
    yield portal
    end(portal)


def test_each_threads_calls_run_in_order_on_the_loop_thread(portal):
    seen = Seen()

    def post_many(who):
        for number in range(1000):
            assert portal.post(lambda n=number: seen((who, n, threading.current_thread().name)))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(post_many, "abcd"))
    seen.wait(4000)
    for who in "abcd":
        assert [s[1:] for s in seen if s[0] == who] == [(n, "cotal-loop") for n in range(1000)]


def test_a_failing_call_is_logged_and_the_next_one_runs(portal, caplog):
    portal.post(lambda: 1 / 0)
    portal.post(seen := Seen(), "next")
    seen.wait()
    # The loop's records are handled on another thread.
    assert eventually(lambda: caplog.messages) == ["a call on the loop thread failed"]
    caplog.clear()


def test_a_call_that_keeps_posting_does_not_starve_the_timers(portal):
    rung = Seen()

    def again():
        if not rung:
            portal.post(again)

    portal.post(lambda: asyncio.get_running_loop().call_later(0.01, rung, True))
    portal.post(again)
    assert rung.wait() == [True]


def test_closing_runs_what_was_accepted_cancels_tasks_and_ends_the_thread(portal):
    tasks, release, seen = Seen(), threading.Event(), Seen()
    portal.post(
        lambda: tasks((asyncio.create_task(asyncio.sleep(600)), threading.current_thread()))
    )
    portal.post(release.wait)
    portal.close()
    assert portal.post(seen, "accepted")
    release.set()
    end(portal)
    ((task, thread),) = tasks
    assert list(seen) == ["accepted"] and task.cancelled() and not thread.is_alive()
    assert not portal.post(seen, "refused")


def test_the_shared_portal_lasts_until_its_last_user_leaves():
    shared = SharedPortal()
    first = shared.enter("a")
    assert shared.enter("b") is first
    assert not shared.leave("a") and shared.leave("b")
    second = shared.enter("c")
    assert second is not first and shared.leave("c")
    for portal in (first, second):
        portal.join(monotonic() + MAX_WAIT)
        assert portal.closed


def test_names_are_resolved_without_asyncios_executor(portal):
    async def resolve(host):
        loop = asyncio.get_running_loop()
        return await loop.getaddrinfo(host, 80, family=socket.AF_INET, type=socket.SOCK_STREAM)

    loops = Seen()
    portal.post(lambda: loops(asyncio.get_running_loop()))

    def look_up(host):
        return asyncio.run_coroutine_threadsafe(resolve(host), loops.wait()[0]).result(MAX_WAIT)

    assert look_up("localhost")[0][4] == ("127.0.0.1", 80)
    with pytest.raises(UnicodeError):
        look_up("x" * 100)
    assert not [each for each in threading.enumerate() if each.name.startswith("asyncio")]


def test_uwsgi_without_threads_is_refused_with_the_option_to_set(mesh, monkeypatch):
    # A stand-in for the module of uWSGI 2.0.26. Later versions cannot turn threads off.
    uwsgi = types.SimpleNamespace(has_threads=0)
    monkeypatch.setitem(sys.modules, "uwsgi", uwsgi)
    with pytest.raises(UsageError, match="enable-threads"):
        CotalEndpoint(mesh.link, name="web").multicast("news", "hi")
    uwsgi.has_threads = 1
    assert mesh.endpoint("web").multicast("news", "hi").seq == 1


def test_ctrl_c_while_the_loop_thread_starts_is_raised_and_ends_the_thread(monkeypatch):
    started, start = [], threading.Thread.start

    def start_and_be_interrupted(thread):
        start(thread)
        started.append(thread)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(threading.Thread, "start", start_and_be_interrupted)
        Portal()
    started[0].join(MAX_WAIT)
    assert not started[0].is_alive()


def test_ctrl_c_before_the_loop_thread_exists_leaves_no_socket(monkeypatch):
    unstarted = []  # threading keeps such a thread, and with it the portal, for good.

    def be_interrupted(thread):
        unstarted.append(thread)
        raise KeyboardInterrupt

    before = psutil.Process().num_fds()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(threading.Thread, "start", be_interrupted)
        Portal()
    assert unstarted and psutil.Process().num_fds() <= before
