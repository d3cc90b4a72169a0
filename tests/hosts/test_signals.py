"""Signals sent to serve_forever()."""

import itertools
import math
import multiprocessing
import signal
import sys
import threading
import time

import pytest

import cotal_sync
from tests.hosts.programs import PROMPT, green_or_not
from tests.support import MAX_WAIT, Seen, eventually


def slow_worker(link):
    mesh = cotal_sync.CotalEndpoint(link, name="worker", role="builder")

    @mesh.on_task
    def build(task):
        print("started")
        while mesh.health()["state"] != "stopping":
            # Mostly busy, so that under gevent the signal finds this greenlet running.
            until = time.monotonic() + 0.02
            while time.monotonic() < until:
                pass
        print("draining")
        time.sleep(task.data)
        task.reply("built")

    handlers = signal.getsignal(signal.SIGTERM), signal.getsignal(signal.SIGINT)
    mesh.serve_forever()
    assert handlers == (signal.getsignal(signal.SIGTERM), signal.getsignal(signal.SIGINT))
    print(mesh.health()["state"])


@green_or_not
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT], ids=["TERM", "INT"])
def test_a_signal_drains_serve_forever(run, mesh, wire, number, green):
    program, boss = run(slow_worker, green=green), mesh.connect("boss")
    worker = boss.wait_for_peer("worker", timeout=MAX_WAIT).card
    answer = boss.futures.ask_role("builder", data=0.3)
    boss.anycast("builder", "for the next worker")
    assert program.line() == "started"
    program.signal(number)
    assert program.finish() == ["draining", "stopped"]
    assert answer.result().text == "built"
    eventually(lambda: wire.state("TASK")["messages"] == 1)
    assert wire.get("presence", worker.id)["status"] == "offline"


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT], ids=["TERM", "INT"])
def test_a_signal_drains_a_handler_that_began_before_the_start_returned(run, mesh, proxy, number):
    def script(link, server, number):
        mesh = cotal_sync.CotalEndpoint(
            link, name="worker", role="builder", servers=server, timeout=600
        )
        began = threading.Event()

        @mesh.on_task
        def build(task):
            began.set()
            time.sleep(0.5)
            task.reply("built")

        def hold_the_start(*_):
            print("held")
            began.wait()
            signal.raise_signal(number)

        signal.signal(signal.SIGUSR1, hold_the_start)
        mesh.serve_forever()

    answer = mesh.connect("boss").futures.ask_role("builder", "build it", timeout=MAX_WAIT)
    proxy.stall()
    program = run(script, proxy.url, int(number))
    eventually(lambda: proxy.connections)
    program.signal(signal.SIGUSR1)
    assert program.line() == "held"
    proxy.resume()
    program.finish()
    assert answer.result().text == "built"


def test_a_second_ctrl_c_cuts_the_drain_short_and_still_says_goodbye(run, mesh, wire):
    program, boss = run(slow_worker), mesh.connect("boss")
    worker = boss.wait_for_peer("worker", timeout=MAX_WAIT).card
    boss.anycast("builder", data=600)
    for line in ("started", "draining"):
        assert program.line() == line
        program.signal(signal.SIGINT)
    assert program.wait(PROMPT) == -signal.SIGINT
    assert wire.get("presence", worker.id)["status"] == "offline"


@green_or_not
def test_a_child_that_a_handler_forks_can_be_terminated_at_once(run, mesh, green):
    def script(link):
        mesh = cotal_sync.CotalEndpoint(link, name="worker", role="builder")

        def fork_and_terminate():
            child = multiprocessing.get_context("fork").Process(target=time.sleep, args=(600,))
            child.start()
            child.terminate()
            child.join()
            return child.exitcode

        mesh.on_task(lambda task: task.reply(data=[fork_and_terminate() for _ in range(10)]))
        mesh.serve_forever()

    program = run(script, green=green)
    answer = mesh.connect("boss").ask_role("builder", "build it", timeout=MAX_WAIT)
    assert answer.data == [-signal.SIGTERM] * 10
    program.signal(signal.SIGTERM)
    program.finish()


def test_a_signal_ends_serve_forever_while_it_is_still_connecting(run, proxy):
    def script(link, server):
        cotal_sync.CotalEndpoint(link, name="worker", servers=server, timeout=600).serve_forever()

    proxy.stall()
    program = run(script, proxy.url)
    eventually(lambda: proxy.connections)
    program.signal(signal.SIGTERM)
    assert program.finish(PROMPT) == []


@green_or_not
def test_a_signal_ends_serve_forever_while_it_waits_for_credentials(run, green):
    def script(link):
        def fetch():
            print("fetching")
            time.sleep(600)

        cotal_sync.CotalEndpoint(link, name="worker", creds=fetch, timeout=600).serve_forever()

    program = run(script, green=green)
    assert program.line() == "fetching"
    program.signal(signal.SIGTERM)
    assert program.finish(PROMPT) == []


def test_a_dial_that_fails_after_the_signal_fails_only_the_waiting_send(run, proxy):
    def script(link, server):
        mesh = cotal_sync.CotalEndpoint(link, name="worker", servers=server, timeout=600)
        send = mesh.futures.multicast("results", "early")

        def report_states():
            for state in ("connecting", "stopping"):
                while (mesh.health()["peer"], mesh.health()["state"]) != (True, state):
                    time.sleep(0.01)
                print(state)

        threading.Thread(target=report_states, daemon=True).start()
        mesh.serve_forever()
        print(type(send.exception()).__name__)

    proxy.stall()
    program = run(script, proxy.url)
    assert program.line() == "connecting"
    program.signal(signal.SIGTERM)
    assert program.line() == "stopping"
    proxy.cut(refuse=True)
    assert program.finish() == ["BrokerUnreachableError"]


@pytest.mark.parametrize("before", ["unused", "caller", "peer"])
def test_a_signal_at_any_line_of_the_start_stops_serve_forever(run, before):
    def script(link, before):
        def signal_at_line(number):
            """Returns whether the signal came before the wait for it."""
            mesh, lines = cotal_sync.CotalEndpoint(link, name="worker"), itertools.count()
            if before != "unused":
                mesh.start() if before == "peer" else mesh.multicast("results", "early")
            usual, sent = signal.getsignal(signal.SIGTERM), []

            def trace(frame, event, _):
                ours = event == "line" and signal.getsignal(signal.SIGTERM) != usual
                waiting = frame.f_locals.get("deadline") == math.inf
                if ours and not sent and (waiting or next(lines) == number):
                    sent.append(not waiting)
                    signal.raise_signal(signal.SIGTERM)
                files = ("manager.py", "identity.py", "lifecycle.py", "signals.py")
                return trace if frame.f_code.co_filename.endswith(files) or waiting else None

            sys.settrace(trace)
            mesh.serve_forever()
            sys.settrace(None)
            assert mesh.health()["state"] == "stopped"
            assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
            return sent[0]

        print(sum(itertools.takewhile(bool, map(signal_at_line, itertools.count()))))

    (lines_tried,) = run(script, before).finish(4 * MAX_WAIT)
    assert int(lines_tried) > 20


@pytest.mark.parametrize("connected", [True, False], ids=["serving", "connecting"])
def test_stop_ends_serve_forever_on_a_thread_which_leaves_signals_alone(mesh, proxy, connected):
    endpoint, ended = mesh.endpoint("worker", servers=proxy.url, timeout=600), Seen()
    before = signal.getsignal(signal.SIGTERM)
    if not connected:
        proxy.stall()
    threading.Thread(target=lambda: ended(endpoint.serve_forever()), daemon=True).start()
    eventually(lambda: endpoint.health()["state"] == ("connected" if connected else "connecting"))
    assert signal.getsignal(signal.SIGTERM) is before
    endpoint.stop()
    assert ended.wait() == [None]
